"""The list of a segment's recorded operations, the interpreter's values for them, and arithmetic on symbols."""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from firesteel.capture.bytecode.instructions import Instruction, Op
from firesteel.capture.interpreter.exits import GraphBreak, WillRaise
from firesteel.capture.interpreter.frames import is_own
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value, is_plain, new_tuple
from firesteel.capture.tensors.recording.call_cache import AliasSet
from firesteel.capture.tensors.recording.graph_inputs import GraphInputs
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, examples_of
from firesteel.capture.tensors.recording.traced_modes import TracedModes
from firesteel.capture.tensors.recording.traced_overrides import TracedOverrides
from firesteel.guards.helpers import TRANSFORM, interceptor
from firesteel.process.quiet import quiet
from firesteel.runtime.polyfills import operations
from firesteel.support.interrupts import synchronous
from firesteel.support.lines import Stack
from firesteel.support.tested import Shortcut, is_tested
from firesteel.torch_api import divisions
from firesteel.torch_api.fakes.mode import activated, unbacked_symbol
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, constant_of, expression, hint_of, statically_known_true
from firesteel.torch_api.tracing import check, function_modes_hidden

DATA_HINT = "Use `torch.where` or `torch.cond`, state the fact with `torch._check`, or accept the split."


class OpRecorder:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.size = 0  # operations recorded; each one also resets `tracer.work`
        self.ops: list[RecordedOp] = []
        self.scope = object()  # stands for the graph or subgraph that `ops` belong to
        self.modes = TracedModes(tracer.env, self.add)
        self.overrides = TracedOverrides(self.modes)
        self.numbers: dict[Any, Symbolic] = {}  # by sympy expression, so that a size is one value however it is read
        self.hooked: list[tuple[torch.Tensor, int]] = []  # fakes that get a hook after the graph, and their versions
        self.read_only: list[torch.Tensor] = []  # fakes whose history a write would lose
        self.evaluated: set[RecordedOp] = set()  # constant tensors whose values the trace has used
        self.batch_levels = 0  # calls of vmap that are under way
        self.transform_levels = 0  # calls of any transform of `torch.func` that are under way
        self.has_transforms = False  # so a fake's strides may not be the real tensor's
        self.confined: dict[RecordedOp, Stack] = {}  # what cannot leave the graph, and the call that made it
        self.loop_depth = 0  # rolled loops whose bodies are being recorded
        self.skipped_modes = 0  # torch function modes that the program is in, and that the trace does without
        self.replays_warnings = False  # the segment gives its operators' warnings, so ATen must not give them too
        self.needs_eager = False  # the graph must run operator by operator, as when it reads beyond an input's elements
        # Each of these may restart the trace: the first given the graph's outputs, the second once it is compiled.
        self.preconditions: list[Callable[[Sequence[Symbolic]], None]] = []
        self.postconditions: list[Callable[[], None]] = []
        self.watched: set[AliasSet] = set()  # the memory whose later use a precondition looks at
        options = tracer.retrace.options
        has_own_weights = options.freeze or options.quantize
        if interceptor() == TRANSFORM and options.backend in (None, "firesteel") and not has_own_weights:
            self.modes.initial(interceptor)
            self.modes.follows_transforms = self.has_transforms = True
            self.transform_levels = 1

    @cached_property
    def inputs(self) -> GraphInputs:
        """The inputs are set up at the first tensor operation, so that other segments need no guard on modes."""
        self.modes.require_plain_dispatch()
        return GraphInputs(self.tracer, may_be_wrapped=self.modes.follows_transforms)

    @property
    def has_inputs(self) -> bool:
        return "inputs" in vars(self)

    def context(self) -> Hashable:
        """Return all that decides what a call records, apart from its arguments and what it reads under guards."""
        modes = *self.modes.changed.items(), self.modes.deeper, self.modes.apparent_grad_mode
        modes += self.skipped_modes, len(self.overrides.blocks)
        return self.scope, *modes, self.has_transforms, len(self.confined)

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
        if tensor in self.tracer.made_at:  # a sparse one, where only a real tensor will do
            self.tracer.make_for_real(tensor)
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
            items = [self.value_of(part, operands) for part in self.items_of(op)]
            return new_list(items) if cls is list else new_tuple(items, cls)
        if not is_plain(cls):
            raise GraphBreak(f"a tensor operation gives a {cls.__name__}")
        return Const(example)

    def items_of(self, op: RecordedOp) -> list[RecordedOp]:
        return [self.add(operator.getitem, (op, at), {}, each, optional=True) for at, each in enumerate(op.example)]

    def require_histories(self) -> None:
        """Retrace, if need be, so that autograd's graph of the fakes is that of the real tensors."""
        retrace = self.tracer.retrace
        if not retrace.differentiates:
            retrace.differentiates = retrace.needs_exact_fakes = True
            retrace.restart()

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
            with self.inputs.single_row.unwatched():
                yield

    # Symbolic numbers

    def operate(self, function: Callable[..., Any], *operands: Value) -> Value | None:
        """Apply a function such as `operator.add` or `max` to symbolic numbers. None leaves it to `folding.fold`."""
        return _operate(self, function, operands)

    def as_known(self, number: Symbolic) -> Value:
        """Turn a symbolic number into a value computed from the inputs' sizes, or raise GraphBreak."""
        scalar = constant_of(number.example) if number.cls is not torch.Tensor else None
        if type(scalar) in (int, bool):
            return Const(scalar)
        if not self.is_backed(number):
            if self._follows_an_index(number):
                raise GraphBreak("Python code needs the number of the turn")
            raise GraphBreak("Python code needs a number that depends on the data of a tensor", DATA_HINT)
        present = number.cls(self.inputs.present_value(scalar))
        return self.tracer.env.known(present, self.inputs.source_of(scalar), typed=True)

    def is_backed(self, value: Symbolic) -> bool:
        """Tell whether `as_known` would succeed."""
        return type(value.example) in SYMBOLIC_TYPES and self.inputs.is_backed(value.example)

    def _follows_an_index(self, value: Symbolic) -> bool:
        """Tell whether a number depends on the index of a rolled loop, and on no data."""
        symbols = expression(value.example).free_symbols if type(value.example) in SYMBOLIC_TYPES else set()
        others = symbols - self.inputs.symbols.keys()
        return bool(others) and others <= self.inputs.indices.keys()

    def specialise(self, value: Symbolic) -> Any:
        """Return a number's present value, under a guard. Raise GraphBreak if it depends on data."""
        if type(value.example) not in SYMBOLIC_TYPES:
            raise GraphBreak("Python code needs the data of a tensor", DATA_HINT)
        if value.cls is bool and self._follows_an_index(value):
            return bool(value.example)  # its guard will bound the loop's count
        if self.is_backed(value) and self.inputs.present_value(value.example) != hint_of(value.example):
            self.inputs.single_row.rule_out("Python code depends on it")
        if value.cls is int and self.is_backed(value):
            return int(value.example)  # later sizes then simplify too
        return self.tracer.env.constant(self.as_known(value))


