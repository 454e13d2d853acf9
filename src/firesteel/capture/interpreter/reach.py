"""What virtual objects hold."""

from __future__ import annotations

from collections.abc import Iterable

from firesteel.capture.interpreter.storage import Items, KnownTable, Table
from firesteel.capture.interpreter.values import Value, Virtual


def parts(value: Virtual) -> list[Value]:
    content, held = value.content, list(value.fields.values())
    if isinstance(content, Table) and not isinstance(content, KnownTable):
        return held + [each for entry in content.entries() for each in entry]
    if type(content) is Items:
        return held + content.all()
    if isinstance(content, Value):
        return [*held, content]
    return held + [each for each in content if isinstance(each, Value)] if type(content) is tuple else held


def held_by(roots: Iterable[Value]) -> list[Value]:
    """The roots, and all that the virtual objects among them lead to."""
    pending, found = list(roots), dict[Value, None]()
    while pending:
        if (value := pending.pop()) not in found:
            found[value] = None
            pending += parts(value) if type(value) is Virtual else ()
    return list(found)


def reachable(roots: Iterable[Value]) -> list[Virtual]:
    return [value for value in held_by(roots) if type(value) is Virtual]
