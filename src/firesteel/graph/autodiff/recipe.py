"""Makes the `Recipe` from which the runtime builds eager's own autograd functions for a region, on demand.

Those functions read the tensors that eager saves, so the recipe derives these from what compiled code saves.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.autodiff.backward import BackwardRegion
from firesteel.graph.builder import GraphBuilder, ancestors
from firesteel.graph.functionalize.autograd_calls import TensorUse
from firesteel.graph.nodes import UnsupportedError, is_view
from firesteel.runtime.autograd.eager_graph import Recipe, Ref, ShellSpec, TensorLayout
from firesteel.support.fx_nodes import (
    Arguments,
    checkpoint_of,
    defines_symbol,
    has_effect,
    is_tensor,
    meta,
    provenance_of,
    target_of,
    value_of,
)
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.symbolic import SYMBOLIC

Locate = Callable[[Node, TensorUse | None], Ref]  # finds a saved node, for one use of it or as another's operand


class Derivation:
    """Finds how to compute a value of the recorded graph from the saved ones.

    It follows the graph as the passes left it, and the `recorded` arguments where those dropped a value.
    The user can write to the `live` tensors through `.data`, so no value is computed from one if that can be helped.
    """

    def __init__(self, builder: GraphBuilder, recorded: Mapping[Node, Arguments], saved: set[Node], live: set[Node]):
        self.saved = saved | live  # it grows by what cannot be computed
        self.constants = builder.constants
        self._builder = builder
        self._recorded = recorded
        self._live = live
        self._present = set(builder.graph.nodes)
        self._is_computable: dict[Node, bool] = {}

    def current(self, node: Node) -> Node:
        """Return the node that now has the value which this one had."""
        last = node
        while last not in self.saved and "replaced_by" in meta(last):
            last = meta(last)["replaced_by"]
        if last not in self._present and node.target is operator.getitem:
            self._restore_item(node)
            last = meta(node).get("replaced_by", node)
        return last if last in self._present else node

    def arguments(self, node: Node) -> Arguments:
        return Arguments.of(node) if node in self._present else self._recorded[node]

    def needed_by(self, region: BackwardRegion) -> list[Node]:
        """Return the nodes that a region's recipe loads or computes, in order."""
        uses = [use for call in region.calls for use in call.uses]
        values = [use.value for use in uses if use.value is not None]
        scalars = leaves([(call.args, call.kwargs) for call in region.calls], Node)
        sizes = set(leaves(list({layout for use in uses for layout in (use.layout, use.whole)}), Node))
        wanted = [self.current(node) for node in (*values, *scalars, *sorted(sizes, key=str))]
        return self._in_order(wanted, self._load_or_save)

    def _operands(self, node: Node) -> list[Node]:
        return list(map(self.current, self.arguments(node).operands))

    def _in_order(self, roots: list[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
        return ancestors(reversed(roots), operands=lambda node: () if is_leaf(node) else self._operands(node)[::-1])

    def _load_or_save(self, node: Node) -> bool:
        """Tell whether a node is loaded rather than computed. One that cannot be computed is saved from now on."""
        if node in self.saved:
            return True
        if is_view(node) or self._can_compute(node):
            return False
        if node in self._present and isinstance(value_of(node), (Tensor, int, float, *SYMBOLIC)):
            self.saved.add(node)
            return True
        if _is_unrepeatable(node):
            raise UnsupportedError(f"autograd saves a result of {node.target} that the graph has lost")
        return False

    def _restore_item(self, item: Node) -> None:
        """Bring back a result that no compiled code reads, if its call is still made."""
        whole, position = self._recorded[item].args
        if (whole := self.current(whole)) in self._present:
            self._builder.provenance = provenance_of(whole)
            with self._builder.graph.inserting_after(whole):
                restored = meta(item)["replaced_by"] = self._builder.item(whole, position)
            self._present.add(restored)

    def _can_compute(self, root: Node) -> bool:
        known = self._is_computable
        for node in self._in_order([root], lambda node: node in known or node in self.saved or _is_unrepeatable(node)):
            if node in known:
                continue
            if node in self.saved or _is_unrepeatable(node):
                known[node] = node in self.saved and not (is_tensor(node) and node in self._live)
            else:
                known[node] = all(known[each] or self._is_read_again(node, each) for each in self._operands(node))
        return known[root]

    def _is_read_again(self, reader: Node, source: Node) -> bool:
        """Tell whether eager too computes from the source as it is in the backward pass, as a checkpoint does."""
        while source not in self._live and is_view(source):
            source = self.current(self.arguments(source).args[0])
        return bool(checkpoint_of(reader)) and source in self._live


def _is_unrepeatable(node: Node) -> bool:
    return node.op == "placeholder" or has_effect(node) or defines_symbol(node)


def make_recipe(region: BackwardRegion, nodes: list[Node], derivation: Derivation, locate: Locate) -> Recipe:
    """Translate a region's calls, and the `nodes` that they need, into data that refers to no graph."""
    recipe = Recipe([], [], [], [])
    values: dict[Node, Ref | Tensor] = {}
    layouts: dict[TensorLayout, int] = {}
    histories = {edge: (0, at) for at, edge in enumerate(region.upstream)}

    def number(layout: TensorLayout) -> int:
        return layouts.setdefault(layout, len(layouts))

    def leaf(given: Node | TensorUse) -> Ref | Tensor | ShellSpec:
        if not isinstance(given, TensorUse):
            return values[derivation.current(given)]
        assert given.layout
        value = None
        if given.value is not None:
            node = derivation.current(given.value)
            value = locate(node, given) if node in derivation.saved else values[node]
        history = histories.get(given.edge) if given.edge else None  # a result has none yet
        return ShellSpec(number(given.layout), value, history, number(given.whole) if given.whole else None)

    def translate(tree: Any) -> Any:
        return map_leaves(leaf, tree, (Node, TensorUse))

    for node in nodes:
        if node in derivation.saved:
            values[node] = locate(node, None)
        elif node.op == "get_attr":
            values[node] = derivation.constants[str(node.target)]
        else:
            args, kwargs, _ = derivation.arguments(node)
            values[node] = Ref("derived", len(recipe.derived))
            recipe.derived.append((target_of(node), translate(args), translate(kwargs)))
    for call in reversed(region.calls):
        op, result = call.op, call.result
        if op is torch.ops.aten.cudnn_batch_norm.default:  # the native one was recorded in its place
            op, result = torch.ops.aten.native_batch_norm.default, result[:3]
        recipe.calls.append((op, translate(call.args), translate(call.kwargs), translate(result)))
        histories.update((use.edge, (len(recipe.calls), at)) for at, use in enumerate(call.results) if use.edge)
    recipe.layouts.extend(map(translate, layouts))
    recipe.results.extend(histories[edge] for edge in region.results)
    return recipe
