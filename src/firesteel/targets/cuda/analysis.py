"""What decides the form of a Triton kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import statements
from firesteel.runtime.cuda.blocks import Form, Order
from firesteel.targets.cuda import operations

LONGEST_HELD_ROW, LONGEST_HELD_COLUMN = 8192, 64


class Binding(NamedTuple):
    """All that a kernel's source needs to know of its launch."""

    buffers: tuple[int, ...]  # for each pointer, the first one into the same buffer
    has_offset: tuple[bool, ...]
    is_gated: bool  # it does nothing once the error flag is set


def form_of(kernel: ir.Kernel) -> Form:
    order, along_rows = max(map(_order, kernel.serial_loops), default=Order.FREE), _lies_along_rows(kernel)
    longest = LONGEST_HELD_ROW if along_rows else LONGEST_HELD_COLUMN
    lengths = [ix.trip_count(each.loops) for each in kernel.serial_loops]
    is_held = order is Order.FREE and all(isinstance(length, int) and length <= longest for length in lengths)
    return Form(is_held, along_rows, order)


def revisits_memory(kernel: ir.Kernel, binding: Binding) -> bool:
    """Whether one point comes back to a buffer that it writes. On a GPU, that may be another thread."""
    accesses = [each for each in statements(kernel.body) if isinstance(each, ir.Load | ir.Store)]
    accesses += [each for each in kernel.body if isinstance(each, ir.Store) and each.combine]  # these load first
    visits = Counter(binding.buffers[each.pointer] for each in accesses)
    return any(isinstance(each, ir.Store) and visits[binding.buffers[each.pointer]] > 1 for each in accesses)


def has(kernel: ir.Kernel, kind: type) -> bool:
    return any(isinstance(statement, kind) for statement in statements(kernel.body))


def indices(kernel: ir.Kernel) -> Iterator[ix.Index]:
    """Everything that is computed in the type of indices."""
    yield ix.trip_count(kernel.loops)
    for statement in statements(kernel.body):
        match statement:
            case ir.SerialLoop(loops):
                yield ix.trip_count(loops)
            case ir.IndirectIndex(symbol):
                yield symbol
        yield from statement.indices


def _order(each: ir.SerialLoop) -> Order:
    bound = {statement.symbol for statement in each.body if isinstance(statement, ir.IndirectIndex)}
    order = Order.FREE
    for store in (statement for statement in each.body if isinstance(statement, ir.Store)):
        if store.combine is not None and operations.atomic(store.combine, store.value.dtype) is None:
            return Order.STRICT
        if store.combine is not None or not bound.isdisjoint(ix.symbols_of(store.index)):
            order = Order.RELAXED
    return order


def _lies_along_rows(kernel: ir.Kernel) -> bool:
    """Whether more accesses are consecutive along the passes than along the parallel loops."""
    votes = 0
    for each in kernel.serial_loops:
        for access in (statement for statement in each.body if isinstance(statement, ir.Load | ir.Store)):
            for loops, vote in ((each.loops, 1), (kernel.loops, -1)):
                votes += vote * any(ix.stride_along(access.index, loop) == 1 for loop in loops[-1:])
    return votes >= 0
