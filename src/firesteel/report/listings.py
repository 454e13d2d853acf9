"""The captured graph and the segment around it, as text for the logs."""

from __future__ import annotations

import dis
import io
from collections.abc import Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch

from firesteel.support.fx_nodes import captured_value
from firesteel.support.lines import line_of
from firesteel.torch_api.symbolic import SYMBOLIC, hint_of

if TYPE_CHECKING:
    from torch import fx


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def table(graph: fx.Graph) -> str:
    rows = [(node.op, node.name, _target(node), _operands(node), _place(node)) for node in graph.nodes]
    return columns([("kind", "name", "target", "operands", "line"), *rows])


def code(module: fx.GraphModule) -> str:
    """Print a graph as Python, with each value's type, and each user line ahead of the operations that it made."""
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    lines = ["def graph(", *(f"    {node}: {_type_of(node)}," for node in inputs), "):"]
    last = ""
    for node in module.graph.nodes:
        if node.op == "output":
            lines.append(f"    return {node.args[0]!r}")
        elif node.op != "placeholder":
            if (place := _place(node)) and place != last:
                lines.append(f"    # {(last := place)}")
            if node.op == "call_method":
                call = f"{node.args[0]}.{node.target}({_operands(node, skip=1)})"
            else:
                call = f"{_target(node)}({_operands(node)})"
            lines.append(f"    {node}: {_type_of(node)} = {call}")
    return "\n".join(lines)


def sizes(graph: fx.Graph) -> str:
    rows = []
    for node in graph.nodes:
        if isinstance(value := captured_value(node), torch.Tensor):
            now = tuple(size if isinstance(size, int) else hint_of(size) for size in value.shape)
            is_static = all(isinstance(size, int) for size in value.shape)
            rows.append((f"{node}:", str(tuple(value.shape)), "" if is_static else f"now {now}"))
    return columns(rows)


def symbolic_numbers(graph: fx.Graph) -> str:
    rows = []
    for node in graph.nodes:
        if isinstance(value := captured_value(node), SYMBOLIC):
            origin = "an input" if node.op == "placeholder" else f"{_target(node)}({_operands(node)})"
            rows.append((f"{node} = {origin}", f"-> {value}", f"# {_place(node)}" if _place(node) else ""))
    return columns(rows)


def replacement(original: CodeType | None, source: str) -> str:
    if original is None:
        return f"The segment:\n{source}"
    listing = io.StringIO()
    dis.dis(original, file=listing, depth=0)
    place = f"{original.co_qualname} ({original.co_filename}:{original.co_firstlineno})"
    return (
        f"The bytecode of {place}:\n{listing.getvalue()}\nThe segment that replaces it, up to its next exit:\n{source}"
    )


def _type_of(node: fx.Node) -> str:
    def describe(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        return f"({', '.join(map(describe, value))})" if isinstance(value, (tuple, list)) else str(value)

    return describe(captured_value(node))


def _target(node: fx.Node) -> str:
    if node.op != "call_function":
        return str(node.target) if node.op.startswith("call") else ""
    name = getattr(node.target, "__name__", str(node.target))
    for home in (torch, torch.nn.functional):
        if vars(home).get(name) is node.target:
            return f"{home.__name__}.{name}"
    return f"{(getattr(node.target, '__module__', None) or 'torch').removeprefix('_')}.{name}"


def _operands(node: fx.Node, skip: int = 0) -> str:
    return ", ".join([*map(repr, node.args[skip:]), *(f"{name}={value!r}" for name, value in node.kwargs.items())])


def _place(node: fx.Node) -> str:
    stack = node.meta.get("stack")
    return str(line_of(stack)) if stack else ""
