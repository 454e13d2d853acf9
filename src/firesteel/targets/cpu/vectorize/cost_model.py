"""The vectorizer's cost model: which loop of a kernel becomes vectors, how wide they are, and what to prefetch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from firesteel.llvm import permutes, vector_math
from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import flattened, varying_symbols
from firesteel.loops.ir.target import WORD_BYTES

# Costs count instructions on one vector. An operation that is not listed takes one.
COSTS = {
    **dict.fromkeys(vector_math.VECTORIZED, 20),
    "exp": 13,
    "pow": 100,
    "lgamma": 100,
    "rem": 20,
    "div": 4,
    "sqrt": 6,
}
LOOP_COST = 2
GATHER_COST = 3  # for each lane
FOLD_COST = 10  # of a horizontal reduction
LIGHT = 12  # a body of up to this cost waits on its loop and its accumulators, not on arithmetic
HEAVY = 60
LARGE = 4 << 20  # instructions on one lane, in a whole kernel

TYPICAL_EXTENT = 256  # what a symbolic factor of an extent counts as
LOAD_STRIDES = 1, -1, 2  # those that plain loads and a shuffle serve
MAX_PERMUTED = 4  # vectors that are loaded and permuted, in place of one gather
MAX_REPEATS = 64  # of each element of a table, past which its index is unlikely to be a smooth one
MAX_UNROLLED_VECTORS = 5
MAX_SHORT_ROW = 8
INTERLEAVE_FACTORS = 4, 2
MIN_INTERLEAVED_ITERATIONS = 4  # with so many, a masked tail matters little
MIN_BLOCKED_WIDTH, MIN_BLOCKED_HEIGHT = 512, 128
SHORT_ROW_BYTES = 2048
MIN_ROWS_IN_L2 = 16  # a longer row would be evicted before its turn, if it were prefetched


def cost(statements: Iterable[ir.Statement]) -> int:
    """Estimate the instructions for one vector of these statements, apart from any serial loops among them."""
    paid = (each for each in statements if not isinstance(each, ir.Constant | ir.Argument | ir.Carry | ir.SerialLoop))
    return sum(COSTS.get(each.op, 1) if isinstance(each, ir.Apply) else 1 for each in paid)


def work(kernel: ir.Kernel) -> ix.Index:
    """Estimate a kernel's work in the executor's unit, an instruction on one lane."""
    inside = sum((ix.trip_count(each.loops) * (cost(each.body) + LOOP_COST) for each in kernel.serial_loops), 0)
    return ix.trip_count(kernel.loops) * (inside + cost(kernel.body) + LOOP_COST)


def estimate(*loops: ix.Symbol) -> int:
    """Estimate the trip count of a loop nest."""
    typical = lambda extent: TYPICAL_EXTENT * max([1, *(factor for atoms, factor in ix.terms_of(extent) if atoms)])
    return math.prod(extent if isinstance(extent, int) else typical(extent) for extent in map(ix.extent_of, loops))


def exceeds_l2(machine: Machine, *loops: ix.Symbol) -> bool:
    return WORD_BYTES * estimate(*loops) >= machine.l2


def lanes_for(machine: Machine, loop: ix.Symbol, body: Sequence[ir.Statement], points: int = 1) -> int:
    """Choose the vector width along `loop`, which may be several registers. About `points` run `body` in a call."""
    statements = list(flattened(body))
    has_doubles = any(isinstance(each, ir.Apply) and each.result.dtype == torch.float64 for each in statements)
    lanes = machine.lanes(torch.float64 if has_doubles else torch.float32)
    extent, body_cost = estimate(loop), cost(statements)
    widths = [lanes * factor for factor in INTERLEAVE_FACTORS]
    if carries := sum(isinstance(each, ir.Carry) for each in statements):
        # Each iteration of a recurrence waits for the last, so independent chains go side by side while they fit.
        fitting = (each for each in widths if 2 * carries * each <= machine.registers * lanes)
        lanes = next((each for each in fitting if extent >= each and body_cost <= 2 * HEAVY), lanes)
    elif body_cost <= LIGHT and any(isinstance(each, ir.Reduce) for each in statements):
        # Interleaving makes independent chains, which hide the latency of the accumulation.
        suited = (each for each in widths if extent >= MIN_INTERLEAVED_ITERATIONS * each or not extent % each)
        lanes = next(suited, lanes)
    elif _has_vector_math(statements) and points * body_cost >= LARGE and body_cost <= 2 * HEAVY:
        # The same for polynomials, where the kernel is large enough to repay twice the code.
        lanes = next((each for each in widths if ix.extent_of(loop) % each == 0), lanes)
    while lanes >= 2 * extent and lanes > 1:
        lanes //= 2
    return lanes


def vectorizes_across_rows(machine: Machine, kernel: ir.Kernel) -> bool:
    """Whether rows are so short, as the channels of a photograph are, that vectors had better lie across them."""
    if len(kernel.loops) < 2 or kernel.serial_loops or kernel.loops[-1].extent not in range(2, MAX_SHORT_ROW + 1):
        return False
    across, row = kernel.loops[-2:]

    def total(along: ix.Symbol, other: ix.Symbol) -> int:
        lanes, varying = lanes_for(machine, along, kernel.body), varying_symbols(kernel.body, along)
        accesses = (each for each in kernel.body if isinstance(each, ir.Load | ir.Store))
        moves = sum(_access_cost(machine, each, _stride(each.index, along, varying), lanes) for each in accesses)
        return estimate(other) * -(-estimate(along) // lanes) * (cost(kernel.body) + moves + LOOP_COST)

    return total(across, row) < total(row, across)


def _access_cost(machine: Machine, access: ir.Load | ir.Store, stride: ix.Index | None, lanes: int) -> int:
    if stride in (0, 1, -1):
        return 0
    if isinstance(stride, int) and permutes.is_short(stride, lanes):
        if isinstance(access, ir.Load) or permutes.stores_strided(machine, None):
            return stride * (2 if isinstance(access, ir.Load) else 4)
    return GATHER_COST * max(lanes, MAX_SHORT_ROW)


def unrolls_rows(kernel: ir.Kernel, lanes: int) -> bool:
    """Whether short rows are read through an index that reflects or wraps. Unrolled, its lanes are constants."""
    loop = kernel.loops[-1]
    is_bent = any(isinstance(each, ir.Load) and ix.stride_along(each.index, loop) is None for each in kernel.body)
    is_short = ix.at_most(ix.extent_of(loop), MAX_UNROLLED_VECTORS * lanes)
    return is_bent and is_short and not kernel.serial_loops and cost(kernel.body) <= LIGHT


def hadamard_block(serial: ir.SerialLoop) -> int:
    """A loop that rotates blocks has one in each vector, so that its butterflies stay in registers."""
    return max((each.block for each in serial.body if isinstance(each, ir.Hadamard)), default=0)


def serial_lanes(machine: Machine, kernel: ir.Kernel, serial: ir.SerialLoop) -> int:
    """Choose the vector width along a serial loop. It is 1 where the iterations must go in order."""
    if block := hadamard_block(serial):
        return block
    if not serial.loops or any(map(_goes_in_order, serial.body)):
        return 1
    loop = serial.loops[-1]
    varying = varying_symbols(serial.body, loop)
    pointers = [each.pointer for each in serial.body if isinstance(each, ir.Load | ir.Store)]
    for store in (each for each in serial.body if isinstance(each, ir.Store)):
        stride = _stride(store.index, loop, varying)
        goes_by_lanes = store.combine and pointers.count(store.pointer) == 1  # which keeps the order of collisions
        if stride == 0 or (stride is None and not goes_by_lanes):
            return 1
    return lanes_for(machine, loop, serial.body, estimate(*kernel.loops, *serial.loops))


def _goes_in_order(statement: ir.Statement) -> bool:
    """Running extremes can be regrouped exactly. So could integer sums, but their chain is already short."""
    if isinstance(statement, ir.Scan):
        return statement.combine not in ("min", "max")
    return isinstance(statement, ir.Carry)


def vectorizes_serial_loops(machine: Machine, kernel: ir.Kernel) -> bool:
    """Whether vectors lie along the serial loops (as for sums of rows) or the last parallel loop (of columns)."""
    if not kernel.loops or not kernel.serial_loops or _has_carries(kernel):
        return not kernel.loops
    if any(map(hadamard_block, kernel.serial_loops)):
        return True
    outer = kernel.loops[-1]
    lanes = min(machine.lanes(), lanes_for(machine, outer, kernel.body))
    outer_cost = _loop_cost(kernel.body, outer, lanes, kernel.body)
    inner_cost = estimate(outer) * cost(kernel.body)
    for serial in kernel.serial_loops:
        outer_cost += estimate(*serial.loops) * _loop_cost(serial.body, outer, lanes, kernel.body)
        inner_cost += estimate(outer) * FOLD_COST * sum(isinstance(each, ir.Reduce) for each in serial.body)
        if serial.loops:
            *others, loop = serial.loops
            width = min(machine.lanes(), serial_lanes(machine, kernel, serial))
            scans = sum(isinstance(each, ir.Scan) for each in serial.body) if width > 1 else 0
            shuffles = FOLD_COST * scans * -(-estimate(loop) // width)
            inner_cost += estimate(outer, *others) * (_loop_cost(serial.body, loop, width, serial.body) + shuffles)
    return inner_cost <= outer_cost


def blocks_rows(machine: Machine, kernel: ir.Kernel) -> bool:
    """Whether a kernel with vectors along its parallel loop goes down many long rows, and can pause between them."""
    if len(kernel.serial_loops) != 1 or len((serial := kernel.serial_loops[0]).loops) != 1 or _has_carries(kernel):
        return False
    across, down = kernel.loops[-1], serial.loops[0]
    is_large = estimate(across) >= MIN_BLOCKED_WIDTH and estimate(down) >= MIN_BLOCKED_HEIGHT
    # What precedes the serial loop is repeated for each block, so it must not write, nor read what the loop may write.
    unrepeatable = ir.Load | ir.Store if any(isinstance(each, ir.Store) for each in serial.body) else ir.Store
    can_repeat = not any(isinstance(each, unrepeatable) for each in kernel.body[: kernel.body.index(serial)])
    return is_large and exceeds_l2(machine, across, down) and can_repeat


def rows_to_prefetch(machine: Machine, kernel: ir.Kernel) -> dict[int, list[tuple[int, ix.Index]]]:
    """The pointers and indices of the next row, by the `id` of the serial loop that should prefetch them.

    A kernel of several serial loops reads and writes memory in bursts, and leaves it idle while it computes.
    """
    serial_loops = [each for each in kernel.serial_loops if each.loops]
    computing = [each for each in serial_loops if _has_vector_math(each.body)]
    if len(serial_loops) < 2 or not kernel.loops or not computing:
        return {}
    busiest, row = computing[-1], kernel.loops[-1]
    is_row_short = MIN_ROWS_IN_L2 * WORD_BYTES * estimate(*busiest.loops) <= machine.l2
    if not (is_row_short and exceeds_l2(machine, *kernel.loops, *busiest.loops)):
        return {}
    indirect = indirect_symbols(kernel)
    rows = (
        (access.pointer, ix.substitute(access.index, {row: row + 1}))
        for each in serial_loops
        for access in each.body
        if isinstance(access, ir.Load | ir.Store) and each.loops == busiest.loops
        if _stride(access.index, each.loops[-1], indirect) == 1 and row in ix.symbols_of(access.index)
    )
    return {id(busiest): list(dict.fromkeys(rows))}


def vectors_spanned(index: ix.Index, along: ix.Symbol, lanes: int) -> int:
    """Guess over how many vectors of memory the lanes of a gather spread, if its index moves evenly through its range,
    as in resizing. It is 0 if they are too many to permute."""
    reach = _reach(index)
    step = reach / estimate(along)
    vectors = math.ceil(min(step * lanes + 2, reach) / lanes)
    return vectors if vectors <= MAX_PERMUTED and step * MAX_REPEATS >= 1 else 0


def _reach(index: ix.Index) -> float:
    """Estimate the length of the range that an index moves through."""
    match index:
        case ix.Symbol():
            return TYPICAL_EXTENT if index.extent is None else estimate(index)
        case ix.Quotient(left, right):
            return _reach(left) / _reach(right)
        case ix.Remainder(left, right):
            return min(_reach(left), _reach(right))
        case ix.Operation(left, right):
            return max(_reach(left), _reach(right))
    terms = [abs(c) * math.prod(_reach(atom) for atom in monomial) for monomial, c in ix.terms_of(index)]
    return max([1, *terms])


def gapped_rows(machine: Machine, kernel: ir.Kernel) -> list[tuple[int, ix.Index]]:
    """The pointers and indices, some rows ahead, of short rows with gaps between them, as a piece of a `cat` has.

    Hardware prefetchers have hardly started on such a row when it ends.
    """
    if len(kernel.loops) < 2 or kernel.serial_loops or not exceeds_l2(machine, *kernel.loops):
        return []
    (*_, row, column), indirect = kernel.loops, indirect_symbols(kernel)
    if not isinstance(width := column.extent, int) or WORD_BYTES * width > SHORT_ROW_BYTES:
        return []
    ahead = {row: row + SHORT_ROW_BYTES // (WORD_BYTES * width) + 1}
    rows = (
        (access.pointer, ix.substitute(access.index, ahead))
        for access in kernel.body
        if isinstance(access, ir.Load | ir.Store)
        and access.mask is None
        and _stride(access.index, column, indirect) == 1
        if ix.at_most(2 * width, _stride(access.index, row, indirect) or 0)
    )
    return list(dict.fromkeys(rows))


def indirect_symbols(kernel: ir.Kernel) -> set[ix.Symbol]:
    return {each.symbol for each in flattened(kernel.body) if isinstance(each, ir.IndirectIndex)}


def _has_carries(kernel: ir.Kernel) -> bool:
    return any(isinstance(each, ir.Carry) for each in flattened(kernel.body))


def _has_vector_math(statements: Sequence[ir.Statement]) -> bool:
    return any(isinstance(each, ir.Apply) and each.op in vector_math.VECTORIZED for each in statements)


def _loop_cost(body: Sequence[ir.Statement], loop: ix.Symbol, lanes: int, context: Sequence[ir.Statement]) -> int:
    """The cost of all iterations of `loop`, in vectors of `lanes`. `context` defines the indirect indices."""
    varying = varying_symbols(context, loop)
    accesses = (each for each in body if isinstance(each, ir.Load | ir.Store))
    gathers = sum(_stride(access.index, loop, varying) not in (0, *LOAD_STRIDES) for access in accesses)
    return -(-estimate(loop) // lanes) * (cost(body) + (gathers * GATHER_COST * lanes if lanes > 1 else 0))


def _stride(index: ix.Index, loop: ix.Symbol, varying: set[ix.Symbol]) -> ix.Index | None:
    return ix.stride_along(index, loop) if varying.isdisjoint(ix.symbols_of(index)) else None
