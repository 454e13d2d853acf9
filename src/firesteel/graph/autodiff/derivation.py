"""Finds how to get the tensors that eager saves from those that the compiled forward pass saves."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.nodes import UnsupportedError, is_view
from firesteel.support.fx_nodes import has_effect, is_tensor, value_of
from firesteel.torch_api.symbolic import SYMBOLIC


class Step(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    operands: list[Node]

    @staticmethod
    def of(node: Node) -> Step:
        return Step(node.args, node.kwargs, node.all_input_nodes)


class Derivation:
    """It follows the graph as the passes left it, and the `recorded` steps where those dropped a value.

    The user can write to the `live` tensors through `.data`, so no value is computed from one if that can be helped.
    """

    def __init__(self, builder: GraphBuilder, recorded: Mapping[Node, Step], saved: set[Node], live: Collection[Node]):
        self._builder, self._recorded, self._live = builder, recorded, live
        self._present = set(builder.graph.nodes)
        self.given = {*saved, *live}
        self._is_private: dict[Node, bool] = {}

    def heir(self, node: Node) -> Node:
        """The node that now has the value which this one had."""
        last = node
        while last not in self.given and "replaced_by" in last.meta:
            last = last.meta["replaced_by"]
        if last not in self._present and node.target is operator.getitem:
            self._restore_item(node)
            last = node.meta.get("replaced_by", node)
        return last if last in self._present else node

    def step(self, node: Node) -> Step:
        return Step.of(node) if node in self._present else self._recorded[node]

    def needed(self, wanted: Iterable[Node]) -> list[Node]:
        """The nodes to take or compute, in order. What cannot be computed is added to those that are `given`."""
        return self._in_order(map(self.heir, wanted), self._is_taken)

    def _operands(self, node: Node) -> list[Node]:
        return list(map(self.heir, self.step(node).operands))

    def _in_order(self, roots: Iterable[Node], stops: Callable[[Node], bool]) -> list[Node]:
        done: dict[Node, None] = {}
        stack = list(roots)
        while stack:
            node = stack[-1]
            missing = [] if node in done or stops(node) else [each for each in self._operands(node) if each not in done]
            stack += missing
            if not missing:
                done[stack.pop()] = None
        return list(done)

    def _is_taken(self, node: Node) -> bool:
        if node in self.given:
            return True
        if is_view(node) or self._can_compute(node):
            return False
        if node in self._present and (is_tensor(node) or isinstance(value_of(node), (int, float, *SYMBOLIC))):
            self.given.add(node)
            return True
        if _is_source(node):
            raise UnsupportedError(f"autograd saves a result of {node.target} that the graph has lost")
        return False

    def _restore_item(self, item: Node) -> None:
        """Bring back a result that no compiled code reads, if its call is still made."""
        whole, position = self._recorded[item].args
        if (whole := self.heir(whole)) in self._present:
            self._builder.stamp = {key: whole.meta[key] for key in ("stack", "recompute") if key in whole.meta}
            with self._builder.graph.inserting_after(whole):
                item.meta["replaced_by"] = self._builder.item(whole, position)
            self._present.add(item.meta["replaced_by"])

    def _can_compute(self, root: Node) -> bool:
        known = self._is_private
        for node in self._in_order([root], lambda node: node in known or node in self.given or _is_source(node)):
            if node in known:
                continue
            if node in self.given or _is_source(node):
                known[node] = node in self.given and not (is_tensor(node) and node in self._live)
            else:
                known[node] = all(known[each] or self._is_read_again(node, each) for each in self._operands(node))
        return known[root]

    def _is_read_again(self, reader: Node, operand: Node) -> bool:
        """Whether eager too computes from the operand as it then is, as a checkpoint does."""
        while operand not in self._live and is_view(operand):
            operand = self.heir(self.step(operand).args[0])
        return bool(reader.meta.get("recompute")) and operand in self._live


def _is_source(node: Node) -> bool:
    return node.op == "placeholder" or has_effect(node) or "symbol" in node.meta
