"""Models of `torch.nn` and `torch.optim`: shortcuts through `nn.Module`, and what cannot be traced as written.

The common paths of `Module.__call__` and `__getattr__` would otherwise be a third of all tracing. Each shortcut leaves
the guards that tracing would, and off the common path the real function is traced.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.nn.modules import module as torch_module

from firesteel.capture.interpreter import attributes
from firesteel.capture.interpreter.exits import RunInCPython, WillRaise
from firesteel.capture.interpreter.tracer import Outcome, models, models_each, polyfills
from firesteel.capture.interpreter.values import NONE, Const, Known, Symbolic, Value, Virtual, new_tuple
from firesteel.capture.tensors.recording.op_arguments import fake_of, is_tensor, op_of
from firesteel.capture.tensors.recording.operator_calls import call_now, record, run_in_cpython
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.helpers import next_count
from firesteel.guards.kinds import Equals, Truth
from firesteel.runtime.submodules import SLOT, CallRedirect
from firesteel.support.interrupts import suppress
from firesteel.torch_api.autograd import version
from firesteel.torch_api.tracing import check, has_symbolic_geometry, pack_padded, private

HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks")
MEMBERS = ("_parameters", "_buffers", "_modules")
_CALL, _CALL_IMPL, _GET = (vars(Module)[name] for name in ("_wrapped_call_impl", "_call_impl", "__getattr__"))


def _unless_patched(function: Any) -> list[Any]:
    """Return no target if a library replaced the function before firesteel was imported."""
    return [function] if function.__globals__ is _CALL_IMPL.__globals__ is vars(torch_module) else []


@models(*_unless_patched(_GET))
def get_member(tracer: TorchTracer, module: Value, name: Value, /) -> Outcome:
    own = attributes.instance_table(tracer, module)
    for kind in MEMBERS:
        members = own.get(Const(kind))
        if members is None or tracer.env.type_of(members) is not dict:
            break
        if (found := tracer.table(members).get(name)) is not None:
            return found
    return tracer.as_written(_GET, module, name)


MODULE_CALLS = _unless_patched(_CALL)


def call_module(tracer: TorchTracer, module: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    """Trace a module's call. `capture/blocks/` has the model, which comes here unless it can replay another's."""
    if type(module) is not Known or not _has_no_code_of_its_own(tracer, module):
        return tracer.as_written(_CALL, module, *args, **kwargs)
    name = "forward" if _only_calls_forward(tracer, module) else "_call_impl"
    tracer.env.guard(Truth(module.source.attribute(SLOT), False))  # which a `CallRedirect` passes too
    return tracer.call(tracer.attribute(module, name), args, kwargs)


@models(CallRedirect.__call__)
def call_redirect(tracer: TorchTracer, redirect: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    caller = next(frame for frame in reversed(tracer.frames) if not frame.is_own)
    return tracer.call(tracer.attribute(caller.slots[0], "_call_impl"), args, kwargs)


def _has_no_code_of_its_own(tracer: TorchTracer, module: Known) -> bool:
    """Tell whether `Module.compile` has left it alone."""
    env, cls = tracer.env, tracer.env.type_of(module)
    if type(tracer.class_attribute(cls, "__getattribute__")) is not Const:
        return False
    default = tracer.class_attribute(cls, SLOT)
    if default is None or not env.is_object(default, None):
        return False
    return type(vars(module.obj).get(SLOT)) in (type(None), CallRedirect)


def _only_calls_forward(tracer: TorchTracer, module: Known) -> bool:
    env = tracer.env

    def stored(name: str) -> Value | None:
        found = attributes.on_object(tracer, module, name)
        return found if isinstance(found, Value) else None

    if type(method := stored("_call_impl")) is not Virtual:
        return False
    function = method.fields.get("__func__")
    if type(function) is not Known or function.obj is not _CALL_IMPL:
        return False
    env.constant(function)
    tracer.graph.modes.require_plain_dispatch()  # which rules out torch.jit.trace
    everywhere = tracer.table(env.field(function, "__globals__"))
    hooks = [*map(stored, HOOKS), *[everywhere.get(Const(f"_global{name}")) for name in HOOKS]]
    return all(each is not None and _is_empty(tracer, each) for each in hooks)


def _is_empty(tracer: TorchTracer, hooks: Value) -> bool:
    if type(hooks) is Known and isinstance(hooks.obj, dict) and not hooks.obj:
        if tracer.env.canonical(hooks).content is None:  # so the program has not added one itself
            return not tracer.env.truth(hooks)
    return not tracer.truth(hooks)


models("torch.nn.modules.lazy.LazyModuleMixin._infer_parameters")(run_in_cpython)


@models_each(*private("_C._nn._parse_to"))
def parse_to(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    def example(value: Value) -> Any:
        if not is_tensor(tracer, value):
            return tracer.constant(value)
        return torch.empty(0, **{name: tracer.constant(tracer.attribute(value, name)) for name in ("dtype", "device")})

    return new_tuple(map(Const, call_now(function, example, args, kwargs)))


@models("torch.nn.modules.module.Module._apply")
def convert_module(tracer: TorchTracer, module: Value, fn: Value, recurse: Value = Const(True)) -> Value:
    """A `forward` often moves a layer to where it already is. Any real conversion happens between two graphs."""
    before = tracer.graph.size
    if not tracer.truth(tracer.run(tracer.inline(_changes_nothing, module, fn, recurse))) or tracer.graph.size > before:
        raise RunInCPython
    return module


def _changes_nothing(module: Module, convert: Any, recurse: bool) -> bool:
    return all(convert(each) is each for each in (*module.parameters(recurse), *module.buffers(recurse)))


@models("torch.distributions.utils.lazy_property.__get__")
def get_lazily(tracer: TorchTracer, descriptor: Value, instance: Value, owner: Value = NONE) -> Outcome:
    """A distribution looks its parameters up on its class only to ask which are lazy."""
    if tracer.env.is_object(instance, None) and tracer.caller_is_in("distributions"):
        return descriptor
    return tracer.as_written(torch.distributions.utils.lazy_property.__get__, descriptor, instance, owner)


@models(torch.batch_norm)
def batch_norm(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    """With `momentum=None`, a layer computes its momentum from a counter that is a tensor."""
    if len(args) == 9 and type(momentum := args[6]) is Symbolic and not tracer.graph.is_backed(momentum):
        if not any(tracer.env.is_object(each, None) for each in args[3:5]) and tracer.truth(args[5]):
            return tracer.inline(_normalize_and_average, *args)
    return record(tracer, torch.batch_norm, args, kwargs)


def _normalize_and_average(
    input: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, training: bool, momentum: float, *rest: Any
) -> Tensor:
    latest = torch.zeros_like(mean), torch.zeros_like(variance)
    output = torch.batch_norm(input, weight, bias, *latest, training, 1.0, *rest)
    for running, new in zip((mean, variance), latest):
        running.copy_(running * (1 - momentum) + new * momentum)
    return output


_WITH_INDICES = {
    torch.max_pool1d: torch.max_pool1d_with_indices,
    functional.max_pool1d: functional.max_pool1d_with_indices,
}


@models_each(*_WITH_INDICES)
def max_pool1d(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    """Its checks in ATen would fix a symbolic length, and those of the variant with indices do not."""
    if args and tracer.env.type_of(args[0]) is Tensor and len(args) < 7:
        input, has_indices = fake_of(tracer, args[0]), tracer.truth(kwargs.get("return_indices", NONE))
        if input.is_floating_point() and has_symbolic_geometry(input) and not has_indices:
            with suppress(WillRaise):  # the error is to be the function's own
                return tracer.inline(_maxima, record(tracer, _WITH_INDICES[function], args, kwargs))
    return record(tracer, function, args, kwargs)


def _maxima(pair: tuple[Tensor, Tensor]) -> Tensor:
    values, _ = pair
    return values.contiguous() if values.is_cpu and not values.requires_grad else values  # as eager's own kernel


@models(pack_padded)
def pack_padded_sequence(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    return record(tracer, pack_padded, args, kwargs)


@models("torch.nn.modules.rnn.RNNBase.check_hidden_size")
def check_hidden_size(tracer: TorchTracer, layer: Value, hx: Value, sizes: Value, /, *message: Value) -> Outcome:
    """The number of packed sequences is data, and so can only be compared by a check."""
    expected = tracer.unpack(sizes)
    if all(type(size) is not Symbolic or tracer.graph.is_backed(size) for size in expected):
        return tracer.as_written(torch.nn.RNNBase.check_hidden_size, layer, hx, sizes, *message)
    for size, wanted in zip(tracer.unpack(tracer.attribute(hx, "shape")), expected):
        tracer.apply(check, tracer.apply(operator.eq, size, wanted))
    return NONE


@polyfills("torch.nn.attention.sdpa_kernel")
def choose_attention_kernels(*args: Any, **kwargs: Any) -> Iterator[Any]:
    """The choice belongs to the whole process, so it is made between two graphs."""
    block = _enter_kernel_choice(args, kwargs)
    try:
        yield {}
    finally:
        _leave_kernel_choice(block)


def _enter_kernel_choice(args: Any, kwargs: Any) -> Any:
    block = torch.nn.attention.sdpa_kernel(*args, **kwargs)
    block.__enter__()
    return block


def _leave_kernel_choice(block: Any) -> None:
    block.__exit__(None, None, None)


models(_enter_kernel_choice, _leave_kernel_choice)(run_in_cpython)

# The biases of `torch.nn.attention` ask which of a GPU's kernels would take their operands

ATTENTION_PARAMETERS = private("_C._SDPAParams")


@models_each(*ATTENTION_PARAMETERS)
def attention_parameters(cls: type, tracer: TorchTracer, query: Value, /, *rest: Value) -> Value:
    if not (is_tensor(tracer, query) and op_of(tracer, query).example.device.type == "cpu"):
        raise RunInCPython
    parameters = Virtual(cls)
    tracer.made_at[parameters] = tracer.step
    return parameters


@models("torch.backends.cuda.can_use_flash_attention", "torch.backends.cuda.can_use_efficient_attention")
def can_use_kernel(tracer: TorchTracer, params: Value, debug: Value = Const(False)) -> Value:
    if type(params) is not Virtual or tracer.truth(debug):
        raise RunInCPython
    return Const(False)


# Optimizers: these let a step be traced as one graph


class _StepCounts(dict[float, Known]):
    """The first step count that was read with each value."""


@models("torch.optim.optimizer._get_value")
def step_count(tracer: TorchTracer, x: Value) -> Outcome:
    """Read a parameter's step count ahead of the graph, so that no Python arithmetic comes between its kernels."""
    if not is_tensor(tracer, x):
        return x
    graph = tracer.graph
    counter = op_of(tracer, x)
    increments = (op for op in reversed(graph.ops) if op.target is operator.iadd)
    is_first = version(counter.example) == 1 and not graph.loop_depth  # a rolled turn stands for later steps too
    counted = is_first and any(op.args == (counter, 1) for op in increments)
    if not (counted and counter.target is None and counter.example.is_cpu and counter.example.is_floating_point()):
        return tracer.call(Const(torch.Tensor.item), [x])
    given = graph.inputs.all[counter]
    count = tracer.compute(next_count(given.real), next_count, given.origin)
    count.typed = True
    graph.inputs.varying.add(count.source.text)
    # Parameters mostly keep in step, and then share the arithmetic on the count.
    first = tracer.scratch(_StepCounts).setdefault(count.obj, count)
    if first is not count:
        tracer.env.guard(Equals(count.source, first.source))
    return first


