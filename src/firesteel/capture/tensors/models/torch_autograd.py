"""Models of autograd's API: custom functions, hooks, checkpoints and backward passes."""

import enum
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from firesteel.capture.bytecode.instructions import Op
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, SideExit
from firesteel.capture.interpreter.tracer import models
from firesteel.capture.interpreter.values import (
    NONE,
    Const,
    Known,
    Symbolic,
    Value,
    Virtual,
    new_tuple,
    parts,
    reachable,
)
from firesteel.capture.tensors.recording.op_arguments import OpArguments, is_tensor, op_of, require_plain
from firesteel.capture.tensors.recording.op_recorder import OpRecorder
from firesteel.capture.tensors.recording.operator_calls import call_now, confine_leaf, run_in_cpython, run_whole
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, examples_of
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer, without_effects
from firesteel.capture.tensors.subclasses.instances import requires_grad
from firesteel.guards.kinds import Truth
from firesteel.report.logs import log
from firesteel.runtime.autograd.derivative import Derivative, derivative, traced_derivative
from firesteel.runtime.autograd.node import attach
from firesteel.runtime.ops.transforms import autograd_grad
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import aten_properties, operators
from firesteel.torch_api.autograd import end_of_history, ends_of_history, is_observed, version
from firesteel.torch_api.dispatch_modes import Intercepting

TRUE = Const(True)
_SET_BY_METHODS = ("to_save", "non_differentiable", "materialize_grads", "needs_input_grad", "saved_for_forward")


# These act on autograd's own graph, which exists only once the forward pass has run.
models(
    Tensor.backward,
    Tensor.__deepcopy__,
    Tensor.__reduce_ex__,
    Tensor.register_post_accumulate_grad_hook,
    torch.autograd.backward,
    "torch.utils.hooks.BackwardHook.setup_input_hook",
    "torch.utils.hooks.BackwardHook.setup_output_hook",
)(run_in_cpython)


# `autograd.grad` is a node, if the whole pass lies inside the graph and runs none of the user's code

_GRAD = inspect.signature(torch.autograd.grad)


