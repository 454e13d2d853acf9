"""The table of lowering rules.

A rule takes the `Context` and its operator's arguments, with a `Lazy` for each tensor and an `Index` for each
size. It returns what the operator returns; the driver casts each result to eager's dtype.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
TAKE_ANY_SIZES: set[Any] = set()


class Unsupported(Exception):
    """This use of an operator is one that its rule does not take."""


def lowers(*operators: Any, any_sizes: bool = False) -> Callable[[Rule], Rule]:
    """Only with `any_sizes` does a rule see tensors that are empty, or whose sizes depend on data."""

    def register(rule: Rule) -> Rule:
        for operator in operators:
            assert operator not in RULES, f"{operator} has two rules"
            RULES[operator] = rule
        TAKE_ANY_SIZES.update(operators if any_sizes else ())
        return rule

    return register


def require(condition: object, reason: str = "") -> None:
    """`reason` tells the user why the operator runs in ATen."""
    if not condition:
        raise Unsupported(reason)


def static(*values: Any) -> tuple[Any, ...]:
    """The values, which a rule needs to be plain numbers and not run-time ones."""
    require(all(isinstance(value, int | float) for value in values), "it needs a number that is known at compile time")
    return values
