"""Emits the Python of a segment around its graph.

Start at `epilogue.py`. `reconstruct.py` builds the virtual objects that escape; `side_effects.py` replays the writes.
"""
