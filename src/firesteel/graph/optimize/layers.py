"""Finds the layers of an ATen graph: the calls that multiply by a parameter, or look rows up in one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal, same_sizes
from firesteel.graph.nodes import is_view, named_arguments, op_name, storage_owner
from firesteel.support.fx_nodes import args_of, is_tensor, meta, operand, tensor_of

aten = torch.ops.aten
REARRANGING = frozenset({"t", "transpose", "permute", "view", "expand", "squeeze", "unsqueeze", "alias", "detach"})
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
        if name in _PRODUCTS and node.target is getattr(aten, name).default:
            if layer := _linear(node, is_on_the_left=False) or _linear(node, is_on_the_left=True):
                yield layer
        elif name == "expert_mm" and _is_weight(weight := operand(node, 1)):
            yield Linear(node, weight, operand(node), True, experts=_as_given, choice=operand(node, 2))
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
    while op_name(source) in REARRANGING and (matrices.ndim == 3 or not _is_weight(source)):
        source = operand(source)
        if matrices.ndim == 3 and equal(matrices.stride(0), 0) and _is_weight(source) and tensor_of(source).ndim == 2:
            break
    if (swapped := is_swapped(matrices, tensor_of(source))) is not None:
        layer = Linear(node, source, x, is_on_the_left == swapped, **settings)
        count = math.prod(tensor_of(source).shape[:-2])
        if _is_weight(source) and tensor_of(source).ndim == 2:
            return layer
        if equal(count, math.prod(matrices.shape[:-2])) and (choice := _choice_in(source)) is not None:
            return layer._replace(weight=operand(source), experts=_by_number, choice=choice)
    if _is_weight(seen):
        return Linear(node, seen, x, not is_on_the_left, experts=_by_batch if matrices.ndim == 3 else None, **settings)
    return None


def is_swapped(view: Tensor, base: Tensor) -> bool | None:
    """Tell whether the last two axes of a view are those of its base in the other order. None if they are others."""
    if base.ndim < 2:
        return None
    for order in (1, -1):
        pairs = (view.shape, base.shape), (view.stride(), base.stride())
        if all(same_sizes(ours[-2:], theirs[-2:][::order]) for ours, theirs in pairs):
            return order < 0
    return None


def _choice_in(source: Node) -> Node | None:
    """Return the number, if a value is the matrix that it takes from a stack of weights."""
    if op_name(source) != "select" or not _is_weight(operand(source)):
        return None
    stack, axis, number = args_of(source)
    return number if tensor_of(stack).ndim == 3 and axis == 0 and isinstance(number, Node) else None


# The expert of each row of `x`, whose leading sizes are `rows`


def _as_given(rows: list[Any], count: int, experts: Tensor) -> Tensor:
    return experts


def _by_batch(rows: list[Any], count: int, _: None) -> Tensor:
    return torch.arange(count, device="cpu")[:, None].expand(rows).reshape(math.prod(rows))


def _by_number(rows: list[Any], count: int, number: Any) -> Tensor:
    experts = torch.full([math.prod(rows)], number, dtype=torch.int64, device="cpu")
    return torch.where(experts < 0, experts + count, experts)