# Integer arithmetic on sizes stays symbolic, so that shapes can be compared. Anything else on sizes is left to Python,
# ahead of the graph, since sympy does not round as floats do. Numbers that were read from a tensor exist only inside
# the graph, so their arithmetic is recorded there.

_COMPARISONS = {operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge}
_DIVISIONS = {operator.floordiv: divisions.quotient, operator.mod: divisions.remainder}
_EXACT = {operator.add, operator.sub, operator.mul, operator.neg, torch.sym_max, torch.sym_min}
_EXACT |= _DIVISIONS.keys() | _COMPARISONS
_MATH = "sqrt exp log log2 log10 log1p expm1 sin cos tan tanh sinh cosh asin acos atan pow"
_RESULT_TYPES: dict[Any, type] = {
    **dict.fromkeys([getattr(math, name) for name in _MATH.split()], float),
    **dict.fromkeys((operator.truediv, torch.sym_float), float),
    **dict.fromkeys((math.floor, math.ceil, math.trunc), int),
    **dict.fromkeys((math.isnan, math.isinf, math.isfinite, torch.sym_not, *_COMPARISONS), bool),
}
_SAME_AS = {
    max: torch.sym_max,
    min: torch.sym_min,
    abs: operator.abs,
    pow: operator.pow,
    float: torch.sym_float,
    int: math.trunc,
    torch.sym_int: math.trunc,
    operator.not_: torch.sym_not,
    **{getattr(operator, f"i{name}"): getattr(operator, name) for name in "add sub mul truediv floordiv mod".split()},
    operator.ipow: operator.pow,
    operator.iand: operator.and_,
    operator.ior: operator.or_,
}
_KEEP_INTS = {math.trunc, math.floor, math.ceil, round, operator.index, operator.pos}


