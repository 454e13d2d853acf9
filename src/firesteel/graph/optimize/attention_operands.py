"""Simplifies the operands of fused attention: explicit causal masks, and keys repeated for grouped-query attention.

Libraries materialize both when they see that they are being traced.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal, same_sizes
from firesteel.graph.nodes import is_view, named_arguments, op_name
from firesteel.graph.optimize.affine import AffineAnalysis
from firesteel.graph.optimize.rewrite import reinfer
from firesteel.graph.optimize.simplify import eliminate_dead_code
from firesteel.runtime.ops.attention import FLASH, FLASH_BACKWARD, attend, attend_backward
from firesteel.support.fx_nodes import args_of, invoke, is_tensor, operand, tensor_of, value_of
from firesteel.torch_api import aten_properties
from firesteel.torch_api.dispatch_modes import real_tensors

aten = torch.ops.aten
ATTENTIONS = (FLASH, attend)
_OWN_VARIANTS = {FLASH: attend, FLASH_BACKWARD: attend_backward}
MASKING_SCORE = -1e9  # a score this low has no weight beside any other


def simplify_attention_operands(builder: GraphBuilder) -> None:
    graph = builder.graph
    targets = *ATTENTIONS, FLASH_BACKWARD, attend_backward
    calls = [node for op in targets for node in graph.find_nodes(op="call_function", target=op)]
    if not calls:
        return
    for node in calls:
        _share_heads(builder, node)
    if masked := [node for node in calls if masks_of(node)]:
        known = AffineAnalysis(graph)
        added = functools.cache(lambda mask: _reduced_mask(builder, known, mask))
        filled = functools.cache(lambda visible, fill: _reduced_condition(builder, known, visible, fill))
        for node in masked:
            visible = node.kwargs.get("visible")
            is_unbounded = "modified" in node.kwargs and "slope" not in node.kwargs
            if is_unbounded and not (visible and node.kwargs["fill"] == -math.inf):
                continue  # only -inf in its place is sure to hide such a score
            if is_tensor(visible):
                reduced = filled(visible, node.kwargs["fill"])
                if reduced.fill is None or _spans_the_scores(node, visible):
                    node.update_kwarg("visible", reduced.rest)
                    node.update_kwarg("is_causal", node.kwargs["is_causal"] or reduced.fill is not None)
            else:
                _use_mask(builder, node, added(node.kwargs["attn_mask"]))
        eliminate_dead_code(builder)
        for node in reversed(known.in_range_lookups):
            if not node.users:  # it was kept for the check that it makes
                graph.erase_node(node)
    eliminate_dead_code(builder)


def masks_of(attention: Node) -> list[Node]:
    return [mask for key in ("attn_mask", "visible") if isinstance(mask := attention.kwargs.get(key), Node)]


# Masks


class _ReducedMask(NamedTuple):
    rest: Node | None  # what is left of a mask
    fill: float | None = None  # what it has above the diagonal, if `is_causal` is to do that part


def _use_mask(builder: GraphBuilder, node: Node, reduced: _ReducedMask) -> None:
    """Use a reduced mask. A causal call becomes `attend`, since ATen's `is_causal` loses a NaN that a mask keeps."""
    named = named_arguments(node)
    if reduced.fill is None:
        node.update_kwarg("attn_mask", reduced.rest)
        return
    width = tensor_of(named["query"]).shape[3]
    scale = named["scale"]
    is_static = type(width) is int and width > 0 and not isinstance(scale, Node)
    if named["is_causal"] or not is_static or not _spans_the_scores(node, named["attn_mask"]):
        return
    settings = {
        **node.kwargs,
        "scale": 1 / math.sqrt(width) if scale is None else scale,
        "attn_mask": reduced.rest,
        "visible": None,
        "is_causal": True,
        "fill": reduced.fill,
        "adds_fill": True,
        "is_safe": named.get("is_safe", True),
    }
    target = _OWN_VARIANTS.get(node.target, node.target)
    operands = tuple(filter(is_tensor, node.args))
    with builder.before(node):
        node.replace_all_uses_with(builder.add(target, operands, settings, value_of(node)))
    builder.graph.erase_node(node)


