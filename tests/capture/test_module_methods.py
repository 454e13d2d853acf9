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
from torch.utils.checkpoint import checkpoint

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


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.ReLU()) for _ in range(2))
        self.memory = nn.GRU(3, 3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def translate(self, x):
        return self.layers[1][0](self(self.encoder(x)))

    def pieces(self, x):
        for layer in self.layers:
            yield layer(x)

    def run(self, action):
        return action(self)


@pytest.fixture
def translator():
    model, graphs = Translator(), Graphs()
    before = [dict(vars(each)) for each in model.modules()]
    yield model, graphs.compile(model), graphs
    assert [vars(each).keys() for each in model.modules()] == [each.keys() for each in before]


def test_the_submodules_that_a_method_calls_run_compiled(translator):
    model, fast, graphs = translator
    for calls in (3, 6, 9):
        same(fast.translate(X), model.translate(X))
        assert (len(graphs), graphs.calls) == (3, calls)
    same(list(fast.pieces(X)), list(model.pieces(X)))
    assert (len(graphs), graphs.calls) == (4, 11)


def test_submodules_stay_eager_in_other_threads_and_inside_a_break(translator):
    model, fast, graphs = translator
    worker = threading.Thread(target=model.translate, args=(X,))
    fast.run(lambda self: (worker.start(), worker.join()))
    firesteel.disable(model.encoder)
    same(fast.run(lambda self: self.encoder(X)), model.encoder(X))
    assert graphs.calls == 0
    del model.encoder.forward


def test_code_that_was_compiled_outside_a_method_serves_inside_it(translator):
    model, fast, graphs = translator
    outside = graphs.compile(lambda x: model.encoder(x))
    same([outside(X), fast.run(lambda self: outside(X)), outside(X)], [model.encoder(X)] * 3)
    assert len(graphs) == 1


def test_a_submodules_hooks_run_once_and_later_code_is_seen(translator):
    model, fast, _ = translator
    seen = []
    with model.encoder.register_forward_hook(lambda module, args, result: seen.append(module)):
        for _ in range(3):
            fast.translate(X)
    assert seen == [model.encoder] * 3
    for _ in range(3):
        fast(X)
    model.layers[1]._compiled_call_impl = lambda x: X + 7
    same([fast(X), fast.run(lambda self: self.layers[1](X))], [X + 7] * 2)
    del model.layers[1]._compiled_call_impl


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_a_submodule_made_by_a_method_is_its_own(translator, clone):
    _, fast, _ = translator
    duplicate = fast.run(lambda self: clone(self.memory))  # whose `__getstate__` is not `Module`'s
    duplicate.forward = lambda x: x * 5
    same([duplicate(X), firesteel.compile(duplicate, backend="eager", fullgraph=True)(X)], [X * 5] * 2)


def test_exclude_names_a_submodules_layers_from_the_top():
    model = Translator().eval()
    model.encoder = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    fast, before = firesteel.compile(model, quantize="int8", exclude="encoder.1"), firesteel.stats()
    with torch.no_grad():
        fast.run(lambda self: self.encoder(torch.randn(4, 64)))
    assert (firesteel.stats() - before)["layers_quantized"] == 1


def test_a_submodules_own_call_runs_once(translator):
    class Doubled(nn.Linear):
        def __call__(self, x):
            return super().__call__(x + 1) * 2

    model, fast, graphs = translator
    model.encoder[0] = Doubled(3, 3)
    for _ in range(2):
        same(fast.run(lambda self: self.encoder[0](X)), model.encoder[0](X))
    assert graphs.calls == 2


@pytest.mark.parametrize("part", [lambda self: self.encoder, lambda self: self], ids=["submodule", "forward"])
def test_a_checkpoint_in_a_method_is_repeated_as_it_ran(part):
    torch.manual_seed(0)
    model, x = Translator(), torch.randn(3, 3, requires_grad=True)
    fast = firesteel.compile(model)

    def loss(self):
        return checkpoint(part(self), x, use_reentrant=False).sum()

    for _ in range(3):
        same(torch.autograd.grad(fast.run(loss), x), torch.autograd.grad(loss(model), x))


def test_a_method_in_a_checkpoint_runs_compiled(translator):
    _, fast, graphs = translator
    checkpoint(fast.run, lambda self: self.encoder(X), use_reentrant=False).sum().backward()
    assert graphs.calls == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_method_may_script_a_submodule():
    fast = Graphs().compile(model := Translator())
    same(fast.run(lambda self: torch.jit.script(self.encoder))(X), model.encoder(X))
