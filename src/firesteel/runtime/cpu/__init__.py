"""What compiled CPU code needs at run time. None of it imports LLVM.

`abi.py` defines the executor's C interface, and `binding.py` makes Python functions of it. `operands.py` validates
tensors, `pools.py` and `recycling.py` keep memory between calls, and `timing.py` profiles kernels.
"""