def _spans_the_scores(node: Node, mask: Node) -> bool:
    named = named_arguments(node)
    return same_sizes(tensor_of(mask).shape[-2:], [tensor_of(named[each]).shape[2] for each in ("query", "key")])


def _reduced_mask(builder: GraphBuilder, known: AffineAnalysis, mask: Node) -> _ReducedMask:
    """Reduce a mask that is added to the scores."""
    if (table := _constant_value(builder, mask)) is not None:
        with real_tensors():
            fill = float(table.min()) if table.numel() else 0.0
            is_two_valued = fill <= MASKING_SCORE and bool(((table == 0) | (table == fill)).all())
            return _reduced_table(mask, table == 0, fill) if is_two_valued or not table.any() else _ReducedMask(mask)
    choice = mask
    while op_name(choice) in ("expand", "clone", "alias") or (is_view(choice) and _adds_leading_axes(choice)):
        choice = operand(choice)
    if choice.target is not aten.where.self:
        return _ReducedMask(mask)
    condition, first, second = args_of(choice)
    chosen, otherwise = known_number(first), known_number(second)
    if otherwise == 0 and chosen is not None and chosen <= MASKING_SCORE:
        return _ReducedMask(None, chosen) if known.is_causal(condition, inverted=True) else _ReducedMask(mask)
    if chosen != 0 or otherwise is None or not otherwise <= MASKING_SCORE:
        return _ReducedMask(mask)
    reduced = _reduced_condition(builder, known, condition, otherwise)
    if reduced.rest is None or reduced.rest is condition:
        return _ReducedMask(mask) if reduced.rest else reduced
    with builder.before(mask):
        smaller = builder.call(aten.where.self, reduced.rest, first, second)
        sizes = [1] * (4 - tensor_of(smaller).ndim) + list(tensor_of(smaller).shape)
        return reduced._replace(rest=builder.reshape(smaller, sizes))


def _reduced_condition(builder: GraphBuilder, known: AffineAnalysis, visible: Node, fill: float) -> _ReducedMask:
    """Reduce a boolean mask, which says which scores are left as they are."""
    if (table := _constant_value(builder, visible)) is not None:
        return _reduced_table(visible, table, fill)
    conjuncts = dict.fromkeys(_conjuncts(visible))
    rest = [each for each in conjuncts if known.truth(each) is not True]
    others = [each for each in rest if not known.is_causal(each)]
    causal = len(others) < len(rest) and (fill == -math.inf or not others)  # a finite fill shows in a row all hidden
    rest = others if causal else rest
    if len(rest) == len(conjuncts):
        return _ReducedMask(visible)
    with builder.before(visible):
        both = functools.reduce(lambda a, b: builder.call(aten.logical_and.default, a, b), rest) if rest else None
    return _ReducedMask(both, fill if causal else None)


def _reduced_table(mask: Node, visible: torch.Tensor, fill: float) -> _ReducedMask:
    with real_tensors():
        if visible.all():
            return _ReducedMask(None)
        is_causal = visible.ndim > 1 and torch.equal(visible, torch.ones_like(visible).tril())
        return _ReducedMask(None, fill) if is_causal else _ReducedMask(mask)


def _adds_leading_axes(node: Node) -> bool:
    old, new = tensor_of(operand(node)).shape, tensor_of(node).shape
    return op_name(node) in ("view", "unsqueeze") and len(old) >= 2 and same_sizes(old, new[-len(old) :])


def _conjuncts(condition: Node) -> Iterator[Node]:
    if op_name(condition) in ("bitwise_and", "logical_and", "expand"):
        operands = args_of(condition)[: 1 if op_name(condition) == "expand" else 2]
        if all(isinstance(each, Node) and tensor_of(each).dtype is torch.bool for each in operands):
            for each in operands:
                yield from _conjuncts(each)
            return
    yield condition


