"""The trace's pending writes, as a block finds them. Guards look at real objects, and so cannot see these."""

from __future__ import annotations

from collections.abc import Collection

import torch

from firesteel.capture.blocks.interface import form_of_constant, is_container, is_instance
from firesteel.capture.interpreter.hash_tables import KnownTable
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value, Virtual, held_by, parts


class Surroundings:
    """The net changes to real objects, or to those whose `id` is in `among`. An item that was put back is none."""

    def __init__(self, tracer: Tracer, among: Collection[int] | None = None) -> None:
        self.written = tracer.written(among)
        self.changes: dict[int, object] = {each: object() for each in self.written}  # equal to nothing, until described
        self.held: dict[int, list[Value]] = {}
        for table in tracer.edited:
            if type(table.real) is dict and id(table.real) in self.written:  # which has no other state
                self._describe(tracer, table, id(table.real))

    def agrees_with(self, other: Surroundings, addresses: Collection[int]) -> bool:
        changed = (self.changes.keys() | other.changes.keys()).intersection(addresses)
        return all(self.changes.get(each) == other.changes.get(each) for each in changed)

    def _describe(self, tracer: Tracer, table: KnownTable, address: int) -> None:
        if not all(type(key) is Const and type(key.obj) is str and value is not None for key, value in table.edits):
            return
        last = {key.obj: value for key, value in table.edits if type(key) is Const and value is not None}
        net = {name: value for name, value in last.items() if not _is_same(tracer, value, table.read.get(name))}
        held = self.held[address] = held_by(net.values())
        if not net:
            del self.changes[address]
        elif all(map(_has_no_hidden_state, held)):
            contents = [(each, parts(each)) for each in held if type(each) is Virtual]
            self.changes[address] = {name: _form(value) for name, value in net.items()}, contents


def _is_same(tracer: Tracer, new: Value, old: Value | None) -> bool:
    if type(new) is Const and type(old) is Known and (new.obj is None or type(new.obj) is bool):
        return tracer.env.is_settled(old) and old.obj is new.obj
    return new is old


def _has_no_hidden_state(value: Value) -> bool:
    if type(value) is Virtual:
        return is_container(value) or is_instance(value)
    return not (type(value) is Symbolic and isinstance(value.example, torch.Tensor))


def _form(value: Value) -> object:
    return form_of_constant(value) if type(value) is Const else value
