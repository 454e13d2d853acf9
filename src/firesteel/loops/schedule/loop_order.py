"""Finishes a kernel: orders its loops by stride, coalesces those that run as one, and makes its names canonical.

Offsets and the program's scalars become parameters, so kernels that differ only in those are equal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from firesteel.loops import ir
from firesteel.loops.ir.analysis import statements
from firesteel.loops.ir.axes import Bindings, Indices, axes_of, rewrite, varying
from firesteel.loops.ir.index import Index, Symbol, extent_of, memoized, stride_along, substitute, symbols_of, terms_of
from firesteel.loops.lower.layout import Hint
from firesteel.loops.schedule.linearize import Draft

Nest = tuple[Symbol, ...]


class EpilogueLoops(NamedTuple):
    sizes: Indices  # of the contraction's result
    bindings: Bindings  # each of the draft's loops, in terms of `axes_of(sizes)`


class CanonicalKernel(NamedTuple):
    kernel: ir.Kernel
    offsets: Sequence[int]  # for each of its pointers
    scalars: tuple[str, ...]  # the program's names for its own


def canonicalize(draft: Draft, hint: Hint, epilogue: EpilogueLoops | None) -> CanonicalKernel:
    flat = list(statements(draft.body))
    accesses = [each for each in flat if isinstance(each, ir.Load | ir.Store)]
    addresses = tuple(access.index for access in sorted(accesses, key=lambda each: isinstance(each, ir.Load)))
    others = tuple(each.index for each in flat if isinstance(each, ir.IndexValue | ir.InRange))
    bounds = [bound for each in flat if isinstance(each, ir.InRange) for bound in each.indices[1:]]
    nests = list(dict.fromkeys(each.loops for each in flat if isinstance(each, ir.SerialLoop)))
    indirect = list(dict.fromkeys(each.symbol for each in flat if isinstance(each, ir.IndirectIndex)))

    extents = [extent_of(loop) for loops in (draft.loops, *nests, indirect) for loop in loops]
    scalars = _scalar_names((*extents, *(epilogue.sizes if epilogue else ()), *addresses, *others, *bounds))
    values: dict[Symbol, Index] = dict(scalars)  # what each of the draft's symbols becomes

    def coalesce(loops: Sequence[Symbol], letter: str, first: int = 0) -> Nest:
        runs = _runs(tuple(loops), addresses + others)
        new = tuple(Symbol(f"{letter}{n}", substitute(extent, scalars)) for n, (_, extent) in enumerate(runs, first))
        values.update(dict.fromkeys(loops, 0))
        values.update({last: symbol for (last, _), symbol in zip(runs, new, strict=True)})
        return new

    if epilogue is None:
        loops = coalesce(_by_stride(draft.loops, addresses, hint), "i")
    else:
        loops = tuple(Symbol(f"i{axis}", substitute(size, scalars)) for axis, size in enumerate(epilogue.sizes))
        axes = {axis: loop for axis, loop in zip(axes_of(epilogue.sizes), loops) if isinstance(axis, Symbol)}
        values.update({loop: substitute(value, scalars | axes) for loop, value in epilogue.bindings})
    new_nests: dict[Nest, Nest] = {}
    for nest in nests:
        ranked = nest if nest == tuple(draft.ordered) else _by_stride(nest, addresses, hint)
        new_nests[nest] = coalesce(ranked, "j", sum(map(len, new_nests.values())))
    new_indirect = {old: Symbol(f"k{n}", substitute(extent_of(old), scalars)) for n, old in enumerate(indirect)}
    pairs = tuple((values | new_indirect).items())
    offsets = [_offset([each.index for each in accesses if each.pointer == n]) for n in range(len(draft.buffers))]
    arguments = dict.fromkeys(each.name for each in flat if isinstance(each, ir.Argument))
    floats = {name: f"f{n}" for n, name in enumerate(arguments)}

    def rename(statement: ir.Statement) -> ir.Statement:
        match statement:
            case ir.Apply():
                return statement
            case ir.Load(pointer=pointer) | ir.Store(pointer=pointer):
                return statement.map(lambda index: rewrite((index - offsets[pointer],), pairs)[0])
            case ir.IndirectIndex():
                return replace(statement, symbol=new_indirect[statement.symbol])
            case ir.Argument():
                return replace(statement, name=floats[statement.name])
            case ir.SerialLoop():
                return ir.SerialLoop(new_nests[statement.loops], tuple(map(rename, statement.body)))
        return statement.map(lambda index: rewrite((index,), pairs)[0])

    written = {access.pointer for access in accesses if isinstance(access, ir.Store)}
    kernel = ir.Kernel(
        tuple(ir.Parameter(buffer.dtype, n in written) for n, buffer in enumerate(draft.buffers)),
        (*[ir.Scalar(new.name, int) for new in scalars.values()], *[ir.Scalar(new, float) for new in floats.values()]),
        loops,
        tuple(map(rename, draft.body)),
    )
    return CanonicalKernel(kernel, offsets, (*[old.name for old in scalars], *floats))


def _scalar_names(indices: Indices) -> dict[Symbol, Symbol]:
    found = [each for index in indices for each in sorted(symbols_of(index), key=str) if each.extent is None]
    return {old: Symbol(f"n{n}", low=old.low) for n, old in enumerate(dict.fromkeys(found))}


def _by_stride(loops: Sequence[Symbol], addresses: Indices, hint: Hint) -> Sequence[Symbol]:
    """Rank each loop by its stride in the access with the most loops that it moves. Stores go before loads."""
    if len(loops) < 2:
        return loops
    widest = sorted(addresses, key=lambda index: -len(varying((index,))))

    def stride(loop: Symbol) -> float:
        steps = (stride_along(index, loop) for index in widest)
        return next((abs(hint(step)) for step in steps if step and not varying((step,))), math.inf)

    return sorted(loops, key=lambda loop: -stride(loop))


@memoized
def _runs(loops: Nest, indices: Indices) -> tuple[tuple[Symbol, Index], ...]:
    """Find the runs of loops that step through every index as one loop would: the last of each, and its extent."""
    runs: list[tuple[Symbol, Index]] = []
    for loop in loops:
        extent = extent_of(loop)
        strides = ((stride_along(index, runs[-1][0]), stride_along(index, loop)) for index in indices) if runs else ()
        if runs and all(low is not None and high == low * extent for high, low in strides):
            extent = extent * runs.pop()[1]
        runs.append((loop, extent))
    return tuple(runs)


def _offset(indices: Sequence[Index]) -> int:
    """The constant that all the addresses of a pointer share."""
    return max(0, min(index if isinstance(index, int) else dict(terms_of(index)).get((), 0) for index in indices))
