"""A product and its consumer, band by band. One thread takes a band through both, with the results in its scratch."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from firesteel.llvm.ssa import IntValue, PointerValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Axes
from firesteel.targets.cpu.kernel import KernelBuilder
from firesteel.targets.cpu.vectorize import vector_plan
from firesteel.targets.cpu.vectorize.indexing import evaluate_index
from firesteel.targets.cpu.vectorize.parallel_loops import emit_loops
from firesteel.targets.cpu.vectorize.statements import Epilogue, Point


def of_a_band(axes: Axes, sizes: tuple[ix.Index, ...]) -> Axes:
    return axes._replace(rows=tuple(axis._replace(extent=sizes[axis.result]) for axis in axes.rows), inside=())


def emit(
    k: KernelBuilder, step: ir.Contract, axes: Axes, epilogue: Epilogue, multiply: Callable[[IntValue, Epilogue], None]
) -> None:
    """`multiply` writes the product of one band, given how far on that starts in the left operand."""
    consumer, filling = step.consumer, step.epilogue
    assert consumer is not None and filling is not None
    launch, start = consumer.launch, Point.start(k, consumer.launch)
    outer, inner = launch.kernel.loops[: len(consumer.ranges)], launch.kernel.loops[len(consumer.ranges) :]
    store = next(each for each in filling.kernel.body if isinstance(each, ir.Store))
    scratch, bands = k.private(consumer.intermediate.dtype, ix.product(consumer.sizes)), ix.extent_of(consumer.tile)

    with k.tasks(k.index(bands)) as band, k.alone(), ExitStack() as loops:
        at = lambda index: evaluate_index(k, index, lambda _: band)
        whole = scratch + -at(ix.substitute(store.index, dict(zip(filling.kernel.loops, consumer.corner))))

        def redirected(point: Point, launch: ir.Launch) -> list[PointerValue]:
            pairs = zip(launch.pointers, point.pointers)
            return [
                whole + k.index(each.offset) if each.buffer == consumer.intermediate else old for each, old in pairs
            ]

        moved = replace(epilogue.start, pointers=redirected(epilogue.start, filling))
        left = ix.dot([consumer.corner[axis.result] for axis in axes.rows], [axis.left for axis in axes.rows])
        multiply(at(left), Epilogue(moved, [at(each) for each in consumer.corner]))
        work = k.work

        turns = [loops.enter_context(k.loop(at(first), at(stop), runs=True)) for first, stop in consumer.ranges]
        rest = replace(start, kernel=replace(launch.kernel, loops=inner), pointers=redirected(start, launch))
        emit_loops(rest.at(dict(zip(outer, turns))))
    k.work, k.flops = work * bands + vector_plan.work(launch.kernel), (k.flops or 0) * bands
