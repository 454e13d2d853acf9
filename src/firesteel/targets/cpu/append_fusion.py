"""Fuses the copy that grows a cache of keys and values with the attention that reads it.

`torch.cat([cache, new], 2)` must give a dense tensor, so each token copies the whole cache. A kernel of its own would
only wait for memory. Fused, each row is read once, and attention's arithmetic hides in that wait.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Attention
from firesteel.targets.cpu.gemm import flash_decoding
from firesteel.targets.cpu.gemm.flash_decoding import AppendingAttention

LOOKBACK = 12  # steps before attention, among which the copy is looked for


def fuse_appends(program: ir.Program, machine: Machine) -> ir.Program:
    steps = list(program.steps)
    decoding = [
        at for at, step in enumerate(steps) if type(step) is ir.Contract and flash_decoding.suits(step, machine)
    ]
    fused: set[int] = set()
    for at in decoding:
        step = steps[at]
        assert isinstance(step, ir.Contract) and isinstance(step.contraction, Attention)
        query, key, value = filter(None, step.operands[:3])
        used = analysis.reads(step) + analysis.writes(step)
        if used.count(key.buffer) > 1 or used.count(value.buffer) > 1:
            continue
        keys, values = (_first_rows(each, steps, at) for each in (key, value))
        if keys and values and not {keys[1].buffer, values[1].buffer} & {*program.written}:
            contraction = AppendingAttention(step.contraction)
            operands = query, keys[1], values[1], *step.operands[3:]
            steps[at] = replace(step, contraction=contraction, operands=operands, extras=(*step.extras, key, value))
            fused |= {keys[0], values[0]}
    return replace(program, steps=tuple(step for at, step in enumerate(steps) if at not in fused))


def _first_rows(whole: ir.View, steps: Sequence[ir.ProgramStep], reader: int) -> tuple[int, ir.View] | None:
    """Find a step that copies the first rows of `whole` from an input and can wait for `reader`, and those rows."""
    if whole.buffer.storage is not ir.Storage.FRESH:
        return None
    users: list[ir.ProgramStep] = []
    for at in reversed(range(max(reader - LOOKBACK, 0), reader)):
        step = steps[at]
        if whole.buffer in analysis.reads(step):
            return None
        if whole.buffer in analysis.writes(step):
            source = _copied_by(step, whole) if isinstance(step, ir.Launch) else None
            if source and all(_stores_only_after(each, whole, source.sizes[2]) for each in users):
                return at, source
            users.append(step)
    return None


def _address(launch: ir.Launch, access: ir.Load | ir.Store) -> ix.Index:
    """An access's place in its buffer, in the kernel's loops and the program's scalars."""
    return _renamed(launch, access.index) + launch.pointers[access.pointer].offset


def _renamed(launch: ir.Launch, index: ix.Index) -> ix.Index:
    names = {scalar.name: name for scalar, name in zip(launch.kernel.scalars, launch.scalars)}
    scalars = (each for each in ix.symbols_of(index) if each.name in names)
    return ix.substitute(index, {each: ix.Symbol(names[each.name], low=each.low) for each in scalars})


def _copied_by(launch: ir.Launch, whole: ir.View) -> ir.View | None:
    """The view of an input that a kernel copies to the first rows of `whole`, if that is all that it does."""
    match launch.kernel.body:
        case ir.Load(mask=None) as load, ir.Store(mask=None, combine=None) as store if store.value == load.result:
            source = launch.pointers[load.pointer].buffer
        case _:
            return None
    loops, addresses = launch.kernel.loops, (_address(launch, load), _address(launch, store))
    start, target = (ix.substitute(each, dict.fromkeys(loops, 0)) for each in addresses)
    walks: dict[
        ix.Index, tuple[ix.Index, ix.Index]
    ] = {}  # by the stride in `whole`: an extent, and the source's stride
    for loop in loops:
        reads, writes = (ix.stride_along(each, loop) for each in addresses)
        if reads is None or writes is None or not ix.symbols_of(reads * writes).isdisjoint(loops):
            return None
        walks[writes] = _renamed(launch, ix.extent_of(loop)), reads
    batch, heads, _, width = whole.sizes
    rows = ix.divide_exactly(ix.product(extent for extent, _ in walks.values()), batch * heads * width)
    if rows is None or not ix.at_most(rows, whole.sizes[2]) or len(walks) < len(loops) or target != whole.offset:
        return None

    sizes = batch, heads, rows, width
    strides: list[ix.Index] = []
    for size, stride in zip(sizes[::-1], whole.strides[::-1]):  # one loop may walk several axes
        extent, reads = (1, 0) if size == 1 else walks.pop(stride, (1, 0))
        if (rest := ix.divide_exactly(extent, size)) is None:
            return None
        if rest != 1:
            walks[stride * size] = rest, reads * size
        strides.insert(0, reads)
    is_suited = source.storage is ir.Storage.INPUT and source.dtype == whole.buffer.dtype and strides[3] == 1
    return ir.View(source, sizes, tuple(strides), start) if is_suited and not walks else None


def _stores_only_after(step: ir.ProgramStep, whole: ir.View, rows: ix.Index) -> bool:
    """Prove that a step neither reads the buffer, nor writes the first rows of any head."""
    _, _, length, width = whole.sizes
    head = length * width
    outer = (stride for size, stride in zip(whole.sizes[:2], whole.strides) if size != 1)
    if whole.strides[2] != width or any(ix.divide_exactly(stride, head) is None for stride in outer):
        return False
    extras = step.extras if isinstance(step, ir.Contract) else ()
    if not isinstance(step, ir.Launch | ir.Contract) or any(each.buffer == whole.buffer for each in extras):
        return False
    for launch in analysis.launches_of(step):
        for access in analysis.statements(launch.kernel.body):
            if isinstance(access, ir.Load | ir.Store) and launch.pointers[access.pointer].buffer == whole.buffer:
                in_head = (_address(launch, access) - whole.offset - rows * width) % head
                if isinstance(access, ir.Load) or not ix.at_most(in_head, (length - rows) * width - 1):
                    return False
    return True
