"""Compiles kernels to machine code for sm_80 and sm_90, with no GPU and no C compiler.

It reads a pickled collection of specializations, and prints how many of them it has compiled.
"""

import os
import pickle
import sys

from firesteel.runtime.cuda import binaries

CAPABILITIES = (80, 90)
LEAST_SHARED_MEMORY = 99 * 1024  # for a block, on any GPU from sm_80 on; a launch that needs more is refused

if __name__ == "__main__":
    os.environ.update(CC="/nonexistent", PATH="")
    kernels = pickle.load(sys.stdin.buffer)
    for kernel in kernels:
        for capability in CAPABILITIES:
            binary = binaries.binary_of(kernel, capability)
            assert binary.cubin.startswith(b"\x7fELF") and binary.shared_bytes <= LEAST_SHARED_MEMORY, kernel
            assert binaries.binary_of(kernel, capability) == binary
    print(len(kernels))
