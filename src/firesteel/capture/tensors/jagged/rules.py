"""Says what each of torch's functions does to jagged tensors. Most do the same to the values, along shifted axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from firesteel.capture.interpreter.calls import run_model
from firesteel.capture.interpreter.exits import RunInCPython, WillRaise
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Keywords, Model, models, register_in
from firesteel.capture.interpreter.values import NONE, Concrete, Const, Value, Virtual, is_const, new_tuple
from firesteel.capture.tensors.jagged import segments
from firesteel.capture.tensors.jagged.dry_runs import confirm
from firesteel.capture.tensors.jagged.values import (
    Jagged,
    RaggedSize,
    is_jagged,
    new_jagged,
    parts_of,
    rank_of,
    refuse,
    shape_of,
    size_of_ragged_axis,
)
from firesteel.capture.tensors.recording.op_arguments import fake_of, is_tensor, op_of
from firesteel.capture.tensors.recording.operator_calls import SPECIAL_METHODS, record
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.torch_api import jagged, operators
from firesteel.torch_api.autograd import any_autocast_enabled


@dataclass
class Call:
    """A call that has a jagged operand. `parts` are those of the first."""

    tracer: TorchTracer
    name: str
    model: Model
    args: list[Value]
    kwargs: dict[str, Value]
    parts: Jagged

    @property
    def rank(self) -> int:
        return rank_of(self.tracer, self.parts)

    def refuse(self, how: str = "") -> NoReturn:
        refuse(f"`{self.name}` of a jagged tensor{how and ' '}{how} is not compiled")

    def get(self, position: int, name: str, default: Value = NONE) -> Value:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def put(self, position: int, name: str, value: Value) -> None:
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[name] = value

    def axes(self, position: int, name: str = "dim", default: Value = NONE, *, added: int = 0) -> list[int]:
        """Read an argument as axes of the nested tensor, and leave those of the values in its place."""
        given, rank = self.tracer.constant(self.get(position, name, default)), self.rank + added
        listed = list(given) if isinstance(given, (tuple, list)) else [] if given is None else [given]
        if not all(type(axis) is int and -rank <= axis < rank for axis in listed):
            self.refuse("with such axes")
        if axes := [axis % rank for axis in listed]:
            inner = tuple(axis - 1 for axis in axes if axis)
            self.put(position, name, Const(axes[0] - 1 if type(given) is int else inner))
        return axes

    def require_trailing(self, *axes: int) -> None:
        if not axes or min(axes) <= self.parts.axis:
            self.refuse("across its ragged axis")

    def unwrapped(self, value: Value) -> Value:
        tracer = self.tracer
        if tracer.env.type_of(value) in (tuple, list):
            return new_list(list(map(self.unwrapped, tracer.unpack(value))))
        if not is_jagged(tracer, value):
            return value
        parts = parts_of(tracer, value)
        is_alike = (parts.axis, rank_of(tracer, parts)) == (self.parts.axis, self.rank)
        if not (is_alike and tracer.env.same(parts.offsets, self.parts.offsets)):
            self.refuse("and another that is ragged in another way")
        return parts.values

    def on_values(self) -> Value:
        def unwrapped(value: Value) -> Value:
            is_list = self.name in _JOINING and self.tracer.env.type_of(value) in (tuple, list)
            return self.unwrapped(value) if is_list or is_jagged(self.tracer, value) else value

        args, kwargs = list(map(unwrapped, self.args)), {name: unwrapped(each) for name, each in self.kwargs.items()}
        return self.tracer.run(run_model(self.tracer, self.model, args, kwargs))

    def wrapped(self, result: Value, axis: int | None = None) -> Value:
        """Make jagged tensors of new values. A call that gives its operand's values gives that operand."""
        tracer = self.tracer
        if tracer.env.is_instance(result, (tuple, list)):
            items = [self.wrapped(each, axis) for each in tracer.items(result).all()]
            cls = tracer.env.type_of(result)
            return new_list(items) if cls is list else new_tuple(items, cls)
        if not is_tensor(tracer, result):
            return result
        if result is self.parts.values and axis in (None, self.parts.axis):
            return next(each for each in (*self.args, *self.kwargs.values()) if is_jagged(tracer, each))
        return new_jagged(tracer, self.parts._replace(values=result, axis=axis or self.parts.axis))


Rule = Callable[[Call], Value]
QUERIES: dict[str, Rule] = {}
RULES: dict[str, Rule] = {}
_JOINING = ("cat", "concat", "stack")


def _rule(table: dict[str, Rule], names: str) -> Callable[[Rule], Rule]:
    return register_in(table, *names.split())


