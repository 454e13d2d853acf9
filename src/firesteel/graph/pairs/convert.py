"""Copies a graph, with two real nodes for each complex one that has a rule.

Inputs, outputs and the operands of regions become pairs, so kernels, writes to inputs and loops see no complex dtype.
Only what ATen computes, such as an FFT, is complex still. Its operands and results are views of pairs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.derivations import derive
from firesteel.graph.bodies import constants_of
from firesteel.graph.builder import GraphBuilder, input_stores, isolated, plain_modes
from firesteel.graph.geometry import is_contiguous, is_lazy, same_sizes, same_type
from firesteel.graph.nodes import format_graph, is_view, op_name
from firesteel.graph.pairs.formulas import Complex, Real, conjugate
from firesteel.graph.pairs.rules import RULES, is_complex, selected_part
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.ops.functional import updated, updates_between
from firesteel.runtime.ops.pairs import from_pairs, interleave, to_pairs
from firesteel.support.fx_nodes import (
    Body,
    args_of,
    bodies_of,
    nested_nodes,
    operand,
    outputs_of,
    placeholders,
    provenance_of,
    tensor_of,
    value_of,
)
from firesteel.support.source import SourceWriter, function, tuple_of
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.symbolic import statically_known_true
from firesteel.torch_api.tracing import graph_module

aten = torch.ops.aten
_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_BOUND_BY_MEMORY = "add", "clone", "mul", "neg", "sub"
_ALONG_ONE_AXIS = aten.select.int, aten.slice.Tensor


def compile_as_pairs(
    module: fx.GraphModule, is_lowered: Callable[[Any], bool], compile_real: Callable[[fx.GraphModule], Artifact]
) -> Artifact:
    """Compile any graph. If it has complex tensors, its artifact takes and gives them as the graph does."""
    values = list(leaves([value_of(node) for node in nested_nodes(module.graph)]))
    dtypes = {each.dtype for each in leaves(values, Tensor)}
    if dtypes.isdisjoint(_PARTS) or torch.complex32 in dtypes or not _may_gain(module.graph):
        return compile_real(module)
    fakes = Fakes(values)
    with isolated(fakes), plain_modes():
        conversion = Conversion(module, fakes, is_lowered, {}, is_body=False)
        converted = conversion.run()
    log("post_grad_graphs", lambda: format_graph(converted.graph, "with_pairs"))

    writer = SourceWriter()

    def adapted(adapter: Callable[..., Tensor], name: str, node: Any) -> str:
        is_paired = is_complex(node) and node not in conversion.left_whole
        return f"{writer.format(adapter)}({name}, {tensor_of(node).is_conj()})" if is_paired else name

    inputs = {f"x{at}": node for at, node in enumerate(placeholders(module.graph))}
    arguments = [adapted(to_pairs, *each) for each in inputs.items()]
    results = [adapted(from_pairs, f"r[{at}]", node) for at, node in enumerate(outputs_of(module.graph))]
    text = function("run", inputs, [f"r = with_pairs({', '.join(arguments)})", f"return {tuple_of(results)}"])
    return Artifact(writer.header() + text, parts={"with_pairs": compile_real(converted)})


def _may_gain(graph: fx.Graph) -> bool:
    """Views of pairs cost more than they save if no rule applies, or if there is one cheap pass and nothing to fuse."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if len(calls) == 1 and op_name(call := calls[0]) in _BOUND_BY_MEMORY and is_complex(call):
        tensors = list(leaves([value_of(each) for each in call.all_input_nodes], Tensor))
        is_plain = lambda each: same_type(each, tensor_of(call)) and is_contiguous(each) and not is_lazy(each)
        return not all(map(is_plain, tensors))
    return bool(input_stores(graph)) or any(node.target in RULES or bodies_of(node) for node in calls)


