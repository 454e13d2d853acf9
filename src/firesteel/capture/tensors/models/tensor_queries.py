"""Models of the queries on a tensor: its sizes, dtype, device, autograd flags, and value as a Python number."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import gets, models, polyfills, sets
from firesteel.capture.interpreter.values import ABSENT, NONE, Const, Known, Symbolic, Value, new_tuple
from firesteel.capture.tensors.models.shared import errors_left_to_eager, fold
from firesteel.capture.tensors.recording import constant_tensors
from firesteel.capture.tensors.recording.op_arguments import fake_of, is_tensor, op_of, require_plain
from firesteel.capture.tensors.recording.op_recorder import DATA_HINT
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.symbolic_numbers import assume, expected_truth
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.torch_api.autograd import version
from firesteel.torch_api.fakes.mode import data_dependent_errors
from firesteel.torch_api.symbolic import constant_of
from firesteel.torch_api.tracing import TensorBase

MAX_LISTED = 256  # elements that `tolist` keeps in the graph
_DEVICE_FLAGS = "is_cpu is_cuda is_meta is_mps is_xpu is_xla is_ipu is_maia is_mtia is_vulkan"
_LAYOUT_FLAGS = "is_sparse is_sparse_csr is_mkldnn is_nested is_quantized"
# The guards on an input fix these, and so those of every tensor that is computed from it.
_FIXED = frozenset(f"dtype device layout ndim itemsize requires_grad {_DEVICE_FLAGS} {_LAYOUT_FLAGS}".split())
_VIEWS = frozenset("T mT H mH real imag data".split())
_FIXED_METHODS = "dim ndimension element_size is_floating_point is_complex is_signed is_conj is_neg get_device"


def _unused_input(tracer: TorchTracer, tensor: Value) -> Known | None:
    """Return the tensor if it comes from outside and no operation has used it. A query then costs one guard."""
    if type(tensor) is Symbolic:
        return None
    require_plain(tracer, tensor)
    graph = tracer.graph
    graph.modes.require_plain_dispatch()
    known = graph.known(tensor)
    return None if graph.has_inputs and id(known.obj) in graph.inputs.tensors else known


@gets(TensorBase)
def get_attribute(tracer: TorchTracer, tensor: Value, name: str) -> Value:
    env = tracer.env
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
    require_plain(tracer, tensor)
    if type(tensor) is Symbolic:
        return _autograd_attribute(tensor, name)
    if name == "grad":
        return env.field(tensor, name)
    if name in ("is_leaf", "grad_fn", "retains_grad", "_base") and _history_is_unchanged(tracer, tensor):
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
def set_attribute(tracer: TorchTracer, tensor: Value, name: str, value: Value) -> None:
    env = tracer.env
    require_plain(tracer, tensor)
    if name == "requires_grad" and env.same(get_attribute(tracer, tensor, name), value):
        return
    if name != "grad" or type(tensor) is Symbolic:
        raise RunInCPython
    if value is ABSENT or env.is_object(value, None):
        return env.set_field(tensor, name, NONE)
    fake, gradient = (fake_of(tracer, each) for each in (tensor, value))
    if fake is gradient or (fake.dtype, fake.device, fake.shape) != (gradient.dtype, gradient.device, gradient.shape):
        raise RunInCPython
    env.set_field(tensor, name, value)


@models(Tensor.requires_grad_)
def requires_grad_(tracer: TorchTracer, tensor: Value, requires_grad: Value = Const(True)) -> Value:
    set_attribute(tracer, tensor, "requires_grad", requires_grad)
    return tensor


def _fixed_method(name: str, tracer: TorchTracer, input: Value) -> Value:
    if is_tensor(tracer, input) and (known := _unused_input(tracer, input)):
        return tracer.compute_method(getattr(known.obj, name)(), known, name)
    return Const(getattr(fake_of(tracer, input), name)())


for _name in _FIXED_METHODS.split():
    models(*filter(None, (getattr(Tensor, _name), vars(torch).get(_name))))(partial(_fixed_method, _name))


# Sizes


def _measure(tracer: TorchTracer, op: RecordedOp, method: str, number: Any, *args: int) -> Value:
    if type(number := constant_of(number)) is int:
        return Const(number)
    graph = tracer.graph
    return graph.number(graph.add(method, (op, *args), {}, number, optional=True))


def _per_dimension(method: str, cls: type, tracer: TorchTracer, tensor: Value, dim: Value = NONE) -> Value:
    op = op_of(tracer, tensor)
    numbers = getattr(op.example, method)()
    if (index := tracer.constant(dim)) is None:
        return new_tuple([_measure(tracer, op, method, each, at) for at, each in enumerate(numbers)], cls)
    if type(index) is bool or not hasattr(index, "__index__") or not -len(numbers) <= index < len(numbers):
        raise WillRaise(f"a tensor has no dimension {index!r}")
    return _measure(tracer, op, method, numbers[index], int(index))


size = models(Tensor.size)(partial(_per_dimension, "size", torch.Size))
stride = models(Tensor.stride)(partial(_per_dimension, "stride", tuple))


@models(Tensor.numel, Tensor.nelement, torch.numel)
def numel(tracer: TorchTracer, input: Value) -> Value:
    op = op_of(tracer, input)
    return _measure(tracer, op, "numel", op.example.numel())


@models(Tensor.__len__)
def length(tracer: TorchTracer, tensor: Value) -> Value:
    return size(tracer, tensor, Const(0))


@models(Tensor.storage_offset)
def storage_offset(tracer: TorchTracer, tensor: Value) -> Value:
    op = op_of(tracer, tensor)
    within = _measure(tracer, op, "storage_offset", op.example.storage_offset())
    if (given := tracer.graph.inputs.aliased_by(op.example)) is None:
        return within
    if given.real.element_size() != op.example.element_size():
        raise RunInCPython
    start = tracer.compute_method(given.real.storage_offset(), given.origin, "storage_offset")
    return tracer.apply(operator.add, start, within)


def _metadata_query(function: Callable[..., Any], tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    """Model a function whose result depends only on the metadata of its tensors."""

    def example(value: Value) -> Any:
        return fake_of(tracer, value) if is_tensor(tracer, value) else tracer.constant(value)

    positional = list(map(example, args))
    named = {name: example(value) for name, value in kwargs.items()}
    with errors_left_to_eager():
        try:
            with tracer.graph.on_fakes(symbolic=False):
                return Const(function(*positional, **named))
        except data_dependent_errors():
            raise GraphBreak(f"`{function.__name__}` depends on the data of a tensor", DATA_HINT) from None


for _function in (Tensor.is_contiguous, Tensor.is_same_size, torch.is_same_size, torch.result_type, Tensor.dim_order):
    models(_function)(partial(_metadata_query, _function))


models(torch.promote_types)(partial(fold, torch.promote_types))
models(torch.can_cast)(partial(fold, torch.can_cast))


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
    return None if fake_of(tracer, tensor).dim() else constant_tensors.listed(tracer, tensor)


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
    if (listed := constant_tensors.listed(tracer, tensor)) is not None:
        return listed
    count = tracer.constant(numel(tracer, tensor))
    if count > MAX_LISTED or op.example.is_complex():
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
