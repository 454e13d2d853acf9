"""Moves work out of loops: what is invariant, and the small GEMMs that all iterations can do as one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.graph.bodies import LoopEditor, Sweep, copy_nodes, filled, has_own_sizes, sweep
from firesteel.graph.builder import GraphBuilder, ancestors
from firesteel.graph.geometry import equal, estimated_bytes, same_sizes, same_type, size_hint
from firesteel.graph.nodes import can_fail, has_tag, is_view, op_name
from firesteel.graph.optimize.regions import regions_in, replace_results
from firesteel.runtime.ops.higher_order import loop
from firesteel.support.fx_nodes import (
    args_of,
    defines_symbol,
    has_effect,
    is_tensor,
    operand,
    provenance_of,
    stack_of,
    tensor_of,
    value_of,
)
from firesteel.torch_api.symbolic import statically_known_true, unbacked_scalars

aten = torch.ops.aten
_MOST_ROWS = 256  # of a GEMM that gains from being joined with those of the other iterations
_MOST_BYTES = 256 << 20  # that such a GEMM may hold for all iterations, where eager holds one iteration's
_RESHAPES = {"view", "unsqueeze", "squeeze"}
# These are linear in their first operand, so they commute with a sum over the iterations.
_LINEAR = _RESHAPES | set(
    "t transpose permute expand clone _to_copy neg mul sum slice_backward select_backward".split()
)


def move_code_out_of_loops(builder: GraphBuilder) -> None:
    for node in regions_in(builder.graph, loop):
        with builder.before(node):
            editor, results = LoopEditor.of(builder, node)
            width = len(editor.initial)
            motion = CodeMotion(editor)
            replace_results(builder, node, lambda at: (motion.final if at < width else motion.stacked)(results[at]))  # noqa: B023
            motion.hoist()
            editor.close()
        builder.graph.erase_node(node)


def invariant_nodes(inner: GraphBuilder, inputs: list[Node], runs: bool) -> set[Node]:
    """Return what a body computes from these inputs alone. What can fail counts only if the body surely `runs`."""
    found = set(inputs)
    for node in inner.graph.nodes:
        if node.op in ("call_function", "get_attr") and found.issuperset(node.all_input_nodes):
            if not has_effect(node) and not _makes_a_size(node) and (runs or not can_fail(node)):
                found.add(node)
    return found


def _makes_a_size(node: Node) -> bool:
    readers = (node, *node.users, *(each for user in node.users for each in user.users if not is_tensor(user)))
    return any(defines_symbol(each) for each in readers if each is node or each.target is aten.sym_size.int)


class CodeMotion:
    """Computes values of a loop's body outside it. Each method takes a node of the body, and gives an outer one."""

    def __init__(self, editor: LoopEditor) -> None:
        self.loop, self.outer, self.inner = editor, editor.outer, editor.inner
        self._runs = statically_known_true(editor.count >= 1)
        self._unchanged = {each for each, new in editor.following.items() if new is each}
        self._outside: dict[Node, Any] = editor.invariants | {each: editor.initial[each] for each in self._unchanged}
        self._invariant = invariant_nodes(self.inner, list(self._outside), self._runs)
        self._recurrent = set(ancestors(new for each, new in editor.following.items() if not self._summand(each)))
        self._wholes: dict[Node, Node] = {}
        self._totals: dict[Node, Node] = {}
        self._rowwise: dict[Node, bool] = {}

    def outside(self, node: Node) -> Any:
        """Return the value of an invariant node."""
        nodes = ancestors([node], self._outside)
        copy_nodes(self.outer, nodes, self._outside, self.inner.constants, is_moved=True)
        self.loop.moved.update(nodes)
        return self._outside[node]

    def hoist(self) -> None:
        """Compute ahead of the loop what is invariant, and the GEMMs whose rows do not depend on what is carried."""
        for node in reversed(list(self.inner.graph.nodes)):
            if not is_tensor(node) or not self._is_read_in_loop(node) or has_own_sizes(self.outer, tensor_of(node)):
                continue
            with self.inner.before(node):
                if node in self._unchanged or (node in self._invariant and self._is_costly(node)):
                    self.loop.replace(node, self.loop.invariant(self.outside(node)))
                elif node in self._invariant:  # a view or a constant stays, and so reads its own operands in the loop
                    self._invariant.remove(node)
                elif self._is_small_gemm(node) and self._is_rowwise(node):
                    self.loop.replace(node, self.inner.fit(self.loop.row(self.stacked(node)), tensor_of(node)))
                    self._invariant.add(node)  # which is to say that it reads nothing any more

    def _is_read_in_loop(self, node: Node) -> bool:
        is_result = node in self.loop.following.values() and node not in self._unchanged
        return is_result or node in self.loop.stacks or any(user not in self._invariant for user in node.users)

    def _is_costly(self, node: Node) -> bool:
        """A view is free, and a kernel makes a constant more cheaply than it loads one."""
        if node.op != "call_function" or is_view(node):
            return False
        return any(is_tensor(each) and each.op != "call_function" for each in ancestors([node]))

    # The values of all iterations, as one tensor with the index first

    def stacked(self, node: Node) -> Node:
        if node not in self._wholes:
            if self._swept(node) is not None:
                self._wholes[node] = self._rows_of(node)
            elif self._is_rowwise(node) or (node not in self._recurrent and self._is_better_after(node)):
                self._wholes[node] = self._batched(node)
            else:
                self._wholes[node] = self.loop.stack(node)
        return self._wholes[node]

    def _is_rowwise(self, node: Node) -> bool:
        """Tell whether a node can be computed for all iterations before the first."""
        if node not in self._rowwise:
            is_derived = self._is_batchable(node) and all(map(self._is_rowwise, self._varying(node)))
            self._rowwise[node] = is_derived or self._swept(node) is not None
        return self._rowwise[node]

    def _is_better_after(self, node: Node) -> bool:
        if not self._is_batchable(node):
            return False
        sources = self._varying(node)
        if op_name(node) == "t" or self._is_small_gemm(node):
            return True
        return len(sources) == 1 and sources[0] not in self._recurrent and self._is_better_after(sources[0])

    def _varying(self, node: Node) -> list[Node]:
        return [each for each in node.all_input_nodes if each not in self._invariant]

    def _sweep(self, position: object, size: Any) -> Sweep | None:
        value = value_of(position) if isinstance(position, Node) else None
        if position is self.loop.index and type(value) is int:  # with no symbol, it only takes the rows of stacks
            return Sweep(0, self.loop.count, 1, False)
        found = sweep(self.outer, value, value_of(self.loop.index), self.loop.count, size)
        is_plain = found and (equal(self.loop.count, size) or not unbacked_scalars([self.loop.count, size]))
        return found if is_plain else None

    def _swept(self, node: Node) -> Sweep | None:
        if node.target is not aten.select.int or operand(node) not in self._invariant:
            return None
        whole, axis, position = args_of(node)
        return self._sweep(position, tensor_of(whole).shape[axis])

    def _rows_of(self, node: Node) -> Node:
        found, rows = self._swept(node), self.outside(operand(node))
        assert found
        axis, ndim = args_of(node)[1] % tensor_of(rows).ndim, tensor_of(rows).ndim
        if not equal(tensor_of(rows).shape[axis], self.loop.count):
            rows = self.outer.call(aten.slice.Tensor, rows, axis, found.start, found.stop, found.step)
        if axis:
            rows = self.outer.call(aten.permute.default, rows, [axis, *range(axis), *range(axis + 1, ndim)])
        return self.outer.call(aten.flip.default, rows, [0]) if found.is_reversed else rows

    def _fits(self, node: Node) -> bool:
        value = tensor_of(node)
        return (
            not has_own_sizes(self.outer, value) and size_hint(self.loop.count) * estimated_bytes(value) <= _MOST_BYTES
        )

    def _left_of(self, node: Node) -> Node | None:
        """Return the one operand of a GEMM that varies, if it has the result's rows."""
        position = {aten.mm.default: 0, aten.addmm.default: 1, aten.mv.default: 1}.get(node.target)
        if position is None or [each for each in node.args if each not in self._invariant] != [node.args[position]]:
            return None
        has_plain_bias = node.target is not aten.addmm.default or tensor_of(operand(node)).ndim <= 1
        return operand(node, position) if has_plain_bias else None

    def _is_small_gemm(self, node: Node) -> bool:
        if not self._runs or (left := self._left_of(node)) is None or not self._fits(node) or not self._fits(left):
            return False
        return tensor_of(left).ndim == 1 or size_hint(tensor_of(left).shape[0]) <= _MOST_ROWS

    def _is_batchable(self, node: Node) -> bool:
        varying = self._varying(node)
        if not self._runs or not varying or has_effect(node) or not all(map(is_tensor, (node, *varying))):
            return False
        if not self._fits(node):
            return False
        if has_tag(node.target, torch.Tag.pointwise):  # a tensor with no axes promotes otherwise than its stack
            dtypes = {tensor_of(each).dtype for each in node.all_input_nodes if is_tensor(each)}
            promotes_alike = len(dtypes) == 1 or all(tensor_of(each).ndim for each in varying)
            return promotes_alike and "memory_format" not in node.kwargs and not can_fail(node)
        if node.target is aten.embedding.default:
            return operand(node) in self._invariant
        return self._is_small_gemm(node) or (op_name(node) in ("t", *_RESHAPES) and node.target is not aten.view.dtype)

    def _batched(self, node: Node) -> Node:
        outer, count, sizes = self.outer, self.loop.count, list(tensor_of(node).shape)
        outer.provenance = outer.provenance | {"stack": stack_of(node)}
        self.loop.moved.add(node)
        if op_name(node) == "t":
            whole = self.stacked(operand(node))
            return outer.call(aten.transpose.int, whole, 1, 2) if len(sizes) == 2 else whole
        if op_name(node) in _RESHAPES:
            return outer.reshape(self.stacked(operand(node)), [count, *sizes])
        if node.target is aten.mv.default:
            weight = outer.call(aten.t.default, self.outside(operand(node)))
            return outer.call(aten.mm.default, self.stacked(operand(node, 1)), weight)

        def argument(each: Node) -> Any:
            if each in self._invariant:
                return self.outside(each)
            if each is self._left_of(node):
                return self._as_matrix(self.stacked(each))
            shape = tensor_of(each).shape
            padding = [1] * (len(sizes) - len(shape)) if node.target is not aten.embedding.default else []
            return outer.reshape(self.stacked(each), [count, *padding, *shape])

        result = outer.call(node.target, *map_arg(node.args, argument), **map_arg(node.kwargs, argument))
        return outer.reshape(result, [count, *sizes])

    def _as_matrix(self, stack: Node) -> Node:
        count, rows, columns = tensor_of(stack).shape
        return self.outer.reshape(stack, [count * rows, columns])

    # Sums over the iterations, such as the gradient of an invariant

    def final(self, carried: Node) -> Node:
        if carried in self._unchanged:
            return self.loop.initial[carried]
        if (summand := self._summand(carried)) is None or not self.is_better_outside(summand):
            return self.loop.final(carried)
        return self.outer.call(aten.add.Tensor, self.loop.initial[carried], self.total(summand))

    def _summand(self, carried: Node) -> Node | None:
        """Return what each iteration adds to a carried value that serves nothing else."""
        new = self.loop.following[carried]
        is_sum = _is_plain_sum(new) and new.args[0] is carried and new.args[1] is not carried
        return operand(new, 1) if is_sum and len(carried.users) == 1 and not new.users else None

    def is_better_outside(self, node: Node) -> bool:
        """Tell whether the sum of a node over the iterations takes less than adding it up in each."""
        if not self._runs or not tensor_of(node).is_floating_point():
            return False
        if node in self.loop.stacks or self._direct_total(node) is not None:
            return True
        if _is_plain_sum(node):
            return self.is_better_outside(operand(node)) or self.is_better_outside(operand(node, 1))
        return self._is_linear(node) and (node.target in _SCATTERS or self.is_better_outside(operand(node)))

    def _is_linear(self, node: Node) -> bool:
        if op_name(node) not in _LINEAR or node.target is aten.view.dtype or self._varying(node) != [node.args[0]]:
            return False
        return node.args[0] not in node.args[1:] and not has_own_sizes(self.outer, tensor_of(operand(node)))

    def total(self, node: Node) -> Node:
        if node not in self._totals:
            self._totals[node] = self._total(node)
        return self._totals[node]

    def _total(self, node: Node) -> Node:
        outer = self.outer
        if not self.is_better_outside(node):
            return self._accumulated(node, lambda total: self.inner.call(aten.add.Tensor, total, node))
        if (direct := self._direct_total(node)) is not None:
            return direct(node)
        if node in self.loop.stacks:
            return outer.call(aten.sum.dim_IntList, self.loop.stack(node), [0])
        if _is_plain_sum(node):
            return outer.call(aten.add.Tensor, self.total(operand(node)), self.total(operand(node, 1)))
        if op_name(node) in _RESHAPES:
            return outer.reshape(self.total(operand(node)), tensor_of(node).shape)
        args, kwargs = map_arg((node.args[1:], node.kwargs), self.outside)
        return outer.call(node.target, self.total(operand(node)), *args, **kwargs)

    def _accumulated(self, node: Node, step: Callable[[Node], Node]) -> Node:
        self.inner.provenance = provenance_of(node)
        carried = self.loop.carry(filled(self.outer, tensor_of(node), 0))
        self.loop.following[carried] = step(carried)
        return self.loop.final(carried)

    def _direct_total(self, node: Node) -> Callable[[Node], Node] | None:
        """Return the rule for a sum that need never be made of whole terms."""
        varying = self._varying(node) if node.op == "call_function" else []
        if not varying or any(
            is_tensor(each) and has_own_sizes(self.outer, tensor_of(each)) for each in (node, *varying)
        ):
            return None
        if node.target is aten.mm.default and len(varying) == 2:
            (m, k), n = map(size_hint, tensor_of(operand(node)).shape), size_hint(tensor_of(node).shape[1])
            return self._one_gemm if k * (m + n) <= 8 * m * n else None
        if node.target in _SCATTERS and operand(node) in varying and len(varying) > 1:
            return self._scattered
        if node.target is aten.embedding_dense_backward.default and len(varying) == 2 and not node.args[4]:
            return self._one_embedding
        if node.target in _ADDING and _is_zeros(operand(node)) and _ADDING[node.target](node):
            return self._added_in_place
        return None

    def _one_gemm(self, node: Node) -> Node:
        """The sum of a GEMM over the iterations is one GEMM with a longer K."""
        outer = self.outer
        left = self._as_matrix(outer.call(aten.transpose.int, self.stacked(operand(node)), 1, 2))
        right = self._as_matrix(self.stacked(operand(node, 1)))
        return outer.call(aten.mm.default, outer.call(aten.t.default, left), right)

    def _one_embedding(self, node: Node) -> Node:
        rest = map_arg(node.args[2:], self.outside)
        return self.outer.call(node.target, self.stacked(operand(node)), self.stacked(operand(node, 1)), *rest)

    def _added_in_place(self, node: Node) -> Node:
        return self._accumulated(node, lambda total: self.inner.call(node.target, total, *node.args[1:], **node.kwargs))

    def _scattered(self, node: Node) -> Node:
        """The gradient of `x[t]` is a row of a stack. That of any other part is added to just that part."""
        part, _, axis, *where = args_of(node)
        outer, inner, sizes = self.outer, self.inner, list(tensor_of(node).shape)
        axis %= len(sizes)
        if node.target is aten.slice_backward.default or (found := self._sweep(where[0], sizes[axis])) is None:
            view, scatter = _SCATTERS[node.target]

            def step(total: Node) -> Node:
                before = inner.add(view, (total, axis, *where), {}, inner.fakes.like(tensor_of(part)))
                new = inner.call(aten.add.Tensor, before, part)
                return inner.add(scatter, (total, new, axis, *where), {}, inner.fakes.like(tensor_of(total)))

            return self._accumulated(node, step)
        rows = self.stacked(part)
        if found.is_reversed:
            rows = outer.call(aten.flip.default, rows, [0])
        if axis:
            rows = outer.call(aten.permute.default, rows, [*range(1, axis + 1), 0, *range(axis + 1, len(sizes))])
        if same_sizes(tensor_of(rows).shape, sizes):
            return rows
        return outer.call(aten.slice_backward.default, rows, sizes, axis, found.start, found.stop, found.step)


# The gradient of a view, with that view and the scatter into it.
_SCATTERS: dict[Any, tuple[Any, Any]] = {
    aten.select_backward.default: (aten.select.int, aten.select_scatter.default),
    aten.slice_backward.default: (aten.slice.Tensor, aten.slice_scatter.default),
}
# Operators that may add to some elements of their first operand, and whether a call of each does.
_ADDING: dict[Any, Callable[[Node], bool]] = {
    aten.index_add.default: lambda node: True,
    aten.scatter_add.default: lambda node: True,
    aten.index_put.default: lambda node: node.args[3:] == (True,),
}


def _is_plain_sum(node: Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or not all(map(is_tensor, node.args)):
        return False
    return all(same_type(tensor_of(each), tensor_of(node)) for each in node.all_input_nodes)


def _is_zeros(node: Node) -> bool:
    return op_name(node) == "zeros" or (op_name(node) == "full" and args_of(node)[1] == 0)
