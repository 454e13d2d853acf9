"""Computes inside a loop the rows of a broadcast result that it reads one at a time.

A state-space model discretizes all steps before its scan, into tensors many times the size of what they are made of.
Written and read back, those cost more than the arithmetic. This is Halide's `compute_at`, for a loop of the program.
"""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.graph.bodies import LoopEditor
from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import estimated_bytes, same_sizes, size_hint
from firesteel.graph.nodes import can_fail, is_pointwise, op_name
from firesteel.graph.optimize.narrowing import ignores_strides, replace_slice
from firesteel.graph.optimize.regions import regions_in, replace_results
from firesteel.graph.optimize.simplify import eliminate_dead_code
from firesteel.report.counters import count
from firesteel.runtime.ops.higher_order import loop
from firesteel.support.fx_nodes import args_of, has_effect, is_tensor, operand, tensor_of

aten = torch.ops.aten
_LEAST_BYTES = 1 << 20  # a smaller tensor stays in the cache
_LEAST_GROWTH = 4  # of the result, over all that it is computed from
_MOST_OPERATORS = 8
_VIEWS = {"permute", "transpose", "slice", "select", "unsqueeze", "squeeze"}  # they commute with pointwise operators


def sink_into_loops(builder: GraphBuilder) -> None:
    loops = [node for node in regions_in(builder.graph, loop) if any(map(_Expansion.behind, args_of(node)[3]))]
    for node in loops:
        with builder.before(node):
            editor, results = LoopEditor.of(builder, node)
            for placeholder, given in list(editor.invariants.items()):
                rows = list(placeholder.users)
                is_by_rows = all(_is_row(each, [*results, *editor.following.values()]) for each in rows)
                if is_by_rows and _reads_once(editor, rows) and (expansion := _Expansion.behind(given)):
                    for row in rows:
                        expansion.sink(editor, row)
            width = len(editor.initial)
            replace_results(builder, node, lambda at: (editor.final if at < width else editor.stack)(results[at]))  # noqa: B023
            editor.close()
        builder.graph.erase_node(node)
    if loops:
        eliminate_dead_code(builder)


def _is_row(node: Node, results: list[Node]) -> bool:
    return node.target is aten.select.int and node not in results and all(map(ignores_strides, node.users))


def _reads_once(editor: LoopEditor, rows: list[Node]) -> bool:
    """Whether the loop reads about as many rows as there are, or fewer."""
    lengths = (tensor_of(operand(row)).shape[args_of(row)[1]] for row in rows)
    return all(len(rows) * size_hint(editor.count) <= size_hint(length) for length in lengths)


class _Expansion:
    """Some views of a tree of pointwise operators that all give one shape, from leaves that are far smaller."""

    def __init__(self, root: Node, views: list[Node]) -> None:
        self.root, self.views = root, views
        self.operators: dict[Node, None] = {}  # each after its operands
        self.leaves: dict[Node, None] = {}
        self._visit(root, 0)

    @classmethod
    def behind(cls, node: object) -> _Expansion | None:
        views: list[Node] = []
        while isinstance(node, Node) and is_tensor(node) and op_name(node) in _VIEWS:
            views.insert(0, node)
            node = operand(node)
        if not (isinstance(node, Node) and is_tensor(node) and estimated_bytes(tensor_of(node)) >= _LEAST_BYTES):
            return None
        found = cls(node, views)
        read = sum(estimated_bytes(tensor_of(each)) for each in found.leaves)
        pays = _LEAST_GROWTH * read <= estimated_bytes(tensor_of(node)) and len(found.operators) <= _MOST_OPERATORS
        return found if pays else None

    def _visit(self, node: Node, depth: int) -> None:
        """Operands of one dtype promote alike whatever their shapes. Only a 0-d tensor may be on another device."""
        value, operands = tensor_of(self.root), node.all_input_nodes
        is_plain = is_pointwise(node) and not has_effect(node) and not can_fail(node) and not node.kwargs
        kind = lambda tensor: (tensor.dtype, tensor.device)
        is_alike = all(is_tensor(each) and kind(tensor_of(each)) == kind(value) for each in (node, *operands))
        if not (is_plain and is_alike and depth < _MOST_OPERATORS and same_sizes(tensor_of(node).shape, value.shape)):
            self.leaves[node] = None
            return
        for each in operands:
            if each not in self.operators:
                self._visit(each, depth + 1)
        self.operators[node] = None

    def sink(self, editor: LoopEditor, row: Node) -> None:
        """Replace a `select` in the body by the same operators on that row of each leaf."""
        outer, inner = editor.outer, editor.inner
        rows: dict[Node, Node] = {}
        with inner.before(row):
            for leaf in self.leaves:
                whole = outer.call(aten.expand.default, leaf, list(tensor_of(self.root).shape))
                for view in self.views:
                    whole = outer.call(view.target, whole, *view.args[1:], **view.kwargs)
                rows[leaf] = inner.call(aten.select.int, editor.invariant(whole), *row.args[1:])
            for node in self.operators:
                rows[node] = inner.call(node.target, *map_arg(node.args, rows.__getitem__))
            replace_slice(inner, row, rows[self.root])
        editor.moved.add(row)
        count("operators_sunk", len(self.operators))
