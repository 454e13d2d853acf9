"""Writes the pickles of a new format version. Run it on the release itself: `python write_pickles.py VERSION`."""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import firesteel

OPTIONS = {"default": {}, "options": dict(fullgraph=True, dynamic=True, freeze=True, recompile_limit=3, rtol=1e-3)}


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)).eval()


if __name__ == "__main__":
    folder = Path(__file__).with_name("pickles")
    with torch.no_grad():
        for name, options in OPTIONS.items():
            fast = firesteel.compile(model(), **options)
            fast(torch.ones(3, 4))
            (folder / f"v{sys.argv[1]}-{name}.pickle").write_bytes(pickle.dumps(fast))
