"""No thread ever draws numbers that another draw has had, and a program that draws alone gets eager's."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

import firesteel
from firesteel.runtime.transactions.random_streams import RandomState
from firesteel.verify.replay import RepeatableCall


@pytest.fixture
def loader():
    """Draws a number on another thread, which stays alive."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        drawn = []
        yield drawn, lambda: drawn.append(pool.submit(lambda: int(torch.randint(2**62, ()))).result())


def later_draws():
    return {int(torch.randint(2**62, ())) for _ in range(200)}


def lookup(x, index):
    return F.dropout(x) + torch.rand(8) + x[index]


def fail(fast):
    with pytest.raises(IndexError):
        fast(torch.ones(8), torch.tensor([99]))


def test_a_failed_call_leaves_eagers_stream_beside_an_idle_thread(loader):
    def observed(function):
        torch.manual_seed(0)
        results = [function(torch.ones(8), torch.tensor([1])) for _ in range(2)]
        fail(function)
        return results, torch.rand(3)

    firesteel.reset()
    torch.testing.assert_close(observed(firesteel.compile(lookup)), observed(lookup))
    assert firesteel.stats()["reruns"] == 1


def test_a_failed_call_takes_back_nothing_once_another_thread_has_drawn(loader, monkeypatch):
    (drawn, draw), fast, take_back = loader, firesteel.compile(lookup), RandomState.take_back
    fast(torch.ones(8), torch.tensor([1]))
    monkeypatch.setattr(RandomState, "take_back", lambda self, again: draw() or take_back(self, again))
    fail(fast)
    assert drawn and later_draws().isdisjoint(drawn)


@pytest.mark.parametrize("has_break", [False, True])
def test_checks_of_both_passes_repeat_no_draw_of_another_thread(loader, monkeypatch, has_break):
    (drawn, draw), following = loader, RepeatableCall.replaying

    @contextlib.contextmanager
    def among_draws(call):
        draw()
        with following(call) as operands:
            draw()
            yield operands
        draw()

    monkeypatch.setattr(RepeatableCall, "replaying", among_draws)
    firesteel.reset()
    fast = firesteel.compile(lambda x: (F.dropout(x).tanh().sum(), has_break and print(end=""))[0])
    for create_graph in (False, True, True):
        x = torch.ones(8, requires_grad=True)
        score = fast(x)
        draw()
        torch.autograd.grad(score, x, create_graph=create_graph)
        draw()
    assert len(set(drawn)) == len(drawn) and later_draws().isdisjoint(drawn)
    assert firesteel.stats()["graphs_verified"] == 2  # the function, and its derivative
    assert firesteel.stats()["backward_graphs_verified"] == 1
