"""Models of the queries on a tensor: its sizes, dtype, device, autograd flags, and value as a Python number."""

import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import gets, models, models_each, polyfills, sets
from firesteel.capture.interpreter.values import ABSENT, NONE, Const, Known, Symbolic, Value, new_tuple
from firesteel.capture.tensors.models.sparse_rows import sparse_attribute
from firesteel.capture.tensors.recording.op_arguments import fake_of, is_tensor, op_of
from firesteel.capture.tensors.recording.op_recorder import DATA_HINT, assume, expected_truth
from firesteel.capture.tensors.recording.operator_calls import call_now, confine_leaf, record
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.capture.tensors.subclasses.torch_function import overridable_attribute
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.autograd import version, view_base
from firesteel.torch_api.fakes.mode import data_dependent_errors
from firesteel.torch_api.symbolic import constant_of
from firesteel.torch_api.tracing import TensorBase, function_modes_hidden

MAX_LISTED = 256  # elements that `tolist` keeps in the graph
MAX_LISTED_FLOATS = 8  # which give no sizes, so each is only a cost
_DEVICE_FLAGS = "is_cpu is_cuda is_meta is_mps is_xpu is_xla is_ipu is_maia is_mtia is_vulkan"
_LAYOUT_FLAGS = "is_sparse is_sparse_csr is_mkldnn is_nested is_quantized"
# The guards on an input fix these, and so those of every tensor that is computed from it.
_FIXED = frozenset(f"dtype device layout ndim itemsize requires_grad {_DEVICE_FLAGS} {_LAYOUT_FLAGS}".split())
_VIEWS = frozenset("T mT H mH real imag data".split())
_FIXED_METHODS = "dim ndimension element_size is_floating_point is_complex is_signed is_conj is_neg get_device".split()


def _unused_input(tracer: TorchTracer, tensor: Value) -> Known | None:
    """Return the tensor if it comes from outside and no operation has used it. A query then costs one guard."""
    if type(tensor) is Symbolic:
        return None
    graph = tracer.graph
    graph.modes.require_plain_dispatch()
    known = graph.known(tensor)
    return None if graph.has_inputs and id(known.obj) in graph.inputs.tensors else known


@gets(TensorBase)
@overridable_attribute
def get_attribute(tracer: TorchTracer, tensor: Value, name: str) -> Value:
    env = tracer.env
    if (of_sparse := sparse_attribute(tracer, tensor, name)) is not None:
        return of_sparse
    if name in _FIXED:
        if known := _unused_input(tracer, tensor):
            return env.known(getattr(known.obj, name), known.source.attribute(name), typed=True)
        return Const(getattr(fake_of(tracer, tensor), name))
    if name == "shape":
        return size(tracer, tensor)
    if name in _VIEWS:
        return record(tracer, getattr, (tensor, Const(name)))
    if name == "nbytes":
        return tracer.apply(operator.mul, numel(tracer, tensor), get_attribute(tracer, tensor, "itemsize"))
    if type(tensor) is Symbolic:
        env.require_identity(tensor)
        return _autograd_attribute(tensor, name)
    is_of_history = name in ("is_leaf", "grad_fn", "retains_grad", "_base")
    if name == "grad" or (is_of_history and _history_is_unchanged(tracer, tensor)):
        return env.field(tensor, name)
    raise GraphBreak(f"a tensor's `{name}` is read")


def _history_is_unchanged(tracer: TorchTracer, tensor: Value) -> bool:
    if _unused_input(tracer, tensor):
        return True
    fake = fake_of(tracer, tensor)
    return version(fake) == 0 or not fake.requires_grad


def _autograd_attribute(tensor: Symbolic, name: str) -> Value:
    if name == "is_leaf":
        return Const(tensor.example.is_leaf)
    if name == "grad" and name in tensor.fields:
        return tensor.fields[name]
    if name in ("grad", "grad_fn") and not tensor.example.requires_grad:
        return NONE
    raise RunInCPython  # only the real tensor knows