class Conversion:
    """A complex node of the old graph gets up to three forms in the new one, each when it is first asked for.

    Those are its parts, its pairs, and the complex tensor itself. The first two are what lies in memory: they are not
    conjugated just because the fake is.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        fakes: Fakes,
        is_lowered: Callable[[Any], bool],
        bodies: dict[Body, Body],
        *,
        is_body: bool,
    ) -> None:
        self.module, self.is_lowered, self._bodies = module, is_lowered, bodies
        self._is_body = is_body  # whose edges hold values. Those of a whole graph hold memory, beside a flag
        self.builder = GraphBuilder(fx.Graph(), fakes, {})
        self._nodes: dict[Node, Node] = {}  # those that keep their dtype
        self._parts: dict[Node, Complex] = {}
        self._pairs: dict[Node, Node] = {}
        self._from_aten: set[Node] = set()  # the complex ones that no rule took
        self._updates: set[Node] = set()  # the chains of writes to a part of a complex input
        self.left_whole: set[Node] = set()  # the inputs that ATen writes, with their chains, and some outputs
        for store in input_stores(module.graph):
            if is_complex(given := operand(store)) and (chain := _chain(given, operand(store, 1))):
                is_simple = all(map(_writes_a_box, chain)) and not tensor_of(given).is_conj()
                (self._updates if is_simple else self.left_whole).update([given, *chain, store])

    def run(self) -> fx.GraphModule:
        *nodes, output = self.module.graph.nodes
        stores = input_stores(self.module.graph)
        for node in nodes:
            if node not in stores:
                self._convert(node)
        self.builder.provenance = provenance_of(output)
        results = map_arg(outputs_of(self.module.graph), self._operand if self._is_body else self._output)
        operands = [self._stored(each) for each in stores]  # ahead of all stores, which come last
        for store, args in zip(stores, operands):
            self._copy(store, args, {}, value_of(args[0]))
        self.builder.graph.output(results)
        return graph_module(self.builder.graph, self.builder.constants)

    def _convert(self, node: Node) -> None:
        self.builder.provenance = provenance_of(node)
        if node.op != "call_function":
            return self._bring_in(node)
        is_paired_item = node.target is operator.getitem and bodies_of(operand(node)) and is_complex(node)
        if bodies_of(node) or is_paired_item:
            args = map_leaves(self._body, map_arg(node.args, self._operand), Body)
            new = self._copy(node, args, node.kwargs, map_leaves(self._as_pairs, value_of(node), Tensor))
            if is_paired_item:
                return self._hold_values(node, new)
            self._nodes[node] = new
        elif node in self._updates:
            self._pairs[node] = self._updated(node)
        elif node.target is aten.sym_size.int and is_complex(operand(node)) and operand(node) not in self._nodes:
            self._nodes[node] = self._copy(node, (self.in_memory(operand(node)).re.node, node.args[1]), {})
        elif isinstance(result := selected_part(self, node) or self._by_rule(node), Complex):
            like = self.part_like(tensor_of(node))
            result = conjugate(result) if tensor_of(node).is_conj() != _views_conjugates(node) else result
            self._parts[node] = result.map(lambda part: Real(self.builder, self._shaped(part, like)))
        elif result is not None:
            self._nodes[node] = self._shaped(result, tensor_of(node))
        else:
            self._nodes[node] = self._copy(node, self.plain(node.args), self.plain(node.kwargs))
            self._from_aten.update([node] if is_complex(node) else [])

    def _by_rule(self, node: Node) -> Complex | Real | None:
        """Tensors that may be empty are left to ATen, as most lowerings would leave each part."""
        nodes = [node, *node.all_input_nodes]
        if node.target not in RULES or node in self.left_whole or not any(map(is_complex, nodes)):
            return None
        sizes = [size for each in leaves(list(map(value_of, nodes)), Tensor) for size in each.shape]
        return RULES[node.target](self, node) if all(statically_known_true(size >= 1) for size in sizes) else None

    def _bring_in(self, node: Node) -> None:
        is_paired = is_complex(node) and node not in self.left_whole
        value = self._as_pairs(tensor_of(node)) if is_paired else value_of(node)
        if node.op == "placeholder":
            new = self.builder.placeholder(node.name, value)
            new.meta.update(node.meta, val=value)
            if is_paired and self._is_body:
                return self._hold_values(node, new)
        else:
            constant = constants_of(self.module)[str(node.target)]
            with real_tensors():
                constant = derive(to_pairs, (constant, tensor_of(node).is_conj()), {}, value) if is_paired else constant
            new = self.builder.constant(constant, value)
        (self._pairs if is_paired else self._nodes)[node] = new

    def _copy(self, node: Node, args: Any, kwargs: Any, value: object = None) -> Node:
        new = self.builder.add(node.target, args, kwargs, value_of(node) if value is None else value)
        new.meta.update(node.meta, val=value_of(new))
        return new

    def _shaped(self, part: Real, like: Tensor) -> Node:
        """Broadcast a result, and give it eager's strides, which outputs and the operands of ATen follow."""
        node = part.node
        if not same_sizes(tensor_of(node).shape, like.shape):
            node = self.builder.call(aten.expand.default, node, like.shape)
        return node if tensor_of(node) is like else self.builder.add(aten.alias.default, (node,), {}, like)

    # The forms of a node

    def plain(self, arguments: Any) -> Any:
        """Replace nodes by those that have the same dtype in the new graph."""
        return map_arg(arguments, self._whole)

    def _whole(self, node: Node) -> Node:
        if node not in self._nodes:
            value = tensor_of(node)
            self._nodes[node] = self.builder.add(from_pairs, (self.pairs(node), value.is_conj()), {}, value)
        return self._nodes[node]

    def pairs(self, node: Node) -> Node:
        if node not in self._pairs:
            value = tensor_of(node)
            if node in self._parts:
                self._pairs[node] = self.interleaved(self._parts[node], value)
            elif is_view(node) or node.op == "placeholder":  # kernels take distinct buffers to lie apart
                copy = self.builder.call(aten.clone.default, self._nodes[node])
                self._pairs[node] = self._to_pairs(copy, value.is_conj())
            else:
                self._pairs[node] = self._to_pairs(self._nodes[node], value.is_conj())
        return self._pairs[node]

    def _to_pairs(self, whole: Node, is_conjugated: bool) -> Node:
        return self.builder.add(to_pairs, (whole, is_conjugated), {}, self.pairs_like(tensor_of(whole)))

    def in_memory(self, node: Node) -> Complex:
        if node not in self._parts:
            self._parts[node] = self.of_pairs(self.pairs(node))
        return self._parts[node]

    def complex(self, value: Any, dtype: torch.dtype) -> Complex:
        """Return the value of a tensor or a number, promoted to a complex dtype."""
        builder = self.builder
        if is_complex(value):
            parts = conjugate(self.in_memory(value)) if tensor_of(value).is_conj() else self.in_memory(value)
        elif isinstance(value, Node) and isinstance(value_of(value), Tensor):
            re = Real(builder, self._nodes[value]).to(_PARTS[dtype])
            parts = Complex(re, re.constant(0))
        else:
            is_node = isinstance(value, Node)  # a rule may pass one of the new graph
            halves = (self._nodes.get(value, value), 0) if is_node else (value.real, value.imag)
            scalar = functools.partial(builder.call, aten.scalar_tensor.default, dtype=torch.float64, device="cpu")
            parts = Complex(*(Real(builder, scalar(each)) for each in halves))
        return parts.map(lambda part: part.to(_PARTS[dtype]))

    def of_pairs(self, pairs: Node) -> Complex:
        return Complex(*(Real(self.builder, self.builder.call(aten.select.int, pairs, -1, at)) for at in (0, 1)))

    def interleaved(self, parts: Complex, like: Tensor) -> Node:
        return self.builder.add(interleave, (parts.re.node, parts.im.node), {}, self.pairs_like(like))

    # Fakes

    def part_like(self, value: Tensor) -> Tensor:
        return self._blank(value, value.shape, value.stride())

    def pairs_like(self, value: Tensor) -> Tensor:
        return self._blank(value, [*value.shape, 2], [*(2 * stride for stride in value.stride()), 1])

    def _as_pairs(self, value: Tensor) -> Tensor:
        return self.pairs_like(value) if value.is_complex() else value

    def _blank(self, like: Tensor, sizes: Sequence[Any], strides: Sequence[Any]) -> Tensor:
        options = {"dtype": _PARTS[like.dtype], "device": like.device}
        return self.builder.fakes.run(aten.empty_strided.default, (list(sizes), list(strides)), options)

    # Edges: outputs, regions, and writes to inputs

    def _output(self, node: Node) -> Node:
        """What ATen has made for this output alone goes out as it is. As a view of pairs it would be copied."""
        owner = node
        while is_view(owner) and owner in self._parts and len(owner.users) == 1:
            owner = operand(owner)
        if is_complex(node) and owner in self._from_aten and len(owner.users) == 1 and not is_view(owner):
            self.left_whole.add(node)
        return self.pairs(node) if is_complex(node) and node not in self.left_whole else self._whole(node)

    def _operand(self, node: Node) -> Node:
        return self.values_of(node) if is_complex(node) else self._nodes[node]

    def _hold_values(self, node: Node, pairs: Node) -> None:
        """The inverse of `values_of`."""
        if tensor_of(node).is_conj():
            self._parts[node] = conjugate(self.of_pairs(pairs))
        else:
            self._pairs[node] = pairs

    def _body(self, body: Body) -> Body:
        if body not in self._bodies:
            converted = Conversion(body.module, self.builder.fakes, self.is_lowered, self._bodies, is_body=True).run()
            self._bodies[body] = Body(converted, body.name)
        return self._bodies[body]

    def _stored(self, store: Node) -> tuple[Node, Node]:
        given, new = args_of(store)[:2]
        if store in self.left_whole or not is_complex(given):
            return self.plain((given, new))
        return self._pairs[given], self._pairs[new] if store in self._updates else self.values_of(new)

    def values_of(self, node: Node) -> Node:
        """Return pairs that hold a node's own values, even if it is lazily conjugated."""
        value = tensor_of(node)
        return self.interleaved(self.complex(node, value.dtype), value) if value.is_conj() else self.pairs(node)

    def _updated(self, node: Node) -> Node:
        whole, builder = self.pairs(operand(node)), self.builder
        if node.target is not updated:  # a copy between two writes
            return builder.add(node.target, (whole,), {}, self.pairs_like(tensor_of(node)))
        _, _, views, op, source = args_of(node)
        region, steps = whole, []
        for view, (axis, *rest) in self.plain(views):
            steps.append((view, (axis % (tensor_of(region).ndim - 1), *rest)))
            region = builder.call(view, region, *steps[-1][1])
        return self._copy(node, (whole, region, steps, op, self.values_of(source)), {}, value_of(whole))


def _views_conjugates(node: Node) -> bool:
    """Tell whether a rule's parts are the conjugates of the node's values. Its fake need not agree."""
    return is_view(node) and tensor_of(operand(node)).is_conj() != (node.target is aten._conj.default)


def _chain(given: Node, new: Node) -> list[Node]:
    """List the nodes from an input to its new value, if only a part of it is written."""
    chain = []
    while new is not given and updates_between(given, new):
        chain.append(new)
        new = operand(new)
    while chain and new is not given:  # copies ahead of the first write
        chain.append(new)
        new = operand(new)
    return chain


def _writes_a_box(node: Node) -> bool:
    if node.target is not updated:
        return True
    _, _, views, op, *_ = args_of(node)
    return op is aten.copy_.default and all(view in _ALONG_ONE_AXIS and settings for view, settings in views)
