"""Functionalization: runs a captured graph on fake tensors, and records its ATen calls with no mutation.

Start at `trace.py`. `functionalizer.py` has a handler for each kind of operator, and `aliasing.py` turns writes through
views into new values.
"""