def call(
    tracer: TorchTracer, function: Any, name: str, model: Model, first: Value, args: Sequence[Value], kwargs: Keywords
) -> Value:
    """Trace a built-in function of torch, among whose operands `first` is the first jagged one."""
    made = Call(tracer, name, model, list(args), dict(kwargs), parts_of(tracer, first))
    if name in QUERIES:
        return QUERIES[name](made)
    rule = RULES.get(name) or (pointwise if _is_pointwise(name) else None)
    if rule is None or "out" in kwargs:
        made.refuse()
    with tracer.graph.on_fakes(symbolic=False):
        if any_autocast_enabled():
            made.refuse("under autocast")
    result = rule(made)
    if "dropout" not in name and not is_const(result, NotImplemented):  # the dry run would draw for real
        confirm(tracer, function, args, kwargs, result)
    return result


# Queries

_rule(QUERIES, "dtype device requires_grad is_cpu is_cuda is_meta is_floating_point is_complex")(Call.on_values)
_rule(QUERIES, "numel is_contiguous element_size is_sparse is_quantized is_mkldnn")(Call.on_values)
_rule(QUERIES, "is_nested")(lambda call: Const(True))
_rule(QUERIES, "layout")(lambda call: Const(torch.jagged))
_rule(QUERIES, "dim ndim ndimension")(lambda call: Const(call.rank))


@_rule(QUERIES, "size shape")
def size(call: Call) -> Value:
    shape, dim = shape_of(call.tracer, call.parts), call.get(1, "dim")
    return shape if call.tracer.env.is_object(dim, None) else call.tracer.apply(operator.getitem, shape, dim)


@_rule(QUERIES, "requires_grad_")
def keep_requires_grad(call: Call) -> Value:
    is_wanted = call.tracer.truth(call.get(1, "requires_grad", Const(True)))
    if is_wanted != fake_of(call.tracer, call.parts.values).requires_grad:
        raise RunInCPython
    return call.args[0]


@_rule(QUERIES, "grad grad_fn is_leaf backward retain_grad register_hook _version _base __set__")
def of_the_object(call: Call) -> Value:
    raise RunInCPython


@models(f"{jagged.MODULE}.NestedTensor.values")
def values(tracer: TorchTracer, nested: Value) -> Value:
    return record(tracer, torch.ops.aten.alias.default, (parts_of(tracer, nested).values,))


models(f"{jagged.MODULE}.NestedTensor.offsets")(lambda tracer, nested: parts_of(tracer, nested).offsets)
models(f"{jagged.MODULE}.NestedTensor.lengths")(
    lambda tracer, nested: NONE if type(nested) is Virtual else tracer.attribute(nested, "_lengths")
)


# Construction


@models(f"{jagged.MODULE}.nested_view_from_values_offsets")
def from_values(
    tracer: TorchTracer,
    values: Value,
    offsets: Value,
    ragged_idx: Value = Const(1),
    min_seqlen: Value = NONE,
    max_seqlen: Value = NONE,
) -> Value:
    held, bounds, axis = op_of(tracer, values).example, op_of(tracer, offsets).example, tracer.constant(ragged_idx)
    if bounds.dim() != 1 or bounds.is_floating_point() or held.device != bounds.device or not 0 < axis <= held.dim():
        raise WillRaise("a jagged tensor is made of parts that do not fit")
    if held.requires_grad and not tracer.graph.modes.grad_enabled:  # it would require gradients, and have no history
        raise RunInCPython
    view = record(tracer, torch.ops.aten.alias.default, (values,))
    return new_jagged(tracer, Jagged(view, offsets, axis, new_tuple([min_seqlen, max_seqlen])))


@models(torch.nested.nested_tensor_from_jagged)
def from_jagged(
    tracer: TorchTracer,
    values: Value,
    offsets: Value = NONE,
    lengths: Value = NONE,
    jagged_dim: Value = NONE,
    min_seqlen: Value = NONE,
    max_seqlen: Value = NONE,
) -> Value:
    is_none = partial(tracer.env.is_object, singleton=None)
    if is_none(offsets) == is_none(lengths):
        refuse("a jagged tensor is made with holes")
    if is_none(offsets):
        offsets = tracer.apply(_offsets_from, lengths)
    return from_values(tracer, values, offsets, Const(1) if is_none(jagged_dim) else jagged_dim, min_seqlen, max_seqlen)


