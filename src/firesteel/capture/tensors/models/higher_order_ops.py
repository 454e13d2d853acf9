"""Models of `cond`, `while_loop`, `vmap` and `grad`. Each is one node, whose functions become subgraphs."""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from firesteel.capture.interpreter.exits import GraphBreak, Raised, SideExit
from firesteel.capture.interpreter.hash_tables import new_dict
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Model, Outcome, exits_with, models, polyfills, rule
from firesteel.capture.interpreter.values import NONE, Const, Symbolic, Value, new_tuple
from firesteel.capture.tensors.recording.op_arguments import is_tensor, op_of
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, build_graph, examples_of, live_ops
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer, without_effects
from firesteel.runtime.autograd.node import attach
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


# torch.func: the function is traced for one sample, and the node applies torch's transform to that subgraph

_MODULES = ("torch._functorch.eager_transforms", "torch._functorch.vmap")
untraced = exits_with(
    GraphBreak, "a torch.func transform that cannot be traced", "It runs eagerly, between compiled code."
)


@contextmanager
def _as_one_node(tracer: TorchTracer) -> Iterator[None]:
    if site_of(tracer) in tracer.retrace.python_sites:
        untraced(tracer)
    with or_else_in_python(tracer):
        yield


def _placeholders(tracer: TorchTracer, ops: Sequence[RecordedOp], make: Callable[[int, Any], Any]) -> list[RecordedOp]:
    with tracer.graph.on_fakes(symbolic=True):
        return [RecordedOp.placeholder(make(at, op.example), tracer.stack()) for at, op in enumerate(ops)]


def _record_transform(
    tracer: TorchTracer, transform: Any, region: Region, own: list[RecordedOp], given: list[RecordedOp], **options: Any
) -> Any:
    """Record a transform of a region, and return an iterator over its results."""
    graph = tracer.graph
    shared = shared_inputs(tracer, own, region)
    if any(op.target is attach for op in region.ops):
        raise GraphBreak("a custom autograd function is called under a torch.func transform")
    call = (region.module([*own, *shared]), tuple(given), shared)
    try:
        with graph.on_fakes(symbolic=bool(graph.inputs.symbols)):
            fakes = transform(*examples_of(call), **options)
    except synchronous(Exception) as error:  # if eager refuses it too, the user gets that error
        raise GraphBreak(f"a torch.func transform fails: {error}") from None
    return iter(graph.results(transform, call, options, fakes))


def _one_dimension_each(tracer: TorchTracer, dims: Value, trees: Sequence[Value]) -> list[Any]:
    """Expand vmap's `in_dims` to one entry for each argument. Deeper structure is not supported."""
    if tracer.env.type_of(dims) is int:
        return [tracer.constant(dims)] * len(trees)
    listed = tracer.constant(dims) if tracer.env.type_of(dims) in (tuple, list) else ()
    if len(listed) != len(trees) or not all(dim is None or type(dim) is int for dim in listed):
        untraced(tracer)
    return list(listed)


def vmap(
    tracer: TorchTracer, func: Value, in_dims: Value, out_dims: Value, randomness: Value, chunk_size: Value, /,
    *args: Value, **kwargs: Value,
) -> Value:  # fmt: skip
    graph = tracer.graph
    with _as_one_node(tracer):
        dims = _one_dimension_each(tracer, in_dims, args)
        trees = {at: flatten(tracer, arg) for at, arg in enumerate(args) if dims[at] is not None}
        given = [op_of(tracer, tensor) for tree in trees.values() for tensor in tree.tensors]
        flat_dims = tuple(dims[at] for at, tree in trees.items() for _ in tree.tensors)
        shapes = [(op.example.shape, dim) for op, dim in zip(given, flat_dims)]
        if not given or not all(-len(shape) <= dim < len(shape) and shape[dim] != 0 for shape, dim in shapes):
            untraced(tracer)
        own = _placeholders(tracer, given, lambda at, fake: fake.select(flat_dims[at], 0))
        samples = map(graph.value_of, own)
        one_sample = [trees[at].rebuild(samples) if at in trees else arg for at, arg in enumerate(args)]
        graph.batch_levels += 1
        region = Region(tracer, func, own, *one_sample, **kwargs)
        graph.batch_levels -= 1
        options = {"in_dims": flat_dims, "out_dims": tracer.constant(out_dims)}
        if type(options["out_dims"]) is not int and region.form != ([], [torch.Tensor] * len(region.outputs)):
            untraced(tracer)
        options.update(randomness=tracer.constant(randomness), chunk_size=tracer.constant(chunk_size))
        return region.rebuild(_record_transform(tracer, higher_order.vmap, region, own, given, **options))


