"""Spares fused attention the work that it can do by itself: causal masks, and keys repeated for each head.

Libraries spell both out when they see that they are being traced.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal, same_sizes
from firesteel.graph.nodes import arguments, is_view, op_name
from firesteel.graph.optimize.affine import Half, Positions
from firesteel.graph.optimize.cleanup import remove_dead_code
from firesteel.graph.optimize.editing import move_to, recompute
from firesteel.options import DTYPES
from firesteel.runtime.ops.attention import FLASH, FLASH_BACKWARD, attend, attend_backward
from firesteel.support.fx_nodes import is_tensor, value_of
from firesteel.torch_api.dispatch_modes import real_tensors

aten = torch.ops.aten
FORWARD = (FLASH, attend)
_AS_WRITTEN = {FLASH: attend, FLASH_BACKWARD: attend_backward}
_FILLS = ("full", "ones", "scalar_tensor", "zeros")
HIDING = -1e9  # a score this low has no weight beside any other


def simplify_operands(builder: GraphBuilder) -> None:
    graph = builder.graph
    calls = [
        node
        for op in (*FORWARD, FLASH_BACKWARD, attend_backward)
        for node in graph.find_nodes(op="call_function", target=op)
    ]
    if not calls:
        return
    for node in calls:
        _share_heads(builder, node)
    if masked := [node for node in calls if masks_of(node)]:
        known = Positions(graph)
        added = functools.cache(lambda mask: _reduced_mask(builder, known, mask))
        filled = functools.cache(lambda visible, fill: _reduced_condition(builder, known, visible, fill))
        for node in masked:
            if (visible := node.kwargs.get("visible")) is not None:
                _use_condition(node, filled(visible, node.kwargs["fill"]))
            else:
                _use_mask(builder, node, added(node.kwargs["attn_mask"]))
        remove_dead_code(graph)
        for node in reversed(known.safe_lookups):
            if not node.users:  # it was kept for the check that it makes
                graph.erase_node(node)
    remove_dead_code(graph)


def masks_of(attention: Node) -> list[Node]:
    return [mask for key in ("attn_mask", "visible") if (mask := attention.kwargs.get(key)) is not None]


def inline_numbers(builder: GraphBuilder) -> None:
    """`torch.tensor(0.0)` is a number that patterns can read, and that a kernel need not load."""
    for node in builder.graph.find_nodes(op="get_attr"):
        value = value_of(node)
        if is_tensor(node) and value.ndim == 0 and value.device.type == "cpu" and value.dtype in DTYPES:
            with real_tensors():
                number = builder.constants[node.target].item()
            with move_to(builder, node):
                node.replace_all_uses_with(
                    builder.call(aten.full.default, [], number, dtype=value.dtype, device=value.device)
                )
            builder.graph.erase_node(node)


# Masks


class _Reduced(NamedTuple):
    rest: Node | None  # what is left of a mask
    fill: float | None = None  # what it has above the diagonal, if `is_causal` is to do that part


def _use_condition(node: Node, reduced: _Reduced) -> None:
    if reduced.fill is None or _spans_the_scores(node, node.kwargs["visible"]):
        node.update_kwarg("visible", reduced.rest)
        node.update_kwarg("is_causal", node.kwargs["is_causal"] or reduced.fill is not None)


def _use_mask(builder: GraphBuilder, node: Node, reduced: _Reduced) -> None:
    """ATen's `is_causal` would wipe out a NaN that the mask keeps, so such a call becomes `attend`."""
    named = arguments(node)
    if reduced.fill is None:
        node.update_kwarg("attn_mask", reduced.rest)
        return
    width, scale = value_of(named["query"]).shape[3], named["scale"]
    is_static = type(width) is int and width > 0 and not isinstance(scale, Node)
    if named["is_causal"] or not is_static or not _spans_the_scores(node, named["attn_mask"]):
        return
    settings = {
        "scale": 1 / math.sqrt(width) if scale is None else scale,
        "attn_mask": reduced.rest,
        "visible": None,
        "is_causal": True,
        "fill": reduced.fill,
        "adds_fill": True,
        "is_safe": named.get("is_safe", True),
    }
    target, operands = _AS_WRITTEN.get(node.target, node.target), tuple(filter(is_tensor, node.args))
    with move_to(builder, node):
        node.replace_all_uses_with(builder.add(target, operands, settings, value_of(node)))
    builder.graph.erase_node(node)


def _spans_the_scores(node: Node, mask: Node) -> bool:
    named = arguments(node)
    return same_sizes(value_of(mask).shape[-2:], [value_of(named[each]).shape[2] for each in ("query", "key")])


def _reduced_mask(builder: GraphBuilder, known: Positions, mask: Node) -> _Reduced:
    """For a mask that is added."""
    if (table := _constant_in(builder, mask)) is not None:
        with real_tensors():
            fill = float(table.min()) if table.numel() else 0.0
            is_plain = fill <= HIDING and bool(((table == 0) | (table == fill)).all())
            return _reduced_table(mask, table == 0, fill) if is_plain or not table.any() else _Reduced(mask)
    choice = mask
    while op_name(choice) in ("expand", "clone", "alias") or (is_view(choice) and _adds_leading_axes(choice)):
        choice = choice.args[0]
    if choice.target is not aten.where.self:
        return _Reduced(mask)
    condition, first, second = choice.args
    chosen, otherwise = number_in(first), number_in(second)
    if otherwise == 0 and chosen is not None and chosen <= HIDING:
        is_causal = isinstance(hidden := known.truth(condition), Half) and hidden.opposite().is_causal()
        return _Reduced(None, chosen) if is_causal else _Reduced(mask)
    if chosen != 0 or otherwise is None or not otherwise <= HIDING:
        return _Reduced(mask)
    reduced = _reduced_condition(builder, known, condition, otherwise)
    if reduced.rest is None or reduced.rest is condition:
        return _Reduced(mask) if reduced.rest else reduced
    with move_to(builder, mask):
        smaller = builder.call(aten.where.self, reduced.rest, first, second)
        sizes = [1] * (4 - value_of(smaller).ndim) + list(value_of(smaller).shape)
        return reduced._replace(rest=builder.reshape(smaller, sizes))


