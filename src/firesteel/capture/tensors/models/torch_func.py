"""Models of `torch.func`. A function is traced as a subgraph, and one node applies torch's transform to that.

Only `vmap`, `grad`, `jvp`, `vjp` and `linearize` have models. torch writes `jacrev`, `jacfwd` and `hessian` with
those, and that Python is traced as it is. So are its pytrees, and most checks of arguments.
"""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from firesteel.capture.interpreter.exits import GraphBreak, Raised, RunEagerly, SideExit, SkipFrame, WillRaise
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Model, Outcome, exits_with, models, rule
from firesteel.capture.interpreter.values import NONE, Const, Symbolic, Value, new_tuple
from firesteel.capture.tensors.models.torch_autograd import may_draw
from firesteel.capture.tensors.recording.op_arguments import is_tensor, op_of
from firesteel.capture.tensors.recording.operator_calls import run_whole
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.subgraphs import Subgraph, operands_of, recording
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer, without_effects
from firesteel.runtime.ops import transforms
from firesteel.torch_api import functorch
from firesteel.torch_api.autograd import has_saved_tensor_hooks
from firesteel.torch_api.functorch import tree_flatten, tree_unflatten

FALSE = Const(False)
_EAGER_HINT = "The transform runs eagerly, between compiled code."
_SINCE = " is not compiled, since "  # of nested transforms, only the outermost is named
_TRANSFORMS: dict[str, Model] = {}


@rule
def transform(target: Any) -> Model | None:
    if type(target) is not types.FunctionType or target.__globals__.get("__name__") not in functorch.MODULES:
        return None
    if target.__code__.co_qualname in functorch.CLOSURES:
        reason = "a function that `torch.func.vjp` or `linearize` made outside this graph is called"
        return exits_with(GraphBreak, reason, "Make it in the same compiled function, with no graph break between.")
    return _TRANSFORMS.get(target.__name__)


