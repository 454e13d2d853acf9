"""What compiled CUDA code needs at run time.

`launch.py` loads and launches Triton kernels, `library.py` has the functions that those call, and `graphs.py` records
and replays CUDA graphs.
"""
