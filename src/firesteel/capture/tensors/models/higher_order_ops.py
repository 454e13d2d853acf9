"""`torch.cond` and `torch.while_loop`: their functions become graphs of their own, inside one node."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.interpreter.exits import GraphBreak, Raised, SideExit
from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.hash_tables import new_dict
from firesteel.capture.interpreter.registry import models
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.values import Const, Symbolic, Value, new_tuple
from firesteel.capture.tensors.recording.op_arguments import is_tensor, tensor_step
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.capture.tensors.recording.purity import without_effects
from firesteel.capture.tensors.recording.recorded_ops import Step, build, needed
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.autograd import with_history
from firesteel.torch_api.fakes.mode import data_dependent_errors

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

Rebuild = Callable[[Iterator[Value]], Value]


def flatten(tracer: TorchTracer, tree: Value) -> tuple[list[Value], Any, Rebuild]:
    """The tensors in nested tuples, lists and dicts; the rest of it, to compare; and a way to make its like."""
    cls = tracer.env.type_of(tree)
    if issubclass(cls, torch.Tensor):
        return [tree], torch.Tensor, next
    if not (issubclass(cls, tuple) or cls in (list, dict)):
        constant = tracer.constant(tree)
        return [], (cls, constant), lambda tensors: Const(constant)
    keys, items = _entries(tracer, tree) if cls is dict else ([], tracer.items(tree).all())
    parts = [flatten(tracer, item) for item in items]

    def rebuild(tensors: Iterator[Value]) -> Value:
        new = [part[2](tensors) for part in parts]
        return (
            new_dict(tracer, zip(keys, new)) if cls is dict else new_list(new) if cls is list else new_tuple(new, cls)
        )

    form = ([tracer.constant(key) for key in keys], [part[1] for part in parts])
    return [tensor for part in parts for tensor in part[0]], form, rebuild


def _entries(tracer: TorchTracer, mapping: Value) -> tuple[list[Value], list[Value]]:
    entries = tracer.table(mapping).entries()
    return [key for key, _ in entries], [item for _, item in entries]


@dataclass
class Region:
    """A traced call, whose steps are kept out of the enclosing graph."""

    steps: list[Step]
    outputs: list[Step]
    free: list[Step]  # the steps from outside that it reads
    form: Any
    rebuild: Rebuild

    @classmethod
    def trace(
        cls,
        tracer: TorchTracer,
        function: Value,
        args: Sequence[Value],
        own: Sequence[Step] = (),
        kwargs: Mapping[str, Value] | None = None,
    ) -> Region:
        graph = tracer.graph
        outer, numbers, modes = graph.steps, graph.numbers, dict(graph.state.changed)
        earlier = [step.example for step in (*outer, *own) if isinstance(step.example, torch.Tensor)]
        writes = [graph.inputs.cache.aliases(fake).writes for fake in earlier]
        graph.steps, graph.numbers = [], dict(numbers)
        try:
            given = [function, *args, *(kwargs or {}).values()]
            with without_effects(tracer, "a function that is given to a higher-order operator", given):
                tensors, form, rebuild = flatten(tracer, tracer.run(tracer.call(function, args, kwargs)))
            outputs = [tensor_step(tracer, tensor) for tensor in tensors]
            steps, free = needed(graph.steps, outputs)
        finally:
            graph.steps, graph.numbers = outer, numbers
        restored = all(
            graph.state.read(*key) == modes.get(key, graph.state.initial(*key)) for key in graph.state.changed
        )
        if writes != [graph.inputs.cache.aliases(fake).writes for fake in earlier] or not restored:
            raise GraphBreak("a function that is given to a higher-order operator writes to its surroundings")
        return cls(steps, outputs, [step for step in free if step not in own], form, rebuild)

    def module(self, inputs: Sequence[Step]) -> torch.fx.GraphModule:
        return build(inputs, self.steps, self.outputs)


def shared_inputs(tracer: TorchTracer, regions: Sequence[Region], own: Sequence[Step] = ()) -> tuple[Step, ...]:
    """What some regions read from outside, and the symbols of all their sizes."""
    free = [step for region in regions for step in region.free]
    return tuple(dict.fromkeys([*free, *tracer.graph.inputs.symbols_in(step.example for step in (*own, *free))]))


def fresh_like(tracer: TorchTracer, *alike: torch.Tensor) -> torch.Tensor:
    """A new fake that could be any of these."""
    first = alike[0]
    if any((each.dtype, each.device, each.shape) != (first.dtype, first.device, first.shape) for each in alike):
        raise GraphBreak("a higher-order operator gives tensors of differing sizes or types")
    with tracer.graph.faking(symbolic=True):
        fake = torch.empty(first.shape, dtype=first.dtype, device=first.device)
        return with_history(fake.requires_grad_()) if any(each.requires_grad for each in alike) else fake


def site_of(tracer: TorchTracer) -> str:
    return f"in Python: {tracer.stack()}"


@contextmanager
def or_else_in_python(tracer: TorchTracer) -> Iterator[None]:
    """If this cannot be one node, trace again. The operator is then the plain Python that it stands for."""
    site = site_of(tracer)
    try:
        yield
    except synchronous(Exception) as trouble:
        if not isinstance(trouble, (SideExit, Raised, *data_dependent_errors())):
            raise
        if tracer.retrace.options.fullgraph and isinstance(trouble, GraphBreak):
            raise
        tracer.retrace.python_sites.add(site)
        tracer.retrace.restart()


def _branch(pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _loop(cond_fn: Any, body_fn: Any, carried: Any) -> Any:
    while cond_fn(*carried):
        carried = body_fn(*carried)
    return tuple(carried)


@models("torch._higher_order_ops.cond.cond")
def cond(tracer: TorchTracer, pred: Value, true_fn: Value, false_fn: Value, operands: Value | None = None) -> Outcome:
    from firesteel.runtime.ops import higher_order

    graph, operands = tracer.graph, operands or new_tuple([])
    on_data = is_tensor(tracer, pred) or (type(pred) is Symbolic and not graph.is_backed(pred))
    if not on_data or site_of(tracer) in tracer.retrace.python_sites:
        return tracer.inline(_branch, pred, true_fn, false_fn, operands)
    with or_else_in_python(tracer):
        if not is_tensor(tracer, pred):
            pred = record(tracer, torch.scalar_tensor, (pred,), {"dtype": Const(torch.bool)})
        args = tracer.unpack(operands)
        yes, no = (Region.trace(tracer, function, args) for function in (true_fn, false_fn))
        if yes.form != no.form:
            raise GraphBreak("the branches of `torch.cond` give results of differing structure")
        fakes = tuple(fresh_like(tracer, one.example, other.example) for one, other in zip(yes.outputs, no.outputs))
        inputs = shared_inputs(tracer, (yes, no))
        call = (tensor_step(tracer, pred), yes.module(inputs), no.module(inputs), inputs)
    return yes.rebuild(iter(tracer.unpack(graph.value_of(graph.add(higher_order.cond, call, {}, fakes)))))


@models("torch._higher_order_ops.while_loop.while_loop")
def while_loop(tracer: TorchTracer, cond_fn: Value, body_fn: Value, carried_inputs: Value) -> Outcome:
    from firesteel.runtime.ops import higher_order

    graph = tracer.graph
    if site_of(tracer) in tracer.retrace.python_sites:
        return tracer.inline(_loop, cond_fn, body_fn, carried_inputs)
    with or_else_in_python(tracer):
        tensors, form, rebuild = flatten(tracer, new_tuple(tracer.unpack(carried_inputs)))
        first = tuple(tensor_step(tracer, tensor) for tensor in tensors)
        carried = [Step(None, (), {}, fresh_like(tracer, step.example), tracer.stack()) for step in first]
        args = tracer.unpack(rebuild(map(graph.value_of, carried)))
        test, body = (Region.trace(tracer, function, args, carried) for function in (cond_fn, body_fn))
        if test.form is not torch.Tensor or body.form != form:
            raise GraphBreak("`torch.while_loop` carries something other than tensors, or tests no tensor")
        fakes = tuple(fresh_like(tracer, before.example, after.example) for before, after in zip(carried, body.outputs))
        extra = shared_inputs(tracer, (test, body), carried)
        call = (test.module([*carried, *extra]), body.module([*carried, *extra]), first, extra)
    return rebuild(iter(tracer.unpack(graph.value_of(graph.add(higher_order.while_loop, call, {}, fakes)))))
