"""The builder that lowering rules make stages with, and its table of symbolic sizes."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from firesteel.loops import ir
from firesteel.loops.ir.axes import Indices, axes_of, dense, varying, with_innermost
from firesteel.loops.ir.index import Index, Symbol, at_most, maximum, minimum, product, substitute, symbols_of
from firesteel.loops.ir.target import Target
from firesteel.loops.lower import layout
from firesteel.loops.lower.rules import RULES, TAKE_ANY_SIZES, Declined, Reason, require
from firesteel.loops.lower.stages import (
    Assertion,
    BufferStage,
    Callback,
    Computed,
    ContractionStage,
    Event,
    Lazy,
    NodeOrigin,
    Point,
    Read,
    Stage,
    StageWrite,
    StridedView,
    ancestors,
    reads_in,
    subterms,
)
from firesteel.loops.lower.terms import ConstantTerm, ReduceTerm, Term, constant, widened
from firesteel.support.fx_nodes import operand, tensor_of, value_of
from firesteel.support.trees import leaves
from firesteel.torch_api import symbolic

CHEAP = 12  # the cost up to which an element is rematerialized wherever it is needed
MAX_BODY_DEPTH = 8  # what a body of more terms is taken to have
UNKNOWN_SIZE = 256  # what heuristics take a data-dependent size to be
MAX_EXPONENT = 8
MAX_EXACT_NUMERATOR = 1 << 16  # of a float, whose product with any size is then exact

AnyEvent = TypeVar("AnyEvent", bound=Event)
Writes = Callable[[Lazy], Sequence[StageWrite]]  # given the tensor that they go to
Contribution = tuple[Point, Term]  # what is added to a sum, and where


def index_function(function: str, args: Sequence[Index]) -> Index:
    """Apply one of sympy's functions, by name."""
    match function, args:
        case "Add", _:
            return sum(args)
        case "Mul" | "Identity", _:
            return product(args)
        case "Min" | "Max", _:
            return functools.reduce(minimum if function == "Min" else maximum, args)
        case "Pow" | "PowByNatural", [base, int(exponent)] if 0 <= exponent <= MAX_EXPONENT:
            return product([base] * exponent)
        case _, [a, b] if is_division(function):
            require(at_most(1, b), "a size is divided by a number that may be 0")
            return a % b if function.endswith("Mod") else a // b
    raise Declined("a size is an expression that kernels cannot compute")


def is_division(function: str) -> bool:
    return function in ("FloorDiv", "CleanDiv", "Mod", "PythonMod")


def scaled_size(expression: Any, convert: Callable[[Any], Index]) -> Index | None:
    """Convert sympy's form of `int(size * 1.5)`, as resizing has it, if the product needs no rounding."""
    if type(expression).__name__ not in ("TruncToInt", "FloorToInt"):
        return None
    factor, rest = expression.args[0].as_coeff_Mul()
    above, below = float(factor).as_integer_ratio()
    if type(rest).__name__ != "ToFloat" or not 0 < above <= MAX_EXACT_NUMERATOR or below > MAX_EXACT_NUMERATOR:
        return None
    return size * above // below if at_most(0, size := convert(rest.args[0])) else None


