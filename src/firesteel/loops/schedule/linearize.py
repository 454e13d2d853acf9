"""Turns a group into a kernel.

`Linearizer` writes its terms as statements in SSA form, with CSE and LICM: each value once, in the outermost scope.
`canonicalize` then orders and coalesces the loops, and makes parameters of offsets and of the program's scalars, so
that kernels which differ only in those are equal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import statements
from firesteel.loops.ir.axes import Bindings, Indices, address, axes_of, rewrite, varying
from firesteel.loops.ir.index import Index, Symbol, memoized
from firesteel.loops.ir.target import WORD_BYTES, Target
from firesteel.loops.lower.layout import Hint
from firesteel.loops.lower.stages import Read, Stage
from firesteel.loops.lower.terms import (
    ArgumentTerm,
    ConstantTerm,
    ContractionTerm,
    HadamardTerm,
    IndexTerm,
    RangeTerm,
    ReduceTerm,
    ScanTerm,
    Term,
)
from firesteel.loops.schedule.group import FusionGroup, Sink

RELOAD_COST, LOAD_COST = 1, 2
SPILL_COST = 4  # from this cost on, and for any gather, a later serial loop reloads a value and does not recompute it

Nest = tuple[Symbol, ...]


@dataclass
class Draft:
    """A kernel in the group's own names, whose loops are not yet in order. A pointer is a position in `buffers`."""

    loops: Sequence[Symbol]
    ordered: Sequence[Symbol]  # the nest whose variables must keep their order
    buffers: list[ir.Buffer] = field(default_factory=list)
    body: list[ir.Statement] = field(default_factory=list)


class _Placement(NamedTuple):
    nest: int | None  # the one that a term varies in
    level: int  # how many serial loops must end, one after another, before it can be computed


@dataclass
class _Scope:
    nest: int | None
    body: list[ir.Statement]
    terms: dict[Term, ir.Value] = field(default_factory=dict)
    numbered: dict[object, ir.Value] = field(default_factory=dict)  # by what their statements compute
    indirect: set[Symbol] = field(default_factory=set)


