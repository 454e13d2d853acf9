"""`torch.compile(backend="firesteel")`: torch captures, and firesteel compiles."""

import copy
from importlib import metadata

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel import drop_in


@pytest.fixture(autouse=True)
def fresh():
    firesteel.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def backend():
    """By name where firesteel is installed, and not merely on the path."""
    return "firesteel" if metadata.entry_points(group="torch_dynamo_backends", name="firesteel") else drop_in.backend


def test_dynamic_sizes_take_one_graph(backend):
    def pool(x, scale):
        return (x.reshape(x.shape[0] * 2, -1).softmax(-1) * scale).sum(0) / x.shape[0]

    fast = torch.compile(pool, backend=backend, dynamic=True, fullgraph=True)
    for rows in (3, 5, 8, 13):
        x = torch.randn(rows, 6)
        torch.testing.assert_close(fast(x, 3), pool(x, 3))
        assert not vars(x)
    assert firesteel.stats()["graphs"] == 1 and firesteel.stats()["kernels"] and not firesteel.stats()["graph_breaks"]


def test_floats_that_torch_makes_symbolic_break_no_graph(backend):
    model = torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.Dropout(0.3)).eval().requires_grad_(False)
    fast, x = torch.compile(model, backend=backend, dynamic=True), torch.randn(3, 6)
    torch.testing.assert_close(fast(x), model(x))
    assert firesteel.stats()["graphs"] == 1 and not firesteel.stats()["graph_breaks"]
    model[0].eps = 0.5
    torch.testing.assert_close(fast(x), model(x))


def test_training_with_the_whole_step_under_torch_compile(backend):
    def step(model, x):
        loss = model(x).square().mean()
        loss.backward()
        return loss.detach()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    twin, fast = copy.deepcopy(model), torch.compile(step, backend=backend)
    for rows in (6, 6, 9, 11):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fast(twin, x), step(model, x))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    torch.testing.assert_close([each.grad for each in twin.parameters()], [each.grad for each in model.parameters()])
    assert firesteel.stats()["kernels"] and not firesteel.stats()["graph_breaks"]
    assert firesteel.stats()["segments"] == firesteel.stats()["graphs"] <= 3  # torch has not traced our backward pass


def test_a_checkpoint_recomputes_with_the_same_dropout_mask(backend):
    def program(x):
        return checkpoint(lambda y: torch.nn.functional.dropout(y.sin(), 0.5).cos(), x, use_reentrant=False)

    def step(function):
        torch.manual_seed(0)
        y = function(x := torch.randn(8, 4, requires_grad=True))
        return y, torch.autograd.grad(y.sum(), x), torch.rand(1)

    torch.testing.assert_close(step(torch.compile(program, backend=backend, fullgraph=True)), step(program))
    assert firesteel.stats()["graphs"] == 1 and firesteel.stats()["kernels"] and not firesteel.stats()["graph_breaks"]


def test_an_operator_that_takes_graphs_is_one_break(backend):
    def program(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)) + 1

    fast = torch.compile(program, backend=backend, fullgraph=True)
    for x in (torch.ones(3), -torch.ones(3)):
        torch.testing.assert_close(fast(x), (x.sin() if x.sum() > 0 else x.cos()) + 1)
    assert firesteel.stats()["graph_breaks"] == 1 and firesteel.stats()["kernels"]


def test_options_reach_firesteel(backend):
    seen = []
    options = {"passes": [lambda module: seen.append(module) or module]}
    torch.testing.assert_close(
        torch.compile(lambda x: x.cos(), backend=backend, options=options)(torch.zeros(2)), torch.ones(2)
    )
    assert seen
