"""Walks two nested results side by side."""

from __future__ import annotations

import dataclasses
import numbers
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Pair(NamedTuple):
    path: str
    actual: Any
    expected: Any
    unlike: str = ""  # how their structures differ, if they do


def pairs(actual: Any, expected: Any, path: str = "output", within: frozenset[int] = frozenset()) -> Iterator[Pair]:
    """The leaves that stand in the same places, and the places where the structures part."""
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        yield Pair(path, actual, expected)
    elif type(actual) is not type(expected):
        yield Pair(path, actual, expected, f"its type is {type(actual).__name__}, not {type(expected).__name__}")
    elif (theirs := _children(expected)) is None:
        yield Pair(path, actual, expected)
    elif (ours := _children(actual) or {}).keys() != theirs.keys():
        extra, missing = (", ".join(key for key in a if key not in b) for a, b in ((ours, theirs), (theirs, ours)))
        faults = [f"it lacks {missing}"] * bool(missing) + [f"it should not have {extra}"] * bool(extra)
        yield Pair(path, actual, expected, " and ".join(faults))
    elif id(expected) not in within:
        for key, child in theirs.items():
            yield from pairs(ours[key], child, path + key, within | {id(expected)})


def _children(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, tuple) and (
        names := getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
    ):
        if len(names) == len(value):
            return {f".{name}": item for name, item in zip(names, value)}
    if isinstance(value, (tuple, list, deque)):
        return {f"[{at}]": item for at, item in enumerate(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f".{field.name}": getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, (type, numbers.Number, str, bytes)) or hasattr(value, "__code__"):
        return None
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if hasattr(value, name)]
    state = {name: getattr(value, name) for name in slots if not name.startswith("__")} | getattr(value, "__dict__", {})
    is_record = not any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1]) or any(
        isinstance(item, Tensor) for item in state.values()
    )
    if not state or not is_record or type(value).__module__ in ("builtins", "enum"):
        return None
    return {f".{name}": item for name, item in state.items()}
