"""What compiled CPU code needs at run time. None of it imports LLVM.

`abi.py` defines the executor's C interface, and `binding.py` makes Python functions of it. `pools.py` keeps memory
between calls, and `timing.py` profiles kernels.
"""
