"""The tensors, generators and numbers that a graph takes from outside, and the symbols for their sizes."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Known
from firesteel.capture.tensors.recording.call_cache import CallCache
from firesteel.capture.tensors.recording.dynamism import Dynamism, KeepsChanging, is_weight, may_be_a_batch
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, scalars_in
from firesteel.capture.tensors.recording.single_row import SingleRow
from firesteel.guards.kinds import Equals, Guard, Identical, Truth
from firesteel.guards.sources import BinarySource, CallSource, FormulaSource, Source, literal
from firesteel.runtime.cpu.binding import has_memory
from firesteel.support.lines import Stack
from firesteel.torch_api.autograd import with_history
from firesteel.torch_api.fakes.inference import InputFakes
from firesteel.torch_api.fakes.mode import with_lazy_flags
from firesteel.torch_api.symbolic import SYMBOLIC, as_template, divisions_in, expression, hint_of, original_expression
from firesteel.torch_api.tracing import function_modes_hidden

INT64 = range(-(2**63), 2**63)
MAX_DIVISIONS = 6  # in one size or stride


@dataclass(slots=True)
class GraphInput:
    real: Any
    source: Source
    origin: Known  # the value that the tensor or the symbol comes from
    sizes: Sequence[Any] = ()
    strides: Sequence[Any] = ()
    is_guarded: bool = False  # as a part of a block that is like another


class GraphInputs:
    def __init__(self, tracer: Tracer, *, may_be_wrapped: bool) -> None:
        self.tracer = tracer
        self.may_be_wrapped = may_be_wrapped  # by the transforms of `torch.func`
        self.env = tracer.env
        self.fakes = InputFakes()
        self.cache = CallCache(self.fakes.mode, tracer.retrace)
        self.dynamism = Dynamism(tracer.retrace)
        self.single_row = SingleRow(self.fakes, self.cache, tracer.retrace)
        self.all: dict[RecordedOp, GraphInput] = {}
        self.tensors: dict[int, RecordedOp] = {}  # by the identity of the real tensor
        self.generators: dict[Source, RecordedOp] = {}
        self.symbols: dict[Any, RecordedOp] = {}
        self.indices: dict[Any, RecordedOp] = {}  # the symbols of rolled loops, which no call gives
        self.formulas: dict[Source, Any] = {}  # the sympy form behind each
        self._numbers: dict[str, RecordedOp] = {}
        self.varying: set[str] = set()  # the sources of symbols, and of other numbers that are sure to change
        self._families: dict[Hashable, Any] = {}

    # Tensors

    def tensor(self, value: Known) -> RecordedOp:
        """Return the placeholder for a canonical value."""
        if (op := self.tensors.get(id(value.obj))) is None:
            with function_modes_hidden():
                self._require_dense(value)
                sizes = self._sizes(value)
                given = GraphInput(value.obj, value.source, value, sizes, self._strides(value, sizes))
                op = self.tensors[id(value.obj)] = RecordedOp.placeholder(self._fake(given), self.tracer.stack())
                self.cache.pin(op.example)
            self.all[op] = given
        return op

    def tensor_like(self, value: Known, model: RecordedOp, stack: Stack) -> RecordedOp:
        """Do as `tensor`, for one that guards hold to the static metadata of another input."""
        real, source = value.obj, value.source
        if id(real) in self.tensors or not has_memory(real) or self.dynamism.dimensions(real, source):
            return self.tensor(value)
        given = GraphInput(real, source, value, self.all[model].sizes, self.all[model].strides)
        op = self.tensors[id(real)] = RecordedOp.placeholder(self._fake(given), stack)
        self.cache.pin(op.example, like=model.example)
        self.all[op] = given
        return op

    def _fake(self, given: GraphInput) -> torch.Tensor:
        real = given.real
        metadata = (given.sizes, given.strides, real.dtype, real.device)
        with torch.inference_mode(False), self.single_row.unwatched():
            make = partial(self.fakes.tensor, *metadata)
            if real.is_conj() or real.is_neg() or all(type(size) is int for size in given.sizes):
                fake = with_lazy_flags(make(), real)
            else:
                fake = self.cache.input(make, *metadata)
            if real.requires_grad:
                fake.requires_grad_()
                return fake if real.is_leaf else with_history(fake)
        return fake

    def writes(self) -> int:
        """Count the trace's writes to the inputs' memory, those through `.data` included."""
        return sum(self.cache.aliases(op.example).writes for op in self.tensors.values())

    def aliased_by(self, fake: torch.Tensor) -> GraphInput | None:
        """Return the input that a fake is a view of, if any."""
        root = self.cache.aliases(fake).root
        return next((self.all[op] for op in self.tensors.values() if op.example is root), None)

    def mark_weights(self, tensors: Sequence[RecordedOp]) -> None:
        """Mark the inputs that `freeze=True` may take as constants: those that modules hold and that seldom change."""
        modules = [value for value in self.env.examined() if isinstance(value.obj, torch.nn.Module)]
        attributes = {id(each) for module in modules for each in vars(module.obj).values()}
        for op in tensors:
            given = self.all[op]
            is_held = (
                is_weight(given.real, given.source) or id(given.real) in attributes
            ) and not given.real.is_inference()
            is_held &= not isinstance(given.source, CallSource)  # each call makes another twin of a subclass
            op.meta["weight"] = is_held and self.dynamism.is_stable(given.real, given.source)
        if self.tracer.retrace.options.quantize:
            names = _parameter_names(self.tracer.retrace.module, [module.obj for module in modules])
            for op in tensors:
                if isinstance(real := self.all[op].real, torch.nn.Parameter) and real.ndim > 1:
                    op.meta["names"] = tuple(names.get(id(real), [f"a parameter of size {list(real.shape)}"]))

    def _require_dense(self, value: Known) -> None:
        real, source = value.obj, value.source
        layout = real.layout is not torch.strided and str(real.layout).partition(".")[2]
        kinds: list[tuple[object, Callable[[], Guard]]] = [
            (real.is_nested and "nested", lambda: Truth(source.attribute("is_nested"))),
            (layout, lambda: Identical(source.attribute("layout"), literal(torch.strided), False)),
            (real.is_quantized and "quantized", lambda: Truth(source.attribute("is_quantized"))),
            (real.is_conj() and not real.is_cpu and "lazily conjugated", lambda: Truth(source.method("is_conj"))),
            (real.is_neg() and not real.is_cpu and "lazily negated", lambda: Truth(source.method("is_neg"))),
        ]
        for kind, guard in kinds:
            if kind:
                self.env.guard(guard())
                raise GraphBreak(f"an operation on a {kind} tensor", "Only dense tensors are compiled.")
        if not (self.may_be_wrapped or has_memory(real)):
            self.env.guard(Truth(self.env.refer_to(has_memory).call(source), False))
            raise RunInCPython

    def _sizes(self, value: Known) -> list[Any]:
        sizes: list[Any] = list(value.obj.shape)
        if dynamic := self.dynamism.dimensions(value.obj, value.source):
            family = self.dynamism.family(value.obj, value.source)
            for dim, (least, greatest) in dynamic.items():
                key = (family or value.source, dim, sizes[dim])
                source = value.source.attribute("shape").item(dim)
                if source.text in self.dynamism.pinned:
                    continue
                if key not in self._families:
                    is_batch = dim == 0 and may_be_a_batch(value.obj, value.source)
                    rows = self.single_row.size_symbol(sizes[0]) if is_batch else None
                    if rows is None and sizes[dim] == 1:
                        continue
                    symbol = self.fakes.size(sizes[dim]) if rows is None else rows
                    self._families[key] = self._symbol(symbol, sizes[dim], source, value)
                sizes[dim] = self._families[key]
                # Evaluating a comparison records the guard, and lets later operations rely on the bound.
                bool(least is None or sizes[dim] >= least)
                bool(greatest is None or sizes[dim] <= greatest)
        return sizes

    def _strides(self, value: Known, sizes: list[Any]) -> list[Any]:
        """Express each stride as an inner dimension's size times stride if possible, so that it needs no symbol."""
        shape = value.obj.shape
        strides = list(value.obj.stride())
        sizes_vary = any(type(size) is not int for size in sizes)
        extents: dict[int, Any] = {0: 0, 1: 1}
        for dim in sorted(range(len(sizes)), key=lambda dim: (strides[dim], shape[dim] != 1, -dim)):
            stride = strides[dim]
            if stride in extents:
                strides[dim] = extents[stride]
            elif self.dynamism.stride_varies(value.obj, value.source, dim, sizes_vary=sizes_vary):
                source = value.source.method("stride").item(dim)
                strides[dim] = self._symbol(self.fakes.size(stride), stride, source, value)
            extents.setdefault(stride, strides[dim])
            if shape[dim] > 1 and stride:
                extents[stride * shape[dim]] = strides[dim] * sizes[dim]
        return strides

    def generator(self, value: Known) -> RecordedOp:
        """Its example is a stand-in, so that nothing draws from the real one while tracing."""
        if (op := self.generators.get(source := value.source)) is None:
            self.env.guard(Equals(source.attribute("device"), literal(value.obj.device)))
            op = self.generators[source] = RecordedOp.placeholder(torch.Generator(), self.tracer.stack())
            self.all[op] = GraphInput(value.obj, source, value)
        return op

    # Numbers

    def number(self, value: Known) -> RecordedOp | None:
        """Return the placeholder for an int or a float that changes between calls, or None to specialize on it."""
        number, source = value.obj, value.source
        if source.text in self._numbers:
            return self._numbers[source.text]
        if not (number in INT64 if type(number) is int else math.isfinite(number)):
            return None
        if not self.follows_a_change(source) or source.text in self.dynamism.pinned:
            return None
        scalar = self._symbol(self.fakes.number(number), number, source, value)
        op = self._numbers[source.text] = self.symbols[expression(scalar)]
        return op

    def follows_a_change(self, source: Source) -> bool:
        """Tell whether a number, or any that it is computed from, changes. All of them enter the history."""
        pending = [source]
        seen = set()
        changes = False
        while pending:
            if (part := pending.pop()).text in self.varying or self.dynamism.is_scheduled(part):
                changes = True
            if part.text not in seen and part.text not in self.varying:
                seen.add(part.text)
                pending += part.operands
                if (value := self.env.value_at(part)) is not None and type(value.obj) in (int, float):
                    changes |= self.dynamism.number_varies(value.obj, part)
        return changes

    # Symbols

    def _symbol(self, scalar: Any, real: float, source: Source, origin: Known) -> Any:
        op = self.symbols[expression(scalar)] = RecordedOp.placeholder(scalar, self.tracer.stack())
        self.all[op] = GraphInput(real, source, origin)
        self.varying.add(source.text)
        return scalar

    def is_backed(self, scalar: Any) -> bool:
        """Tell whether a symbolic scalar follows from the inputs' sizes and numbers alone."""
        return all(symbol in self.symbols for symbol in expression(scalar).free_symbols)

    def is_of_sizes(self, scalar: Any) -> bool:
        """Tell whether a scalar is symbolic, and follows from the sizes and strides of the inputs alone."""
        if not (isinstance(scalar, SYMBOLIC) and self.is_backed(scalar)):
            return False
        return all(isinstance(self.all[op].origin.obj, torch.Tensor) for op in self.symbols_in([scalar]))

    def present_value(self, scalar: Any) -> Any:
        """Return the value of a backed symbolic scalar in the call being traced."""
        return hint_of(self.single_row.present_value(scalar))

    def require_guards_to_hold(self) -> None:
        self.single_row.require_guards_to_hold({symbol: self.all[op].real for symbol, op in self.symbols.items()})

    def symbols_in(self, examples: Iterable[Any]) -> list[RecordedOp]:
        """List the placeholders of the symbols that some examples mention, oldest first."""
        scalars = [scalar for example in examples for scalar in scalars_in(example)]
        free = {symbol for scalar in scalars for symbol in expression(scalar).free_symbols}
        return [op for symbol, op in self.symbols.items() if symbol in free]

    def keeps_changing(self, symbols: Iterable[RecordedOp]) -> bool:
        """Tell whether specializing on these symbols would cause one recompile after another."""
        origins = [self.all[op].origin for op in symbols]
        return any(self.dynamism.keeps_changing(origin.obj, origin.source) for origin in origins)

    def fixed_since(self, count: int) -> list[RecordedOp]:
        """List the symbols that operators have fixed to one value since there were `count` assumptions."""
        equations = [each for each in self.fakes.assumptions()[count:] if each.is_Equality and each.lhs.is_Symbol]
        return [self.symbols[each.lhs] for each in equations if each.rhs.is_Number and each.lhs in self.symbols]

    def pin(self, examples: Iterable[Any]) -> None:
        """Retrace with static sizes for the inputs that these examples depend on, if there are any."""
        if ops := self.symbols_in(examples):
            if self.keeps_changing(ops):
                raise KeepsChanging
            self._restart({self.all[op].origin.source.text for op in ops})

    def keep_simple(self, example: Any) -> None:
        """Retrace with fewer symbols if a size has grown so complex that sympy would take minutes over it."""
        for scalar in scalars_in(example):
            if len(divisions := divisions_in(expression(scalar))) > MAX_DIVISIONS:
                used = Counter(symbol for each in divisions for symbol in each.free_symbols if symbol in self.symbols)
                culprits = [self.all[self.symbols[symbol]] for symbol, _ in used.most_common()]
                unchanged = [given for given in culprits if given.real not in self.dynamism.history.changing_sizes]
                if culprits:
                    self._restart({(unchanged or culprits)[0].source.text})

    def _restart(self, static: set[str]) -> NoReturn:
        self.dynamism.pinned |= static
        self.tracer.retrace.restart()

    def source_of(self, scalar: Any) -> Source:
        """Return the source by which each call computes an int or a backed symbolic scalar, ahead of the graph."""
        if type(scalar) is int:
            return literal(scalar)
        original = original_expression(scalar)
        return self.source_of_expression(original if original in self.symbols else expression(scalar))

    def source_of_expression(self, form: Any) -> Source:
        if form in self.symbols:
            return self.all[self.symbols[form]].source
        if form.is_Integer:
            return literal(int(form))
        if form.is_Relational:
            return BinarySource(self.source_of_expression(form.lhs), form.rel_op, self.source_of_expression(form.rhs))
        formula, symbols = as_template(form)
        self.formulas[source := FormulaSource(formula, tuple(map(self.source_of_expression, symbols)))] = form
        return source


def _parameter_names(compiled: torch.nn.Module | None, seen: Sequence[torch.nn.Module]) -> dict[int, list[str]]:
    """Name each parameter, by its id, within the compiled module, or else within the outermost one that was seen."""
    inner = {id(child) for module in seen for child in module.children()}
    roots = [module for module in seen if id(module) not in inner]
    names: dict[int, list[str]] = {}
    for root in roots if compiled is None else [*roots, compiled]:
        own: dict[int, list[str]] = {}
        for name, parameter in root.named_parameters(remove_duplicate=False):
            own.setdefault(id(parameter), []).append(name)
        names |= own
    return names
