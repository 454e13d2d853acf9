"""`mode="max-autotune"`: chooses a contraction's tiles and blocks by timing them on random data."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from firesteel.loops import index as ix
from firesteel.loops import ir, layout
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.targets.cpu.machine import Machine
from firesteel.targets.cpu.products.contraction import Contraction
from firesteel.targets.cpu.products.plan import Choices, Plan, number
from firesteel.targets.cpu.products.scheduled import Scheduled, schedule_for

DEPTHS, WIDTHS = (256, 512, 1024), (64, 256)
FEWEST_TURNS, MOST_TURNS, SECONDS = 3, 100, 0.3
MARGIN = 0.97  # a smaller gain cannot be told from noise, and the rules' choice stays


class Tuner:
    """`compile_plainly` must not tune in its turn."""

    def __init__(self, machine: Machine, compile_plainly: Callable[[ir.Program], Artifact]) -> None:
        self.machine, self.compile = machine, compile_plainly
        self._known: dict[str, Choices] = {}

    def tuned(self, step: ir.Contract, node: Scheduled) -> ir.Contract:
        views = [view for view in step.operands if view is not None]
        assert step.epilogue is not None
        if any(ix.symbols_of(index) for view in views for index in (*view.sizes, *view.strides)):
            return step
        layouts = [(view.buffer.dtype, view.sizes, view.strides) for view in views]
        key = repr((node.product, layouts, self.machine.cpu, self.machine.name, torch.get_num_threads()))
        if key not in self._known:
            sizes = tuple(ix.extent_of(loop) for loop in step.epilogue.kernel.loops)
            with timed("autotune"):
                self._known[key] = self._fastest(node, views, sizes)
        return replace(step, product=replace(node, choices=self._known[key]))

    def _fastest(self, node: Scheduled, views: Sequence[ir.View], sizes: tuple[ix.Index, ...]) -> Choices:
        plan_for = lambda each: replace(node, choices=each).plan(self.machine, views, [v.buffer.dtype for v in views])
        plan = plan_for(Choices())
        if schedule_for(plan) is not Contraction or number(plan.rows) <= plan.streamed_rows:
            return Choices()
        widest = self.machine.registers // 8
        varied = [Choices(vectors) for vectors in range(2, widest)]
        varied += [Choices(0, depth, width) for depth in DEPTHS for width in WIDTHS]
        distinct: dict[object, Choices] = {}
        for choices in (Choices(), *varied):
            distinct.setdefault((plan_for(choices).tiling, plan_for(choices).blocks), choices)
        candidates = list(distinct.values())
        programs = [_alone(replace(node, choices=each), views, sizes, plan) for each in candidates]
        seconds = _race([self.compile(program).load() for program in programs], [_noise(view) for view in views])
        count("tuned_products")
        rows = [f"  {time * 1e6:10.1f} us  {choices}" for time, choices in zip(seconds, candidates)]
        log("perf_hints", lambda: "\n".join([f"tuned {node} of {[view.sizes for view in views]}", *rows]))
        return min(zip([seconds[0] * MARGIN, *seconds[1:]], candidates))[1]


def _alone(node: Scheduled, views: Sequence[ir.View], sizes: tuple[ix.Index, ...], plan: Plan) -> ir.Program:
    """A program of the one step, whose epilogue only stores."""
    device = views[0].buffer.device
    inputs = [
        ir.Buffer(name, ir.Storage.INPUT, view.buffer.dtype, device, (_span(view),), (1,))
        for name, view in zip(("left", "right"), views)
    ]
    strides = layout.with_innermost(sizes, range(len(sizes)), plan.axes.column.result)
    result = ir.Buffer("result", ir.Storage.FRESH, plan.dtype, device, sizes, strides)
    value, loops = ir.Value(0, plan.dtype), tuple(ix.Symbol(f"i{axis}", size) for axis, size in enumerate(sizes))
    body = ir.Produced(value), ir.Store(0, ix.dot(loops, strides), value)
    epilogue = ir.Launch(ir.Kernel((ir.Parameter(plan.dtype, True),), (), loops, body), (ir.Pointer(result),), ())
    operands = tuple(ir.View(buffer, view.sizes, view.strides) for buffer, view in zip(inputs, views))
    return ir.Program(tuple(inputs), (ir.Contract(node, operands, epilogue),), (result,), {}, {}, 0)


def _span(view: ir.View) -> int:
    return number(ix.dot([size - 1 for size in view.sizes], view.strides, 1))


def _noise(view: ir.View) -> torch.Tensor:
    """From a generator of its own, which leaves the user's random stream alone."""
    return torch.rand(_span(view), generator=torch.Generator(), dtype=view.buffer.dtype, device="cpu")


def _race(runs: Sequence[Callable[..., object]], inputs: Sequence[torch.Tensor]) -> list[float]:
    """The best time of each. They take turns, since a machine's speed drifts."""
    best, deadline = [math.inf] * len(runs), time.perf_counter() + SECONDS
    for turn in range(MOST_TURNS):
        if turn >= FEWEST_TURNS and time.perf_counter() > deadline:
            break
        for position, run in enumerate(runs):
            start = time.perf_counter()
            run(*inputs)
            best[position] = min(best[position], time.perf_counter() - start)
    return best
