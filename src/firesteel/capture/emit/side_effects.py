"""Replays a segment's writes, in program order and each to no more than it touched, and guards their aliasing."""

import inspect
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from firesteel.capture.blocks.repeats import with_replayed
from firesteel.capture.builtins.iteration import SteppedIterators
from firesteel.capture.cached_calls import CachedCalls
from firesteel.capture.emit.epilogue import EpilogueWriter, SideEffect
from firesteel.capture.interpreter.containers import is_alone, is_local, place_of
from firesteel.capture.interpreter.environment import Moment, PendingWrite
from firesteel.capture.interpreter.hash_tables import KnownTable
from firesteel.capture.interpreter.storage import KnownItems
from firesteel.capture.interpreter.values import Concrete, Const, Known, Symbolic, Value, is_const, is_plain
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.sources import Source
from firesteel.runtime.polyfills import stdlib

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


def replay_mutations(writer: EpilogueWriter) -> None:
    """Emit the pending changes to caches, iterators, containers and fields."""
    tracer = writer.tracer
    entries: dict[Value, str] = {}  # a cached call that takes another's result is passed the real entry
    for number, cached in enumerate(tracer.scratch(CachedCalls).made):
        args = [entries.get(value) or writer.name(value) for value in cached.args]
        args += [f"**{{{name!a}: {entries.get(value) or writer.name(value)}}}" for name, value in cached.kwargs.items()]
        entries[cached.result] = f"entry{number}"
        repeat = (
            "" if is_const(cached.times, 1) else f"for _ in {writer.refer_to(range)}({writer.name(cached.times)}): "
        )
        writer.lines.append(SideEffect(f"{repeat}entry{number} = {writer.name(cached.cached)}({', '.join(args)})"))
    # Iterators go first, while their containers are as they were.
    for iterator, progress in tracer.scratch(SteppedIterators).items():
        call = f"{writer.refer_to(stdlib.advanced)}({writer.name(iterator)}, {progress.steps})"
        writer.lines.append(SideEffect(call))
    pending = [each for table in list(tracer.edited) for each in _table_edits(writer, table)]
    pending += [(each.moments[-1], partial(_edit_sequence, writer, each)) for each in tracer.modified_sequences()]
    latest = max((moment for moment, _ in pending), default=None)
    fields = {write.target: write for write in writer.env.writes if type(write.target) is tuple}
    pending += [(write.moment, partial(_set_field, writer, write)) for write in fields.values()]
    writer.containers_are_replayed = latest is None
    for moment, emit in sorted(pending, key=lambda each: each[0]):
        writer.moment = moment
        emit()
        writer.containers_are_replayed |= moment == latest


def _table_edits(writer: EpilogueWriter, table: KnownTable) -> Iterator[Pending]:
    tracer = writer.tracer
    edits = list(zip(table.edits, table.moments, strict=True))
    is_once_each = len(edits) == 1
    if all(value is not None and writer.env.is_settled(key) for key, value in table.edits):
        # Only the last value counts, and a value that was put back is no write at all.
        first = {tracer.key(key): (key, moment) for (key, _), moment in reversed(edits)}  # as 1 stays for True
        final = {tracer.key(key): (value, moment) for (key, value), moment in edits}
        edits, is_once_each = [], True
        for hashed, (value, latest) in final.items():
            (key, earliest), held = first[hashed], table.read.get(hashed)
            if held is not value:  # a key that may be new must come in program order, for the sake of the table's order
                edits.append(((key, value), earliest if held is None else latest))
    for (key, value), moment in edits:
        yield moment, partial(_edit, writer, table, key, value, table.source_at(key) if is_once_each else None)


def _edit(writer: EpilogueWriter, table: KnownTable, key: Value, value: Value | None, old: Source | None) -> None:
    setter, deleter = _PLAIN_DICT if type(table.real) is dict else EDITS[table.base]
    operands = writer.name(table.owner), writer.refer_to(table.base), writer.name(key)
    if value is None:
        writer.write_to(deleter, *operands)
    else:
        writer.write_to(setter, *operands, writer.name_update(value, old))


def _edit_sequence(writer: EpilogueWriter, items: KnownItems) -> None:
    target, base = writer.name(items.owner), writer.refer_to(items.base)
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


def _set_field(writer: EpilogueWriter, write: PendingWrite) -> None:
    owner, field, value = write.operands
    assert type(owner) is Known and type(write.target) is tuple
    name = write.target[1]
    operands = writer.name(owner), writer.name(field), writer.name_update(value, owner.source.attribute(name))
    # Another thread can take over on the way into a Python function, as it cannot inside eager's `+=`.
    descriptor = inspect.getattr_static(type(owner.obj), name, None)
    is_slot = type(owner.obj) is types.CellType or type(descriptor) is types.MemberDescriptorType
    is_direct = is_slot and type(value) is Known and writer.is_read_again(value)
    direct = "object.__setattr__({0}, {1}, {2})" if is_direct else ""
    writer.write_to(write.statement, *operands, field=name, real=direct)


