"""Arithmetic on the Python numbers that follow from the index of a loop, as in `t * dt` or `t % 2 == 0`.

The host does all other arithmetic on scalars. Doing this too would take it back to Python in each iteration.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops.ir.index import Expr, Index, at_most
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.promotion import element, python_type
from firesteel.loops.lower.terms import Formula, Term, apply

_MATH = "sin", "cos", "tanh", "exp", "log", "sqrt"
_INTEGER = {operator.add, operator.sub, operator.mul, operator.neg, torch.sym_max, torch.sym_min}
_FLOAT: dict[object, Callable[..., Term]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.neg, operator.truediv, operator.abs)},
    torch.sym_float: lambda x: x,
    **{getattr(math, name): functools.partial(apply, name) for name in _MATH},
}
_COMPARISONS: dict[object, Callable[..., Term]] = {
    **{op: op for op in (operator.lt, operator.le, operator.gt, operator.ge)},
    operator.eq: Term.eq,
    operator.ne: Term.ne,
}
_LOGIC: dict[object, Callable[..., Term]] = {
    operator.and_: operator.and_,
    operator.or_: operator.or_,
    torch.sym_not: operator.invert,
}


def following_loops(cx: Context, function: Any, args: Sequence[Any]) -> Index | Formula | None:
    """Give the value of the current node, or None if it is not such a number or only Python can compute it."""
    if not any(type(each) is Formula or (isinstance(each, Expr) and cx.symbols.follows_loops(each)) for each in args):
        return None
    kinds = set(map(python_type, args))
    if isinstance(cx.example, torch.SymInt):
        divides = function in (operator.floordiv, operator.mod) and kinds == {int} and at_most(1, args[1])
        return cx.symbols.known(cx.example) if function in _INTEGER or divides else None
    if not kinds <= {int, float, bool} or any(type(each) is int and abs(each) > 2**53 for each in args):
        return None
    dtype = torch.float64 if float in kinds or function in _FLOAT else torch.bool if function in _LOGIC else torch.int64
    table = _FLOAT if isinstance(cx.example, torch.SymFloat) else _COMPARISONS | _LOGIC
    if function not in table or not isinstance(cx.example, torch.SymFloat | torch.SymBool):
        return None
    terms = [element(each, dtype) for each in args]
    if function is operator.truediv and not (isinstance(args[1], int | float) and args[1] != 0):
        cx.check(lambda: terms[1].ne(0))
    formula = Formula(cx.fresh_name("v"), float if table is _FLOAT else bool)
    formula.term, formula.call = table[function](*terms), (function, tuple(args))
    if function.__name__ in _MATH:  # where Python raises, these give no finite number
        cx.check(lambda: abs(formula.term) < math.inf)
    return formula