@models(torch.autograd.grad)
def grad(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    graph = tracer.graph
    named = call_now(_GRAD.bind, lambda value: value, args, kwargs).arguments
    outputs, inputs = (_tensors(tracer, named.pop(name)) for name in ("outputs", "inputs"))
    if callable(tracer.retrace.options.backend) or not all(type(each) is Symbolic for each in outputs):
        raise RunInCPython
    if graph.transform_levels or graph.hooked or any("reentrant" in op.meta for op in graph.ops):
        raise RunInCPython
    graph.require_histories()
    given = named.pop("grad_outputs", NONE)
    listed = [NONE] * len(outputs) if tracer.env.is_object(given, None) else _tensors(tracer, given, or_none=True)
    seeds = tuple(op_of(tracer, each) if is_tensor(tracer, each) else None for each in listed)
    options = {name: tracer.constant(value) for name, value in named.items()}
    if not options.pop("only_inputs", True):
        raise RunInCPython  # which warns
    roots, targets = (tuple(op_of(tracer, each) for each in part) for part in (outputs, inputs))
    _require_closed_pass(tracer, roots, targets)
    op = run_whole(tracer, autograd_grad, (roots, targets, seeds), options)
    for part in (found := graph.items_of(op)):
        if part.example is not None and part.example.is_leaf and part.example.requires_grad:
            if not any(seed and seed.example is part.example for seed in seeds):
                confine_leaf(tracer, part)  # `materialize_grads` has made it
    unchanged = {id(seed.example): value for seed, value in zip(seeds, listed) if seed}
    return new_tuple(graph.value_of(part, unchanged) for part in found)


def _tensors(tracer: TorchTracer, value: Value, *, or_none: bool = False) -> list[Value]:
    env = tracer.env
    items = tracer.unpack(value) if env.is_instance(value, (tuple, list)) or _is_lazy(tracer, value) else [value]
    if not all(is_tensor(tracer, each) or (or_none and env.is_object(each, None)) for each in items):
        raise RunInCPython
    return items


def _is_lazy(tracer: TorchTracer, value: Value) -> bool:
    """Tell whether it is an iterable such as `model.parameters()` or `weights.values()`."""
    return type(value) is Virtual and not issubclass(value.cls, Mapping) and tracer.is_iterable(value)


def _require_closed_pass(tracer: TorchTracer, roots: Sequence[RecordedOp], targets: Sequence[RecordedOp]) -> None:
    """Guard that the pass ends at the graph's inputs, and that no hook sees it. Or else leave it to CPython."""
    graph, env = tracer.graph, tracer.env
    inputs = {op: graph.inputs.all[op] for op in graph.inputs.tensors.values() if op.example.requires_grad}
    outer_targets = [op for op in inputs if any(op.example is target.example for target in targets)]
    with graph.on_fakes(symbolic=bool(graph.inputs.symbols)):
        ends = ends_of_history([op.example for op in roots])
        reached = {op: given for op, given in inputs.items() if ends.pop(end_of_history(op.example), None)}
        for op in graph.confined:
            if isinstance(op.example, Tensor):
                ends.pop(end_of_history(op.example), None)
    if ends:  # a custom function, or a region
        raise RunInCPython
    # Were a later call to give one tensor twice, its gradient would be the sum of both.
    others = [given.source for op, given in reached.items() if op not in outer_targets]
    env.keep_apart([inputs[op].source for op in outer_targets], others)
    for op, given in reached.items():
        # An input with a history may have been computed from another, whose gradient then lies beyond the graph.
        if any(target is not op for target in outer_targets):
            env.guard(Truth(given.source.attribute("is_leaf"), given.real.is_leaf))
            if not given.real.is_leaf:
                raise RunInCPython
    for given in map(inputs.__getitem__, outer_targets):
        env.guard(Truth(env.refer_to(is_observed).call(given.source), is_observed(given.real)))
        if is_observed(given.real):
            raise RunInCPython


@models(Derivative.__call__)
def cluster_derivative(tracer: TorchTracer, function: Value, /, *args: Value) -> Value:
    """Record a pass through a compiled cluster that a higher derivative needs. Equal keys mean equal recipes."""
    assert isinstance(function, Known)
    tracer.constant(tracer.attribute(function, "key"))
    names = {operators.name_of(op) for op, *_ in function.obj.recipe().calls if isinstance(op, operators.Operator)}
    try:
        if chosen := names & aten_properties.DATA_CHOOSES_GRADIENT:
            raise GraphBreak(f"the data chooses the formula for the gradient of `{min(chosen)}`")
        operands = tuple(map(OpArguments(tracer).convert, args[:-1]))
        op = run_whole(tracer, lambda *fakes: traced_derivative(*fakes)[0], (function.obj, *operands), {})
    except SideExit as stop:  # it is no line of the user's that breaks
        reason = stop.reason
        log("perf_hints", lambda: f"A higher derivative runs operator by operator, since {reason}.")
        raise RunInCPython from None
    op.target = derivative
    return tracer.graph.value_of(op)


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
    if kwargs or getattr(function, "boxed_grads_call", False) or modes.apparent_grad_mode:
        raise RunInCPython
    needs = [requires_grad(tracer, arg) for arg in args]
    if tracer.graph.transform_levels:
        is_only_batched = tracer.graph.transform_levels == tracer.graph.batch_levels and not any(needs)
        if not (is_only_batched and tracer.truth(tracer.attribute(cls, "generate_vmap_rule"))):
            reason = f"the rules of the custom function `{function.__name__}` are Python that torch calls"
            raise GraphBreak(reason, "Write it with torch's operators, or accept the split.")
    context = tracer.apply(FunctionCtx)
    tracer.apply(setattr, context, Const("needs_input_grad"), new_tuple(map(Const, needs)))
    grad_enabled = modes.grad_enabled
    modes.write(torch.is_grad_enabled, False)
    result = _run_forward(tracer, cls, context, args)
    many = tracer.env.type_of(result) is tuple
    # As in eager, a result is never the very tensor that was passed in.
    given = {tracer.env.canonical(arg) for arg in args if is_tensor(tracer, arg)}
    results = list(tracer.items(result).all()) if many else [result]
    saved = {tracer.constant(key): item for key, item in tracer.table(tracer.attribute(context, "__dict__")).entries()}
    if "dirty_tensors" in saved:
        raise RunInCPython
    if not (grad_enabled and any(needs)):
        for position, each in enumerate(results):
            if is_tensor(tracer, each) and tracer.env.canonical(each) in given:
                require_plain(tracer, each)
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
    if graph.transform_levels:
        raise GraphBreak("it has a checkpoint", "Move the checkpoint out of the transform.")
    if not graph.modes.grad_enabled and not (reentrant and kwargs):
        return tracer.run(tracer.call(function, args, kwargs))
    needs = any(requires_grad(tracer, arg) for arg in args)
    if reentrant and (kwargs or not needs):
        raise RunInCPython
    start = len(graph.ops)
    # Eager runs the function twice, and its effects with it.
    with without_effects(tracer, "a checkpointed function", [function, *args, *kwargs.values()]):
        result = tracer.run(tracer.call(function, args, kwargs))
    has_generator = any(leaves(examples_of([(op.args, op.kwargs) for op in graph.ops[start:]]), torch.Generator))
    if has_generator or (not repeats_draws and may_draw(graph, graph.ops[start:])):
        raise RunInCPython  # the backward pass draws other numbers, and advances the stream
    for op in graph.ops[start:]:
        op.meta["recompute"] = start + 1  # the number identifies this checkpoint
        if reentrant:
            op.meta["reentrant"] = True
    return result


def may_draw(graph: OpRecorder, ops: Sequence[RecordedOp]) -> bool:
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
