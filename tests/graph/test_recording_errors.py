"""A graph runs operator by operator only for a known reason. Any other error while it is recorded is a fault."""

import pytest
import torch

import firesteel
from firesteel.graph.functionalize import trace
from firesteel.graph.functionalize.functionalizer import Functionalizer


def fail(*args, **kwargs):
    raise RuntimeError("planted")


@pytest.mark.parametrize("planted", ["call", "read"])
@pytest.mark.parametrize("trains", [False, True])
def test_an_error_in_functionalization_is_a_fault(monkeypatch, planted, trains):
    monkeypatch.setattr(Functionalizer, planted, fail)
    with pytest.raises(firesteel.CompilerError, match="planted"):
        firesteel.compile(lambda x: x.t().sin())(torch.ones(2, 3, requires_grad=trains))


def test_an_error_in_the_search_for_mutations_is_a_fault(monkeypatch):
    monkeypatch.setattr(trace, "_like", fail)
    with pytest.raises(firesteel.CompilerError, match="planted"):
        firesteel.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))


@pytest.mark.parametrize(
    ("function", "message"), [(lambda x: x.exp().mul_(2), "modified by an inplace"), (lambda x: x.igamma(x), "igamma")]
)
def test_a_backward_pass_that_eager_refuses_is_no_fault(function, message):
    firesteel.reset()
    result = firesteel.compile(function)(torch.ones(2, requires_grad=True))
    assert firesteel.stats()["graphs_run_as_captured"] == 1
    with pytest.raises(RuntimeError, match=message):
        result.sum().backward()
