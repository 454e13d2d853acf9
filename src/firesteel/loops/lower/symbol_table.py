"""Converts torch's symbolic sizes to index expressions, and keeps the values that they had while tracing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops.ir.index import Index, Symbol, at_most, maximum, minimum, product, substitute, symbols_of
from firesteel.loops.lower.rules import Declined, require
from firesteel.torch_api import symbolic

UNKNOWN_SIZE = 256  # what heuristics take a data-dependent size to be
MAX_EXPONENT = 8
NOT_AN_INDEX = "a size is an expression that kernels cannot compute"


def _dividing(operation: Callable[[Index, Index], Index]) -> Callable[[Sequence[Index]], Index]:
    def divide(args: Sequence[Index]) -> Index:
        require(at_most(1, args[1]), "a size is divided by a number that may be 0")
        return operation(args[0], args[1])

    return divide


def _power(args: Sequence[Index]) -> Index:
    base, exponent = args
    if not isinstance(exponent, int) or not 0 <= exponent <= MAX_EXPONENT:
        raise Declined(NOT_AN_INDEX)
    return product([base] * exponent)


_FUNCTIONS: dict[str, Callable[[Sequence[Index]], Index]] = {
    "Add": sum,
    "Mul": product,
    "Identity": product,
    "Min": lambda args: functools.reduce(minimum, args),
    "Max": lambda args: functools.reduce(maximum, args),
    **dict.fromkeys(["Pow", "PowByNatural"], _power),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], _dividing(lambda a, b: a // b)),
    **dict.fromkeys(["Mod", "PythonMod"], _dividing(lambda a, b: a % b)),
}


class SymbolTable:
    def __init__(self) -> None:
        self.traced: dict[str, int] = {}  # the value of each symbol that does not depend on data
        self._indices: dict[object, Index] = {}  # by sympy expression
        self._hints: dict[Index, int] = {}

    def index(self, size: int | torch.SymInt) -> Index:
        """Convert a size, or decline unless it follows from the symbols that are bound by now."""
        return size if isinstance(size, int) else self._convert(symbolic.expression(size))

    def indices(self, sizes: Sequence[int | torch.SymInt]) -> tuple[Index, ...]:
        return tuple(size if isinstance(size, int) else self._convert(symbolic.expression(size)) for size in sizes)

    def known(self, size: int | torch.SymInt) -> Index | None:
        try:
            return self.index(size)
        except Declined:
            return None

    def bind(self, name: str, value: int | torch.SymInt, low: int | None = None, is_input: bool = False) -> Symbol:
        """Note that the run-time scalar `name` holds `value` from here on."""
        if is_input:  # capture guards on its range
            low = symbolic.lower_bound(value, low)
        symbol = Symbol(name, low=low)
        self._indices.setdefault(symbolic.expression(value), symbol)
        if (hint := symbolic.hint_of(value)) is not None:
            self.traced[name] = int(hint)
        return symbol

    def data_dependent(self, sizes: Sequence[Index]) -> bool:
        """Tracing could not guard on such sizes, so it has assumed things of them that only ATen will check."""
        return any(symbol.name not in self.traced for size in sizes for symbol in symbols_of(size))

    def hint(self, index: Index) -> int:
        """Estimate an index. The estimate may decide what is fast, never what is right."""
        if isinstance(index, int):
            return index
        if index not in self._hints:
            hint = substitute(index, {each: self.traced.get(each.name, UNKNOWN_SIZE) for each in symbols_of(index)})
            self._hints[index] = hint if isinstance(hint, int) else 0
        return self._hints[index]

    def _convert(self, expression: Any) -> Index:
        if expression not in self._indices:
            if expression.is_Integer:
                return int(expression)
            function = _FUNCTIONS.get(type(expression).__name__)
            if function is None:
                raise Declined(NOT_AN_INDEX)
            self._indices[expression] = function([self._convert(arg) for arg in expression.args])
        return self._indices[expression]
