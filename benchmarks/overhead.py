#!/usr/bin/env python3
"""What a call costs apart from its graph: guards, dispatch and replayed writes.

    python overhead.py [WORKLOAD ...]            beside torch.compile
    python overhead.py --tiers [WORKLOAD ...]    with each tier of guard checking on and off

Each contestant gets a back end that gives the outputs of its first call again, and they take turns. `cold` is
measured after a pass over 64 MB, which leaves the caches as a model's own weights would.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from workloads import WORKLOADS, Workload

import firesteel
from firesteel.guards.checker import FIRST_WAIT

TURNS = 150

# Each is a target to patch while a contestant is compiled, and its value.
NO_TABLE = ("firesteel.capture.emit.segment_source.FEWEST_ROWS", math.inf)
NO_SNAPSHOT = ("firesteel.guards.checker.FIRST_WAIT", math.inf)
NO_TENSOR_ROW = ("firesteel.guards.kinds.TensorMatch.rows", lambda guard: None)
TIERS = {
    "Python": [NO_TABLE],
    "table, no tensor row": [NO_SNAPSHOT, NO_TENSOR_ROW],
    "table": [NO_SNAPSHOT],
    "snapshot, no tensor row": [NO_TENSOR_ROW],
    "snapshot": [],
}


def without_graph(compile: Callable[..., Any], load: Workload, patches: list[tuple[str, object]]) -> Callable[..., Any]:
    """Compile the model with a back end of its own, so that it shares no code with another contestant."""

    def remembering(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        outputs: list[Any] = []

        def run(*inputs: Any) -> Any:
            if not outputs:
                outputs.append(graph(*inputs))
            return outputs[0]

        return run

    call = compile(load.model, backend=remembering, fullgraph=True)
    with contextlib.ExitStack() as stack:
        for target, value in patches:
            stack.enter_context(mock.patch(target, value))
        for _ in range(2 * FIRST_WAIT):
            call(**load.inputs)
    return call


def microseconds(call: Callable[..., Any], inputs: dict[str, Any]) -> float:
    start = time.perf_counter()
    call(**inputs)
    return (time.perf_counter() - start) * 1e6


def compare(name: str, *, tiers: bool) -> None:
    load = WORKLOADS[name]()
    if tiers:
        calls = {tier: without_graph(firesteel.compile, load, patches) for tier, patches in TIERS.items()}
    else:
        compilers = {"firesteel": firesteel.compile, "torch.compile": torch.compile}
        calls = {who: without_graph(compile, load, []) for who, compile in compilers.items()}
    weights = torch.ones(16 << 20)
    cold: dict[str, list[float]] = {who: [] for who in calls}
    hot: dict[str, list[float]] = {who: [] for who in calls}
    for _ in range(TURNS):
        for who, call in calls.items():
            weights.sum()
            cold[who].append(microseconds(call, load.inputs))
            hot[who].append(min(microseconds(call, load.inputs) for _ in range(4)))
    for who in calls:
        print(
            f"{name:10} {who:24} cold {statistics.median(cold[who]):7.1f} us  hot {statistics.median(hot[who]):7.1f} us"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--tiers", action="store_true")
    parser.add_argument("workloads", nargs="*", default=["tiny_mlp", "minilm", "bert", "resnet50"])
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    for workload in arguments.workloads:
        compare(workload, tiers=arguments.tiers)
