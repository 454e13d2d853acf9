"""Breaks operators that a target lacks into ones that it has, where every piece is one of those."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.nodes import UnsupportedError
from firesteel.graph.optimize import simplify
from firesteel.graph.optimize.decompositions import decomposition_of
from firesteel.graph.optimize.rewrite import Call, build, fits, replace
from firesteel.support.fx_nodes import has_effect, is_tensor, value_of
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves
from firesteel.torch_api.operators import Operator

IsLowered = Callable[[Any], bool]
_DEPTH = 6


def decompose(builder: GraphBuilder, is_lowered: IsLowered) -> None:
    for node in list(builder.graph.nodes):
        if node.users and _is_missing(node, is_lowered):
            _expand(builder, node, is_lowered, _DEPTH)


def _is_missing(node: Node, is_lowered: IsLowered) -> bool:
    gives_tensors = is_tensor(node) or isinstance(value_of(node), (tuple, list))
    return isinstance(node.target, Operator) and gives_tensors and not is_lowered(node.target)


def _expand(builder: GraphBuilder, node: Node, is_lowered: IsLowered, depth: int) -> bool:
    """Replace a node by lowered ones, or leave the graph as it was."""
    function = decomposition_of(node.target)
    rewrite = next(filter(None, (rule(node) for rule in simplify.rewrites.for_target(node.target))), None)
    replacement = rewrite or (Call(function, *node.args, **node.kwargs) if function else None)
    if replacement is None or depth == 0 or has_effect(node) or _is_complex(node):
        return False
    before = node.prev
    try:
        results, made = build(builder, node, replacement)
    except synchronous(UnsupportedError, RuntimeError):  # such as a branch on a size that data decides
        return False
    with builder.graph.inserting_after(node):
        holder = builder.graph.call_function(tuple, (results,))  # keeps up with the results as they are replaced
    missing = [each for each in made if each.users and _is_missing(each, is_lowered)]
    complete = fits(node, results) and all(_expand(builder, each, is_lowered, depth - 1) for each in missing)
    results = holder.args[0]
    builder.graph.erase_node(holder)
    if complete:
        replace(builder, node, results)
    else:
        builder.forget(list(_between(before, node)))
    return complete


def _between(first: Node, last: Node) -> Iterator[Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next


def _is_complex(node: Node) -> bool:
    values = leaves([value_of(node), *(value_of(operand) for operand in node.all_input_nodes)])
    return any(getattr(value, "dtype", None) is not None and value.dtype.is_complex for value in values)
