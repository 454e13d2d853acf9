"""Tensors before fusion: stages that say how to compute each element, and views of them.

Whether a stage is ever stored, and in which kernel it is computed, is for fusion to decide.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from firesteel.loops import ir
from firesteel.loops.ir.axes import Indices, address, axes_of, bindings, digits, in_bounds, reshaped, rewrite
from firesteel.loops.ir.index import Index, Symbol, product
from firesteel.loops.lower.terms import ConstantTerm, IndexTerm, Mask, Term, constant, from_index, never, widened
from firesteel.support.lines import Stack
from firesteel.support.records import record

NEAR = 8  # how many of a stage's `ancestors` heuristics look at


class NodeOrigin(NamedTuple):
    """The node of the graph that a stage comes from."""

    number: int = -1
    operator: str = ""
    stack: Stack = ()


@dataclass(eq=False, repr=False)
class Stage:
    """An array. Its strides are a preference until something that reads its memory pins them."""

    sizes: Indices
    dtype: torch.dtype
    strides: Indices
    origin: NodeOrigin = NodeOrigin()
    pinned: bool = False
    innermost: int | None = None  # an axis that has stride 1 in any layout, because a contraction writes along it
    position: int = -1  # in program order
    output: tuple[Indices, Indices] | None = None  # the sizes and strides of the graph's output whose memory it fills

    @property
    def memory(self) -> StridedView:
        """All of it, under the strides that it has now."""
        return StridedView(self, self.sizes, self.strides)


@dataclass(eq=False, repr=False, kw_only=True)
class BufferStage(Stage):
    """Memory that is there already: an input, a constant, or what ATen returned."""

    buffer: ir.Buffer


@dataclass(eq=False, repr=False, kw_only=True)
class Computed(Stage):
    """Each element is `body` at `axes_of(sizes)`. Or, and in preference when stored, it is `base` after `writes`."""

    body: Term | None = None
    base: Lazy | None = None
    writes: tuple[StageWrite, ...] = ()
    undefined: bool = False  # any values will do, so it takes no kernel to store it
    depth: int = 0  # of the body
    own_cost: int = 0  # of the body
    cost: int | None = None  # of rematerializing an element from buffers alone; None if that is not cheap
    loads: int = 0  # from those buffers
    per_row: bool = False  # a reduction, or computed from one that has as many elements


@dataclass(eq=False, repr=False, kw_only=True)
class Assertion(Stage):
    """A condition on every element. It stands apart from what it protects, so it survives dead-code elimination."""

    condition: Term


class Callback(NamedTuple):
    """A function that a contraction applies to its intermediates: `value`, over `axes_of(sizes)`.

    Each of `arguments` has the elements that the contraction passes at that position, and is read only at the same
    point. So such a read needs no memory. Whatever fusion does not inline is computed from the stage itself.
    """

    sizes: Indices
    value: Term
    arguments: tuple[Stage, ...] = ()


@dataclass(eq=False, repr=False, kw_only=True)
class ContractionStage(Stage):
    """A contraction and, unless `innermost` is None, its main result. Its other results are `extras`."""

    contraction: ir.Contraction
    operands: tuple[StridedView | None, ...]
    extras: tuple[Stage, ...]
    callbacks: tuple[Callback, ...] = ()


@dataclass(eq=False, repr=False)
class HostCall:
    """An `ir.Call` with a `StridedView` for each tensor argument, and a `BufferStage` for each tensor result."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Any
    measures: tuple[tuple[str, BufferStage, int], ...] = ()
    origin: NodeOrigin = NodeOrigin()
    position: int = -1


@dataclass(eq=False, repr=False)
class Expansion:
    """Steps that were scheduled by themselves, for a region or a call, and the memory that each parameter stands for.

    They fill the plain stages that follow this event, and only read the others.
    """

    steps: Sequence[ir.ProgramStep]
    arguments: Mapping[str, StridedView]  # by the name of the parameter's buffer
    initial: Mapping[Stage, Stage]  # for each value that a loop starts from, the result whose memory it lies in
    exposed: Collection[str]  # the parameters that the host reads
    origin: NodeOrigin = NodeOrigin()
    position: int = -1


@record(slots=True)
class StridedView:
    """A view of a stage's memory."""

    stage: Stage
    sizes: Indices
    strides: Indices
    offset: Index = 0


Event = Stage | HostCall | Expansion


class Indirect(NamedTuple):
    """A coordinate that is data. One that is out of range stands for 0, so it needs an assertion too."""

    value: Term
    extent: Index


Point = Sequence[Index | Indirect]


class Read(Term):
    """An element of a stage. Its `args` are the values of the indirect `symbols` that its coordinates use.

    Where the mask is false the coordinates may be out of bounds, and the value is of no use.
    """

    __slots__ = ("coordinates", "depth", "inlined", "mask", "stage", "symbols")

    def __init__(self, stage: Stage, coordinates: Indices, mask: Mask = (), indirect: Mapping[Symbol, Term] = {}):
        indices = (*coordinates, *(condition.value for condition in mask)) if mask else coordinates
        super().__init__("read", stage.dtype, tuple(indirect.values()), indices)
        self.stage, self.coordinates, self.mask = stage, coordinates, mask
        self.symbols = tuple(indirect)
        self.depth = 0  # in a kernel: how far from a store
        self.inlined: Term | None = None  # in a kernel: what fusion put in its place


