"""A kernel while fusion builds it: loops, stores, and the stages that have been inlined so far."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from firesteel.loops import ir
from firesteel.loops.ir.index import Index, Symbol, extent_of, product
from firesteel.loops.lower.axes import (
    Bindings,
    Indices,
    axes_of,
    bindings,
    digits,
    in_bounds,
    inverse,
    loops_in,
    operations_in,
    reshaped,
    rewrite,
    varying,
)
from firesteel.loops.lower.lazy import ContractionStage, Origin, Read, Stage, indices_in
from firesteel.loops.lower.terms import Mask, Term, constant, holds, mask_of, never, position, where


class Effect(NamedTuple):
    """A store, or with no place a check."""

    place: Read | None
    value: Term
    combine: ir.Combine | None = None
    only_where: Term | None = None


class Group:
    """Its terms are in its own loop variables. A loop may be split later; `resolve` brings indices up to date.

    Until it is `divided`, any of `loops` may yet move to a nest: the loops of one or more passes.
    """

    def __init__(self, sizes: Indices, position: int, origin: Origin, uses: dict[Stage, list[tuple[Group, Read]]]):
        self.sizes = sizes
        self.point = axes_of(sizes, "i")
        self.loops = loops_in(self.point)
        self.nests: list[list[Symbol]] = []
        self.position = position
        self.origins = {origin: None}
        self.effects: list[Effect] = []
        self.lookups: dict[Symbol, tuple[Term, Indices]] = {}  # the value, and the indices that it follows from
        self.divided = False
        self.ordered = False  # its stores belong to its first nest, whose points take effect in order
        self.hosts = True  # it may store the values that it needs for later kernels
        self.contraction: ContractionStage | None = None
        self.size = 0  # in terms
        self._uses = uses
        self._splits: Bindings = ()
        self._interned: dict[Any, Any] = {}
        self._names = len(sizes)

    def resolve(self, indices: Indices) -> Indices:
        return rewrite(indices, self._splits) if self._splits else indices

    def loops_of(self, indices: Indices) -> frozenset[Symbol]:
        symbols = varying(self.resolve(indices))
        for lookup in symbols.intersection(self.lookups) if self.lookups else ():
            symbols = symbols - {lookup} | self.loops_of(self.lookups[lookup][1])
        return symbols

    def nest_of(self, indices: Indices) -> int | None:
        loops = self.loops_of(indices) if self.nests else ()
        return next((number for number, nest in enumerate(self.nests) if any(loop in loops for loop in nest)), None)

    def loops_around(self, indices: Indices) -> list[Symbol]:
        """The loops at whose every point something that depends on `indices` is computed."""
        nest = self.nest_of(indices)
        return self.loops if nest is None else self.loops + self.nests[nest]

    def visits_once(self, read: Read, loops: Sequence[Symbol]) -> bool:
        """Whether `loops` and the elements of the stage match one to one."""
        coordinates = self.resolve(read.coordinates)
        matches = varying(coordinates) == frozenset(loops)
        return matches and not read.mask and inverse(coordinates, read.stage.sizes) is not None

    def divide(self, outer: frozenset[Symbol]) -> None:
        if inner := [loop for loop in self.loops if loop not in outer]:
            self.nests.append(inner)
        self.loops, self.divided = [loop for loop in self.loops if loop in outer], True

    def adopt(self, term: Term, sizes: Indices, point: Indices, mask: Mask = (), depth: int = 0) -> Term:
        """A term over `axes_of(sizes)`, at `point` of this kernel."""
        return self._adopt(term, bindings(axes_of(sizes), point), mask, depth, {})

    def adopt_place(self, place: Read, sizes: Indices) -> Read:
        return Read(place.stage, *self._locate(place, bindings(axes_of(sizes), self.point), (), 0, {}))

    def _adopt(self, term: Term, values: Bindings, mask: Mask, depth: int, done: dict[Term, Term]) -> Term:
        if term in done:
            return done[term]
        if isinstance(term, Read):
            result = self._read(term.stage, *self._locate(term, values, mask, depth, done), depth)
        elif term.op == "position":
            result = position(self._place((term.detail,), values)[0])
        elif term.op == "within":
            result = holds(self._mask((term.detail,), values))
        elif term.op == "reduce":
            combine, over = term.detail
            nest, steps = self._nest_for(over)
            operand = self._adopt(term.args[0], values + bindings(axes_of(over, "r"), steps), mask, depth, {})
            result = Term("reduce", term.dtype, (operand,), (combine, nest))
        elif term.op == "where" and (known := self._adopt(term.args[0], values, mask, depth, done)).op == "constant":
            result = self._adopt(term.args[1 if known.detail else 2], values, mask, depth, done)
        elif term.args:
            args = tuple([self._adopt(arg, values, mask, depth, done) for arg in term.args])
            key = (term.op, term.dtype, args, term.detail)
            if key not in self._interned:
                self._interned[key] = where(*args) if term.op == "where" else Term(*key)
                self.size += 1
            result = self._interned[key]
        else:
            result = term
        done[term] = result
        return result

    def _locate(
        self, read: Read, values: Bindings, mask: Mask, depth: int, done: dict[Term, Term]
    ) -> tuple[Indices, Mask]:
        mask = tuple(dict.fromkeys(mask + self._mask(read.mask, values))) if read.mask else mask
        found = [self._adopt(arg, values, mask, depth, done) for arg in read.args]
        lookups = tuple((symbol, self._lookup(symbol, value)) for symbol, value in zip(read.detail, found, strict=True))
        coordinates = self._place(read.coordinates, values + lookups)
        return coordinates, mask

    def _lookup(self, local: Symbol, value: Term) -> Symbol:
        key = (value, local.extent)
        if key not in self._interned:
            symbol = self._interned[key] = Symbol(f"k{len(self.lookups)}", local.extent)
            self.lookups[symbol] = value, tuple(indices_in(value))
        return self._interned[key]

    def _read(self, stage: Stage, coordinates: Indices, mask: Mask, depth: int) -> Term:
        if mask and never(mask):
            return constant(0, torch.uint8).stored_as(stage.dtype)
        if mask and in_bounds(coordinates, stage.sizes):
            mask = ()
        read = self._interned.get((stage, coordinates, mask))
        if read is None:
            read = self._interned[stage, coordinates, mask] = Read(stage, coordinates, mask)
            self._uses.setdefault(stage, []).append((self, read))
        read.depth = max(read.depth, depth)
        return read

    def _mask(self, mask: Mask, values: Bindings) -> Mask:
        return mask_of(*[(self._place((index,), values)[0], low, high) for index, low, high in mask])

    def _place(self, indices: Indices, values: Bindings) -> Indices:
        """Substitutes, and splits any loop that is taken apart by `//` or `%`, so that indices stay linear."""
        indices = self.resolve(rewrite(indices, values))
        while self.contraction is None and (split := self._splittable(indices)):
            self.split(*split)
            indices = self.resolve(indices)
        return indices

    def split(self, loops: list[Symbol], loop: Symbol, high_extent: Index, low_extent: Index) -> Symbol:
        """Replaces one of `loops` by two, and gives the inner one."""
        high, low = self._new_loop(high_extent), self._new_loop(low_extent)
        loops[loops.index(loop) : loops.index(loop) + 1] = high, low
        new = ((loop, high * low_extent + low),)
        self._splits = (*[(old, rewrite((value,), new)[0]) for old, value in self._splits], *new)
        return low

    def _splittable(self, indices: Indices) -> tuple[list[Symbol], Symbol, Index, Index] | None:
        for loop, high, low in digits(indices):
            for loops in (self.loops, *self.nests):
                if loop in loops:
                    return loops, loop, high, low
        return None

    def _new_loop(self, extent: Index) -> Symbol:
        self._names += 1
        return Symbol(f"i{self._names - 1}", extent)

    def _nest_for(self, sizes: Indices) -> tuple[int, Indices]:
        """Passes share a nest where they can, since only then can one recall what another computed."""
        for number, nest in enumerate(self.nests):
            extents = tuple(map(extent_of, nest))
            if product(extents) == product(sizes) and 0 not in sizes:
                steps = reshaped(tuple(nest), extents, sizes)
                if not any(operations_in(step) for step in steps):
                    return number, steps
        steps = tuple(0 if size == 1 else self._new_loop(size) for size in sizes)
        self.nests.append(loops_in(steps))
        return len(self.nests) - 1, steps
