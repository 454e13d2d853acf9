#!/usr/bin/env python3
"""Measure what no kernel can beat on this machine: multiply-adds from registers, and reads from memory.

    python benchmarks/limits.py [--json] [WORKLOAD ...]

All run on `torch.get_num_threads()` threads. A shared machine drifts, so a workload of the race takes turns with the
limit that binds it, and the median of the turns' shares is given. It counts the arithmetic of products and attention,
or for generation the weights that are read, over the time of the whole call. The integer limits are those of the
instructions that give exact sums for 8-bit and 4-bit weights, and count two operations for each multiply-add.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
from race import step_of
from workloads import WORKLOADS

from firesteel.runtime.cpu.timing import time_kernels
from firesteel.targets.cpu.roofline import Roofline

TURNS = 21


def compare(name: str, limits: Roofline) -> None:
    load = WORKLOADS[name]()
    torch.set_grad_enabled(load.kind == "train")
    step, waits_for_memory = step_of("firesteel", load, Path()), load.kind == "generate"
    for _ in range(3):
        step()
    with time_kernels() as kernels:
        step()
    amount = sum(each.bytes if waits_for_memory else each.flops for each in kernels if each.kind != "loops") / 1e9
    measure, unit = (limits.gigabytes_per_second, "GB/s") if waits_for_memory else (limits.gflops, "GFLOP/s")
    turns = []
    for _ in range(TURNS):
        start = time.perf_counter()
        step()
        rate = amount / (time.perf_counter() - start)
        time.sleep(0.05)  # torch's threads stop spinning
        turns.append((rate, limit := max(measure(2)), rate / limit))
    rate, limit, share = map(statistics.median, zip(*turns))
    print(f"{name:16}{rate:6.1f} of {limit:6.1f} {unit:8}{share:5.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    options, limits = parser.parse_args(), Roofline()
    samples = {"GFLOP/s of float32 multiply-adds": limits.gflops(), "GB/s of reads": limits.gigabytes_per_second()}
    for weights in ("int8", "int4"):
        samples[f"GOP/s of {weights} multiply-adds ({limits.microkernels[weights].name})"] = limits.gflops(5, weights)
    if options.json:
        return print(json.dumps({"threads": limits.threads, **samples}))
    print(f"{limits.machine.cpu}, {limits.machine.name}, {limits.threads} threads")
    for name, values in samples.items():
        print(f"{max(values):7.1f} {name} at best, {statistics.median(values):.1f} in the median")
    for name in options.workloads:
        compare(name, limits)


if __name__ == "__main__":
    main()
