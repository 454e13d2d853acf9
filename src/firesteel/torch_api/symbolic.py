"""Symbolic scalars: their sympy expressions, hints and types. Importing this does not import sympy."""

from __future__ import annotations

from typing import Any

import torch

SYMBOLIC_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def expression(scalar: Any) -> Any:
    """The sympy form of a symbolic scalar, in the light of the equalities known so far."""
    return scalar.node.expr


def divisions_in(form: Any) -> list[Any]:
    """Each floor division and remainder in a sympy expression, as often as it occurs."""
    own = [form] if type(form).__name__ in ("FloorDiv", "CleanDiv", "Mod", "PythonMod") else []
    return own + [each for operand in form.args for each in divisions_in(operand)]


def constant_of(scalar: Any) -> Any:
    """The number that a symbolic scalar has turned out to be, or the scalar itself."""
    if type(scalar) is torch.SymInt and (form := expression(scalar)).is_Integer:
        return int(form)
    if type(scalar) is torch.SymBool and not (form := expression(scalar)).free_symbols:
        return bool(form)
    return scalar


def hint_of(scalar: Any) -> Any:
    """The value that a symbolic scalar has in the call being traced, or None if it depends on data."""
    return scalar.node.hint


def is_backed(expression: Any) -> bool:
    return not any(symbol.name.startswith(("u", "zuf")) for symbol in expression.free_symbols)


SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def statically_known_true(condition: Any) -> bool:
    """Whether a condition holds for all values of its symbols. This adds no guard."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental import symbolic_shapes

    return bool(symbolic_shapes.statically_known_true(condition))


def original_expression(value: Any) -> Any:
    """The expression of a symbolic scalar, before any equality learnt later is substituted."""
    return value.node._expr


def depends_on_data(value: Any) -> bool:
    """Whether a symbolic scalar mentions a value that was read from a tensor."""
    return not is_backed(original_expression(value))


def as_template(expression: Any) -> tuple[str, list[Any]]:
    """Python for a sympy expression, and the symbols that its fields stand for."""
    from torch.utils._sympy.printers import PythonPrinter

    printer, fields = PythonPrinter(), dict[Any, int]()
    printer._print_Symbol = lambda symbol: f"{{{fields.setdefault(symbol, len(fields))}}}"  # type: ignore[method-assign]
    return printer.doprint(expression), list(fields)


def python_type(scalar: Any) -> type:
    """`int`, `float` or `bool`."""
    return SYMBOLIC_TYPES[type(scalar)]


def lower_bound(scalar: Any, default: int | None) -> int | None:
    """The least value that a symbol may take, or None if there is none. A compound expression gives `default`."""
    limits = scalar.node.shape_env.var_to_range.get(expression(scalar))
    if limits is None:
        return default
    return int(limits.lower) if limits.lower.is_Integer else None
