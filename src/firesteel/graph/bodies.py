"""Builds and edits the bodies of regions in an ATen graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.graph.builder import GraphBuilder, ancestors, extract
from firesteel.graph.geometry import Size, contiguous_strides, dense_order, same_strides, size_hint
from firesteel.graph.nodes import can_fail
from firesteel.runtime.ops.higher_order import loop
from firesteel.support.fx_nodes import (
    Body,
    args_of,
    bodies_of,
    defines_symbol,
    has_effect,
    is_backward,
    is_tensor,
    meta,
    operand,
    outputs_of,
    placeholders,
    provenance_of,
    stack_of,
    tensor_of,
    value_of,
)
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.symbolic import depends_on_data, expression, free_symbols, statically_known_true

aten = torch.ops.aten


def must_run(node: Node) -> bool:
    """Tell whether a node stays even if nothing reads it."""
    if node.op != "call_function":
        return False
    return has_effect(node) or (not is_backward(node) and (defines_symbol(node) or can_fail(node)))


def needed_for(graph: fx.Graph, roots: Iterable[Node], given: Iterable[Node] = ()) -> list[Node]:
    """Return the calls and constants that `roots` need, in the graph's order."""
    found = set(ancestors(roots, given))
    return [node for node in graph.nodes if node in found and node.op != "placeholder"]


def constants_of(module: fx.GraphModule) -> dict[str, Any]:
    targets = [str(node.target) for node in module.graph.find_nodes(op="get_attr")]
    return {target: operator.attrgetter(target)(module) for target in targets}


def copy_nodes(
    builder: GraphBuilder,
    nodes: Iterable[Node],
    copies: dict[Node, Any],
    constants: Mapping[str, Tensor],
    *,
    is_moved: bool = False,
) -> None:
    """Add copies of another graph's nodes, and note each in `copies`, which has those of their other operands.

    A node that `is_moved` keeps only its user lines: it then belongs to the pass and checkpoint of its new place.
    """
    provenance = builder.provenance
    for node in nodes:
        builder.provenance = provenance | {"stack": stack_of(node)} if is_moved else provenance_of(node)
        if node.op == "placeholder":
            copies[node] = builder.placeholder(node.name, value_of(node))
        elif node.op == "get_attr":
            copies[node] = builder.constant(constants[str(node.target)], value_of(node))
        else:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = builder.add(node.target, args, kwargs, value_of(node))
            if has_effect(node):
                meta(copies[node])["effect"] = True
    builder.provenance = provenance


def opened(body: Body, fakes: Fakes) -> tuple[GraphBuilder, list[Node], list[Node]]:
    """Return a copy of a body to edit, with its inputs and its results. The copies that keep results apart are gone."""
    builder, copies = GraphBuilder(fx.Graph(), fakes, {}), dict[Node, Node]()
    copy_nodes(builder, list(body.graph.nodes)[:-1], copies, constants_of(body.module))

    def original(node: Node) -> Node:
        is_copy = node.target is aten.clone.default and same_strides(tensor_of(node), tensor_of(operand(node)))
        return operand(node) if is_copy else node

    return builder, placeholders(builder.graph), [original(copies[node]) for node in outputs_of(body.graph)]


def closed(
    builder: GraphBuilder,
    name: str,
    inputs: Sequence[Node],
    results: Sequence[Node],
    is_kept: Callable[[Node], bool] = must_run,
) -> Body:
    """Return the body that computes `results`, along with whatever else of the builder's graph must run."""
    nodes = needed_for(builder.graph, [*results, *filter(is_kept, builder.graph.nodes)])
    return Body(extract(builder, inputs, nodes, list(results), {}), name)


def set_region(node: Node, args: Sequence[Any], values: Iterable[Tensor]) -> None:
    node.args = tuple(args)
    effect = any(has_effect(each) for body in bodies_of(node) for each in body.graph.nodes)
    meta(node).update({"val": tuple(values), "effect": effect})


def add_region(builder: GraphBuilder, region: Any, args: Sequence[Any], values: Iterable[Tensor]) -> Node:
    node = builder.add(region, args, {}, None)
    set_region(node, node.args, map(builder.fakes.like, values))
    return node