def _operate(graph: OpRecorder, function: Callable[..., Any], operands: Sequence[Value]) -> Value | None:
    function = _SAME_AS.get(function, function)
    classes = [graph.tracer.env.type_of(operand) for operand in operands]
    if not all(cls in (int, float, bool) for cls in classes):
        return None
    if (function in _KEEP_INTS and classes == [int]) or (function is torch.sym_float and classes == [float]):
        return operands[0]
    if function in (operator.truth, bool):
        return operands[0] if classes == [bool] and function is bool else _truth(graph, operands[0])
    if function in (torch.sym_max, torch.sym_min) and len(operands) > 2:
        first = _operate(graph, function, operands[:2])
        return first and graph.tracer.apply(max if function is torch.sym_max else min, first, *operands[2:])
    if function in _EXACT and set(classes) == {int}:
        return _on_ints(graph, function, operands)
    if all(type(operand) is not Symbolic or graph.is_backed(operand) for operand in operands):
        return None
    return _on_data(graph, function, operands, classes)


def number_argument(graph: OpRecorder, number: Value) -> Any:
    """Convert an int, float or bool to an op's argument: an op of its own, or a constant under a guard."""
    env = graph.tracer.env
    if type(number) is Symbolic:
        return number.node
    if type(number) is Known and env.type_of(number) is not bool and not env.is_settled(number):
        if (op := graph.inputs.number(number)) is not None:
            return op
    return env.constant(number)


def is_changing(graph: OpRecorder, value: Value) -> bool:
    """Tell whether a value is an int or a float that an op would take as a symbol."""
    if type(value) is Const or graph.tracer.env.type_of(value) not in (int, float):
        return False
    op = number_argument(graph, value)
    return type(op) is RecordedOp and type(constant_of(op.example)) in SYMBOLIC_TYPES


def _truth(graph: OpRecorder, number: Value) -> Value:
    assert type(number) is Symbolic
    if number.cls is int:
        number = _on_ints(graph, operator.ne, (number, Const(0))) or number
    elif number.cls is float:
        number = _on_data(graph, operator.ne, (number, Const(0.0)), [float, float]) or number
    if type(number) is Symbolic and (expected := expected_truth(graph.tracer)) is not None:
        assume(graph, number, expected)
        return Const(expected)
    return Const(bool(graph.tracer.constant(number)))


def _on_ints(graph: OpRecorder, function: Callable[..., Any], operands: Sequence[Value]) -> Value | None:
    args = tuple(number_argument(graph, operand) for operand in operands)
    examples = [constant_of(each) for each in examples_of(args)]
    if any(type(each) is int and each.bit_length() >= 64 for each in examples):
        return None
    if function in _DIVISIONS and (type(examples[1]) is int or graph.inputs.is_backed(examples[1])):
        if examples[1] == 0:
            raise WillRaise("a division by zero")
    is_normalized = function in _DIVISIONS and type(examples[1]) is int and examples[1] > 0
    is_normalized = is_normalized and is_tested(Shortcut.DIVIDED_SIZES)
    result = (_DIVISIONS[function] if is_normalized and graph.inputs.is_of_sizes(examples[0]) else function)(*examples)
    if type(result) is torch.SymBool:
        result = _decide(result)
    if type(result) not in SYMBOLIC_TYPES:
        return Const(result)
    may_fail = function in _DIVISIONS and type(args[1]) is RecordedOp and not graph.inputs.is_backed(args[1].example)
    return graph.number(graph.add(function, args, {}, result, optional=not may_fail))


def _decide(condition: Any) -> Any:
    """Return the condition as a bool if the bounds of its symbols decide it, and otherwise unchanged."""
    if hint_of(condition) is not False and statically_known_true(condition):
        return True
    if hint_of(condition) is not True and statically_known_true(torch.sym_not(condition)):
        return False
    return condition


