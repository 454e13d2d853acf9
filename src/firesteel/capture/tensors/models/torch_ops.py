"""The one model for all of torch's operators, and the models of custom operators and `torch.distributed`."""

import dis
import sys
import types
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from firesteel.capture.interpreter.attributes import ON_DEMAND
from firesteel.capture.interpreter.exits import RunInCPython, SideExit, throw
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Keywords, Model, Outcome, Tracer, models, register_in, rule
from firesteel.capture.interpreter.values import Concrete, Const, Known, Value, new_tuple
from firesteel.capture.tensors.recording.dynamism import KeepsChanging
from firesteel.capture.tensors.recording.op_arguments import OpArguments, is_tensor
from firesteel.capture.tensors.recording.operator_calls import SPECIAL_METHODS, method_name, record, run_in_cpython
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.kinds import Truth
from firesteel.guards.sources import Source, literal, named
from firesteel.support.interrupts import synchronous
from firesteel.torch_api import operators
from firesteel.torch_api.autograd import any_autocast_enabled
from firesteel.torch_api.tracing import OPERATOR_NAMESPACES, OPERATOR_TYPES, TensorBase, is_aten_name, private

# Bindings written by hand, which no ATen schema is named after.
_BINDINGS = frozenset(
    """bfloat16 bool byte cdouble cfloat char cpu cuda double float half int long short xpu new new_tensor type
    tensor as_tensor asarray range ndimension nelement to tolist""".split()
)
# Operators whose effects or results fakes cannot represent.
_OPAQUE = frozenset(
    """backward retain_grad record_stream pin_memory is_pinned is_set_to from_file manual_seed _print _version
    sym_storage_offset _is_zerotensor _efficientzerotensor is_vulkan_available cudnn_is_acceptable _make_dual
    _unpack_dual _fw_primal _lazy_clone dequantize int_repr set_data apply_ map_ map2_ _pack_padded_sequence""".split()
)
_OPAQUE_WORDS = ("sparse", "quantize_", "quantized", "mkldnn", "nested", "_cufft", "_cudnn", "_debug", "fbgemm")
# Python functions that only call operators. Recording each whole is faster, and needs one guard.
_WHOLE_MODULES = frozenset({"torch.nn.functional", "torch.functional", "torch.masked._ops"})
_WHOLE_METHODS = frozenset("norm split unflatten unique unique_consecutive stft istft lu __reversed__".split())


@rule
def operator_model(target: Any) -> Model | None:
    cls = type(target)
    if cls is types.FunctionType:
        return partial(_python_function, target) if _is_recorded_whole(target) else None
    if cls in (types.MethodDescriptorType, types.WrapperDescriptorType):
        is_torchs = target.__objclass__ is TensorBase
    else:
        is_builtin = cls is types.BuiltinFunctionType
        is_torchs = is_builtin and any(getattr(each, target.__name__, None) is target for each in OPERATOR_NAMESPACES)
    return partial(_operator, target) if is_torchs and is_operator_name(target.__name__) else None


def is_operator_name(name: str) -> bool:
    if name in _OPAQUE or (any(word in name for word in _OPAQUE_WORDS) and "fake_quantize" not in name):
        return False
    return name in _BINDINGS or name in SPECIAL_METHODS or is_aten_name(name)


def _is_recorded_whole(function: types.FunctionType) -> bool:
    module = function.__globals__.get("__name__")
    if module == "torch._tensor":
        return method_name(function) in _WHOLE_METHODS | SPECIAL_METHODS
    wraps_two = module == "torch._jit_internal" and function.__code__.co_qualname.startswith("boolean_dispatch.")
    is_public = not function.__name__.startswith("_") and "<locals>" not in function.__code__.co_qualname
    return function.__module__ in _WHOLE_MODULES and (wraps_two or (module in _WHOLE_MODULES and is_public))


