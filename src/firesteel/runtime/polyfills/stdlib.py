"""Helpers that guards and segments call, to read state of the standard library and to replay effects on it."""

from __future__ import annotations

import contextvars
import gc
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any

from firesteel.process.quiet import may_be_error
from firesteel.runtime.polyfills.operations import MISSING


def default_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return contextvars.Context().run(variable.get)
    except LookupError:
        return MISSING


def may_raise(message: object, category: type | None) -> bool:
    """Whether some filter could turn this warning into an error."""
    kind = type(message) if isinstance(message, Warning) else category or UserWarning
    if not (isinstance(kind, type) and issubclass(kind, Warning)):
        return True
    return may_be_error(kind)


def warn_at(message: Any, category: Any, file: str, line: int, scope: dict[str, Any]) -> None:
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category or UserWarning, file, line, scope.get("__name__"), registry)


def advanced(iterator: Iterator[Any], steps: int) -> Iterator[Any]:
    next(itertools.islice(iterator, steps, steps), None)
    return iterator


def state_of(iterator: Any, most_listed: int) -> tuple[Any, int, Any] | None:
    """Return a sequence and a position that yield what a built-in iterator has left, and its container.

    An iterator over a dict or a set can only list all that it has left, so the answer is None past `most_listed`.
    """
    mapping = next((each for each in gc.get_referents(iterator) if isinstance(each, (dict, set, frozenset))), None)
    if mapping is not None and len(mapping) > most_listed:
        return None
    _, (items,), *position = iterator.__reduce__()
    return items, (position and position[0]) or 0, items if mapping is None else mapping


# The order of sets

SetProgram = tuple[tuple[int, ...], ...]  # each step is the register of a function, then those of its arguments


def replay(program: SetProgram, result: int, *inputs: Any) -> Any:
    """Run the operations that made a set. The registers are the inputs, followed by the result of each step."""
    registers = list(inputs)
    for function, *operands in program:
        registers.append(registers[function](*[registers[operand] for operand in operands]))
    return registers[result]


def dict_of(keys: tuple[Any, ...]) -> dict[Any, None]:
    return dict.fromkeys(keys)


def ordered_dict_of(keys: tuple[Any, ...]) -> dict[Any, None]:
    return OrderedDict.fromkeys(keys)


def is_in_order(members: Collection[Any], expected: tuple[Any, ...]) -> bool:
    base: Any = set if isinstance(members, set) else frozenset
    pairs = zip(base.__iter__(members), expected, strict=True)
    return all(member is other or {member} == {other} for member, other in pairs)