def grad_and_value(
    tracer: TorchTracer, func: Value, argnums: Value, has_aux: Value, args: Value, kwargs: Value
) -> Value:
    graph = tracer.graph
    with _as_one_node(tracer):
        arguments = tracer.unpack(args)
        which = tracer.constant(argnums)
        positions = which if type(which) is tuple else (which,)
        if not all(type(at) is int and 0 <= at < len(arguments) and positions.count(at) == 1 for at in positions):
            untraced(tracer)
        trees = [flatten(tracer, arguments[at]) for at in positions]
        given = [op_of(tracer, tensor) for tree in trees for tensor in tree.tensors]
        if not all(op.example.is_floating_point() for op in given):
            untraced(tracer)
        own = _placeholders(tracer, given, lambda _, fake: fake.detach().requires_grad_())
        points = map(graph.value_of, own)
        for at, tree in zip(positions, trees):
            arguments[at] = tree.rebuild(points)
        named = {tracer.constant(key): value for key, value in tracer.table(kwargs).entries()}
        with graph.modes.with_gradients():
            region = Region(tracer, func, own, *arguments, **named)
        with_aux = type(region.form) is tuple and len(region.form[1]) == 2 and region.form[1][0] is torch.Tensor
        if not (with_aux if tracer.truth(has_aux) else region.form is torch.Tensor):
            untraced(tracer)
        results = _record_transform(tracer, higher_order.gradients, region, own, given)
    gradients = [tree.rebuild(results) for tree in trees]
    return new_tuple([new_tuple(gradients) if type(which) is tuple else gradients[0], region.rebuild(results)])


def grad(tracer: TorchTracer, func: Value, argnums: Value, has_aux: Value, args: Value, kwargs: Value) -> Value:
    gradients, output = tracer.unpack(grad_and_value(tracer, func, argnums, has_aux, args, kwargs))
    return new_tuple([gradients, tracer.unpack(output)[1]]) if tracer.truth(has_aux) else gradients


_TRACED: dict[str, Model] = {"vmap_impl": vmap, "grad_impl": grad, "grad_and_value_impl": grad_and_value}


@rule
def transform(target: Any) -> Model | None:
    if type(target) is not types.FunctionType or target.__globals__.get("__name__") not in _MODULES:
        return None
    return None if target.__name__.startswith("_check") else _TRACED.get(target.__name__, untraced)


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


# torch has a mode that lets `table[i]` take a batched `i`. Subscripts that are traced under vmap need no such help.


def _only_helps_vmap(tracer: TorchTracer, mode: Value) -> bool:
    cls = tracer.env.type_of(mode)
    is_that = cls.__module__.startswith("torch._") and cls.__name__ == "TransformGetItemToIndex"
    return is_that and not tracer.retrace.needs_real_modes


@models(TorchFunctionMode.__enter__)
def enter_mode(tracer: TorchTracer, mode: Value) -> Outcome:
    if not _only_helps_vmap(tracer, mode):
        return tracer.as_written(TorchFunctionMode.__enter__, mode)
    tracer.graph.skipped_modes += 1
    return mode


@models(TorchFunctionMode.__exit__)
def exit_mode(tracer: TorchTracer, mode: Value, /, *error: Value) -> Outcome:
    if not (_only_helps_vmap(tracer, mode) and tracer.graph.skipped_modes):
        return tracer.as_written(TorchFunctionMode.__exit__, mode, *error)
    tracer.graph.skipped_modes -= 1
    return NONE
