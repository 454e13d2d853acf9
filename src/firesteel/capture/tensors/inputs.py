"""The tensors and numbers that a graph takes from outside, and the guards on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from firesteel.capture.sources import Guard, Source, display, literal
from firesteel.capture.stops import GraphBreak, Restart
from firesteel.capture.tensors.dynamism import Dynamism
from firesteel.capture.tensors.memo import Memo
from firesteel.capture.tensors.steps import Step, scalars_in
from firesteel.capture.values import Known
from firesteel.marks import Range
from firesteel.runtime.tensor_checks import are_disjoint
from firesteel.torch_api.autograd import with_history
from firesteel.torch_api.fake_kernels import original_expression
from firesteel.torch_api.symbols import Shapes, as_template
from firesteel.torch_api.tracing import constant_of, expression, function_modes_hidden

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

INT64 = range(-(2**63), 2**63)


@dataclass(slots=True)
class Input:
    real: Any
    source: Source
    origin: Known  # the value that the tensor or the symbol comes from
    sizes: Sequence[Any] = ()
    strides: Sequence[Any] = ()


class Inputs:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.world = tracer, tracer.world
        self.shapes = Shapes()
        self.memo = Memo(self)
        self.dynamism = Dynamism(tracer.plan)
        self.all: dict[Step, Input] = {}
        self.tensors: dict[int, Step] = {}  # by the identity of the real tensor
        self.symbols: dict[Any, Step] = {}
        self._numbers: dict[str, Step] = {}
        self.varying: set[str] = set()  # the sources of symbols, and of other numbers that are sure to change
        self._families: dict[Hashable, Any] = {}

    # Tensors

    def tensor(self, value: Known) -> Step:
        """The placeholder for a canonical value."""
        if (step := self.tensors.get(id(value.obj))) is None:
            with function_modes_hidden():
                self._refuse_exotic(value)
                sizes = self._sizes(value)
                given = Input(value.obj, value.source, value, sizes, self._strides(value, sizes))
                step = self.tensors[id(value.obj)] = Step(None, (), {}, self._fake(given), self.tracer.stack())
            self.all[step] = given
        return step

    def _fake(self, given: Input) -> torch.Tensor:
        real = given.real
        metadata = (given.sizes, given.strides, real.dtype, real.device)
        with torch.inference_mode(False):
            if all(type(size) is int for size in given.sizes):
                fake = self.shapes.tensor(*metadata)
            else:
                fake = self.memo.input(lambda: self.shapes.tensor(*metadata), *metadata)
            if real.requires_grad:
                fake.requires_grad_()
                return fake if real.is_leaf else with_history(fake)
        return fake

    def _refuse_exotic(self, value: Known) -> None:
        real = value.obj
        kinds = {
            "{}.is_nested": real.is_nested and "nested",
            "{}.layout is not torch.strided": real.layout is not torch.strided and str(real.layout).partition(".")[2],
            "{}.is_quantized": real.is_quantized and "quantized",
            "{}.is_conj()": real.is_conj() and "lazily conjugated",
            "{}.is_neg()": real.is_neg() and "lazily negated",
        }
        for test, kind in kinds.items():
            if kind:
                self.world.guard(test, value.source)
                raise GraphBreak(f"an operation on a {kind} tensor", "Only dense tensors are compiled.")

    def _sizes(self, value: Known) -> list[Any]:
        sizes: list[Any] = list(value.obj.shape)
        if dynamic := self.dynamism.dimensions(value.obj, value.source):
            family = self.dynamism.family(value.obj, value.source)
            for dim, limits in dynamic.items():
                key = (family or value.source, dim, sizes[dim])
                if key not in self._families:
                    source = value.source.attribute("shape").item(dim)
                    self._families[key] = self._symbol(self.shapes.size(sizes[dim]), sizes[dim], source, value)
                sizes[dim] = self._families[key]
                _assume_within(sizes[dim], limits)
        return sizes

    def _strides(self, value: Known, sizes: list[Any]) -> list[Any]:
        """Write each stride as the extent of a smaller dimension where it is one."""
        shape, strides = value.obj.shape, list(value.obj.stride())
        sizes_vary = any(type(size) is not int for size in sizes)
        extents: dict[int, Any] = {0: 0, 1: 1}
        for dim in sorted(range(len(sizes)), key=lambda dim: (strides[dim], shape[dim] != 1, -dim)):
            stride = strides[dim]
            if stride in extents:
                strides[dim] = extents[stride]
            elif self.dynamism.stride_varies(value.obj, value.source, dim, sizes_vary=sizes_vary):
                source = Source("{}.stride()", value.source).item(dim)
                strides[dim] = self._symbol(self.shapes.size(stride), stride, source, value)
            extents.setdefault(stride, strides[dim])
            if shape[dim] > 1 and stride:
                extents[stride * shape[dim]] = strides[dim] * sizes[dim]
        return strides

    # Numbers

    def number(self, value: Known) -> Step | None:
        """The placeholder for an int or a float that changes between calls, or None if it is better specialised."""
        number, source = value.obj, value.source
        if source.text in self._numbers:
            return self._numbers[source.text]
        if not (number in INT64 if type(number) is int else math.isfinite(number)):
            return None
        if not (self.dynamism.number_varies(number, source) or self._follows_a_change(source)):
            return None
        if source.text in self.dynamism.pinned:
            return None
        scalar = self._symbol(self.shapes.number(number), number, source, value)
        step = self._numbers[source.text] = self.symbols[expression(scalar)]
        return step

    def _follows_a_change(self, source: Source) -> bool:
        pending, seen = [source], set()
        while pending:
            if (part := pending.pop()).text in self.varying or self.dynamism.is_scheduled(part):
                return True
            if part.text not in seen:
                seen.add(part.text)
                pending += part.operands
        return False

    # Symbols

    def _symbol(self, scalar: Any, real: float, source: Source, origin: Known) -> Any:
        step = self.symbols[expression(scalar)] = Step(None, (), {}, scalar, self.tracer.stack())
        self.all[step] = Input(real, source, origin)
        self.varying.add(source.text)
        return scalar

    def is_backed(self, scalar: Any) -> bool:
        """Whether a symbolic scalar follows from the inputs' sizes and numbers alone."""
        return all(symbol in self.symbols for symbol in expression(scalar).free_symbols)

    def symbols_in(self, examples: Iterable[Any]) -> list[Step]:
        """The placeholders of the symbols that some examples mention, in the order of their making."""
        scalars = [scalar for example in examples for scalar in scalars_in(example)]
        free = {symbol for scalar in scalars for symbol in expression(scalar).free_symbols}
        return [step for symbol, step in self.symbols.items() if symbol in free]

    def pin(self, examples: Iterable[Any]) -> None:
        """Trace again, with static sizes for the inputs that these examples depend on, if there are any."""
        if steps := self.symbols_in(examples):
            self._restart({self.all[step].origin.source.text for step in steps})

    def _restart(self, static: set[str]) -> NoReturn:
        self.dynamism.pinned |= static
        self.tracer.plan.stop, self.tracer.plan.stop_step = None, -1
        raise Restart

    def spell(self, scalar: Any) -> Source:
        """How each call works out an int, or a backed symbolic scalar, ahead of the graph."""
        if type(scalar) is int:
            return literal(scalar)
        return self._spell(form if (form := original_expression(scalar)) in self.symbols else expression(scalar))

    def _spell(self, form: Any) -> Source:
        if form in self.symbols:
            return self.all[self.symbols[form]].source
        template, symbols = as_template(form)
        operands = [self._spell(symbol) for symbol in symbols]
        if "math." in template:
            template = template.replace("math.", f"{{{len(operands)}}}.")
            operands.append(self.world.spell(math))
        return Source(f"({template})", *operands)

    # Guards

    def guard(self) -> None:
        for step in self.tensors.values():
            self._guard_tensor(self.all[step], step)
        floats = {symbol: step for symbol, step in self.symbols.items() if type(step.example) is torch.SymFloat}
        for symbol, step in self.symbols.items():
            if symbol not in floats:
                self._guard_bounds(symbol, step)
        for relation in self.shapes.assumptions():
            steps = [step for symbol, step in self.symbols.items() if symbol in relation.free_symbols]
            if relation.is_Equality and any(symbol in floats for symbol in relation.free_symbols):
                for step in steps:  # floats are equal only if their bits are
                    self.world.constant(self.world.known(self.all[step].real, self.all[step].source))
            elif steps:
                test = self._spell(relation)
                self._assume(test.template[1:-1], test.operands, steps[-1])

    def _assume(self, test: str, operands: Sequence[Source], step: Step, about: Hashable = None) -> None:
        """A guard whose cause is the line that first used an input."""
        key = about or (test, *[operand.text for operand in operands])
        self.world.guards[key] = Guard(test, tuple(operands), step.stack)

    def _guard_tensor(self, given: Input, step: Step) -> None:
        real, source = given.real, given.source

        def assume(name: str, test: str, *expected: Source) -> None:
            attribute = source.attribute(name)
            self._assume(test, (attribute, *expected), step, about=attribute.text)

        assume("layout", "{} is torch.strided")
        assume("dtype", "{} is {}", literal(real.dtype))
        if real.is_cpu:
            assume("is_cpu", "{}")
        else:
            assume("device", "{} == {}", self.world.spell(real.device))
        if real.is_floating_point() or real.is_complex():
            assume("requires_grad", "{}" if real.requires_grad else "not {}")
        sizes = display("(", [self.spell(size) for size in given.sizes], ")")
        self._assume("{} == {}", (source.attribute("shape"), sizes), step)
        if given.sizes:
            strides = display("(", [self.spell(stride) for stride in given.strides], ")")
            self._assume("{} == {}", (Source("{}.stride()", source), strides), step)
        if real.is_floating_point() or real.is_complex():
            for name in ("is_conj", "is_neg") if real.is_complex() else ("is_neg",):
                self._assume("not {}", (Source(f"{{}}.{name}()", source),), step)

    def _guard_bounds(self, symbol: Any, step: Step) -> None:
        given, (least, greatest) = self.all[step], self.shapes.bounds(symbol)
        if type(given.origin.obj) is int:  # unlike a size, it may not fit a register
            least, greatest = INT64[0] if least is None else least, INT64[-1] if greatest is None else greatest
        if greatest is None:
            self._assume("{} >= {}", (given.source, literal(least)), step)
        else:
            self._assume("{} <= {} <= {}", (literal(least), given.source, literal(greatest)), step)

    def guard_overlap(self, written: list[Step], others: list[Step]) -> bool:
        """Assume that the written tensors stay apart from all the rest, or stay entangled. Say which."""
        tensors = [self.all[step] for step in written + others if isinstance(step.example, torch.Tensor)]
        count = sum(self.all[step].real.numel() > 0 for step in written)
        tensors = [given for given in tensors if given.real.numel()]
        if not count or len(tensors) < 2:
            return True
        reals = [given.real for given in tensors]
        apart = are_disjoint(reals, [_span(real.shape, real.stride(), real) for real in reals], count)
        lengths = [self.spell(constant_of(_span(given.sizes, given.strides, given.real))) for given in tensors]
        listed = display("(", [given.source for given in tensors], ")")
        operands = (self.world.spell(are_disjoint), listed, display("(", lengths, ")"), literal(count))
        self._assume("{}({}, {}, {})" if apart else "not {}({}, {}, {})", operands, written[0])
        return apart


def _span(sizes: Sequence[Any], strides: Sequence[Any], like: torch.Tensor) -> Any:
    """The bytes from the start of a tensor's first element to the end of its last."""
    return (1 + sum(map(operator.mul, (size - 1 for size in sizes), strides))) * like.element_size()


def _assume_within(size: Any, limits: Range) -> None:
    least, greatest = limits
    # Asking is what records the guard, and lets later operations count on the bound.
    if least is not None:
        bool(size >= least)
    if greatest is not None:
        bool(size <= greatest)