class Linearizer:
    def __init__(self, group: FusionGroup, buffer_of: Callable[[Stage], ir.Buffer], target: Target) -> None:
        self.group, self.buffer_of, self.target = group, buffer_of, target
        self.draft = Draft(group.loops, group.nests[0] if group.ordered else ())
        self.outer = self.scope = _Scope(None, self.draft.body)
        self.earlier: dict[Term, ir.Value] = {}  # what earlier serial loops computed
        self.reloaded: set[Term] = set()
        self.placements: dict[Term, _Placement] = {}
        self.reductions: list[ReduceTerm] = []
        self.pointers: dict[str, int] = {}
        self.value_count = 0

    def run(self, sinks: Sequence[Sink]) -> Draft:
        """Emit one serial loop for each level and nest that has work, and then the sinks outside all nests."""
        placed = [(self.place_sink(sink), sink) for sink in sinks]
        loops: dict[tuple[int, int], list[ReduceTerm | Sink]] = {}
        for term in self.reductions:
            loops.setdefault((self.placements[term].level - 1, term.nest), []).append(term)
        last = max([placement.level for placement, _ in placed] + [level for level, _ in loops])
        for (nest, level), sink in placed:
            if nest is not None:
                existing = min((at for at, other in loops if other == nest and at >= level), default=level)
                loops.setdefault((last if self.overwrites(sink) else existing, nest), []).append(sink)
        overwriting = {placement.nest for placement, sink in placed if self.overwrites(sink)}
        for level, nest in sorted(loops, key=lambda key: (key[0], key[1] in overwriting)):
            self.emit_loop(nest, loops[level, nest])
        self.emit_sinks([sink for placement, sink in placed if placement.nest is None])
        return self.draft

    def overwrites(self, sink: Sink) -> bool:
        """Whether it stores to an input. It must then come after every load, which may be of the old value."""
        return sink.place is not None and self.buffer_of(sink.place.stage).storage is ir.Storage.INPUT

    def emit_loop(self, nest: int, work: Sequence[ReduceTerm | Sink]) -> None:
        self.scope = scope = _Scope(nest, [])
        results: dict[Term, ir.Value] = {}
        for term in work:
            if isinstance(term, ReduceTerm):
                results[term] = self.define(scope, ir.Reduce, term.dtype, term.combine, self.value(term.args[0]))
        self.emit_sinks([each for each in work if isinstance(each, Sink)])
        self.outer.terms.update(results)
        self.outer.body.append(ir.SerialLoop(tuple(self.group.nests[nest]), tuple(scope.body)))
        self.earlier.update((term, value) for term, value in scope.terms.items() if term not in self.reloaded)
        self.scope = self.outer

    def emit_sinks(self, sinks: Sequence[Sink]) -> None:
        """Emit all their operands before the first of them."""
        done: list[ir.Statement] = []
        for place, term, combine, condition in sinks:
            if place is None:
                done.append((ir.Yield if self.group.callback else ir.Check)(self.value(term)))
            else:
                value = self.value(term.stored_as(place.dtype))
                pointer, index = self.locate(place)
                mask = None if condition is None else self.value(condition)
                done.append(ir.Store(pointer, index, value, mask, combine))
        self.scope.body += done

    def place_sink(self, sink: Sink) -> _Placement:
        nest, level = self.place_after([sink.value] if sink.place is None else [sink.value, sink.place])
        return _Placement(0 if self.group.ordered and sink is self.group.sinks[0] else nest, level)

    def place(self, term: Term) -> _Placement:
        if (known := self.placements.get(term)) is not None:
            return known
        if isinstance(term, Read) and term.inlined is not None:
            placement = self.place(term.inlined)
        elif indices := term.indices:
            operands = [self.group.indirect[symbol][0] for symbol in self.indirect_in(indices)]
            placement = self.place_after(operands, self.group.nest_of(indices))
        else:
            placement = self.place_after(term.args)
        if isinstance(term, ReduceTerm):
            placement = _Placement(None, placement.level + 1)
            self.reductions.append(term)
        elif isinstance(term, ScanTerm | HadamardTerm):
            placement = _Placement(0, placement.level)
        self.placements[term] = placement
        return placement

    def place_after(self, operands: Sequence[Term], nest: int | None = None) -> _Placement:
        level = 0
        for operand in operands:
            placement = self.place(operand)
            nest = nest if placement.nest is None else placement.nest
            level = max(level, placement.level)
        return _Placement(nest, level)

    def scope_of(self, term: Term) -> _Scope:
        return self.outer if self.place(term).nest is None else self.scope

    def indirect_in(self, indices: Indices) -> list[Symbol]:
        return [symbol for symbol in self.group.indirect if symbol in varying(indices)]

    def value(self, term: Term) -> ir.Value:
        term = _inlined(term)
        scope = self.scope_of(term)
        if term not in scope.terms:
            if term in self.earlier and self.worth_reloading(term):
                self.reloaded.add(term)
                scope.terms[term] = self.define(scope, ir.Reload, term.dtype, self.earlier[term])
            else:
                scope.terms[term] = self.compute(term, scope)
        return scope.terms[term]

    def worth_reloading(self, term: Term) -> bool:
        assert self.scope.nest is not None
        length = ix.trip_count(self.group.nests[self.scope.nest])
        if term.dtype in ir.HALVES or (isinstance(length, int) and length * WORD_BYTES > self.target.spill_bytes):
            return False
        return term in self.reloaded or self.cost(term, set()) >= SPILL_COST

    def cost(self, term: Term, seen: set[Term]) -> int:
        """Estimate what rematerializing `term` costs in the current serial loop."""
        term = _inlined(term)
        if term in seen or term in self.scope.terms or self.place(term).nest is None:
            return 0
        seen.add(term)
        if term in self.reloaded:
            return RELOAD_COST
        if isinstance(term, Read):
            return SPILL_COST if self.indirect_in(term.coordinates) else LOAD_COST
        return term.cost + sum(self.cost(arg, seen) for arg in term.args)

    def compute(self, term: Term, scope: _Scope) -> ir.Value:
        dtype = term.dtype
        match term:
            case Read():
                return self.define(scope, ir.Load, dtype, *self.locate(term), self.mask(term))
            case ConstantTerm():
                return self.define(scope, ir.Constant, dtype, term.value, key=repr(term.value))
            case ArgumentTerm():
                return self.define(scope, ir.Argument, dtype, term.name)
            case ContractionTerm():
                return self.define(scope, ir.ContractionResult, dtype, term.position)
            case Term(op="checked", args=(value, condition)):
                scope.body.append(ir.Check(self.value(condition)))
                return self.value(value)
            case IndexTerm():
                return self.define(scope, ir.IndexValue, dtype, self.index(term.index))
            case RangeTerm():
                index, low, high = term.range
                return self.define(scope, ir.InRange, dtype, self.index(index), low, high)
            case ScanTerm():
                return self.define(scope, ir.Scan, dtype, term.combine, self.value(term.args[0]))
            case HadamardTerm():
                return self.define(scope, ir.Hadamard, dtype, term.block, self.value(term.args[0]))
        if term.op == "cast" and dtype in ir.HALVES:
            wide = _inlined(term.args[0])
            if wide.op == "cast" and wide.args[0].dtype == dtype:  # widened and narrowed again
                return self.value(wide.args[0])
        return self.define(scope, ir.Apply, dtype, term.op, tuple([self.value(arg) for arg in term.args]))

    def define(
        self, scope: _Scope, kind: Callable[..., ir.Definition], dtype: torch.dtype, *fields: object, key: object = None
    ) -> ir.Value:
        """Emit a statement, unless the scope has an equal one."""
        key = (kind, dtype, key or fields)
        if key not in scope.numbered:
            scope.numbered[key] = result = ir.Value(self.value_count, dtype)
            scope.body.append(kind(result, *fields))
            self.value_count += 1
        return scope.numbered[key]

    def index(self, index: Index) -> Index:
        """Resolve an index, and emit the indirect indices that it uses."""
        for symbol in self.indirect_in((index,)):
            term = self.group.indirect[symbol][0]
            scope = self.scope_of(term)
            if symbol not in scope.indirect:
                value = self.value(term)
                scope.indirect.add(symbol)
                scope.body.append(ir.IndirectIndex(symbol, value))
        return self.group.resolve((index,))[0]

    def locate(self, read: Read) -> tuple[int, Index]:
        buffer = self.buffer_of(read.stage)
        if buffer.name not in self.pointers:
            self.pointers[buffer.name] = len(self.draft.buffers)
            self.draft.buffers.append(buffer)
        return self.pointers[buffer.name], self.index(address(self.group.resolve(read.coordinates), read.stage.strides))

    def mask(self, read: Read) -> ir.Value | None:
        result = None
        for condition in read.mask:
            value = self.value(RangeTerm(condition))
            if result is not None:
                varies = any(self.group.nest_of((each.value,)) is not None for each in read.mask)
                value = self.define(self.scope if varies else self.outer, ir.Apply, torch.bool, "and", (result, value))
            result = value
        return result