def _offsets_from(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


# Element by element

_ALSO_POINTWISE = frozenset(
    """to type_as float double half bfloat16 long int bool cpu clone detach contiguous zeros_like ones_like full_like
    dropout gelu silu mish elu selu celu leaky_relu relu6 hardtanh hardswish hardsigmoid softplus log_sigmoid threshold
    rsub masked_fill""".split()
)


def _is_pointwise(name: str) -> bool:
    if name in SPECIAL_METHODS:
        return "item" not in name and "matmul" not in name
    stem = name.removesuffix("_")
    return stem in _ALSO_POINTWISE or any(torch.Tag.pointwise in op.tags for op in operators.overloads(stem))


def pointwise(call: Call) -> Value:
    tracer, parts = call.tracer, call.parts

    def aligned(value: Value) -> Value:
        if not is_tensor(tracer, value) or is_jagged(tracer, value) or call.name in ("to", "type_as"):
            return value
        if (rank := fake_of(tracer, value).dim()) < call.rank - parts.axis:
            return value
        if rank > call.rank:
            call.refuse("and a dense tensor with more axes")
        return record(tracer, segments.broadcast_ragged, (value, parts.values, parts.offsets, Const(parts.axis)))

    call.args, call.kwargs = list(map(aligned, call.args)), {key: aligned(each) for key, each in call.kwargs.items()}
    if not (call.args and is_jagged(tracer, call.args[0])) and call.name.startswith(("to", "type_as", "__i")):
        call.refuse("that is not the first operand")
    result = call.on_values()
    if is_tensor(tracer, result) and fake_of(tracer, result).device != fake_of(tracer, parts.values).device:
        call.refuse("to another device")
    return call.wrapped(result)


# Along the axes behind the ragged one


def _last_axes(count: Callable[[Call], int], call: Call) -> Value:
    others = [*call.args[1:], *(each for name, each in call.kwargs.items() if name != "input")]
    if any(is_jagged(call.tracer, each) for each in others):
        call.refuse("that is not the first operand")
    call.require_trailing(call.rank - count(call))
    return call.wrapped(call.on_values())


def _summed_by_matmul(call: Call) -> int:
    other = call.get(1, "other")
    if not is_tensor(call.tracer, other) or fake_of(call.tracer, other).dim() > 2:
        call.refuse("and a batch of matrices")
    return 1


_rule(RULES, "linear")(partial(_last_axes, lambda call: 1))
_rule(RULES, "matmul __matmul__")(partial(_last_axes, _summed_by_matmul))
_rule(RULES, "layer_norm rms_norm")(
    partial(_last_axes, lambda call: len(call.tracer.unpack(call.get(1, "normalized_shape"))))
)


@_rule(RULES, "embedding")
def embedding(call: Call) -> Value:
    if is_jagged(call.tracer, call.get(0, "weight")):
        call.refuse("as the table")
    return call.wrapped(call.on_values())


def _along(position: int, default: int | None, added: int, call: Call) -> Value:
    call.require_trailing(*call.axes(position, default=Const(default), added=added))
    return call.wrapped(call.on_values())


_rule(RULES, "log_softmax unflatten squeeze select narrow")(partial(_along, 1, None, 0))
_rule(RULES, "chunk split split_with_sizes")(partial(_along, 2, 0, 0))
_rule(RULES, "unsqueeze")(partial(_along, 1, None, 1))


@_rule(RULES, " ".join(_JOINING))
def join(call: Call) -> Value:
    if not all(is_jagged(call.tracer, each) for each in call.tracer.unpack(call.get(0, "tensors"))):
        call.refuse("and a dense one")
    return _along(1, 0, int(call.name == "stack"), call)


@_rule(RULES, "flatten")
def flatten(call: Call) -> Value:
    call.require_trailing(*call.axes(1, "start_dim", Const(0)), *call.axes(2, "end_dim", Const(-1)))
    return call.wrapped(call.on_values())


@_rule(RULES, "transpose")
def transpose(call: Call) -> Value:
    (one,), (other,) = call.axes(1, "dim0"), call.axes(2, "dim1")
    if 0 in (one, other):
        call.refuse("across its batch")
    return call.wrapped(call.on_values(), {one: other, other: one}.get(call.parts.axis))


@_rule(RULES, "view reshape")
def reshape(call: Call) -> Value:
    """The batch and the ragged axis must stay as they are."""
    tracer, parts = call.tracer, call.parts
    sizes = call.args[1:]
    if len(sizes) == 1 and tracer.env.is_instance(sizes[0], (tuple, list)):
        sizes = tracer.unpack(sizes[0])
    if len(sizes) <= parts.axis or call.kwargs:
        call.refuse("to such a shape")
    own = tracer.unpack(shape_of(tracer, parts))
    ragged = sizes[parts.axis]
    is_kept = ragged is own[parts.axis] if tracer.env.type_of(ragged) is RaggedSize else tracer.constant(ragged) == -1
    leading = (tracer.truth(tracer.apply(operator.eq, a, b)) for a, b in zip(sizes[: parts.axis], own))
    if not (is_kept and all(leading)):
        call.refuse("to such a shape")
    kept = tracer.unpack(tracer.attribute(parts.values, "shape"))[: parts.axis]
    call.args[1:] = [new_tuple([*kept, *sizes[parts.axis + 1 :]])]
    return call.wrapped(call.on_values())


@_rule(RULES, "__getitem__")
def subscript(call: Call) -> Value:
    tracer, key = call.tracer, call.args[1]
    first, *rest = tracer.unpack(key) if tracer.env.type_of(key) is tuple else [key]
    classes = [tracer.env.type_of(each) for each in rest]
    if tracer.env.type_of(first) is not type(...) or not set(classes) <= {int, slice, type(None)}:
        call.refuse("that does not start with an ellipsis")
    call.require_trailing(call.rank - sum(cls is not type(None) for cls in classes))
    return call.wrapped(call.on_values())


# Along the ragged axis


@_rule(RULES, "sum mean amax amin max min argmax argmin prod any all")
def reduce(call: Call) -> Value:
    tracer, parts = call.tracer, call.parts
    if is_tensor(tracer, call.get(1, "other")):
        return pointwise(call)
    axes, keepdim = call.axes(1), tracer.truth(call.get(2, "keepdim"))
    if axes and min(axes) > parts.axis:
        return call.wrapped(call.on_values())
    if not keepdim and (not axes or {0, parts.axis} <= set(axes)) and "arg" not in call.name:
        return call.on_values()
    if axes != [parts.axis] or call.name not in ("sum", "mean", "amax", "amin") or "dtype" in call.kwargs:
        call.refuse("over these axes")
    settings = map(Const, (parts.axis, call.name, keepdim))
    return record(tracer, segments.reduce_ragged, (parts.values, parts.offsets, *settings))


@_rule(RULES, "softmax")
def softmax(call: Call) -> Value:
    axes, parts = call.axes(1), call.parts
    trains = call.tracer.graph.modes.grad_enabled and fake_of(call.tracer, parts.values).requires_grad
    # Eager's gradient sums across the sequences.
    if axes == [parts.axis] == [1] and not trains and call.tracer.env.is_object(call.get(2, "dtype"), None):
        return call.wrapped(record(call.tracer, segments.softmax_ragged, (parts.values, parts.offsets)))
    call.require_trailing(*axes)
    return call.wrapped(call.on_values())


@_rule(RULES, "to_padded_tensor nested_to_padded_tensor")
def pad(call: Call) -> Value:
    """Without a cached greatest length, eager pads to the total."""
    tracer, parts = call.tracer, call.parts
    if not tracer.env.is_object(call.get(2, "output_size"), None):
        call.refuse("to a given size")
    if tracer.env.is_object(length := tracer.unpack(parts.extremes)[1], None):
        length = tracer.apply(Tensor.size, parts.values, Const(parts.axis - 1))
    operands = parts.values, parts.offsets, Const(parts.axis), length, call.get(1, "padding")
    return record(tracer, segments.pad_ragged, operands)


def _longest_in_graph(offsets: Tensor) -> Any:
    return offsets.diff().max().item()


def _longest(tracer: TorchTracer, parts: Jagged) -> Value:
    """Return a bound on the lengths, which the graph checks. It is known ahead of the graph wherever it can be."""
    offsets = tracer.env.canonical(parts.offsets)
    if isinstance(offsets, Concrete) and offsets.obj.is_cpu:
        return tracer.compute(jagged.longest(offsets.obj), jagged.longest, offsets)
    cached = tracer.unpack(parts.extremes)[1]
    return tracer.apply(_longest_in_graph, offsets) if tracer.env.is_object(cached, None) else cached


@_rule(RULES, "scaled_dot_product_attention")
def attend(call: Call) -> Value:
    tracer = call.tracer
    operands = [call.get(position, name) for position, name in enumerate(("query", "key", "value"))]
    if not all(is_jagged(tracer, each) for each in operands):
        call.refuse("and a dense one")
    query, key, value = parts = [parts_of(tracer, each) for each in operands]
    if any((each.axis, rank_of(tracer, each)) != (2, 4) for each in parts):
        call.refuse("that is not [batch, heads, ragged, width]")
    options = [call.get(position, name) for position, name in ((4, "dropout_p"), (5, "is_causal"), (7, "enable_gqa"))]
    if not tracer.env.is_object(call.get(3, "attn_mask"), None) or any(map(tracer.truth, options)):
        call.refuse("with a mask, dropout or groups")
    if size_of_ragged_axis(tracer, key) is not size_of_ragged_axis(tracer, value):
        call.refuse("whose keys and values differ in their offsets")
    offsets = new_tuple([query.offsets, key.offsets])
    lengths = new_tuple([_longest(tracer, query), _longest(tracer, key)])
    given = query.values, key.values, value.values, offsets, lengths, call.get(6, "scale")
    return new_jagged(tracer, query._replace(values=record(tracer, segments.attend_ragged, given)))
