"""Records one NumPy call: converts its arguments, asks NumPy what it gives, and has a definition compute the values."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import GraphBreak, WillRaise
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import NO_KEYWORDS, Keywords
from firesteel.capture.interpreter.values import NONE, Concrete, Const, Value, Virtual, new_tuple
from firesteel.capture.tensors.arrays import ahead, traffic
from firesteel.capture.tensors.arrays.definitions.table import (
    DEFINITIONS,
    Call,
    Data,
    Operand,
    Tensors,
    Uncovered,
    numpy_call,
    require,
)
from firesteel.capture.tensors.arrays.dry_runs import DryRun, order_of
from firesteel.capture.tensors.arrays.error_state import modes_now
from firesteel.capture.tensors.arrays.values import (
    TORCH_DTYPES,
    as_virtual,
    has_elements,
    is_array,
    is_scalar,
    new_array,
    new_scalar,
    require_shared,
    tensor_of,
    torch_dtype,
    view_of,
)
from firesteel.capture.tensors.recording.op_arguments import fake_of
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.runtime.polyfills.arrays import reversed_axes
from firesteel.support.interrupts import synchronous

MOST_LISTED = 64  # numbers in a list that may each vary; NumPy converts a longer one ahead of the graph
WRITERS = frozenset({"ndarray.__setitem__", "ndarray.fill", "copyto", "add.at"})  # of their first argument
_ONLY_FOR_NUMPY = frozenset({"dtype", "order", "copy", "casting", "subok"})  # the dry run shows all that they do
HINT = "It runs in NumPy, between compiled code."


def call(tracer: TorchTracer, name: str, function: Any, args: Sequence[Value], kwargs: Keywords = NO_KEYWORDS) -> Value:
    """Trace `function(*args, **kwargs)`, whose values the definition of this name gives, if there is one."""
    try:
        require(name in DEFINITIONS, "is not compiled")
        return _Call(tracer, name, function, args, kwargs).record()
    except GraphBreak as stop:
        if name not in WRITERS:
            with suppress(ahead.NotAhead):
                return ahead.call(tracer, function, args, kwargs)
        shown = f"`{name if name.startswith('ndarray.') else f'numpy.{name}'}`"
        if type(stop) is Uncovered:
            raise GraphBreak(f"{shown} {stop.reason}", HINT) from None
        raise GraphBreak(stop.reason.replace("`numpy_call`", shown), stop.hint) from None


class _Call:
    def __init__(self, tracer: TorchTracer, name: str, function: Any, args: Sequence[Value], kwargs: Keywords) -> None:
        self.tracer, self.name, self.function = tracer, name, function
        self.definition = DEFINITIONS[name]
        self.first_op = len(tracer.graph.ops)
        self.args, self.kwargs = list(args), dict(kwargs)
        self.out = self._take_out()
        # The arguments as NumPy is given them, and as the definition is.
        self.operands: list[Value] = []
        self.options: dict[str, Value] = {}
        self.array_likes: list[Value] = []

    def record(self) -> Value:
        tracer = self.tracer
        self._convert()
        if self.name in WRITERS:
            require_shared(tracer, self.args[0])
        dry_run = DryRun(tracer, miniature=self.definition.any_size)
        found = dry_run.run(self.function, self.args, self.kwargs)
        results = list(found) if isinstance(found, (tuple, list)) else [] if found is None else [found]
        require(all(isinstance(each, (numpy.ndarray, numpy.generic)) for each in results), "gives a Python number")
        bases = [_base_of(dry_run, each) for each in results]
        modes = modes_now(tracer) if None in bases or not bases else {}
        require("under" not in modes, "is called where underflow is not ignored")
        facts = Call(
            tuple(torch_dtype(each.dtype) for each in results),
            tuple(None if base else order_of(each) for each, base in zip(results, bases)),
            self._promoted(dry_run),
            tuple(modes),
            any(mode != "warn" for mode in modes.values()),
        )
        if self.out is not None:
            return self._record_into(self.out, dry_run, facts)
        computed = self._run(facts)
        if found is None:
            return NONE
        values = [self._wrap(dry_run, *each) for each in zip(tracer.unpack(computed), results, bases, strict=True)]
        recipes, ops = tracer.scratch(ahead.Recipes).of, tracer.graph.ops[self.first_op :]
        for position, value in enumerate(values):
            if type(value) is Virtual and value not in dry_run.arrays:
                item = None if results[0] is found else position
                recipes[value] = ahead.Recipe(self.function, self.args, self.kwargs, tuple(modes), ops, item)
        return values[0] if results[0] is found else (new_list if type(found) is list else new_tuple)(values)

    def _run(self, facts: Call) -> Value:
        arguments = Const(self.name), Const(tuple(facts)), *self.operands
        try:
            computed = record(self.tracer, numpy_call, arguments, self.options)
        except WillRaise as failure:
            DryRun(self.tracer, miniature=False).run(self.function, self.args, self.kwargs)  # or else NumPy agrees
            raise Uncovered(f"is used in a way that torch refuses: {failure.reason.partition(': ')[2]}") from None
        op, gives_views = self._last_call(), None in facts.orders
        op.saved_bytes = traffic.saved_by(self.tracer, self.name, op, gives_views=gives_views)
        return computed

    def _last_call(self) -> RecordedOp:
        return next(op for op in reversed(self.tracer.graph.ops) if op.target is numpy_call)

    def _wrap(self, dry_run: DryRun, tensor: Value, result: Any, base: Value | None) -> Value:
        tracer = self.tracer
        require(dry_run.has_shape(result, fake_of(tracer, tensor).shape), "gives another shape than torch does")
        if base is None:
            return new_array(tensor) if isinstance(result, numpy.ndarray) else new_scalar(tracer, tensor)
        if result is dry_run.arrays[base]:
            return base
        viewed = as_virtual(tracer, base)
        return view_of(tracer, viewed, tensor, is_writable=result.flags.writeable, backwards=reversed_axes(result))

    def _promoted(self, dry_run: DryRun) -> torch.dtype | None:
        operands = list(map(dry_run.stand_in, self.array_likes))
        return TORCH_DTYPES.get(numpy.result_type(*operands)) if operands else None

    # `out`

    def _take_out(self) -> Value | None:
        tracer = self.tracer
        names = list(self.definition.signature.parameters)
        position = getattr(self.function, "nin", names.index("out") if "out" in names else None)
        out = self.kwargs.pop("out", NONE)
        if position == len(self.args) - 1:
            out = self.args.pop()
        if tracer.env.type_of(out) is tuple and len(items := tracer.unpack(out)) == 1:
            (out,) = items
        if tracer.env.is_object(out, None):
            return None
        require(is_array(tracer, out), "has an `out` that is not one array")
        return out

    def _record_into(self, out: Value, dry_run: DryRun, facts: Call) -> Value:
        """Compute all of the result first, as NumPy does where `out` overlaps an operand."""
        tracer = self.tracer
        require_shared(tracer, out)
        dry_run.run(self.function, self.args, {**self.kwargs, "out": out})
        target = tensor_of(tracer, out)
        is_ufunc = isinstance(self.function, numpy.ufunc)
        require(is_ufunc or facts.dtypes == (fake_of(tracer, target).dtype,), "has an `out` of another dtype")
        (result,) = tracer.unpack(self._run(facts))
        record(
            tracer, numpy_call, (Const("copyto"), Const(tuple(facts._replace(dtypes=(), orders=()))), target, result)
        )
        self._last_call().saved_bytes = -traffic.staging(tracer, fake_of(tracer, target))
        return out

    # Arguments

    def _convert(self) -> None:
        signature = self.definition.signature
        parameters = signature.parameters
        kept = {name: value for name, value in self.kwargs.items() if name in parameters or name not in _ONLY_FOR_NUMPY}
        try:
            signature.bind(*self.args, **kept)
        except synchronous(TypeError):
            DryRun(self.tracer, miniature=False).run(self.function, self.args, self.kwargs)
            names = "".join(f", such as `{name}`" for name in sorted(kept.keys() - parameters.keys())[:1])
            raise Uncovered(f"has arguments that are not compiled{names}") from None
        positional = [each for each in parameters.values() if each.kind is not each.KEYWORD_ONLY]
        for position, value in enumerate(self.args):
            self.args[position], operand = self._argument(positional[min(position, len(positional) - 1)], value)
            self.operands.append(operand)
        for name, value in kept.items():
            self.kwargs[name], self.options[name] = self._argument(parameters[name], value)

    def _argument(self, parameter: inspect.Parameter, value: Value) -> tuple[Value, Value]:
        tracer, kind = self.tracer, parameter.annotation
        if kind is None or (parameter.default is None and tracer.env.is_object(value, None)):
            require(parameter.name != "out" or tracer.env.is_object(value, None), "has `out` among other arguments")
            return value, NONE
        if kind == Tensors:
            require(is_array(tracer, value) or tracer.env.type_of(value) in (tuple, list), "is given an iterator")
            value = new_tuple(as_array(tracer, each) for each in tracer.unpack(value))
        elif kind in (Tensor, Tensor | None, Operand, Operand | None):
            is_number = tracer.env.is_instance(value, (int, float, numpy.generic))
            value = value if is_number and kind not in (Tensor, Tensor | None) else as_array(tracer, value)
            self.array_likes.append(value)
        else:
            value = _mapped(tracer, value, self._as_it_is if kind == Data else self._as_number)
        return value, _mapped(tracer, value, self._in_graph)

    def _as_it_is(self, value: Value) -> Value:
        require(self.tracer.env.type_of(value) not in (str, bytes, range), "is given text or a range")
        return value

    def _as_number(self, value: Value) -> Value:
        require(not is_array(self.tracer, value), "has an array where numbers are usual")
        return self.tracer.apply(number_in, value) if is_scalar(self.tracer, value) else value

    def _in_graph(self, value: Value) -> Value:
        tracer = self.tracer
        if has_elements(tracer, value):
            return tensor_of(tracer, value)
        if isinstance(value, Concrete) and tracer.env.is_instance(value, numpy.generic):
            torch_dtype(value.obj.dtype)
            return tracer.apply(numpy.generic.item, value)
        require(not tracer.env.is_instance(value, Tensor), "is given a tensor")
        return value


def number_in(scalar: Any) -> Any:
    return scalar.item()


def as_array(tracer: TorchTracer, value: Value) -> Value:
    return value if has_elements(tracer, value) else call(tracer, "asarray", numpy.asarray, [value])


def _mapped(tracer: TorchTracer, value: Value, function: Callable[[Value], Value]) -> Value:
    """Copy nested sequences, applying a function to their leaves. The bounds of a slice become Python's ints."""
    cls = tracer.env.type_of(value)
    if cls is slice:
        bounds = {name: tracer.env.field(value, name) for name in ("start", "stop", "step")}
        read = {name: tracer.apply(number_in, each) for name, each in bounds.items() if has_elements(tracer, each)}
        return Virtual(slice, **bounds | read)
    if not issubclass(cls, (tuple, list)):
        return function(value)
    items = tracer.items(value).all()
    is_data = len(items) > MOST_LISTED and not (type(items[0]) is Const or has_elements(tracer, items[0]))
    require(not is_data, "is given a long list")
    return (new_list if issubclass(cls, list) else new_tuple)([_mapped(tracer, item, function) for item in items])


def _base_of(dry_run: DryRun, result: Any) -> Value | None:
    """Return the argument whose memory a result shares, if any."""
    arrays = dry_run.arrays.items() if isinstance(result, numpy.ndarray) else ()
    return next((value for value, each in arrays if each is result or numpy.may_share_memory(each, result)), None)