def _inlined(term: Term) -> Term:
    while isinstance(term, Read) and term.inlined is not None:
        term = term.inlined
    return term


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

    extents = [ix.extent_of(loop) for loops in (draft.loops, *nests, indirect) for loop in loops]
    indices = (*extents, *(epilogue.sizes if epilogue else ()), *addresses, *others, *bounds)
    found = [each for index in indices for each in sorted(ix.symbols_of(index), key=str) if each.extent is None]
    scalars = {old: Symbol(f"n{n}", low=old.low) for n, old in enumerate(dict.fromkeys(found))}
    values: dict[Symbol, Index] = dict(scalars)  # what each of the draft's symbols becomes

    def coalesce(loops: Sequence[Symbol], letter: str, first: int = 0) -> Nest:
        runs = _runs(tuple(loops), addresses + others)
        new = tuple(Symbol(f"{letter}{n}", ix.substitute(extent, scalars)) for n, (_, extent) in enumerate(runs, first))
        values.update(dict.fromkeys(loops, 0))
        values.update({last: symbol for (last, _), symbol in zip(runs, new, strict=True)})
        return new

    if epilogue is None:
        loops = coalesce(_by_stride(draft.loops, addresses, hint), "i")
    else:
        loops = tuple(Symbol(f"i{axis}", ix.substitute(size, scalars)) for axis, size in enumerate(epilogue.sizes))
        axes = {axis: loop for axis, loop in zip(axes_of(epilogue.sizes), loops) if isinstance(axis, Symbol)}
        values.update({loop: ix.substitute(value, scalars | axes) for loop, value in epilogue.bindings})
    new_nests: dict[Nest, Nest] = {}
    for nest in nests:
        ranked = nest if nest == tuple(draft.ordered) else _by_stride(nest, addresses, hint)
        new_nests[nest] = coalesce(ranked, "j", sum(map(len, new_nests.values())))
    new_indirect = {old: Symbol(f"k{n}", ix.substitute(ix.extent_of(old), scalars)) for n, old in enumerate(indirect)}
    pairs = tuple((values | new_indirect).items())
    offsets = [_offset([each.index for each in accesses if each.pointer == n]) for n in range(len(draft.buffers))]
    arguments = dict.fromkeys(each.name for each in flat if isinstance(each, ir.Argument))
    floats = {name: f"f{n}" for n, name in enumerate(arguments)}

    def renamed(index: Index) -> Index:
        return rewrite((index,), pairs)[0]

    def rename(statement: ir.Statement) -> ir.Statement:
        match statement:
            case ir.Load() | ir.Store():
                return replace(statement, index=renamed(statement.index - offsets[statement.pointer]))
            case ir.IndexValue(result, index):
                return ir.IndexValue(result, renamed(index))
            case ir.InRange(result, index, low, high):
                return ir.InRange(result, renamed(index), low and renamed(low), high and renamed(high))
            case ir.IndirectIndex(symbol, value):
                return ir.IndirectIndex(new_indirect[symbol], value)
            case ir.Argument(result, name):
                return ir.Argument(result, floats[name])
            case ir.SerialLoop(nest, body):
                return ir.SerialLoop(new_nests[nest], tuple(map(rename, body)))
        return statement

    written = {access.pointer for access in accesses if isinstance(access, ir.Store)}
    kernel = ir.Kernel(
        tuple(ir.Parameter(buffer.dtype, n in written) for n, buffer in enumerate(draft.buffers)),
        (*[ir.Scalar(new.name, int) for new in scalars.values()], *[ir.Scalar(new, float) for new in floats.values()]),
        loops,
        tuple(map(rename, draft.body)),
    )
    return CanonicalKernel(kernel, offsets, (*[old.name for old in scalars], *floats))