@sets(TensorBase)
@overridable_attribute
def set_attribute(tracer: TorchTracer, tensor: Value, name: str, value: Value) -> None:
    env = tracer.env
    if name == "requires_grad" and env.same(get_attribute(tracer, tensor, name), value):
        return
    if name == "requires_grad" and type(tensor) is Symbolic and env.is_object(value, True):
        return _make_leaf(tracer, tensor)
    if name != "grad" or type(tensor) is Symbolic:
        raise RunInCPython
    if value is ABSENT or env.is_object(value, None):
        return env.set_field(tensor, name, NONE)
    fake, gradient = (fake_of(tracer, each) for each in (tensor, value))
    if fake is gradient or (fake.dtype, fake.device, fake.shape) != (gradient.dtype, gradient.device, gradient.shape):
        raise RunInCPython
    env.set_field(tensor, name, value)


def _make_leaf(tracer: TorchTracer, tensor: Symbolic) -> None:
    fake = tensor.example
    is_input = any(op.example is fake for op in tracer.graph.inputs.tensors.values())
    in_inference = tracer.graph.modes.initial(torch.is_inference_mode_enabled)
    if is_input or in_inference or not fake.is_floating_point() or view_base(fake) is not fake:
        raise RunInCPython
    confine_leaf(tracer, tracer.graph.add("requires_grad_", (tensor.node,), {}, fake))
    with tracer.graph.on_fakes(symbolic=False):
        fake.requires_grad_()


@models(Tensor.requires_grad_)
def requires_grad_(tracer: TorchTracer, tensor: Value, requires_grad: Value = Const(True)) -> Value:
    set_attribute(tracer, tensor, "requires_grad", requires_grad)
    return tensor


@models_each(*(vars(owner)[name] for owner in (TensorBase, torch) for name in _FIXED_METHODS if name in vars(owner)))
def fixed_method(function: Any, tracer: TorchTracer, input: Value) -> Value:
    name = function.__name__
    if is_tensor(tracer, input) and (known := _unused_input(tracer, input)):
        return tracer.compute_method(getattr(known.obj, name)(), known, name)
    return Const(getattr(fake_of(tracer, input), name)())


# Sizes


def _measure(tracer: TorchTracer, op: RecordedOp, method: str, number: Any, *args: int) -> Value:
    if type(number := constant_of(number)) is int:
        return Const(number)
    graph = tracer.graph
    return graph.number(graph.add(method, (op, *args), {}, number, optional=True))


def _per_dimension(method: str, cls: type, tracer: TorchTracer, tensor: Value, dim: Value = NONE) -> Value:
    op = op_of(tracer, tensor)
    numbers = getattr(op.example, method)()
    if method == "stride":
        tracer.graph.inputs.single_row.require_same_layout(op.example, "a tensor whose strides are read")
    if (index := tracer.constant(dim)) is None:
        return new_tuple([_measure(tracer, op, method, each, at) for at, each in enumerate(numbers)], cls)
    if type(index) is bool or not hasattr(index, "__index__") or not -len(numbers) <= index < len(numbers):
        raise WillRaise(f"a tensor has no dimension {index!r}")
    return _measure(tracer, op, method, numbers[index], int(index))


size = models(Tensor.size)(partial(_per_dimension, "size", torch.Size))
models(Tensor.stride)(partial(_per_dimension, "stride", tuple))
models(Tensor.__len__)(lambda tracer, tensor: size(tracer, tensor, Const(0)))


@models(Tensor.numel, Tensor.nelement, torch.numel)
def numel(tracer: TorchTracer, input: Value) -> Value:
    op = op_of(tracer, input)
    return _measure(tracer, op, "numel", op.example.numel())


@models(Tensor.storage_offset)
def storage_offset(tracer: TorchTracer, tensor: Value) -> Value:
    tracer.env.require_identity(tensor)
    op = op_of(tracer, tensor)
    tracer.graph.inputs.single_row.require_same_layout(op.example, "a tensor whose offset is read")
    within = _measure(tracer, op, "storage_offset", op.example.storage_offset())
    if (given := tracer.graph.inputs.aliased_by(op.example)) is None:
        return within
    if given.real.element_size() != op.example.element_size():
        raise RunInCPython
    start = tracer.compute_method(given.real.storage_offset(), given.origin, "storage_offset")
    return tracer.apply(operator.add, start, within)


