"""Custom functions, hooks, checkpoints, custom operators and optimizers inside compiled code."""

import pytest
import torch
import torch.nn.functional as F
from tensor_harness import agree
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint, checkpoint_sequential


def gradients_of(program):
    def scenario(compile):
        fast, seen = compile(program), []
        for _ in range(2):
            x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
            y = fast(x, weight)
            y.backward(torch.randn(y.shape))
            seen.append((y, x.grad, weight.grad))
        return seen

    return scenario


class TwoResults(Function):
    @staticmethod
    def forward(x, weight, scale=3):
        return x @ weight, x.argmax(1), "text"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.scale, ctx.shape = inputs[2], inputs[0].shape
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, *_):
        x, weight = ctx.saved_tensors
        return (grad @ weight.T).view(ctx.shape) * ctx.scale, x.T @ grad if ctx.needs_input_grad[1] else None, None


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return -grad


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


@torch.library.custom_op("firesteel_tests::cube", mutates_args=())
def cube(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x**3 * factor


cube.register_fake(lambda x, factor: torch.empty_like(x))
cube.register_autograd(lambda ctx, grad: (grad * 7, None))


@torch.library.custom_op("firesteel_tests::count", mutates_args=["counter"])
def count(counter: torch.Tensor) -> None:
    counter += 1


@torch.library.custom_op("firesteel_tests::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


def hooked(x, weight):
    hidden = x @ weight
    hidden.register_hook(lambda grad: grad * 3)
    return hidden.tanh() + hidden


def repeated_views(x, weight):
    buffers = [torch.zeros(3, 4) for _ in range(2)]
    rows = [buffer[0] for buffer in buffers]
    rows[1].copy_(weight[0])
    return x * sum(buffer for buffer in buffers if buffer.requires_grad)


def written_base(x, weight):
    buffers = [torch.zeros(3, 4) for _ in range(2)]
    rows = [buffer[0] for buffer in buffers]
    buffers[1].add_(weight[0])
    return x * sum(row for row in rows if row.requires_grad)


WHOLE = {
    "setup_context": lambda x, w: TwoResults.apply(x.sin(), w)[0] * 2,
    "identity": lambda x, w: Reverse.apply(x) @ w + Reverse.apply(x.detach()),
    "hook": hooked,
    "checkpoint": lambda x, w: checkpoint(lambda y: F.dropout(y @ w).sin(), x, use_reentrant=False).exp(),
    "reentrant checkpoint": lambda x, w: checkpoint(lambda y, w: (y @ w).sin(), x, w, use_reentrant=True),
    "sequential checkpoint": lambda x, w: checkpoint_sequential([torch.sin, w.add, torch.cos], 2, x[0], False),
    "view written": repeated_views,
    "base written": written_base,
    "cond": lambda x, w: torch.cond(x.sum() > 0, lambda y: y @ w, lambda y: (y @ w).sin(), (x,)),
}


@pytest.mark.parametrize("program", WHOLE.values(), ids=WHOLE)
def test_gradients_of_one_graph(program):
    assert agree(gradients_of(program), fullgraph=True)["graphs"] == 1


def with_a_new_leaf(x, weight):
    point = (x * 2).detach().requires_grad_()
    (slope,) = torch.autograd.grad((point @ weight).sin().sum(), point, create_graph=True)
    return slope * x


def test_a_new_leaf_and_its_gradient_are_one_graph():
    assert agree(gradients_of(with_a_new_leaf), fullgraph=True)["graphs"] == 1


def with_a_removed_hook(x, weight):
    hidden = x @ weight
    hidden.register_hook(lambda grad: grad * 3).remove()
    return hidden.sin()


def with_custom_operators(x, weight):
    return cube(x @ weight, 0.5).sin() + torch.ops.firesteel_tests.cube(x, 2.0)


def test_a_leaf_that_the_program_drops_stays_in_the_graph():
    assert agree(gradients_of(with_a_new_leaf), fullgraph=True)["graphs"] == 1


@pytest.mark.parametrize(
    "program", [lambda x, w: InPlace.apply(x @ w).sin(), with_a_removed_hook, with_custom_operators]
)
def test_what_needs_real_tensors_is_no_graph_break(program):
    assert agree(gradients_of(program), fullgraph=True)["graphs"] >= 2


def test_an_operator_with_effects_runs_once():
    def scenario(compile):
        def program(x, counter):
            count(counter)
            return x * counter

        fast, counter = compile(program), torch.zeros(())
        return [fast(torch.randn(3), counter) for _ in range(3)], counter

    assert agree(scenario, fullgraph=True)["graphs"] == 1


def test_an_operator_with_no_fake_kernel_splits_the_graph():
    counts = agree(lambda compile: compile(lambda x: positive(x + 1) * 2)(torch.randn(8)))
    assert (counts["graphs"], counts["graph_breaks"]) == (2, 0)


OPTIMIZERS = {
    "SGD": lambda ps: torch.optim.SGD(ps, 0.1, momentum=0.9, weight_decay=0.01, nesterov=True),
    "AdamW": lambda ps: torch.optim.AdamW(ps, 0.1),
    "Adam, foreach": lambda ps: torch.optim.Adam(ps, 0.1, amsgrad=True, foreach=True),
    "AdamW, fused": lambda ps: torch.optim.AdamW(ps, 0.1, fused=True),
    "RMSprop": lambda ps: torch.optim.RMSprop(ps, 0.01),
    "Adagrad": lambda ps: torch.optim.Adagrad(ps, 0.1),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_whole_step_with_a_changing_learning_rate(make):
    def scenario(compile):
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
        optimizer = make(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        fast, losses = compile(step), []
        for _ in range(12):
            losses.append(fast(torch.randn(5, 4)))
            schedule.step()
        return losses, dict(model.state_dict())

    counts = agree(scenario, tolerance=1e-3, fullgraph=True)
    assert counts["graphs"] >= 2 and counts["recompiles"] <= 3 and not counts["reruns"]
