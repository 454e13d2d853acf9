"""Traces one turn that stands for many, proves that it leaves the state as it found it, and records the loop."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from firesteel.capture.builtins.iteration import Cursor
from firesteel.capture.bytecode.instructions import Op, live_slots
from firesteel.capture.interpreter import attributes, limits
from firesteel.capture.interpreter.exits import Raised
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.storage import Items
from firesteel.capture.interpreter.stretches import ONE, ZERO, OpenItems, Stretch, new_sequence, parts_of
from firesteel.capture.interpreter.values import Concrete, Const, Known, Symbolic, Value, Virtual
from firesteel.capture.rolling.index import Index, example_of, holds, least, present_value
from firesteel.capture.rolling.lists import GrowingItems, StackedRows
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
from firesteel.capture.tensors.recording.call_cache import AliasSet
from firesteel.capture.tensors.recording.op_arguments import fake_of, op_of
from firesteel.capture.tensors.recording.op_recorder import number_argument
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, live_ops, scalars_in
from firesteel.capture.tensors.recording.subgraphs import Subgraph, new_fake, operands_of, recording
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.runtime.ops import higher_order
from firesteel.torch_api.symbolic import expression
from firesteel.torch_api.tracing import forget_data

_BOX = {"dtype": Const(torch.float64), "device": Const(torch.device("cpu"))}  # holds a Python float exactly


@dataclass
class Carries:
    """What one turn hands to the next."""

    tensors: set[Path] = field(default_factory=set)
    floats: set[Path] = field(default_factory=set)
    steps: dict[Path, int] = field(default_factory=dict)  # of the induction variables
    replaced: set[Path] = field(default_factory=set)
    lists: dict[Path, bool] = field(default_factory=dict)  # whether each grows at its front
    looks_back: dict[Path, int] = field(default_factory=dict)  # how many of a list's newest items a turn reads

    def learn(self, tracer: TorchTracer, changes: Changes) -> bool:
        """Add what a turn has changed, and tell whether any of that is new. Raise if it cannot be carried."""
        known = set(self.paths()), set(self.replaced)
        for path, (old, (new, _)) in changes.leaves.items():
            cls = tracer.env.type_of(old)
            if cls is not tracer.env.type_of(new) or cls not in (Tensor, float, int):
                raise Differs(f"`{path}` changes, and is not a tensor or a number in every turn")
            if cls is Tensor:
                _require_alike(tracer, path, old, new)
            if cls is not int:
                (self.tensors if cls is Tensor else self.floats).add(path)
            elif path not in self.steps:
                before, after = present_value(old), present_value(new)
                if before is None or after is None:
                    raise Unrollable(f"`{path}` is an int that depends on the data of a tensor")
                self.steps[path] = after - before
        for path, growth in changes.grown.items():
            _tensors_in(tracer, growth.item)
            self.lists.setdefault(path, growth.at_front)
        self.replaced |= changes.replaced
        return known != (self.paths(), self.replaced)

    def paths(self) -> set[Path]:
        return {*self.tensors, *self.floats, *self.steps, *self.lists}


def _require_alike(tracer: TorchTracer, path: Path, *tensors: Value) -> None:
    old, new = (fake_of(tracer, tensor) for tensor in tensors)
    if not all(tracer.graph.inputs.is_backed(scalar) for fake in (old, new) for scalar in scalars_in(fake)):
        raise Differs(f"the size of `{path}` is not known ahead of the loop")
    for name in ("dtype", "device", "requires_grad", "ndim", "shape"):
        if getattr(old, name) != getattr(new, name):
            raise Differs(f"the {name} of `{path}` changes")
    if old.stride() != new.stride():
        raise Differs(f"the strides of `{path}` change")
    for tensor in tensors:
        if (isinstance(tensor, Concrete) or tensor.fields) and attributes.instance_table(tracer, tensor).entries():
            raise Differs(f"`{path}` has attributes")


def _tensors_in(tracer: TorchTracer, item: Value) -> list[Value]:
    """Return the tensors of a list's new item, which is one tensor or a tuple of them."""
    tensors = tracer.unpack(item) if tracer.env.type_of(item) is tuple else [item]
    if not tensors or not all(tracer.env.type_of(each) is Tensor and not each.fields for each in tensors):
        raise Differs("each turn adds something other than tensors to a list")
    return tensors


class TooShort(Exception):
    """Only `turns` more turns are like this one."""

    def __init__(self, turns: int) -> None:
        self.turns = turns


class Relearn(Exception):
    """The turn has changed a place that the watched one did not. The `Carries` now have it."""


class Carried(NamedTuple):
    first: RecordedOp
    placeholder: RecordedOp


class Remedies(NamedTuple):
    """Each of these traces again, for the given reason."""

    unroll: Callable[[str], NoReturn]
    peel_last: Callable[[str], NoReturn]


