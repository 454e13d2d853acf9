"""Prints the megabytes that stay resident after large calls, eager and compiled. Fails if compiled code keeps more."""

import ctypes
import gc
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

import firesteel

SLACK_MB = 200


def resident_mb():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20


def kept_after(large_calls, function, row):
    for rows in (8, 9, 10):
        function(torch.ones(rows, *row))
    before = resident_mb()
    large_calls()
    for _ in range(200):
        function(torch.ones(8, *row))
    return resident_mb() - before


def arenas(wrap):
    model = wrap(nn.Sequential(nn.Linear(16, 4096), nn.ReLU(), nn.Linear(4096, 16)).requires_grad_(False))

    def serve():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(model, [torch.ones(30_000, 16)] * 4))

    return kept_after(serve, model, [16])


def results(wrap):
    function = wrap(lambda x: x.sin())
    return kept_after(lambda: [function(torch.ones(100 << 20)) for _ in range(2)], function, [])


def measure(scenario, is_compiled):
    return scenario(firesteel.compile if is_compiled else lambda function: function)


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        both = lambda scenario: [pool.apply(measure, (scenario, is_compiled)) for is_compiled in (False, True)]
        kept = {"arenas": both(arenas), "results": both(results)}
    print(kept)
    sys.exit(any(compiled > eager + SLACK_MB for eager, compiled in kept.values()))
