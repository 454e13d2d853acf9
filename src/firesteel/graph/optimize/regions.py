"""Passes on regions: runs other passes in their bodies, and drops the results and operands that nothing needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import fx
from torch.fx import Node

from firesteel.graph.bodies import LoopEditor, closed, constants_of, must_run, opened, set_region
from firesteel.graph.builder import GraphBuilder, ancestors, extract
from firesteel.graph.optimize.rewrite import supersede
from firesteel.graph.optimize.simplify import eliminate_dead_code
from firesteel.passes import Pass, keeps_shapes
from firesteel.runtime.ops.higher_order import REGIONS, call, cond, loop
from firesteel.support.fx_nodes import Body, args_of, bodies_of, is_tensor, outputs_of, placeholders, value_of
from firesteel.torch_api.fakes.inference import Fakes


def regions_in(graph: fx.Graph, *kinds: Any) -> list[Node]:
    return sorted(node for kind in kinds or REGIONS for node in graph.find_nodes(op="call_function", target=kind))


def in_bodies(passes: Pass, fakes: Fakes) -> Pass:
    """Return the pass that runs others on each body of a graph, at any depth."""

    def late_passes_in_bodies(module: fx.GraphModule) -> fx.GraphModule:
        rewrite_bodies(GraphBuilder(module.graph, fakes, {}), lambda body: passes(late_passes_in_bodies(body)))
        return module

    return keeps_shapes(late_passes_in_bodies)


def rewrite_bodies(builder: GraphBuilder, rewrite: Pass) -> None:
    """Have a pass edit a copy of each body, once however many nodes share it."""
    done: dict[Body, Body] = {}
    for node in regions_in(builder.graph):
        for body in bodies_of(node):
            if body not in done:
                source = GraphBuilder(body.graph, builder.fakes, constants_of(body.module))
                inputs = placeholders(body.graph)
                nodes = list(body.graph.nodes)[len(inputs) : -1]
                done[body] = Body(rewrite(extract(source, inputs, nodes, outputs_of(body.graph), {})), body.name)
        set_region(node, [done[each] if type(each) is Body else each for each in node.args], value_of(node))


def prune_regions(builder: GraphBuilder) -> None:
    """Dead code elimination across the edges of bodies. The later regions go first, since they feed none."""
    while regions := regions_in(builder.graph, call, loop, cond):
        sites: defaultdict[tuple[Body, ...], list[Node]] = defaultdict(list)
        for node in reversed(regions):
            sites[tuple(bodies_of(node))].append(node)
        changes = [_prune(builder, nodes) for nodes in sites.values()]
        if not any(changes):
            return
        eliminate_dead_code(builder)


def _prune(builder: GraphBuilder, nodes: Sequence[Node]) -> bool:
    used = sorted({args_of(item)[1] for node in nodes for item in node.users})
    bodies = bodies_of(nodes[0])
    if nodes[0].target is loop:
        # A carried value stays for the sake of its last value, even if the body never reads it.
        has_unread = any(at > len(args_of(nodes[0])[2]) for at in _unread(bodies))
        if len(_needed_results(nodes[0], used)) == len(value_of(nodes[0])) and not has_unread:
            return False
        for node in nodes:
            _prune_loop(builder, node)
    elif len(used) < len(value_of(nodes[0])) or _unread(bodies):
        _prune_call(builder, nodes, used)
    else:
        return False
    return True


def _unread(bodies: Iterable[Body]) -> list[int]:
    """Return the positions of the tensors that none of these bodies reads. Scalars stay, since they define sizes."""
    columns = zip(*(placeholders(body.graph) for body in bodies))
    return [at for at, column in enumerate(columns) if all(is_tensor(each) and not each.users for each in column)]


def _needed_results(node: Node, used: Iterable[int]) -> set[int]:
    """Return the results of a loop that are used, and the carried values that those depend on."""
    body, _, carried, *_ = args_of(node)
    results, inputs = outputs_of(body.graph), placeholders(body.graph)[1 : len(carried) + 1]
    needed, live = set(used), set(ancestors(filter(must_run, body.graph.nodes)))
    while True:
        live.update(ancestors([results[at] for at in needed], live))
        if not (more := {at for at, each in enumerate(inputs) if each in live} - needed):
            return needed
        needed |= more


def _prune_loop(builder: GraphBuilder, node: Node) -> None:
    with builder.before(node):
        editor, results = LoopEditor.of(builder, node)
        width = len(editor.initial)
        replace_results(builder, node, lambda at: (editor.final if at < width else editor.stack)(results[at]))
        editor.close()
    builder.graph.erase_node(node)


def _prune_call(builder: GraphBuilder, nodes: Sequence[Node], used: list[int]) -> None:
    """Prune calls that share a body, or a `cond`. The last argument of either has the operands."""
    copies = {body: opened(body, builder.fakes) for body in bodies_of(nodes[0])}
    read = set[int]()
    for inner, inputs, results in copies.values():
        live = set(ancestors([*(results[at] for at in used), *filter(must_run, inner.graph.nodes)]))
        read.update(at for at, each in enumerate(inputs) if each in live or not is_tensor(each))
    kept = sorted(read)
    new = {
        body: closed(inner, body.name, [inputs[at] for at in kept], [results[at] for at in used])
        for body, (inner, inputs, results) in copies.items()
    }
    for node in nodes:
        *first, operands = args_of(node)
        args = *(new[each] if type(each) is Body else each for each in first), [operands[at] for at in kept]
        set_region(node, args, [value_of(node)[at] for at in used])
        for item in list(node.users):
            item.update_arg(1, used.index(args_of(item)[1]))


def replace_results(builder: GraphBuilder, node: Node, result: Callable[[int], Node]) -> None:
    """Leave a region with no users: the readers of each result get the one that `result` gives for its position."""
    for item in list(node.users):
        if item.users:
            supersede(item, builder.fit(result(args_of(item)[1]), value_of(item)))
        builder.graph.erase_node(item)
