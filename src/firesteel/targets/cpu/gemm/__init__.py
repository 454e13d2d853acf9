"""GEMM, convolution and attention on the CPU. Start at `algorithms.py`, whose table chooses how each is computed.

`microkernel.py` has the table of instructions, `blocking.py` the block sizes and `blocked.py` the main loop nest.
Rows, columns and depth are BLAS's M, N and K, and the left and right operands are its A and B.
"""
