"""The functions of Python numbers that a native host computes. An error, or an int past 64 bits, fails the call."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import float64, int64

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import Condition, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir.index import Expr
from firesteel.targets.cpu.indices import floor_divide

DTYPES: dict[type, torch.dtype] = {int: int64, float: float64, bool: torch.bool}
_LIBRARY = "exp log log2 log10 log1p expm1 sin cos tan tanh sinh cosh asin acos atan".split()


class Outcome(NamedTuple):
    value: SSAValue
    is_valid: Condition = True


class ScalarRule(NamedTuple):
    emit: Callable[..., SSAValue | Outcome]  # from the builder and the operands
    takes: type | None = None  # the operands are converted to this type, or else to the widest of theirs
    gives: type | None = None  # None: the operands' type
    only: type | None = None  # that the widest must be


def _is_finite(x: SSAValue) -> SSAValue:
    return abs(x) < math.inf


def _from_library(name: str, b: IRBuilder, *operands: SSAValue) -> Outcome:
    result = b.elementwise(name, *operands) if name == "sqrt" else b.call_for(float64, name, *operands, declare=True)
    had_no_number = functools.reduce(operator.or_, (~_is_finite(each) for each in operands))
    return Outcome(result, _is_finite(result) | had_no_number)


def _rounded(how: str, b: IRBuilder, x: SSAValue) -> Outcome:
    return Outcome(x) if x.dtype == int64 else Outcome(b.elementwise(how, x).to(int64), abs(x) < 2.0**63)


def _plain(function: Callable[..., SSAValue], **settings: type) -> ScalarRule:
    return ScalarRule(lambda b, *operands: function(*operands), **settings)


def _exact(function: Callable[..., SSAValue]) -> ScalarRule:
    """Python's ints do not wrap. One that has is far from the same result in floats."""

    def emit(b: IRBuilder, *operands: SSAValue) -> Outcome:
        if (result := function(*operands)).dtype == float64:
            return Outcome(result)
        return Outcome(result, abs(function(*(each.to(float64) for each in operands)) - result.to(float64)) < 2.0**62)

    return ScalarRule(emit)


RULES: dict[object, ScalarRule] = {
    **{op: _exact(op) for op in (operator.add, operator.sub, operator.mul, operator.neg, operator.abs, abs)},
    **{op: _plain(op, gives=bool) for op in (operator.lt, operator.le, operator.gt, operator.ge)},
    **{op: _plain(op, takes=bool) for op in (operator.and_, operator.or_)},
    **{op: _plain(operator.invert, takes=bool) for op in (torch.sym_not, operator.not_)},
    **{op: _plain(lambda x: x, takes=float) for op in (float, torch.sym_float)},
    operator.pos: _plain(lambda x: x),
    operator.eq: _plain(SSAValue.eq, gives=bool),
    operator.ne: _plain(SSAValue.ne, gives=bool),
    operator.truediv: ScalarRule(lambda b, x, y: Outcome(x / y, y.ne(0)), float),
    operator.floordiv: ScalarRule(lambda b, x, y: Outcome(floor_divide(b, x, y), y.ne(0)), only=int),
    operator.mod: ScalarRule(lambda b, x, y: Outcome(x - floor_divide(b, x, y) * y, y.ne(0)), only=int),
    **{op: ScalarRule(lambda b, x, y: b.select(y > x, y, x)) for op in (max, torch.sym_max)},
    **{op: ScalarRule(lambda b, x, y: b.select(y < x, y, x)) for op in (min, torch.sym_min)},
    **{op: ScalarRule(functools.partial(_from_library, "pow"), only=float) for op in (pow, operator.pow)},
    **{getattr(math, name): ScalarRule(functools.partial(_from_library, name), float) for name in _LIBRARY},
    math.pow: ScalarRule(functools.partial(_from_library, "pow"), float),
    math.sqrt: ScalarRule(functools.partial(_from_library, "sqrt"), float),
    **{op: ScalarRule(functools.partial(_rounded, "trunc"), gives=int) for op in (int, math.trunc, torch.sym_int)},
    math.floor: ScalarRule(functools.partial(_rounded, "floor"), gives=int),
    math.ceil: ScalarRule(functools.partial(_rounded, "ceil"), gives=int),
    math.isnan: _plain(lambda x: x.ne(x), takes=float, gives=bool),
    math.isinf: _plain(lambda x: abs(x).eq(math.inf), takes=float, gives=bool),
    math.isfinite: _plain(_is_finite, takes=float, gives=bool),
}


def type_of(operand: object) -> type:
    """Give the Python type of an argument of a call."""
    return operand.type if isinstance(operand, ir.Scalar) else int if isinstance(operand, Expr) else type(operand)


def _operand_type(rule: ScalarRule, types: Sequence[type]) -> type:
    return rule.takes or (float if float in types else int)


def result_type(function: object, types: Sequence[type]) -> type | None:
    """Give the type of a call's result, or None if it has no native form, as where that type depends on the values."""
    if (rule := RULES.get(function)) is None or not set(types) <= DTYPES.keys():
        return None
    widest = _operand_type(rule, types)
    is_ambiguous = function in (max, min, torch.sym_max, torch.sym_min) and (len(types) != 2 or len(set(types)) > 1)
    has_a_base = function in (math.log, int) and len(types) > 1
    is_bitwise = function in (operator.and_, operator.or_) and set(types) != {bool}
    return None if is_ambiguous or has_a_base or is_bitwise or rule.only not in (None, widest) else rule.gives or widest


def emit_call(b: IRBuilder, function: object, operands: Sequence[SSAValue]) -> Outcome:
    rule = RULES[function]
    dtype = DTYPES[_operand_type(rule, [float if each.dtype == float64 else int for each in operands])]
    result = rule.emit(b, *(each.to(dtype) for each in operands))
    return result if isinstance(result, Outcome) else Outcome(result)
