"""Emits the Python of a segment around its graph.

Start at `epilogue.py`. `reconstruct.py` builds the virtual objects that escape, `side_effects.py` replays the writes,
and `rehearsal_source.py` writes both a second time, for verification.
"""
