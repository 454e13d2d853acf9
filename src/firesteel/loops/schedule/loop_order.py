"""Finishes a kernel: orders its loops by stride, merges those that run as one, and gives everything a canonical name.

Offsets and the program's scalars become parameters, so kernels that differ only in those are equal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from firesteel.loops import ir
from firesteel.loops.ir.analysis import statements
from firesteel.loops.ir.index import Index, Symbol, extent_of, memoised, stride_along, substitute, symbols_of, terms_of
from firesteel.loops.lower.axes import Bindings, Indices, axes_of, rewrite, varying
from firesteel.loops.lower.layout import Hint
from firesteel.loops.schedule.linearize import Draft


class Arranged(NamedTuple):
    kernel: ir.Kernel
    offsets: Sequence[int]  # for each of its pointers
    scalars: tuple[str, ...]  # the program's names for its own


def arrange(draft: Draft, hint: Hint, epilogue: tuple[Indices, Bindings] | None) -> Arranged:
    """An epilogue comes with the sizes of the contraction, and with its loops in terms of the axes of those."""
    flat = list(statements(draft.body))
    accesses = [statement for statement in flat if isinstance(statement, ir.Load | ir.Store)]
    others = tuple(statement.index for statement in flat if isinstance(statement, ir.IndexValue | ir.InRange))
    addresses = tuple(access.index for access in sorted(accesses, key=lambda each: isinstance(each, ir.Load)))
    nests = list(dict.fromkeys(statement.loops for statement in flat if isinstance(statement, ir.SerialLoop)))
    lookups = list(dict.fromkeys(statement.symbol for statement in flat if isinstance(statement, ir.IndirectIndex)))

    bounds = [
        side for each in flat if isinstance(each, ir.InRange) for side in (each.low, each.high) if side is not None
    ]
    extents = [extent_of(loop) for loops in (draft.loops, *nests, lookups) for loop in loops]
    scalars = _scalar_names((*extents, *(epilogue[0] if epilogue else ()), *addresses, *others, *bounds))
    values: dict[Symbol, Index] = dict(scalars)

    def renamed(loops: Sequence[Symbol], letter: str, first: int = 0) -> tuple[Symbol, ...]:
        runs = _merged(tuple(loops), addresses + others)
        new = tuple(Symbol(f"{letter}{n}", substitute(extent, scalars)) for n, (_, extent) in enumerate(runs, first))
        values.update(dict.fromkeys(loops, 0))
        values.update({last: symbol for (last, _), symbol in zip(runs, new, strict=True)})
        return new

    if epilogue is None:
        loops = renamed(_by_stride(draft.loops, addresses, hint), "i")
    else:
        sizes, old_loops = epilogue
        loops = tuple(Symbol(f"i{axis}", substitute(size, scalars)) for axis, size in enumerate(sizes))
        new = {axis: loop for axis, loop in zip(axes_of(sizes), loops, strict=True) if isinstance(axis, Symbol)}
        values.update({loop: substitute(value, {**scalars, **new}) for loop, value in old_loops})
    inner: dict[tuple[Symbol, ...], tuple[Symbol, ...]] = {}
    for nest in nests:
        ranked = nest if nest == tuple(draft.ordered) else _by_stride(nest, addresses, hint)
        inner[nest] = renamed(ranked, "j", sum(map(len, inner.values())))
    values.update({old: Symbol(f"k{n}", substitute(extent_of(old), scalars)) for n, old in enumerate(lookups)})

    offsets = [_offset([each.index for each in accesses if each.pointer == n]) for n in range(len(draft.buffers))]
    floats = {each.name: None for each in flat if isinstance(each, ir.Argument)}
    float_names = {name: f"f{n}" for n, name in enumerate(floats)}
    pairs = tuple(values.items())
    body = _renamed(draft.body, lambda index: rewrite((index,), pairs)[0], offsets, inner, float_names)

    written = {access.pointer for access in accesses if isinstance(access, ir.Store)}
    kernel = ir.Kernel(
        tuple(ir.Parameter(buffer.dtype, n in written) for n, buffer in enumerate(draft.buffers)),
        (*[ir.Scalar(new.name, int) for new in scalars.values()], *[ir.Scalar(f, float) for f in float_names.values()]),
        loops,
        body,
    )
    return Arranged(kernel, offsets, (*[old.name for old in scalars], *floats))


def _scalar_names(indices: Indices) -> dict[Symbol, Symbol]:
    found = [each for index in indices for each in sorted(symbols_of(index), key=str) if each.extent is None]
    return {old: Symbol(f"n{n}", low=old.low) for n, old in enumerate(dict.fromkeys(found))}


def _by_stride(loops: Sequence[Symbol], addresses: Indices, hint: Hint) -> Sequence[Symbol]:
    """Each loop is ranked by its stride in the widest access that it moves, and stores go before loads."""
    if len(loops) < 2:
        return loops
    widest = sorted(addresses, key=lambda index: -len(varying((index,))))

    def stride(loop: Symbol) -> float:
        steps = (stride_along(index, loop) for index in widest)
        return next((abs(hint(step)) for step in steps if step and not varying((step,))), float("inf"))

    return sorted(loops, key=lambda loop: -stride(loop))


@memoised
def _merged(loops: tuple[Symbol, ...], indices: Indices) -> tuple[tuple[Symbol, Index], ...]:
    """The runs of loops that step through every index as one loop would: the last of each, and its extent."""
    runs: list[tuple[Symbol, Index]] = []
    for loop in loops:
        extent = extent_of(loop)
        strides = ((stride_along(index, runs[-1][0]), stride_along(index, loop)) for index in indices) if runs else ()
        if runs and all(low is not None and high == low * extent for high, low in strides):
            extent = extent * runs.pop()[1]
        runs.append((loop, extent))
    return tuple(runs)


def _offset(indices: Sequence[Index]) -> int:
    return max(0, min(index if isinstance(index, int) else dict(terms_of(index)).get((), 0) for index in indices))


def _renamed(
    body: Sequence[ir.Statement],
    new: Callable[[Index], Index],
    offsets: Sequence[int],
    nests: dict[tuple[Symbol, ...], tuple[Symbol, ...]],
    floats: dict[str, str],
) -> tuple[ir.Statement, ...]:
    def rename(statement: ir.Statement) -> ir.Statement:
        match statement:
            case ir.Apply():
                return statement
            case ir.Load(result, pointer, index, mask):
                return ir.Load(result, pointer, new(index - offsets[pointer]), mask)
            case ir.Store(pointer, index, value, mask, combine):
                return ir.Store(pointer, new(index - offsets[pointer]), value, mask, combine)
            case ir.IndexValue(result, index):
                return ir.IndexValue(result, new(index))
            case ir.InRange(result, index, low, high):
                return ir.InRange(result, new(index), low and new(low), high and new(high))
            case ir.IndirectIndex(symbol, value):
                renamed = new(symbol)
                assert isinstance(renamed, Symbol)
                return ir.IndirectIndex(renamed, value)
            case ir.Argument(result, name):
                return ir.Argument(result, floats[name])
            case ir.SerialLoop(loops, inner):
                return ir.SerialLoop(nests[loops], tuple(map(rename, inner)))
        return statement

    return tuple(map(rename, body))
