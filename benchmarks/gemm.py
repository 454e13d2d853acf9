#!/usr/bin/env python3
"""Time single GEMMs and convolutions against the machine's limits, with weights that come from memory.

python benchmarks/gemm.py [--only WORD]

Frozen 3x3 convolutions may pass 100%: they are Winograd's, and a direct convolution's multiply-adds are counted.
The int8 and int4 columns are held to the integer limits, and include quantizing the input. As in any model, int4
leaves the last layer in int8.
"""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import firesteel
from firesteel.targets.cpu.roofline import Roofline

TURNS = 7
LAYERS_BYTES, LAYERS_FLOPS, MOST_LAYERS = 64e6, 4e9, 24
WEIGHT_BYTES = {"float32": 4, "int8": 1, "int4": 0.5}


class Case(NamedTuple):
    name: str
    layer: Callable[[Tensor, Tensor], Tensor]
    input: Tensor
    weight: tuple[int, ...]
    flops: int


def linear(rows: int, inputs: int, outputs: int) -> Case:
    name = f"linear, {rows} x {inputs} -> {outputs}"
    return Case(name, F.linear, torch.randn(rows, inputs), (outputs, inputs), 2 * rows * inputs * outputs)


def transposed(rows: int, inputs: int, outputs: int) -> Case:
    name = f"x @ w, {rows} x {inputs} -> {outputs}"
    return linear(rows, inputs, outputs)._replace(name=name, layer=torch.mm, weight=(inputs, outputs))


def convolution(side: int, inputs: int, outputs: int, taps: int) -> Case:
    image = torch.randn(1, side + taps - 1, side + taps - 1, inputs).permute(0, 3, 1, 2)
    name, weight = f"{taps}x{taps} convolution, {side}x{side} x {inputs} -> {outputs}", (outputs, inputs, taps, taps)
    return Case(name, F.conv2d, image, weight, 2 * side * side * math.prod(weight))


CASES = [
    linear(1, 576, 1536),
    linear(32, 384, 1536),
    linear(197, 768, 768),
    linear(512, 768, 3072),
    linear(231, 330, 1301),
    transposed(16, 768, 3072),
    transposed(128, 768, 3072),
    convolution(56, 64, 256, 1),
    convolution(28, 128, 128, 3),
    convolution(7, 512, 512, 3),
]


class Layers(torch.nn.Module):
    """Enough copies that the weights do not stay in cache. Little is returned, so allocation is not timed."""

    def __init__(self, case: Case, weight_bytes: float = 4) -> None:
        super().__init__()
        count = min(
            LAYERS_BYTES / weight_bytes / math.prod(case.weight),
            LAYERS_FLOPS / case.flops,
            MOST_LAYERS * 4 / weight_bytes,
        )
        self.layer = case.layer
        self.weights = torch.nn.ParameterList(torch.randn(case.weight) for _ in range(math.ceil(count)))

    def forward(self, x: Tensor) -> list[Tensor]:
        return [self.layer(x, weight).diagonal(0, -1, -2).clone() for weight in self.weights]


class QuantizedLayers(Layers):
    """Each has an input of its own, since layers that share one would be merged."""

    def forward(self, x: Tensor) -> list[Tensor]:
        return [self.layer(x + n, weight).diagonal(0, -1, -2).clone() for n, weight in enumerate(self.weights)]


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="")
    only, limits = parser.parse_args().only, Roofline()
    gigabytes = max(limits.gigabytes_per_second(5))
    print(f"{limits.machine.cpu}, {limits.threads} threads, {max(limits.gflops(3)):.0f} GFLOP/s, {gigabytes:.0f} GB/s")
    print(f"{'share of the nearer limit':42}{'eager':>9}{'default':>9}{'frozen':>9}{'int8':>9}{'int4':>9}")
    for case in (case for case in CASES if only in case.name):
        compiled = partial(firesteel.compile, verify="never")
        model = Layers(case)
        contestants = [("float32", each) for each in (model, compiled(model), compiled(model, freeze=True))]
        for weights in ["int8"] if case.layer is F.conv2d else ["int8", "int4"]:
            contestants.append((weights, compiled(QuantizedLayers(case, WEIGHT_BYTES[weights]), quantize=weights)))
        turns = [[seconds(partial(each, case.input)) for _, each in contestants] for _ in range(TURNS)]
        shares = []
        for (weights, each), times in zip(contestants, zip(*turns)):
            reading = WEIGHT_BYTES[weights] * math.prod(case.weight) / gigabytes
            least = max(case.flops / max(limits.gflops(3, weights)), reading) / 1e9
            shares.append(least * len(each.weights) / min(times))
        print(f"{case.name:42}" + "".join(f"{share:9.0%}" for share in shares))
        firesteel.reset()


if __name__ == "__main__":
    main()
