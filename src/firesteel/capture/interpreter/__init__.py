"""The symbolic interpreter: values, frames, opcodes and Python's object model."""
