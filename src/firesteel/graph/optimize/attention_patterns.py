"""Recognizes the steps of attention on either side of a softmax: the scores before it, and the weights after."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from firesteel.graph.geometry import equal, same_sizes, same_type
from firesteel.graph.nodes import is_pointwise, is_view, named_arguments, op_name
from firesteel.graph.optimize.attention_operands import MASKING_SCORE, known_number
from firesteel.support.fx_nodes import args_of, is_backward, is_tensor, operand, tensor_of
from firesteel.torch_api import aten_properties
from firesteel.torch_api.dispatch_modes import real_tensors

aten = torch.ops.aten
_GEMMS = (aten.bmm.default, aten.mm.default)
_MAX_SCORE_STEPS = 16  # that scale and mask the scores
_MAX_MODIFYING_STEPS = 64
_MAX_SLOPE = 1e3
_SCALED_MASKING_SCORE = MASKING_SCORE / 100  # a fill may be scaled down this far, and still mask


class Mask(NamedTuple):
    """A term of the scores: `values * factor`, or else `fill` where `values` is `hides`."""

    values: Node
    factor: float
    fill: float | None = None
    hides: bool = True
    leading: Sequence[Any] = ()  # the sizes of the scores ahead of the last two, where it is applied


class Fill(NamedTuple):
    """`source`, with `number` in its place where `condition` is `hides`."""

    source: Any
    condition: Node
    number: float
    hides: bool


class Scores(NamedTuple):
    """What the softmax reads: `scale * score_gemm`, or `scale * modified`, with the masks applied."""

    score_gemm: Node
    scale: float
    masks: list[Mask]
    modified: Node | None = None  # any function of each element of the GEMM
    slope: float | None = None  # if known, a bound on that function's derivative. It then takes 0 to 0


class Dropout(NamedTuple):
    noise: Node  # what the weights are multiplied by: `keep * gain`
    keep: Node
    gain: float


class Weights(NamedTuple):
    """What becomes of the softmax."""

    value_gemm: Node
    dropout: Dropout | None


def passes_through(node: Node) -> bool:
    """Tell whether a node gives its operand's elements in the same order, but for rounding."""
    if op_name(node) not in aten_properties.RESHAPES:
        return False
    old, new = tensor_of(operand(node)), tensor_of(node)
    if op_name(node) == "permute":  # einsum moves axes of size 1 about
        moved = [axis % old.ndim for axis in args_of(node)[1] if not equal(old.shape[axis], 1)]
        return moved == sorted(moved)
    alike = old.device == new.device and old.is_floating_point() and new.is_floating_point()
    return alike and node.target is not aten.view.dtype and equal(old.numel(), new.numel())


def same_matrices(*nodes: Node) -> bool:
    return all(same_sizes(tensor_of(nodes[0]).shape[-2:], tensor_of(node).shape[-2:]) for node in nodes)


def forward_readers(node: Node) -> list[Node]:
    """Return the users that are not there for the backward pass alone."""
    forward = [user for user in node.users if not is_backward(user)]
    return [user for user in forward if not (is_view(user) and user.users and not forward_readers(user))]


def is_elementwise(node: Node) -> bool:
    """Tell whether each element comes from those at the same place, in each operand that has as many."""
    return is_tensor(node) and (is_pointwise(node) or passes_through(node))


def match_weights(softmax: Node) -> Weights | None:
    """Find the GEMM of the weights with the values, if nothing else reads the weights."""
    steps = [softmax]
    dropout = None
    while len(readers := forward_readers(steps[-1])) == 1:
        (user,) = readers
        if user.target in _GEMMS:
            is_left_operand = operand(user) is steps[-1] and user.args[1] is not steps[-1]
            is_exact = is_left_operand and all(_keeps_precision(step, user) for step in steps)
            return Weights(user, dropout) if is_exact else None
        if not passes_through(user) and (dropout or not (dropout := _match_dropout(user, steps[-1]))):
            break
        steps.append(user)
    return None


def _match_dropout(node: Node, weights: Node) -> Dropout | None:
    """ATen multiplies by `mask / (1 - p)`, and an earlier pass has had the mask drawn as bools."""
    if node.target is not aten.mul.Tensor or node.args[0] is not weights or not is_tensor(noise := node.args[1]):
        return None
    if noise.target is not aten.div.Scalar or not (share := known_number(noise.args[1])):
        return None
    if op_name(cast := operand(noise)) != "_to_copy" or tensor_of(keep := operand(cast)).dtype is not torch.bool:
        return None
    if not same_type(tensor_of(noise), tensor_of(weights)) or tensor_of(keep).device != tensor_of(weights).device:
        return None
    with real_tensors():
        return Dropout(noise, keep, float(torch.ones((), dtype=tensor_of(noise).dtype, device="cpu") / share))


def _keeps_precision(step: Node, gemm: Node) -> bool:
    """A cast to fewer digits than the GEMM has must round, and the fused operator would not."""
    dtype = tensor_of(step).dtype
    return dtype is tensor_of(gemm).dtype or dtype.itemsize > tensor_of(gemm).itemsize


def match_scores(node: object, users: int = 1, depth: int = _MAX_SCORE_STEPS) -> Scores | None:
    """Match the steps from the first GEMM to a node that has so many readers in the forward pass."""
    if not is_tensor(node) or len(forward_readers(node)) != users:
        return None
    return (_match_linear(node, depth) if depth and len(node.users) == users else None) or _match_modified(node)


