"""Chooses among the GEMM algorithms, and emits the kernel of a `Contract` step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import Condition, IntValue, PointerValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import (
    Attention,
    AttentionGradients,
    Axes,
    ExpertGradient,
    ExpertMatmul,
    GemmLike,
    QuantizedMatmul,
)
from firesteel.support.records import record
from firesteel.targets.cpu.gemm import blocked, depthwise, experts, flash_decoding, quantized, skinny, winograd
from firesteel.targets.cpu.gemm.blocking import GemmPlan, points
from firesteel.targets.cpu.gemm.direct_convolution import Im2colOperand, emit_direct
from firesteel.targets.cpu.gemm.emitter import GemmEmitter
from firesteel.targets.cpu.gemm.flash_attention import ForwardEmitter
from firesteel.targets.cpu.gemm.flash_backward import BackwardEmitter
from firesteel.targets.cpu.gemm.flash_decoding import AppendingAttention, DecodingEmitter
from firesteel.targets.cpu.gemm.packing import PackedLayout
from firesteel.targets.cpu.gemm.primitives import ceil_div, static
from firesteel.targets.cpu.gemm.skinny import gemv_rows
from firesteel.targets.cpu.kernel import KernelBuilder
from firesteel.targets.cpu.vectorize import cost_model
from firesteel.targets.cpu.vectorize.parallel_loops import emit_loops
from firesteel.targets.cpu.vectorize.statements import Callback, Epilogue, Point


class GemmAlgorithm(NamedTuple):
    name: str
    suits: Callable[[GemmPlan], bool]
    emit: Callable[[GemmEmitter], None]
    # A further condition on M. Where M is symbolic, the kernel tests it in each call.
    suits_rows: Callable[[GemmPlan, IntValue], Condition] | None = None
    # Packs a constant right operand at compile time. The result has the batch as its first axis.
    prepack: Callable[[GemmPlan, torch.Tensor], tuple[torch.Tensor, PackedLayout]] | None = None
    is_tunable: bool = True


# The first row that suits is taken.
ALGORITHMS = (
    GemmAlgorithm("depthwise gradient", depthwise.suits_gradient, depthwise.emit_gradient, is_tunable=False),
    GemmAlgorithm("im2col", lambda plan: plan.axes.im2col is not None, partial(blocked.emit, operand=Im2colOperand)),
    GemmAlgorithm("depthwise", depthwise.suits, depthwise.emit, is_tunable=False),
    GemmAlgorithm("small-N", skinny.suits_small_n, skinny.emit_small_n, is_tunable=False),
    GemmAlgorithm("Winograd", winograd.suits, lambda g: winograd.WinogradEmitter(g).emit(), prepack=winograd.prepack),
    GemmAlgorithm("direct convolution", lambda plan: not plan.is_matrix, emit_direct, prepack=blocked.prepack),
    GemmAlgorithm("packed GEMV", quantized.suits_gemv, quantized.emit_gemv, quantized.has_few_rows),
    GemmAlgorithm("GEMV", lambda plan: gemv_rows(plan) > 0, skinny.emit_gemv, lambda plan, m: m <= gemv_rows(plan)),
    GemmAlgorithm("transposed", skinny.suits_transposed, skinny.emit_transposed, skinny.transposing_pays),
    GemmAlgorithm("no-pack", skinny.suits_no_pack, skinny.emit_no_pack, lambda plan, m: m <= skinny.MAX_NO_PACK_ROWS),
    GemmAlgorithm("blocked", lambda plan: True, blocked.emit, prepack=blocked.prepack),
)


_GROUPED: dict[type, Any] = {ExpertMatmul: experts.each_product, ExpertGradient: experts.each_gradient}


def algorithms_for(plan: GemmPlan) -> list[GemmAlgorithm]:
    """The algorithms that may run, in order. The last takes any number of rows."""
    suited = (each for each in ALGORITHMS[-1 if plan.axes.is_ragged else 0 :] if each.suits(plan))
    chain = [next(suited)]
    while chain[-1].suits_rows is not None:
        chain.append(next(suited))
    return chain


@record
class PlannedGemm(ir.Contraction):
    """A contraction whose plan is settled, as it is by autotuning and by prepacking.

    With a `layout`, the step's right operands are consecutive views of one buffer, with a row for each packed matrix.
    """

    contraction: GemmLike
    plan: GemmPlan
    layout: PackedLayout | None = None

    @classmethod
    def of(cls, step: ir.Contract, machine: Machine) -> PlannedGemm | None:
        """The step's own plan, or else the default one. None for attention."""
        if not isinstance(step.contraction, GemmLike):
            return step.contraction if isinstance(step.contraction, cls) else None
        left, right, *siblings = filter(None, step.operands)
        axes = step.contraction.axes(left, right, *siblings)
        if consumer := step.consumer:  # the plan is for one tile
            rows = tuple(axis._replace(extent=consumer.sizes[axis.result]) for axis in axes.rows)
            axes = axes._replace(rows=rows, inside=())
        return cls(step.contraction, GemmPlan(machine, axes, left.buffer.dtype, right.buffer.dtype))

    @property
    def kind(self) -> str:
        return self.contraction.kind

    def __str__(self) -> str:
        return f"{self.contraction} prepacked" if self.layout else str(self.contraction)


