"""Converts the interpreter's values to the arguments of a recorded operation."""

import enum
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from firesteel.capture.interpreter.exits import GraphBreak, WillRaise
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value, Virtual, is_plain, new_tuple, shown_type
from firesteel.capture.tensors.recording.op_recorder import is_changing, number_argument
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.torch_api.autograd import no_torch_function
from firesteel.torch_api.overrides import no_torch_dispatch
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES
from firesteel.torch_api.tracing import has_symbolic_geometry

_NEVER_OVERRIDE = frozenset({torch.Tensor, torch.nn.Parameter, tuple, list, torch.Size, slice})


class ForeignArgument(GraphBreak):
    """An argument is an object that no graph can hold."""


def is_tensor(tracer: TorchTracer, value: Value) -> bool:
    return tracer.env.is_instance(value, torch.Tensor)


def needs_dispatch(tracer: TorchTracer, value: Value) -> bool:
    """Tell whether a value overrides torch's operators, or is an instance of a tensor subclass that was made here."""
    cls = tracer.env.type_of(value)
    if cls in _NEVER_OVERRIDE or is_plain(cls):
        return False
    is_made_here = type(value) is Virtual and issubclass(cls, torch.Tensor)
    return is_made_here or has_torch_function(tracer, value) or is_wrapper(tracer, value)


def has_torch_function(tracer: TorchTracer, value: Value) -> bool:
    cls = tracer.env.type_of(value)
    if cls in _NEVER_OVERRIDE or is_plain(cls):
        return False
    handler = tracer.class_attribute(cls, "__torch_function__")
    return handler is not None and not tracer.env.same(handler, Const(no_torch_function))


def has_torch_dispatch(tracer: TorchTracer, cls: type) -> bool:
    if cls in _NEVER_OVERRIDE or not issubclass(cls, torch.Tensor):
        return False
    handler = tracer.class_attribute(cls, "__torch_dispatch__")
    return handler is not None and not tracer.env.same(handler, Const(no_torch_dispatch))


def is_wrapper(tracer: TorchTracer, value: Value) -> bool:
    return has_torch_dispatch(tracer, tracer.env.type_of(value))


def require_plain(tracer: TorchTracer, value: Value) -> None:
    """Break the graph at such a value, where it has not come by way of `capture/tensors/subclasses`."""
    if needs_dispatch(tracer, value):
        reason = f"a {tracer.env.type_of(value).__name__} is used where only a plain tensor can be compiled"
        raise GraphBreak(reason, "Pass a plain tensor, as `as_subclass(torch.Tensor)` gives, or accept the split.")


def op_of(tracer: TorchTracer, value: Value) -> RecordedOp:
    require_plain(tracer, value)
    if not is_tensor(tracer, value):
        raise WillRaise(f"a {tracer.env.type_of(value).__name__} is used as a tensor")
    return tracer.graph.op_of(value)


def fake_of(tracer: TorchTracer, value: Value) -> Any:
    return op_of(tracer, value).example


def is_numpy_scalar(tracer: TorchTracer, value: Value) -> bool:
    """Tell whether a value is a NumPy scalar that the graph computes."""
    return type(value) is Virtual and shown_type(value.cls).__module__ == "numpy" and is_plain(shown_type(value.cls))


def is_numpy(tracer: TorchTracer, value: Value) -> bool:
    cls = tracer.env.type_of(value)
    return (cls.__module__, cls.__name__) == ("numpy", "ndarray") or is_numpy_scalar(tracer, value)


def _from_numpy(data: Any, takes_arrays: bool) -> Any:
    return torch.from_numpy(data.__array__()) if takes_arrays else data.item()


