"""Has NumPy itself make a pure call in each call's guards, ahead of the graph.

That serves where Python needs a value while tracing, as a branch does, and for what no definition covers. An array
that the graph computes takes part by its *recipe*: the calls that have made it from arrays and numbers from outside.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.exits import GraphBreak, WillRaise
from firesteel.capture.interpreter.tracer import Keywords
from firesteel.capture.interpreter.values import Concrete, Known, Value, Virtual
from firesteel.capture.tensors.arrays.error_state import modes_now
from firesteel.capture.tensors.arrays.values import TENSOR, dtype_of, has_elements, is_array
from firesteel.capture.tensors.recording.op_arguments import fake_of
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.kinds import Truth
from firesteel.guards.sources import Source, literal, named, tuple_source
from firesteel.process.quiet import capturing_warnings
from firesteel.runtime.polyfills.arrays import strictly
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.symbolic import hint_of

SMALL = 4096  # elements, up to which it costs little to have NumPy do what the graph could
MOST_CALLS = 32  # in a chain of recipes, so that a loop that runs until it converges breaks and is not unrolled


class NotAhead(GraphBreak):
    def __init__(self) -> None:
        super().__init__("NumPy code needs the data of a tensor")


class Recipe(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Value]  # no list among them can change
    kwargs: Keywords
    errors: tuple[str, ...]  # those that were reported at the time
    ops: Sequence[RecordedOp]
    item: int | None  # of the call's results


class Recipes:
    def __init__(self) -> None:
        self.of: dict[Value, Recipe] = {}
        self.followed: dict[Value, Real] = {}


class Real(NamedTuple):
    obj: Any
    source: Source


def call(
    tracer: TorchTracer, function: Any, args: Sequence[Value], kwargs: Keywords, *, only_if_small: bool = False
) -> Value:
    """Raise NotAhead if an operand cannot be had, or if the call would write or share what the graph has."""
    evaluation = _Evaluation(tracer, only_if_small)
    obj, source = evaluation.call(function, args, kwargs, tuple(modes_now(tracer)), may_be_view=False)
    for op in evaluation.ops:
        op.optional = True
    if next(leaves(obj, numpy.ndarray), None) is None:
        return folding.adopt(tracer, obj, source)
    return tracer.env.found(obj, source)


class _Evaluation:
    def __init__(self, tracer: TorchTracer, only_if_small: bool) -> None:
        self.tracer = tracer
        self.only_if_small = only_if_small
        self.recipes = tracer.scratch(Recipes)
        self.ops: list[RecordedOp] = []  # those whose work, and whose checks, the guards have taken over
        self.copies: list[Any] = []  # NumPy's arrays for those of the graph
        self.depth = 0
        self.seen: set[Value] = set()
        graph = tracer.graph
        self.inputs_are_written = graph.has_inputs and graph.inputs.writes() > 0

    def call(
        self, function: Any, args: Sequence[Value], kwargs: Keywords, errors: tuple[str, ...], *, may_be_view: bool
    ) -> Real:
        if self.inputs_are_written and self.tracer.graph.loop_depth:  # all turns would share one array
            raise NotAhead
        positional = list(map(self.real, args))
        keywords = {name: self.real(value) for name, value in kwargs.items()}
        given = [each.obj for each in positional], {name: each.obj for name, each in keywords.items()}
        try:
            with capturing_warnings() as warned:
                for objects, options in map_leaves(_read_only, given, numpy.ndarray), given:  # the first cannot write
                    result = strictly(errors, function, *objects, **options)
        except synchronous(Exception) as error:
            if "read-only" in str(error):
                raise NotAhead from None
            raise WillRaise(f"{type(error).__name__}: {error}") from None
        results = leaves(result, numpy.ndarray)
        if warned or (not may_be_view and any(numpy.may_share_memory(a, b) for a in results for b in self.copies)):
            raise NotAhead
        env = self.tracer.env
        sources = literal(errors), env.refer_to(function), *(each.source for each in positional)
        source = env.refer_to(strictly).call(*sources, **{name: each.source for name, each in keywords.items()})
        # Equal calls give different arrays, so each has a source of its own.
        return Real(result, dataclasses.replace(source, serial=next(self.tracer.serials)))

    def real(self, value: Value) -> Real:
        tracer, env = self.tracer, self.tracer.env
        cls = env.type_of(value)
        if isinstance(value, Concrete) and (is_array(tracer, value) or issubclass(cls, numpy.dtype)):
            return self._from_outside(value)
        if has_elements(tracer, value):
            return self._follow(value)
        if cls in (tuple, list):
            parts = list(map(self.real, tracer.items(value).all()))
            listed = tuple_source(each.source for each in parts)
            source = listed if cls is tuple else named("list").call(listed)
            return Real(cls(each.obj for each in parts), source)
        try:
            plain = folding.reify(tracer, value)
        except GraphBreak:
            raise NotAhead from None
        return Real(plain.obj, plain.source())

    def _from_outside(self, value: Concrete) -> Real:
        env, source = self.tracer.env, self.tracer.env.source_of(value)
        if not isinstance(value.obj, numpy.ndarray):
            dtype_of(self.tracer, value)
        elif self.inputs_are_written:  # the array may share that memory
            raise NotAhead
        elif type(value) is Known:
            env.guard(Truth(source.attribute("dtype").attribute("hasobject"), value.obj.dtype.hasobject))
            if value.obj.dtype.hasobject or (self.only_if_small and value.obj.size > SMALL):
                raise NotAhead
        return Real(value.obj, source)

    def _follow(self, array: Value) -> Real:
        assert type(array) is Virtual
        recipe, fake = self.recipes.of.get(array), fake_of(self.tracer, array.fields[TENSOR])
        if recipe is None or self.depth == MOST_CALLS or self.tracer.graph.inputs.cache.aliases(fake).writes:
            raise NotAhead
        if self.only_if_small and (hint_of(fake.numel()) or 0) > SMALL:
            raise NotAhead
        if array not in self.seen:
            self.seen.add(array)
            self.depth += 1
            made = self.call(recipe.function, recipe.args, recipe.kwargs, recipe.errors, may_be_view=True)
            self.depth -= 1
            if recipe.item is not None:
                made = made._replace(obj=made.obj[recipe.item], source=made.source.item(recipe.item))
            self.recipes.followed.setdefault(array, made)  # an earlier one is in the guards already
            self.ops += recipe.ops
        self.copies += leaves(self.recipes.followed[array].obj, numpy.ndarray)
        return self.recipes.followed[array]


def _read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view
