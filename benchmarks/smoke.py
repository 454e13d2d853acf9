#!/usr/bin/env python3
"""Compares one workload with eager, in value and in speed. It needs nothing of the system, so it suits a new port.

python benchmarks/smoke.py [WORKLOAD] [--check SPEED_UP]
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
from workloads import WORKLOADS

import firesteel
from firesteel.platform import current_platform

TURNS, CALLS = 20, 10


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", nargs="?", default="minilm", choices=["minilm", "bert", "vit", "resnet50"])
    parser.add_argument("--check", type=float, default=0, metavar="SPEED_UP", help="fail below this")
    options = parser.parse_args()
    os.environ["FIRESTEEL_STRICT"] = "1"
    torch.manual_seed(0)
    work = WORKLOADS[options.workload]()
    fast = firesteel.compile(work.model, fullgraph=True)
    eager, compiled = (lambda: work.model(**work.inputs)[0]), (lambda: fast(**work.inputs)[0])

    first_call = seconds(compiled)
    actual, expected = compiled(), eager()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    # In turns, so that a change in the machine's speed touches both alike.
    turns = [[median(seconds(call) for _ in range(CALLS)) for call in (eager, compiled)] for _ in range(TURNS)]
    theirs, ours = map(median, zip(*turns))
    print(f"{options.workload} on {sys.platform}, {current_platform().processor().model}")
    print(f"first call {first_call:.1f} s; largest difference from eager {(actual - expected).abs().max():.1e}")
    print(f"eager {theirs * 1e3:.2f} ms, firesteel {ours * 1e3:.2f} ms: ", end="")
    print(f"{theirs / ours:.2f}x on {torch.get_num_threads()} threads")
    if theirs / ours < options.check:
        sys.exit(f"That is less than {options.check}x.")


if __name__ == "__main__":
    main()
