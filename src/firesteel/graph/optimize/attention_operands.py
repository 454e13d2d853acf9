"""Spares fused attention the work that it can do by itself: causal masks, and keys repeated for each head.

Libraries spell both out when they see that they are being traced.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from firesteel.graph.builder import Builder
from firesteel.graph.cleanup import remove_dead_code
from firesteel.graph.geometry import equal, same_sizes
from firesteel.graph.nodes import arguments, is_tensor, is_view, name, value_of, viewed
from firesteel.graph.optimize.editing import move_to
from firesteel.graph.optimize.positions import Half, Positions
from firesteel.options import DTYPES
from firesteel.torch_api.fake_kernels import real_tensors

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
GRADIENTS = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_FILLS = ("full", "ones", "scalar_tensor", "zeros")
HIDING = -1e9  # a score this low has no weight beside any other


def simplify_operands(builder: Builder) -> None:
    graph = builder.graph
    calls = [node for op in (ATTENTION, GRADIENTS) for node in graph.find_nodes(op="call_function", target=op)]
    if not calls:
        return
    for node in calls:
        _share_heads(builder, node)
    if masked := [node for node in calls if isinstance(node.kwargs.get("attn_mask"), Node)]:
        known = Positions(graph)
        reduce = functools.cache(lambda mask: _reduced_mask(builder, known, mask))
        for node in masked:
            _use_mask(node, *reduce(node.kwargs["attn_mask"]))
        remove_dead_code(graph)
        for node in reversed(known.safe_lookups):
            if not node.users:  # it was kept for the check that it makes
                graph.erase_node(node)
    remove_dead_code(graph)


def inline_numbers(builder: Builder) -> None:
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


def _update(node: Node, **changes: Any) -> None:
    named = arguments(node) | changes
    node.kwargs = {key: named.pop(key) for key in ("attn_mask", "scale")}
    node.args = tuple(named.values())


# Masks


def _use_mask(node: Node, mask: Node | None, causal: bool) -> None:
    named = arguments(node)
    if causal:
        scores = [value_of(named[each]).shape[2] for each in ("query", "key")]
        scale = named["scale"]
        # ATen scales the -inf of the scores that `is_causal` hides.
        if not same_sizes(value_of(named["attn_mask"]).shape[-2:], scores) or not (scale is None or _positive(scale)):
            return
    _update(node, attn_mask=mask, is_causal=causal or named["is_causal"])


def _positive(number: Any) -> bool:
    return isinstance(number, (int, float)) and number > 0


def _reduced_mask(builder: Builder, known: Positions, mask: Node) -> tuple[Node | None, bool]:
    """What is left of a mask, and whether `is_causal` is to do the rest."""
    if viewed(mask).op == "get_attr":
        return _reduced_constant(builder, mask)
    choice = mask
    while name(choice) in ("expand", "clone", "alias") or (is_view(choice) and _adds_leading_axes(choice)):
        choice = choice.args[0]
    if choice.target is not aten.where.self:
        return mask, False
    condition, first, second = choice.args
    terms: dict[Node, Half | bool | None]
    if number_in(second) == 0 and isinstance(hidden := known.truth(condition), Half):
        fill, terms = number_in(first), {condition: hidden.opposite()}
        if not hidden.opposite().is_causal():
            return mask, False
    elif number_in(first) == 0:
        fill, terms = number_in(second), {term: known.truth(term) for term in _terms(condition)}
    else:
        return mask, False
    if fill is None or not fill <= HIDING:
        return mask, False
    rest = [term for term, form in terms.items() if form is not True]
    others = [term for term in rest if not (isinstance(form := terms[term], Half) and form.is_causal())]
    causal = len(others) < len(rest) and (fill == -math.inf or not others)  # a finite fill shows in a row all hidden
    rest = others if causal else rest
    if not rest or len(rest) == len(terms):
        return mask if rest else None, causal
    with move_to(builder, mask):
        visible = functools.reduce(lambda a, b: builder.call(aten.logical_and.default, a, b), rest)
        smaller = builder.call(aten.where.self, visible, first, second)
        sizes = [1] * (4 - value_of(smaller).ndim) + list(value_of(smaller).shape)
        return builder.reshape(smaller, sizes), causal


def _adds_leading_axes(node: Node) -> bool:
    old, new = value_of(node.args[0]).shape, value_of(node).shape
    return name(node) in ("view", "unsqueeze") and len(old) >= 2 and same_sizes(old, new[-len(old) :])


def _terms(condition: Node) -> Iterator[Node]:
    if name(condition) in ("bitwise_and", "logical_and", "expand"):
        operands = condition.args[: 1 if name(condition) == "expand" else 2]
        if all(isinstance(each, Node) and value_of(each).dtype is torch.bool for each in operands):
            for operand in operands:
                yield from _terms(operand)
            return
    yield condition


def number_in(operand: Any) -> float | None:
    """The one number that an operand holds, if that is known."""
    if isinstance(operand, Node) and name(operand) in _FILLS and value_of(operand).ndim == 0:
        number, dtype = number_in({"zeros": 0, "ones": 1}.get(name(operand), operand.args[-1])), value_of(operand).dtype
        with real_tensors():
            return number and float(torch.tensor(number, dtype=torch.float64).to(dtype))
    return float(operand) if type(operand) in (int, float) else None


def _reduced_constant(builder: Builder, mask: Node) -> tuple[Node | None, bool]:
    def values(node: Node) -> Any:
        if node.op == "get_attr":
            return builder.constants[node.target]
        return node.target(values(node.args[0]), *node.args[1:], **node.kwargs)

    node = mask
    while node.op != "get_attr":
        if len(node.all_input_nodes) > 1:  # a size that varies
            return mask, False
        node = node.args[0]
    with real_tensors():
        table = values(mask)
        if not table.any():
            return None, False
        later = torch.ones(table.shape[-2:], dtype=torch.bool).triu(1)
        return (None, True) if torch.where(later, table <= HIDING, table == 0).all() else (mask, False)


# Heads


def _share_heads(builder: Builder, node: Node) -> None:
    named = arguments(node)
    key, value = _unrepeated(named["key"]), _unrepeated(named["value"])
    if key is None or value is None or not same_sizes(value_of(key).shape, value_of(value).shape):
        return
    if node.target is ATTENTION:
        return _update(node, key=key, value=value)
    sums = {item: _sum_over_repeats(item, key) for item in node.users if item.args[1] > 0}
    if None in sums.values():
        return
    _update(node, key=key, value=value)
    node.meta["val"] = builder.fakes.run(GRADIENTS, *torch.fx.node.map_arg((node.args, node.kwargs), value_of))
    for item, total in sums.items():
        assert total is not None
        with move_to(builder, total):
            gradient = builder.call(aten.unsqueeze.default, builder.item(node, item.args[1]), 2)
            total.replace_all_uses_with(builder.fit(gradient, value_of(total)))


def _unrepeated(node: Node) -> Node | None:
    """`x`, if this is `x[:, :, None].expand(...).reshape(...)`."""
    sizes, steps = value_of(node).shape, []
    while name(node) in ("view", "clone", "expand", "unsqueeze"):
        steps.append(node)
        node = node.args[0]
        if name(steps[-1]) == "unsqueeze":
            break
    kinds = [name(step) for step in steps]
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
    while len(node.users) == 1 and name(node := next(iter(node.users))) in ("view", "clone"):
        pass
    if node.target is not aten.sum.dim_IntList or list(node.args[1]) != [2] or node.kwargs.get("dtype"):
        return None
    batch, heads, length, width = value_of(key).shape
    return node if same_sizes(value_of(node).shape, (batch, heads, 1, length, width)) else None
