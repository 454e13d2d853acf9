"""Size symbols that may all be 1 together, although their `ShapeEnv` takes each to be at least 2."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from firesteel.torch_api.symbolic import MAY_BE_ONE, SYMBOLIC, constant_of, expression, holds_at_one


class OneOrMore:
    """It turns each answer about those symbols that torch gives without a guard into a relation to be guarded."""

    def __init__(self, symbols: Any) -> None:
        self._env = symbols
        self._ones: dict[Any, Any] = {}  # each symbol, with sympy's 1
        self._answers: dict[Any, None] = {}
        self._is_watching = True
        self._evaluate = symbols.evaluate_sym_node
        vars(symbols).update({MAY_BE_ONE: self._ones, "evaluate_sym_node": self._answer})

    def add(self, size: Any) -> Any:
        symbol = expression(size)
        self._ones[symbol] = symbol / symbol
        return size

    def withdraw(self) -> None:
        self._ones.clear()

    def occurs_in(self, scalar: Any) -> bool:
        return not self._ones.keys().isdisjoint(expression(scalar).free_symbols)

    def bounds(self, number: Any) -> bool:
        """Tell whether a guard relates another symbolic number to these sizes, as a loop's test does its index."""
        others = expression(number).free_symbols - self._ones.keys()
        related = (guard.expr.free_symbols for guard in self._env.guards)
        return any(symbols & others and symbols & self._ones.keys() for symbols in related)

    def at_one(self, value: Any) -> Any:
        """Return a scalar as it is where the symbols are 1. Any other value passes through."""
        if not (isinstance(value, SYMBOLIC) and self.occurs_in(value)):
            return value
        node, form = value.node, expression(value).xreplace(self._ones)
        return constant_of(type(value)(type(node)(form, self._env, node.pytype, None)))

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        before, self._is_watching = self._is_watching, False
        try:
            yield
        finally:
            self._is_watching = before

    def _answer(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        import sympy

        question, is_number = node.expr, node.pytype is not bool
        answer = self._evaluate(node, *args, **kwargs)
        # A number, such as `min(size, 2)` for an axis, changes values in ways that no shadow run sees.
        if (self._is_watching or is_number) and not self._ones.keys().isdisjoint(question.free_symbols):
            relation = sympy.Eq(question, answer) if is_number else question if answer else ~question
            if not holds_at_one(self._env, relation):
                self._answers[relation] = None
        return answer

    def can_be_one(self) -> bool:
        """Tell whether each is still one of these symbols, and no relation that was relied on says otherwise."""
        if not all(self._env.replace(each) in self._ones for each in self._ones):
            return False
        if any(self._env.var_to_range[each].lower > 2 for each in self._ones):
            return False
        if any(self._env.is_unbacked_symint(symbol) for each in self._answers for symbol in each.free_symbols):
            return False
        at_one = (each.xreplace(self._ones) for each in (*(guard.expr for guard in self._env.guards), *self._answers))
        return all(each.free_symbols or each for each in at_one)

    def relations(self) -> list[Any]:
        import sympy

        free = [each for each in self._ones if self._env.replace(each) == each]
        together = [sympy.Eq(sympy.Min(a, 2), sympy.Min(b, 2)) for a, b in itertools.pairwise(free)]
        return [*self._answers, *together]