@models("torch.utils._foreach_utils._group_tensors_by_device_and_dtype")
def group_tensors(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    with tracer.graph.overrides.disabled():  # it is C code, which asks none
        return tracer.run(tracer.inline(_group_tensors, *args, **kwargs))


def _group_tensors(tensorlistlist: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
    """Split parallel lists by the device and dtype of the first. Empty lists stay empty."""
    groups: dict[Any, Any] = {}
    for position, first in enumerate(tensorlistlist[0]):
        key = (first.device, first.dtype)
        if key not in groups:
            groups[key] = ([[] for _ in tensorlistlist], [])
        lists, positions = groups[key]
        for group, tensors in zip(lists, tensorlistlist, strict=True):
            if len(tensors):
                group.append(tensors[position])
        if with_indices:
            positions.append(position)
    return groups


@models("torch.autograd.profiler.record_function.__enter__")
def enter_label(tracer: TorchTracer, label: Value) -> Value:
    """Drop a profiler label, for which a graph has no place. The object is left so that `__exit__` does nothing."""
    if type(label) is not Virtual:
        raise RunInCPython
    tracer.apply(setattr, label, Const("run_callbacks_on_exit"), Const(False))
    return label


@models("torch.autograd.profiler.record_function.__exit__")
def exit_label(tracer: TorchTracer, label: Value, /, *error: Value) -> Value:
    if tracer.truth(tracer.attribute(label, "run_callbacks_on_exit")):
        raise RunInCPython
    return NONE
