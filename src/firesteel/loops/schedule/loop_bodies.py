"""Improves the body of a loop: chooses how each carried value is updated, and moves invariant steps out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.analysis import reads, writes
from firesteel.loops.ir.axes import axes_of, varying
from firesteel.loops.ir.index import Index, Symbol, maximum, minimum, product, symbols_of
from firesteel.loops.ir.rewrite import Steps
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
    """Give the steps for when `new` shares the memory of `old`, or None if it would overwrite what is yet to be read.

    An update of a part, as in `out[t] = x`, begins with a copy of the whole. That then goes.
    """
    first = next((step for step in steps if new in writes(step)), None)
    steps = [step for step in steps if step is not first or not _is_copy(step, old, new)]
    writer = next((at for at, step in enumerate(steps) if new in writes(step)), len(steps))
    readers = [at for at in range(writer, len(steps)) if old in reads(steps[at])]
    return steps if not readers or (readers == [writer] and _is_pointwise(steps[writer], old, new)) else None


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
    names = tuple(sorted(symbol.name for symbol in symbols_of(count)))
    point, value = Symbol("i0", count), ir.Value(0, source.dtype)
    pointers = ir.Parameter(source.dtype, False), ir.Parameter(source.dtype, True)
    body = ir.Load(value, 0, point), ir.Store(1, point, value)
    kernel = ir.Kernel(pointers, tuple(ir.Scalar(name, int) for name in names), (point,), body)
    return ir.Launch(kernel, (ir.Pointer(source), ir.Pointer(target)), names)


def split_invariants(steps: Steps, changing: Collection[str]) -> tuple[Steps, Steps]:
    """LICM. Give the steps that do the same in each iteration, and the others.

    `changing` names the buffers and scalars that the loop itself changes. Of the host's calls, only arithmetic moves.
    """
    changing = set(changing)
    writers = Counter(buffer.name for step in steps for buffer in set(writes(step)))
    invariant: list[ir.ProgramStep] = []
    rest: list[ir.ProgramStep] = []
    for step in steps:
        written = [buffer.name for buffer in writes(step)]
        used = [*written, *(buffer.name for buffer in reads(step))]
        may_move = isinstance(step, ir.Launch | ir.Contract | ir.Call) and all(writers[name] == 1 for name in written)
        if isinstance(step, ir.Call):
            may_move = step.is_pure and not used and not hasattr(step.target, "_schema")
        if may_move and changing.isdisjoint([*used, *analysis.scalars_used_by(step)]):  # type: ignore[arg-type]
            invariant.append(step)
        else:
            rest.append(step)
            changing.update(written, *map(analysis.scalars_defined_by, analysis.calls_in([step])))
    return invariant, rest
