"""Python's arithmetic on numbers that the graph knows.

Whole-number arithmetic on sizes stays symbolic, so that shapes can be compared. Anything else on
sizes is left to Python, ahead of the graph, since sympy does not round as floats do. Numbers that
were read from a tensor exist only inside the graph, so their arithmetic is recorded there.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.interpreter.exits import WillRaise
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value
from firesteel.capture.tensors.recording.recorded_ops import Step, substitute
from firesteel.capture.tensors.recording.runtime_checks import assume, expected_truth
from firesteel.torch_api.fakes.mode import unbacked_symbol
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, constant_of, hint_of

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import Recorder

_COMPARISONS = {operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge}
_DIVISIONS = {operator.floordiv, operator.mod}
_EXACT = {operator.add, operator.sub, operator.mul, operator.neg, torch.sym_max, torch.sym_min}
_EXACT |= _DIVISIONS | _COMPARISONS
_MATH = "sqrt exp log log2 log10 log1p expm1 sin cos tan tanh sinh cosh asin acos atan pow"
_GIVES: dict[Any, type] = {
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


def operate(graph: Recorder, function: Callable[..., Any], operands: Sequence[Value]) -> Value | None:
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


def argument(graph: Recorder, number: Value) -> Any:
    """An int, float or bool as a step takes it: a step of its own, or a constant under a guard."""
    env = graph.tracer.env
    if type(number) is Symbolic:
        return number.node
    if type(number) is Known and env.type_of(number) is not bool and not env.is_settled(number):
        if (step := graph.inputs.number(number)) is not None:
            return step
    return env.constant(number)


def is_changing(graph: Recorder, value: Value) -> bool:
    """Whether a value is an int or a float that a step would take as a symbol."""
    if type(value) is Const or graph.tracer.env.type_of(value) not in (int, float):
        return False
    step = argument(graph, value)
    return type(step) is Step and type(constant_of(step.example)) in SYMBOLIC_TYPES


def _truth(graph: Recorder, number: Value) -> Value:
    assert type(number) is Symbolic
    if number.cls is int:
        number = _on_ints(graph, operator.ne, (number, Const(0))) or number
    elif number.cls is float:
        number = _on_data(graph, operator.ne, (number, Const(0.0)), [float, float]) or number
    if type(number) is Symbolic and (expected := expected_truth(graph.tracer)) is not None:
        assume(graph, number, expected)
        return Const(expected)
    return Const(bool(graph.tracer.constant(number)))


def _on_ints(graph: Recorder, function: Callable[..., Any], operands: Sequence[Value]) -> Value | None:
    args = tuple(argument(graph, operand) for operand in operands)
    examples = substitute(args, lambda step: constant_of(step.example))
    if any(type(each) is int and each.bit_length() > 63 for each in examples):
        return None
    if function in _DIVISIONS and (type(examples[1]) is int or graph.inputs.is_backed(examples[1])):
        if examples[1] == 0:
            raise WillRaise("a division by zero")
    result = function(*examples)
    if type(result) is torch.SymBool:
        result = _decide(result)
    if type(result) not in SYMBOLIC_TYPES:
        return Const(result)
    may_fail = function in _DIVISIONS and type(args[1]) is Step and not graph.inputs.is_backed(args[1].example)
    return graph.number(graph.add(function, args, {}, result, optional=not may_fail))


def _decide(condition: Any) -> Any:
    """The condition as a bool, if the bounds of its symbols leave no doubt."""
    from firesteel.torch_api.symbolic import statically_known_true

    if hint_of(condition) is not False and statically_known_true(condition):
        return True
    if hint_of(condition) is not True and statically_known_true(torch.sym_not(condition)):
        return False
    return condition


def _on_data(graph: Recorder, function: Any, operands: Sequence[Value], classes: list[type]) -> Value | None:
    cls = _result_type(function, operands, classes)
    if cls is None:
        return None
    args = tuple(argument(graph, operand) for operand in operands)
    if cls is bool and function in (operator.and_, operator.or_, torch.sym_not):
        result = function(*substitute(args, lambda step: step.example))  # `torch._check` learns from these
    else:
        result = unbacked_symbol(graph.inputs.shapes.env, cls)
    return graph.value_of(graph.add(function, args, {}, result))


def _result_type(function: Any, operands: Sequence[Value], classes: list[type]) -> type | None:
    """The type that Python gives, or None if that depends on the values."""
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
    if function in _GIVES:
        return _GIVES[function]
    if function in _EXACT or function in (operator.abs, operator.pos):
        return float if float in kinds else int
    return None