def emit_contraction(k: KernelBuilder, step: ir.Contract) -> None:
    views = [k.next_view(view) if view else None for view in step.operands]
    extras = [k.next_view(view) for view in step.extras]
    filters = [k.next_view(view).pointer for view in step.filters]
    if isinstance(step.contraction, AttentionGradients):
        return BackwardEmitter(k, step.contraction, views, _callbacks(k, step), extras).emit()
    assert step.epilogue is not None
    epilogue = Epilogue(Point.start(k, step.epilogue))
    if isinstance(step.contraction, AppendingAttention | Attention):
        if isinstance(step.contraction, AppendingAttention) or flash_decoding.suits(step, k.machine):
            return DecodingEmitter(k, step.contraction, views, epilogue, extras).emit()
        return ForwardEmitter(k, step.contraction, views, _callbacks(k, step), epilogue, *extras).emit()
    planned = PlannedGemm.of(step, k.machine)
    assert planned is not None, f"no algorithm for {step.contraction}"
    left, *rights = [view.pointer for view in views if view]

    def emit_gemm(offset: IntValue, epilogue: Epilogue, tiles: int = 1) -> None:
        _emit_algorithms(GemmEmitter(k, planned.plan, [left + offset, *rights], planned.layout, epilogue, tiles=tiles))

    if isinstance(step.consumer, ir.BandedConsumer):
        _emit_in_bands(step, GemmEmitter(k, planned.plan, [left, *rights], planned.layout, epilogue), *filters)
    elif step.consumer:
        _emit_with_consumer(step, planned.plan.axes, epilogue, emit_gemm)
    elif isinstance(planned.contraction, QuantizedMatmul):
        with quantized.each_expert(k, planned.plan, views, planned.layout, epilogue) as g:
            _emit_algorithms(g)
    elif each_gemm := _GROUPED.get(type(planned.contraction)):
        with each_gemm(k, planned.plan, list(filter(None, views)), epilogue) as g:
            _emit_algorithms(g)
    else:
        emit_gemm(0, epilogue)


def _callbacks(k: KernelBuilder, step: ir.Contract) -> list[Callback]:
    return [Callback(Point.start(k, launch)) for launch in step.callbacks]


def _emit_algorithms(g: GemmEmitter) -> None:
    holds = lambda algorithm: algorithm.suits_rows is None or algorithm.suits_rows(g.plan, g.rows)
    with nullcontext() if ix.at_most(1, g.plan.rows) else g.k.when(g.rows > 0):
        g.k.first_that_holds([(holds(each), partial(each.emit, g)) for each in algorithms_for(g.plan)])


