"""What lowering rules build stages with."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from firesteel.loops import ir
from firesteel.loops.ir.index import Index, at_most, product
from firesteel.loops.ir.target import Target
from firesteel.loops.lower import layout
from firesteel.loops.lower.axes import Indices, axes_of, dense, varying
from firesteel.loops.lower.constants import rearranged
from firesteel.loops.lower.lazy import (
    Assertion,
    Computed,
    ContractionStage,
    HostCall,
    Lazy,
    Origin,
    Read,
    Source,
    Stage,
    Strided,
    Write,
    ancestors,
    reads_in,
    subterms,
)
from firesteel.loops.lower.rules import RULES, Unsupported, require
from firesteel.loops.lower.symbols import Symbols
from firesteel.loops.lower.terms import Term, combining

CHEAP = 12  # the cost up to which an element is computed again wherever it is needed

Event = TypeVar("Event", bound=Stage | HostCall)
Body = Callable[[Indices], Term]


class Context:
    """`sizes`, `dtype` and `node` are those of the operator that is being lowered, or of its first result."""

    def __init__(self, target: Target, trades_exactness: bool) -> None:
        self.target, self.trades_exactness = target, trades_exactness
        self.symbols = Symbols()
        self.hint = self.symbols.hint
        self.events: list[Stage | HostCall] = []
        self.values: dict[torch.fx.Node, Any] = {}
        self.constants: dict[str, torch.Tensor] = {}
        self.node: torch.fx.Node
        self.origin = Origin()
        self.sizes: Indices = ()
        self.dtype = torch.float32

    def add(self, event: Event) -> Event:
        event.position, event.origin = len(self.events), self.origin
        self.events.append(event)
        return event

    def emit(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """Lower another operator as a part of this one."""
        return RULES[operator](self, *args, **kwargs)

    def map(self, sizes: Sequence[Index], body: Body, dtype: torch.dtype | None = None) -> Lazy:
        """The tensor whose element at each point is `body(point)`."""
        sizes = tuple(sizes)
        term = body(axes_of(sizes))
        return Lazy.of(self.add(self.computed(sizes, term.stored_as(dtype or term.dtype))))

    def computed(self, sizes: Indices, body: Term) -> Computed:
        terms = list(subterms(body))
        reads = [term for term in terms if isinstance(term, Read)]
        stage = Computed(sizes, body.dtype, layout.preferred(sizes, reads, self.hint), body=body)
        stage.depth, stage.own_cost = min(len(terms), 8), sum(term.cost for term in terms)
        cost = stage.own_cost
        for read in reads:
            operand = read.stage
            if isinstance(operand, Computed) and operand.cost is not None:
                cost, stage.loads = cost + operand.cost - 1, stage.loads + operand.loads
            else:
                stage.loads += 1 if isinstance(operand, Source) and not read.args else 2
            if isinstance(operand, Computed) and operand.per_row:
                stage.per_row |= varying(read.coordinates) == varying(axes_of(sizes))
        stage.per_row |= body.op == "reduce"
        stage.cost = cost if cost <= CHEAP and stage.loads <= 1 and not stage.per_row else None
        return stage

    def broadcast(self, tensors: Sequence[Lazy]) -> Indices:
        sizes: list[Index] = [1] * max((tensor.rank for tensor in tensors), default=0)
        for tensor in tensors:
            for axis, size in enumerate(tensor.sizes, len(sizes) - tensor.rank):
                if sizes[axis] == 1:
                    sizes[axis] = size
                elif size not in (1, sizes[axis]):  # equal by a guard, if tracing could add one
                    require(not self.symbols.data_dependent([size, sizes[axis]]))
        return tuple(sizes)

    def pointwise(self, function: Callable[..., Term], *operands: Any, dtype: torch.dtype | None = None) -> Lazy:
        """Calls `function` with an element of each tensor among `operands`, and with the others as they are."""
        sizes, term = self._elementwise(function, operands)
        return self.map(sizes, lambda _: term, dtype)

    def check(self, condition: Callable[..., Term], *operands: Any) -> None:
        """The call fails unless `condition`, taken as in `pointwise`, holds everywhere."""
        sizes, term = self._elementwise(condition, operands)
        if term.op != "constant" or not term.detail:
            self.add(Assertion(sizes, torch.bool, dense(sizes), condition=term))

    def _elementwise(self, function: Callable[..., Term], operands: Sequence[Any]) -> tuple[Indices, Term]:
        sizes = self.broadcast([operand for operand in operands if isinstance(operand, Lazy)])
        point = axes_of(sizes)
        elements = [each.at(point[len(point) - each.rank :]) if isinstance(each, Lazy) else each for each in operands]
        return sizes, function(*elements)

    def cast(self, tensor: Lazy, dtype: torch.dtype) -> Lazy:
        return tensor if tensor.dtype == dtype else self.map(tensor.sizes, tensor.at, dtype)

    def fold(
        self, combine: str, sizes: Sequence[Index], over: Sequence[Index], body: Callable[[Indices, Indices], Term]
    ) -> Lazy:
        """The tensor that combines, at each point, `body(point, step)` for every step within `over`."""
        sizes, over = tuple(sizes), tuple(over)
        term = body(axes_of(sizes), axes_of(over, "r"))
        if any(size != 1 for size in over):
            term = Term("reduce", term.dtype, (term,), (combining(combine, term.dtype), over))
        return self.map(sizes, lambda _: term)

    def assemble(self, result: Computed, base: Lazy | None, writes: Callable[[Lazy], Sequence[Write]]) -> Lazy:
        """Adds a stage that is stored piece by piece. `writes` is given the stage, to name places in it."""
        result.base, result.writes = base, tuple(writes(Lazy.of(result)))
        return Lazy.of(self.add(result))

    def update(self, base: Lazy, writes: Callable[[Lazy], Sequence[Write]], strides: Indices = ()) -> Lazy:
        """`base` after some writes, which fusion makes in place if nothing needs the old values."""
        return self.assemble(Computed(base.sizes, base.dtype, strides or self.layout_of(base)), base, writes)

    def apart_from(self, base: Lazy, value: Lazy) -> Lazy:
        """`value`, stored first if it is computed from `base`, so that writing it there needs no copy of `base`."""
        free = isinstance(base.stage, Computed) and base.stage.cost is not None
        if free or base.stage not in ancestors(value.stage):
            return value
        stage = Computed(value.sizes, value.dtype, dense(value.sizes))
        point = axes_of(value.sizes)
        return self.assemble(stage, None, lambda copy: [Write(value.sizes, copy.place(point), value.at(point))])

    def layout_of(self, tensor: Lazy) -> Indices:
        """The strides that a copy of `tensor` would best have."""
        return layout.preferred(tensor.sizes, reads_in(tensor.at(axes_of(tensor.sizes))), self.hint)

    def copy(self, tensor: Lazy, strides: Indices) -> Strided:
        copy = self.map(tensor.sizes, tensor.at, tensor.dtype).stage
        copy.strides, copy.pinned = strides, True
        return Strided(copy, tensor.sizes, strides, 0)

    def is_constant(self, tensor: Lazy) -> bool:
        return isinstance(tensor.stage, Source) and tensor.stage.buffer.name in self.constants

    def laid_out(self, tensor: Lazy, strides: Indices) -> Lazy:
        """A copy for a product to read. That of a constant is made now."""
        if isinstance(source := tensor.stage, Source) and self.is_constant(tensor):
            if (values := rearranged(self.constants[source.buffer.name], tensor, strides)) is not None:
                name = f"{source.buffer.name}_{len(self.constants)}"
                buffer = dataclasses.replace(source.buffer, name=name, sizes=tensor.sizes, strides=strides)
                self.constants[name] = values
                return Lazy.of(self.add(Source(tensor.sizes, tensor.dtype, strides, pinned=True, buffer=buffer)))
        return Lazy.of(self.copy(tensor, strides).stage)

    def contract(
        self,
        product: ir.Contraction,
        operands: Sequence[Lazy | None],
        sizes: Sequence[Index] | None,
        dtype: torch.dtype,
        *,
        innermost: Sequence[int | Sequence[int] | None],
        result_innermost: int = -1,
        extras: Sequence[tuple[Sequence[Index], torch.dtype]] = (),
    ) -> list[Lazy]:
        """The results of `product`: the one of `sizes`, which may take an epilogue, and then the extras.

        `innermost` has for each operand the axis that needs stride 1, or the axes of which one does. An extra
        may be given any strides, but one with as many axes as the first operand is contiguous along the last.
        """
        self.require_kernel(product, operands)
        views = tuple(
            None if each is None else self._operand(each, axes) for each, axes in zip(operands, innermost, strict=True)
        )
        shape = tuple(sizes or ())
        axis = result_innermost % len(shape) if shape else None
        strides = () if axis is None else layout.with_innermost(shape, range(len(shape)), axis)
        others = tuple(Stage(tuple(each), kind, dense(tuple(each))) for each, kind in extras)
        for other in others:
            other.innermost = len(other.sizes) - 1 if views[0] and len(other.sizes) == len(views[0].sizes) else None
        stage = ContractionStage(
            shape, dtype, strides, contraction=product, operands=views, extras=others, innermost=axis
        )
        results = [self.add(each) for each in (stage, *others)]
        return [Lazy.of(each) for each in results[sizes is None :]]

    def require_kernel(self, contraction: ir.Contraction, operands: Sequence[Lazy | None]) -> None:
        if reason := self.target.refusal(contraction, [each.sizes if each else () for each in operands]):
            raise Unsupported(reason)

    def _operand(self, tensor: Lazy, innermost: int | Sequence[int] | None) -> Strided:
        axes = [innermost] if isinstance(innermost, int) else list(innermost or ())
        axes = [axis % tensor.rank for axis in axes]
        sizes = tensor.sizes
        natural = self.layout_of(tensor)
        choices = axes or list(range(tensor.rank))[:-3:-1]
        nearest = min(choices, key=lambda axis: (sizes[axis] == 1, self.hint(natural[axis])), default=None)
        wanted = () if nearest is None else layout.with_innermost(sizes, range(tensor.rank), nearest)

        def accept(view: Strided) -> bool:
            return not axes or any(sizes[axis] == 1 or view.strides[axis] == 1 for axis in axes)

        view = layout.pin(tensor, accept, wanted, self.hint)
        view = view or Strided(self.laid_out(tensor, wanted).stage, sizes, wanted, 0)
        strides = tuple(wanted[axis] if size == 1 else view.strides[axis] for axis, size in enumerate(sizes))
        if axes and not any(strides[axis] == 1 for axis in axes):
            unit = next(axis for axis in axes if sizes[axis] == 1)
            strides = (*strides[:unit], 1, *strides[unit + 1 :])
        return dataclasses.replace(view, strides=strides)

    def count(self, sizes: Sequence[Index]) -> int:
        """A typical number of elements."""
        return self.hint(product(sizes))

    def never_empty(self, *sizes: Index) -> bool:
        return all(at_most(1, size) for size in sizes)
