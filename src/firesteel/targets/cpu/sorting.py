"""The kernel of a `Sort`. A thread copies a row to scratch, and moves each key together with its place.

Eager's unstable sorts leave equal keys wherever introsort, introselect or a heap happens to put them, and programs
see that: it decides which expert a tie goes to. So these are the same algorithms, with the same pivots and the same
swaps. Only the way to find the swaps differs: vector comparisons list them, and no branch depends on a key.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from torch import int32, int64

from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import Condition, IntValue, PointerValue, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir.sorting import PARTIAL_SORT_RATIO, Sort, Ties
from firesteel.targets.cpu.kernel import KernelBuilder

INTROSORT_LEAF, INTROSELECT_LEAF = 16, 3  # the longest ranges that GNU's library leaves to insertion sort
PADDING = 64  # elements after a row in scratch, which vectors may reach
MAX_PENDING = 64  # ranges that wait. The shorter one goes first, so they are at most log2 of the length
WORK_OF_SORTING, WORK_OF_SELECTING = 400, 100  # multiply-adds that take as long, for each key


class Pairs(NamedTuple):
    """Keys, and the place in the row that each came from."""

    keys: PointerValue
    places: PointerValue

    def at(self, position: IntValue) -> Pairs:
        return Pairs(self.keys + position, self.places + position)

    def get(self, position: IntValue, lanes: int = 1) -> list[SSAValue]:
        return [each.builder.load(each + position, lanes) for each in self]

    def put(self, position: IntValue, pair: list[SSAValue], mask: SSAValue | None = None) -> None:
        for each, value in zip(self, pair):
            each.builder.store(each + position, value, mask)

    def key(self, position: IntValue) -> SSAValue:
        return self.keys.builder.load(self.keys + position)

    def swap(self, one: IntValue, other: IntValue) -> None:
        first, second = self.get(one), self.get(other)
        self.put(one, second)
        self.put(other, first)


def emit_sort(k: KernelBuilder, step: ir.Contract) -> None:
    kind = step.contraction
    assert isinstance(kind, Sort) and step.operands[0]
    keys, result = k.next_view(step.operands[0]), k.next_view(step.extras[0])
    (rows, length), room = keys.sizes, keys.symbolic_sizes[1] + PADDING
    count = k.min(result.sizes[1], length)  # a check elsewhere fails the call for more
    allocate = k.shared if keys.symbolic_sizes[0] == 1 else k.private
    row, spare = (Pairs(allocate(keys.pointer.dtype, room), allocate(int32, room)) for _ in range(2))
    lanes = k.machine.lanes(int32)
    with k.when(count > 0), k.loop(*k.share(rows)) as number:
        with k.loop(0, length, lanes) as at:
            loaded = k.load(keys.pointer + number * keys.strides[0] + at, lanes, k.first(length - at, lanes))
            row.put(at, [~loaded if kind.descending else loaded, k.iota(lanes, int32) + k.value(at).to(int32)])
        _order(k, kind, row, spare, length, count)
        with k.loop(0, count, lanes) as at:
            target = result.pointer + number * result.strides[0] + at
            k.store(target, k.load(row.places + at, lanes), k.first(count - at, lanes))
    each_key = WORK_OF_SORTING if kind.ties in (Ties.STABLE, Ties.SORT) else WORK_OF_SELECTING
    k.work, k.flops = keys.symbolic_sizes[0] * keys.symbolic_sizes[1] * each_key, 0


def _order(b: IRBuilder, kind: Sort, row: Pairs, spare: Pairs, length: IntValue, count: IntValue) -> None:
    def by_selection() -> None:
        _introselect(b, row, spare, length, count - 1)
        if kind.ties is Ties.TOPK:
            _introsort(b, row, spare, count - 1)

    if kind.ties in (Ties.TOPK, Ties.UNSORTED_TOPK):
        b.either(count * PARTIAL_SORT_RATIO <= length, partial(_partial_sort, b, row, count, length), by_selection)
    else:
        is_stable = kind.ties is Ties.STABLE or (kind.stable_from is not None and length >= kind.stable_from)
        b.either(is_stable, *(partial(each, b, row, spare, length) for each in (_stable_sort, _introsort)))


# Lanes


def _partition_lanes(b: IRBuilder, keys: PointerValue) -> int:
    """Without an instruction that compresses a vector, partitions take one key at a time."""
    return b.machine.lanes(keys.dtype) if "avx512vl" in b.machine.features else 1


def _bits(mask: SSAValue) -> SSAValue:
    """A bit for each lane."""
    b = mask.builder
    if mask.lanes == 1:
        return mask.to(int64)
    name, _ = b.define(f"bitcast {mask} to i{mask.lanes}", mask)
    return b.pure(int64, 1, f"zext i{mask.lanes} {name} to i64", mask)


def _population(bits: SSAValue) -> SSAValue:
    return bits.builder.elementwise("ctpop", bits)


def _count(mask: SSAValue) -> SSAValue:
    return _bits(mask) if mask.lanes == 1 else _population(_bits(mask))


def _compressed(vector: SSAValue, mask: SSAValue) -> SSAValue:
    """The chosen lanes first, and then any values."""
    if vector.lanes == 1:
        return vector
    name = f"llvm.x86.avx512.mask.compress.v{vector.lanes}i{8 * vector.dtype.itemsize}"
    return vector.builder.intrinsic(name, vector.dtype, vector.lanes, vector, vector, mask)


def _among_first(b: IRBuilder, mask: SSAValue, count: IntValue) -> SSAValue:
    inside = b.first(count, mask.lanes) if mask.lanes > 1 else None
    return mask if inside is None else mask & inside


@outlined
def _sort_leaf(b: IRBuilder, row: Pairs, length: IntValue, *, most: int) -> None:
    """Sort a few keys stably: each goes behind the lesser ones, and behind the equal ones that were ahead of it."""
    copy = Pairs(b.stack(row.keys.dtype, most), b.stack(int32, most))
    keys, places = row.get(0, most)
    copy.put(0, [keys, places])
    inside = (b.value(1) << length) - 1
    with b.loop(0, length) as at:
        pair = copy.get(at)
        ahead = (b.value(1) << at) - 1
        row.put(_population(_bits(keys < pair[0]) & inside | _bits(keys.eq(pair[0])) & ahead), pair)


class _Pending:
    """A stack of ranges that are still to be sorted, each with the levels of partitioning that it has left."""

    def __init__(self, b: IRBuilder, length: IntValue, levels: IntValue) -> None:
        self.b, self.words, self.size = b, b.stack(int64, 3 * MAX_PENDING), b.variable(0)
        self._push(0, length, levels)

    def _push(self, *fields: IntValue) -> None:
        for offset, field in enumerate(fields):
            self.b.store(self.words + self.size.value + offset, self.b.value(field))
        self.size.value += len(fields)

    def split(
        self, start: SSAValue, cut: SSAValue, stop: SSAValue, levels: IntValue, skip_left: Condition = False
    ) -> None:
        b, left = self.b, (self.b.pick(skip_left, cut, start), cut)
        is_left_longer = left[1] - left[0] > stop - cut
        for takes_left in (is_left_longer, ~is_left_longer):
            self._push(b.select(takes_left, left[0], cut), b.select(takes_left, left[1], stop), levels)

    @contextmanager
    def each(self) -> Iterator[list[SSAValue]]:
        with self.b.repeat_while(lambda: self.size.value > 0):
            self.size.value -= 3
            yield [self.b.load(self.words + self.size.value + offset) for offset in range(3)]


# The stable sort: a quicksort whose partitions keep the order


@outlined
def _stable_sort(b: IRBuilder, row: Pairs, spare: Pairs, length: IntValue) -> None:
    """No pivot shows in the result, so they are random, and no input is slow. Many equal keys take two passes."""
    leaf = max(2 * b.machine.lanes(row.keys.dtype), INTROSORT_LEAF)
    pending, state = _Pending(b, length, 0), b.variable(row.keys.address)

    def partition(start: SSAValue, stop: SSAValue) -> None:
        part, size = row.at(start), stop - start
        state.value = state.value * 6364136223846793005 + 1442695040888963407
        x, y, z = (part.key((state.value >> shift & 0xFFFF) * size >> 16) for shift in (16, 32, 48))
        pivot = b.max(b.min(x, y), b.min(b.max(x, y), z))
        cut = b.variable(_stable_partition(b, part, spare, size, lambda keys: keys < pivot))
        is_least = cut.value.eq(0)
        with b.when(is_least):
            cut.value = _stable_partition(b, part, spare, size, pivot.eq)
        pending.split(start, start + cut.value, stop, 0, skip_left=is_least)

    with pending.each() as (start, stop, _):
        few = partial(_sort_leaf, b, row.at(start), stop - start, most=leaf)
        b.either(stop - start <= leaf, few, partial(partition, start, stop))


def _stable_partition(
    b: IRBuilder, row: Pairs, spare: Pairs, length: SSAValue, goes_left: Callable[[SSAValue], SSAValue]
) -> SSAValue:
    lanes = _partition_lanes(b, row.keys)
    inside = lambda count: b.first(count, lanes) if lanes > 1 else None
    left = b.variable(0)
    with b.loop(0, length, lanes, runs=True) as at:
        pair = row.get(at, lanes)
        chosen = _among_first(b, goes_left(pair[0]), length - at)
        row.put(left.value, [_compressed(each, chosen) for each in pair], inside(length - at))
        spare.put(at - left.value, [_compressed(each, ~chosen) for each in pair])
        left.value += _count(chosen)
    cut, lanes = left.value, b.machine.lanes(row.keys.dtype)
    with b.loop(0, length - cut, lanes) as at:
        row.put(cut + at, spare.get(at, lanes), b.first(length - cut - at, lanes))
    return cut


# Introsort and introselect


def _levels(b: IRBuilder, length: IntValue) -> SSAValue:
    """After twice log2 of the length, partitioning gives way to a heap."""
    return (63 - b.intrinsic("llvm.ctlz.i64", int64, 1, b.value(length), b.value(False))) * 2


@outlined
def _introsort(b: IRBuilder, row: Pairs, spare: Pairs, length: IntValue) -> None:
    pending = _Pending(b, length, _levels(b, length))
    with pending.each() as (start, stop, levels):
        part, size = row.at(start), stop - start
        b.first_that_holds(
            [
                (size <= INTROSORT_LEAF, partial(_sort_leaf, b, part, size, most=INTROSORT_LEAF)),
                (levels.eq(0), partial(_partial_sort, b, part, size, size)),
                (True, lambda: pending.split(start, start + _hoare_partition(b, part, spare, size), stop, levels - 1)),
            ]
        )


@outlined
def _introselect(b: IRBuilder, row: Pairs, spare: Pairs, length: IntValue, nth: IntValue) -> None:
    """Bring the `nth` key in order to its place, with the lesser ones ahead of it."""
    start, stop, levels = b.variable(0), b.variable(length), b.variable(_levels(b, length))
    with b.repeat_while(lambda: (stop.value - start.value > INTROSELECT_LEAF) & (levels.value > 0)):
        cut = start.value + _hoare_partition(b, row.at(start.value), spare, stop.value - start.value)
        start.value, stop.value = b.select(cut <= nth, cut, start.value), b.select(cut <= nth, stop.value, cut)
        levels.value -= 1
    part, size, last = row.at(start.value), stop.value - start.value, nth - start.value

    def by_heap() -> None:
        _select_into_heap(b, part, last + 1, size)
        part.swap(0, last)

    b.either(size <= INTROSELECT_LEAF, partial(_sort_leaf, b, part, size, most=INTROSORT_LEAF), by_heap)


def _hoare_partition(b: IRBuilder, row: Pairs, spare: Pairs, length: SSAValue) -> SSAValue:
    """Partition round a median of three, which goes first, and return the cut.

    Hoare's two scans stop at the keys that are not less and not greater than the pivot, and swap them in pairs until
    they meet. Neither sees a swapped key before then, so both lists of stops can be made in advance.
    """
    candidates = b.value(1), length >> 1, length - 1
    x, y, z = map(row.key, candidates)
    first, middle, last = candidates
    ascending, descending = b.select(x < z, last, first), b.select(y < z, last, middle)
    median = b.select(x < y, b.select(y < z, middle, ascending), b.select(x < z, first, descending))
    pivot, lanes = row.key(median), _partition_lanes(b, row.keys)
    displaced = row.get(0)
    lists = spare.keys.view(int32), spare.places
    counts = b.variable(0), b.variable(0)
    # The median is swapped afterwards, since a vector load would have to wait for so recent a store.
    with b.loop(0, length, lanes, runs=True) as at:
        positions = b.iota(lanes, int32) + b.value(at).to(int32)
        keys = b.select(positions.eq(median.to(int32)), displaced[0], b.load(row.keys + at, lanes))
        is_pivot = positions.eq(0)
        for stops, count, stopping in zip(lists, counts, ((keys >= pivot) & ~is_pivot, (keys <= pivot) | is_pivot)):
            stopping = _among_first(b, stopping, length - at)
            b.store(stops + count.value, _compressed(positions, stopping))
            count.value += _count(stopping)
    row.swap(0, median)
    b.store(lists[0] + counts[0].value, length)
    swaps, limit = b.variable(0), b.variable(length)
    left = lambda: b.load(lists[0] + swaps.value).to(int64)
    right = lambda: b.load(lists[1] + (counts[1].value - 1 - swaps.value)).to(int64)
    with b.repeat_while(lambda: left() < right()):
        limit.value = right()
        row.swap(left(), limit.value)
        swaps.value += 1
    return b.min(left(), limit.value)


# Heaps, with the greatest key on top


@outlined
def _partial_sort(b: IRBuilder, row: Pairs, count: IntValue, length: IntValue) -> None:
    _select_into_heap(b, row, count, length)
    with b.loop(1, count) as done:
        last = count - done
        pair = row.get(last)
        row.put(last, row.get(0))
        _sift(b, row, last, 0, *pair)


@outlined
def _select_into_heap(b: IRBuilder, row: Pairs, count: IntValue, length: IntValue) -> None:
    """Make a heap of the least `count` keys at the start of the row. The rest of the row is lost."""
    with b.loop(0, count // 2) as done:
        parent = count // 2 - 1 - done
        _sift(b, row, count, parent, *row.get(parent))
    lanes = 2 * b.machine.lanes(row.keys.dtype)
    with b.loop(count, length, lanes) as start:
        lesser = b.variable(_bits(_among_first(b, b.load(row.keys + start, lanes) < row.key(0), length - start)))
        with b.repeat_while(lambda: lesser.value.ne(0)):
            pair = row.get(start + b.intrinsic("llvm.cttz.i64", int64, 1, lesser.value, b.value(False)))
            lesser.value &= lesser.value - 1
            with b.when(pair[0] < row.key(0)):
                _sift(b, row, count, 0, *pair)


@outlined
def _sift(b: IRBuilder, heap: Pairs, size: IntValue, top: IntValue, key: SSAValue, place: SSAValue) -> None:
    """Put a pair in the place of `top`, in Floyd's way: the hole sinks to a leaf, and the pair rises from there."""
    hole = b.variable(top)

    def fill_from(position: SSAValue) -> None:
        heap.put(hole.value, heap.get(position))
        hole.value = position

    with b.repeat_while(lambda: 2 * hole.value + 2 < size):
        right = 2 * hole.value + 2
        fill_from(right - (heap.key(right) < heap.key(right - 1)).to(int64))
    with b.when((2 * hole.value + 2).eq(size)):
        fill_from(2 * hole.value + 1)
    parent = lambda: b.max(hole.value - 1, 0) >> 1
    with b.repeat_while(lambda: (hole.value > top) & (heap.key(parent()) < key)):
        fill_from(parent())
    heap.put(hole.value, [key, place])