class OpArguments:
    """Converts one call's values, and collects the tensors and symbolic numbers among them."""

    def __init__(self, tracer: TorchTracer, *, specialise: bool = False, arrays: bool = False) -> None:
        self.tracer = tracer
        self.tensors: dict[int, Value] = {}  # by the identity of their fakes
        self.ops: list[RecordedOp] = []  # those of the tensors
        self.numbers: list[RecordedOp] = []
        self._specialise = specialise
        self._arrays = arrays

    @property
    def symbolic(self) -> bool:
        return bool(self.numbers) or any(has_symbolic_geometry(op.example) for op in self.ops)

    def convert(self, value: Value) -> Any:
        tracer, env = self.tracer, self.tracer.env
        cls = env.type_of(value)
        if cls in (int, float, bool):
            return self._number(value)
        if issubclass(cls, torch.Tensor):
            op = op_of(tracer, value)
            self.tensors.setdefault(id(op.example), value)
            self.ops.append(op)
            return op
        if is_plain(cls):
            return self._numpy_scalar(value) if cls.__module__ == "numpy" else env.constant(value)
        if cls is slice:
            return slice(*[self.convert(env.field(value, name)) for name in ("start", "stop", "step")])
        require_plain(tracer, value)
        if issubclass(cls, (tuple, list)):
            return (list if issubclass(cls, list) else tuple)(map(self.convert, tracer.items(value).all()))
        if (is_numpy if self._arrays else is_numpy_scalar)(tracer, value):
            return self.convert(tracer.apply(_from_numpy, value, Const(self._arrays)))
        if isinstance(value, (Const, Known)):
            if cls is torch.Generator:
                return self._generator(value)
            if isinstance(value.obj, type):
                return env.constant(value)
            if isinstance(value.obj, enum.Enum):
                member = env.constant(value)
                base = next((base for base in (int, float, str) if isinstance(member, base)), None)
                return member if base is None else base(member.value)
        raise ForeignArgument(f"a {cls.__name__} is passed to a tensor operation")

    def _number(self, value: Value) -> Any:
        if type(value) is Const:
            return value.obj
        if self._specialise and (type(value) is not Symbolic or self.tracer.graph.is_backed(value)):
            return self.tracer.constant(value)
        argument = number_argument(self.tracer.graph, value)
        if type(argument) is RecordedOp and type(argument.example) in SYMBOLIC_TYPES:
            self.numbers.append(argument)
        return argument

    def _generator(self, value: Const | Known) -> Any:
        """A generator of the CPU is an input, so one graph serves them all. A user's back end gets a constant."""
        graph = self.tracer.graph
        if value.obj.device.type != "cpu" or callable(self.tracer.retrace.options.backend):
            return self.tracer.env.constant(value)
        return graph.inputs.generator(value if type(value) is Known else graph.known(value))

    def _numpy_scalar(self, value: Value) -> Any:
        assert isinstance(value, (Const, Known))
        number = value.obj.item()
        if self._arrays or type(number) not in (int, float):  # in a literal, its own type decides the dtype
            return self.tracer.env.constant(value)
        if type(value) is Const:
            return number
        return self._number(self.tracer.compute_method(number, value, "item"))


# Subscripts and sizes that hold a changing int or a 0-d int tensor, on which torch would specialize

# Eager accepts a 0-d int tensor as a size in these.
_SIZED_FACTORIES = frozenset("zeros ones empty full rand randn arange randperm".split())
_SIZED_METHODS = frozenset(
    "view reshape expand repeat narrow topk split pad new_zeros new_ones new_empty new_full".split()
)


def keep_ints_symbolic(
    tracer: TorchTracer, function: Any, name: str, args: Sequence[Value]
) -> tuple[Any, Sequence[Value]]:
    """Return an equivalent call that keeps such ints symbolic."""
    if name in ("__getitem__", "__setitem__") and len(args) > 1:
        if name == "__getitem__" and tracer.graph.batch_levels and (indices := _batched_indices(tracer, args[1])):
            return torch.ops.aten.index.Tensor, (args[0], indices)
        return function, (*_select_changing(tracer, *args[:2]), *args[2:])
    if name in _SIZED_METHODS or name in _SIZED_FACTORIES:
        first = name in _SIZED_METHODS
        return function, (*args[:first], *(_with_ints(tracer, arg) for arg in args[first:]))
    return function, args