@models_each(Tensor.is_contiguous, Tensor.is_same_size, torch.is_same_size, torch.result_type, Tensor.dim_order)
def metadata_query(function: Callable[..., Any], tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    """Model a function whose result depends only on the metadata of its tensors."""

    def example(value: Value) -> Any:
        return fake_of(tracer, value) if is_tensor(tracer, value) else tracer.constant(value)

    def ask(fakes: Any, named: Any) -> Any:
        try:
            with tracer.graph.on_fakes(symbolic=False):
                return function(*fakes, **named)
        except data_dependent_errors():
            raise GraphBreak(f"`{function.__name__}` depends on the data of a tensor", DATA_HINT) from None

    def query(*fakes: Any, **named: Any) -> Any:
        call = fakes, named
        tensors = list(leaves(call, Tensor))
        with tracer.graph.inputs.single_row.shadowing(function.__name__, ask, call, tensors, function) as answers:
            answers.append(ask(*call))
        return answers[0]

    return Const(call_now(query, example, args, kwargs))


@models(Tensor.is_inference, torch.is_inference)
def is_inference(tracer: TorchTracer, input: Value) -> Value:
    op = op_of(tracer, input)
    if given := tracer.graph.inputs.aliased_by(op.example):
        return tracer.compute_method(given.real.is_inference(), given.origin, "is_inference")
    return Const(tracer.graph.modes.initial(torch.is_inference_mode_enabled))


@models(Tensor.type)
def tensor_type(tracer: TorchTracer, tensor: Value, /, *args: Value, **kwargs: Value) -> Value:
    if args or kwargs:
        return record(tracer, Tensor.type, (tensor, *args), kwargs)
    fake = fake_of(tracer, tensor)
    return Const(torch.empty(0, dtype=fake.dtype, device=fake.device).type())


# Values


@models(Tensor.item)
def _item(tracer: TorchTracer, tensor: Value) -> Value:
    if fake_of(tracer, tensor).is_complex():
        raise GraphBreak("a complex number is read from a tensor")
    return _constant_item(tracer, tensor) or record(tracer, Tensor.item, (tensor,))


def _constant_item(tracer: TorchTracer, tensor: Value) -> Value | None:
    return None if fake_of(tracer, tensor).dim() else _constant_list(tracer, tensor)


@models(Tensor.__int__)
def to_int(tracer: TorchTracer, tensor: Value) -> Value:
    if fake_of(tracer, tensor).dtype is torch.bool:
        tensor = record(tracer, Tensor.long, (tensor,))
    return tracer.apply(int, _item(tracer, tensor))


@models(Tensor.__float__)
def to_float(tracer: TorchTracer, tensor: Value) -> Value:
    if not fake_of(tracer, tensor).is_floating_point():
        return tracer.apply(float, to_int(tracer, tensor))
    return _item(tracer, tensor)


@models(Tensor.__index__)
def to_index(tracer: TorchTracer, tensor: Value) -> Value:
    if fake_of(tracer, tensor).is_floating_point():
        raise WillRaise("a tensor of floats is used as an index")
    return to_int(tracer, tensor)


@models(Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)
def to_bool(tracer: TorchTracer, input: Value) -> Value:
    if type(input) is Symbolic and input.example.constant is not None and input.example.numel() == 1:
        return Const(bool(tracer.constant(_item(tracer, input))))  # a literal
    if (constant := _constant_item(tracer, input)) is not None:
        return Const(bool(tracer.constant(constant)))
    if (expected := expected_truth(tracer)) is None:
        raise GraphBreak("a branch depends on the data of a tensor", DATA_HINT)
    truth = _item(tracer, record(tracer, Tensor.bool, (input,)))
    assert type(truth) is Symbolic
    assume(tracer.graph, truth, expected)
    return Const(expected)


@models(Tensor.tolist)
def to_list(tracer: TorchTracer, tensor: Value) -> Value:
    op = op_of(tracer, tensor)
    if (listed := _constant_list(tracer, tensor)) is not None:
        return listed
    count = tracer.constant(numel(tracer, tensor))
    is_data = op.example.is_floating_point() and not tracer.retrace.options.fullgraph
    if count > (MAX_LISTED_FLOATS if is_data else MAX_LISTED) or op.example.is_complex():
        raise RunInCPython  # one real call is quicker than an `item` for each element
    if not op.example.dim():
        return _item(tracer, tensor)
    return new_list([to_list(tracer, row) for row in tracer.unpack(record(tracer, Tensor.unbind, (tensor,)))])


@polyfills(Tensor.equal, torch.equal)
def equal(input: Tensor, other: Tensor) -> object:
    return input.shape == other.shape and (input == other).all().item()


@polyfills(Tensor.allclose, torch.allclose)
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> object:
    return torch.isclose(input, other, rtol, atol, equal_nan).all().item()


# Small tensors that are made from constants alone are evaluated, as in `torch.arange(2, n).tolist()`

MAX_CONSTANT_ELEMENTS = 4096
MAX_CONSTANT_OPS = 64
_FACTORIES = "arange linspace tensor as_tensor ones zeros full"
# These give the same bits in the graph as here, since they only move or compare elements.
_EXACT = """getitem unbind view reshape flatten squeeze unsqueeze flip cat stack clone detach contiguous to cpu long
    int float bool eq ne lt le gt ge all any max min neg abs"""
_EXACT_ON_INTS = "add sub mul floordiv mod pow sum prod cumsum"
FOLDABLE = frozenset(f"{_FACTORIES} {_EXACT} {_EXACT_ON_INTS}".split())


class _NotConstant(Exception):
    """The tensor may differ from call to call."""


def _constant_list(tracer: TorchTracer, tensor: Value) -> Value | None:
    """Return what `tolist` gives, or None if the tensor may differ from call to call."""
    if type(tensor) is Symbolic:
        done: dict[RecordedOp, Any] = {}
        with suppress(_NotConstant), function_modes_hidden():
            real = _evaluate(tracer, tensor.node, done)
            if not _may_be_written(tracer, done):
                tracer.graph.evaluated.update(done)
                return folding.adopt(tracer, real.tolist(), None)
    return None


def _may_be_written(tracer: TorchTracer, ops: Iterable[RecordedOp]) -> bool:
    """Tell whether any other operator uses this memory. Some, like `_foreach_add_`, write without bumping a version."""
    if tracer.graph.loop_depth and not set(ops) <= set(tracer.graph.ops):
        return True  # by the rest of the turn
    aliases = tracer.graph.inputs.cache.aliases
    watched = {aliases(op.example) for op in ops if isinstance(op.example, torch.Tensor)}
    others = [(op.args, op.kwargs) for op in tracer.graph.ops if _name(op) not in FOLDABLE or "out" in op.kwargs]
    operands = leaves(others, RecordedOp)
    return any(isinstance(each.example, torch.Tensor) and aliases(each.example) in watched for each in operands)


def _name(op: RecordedOp) -> str:
    return op.target if isinstance(op.target, str) else getattr(op.target, "__name__", "")


def _evaluate(tracer: TorchTracer, op: RecordedOp, done: dict[RecordedOp, Any]) -> Any:
    if op not in done:
        done[op] = None
        if len(done) > MAX_CONSTANT_OPS or not _is_repeatable(tracer, op):
            raise _NotConstant
        args, kwargs = map_leaves(lambda operand: _evaluate(tracer, operand, done), (op.args, op.kwargs), RecordedOp)
        try:
            done[op] = op.function(*args, **kwargs)
        except synchronous(Exception):  # the graph will fail too, at the right moment
            raise _NotConstant from None
    return done[op]


def _is_repeatable(tracer: TorchTracer, op: RecordedOp) -> bool:
    if not isinstance(op.target, str) and getattr(op.target, "__module__", None) not in ("torch", "_operator"):
        return False
    results = op.example if isinstance(op.example, (tuple, list)) else [op.example]
    if "out" in op.kwargs or not all(_is_small_and_unwritten(tracer, each) for each in results):
        return False
    if _name(op) in _EXACT_ON_INTS.split():
        return not any(each.is_floating_point() for each in results)
    return _name(op) in FOLDABLE


def _is_small_and_unwritten(tracer: TorchTracer, fake: Any) -> bool:
    if not isinstance(fake, torch.Tensor) or not fake.is_cpu or fake.is_complex():
        return False
    count = fake.numel()
    return type(count) is int and count <= MAX_CONSTANT_ELEMENTS and not tracer.graph.inputs.cache.aliases(fake).writes
