"""The loop stage: from a functional ATen graph to a `Program` of fused kernels over planned memory.

Start at `lowering.py`, the driver. `ir/` defines what it produces, `lower/` turns each operator into element-wise
definitions, and `schedule/` fuses those into kernels, orders the steps and plans the arena.
"""
