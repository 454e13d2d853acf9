"""Bytecode to segments: guards, a torch-level graph, writes to replay and an exit."""
