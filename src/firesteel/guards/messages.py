"""Prints guards in the user's words: what was assumed, and what a failing call brought instead."""

from __future__ import annotations

import enum
import types
from collections.abc import Mapping
from typing import Any

import torch

from firesteel.guards.kinds import Assumption, Expectation
from firesteel.guards.python import evaluate
from firesteel.guards.sources import LONGEST_TEXT, AttrSource, ItemSource, LiteralSource, ReferenceSource, Source
from firesteel.report.journal import FailedGuard
from firesteel.support.interrupts import suppress

LONGEST_VALUE = 120
DEEPEST_SHOWN = 40  # steps of a path or of a computation
# Showing these runs none of the user's code.
SHOWN_BY_REPR = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.layout)
SHOWN_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType)


class Wording:
    """Prints a source as the user would have written it. `labels` has their names for the inputs, by text."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._words = dict(labels)

    def __call__(self, source: Source, depth: int = 0) -> str:
        if source.text not in self._words:
            if depth > DEEPEST_SHOWN:
                return "..."
            text = self._shorthand(source, depth + 1) or source.python(lambda operand: self(operand, depth + 1))
            self._words[source.text] = "..." if source.operands and len(text) > LONGEST_TEXT else text
        return self._words[source.text]

    def _shorthand(self, source: Source, depth: int) -> str | None:
        """Turn the path that a guard takes, through namespaces, into the one that the user wrote."""
        match source:
            case ReferenceSource(label):
                return label
            case AttrSource(base, name):
                return f"{self(base, depth)}.{name}"
            case ItemSource(namespace, LiteralSource(str(name))) if name.isidentifier() or name.isdecimal():
                step = f"[{name}]" if name.isdecimal() else f".{name}"
                match namespace:
                    case AttrSource(_, "__globals__" | "__builtins__"):
                        return name
                    case AttrSource(owner, "__dict__") | ItemSource(
                        AttrSource(owner, "__dict__"), LiteralSource("_modules" | "_parameters" | "_buffers")
                    ):
                        return self(owner, depth) + step
        return None


def explain_failure(assumption: Assumption, word: Wording, scope: Mapping[str, Any]) -> FailedGuard:
    """Sources have no effects, so the subject of the failed guard can be evaluated again to see its new value."""
    guard, cause = assumption
    expectation = guard.expectation()
    old = _old_value(expectation, word)
    new = ""
    with suppress(Exception):  # the path to it may be gone
        value = evaluate(expectation.subject, scope)
        new = show(value)
        if type(value) in (tuple, list, dict, set):
            old = {"False": "empty", "True": "not empty"}.get(old, old)
    return FailedGuard(guard.readable(word), word(expectation.subject), old, new, cause)


def _old_value(expectation: Expectation, word: Wording) -> str:
    _, value, holds = expectation
    if value is None:
        return ""
    text = show(value.value) if type(value) is LiteralSource and type(value.value) in SHOWN_BY_REPR else word(value)
    return text if holds else f"not {text}"


def show(value: Any, depth: int = 0) -> str:
    """Describe a value briefly, without running any of the user's code."""
    kind = type(value)
    if kind in SHOWN_BY_REPR:
        text = hex(value) if kind is int and value.bit_length() >= 256 else repr(value)  # Python limits decimal text
    elif kind in (tuple, list, torch.Size) and depth < 2:
        items = ", ".join(show(item, depth + 1) for item in value[:LONGEST_VALUE])
        text = f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    elif issubclass(kind, SHOWN_BY_NAME):
        text = value.__qualname__
    elif issubclass(kind, enum.Enum):
        text = f"{kind.__name__}.{value.name}"
    elif kind in (dict, set, frozenset):
        text = f"a {kind.__name__} of {len(value)}"
    else:
        text = f"a {kind.__qualname__}"
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 3]}..."
