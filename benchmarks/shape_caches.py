#!/usr/bin/env python3
"""What each cache of shape inference saves in compile time.

    python benchmarks/shape_caches.py [--rounds N] [CASE ...]

Each case is compiled with all caches on, and with one off at a time, interleaved. A figure is the least CPU time that
the compiling thread spent in capture and the graph stage. Lowering and LLVM infer no shapes, and are left out.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import NormedLSTM

import firesteel
from firesteel import compiler, pipeline
from firesteel.capture.tensors.recording import call_cache
from firesteel.torch_api.fakes import inference, mode
from firesteel.torch_api.fakes.shape_cache import ShapeCache


class Case(NamedTuple):
    model: nn.Module
    x: Tensor
    trains: bool = False
    dynamic: bool = False


class TransformerLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        first, second = ([nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)] for _ in range(2))
        self.body = nn.Sequential(*first, nn.ReLU(), *second)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.body(x)).relu()


def transformer() -> nn.Module:
    return nn.Sequential(*[TransformerLayer(256) for _ in range(6)])


def resnet() -> nn.Module:
    layers: list[nn.Module] = []
    for width, blocks in ((32, 3), (64, 4), (128, 6), (256, 3)):
        layers += [nn.Conv2d(width // 2, width, 1, stride=2), *[ResidualBlock(width) for _ in range(blocks)]]
    return nn.Sequential(*layers).eval()


CASES: dict[str, Callable[[], Case]] = {
    "transformer": lambda: Case(transformer(), torch.randn(2, 32, 256)),
    "resnet": lambda: Case(resnet(), torch.randn(1, 16, 112, 112)),
    "lstm": lambda: Case(NormedLSTM(128), torch.randn(32, 8, 128)),
    "training": lambda: Case(transformer(), torch.randn(2, 32, 256), trains=True),
    "symbolic": lambda: Case(transformer(), torch.randn(2, 32, 256), dynamic=True),
}


class DisabledCache(ShapeCache):
    def key(self, *call: object) -> None:
        return None


SWITCHES: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "all on": nullcontext,
    "no capture": lambda: mock.patch.object(call_cache, "ShapeCache", DisabledCache),
    "no graph": lambda: mock.patch.object(inference, "ShapeCache", DisabledCache),
    "no dry run": lambda: mock.patch.object(mode, "ShapeCache", DisabledCache),
}


def compile_seconds(case: Case) -> float:
    compile_segment, spent = compiler.Compiler.segment_for, []

    def timed(*args: Any) -> Any:
        start = time.thread_time()
        segment = compile_segment(*args)
        spent.append(time.thread_time() - start)
        return segment

    firesteel.reset()
    with mock.patch.object(compiler.Compiler, "segment_for", timed), torch.set_grad_enabled(case.trains):
        firesteel.compile(case.model, fullgraph=True, dynamic=case.dynamic, verify="never")(case.x)
    return sum(spent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ.update(FIRESTEEL_NO_CACHE="1", FIRESTEEL_STRICT="1")
    torch.set_num_threads(1)  # so that the thread's CPU time includes all of each dry run
    print(f"{'ms':12}", *(f"{switch:>11}" for switch in SWITCHES))
    with mock.patch.object(pipeline, "code_generator", lambda *_: pipeline.IN_ATEN):
        for name in arguments.cases:
            case = CASES[name]()
            compile_seconds(case)  # pays for the imports
            times: dict[str, list[float]] = {switch: [] for switch in SWITCHES}
            for _ in range(arguments.rounds):
                for switch, patched in SWITCHES.items():
                    with patched():
                        times[switch].append(compile_seconds(case))
            print(f"{name:12}", *(f"{1000 * min(each):11.0f}" for each in times.values()), flush=True)


if __name__ == "__main__":
    main()