def _transform(private_name: str, name: str) -> Callable[[Model], Model]:
    """Register a model whose side exits name the transform that the user called, and leave all of it to CPython."""

    def register(model: Model) -> Model:
        def run(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
            callers = [frame.listing.code for frame in tracer.frames]
            title = f"`torch.func.{functorch.public_name(callers) or name}`"
            side_exit = GraphBreak if private_name == name else SkipFrame  # or else the frame is torch's
            if tracer.stack() in tracer.retrace.escaping:
                reason = f"the function that {title} gives outlives the graph"
                raise side_exit(reason, "Call it in the same compiled function, with no graph break between.")
            try:
                needs_autograd = name != "vmap" and not functorch.LEAVES_INFERENCE_MODE
                if needs_autograd and tracer.truth(tracer.apply(torch.is_inference_mode_enabled)):
                    raise GraphBreak("this torch takes no derivatives in inference mode", "Use `torch.no_grad`.")
                return model(tracer, *args, **kwargs)
            except Raised:
                raise WillRaise(f"{title} raises") from None
            except (WillRaise, RunEagerly):
                raise
            except SideExit as stop:
                cause = stop.reason.rpartition(_SINCE)[2] or "this call must run on real tensors"
                raise side_exit(f"{title}{_SINCE}{cause}", stop.hint or _EAGER_HINT) from None

        _TRANSFORMS[private_name] = run
        return model

    return register


models("torch._functorch.eager_transforms.functionalize.<locals>.wrapped")(
    exits_with(GraphBreak, "`torch.func.functionalize` is called", "Drop it: compiled code is functional anyway.")
)
models(torch.autograd.forward_ad.enter_dual_level)(
    exits_with(GraphBreak, "`forward_ad.dual_level` is entered", "Use `torch.func.jvp`, which is compiled.")
)


# Pytrees, and the function as a subgraph


class _Tree(NamedTuple):
    leaves: list[Value]
    spec: Value

    def with_leaves(self, tracer: TorchTracer, leaves: Iterator[Value]) -> Value:
        return tracer.apply(tree_unflatten, new_list([next(leaves) for _ in self.leaves]), self.spec)


def _flatten(tracer: TorchTracer, tree: Value) -> _Tree:
    leaves, spec = tracer.unpack(tracer.apply(tree_flatten, tree))
    return _Tree(tracer.unpack(leaves), spec)


def _ops(tracer: TorchTracer, tensors: Sequence[Value]) -> tuple[RecordedOp, ...]:
    return tuple(op_of(tracer, each) for each in tensors)


def _placeholder(tracer: TorchTracer, fake: Tensor, *, without: int | None = None, leaf: bool = False) -> RecordedOp:
    """Make a parameter like a tensor, or like its slices `without` one dimension."""
    sizes, strides = ([each for at, each in enumerate(part) if at != without] for part in (fake.shape, fake.stride()))
    with tracer.graph.on_fakes(symbolic=False):
        made = tracer.graph.inputs.fakes.tensor(sizes, strides, fake.dtype, fake.device)
        if leaf and not (made.is_floating_point() or made.is_complex()):
            raise WillRaise("a derivative is taken with respect to integers")
        return RecordedOp.placeholder(made.requires_grad_(leaf or fake.requires_grad), tracer.stack())


class _Traced(NamedTuple):
    """A function's subgraph, and the trees of its results."""

    subgraph: Subgraph
    result: _Tree
    aux: _Tree | None

    def operands(self, points: Sequence[RecordedOp]) -> tuple[Any, ...]:
        """Return the first arguments of a transform's node."""
        shared = operands_of(self.subgraph)
        return self.subgraph.module([*self.subgraph.own, *shared]), tuple(points), shared

    def rebuilt(self, tracer: TorchTracer, results: Iterator[Value]) -> list[Value]:
        """Return the function's result, and the auxiliary one if there is any."""
        return [tree.with_leaves(tracer, results) for tree in (self.result, self.aux) if tree is not None]


def _trace(
    tracer: TorchTracer,
    function: Value,
    own: Sequence[RecordedOp],
    args: Sequence[Value],
    kwargs: dict[str, Value],
    has_aux: Value = FALSE,
) -> _Traced:
    graph = tracer.graph
    graph.transform_levels += 1
    graph.has_transforms = True
    try:
        with recording(graph, own) as subgraph:
            with without_effects(tracer, "its function", [function, *args, *kwargs.values()]):
                result = tracer.run(tracer.call(function, args, kwargs))
            parts = [result]
            if tracer.truth(has_aux):
                if not tracer.env.is_instance(result, tuple) or len(parts := tracer.unpack(result)) != 2:
                    raise WillRaise("a function with `has_aux` gives no pair")
            trees = [_flatten(tracer, part) for part in parts]
            subgraph.close(_ops(tracer, [leaf for tree in trees for leaf in tree.leaves if is_tensor(tracer, leaf)]))
    finally:
        graph.transform_levels -= 1
    if subgraph.written:
        raise GraphBreak("its function writes to an argument, or to a tensor from outside", "Write to a copy.")
    if not subgraph.keeps_modes:
        raise GraphBreak("its function leaves grad mode or autocast changed", "Restore them before it returns.")
    return _Traced(subgraph, trees[0], trees[1] if len(trees) > 1 else None)


def _require_tensors(tracer: TorchTracer, *trees: _Tree | None) -> None:
    if not all(is_tensor(tracer, leaf) for tree in trees if tree for leaf in tree.leaves):
        raise WillRaise("a differentiated function takes or gives something other than tensors")


def _record(tracer: TorchTracer, target: Any, *args: Any, **kwargs: Any) -> Iterator[Value]:
    return iter(tracer.unpack(tracer.graph.value_of(run_whole(tracer, target, args, kwargs))))


# vmap


@_transform("vmap_impl", "vmap")
def vmap(
    tracer: TorchTracer, func: Value, in_dims: Value, out_dims: Value, randomness: Value, chunk_size: Value, /,
    *args: Value, **kwargs: Value,
) -> Value:  # fmt: skip
    graph = tracer.graph
    _, dims, leaves, spec = tracer.unpack(tracer.apply(functorch.batched_inputs, in_dims, new_tuple(args), func))
    given = _Tree(tracer.unpack(leaves), spec)
    batched = {at: dim for at, dim in enumerate(tracer.constant(dims)) if dim is not None}
    points = _ops(tracer, [given.leaves[at] for at in batched])
    own = {at: _placeholder(tracer, op.example, without=batched[at]) for at, op in zip(batched, points)}
    samples = (graph.value_of(own[at]) if at in own else leaf for at, leaf in enumerate(given.leaves))
    graph.batch_levels += 1
    try:
        traced = _trace(tracer, func, list(own.values()), tracer.unpack(given.with_leaves(tracer, samples)), kwargs)
    finally:
        graph.batch_levels -= 1
    placed = list(zip(traced.result.leaves, _out_dims(tracer, out_dims, traced.result)))
    if any(dim is not None and not is_tensor(tracer, leaf) for leaf, dim in placed):
        raise WillRaise("a function under `vmap` gives something other than tensors")
    results = _record(
        tracer,
        transforms.vmap,
        *traced.operands(points),
        in_dims=tuple(batched.values()),
        out_dims=tuple(dim for leaf, dim in placed if is_tensor(tracer, leaf)),
        randomness=tracer.constant(randomness),
        chunk_size=tracer.constant(chunk_size),
    )
    rebuilt = (next(results) if is_tensor(tracer, leaf) else Const(tracer.constant(leaf)) for leaf, _ in placed)
    return traced.result.with_leaves(tracer, rebuilt)


def _out_dims(tracer: TorchTracer, dims: Value, result: _Tree) -> list[Any]:
    if tracer.env.type_of(dims) is int:
        return [tracer.constant(dims)] * len(result.leaves)
    is_one = is_tensor(tracer, result.with_leaves(tracer, iter(result.leaves))) and tracer.env.type_of(dims) is tuple
    listed = tracer.constant(dims if is_one else tracer.apply(functorch.broadcast_to_leaves, dims, result.spec))
    if listed is None or len(listed) != len(result.leaves):
        raise WillRaise("`out_dims` does not match the results")
    return list(listed)


# Derivatives


def _reverse_mode(
    tracer: TorchTracer, func: Value, args: Sequence[Value], kwargs: dict[str, Value], argnums: Value, has_aux: Value
) -> tuple[_Traced, _Tree, tuple[RecordedOp, ...]]:
    """Trace a function for `grad` or `vjp`. Also return the differentiated arguments, and the ops of their leaves."""
    graph = tracer.graph
    if graph.modes.initial(has_saved_tensor_hooks):
        raise WillRaise("a transform is used under saved-tensor hooks")
    which = tracer.constant(argnums)
    positions = range(len(args)) if which is None else which if type(which) is tuple else [which]
    if not all(type(at) is int and -len(args) <= at < len(args) for at in positions):
        raise WillRaise("`argnums` names no argument")
    if not positions or len({at % len(args) for at in positions}) < len(positions):
        raise WillRaise("`argnums` is empty, or names an argument twice")
    chosen = _flatten(tracer, args[which] if type(which) is int else new_tuple(args[at] for at in positions))
    points = _ops(tracer, chosen.leaves)
    own = [_placeholder(tracer, op.example, leaf=True) for op in points]
    rebuilt = chosen.with_leaves(tracer, map(graph.value_of, own))
    arguments = list(args)
    for at, argument in zip(positions, [rebuilt] if type(which) is int else tracer.unpack(rebuilt)):
        arguments[at] = argument
    with graph.modes.with_gradients():
        traced = _trace(tracer, func, own, arguments, kwargs, has_aux)
    _require_tensors(tracer, traced.result, traced.aux)
    return traced, chosen, points


@_transform("grad_and_value_impl", "grad")
def grad_and_value(
    tracer: TorchTracer, func: Value, argnums: Value, has_aux: Value, args: Value, kwargs: Value
) -> Value:
    named = {tracer.constant(key): value for key, value in tracer.table(kwargs).entries()}
    if tracer.constant(argnums) is None:
        raise WillRaise("`argnums` names no argument")
    traced, chosen, points = _reverse_mode(tracer, func, tracer.unpack(args), named, argnums, has_aux)
    if not is_tensor(tracer, traced.result.with_leaves(tracer, iter(traced.result.leaves))):
        raise WillRaise("the function under `grad` gives no tensor")
    results = _record(tracer, transforms.grad_and_value, *traced.operands(points))
    values = traced.rebuilt(tracer, results)
    return new_tuple([chosen.with_leaves(tracer, results), new_tuple(values) if traced.aux else values[0]])


@_transform("_vjp_with_argnums", "vjp")
def vjp(tracer: TorchTracer, func: Value, /, *primals: Value, argnums: Value = NONE, has_aux: Value = FALSE) -> Value:
    traced, chosen, points = _reverse_mode(tracer, func, primals, {}, argnums, has_aux)
    op = run_whole(tracer, transforms.vjp, (*traced.operands(points), len(traced.result.leaves)), {})
    *tensors, pullback = tracer.graph.items_of(op)
    result, *aux = traced.rebuilt(tracer, map(tracer.graph.value_of, tensors))
    function = tracer.apply(_vjp_function, _handle(tracer, pullback), traced.result.spec, chosen.spec)
    return new_tuple([result, function, *aux])


@_transform("_jvp_with_argnums", "jvp")
def jvp(
    tracer: TorchTracer, func: Value, primals: Value, tangents: Value, argnums: Value, *,
    strict: Value = FALSE, has_aux: Value,
) -> Value:  # fmt: skip
    takes_all = tracer.constant(argnums) is None
    chosen = _flatten(tracer, primals if takes_all else tracer.apply(functorch.slice_argnums, primals, argnums))
    directions = _flatten(tracer, tangents)
    if not tracer.env.is_instance(primals, tuple) or tracer.truth(tracer.apply(_differ, chosen.spec, directions.spec)):
        raise WillRaise("the primals and the tangents of `jvp` are no tuples of one structure")
    points = _ops(tracer, chosen.leaves)
    own = [_placeholder(tracer, op.example) for op in points]
    duals = chosen.with_leaves(tracer, map(tracer.graph.value_of, own))
    arguments = duals if takes_all else tracer.apply(functorch.replace_args, primals, duals, argnums)
    traced = _trace(tracer, func, own, tracer.unpack(arguments), {}, has_aux)
    _require_tensors(tracer, traced.result, traced.aux)
    rest = _ops(tracer, directions.leaves), len(traced.result.leaves), tracer.truth(strict)
    results = _record(tracer, transforms.jvp, *traced.operands(points), *rest)
    result, *aux = traced.rebuilt(tracer, results)
    return new_tuple([result, traced.result.with_leaves(tracer, results), *aux])


@_transform("linearize", "linearize")
def linearize(tracer: TorchTracer, func: Value, /, *primals: Value) -> Value:
    graph = tracer.graph
    if graph.transform_levels:
        raise GraphBreak("it lies under another transform", "Use `torch.func.jvp`.")
    chosen = _flatten(tracer, new_tuple(primals))
    points = _ops(tracer, chosen.leaves)
    own = [_placeholder(tracer, op.example) for op in points]
    traced = _trace(tracer, func, own, tracer.unpack(chosen.with_leaves(tracer, map(graph.value_of, own))), {})
    _require_tensors(tracer, traced.result)
    if may_draw(graph, traced.subgraph.ops):
        raise GraphBreak("its function draws random numbers, and torch runs it several times", "Use `torch.func.jvp`.")
    result = tracer.run(tracer.call(func, primals))
    op = run_whole(tracer, transforms.Linearization, (*traced.operands(points), len(traced.result.leaves)), {})
    specs = chosen.spec, traced.result.spec
    return new_tuple([result, tracer.apply(_jvp_function, _handle(tracer, op), new_list(chosen.leaves), *specs)])


# The functions that `vjp` and `linearize` give. Each holds a handle: a value that only the graph can have.


def _handle(tracer: TorchTracer, op: RecordedOp) -> Value:
    tracer.graph.confined[op] = tracer.stack()
    return Symbolic(object, op.example, op)


def _differ(spec: Any, other: Any) -> Any:
    return spec != other


def _vjp_function(pullback: Any, result_spec: Any, primals_spec: Any) -> Callable[..., Any]:
    def wrapper(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        leaves, spec = tree_flatten(cotangents)
        if spec != result_spec:
            raise RuntimeError  # the handle then outlives the graph, so torch's own function raises
        return tree_unflatten(transforms.pull_back(pullback, leaves, retain_graph, create_graph), primals_spec)

    return wrapper


def _jvp_function(linearization: Any, primals: list[Tensor], primals_spec: Any, result_spec: Any) -> Callable[..., Any]:
    kinds = [(each.shape, each.dtype, each.device) for each in primals]

    def jvp_fn(*tangents: Any) -> Any:
        leaves, spec = tree_flatten(tangents)
        if spec != primals_spec or kinds != [(each.shape, each.dtype, each.device) for each in leaves]:
            raise RuntimeError
        return tree_unflatten(transforms.push_forward(linearization, leaves), result_spec)

    return jvp_fn


def _call_handle(target: Any, tracer: TorchTracer, handle: Symbolic, tensors: Value, /, *flags: Value) -> Value:
    operands = _ops(tracer, tracer.unpack(tensors))
    return new_tuple(_record(tracer, target, handle.node, operands, *map(tracer.constant, flags)))


for _target in (transforms.pull_back, transforms.push_forward):
    models(_target)(functools.partial(_call_handle, _target))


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
