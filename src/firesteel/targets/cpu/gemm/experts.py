"""Runs a GEMM for each expert's group of rows, and shares the groups among the threads.

A thread takes a whole group where it can, so that each matrix is read by one core and its rows are packed once. A
group that is much of all the work, as in decoding on many cores, is cut into pieces that split it as a team would.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from firesteel.llvm.ssa import IntValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.gemm.blocking import GemmPlan
from firesteel.targets.cpu.gemm.emitter import WEIGHT_READ_COST, GemmEmitter
from firesteel.targets.cpu.kernel import KernelBuilder, KernelView
from firesteel.targets.cpu.vectorize.statements import Epilogue

TASKS_PER_THREAD = 4  # at least, so that the threads end together
GROUP_COST = 8  # rows that take as long as fetching a group's matrix


class Group(NamedTuple):
    start: IntValue
    length: IntValue
    expert: IntValue


GroupAt = Callable[[SSAValue], tuple[Group, SSAValue]]  # the group at a cursor, and the next cursor


@contextmanager
def runs_of_rows(k: KernelBuilder, plan: GemmPlan, experts: KernelView) -> Iterator[Group]:
    """Loop over this thread's runs of rows that name one expert. A check elsewhere fails the call for a bad one."""
    assert plan.axes.experts is not None
    (rows,), count = experts.sizes, plan.axes.experts.extent

    def run_at(start: SSAValue) -> tuple[Group, SSAValue]:
        expert, stop = k.load(experts.pointer + start), k.variable(start + 1)
        goes_on = lambda at: (at < rows) & k.load(experts.pointer + k.min(at, rows - 1)).eq(expert)
        with k.repeat_while(lambda: goes_on(stop.value)):
            stop.value += 1
        return Group(start, stop.value - start, k.min(k.max(expert, 0), k.index(count) - 1)), stop.value

    with _shared(k, run_at, rows, rows) as group:
        yield group
    k.work += (ix.minimum(count, plan.rows) - 1) * WEIGHT_READ_COST * plan.columns * plan.k_axis.extent


@contextmanager
def each_product(
    k: KernelBuilder, plan: GemmPlan, views: Sequence[KernelView], epilogue: Epilogue
) -> Iterator[GemmEmitter]:
    """Loop over the GEMMs of an `ExpertMatmul`."""
    left, stack, experts = views
    with runs_of_rows(k, plan, experts) as (top, rows, expert):
        pointers = left.pointer + top * left.strides[0], stack.pointer + expert * stack.strides[0]
        g = GemmEmitter(k, plan, pointers, None, Epilogue(epilogue.start, (top, 0)))
        g.rows = rows
        yield g


@contextmanager
def each_gradient(
    k: KernelBuilder, plan: GemmPlan, views: Sequence[KernelView], epilogue: Epilogue
) -> Iterator[GemmEmitter]:
    """Loop over the GEMMs of an `ExpertGradient`. A check elsewhere fails the call for bad offsets."""
    left, right, ends = views
    depth = left.sizes[1]

    def group_at(expert: SSAValue) -> tuple[Group, SSAValue]:
        end_of = lambda at: k.min(k.max(k.load(ends.pointer + at), 0), depth)
        start = k.select(expert > 0, end_of(k.max(expert - 1, 0)), 0)
        return Group(start, k.max(end_of(expert) - start, 0), expert), expert + 1

    with _shared(k, group_at, ends.sizes[0], depth) as (first, terms, expert):
        pointers = left.pointer + first * left.strides[1], right.pointer + first * right.strides[0]
        g = GemmEmitter(k, plan, pointers, None, Epilogue(epilogue.start, (expert, 0, 0)))
        g.batch, g.depth = 1, terms
        yield g
    k.flops = 2 * plan.rows * plan.columns * plan.k_axis.extent
    k.work = plan.rows * plan.columns * (plan.k_axis.extent + GROUP_COST * plan.batch)


@contextmanager
def _shared(k: KernelBuilder, group_at: GroupAt, last: IntValue, total: IntValue) -> Iterator[Group]:
    """Each thread walks the groups, whose lengths add up to `total`, and stops at the pieces that it has claimed."""
    cursor, groups = k.variable(0), k.variable(0)
    with k.repeat_while(lambda: cursor.value < last):
        cursor.value = group_at(cursor.value)[1]
        groups.value += 1
    wanted = k.select(k.threads > 1, k.threads * TASKS_PER_THREAD, 0)
    cost = groups.value * GROUP_COST + total
    current, pieces = [k.variable(0) for _ in Group._fields], k.variable(0)
    cursor.value, first = 0, k.variable(0)  # the task that is the first piece of the current group
    with k.tasks(groups.value + wanted) as task:
        with k.repeat_while(lambda: (first.value + pieces.value <= task) & (cursor.value < last)):
            found, cursor.value = group_at(cursor.value)
            for variable, value in zip(current, found):
                variable.value = value
            first.value += pieces.value
            share = k.divide((found.length + GROUP_COST) * wanted, cost)
            pieces.value = k.max(k.min(share, k.threads), 1)
        with k.when(task < first.value + pieces.value), k.alone(task - first.value, pieces.value):
            yield Group(*[each.value for each in current])
