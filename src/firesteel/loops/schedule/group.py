"""A kernel while fusion builds it: its loops, its stores, and the stages that have been inlined so far."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from firesteel.loops import ir
from firesteel.loops.ir import axes
from firesteel.loops.ir.axes import Bindings, Indices, axes_of, bindings, loops_in, rewrite, varying
from firesteel.loops.ir.index import Index, Symbol, extent_of, product, stride_along
from firesteel.loops.lower import terms
from firesteel.loops.lower.stages import Callback, ContractionStage, NodeOrigin, Read, Stage, indices_in
from firesteel.loops.lower.terms import (
    ConstantTerm,
    HadamardTerm,
    IndexTerm,
    Mask,
    RangeTerm,
    ReduceTerm,
    ScanTerm,
    Term,
)

Use: TypeAlias = tuple["FusionGroup", Read]
Adopted: TypeAlias = dict[Term, Term]  # from the terms of a stage to those of the kernel


class Sink(NamedTuple):
    """A store, or with no place a check, or what a callback yields."""

    place: Read | None
    value: Term
    combine: ir.Combine | None = None
    only_where: Term | None = None


class FusionGroup:
    """Its terms are in its own loop variables. A loop may be split later; `resolve` brings indices up to date.

    `loops` are parallel, and each of `nests` has the variables of one or more serial loops. Until the group is
    `divided`, any of `loops` may yet move to a nest.
    """

    def __init__(self, sizes: Indices, position: int, origin: NodeOrigin, uses: dict[Stage, list[Use]]) -> None:
        self.sizes = sizes
        self.point = axes_of(sizes, "i")
        self.loops = loops_in(self.point)
        self.nests: list[list[Symbol]] = []
        self.position = position
        self.origins = {origin: None}
        self.sinks: list[Sink] = []
        self.indirect: dict[Symbol, tuple[Term, Indices]] = {}  # the value, and the indices that it varies with
        self.divided = False
        self.ordered = False  # its stores belong to its first nest, whose iterations take effect in order
        self.block = 1  # divides the extent of the last loop of its first nest, however that is split
        self.hosts = True  # it may store the values that it needs, for later kernels
        self.can_fail = False  # it computes a checked term
        self.contraction: ContractionStage | None = None  # whose epilogue or callback it is
        self.callback: Callback | None = None
        self.size = 0  # in terms
        self._uses = uses
        self._splits: Bindings = ()
        self._terms: dict[object, Term] = {}  # these three intern what the group holds, for CSE
        self._reads: dict[object, Read] = {}
        self._symbols: dict[object, Symbol] = {}
        self._loop_count = len(sizes)

    def resolve(self, indices: Indices) -> Indices:
        return rewrite(indices, self._splits) if self._splits else indices

    def loops_of(self, indices: Indices) -> frozenset[Symbol]:
        """The loops that `indices` vary with, directly or through an indirect index."""
        symbols = varying(self.resolve(indices))
        for symbol in symbols.intersection(self.indirect) if self.indirect else ():
            symbols = symbols - {symbol} | self.loops_of(self.indirect[symbol][1])
        return symbols

    def nest_of(self, indices: Indices) -> int | None:
        loops = self.loops_of(indices) if self.nests else ()
        return next((number for number, nest in enumerate(self.nests) if any(loop in loops for loop in nest)), None)

    def loops_around(self, indices: Indices) -> list[Symbol]:
        """The loops in whose every iteration something that varies with `indices` is computed."""
        nest = self.nest_of(indices)
        return self.loops if nest is None else self.loops + self.nests[nest]

    def innermost(self, place: Read | None) -> Symbol | None:
        """The loop along which an access is contiguous."""
        if place is None:
            return None
        index = axes.address(self.resolve(place.coordinates), place.stage.strides)
        return next((loop for loop in varying((index,)) if stride_along(index, loop) == 1), None)

    def visits_once(self, read: Read, loops: Sequence[Symbol]) -> bool:
        """Whether the iterations of `loops` and the elements of the stage match one to one."""
        coordinates = self.resolve(read.coordinates)
        matches = varying(coordinates) == frozenset(loops)
        return matches and not read.mask and axes.inverse(coordinates, read.stage.sizes) is not None

    def divide(self, outer: frozenset[Symbol]) -> None:
        """Keep the `outer` loops parallel, and make a nest of the others."""
        if inner := [loop for loop in self.loops if loop not in outer]:
            self.nests.append(inner)
        self.loops = [loop for loop in self.loops if loop in outer]
        self.divided = True

    def split(self, loops: list[Symbol], loop: Symbol, high_extent: Index, low_extent: Index) -> Symbol:
        """Replace one of `loops` by two, and return the inner one."""
        high, low = self._new_loop(high_extent), self._new_loop(low_extent)
        loops[loops.index(loop) : loops.index(loop) + 1] = high, low
        new = ((loop, high * low_extent + low),)
        self._splits = (*[(old, rewrite((value,), new)[0]) for old, value in self._splits], *new)
        return low

    def adopt(self, term: Term, sizes: Indices, point: Indices, mask: Mask = (), depth: int = 0) -> Term:
        """Instantiate a term over `axes_of(sizes)` at `point` of this kernel, and record the stages that it reads."""
        return self._adopt(term, bindings(axes_of(sizes), point), mask, depth, {})

    def adopt_place(self, place: Read, sizes: Indices) -> Read:
        return Read(place.stage, *self._locate(place, bindings(axes_of(sizes), self.point), (), 0, {}))

    def _adopt(self, term: Term, values: Bindings, mask: Mask, depth: int, done: Adopted) -> Term:
        if term in done:
            return done[term]
        adopt = lambda operand: self._adopt(operand, values, mask, depth, done)
        if isinstance(term, Read):
            result = self._read(term.stage, *self._locate(term, values, mask, depth, done), depth)
        elif isinstance(term, IndexTerm):
            result = terms.from_index(self._substitute(term.indices, values)[0])
        elif isinstance(term, RangeTerm):
            result = terms.holds(self._mask((term.range,), values))
        elif isinstance(term, ReduceTerm):
            nest, steps = self._nest_for(term.over)
            operand = self._adopt(term.args[0], values + bindings(axes_of(term.over, "r"), steps), mask, depth, {})
            result = ReduceTerm(term.combine, operand, term.over, nest)
        elif isinstance(term, HadamardTerm):
            self.block = term.block
            operand = adopt(term.args[0])
            result = self._terms.setdefault((term.op, operand), HadamardTerm(term.block, operand))
        elif not term.args:
            result = term
        elif term.op == "where" and isinstance(test := adopt(term.args[0]), ConstantTerm):
            result = adopt(term.args[1 if test.value else 2])
        else:
            self.can_fail |= term.op == "checked"
            result = self._intern(term, tuple(map(adopt, term.args)))
        done[term] = result
        return result

    def _intern(self, like: Term, args: tuple[Term, ...]) -> Term:
        combine = like.combine if isinstance(like, ScanTerm) else None
        key = like.op, like.dtype, args, combine
        if key not in self._terms:
            self._terms[key] = ScanTerm(combine, *args) if combine else Term(like.op, like.dtype, args)
            self.size += 1
        return self._terms[key]

    def _locate(self, read: Read, values: Bindings, mask: Mask, depth: int, done: Adopted) -> tuple[Indices, Mask]:
        mask = tuple(dict.fromkeys(mask + self._mask(read.mask, values))) if read.mask else mask
        found = [self._adopt(arg, values, mask, depth, done) for arg in read.args]
        indirect = tuple((symbol, self._indirect(value, symbol.extent)) for symbol, value in zip(read.symbols, found))
        return self._substitute(read.coordinates, values + indirect), mask

    def _indirect(self, value: Term, extent: Index | None) -> Symbol:
        if (value, extent) not in self._symbols:
            symbol = self._symbols[value, extent] = Symbol(f"k{len(self.indirect)}", extent)
            self.indirect[symbol] = value, indices_in(value)
        return self._symbols[value, extent]

    def _read(self, stage: Stage, coordinates: Indices, mask: Mask, depth: int) -> Term:
        if mask and terms.never(mask):
            return terms.constant(0, torch.uint8).stored_as(stage.dtype)
        if mask and axes.in_bounds(coordinates, stage.sizes):
            mask = ()
        read = self._reads.get((stage, coordinates, mask))
        if read is None:
            read = self._reads[stage, coordinates, mask] = Read(stage, coordinates, mask)
            self._uses.setdefault(stage, []).append((self, read))
        read.depth = max(read.depth, depth)
        return read

    def _mask(self, mask: Mask, values: Bindings) -> Mask:
        return terms.mask_of(*[(self._substitute((index,), values)[0], low, high) for index, low, high in mask])

    def _substitute(self, indices: Indices, values: Bindings) -> Indices:
        """Also split any loop that `//` or `%` takes apart, so that indices stay affine."""
        indices = self.resolve(rewrite(indices, values))
        while self.contraction is None and (split := self._splittable(indices)):
            self.split(*split)
            indices = self.resolve(indices)
        return indices

    def _splittable(self, indices: Indices) -> tuple[list[Symbol], Symbol, Index, Index] | None:
        cuts = ((loops, *cut) for cut in axes.digits(indices) for loops in (self.loops, *self.nests) if cut[0] in loops)
        return next((cut for cut in cuts if cut[3] % self.block == 0 or cut[1] != self.nests[0][-1]), None)

    def _new_loop(self, extent: Index) -> Symbol:
        self._loop_count += 1
        return Symbol(f"i{self._loop_count - 1}", extent)

    def _nest_for(self, sizes: Indices) -> tuple[int, Indices]:
        """Reuse a nest where possible, since only then can one serial loop reload what another computed."""
        for number, nest in enumerate(self.nests):
            extents = tuple(map(extent_of, nest))
            if product(extents) == product(sizes) and 0 not in sizes:
                steps = axes.reshaped(tuple(nest), extents, sizes)
                if not any(axes.operations_in(step) for step in steps):
                    return number, steps
        steps = tuple(0 if size == 1 else self._new_loop(size) for size in sizes)
        self.nests.append(loops_in(steps))
        return len(self.nests) - 1, steps
