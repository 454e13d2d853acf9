"""Capture: interprets bytecode symbolically, and compiles each traced region to a segment.

A segment checks guards, calls a torch-level FX graph, replays side effects, and returns or takes a side exit. Start at
`segments.py`. The layers below it are `emit/`, `blocks/`, `cached_calls.py`, `tensors/`, `builtins/`, `interpreter/`
and `bytecode/`.
"""
