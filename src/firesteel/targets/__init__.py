"""Code generators, which turn a loop program into an artifact.

`cpu/` and `cuda/` make kernels. `host/` is the IR of the code around those, which both share. `aten.py` serves any
other device, operator by operator.
"""
