#!/usr/bin/env python3
"""What the first call's check costs, beside one eager call.

python benchmarks/verification.py WORKLOAD [--bfloat16]
"""

from __future__ import annotations

import argparse
import os
import resource
import time
from pathlib import Path

import torch
from workloads import WORKLOADS

import firesteel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--bfloat16", action="store_true")
    options = parser.parse_args()
    os.environ.update(FIRESTEEL_NO_CACHE="1", FIRESTEEL_STRICT="1")
    load = WORKLOADS[options.workload]()
    model = load.model.bfloat16() if options.bfloat16 else load.model
    torch.set_grad_enabled(load.kind == "train")

    def call(function: torch.nn.Module) -> str:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak of resident memory
        start = time.perf_counter()
        output = function(**load.inputs)
        if load.kind == "train":
            output.loss.backward()
            model.zero_grad()
        return (
            f"{time.perf_counter() - start:.2f} s, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB"
        )

    call(model)
    print("an eager call:", call(model))
    print("the first compiled call:", call(firesteel.compile(model)))
    print(firesteel.compile_times())


if __name__ == "__main__":
    main()
