"""What compiled CUDA code needs at run time.

Start at `launch.py`. It takes block sizes from `blocks.py` and machine code from `binaries.py`, and launches through
`driver.py`. `library.py` has the functions that kernels call, `error_flag.py` reads their checks, and `graphs.py`
records and replays CUDA graphs.
"""