def known_number(argument: Any) -> float | None:
    """Return the one number that an argument holds, if that is known."""
    is_scalar = is_tensor(argument) and tensor_of(argument).ndim == 0
    if is_scalar and op_name(argument) in (*aten_properties.FILLED_FACTORIES, "_to_copy"):  # as `vmap` wraps numbers
        number = known_number({"zeros": 0, "ones": 1}.get(op_name(argument), argument.args[-1]))
        dtype = tensor_of(argument).dtype
        with real_tensors():
            return number and float(torch.tensor(number, dtype=torch.float64).to(dtype))
    return float(argument) if type(argument) in (int, float) else None


def _constant_value(builder: GraphBuilder, node: Node) -> Tensor | None:
    """Return the real value of a constant, or of a view of one whose sizes are static."""
    if node.op == "get_attr":
        return builder.constants[str(node.target)]
    if not is_view(node) or len(node.all_input_nodes) > 1 or (base := _constant_value(builder, operand(node))) is None:
        return None
    with real_tensors():
        return invoke(node, (base, *node.args[1:]), node.kwargs)


# Heads


def _share_heads(builder: GraphBuilder, node: Node) -> None:
    """Pass keys and values as they were before they were repeated. Their gradients then come already summed."""
    named = named_arguments(node)
    key, value = _unrepeated(named["key"]), _unrepeated(named["value"])
    if key is None or value is None or not same_sizes(tensor_of(key).shape, tensor_of(value).shape):
        return
    gradients = [item for item in node.users if node.target not in ATTENTIONS and args_of(item)[1] > 0]
    sums = {item: total for item in gradients if (total := _sum_over_repeats(item, key))}
    if len(sums) < len(gradients):
        return
    at = 1 if node.target in ATTENTIONS else 2
    node.args = (*node.args[:at], key, value, *node.args[at + 2 :])
    if node.target not in ATTENTIONS:
        reinfer(builder, node)
    for item, total in sums.items():
        with builder.before(total):
            gradient = builder.call(aten.unsqueeze.default, builder.item(node, args_of(item)[1]), 2)
            total.replace_all_uses_with(builder.fit(gradient, value_of(total)))


def _unrepeated(node: Node) -> Node | None:
    """Return `x`, if the node is `x[:, :, None].expand(...).reshape(...)`."""
    sizes = tensor_of(node).shape
    steps = []
    while op_name(node) in ("view", "clone", "expand", "unsqueeze"):
        steps.append(node)
        node = operand(node)
        if op_name(steps[-1]) == "unsqueeze":
            break
    kinds = [op_name(step) for step in steps]
    if kinds[-2:] != ["expand", "unsqueeze"] or not set(kinds[:-2]) <= {"view", "clone"}:
        return None
    source = tensor_of(node)
    repeated = tensor_of(steps[-2]).shape
    if source.ndim != 4 or len(repeated) != 5 or steps[-1].args[1] not in (2, -3) or not equal(source.stride(-1), 1):
        return None
    batch, heads, length, width = source.shape
    whole = same_sizes(repeated, (batch, heads, repeated[2], length, width))
    return node if whole and same_sizes(sizes, (batch, heads * repeated[2], length, width)) else None


def _sum_over_repeats(gradient: Node, key: Node) -> Node | None:
    node = gradient
    while len(node.users) == 1 and op_name(node := next(iter(node.users))) in ("view", "clone"):
        pass
    if node.target is not aten.sum.dim_IntList or list(args_of(node)[1]) != [2] or node.kwargs.get("dtype"):
        return None
    batch, heads, length, width = tensor_of(key).shape
    return node if same_sizes(tensor_of(node).shape, (batch, heads, 1, length, width)) else None
