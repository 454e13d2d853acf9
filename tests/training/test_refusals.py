"""Where eager's autograd raises, so does a compiled call's, and nowhere else."""

import pytest
import torch
from graph.graph_harness import leaves, same
from torch.autograd import Function, grad
from torch.utils.checkpoint import checkpoint

REASONS = "second time", "inplace operation", "use_reentrant", "has been modified inplace"


def reasons(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except RuntimeError as error:
        assert any(each in str(error) for each in REASONS)
        return [each in str(error) for each in REASONS]
    return [False] * len(REASONS)


def piece(hidden):
    return hidden.chunk(2)[0]


def taken_without_gradients(hidden):
    with torch.no_grad():
        return hidden[0]


@pytest.mark.parametrize("view_of", [piece, taken_without_gradients])
def test_a_view_that_cannot_follow_a_write_to_its_base_may_be_returned(view_of):
    def program(x, w):
        view = view_of(hidden := x @ w)
        return hidden.mul_(2), view

    def scenario(function):
        x, w = leaves((4, 4), (4, 4))()
        hidden, view = function(x, w)
        return grad(hidden.sum(), w), view.detach(), reasons(view.sum)

    same(scenario, program, functional=False)


@pytest.mark.parametrize("scatter", [torch.scatter, lambda *args: torch.scatter_reduce(*args, "amax")])
def test_an_operator_whose_derivative_fails_still_runs(scatter):
    def scenario(function):
        result = function(*leaves((4, 4), (4, 4))(), torch.tensor([[0, 1], [1, 0]]))
        with pytest.raises(RuntimeError, match="shape|size"):  # the source is larger than the index
            result.sum().backward()
        return result

    same(scenario, lambda x, source, index: scatter(x, 0, index, source), functional=False)


def test_a_reentrant_checkpoint_refuses_only_the_partial_passes_that_reach_it():
    def scenario(function):
        x, w, scale = leaves((4, 4), (4, 4), (4,))()
        loss = function(x, w, scale)
        after = grad(loss, scale, retain_graph=True)
        loss.backward(retain_graph=True)
        return after, x.grad, w.grad, reasons(grad, loss, x)

    same(scenario, lambda x, w, scale: (checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=True) * scale).sum())


@pytest.mark.parametrize(
    "program",
    [lambda x, w: x.relu_() + w, lambda x, w: x.mul_(2) @ w, lambda x, w: x.mul_(2) + w],
    ids=["as a result", "as an operand", "not saved"],
)
def test_an_input_that_is_written_and_saved_must_be_left_alone(program):
    def scenario(function):
        x, w = leaves((4, 4), (4, 4))()
        loss = function(hidden := x * 1, w).sum()
        before = grad(loss, (x, w), retain_graph=True)
        hidden.add_(1)
        return before, reasons(loss.backward)

    same(scenario, program)


@pytest.mark.parametrize("retain", [False, True])
def test_a_second_derivative_frees_what_it_passes_through(retain):
    def scenario(function):
        x, w = leaves((4, 4), (4, 4))()
        loss = function(x, w)
        (slope,) = grad(loss, x, create_graph=True)
        return grad(slope.square().sum(), w, retain_graph=retain), reasons(loss.backward)

    same(scenario, lambda x, w: (x @ w).sin().sum())


class Unread(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_custom_function_checks_its_saved_tensors_only_if_it_reads_them():
    def scenario(function):
        (x,) = leaves((4,))()
        loss = function(hidden := x.clone()).sum()
        hidden.add_(1)
        return grad(loss, x), grad(loss, x)

    same(scenario, lambda x: Unread.apply(x) + 1)


def test_each_result_of_a_foreach_operator_has_its_own_derivatives():
    def scenario(function):
        x, w, unused = leaves((4,), (4,), (4,))()
        first, _ = function(x, w, unused)
        first.sum().backward(retain_graph=True)
        (slope,) = grad(first.square().sum(), x, create_graph=True)
        return x.grad, unused.grad is None, slope, grad(slope.sum(), w)

    same(scenario, lambda x, w, unused: torch._foreach_mul([x, unused], [w, w]))
