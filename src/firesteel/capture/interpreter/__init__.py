"""The symbolic interpreter: abstract values, frames, the eval loop and Python's object model.

Start at `values.py`, then read `tracer.py`, the interface that models use, and `eval_loop.py`, which implements it.
"""
