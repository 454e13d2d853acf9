"""The list of a segment's recorded operations, and the interpreter's values for their results."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value, is_plain, new_tuple
from firesteel.capture.tensors.recording.graph_inputs import GraphInputs
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.traced_modes import TracedModes
from firesteel.process.quiet import quiet
from firesteel.torch_api.fakes.mode import activated
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, constant_of, expression, hint_of
from firesteel.torch_api.tracing import function_modes_hidden

DATA_HINT = "Use `torch.where` or `torch.cond`, state the fact with `torch._check`, or accept the split."


class OpRecorder:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.size = 0  # operations recorded; each one also resets `tracer.work`
        self.ops: list[RecordedOp] = []
        self.modes = TracedModes(tracer.env, self.add)
        self.numbers: dict[Any, Symbolic] = {}  # by sympy expression, so that a size is one value however it is read
        self.hooked: list[tuple[torch.Tensor, int]] = []  # fakes that get a hook after the graph, and their versions
        self.batch_levels = 0  # calls of vmap that are under way
        self.skipped_modes = 0  # torch function modes that the program is in, and that the trace does without
        self.replays_warnings = False  # the segment gives its operators' warnings, so ATen must not give them too
        self.needs_eager = False  # the graph must run operator by operator, as when it reads beyond an input's elements

    @cached_property
    def inputs(self) -> GraphInputs:
        """The inputs are set up at the first tensor operation, so that other segments need no guard on modes."""
        self.modes.require_plain_dispatch()
        return GraphInputs(self.tracer)

    @property
    def has_inputs(self) -> bool:
        return "inputs" in vars(self)

    # Recording

    def op_of(self, tensor: Value) -> RecordedOp:
        """Return the op that produces a tensor. A tensor from outside becomes an input."""
        if type(tensor) is Symbolic:
            op: RecordedOp = tensor.node
            return op
        return self.inputs.tensor(self.known(tensor))

    def known(self, tensor: Value) -> Known:
        """Return the canonical value of a tensor from outside."""
        env = self.tracer.env
        tensor = env.canonical(tensor)
        if type(tensor) is Const:
            return env.known(tensor.obj, env.refer_to(tensor.obj), typed=True)
        assert type(tensor) is Known, tensor
        return tensor

    def add(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], example: Any, *, optional: bool = False
    ) -> RecordedOp:
        op = RecordedOp(target, args, kwargs, example, self.tracer.stack(), optional)
        self.ops.append(op)
        if not op.optional:
            self.size += 1
            self.tracer.work = 0
        return op

    def value_of(self, op: RecordedOp, operands: dict[int, Value] | None = None) -> Value:
        """Wrap an op's result. `operands` maps the id of each fake that it may return unchanged to its value."""
        example = op.example
        cls = type(example)
        if isinstance(example, torch.Tensor):
            return (operands and operands.get(id(example))) or Symbolic(torch.Tensor, example, op)
        if cls in SYMBOLIC_TYPES:
            return self.number(op)
        if isinstance(example, (tuple, list)):
            parts = [self.add(operator.getitem, (op, at), {}, each, optional=True) for at, each in enumerate(example)]
            items = [self.value_of(part, operands) for part in parts]
            return new_list(items) if cls is list else new_tuple(items, cls)
        if not is_plain(cls):
            raise GraphBreak(f"a tensor operation gives a {cls.__name__}")
        return Const(example)

    def number(self, op: RecordedOp) -> Value:
        """Wrap the result of an op that gives a symbolic scalar."""
        scalar = constant_of(op.example)
        if type(scalar) not in SYMBOLIC_TYPES:
            return Const(scalar)
        if (cls := SYMBOLIC_TYPES[type(scalar)]) is not int:
            value = Symbolic(cls, scalar, op)
            return self.as_known(value) if self.is_backed(value) else value
        if (form := expression(scalar)) not in self.numbers:
            self.numbers[form] = Symbolic(int, scalar, self.inputs.symbols.get(form, op))
        return self.numbers[form]

    def results(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], examples: Any) -> list[Value]:
        """Record a call that gives a tuple, and return its items."""
        return self.tracer.unpack(self.value_of(self.add(target, args, kwargs, examples)))

    @contextmanager
    def on_fakes(self, *, symbolic: bool) -> Iterator[None]:
        """Run operators on fakes, under the modes that the traced program has reached."""
        mode = self.inputs.fakes.mode
        with function_modes_hidden(), self.modes.installed(), activated(mode, symbolic=symbolic), quiet():
            yield

    # Symbolic numbers

    def as_known(self, number: Symbolic) -> Value:
        """Turn a symbolic number into a value computed from the inputs' sizes, or raise GraphBreak."""
        scalar = constant_of(number.example) if number.cls is not torch.Tensor else None
        if type(scalar) in (int, bool):
            return Const(scalar)
        if not self.is_backed(number):
            raise GraphBreak("Python code needs a number that depends on the data of a tensor", DATA_HINT)
        return self.tracer.env.known(number.cls(hint_of(scalar)), self.inputs.source_of(scalar), typed=True)

    def is_backed(self, value: Symbolic) -> bool:
        """Tell whether `as_known` would succeed."""
        return type(value.example) in SYMBOLIC_TYPES and self.inputs.is_backed(value.example)

    def specialise(self, value: Symbolic) -> Any:
        """Return a number's present value, under a guard. Raise GraphBreak if it depends on data."""
        if type(value.example) not in SYMBOLIC_TYPES:
            raise GraphBreak("Python code needs the data of a tensor", DATA_HINT)
        if value.cls is int and self.is_backed(value):
            return int(value.example)  # later sizes then simplify too
        return self.tracer.env.constant(self.as_known(value))
