#!/usr/bin/env python3
"""What changing shapes cost: MiniLM on padded batches, and SmolLM2 generating text.

    python benchmarks/dynamic.py [batches] [symbolic] [generate]

batches:  the graphs that 40 random padded batches need, and the largest difference from eager.
symbolic: code for any batch and length, against code for the one shape.
generate: tokens a second against eager's, and against the time that reading the weights takes.

A shared machine's speed drifts, so the contestants take short turns, and each time is a median.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from workloads import WORKLOADS

import firesteel
from firesteel.targets.cpu.roofline import Roofline

SHAPES = [(1, 8), (1, 32), (2, 77), (4, 128), (6, 200)]
NEW_TOKENS = 32


def race(steps: dict[str, Callable[[], Any]], turns: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(turns + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def padded(lengths: torch.Tensor) -> dict[str, torch.Tensor]:
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1000, 20000, mask.shape) * mask, "attention_mask": mask}


def batches() -> None:
    model = WORKLOADS["minilm"]().model
    inputs = [padded(torch.randint(2, 201, (int(torch.randint(1, 7, ())),))) for _ in range(40)]
    fast, before = firesteel.compile(model, fullgraph=True), firesteel.stats()
    error = max(float((fast(**batch)[0] - model(**batch)[0]).abs().max()) for batch in inputs)
    made = firesteel.stats() - before
    print(f"40 padded batches: {made['graphs'] + made['cache_hits']} graphs, and at most {error:.1e} from eager")


def symbolic() -> None:
    model = WORKLOADS["minilm"]().model
    static, dynamic = (firesteel.compile(model, fullgraph=True, dynamic=choice) for choice in (False, True))
    print("rows  tokens  static ms  symbolic ms  ratio")
    for rows, length in SHAPES:
        batch = padded(torch.tensor([length - row for row in range(rows)]))
        steps = {"static": partial(static, **batch), "symbolic": partial(dynamic, **batch)}
        fixed, free = race(steps, turns=max(7, 1500 // (rows * length + 16))).values()
        print(f"{rows:4}  {length:6}  {fixed * 1e3:9.2f}  {free * 1e3:11.2f}  {free / fixed:5.2f}")


def generate() -> None:
    load = WORKLOADS["llama_generate"]()
    settings = {**load.inputs, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    fast = firesteel.compile(load.model, fullgraph=True)
    steps = {
        "eager": partial(load.model.generate, **settings),
        "dynamic cache": partial(fast.generate, **settings),
        "static cache": partial(fast.generate, **settings, cache_implementation="static"),
    }
    tokens = [step() for step in steps.values()]
    assert all(torch.equal(each, tokens[0]) for each in tokens)
    times, bandwidth = race(steps, turns=2), max(Roofline().gigabytes_per_second())
    limit = NEW_TOKENS * sum(parameter.nbytes for parameter in load.model.parameters()) / (bandwidth * 1e9)
    print(f"At {bandwidth:.1f} GB/s, reading the weights allows {NEW_TOKENS / limit:.1f} tokens/s")
    for name, seconds in times.items():
        speed = f"{NEW_TOKENS / seconds:5.1f} tokens/s, {times['eager'] / seconds:.2f}x eager"
        print(f"{name:14}{speed}, {limit / seconds:.0%} of that")


def main() -> None:
    parts = {part.__name__: part for part in (batches, symbolic, generate)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="all of them, if none is named")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"no part named {', '.join(sorted(unknown))}")
    torch.manual_seed(0)
    with torch.no_grad():
        for name in names:
            parts[name]()


if __name__ == "__main__":
    main()
