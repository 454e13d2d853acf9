#!/usr/bin/env python3
"""How compile time and memory grow with the graph: 12 and 120 layers, and a loop of 32 and 320 turns.

    python benchmarks/scaling.py

Each size is compiled in a process of its own, with verification on and the disk cache off, after a small program of
the same kind has paid for the imports. Memory is the growth of the peak resident size.
"""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import time
from typing import Any

SIZES = {"layers": (12, 120), "turns": (32, 320)}


def program(kind: str, size: int, width: int) -> tuple[Any, Any]:
    import torch
    from workloads import NormedLSTM

    if kind == "turns":
        return NormedLSTM(width).eval(), torch.randn(size, 8, width)
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4, "vocab_size": 100}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=size, **sizes))
    return model.eval(), torch.randint(100, (1, 32))


def measure(kind: str, size: int) -> None:
    import torch

    import firesteel

    torch.set_grad_enabled(False)
    small, model = program(kind, 1, 16), program(kind, size, 128)
    firesteel.compile(small[0])(small[1])
    model[0](model[1])
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    firesteel.compile(model[0], fullgraph=True)(model[1])
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024]))


def main() -> None:
    env = os.environ | {"FIRESTEEL_NO_CACHE": "1", "FIRESTEEL_STRICT": "1"}
    for kind, sizes in SIZES.items():
        for size in sizes:
            seconds, megabytes = json.loads(
                subprocess.check_output([sys.executable, __file__, kind, str(size)], env=env)
            )
            print(f"{size:4} {kind:7}{seconds:7.2f} s {megabytes:6.0f} MB", flush=True)


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
