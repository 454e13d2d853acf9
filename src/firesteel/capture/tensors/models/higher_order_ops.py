"""Models of `cond` and `while_loop`. Each is one node, whose functions become subgraphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from firesteel.capture.interpreter.exits import GraphBreak, Raised, SideExit
from firesteel.capture.interpreter.hash_tables import new_dict
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Outcome, models, polyfills
from firesteel.capture.interpreter.values import Const, Symbolic, Value, new_tuple
from firesteel.capture.tensors.recording.op_arguments import is_tensor, op_of
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, build_graph, live_ops
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer, without_effects
from firesteel.runtime.ops import higher_order
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.autograd import with_history
from firesteel.torch_api.fakes.mode import data_dependent_errors


class FlatTree(NamedTuple):
    """Nested tuples, lists and dicts, split into their tensors and the rest."""

    tensors: list[Value]
    form: Any  # equal for trees that differ only in their tensors
    rebuild: Callable[[Iterator[Value]], Value]  # makes a tree of this form from other tensors


def flatten(tracer: TorchTracer, tree: Value) -> FlatTree:
    cls = tracer.env.type_of(tree)
    if issubclass(cls, torch.Tensor):
        return FlatTree([tree], torch.Tensor, next)
    if not (issubclass(cls, tuple) or cls in (list, dict)):
        constant = tracer.constant(tree)
        return FlatTree([], (cls, constant), lambda tensors: Const(constant))
    entries = tracer.table(tree).entries() if cls is dict else []
    keys = [key for key, _ in entries]
    items = [item for _, item in entries] if cls is dict else tracer.items(tree).all()
    parts = [flatten(tracer, item) for item in items]

    def rebuild(tensors: Iterator[Value]) -> Value:
        new = [part.rebuild(tensors) for part in parts]
        if cls is dict:
            return new_dict(tracer, zip(keys, new))
        return new_list(new) if cls is list else new_tuple(new, cls)

    form = ([tracer.constant(key) for key in keys], [part.form for part in parts])
    return FlatTree([tensor for part in parts for tensor in part.tensors], form, rebuild)


class Region:
    """Traces a call, and keeps its ops out of the enclosing graph. `own` has the placeholders of its arguments."""

    def __init__(
        self, tracer: TorchTracer, function: Value, own: Sequence[RecordedOp], /, *args: Value, **kwargs: Value
    ) -> None:
        graph = tracer.graph
        outer, numbers = graph.ops, graph.numbers
        modes = dict(graph.modes.changed)
        earlier = [op.example for op in (*outer, *own) if isinstance(op.example, torch.Tensor)]
        writes = [graph.inputs.cache.aliases(fake).writes for fake in earlier]
        graph.ops, graph.numbers = [], dict(numbers)
        try:
            given = [function, *args, *kwargs.values()]
            with without_effects(tracer, "a function that is given to a higher-order operator", given):
                tensors, self.form, self.rebuild = flatten(tracer, tracer.run(tracer.call(function, args, kwargs)))
            self.outputs = [op_of(tracer, tensor) for tensor in tensors]
            self.ops, read = live_ops(graph.ops, self.outputs)
        finally:
            graph.ops, graph.numbers = outer, numbers
        restored = all(now == modes.get(key, graph.modes.initial(*key)) for key, now in graph.modes.changed.items())
        if writes != [graph.inputs.cache.aliases(fake).writes for fake in earlier] or not restored:
            raise GraphBreak("a function that is given to a higher-order operator writes to its surroundings")
        self.free = [op for op in read if op not in own]  # the ops from outside that it reads

    def module(self, inputs: Sequence[RecordedOp]) -> torch.fx.GraphModule:
        return build_graph(inputs, self.ops, self.outputs)


def shared_inputs(tracer: TorchTracer, own: Sequence[RecordedOp], *regions: Region) -> tuple[RecordedOp, ...]:
    """List what some regions read from outside, and the symbols of all their sizes."""
    free = [op for region in regions for op in region.free]
    return tuple(dict.fromkeys([*free, *tracer.graph.inputs.symbols_in(op.example for op in (*own, *free))]))


def fresh_like(tracer: TorchTracer, *alike: torch.Tensor) -> torch.Tensor:
    """Make a fake that could stand for any of these."""
    first = alike[0]
    if any((each.dtype, each.device, each.shape) != (first.dtype, first.device, first.shape) for each in alike):
        raise GraphBreak("a higher-order operator gives tensors of differing sizes or types")
    with tracer.graph.on_fakes(symbolic=True):
        fake = torch.empty(first.shape, dtype=first.dtype, device=first.device)
        return with_history(fake.requires_grad_()) if any(each.requires_grad for each in alike) else fake


def site_of(tracer: TorchTracer) -> str:
    return f"in Python: {tracer.stack()}"


@contextmanager
def or_else_in_python(tracer: TorchTracer) -> Iterator[None]:
    """If the operator traced in here cannot be one node, retrace it as the plain Python that it stands for."""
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
    graph = tracer.graph
    operands = operands or new_tuple([])
    on_data = is_tensor(tracer, pred) or (type(pred) is Symbolic and not graph.is_backed(pred))
    if not on_data or site_of(tracer) in tracer.retrace.python_sites:
        return tracer.inline(_branch, pred, true_fn, false_fn, operands)
    with or_else_in_python(tracer):
        if not is_tensor(tracer, pred):
            pred = record(tracer, torch.scalar_tensor, (pred,), {"dtype": Const(torch.bool)})
        args = tracer.unpack(operands)
        yes, no = (Region(tracer, function, (), *args) for function in (true_fn, false_fn))
        if yes.form != no.form:
            raise GraphBreak("the branches of `torch.cond` give results of differing structure")
        fakes = tuple(fresh_like(tracer, one.example, other.example) for one, other in zip(yes.outputs, no.outputs))
        inputs = shared_inputs(tracer, (), yes, no)
        call = (op_of(tracer, pred), yes.module(inputs), no.module(inputs), inputs)
    return yes.rebuild(iter(graph.results(higher_order.cond, call, {}, fakes)))


@models("torch._higher_order_ops.while_loop.while_loop")
def while_loop(tracer: TorchTracer, cond_fn: Value, body_fn: Value, carried_inputs: Value) -> Outcome:
    graph = tracer.graph
    if site_of(tracer) in tracer.retrace.python_sites:
        return tracer.inline(_loop, cond_fn, body_fn, carried_inputs)
    with or_else_in_python(tracer):
        tensors, form, rebuild = flatten(tracer, new_tuple(tracer.unpack(carried_inputs)))
        first = tuple(op_of(tracer, tensor) for tensor in tensors)
        carried = [RecordedOp.placeholder(fresh_like(tracer, op.example), tracer.stack()) for op in first]
        args = tracer.unpack(rebuild(map(graph.value_of, carried)))
        test, body = (Region(tracer, function, carried, *args) for function in (cond_fn, body_fn))
        if test.form is not torch.Tensor or body.form != form:
            raise GraphBreak("`torch.while_loop` carries something other than tensors, or tests no tensor")
        fakes = tuple(fresh_like(tracer, before.example, after.example) for before, after in zip(carried, body.outputs))
        extra = shared_inputs(tracer, carried, test, body)
        call = (test.module([*carried, *extra]), body.module([*carried, *extra]), first, extra)
    return rebuild(iter(graph.results(higher_order.while_loop, call, {}, fakes)))


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    if isinstance(trees[0], dict):
        return {key: _map(function, *[tree[key] for tree in trees]) for key in trees[0]}
    if isinstance(trees[0], (tuple, list)):
        return type(trees[0])([_map(function, *parts) for parts in zip(*trees)])
    return function(*trees)


@polyfills("torch._higher_order_ops.associative_scan.associative_scan")
def associative_scan(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise") -> Any:
    """Scan in log(n) rounds (Hillis and Steele): each doubles the span that every element covers."""
    lengths: list[int] = []
    _map(lambda x: lengths.append(x.shape[dim]), xs)
    xs = _map(lambda x: x.flip(dim).movedim(dim, 0) if reverse else x.movedim(dim, 0), xs)
    reach = 1
    while reach < lengths[0]:
        combined = torch.vmap(combine_fn)(_map(lambda x: x[:-reach], xs), _map(lambda x: x[reach:], xs))  # noqa: B023
        xs = _map(lambda x, later: torch.cat([x[:reach], later]), xs, combined)  # noqa: B023
        reach *= 2
    return _map(lambda x: (x.flip(0) if reverse else x).movedim(0, dim).contiguous(), xs)
