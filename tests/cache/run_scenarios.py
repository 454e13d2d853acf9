"""Imports each module of a folder, runs its program compiled and plainly, and prints what happened as JSON."""

import contextlib
import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch

import firesteel
from firesteel.cache import codec
from firesteel.report import logs

STAGES = ("capture", "graph", "loops", "targets", "llvm", "pipeline", "passes", "verify", "compare")
HEAVY = ("sympy", "torch._dynamo", "llvmlite", "bytecode", *[f"firesteel.{stage}" for stage in STAGES])


def observe(module, wrap):
    torch.manual_seed(0)
    fast = wrap(module.make() if hasattr(module, "make") else module.program)
    results = []
    for size in getattr(module, "SIZES", [4, 4]):
        x = torch.linspace(0.1, 1, size, requires_grad=hasattr(module, "TRAINS"))
        with getattr(module, "settings", contextlib.nullcontext)():
            results.append(y := fast(x))
        if x.requires_grad:
            y.sum().backward()
            results.append(x.grad)
    return results


def are_alike(ours, eager, atol):
    return (ours.dtype, ours.stride()) == (eager.dtype, eager.stride()) and torch.allclose(ours, eager, atol=atol)


def run(name):
    module, before = importlib.import_module(name), firesteel.stats()
    encoded, encode = [], codec.encode  # the files are encrypted, so this is what they hold
    spy = mock.patch.object(codec, "encode", lambda value: encoded.append(encode(value)) or encoded[-1])
    with logs.captured("cache") as said, spy:
        got = observe(module, lambda program: firesteel.compile(program, **getattr(module, "OPTIONS", {})))
    events, imported = firesteel.stats() - before, [each for each in HEAVY if each in sys.modules]
    pairs = zip(got, observe(module, lambda program: program), strict=True)
    right = all(are_alike(*pair, getattr(module, "TOLERANCE", 1e-6)) for pair in pairs)
    stored = b"".join(part for text, blobs in encoded for part in (text, *blobs)).hex()
    return {"right": right, "events": events, "log": "\n".join(said), "imported": imported, "stored": stored}


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    print(json.dumps({file.stem: run(file.stem) for file in sorted(Path(sys.argv[1]).glob("*.py"))}))