def _select_changing(tracer: TorchTracer, tensor: Value, index: Value) -> tuple[Value, Value]:
    """Apply the changing ints with `select`, ahead of the rest as eager does. Return the view and the rest."""
    given = list(tracer.items(index).all()) if tracer.env.type_of(index) is tuple else [index]
    items = [_with_int_bounds(tracer, _without_numpy_scalar(tracer, item)) for item in given]
    index = index if items == given else new_tuple(items)
    if not any(_changes(tracer, item) for item in items):
        return tensor, index
    widths: list[Any] = [_width(tracer, item) for item in items]
    rank = fake_of(tracer, tensor).dim()
    if None in widths or widths.count(...) > 1 or (used := sum(each for each in widths if each is not ...)) > rank:
        return tensor, index
    widths = [rank - used if each is ... else each for each in widths]
    for position in reversed(range(len(items))):
        if _changes(tracer, items[position]):
            place = tracer.apply(operator.index, items.pop(position))
            tensor = tracer.apply(torch.Tensor.select, tensor, Const(sum(widths[:position])), place)
    return tensor, new_tuple(items)


def _batched_indices(tracer: TorchTracer, index: Value) -> Value | None:
    """Under vmap a 0-d int tensor may be batched, and must gather. Return the subscript as a tuple of tensors."""
    items = list(tracer.items(index).all()) if tracer.env.type_of(index) is tuple else [index]
    in_tensors = [_holds_an_int(tracer, item) for item in items]
    if not any(in_tensors) or not all(held or tracer.env.type_of(item) is int for held, item in zip(in_tensors, items)):
        return None
    like = items[in_tensors.index(True)]
    return new_tuple([
        item if held else tracer.apply(torch.Tensor.new_full, like, new_tuple([]), item)
        for held, item in zip(in_tensors, items)
    ])  # fmt: skip


def _with_ints(tracer: TorchTracer, sizes: Value) -> Value:
    """Replace each 0-d int tensor in a size, or in a sequence of sizes, by its value."""
    if tracer.env.type_of(sizes) in (tuple, list):
        given = tracer.items(sizes).all()
        if any(_holds_an_int(tracer, size) for size in given):
            return new_tuple([_with_ints(tracer, size) for size in given])
    return tracer.apply(operator.index, sizes) if _holds_an_int(tracer, sizes) else sizes


def _holds_an_int(tracer: TorchTracer, value: Value) -> bool:
    if not is_tensor(tracer, value):
        return False
    fake = fake_of(tracer, value)
    return not fake.dim() and fake.dtype in (torch.int64, torch.int32, torch.int16, torch.int8)


def _changes(tracer: TorchTracer, item: Value) -> bool:
    if tracer.env.type_of(item) is int:
        return is_changing(tracer.graph, item)
    return _holds_an_int(tracer, item)


def _without_numpy_scalar(tracer: TorchTracer, item: Value) -> Value:
    return tracer.apply(operator.index, item) if is_numpy_scalar(tracer, item) else item


def _with_int_bounds(tracer: TorchTracer, item: Value) -> Value:
    if tracer.env.type_of(item) is not slice:
        return item
    bounds = {name: tracer.env.field(item, name) for name in ("start", "stop", "step")}
    held = {name: bound for name, bound in bounds.items() if is_tensor(tracer, bound) or is_numpy(tracer, bound)}
    read = {name: tracer.apply(operator.index, bound) for name, bound in held.items()}
    return Virtual(slice, **bounds | read) if read else item


def _width(tracer: TorchTracer, item: Value) -> Any:
    """Return how many dimensions an item of a subscript consumes: a number, `...`, or None if it is unusual."""
    cls = tracer.env.type_of(item)
    if is_tensor(tracer, item):
        fake = fake_of(tracer, item)
        return fake.dim() if fake.dtype in (torch.bool, torch.uint8) else 1
    if cls is list:
        return 1 if all(tracer.env.type_of(each) is int for each in tracer.items(item).all()) else None
    return {int: 1, slice: 1, type(None): 0, type(...): ...}.get(cls)


def with_stand_ins(tracer: TorchTracer, stand_in: Callable[[Value], Any], value: Value) -> Any:
    """Make a real argument for a dry run: its tuples, lists and slices, around a `stand_in` for each other value."""
    cls, inner = tracer.env.type_of(value), partial(with_stand_ins, tracer, stand_in)
    if issubclass(cls, (tuple, list)):
        return (list if cls is list else tuple)(map(inner, tracer.items(value).all()))
    if cls is slice:
        return slice(*[inner(tracer.env.field(value, name)) for name in ("start", "stop", "step")])
    return stand_in(value)
