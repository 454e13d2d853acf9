"""Reverse-mode differentiation, by recording torch's own derivative formulas. It returns values, and writes no source.

`backward.py` records the backward pass and cuts it into clusters. After the passes, `split.py` makes a graph of each
cluster, with the saved tensors that `min_cut.py` chooses, and a recipe for eager's own functions.
"""
