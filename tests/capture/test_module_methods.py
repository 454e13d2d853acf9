"""A compiled module's methods run on the module itself, and a compiled function is of the kind that it was."""

import asyncio
import copy
import functools
import inspect
import pickle
import threading

import pytest
import torch
from capture_harness import Graphs, same
from torch import nn

import firesteel

X = torch.arange(3.0)


def exact_type(obj):
    return type(obj)


class Base(nn.Module):
    def identity(self):
        return self, exact_type(self)


class Model(Base):
    served, scale = 0, 2

    def forward(self, x):
        return x * self.scale

    def identity(self):
        type(self).served += 1
        return [*super().identity(), type(self), self.__class__, {Model: "found"}.get(type(self))]

    def both_ways(self, x):
        return self(x) + self.forward(x)

    def run(self, action):
        return action(self)

    def stream(self, x):
        try:
            while True:
                x = yield self(x)
        except KeyError:
            return "ended"

    async def serve(self, x):
        await asyncio.sleep(0)
        return self(x)

    async def serve_each(self, *inputs):
        for x in inputs:
            yield await self.serve(x)


@pytest.fixture
def compiled():
    model, graphs = Model(), Graphs()
    before = dict(vars(model))
    yield model, graphs.compile(model), graphs
    assert vars(model) == before


def test_self_is_the_module(compiled, monkeypatch):
    model, fast, _ = compiled
    monkeypatch.setattr(Model, "served", 0)
    assert fast.identity() == [model, Model, Model, Model, "found"] and Model.served == 1
    assert fast.run(lambda self: self) is fast
    assert fast.run == fast.run and fast.run.__self__ is fast and fast.run.__name__ == "run"
    assert inspect.signature(fast.run) == inspect.signature(model.run)


def test_methods_of_each_kind_reach_the_compiled_forward(compiled):
    model, fast, graphs = compiled

    async def collect():
        return [await fast.serve(X), *[y async for y in fast.serve_each(X, X)]]

    same([fast.both_ways(X) / 2, *asyncio.run(collect())], [X * 2] * 4)
    stream = fast.stream(X)
    same([next(stream), model(X), stream.send(X + 1)], [X * 2, X * 2, X * 2 + 2])
    with pytest.raises(StopIteration, match="ended"):
        stream.throw(KeyError())
    assert (graphs.calls, len(graphs)) == (7, 1)
    assert inspect.isgeneratorfunction(fast.stream) and inspect.iscoroutinefunction(fast.serve)
    assert inspect.isasyncgenfunction(fast.serve_each)


def test_the_original_stays_eager_in_other_threads(compiled):
    model, fast, graphs = compiled
    worker = threading.Thread(target=model.both_ways, args=(X,))
    fast.run(lambda self: (worker.start(), worker.join()))
    assert graphs.calls == 0


@pytest.mark.parametrize(
    "clone",
    [
        copy.copy,
        copy.deepcopy,
        lambda self: pickle.loads(pickle.dumps(self)),
        lambda self: self._replicate_for_data_parallel(),
    ],
)
def test_a_copy_made_by_a_method_is_its_own(compiled, clone):
    _, fast, _ = compiled
    duplicate = fast.run(clone)
    duplicate.scale = 5
    same(duplicate(X), X * 5)
    assert "forward" not in vars(duplicate)


def test_a_method_may_wrap_forward():
    def wrap(self):
        inner = self.forward
        self.forward = lambda x: inner(x) + 1

    fast = Graphs().compile(model := Model(), fullgraph=True)
    fast.run(wrap)
    same([fast(X), model(X), fast.both_ways(X) / 2], [X * 2 + 1] * 3)


def test_a_method_joins_the_graph_of_a_compiled_caller(compiled):
    _, fast, graphs = compiled
    same(graphs.compile(fast.both_ways, fullgraph=True)(X), X * 4)
    assert graphs.calls == 1


KINDS = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


@pytest.mark.parametrize("name", ["forward", "stream", "serve", "serve_each"])
def test_a_function_stays_of_its_kind(name):
    function, model = getattr(Model, name), Model()
    decorated = type("Decorated", (), {name: firesteel.compile(function)})()
    others = [firesteel.compile(each) for each in (function, getattr(model, name), functools.partial(function, model))]
    for fast in (getattr(decorated, name), *others):
        assert [is_kind(fast) for is_kind in KINDS] == [is_kind(function) for is_kind in KINDS]
