"""Calls that break too often to gain are left to eager, and `perf_hints` says so once."""

import logging

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.runtime import payoff


@pytest.fixture
def hints(caplog):
    firesteel.reset()
    with caplog.at_level(logging.INFO, "firesteel.artifacts.perf_hints"):
        yield lambda: [record.getMessage() for record in caplog.records if record.name.endswith("perf_hints")]


def halving(x, big=None):
    for _ in range(8):
        x = x.sin() if x.sum() > 0 else x.cos()
    return x if big is None else big.tanh() + x.sum()


def is_native(call):
    with torch.profiler.profile() as profile:
        call()
    return "aten::sin" not in {event.name for event in profile.events()}


def test_losing_calls_rest_and_are_tried_again(hints, monkeypatch):
    monkeypatch.setattr(payoff, "REST_CALLS", 3)
    fast, x = firesteel.compile(halving), torch.ones(2, requires_grad=True)
    expected = torch.autograd.grad(halving(x).sum(), x)
    for _ in range(payoff.LEAST_CALLS - 1):
        torch.testing.assert_close(torch.autograd.grad(fast(x).sum(), x), expected)
    assert [is_native(lambda: fast(x)) for _ in range(6)] == [True, False, False, False, True, False]
    saved_and_repeated = checkpoint(fast, x, use_reentrant=False)
    for _ in range(2):
        fast(x)
    torch.testing.assert_close(torch.autograd.grad(saved_and_repeated.sum(), x), expected)
    (said,) = [hint for hint in hints() if "gains nothing" in hint]
    assert "x.sum() > 0" in said


def test_a_call_with_real_work_after_its_breaks_stays_compiled():
    fast, x, big = firesteel.compile(halving), torch.ones(2, requires_grad=True), torch.ones(5000)
    for _ in range(2 * payoff.LEAST_CALLS):
        fast(x, big)
    assert is_native(lambda: fast(x, big))


@pytest.mark.parametrize(
    ("program", "why"),
    [
        (lambda x: x.shape, "it has no tensor operations"),
        (lambda x: x * 2, "too few operations"),
        (lambda x: torch.fft.rfft(x.detach()), "ATen does all of its work"),
    ],
)
def test_a_call_that_gains_nothing_says_why_once(hints, program, why):
    fast = firesteel.compile(program, dynamic=False)
    for size in (3, 4):
        fast(torch.ones(size, requires_grad=True))
    assert sum(why in hint for hint in hints()) == 1
    assert len(set(hints())) == len(hints())


def test_each_pass_gets_the_gradients_that_it_asks_for():
    a, b = (torch.randn(3, requires_grad=True) for _ in range(2))
    program = lambda x: (x * a).sin() * b
    fast = firesteel.compile(program)
    for leaves in ([a, b], [a], [b], [b, a]):
        ours, eager = (torch.autograd.grad(each(each(a + 1)).sum(), leaves) for each in (fast, program))
        torch.testing.assert_close(ours, eager)
    assert firesteel.stats()["backward_graphs_verified"]
