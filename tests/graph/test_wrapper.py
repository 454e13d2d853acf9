"""The wrapper has just the steps that a graph needs, in an order that keeps eager's behaviour."""

import pytest
import torch
from graph_harness import check, randn

import firesteel
from firesteel import pipeline
from firesteel.graph.wrapper import ir


@pytest.fixture
def wrappers(monkeypatch):
    seen, print_wrapper = [], pipeline.print_wrapper
    monkeypatch.setattr(pipeline, "print_wrapper", lambda each, *rest: seen.append(each) or print_wrapper(each, *rest))
    return seen


def kinds(steps):
    """The types of the steps on tensors and on autograd's graph, in order."""
    flat = [kinds(step.body) if hasattr(step, "body") else [type(step)] for step in steps]
    return [kind for each in flat for kind in each if kind is not ir.SetGradMode]


def test_a_pure_graph_is_called_with_no_wrapper(wrappers):
    (graph,) = check(lambda x: x.sin(), randn((3,)))
    assert wrappers[0].is_trivial and "forward" not in graph.artifact.parts


def test_an_output_that_is_a_view_is_regenerated(wrappers):
    check(lambda x: (x[1], x.sin()), randn((2, 3)))
    assert kinds(wrappers[0].steps) == [ir.CallForward, ir.Assign]


RESTRIDES = {
    "method": lambda x: x.t_(),
    "overload": lambda x: torch.ops.aten.t_.default(x),
    "keyword": lambda x: torch.ops.aten.transpose_(self=x, dim0=0, dim1=1),
}


@pytest.mark.parametrize("name", RESTRIDES)
def test_no_graph_changes_the_geometry_of_an_input(name):
    restride = RESTRIDES[name]
    check(lambda x: (x.cos(), restride(x), x[1].sin()), randn((2, 3)), randn((2, 3)))
    assert not firesteel.stats()["reruns"]


def test_a_written_input_gets_the_history_of_its_new_value(wrappers):
    check(lambda x, w: x.mul_(w).sum(), lambda: [torch.randn(3), torch.randn(3, requires_grad=True)])
    found = kinds(wrappers[0].steps)
    assert found[-4:] == [ir.CallForward, ir.AttachBackward, ir.CopyBack, ir.AttachBackward]
    assert set(found[:-4]) == {ir.CheckWritable}


def test_a_live_output_is_saved_with_no_copy(wrappers):
    check(lambda x: x.exp(), randn((3,), requires_grad=True))
    (cluster,) = wrappers[0].clusters.values()
    assert cluster.saved == wrappers[0].outputs == (ir.ResultRef(0),)
