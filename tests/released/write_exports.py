"""Writes the exports of a new format version. Run it on the release itself: `python write_exports.py VERSION`."""

import sys
from pathlib import Path

import torch
from torch import nn

import firesteel

TARGETS = "linux-x86_64", "linux-aarch64", "windows-x86_64"


class Tally(nn.Module):
    """It has weights, a size that varies, an index to check, and state. No value depends on torch's generator."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.arange(80.0).view(10, 8).sin())
        self.weight = nn.Parameter(torch.arange(32.0).view(8, 4).cos())
        self.register_buffer("total", torch.ones(4))

    def forward(self, ids):
        rows = (self.table[ids] @ self.weight).tanh()
        self.total += rows.sum(0)
        return {"rows": rows, "so_far": self.total * 2}


if __name__ == "__main__":
    for target in TARGETS:
        firesteel.mark_dynamic(ids := torch.tensor([1, 2, 3]), 0, min=2, max=16)
        folder = Path(__file__).with_name("exports") / f"v{sys.argv[1]}" / target / "tally"
        firesteel.export(Tally(), folder, (ids,), target=target)
