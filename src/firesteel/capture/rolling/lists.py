"""A list that gains an item in each turn: as the generic turn sees it, and as the rows of the loop's stacked result."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from firesteel.capture.interpreter.storage import Items
from firesteel.capture.interpreter.stretches import ONE, OpenItems, Part, Stretch, new_sequence, parts_of
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Const, Value, Virtual, is_const, new_tuple
from firesteel.capture.rolling.index import Index
from firesteel.capture.rolling.state import Unrollable
from firesteel.capture.tensors.models.tensor_rows import TensorRows
from firesteel.capture.tensors.recording.op_arguments import fake_of
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer


class LooksBack(Exception):
    """The turn reads the item that was added `turns` turns before, so the loop must carry that many."""

    def __init__(self, items: GrowingItems, turns: int) -> None:
        self.items, self.turns = items, turns


class GrowsAtFront(Exception):
    """The list was empty in the turn that was watched, so both of its ends were one."""

    def __init__(self, items: GrowingItems) -> None:
        self.items = items


class GrowingItems(OpenItems):
    """`old` is the list ahead of the loop, and `recent` stands for the items that were added last, newest first."""

    def __init__(self, tracer: Tracer, old: Items, recent: list[Value], index: Index, *, at_front: bool) -> None:
        super().__init__(tracer, [])
        self.old, self.recent, self.index, self.at_front = old, recent, index, at_front
        self.added: list[Value] = []
        self._holders: list[Virtual] = []  # of this storage, and of each that `joined` has made from it

    def fill(self, sequence: Virtual) -> GrowingItems:
        sequence.content = self
        self._holders.append(sequence)
        return self

    def settle(self) -> list[Virtual]:
        """Give each holder the items that it would have after a first turn, and return them all."""
        for sequence in self._holders:
            assert isinstance(sequence.content, GrowingItems)
            self._store(sequence, sequence.content.added)
        return self._holders

    def complete(self, sequence: Virtual, added: Stretch) -> None:
        """Give a holder the items that it has after the loop."""
        self._store(sequence, [added])

    def _store(self, sequence: Virtual, added: Sequence[Part]) -> None:
        old = parts_of(self.old)
        parts = [*OpenItems(self.tracer, added).reversed_parts(), *old] if self.at_front else [*old, *added]
        sequence.content = new_sequence(self.tracer, sequence.cls, parts).content
        if isinstance(sequence.content, Items):
            sequence.content.version = self.old.version + 1

    @property
    def parts(self) -> NoReturn:
        raise Unrollable("a turn reads all of a list that the loop adds to")

    def held(self) -> list[Value]:
        return [*self.old.held(), *self.added]

    def contents(self) -> list[Part]:
        return [*self.held()]

    def extend(self, items: Sequence[Value]) -> None:
        if self.at_front:
            self.all()
        self.added += items

    def insert(self, position: int, item: Value) -> None:
        if position:
            self.all()
        if not self.at_front:
            raise GrowsAtFront(self)
        self.added.append(item)

    def joined(self, cls: type, other: Items, *, at_front: bool) -> Virtual:
        if at_front and not self.at_front:
            raise GrowsAtFront(self)
        if at_front != self.at_front:
            self.all()
        longer = copy.copy(self)
        longer.added = [*self.added, *other.all()[:: -1 if at_front else 1]]
        longer.fill(sequence := Virtual(cls))
        return sequence

    def length(self) -> Value:
        before = self.tracer.apply(operator.add, self.old.length(), Const(len(self.added)))
        return self.tracer.apply(operator.add, before, self.index.value())

    def at(self, position: int) -> Value | None:
        return self._newest(position) if self.at_front else self.old.at(position) or self.all()

    def from_end(self, count: int) -> Value | None:
        return (self.old.from_end(count) or self.all()) if self.at_front else self._newest(count - 1)

    def lookup(self, position: Value) -> Value | None:
        if self.tracer.env.is_settled(position):
            number = self.tracer.constant(position)
            return self.at(number) if number >= 0 else self.from_end(-number)
        distance = self.tracer.apply(operator.sub, self.length(), position)  # as for `ys[t]`
        return self.from_end(distance.obj) if type(distance) is Const and distance.obj > 0 else self.all()

    def _newest(self, age: int) -> Value:
        known = [*reversed(self.added), *self.recent]
        if age >= len(known):
            raise LooksBack(self, age + 1 - len(self.added))
        return known[age]


class StackedRows(TensorRows):
    """What a rolled loop added to a list. `last` has the tensors of its last item, if the loop also carries them."""

    def __init__(
        self, tracer: TorchTracer, stacks: Sequence[Value], length: Value, last: Sequence[Value | None],
        give_up: Callable[[], NoReturn], *, in_tuples: bool,
    ) -> None:  # fmt: skip
        super().__init__(tracer, stacks, length, in_tuples=in_tuples)
        self.last, self._give_up = last, give_up
        self.are_new = True  # each item is a tensor of its own, and no view
        self.copies: list[Value] = []  # the rows that the program has taken out
        self._has_escaped = False

    def give_up(self) -> NoReturn:
        self._give_up()

    def row(self, position: Value) -> Value:
        tracer = self.tracer
        after = tracer.apply(operator.sub, self.length, position)
        is_last = tracer.truth(tracer.apply(operator.eq, after, ONE)) if type(position) is Const else is_const(after, 1)
        if is_last and (last := [tensor for tensor in self.last if tensor]) and len(last) == len(self.last):
            return new_tuple(last) if self.in_tuples else last[0]
        return super().row(position)

    def may_escape(self, stretch: Stretch) -> bool:
        """Tell whether copies of the rows can be the items of a real list. If so, no other list may have them."""
        stack = self.stacks[0]
        is_whole = stretch.length is self.length and not (self.in_tuples or self.taken or self._has_escaped)
        self._has_escaped = True
        return is_whole and self.are_new and self.are_contiguous and not fake_of(self.tracer, stack).requires_grad

    def take(self, stack: Value, position: Value) -> Value:
        if not self.are_contiguous:
            self.give_up()
        contiguous = {"memory_format": Const(torch.contiguous_format)}
        row = self.tracer.run(self.tracer.call(Const(Tensor.clone), [super().take(stack, position)], contiguous))
        self.copies.append(row)
        self.tracer.graph.watched.add(self.tracer.graph.inputs.cache.aliases(fake_of(self.tracer, row)))
        return row