def _operator(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    return record(tracer, function, args, kwargs)


def _python_function(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    try:
        return record(tracer, function, args, kwargs, retry=False)
    except KeepsChanging:
        raise
    except SideExit:  # traced line by line, only the operation at fault leaves the graph
        return tracer.as_written(function, *args, **kwargs)


# Their Python steers communication, streams and sharded storage. The computation between such calls is compiled.
_DISTRIBUTED = ("torch.distributed.", "torch.nn.parallel.")
_DISTRIBUTED_QUERIES = frozenset("get_rank get_world_size get_backend is_initialized".split())
_DISTRIBUTED_WRAPPERS = frozenset("forward _run_ddp_forward _inside_ddp_forward no_sync __getattr__".split())


@rule
def registered_operator(target: Any) -> Model | None:
    if not isinstance(target, OPERATOR_TYPES):
        return None
    namespace, name = str(target).split(".")[:2]
    if namespace in ("aten", "prims"):
        return partial(_operator, target) if namespace == "prims" or is_operator_name(name) else None
    return partial(_custom_operator, target)


_LOADED = (*private("_ops._Ops"), *private("_ops._OpNamespace"), *OPERATOR_TYPES)


@register_in(ON_DEMAND, *_LOADED)
def load_operator(tracer: Tracer, owner: Value, name: str) -> Value | None:
    """torch makes the objects along `torch.ops.aten.add.Tensor` when they are first asked for, as a guard may do."""
    assert isinstance(owner, Concrete)
    found = None if name.startswith("__") else getattr(owner.obj, name, None)
    return tracer.env.found(found, tracer.env.source_of(owner).attribute(name)) if isinstance(found, _LOADED) else None


@models(*(f"torch._ops.{owner}.__getattr__" for owner in ("_Ops", "_OpNamespace", "OpOverloadPacket")))
def other_attribute(tracer: TorchTracer, owner: Value, name: Value) -> Value:
    real, key = tracer.constant(owner), tracer.constant(name)
    try:
        found = getattr(real, key)
    except synchronous(AttributeError) as error:
        tracer.env.guard(Truth(named("hasattr").call(tracer.env.source_of(owner), literal(key)), False))
        throw(AttributeError, str(error))
    return tracer.compute(found, getattr, owner, Const(key))


@rule
def distributed_call(target: Any) -> Model | None:
    if type(target) is types.FunctionType:
        module, name = str(target.__globals__.get("__name__")), target.__name__
        if module == "torch.distributed.distributed_c10d" and name in _DISTRIBUTED_QUERIES:
            return partial(_distributed_query, target)
        steers = module.startswith(_DISTRIBUTED) and name not in _DISTRIBUTED_WRAPPERS
        return run_in_cpython if steers else None
    work = getattr(sys.modules.get("torch.distributed"), "Work", None)
    return run_in_cpython if work is not None and getattr(target, "__func__", target) is work.wait else None


def _distributed_query(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    values = [*args, *kwargs.values()]  # each has one parameter, the group
    reals = [value.obj for value in values if isinstance(value, (Const, Known))]
    if len(reals) < len(values) or not torch.distributed.is_initialized():
        raise RunInCPython
    env = tracer.env
    return env.found(function(*reals), env.refer_to(function).call(*map(env.source_of, values)))


# Custom operators

_HARMLESS_BUILTINS = (abs, enumerate, float, int, len, list, max, min, range, sum, tuple, zip)
_HARMLESS_GLOBALS = (torch, torch.nn.functional, *_HARMLESS_BUILTINS)
_HARMLESS_ATTRIBUTES = frozenset("T append device dtype functional mT ndim nn shape".split())
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")


def _custom_operator(target: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    """Run a custom operator in CPython: whatever its schema says, its code may read or change Python state.

    That takes back the answer of `is_compiling()`, though, and code that has asked often fits one graph only under that
    answer. There an operator stays in the graph if its bytecode shows that it only computes.
    """
    if (result := _through_composite(tracer, target, args, kwargs)) is not None:
        return result
    if tracer.retrace.compiling and tracer.retrace.asked_compiling:
        try:
            if _only_computes(tracer, target) and _reaches_its_kernel_at_once(tracer, [*args, *kwargs.values()]):
                return record(tracer, target, args, kwargs)
        except SideExit:
            pass
    raise RunInCPython


def _overload_source(tracer: TorchTracer, target: Any, op: Any) -> Source:
    """Reach an overload through what the program called, which another process can find too."""
    called = tracer.env.refer_to(target)
    return called if op is target else called.attribute(str(op).rpartition(".")[2])


def _through_composite(tracer: TorchTracer, target: Any, args: Sequence[Value], kwargs: Keywords) -> Value | None:
    """An operator that is only a name for a Python function is traced as that function. None leaves it to CPython."""
    env, refused = tracer.env, tracer.retrace.refused_calls
    op, *others = operators.overloads_of(target)
    results = list(map(operators.kind_of, operators.results(op)))
    if others or set(results) != {"Tensor"} or (call := (target, tracer.stack())) in refused:
        return None
    if (real := operators.composite_kernel(op)) is None:
        return None
    kernel = env.found(real, env.refer_to(operators.composite_kernel).call(_overload_source(tracer, target, op)))
    types = {each.name: str(each.real_type) for each in operators.parameters(op)}
    if len(args) > len(types) or not kwargs.keys() <= types.keys():
        return None
    own, floor = dict(zip(types, real.__code__.co_varnames)), len(tracer.frames)
    try:
        positional = [_as_parameter(tracer, kind, value) for kind, value in zip(types.values(), args)]
        named = {own[name]: _as_parameter(tracer, types[name], value) for name, value in kwargs.items()}
        result = tracer.run(tracer.call(kernel, positional, named))
        tensors = tracer.unpack(result) if len(results) > 1 else [result]
        if len(tensors) != len(results) or not all(is_tensor(tracer, each) for each in tensors):
            raise RunInCPython
    except SideExit:
        del tracer.frames[floor:]
        refused.add(call)
        raise RunInCPython from None
    return new_tuple(tensors) if len(results) > 1 else result


_PARAMETER_TYPES: dict[str, type | tuple[type, ...]] = {
    "Tensor": torch.Tensor, "number": (int, float, complex), "bool": bool, "str": str, "ScalarType": torch.dtype,
    "Device": torch.device,
}  # fmt: skip


def _as_parameter(tracer: TorchTracer, kind: str, value: Value) -> Value:
    """Convert an argument as the dispatcher does on the way to a Python kernel. `kind` is such as `List[int]`."""
    outer, _, inner = kind.removesuffix("]").partition("[")
    cls = tracer.env.type_of(value)
    if outer == "Optional":
        return value if cls is type(None) else _as_parameter(tracer, inner, value)
    if outer == "List" and issubclass(cls, (tuple, list)):
        return new_list([_as_parameter(tracer, inner, item) for item in tracer.unpack(value)])
    if outer == "float" and cls in (int, float):
        return tracer.apply(float, value)
    if (outer in ("int", "SymInt") and cls is int) or issubclass(cls, _PARAMETER_TYPES.get(outer, ())):
        return value
    raise RunInCPython


def _reaches_its_kernel_at_once(tracer: TorchTracer, values: Iterable[Value]) -> bool:
    """Autograd would run more of the user's code, and autocast or a default device would act inside the kernel."""
    operands = OpArguments(tracer)
    for value in values:
        operands.convert(value)
    with tracer.graph.on_fakes(symbolic=False):
        needs_history = torch.is_grad_enabled() and any(op.example.requires_grad for op in operands.ops)
        return not (needs_history or any_autocast_enabled() or tracer.graph.modes.default_device)


def _only_computes(tracer: TorchTracer, target: Any) -> bool:
    """Tell whether the operator's code can reach nothing but its arguments, torch's operators and a few builtins."""
    env = tracer.env
    overloads = operators.overloads_of(target)
    if len(overloads) != 1 or operators.written_parameters(op := overloads[0]) or not operators.results(op):
        return False
    real = operators.python_kernel(op)
    if type(real) is not types.FunctionType or real.__closure__ or real.__defaults__ or real.__kwdefaults__:
        return False
    kernel = env.found(real, env.refer_to(operators.python_kernel).call(_overload_source(tracer, target, op)))
    code = env.constant(env.field(kernel, "__code__"))
    if any(type(constant) is types.CodeType for constant in code.co_consts):
        return False
    uses = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    return all(_is_harmless(tracer, kernel, use.opname, use.argval) for use in uses)


def _is_harmless(tracer: TorchTracer, kernel: Value, opname: str, name: str) -> bool:
    if opname in _ATTRIBUTE_READS:
        return name in _HARMLESS_ATTRIBUTES or isinstance(vars(torch).get(name), torch.dtype) or _computes(name)
    if opname != "LOAD_GLOBAL":
        return False
    scopes = (tracer.table(tracer.env.field(kernel, scope)) for scope in ("__globals__", "__builtins__"))
    value = next((found for scope in scopes if (found := scope.get(Const(name))) is not None), None)
    is_listed = isinstance(value, (Const, Known)) and any(value.obj is each for each in _HARMLESS_GLOBALS)
    return value is not None and is_listed and tracer.env.constant(value) is not None


def _computes(name: str) -> bool:
    """Tell whether the name is that of an operator, and of none that draws random numbers."""
    is_bound = any(hasattr(owner, name) for owner in (TensorBase, *OPERATOR_NAMESPACES))
    draws = any(torch.Tag.nondeterministic_seeded in op.tags for op in operators.overloads(name))
    return is_bound and is_operator_name(name) and not draws
