"""Joins compiled graphs to autograd at run time.

Start at `node.py`, the autograd node of a cluster or of a user's `autograd.Function`. `eager_graph.py` serves the
backward passes that compiled code cannot.
"""
