"""Compiles launches to machine code for sm_80 and sm_90 with no GPU, through the same steps as a launch on one.

It reads the JSON that `triton_harness.describe` makes, and prints how many binaries each architecture got.
"""

import collections
import functools
import json
import sys

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from firesteel.runtime.cuda import launch

ARCHITECTURES = (80, 90)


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
    driver, binaries = AbsentDriver(), collections.Counter()
    triton.runtime.driver.set_active(driver)
    load = functools.cache(launch.load_module)
    for job in json.load(sys.stdin):
        function, arguments = load(job["source"])[job["name"]], [argument(each) for each in job["arguments"]]
        for driver.device, architecture in enumerate(ARCHITECTURES):
            kernel = function.run(*arguments, grid=(1,), warmup=True, num_warps=job["warps"], **launch.OPTIONS)
            assert f".target sm_{architecture}" in kernel.asm["ptx"]
            binaries[f"sm_{architecture}"] += kernel.asm["cubin"].startswith(b"\x7fELF")
    print(json.dumps(binaries))


if __name__ == "__main__":
    main()