def _on_data(graph: OpRecorder, function: Any, operands: Sequence[Value], classes: list[type]) -> Value | None:
    cls = _result_type(function, operands, classes)
    if cls is None:
        return None
    args = tuple(number_argument(graph, operand) for operand in operands)
    if cls is bool and function in (operator.and_, operator.or_, torch.sym_not):
        result = function(*examples_of(args))  # `torch._check` learns from these
    else:
        result = unbacked_symbol(graph.inputs.fakes.env, cls)
    return graph.value_of(graph.add(function, args, {}, result))


def _result_type(function: Any, operands: Sequence[Value], classes: list[type]) -> type | None:
    """Return the type that Python gives, or None if that depends on the values."""
    kinds = set(classes)
    if function in (operator.and_, operator.or_, torch.sym_not):
        return bool if kinds == {bool} else None
    if bool in kinds:
        return None
    if function in (torch.sym_max, torch.sym_min):
        return classes[0] if len(kinds) == 1 else None
    if function is round:
        return int if len(classes) == 1 else classes[0]
    if function is operator.pow:
        exponent = operands[1]
        if float in kinds:  # a complex result fails the graph, and Python then works it out
            return float
        return int if type(exponent) is Const and exponent.obj >= 0 else None
    if function in _RESULT_TYPES:
        return _RESULT_TYPES[function]
    if function in _EXACT or function in (operator.abs, operator.pos):
        return float if float in kinds else int
    return None


# Assertions on data stay in the graph. If one fails, so does the graph, and Python then raises eager's error.

_HANDLER_PROLOGUE = 16  # instructions; the exit of a `with` makes its call within these
_BRANCHES = (Op.JUMP_IF_IS, Op.JUMP_IF_IS_NOT)
_LEAVING = (*_BRANCHES, Op.JUMP, Op.RETURN, Op.YIELD, Op.RERAISE)


def assume(graph: OpRecorder, condition: Symbolic, outcome: bool = True) -> None:
    """Have the graph check a bool that depends on data. Later operations may rely on it."""
    op = condition.node
    if not outcome:
        op = graph.add(torch.sym_not, (op,), {}, torch.sym_not(op.example), optional=True)
    try:
        check(op.example)
    except synchronous(RuntimeError):
        raise WillRaise("a check that cannot pass") from None
    graph.add(check, (op,), {}, None)


def expected_truth(tracer: Tracer) -> bool | None:
    """If one outcome of the truth test being traced leads straight to a `raise`, return the other outcome."""
    frame = next(frame for frame in reversed(tracer.frames) if not is_own(frame.listing.code))
    instructions = frame.listing.instructions
    test, branch = instructions[frame.index - 1], instructions[frame.index]
    is_of_comparison = tracer.frames[-1].listing.code is operations.holds.__code__  # one opcode since Python 3.13
    if test.op is not Op.APPLY or test.arg[0] is not (operations.holds if is_of_comparison else operator.truth):
        return None
    position = frame.index
    while branch.op is Op.APPLY and branch.arg[0] is operator.truth:
        branch = instructions[position := position + 1]
    if branch.op not in _BRANCHES or type(branch.arg) is not bool or branch.target is None:
        return None
    jumps_when = branch.arg == (branch.op is Op.JUMP_IF_IS)
    jump_raises, rest_raises = _raises(instructions, branch.target), _raises(instructions, position + 1)
    return None if jump_raises == rest_raises else jumps_when == rest_raises


def _raises(instructions: tuple[Instruction, ...], start: int) -> bool:
    for instruction in instructions[start:]:
        if instruction.op is Op.APPLY and instruction.arg[0] is operations.throw:
            # Under a handler the error may be ordinary control flow, as StopIteration is.
            return instruction.handler is None or not _catches(instructions, instruction.handler.target)
        if instruction.op in _LEAVING:
            break
    return False


def _catches(instructions: tuple[Instruction, ...], target: int) -> bool:
    """Tell whether a handler is an `except` clause, and not the exit of a `with`."""
    return all(each.op is not Op.CALL for each in instructions[target : target + _HANDLER_PROLOGUE])
