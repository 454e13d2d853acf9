"""Models of autograd's API: custom functions, hooks, checkpoints and backward passes."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from firesteel.capture.bytecode.instructions import Op
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython
from firesteel.capture.interpreter.tracer import models
from firesteel.capture.interpreter.values import NONE, Const, Known, Value, Virtual, new_tuple, parts, reachable
from firesteel.capture.tensors.recording.op_arguments import OpArguments, fake_of, is_tensor, op_of
from firesteel.capture.tensors.recording.op_recorder import OpRecorder
from firesteel.capture.tensors.recording.operator_calls import run_in_cpython
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, examples_of
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer, without_effects
from firesteel.runtime.autograd.node import attach
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import map_leaves
from firesteel.torch_api import operators
from firesteel.torch_api.autograd import version
from firesteel.torch_api.dispatch_modes import Intercepting
from firesteel.torch_api.tracing import private

TRUE = Const(True)
_SET_BY_METHODS = ("to_save", "non_differentiable", "materialize_grads", "needs_input_grad", "saved_for_forward")


# These act on autograd's own graph, which exists only once the forward pass has run.
models(
    Tensor.backward,
    Tensor.__deepcopy__,
    Tensor.__reduce_ex__,
    Tensor.register_post_accumulate_grad_hook,
    torch.autograd.backward,
    torch.autograd.grad,
    *private("Tensor._make_subclass"),
    "torch.utils.hooks.BackwardHook.setup_input_hook",
    "torch.utils.hooks.BackwardHook.setup_output_hook",
)(run_in_cpython)


# Hooks. Each output of a graph gets its full gradient in the backward pass, so a hook can be registered afterwards.


def _after_the_graph(tracer: TorchTracer, statement: str, tensor: Value, *args: Value) -> Value:
    op = op_of(tracer, tensor)
    if not op.example.requires_grad:
        raise RunInCPython
    tracer.graph.hooked.append((op.example, version(op.example)))
    tracer.env.write(statement, tensor, *args)
    return NONE


@models(Tensor.register_hook)
def register_hook(tracer: TorchTracer, tensor: Value, hook: Value) -> Value:
    if tracer.instruction.op is not Op.POP:  # the program keeps the handle
        raise RunInCPython
    return _after_the_graph(tracer, "{}.register_hook({})", tensor, hook)


@models(Tensor.retain_grad)
def retain_grad(tracer: TorchTracer, tensor: Value) -> Value:
    return _after_the_graph(tracer, "{}.retain_grad()", tensor)


# Custom functions


@models(getattr(vars(Function)["apply"], "__func__", vars(Function)["apply"]))  # it is C code in newer releases
def apply_function(tracer: TorchTracer, cls: Value, /, *args: Value, **kwargs: Value) -> Value:
    """Trace `forward` without gradients, and record one node that ties the user's `backward` to its results."""
    modes = tracer.graph.modes
    function = tracer.constant(cls)
    if kwargs or getattr(function, "boxed_grads_call", False):
        raise RunInCPython
    needs = [is_tensor(tracer, arg) and fake_of(tracer, arg).requires_grad for arg in args]
    context = tracer.apply(FunctionCtx)
    tracer.apply(setattr, context, Const("needs_input_grad"), new_tuple(map(Const, needs)))
    grad_enabled = modes.grad_enabled
    modes.write(torch.is_grad_enabled, False)
    result = _run_forward(tracer, cls, context, args)
    many = tracer.env.type_of(result) is tuple
    # As in eager, a result is never the very tensor that was passed in.
    given = {id(fake_of(tracer, arg)) for arg in args if is_tensor(tracer, arg)}
    results = list(tracer.items(result).all()) if many else [result]
    saved = {tracer.constant(key): item for key, item in tracer.table(tracer.attribute(context, "__dict__")).entries()}
    if "dirty_tensors" in saved:
        raise RunInCPython
    if not (grad_enabled and any(needs)):
        for position, each in enumerate(results):
            if is_tensor(tracer, each) and id(fake_of(tracer, each)) in given:
                results[position] = tracer.apply(Tensor.view_as, each, each)
    modes.write(torch.is_grad_enabled, grad_enabled)
    if grad_enabled and any(needs):
        if _shares_state(tracer, context, [*args, result]):
            raise RunInCPython
        results = _attach(tracer, function, args, results, saved)
    return new_tuple(results) if many else results[0]


def _run_forward(tracer: TorchTracer, cls: Value, context: Value, args: tuple[Value, ...]) -> Value:
    forward, setup = tracer.attribute(cls, "forward"), tracer.attribute(cls, "setup_context")
    if tracer.env.same(setup, Const(Function.setup_context)):
        return tracer.run(tracer.call(forward, [context, *args]))
    code = tracer.constant(tracer.attribute(forward, "__code__"))
    if len(args) < code.co_argcount:  # `setup_context` is given the defaults too
        args = (*args, *tracer.unpack(tracer.attribute(forward, "__defaults__"))[len(args) - code.co_argcount :])
    result = tracer.run(tracer.call(forward, args))
    tracer.run(tracer.call(setup, [context, new_tuple(args), result]))
    return result


