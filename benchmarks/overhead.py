#!/usr/bin/env python3
"""What a call costs apart from its graph: guards, dispatch and replayed writes, beside torch.compile's.

    python overhead.py [WORKLOAD ...]

Both compilers get a back end that gives the outputs of its first call again. The two take turns. `cold` is
measured after a pass over 64 MB, which leaves the caches as a model's own weights would.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from workloads import WORKLOADS

import firesteel

TURNS = 150


def remembering(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    outputs: list[Any] = []

    def run(*inputs: Any) -> Any:
        if not outputs:
            outputs.append(graph(*inputs))
        return outputs[0]

    return run


def microseconds(call: Callable[..., Any], inputs: dict[str, Any]) -> float:
    start = time.perf_counter()
    call(**inputs)
    return (time.perf_counter() - start) * 1e6


def compare(name: str) -> None:
    load, weights = WORKLOADS[name](), torch.ones(16 << 20)
    contestants = {"firesteel": firesteel.compile, "torch.compile": torch.compile}
    calls = {who: compile(load.model, backend=remembering, fullgraph=True) for who, compile in contestants.items()}
    times: dict[tuple[str, str], list[float]] = {(who, cache): [] for who in calls for cache in ("cold", "hot")}
    for _ in range(TURNS):
        for who, call in calls.items():
            weights.sum()
            times[who, "cold"].append(microseconds(call, load.inputs))
            times[who, "hot"].append(min(microseconds(call, load.inputs) for _ in range(4)))
    print(f"{name:10}", *(f"  {who} {cache} {statistics.median(each):6.1f} us" for (who, cache), each in times.items()))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for workload in sys.argv[1:] or ["tiny_mlp", "minilm", "bert", "resnet50"]:
        compare(workload)
