"""Keeps a Python loop a loop: turns that take the same path become one `loop` node, whose body is traced once.

Start at `planner.py`. docs/internals/rolling.md has the design.
"""
