"""Past each stated limit, the program still runs, and the user hears of it once."""

import sys
import traceback
import warnings

import pytest
import torch
from capture_harness import Graphs, counting, same

import firesteel
from firesteel.capture.interpreter import limits
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

X = torch.linspace(-1, 1, 4)


@pytest.fixture
def low_limits(monkeypatch):
    """The real ones take seconds to reach, and only a loop that cannot be rolled reaches them."""
    monkeypatch.setattr(TorchTracer, "can_roll", lambda tracer: False)
    for name, value in {"MAX_ITERATIONS": 200, "LONG_LOOP": 20, "LONG_LOOP_NODES": 100, "MAX_WORK": 20_000}.items():
        monkeypatch.setattr(limits, name, value)


def by_name(x, name):
    return x + len(name) if name == name.lower() and getattr(torch, name) else x


NAMES = ["sin", "cos", "tan", "exp", "log", "abs"]


def test_past_the_recompile_limit_new_variants_run_eagerly_with_one_warning():
    graphs = Graphs()
    fast = graphs.compile(by_name, recompile_limit=2)
    with pytest.warns(firesteel.FiresteelWarning, match=r"(?s)recompile_limit=2.*name == .*by_name") as caught:
        for name in NAMES:
            same(fast(X, name), X + 3)
    assert [each.filename for each in caught] == [__file__]
    assert (len(graphs), graphs.calls) == (2, 2)
    fast(X, "sin")
    assert graphs.calls == 3


def test_under_fullgraph_the_recompile_limit_raises():
    fast = Graphs().compile(by_name, recompile_limit=2, fullgraph=True)
    with pytest.raises(firesteel.RecompileLimitError, match="name == "):
        for name in NAMES:
            fast(X, name)


def test_the_limit_after_a_break_finishes_the_frames_in_cpython():
    def program(x, name):
        with torch.no_grad():
            x = x * 2
            firesteel.graph_break()
            return by_name(x, name)

    fast = Graphs().compile(program, recompile_limit=2)
    with pytest.warns(firesteel.FiresteelWarning):
        for name in NAMES:
            same(fast(X, name), X * 2 + 3)
            assert torch.is_grad_enabled()


def test_instances_of_one_class_share_their_code():
    graphs = Graphs()
    layers = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()) for _ in range(40)]
    compiled, apply = [graphs.compile(layer) for layer in layers], graphs.compile(lambda layer, x: layer(x))
    with warnings.catch_warnings(action="error"):
        for layer, fast in zip(layers, compiled):
            same(fast(X), layer(X))
            same(apply(layer, X), layer(X))
    assert (len(graphs), graphs.calls) == (2, 80)


def test_a_million_iterations_of_python_are_not_traced_one_by_one():
    def program(x, iterations):
        total = 0
        for iteration in range(iterations):
            total += iteration & 3
        return x + total

    with counting() as events:
        same(Graphs().compile(program)(X, 1_000_000), X + 1_500_000)
    assert (events["segments"], events["graph_breaks"]) == (2, 1)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_long_loop_of_tensor_work_compiles_its_body_once(fullgraph, low_limits):
    def program(x):
        for _ in range(limits.MAX_ITERATIONS * 2):
            x = ((x * 0.5).sin() + 0.25).cos().abs()
        return x

    graphs = Graphs()
    same(graphs.compile(program, fullgraph=fullgraph)(X), program(X))
    assert len(graphs.operators) <= 15
    assert graphs.calls == limits.MAX_ITERATIONS * 2


def test_a_long_while_loop_is_split_too(low_limits):
    def program(x, iterations):
        iteration = 0
        while iteration < iterations:
            x, iteration = ((x * 0.5).sin() + 0.25).cos().abs(), iteration + 1
        return x

    graphs = Graphs()
    same(graphs.compile(program)(X, 500), program(X, 500))
    assert 5 <= len(graphs.operators) <= 20


def descend(x, depth):
    return descend(x + 1, depth - 1) * 1 if depth else x


def descend_with_breaks(x, depth):
    firesteel.graph_break()
    return descend_with_breaks(x + 1, depth - 1) * 1 if depth else x


@pytest.mark.parametrize("program", [descend, descend_with_breaks])
def test_deep_recursion_makes_few_segments(program):
    depth = min(sys.getrecursionlimit() - 200, 700)
    with counting() as events:
        same(Graphs().compile(program)(X, depth), program(X, depth))
    assert events["segments"] <= 8


@pytest.mark.parametrize("program", [descend, descend_with_breaks])
def test_endless_recursion_raises_as_it_does_eagerly(program):
    with pytest.raises(RecursionError):
        Graphs().compile(program)(X, -1)


def test_exponential_recursion_runs_eagerly(low_limits):
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    with counting() as events:
        same(Graphs().compile(lambda x: x + fibonacci(24))(X), X + 46368)
    assert events["graph_breaks"] == 1


def test_a_huge_container_is_left_to_cpython():
    numbers, graphs = list(range(limits.MAX_ITEMS * 10)), Graphs()
    same(graphs.compile(lambda x: (x * 2 + len(tuple(numbers))).sin())(X), (X * 2 + len(numbers)).sin())
    assert "sin" in graphs.operators


def test_a_call_near_the_recursion_limit_runs_eagerly():
    def descend(depth):
        return descend(depth - 1) if depth else fast(torch.ones(2))

    firesteel.compile(lambda x: x.cos())(torch.ones(2))
    firesteel.reset()
    fast = firesteel.compile(lambda x: x.sin())
    result = descend(sys.getrecursionlimit() - len(traceback.extract_stack()) - 60)
    assert torch.allclose(result, torch.ones(2).sin()) and not firesteel.stats()["faults"]
