"""Writes what a segment does after its graph: it builds the objects that live on, and replays the writes."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from firesteel.capture import caches
from firesteel.capture.limits import MAX_NESTING
from firesteel.capture.registry import BUILDERS
from firesteel.capture.sources import Source
from firesteel.capture.stops import Rewind, RunEagerly
from firesteel.capture.storage import Items, KnownItems, KnownTable, Table
from firesteel.capture.values import Const, Known, Symbolic, Value, Virtual
from firesteel.runtime import effects

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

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


class Effect(NamedTuple):
    """A statement that changes something outside the segment. Any other line only builds new objects."""

    statement: str
    rehearsed: str = ""  # the same on a copy, or nothing if a rehearsal leaves it out

    def __str__(self) -> str:
        return self.statement


class Writer:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.world = tracer, tracer.world
        self.lines: list[str | Effect] = []
        self.places: dict[str, None] = {}  # what is written: `(container,)` or `(object, field)`
        self.reads: dict[Source, str] = {}  # evaluated ahead of the graph, so before any write
        self.outputs: list[Symbolic] = []
        self.built: dict[Value, str] = {}
        self.building: list[Virtual] = []  # those that are half built, outermost first
        self._replayed = 0
        self._containers_are_replayed = False

    def read(self, source: Source) -> str:
        return self.reads.setdefault(source, f"kept{len(self.reads)}") if source.operands else source.text

    def spell(self, obj: object) -> str:
        return self.read(self.world.spell(obj))

    def name(self, value: Value) -> str:
        """An expression for the real object that `value` stands for."""
        if type(value) is Known:
            caches.check_leaving(self.tracer, value)
        if isinstance(value, (Const, Known)):
            return self.read(self.world.source_of(value))
        if value in self.built:
            return self.built[value]
        if isinstance(value, Symbolic):
            if value.cls in (int, float, bool) and self.tracer.graph.is_backed(value):
                return self.name(self.tracer.graph.as_known(value))
            self.built[value] = f"output{len(self.outputs)}"
            self.outputs.append(value)
            self.fill_attributes(value)
            return self.built[value]
        assert isinstance(value, Virtual)
        if value in self.tracer.raised_at:
            raise Rewind(self.tracer.raised_at[value])  # it needs a real traceback
        if len(self.building) > MAX_NESTING:
            raise RunEagerly(f"objects that are made here nest more than {MAX_NESTING} deep", "Make them outside.")
        self.building.append(value)
        name = next(BUILDERS[base] for base in value.cls.__mro__ if base in BUILDERS)(self, value)
        self.building.pop()
        return name

    def is_up_to_date(self, container: Value, storage: Items | Table) -> bool:
        """Whether the next line would find a container as the program has left it."""
        if isinstance(storage, KnownItems):
            return self._containers_are_replayed or not storage.is_modified
        if isinstance(storage, KnownTable):
            return self._containers_are_replayed or not storage.edits
        return not any(each.content is storage or each.fields.get("__dict__") is container for each in self.building)

    def names(self, values: Iterable[Value]) -> str:
        """Items for a display, each followed by a comma."""
        return "".join(f"{self.name(value)}, " for value in values).rstrip()

    def define(self, value: Value, expression: str) -> str:
        """Bind a new object to a variable, unless building its parts has come round to building it."""
        if value not in self.built:
            self.built[value] = f"made{len(self.built)}"
            self.lines.append(f"{self.built[value]} = {expression}")
        return self.built[value]

    def fill_attributes(self, value: Value) -> None:
        attributes = value.fields.get("__dict__")
        if attributes is None:
            return
        if attributes.fields.get("owner") is not value:  # the program assigned it
            self.lines.append(f"write_field({self.built[value]}, '__dict__', {self.name(attributes)})")
        elif entries := attributes.content.entries():
            pairs = ", ".join(f"{self.name(key)}: {self.name(item)}" for key, item in entries)
            self.lines.append(f"read_field({self.built[value]}, '__dict__').update({{{pairs}}})")

    def write_to(self, template: str, owner: str, *operands: str, field: str | None = None) -> None:
        """Add a statement that changes the contents of `owner`, which is `{0}` in it, or else one of its fields."""
        place = f"({owner},)" if field is None else f"({owner}, {field!a})"
        self.places[place] = None
        self.lines.append(Effect(template.format(owner, *operands), template.format(f"copy_of{place}", *operands)))

    def replay_containers(self) -> None:
        for call in caches.real_calls(self):
            self.lines.append(Effect(call))
        for iterator, progress in self.tracer.stepped.items():  # first, while their containers are as they were
            self.lines.append(Effect(f"{self.spell(effects.advanced)}({self.name(iterator)}, {progress.steps})"))
        for table in list(self.tracer.edited):
            self._replay_table(table)
        for items in self._changed_sequences():
            target, base = self.name(items.owner), self.spell(items.base)
            if not items.version:  # items were only replaced, which an iterator over a deque survives
                for position, item in items.replaced():
                    self.write_to("{1}.__setitem__({0}, {2}, {3})", target, base, str(position), self.name(item))
                continue
            values = self.names(items.all() if items.changed else items.appended())
            for removal in ["clear({0})"] if items.changed else [f"__delitem__({{0}}, {end})" for end in items.dropped]:
                self.write_to("{1}." + removal, target, base)
            if values:
                self.write_to("{1}.extend({0}, ({2}))", target, base, values)
        self._containers_are_replayed = True

    def replay_writes(self) -> None:
        """Emit the writes that are pending."""
        writes, self._replayed = self.world.writes[self._replayed :], len(self.world.writes)
        last = {write.target: write for write in writes}
        for write in writes:
            if write.target is None or last[write.target] is write:
                operands = list(map(self.name, write.operands))
                if type(write.target) is tuple:
                    self.write_to(write.statement, *operands, field=write.target[1])
                else:
                    self.lines.append(Effect(write.statement.format(*operands)))

    def _replay_table(self, table: KnownTable) -> None:
        setter, deleter = _PLAIN_DICT if type(table.real) is dict else EDITS[table.base]
        edits = table.edits
        if all(value is not None and self.world.is_settled(key) for key, value in edits):
            # Only the last value counts, and a value that was put back is no write at all.
            first = {self.tracer.key(key): key for key, _ in reversed(edits)}  # as 1 stays when True is stored
            final = {(hashed := self.tracer.key(key)): (first[hashed], value) for key, value in edits}
            edits = [edit for key, edit in final.items() if table.read.get(key) is not edit[1]]
        for key, value in edits:
            operands = self.name(table.owner), self.spell(table.base), self.name(key)
            if value is None:
                self.write_to(deleter, *operands)
            else:
                self.write_to(setter, *operands, self.name(value))

    def _changed_sequences(self) -> list[KnownItems]:
        contents = [value.content for value in self.world.examined()]
        return [items for items in contents if isinstance(items, KnownItems) and items.is_modified]

    def guard_aliasing(self) -> None:
        """What was written must not turn out, in another call, to be something else that was read."""
        examined = list(self.world.examined())
        sequences = self._changed_sequences()
        for base in (list, deque):
            alike = [
                value for value in examined if isinstance(value.content, KnownItems) and value.content.base is base
            ]
            self._keep_apart([value for value in alike if value.content in sequences], alike)
        tables = [value for value in examined if isinstance(value.content, KnownTable)]
        edited = [value for value in tables if value.content.edits]
        keys = [key for value in edited for key, _ in value.content.edits]
        if all(map(self.world.is_settled, keys)):
            names = set(map(self.tracer.key, keys))
            tables = [value for value in tables if value.content.read_whole or names & value.content.read.keys()]
        kinds = {type(value.obj) for value in edited}
        self._keep_apart(edited, [value for value in tables if type(value.obj) in kinds])
        written = {write.target[0] for write in self.world.writes if type(write.target) is tuple}
        changed = [value for value in examined if value in written]
        kinds = {type(value.obj) for value in changed}
        self._keep_apart(changed, [value for value in examined if type(value.obj) in kinds])

    def _keep_apart(self, written: list[Known], read: list[Known]) -> None:
        if written:
            ours = set(written)
            self.world.keep_apart([value.source for value in written], [v.source for v in read if v not in ours])
