"""Decodes CPython's bytecode to one small instruction set, and resumes half-run frames in CPython.

Start at `instructions.py`. No other part of capture knows the opcodes of a Python version.
"""
