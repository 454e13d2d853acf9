#!/usr/bin/env python3
"""Times a model that torchao or torch.ao has quantized, beside the same model in float32.

    python benchmarks/prequantized.py [--workload minilm] [--threads N] [--rounds N] [--tokens N] [SCHEME ...]

Each is compiled as one graph, by default and with `freeze=True`. A figure is the median time of a call, with all the
contestants interleaved. The cosine compares the compiled result with that of the same scheme in eager.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import workloads
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

import firesteel

SCHEMES: dict[str, Callable[[nn.Module], object]] = {
    "float32": lambda model: None,
    "int8": partial(ao.quantize_, config=ao.Int8DynamicActivationInt8WeightConfig()),
    "int8-weights": partial(ao.quantize_, config=ao.Int8WeightOnlyConfig()),
    "int4-weights": partial(ao.quantize_, config=PrototypeInt4WeightOnlyConfig(group_size=32)),
    "int8-int4": partial(
        ao.quantize_,
        config=ao.Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=ao.PerGroup(32)),
    ),
    "torch.ao": partial(torch.ao.quantization.quantize_dynamic, qconfig_spec={nn.Linear}, inplace=True),
}
COLUMNS = ("eager", "compiled", "frozen")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemes", nargs="*", metavar="SCHEME", help=", ".join(SCHEMES))
    parser.add_argument("--workload", default="minilm", choices=("minilm", "bert", "vit"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--tokens", type=int, help="cut a text's input to this length")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    clock = time.process_time if args.threads == 1 else time.perf_counter

    workload = getattr(workloads, args.workload)()
    inputs = {name: each[:, : args.tokens] for name, each in workload.inputs.items()}
    calls: dict[tuple[str, str], Callable[[], Any]] = {}
    cosines = {}
    for name in args.schemes or SCHEMES:
        SCHEMES[name](model := copy.deepcopy(workload.model))
        compiled = [firesteel.compile(model, fullgraph=True, freeze=freeze) for freeze in (False, True)]
        for column, each in zip(COLUMNS, (model, *compiled)):
            calls[name, column] = partial(each, **inputs)
            calls[name, column]()
        want, *got = (calls[name, column]()[0].flatten() for column in COLUMNS)
        cosines[name] = min(torch.cosine_similarity(each, want, 0).item() for each in got)

    times: dict[tuple[str, str], list[float]] = {key: [] for key in calls}
    for _ in range(args.rounds):
        for key, call in calls.items():
            call()  # brings its weights into the caches, as far as they fit
            start = clock()
            call()
            times[key].append(clock() - start)

    print(f"{'ms':14}" + "".join(f"{column:>10}" for column in (*COLUMNS, "cosine")))
    for name, cosine in cosines.items():
        medians = (statistics.median(times[name, column]) * 1e3 for column in COLUMNS)
        print(f"{name:14}" + "".join(f"{each:10.2f}" for each in medians) + f"{cosine:10.5f}")


if __name__ == "__main__":
    main()
