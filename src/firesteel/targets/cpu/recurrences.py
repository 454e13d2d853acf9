"""Moves a loop into its one kernel, where each point of that kernel has a recurrence of its own.

This is loop interchange. A thread then takes its points through many iterations with no barrier, and carried values
stay in registers. The loop is strip-mined first, so that a call can still be interrupted between the strips.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.axes import varying
from firesteel.loops.ir.rewrite import substituted
from firesteel.targets.cpu.executor.launch_table import WORK_OF_A_STRIP
from firesteel.targets.cpu.vectorize import cost_model
from firesteel.targets.host import in_program_names

STREAMED_ROWS = 16  # iterations in a strip, if each reads or writes a wide row. More would outrun the prefetchers
WIDE = 256  # points

Access = ir.Load | ir.Store


def interchanged(loop: ir.Loop) -> ir.Loop | None:
    """Give a loop over strips, or None if that is not legal."""
    match loop.body:
        case [ir.Launch() as launch] if not launch.kernel.serial_loops:
            return _interchanged(loop, launch)
    return None


def _interchanged(loop: ir.Loop, launch: ir.Launch) -> ir.Loop | None:
    turn = loop.index
    if any(turn.name in _names(extent) for extent in _extents(launch)):
        return None
    buffers = list(dict.fromkeys(pointer.buffer for pointer in launch.pointers))
    loops, body = _in_program_terms(launch, buffers)
    written = [buffers.index(buffer) for buffer in dict.fromkeys(analysis.writes(launch))]
    accesses = [each for each in body if isinstance(each, Access)]
    by_buffer = [[each for each in accesses if each.pointer == number] for number in written]
    carried = [each for each in by_buffer if _is_carried(each, turn, loops)]
    if not all(each in carried or _keeps_to_columns(each, turn, loops) for each in by_buffer):
        return None
    if not carried and any(isinstance(each, ir.Load) and each.pointer in written for each in accesses):
        return None  # only a `Carry` keeps the vectorizer from taking several iterations at once

    length = ix.maximum(WORK_OF_A_STRIP // ix.maximum(in_program_names(launch, cost_model.work(launch.kernel)), 1), 1)
    if cost_model.estimate(*loops) >= WIDE and any(turn in ix.symbols_of(each.index) for each in accesses):
        length = ix.minimum(length, STREAMED_ROWS)
    step = ix.Symbol("j0", ix.minimum(length, loop.count - turn * length))
    before, inside, after = _with_carries([substituted(each, {turn: turn * length + step}) for each in body], carried)
    statements = (*before, ir.SerialLoop((step,), tuple(inside)), *after)

    indices = [ix.extent_of(each) for each in (*loops, step)] + _extents(launch)
    indices += [index for each in analysis.statements(statements) for index in each.indices]
    floats = [ir.Scalar(name, float) for name, own in zip(launch.scalars, launch.kernel.scalars) if own.type is float]
    scalars = (*(ir.Scalar(name, int) for name in sorted(set().union(*map(_names, indices)))), *floats)
    pointers = tuple(ir.Parameter(buffer.dtype, number in written) for number, buffer in enumerate(buffers))
    kernel = ir.Kernel(pointers, scalars, loops, statements)
    names = tuple(scalar.name for scalar in scalars)
    strip = replace(launch, kernel=kernel, pointers=tuple(map(ir.Pointer, buffers)), scalars=names)
    return replace(loop, count=(loop.count + length - 1) // length, body=(strip,))


def _names(index: ix.Index) -> set[str]:
    """The scalars in an index."""
    return {symbol.name for symbol in ix.symbols_of(index) if symbol.extent is None}


def _variables(kernel: ir.Kernel) -> list[ix.Symbol]:
    return [*kernel.loops, *sorted(cost_model.indirect_symbols(kernel), key=str)]


def _extents(launch: ir.Launch) -> list[ix.Index]:
    return [in_program_names(launch, ix.extent_of(each)) for each in _variables(launch.kernel)]


def _in_program_terms(
    launch: ir.Launch, buffers: Sequence[ir.Buffer]
) -> tuple[tuple[ix.Symbol, ...], list[ir.Statement]]:
    """Give a kernel's loops and body in the program's scalars, with a pointer to the start of each buffer."""
    kernel = launch.kernel
    names = {own.name: name for own, name in zip(kernel.scalars, launch.scalars)}
    renamed = {old: ix.Symbol(old.name, extent) for old, extent in zip(_variables(kernel), _extents(launch))}
    symbols = (symbol for each in kernel.body for index in each.indices for symbol in ix.symbols_of(index))
    scalars = {old: ix.Symbol(names[old.name], low=old.low) for old in symbols if old.extent is None}

    def translated(statement: ir.Statement) -> ir.Statement:
        match statement := substituted(statement, renamed | scalars):
            case ir.Load() | ir.Store():
                buffer, offset = launch.pointers[statement.pointer]
                return replace(statement, pointer=buffers.index(buffer), index=statement.index + offset)
            case ir.Argument(result, name):
                return ir.Argument(result, names[name])
            case ir.IndirectIndex(symbol, value):
                return ir.IndirectIndex(renamed[symbol], value)
        return statement

    return tuple(renamed[each] for each in kernel.loops), list(map(translated, kernel.body))


def _is_carried(accesses: Sequence[Access], turn: ix.Symbol, loops: Sequence[ix.Symbol]) -> bool:
    """Whether each point loads one element of a buffer and then stores it, the same one in each iteration."""
    *loads, store = accesses
    is_plain = all(each.mask is None and each.index == store.index for each in accesses)
    is_fixed = turn not in ix.symbols_of(store.index) and varying((store.index,)) <= set(loops)
    is_ordered = all(isinstance(each, ir.Load) for each in loads) and isinstance(store, ir.Store) and not store.combine
    return is_plain and is_fixed and is_ordered


def _keeps_to_columns(accesses: Sequence[Access], turn: ix.Symbol, loops: Sequence[ix.Symbol]) -> bool:
    """Whether a buffer has rows that the iterations choose among, and each point uses only its own place in a row."""
    columns = {_part(each.index, set(loops)) for each in accesses}
    rows = [each.index - _part(each.index, set(loops)) for each in accesses]
    moving = _part(rows[0], {turn})
    column = columns.pop()
    if columns or moving == 0 or varying(tuple(rows)) or turn in ix.symbols_of(column) or varying((column,)) - {*loops}:
        return False
    monomial, coefficient = ix.terms_of(moving)[0]
    width = ix.product(atom for atom in monomial if turn not in atom.symbols) * abs(coefficient)
    are_whole = all(ix.divide_exactly(row - rows[0] + moving, width) is not None for row in rows)
    return are_whole and ix.at_most(0, column) and ix.at_most(column + 1, width)


def _part(index: ix.Index, symbols: set[ix.Symbol]) -> ix.Index:
    """The terms of an index that vary with any of `symbols`."""
    terms = (ix.product(monomial) * coefficient for monomial, coefficient in ix.terms_of(index))
    return sum((term for term in terms if not symbols.isdisjoint(ix.symbols_of(term))), 0)


def _with_carries(
    body: Sequence[ir.Statement], carried: Sequence[Sequence[Access]]
) -> tuple[list[ir.Statement], list[ir.Statement], list[ir.Statement]]:
    """Load each carried element before the loop, and store it after. Give those statements, and the loop's own."""
    numbers = itertools.count(1 + max(each.result.number for each in body if isinstance(each, ir.Definition)))
    inside = [each for each in body if not any(each in accesses for accesses in carried)]
    before: list[ir.Statement] = []
    after: list[ir.Statement] = []
    for *loads, store in carried:
        assert isinstance(store, ir.Store)
        initial, final = (ir.Value(next(numbers), store.value.dtype) for _ in range(2))
        results = [load.result for load in loads if isinstance(load, ir.Load)] or [final]
        before.append(ir.Load(initial, store.pointer, store.index))
        inside[:0] = [ir.Carry(result, initial, store.value) for result in results]
        after.append(replace(store, value=results[0]))
    return before, inside, after