def _match_modified(node: Node) -> Scores | None:
    sources = list(_elementwise_sources(node))
    for gemm in (each for each in sources if each.target is aten.bmm.default and same_matrices(each, node)):
        steps = steps_between(gemm, node)
        is_closed = steps[-1] is node and all(user in steps for step in steps[:-1] for user in forward_readers(step))
        widest = max(tensor_of(step).itemsize for step in steps if tensor_of(step).is_floating_point())
        if is_closed and tensor_of(node).is_floating_point() and widest <= max(tensor_of(gemm).itemsize, 4):
            return Scores(gemm, 1.0, [], node, _slope(steps))
    return None


def _slope(steps: list[Node]) -> float | None:
    """Bound the derivative of a soft cap: factors that cannot overflow, and last a `tanh`."""
    slope = 1.0
    for source, step in itertools.pairwise(steps[:-1]):
        factors = [factor for each, factor, mask in _linear_readings(step) if each is source and mask is None]
        if not (factors or passes_through(step)) or tensor_of(step).dtype is torch.float16:
            return None
        if (slope := slope * abs(factors[0] if factors else 1)) > _MAX_SLOPE:
            return None
    return slope if op_name(steps[-1]) == "tanh" and tensor_of(steps[0]).dtype is not torch.float16 else None


def _elementwise_sources(node: Node) -> Iterator[Node]:
    """Yield the nearest nodes whose elements lead one to one to those of `node`, which comes first."""
    found = [node]
    for each in itertools.islice(found, _MAX_MODIFYING_STEPS):
        yield each
        sources = filter(is_tensor, each.all_input_nodes) if is_elementwise(each) else ()
        found += [one for one in sources if one not in found and equal(tensor_of(one).numel(), tensor_of(node).numel())]


def steps_between(first: Node, last: Node) -> list[Node]:
    """List, in order, the elementwise steps from one node to another. Both are included."""
    steps = [first]
    for node in sorted(_elementwise_sources(last)):
        if is_elementwise(node) and any(source in steps for source in node.all_input_nodes):
            steps.append(node)
    return steps


def _match_linear(node: Node, depth: int) -> Scores | None:
    if node.target in _GEMMS:
        return Scores(node, 1.0, [])
    if node.target is aten.baddbmm.default:
        named = named_arguments(node)
        alpha, beta = known_number(named["alpha"]), known_number(named["beta"])
        if alpha is None or beta is None:
            return None
        return Scores(node, alpha, [Mask(operand(node), beta, leading=tensor_of(node).shape[:-2])] if beta else [])
    if passes_through(node):
        inner = match_scores(operand(node), depth=depth - 1)
        return inner if inner and _keeps_precision(node, inner.score_gemm) else None
    for source, factor, mask in _linear_readings(node):
        if is_tensor(source) and same_sizes(tensor_of(source).shape, tensor_of(node).shape):
            if (inner := match_scores(source, depth=depth - 1)) and same_matrices(inner.score_gemm, node):
                return _extended(inner, factor, mask, tensor_of(node).shape[:-2])
    return None


def _linear_readings(node: Node) -> list[tuple[Any, float, Mask | None]]:
    """Return the ways to read a node as `factor * source + mask`."""
    kind = op_name(node)
    args = args_of(node)
    if kind in ("mul", "div") and not node.kwargs.get("rounding_mode"):
        pairs = [args[:2], args[1::-1]] if kind == "mul" else [args[:2]]
        numbers = [(source, known_number(other)) for source, other in pairs]
        return [(source, n if kind == "mul" else 1 / n, None) for source, n in numbers if n and math.isfinite(n)]
    if kind == "add" and is_tensor(args[1]) and named_arguments(node)["alpha"] == 1:
        return [(a, 1.0, Mask(b, 1.0)) for a, b in (args[:2], args[1::-1])]
    if kind == "sub" and is_tensor(args[1]) and named_arguments(node)["alpha"] == 1:
        return [(args[0], 1.0, Mask(args[1], -1.0))]
    fills = [fill for fill in fills_of(node) if fill.number <= MASKING_SCORE]
    return [(fill.source, 1.0, Mask(fill.condition, 1.0, fill.number, fill.hides)) for fill in fills]


def fills_of(node: Node) -> list[Fill]:
    """Return the ways to read a node as a fill with a known number."""
    kind, args = op_name(node), args_of(node)
    if kind == "masked_fill":
        choices = [(args[0], args[1], args[2], True)]
    else:
        choices = [(args[2], args[0], args[1], True), (args[1], args[0], args[2], False)] if kind == "where" else []
    return [
        Fill(source, condition, number, hides)
        for source, condition, filler, hides in choices
        if (number := known_number(filler)) is not None
    ]


def _extended(inner: Scores, factor: float, mask: Mask | None, leading: Sequence[Any]) -> Scores | None:
    masks = [each._replace(factor=each.factor * factor) for each in inner.masks]
    masks += [] if mask is None else [mask._replace(leading=leading)]
    if any(each.fill is not None and not each.fill * each.factor <= _SCALED_MASKING_SCORE for each in masks):
        return None
    if any(tensor_of(each.values).dtype is torch.float64 is not tensor_of(inner.score_gemm).dtype for each in masks):
        return None  # float32 may not hold its numbers
    # In a row that is all hidden, the exact size of a finite fill beside the other masks decides the weights.
    if len(masks) > 1 and any(each.fill not in (None, -math.inf) for each in masks):
        return None
    return inner._replace(scale=inner.scale * factor, masks=masks)
