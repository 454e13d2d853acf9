"""Programs that meet timeouts, and tensors with no memory."""

import signal

import torch
from torch import nn


class Deadline(Exception):
    pass


def expire(*_):
    raise Deadline


def case_timeout_is_armed_and_caught_by_the_program(compile):
    """A signal arrives at a graph break inside `try`, after a write that must count once."""
    steps = torch.zeros(())

    def step(x, is_late):
        before = signal.signal(signal.SIGTERM, expire)
        try:
            steps.add_(1)
            if is_late:
                signal.raise_signal(signal.SIGTERM)
            return x.tanh()
        except Deadline:
            return x * 0
        finally:
            signal.signal(signal.SIGTERM, before)

    f = compile(step)
    return [(f(torch.ones(3), is_late), int(steps)) for is_late in (False, False, True, True, False, True)]


def case_zero_gradient_as_an_input(compile):
    """A compiled update is given the gradient of `sgn`, a zero tensor with no memory."""
    f, x = compile(lambda x, gradient: x - 0.1 * gradient), torch.randn(3, requires_grad=True)
    seen = [f(x.detach(), torch.ones(3)) for _ in range(3)]
    return seen + [f(x.detach(), *torch.autograd.grad(x.sgn().sum(), x)) for _ in range(3)]


def case_released_storage(compile):
    """A weight's storage is released, as offloading does, and a call then raises."""
    layer = nn.Linear(64, 64).requires_grad_(False)
    f, x = compile(layer), torch.randn(4, 64)
    seen = [f(x) for _ in range(3)]
    layer.weight.untyped_storage().resize_(0)
    for _ in range(3):
        try:
            seen.append(f(x))
        except RuntimeError as error:
            seen.append(str(error))
    return seen
