"""A model, and all the ways in which it can change between two calls."""

import types

import torch
from torch import nn


def new_model():
    """With classes and functions of its own, which a test may change."""
    offset, library = 1.0, types.ModuleType("library")
    library.gain = 2

    def shift(x, by=1.0, *, times=1):
        return x + offset * by * times * library.gain

    class Base(nn.Module):
        power = 1

    class Block(Base):
        def __init__(self):
            super().__init__()
            self.linear, self.scale, self.terms, self.settings = nn.Linear(3, 3), 0.5, [1, 2], {"sign": 1}
            self.width, self.shift = 6, 0.0
            self.register_buffer("ramp", torch.arange(6.0)[::2])

        def forward(self, x):
            x = self.linear(x) * self.scale + self.ramp if self.training else self.linear(x)
            x = x * 2 if max(self.width - 1, 0) % 4 == 1 and self.shift == 0.0 else x
            for term in self.terms:
                x = x + term
            return shift(x.tanh() ** self.power) * self.settings["sign"] + self.settings.get("more", 0)

    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    cell = shift.__closure__[shift.__code__.co_freevars.index("offset")]
    return model, types.SimpleNamespace(block=model[1], Base=Base, Block=Block, shift=shift, cell=cell, library=library)


def twice(write):
    """The second new object is likely to get the address of the first one, which the first write frees."""
    return lambda m, p, n: (write(m, p, n + 100), write(m, p, n))


CHANGES = {
    "attribute": twice(lambda m, p, n: setattr(p.block, "scale", n / 7)),
    "arithmetic": lambda m, p, n: setattr(p.block, "width", p.block.width + 1),
    "zero": lambda m, p, n: setattr(p.block, "shift", p.block.shift + 1),
    "mode": lambda m, p, n: m.train(not m.training),
    "hook": lambda m, p, n: p.block.register_forward_hook(lambda _, __, y: y * 2),
    "shadow": lambda m, p, n: setattr(p.block, "power", n),
    "base class": lambda m, p, n: setattr(p.Base, "power", n),
    "method": lambda m, p, n: setattr(p.Block, "forward", lambda self, x: x * n),
    "class": lambda m, p, n: setattr(p.block, "__class__", type("Other", (p.Block,), {"power": n})),
    "whole dict": lambda m, p, n: setattr(p.block, "__dict__", {**vars(p.block), "scale": n / 3}),
    "child": twice(lambda m, p, n: setattr(p.block, "linear", nn.Linear(3, 3))),
    "longer": lambda m, p, n: m.append(nn.Tanh()),
    "list item": twice(lambda m, p, n: p.block.terms.__setitem__(0, n * 1000)),
    "list length": lambda m, p, n: p.block.terms.append(n),
    "new key": lambda m, p, n: p.block.settings.update(more=n),
    "defaults": twice(lambda m, p, n: setattr(p.shift, "__defaults__", (n / 3,))),
    "keyword defaults": twice(lambda m, p, n: setattr(p.shift, "__kwdefaults__", {"times": n})),
    "cell": twice(lambda m, p, n: setattr(p.cell, "cell_contents", n / 3)),
    "module attribute": lambda m, p, n: setattr(p.library, "gain", n + 2),
    "parameter": twice(lambda m, p, n: setattr(p.block.linear, "bias", nn.Parameter(torch.full((3,), n / 9)))),
    "values": lambda m, p, n: p.block.linear.weight.detach().mul_(-1.5),
    "data": lambda m, p, n: setattr(p.block.linear.weight, "data", torch.eye(3) * n),
    "through data": lambda m, p, n: p.block.linear.weight.data.add_(1),
    "strides": lambda m, p, n: setattr(p.block.linear.weight, "data", p.block.linear.weight.data.t()),
    "swap": lambda m, p, n: torch.utils.swap_tensors(p.block.ramp, torch.full((1,), n / 5)),
    "requires_grad": lambda m, p, n: m.requires_grad_(not p.block.linear.weight.requires_grad),
    "base requires_grad": lambda m, p, n: p.block.ramp._is_view() and p.block.ramp._base.requires_grad_(),
}


def as_captured(graph, example_inputs):
    """Quick to compile. Unlike `backend="eager"`, it has a guard table."""
    return graph
