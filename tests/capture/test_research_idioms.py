"""Idioms of research code that look as if they depended on data, or hide behind a library's own bookkeeping."""

import copy
import functools
import threading

import pytest
import torch
from capture_harness import Graphs, counting, same
from torch.nn.attention import SDPBackend, sdpa_kernel

import firesteel

X = torch.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(dim=torch.arange(1, x.dim()).tolist()),
        lambda x: x.split(torch.tensor([1, 1, 2]).cumsum(0)[:2].tolist(), dim=1),
        lambda x: [x * rate.item() for rate in torch.linspace(0, 0.3, 3) if rate > 0],
        lambda x: x + 1 if (torch.tensor(x.shape) % 2 == 0).any() else x,
    ],
)
def test_tensors_made_from_constants_can_steer_the_program(function):
    graphs = Graphs()
    same(graphs.compile(function, fullgraph=True)(X), function(X))
    assert len(graphs) == 1


def written(x):
    values = torch.zeros(2)
    values[1:].add_(x[0, 0, 1])
    return values.tolist()


def written_with_others(x):
    count = torch.tensor(0.0)
    torch._foreach_add_([count], 1)
    return count.item()


def written_as_a_statistic(x):
    mean = torch.zeros(3)
    torch.nn.functional.batch_norm(x, mean, torch.ones(3), training=True)
    return (mean > 0).tolist()


def written_after_a_copy_was_taken(x):
    values = torch.zeros(2)
    before = values.clone()
    values += x[0, 0, :2]
    return before.tolist(), values.clone().tolist()


@pytest.mark.parametrize("backend", ["eager", None])
@pytest.mark.parametrize(
    "function",
    [
        written,
        written_with_others,
        written_as_a_statistic,
        written_after_a_copy_was_taken,
        lambda x: torch.full((2,), x.shape[0]).tolist(),
    ],
)
def test_other_tensors_are_not_taken_for_constants(function, backend):
    fast = firesteel.compile(function, fullgraph=True, backend=backend)
    for x in (X, X + 1, X.repeat(2, 1, 1), X.repeat(3, 1, 1)):
        assert fast(x) == function(x)


@pytest.mark.parametrize("backend", ["eager", None])
def test_batch_norm_with_a_cumulative_average(backend):
    plain = torch.nn.BatchNorm1d(3, momentum=None)
    fast = firesteel.compile(copy.deepcopy(plain), fullgraph=True, backend=backend)
    with counting() as events:
        for _ in range(3):
            x = torch.randn(5, 3, 4, requires_grad=True)
            torch.testing.assert_close(*[torch.autograd.grad(each(x).sin().sum(), x) for each in (fast, plain)])
            torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert (events["graphs"], events["reruns"]) == (1, 0)


def test_the_choice_of_attention_kernel_is_kept_to():
    def attend(x, choice):
        heads = x.sin().transpose(1, 2)
        with sdpa_kernel([SDPBackend.MATH] if choice is None else choice):
            return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)

    fast, x = firesteel.compile(attend, fullgraph=True), torch.randn(2, 5, 3, 8)
    for choice in (None, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        torch.testing.assert_close(fast(x, choice), attend(x, choice), check_stride=True)
    with pytest.raises(RuntimeError, match="No viable backend|No available kernel"):
        fast(x, SDPBackend.EFFICIENT_ATTENTION)
    assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()


class Plan:
    def __init__(self, rank):
        self.rank = rank


def library_operator():
    lock, axes_for = threading.Lock(), functools.cache(lambda plan: tuple(range(1, plan.rank)))

    @torch.compiler.allow_in_graph
    def total(x, *, scale):
        with lock:
            return x.sum(axes_for(Plan(x.dim()))) * scale

    return total


def test_an_allowed_function_that_cannot_be_interpreted_is_no_graph_break():
    total = library_operator()

    def loss(x):
        return total(x.sin(), scale=2).cos().sum()

    fast = firesteel.compile(loss, fullgraph=True)
    with counting() as events:
        for rows in (2, 3, 4):
            x = torch.randn(rows, 3, 4, requires_grad=True)
            torch.testing.assert_close(*[torch.autograd.grad(each(x), x) for each in (fast, loss)])
    assert events["graphs"] >= 2 and not events["graph_breaks"]


def test_an_allowed_function_keeps_its_effects(capsys):
    calls = []

    @torch.compiler.allow_in_graph
    def noisy(x):
        calls.append(1)
        print("called")
        return x * 2

    fast = Graphs().compile(lambda x: noisy(x) + 1)
    for _ in range(2):
        same(fast(X), X * 2 + 1)
    assert (calls, capsys.readouterr().out) == ([1, 1], "called\n" * 2)
