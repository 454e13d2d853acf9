"""Improves the body of a loop: chooses how each carried value is updated, and moves invariant steps out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.analysis import reads, writes
from firesteel.loops.ir.axes import axes_of, varying
from firesteel.loops.ir.index import Index, Symbol, at_most, maximum, minimum, product, substitute, symbols_of
from firesteel.loops.ir.rewrite import Steps, relocated
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.stages import Computed, Lazy, Read, StageWrite

# Before fusion


def stencils_out_of_place(cx: Context) -> None:
    """Rewrite each `u[box] = f(u)` whose box is most of `u`, so that it takes one pass.

    In place it takes two, through a temporary. Out of place, only the border around the box is copied.
    """
    for stage in cx.events:
        if isinstance(stage, Computed) and (base := stage.base) and len(stage.writes) == 1 and stage.body is None:
            (write,) = stage.writes
            if 2 * cx.count(write.sizes) > cx.count(stage.sizes) and (direct := _without_temporary(write)):
                corner = [each - axis for each, axis in zip(write.place.coordinates, axes_of(write.sizes))]
                if len(write.sizes) == base.rank and not varying(tuple(corner)):
                    boxes = _border(stage.sizes, corner, write.sizes)
                    copies = [StageWrite.copying(_box(base, *box), _box(Lazy.of(stage), *box)) for box in boxes]
                    stage.base, stage.writes = None, (direct, *copies)


def _without_temporary(write: StageWrite) -> StageWrite | None:
    """Undo `Context.apart_from`, for a plain write."""
    is_plain = lambda each: each == StageWrite(write.sizes, each.place, each.value)
    match write.value.stored_as(write.place.dtype):
        case Read(stage=Computed(base=None, body=None, writes=[stored])) as read if is_plain(write) and is_plain(
            stored
        ):
            if read.coordinates == stored.place.coordinates == axes_of(write.sizes):
                return write._replace(value=stored.value)
    return None


def _border(
    whole: Sequence[Index], corner: Sequence[Index], sizes: Sequence[Index]
) -> Iterator[tuple[Sequence[Index], Sequence[Index]]]:
    """Yield the corner and the sizes of the slabs that surround a box: one on either side along each axis."""
    for axis, (extent, first, size) in enumerate(zip(whole, corner, sizes)):
        for start, length in ((0, minimum(first, extent)), (first + size, maximum(extent - first - size, 0))):
            rest = whole[axis + 1 :]
            yield (*corner[:axis], start, *[0] * len(rest)), (*sizes[:axis], length, *rest)


def _box(tensor: Lazy, corner: Sequence[Index], sizes: Sequence[Index]) -> Lazy:
    return tensor.view(sizes, lambda point: [first + each for first, each in zip(corner, point)])


# After scheduling


def in_place(steps: Steps, old: ir.Buffer, new: ir.Buffer) -> Steps | None:
    """Give the steps with `old` for `new`, or None if that would overwrite what is yet to be read.

    An update of a part, as in `out[t] = x`, begins with a copy of the whole. That then goes.
    """
    first = next((step for step in steps if new in writes(step)), None)
    steps = [step for step in steps if step is not first or not _is_copy(step, old, new)]
    for order in (steps, _postponed(steps, new)):
        writer = next((at for at, step in enumerate(order) if new in writes(step)), len(order))
        readers = [at for at in range(writer, len(order)) if old in reads(order[at])]
        if not readers or (readers == [writer] and _is_pointwise(order[writer], old, new)):
            return relocated(order, lambda buffer: ir.Pointer(old if buffer == new else buffer))
    return None


def _postponed(steps: Steps, buffer: ir.Buffer) -> Steps:
    """Move the steps that write a buffer, and those that must follow them, behind all others. Calls do not move."""
    early: list[ir.ProgramStep] = []
    late: list[ir.ProgramStep] = []
    read, written = set[ir.Buffer](), {buffer}
    for step in steps:
        if written.isdisjoint(reads(step) + writes(step)) and read.isdisjoint(writes(step)):
            early.append(step)
        else:
            late.append(step)
            read.update(reads(step))
            written.update(writes(step))
    return steps if analysis.calls_in(late) else early + late


def _is_copy(step: ir.ProgramStep, old: ir.Buffer, new: ir.Buffer) -> bool:
    match step:
        case ir.Launch(ir.Kernel(body=[ir.Load(loaded, mask=None), ir.Store(value=stored)])):
            return loaded == stored and old in reads(step) and _is_pointwise(step, old, new)
    return False


def _is_pointwise(step: ir.ProgramStep, old: ir.Buffer, new: ir.Buffer) -> bool:
    """Whether a kernel loads from `old` only the element that it then stores to `new`."""
    if not isinstance(step, ir.Launch):
        return False
    statements = list(analysis.flattened(step.kernel.body))
    accesses = [each for each in statements if isinstance(each, ir.Load | ir.Store)]
    *loads, store = [each for each in accesses if step.pointers[each.pointer].buffer in (old, new)]
    places = {each.index + step.pointers[each.pointer].offset for each in (*loads, store)}
    indirect = {each.symbol for each in statements if isinstance(each, ir.IndirectIndex)}
    is_plain = isinstance(store, ir.Store) and not store.combine and indirect.isdisjoint(symbols_of(store.index))
    return is_plain and len(places) == 1 and all(isinstance(each, ir.Load) for each in loads)


def copy_of(source: ir.Buffer, target: ir.Buffer) -> ir.Launch:
    """Copy between two dense buffers of one layout."""
    count = product(source.sizes)
    scalars = {old: Symbol(f"n{at}", low=old.low) for at, old in enumerate(sorted(symbols_of(count), key=str))}
    point, value = Symbol("i0", substitute(count, scalars)), ir.Value(0, source.dtype)
    pointers = ir.Parameter(source.dtype, False), ir.Parameter(source.dtype, True)
    body = ir.Load(value, 0, point), ir.Store(1, point, value)
    kernel = ir.Kernel(pointers, tuple(ir.Scalar(new.name, int) for new in scalars.values()), (point,), body)
    return ir.Launch(kernel, (ir.Pointer(source), ir.Pointer(target)), tuple(old.name for old in scalars))


def without_invariants(loop: ir.Loop, carried_and_stacked: Collection[str]) -> Steps:
    """LICM: move the steps that do the same in each iteration ahead of the loop. Of calls, only arithmetic moves."""
    changing = {loop.index.name, *carried_and_stacked}
    writers = Counter(buffer.name for step in loop.body for buffer in set(writes(step)))
    calls: list[ir.ProgramStep] = []
    kernels: list[ir.ProgramStep] = []
    body: list[ir.ProgramStep] = []
    for step in loop.body:
        written = [buffer.name for buffer in writes(step)]
        used = [*written, *(buffer.name for buffer in reads(step))]
        match step:
            case ir.Call(target) if step.is_pure and not used and not hasattr(target, "_schema"):
                home = calls if changing.isdisjoint(analysis.scalars_used_by(step)) else body
            case ir.Launch() | ir.Contract() if all(writers[name] == 1 for name in written):
                home = kernels if changing.isdisjoint([*used, *analysis.scalars_used_by(step)]) else body
            case _:
                home = body
        home.append(step)
        if home is body:
            changing.update(written, *map(analysis.scalars_defined_by, analysis.calls_in([step])))
    if not at_most(1, loop.count) and any(map(analysis.may_fail, kernels)):  # an empty loop must not fail
        kernels = [ir.Loop(loop.index, minimum(loop.count, 1), tuple(kernels))]
    return [*calls, *kernels, *([replace(loop, body=tuple(body))] if body else [])]