def _reduced_condition(builder: GraphBuilder, known: Positions, visible: Node, fill: float) -> _Reduced:
    """For a mask that says which scores are left as they are."""
    if (table := _constant_in(builder, visible)) is not None:
        return _reduced_table(visible, table, fill)
    terms = {term: known.truth(term) for term in _terms(visible)}
    rest = [term for term, form in terms.items() if form is not True]
    others = [term for term in rest if not (isinstance(form := terms[term], Half) and form.is_causal())]
    causal = len(others) < len(rest) and (fill == -math.inf or not others)  # a finite fill shows in a row all hidden
    rest = others if causal else rest
    if len(rest) == len(terms):
        return _Reduced(visible)
    with move_to(builder, visible):
        both = functools.reduce(lambda a, b: builder.call(aten.logical_and.default, a, b), rest) if rest else None
    return _Reduced(both, fill if causal else None)


def _reduced_table(mask: Node, visible: torch.Tensor, fill: float) -> _Reduced:
    with real_tensors():
        if visible.all():
            return _Reduced(None)
        is_causal = visible.ndim > 1 and torch.equal(visible, torch.ones_like(visible).tril())
        return _Reduced(None, fill) if is_causal else _Reduced(mask)


def _adds_leading_axes(node: Node) -> bool:
    old, new = value_of(node.args[0]).shape, value_of(node).shape
    return op_name(node) in ("view", "unsqueeze") and len(old) >= 2 and same_sizes(old, new[-len(old) :])


def _terms(condition: Node) -> Iterator[Node]:
    if op_name(condition) in ("bitwise_and", "logical_and", "expand"):
        operands = condition.args[: 1 if op_name(condition) == "expand" else 2]
        if all(isinstance(each, Node) and value_of(each).dtype is torch.bool for each in operands):
            for operand in operands:
                yield from _terms(operand)
            return
    yield condition


def number_in(operand: Any) -> float | None:
    """The one number that an operand holds, if that is known."""
    if isinstance(operand, Node) and op_name(operand) in _FILLS and value_of(operand).ndim == 0:
        number, dtype = (
            number_in({"zeros": 0, "ones": 1}.get(op_name(operand), operand.args[-1])),
            value_of(operand).dtype,
        )
        with real_tensors():
            return number and float(torch.tensor(number, dtype=torch.float64).to(dtype))
    return float(operand) if type(operand) in (int, float) else None


def _constant_in(builder: GraphBuilder, mask: Node) -> torch.Tensor | None:
    def values(node: Node) -> Any:
        if node.op == "get_attr":
            return builder.constants[node.target]
        return node.target(values(node.args[0]), *node.args[1:], **node.kwargs)

    node = mask
    while is_view(node) and len(node.all_input_nodes) == 1:  # a second would be a size that varies
        node = node.args[0]
    with real_tensors():
        return values(mask) if node.op == "get_attr" else None


# Heads


def _share_heads(builder: GraphBuilder, node: Node) -> None:
    named = arguments(node)
    key, value = _unrepeated(named["key"]), _unrepeated(named["value"])
    if key is None or value is None or not same_sizes(value_of(key).shape, value_of(value).shape):
        return
    sums = {
        item: _sum_over_repeats(item, key) for item in node.users if node.target not in FORWARD and item.args[1] > 0
    }
    if None in sums.values():
        return
    at = list(named).index("key")
    node.args = (*node.args[:at], key, value, *node.args[at + 2 :])
    if node.target not in FORWARD:
        recompute(builder, node)
    for item, total in sums.items():
        assert total is not None
        with move_to(builder, total):
            gradient = builder.call(aten.unsqueeze.default, builder.item(node, item.args[1]), 2)
            total.replace_all_uses_with(builder.fit(gradient, value_of(total)))


def _unrepeated(node: Node) -> Node | None:
    """`x`, if this is `x[:, :, None].expand(...).reshape(...)`."""
    sizes, steps = value_of(node).shape, []
    while op_name(node) in ("view", "clone", "expand", "unsqueeze"):
        steps.append(node)
        node = node.args[0]
        if op_name(steps[-1]) == "unsqueeze":
            break
    kinds = [op_name(step) for step in steps]
    if kinds[-2:] != ["expand", "unsqueeze"] or not set(kinds[:-2]) <= {"view", "clone"}:
        return None
    source, repeated = value_of(node), value_of(steps[-2]).shape
    if source.ndim != 4 or len(repeated) != 5 or steps[-1].args[1] not in (2, -3) or not equal(source.stride(-1), 1):
        return None
    batch, heads, length, width = source.shape
    whole = same_sizes(repeated, (batch, heads, repeated[2], length, width))
    return node if whole and same_sizes(sizes, (batch, heads * repeated[2], length, width)) else None


def _sum_over_repeats(gradient: Node, key: Node) -> Node | None:
    node = gradient
    while len(node.users) == 1 and op_name(node := next(iter(node.users))) in ("view", "clone"):
        pass
    if node.target is not aten.sum.dim_IntList or list(node.args[1]) != [2] or node.kwargs.get("dtype"):
        return None
    batch, heads, length, width = value_of(key).shape
    return node if same_sizes(value_of(node).shape, (batch, heads, 1, length, width)) else None
