"""Tells whether a traced call had effects, where eager would run it twice, or perhaps not at all."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.hash_tables import KnownTable
from firesteel.capture.interpreter.storage import KnownItems
from firesteel.capture.interpreter.values import Known, Value, parts, reachable

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer


@contextmanager
def without_effects(tracer: TorchTracer, what: str, given: Iterable[Value]) -> Iterator[None]:
    """Stop if the code traced in here writes to anything from outside the segment, or that `given` leads to."""
    made = reachable(given)
    before = _outside(tracer), list(map(parts, made))
    yield
    if (_outside(tracer), list(map(parts, made))) != before:
        raise GraphBreak(f"{what} has side effects", "Move them out of it.")


def _outside(tracer: TorchTracer) -> tuple[Any, ...]:
    lists = [value.content for value in tracer.env.examined() if isinstance(value.content, KnownItems)]
    items = {each: list(each.all() if each.changed else each.appended()) for each in lists}
    changed = {each: (values, len(each.dropped)) for each, values in items.items() if each.is_modified}
    last = {(table, tracer.key(key)): value for table in tracer.edited for key, value in table.edits}
    edits = {place: value for place, value in last.items() if not _is_put_back(*place, value)}
    return len(tracer.env.writes), tracer.graph.inputs.writes(), changed, edits


def _is_put_back(table: KnownTable, key: Hashable, value: Value | None) -> bool:
    """As `functional_call` does with the weights that it swaps."""
    if key in table.read:
        return table.read[key] is value
    is_its_item = type(value) is Known and value.source.operands[:1] == [table.source]
    return is_its_item and type(table.real) is dict and table.real.get(key) is value.obj  # type: ignore[union-attr]
