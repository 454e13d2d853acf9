"""What compiled CPU code needs at run time. None of it imports LLVM.

`abi.py` defines the executor's C interface, and `binding.py` makes Python functions of it. `operands.py` validates
tensors, `arenas.py`, `recycling.py` and `pools.py` keep memory between calls, and `timing.py` profiles kernels.
"""