class SymbolTable:
    """Converts torch's symbolic sizes to index expressions, and keeps the values that they had while tracing."""

    def __init__(self, may_assume: bool) -> None:
        self.assumptions: list[Index] = []  # margins, as `ir.Program` has them
        self._may_assume, self._inputs = may_assume, set[Symbol]()
        self.traced: dict[str, int] = {}  # the value of each symbol that does not depend on data
        self._indices: dict[Any, Index] = {}  # by sympy expression
        self._hints: dict[Index, int] = {}
        self.turns: dict[Symbol, Symbol] = {}  # for the index of each loop around, a variable that has its range
        self.own_turn: Symbol | None = None  # of the loop whose body this is, with no branch in between

    def nested(self) -> SymbolTable:
        """Give the table for a body, whose own symbols end with it."""
        inner = copy.copy(self)
        inner._indices, inner.turns = dict(self._indices), dict(self.turns)
        return inner

    def define(self, size: int | torch.SymInt, index: Index) -> None:
        """Note that `size`, as a body or its caller was traced with it, is `index` from here on."""
        if isinstance(size, int) or (known := self.known(size)) == index:
            return
        if (expression := symbolic.expression(size)).is_Symbol and known is not None:
            self._indices = {old: new for old, new in self._indices.items() if not old.has(expression)}
        if expression.is_Symbol or known is None:
            self._indices[expression] = index

    def ranged(self, index: Index) -> Index:
        """Put the ranges of the loops around into an index, so that `at_most`, `minimum` and `//` can use them."""
        return substitute(index, self.turns)

    def unranged(self, index: Index) -> Index:
        return substitute(index, {ranged: turn for turn, ranged in self.turns.items()})

    def follows_loops(self, index: Index) -> bool:
        return not symbols_of(index).isdisjoint(self.turns)

    def index(self, size: int | torch.SymInt) -> Index:
        """Convert a size, or decline unless it follows from the symbols that are bound by now."""
        return size if isinstance(size, int) else self._convert(symbolic.expression(size))

    def indices(self, sizes: Sequence[int | torch.SymInt]) -> tuple[Index, ...]:
        return tuple(map(self.index, sizes))

    def known(self, size: int | torch.SymInt) -> Index | None:
        try:
            return self.index(size)
        except Declined:
            return None

    def bind(self, name: str, value: int | torch.SymInt, low: int | None = None, is_input: bool = False) -> Symbol:
        """Note that the run-time scalar `name` holds `value` from here on."""
        if is_input:  # capture guards on its range
            low = symbolic.lower_bound(value, low)
        symbol = Symbol(name, low=low)
        if not (expression := symbolic.expression(value)).is_Integer:
            self._indices.setdefault(expression, symbol)
        if (hint := symbolic.hint_of(value)) is not None:
            self.traced[name] = int(hint)
            self._inputs.update([symbol] if is_input else [])
        return symbol

    def data_dependent(self, sizes: Sequence[Index]) -> bool:
        """Tracing could not guard on such sizes, so it has assumed things of them that only ATen will check."""
        return any(symbol.name not in self.traced for size in sizes for symbol in symbols_of(size))

    def ensures(self, small: Index, large: Index) -> bool:
        """Prove `small <= large`. Where ATen cannot step in, assume it instead, if it holds for the traced inputs."""
        if at_most(small, large):
            return True
        if self._may_assume and symbols_of(margin := large - small) <= self._inputs and self.hint(margin) >= 0:
            self.assumptions.append(margin)
            return True
        return False

    def hint(self, index: Index) -> int:
        """Estimate an index. The estimate may decide what is fast, never what is right."""
        if isinstance(index, int):
            return index
        if index not in self._hints:
            hint = substitute(index, {each: self.traced.get(each.name, UNKNOWN_SIZE) for each in symbols_of(index)})
            self._hints[index] = hint if isinstance(hint, int) else 0
        return self._hints[index]

    def _convert(self, expression: Any) -> Index:
        if expression not in self._indices:
            if expression.is_Integer:
                return int(expression)
            if (scaled := scaled_size(expression, self._convert)) is not None:
                return scaled
            args = [self._convert(arg) for arg in expression.args]
            if is_division(function := type(expression).__name__) and self.ensures(1, args[1]):
                args[1] = maximum(args[1], 1)
            self._indices[expression] = index_function(function, args)
        return self._indices[expression]


