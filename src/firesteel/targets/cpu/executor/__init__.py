"""The executor: native code that runs a table of kernels on a team of threads.

`runtime/cpu/abi.py` declares its C interface. `launch_table.py` encodes tables, and `c_entry.py` generates the
executor, whose threads work together as `team.py` says. `cpython_entry.py` is a layer on top, and alone knows of
Python objects and tensors.
"""
