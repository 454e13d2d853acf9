"""Traces one turn that stands for many, proves that it leaves the state as it found it, and records the loop."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from firesteel.capture.builtins.iteration import Cursor
from firesteel.capture.bytecode.instructions import Op, live_slots
from firesteel.capture.cached_calls import CachedCalls
from firesteel.capture.interpreter import limits
from firesteel.capture.interpreter.exits import Raised
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.stretches import ONE, ZERO, Stretch
from firesteel.capture.interpreter.values import NONE, Const, Known, Symbolic, Value, Virtual
from firesteel.capture.rolling.carries import Carries, require_alike, tensors_in
from firesteel.capture.rolling.index import Index, TooShort, holds, least, present_value
from firesteel.capture.rolling.lists import GrowingItems
from firesteel.capture.rolling.results import Remedies, Results
from firesteel.capture.rolling.state import (
    Changes,
    Differs,
    Path,
    Snapshot,
    Unrollable,
    compare,
    find_places,
    places_in,
    require_unchanged,
)
from firesteel.capture.tensors.recording.op_arguments import op_of
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, scalars_in
from firesteel.capture.tensors.recording.subgraphs import Subgraph, new_fake, recording
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.runtime.autograd.node import attach
from firesteel.runtime.polyfills import operations
from firesteel.torch_api.tracing import forget_data

_BOX = {"dtype": Const(torch.float64), "device": Const(torch.device("cpu"))}  # holds a Python float exactly


class Relearn(Exception):
    """The turn has changed a place that the watched one did not. The `Carries` now have it."""


class NeedsSymbols(Exception):
    """The turn would be the first part of the graph to need a symbol, and so sympy."""


class Carried(NamedTuple):
    first: RecordedOp
    placeholder: RecordedOp


class GenericTurn:
    """Its carried tensors are placeholders, and its induction variables are affine in the index."""

    def __init__(
        self, tracer: TorchTracer, frame: Frame, carries: Carries, remedies: Remedies, *, is_worth_symbols: bool
    ) -> None:
        self.tracer, self.graph, self.frame = tracer, tracer.graph, frame
        self.carries, self.remedies, self.is_worth_symbols = carries, remedies, is_worth_symbols
        self.index = Index(tracer, self._before_symbol)
        self.entry = Snapshot(tracer, frame)
        self.places, self.copies = find_places(tracer, self.entry.roots, carries.replaced, carries.paths())
        self.carried: dict[tuple[Path, int], Carried] = {}  # the number is 0, or the age of a list's item
        self.growing: dict[Path, GrowingItems] = {}
        self.counters: dict[Path, Value] = {}  # the value of each induction variable in this turn
        self.bounds: list[Value] = []  # on the count, besides those that the index gives
        self.unread = self._unread_range()

    def roll(self, peeled_last: int) -> None:
        """Record the loop, and leave the frame at its header, after the last turn that is like this one."""
        tracer = self.tracer
        for path in sorted(self.carries.paths()):
            self._prepare(path)
        cached_calls = len(tracer.scratch(CachedCalls).made)
        own = [self.index.op, *(each.placeholder for each in self.carried.values())]
        self.graph.loop_depth += 1
        with recording(self.graph, own) as body:
            self._generalize()
            self._trace()
            changes = self._prove()
            carried = [op_of(tracer, self._next(changes, *key)) for key in self.carried]
            rows = {
                path: [op_of(tracer, tensor) for tensor in tensors_in(tracer, growth.item)]
                for path, growth in changes.grown.items()
            }
            body.close([*carried, *(op for item in rows.values() for op in item)])
        self.graph.loop_depth -= 1
        self._check(body)
        count = self._count(body, peeled_last)
        self._repeat_cached_calls(cached_calls, count)
        results = Results(tracer, body, [each.first for each in self.carried.values()], count, self.remedies)
        self._leave(changes, results, rows, count)

    # Before the turn

    def _before_symbol(self) -> None:
        if not (self.is_worth_symbols or self.graph.inputs.fakes.mode.has_symbols):
            raise NeedsSymbols

    def _unread_range(self) -> Path | None:
        """In `for _ in range(n)` the range alone gives the count, and so the index needs no symbol."""
        frame, instructions = self.frame, self.frame.listing.instructions
        path = f"<stack>[{len(frame.stack) - 1}].position"
        cursor = frame.stack[-1].content if self.carries.steps.get(path) == 1 and is_for(frame, frame.index) else None
        if not isinstance(cursor, Cursor) or self.tracer.env.type_of(cursor.container) is not range:
            return None
        test = next(at for at in range(frame.index, len(instructions)) if instructions[at].target is not None)
        start = instructions[test].target if instructions[test].op is Op.JUMP_IF_IS_NOT else test + 1
        assert start is not None
        if instructions[start].op is not Op.STORE or instructions[start].arg in live_slots(frame.listing, start + 1):
            return None
        self.bounds.append(cursor.items_left(self.tracer))
        return path

    def _prepare(self, path: Path) -> None:
        tracer, carries = self.tracer, self.carries
        value = self.places[path].value if path in self.places else NONE
        if path in carries.lists:
            if value not in self.entry.sequences:
                raise Differs(f"`{path}` is not a list that this loop alone adds to")
            old = tracer.items(value)
            for age in range(1, carries.looks_back.get(path, 0) + 1):
                self._carry(path, age, (old.at(age - 1) if carries.lists[path] else old.from_end(age)) or NONE)
        elif path in carries.tensors:
            self._carry(path, 0, value)
        elif tracer.env.type_of(value) is not (float if path in carries.floats else int):
            raise Differs(f"`{path}` changes its type")
        elif path in carries.floats:
            self._before_symbol()
            self._carry(path, 0, self._boxed(value))

    def _carry(self, path: Path, age: int, first: Value) -> None:
        if self.tracer.env.type_of(first) is not Tensor:
            raise Differs(f"a turn reads something other than a tensor from `{path}`")
        op = op_of(self.tracer, first)
        self.carried[path, age] = Carried(op, RecordedOp.placeholder(new_fake(self.graph, op.example), op.stack))

    def _boxed(self, number: Value) -> Value:
        return self.tracer.run(self.tracer.call(Const(torch.scalar_tensor), [number], _BOX))

    def _generalize(self) -> None:
        tracer, carries = self.tracer, self.carries
        for tensor in self.entry.tensors:
            forget_data(tensor.example)  # the turn may write it later on
        given = {key: self.graph.value_of(each.placeholder) for key, each in self.carried.items()}
        tracer.env.stand_ins.update(dict.fromkeys(given.values(), _lacks_identity))
        for path, (value, put) in self.places.items():
            if path in carries.lists:
                assert type(value) is Virtual
                recent = [tensor for key, tensor in given.items() if key[0] == path]
                items = GrowingItems(tracer, tracer.items(value), recent, self.index, at_front=carries.lists[path])
                self.growing[path] = items.fill(self.copies.get(value, value))
            elif path in carries.steps:
                if type(value) is Known and path not in self.frame.listing.slot_names:
                    self.graph.inputs.varying.add(value.source.text)  # the next call will find this counter higher
                self.counters[path] = value if path == self.unread else self._advanced(path, None)
                put(self.counters[path])
            else:
                put(given[path, 0] if path in carries.tensors else tracer.apply(Tensor.item, given[path, 0]))

    def _advanced(self, path: Path, turns: Value | None) -> Value:
        """Return an induction variable's value after some turns, or else in the generic one."""
        first, step = self.places[path].value, self.carries.steps[path]
        if not step:
            return first
        distance = self.tracer.apply(operator.mul, turns or self.index.value(), Const(step))
        return self.tracer.apply(operator.add, first, distance)

    # The turn

    def _trace(self) -> None:
        tracer, frame, header = self.tracer, self.frame, self.frame.index
        copies = {copy: places_in(tracer, copy) for copy in self.copies.values()}
        last = max(at for at, each in enumerate(frame.listing.instructions) if each.target == header)
        floor, turns = len(tracer.frames) - 1, frame.loops[header]
        count, size = turns.count, self.graph.size
        while turns.count == count:
            try:
                has_returned = tracer.advance(floor) is not None
            except Raised:
                has_returned = True
            if has_returned or not header <= frame.index <= last + 1 or frame.loops.get(header) is not turns:
                raise TooShort(0)
            tracer.check_work()
            if self.graph.size - size > limits.MAX_LOOP_NODES:
                raise Unrollable("one turn is too large")
        if tracer.lifetimes.watched and tracer.lifetimes.is_finalizer_due():
            raise Differs("a turn drops an object that has a finalizer")
        for copy, places in copies.items():
            require_unchanged(tracer, copy, places)

    def _prove(self) -> Changes:
        """Return what the turn has changed, or raise if the next one would not start from a like state."""
        tracer = self.tracer
        grown = {path: items.settle() for path, items in self.growing.items()}
        changes = compare(self.entry, Snapshot(tracer, self.frame), self.copies.values())
        if self.carries.learn(tracer, changes):
            raise Relearn
        for path, sequences in grown.items():
            if path not in changes.grown or changes.grown[path].sequence not in sequences:
                raise Differs(f"only some turns add to `{path}`")
        for path, counter in self.counters.items():
            step = tracer.apply(operator.sub, self._now(changes, path), counter)
            is_regular = type(step) is not Symbolic or self.graph.is_backed(step)
            if not is_regular or tracer.constant(step) != self.carries.steps[path]:
                raise Differs(f"`{path}` does not change by the same amount in each turn")
        return changes

    def _now(self, changes: Changes, path: Path) -> Value:
        return (changes.leaves[path][1] if path in changes.leaves else self.places[path]).value

    def _next(self, changes: Changes, path: Path, age: int) -> Value:
        """Return the tensor that the turn hands on for one placeholder."""
        if not age:
            return self._now(changes, path) if path in self.carries.tensors else self._boxed(self._now(changes, path))
        value = [changes.grown[path].item, *self.growing[path].recent][age - 1]
        if self.tracer.env.type_of(value) is not Tensor:
            raise Differs(f"a turn reads something other than a tensor from `{path}`")
        require_alike(self.tracer, path, self.graph.value_of(self.carried[path, age].first), value)
        return value

    # After the turn

    def _check(self, body: Subgraph) -> None:
        inputs = self.graph.inputs

        def is_written(ops: Iterable[RecordedOp]) -> bool:
            return any(inputs.cache.aliases(op.example) in body.written for op in ops)

        if not body.keeps_modes:
            raise Differs("a turn changes grad mode or autocast")
        if any(op.target is attach for op in body.ops):
            raise Unrollable("a turn calls a custom autograd function")
        if any(map(self.index.shapes, body.ops)):
            raise Unrollable("the size of a tensor depends on the number of the turn")
        fakes = [op.example for op in (*body.free, *body.outputs) if isinstance(op.example, Tensor)]
        if not all(inputs.is_backed(size) for fake in fakes for size in scalars_in(fake)):
            raise Unrollable("the size of a tensor is not known ahead of the loop")
        if is_written([*body.own[1:], *body.outputs]):
            raise Unrollable("a turn writes a tensor in place, and also hands it on under another name")
        if is_written(each.first for each in self.carried.values()):
            raise Differs("a turn writes the tensor that the loop starts from")
        if not body.outputs and not body.written:
            raise Unrollable("the turns compute nothing that is kept")

    def _count(self, body: Subgraph, peeled_last: int) -> Value:
        if not (bounds := [*self.bounds, *self.index.bounds()]):
            raise Unrollable("its end does not follow from the number of the turn")
        bounds += self.index.bounds_against_overflow(body.ops)
        count = self.tracer.apply(operator.sub, least(bounds), Const(peeled_last))
        is_short = any(type(bound) is Const and bound.obj < limits.FEWEST_ROLLED for bound in bounds)
        if is_short or not holds(operator.ge, count, ONE):
            raise TooShort((present_value(count) or 0) + peeled_last)

        def check_later_assumptions() -> None:
            with suppress(Unrollable, TooShort):
                if all(holds(operator.le, count, bound) for bound in self.index.bounds()):
                    return
            self.remedies.peel_last("an operator treats some turns apart")

        self.graph.postconditions.append(check_later_assumptions)  # after those of inner loops, which may assume more
        return count

    def _repeat_cached_calls(self, start: int, count: Value) -> None:
        """The segment makes each call of a cached function as often as eager, so that it counts the same hits."""
        for call in self.tracer.scratch(CachedCalls).made[start:]:
            call.times = self.tracer.apply(operator.mul, call.times, count)
            if type(call.times) is Symbolic:
                call.times = self.graph.as_known(call.times)

    def _leave(self, changes: Changes, results: Results, rows: dict[Path, list[RecordedOp]], count: Value) -> None:
        """Put the loop's results in the places of the turn's own values."""
        tracer, finals = self.tracer, dict(zip(self.carried, results.finals, strict=True))
        for path, (_, place) in changes.leaves.items():
            if path in self.carries.steps:
                place.put(self._advanced(path, count))
            elif path in self.carries.floats:
                place.put(tracer.apply(Tensor.item, finals[path, 0]))
            else:
                place.put(finals[path, 0])
        for table in tracer.edited:
            table.keep_last_edits(self.entry.edits[table])
        for path, ops in rows.items():
            growth = changes.grown[path]
            stacked = results.rows_of(ops, in_tuples=type(growth.item) is Virtual)
            self.growing[path].complete(growth.sequence, Stretch(stacked, ZERO, count))


def is_for(frame: Frame, header: int) -> bool:
    """Tell whether a loop is a `for`, whose iterator is on top of the stack at its header."""
    call = frame.listing.instructions[header + 1]
    return call.op is Op.APPLY and call.arg[0] is operations.step


def _lacks_identity() -> NoReturn:
    raise Unrollable("a turn asks which tensor it was handed")
