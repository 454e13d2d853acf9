"""Joins compiled graphs to autograd at run time.

Start at `node.py`, the autograd node of a region. `eager_graph.py` serves the backward passes that compiled code
cannot, and `custom_function.py` calls the backward of a user's `autograd.Function`.
"""
