"""Improves a loop's scheduled body: updates carried values in place, and moves invariant steps out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.analysis import reads, writes
from firesteel.loops.ir.index import Symbol, product, symbols_of
from firesteel.loops.ir.rewrite import Steps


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


def split_invariants(steps: Steps, varying: Collection[str]) -> tuple[Steps, Steps]:
    """LICM. Give the steps that do the same in each iteration, and the others.

    `varying` names the buffers and scalars that the loop itself changes. Of the host's calls, only arithmetic moves.
    """
    varying = set(varying)
    writers = Counter(buffer.name for step in steps for buffer in set(writes(step)))
    invariant: list[ir.ProgramStep] = []
    rest: list[ir.ProgramStep] = []
    for step in steps:
        written = [buffer.name for buffer in writes(step)]
        used = [*written, *(buffer.name for buffer in reads(step))]
        may_move = isinstance(step, ir.Launch | ir.Contract | ir.Call) and all(writers[name] == 1 for name in written)
        if isinstance(step, ir.Call):
            may_move = step.is_pure and not used and not hasattr(step.target, "_schema")
        if may_move and varying.isdisjoint([*used, *analysis.scalars_used_by(step)]):  # type: ignore[arg-type]
            invariant.append(step)
        else:
            rest.append(step)
            varying.update(written, *map(analysis.scalars_defined_by, analysis.calls_in([step])))
    return invariant, rest
