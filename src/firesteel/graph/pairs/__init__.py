"""Rewrites complex numbers as pairs of reals, as the last step before a graph is lowered for the CPU.

Start at `convert.py`, which walks the graph and handles its edges. `rules.py` has a rule for each operator, and
`formulas.py` the arithmetic that they are written in.
"""
