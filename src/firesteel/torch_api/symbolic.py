"""Symbolic scalars: their sympy expressions, hints and types. Importing this does not import sympy."""

from __future__ import annotations

from typing import Any

import torch

from firesteel.support.trees import leaves

SYMBOLIC_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
MAY_BE_ONE = "firesteel_may_be_one"  # on a `ShapeEnv`: maps the symbols of `fakes/one_or_more.py` to 1


def expression(scalar: Any) -> Any:
    """Return the sympy form of a symbolic scalar, simplified by the equalities known so far."""
    return scalar.node.expr


def divisions_in(form: Any) -> list[Any]:
    """List each floor division and remainder in a sympy expression, as often as it occurs."""
    own = [form] if type(form).__name__ in ("FloorDiv", "CleanDiv", "Mod", "PythonMod") else []
    return own + [each for operand in form.args for each in divisions_in(operand)]


def constant_of(scalar: Any) -> Any:
    """Return the number that a symbolic scalar has been fixed to, or else the scalar itself."""
    if type(scalar) is torch.SymInt and (form := expression(scalar)).is_Integer:
        return int(form)
    if type(scalar) is torch.SymBool and not (form := expression(scalar)).free_symbols:
        return bool(form)
    return scalar


def hint_of(number: Any) -> Any:
    """Return the value that a number, symbolic or not, has in the call being traced. None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def statically_known_true(condition: Any) -> bool:
    """Tell whether a condition holds for all values of its symbols. This adds no guard."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental import symbolic_shapes

    if not symbolic_shapes.statically_known_true(condition):
        return False
    return holds_at_one(condition.node.shape_env, expression(condition))


def assume(condition: bool) -> None:
    """State a fact about a value from the data, for a trace to rely on. It is checked at run time."""
    torch._check(condition)


def holds_at_one(symbols: Any, relation: Any) -> bool:
    """Tell whether a relation that torch takes for true is so too where the sizes that may be 1 are 1."""
    ones = getattr(symbols, MAY_BE_ONE, None)
    if not ones or ones.keys().isdisjoint(relation.free_symbols) or symbols.axioms.get(relation):  # or is guarded
        return True
    at_one = relation.xreplace(ones)
    return bool(symbols._maybe_evaluate_static(at_one) if at_one.free_symbols else at_one)


def original_expression(value: Any) -> Any:
    """Return the sympy form that a symbolic scalar was made with, ignoring the equalities learnt since."""
    return value.node._expr


def numbered_symbol(symbol: Any, number: int) -> Any:
    """Make a symbol of the same kind, whose name is the same in any trace."""
    return type(symbol)(f"symbol{number}", **symbol.assumptions0)


def depends_on_data(value: Any) -> bool:
    """Tell whether a symbolic scalar mentions a value that was read from a tensor."""
    return any(symbol.name.startswith(("u", "zuf")) for symbol in original_expression(value).free_symbols)


def unbacked_scalars(values: object) -> list[Any]:
    """List the scalars that depend on data, among nested fake values and in their sizes."""
    scalars = leaves([each.shape if isinstance(each, torch.Tensor) else each for each in leaves(values)])
    return [each for each in scalars if isinstance(each, SYMBOLIC) and depends_on_data(each)]


def free_symbols(values: object) -> set[Any]:
    """Return the symbols of the symbolic scalars among nested values."""
    return {symbol for each in leaves(values) if isinstance(each, SYMBOLIC) for symbol in expression(each).free_symbols}


def as_template(expression: Any) -> tuple[str, list[Any]]:
    """Print a sympy expression as a Python format string. Also return the symbol for each of its fields."""
    from torch.utils._sympy.printers import PythonPrinter

    printer, fields = PythonPrinter(), dict[Any, int]()
    printer._print_Symbol = lambda symbol: f"{{{fields.setdefault(symbol, len(fields))}}}"  # type: ignore[method-assign]
    return printer.doprint(expression), list(fields)


def python_type(scalar: Any) -> type:
    return SYMBOLIC_TYPES[type(scalar)]


def lower_bound(scalar: Any, default: int | None) -> int | None:
    """Return a symbol's least value, or None if it has none. A compound expression gives `default`."""
    if expression(scalar) in getattr(scalar.node.shape_env, MAY_BE_ONE, ()):
        return 1
    limits = scalar.node.shape_env.var_to_range.get(expression(scalar))
    if limits is None:
        return default
    return int(limits.lower) if limits.lower.is_Integer else None
