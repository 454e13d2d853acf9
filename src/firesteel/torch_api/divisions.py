"""A normal form for sizes that are divided by constants, so that padding and halving them again and again stays simple.

A remainder is written with its quotient, and nested quotients merge. So `w + -w % 4` is `4 * ((w + 3) // 4)`, and a
size that has been through any number of such stages has one division.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from firesteel.torch_api.symbolic import constant_of, expression

MAX_MERGED = 1 << 24  # a merged divisor also scales sizes, and native code holds the product in 64 bits


def quotient(size: Any, divisor: int) -> Any:
    """Return `size // divisor`, for a symbolic int and a positive divisor."""
    return _like(size, _floor(expression(size), divisor))


def remainder(size: Any, divisor: int) -> Any:
    """Return `size % divisor`, for a symbolic int and a positive divisor."""
    form = expression(size)
    if divisor == 2 and not form.could_extract_minus_sign():  # the same number, in the form that `h + h % 2` cancels
        form = -form
    return _like(size, form - divisor * _floor(form, divisor))


def _like(size: Any, form: Any) -> Any:
    _normalize_from_now_on(symbols := size.node.shape_env)
    return constant_of(type(size)(type(size.node)(form, symbols, int, None)))


def _normalize_from_now_on(symbols: Any) -> None:
    """Have the sizes that operators work out, as of `x[::2]`, take the same form as those that the program does."""
    if "replace" not in vars(symbols):
        replace, merged = symbols.replace, functools.cache(_merged)
        symbols.replace = lambda form: merged(replace(form))
        vars(symbols)["_replacements_version_counter"] = vars(symbols).get("_replacements_version_counter", 0) + 1


def _merged(form: Any) -> Any:
    from torch.utils._sympy.functions import FloorDiv

    by_constants = (each for each in form.atoms(FloorDiv) if each.args[1].is_Integer and each.args[1] > 0)
    nested = [each for each in by_constants if each.args[0].has(FloorDiv)]
    return form.xreplace({each: _floor(_merged(each.args[0]), int(each.args[1])) for each in nested})


def _floor(form: Any, divisor: int) -> Any:
    from torch.utils._sympy.functions import FloorDiv

    terms = {term: int(factor) for term, factor in form.as_coefficients_dict().items() if factor.is_Integer}
    if sum(term * factor for term, factor in terms.items()) != form:
        return FloorDiv(form, divisor)
    whole, constant = divmod(terms.pop(1, 0), divisor)
    whole += sum((term * (factor // divisor) for term, factor in terms.items() if not factor % divisor), form * 0)
    terms = {term: factor for term, factor in terms.items() if factor % divisor}
    if not terms:
        return whole
    common = math.gcd(divisor, *terms.values())
    terms, divisor = {term: factor // common for term, factor in terms.items()}, divisor // common
    rest = sum(term * factor for term, factor in terms.items()) + constant // common
    if all(factor < 0 for factor in terms.values()):
        return whole - _floor(divisor - 1 - rest, divisor)
    for term, factor in terms.items():
        if factor == 1 and isinstance(term, FloorDiv) and (inner := term.args[1]).is_Integer:
            if 0 < inner * divisor <= MAX_MERGED:
                return whole + _floor(term.args[0] + inner * (rest - term), int(inner) * divisor)
    return whole + FloorDiv(rest, divisor)