def _emit_in_bands(step: ir.Contract, g: GemmEmitter, filters: PointerValue) -> None:
    """`g` is planned for the most lines that a band needs, and runs for as many as each has."""
    k, producer, consumer = g.k, step.epilogue, step.consumer
    assert producer and isinstance(consumer, ir.BandedConsumer) and isinstance(consumer.contraction, GemmLike)
    dtypes = consumer.intermediate.dtype, consumer.filters.buffer.dtype
    plan = GemmPlan(k.machine, consumer.contraction.axes(consumer.image, consumer.filters), *dtypes)
    height, width = map(len, consumer.band.interior)
    whole = [axis._replace(extent=ix.extent_of(producer.kernel.loops[axis.result])) for axis in g.axes.rows]
    rows_per_band = static(g.rows)
    g.tiles = ceil_div(static(points(whole)), rows_per_band)
    share = lambda amount: amount * points(whole) // rows_per_band
    work, flops = share(k.work), share(k.flops)

    def produce(image: IntValue, line: IntValue, lines: IntValue, origin: PointerValue) -> None:
        first = (image * height + line) * width
        pairs = zip(producer.pointers, g.epilogue.start.pointers)
        pointers = [origin + k.index(new.offset) if new.buffer == consumer.intermediate else old for new, old in pairs]
        corner = g.indices(0, g.coordinates(first, whole), 0)
        g.epilogue = Epilogue(replace(g.epilogue.start, pointers=pointers), corner)
        g.left, g.rows = g.left + g.offset(first, whole, "left"), lines * width
        algorithms_for(g.plan)[-1].emit(g)

    second = GemmEmitter(k, plan, [filters, filters], None, Epilogue(Point.start(k, consumer.launch)))
    depthwise.emit_banded(second, consumer.band, produce)
    k.work, k.flops = k.work + work, (k.flops or 0) + flops


def _emit_with_consumer(
    step: ir.Contract, axes: Axes, epilogue: Epilogue, emit_gemm: Callable[[IntValue, Epilogue, int], None]
) -> None:
    """One thread takes a tile through the GEMM and its fused consumer, with the intermediate in its own scratch.

    `emit_gemm` emits the GEMM of one tile, given the tile's offset in the left operand and the number of tiles.
    """
    producer, consumer = step.epilogue, step.consumer
    assert producer and isinstance(consumer, ir.FusedConsumer)
    k, launch = epilogue.start.k, consumer.launch
    start = Point.start(k, launch)
    outer, inner = launch.kernel.loops[: len(consumer.ranges)], launch.kernel.loops[len(consumer.ranges) :]
    store = next(each for each in producer.kernel.body if isinstance(each, ir.Store))
    scratch = k.private(consumer.intermediate.dtype, ix.product(consumer.sizes))
    tiles = ix.extent_of(consumer.tile)

    with k.tasks(k.index(tiles)) as tile, k.alone(), ExitStack() as loops:
        at = lambda index: k.index(index, lambda _: tile)
        origin = scratch + -at(ix.substitute(store.index, dict(zip(producer.kernel.loops, consumer.corner))))

        def redirected(point: Point, launch: ir.Launch) -> list[PointerValue]:
            pairs = zip(launch.pointers, point.pointers)
            return [origin + k.index(new.offset) if new.buffer == consumer.intermediate else old for new, old in pairs]

        to_scratch = replace(epilogue.start, pointers=redirected(epilogue.start, producer))
        offset = ix.dot([consumer.corner[axis.result] for axis in axes.rows], [axis.left for axis in axes.rows])
        emit_gemm(at(offset), Epilogue(to_scratch, [at(each) for each in consumer.corner]), static(tiles))
        work = k.work

        counters = [loops.enter_context(k.loop(at(first), at(stop), runs=True)) for first, stop in consumer.ranges]
        rest = replace(start, kernel=replace(launch.kernel, loops=inner), pointers=redirected(start, launch))
        emit_loops(rest.at(dict(zip(outer, counters))))
    k.work = work * tiles + cost_model.work(launch.kernel)
    k.flops = (k.flops or 0) * tiles
