"""Eager's random numbers in vector code.

Start at `samplers.py`, which gives each draw of a program a native function. That takes words from `twister.py` and
turns them into numbers by `transforms.py`. `runtime/ops/sampling.py` checks it against ATen before its first use.
"""
