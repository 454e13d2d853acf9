"""The program's state at a loop's header, and what one turn has changed in it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from firesteel.capture.builtins.iteration import Cursor, SteppedIterators
from firesteel.capture.bytecode.instructions import live_slots
from firesteel.capture.interpreter.frames import DeadSlot, Frame
from firesteel.capture.interpreter.hash_tables import KnownTable, Table
from firesteel.capture.interpreter.storage import Items
from firesteel.capture.interpreter.stretches import OpenItems, Part, parts_of
from firesteel.capture.interpreter.values import ABSENT, Const, Symbolic, Value, Virtual, is_plain
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.torch_api.symbolic import statically_known_true

Path = str  # leads from the frame to a place, as in `state[0]`


class Differs(Exception):
    """This turn is not like the next one. A later turn may be."""


class Unrollable(Exception):
    """No turn of this loop can stand for the others."""


class Place(NamedTuple):
    value: Value
    put: Callable[[Value], None]


def _fixed(value: Value) -> None:
    raise Differs("a turn changes something that cannot be carried")


def _put_in_tuple(owner: Virtual, position: int, value: Value) -> None:
    assert type(owner.content) is tuple
    owner.content = (*owner.content[:position], value, *owner.content[position + 1 :])


def _label(key: Value, position: int) -> str:
    return f"[{key.obj!r}]" if type(key) is Const and type(key.obj) in (str, int) else f".values()[{position}]"


def places_in(tracer: TorchTracer, owner: Value) -> dict[Path, Place]:
    """Return the places of a virtual object, or the attributes of a tensor."""
    content = owner.content
    if type(owner) is Virtual and owner.cls is DeadSlot:
        return {}
    places = {f".{name}": Place(item, partial(owner.fields.__setitem__, name)) for name, item in owner.fields.items()}
    if type(content) is tuple:
        assert type(owner) is Virtual
        places |= {f"[{at}]": Place(item, partial(_put_in_tuple, owner, at)) for at, item in enumerate(content)}
    elif type(content) is Items:
        places |= {f"[{at}]": Place(item, partial(content.replace, at)) for at, item in enumerate(content.all())}
    elif isinstance(content, OpenItems):
        parts = (part if isinstance(part, Value) else Const(part) for part in content.contents())
        places |= {f"[{at}]": Place(part, _fixed) for at, part in enumerate(parts)}
    elif type(content) is Table:
        for at, (key, item) in enumerate(content.entries()):
            places[f".keys()[{at}]"] = Place(key, _fixed)
            places[_label(key, at)] = Place(item, partial(content.set, key))
    elif isinstance(content, Cursor):
        places[".position"] = Place(content.where(tracer), content.move_to)
        places[".has_ended"] = Place(Const(content.has_ended), _fixed)
    return places


def roots_of(tracer: TorchTracer, frame: Frame) -> dict[Path, Place]:
    """Return the places in a frame, and those in outside objects that the trace has assigned."""
    live, roots = live_slots(frame.listing, frame.index), {}
    for slot, (name, value) in enumerate(zip(frame.listing.slot_names, frame.slots)):
        if slot in live:
            name += "'" * (name in roots)  # a comprehension's variable may hide a free one
            roots[name] = Place(value, partial(frame.slots.__setitem__, slot))
    for depth, value in enumerate(frame.stack):
        roots[f"<stack>[{depth}]"] = Place(value, partial(frame.stack.__setitem__, depth))
    roots["<exception>"] = Place(frame.handled, _fixed)
    for table in tracer.edited:
        for key, item in table.edits:
            if item is not None and _is_assignment(table, key, item):
                roots[f"{table.source}{_label(key, 0)}"] = Place(item, partial(table.set, key))
    return roots


def _is_assignment(table: KnownTable, key: Value, value: Value | None) -> bool:
    return value is not None and type(key) is Const and type(key.obj) is str and table.base is not set


def _effects(tracer: TorchTracer) -> dict[str, object]:
    """Return a token for each kind of effect that the segment replays once, and a loop would have to repeat."""
    others = [edit for table in tracer.edited for edit in table.edits if not _is_assignment(table, *edit)]
    return {
        "registers a hook": len(tracer.graph.hooked),
        "makes a tensor that requires gradients": len(tracer.graph.confined),
        "enters a block": list(tracer.graph.overrides.blocks),
        "has a side effect": list(tracer.env.writes),
        "changes a dict or set from outside": others,
        "changes a list from outside": sum(items.version for items in tracer.known_sequences()),
        "advances an iterator from outside": sum(each.steps for each in tracer.scratch(SteppedIterators).values()),
    }


class TensorState(NamedTuple):
    """What a write can change of a fake."""

    sizes_and_strides: tuple[Any, ...]
    requires_grad: bool
    writes: int
    is_literal: bool  # torch follows its value, and the program may have read that


class Snapshot:
    """A shallow copy of everything that the rest of a frame can reach and change."""

    def __init__(self, tracer: TorchTracer, frame: Frame) -> None:
        self.tracer = tracer
        self.roots = roots_of(tracer, frame)
        self.bound = {slot for slot, value in enumerate(frame.slots) if value is not ABSENT}
        self.effects = _effects(tracer)
        self.edits = {table: len(table.edits) for table in tracer.edited}
        self.places: dict[Value, dict[Path, Place]] = {}
        self.sequences: dict[Value, list[Part]] = {}
        self.tensors: dict[Symbolic, TensorState] = {}
        inputs = tracer.graph.inputs
        self.promoted = {op for op in inputs.tensors.values() if op.example.requires_grad}
        self.promoted -= {op for op in self.promoted if inputs.all[op].real.requires_grad}
        pending = [frame.function, *(place.value for place in self.roots.values()), *tracer.lifetimes.in_outside()]
        while pending:
            if type(value := pending.pop()) in (Virtual, Symbolic) and value not in self.places:
                self._copy(value)
                pending += [place.value for place in self.places[value].values()]

    def _copy(self, value: Value) -> None:
        self.places[value] = places_in(self.tracer, value)
        if type(value) is Virtual and value.cls in (list, tuple) and type(value.content) in (tuple, Items, OpenItems):
            self.sequences[value] = parts_of(self.tracer.items(value))
        elif type(value) is Symbolic and isinstance(value.example, torch.Tensor):
            self.tensors[value] = self._state_of(value.example)

    def _state_of(self, fake: Any) -> TensorState:
        writes = self.tracer.graph.inputs.cache.aliases(fake).writes
        return TensorState((*fake.shape, *fake.stride()), fake.requires_grad, writes, fake.constant is not None)

    def require_alike(self, later: Snapshot) -> None:
        """Raise unless the turn that led to `later` left no mark outside the places."""
        for effect, token in self.effects.items():
            if later.effects[effect] != token:
                raise Differs(f"each turn {effect}")
        if not self.bound <= later.bound:
            raise Differs("a turn deletes a variable")
        if self.promoted != later.promoted:
            raise Differs("a write makes a tensor require gradients")
        for tensor, old in self.tensors.items():
            new = self._state_of(tensor.example)
            pairs = zip(old.sizes_and_strides, new.sizes_and_strides)
            is_same = len(old[0]) == len(new[0]) and all(a is b or statically_known_true(a == b) for a, b in pairs)
            if not is_same or old.requires_grad != new.requires_grad or (old.is_literal and old.writes != new.writes):
                raise Differs("a write changes more of a tensor than its values")


class Growth(NamedTuple):
    """A list that has gained one item, or a list or tuple that is one item longer than the one that it replaces."""

    sequence: Virtual
    item: Value
    at_front: bool


@dataclass
class Changes:
    """How a later state differs from an earlier one of the same form."""

    leaves: dict[Path, tuple[Value, Place]] = field(default_factory=dict)  # the old value, and the new place
    replaced: set[Path] = field(default_factory=set)  # objects in whose stead the turn has made like ones
    grown: dict[Path, Growth] = field(default_factory=dict)


def is_same(old: Value, new: Value) -> bool:
    if type(old) is not Const or type(new) is not Const or old.obj is new.obj:
        return old is new or type(old) is type(new) is Const
    return type(old.obj) is type(new.obj) and is_plain(type(old.obj)) and repr(old.obj) == repr(new.obj)


def require_unchanged(tracer: TorchTracer, owner: Value, places: dict[Path, Place]) -> None:
    now = places_in(tracer, owner)
    if now.keys() != places.keys() or not all(is_same(old.value, now[key].value) for key, old in places.items()):
        raise Differs("a turn changes an object that it does not carry")


def _growth(sequence: Virtual, old: list[Part], new: list[Part]) -> Growth | None:
    if len(new) <= len(old):
        return None
    for item, rest, at_front in ((new[-1], new[:-1], False), (new[0], new[1:], True)):
        if len(rest) == len(old) and all(map(operator.is_, old, rest)) and isinstance(item, Value):
            return Growth(sequence, item, at_front)
    raise Differs("a turn lengthens a list in another way than by one item at an end")


def compare(before: Snapshot, after: Snapshot, copies: Collection[Value] = ()) -> Changes:
    """Match two states object for object. Raise Differs unless they are isomorphic, apart from lists that grow."""
    before.require_alike(after)
    changes = Changes()
    partners: dict[Value, Value] = {}
    matched: set[Value] = set()
    pending: list[tuple[Path, Value, Place]] = []

    def descend(path: Path, old: dict[Path, Place], new: dict[Path, Place]) -> None:
        if old.keys() != new.keys():
            raise Differs(f"`{path or min(old.keys() ^ new.keys())}` changes its form")
        pending.extend((path + key, old[key].value, new[key]) for key in reversed(old))

    descend("", before.roots, after.roots)
    while pending:
        path, old, place = pending.pop()
        new = place.value
        if type(old) is not Virtual or type(new) is not Virtual:
            if not is_same(old, new):
                changes.leaves[path] = old, place
        elif old in partners or new in matched:
            if partners.get(old) is not new:
                raise Differs(f"`{path}` is another object in each turn")
        else:
            partners[old] = new
            matched.add(new)
            if old is not new:
                is_new = new not in before.places and new not in copies
                if not is_new or old.cls is not new.cls or isinstance(old.content, Cursor | KnownTable):
                    raise Differs(f"`{path}` is another object in each turn")
                changes.replaced.add(path)
            are_sequences = old in before.sequences and new in after.sequences
            if are_sequences and (growth := _growth(new, before.sequences[old], after.sequences[new])):
                changes.grown[path] = growth
            else:
                descend(path, before.places[old], after.places[new])
    for owner, places in before.places.items():
        if partners.get(owner) is not owner:
            require_unchanged(before.tracer, owner, places)
    return changes


def _copy_of(tracer: TorchTracer, value: Virtual) -> Virtual:
    content = value.content
    if type(content) is Items:
        content = Items(content.all())
    elif type(content) is Table:
        content = Table(tracer, content.entries())
    elif content is not None and type(content) is not tuple:
        raise Unrollable("each turn hands a new iterator or a list of symbolic length to the next")
    copy = Virtual(value.cls, content, **value.fields)
    tracer.made_at[copy] = tracer.step
    return copy


def find_places(
    tracer: TorchTracer, roots: dict[Path, Place], replaced: Collection[Path], ends: Collection[Path]
) -> tuple[dict[Path, Place], dict[Value, Virtual]]:
    """Return the places at `ends`, by the paths that `compare` takes, and the copies of objects, by original.

    An object that the turn will replace may be held elsewhere too. A copy takes its place, and may be written.
    """
    found: dict[Path, Place] = {}
    seen: dict[Value, Virtual] = {}
    pending = list(reversed(roots.items()))
    while pending:
        path, place = pending.pop()
        if path in ends:
            found[path] = place
        if type(value := place.value) is Virtual:
            if value not in seen:
                seen[value] = value
                if path in replaced:  # at an end it is a list that grows, whose copy the caller fills
                    seen[value] = Virtual(value.cls) if path in ends else _copy_of(tracer, value)
                below = {} if path in ends else places_in(tracer, seen[value])
                pending += [(path + key, below[key]) for key in reversed(below)]
            if seen[value] is not value:
                place.put(seen[value])
    return found, {value: copy for value, copy in seen.items() if copy is not value}
