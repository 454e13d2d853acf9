"""Models every tensor operator in one way: run it on fakes, and record the call."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.interpreter import calls
from firesteel.capture.interpreter.exits import GraphBreak, Restart, RunInCPython, SideExit, WillRaise
from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.registry import Model, rule
from firesteel.capture.interpreter.values import NOT_IMPLEMENTED, Value
from firesteel.capture.tensors.recording import kernel_settings, operator_warnings, storage_offsets, subscripts
from firesteel.capture.tensors.recording.dynamism import KeepsChanging
from firesteel.capture.tensors.recording.op_arguments import Arguments, ForeignArgument
from firesteel.capture.tensors.recording.recorded_ops import Step, substitute
from firesteel.capture.tensors.recording.tensor_tracer import DATA_HINT
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.autograd import version
from firesteel.torch_api.fakes.mode import data_dependent_errors, lacks_fake_kernel, refuses_symbols
from firesteel.torch_api.tracing import (
    OPERATOR_NAMESPACES,
    TensorBase,
    function_modes_hidden,
    is_aten_name,
    takes_default_device,
)

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

# Bindings written by hand, which no ATen schema is named after.
_BINDINGS = frozenset(
    """bfloat16 bool byte cdouble cfloat char cpu cuda double float half int long short xpu new new_tensor type
    tensor as_tensor asarray range ndimension nelement to tolist""".split()
)
# Operators with effects, or with answers, that fakes know nothing of.
_OPAQUE = frozenset(
    """backward retain_grad record_stream pin_memory is_pinned is_set_to from_file manual_seed _print _version
    sym_storage_offset _is_zerotensor _efficientzerotensor is_vulkan_available cudnn_is_acceptable _make_dual
    _unpack_dual _fw_primal _lazy_clone dequantize int_repr set_data apply_ map_ map2_ _pack_padded_sequence""".split()
)
_OPAQUE_WORDS = ("sparse", "quantize_", "quantized", "mkldnn", "nested", "_cufft", "_cudnn", "_debug", "fbgemm")
_SPECIAL = """add sub mul truediv floordiv mod pow matmul and or xor lshift rshift div""".split()
_SYNTAX = {
    f"__{name}__": getattr(operator, f"__{name}__", None)
    for name in (*_SPECIAL, *(f"i{name}" for name in _SPECIAL), *"eq ne lt le gt ge invert getitem setitem".split())
}
_SPECIAL_METHODS = frozenset({*_SYNTAX, *(f"__r{name}__" for name in _SPECIAL)})
# Python functions that only call operators. Recording each whole is faster, and needs one guard.
_WHOLE_MODULES = frozenset({"torch.nn.functional", "torch.functional", "torch.masked._ops"})
_WHOLE_METHODS = frozenset("norm split unflatten unique unique_consecutive stft istft lu __reversed__".split())
# These change a tensor's sizes, strides or history, which a graph cannot do to one of its inputs.
_RESHAPING = frozenset(
    """resize_ resize_as_ as_strided_ squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_ detach_ set_""".split()
)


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
    return name in _BINDINGS or name in _SPECIAL_METHODS or is_aten_name(name)


def _is_recorded_whole(function: types.FunctionType) -> bool:
    module = function.__globals__.get("__name__")
    if module == "torch._tensor":
        return _method_name(function) in _WHOLE_METHODS | _SPECIAL_METHODS
    wraps_two = module == "torch._jit_internal" and function.__code__.co_qualname.startswith("boolean_dispatch.")
    is_public = not function.__name__.startswith("_") and "<locals>" not in function.__code__.co_qualname
    return function.__module__ in _WHOLE_MODULES and (wraps_two or (module in _WHOLE_MODULES and is_public))


def _method_name(function: Any) -> str | None:
    """The name under which a tensor has this very method."""
    name = function.__name__
    return next((each for each in (name, f"__{name}__", f"__i{name[:-1]}__") if _method(each) is function), None)


def _method(name: str) -> Any:
    return getattr(torch.Tensor, name, None)


def _operator(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    return record(tracer, function, args, kwargs)


def _python_function(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    try:
        return record(tracer, function, args, kwargs, retry=False)
    except KeepsChanging:
        raise
    except SideExit:  # line by line, the trouble may pass, or else cost only the operation that has it
        callee = tracer.env.known(function, tracer.env.refer_to(function), typed=True)
        return calls.inline(tracer, callee, args, kwargs)


def record(
    tracer: TorchTracer,
    function: Callable[..., Any],
    args: Sequence[Value],
    kwargs: Mapping[str, Value] | None = None,
    *,
    retry: bool = True,
) -> Value:
    """Record one call. An operator that turns out to take no symbols is given constants."""
    name = getattr(function, "__name__", "")
    function, args = subscripts.rewrite(tracer, function, name, args)
    arrays = name in ("__getitem__", "__setitem__", "tensor", "as_tensor", "asarray", "new_tensor")
    for specialise in (False, True):
        operands = Arguments(tracer, specialise=specialise, arrays=arrays)
        try:
            positional = tuple(map(operands.convert, args))
            named = {key: operands.convert(value) for key, value in (kwargs or {}).items()}
        except ForeignArgument:
            if name in _SPECIAL_METHODS and not name.endswith("item__") and _is_no_number(tracer, args[-1]):
                return NOT_IMPLEMENTED
            raise
        _prepare(tracer, function, name, positional, named)
        kernel_settings.before_operator(tracer.graph, name.partition(".")[0], operands.steps)
        try:
            result, wrote = _run(tracer, function, positional, named, operands)
        except (Restart, SideExit):
            raise
        except synchronous(Exception) as error:
            inputs = tracer.graph.inputs
            symbols = inputs.symbols_in(number.example for number in operands.numbers)
            if specialise or not (retry and symbols and _blames_symbols(error)):
                raise _diagnose(tracer, name, error, operands, retry) from None
            if inputs.keeps_changing(symbols):
                raise KeepsChanging from None
            continue
        if result is not NotImplemented or not operands.numbers:
            break
    if result is NotImplemented:
        return NOT_IMPLEMENTED
    if id(result) in operands.tensors and not wrote and not name.endswith("_"):  # such as `contiguous`
        return operands.tensors[id(result)]
    _refuse_leaves(result, operands)
    step = tracer.graph.add(_target(function), positional, named, result)
    kernel_settings.after_operator(tracer.graph, name.partition(".")[0], step)
    return tracer.graph.value_of(step, operands.tensors)


def _is_no_number(tracer: TorchTracer, value: Value) -> bool:
    return not tracer.env.is_instance(value, (int, float, complex)) and (
        tracer.env.type_of(value).__module__ != "numpy"
    )


def _prepare(tracer: TorchTracer, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    graph = tracer.graph
    if (device := graph.state.default_device) and kwargs.get("device") is None and takes_default_device(function):
        kwargs["device"] = device
    if name in _RESHAPING and (name == "set_" or (args and type(args[0]) is Step and args[0].target is None)):
        raise RunInCPython
    if name.startswith("as_strided"):
        storage_offsets.check_as_strided(graph, name, args, kwargs)


def _run(
    tracer: TorchTracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: Arguments
) -> tuple[Any, bool]:
    """What the call gives on fakes, and whether it wrote any of them."""
    graph, fakes = tracer.graph, [step.example for step in operands.steps]
    cache = graph.inputs.cache
    fake_args, fake_kwargs = substitute((args, kwargs), lambda step: step.example)
    refused = tracer.retrace.unstable_operators
    if refused and (function, tracer.stack()) in refused:
        raise KeepsChanging
    key = cache.key((function, fake_args, fake_kwargs, graph.state.changed), fakes)
    if key in cache:
        return cache.load(key, fakes), False
    cache.before_call(fakes)
    versions = list(map(version, fakes))
    inputs = [step.example for step in operands.steps if step.target is None] if "out" in kwargs else []
    shapes = [str(fake.shape) for fake in inputs]
    assumed = len(graph.inputs.shapes.assumptions()) if operands.symbolic else None
    try:
        with graph.faking(symbolic=operands.symbolic):
            result, warned = operator_warnings.overhear(tracer, function, fake_args, fake_kwargs)
    except synchronous(RuntimeError):
        cache.after_failure(fakes)
        raise
    if shapes != [str(fake.shape) for fake in inputs]:
        raise RunInCPython  # it resized an input
    if assumed is not None:
        # Where the number of results follows the size, the code after the operator would be compiled again anyway.
        if type(result) not in (tuple, list) and graph.inputs.keeps_changing(graph.inputs.fixed_since(assumed)):
            refused.add((function, tracer.stack()))  # so that the next trace stops before the symbol is fixed
            raise KeepsChanging
        graph.inputs.keep_simple(result)
    if any(version(fake) != count for fake, count in tracer.graph.hooked):
        raise RunInCPython  # the hook belongs to the value from before this write
    written = [fake for fake, count in zip(fakes, versions) if version(fake) != count]
    if warned:
        operator_warnings.replay(tracer, warned)
    else:
        operator_warnings.check_unheard(getattr(function, "__name__", ""), fake_args, fake_kwargs, result)
    with function_modes_hidden():
        cache.after_call(None if warned else key, result, fakes, written)
    return result, bool(written)


def _blames_symbols(error: Exception) -> bool:
    return isinstance(error, (TypeError, AssertionError)) or refuses_symbols(error)


def _diagnose(tracer: TorchTracer, name: str, error: Exception, operands: Arguments, retry: bool) -> Exception:
    """Tell an operation that eager refuses too from one that only fakes cannot do."""
    if isinstance(error, data_dependent_errors()):
        return GraphBreak(f"what `{name}` does depends on the data of a tensor", DATA_HINT)
    if retry and operands.symbolic and _blames_symbols(error):
        tracer.graph.inputs.pin(step.example for step in (*operands.steps, *operands.numbers))
    if lacks_fake_kernel(error):
        return GraphBreak(f"`{name}` cannot say what it gives without running", "Register a fake kernel for it.")
    return WillRaise(f"`{name}` fails: {type(error).__name__}: {error}")


def _refuse_leaves(result: Any, operands: Arguments) -> None:
    if isinstance(result, torch.Tensor):
        if result.layout is not torch.strided:
            raise GraphBreak("an operation gives a tensor that is not dense", "Only dense tensors are compiled.")
        # `is_leaf` comes last: it raises for a view of a parameter that was made and written under `no_grad`.
        if result.requires_grad and not any(step.example.requires_grad for step in operands.steps) and result.is_leaf:
            raise RunInCPython  # gradients accumulate in a leaf, so it must be a real tensor


def _target(function: Any) -> Callable[..., Any] | str:
    """Methods are recorded by name and syntax as `operator` functions, as back ends expect."""
    name = _method_name(function) if hasattr(function, "__name__") else None
    return function if name is None else _SYNTAX.get(name) or name


def constant_arguments(tracer: TorchTracer, args: Sequence[Value], kwargs: Mapping[str, Value]) -> tuple[Any, Any]:
    return [tracer.constant(arg) for arg in args], {name: tracer.constant(arg) for name, arg in kwargs.items()}
