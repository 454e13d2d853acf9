"""`torch.vmap` and `torch.func.grad`: the function is traced for one sample, and the transform is one node."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.registry import Model, models, polyfills, rule
from firesteel.capture.interpreter.values import NONE, Value, new_tuple
from firesteel.capture.tensors.models.higher_order_ops import Region, flatten, or_else_in_python, shared_inputs, site_of
from firesteel.capture.tensors.models.torch_nn import as_written
from firesteel.capture.tensors.recording.op_arguments import tensor_step
from firesteel.capture.tensors.recording.recorded_ops import Step, substitute
from firesteel.runtime.autograd.custom_function import attach
from firesteel.runtime.ops import higher_order
from firesteel.support.interrupts import synchronous

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

_MODULES = ("torch._functorch.eager_transforms", "torch._functorch.vmap")


def untraced(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    raise GraphBreak("a torch.func transform that cannot be traced", "It runs eagerly, between compiled code.")


@contextmanager
def _as_one_node(tracer: TorchTracer) -> Iterator[None]:
    if site_of(tracer) in tracer.retrace.python_sites:
        untraced(tracer)
    with or_else_in_python(tracer):
        yield


def _placeholders(tracer: TorchTracer, steps: Sequence[Step], make: Callable[[int, Any], Any]) -> list[Step]:
    with tracer.graph.faking(symbolic=True):
        return [Step(None, (), {}, make(at, step.example), tracer.stack()) for at, step in enumerate(steps)]


def _record(
    tracer: TorchTracer, transform: Any, region: Region, own: list[Step], given: list[Step], **options: Any
) -> Any:
    """Gives an iterator over the node's results."""
    graph, shared = tracer.graph, shared_inputs(tracer, [region], own)
    if any(step.target is attach for step in region.steps):
        raise GraphBreak("a custom autograd function is called under a torch.func transform")
    call = (region.module([*own, *shared]), tuple(given), shared)
    try:
        with graph.faking(symbolic=bool(graph.inputs.symbols)):
            fakes = transform(*substitute(call, lambda step: step.example), **options)
    except synchronous(Exception) as error:  # if eager refuses it too, the user gets that error
        raise GraphBreak(f"a torch.func transform fails: {error}") from None
    return iter(tracer.unpack(graph.value_of(graph.add(transform, call, options, fakes))))


def _one_dimension_each(tracer: TorchTracer, dims: Value, trees: Sequence[Value]) -> list[Any]:
    """vmap's `in_dims` or `out_dims`, for each of some values. Deeper structure is not followed."""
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
        given = [tensor_step(tracer, tensor) for tree in trees.values() for tensor in tree[0]]
        flat_dims = tuple(dims[at] for at, tree in trees.items() for _ in tree[0])
        if not given or not all(-step.example.dim() <= dim < step.example.dim() for step, dim in zip(given, flat_dims)):
            untraced(tracer)
        if any(step.example.shape[dim] == 0 for step, dim in zip(given, flat_dims)):
            untraced(tracer)
        own = _placeholders(tracer, given, lambda at, fake: fake.select(flat_dims[at], 0))
        samples = map(graph.value_of, own)
        one_sample = [trees[at][2](samples) if at in trees else arg for at, arg in enumerate(args)]
        graph.batch_levels += 1
        region = Region.trace(tracer, func, one_sample, own, kwargs)
        graph.batch_levels -= 1
        options = {"in_dims": flat_dims, "out_dims": tracer.constant(out_dims)}
        if type(options["out_dims"]) is not int and region.form != ([], [torch.Tensor] * len(region.outputs)):
            untraced(tracer)
        options.update(randomness=tracer.constant(randomness), chunk_size=tracer.constant(chunk_size))
        return region.rebuild(_record(tracer, higher_order.vmap, region, own, given, **options))


def grad_and_value(
    tracer: TorchTracer, func: Value, argnums: Value, has_aux: Value, args: Value, kwargs: Value
) -> Value:
    graph = tracer.graph
    with _as_one_node(tracer):
        arguments, which = tracer.unpack(args), tracer.constant(argnums)
        positions = which if type(which) is tuple else (which,)
        if not all(type(at) is int and 0 <= at < len(arguments) and positions.count(at) == 1 for at in positions):
            untraced(tracer)
        trees = [flatten(tracer, arguments[at]) for at in positions]
        given = [tensor_step(tracer, tensor) for tree in trees for tensor in tree[0]]
        if not all(step.example.is_floating_point() for step in given):
            untraced(tracer)
        own = _placeholders(tracer, given, lambda _, fake: fake.detach().requires_grad_())
        points = map(graph.value_of, own)
        for at, tree in zip(positions, trees):
            arguments[at] = tree[2](points)
        named = {tracer.constant(key): value for key, value in tracer.table(kwargs).entries()}
        with graph.state.with_gradients():
            region = Region.trace(tracer, func, arguments, own, named)
        with_aux = type(region.form) is tuple and len(region.form[1]) == 2 and region.form[1][0] is torch.Tensor
        if not (with_aux if tracer.truth(has_aux) else region.form is torch.Tensor):
            untraced(tracer)
        results = _record(tracer, higher_order.gradients, region, own, given)
    slopes = [tree[2](results) for tree in trees]
    return new_tuple([new_tuple(slopes) if type(which) is tuple else slopes[0], region.rebuild(results)])


def grad(tracer: TorchTracer, func: Value, argnums: Value, has_aux: Value, args: Value, kwargs: Value) -> Value:
    slopes, output = tracer.unpack(grad_and_value(tracer, func, argnums, has_aux, args, kwargs))
    return new_tuple([slopes, tracer.unpack(output)[1]]) if tracer.truth(has_aux) else slopes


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
    """Each round doubles the stretch that every element stands for."""
    lengths: list[int] = []
    _map(lambda x: lengths.append(x.shape[dim]), xs)
    xs, reach = _map(lambda x: x.flip(dim).movedim(dim, 0) if reverse else x.movedim(dim, 0), xs), 1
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
        return as_written(tracer, TorchFunctionMode.__enter__, mode)
    tracer.graph.skipped_modes += 1
    return mode


@models(TorchFunctionMode.__exit__)
def exit_mode(tracer: TorchTracer, mode: Value, /, *error: Value) -> Outcome:
    if not (_only_helps_vmap(tracer, mode) and tracer.graph.skipped_modes):
        return as_written(tracer, TorchFunctionMode.__exit__, mode, *error)
    tracer.graph.skipped_modes -= 1
    return NONE
