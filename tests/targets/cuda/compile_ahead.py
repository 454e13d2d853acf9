"""Compiles launches to machine code for sm_80 and sm_90 with no GPU, through the same steps as a launch on one.

It reads the JSON that `triton_harness.alone` makes, and prints how many launches compiled, to how many binaries.
"""

import functools
import json
import sys
import traceback

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from firesteel.runtime.cuda import launch

ARCHITECTURES = (80, 90)
LEAST_SHARED_MEMORY = 99 * 1024  # for a block, on any GPU from sm_80 on; a launch that needs more is refused


class AbsentDriver:
    """Each architecture is a device."""

    device = 0

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", ARCHITECTURES[self.device], 32)


def argument(value):
    if isinstance(value, int):
        return value
    if "type" in value:
        return getattr(tl, value["type"])
    return torch.empty(2, dtype=getattr(torch, value["tensor"]))[not value["is_aligned"] :]


def main():
    driver, jobs, counts = AbsentDriver(), json.load(sys.stdin), {}
    triton.runtime.driver.set_active(driver)
    load = functools.cache(launch.load_kernels)
    for driver.device, architecture in enumerate(ARCHITECTURES):
        binaries = []
        for job in jobs:
            function, arguments = load(job["source"])["launcher"].whole, [argument(each) for each in job["arguments"]]
            try:
                kernel = function.run(*arguments, grid=(1,), warmup=True, num_warps=job["warps"], **launch.OPTIONS)
            except Exception:
                print(traceback.format_exc(), job["source"], job["arguments"], sep="\n", file=sys.stderr)
                continue
            assert f".target sm_{architecture}" in kernel.asm["ptx"] and kernel.asm["cubin"].startswith(b"\x7fELF")
            assert kernel.metadata.shared <= LEAST_SHARED_MEMORY
            binaries.append(kernel.hash)
        counts[f"sm_{architecture}"] = {"launches": len(binaries), "binaries": len(set(binaries))}
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