# Layouts


def blank(fakes: Fakes, like: Tensor, sizes: Sequence[Size], order: Sequence[int] | None = None) -> Tensor:
    """Make a dense fake with the dtype and device of another."""
    geometry = list(sizes), contiguous_strides(sizes, order)
    return fakes.run(aten.empty_strided.default, geometry, {"dtype": like.dtype, "device": like.device})


def dense_like(fakes: Fakes, tensor: Tensor) -> Tensor:
    return blank(fakes, tensor, tensor.shape, dense_order(tensor))


def stack_like(fakes: Fakes, count: Size, row: Tensor) -> Tensor:
    return blank(fakes, row, [count, *row.shape])


def filled(builder: GraphBuilder, like: Tensor, value: float) -> Node:
    return builder.call(aten.full.default, list(like.shape), value, dtype=like.dtype, device=like.device)


# Loops


class Sweep(NamedTuple):
    """The positions along an axis that an affine function of a loop's index takes: a slice, perhaps from its end."""

    start: Size
    stop: Size
    step: int
    is_reversed: bool


def sweep(outer: GraphBuilder, position: Any, index: Any, count: Size, size: Size) -> Sweep | None:
    """Return what `position` sweeps over the whole loop, if it is affine and sure to be in range."""
    if not isinstance(position, torch.SymInt) or not isinstance(index, torch.SymInt):
        return None
    formula, symbol = expression(position).expand(), expression(index)
    if not symbol.is_Symbol or not statically_known_true(count >= 1):
        return None
    step, origin = formula.coeff(symbol), formula.subs(symbol, 0)
    if not step.is_Integer or step == 0 or formula != origin + step * symbol:
        return None
    if (abs(step) > 1 and type(count) is not int) or not origin.free_symbols <= outer.symbols.keys():
        return None
    # Guards cover any position but one that depends on data.
    if depends_on_data(position) and not all(map(statically_known_true, (position >= 0, position < size))):
        return None
    first = int(origin) if origin.is_Integer else outer.fakes.scalar(origin)
    first = first + size if not depends_on_data(position) and size_hint(first) < 0 else first
    last = first + int(step) * (count - 1)
    return Sweep(first, last + 1, int(step), False) if step > 0 else Sweep(last, first + 1, -int(step), True)


