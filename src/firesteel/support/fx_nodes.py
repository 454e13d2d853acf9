"""Typed access to FX nodes (what `node.meta` holds, operands and targets), and the one FX interpreter.

FX types an argument as a union of everything, and `meta` as a dict of anything. The operator's schema says which
member applies, so the narrowing is done here, once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeGuard, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from firesteel.support.lines import Stack

if TYPE_CHECKING:
    import sympy


class Provenance(TypedDict, total=False):
    """The part of `node.meta` that a replacement inherits from the node that it replaces."""

    stack: Stack  # the user's lines (public)
    backward: bool  # belongs to the backward pass
    recompute: int  # numbers, from 1, the `torch.utils.checkpoint` call that it is inside
    reentrant: bool  # that checkpoint is of the reentrant kind


class NodeMeta(Provenance, total=False):
    """All the keys of `node.meta`."""

    # In a captured graph
    example_value: Any  # the fake result
    weight: bool  # an input that freezing may treat as a constant

    # In both, under `quantize=`
    names: tuple[str, ...]  # of the parameter that an input is, or of those that a constant was made from

    # In an ATen graph
    val: Any  # the fake result: a tensor, a symbolic scalar, None, or a sequence of those (public)
    effect: bool  # must run exactly once, and in order with other effects
    symbol: sympy.Symbol  # the size symbol whose value this node defines
    layers: tuple[tuple[str, int], ...]  # the name and the width of each layer that a quantized product computes
    replaced_by: Node  # set on a node that a rewrite removed
    arguments: Arguments  # of a replacement, which a second derivative can still compute if a later pass drops it
    uncut: UncutCall  # of a backward call, whose own body has been through the joint passes


def meta(node: Node) -> NodeMeta:
    """Return `node.meta` itself, typed. Write through this."""
    return cast(NodeMeta, node.meta)


def value_of(node: Node) -> Any:
    """Return the fake result of a node of an ATen graph, or None if it is not known."""
    return node.meta.get("val")


def tensor_of(node: Node) -> Tensor:
    """Return the fake result of a node that is known to give one tensor."""
    return node.meta["val"]


def is_tensor(argument: object) -> TypeGuard[Node]:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def captured_value(node: Node) -> Any:
    """Return the fake result of a node of a captured graph, or None if it is not known."""
    return node.meta.get("example_value")


def stack_of(node: Node) -> Stack:
    return node.meta.get("stack", ())


def provenance_of(node: Node) -> Provenance:
    return cast(Provenance, {key: node.meta[key] for key in Provenance.__annotations__ if key in node.meta})


def has_effect(node: Node) -> bool:
    return node.meta.get("effect", False)


def is_backward(node: Node) -> bool:
    return node.meta.get("backward", False)


def checkpoint_of(node: Node) -> int | None:
    return node.meta.get("recompute")


def defines_symbol(node: Node) -> bool:
    return "symbol" in node.meta


def target_of(node: Node) -> Callable[..., Any]:
    assert not isinstance(node.target, str), node.format_node()
    return node.target


def operand(node: Node, position: int = 0) -> Node:
    """Return a positional argument that the schema says is a node, such as a tensor."""
    argument = node.args[position]
    assert isinstance(argument, Node), node.format_node()
    return argument


def args_of(node: Node) -> tuple[Any, ...]:
    """Return the positional arguments, for a caller that knows their types from the schema."""
    return node.args


def placeholders(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs_of(graph: Graph) -> Any:
    """Return what the graph returns: in a graph for a target, a flat tuple of nodes and constants."""
    return graph.output_node().args[0]


# Interpreting a graph


class Arguments(NamedTuple):
    """A snapshot of a node's arguments, which passes may later change or erase."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    operands: list[Node]

    @staticmethod
    def of(node: Node) -> Arguments:
        return Arguments(node.args, node.kwargs, node.all_input_nodes)


CallHook = Callable[[Node, tuple[Any, ...], Mapping[str, Any]], Any]  # (node, argument values) -> the node's value


def invoke(node: Node, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Do what a node says, on these values of its arguments."""
    if not isinstance(node.target, str):
        return node.target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    attribute = operator.attrgetter(node.target)(node.graph.owning_module)
    return attribute if node.op == "get_attr" else attribute(*args, **kwargs)


def call_as_eager(node: Node, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if node.target is torch.ops.aten.view.default:  # a kernel may have chosen other strides than its fake did
        return torch.reshape(*args)
    return invoke(node, args, kwargs)


def interpret(
    nodes: Sequence[Node],
    fetch: Callable[[Node], Any],
    call: CallHook = invoke,
    arguments: Callable[[Node], Arguments] = Arguments.of,
) -> Iterator[tuple[Node, Any]]:
    """Yield each node with the value that `call` gives it, in order, and hold no value past its last use.

    `fetch` is asked once for each operand that is not among `nodes`.
    """
    calls = {node: arguments(node) for node in nodes}
    last_use = {used: node for node in nodes for used in (node, *calls[node].operands)}
    values: dict[Node, Any] = {}
    for node, (args, kwargs, operands) in calls.items():
        values.update((each, fetch(each)) for each in operands if each not in values)
        values[node] = call(node, *map_arg((args, kwargs), values.__getitem__))
        yield node, values[node]
        for used in (node, *operands):
            if last_use[used] is node:
                del values[used]


def run_graph(graph: Graph, inputs: Sequence[Any], call: CallHook = invoke) -> Any:
    """Interpret a whole graph, and return its outputs. `call` sees each node but the placeholders and the output."""
    given = dict(zip(placeholders(graph), inputs, strict=True))
    body = [node for node in graph.nodes if node not in given and node.op != "output"]
    wanted = set(graph.output_node().all_input_nodes)
    values = given | {node: value for node, value in interpret(body, given.__getitem__, call) if node in wanted}
    return map_arg(outputs_of(graph), values.__getitem__)


# Nested graphs


class Body:
    """An ATen graph as an argument of a region. Nodes may share one, so a pass makes a new body and edits none."""

    def __init__(self, module: GraphModule, name: str = "body") -> None:
        self.module = module  # which holds the graph's constants
        self.name = name

    @property
    def graph(self) -> Graph:
        return self.module.graph

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(run_graph(self.graph, inputs, call_as_eager))

    def __repr__(self) -> str:
        return self.name


class UncutCall(NamedTuple):
    """A call of a body's joint graph as recorded. It runs the forward pass again, and gives the gradients."""

    body: Body
    operands: Sequence[Any]
    states: Mapping[torch.device, Any]  # of the random streams, ahead of the forward pass


def bodies_of(node: Node) -> list[Body]:
    """Return the bodies that a node of an ATen graph runs. It is a region if there are any."""
    return [each for each in node.args[:3] if type(each) is Body]


def nested_nodes(graph: Graph, seen: set[Body] | None = None) -> Iterator[Node]:
    """Yield the nodes of an ATen graph, and those of each body within it, once."""
    seen = set() if seen is None else seen
    for node in graph.nodes:
        yield node
        for body in bodies_of(node):
            if body not in seen:
                seen.add(body)
                yield from nested_nodes(body.graph, seen)
