"""Computes once what each call of a shared body would compute alike, as CSE does in a flat graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from firesteel.graph.bodies import closed, copy_nodes, must_run, needed_for, opened, set_region
from firesteel.graph.builder import GraphBuilder
from firesteel.graph.nodes import is_view, op_name
from firesteel.graph.optimize.code_motion import invariant_nodes
from firesteel.graph.optimize.regions import prune_regions, regions_in
from firesteel.graph.optimize.simplify import eliminate_common_subexpressions, eliminate_dead_code
from firesteel.runtime.ops.higher_order import call
from firesteel.support.fx_nodes import Body, args_of, is_tensor, operand, tensor_of, value_of
from firesteel.torch_api import aten_properties


def hoist_out_of_calls(builder: GraphBuilder) -> None:
    sites: defaultdict[Body, list[Node]] = defaultdict(list)
    for node in regions_in(builder.graph, call):
        sites[args_of(node)[0]].append(node)
    if sum(_hoist(builder, body, nodes) for body, nodes in sites.items() if len(nodes) > 1):
        prune_regions(builder)
        eliminate_common_subexpressions(builder)
        eliminate_dead_code(builder)


def _hoist(outer: GraphBuilder, body: Body, nodes: Sequence[Node]) -> bool:
    inner, inputs, results = opened(body, outer.fakes)
    columns = zip(*(args_of(node)[1] for node in nodes), strict=True)
    copies: dict[Node, Any] = {
        each: first for each, (first, *rest) in zip(inputs, columns) if all(other is first for other in rest)
    }
    invariant = invariant_nodes(inner, list(copies), runs=True)
    edge = [each for each in inner.graph.nodes if each in invariant and not invariant.issuperset(each.users)]
    hoisted = [each for each in dict.fromkeys(map(_viewed, edge)) if _is_worth_memory(each) and each not in results]
    if not hoisted:
        return False
    moved = needed_for(inner.graph, hoisted)
    with outer.before(nodes[0]):
        copy_nodes(outer, moved, copies, inner.constants, is_moved=True)
    for each in hoisted:
        inputs.append(inner.placeholder(each.name, value_of(each)))
        each.replace_all_uses_with(inputs[-1])
    new = closed(inner, body.name, inputs, results, lambda each: each not in moved and must_run(each))
    for node in nodes:
        set_region(node, (new, [*args_of(node)[1], *map(copies.__getitem__, hoisted)]), value_of(node))
    return True


def _viewed(node: Node) -> Node:
    return _viewed(operand(node)) if is_tensor(node) and is_view(node) else node


def _is_worth_memory(node: Node) -> bool:
    """What a kernel makes of its own indices costs nothing, and passes can read it."""
    if node.op != "call_function" or not is_tensor(node) or not tensor_of(node).ndim:
        return False
    return any(map(is_tensor, node.all_input_nodes)) and op_name(node) not in aten_properties.FILLED_FACTORIES
