"""Python's arithmetic and truth tests on symbolic numbers.

Integer arithmetic on sizes stays symbolic, so that shapes can be compared. Anything else on
sizes is left to Python, ahead of the graph, since sympy does not round as floats do. Numbers that
were read from a tensor exist only inside the graph, so their arithmetic is recorded there.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.capture.bytecode.instructions import Instruction, Op
from firesteel.capture.interpreter.exits import WillRaise
from firesteel.capture.interpreter.frames import is_own
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value
from firesteel.capture.tensors.recording.op_recorder import OpRecorder
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, examples_of
from firesteel.runtime.polyfills import operations
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.fakes.mode import unbacked_symbol
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, constant_of, hint_of, statically_known_true
from firesteel.torch_api.tracing import check

_COMPARISONS = {operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge}
_DIVISIONS = {operator.floordiv, operator.mod}
_EXACT = {operator.add, operator.sub, operator.mul, operator.neg, torch.sym_max, torch.sym_min}
_EXACT |= _DIVISIONS | _COMPARISONS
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


def operate(graph: OpRecorder, function: Callable[..., Any], operands: Sequence[Value]) -> Value | None:
    function = _SAME_AS.get(function, function)
    classes = [graph.tracer.env.type_of(operand) for operand in operands]
    if not all(cls in (int, float, bool) for cls in classes):
        return None
    if (function in _KEEP_INTS and classes == [int]) or (function is torch.sym_float and classes == [float]):
        return operands[0]
    if function in (operator.truth, bool):
        return operands[0] if classes == [bool] and function is bool else _truth(graph, operands[0])
    if function in (torch.sym_max, torch.sym_min) and len(operands) > 2:
        first = operate(graph, function, operands[:2])
        return first and graph.tracer.apply(max if function is torch.sym_max else min, first, *operands[2:])
    if function in _EXACT and set(classes) == {int}:
        return _on_ints(graph, function, operands)
    if all(type(operand) is not Symbolic or graph.is_backed(operand) for operand in operands):
        return None
    return _on_data(graph, function, operands, classes)


def argument(graph: OpRecorder, number: Value) -> Any:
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
    op = argument(graph, value)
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
    args = tuple(argument(graph, operand) for operand in operands)
    examples = [constant_of(each) for each in examples_of(args)]
    if any(type(each) is int and each.bit_length() >= 64 for each in examples):
        return None
    if function in _DIVISIONS and (type(examples[1]) is int or graph.inputs.is_backed(examples[1])):
        if examples[1] == 0:
            raise WillRaise("a division by zero")
    result = function(*examples)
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
    args = tuple(argument(graph, operand) for operand in operands)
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
    if test.op is not Op.APPLY or test.arg[0] is not operator.truth:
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
