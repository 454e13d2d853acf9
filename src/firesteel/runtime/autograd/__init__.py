"""Joins compiled graphs to autograd at run time.

Start at `node.py`, the autograd node of a cluster or of a user's `autograd.Function`. `eager_graph.py` makes a
cluster's true autograd functions. `derivative.py` compiles a pass through those on demand, and `taps.py` ties what
it gives to autograd's graph.
"""