class Context:
    """`node` is the one being lowered, and `sizes` and `dtype` are those of its first result."""

    def __init__(self, target: Target, trades_exactness: bool) -> None:
        self.target = target
        self.trades_exactness = trades_exactness
        self.symbols = SymbolTable(may_assume=not target.has_aten)
        self.hint = self.symbols.hint
        self.events: list[Event] = []  # in program order
        self.values: dict[torch.fx.Node, Any] = {}
        self.constants: dict[str, torch.Tensor] = {}
        self.node: torch.fx.Node
        self.origin = NodeOrigin()
        self.sizes: Indices = ()
        self.dtype = torch.float32
        self.is_repeated = False  # it lowers a part of a loop's body
        self._numbers = itertools.count()

    def nested(self, is_loop: bool = False) -> Context:
        """Give the context for a body that is scheduled by itself. It shares the constants, and the supply of names."""
        inner = copy.copy(self)
        inner.symbols, inner.events, inner.values = self.symbols.nested(), [], {}
        inner.symbols.own_turn = None
        inner.is_repeated |= is_loop
        return inner

    def fresh_name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    # What is known of the node and of sizes

    @property
    def example(self) -> Any:
        """The node's fake result."""
        return value_of(self.node)

    @property
    def on_the_cpu(self) -> bool:
        """For the few operators whose kernels in ATen differ by device in more than rounding."""
        return all(each.device.type == "cpu" for each in leaves(self.example, torch.Tensor))

    def eager_strides(self, argument: int) -> Indices:
        """The strides that a positional argument of the node has in eager."""
        return self.symbols.indices(tensor_of(operand(self.node, argument)).stride())

    def count(self, sizes: Sequence[Index]) -> int:
        """Estimate the number of elements."""
        return self.hint(product(sizes))

    def prefer_aten_if(self, is_faster: bool, reason: str) -> None:
        require(not (is_faster and self.target.has_aten), reason)

    def require_traced(self, *sizes: Index) -> None:
        require(not self.symbols.data_dependent(sizes), "a size or an offset depends on data")

    def require_nonempty(self, *sizes: Index) -> None:
        require(all(self.symbols.ensures(1, size) for size in sizes), Reason.MAY_BE_EMPTY)

    def require_rule(self, operator: object, sizes: Sequence[Index]) -> None:
        """Decline unless `operator` has a rule, which needs `any_sizes` if these are empty or depend on data."""
        require(operator in RULES, Reason.NO_LOWERING)
        if 0 in sizes or self.symbols.data_dependent(sizes):
            is_taken = operator in TAKE_ANY_SIZES and all(at_most(0, self.symbols.ranged(size)) for size in sizes)
            require(is_taken, "a size is 0, or depends on data")

    def require_elements(self, *tensors: Lazy) -> None:
        """For a rule that takes sizes from data, once a check has ruled out 0."""
        sizes = [size for tensor in tensors for size in tensor.sizes]
        if 0 in sizes or self.symbols.data_dependent(sizes):
            require(all(at_most(1, self.symbols.ranged(size)) for size in sizes), "a size is 0, or depends on data")

    def broadcast(self, tensors: Sequence[Lazy]) -> Indices:
        sizes: list[Index] = [1] * max((tensor.rank for tensor in tensors), default=0)
        for tensor in tensors:
            for axis, size in enumerate(tensor.sizes, len(sizes) - tensor.rank):
                if sizes[axis] == 1:
                    sizes[axis] = size
                elif size not in (1, sizes[axis]):  # equal by a guard, if tracing could add one
                    self.require_traced(size, sizes[axis])
        return tuple(sizes)

    # Stages that are defined element by element

    def add(self, event: AnyEvent) -> AnyEvent:
        event.position = len(self.events)
        event.origin = self.origin
        self.events.append(event)
        return event

    def emit(self, operator: object, *args: Any, **kwargs: Any) -> Any:
        """Lower another operator as a part of this one."""
        return RULES[operator](self, *args, **kwargs)

    def map(self, sizes: Sequence[Index], body: Callable[[Indices], Term], dtype: torch.dtype | None = None) -> Lazy:
        """Define the tensor whose element at each point is `body(point)`."""
        sizes = tuple(sizes)
        term = body(axes_of(sizes))
        return Lazy.of(self.add(self.computed(sizes, term.stored_as(dtype or term.dtype))))

    def zeros(self, sizes: Sequence[Index], dtype: torch.dtype) -> Lazy:
        """Define zeros to accumulate in: float32 ones for a 16-bit `dtype`."""
        return self.map(sizes, lambda _: constant(0, widened(dtype)))

    def computed(self, sizes: Indices, body: Term) -> Computed:
        """Make a stage, without adding it, and estimate what inlining it costs."""
        terms = list(subterms(body))
        reads = [term for term in terms if isinstance(term, Read)]
        stage = Computed(sizes, body.dtype, layout.preferred(sizes, reads, self.hint), body=body)
        stage.depth = min(len(terms), MAX_BODY_DEPTH)
        stage.own_cost = cost = sum(term.cost for term in terms)
        for read in reads:
            source = read.stage
            if isinstance(source, Computed) and source.cost is not None:
                cost += source.cost - read.cost
                stage.loads += source.loads
            else:  # a gather, or a read of something costly, counts twice and so rules rematerialization out
                stage.loads += 1 if isinstance(source, BufferStage) and not read.args else 2
            if isinstance(source, Computed) and source.per_row:
                stage.per_row |= varying(read.coordinates) == varying(axes_of(sizes))
        stage.per_row |= isinstance(body, ReduceTerm)
        stage.cost = cost if cost <= CHEAP and stage.loads <= 1 and not stage.per_row else None
        return stage

    def pointwise(self, function: Callable[..., Term], *operands: object, dtype: torch.dtype | None = None) -> Lazy:
        """Call `function` with an element of each tensor among `operands`, and with the others as they are."""
        sizes, term = self._elementwise(function, operands)
        return self.map(sizes, lambda _: term, dtype)

    def check(self, condition: Callable[..., Term], *operands: object) -> None:
        """Fail the call unless `condition`, applied as in `pointwise`, holds everywhere."""
        sizes, term = self._elementwise(condition, operands)
        if not (isinstance(term, ConstantTerm) and term.value):
            self.add(Assertion(sizes, torch.bool, dense(sizes), condition=term))

    def _elementwise(self, function: Callable[..., Term], operands: Sequence[object]) -> tuple[Indices, Term]:
        sizes = self.broadcast([each for each in operands if isinstance(each, Lazy)])
        point = axes_of(sizes)
        elements = [each.at(point[len(point) - each.rank :]) if isinstance(each, Lazy) else each for each in operands]
        return sizes, function(*elements)

    def cast(self, tensor: Lazy, dtype: torch.dtype) -> Lazy:
        return tensor if tensor.dtype == dtype else self.map(tensor.sizes, tensor.at, dtype)

    def fold(
        self, how: ir.Combine, sizes: Sequence[Index], over: Sequence[Index], body: Callable[[Indices, Indices], Term]
    ) -> Lazy:
        """Define the tensor that combines, at each point, `body(point, step)` for every step within `over`."""
        sizes, over = tuple(sizes), tuple(over)
        term = body(axes_of(sizes), axes_of(over, "r"))
        if any(size != 1 for size in over):
            term = ReduceTerm(how, term, over)
        return self.map(sizes, lambda _: term)

    # Stages that are stored piece by piece

    def assemble(self, result: Computed, base: Lazy | None, writes: Writes) -> Lazy:
        result.base = base
        result.writes = tuple(writes(Lazy.of(result)))
        return Lazy.of(self.add(result))

    def update(self, base: Lazy, writes: Writes, strides: Indices = ()) -> Lazy:
        """Define `base` after some writes, which fusion makes in place if nothing needs the old values."""
        return self.assemble(Computed(base.sizes, base.dtype, strides or self.layout_of(base)), base, writes)

    def scatter_add(
        self, x: Lazy, sizes: Indices, ordered: Sequence[int], spread: Callable[[Indices, Term], Sequence[Contribution]]
    ) -> Lazy:
        """Define the gradient of a gather: zeros, to which each element of `x` adds what `spread` makes of it.

        Only elements that differ in the `ordered` axes may add to the same point.
        """
        point = axes_of(x.sizes)
        zeros = self.zeros(sizes, x.dtype)
        pieces = spread(point, x.at(point))
        strides = dense(sizes, layout.order_of(self.layout_of(x), self.hint)) if len(sizes) == x.rank else ()

        def writes(sums: Lazy) -> list[StageWrite]:
            return [StageWrite(x.sizes, sums.place(at), value, tuple(ordered), "add") for at, value in pieces]

        return self.update(zeros, writes, strides)

    def apart_from(self, base: Lazy, value: Lazy) -> Lazy:
        """Store `value` first if it is computed from `base`, so that writing it there needs no copy of `base`."""
        is_cheap = isinstance(base.stage, Computed) and base.stage.cost is not None
        if is_cheap or base.stage not in ancestors(value.stage):
            return value
        stage = Computed(value.sizes, value.dtype, dense(value.sizes))
        return self.assemble(stage, None, lambda copy: [StageWrite.copying(value, copy)])

    # Layouts

    def layout_of(self, tensor: Lazy) -> Indices:
        """The strides that a copy of `tensor` would best have."""
        return layout.preferred(tensor.sizes, reads_in(tensor.at(axes_of(tensor.sizes))), self.hint)

    def copy(self, tensor: Lazy, strides: Indices) -> StridedView:
        copy = self.map(tensor.sizes, tensor.at, tensor.dtype).stage
        copy.strides = strides
        copy.pinned = True
        return copy.memory

    def has_gaps(self, tensor: Lazy, *axes: int) -> bool:
        """Whether it views an input with stride 1 along none of `axes`, so that a contraction would copy all of it."""
        view = layout.strided(tensor) if isinstance(tensor.stage, BufferStage) else None
        return view is not None and all(view.sizes[axis] != 1 and view.strides[axis] != 1 for axis in axes)

    def is_constant(self, tensor: Lazy) -> bool:
        return isinstance(tensor.stage, BufferStage) and tensor.stage.buffer.name in self.constants

    def laid_out(self, tensor: Lazy, strides: Indices) -> Lazy:
        """Copy a contraction's operand into a layout. A constant is copied now, and not in every call."""
        if isinstance(source := tensor.stage, BufferStage) and self.is_constant(tensor):
            if (values := layout.rearranged(self.constants[source.buffer.name], tensor, strides)) is not None:
                name = f"{source.buffer.name}_{len(self.constants)}"
                buffer = dataclasses.replace(source.buffer, name=name, sizes=tensor.sizes, strides=strides)
                self.constants[name] = values
                return Lazy.of(self.add(BufferStage(tensor.sizes, tensor.dtype, strides, pinned=True, buffer=buffer)))
        return Lazy.of(self.copy(tensor, strides).stage)

    # Contractions

    def require_kernel(self, contraction: ir.Contraction, operands: Sequence[Lazy | None]) -> None:
        if reason := self.target.refusal(contraction, [each.sizes if each else () for each in operands]):
            raise Declined(reason)

    def contract(
        self,
        contraction: ir.Contraction,
        operands: Sequence[Lazy | None],
        sizes: Sequence[Index] | None,
        dtype: torch.dtype,
        *,
        innermost: Sequence[int | Sequence[int] | None],
        result_innermost: int = -1,
        extras: Sequence[Sequence[Index]] = (),
        callbacks: Sequence[Callback] = (),
    ) -> list[Lazy]:
        """Define the results of a contraction: the one of `sizes`, which may take an epilogue, and then the extras.

        `innermost` has for each operand the axis that needs stride 1, or the axes of which one does. An extra
        may be given any strides, but one with as many axes as the first operand is contiguous along the last.
        """
        self.require_kernel(contraction, operands)
        pairs = zip(operands, innermost, strict=True)
        views = tuple(self._operand(each, axes) if each else None for each, axes in pairs)
        shape = tuple(sizes or ())
        axis = result_innermost % len(shape) if shape else None
        strides = () if axis is None else with_innermost(shape, axis)
        others = tuple(Stage(tuple(each), dtype, dense(tuple(each))) for each in extras)
        for other in others:
            other.innermost = len(other.sizes) - 1 if views[0] and len(other.sizes) == len(views[0].sizes) else None
        main = ContractionStage(shape, dtype, strides, contraction=contraction, operands=views, extras=others)
        main.innermost, main.callbacks = axis, tuple(callbacks)
        results = [Lazy.of(self.add(each)) for each in (main, *others)]
        return results[1:] if sizes is None else results

    def _operand(self, tensor: Lazy, innermost: int | Sequence[int] | None) -> StridedView:
        """View `tensor` with stride 1 along one of the `innermost` axes, copying it if need be."""
        axes = [axis % tensor.rank for axis in ([innermost] if isinstance(innermost, int) else innermost or ())]
        sizes = tensor.sizes
        natural = self.layout_of(tensor)
        choices = axes or list(range(tensor.rank))[:-3:-1]
        nearest = min(choices, key=lambda axis: (sizes[axis] == 1, self.hint(natural[axis])), default=None)
        wanted = () if nearest is None else with_innermost(sizes, nearest)

        def accept(view: StridedView) -> bool:
            return not axes or any(sizes[axis] == 1 or view.strides[axis] == 1 for axis in axes)

        view = layout.pin(tensor, accept, wanted, self.hint)
        view = view or StridedView(self.laid_out(tensor, wanted).stage, sizes, wanted)
        strides = [wanted[axis] if size == 1 else view.strides[axis] for axis, size in enumerate(sizes)]
        if axes and not any(strides[axis] == 1 for axis in axes):
            strides[next(axis for axis in axes if sizes[axis] == 1)] = 1
        return dataclasses.replace(view, strides=tuple(strides))
