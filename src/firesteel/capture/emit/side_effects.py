"""Writes the statements that replay a segment's writes: in the program's order, and each to no more than it touched."""

from __future__ import annotations

import inspect
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from firesteel.capture.interpreter.environment import Moment, Write
from firesteel.capture.interpreter.storage import KnownItems, KnownTable
from firesteel.capture.interpreter.values import Known, Value
from firesteel.guards.sources import Source

if TYPE_CHECKING:
    from firesteel.capture.emit.epilogue import Writer

# How to set and to delete an entry of each kind of table, whatever a subclass overrides.
# The operands are the table, its base class, the key and the value.
_DICT = ("{1}.__setitem__({0}, {2}, {3})", "{1}.__delitem__({0}, {2})")
EDITS = {
    dict: _DICT,
    OrderedDict: _DICT,
    set: ("set.add({0}, {2})", "set.discard({0}, {2})"),
    type: ("type.__setattr__({0}, {2}, {3})", "type.__delattr__({0}, {2})"),
}
_PLAIN_DICT = ("{0}[{2}] = {3}", "del {0}[{2}]")

Pending = tuple[Moment, Callable[[], None]]


def of_table(writer: Writer, table: KnownTable) -> Iterator[Pending]:
    tracer, edits = writer.tracer, list(zip(table.edits, table.moments, strict=True))
    is_once_each = len(edits) == 1
    if all(value is not None and writer.env.is_settled(key) for key, value in table.edits):
        # Only the last value counts, and a value that was put back is no write at all.
        first = {tracer.key(key): (key, moment) for (key, _), moment in reversed(edits)}  # as 1 stays for True
        final = {tracer.key(key): (value, moment) for (key, value), moment in edits}
        edits, is_once_each = [], True
        for hashed, (value, latest) in final.items():
            (key, earliest), held = first[hashed], table.read.get(hashed)
            if held is not value:  # a key that may be new must come in its turn, for the sake of the table's order
                edits.append(((key, value), earliest if held is None else latest))
    for (key, value), moment in edits:
        yield moment, partial(_edit, writer, table, key, value, table.source_at(key) if is_once_each else None)


def _edit(writer: Writer, table: KnownTable, key: Value, value: Value | None, old: Source | None) -> None:
    setter, deleter = _PLAIN_DICT if type(table.real) is dict else EDITS[table.base]
    operands = writer.name(table.owner), writer.spell(table.base), writer.name(key)
    if value is None:
        writer.write_to(deleter, *operands)
    else:
        writer.write_to(setter, *operands, writer.name_update(value, old))


def of_sequence(writer: Writer, items: KnownItems) -> Pending:
    return items.moments[-1], partial(_edit_sequence, writer, items)


def _edit_sequence(writer: Writer, items: KnownItems) -> None:
    target, base = writer.name(items.owner), writer.spell(items.base)
    if (difference := items.difference()) is None:
        values = writer.names(items.all())
        writer.write_to("{1}.clear({0})", target, base)
    else:
        replaced, added = difference
        values = writer.names(added)
        for end in items.dropped:
            writer.write_to(f"{{1}}.__delitem__({{0}}, {end})", target, base)
        for position, item in replaced:
            value = writer.name_update(item, items.source.item(position))
            writer.write_to("{1}.__setitem__({0}, {2}, {3})", target, base, str(position), value)
    if values:
        writer.write_to("{1}.extend({0}, ({2}))", target, base, values)


def of_field(writer: Writer, write: Write) -> Pending:
    return write.moment, partial(_set_field, writer, write)


def _set_field(writer: Writer, write: Write) -> None:
    owner, field, value = write.operands
    assert type(owner) is Known and type(write.target) is tuple
    name = write.target[1]
    operands = writer.name(owner), writer.name(field), writer.name_update(value, owner.source.attribute(name))
    # Another thread can take over on the way into a Python function, as it cannot inside eager's `+=`.
    descriptor = inspect.getattr_static(type(owner.obj), name, None)
    is_slot = type(owner.obj) is types.CellType or type(descriptor) is types.MemberDescriptorType
    is_direct = is_slot and type(value) is Known and writer.is_read_again(value)
    direct = "object.__setattr__({0}, {1}, {2})" if is_direct else None
    writer.write_to(write.statement, *operands, field=name, real=direct)
