"""The table of lowering rules, and how a rule declines a use of its operator.

A rule takes the `Context` and its operator's arguments, with a `Lazy` for each tensor and an `Index` for each
size. It returns what the operator returns, and each result is then cast to eager's dtype.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Rule = TypeVar("Rule", bound=Callable[..., Any])

aten = torch.ops.aten

RULES: dict[object, Callable[..., Any]] = {}
TAKE_ANY_SIZES: set[object] = set()


class Declined(Exception):
    """A rule does not take this use of its operator, so ATen runs it. The message tells the user why."""


class Reason(enum.StrEnum):
    """The reasons that several rules give. The user reads one after the operator's name."""

    NO_LOWERING = "it has no lowering"
    NOT_FLOAT = "its input is not floating-point"
    IS_BOOL = "its input is a bool tensor"
    IS_16_BIT = "its input is float16 or bfloat16"
    BOOL_OR_MIXED = "its operands are bools, or differ in dtype"
    MIXED_DTYPES = "its operands differ in dtype"
    SHAPES_DIFFER = "the shapes of its operands are not known to match"
    MAY_BE_EMPTY = "a tensor may be empty"
    NO_AXES = "its input has no dimensions"
    OVERFLOWS = "a number does not fit the tensor's dtype"
    NOT_REAL = "an argument is not a real number"
    OTHER_DEVICE = "on this device, ATen has the kernels for it"


def lowers(*operators: object, any_sizes: bool = False, **settings: object) -> Callable[[Rule], Rule]:
    """Register a rule, which gets the `settings` as keyword arguments.

    Only with `any_sizes` does it see tensors that are empty, or whose sizes depend on data.
    """

    def register(rule: Rule) -> Rule:
        for operator in operators:
            assert operator not in RULES, f"{operator} has two rules"
            RULES[operator] = functools.partial(rule, **settings)
        TAKE_ANY_SIZES.update(operators if any_sizes else ())
        return rule

    return register


def aten_ops(names: str, *overloads: str) -> list[Any]:
    """Look up these overloads of the named operators, skipping those that this version of torch lacks."""
    packets = [getattr(aten, name) for name in names.split() if hasattr(aten, name)]
    return [getattr(packet, each) for packet in packets for each in overloads or ["default"] if hasattr(packet, each)]


def require(condition: object, reason: str) -> None:
    """Decline unless `condition` holds. To format a reason, raise `Declined`, so that success pays nothing for it."""
    if not condition:
        raise Declined(reason)


def static(*values: object) -> tuple[Any, ...]:
    """Return the values, or decline unless all are plain numbers."""
    require(all(isinstance(value, int | float) for value in values), "it needs a number that is known at compile time")
    return values
