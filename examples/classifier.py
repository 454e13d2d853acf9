"""A script for torch.compile, with a graph break and a recompile for the report to show.

firesteel run --report report.html examples/classifier.py
"""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(512)
        self.up, self.down = nn.Linear(512, 2048), nn.Linear(2048, 512)
        self.head = nn.Linear(512, 1000)

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(self.norm(x)))
        x = x + self.down(hidden)
        if x.abs().max() > 100:
            x = x.clamp(-100, 100)
        scores = self.head(x).softmax(-1)
        return scores.topk(5).indices


model = torch.compile(Classifier().eval())
with torch.no_grad():
    for batch in [256] * 20 + [192] * 20:
        model(torch.randn(batch, 512))
