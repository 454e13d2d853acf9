"""Models of `torch.func`'s transforms."""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.tracer import Model, Outcome, exits_with, models, rule
from firesteel.capture.interpreter.values import NONE, Value, new_tuple
from firesteel.capture.tensors.models.higher_order_ops import Region, flatten, or_else_in_python, shared_inputs, site_of
from firesteel.capture.tensors.recording.op_arguments import op_of
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, examples_of
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.runtime.autograd.node import attach
from firesteel.runtime.ops import transforms
from firesteel.support.interrupts import synchronous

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
        return region.rebuild(_record_transform(tracer, transforms.vmap, region, own, given, **options))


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
        results = _record_transform(tracer, transforms.gradients, region, own, given)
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
