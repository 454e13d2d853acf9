"""Chooses how each counted loop runs, and divides a loop by rows where those are independent, as an RNN's batch is.

A team that shares each step waits at a barrier after it, and passes the values from core to core, which can cost as
much as a small step itself. A thread that keeps its rows for all iterations does neither. Such a loop becomes one
kernel that calls those of its steps. So does a loop of tiny steps, as a single part, which spares it the table.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.axes import axes_of
from firesteel.loops.ir.contraction import Matmul
from firesteel.loops.ir.rewrite import map_steps, substituted
from firesteel.targets.cpu.executor.launch_table import WORK_FOR_A_TEAM
from firesteel.targets.cpu.gemm.emitter import WEIGHT_READ_COST
from firesteel.targets.cpu.recurrences import interchanged
from firesteel.targets.cpu.vectorize import cost_model
from firesteel.targets.host import in_program_names

MIN_ROWS = 4  # of a GEMM in each part, which fill a register tile
WEIGHTS_IN_L2 = 0.75  # the share of it that they may take, since each thread reads all of them in each iteration
MIN_TEAM_SHARE = 2 / 3  # of the threads that get a part, unless the parts are small

Kernel = ir.Launch | ir.Contract
PART = ix.Symbol("part")  # a kernel's own name for it


def schedule_loops(program: ir.Program, machine: Machine) -> ir.Program:
    """The thread count is a guess at that of later calls. Any count runs all the parts."""
    offsets, end = dict(program.offsets), program.arena_bytes

    def rewritten(step: ir.ProgramStep) -> ir.ProgramStep:
        nonlocal end
        if not isinstance(step, ir.Loop) or ix.at_most(step.count, 1):
            return step
        loop = interchanged(step) or _in_parts(step, machine, machine.planned_threads) or step
        if loop.part and loop.part.extent != 1:  # threads are at different steps, so no temporaries may share a slot
            taken = set()
            for buffer in (each for each in dict.fromkeys(analysis.writes(loop)) if each.name in offsets):
                if offsets[buffer.name] in taken:
                    lines = (buffer.dense_bytes + ir.ARENA_ALIGNMENT - 1) // ir.ARENA_ALIGNMENT
                    offsets[buffer.name], end = end, end + lines * ir.ARENA_ALIGNMENT
                taken.add(offsets[buffer.name])
        return loop

    steps = map_steps(program.steps, rewritten)
    return replace(program, steps=steps, offsets=offsets, arena_bytes=end)


def _in_parts(loop: ir.Loop, machine: Machine, threads: int) -> ir.Loop | None:
    body = [step for step in loop.body if isinstance(step, Kernel) and _is_plain(step)]
    work = sum(map(_work, body), 0)
    if not body or len(body) < len(loop.body) or not isinstance(work, int):
        return None
    name = f"{loop.index}_part"
    if work < WORK_FOR_A_TEAM:
        return replace(loop, part=ix.Symbol(name, 1))
    gemms = [step for step in body if isinstance(step, ir.Contract)]
    weights = sum((ix.product(each.sizes) * each.buffer.dtype.itemsize for step in gemms for each in _weights(step)), 0)
    if not ix.at_most(weights, int(WEIGHTS_IN_L2 * machine.l2)):
        return None
    for parts in range(threads, 1, -1):
        pays = parts >= MIN_TEAM_SHARE * threads or work // parts < 2 * WORK_FOR_A_TEAM
        if pays and all(_divides(step, parts) for step in body):
            divided = [_divided(step, ix.Symbol(name), parts) for step in body]
            if _keeps_to_its_rows(divided, ix.Symbol(name), parts):
                return replace(loop, body=tuple(divided), part=ix.Symbol(name, parts))
    return None


def _is_plain(step: Kernel) -> bool:
    return isinstance(step, ir.Launch) or (type(step.contraction) is Matmul and not step.consumer)


def _weights(step: ir.Contract) -> list[ir.View]:
    """The right operand, unless each matrix of a batch has its own."""
    return [right for right in step.operands[1:] if right and len(right.sizes) == 2]


def _work(step: Kernel) -> ix.Index:
    work = sum((in_program_names(each, cost_model.work(each.kernel)) for each in analysis.launches_of(step)), 0)
    if isinstance(step, ir.Contract):
        left, right = filter(None, step.operands)
        work += (left.sizes[-2] + WEIGHT_READ_COST) * ix.product(right.sizes)
    return work


def _divides(step: Kernel, parts: int) -> bool:
    (launch,) = analysis.launches_of(step)
    extent = launch.kernel.loops[0].extent if launch.kernel.loops else None
    fewest = MIN_ROWS if isinstance(step, ir.Contract) and _weights(step) else 1
    return isinstance(extent, int) and extent % parts == 0 and extent >= fewest * parts


def _divided(step: Kernel, part: ix.Symbol, parts: int) -> Kernel:
    """Give one part of a step's outermost loop."""
    (launch,) = analysis.launches_of(step)
    kernel = launch.kernel
    whole, *inner = kernel.loops
    piece = ix.Symbol(whole.name, rows := ix.extent_of(whole) // parts)
    body = tuple(substituted(each, {whole: PART * rows + piece}) for each in kernel.body)
    kernel = ir.Kernel(kernel.pointers, (*kernel.scalars, ir.Scalar(PART.name, int)), (piece, *inner), body)
    launch = replace(launch, kernel=kernel, scalars=(*launch.scalars, part.name))
    if isinstance(step, ir.Launch):
        return launch

    def narrowed(view: ir.View) -> ir.View:
        return replace(view, sizes=(rows, *view.sizes[1:]), offset=view.offset + part * rows * view.strides[0])

    left, right = filter(None, step.operands)
    return replace(step, operands=(narrowed(left), right if _weights(step) else narrowed(right)), epilogue=launch)


def _keeps_to_its_rows(body: Sequence[Kernel], part: ix.Symbol, parts: int) -> bool:
    """Whether each buffer that is written consists of runs of `parts` equal pieces, and each part uses only its own."""
    written = {buffer for step in body for buffer in analysis.writes(step)}
    pieces: dict[ir.Buffer, int] = {}
    for buffer, index in (access for step in body for access in _accesses(step) if access[0] in written):
        piece = ix.stride_along(index, part)
        if not isinstance(piece, int) or piece <= 0 or pieces.setdefault(buffer, piece) != piece:
            return False
        within: ix.Index = 0
        for monomial, coefficient in ix.terms_of(index - part * piece):
            if not monomial or any(each.extent is not None for atom in monomial for each in atom.symbols):
                within += ix.product(monomial) * coefficient
            elif coefficient % (parts * piece):  # a multiple of a scalar, such as the index, must choose a whole run
                return False
        reach = ix.static_range(within)
        if reach is None or reach[0] % (parts * piece) + reach[1] - reach[0] >= piece:
            return False
    return True


def _accesses(step: Kernel) -> Iterator[tuple[ir.Buffer, ix.Index]]:
    for view in filter(None, step.operands if isinstance(step, ir.Contract) else ()):
        yield view.buffer, ix.dot(axes_of(view.sizes), view.strides, view.offset)
    for launch in analysis.launches_of(step):
        names = {own.name: name for own, name in zip(launch.kernel.scalars, launch.scalars)}
        for access in analysis.statements(launch.kernel.body):
            if isinstance(access, ir.Load | ir.Store):
                buffer, offset = launch.pointers[access.pointer]
                own = (each for each in ix.symbols_of(access.index) if each.extent is None)
                scalars = {each: ix.Symbol(names[each.name], low=each.low) for each in own}
                yield buffer, ix.substitute(access.index, scalars) + offset
