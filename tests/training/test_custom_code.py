"""The user's own autograd functions and operators run as often as in eager, and see what they would there."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from graph.graph_harness import check, leaves, same


def test_custom_operator_runs_once_each_way():
    calls = []

    @torch.library.custom_op("training_tests::scale", mutates_args=("count",))
    def scale(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        count.add_(1)
        return x * 2

    @torch.library.custom_op("training_tests::cube", mutates_args=())
    def cube(x: torch.Tensor, shift: float) -> torch.Tensor:
        calls.append(shift)
        return x**3 + shift

    def keep(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    scale.register_fake(lambda x, count: torch.empty_like(x))
    cube.register_fake(lambda x, shift: torch.empty_like(x))
    cube.register_autograd(lambda ctx, grad: (grad * cube(*ctx.saved_tensors, 2.0), None), setup_context=keep)
    program = lambda x, count: cube(x.sin(), 1.0) * scale(x.detach(), count)
    check(program, lambda: (*leaves((4,))(), torch.zeros(())))
    assert calls == [1.0, 2.0] * 2


class Settings(NamedTuple):
    scale: float


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("settings", [None, Settings(2.0)])
def test_what_a_custom_function_leaves_on_its_context_keeps_its_type(settings, dynamic):
    class Flattened(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.shape, ctx.shapes, ctx.settings = x.shape, [x.shape[1:]], settings
            return x.flatten() * 2

        @staticmethod
        def backward(ctx, grad):
            scale = ctx.settings.scale if ctx.settings else 1
            return grad.view(ctx.shape) * ctx.shape.numel() / ctx.shapes[0].numel() * scale

    check(lambda x: Flattened.apply(x.sin()).cos(), leaves((2, 3)), leaves((4, 5)), dynamic=dynamic)


def test_a_custom_function_shares_the_list_on_its_context():
    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, log):
            ctx.log = log
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.log.append(grad.sum())
            return grad, None

    def scenario(function):
        function(*leaves((3,))(), log := []).backward()
        return log

    same(scenario, lambda x, log: Logged.apply(x.sin(), log).sum())


def test_a_context_lasts_from_one_backward_pass_to_the_next():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.passes = 0
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.passes += 1
            return grad * ctx.passes

    def scenario(function):
        (x,) = leaves((3,))()
        return [torch.autograd.grad(y, x, retain_graph=True) for y in (function(x), function(x)) for _ in range(2)]

    same(scenario, lambda x: Counted.apply(x.sin()).sum())


NOTED = []


@torch.library.custom_op("training_tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    NOTED.append(len(x))
    return x + 1


noted.register_fake(torch.empty_like)


def asserted(x, at):
    y = noted(x) * 2
    if (at > 3).any():
        raise IndexError("too far")
    return y.sum()


@pytest.mark.parametrize("backend", [None, "eager"])
@pytest.mark.parametrize(
    "program",
    [
        lambda x, at: noted(x.sin()).cos()[at] * 2,
        lambda x, at: F.embedding(at, noted(noted(x)[:, None]).tanh()),
        lambda x, at: noted(x).long() // (9 - at),
        asserted,
    ],
)
def test_a_failure_does_not_repeat_an_earlier_custom_operator(program, backend):
    def scenario(function):
        NOTED.clear()
        result = function(torch.arange(4.0), torch.tensor([1]))
        with pytest.raises((IndexError, RuntimeError)):
            function(torch.arange(4.0), torch.tensor([9]))
        return result, len(NOTED)

    same(scenario, program, backend=backend)
