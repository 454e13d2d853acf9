"""Jobs whose graph breaks every few operators, on small tensors: `python breadth.py --jobs breaks.py`."""

import torch
from torch import nn

JOBS = {}


def job(build):
    JOBS[build.__name__] = build
    return build


def solve(field, y, end=1.0):
    """Bogacki and Shampine's pair of orders 3 and 2. The error decides on each step, and on the size of the next."""
    t, h, k1 = 0.0, 0.05, field(y)
    while t < end:
        h = min(h, end - t)
        k2 = field(y + 0.5 * h * k1)
        k3 = field(y + 0.75 * h * k2)
        ahead = y + h * (2 / 9 * k1 + 1 / 3 * k2 + 4 / 9 * k3)
        k4 = field(ahead)
        error = (h * (-5 / 72 * k1 + 1 / 12 * k2 + 1 / 9 * k3 - 1 / 8 * k4)).abs().max() / 1e-5
        if error <= 1:
            t, y, k1 = t + h, ahead, k4
        h *= min(2.0, max(0.2, 0.9 * error.item() ** (-1 / 3)))
    return y


def vector_field():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4))


@job
def adaptive_solver(compile):
    field, y, fast = vector_field(), torch.randn(8, 4) * 3, compile(solve)
    return torch.no_grad()(lambda _: fast(field, y, 4.0))


@job
def adaptive_solver_training(compile):
    field, y, fast = vector_field(), torch.randn(8, 4) * 3, compile(solve)
    return lambda _: torch.autograd.grad(fast(field, y, 4.0).square().sum(), list(field.parameters()))


def collatz(x):
    """One or two operators between breaks."""
    for _ in range(40):
        x = x * 0.5 if x.sum() > 4 else x * 3 + 1
    return x


@job
def branch_on_each_step(compile):
    x, fast = torch.rand(4), compile(collatz)
    return lambda _: fast(x)


@job
def branch_on_each_step_training(compile):
    x, fast = torch.rand(4, requires_grad=True), compile(collatz)
    return lambda _: torch.autograd.grad(fast(x).sum(), x)


@job
def logging_each_layer(compile):
    layers, x, seen = nn.ModuleList(nn.Linear(16, 16) for _ in range(12)), torch.randn(4, 16), []

    @compile
    def forward(x):
        seen.clear()
        for layer in layers:
            x = layer(x).relu()
            seen.append(x.mean(0).tolist())
        return x

    return lambda _: torch.autograd.grad(forward(x).sum(), list(layers.parameters()))


@job
def one_operator(compile):
    x, fast = torch.randn(8), compile(lambda x: x + 1)
    return lambda _: [fast(x) for _ in range(100)]
