"""Finds the layers of an ATen graph: the calls that multiply by a parameter, or look rows up in one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal, is_contiguous, same_sizes
from firesteel.graph.nodes import is_view, named_arguments, op_name, storage_owner
from firesteel.graph.optimize.freezing import evaluate
from firesteel.support.fx_nodes import args_of, is_tensor, meta, operand, tensor_of
from firesteel.support.interrupts import suppress
from firesteel.torch_api import operators

aten = torch.ops.aten
_REARRANGING = frozenset({"t", "transpose", "permute", "view", "expand", "squeeze", "unsqueeze", "alias", "detach"})
_INDICES = torch.int32, torch.int64
_PRODUCTS = frozenset({"mm", "addmm", "mv", "addmv", "bmm", "baddbmm"})


class Linear(NamedTuple):
    """`alpha * x @ weight.T + beta * bias`, where the rows of `x` may each choose one of a stack of weights."""

    node: Node
    weight: Node
    x: Node
    is_transposed: bool  # `weight` has its depth before its outputs
    is_on_the_left: bool = False  # so `x` and the result are transposed
    bias: Node | None = None
    alpha: Any = 1
    beta: Any = 1
    experts: Callable[..., Tensor] | None = None  # of the sizes of `x`, the number of experts and `choice`
    choice: Node | None = None
    zeroes_the_rest: bool = False  # the rows past the last offset


class Convolution(NamedTuple):
    node: Node
    weight: Node
    x: Node
    bias: Node | None
    settings: dict[str, Any]  # stride, padding, dilation and groups


class Lookup(NamedTuple):
    node: Node
    weight: Node
    x: Node


Layer = Linear | Convolution | Lookup


def names_of(weight: Node) -> tuple[str, ...]:
    """Return the names of the parameters that a value was made from before the graph runs."""
    return meta(storage_owner(weight)).get("names", ())


def label_of(weight: Node) -> str:
    return ", ".join(name.removesuffix(".weight") for name in names_of(weight))


def find_layers(builder: GraphBuilder) -> Iterator[Layer]:
    for node in builder.graph.nodes:
        name = op_name(node)
        if not (is_tensor(node) and tensor_of(node).is_floating_point() and node.users):
            continue
        if not name:
            if layer := _custom_experts(builder, node):
                yield layer
        elif name in _PRODUCTS and node.target is getattr(aten, name).default:
            if layer := _linear(node, is_on_the_left=False) or _linear(node, is_on_the_left=True):
                yield layer
        elif name == "_grouped_mm" and _is_weight(weight := operand(node, 1)):
            given = named_arguments(node)
            if (tensor_of(operand(node)).ndim, tensor_of(weight).ndim) == (2, 3):
                if given["bias"] is None:
                    yield Linear(node, weight, operand(node), True, experts=_by_offsets, choice=given["offs"])
            elif tensor_of(weight).ndim == 3 and given["bias"] is None:
                yield Linear(node, weight, operand(node), True, experts=_by_batch)
        elif name == "convolution" and _is_weight(operand(node, 1)):
            if not (given := named_arguments(node))["transposed"]:
                sides = tensor_of(node).ndim - 2
                settings = {key: [*given[key] * sides][:sides] for key in ("stride", "padding", "dilation")}
                yield Convolution(
                    node, given["weight"], given["input"], given["bias"], settings | {"groups": given["groups"]}
                )
        elif name == "embedding" and _is_weight(operand(node)):
            yield Lookup(node, operand(node), operand(node, 1))


def _is_weight(node: Node) -> bool:
    """Tell whether a value is a parameter, or a view of one that is the same in every call."""
    while is_view(node) and len(node.all_input_nodes) == 1:
        node = operand(node)
    return bool(meta(node).get("names"))


def _linear(node: Node, *, is_on_the_left: bool) -> Linear | None:
    *biases, left, right = args_of(node)
    seen, x = (left, right) if is_on_the_left else (right, left)
    matrices = tensor_of(seen)
    if matrices.ndim < 2:
        return None
    settings: dict[str, Any] = {"is_on_the_left": is_on_the_left, "bias": next(iter(biases), None), **node.kwargs}
    source = seen
    while op_name(source) in _REARRANGING and (matrices.ndim == 3 or not _is_weight(source)):
        source = operand(source)
        if matrices.ndim == 3 and equal(matrices.stride(0), 0) and _is_weight(source) and tensor_of(source).ndim == 2:
            break
    if (is_swapped := _is_swapped(matrices, tensor_of(source))) is not None:
        layer = Linear(node, source, x, is_on_the_left == is_swapped, **settings)
        count = math.prod(tensor_of(source).shape[:-2])
        if _is_weight(source) and tensor_of(source).ndim == 2:
            return layer
        if equal(count, math.prod(matrices.shape[:-2])) and (choice := _choice_in(source)) is not None:
            experts = _by_index if op_name(source) != "index_select" else _by_plain_index
            return layer._replace(weight=operand(source), experts=experts, choice=choice)
    if _is_weight(seen):
        return Linear(node, seen, x, not is_on_the_left, experts=_by_batch if matrices.ndim == 3 else None, **settings)
    return None


def _is_swapped(view: Tensor, base: Tensor) -> bool | None:
    """Tell whether the last two axes of a view are those of its base in the other order. None if they are others."""
    if base.ndim < 2:
        return None
    for order in (1, -1):
        pairs = (view.shape, base.shape), (view.stride(), base.stride())
        if all(same_sizes(ours[-2:], theirs[-2:][::order]) for ours, theirs in pairs):
            return order < 0
    return None


def _choice_in(source: Node) -> Node | None:
    """Return the index, if a value is the matrices that it takes from a stack of weights."""
    name = op_name(source)
    if name not in ("index", "index_select", "select") or not _is_weight(operand(source)):
        return None
    stack, *rest = args_of(source)
    axis, indices = (0, rest[0]) if name == "index" else (rest[0], rest[1:])
    if tensor_of(stack).ndim != 3 or axis != 0 or len(indices) != 1 or not isinstance(indices[0], Node):
        return None
    if is_tensor(indices[0]):
        index = tensor_of(indices[0])
        if index.dtype not in _INDICES or not (index.ndim < 2 or is_contiguous(tensor_of(source))):
            return None
    return indices[0]


def _custom_experts(builder: GraphBuilder, node: Node) -> Linear | None:
    """Match a custom operator that does what `grouped_mm` does. Only one that just computes has stayed in the graph."""
    if not isinstance(op := node.target, operators.Operator) or operators.python_kernel(op) is None:
        return None
    if len(node.args) != 3 or node.kwargs or not all(map(is_tensor, node.args)):
        return None
    x, weight, offsets = args_of(node)
    rows, stack, ends, result = map(tensor_of, (x, weight, offsets, node))
    if not (_is_weight(weight) and storage_owner(weight).op == "get_attr" and stack.is_cpu and stack.numel()):
        return None
    if (rows.ndim, stack.ndim) != (2, 3) or not rows.dtype == stack.dtype == result.dtype:
        return None
    count, depth, outputs = stack.shape
    fits = same_sizes([*rows.shape, *ends.shape, *result.shape], [rows.shape[0], depth, count, rows.shape[0], outputs])
    if fits and ends.dtype in _INDICES and evaluate(builder, _is_grouped_mm, weight, op=op, index=ends.dtype):
        return Linear(node, weight, x, True, experts=_by_offsets, choice=offsets, zeroes_the_rest=True)
    return None


def _is_grouped_mm(stack: Tensor, *, op: operators.Operator, index: torch.dtype) -> bool:
    """Try an operator on rows of very different sizes, in uneven groups. Its loop over the offsets cannot be traced."""
    count, depth, _ = stack.shape
    experts = torch.tensor([0, 0, count // 2, count - 1, count - 1, count - 1], device="cpu")
    sizes = torch.tensor([[1e-2], [1e2], [1], [1e2], [1], [1e-2], [1]], device="cpu")
    x = (torch.randn(7, depth, generator=torch.Generator().manual_seed(0), device="cpu") * sizes).to(stack.dtype)
    products = [row @ stack[expert] for row, expert in zip(x, experts)]
    expected = torch.stack([*products, torch.zeros_like(products[0])]).double()
    with suppress(Exception):
        errors = op(x, stack, experts.bincount(minlength=count).cumsum(0).to(index)) - expected
        rounding = max(4 * torch.finfo(stack.dtype).eps, 1e-4)
        return bool((errors.norm(dim=1) <= rounding * expected.norm(dim=1)).all())
    return False


# The expert of each row of `x`, whose leading sizes are `rows`


def _by_batch(rows: list[Any], count: int, _: None) -> Tensor:
    return _by_plain_index(rows, count, torch.arange(count, device="cpu"))


def _by_plain_index(rows: list[Any], count: int, index: Tensor) -> Tensor:
    return index.reshape(*rows[:-1], 1).long().expand(rows).reshape(math.prod(rows))


def _by_index(rows: list[Any], count: int, index: Any) -> Tensor:
    index = index if isinstance(index, Tensor) else torch.full((), index, dtype=torch.int64, device="cpu")
    return _by_plain_index(rows, count, torch.where(index < 0, index + count, index))


def _by_offsets(rows: list[Any], count: int, offsets: Tensor) -> Tensor:
    """Rows past the last offset are undefined, so they may as well go to the last expert."""
    return (torch.arange(rows[0], device="cpu")[:, None] >= offsets).sum(1).clamp(max=count - 1)