def _shares_state(tracer: TorchTracer, context: Value, held: list[Value]) -> bool:
    """Tell whether the program can reach the context, or a list on it. The graph would hand `backward` a copy."""
    held = held + [operand for write in tracer.env.writes for operand in write.operands]
    held += [value for table in tracer.edited for _, value in table.edits if value is not None]
    for items in tracer.known_sequences():
        held += items.all() if items.changed else items.appended()
    own = reachable([context])
    lists = [part for each in own for part in parts(each) if type(part) is Virtual and part.cls is list]
    return len(set(lists)) < len(lists) or not {context, *lists}.isdisjoint(reachable(held))


def _attach(
    tracer: TorchTracer, function: type, args: tuple[Value, ...], results: list[Value], saved: dict[str, Value]
) -> list[Value]:
    graph = tracer.graph
    operands = OpArguments(tracer)

    def tensors(values: Any) -> tuple[Any, ...]:
        return tuple(operands.convert(value) if is_tensor(tracer, value) else None for value in values)

    def listed(name: str) -> list[Value]:
        return tracer.unpack(saved[name]) if name in saved else []

    outputs = tensors(results)
    constant = {id(op.example) for op in tensors(listed("non_differentiable")) if op}
    attributes = {name: _attribute(operands, value) for name, value in saved.items() if name not in _SET_BY_METHODS}
    call = (function, tensors(args), outputs, tensors(listed("to_save")), attributes)
    detached = tuple(position for position, op in enumerate(outputs) if op and id(op.example) in constant)
    materialize = tracer.truth(saved.get("materialize_grads", TRUE))
    options: dict[str, Any] = {"non_differentiable": detached, "materialize": materialize}
    with graph.on_fakes(symbolic=operands.symbolic):
        fakes = attach(*examples_of(call), **options)
    attached = graph.results(attach, call, options, fakes)
    return [new if op else old for new, old, op in zip(attached, results, outputs)]


def _attribute(operands: OpArguments, value: Value) -> Any:
    """Convert an attribute that `forward` left on its context for `backward`."""
    tracer = operands.tracer
    cls = tracer.env.type_of(value)
    if cls is torch.Size:  # a graph would hold it as a plain tuple
        sizes = tuple(map(operands.convert, tracer.unpack(value)))
        return tracer.graph.add(torch.Size, (sizes,), {}, torch.Size(examples_of(sizes)), optional=True)
    if cls is tuple or (cls is list and type(value) is Virtual):
        return cls(_attribute(operands, item) for item in tracer.unpack(value))
    if issubclass(cls, (tuple, list, dict, set, enum.Enum)):
        raise RunInCPython  # a copy would lose its class, or its tie to the program's own list
    if isinstance(value, (Const, Known)) and callable(value.obj):
        return tracer.env.constant(value)
    return operands.convert(value)


# Checkpoints


def checkpoint(tracer: TorchTracer, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """Trace the function inline, and ask the backward pass to recompute its nodes."""
    graph = tracer.graph
    reentrant = tracer.constant(kwargs.pop("use_reentrant", NONE)) in (None, True)
    repeats_draws = tracer.truth(kwargs.pop("preserve_rng_state", TRUE))
    for name in ("determinism_check", "debug", "early_stop"):
        kwargs.pop(name, None)
    if "context_fn" in kwargs:
        raise GraphBreak("a checkpoint has a `context_fn`")
    if not graph.modes.grad_enabled and not (reentrant and kwargs):
        return tracer.run(tracer.call(function, args, kwargs))
    needs = any(is_tensor(tracer, arg) and fake_of(tracer, arg).requires_grad for arg in args)
    if reentrant and (kwargs or not needs):
        raise RunInCPython
    start = len(graph.ops)
    # Eager runs the function twice, and its effects with it.
    with without_effects(tracer, "a checkpointed function", [function, *args, *kwargs.values()]):
        result = tracer.run(tracer.call(function, args, kwargs))
    if not repeats_draws and _may_draw(graph, graph.ops[start:]):
        raise RunInCPython  # the backward pass draws other numbers, and advances the stream
    for op in graph.ops[start:]:
        op.meta["recompute"] = start + 1  # the number identifies this checkpoint
        if reentrant:
            op.meta["reentrant"] = True
    return result


def _may_draw(graph: OpRecorder, ops: Sequence[RecordedOp]) -> bool:
    """Tell whether ops may consume random numbers, by rerunning them on new fakes and watching their ATen calls."""
    draws = []

    def watch(op: Any, args: Any, kwargs: Any) -> Any:
        draws.append(operators.draws(op, args, kwargs) or op.namespace not in operators.COMPUTING_NAMESPACES)
        return op(*args, **kwargs)

    def renewed(fake: Tensor) -> Tensor:
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)

    try:
        with graph.on_fakes(symbolic=bool(graph.inputs.symbols)), torch.no_grad(), Intercepting(watch):
            for op in ops:
                if isinstance(op.example, (Tensor, tuple, list)) and not op.optional and op.target is not attach:
                    args, kwargs = map_leaves(renewed, examples_of((op.args, op.kwargs)), Tensor)
                    op.function(*args, **kwargs)
    except synchronous(Exception):  # so assume the worst
        return True
    return any(draws)