class LoopEditor:
    """A loop that is being built. Its node is in the outer graph from the start, so that its results can be used.

    Nodes that are added to the outer graph meanwhile go after it. `close` moves those ahead that it turns out to read.
    """

    def __init__(self, outer: GraphBuilder, name: str, count: Any, reverse: bool, inner: GraphBuilder, index: Node):
        self.outer, self.inner = outer, inner
        self.name, self.reverse, self.index = name, reverse, index
        self._count = count
        self.count: Size = value_of(count) if isinstance(count, Node) else count
        self.node = outer.add(loop, (), {}, ())
        # All by nodes of the body:
        self.initial: dict[Node, Node] = {}  # of each carried placeholder, outside
        self.following: dict[Node, Node] = {}  # and in the body, for the next iteration
        self.invariants: dict[Node, Any] = {}
        self.finals: dict[Node, Node] = {}  # the results that have been asked for
        self.stacks: dict[Node, Node] = {}
        self.moved: set[Node] = set()  # these run outside, and so need not run here even if they can fail

    @staticmethod
    def of(outer: GraphBuilder, node: Node) -> tuple[LoopEditor, list[Node]]:
        """Start from a copy of a loop. Also return, for each of its results, the carried placeholder or the row."""
        body, count, carried, invariants, *reverse = args_of(node)
        inner, (index, *inputs), results = opened(body, outer.fakes)
        editor = LoopEditor(outer, body.name, count, any(reverse), inner, index)
        editor.initial = dict(zip(inputs, carried))
        editor.following = dict(zip(inputs, results[: len(carried)]))
        editor.invariants = dict(zip(inputs[len(carried) :], invariants, strict=True))
        return editor, [*editor.initial, *results[len(carried) :]]

    def carry(self, initial: Node) -> Node:
        """Add a carried value, and return its placeholder. Its next value goes into `following`."""
        like = dense_like(self.outer.fakes, tensor_of(initial))
        placeholder = self.inner.placeholder("carried", like)
        self.initial[placeholder] = self.outer.fit(initial, like)
        return placeholder

    def invariant(self, node: Node) -> Node:
        """Return the body's placeholder for a tensor from outside."""
        placeholder = next((each for each, given in self.invariants.items() if given is node), None)
        if placeholder is None:
            placeholder = self.inner.placeholder("invariant", self.outer.fakes.like(tensor_of(node)))
            self.invariants[placeholder] = node
        return placeholder

    def row(self, stack: Node) -> Node:
        """Return, in the body, this iteration's row of a tensor from outside."""
        fakes, whole = self.outer.fakes, tensor_of(stack)
        if type(value_of(self.index)) is int and type(self.count) is not int:  # nothing has read it so far
            self.index = self.inner.placeholder("index", fakes.loop_index(self.count))
        value = fakes.run(aten.select.int, (whole, 0, 0), {})  # with no symbol in its offset, it is quick to infer from
        return self.inner.add(aten.select.int, (self.invariant(stack), 0, self.index), {}, value)

    def final(self, placeholder: Node) -> Node:
        """Return, outside, the last value of a carried one."""
        if placeholder not in self.finals:
            self.finals[placeholder] = self._result(self.outer.fakes.like(tensor_of(placeholder)))
        return self.finals[placeholder]

    def stack(self, node: Node) -> Node:
        """Return, outside, the values of a node in all iterations."""
        if node not in self.stacks:
            self.stacks[node] = self._result(stack_like(self.outer.fakes, self.count, tensor_of(node)))
        return self.stacks[node]

    def _result(self, value: Tensor) -> Node:
        return self.outer.add(operator.getitem, (self.node, 0), {}, value)

    def replace(self, old: Node, new: Node) -> None:
        """Put one node of the body in the place of another."""
        old.replace_all_uses_with(new)
        self.following = {each: new if node is old else node for each, node in self.following.items()}

    def close(self, wanted: Collection[Node] = ()) -> None:
        """Finish the node, with only what its results that are used or `wanted` need."""
        inner, outer = self.inner, self.outer
        for asked in (self.finals, self.stacks):
            for key in [key for key, item in asked.items() if not item.users and item not in wanted]:
                outer.graph.erase_node(asked.pop(key))
        is_kept = lambda node: node not in self.moved and must_run(node)
        live = set(ancestors([*self.finals, *self.stacks, *filter(is_kept, inner.graph.nodes)]))
        while missing := [new for each, new in self.following.items() if each in live and new not in live]:
            live.update(ancestors(missing, live))
        carried = [each for each in self.initial if each in live]
        invariants = [each for each in self.invariants if each in live or not is_tensor(each)]
        results = [inner.fit(self.following[each], tensor_of(each)) for each in carried]
        results += map(inner.contiguous, self.stacks)
        body = closed(inner, self.name, [self.index, *carried, *invariants], results, is_kept)
        operands = [self.initial[each] for each in carried], [self.invariants[each] for each in invariants]
        items = [*map(self.finals.get, carried), *self.stacks.values()]
        values = [*(outer.fakes.like(tensor_of(each)) for each in carried), *map(tensor_of, self.stacks.values())]
        set_region(self.node, (body, self._count, *operands, self.reverse), values)
        for position, item in enumerate(items):
            if item is not None:
                item.args = self.node, position
        later = lambda node: [each for each in node.all_input_nodes if each > self.node]
        for node in ancestors([self.node], operands=later)[:-1]:
            self.node.prepend(node)


def has_own_sizes(outer: GraphBuilder, tensor: Tensor) -> bool:
    """Tell whether the sizes of a body's tensor may differ from one run of the body to the next."""
    return not free_symbols((*tensor.shape, *tensor.stride())) <= outer.symbols.keys()
