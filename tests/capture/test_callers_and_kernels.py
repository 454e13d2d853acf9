"""Code that looks beyond its own frame: at its callers, or from inside a custom operator or a module's method."""

import collections
import enum
import gc
import inspect
import logging
import sys
import typing
import weakref

import pytest
import torch

import firesteel

X = torch.arange(3.0)
SEEN = []


@pytest.mark.parametrize(
    "make",
    [
        lambda: collections.namedtuple("Made", "a b"),
        lambda: typing.NamedTuple("Made", [("a", int)]),
        lambda: enum.Enum("Made", "a b"),
        lambda: typing.TypeVar("Made"),
    ],
)
def test_a_type_that_is_made_inside_belongs_to_its_callers_module(make):
    fast = firesteel.compile(lambda x: (x * 2, make()))
    assert [fast(X)[1].__module__ for _ in range(3)] == [__name__] * 3


def test_a_frame_that_cpython_takes_over_finds_its_callers():
    def inner():
        return [(frame.f_code.co_name, frame.f_lineno) for frame in (sys._getframe(1), sys._getframe(2))]

    def middle():
        return inner()

    def outer(x):
        return x * 2, middle()

    fast = firesteel.compile(outer)
    assert [fast(X)[1] for _ in range(3)] == [outer(X)[1]] * 3


def test_a_log_record_names_the_caller_that_its_stacklevel_asks_for(caplog):
    def note():
        logging.getLogger(__name__).warning("note", stacklevel=2)

    def function(x):
        note()
        return x * 2

    fast = firesteel.compile(function)
    for call in (function, fast, fast, fast):
        call(X)
    assert [(each.funcName, each.lineno) for each in caplog.records] == [("function", caplog.records[0].lineno)] * 4


@torch.library.custom_op("kernels::scaled_rows", mutates_args=())
def scaled_rows(x: torch.Tensor) -> torch.Tensor:
    result = torch.zeros(x.shape, dtype=torch.float32)
    for at, value in enumerate(x.tolist()):
        result[at] = value * at
    return result


@torch.library.custom_op("kernels::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    SEEN.append(None)
    return x * torch.arange(3)


@torch.library.custom_op("kernels::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x * torch.arange(3) + torch.rand(3) * 0


for each in (scaled_rows, counted, noisy):
    each.register_fake(torch.empty_like)


@pytest.mark.parametrize(("operator", "stays"), [(scaled_rows, True), (counted, False), (noisy, False)])
def test_only_an_operator_that_just_computes_stays_in_a_graph_that_asked_is_compiling(operator, stays):
    def function(x):
        if torch.compiler.is_compiling():
            return operator(x * 2) + 1, True
        return operator(x) * 2 + 1, False

    firesteel.reset()
    SEEN.clear()
    fast = firesteel.compile(function)
    for x in (X, X + 1, X + 2):
        result, was_compiling = fast(x)
        assert torch.equal(result, x * X * 2 + 1)
        assert was_compiling == stays
    assert len(SEEN) == (3 if operator is counted else 0)
    assert (firesteel.stats()["segments"] == 1) == stays


class Doubler(torch.nn.Module):
    def forward(self, x):
        return x * 2

    def predict(self, x):
        return self(x)

    def has_a_method(self):
        fast = firesteel.compile(lambda: inspect.ismethod(self.forward))
        return [inspect.ismethod(self.forward), fast(), fast()]


def test_forward_is_still_a_method_to_the_modules_other_methods():
    assert firesteel.compile(Doubler()).has_a_method() == [True] * 3


def test_a_method_follows_each_change_of_forward_and_keeps_nothing_alive(monkeypatch):
    module = Doubler()
    fast, names = firesteel.compile(module), set(vars(module))
    assert [fast.predict(X)[1] for _ in range(3)] == [2] * 3
    module.forward = lambda x: x * 3
    assert [fast.predict(X)[1] for _ in range(3)] == [3] * 3
    del module.forward
    monkeypatch.setattr(Doubler, "forward", lambda self, x: x * 4)
    assert [fast.predict(X)[1] for _ in range(3)] == [4] * 3
    assert set(vars(module)) == names

    alive = weakref.ref(module)
    gc.disable()
    try:
        del module, fast
        assert alive() is None
    finally:
        gc.enable()
