"""Arrays and NumPy scalars as the interpreter has them, and the tensors that hold their elements."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy
import torch

from firesteel.capture.interpreter.exits import GraphBreak, Rewind, RunInCPython
from firesteel.capture.interpreter.values import Concrete, Const, Value, Virtual, new_tuple
from firesteel.capture.tensors.recording.op_arguments import fake_of
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.kinds import Equals, Truth
from firesteel.guards.sources import literal
from firesteel.runtime.polyfills.arrays import reversed_axes, tensor_over

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
TORCH_DTYPES: dict[Any, torch.dtype] = {numpy.dtype(name): getattr(torch, name) for name in _NAMES}
NUMPY_DTYPES = {dtype: original for original, dtype in TORCH_DTYPES.items()}

# The fields of a virtual array. All but the first are for views that no tensor can be: read-only or reversed ones.
TENSOR = "<tensor>"
MADE_AT = "<made at>"  # the step at which CPython must make the view, should the program write or keep it
COPY_OF, WRITES = "<copy of>", "<writes>"  # the tensor that it only copies, and how often that had been written
REVERSED = "<reversed>"  # the axes whose strides are negative in NumPy


class Scalar:
    """A NumPy scalar that the graph computes. The real classes are plain, and so would be taken for constants."""

    __slots__ = ()
    real_type: ClassVar[type]


SCALARS: dict[torch.dtype, type[Scalar]] = {
    dtype: type(original.name, (Scalar,), {"real_type": original.type, "__slots__": (), "__module__": __name__})
    for original, dtype in TORCH_DTYPES.items()
}


def is_array(tracer: TorchTracer, value: Value) -> bool:
    return tracer.env.type_of(value) is numpy.ndarray


def is_scalar(tracer: TorchTracer, value: Value) -> bool:
    return issubclass(tracer.env.type_of(value), Scalar)


def has_elements(tracer: TorchTracer, value: Value) -> bool:
    return is_array(tracer, value) or is_scalar(tracer, value)


def new_array(tensor: Value, **fields: Value) -> Virtual:
    return Virtual(numpy.ndarray, **{TENSOR: tensor}, **fields)


def new_scalar(tracer: TorchTracer, tensor: Value) -> Virtual:
    return Virtual(SCALARS[fake_of(tracer, tensor).dtype], **{TENSOR: tensor})


def _is_twin(dtype: Any) -> bool:
    """Tell whether a dtype equals one of torch's but has scalars of another class, as `longlong` may."""
    return dtype in TORCH_DTYPES and dtype.type is not NUMPY_DTYPES[TORCH_DTYPES[dtype]].type


def torch_dtype(dtype: Any) -> torch.dtype:
    if _is_twin(dtype):
        raise GraphBreak(f"a NumPy array has the dtype {dtype.type.__name__}", f"Convert it to {dtype}.")
    if dtype not in TORCH_DTYPES:
        raise GraphBreak(f"a NumPy array has the dtype {dtype}", "Only bools, integers and real floats are compiled.")
    return TORCH_DTYPES[dtype]


def dtype_of(tracer: TorchTracer, value: Value) -> Any:
    """Return the dtype of an array or a scalar, or a dtype object itself, under a guard."""
    if not isinstance(value, Concrete):
        return NUMPY_DTYPES[fake_of(tracer, value.fields[TENSOR]).dtype]
    dtype, source = value.obj, tracer.env.source_of(value)
    if not tracer.env.is_instance(value, numpy.dtype):
        dtype, source = dtype.dtype, source.attribute("dtype")
    if type(value) is not Const:
        tracer.env.guard(Equals(source.attribute("str"), literal(dtype.str)))
    if dtype.kind not in "biufc":
        torch_dtype(dtype)
    return dtype


def as_virtual(tracer: TorchTracer, array: Value) -> Virtual:
    """Return an array or a scalar in the form that it has if it was made here. One from outside becomes an input."""
    if isinstance(array, Concrete):
        return _from_outside(tracer, array)
    assert type(array) is Virtual
    if COPY_OF in array.fields and _writes(tracer, array.fields[COPY_OF]) != tracer.constant(array.fields[WRITES]):
        require_shared(tracer, array)
    return array


def tensor_of(tracer: TorchTracer, array: Value) -> Value:
    return as_virtual(tracer, array).fields[TENSOR]


def require_shared(tracer: TorchTracer, array: Value) -> None:
    """Have CPython step in, unless the array's tensor has the very memory, and may write it."""
    if isinstance(array, Concrete):
        if MADE_AT in _from_outside(tracer, array).fields:
            raise RunInCPython
    elif MADE_AT in array.fields:
        raise Rewind(tracer.constant(array.fields[MADE_AT]))


def view_of(
    tracer: TorchTracer, base: Virtual, tensor: Value, *, is_writable: bool, backwards: tuple[int, ...]
) -> Virtual:
    """Make the array for what NumPy gives as a view of `base`, whether or not the tensor is one."""
    aliases, viewed = tracer.graph.inputs.cache.aliases, base.fields[TENSOR]
    fields = {name: value for name, value in base.fields.items() if name not in (TENSOR, REVERSED)}
    if backwards:
        fields[REVERSED] = Const(backwards)
    if COPY_OF not in fields and aliases(fake_of(tracer, tensor)) is not aliases(fake_of(tracer, viewed)):
        fields |= {COPY_OF: viewed, WRITES: Const(_writes(tracer, viewed))}
    if fields or not is_writable:
        fields.setdefault(MADE_AT, Const(tracer.step))
    return new_array(tensor, **fields)


def _writes(tracer: TorchTracer, tensor: Value) -> int:
    """Count the writes that may have reached a tensor. Inputs may overlap."""
    inputs, fake = tracer.graph.inputs, fake_of(tracer, tensor)
    return inputs.writes() if inputs.aliased_by(fake) else inputs.cache.aliases(fake).writes


def _from_outside(tracer: TorchTracer, given: Concrete) -> Virtual:
    """Each call makes the tensor anew, ahead of the graph. A guard on it is one on the array."""
    env = tracer.env
    array = env.canonical(given)
    assert isinstance(array, Concrete)
    real, source = array.obj, env.source_of(array)
    if real.dtype not in TORCH_DTYPES:
        torch_dtype(dtype_of(tracer, array))
    if _is_twin(real.dtype):
        env.guard(Equals(source.attribute("dtype").attribute("char"), literal(real.dtype.char)))
        torch_dtype(real.dtype)
    is_odd = not real.flags.aligned or any(stride % real.itemsize for stride in real.strides)
    if is_odd:
        env.guard(Equals(source.attribute("strides"), literal(real.strides)))
        raise GraphBreak("the elements of a NumPy array are not aligned", "Pass a copy of it.")
    env.guard(Truth(source.attribute("flags").attribute("behaved"), real.flags.behaved))
    axes = reversed_axes(real)
    is_plain = real.flags.behaved and not axes
    if not is_plain:
        env.guard(Truth(source.attribute("flags").attribute("aligned")))
        env.guard(Equals(env.refer_to(reversed_axes).call(source), literal(axes)))
    share = torch.from_numpy if is_plain else tensor_over
    tensor = env.value_at(env.refer_to(share).call(source)) or tracer.compute(share(real), share, array)
    tensor.typed = True
    if is_plain:
        return new_array(tensor)
    ordered = record(tracer, torch.flip, (tensor, new_tuple(map(Const, axes)))) if axes else tensor
    return view_of(tracer, new_array(tensor), ordered, is_writable=False, backwards=axes)