class StageWrite(NamedTuple):
    """At each point of `axes_of(sizes)`, `value` goes to the element of the stage that `place` names.

    Only points that differ in the `ordered` axes may write one element.
    """

    sizes: Indices
    place: Read
    value: Term
    ordered: tuple[int, ...] = ()
    combine: ir.Combine | None = None
    only_where: Term | None = None
    also: tuple[tuple[Read, Term], ...] = ()  # places in later stages that the same kernel fills, with their values

    @staticmethod
    def copying(value: Lazy, region: Lazy) -> StageWrite:
        point = axes_of(value.sizes)
        return StageWrite(value.sizes, region.place(point), value.at(point))

    def through(self, region: Lazy) -> StageWrite:
        """Redirect a write to a copy of `region` into the region itself."""
        place = self.place
        coordinates = rewrite(region.coordinates, bindings(axes_of(region.sizes), place.coordinates))
        return self._replace(place=Read(region.stage, coordinates, (), dict(zip(place.symbols, place.args))))


@record(slots=True, eq=False)
class Lazy:
    """A tensor as rules see it: a view of a stage, whose `coordinates` are in terms of `axes_of(sizes)`."""

    stage: Stage
    sizes: Indices
    coordinates: Indices = field(repr=False)

    @staticmethod
    def of(stage: Stage) -> Lazy:
        return Lazy(stage, stage.sizes, axes_of(stage.sizes))

    @property
    def dtype(self) -> torch.dtype:
        return self.stage.dtype

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def whole(self) -> bool:
        return self.sizes == self.stage.sizes and self.coordinates == axes_of(self.sizes)

    @property
    def is_opaque(self) -> bool:
        """Whether only ATen can read it, because of its dtype, layout or device."""
        return isinstance(self.stage, BufferStage) and self.stage.buffer.strides is None

    def place(self, point: Point, mask: Mask = ()) -> Read:
        """Name the element at `point`, to read or to write it."""
        indirect: dict[Symbol, Term] = {}
        values: list[Index] = []
        for each in point:
            if not isinstance(each, Indirect):
                values.append(each)
            elif (known := each.value.as_index()) is not None and in_bounds((known,), (each.extent,)):
                values.append(known)
            else:
                values.append(symbol := Symbol(f"x{len(indirect)}", each.extent))
                indirect[symbol] = each.value.to(torch.int64)
        return Read(self.stage, self._locate(tuple(values)), mask, indirect)

    def at(self, point: Point, mask: Mask = ()) -> Term:
        """The value at `point`, widened if it is a 16-bit float."""
        if 0 in self.sizes or never(mask):
            return constant(0, widened(self.dtype))
        read = self.place(point, mask)
        body = self.stage.body if isinstance(self.stage, Computed) else None
        if isinstance(body, ConstantTerm):
            return body
        if isinstance(body, IndexTerm) and not read.args:
            return from_index(rewrite(body.indices, bindings(axes_of(self.stage.sizes), read.coordinates))[0])
        return read.stored_as(widened(self.dtype))

    def view(self, sizes: Sequence[Index], locate: Callable[[Indices], Sequence[Index]]) -> Lazy:
        """`locate` takes a point of the view to a point of this tensor."""
        sizes = tuple(sizes)
        return Lazy(self.stage, sizes, self._locate(tuple(locate(axes_of(sizes)))))

    def reshape(self, sizes: Sequence[Index]) -> Lazy:
        new = tuple(sizes)
        if new == self.sizes:
            return self
        if 0 in new:
            return Lazy(self.stage, new, self.coordinates)
        return self.view(new, lambda point: reshaped(point, new, self.sizes))

    def flatten(self) -> Lazy:
        return self.reshape([product(self.sizes)])

    def expand(self, sizes: Sequence[Index]) -> Lazy:
        if tuple(sizes) == self.sizes:
            return self
        return self.view(sizes, lambda point: point[len(point) - self.rank :])

    def permute(self, order: Sequence[int]) -> Lazy:
        back = sorted(range(self.rank), key=order.__getitem__)
        return self.view([self.sizes[axis] for axis in order], lambda point: [point[axis] for axis in back])

    def merged(self, axis: int) -> tuple[Index, Index] | None:
        """The sizes of two axes of the stage that `axis` runs through, if no one stride can."""
        loop = axes_of(self.sizes)[axis]
        found = digits((address(self.coordinates, self.stage.strides),))
        return next(((high, low) for each, high, low in found if each == loop), None)

    def _locate(self, point: Indices) -> Indices:
        axes = axes_of(self.sizes)
        return self.coordinates if point == axes else rewrite(self.coordinates, bindings(axes, point))


def subterms(root: Term) -> Iterator[Term]:
    """Yield each term under `root` once, in preorder."""
    seen: set[Term] = set()
    waiting = [root]
    while waiting:
        term = waiting.pop()
        if term not in seen:
            seen.add(term)
            yield term
            waiting += reversed(term.args)


def reads_in(root: Term) -> list[Read]:
    return [term for term in subterms(root) if isinstance(term, Read)]


def indices_in(root: Term) -> Indices:
    """All the indices that the value of a term varies with."""
    return tuple(index for term in subterms(root) for index in term.indices)


def ancestors(stage: Stage, limit: int = 64) -> set[Stage]:
    """The nearest stages that inlining could make a kernel for `stage` read, and the stage itself."""
    found = {stage}
    waiting = [stage]
    while waiting and len(found) < limit:
        each = waiting.pop(0)
        if isinstance(each, Computed) and each.body is not None:
            new = [read.stage for read in reads_in(each.body) if read.stage not in found]
            found.update(new)
            waiting += new
    return found
