#!/usr/bin/env python3
"""How compile time and memory grow with the program: stacks of 12 and 120 layers, and a loop of 32 and 320 turns.

    python benchmarks/scaling.py [KIND ...]

Each size is compiled in a process of its own, with verification on and the disk cache off, after a small program of
the same kind has paid for the imports. The time is that of the first call, and in training of its backward pass too.
Memory is the growth of the peak resident size.
"""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import time
from typing import Any

SIZES = {"encoder": (12, 120), "training": (12, 120), "decoder": (12, 120), "turns": (32, 320)}


def program(kind: str, size: int, width: int) -> tuple[Any, Any]:
    """The encoder is BERT, also in training. The decoder is Llama, which fills a key-value cache."""
    import torch
    from workloads import NormedLSTM

    if kind == "turns":
        return NormedLSTM(width).eval(), torch.randn(size, 8, width)
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4, "vocab_size": 100}
    cls = transformers.LlamaModel if kind == "decoder" else transformers.BertModel
    model = cls(cls.config_class(num_hidden_layers=size, **sizes))
    return model.train(kind == "training"), torch.randint(100, (1, 32))


def measure(kind: str, size: int) -> None:
    import torch

    import firesteel

    def call(model: Any, x: Any) -> None:
        result = model(x)
        if kind == "training":
            result[0].backward(torch.randn_like(result[0]))

    torch.set_grad_enabled(kind == "training")
    small, model = program(kind, 1, 16), program(kind, size, 128)
    call(firesteel.compile(small[0]), small[1])
    call(*model)
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    call(firesteel.compile(model[0], fullgraph=True), model[1])
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024]))


def main(kinds: list[str]) -> None:
    env = os.environ | {"FIRESTEEL_NO_CACHE": "1", "FIRESTEEL_STRICT": "1"}
    for kind in kinds or SIZES:
        for size in SIZES[kind]:
            command = [sys.executable, __file__, "--measure", kind, str(size)]
            seconds, megabytes = json.loads(subprocess.check_output(command, env=env))
            print(f"{size:4} {kind:9}{seconds:7.2f} s {megabytes:6.0f} MB", flush=True)


if __name__ == "__main__":
    measure(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["--measure"] else main(sys.argv[1:])
