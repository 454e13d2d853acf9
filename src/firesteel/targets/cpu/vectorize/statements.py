"""Emits the loop IR's statements for one vector of iterations, and selects the instructions for its operations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from firesteel.guards.helpers import flushes_denormals
from firesteel.llvm import permutes, vector_math
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import HALVES, IntValue, PointerValue, SSAValue, type_suffix
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.kernel import CACHE_LINE, KernelBuilder
from firesteel.targets.cpu.vectorize.cost_model import MAX_PERMUTED, cost, indirect_symbols, vectors_spanned
from firesteel.targets.cpu.vectorize.interleaving import Partners, find_partners, load_pairs, store_pairs

INT32_LIMIT = 2**31


@dataclass
class Point:
    """Where emission stands in a kernel: `lanes` consecutive points along one loop, and the values known there.

    A value that is the same in all lanes stays a scalar.
    """

    k: KernelBuilder
    kernel: ir.Kernel
    pointers: Sequence[PointerValue]
    scalars: Mapping[str, str]  # the program's names for the kernel's
    symbols: dict[ix.Symbol, IntValue] = field(default_factory=dict)  # for `along`, its first lane
    values: dict[int, SSAValue] = field(default_factory=dict)
    along: ix.Symbol | None = None
    lanes: int = 1
    mask: SSAValue | None = None  # of the lanes that are points of the loop
    hoists_loads: bool = False  # every loop around this point is known to run
    staged: Mapping[ir.Load | ir.Store, PointerValue] = field(default_factory=dict)  # go to a transposed tile
    partners: Mapping[int, Partners] = field(default_factory=dict)

    @classmethod
    def start(cls, k: KernelBuilder, launch: ir.Launch) -> Point:
        pointers = [k.next_pointer(parameter.dtype) for parameter in launch.kernel.pointers]
        names = {scalar.name: name for scalar, name in zip(launch.kernel.scalars, launch.scalars)}
        return cls(k, launch.kernel, pointers, names, partners=find_partners(launch.kernel))

    def at(self, symbols: Mapping[ix.Symbol, IntValue]) -> Point:
        return replace(self, symbols={**self.symbols, **symbols}, values=dict(self.values))

    def vector_at(self, along: ix.Symbol, first: IntValue, lanes: int, mask: SSAValue | None) -> Point:
        return replace(self.at({along: first}), along=along if lanes > 1 else None, lanes=lanes, mask=mask)

    def __getitem__(self, value: ir.Value) -> SSAValue:
        return self.values[value.number]

    def __setitem__(self, value: ir.Value, emitted: SSAValue) -> None:
        self.values[value.number] = emitted

    def run(self, *statements: ir.Statement) -> None:
        """Emit statements of any kind but those that only a serial loop or an epilogue holds."""
        for each in statements:
            match each:
                case ir.Constant():
                    self[each.result] = _constant(self, each)
                case ir.Argument():
                    self[each.result] = self.k.scalar(self.scalars[each.name], float)
                case ir.IndexValue():
                    self[each.result] = self.index(each.index)
                case ir.InRange():
                    self[each.result] = _in_range(self, each)
                case ir.Apply():
                    self[each.result] = _apply(self, each)
                case ir.Load() | ir.Store() if id(each) in self.partners and self.stride(each.index) == 2:
                    _access_pairs(self, each, self.partners[id(each)])
                case ir.Load():
                    self[each.result] = _load(self, each)
                case ir.Store():
                    _store(self, each)
                case ir.IndirectIndex():
                    value, extent = self[each.value], self.index(ix.extent_of(each.symbol))
                    is_valid = value.view(torch.uint64) < extent.view(torch.uint64)
                    self.symbols[each.symbol] = self.k.select(is_valid, value, 0)
                case ir.Check():
                    failed = ~self[each.condition]
                    self.k.fail_if(failed if self.mask is None else failed & self.mask)
                case _:
                    raise TypeError(f"{each} is out of place")

    def in_program_names(self, index: ix.Index) -> ix.Index:
        return ix.substitute(index, {s: ix.Symbol(self.scalars[s.name], low=s.low) for s in ix.symbols_of(index)})

    def scalar_index(self, index: ix.Index) -> IntValue:
        """Emit the index of the first lane."""
        return self.k.index(index, self._lookup)

    def address(self, pointer: int, index: ix.Index) -> PointerValue:
        return self.pointers[pointer] + self.scalar_index(index)

    def prefetch(self, places: Sequence[tuple[int, ix.Index]]) -> None:
        """Prefetch a vector at each pointer and index."""
        for pointer, index in places:
            start = self.address(pointer, index)
            for lane in range(0, self.lanes, CACHE_LINE // start.dtype.itemsize):
                self.k.prefetch(start + lane, level=2)

    def index(self, index: ix.Index) -> SSAValue:
        base, offsets = self.split(index)
        return self.k.value(base) if offsets is None else offsets.to(torch.int64) + base

    def stride(self, index: ix.Index) -> ix.Index | None:
        """The step from lane to lane, or None if there is no one step."""
        if self.along is None:
            return 0
        if any(self._is_vector(symbol) for symbol in ix.symbols_of(index)):
            return None
        return ix.stride_along(index, self.along)

    def split(self, index: ix.Index) -> tuple[IntValue, SSAValue | None]:
        """Emit an index as a scalar plus a vector, which is int32 where that is surely enough."""
        stride = self.stride(index)
        if stride == 0:
            return self.scalar_index(index), None
        if stride is not None:
            dtype = torch.int32 if ix.at_most(ix.magnitude(stride) * self.lanes + 1, INT32_LIMIT) else torch.int64
            return self.scalar_index(index), self.k.iota(self.lanes, dtype) * self.scalar_index(stride)
        varying = self.varying_part(index)
        dtype = torch.int32 if ix.at_most(ix.magnitude(varying) + 1, INT32_LIMIT) else torch.int64

        def lookup(symbol: ix.Symbol) -> IntValue:
            value = self._lookup(symbol)
            value = value if isinstance(value, int) else value.to(dtype)
            return self.k.iota(self.lanes, dtype) + value if symbol == self.along else value

        offsets = self.k.value(self.k.index(varying, lookup), dtype, self.lanes)
        return self.scalar_index(index - varying), offsets

    def varying_part(self, index: ix.Index) -> ix.Index:
        """The terms of an index that differ from lane to lane."""
        varying: ix.Index = 0
        for monomial, coefficient in ix.terms_of(index):
            if any(symbol == self.along or self._is_vector(symbol) for atom in monomial for symbol in atom.symbols):
                varying += ix.product(monomial) * coefficient
        return varying

    def active(self, mask: ir.Value | None) -> SSAValue | None:
        if mask is None:
            return self.mask
        return self[mask] if self.mask is None else self[mask] & self.mask

    def _lookup(self, symbol: ix.Symbol) -> IntValue:
        value = self.symbols.get(symbol)
        return self.k.scalar(self.scalars[symbol.name]) if value is None else value

    def _is_vector(self, symbol: ix.Symbol) -> bool:
        value = self.symbols.get(symbol)
        return isinstance(value, SSAValue) and value.lanes > 1


class Epilogue:
    """Emits what a contraction does with its result, or with the tile of it that starts at `corner`."""

    def __init__(self, start: Point, corner: Sequence[IntValue] = ()) -> None:
        self.start, self._corner = start, corner
        self.kernel = start.kernel
        self.cost = cost(start.kernel.body)

    def emit(self, indices: Sequence[IntValue], value: SSAValue, mask: SSAValue | None = None, axis: int = -1) -> None:
        """Emit the body for a vector of the result that starts at `indices` and lies along `axis`."""
        if self._corner:
            indices = [index + first for index, first in zip(indices, self._corner, strict=True)]
        _run_at(self.start, indices, [value], mask, axis)

    def store_stride(self, axis: int) -> ix.Index | None:
        """How far its first store moves along an axis of the result, if that is the same everywhere."""
        store = next((each for each in self.kernel.body if isinstance(each, ir.Store)), None)
        return ix.stride_along(store.index, self.kernel.loops[axis]) if store else None

    def destination(self, indices: Sequence[IntValue]) -> PointerValue | None:
        """The address of its first store for an element, to prefetch. None for scratch, or if it depends on data."""
        store = next((each for each in self.kernel.body if isinstance(each, ir.Store)), None)
        if store is None or self._corner or not ix.symbols_of(store.index).isdisjoint(indirect_symbols(self.kernel)):
            return None
        return self.start.at(dict(zip(self.kernel.loops, indices, strict=True))).address(store.pointer, store.index)


class Callback:
    """Emits a function that a contraction applies to vectors along the last axis of its intermediates."""

    def __init__(self, start: Point) -> None:
        self.start = start
        self.cost = cost(start.kernel.body)

    def __call__(self, indices: Sequence[IntValue], arguments: Sequence[SSAValue], mask: SSAValue | None) -> SSAValue:
        last = self.start.kernel.body[-1]
        assert isinstance(last, ir.Yield)
        return self.start.k.splat(_run_at(self.start, indices, arguments, mask, -1)[last.value], arguments[0].lanes)


def _run_at(
    start: Point, indices: Sequence[IntValue], given: Sequence[SSAValue], mask: SSAValue | None, axis: int
) -> Point:
    loops = start.kernel.loops
    point = start.at(dict(zip(loops, indices, strict=True)))
    if loops:
        point = point.vector_at(loops[axis], indices[axis], given[0].lanes, mask)
    for statement in start.kernel.body:
        if isinstance(statement, ir.ContractionResult):
            point[statement.result] = given[statement.position].to(statement.result.dtype)
        elif not isinstance(statement, ir.Yield):
            point.run(statement)
    return point


def _apply(point: Point, statement: ir.Apply) -> SSAValue:
    operands = [point[operand] for operand in statement.operands]
    dtype = statement.result.dtype
    if statement.op in ir.DIVISION and not dtype.is_floating_point and point.mask is not None and operands[1].lanes > 1:
        operands[1] = point.k.select(point.mask, operands[1], 1)  # a reloaded row has nothing past its end
    if statement.op in ("cast", "bitcast"):
        return operands[0].to(dtype) if statement.op == "cast" else operands[0].view(dtype)
    return OPERATIONS[statement.op](*operands)


def _in_range(point: Point, statement: ir.InRange) -> SSAValue:
    result = None
    for limit, is_low in ((statement.low, True), (statement.high, False)):
        if limit is None:
            continue
        excess = statement.index - limit
        if point.stride(excess) == 1:
            below = point.k.first(point.k.value(0) - point.scalar_index(excess), point.lanes)
            assert below is not None
        else:
            below = point.index(excess) < 0
        test = ~below if is_low else below
        result = test if result is None else result & test
    return point.k.value(True) if result is None else result


def _load(point: Point, load: ir.Load) -> SSAValue:
    k = point.k
    stride = point.stride(load.index)
    if point.staged and load in point.staged:
        return k.load(point.staged[load], point.lanes, point.mask)
    if stride == 0:
        return _load_uniform(point, load)
    own_mask = None if load.mask is None else point[load.mask]
    if own_mask is None or own_mask.lanes > 1 or k.machine.name == "avx512":
        return _load_vector(point, load, stride, point.active(load.mask))
    # Elsewhere a branch is much cheaper than a masked load.
    result = k.variable(k.value(0, load.result.dtype, point.lanes))
    with k.when(own_mask):
        result.value = _load_vector(point, load, stride, point.mask)
    return result.value


def _access_pairs(point: Point, access: ir.Load | ir.Store, partners: Partners) -> None:
    even, odd, acting = partners
    if access is acting:
        first, mask, lanes = point.address(even.pointer, even.index), point.active(even.mask), point.lanes
        if isinstance(even, ir.Load) and isinstance(odd, ir.Load):
            point[even.result], point[odd.result] = load_pairs(first, lanes, mask)
        elif isinstance(even, ir.Store) and isinstance(odd, ir.Store):
            store_pairs(first, point.k.splat(point[even.value], lanes), point.k.splat(point[odd.value], lanes), mask)


def _load_uniform(point: Point, load: ir.Load) -> SSAValue:
    k = point.k
    address = point.address(load.pointer, load.index)
    if load.mask is None:
        is_constant = point.hoists_loads and not point.kernel.pointers[load.pointer].written
        return k.load_unchanging(address) if is_constant else k.load(address)
    mask = point[load.mask]
    if mask.lanes == 1:
        return k.load(address, 1, mask)
    return k.select(mask, k.load(address, 1, k.any(mask if point.mask is None else mask & point.mask)), 0)


def _load_vector(point: Point, load: ir.Load, stride: ix.Index | None, mask: SSAValue | None) -> SSAValue:
    k, lanes, pointer = point.k, point.lanes, point.pointers[load.pointer]
    if stride not in (1, -1) and not permutes.is_short(stride, lanes):
        base, offsets = point.split(load.index)
        assert offsets is not None
        gather = partial(_gather, point, load, pointer + base, offsets, mask)
        if stride is None and _is_mostly_consecutive(point, load.index):
            return _load_if_consecutive(pointer + base, offsets, mask, gather)
        return gather()
    first = point.address(load.pointer, load.index)
    if stride == 1:
        return k.load(first, lanes, mask)
    if stride == -1:
        return _reversed(k.load(first + (1 - lanes), lanes, None if mask is None else _reversed(k.splat(mask, lanes))))
    assert isinstance(stride, int)
    return permutes.strided_load(first, stride, lanes, mask)


def _gather(point: Point, load: ir.Load, pointer: PointerValue, offsets: SSAValue, mask: SSAValue | None) -> SSAValue:
    """Elements of a small table, or ones that are likely to lie close together, are permuted in registers."""
    k, lanes, varying = point.k, point.lanes, point.varying_part(load.index)
    assert point.along is not None
    if not permutes.can_permute(k.machine, pointer.dtype, lanes):
        return k.gather(pointer, offsets, mask)
    if load.mask is None and isinstance(varying, ix.Symbol) and isinstance(length := varying.extent, int):
        if length <= MAX_PERMUTED * lanes:
            return permutes.lookup(pointer, length, -(-length // lanes), offsets)
    if vectors := vectors_spanned(varying, point.along, lanes):
        return permutes.nearby_gather(pointer, offsets, mask, vectors)
    return k.gather(pointer, offsets, mask)


def _is_mostly_consecutive(point: Point, index: ix.Index) -> bool:
    """Whether an index wraps, reflects or is clamped along a long loop, so that most vectors are consecutive."""
    along = point.along
    atoms = [atom for monomial, _ in ix.terms_of(index) for atom in monomial if along in atom.symbols]
    is_long = along is not None and not ix.at_most(ix.extent_of(along), 2 * point.lanes)
    is_short = any(isinstance(atom, ix.Remainder) and ix.at_most(atom.right, point.lanes) for atom in atoms)
    return is_long and bool(atoms) and not is_short and not any(isinstance(atom, ix.Quotient) for atom in atoms)


def _load_if_consecutive(
    pointer: PointerValue, offsets: SSAValue, mask: SSAValue | None, otherwise: Callable[[], SSAValue]
) -> SSAValue:
    b, lanes = pointer.builder, offsets.lanes
    result = b.variable(b.value(0, pointer.dtype, lanes))

    def gather() -> None:
        result.value = otherwise()

    def load() -> None:
        result.value = b.load(pointer + offsets[0].to(torch.int64), lanes, mask)

    b.either(b.any((offsets - b.iota(lanes, offsets.dtype)).ne(offsets[0])), gather, load)
    return result.value


def _reversed(vector: SSAValue) -> SSAValue:
    return vector.builder.shuffle(vector, vector, range(vector.lanes - 1, -1, -1))


def _store(point: Point, store: ir.Store) -> None:
    k, lanes = point.k, point.lanes
    value = k.splat(point[store.value], lanes)
    pointer = point.pointers[store.pointer]
    if point.staged and store in point.staged:
        return k.store(point.staged[store], value)

    def write(mask: SSAValue | None) -> None:
        stride = point.stride(store.index)
        if lanes == 1 or stride == 1:
            address = point.address(store.pointer, store.index)
            return k.store(address, merged(lambda: k.load(address, lanes, mask)), mask)
        if isinstance(stride, int) and permutes.is_short(stride, lanes) and permutes.stores_strided(k.machine, mask):
            address = point.address(store.pointer, store.index)
            new = merged(lambda: permutes.strided_load(address, stride, lanes, mask))
            return permutes.strided_store(address, stride, new, mask)
        base, offsets = point.split(store.index)
        spread = k.value(0, torch.int32, lanes) if offsets is None else offsets
        if store.combine is None:
            return k.scatter(pointer + base, spread, value, mask)
        return permutes.update_each(pointer + base, spread, value, mask, partial(emit_combine, store.combine))

    def merged(old: Callable[[], SSAValue]) -> SSAValue:
        return value if store.combine is None else emit_combine(store.combine, old(), value)

    if store.mask is not None and point[store.mask].lanes == 1:
        with k.when(point[store.mask]):
            write(point.mask)
    else:
        write(point.active(store.mask))


def _constant(point: Point, constant: ir.Constant) -> SSAValue:
    """LLVM folds as if denormals were kept, so a float is hidden from it while they are flushed. That is guarded."""
    value = point.k.value(constant.value, constant.result.dtype)
    if value.dtype in (torch.float32, torch.float64) and flushes_denormals():
        return point.k.intrinsic(f"llvm.arithmetic.fence.{type_suffix(value.dtype)}", value.dtype, 1, value)
    return value


# Instruction selection


def emit_combine(how: ir.Combine, total: SSAValue, value: SSAValue) -> SSAValue:
    if total.dtype in HALVES:
        return emit_combine(how, total.to(torch.float32), value.to(torch.float32)).to(total.dtype)
    return OPERATIONS["or" if how == "add" and total.dtype == torch.bool else how](total, value)


def _extreme(choose: Callable[[IRBuilder, SSAValue, SSAValue], SSAValue], x: SSAValue, y: SSAValue) -> SSAValue:
    if x.number is not None:
        x, y = y, x
    result = choose(x.builder, y, x)  # keeps a NaN in x
    never_nan = not x.dtype.is_floating_point or (y.number is not None and not math.isnan(y.number))
    return result if never_nan else x.builder.select(y.ne(y), y, result)


def _quotient(x: SSAValue, y: SSAValue) -> SSAValue:
    """No processor divides vectors of integers, but up to 32 bits their quotient in float64 truncates to the same."""
    b = x.builder
    if y.number is not None or x.lanes == y.lanes == 1:
        return x // y
    widened = lambda value: value.to(torch.int32).to(torch.float64)
    in_floats = (widened(x) / widened(y)).to(torch.int32).to(x.dtype)
    if x.dtype != torch.int64:
        return in_floats
    result = b.variable(in_floats)
    with b.when(b.any((((x + INT32_LIMIT) | (y + INT32_LIMIT)) >> 32).ne(0)), rarely=True):
        result.value = x // y
    return result.value


def _intrinsic(name: str) -> Callable[..., SSAValue]:
    return lambda *operands: operands[0].builder.elementwise(name, *operands)


OPERATIONS: Mapping[str, Callable[..., SSAValue]] = {
    **vector_math.VECTORIZED,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "lt", "le", "gt", "ge")},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    "round": _intrinsic("roundeven"),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "eq": SSAValue.eq,
    "ne": SSAValue.ne,
    "min": partial(_extreme, IRBuilder.min),
    "max": partial(_extreme, IRBuilder.max),
    "div": lambda x, y: x / y if x.dtype.is_floating_point else _quotient(x, y),
    "rem": lambda x, y: vector_math.fmod(x, y) if x.dtype.is_floating_point else x - _quotient(x, y) * y,
    "fma": lambda x, y, z: x.builder.fma(x, y, z),
    "where": lambda condition, x, y: x.builder.select(condition, x, y),
}
