#!/usr/bin/env python3
"""Measure what no kernel can beat on this machine: fused multiply-adds from registers, and reads from memory.

    python benchmarks/limits.py [--json]

Both run on `torch.get_num_threads()` threads. A shared machine drifts, so compare a workload with limits that were
measured just before and after it: `Limits` can be kept and asked again.
"""

from __future__ import annotations

import argparse
import json
import statistics

from firesteel.targets.cpu.limits import Limits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    limits = Limits()
    samples = {"GFLOP/s of float32 multiply-adds": limits.gflops(), "GB/s of reads": limits.gigabytes_per_second()}
    if as_json:
        return print(json.dumps({"threads": limits.threads, **samples}))
    print(f"{limits.machine.cpu}, {limits.machine.name}, {limits.threads} threads")
    for name, values in samples.items():
        print(f"{max(values):7.1f} {name} at best, {statistics.median(values):.1f} in the median")


if __name__ == "__main__":
    main()
