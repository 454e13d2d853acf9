"""Math functions of terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from firesteel.loops.ir.index import Index
from firesteel.loops.lower.terms import Operand, Term, apply, holds, mask_of, where

exp, log, sqrt, tanh, erf, hypot = (partial(apply, op) for op in ("exp", "log", "sqrt", "tanh", "erf", "hypot"))
floor, trunc, copysign, smaller, larger = (partial(apply, op) for op in ("floor", "trunc", "copysign", "min", "max"))


def fma(a: Term, b: Operand, c: Operand) -> Term:
    return apply("fma", a, b, c) if a.dtype.is_floating_point else a * b + c


def clamp(x: Term, low: Operand, high: Operand) -> Term:
    return smaller(larger(x, low), high)


def one_of(which: Index, terms: Sequence[Term]) -> Term:
    """`terms[which]`."""
    result = terms[-1]
    for number in reversed(range(len(terms) - 1)):
        result = where(holds(mask_of((which, None, number + 1))), terms[number], result)
    return result


def sigmoid(x: Term) -> Term:
    return 1 / (1 + exp(-x))


def log1p(x: Term) -> Term:
    """The last factor makes up for the rounding of `1 + x`. Unlike the library's function, this vectorizes."""
    rounded = 1 + x
    return where(rounded.eq(1) | rounded.eq(math.inf), x, log(rounded) * (x / (rounded - 1)))


def expm1(x: Term) -> Term:
    """Near zero, where `exp(x) - 1` would cancel, this uses `tanh(x / 2)`."""
    half = tanh(x * 0.5)
    return where(abs(x) < 0.5, where(abs(x) < 1e-17, x, 2 * half / (1 - half)), exp(x) - 1)


def log_add_exp(a: Term, b: Term, log_of_base: float = 1) -> Term:
    rest = log1p(exp(abs(a - b) * -log_of_base)) * (1 / log_of_base)
    return where(a.eq(b) & abs(a).eq(math.inf), a, larger(a, b) + rest)
