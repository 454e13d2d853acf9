"""Emits the Python of a segment: guards, the graph's call, side effects and the exit."""