def _by_stride(loops: Sequence[Symbol], addresses: Indices, hint: Hint) -> Sequence[Symbol]:
    """Rank each loop by its stride in the access with the most loops that it moves. Stores go before loads."""
    if len(loops) < 2:
        return loops
    widest = sorted(addresses, key=lambda index: -len(varying((index,))))

    def stride(loop: Symbol) -> float:
        steps = (ix.stride_along(index, loop) for index in widest)
        return next((abs(hint(step)) for step in steps if step and not varying((step,))), math.inf)

    return sorted(loops, key=lambda loop: -stride(loop))


@memoized
def _runs(loops: Nest, indices: Indices) -> tuple[tuple[Symbol, Index], ...]:
    """Find the runs of loops that step through every index as one loop would: the last of each, and its extent."""
    runs: list[tuple[Symbol, Index]] = []
    for loop in loops:
        extent = ix.extent_of(loop)
        strides = ((ix.stride_along(index, runs[-1][0]), ix.stride_along(index, loop)) for index in indices)
        if runs and all(low is not None and high == low * extent for high, low in strides):
            extent = extent * runs.pop()[1]
        runs.append((loop, extent))
    return tuple(runs)


def _offset(indices: Sequence[Index]) -> int:
    """The constant that all the addresses of a pointer share."""
    return max(0, min(index if isinstance(index, int) else dict(ix.terms_of(index)).get((), 0) for index in indices))