class GenericTurn:
    """Its carried tensors are placeholders, and its induction variables are affine in the index."""

    def __init__(self, tracer: TorchTracer, frame: Frame, carries: Carries, remedies: Remedies) -> None:
        self.tracer, self.graph, self.frame = tracer, tracer.graph, frame
        self.carries, self.remedies = carries, remedies
        self.index = Index(tracer)
        self.entry = Snapshot(tracer, frame)
        self.places, self.copies = find_places(tracer, self.entry.roots, carries.replaced, carries.paths())
        self.carried: dict[tuple[Path, int], Carried] = {}  # the number is 0, or the age of a list's item
        self.growing: dict[Path, GrowingItems] = {}
        self.counters: dict[Path, Value] = {}  # the value of each induction variable in this turn
        self.bounds: list[Value] = []
        self.unread = self._unread_range()

    def roll(self, peeled_last: int) -> None:
        """Record the loop, and leave the frame at its header, after the last turn that is like this one."""
        for path in self.carries.paths():
            self._prepare(path)
        self.carried = dict(sorted(self.carried.items()))
        own = [self.index.op, *(each.placeholder for each in self.carried.values())]
        self.graph.loop_depth += 1
        with recording(self.graph, own) as body:
            self._generalize()
            changes = self._trace()
            results = [op_of(self.tracer, self._next(changes, *key)) for key in self.carried]
            items = {path: _tensors_in(self.tracer, growth.item) for path, growth in changes.grown.items()}
            body.close([*results, *(op_of(self.tracer, tensor) for item in items.values() for tensor in item)])
        self.graph.loop_depth -= 1
        self._check(body)
        count = self._count(peeled_last)
        outputs = self._record(body, count)
        self._leave(changes, body, outputs, count, items)

    # Before the turn

    def _prepare(self, path: Path) -> None:
        tracer, carries = self.tracer, self.carries
        value = self.places[path].value if path in self.places else Const(None)
        cls = list if path in carries.lists else Tensor if path in carries.tensors else None
        if tracer.env.type_of(value) is not (cls or (float if path in carries.floats else int)):
            raise Differs(f"`{path}` changes its type")
        if path in carries.lists:
            if value not in self.entry.lists:
                raise Unrollable("a turn adds to a list that an outer loop adds to")
            old = tracer.items(value)
            for age in range(1, carries.looks_back.get(path, 0) + 1):
                item = old.at(age - 1) if carries.lists[path] else old.from_end(age)
                if item is None or tracer.env.type_of(item) is not Tensor:
                    raise Differs(f"a turn reads an item of `{path}` that is not a tensor")
                self._carry(path, age, item)
        elif path not in carries.steps:
            self._carry(path, 0, value if path in carries.tensors else self._boxed(value))

    def _carry(self, path: Path, age: int, first: Value) -> None:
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
        for path, place in self.places.items():
            if path in carries.lists:
                recent = [tensor for key, tensor in given.items() if key[0] == path]
                items = GrowingItems(
                    tracer, tracer.items(place.value), recent, self.index, at_front=carries.lists[path]
                )
                place.value.content = self.growing[path] = items
            elif path in carries.steps:
                if type(place.value) is Known and path not in self.frame.listing.slot_names:
                    self.graph.inputs.varying.add(
                        place.value.source.text
                    )  # a counter, which the next call finds higher
                self.counters[path] = place.value if path == self.unread else self._advanced(path, None)
                place.put(self.counters[path])
            else:
                place.put(given[path, 0] if path in carries.tensors else tracer.apply(Tensor.item, given[path, 0]))

    def _unread_range(self) -> Path | None:
        """In `for _ in range(n)` the range alone gives the count, and so the index needs no symbol."""
        frame = self.frame
        path = f"<stack>[{len(frame.stack) - 1}].position"
        cursor = frame.stack[-1].content if path in self.carries.steps else None
        if not isinstance(cursor, Cursor) or self.tracer.env.type_of(cursor.container) is not range:
            return None
        instructions, at = frame.listing.instructions, frame.index
        while (jump := instructions[at]).target is None:
            at += 1
        store = jump.target if jump.op is Op.JUMP_IF_IS_NOT else at + 1
        is_dead = instructions[store].op is Op.STORE and instructions[store].arg not in live_slots(
            frame.listing, store + 1
        )
        if not is_dead or self.carries.steps[path] != 1:
            return None
        self.bounds.append(cursor.items_left(self.tracer))
        return path

    def _advanced(self, path: Path, turns: Value | None) -> Value:
        """Return an induction variable's value after some turns, or else in the generic one."""
        first, step = self.places[path].value, self.carries.steps[path]
        if not step:
            return first
        distance = self.tracer.apply(operator.mul, turns or self.index.value(), Const(step))
        return self.tracer.apply(operator.add, first, distance)

    # The turn

    def _trace(self) -> Changes:
        tracer, frame, header = self.tracer, self.frame, self.frame.index
        copies = {copy: places_in(tracer, copy) for copy in self.copies}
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
        for path, items in self.growing.items():
            old, added = parts_of(items.old), items.added
            self._fill(self.places[path].value, items, [*added[::-1], *old] if items.at_front else [*old, *added])
        changes = compare(self.entry, Snapshot(tracer, frame), copies)
        if self.carries.learn(tracer, changes):
            raise Relearn
        if changes.grown.keys() != self.growing.keys():
            raise Differs("only some turns add to a list")
        for path, counter in self.counters.items():
            now = changes.leaves[path][1].value if path in changes.leaves else self.places[path].value
            step = tracer.apply(operator.sub, now, counter)
            is_regular = type(step) is not Symbolic or self.graph.is_backed(step)
            if not is_regular or tracer.constant(step) != self.carries.steps[path]:
                raise Differs(f"`{path}` does not change by the same amount in each turn")
        return changes

    def _fill(self, sequence: Value, old: Items, parts: Sequence[Any]) -> None:
        sequence.content = new_sequence(self.tracer, list, parts).content
        assert isinstance(sequence.content, Items)
        sequence.content.version = getattr(old, "old", old).version + 1

    def _next(self, changes: Changes, path: Path, age: int) -> Value:
        if age:
            value = [changes.grown[path].item, *self.growing[path].recent][age - 1]
            if self.tracer.env.type_of(value) is not Tensor:
                raise Differs(f"a turn reads an item of `{path}` that is not a tensor")
            _require_alike(self.tracer, path, self.graph.value_of(self.carried[path, age].first), value)
            return value
        value = changes.leaves[path][1].value if path in changes.leaves else self.places[path].value
        return value if path in self.carries.tensors else self._boxed(value)

    # After the turn

    def _aliases(self, op: RecordedOp) -> AliasSet:
        return self.graph.inputs.cache.aliases(op.example)

    def _check(self, body: Subgraph) -> None:
        inputs = self.graph.inputs
        if not body.keeps_modes:
            raise Differs("a turn changes grad mode or autocast")
        if any(map(self.index.shapes, body.ops)):
            raise Unrollable("the size of a tensor depends on the number of the turn")
        sizes = (scalar for op in (*body.free, *body.outputs) if _is_tensor(op) for scalar in scalars_in(op.example))
        if not all(symbol in inputs.symbols for size in sizes for symbol in expression(size).free_symbols):
            raise Unrollable("the size of a tensor is not known ahead of the loop")
        if any(self._aliases(op) in body.written for op in (*body.own[1:], *body.outputs)):
            raise Unrollable("a turn writes a tensor in place, and also hands it on under another name")
        if any(self._aliases(each.first) in body.written for each in self.carried.values()):
            raise Differs("a turn writes the tensor that the loop starts from")
        if not body.outputs and not body.written:
            raise Unrollable("the turns compute nothing that is kept")

    def _count(self, peeled_last: int) -> Value:
        count = least([*self.bounds, *self.index.bounds()])
        count = self.tracer.apply(operator.sub, count, Const(peeled_last))
        if not holds(operator.ge, count, Const(limits.FEWEST_ROLLED) if type(count) is Const else ONE):
            raise TooShort(max(present_value(count) or 0, 0) + peeled_last)

        def check_later_assumptions() -> None:
            try:
                if all(holds(operator.le, count, bound) for bound in self.index.bounds()):
                    return
            except Unrollable:
                pass
            self.remedies.peel_last("an operator treats some turns apart")

        self.graph.postconditions.insert(0, check_later_assumptions)
        return count

    def _record(self, body: Subgraph, count: Value) -> list[Value]:
        graph, width = self.graph, len(self.carried)
        turns, rows = number_argument(graph, count), example_of(count)
        fakes = [new_fake(graph, op.example) for op in body.outputs[:width]]
        fakes += [new_fake(graph, op.example, rows=rows) for op in body.outputs[width:]]
        invariants = operands_of(body)
        call = body.module([*body.own, *invariants]), turns, tuple(each.first for each in self.carried.values())
        return graph.results(higher_order.loop, (*call, invariants), {}, tuple(fakes))

    def _leave(
        self, changes: Changes, body: Subgraph, outputs: list[Value], count: Value, items: dict[Path, list[Value]]
    ) -> None:
        """Put the loop's results in the places of the turn's own values."""
        tracer, width = self.tracer, len(self.carried)
        finals: dict[RecordedOp, Value] = {}  # one tensor in two places stays one
        for op, output in zip(body.outputs[:width], outputs):
            finals.setdefault(op, output)
        results = {key: finals[op] for key, op in zip(self.carried, body.outputs)}
        for path, (_, place) in changes.leaves.items():
            if path in self.carries.steps:
                place.put(self._advanced(path, count))
            else:
                place.put(
                    results[path, 0] if path in self.carries.tensors else tracer.apply(Tensor.item, results[path, 0])
                )
        for table in tracer.edited:
            table.keep_last_edits(self.entry.edits[table])
        stacks, lists = iter(outputs[width:]), []
        for path, tensors in items.items():
            ops, growing = [op_of(tracer, tensor) for tensor in tensors], self.growing[path]
            rows = StackedRows(
                tracer, [next(stacks) for _ in ops], count, [finals.get(op) for op in ops],
                lambda: self.remedies.unroll("the program needs each item of the list that it fills"),
                in_tuples=type(changes.grown[path].item) is Virtual,
            )  # fmt: skip
            rows.are_contiguous = all(op.example.is_contiguous() for op in ops)
            rows.are_new = all(self._is_new(op, body) and body.outputs[width:].count(op) == 1 for op in ops)
            parts = OpenItems(tracer, [Stretch(rows, ZERO, count)])
            old = parts_of(growing.old)
            whole = [*parts.reversed_parts(), *old] if growing.at_front else [*old, *parts.parts]
            self._fill(self.places[path].value, growing, whole)
            lists.append(rows)
        self._watch(body, finals, lists)

    def _is_new(self, op: RecordedOp, body: Subgraph) -> bool:
        """Tell whether a result has memory of its own: that of no operand, and of no other result."""
        aliases = self._aliases(op)
        others = [each for each in (*body.own, *body.free, *body.outputs) if _is_tensor(each) and each is not op]
        is_whole = aliases.root is op.example or op.example.is_contiguous()
        return is_whole and op not in (*body.own, *body.free) and aliases not in map(self._aliases, others)

    def _watch(self, body: Subgraph, finals: dict[RecordedOp, Value], lists: list[StackedRows]) -> None:
        """The loop's results are copies, with one autograd node. Trace again if the program could ever tell."""
        tracer, remedies, width = self.tracer, self.remedies, len(self.carried)
        rows = body.outputs[width:]
        inexact = [final for op, final in finals.items() if not self._is_new(op, body)]
        tracer.env.stand_ins.update(dict.fromkeys(inexact, lambda: remedies.peel_last(_SHARED)))
        # A result from which the last turn computes another would miss that part of its gradient.
        feeding = [final for op, final in finals.items() if op.example.requires_grad and _feeds(op, body, width)]
        shared = [op for op in body.outputs if not self._is_new(op, body)]
        unwritten = set(map(self._aliases, shared))
        if not unwritten.isdisjoint(map(self._aliases, body.own[1:])):  # so the first turn hands on what it was given
            unwritten |= {self._aliases(each.first) for each in self.carried.values()}
        unwritten |= {self._aliases(op_of(tracer, final)) for op, final in finals.items() if op in shared + rows}
        writes = {aliases: aliases.writes for aliases in unwritten}

        def check(outputs: Sequence[Symbolic]) -> None:
            escaped = {self._aliases(output.node) for output in outputs if _is_tensor(output.node)}
            for copy in (op_of(tracer, copy) for each in lists for copy in each.copies):
                aliases = self._aliases(copy)
                if aliases.writes or (aliases in escaped and shared):
                    remedies.peel_last(_SHARED)
                if copy.example.requires_grad and aliases in escaped:
                    remedies.peel_last(_GRADIENT)
            if any(aliases.writes != count for aliases, count in writes.items()):
                remedies.peel_last(_SHARED)
            if any(self._aliases(op_of(tracer, final)) in escaped for final in inexact):
                remedies.peel_last(_SHARED)
            if any(final in outputs for final in feeding):
                remedies.peel_last(_GRADIENT)

        self.graph.preconditions.append(check)
        self.graph.watched |= unwritten | {self._aliases(op_of(tracer, final)) for final in inexact + feeding}


_SHARED = "the program relies on which of the loop's tensors share memory"
_GRADIENT = "the program may ask for the gradient of one turn's tensor"


def _feeds(op: RecordedOp, body: Subgraph, width: int) -> bool:
    """Tell whether a carried result is also stacked, or goes into another result of the same turn."""
    others = [*(each for each in body.outputs[:width] if each is not op), *body.outputs[width:]]
    needed = set(others)
    for each in reversed(body.ops):
        if each in needed:
            needed.update(live_ops([each], [each])[1])
    return op in needed


def _is_tensor(op: RecordedOp) -> bool:
    return isinstance(op.example, Tensor)


def _lacks_identity() -> NoReturn:
    raise Unrollable("a turn asks which tensor it was handed")
