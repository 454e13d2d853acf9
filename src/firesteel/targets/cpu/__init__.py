"""The CPU target: native vector code through LLVM.

Start at `compile.py`, which turns each run of kernels into a table for `executor/`. `kernel_set.py` has the
kernels emitted, by `vectorize/` and `gemm/`, against the calling convention of `kernel.py`.
"""
