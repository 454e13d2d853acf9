"""Trains a physics-informed network on the heat equation, from the equation alone.

    python examples/physics.py [--steps 2000] [--eager]

The network u(x, t) must obey u_t = DIFFUSIVITY * u_xx on the unit square, start as sin(pi x), and be 0 at both ends.
The loss holds a second derivative, so its gradient is a third. All of them are compiled, and so is the optimizer.
"""

import argparse
import math
import time

import torch
from torch import nn

import firesteel

DIFFUSIVITY = 0.1


class Temperature(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        )

    def forward(self, x, t):
        """The form meets the initial and the boundary conditions, whatever the weights."""
        return torch.sin(math.pi * x) + t * x * (1 - x) * self.layers(torch.cat([x, t], 1))


def residual(model, points):
    x, t = (each.detach().requires_grad_() for each in points.split(1, dim=1))
    u_x, u_t = torch.autograd.grad(model(x, t).sum(), (x, t), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    return u_t - DIFFUSIVITY * u_xx


@torch.no_grad()
def error(model):
    """The largest distance from the exact solution, on a grid."""
    x, t = torch.cartesian_prod(*[torch.linspace(0, 1, 41)] * 2).split(1, dim=1)
    exact = torch.sin(math.pi * x) * torch.exp(-DIFFUSIVITY * math.pi**2 * t)
    return float((model(x, t) - exact).abs().max())


def train(steps, compile=firesteel.compile, width=32, batch=1024):
    torch.manual_seed(0)
    model = Temperature(width)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    @compile
    def step(points):
        loss = residual(model, points).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for number in range(steps):
        loss = step(torch.rand(batch, 2))
        if number % 250 == 0:
            print(f"step {number:5}  loss {loss:.2e}  error {error(model):.4f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--eager", action="store_true", help="do not compile")
    options = parser.parse_args()
    start = time.perf_counter()
    model = train(options.steps, (lambda function: function) if options.eager else firesteel.compile)
    print(f"error {error(model):.4f} after {time.perf_counter() - start:.1f} s")