# Aliasing


def guard_aliasing(writer: EpilogueWriter) -> None:
    """Guard that what was written is not, in another call, something else that was read."""
    examined = list(writer.env.examined())
    for base in (list, deque):
        alike = [items for items in writer.tracer.known_sequences() if items.base is base]
        _keep_apart(writer, [items.owner for items in alike if items.is_modified], [items.owner for items in alike])
    tables = {value: value.content for value in examined if isinstance(value.content, KnownTable)}
    edited = [value for value, table in tables.items() if table.edits]
    keys = [key for value in edited for key, _ in tables[value].edits]
    if all(map(writer.env.is_settled, keys)):
        names = set(map(writer.tracer.key, keys))
        tables = {value: table for value, table in tables.items() if table.read_whole or names & table.read.keys()}
    kinds = {type(value.obj) for value in edited}
    _keep_apart(writer, edited, [value for value in tables if type(value.obj) in kinds])
    written = {write.target[0] for write in writer.env.writes if type(write.target) is tuple}
    changed = [value for value in examined if value in written]
    kinds = {type(value.obj) for value in changed}
    _keep_apart(writer, changed, [value for value in examined if type(value.obj) in kinds])


def _keep_apart(writer: EpilogueWriter, written: list[Known], read: list[Known]) -> None:
    if written:
        ours = set(written)
        others = [value for value in with_replayed(writer.tracer, read) if value not in ours]
        writer.env.keep_apart([value.source for value in written], [v.source for v in others])


# Writes that other threads may be waiting for


class SharedWrite(NamedTuple):
    moment: Moment
    place: Any
    value: Value | None = None
    old: Source | None = None  # of what the place held, if that is known

    @property
    def can_show(self) -> bool:
        """Whether it stores something new, which need not wait for the graph."""
        return self.value.source != self.old if type(self.value) is Known else type(self.value) is not Symbolic


def _changes(tracer: TorchTracer) -> Iterator[SharedWrite]:
    """Yield the writes that other threads may see."""
    for table in tracer.edited:
        for (key, value), moment in zip(table.edits, table.moments, strict=True):
            held = table.read.get(key.obj, key) if type(key) is Const and is_plain(type(key.obj)) else key
            fills_a_cache = held is None and not (isinstance(value, Concrete) and is_plain(type(value.obj)))
            if not (is_local(table.owner) and "owner" not in table.owner.fields) and not fills_a_cache:
                yield SharedWrite(moment, (table, place_of(key)), value, table.source_at(key))
    for items in tracer.modified_sequences():
        if not is_local(items.owner):
            yield from (SharedWrite(moment, object()) for moment in items.moments)
    for write in tracer.env.writes:
        if type(write.target) is tuple and not is_local(owner := write.target[0]):
            yield SharedWrite(write.moment, write.target, write.operands[-1], owner.source.attribute(write.target[1]))


def last_urgent_write(tracer: TorchTracer, *, may_split_graph: bool) -> int | None:
    """Return the step of the last write that other threads must see before the graph ends, if there are any.

    Any write ahead of all tensor work is urgent. Later ones are put off, as if this thread had been descheduled. Only a
    ticket counter that the graph uses, and a flag that would never show, are worth a split, and only one.
    """
    graph, retrace = tracer.graph, tracer.retrace
    work = [at for at, op in enumerate(graph.ops) if not (op.optional or graph.modes.is_change(op))]
    changes = sorted(_changes(tracer), key=lambda change: change.moment) if work else []
    last = {change.place: change for change in changes}
    if is_told := retrace.compiling and retrace.asked_compiling:
        # Under that flag, libraries keep a thread's own state in shared objects and put it back. It must not show.
        changes = [change for change in changes if last[change.place] is change]
    changes = [change for change in changes if change.can_show]
    urgent = [change for change in changes if change.moment.steps <= work[0]][-1:]
    if may_split_graph and not is_told:
        between = [change for change in changes if work[0] < change.moment.steps <= work[-1]]
        urgent += [change for change in between if _is_worth_a_split(tracer, change, last[change.place])][:1]
    return urgent[-1].moment.step if urgent and not is_alone(tracer) else None


def _is_worth_a_split(tracer: TorchTracer, change: SharedWrite, last: SharedWrite) -> bool:
    """Whether it sets a flag that `last` overwrites, or updates a number that the graph reads only afterwards."""
    if type(change.value) is Const and type(change.value.obj) is bool:
        return last.moment.steps > change.moment.steps
    if type(change.value) is not Known or change.old is None or not change.value.source.depends_on(change.old):
        return False
    inputs = enumerate(tracer.graph.inputs.all.values())
    return next((at >= change.moment.inputs for at, given in inputs if given.source.depends_on(change.old)), False)
