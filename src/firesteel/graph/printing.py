"""Prints an ATen graph as the Python that it stands for, with each value's type and user line."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from firesteel.graph.geometry import is_contiguous
from firesteel.support.fx_nodes import value_of
from firesteel.torch_api.operators import Operator


def format_graph(graph: fx.Graph, name: str = "graph") -> str:
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    lines = [f"def {name}(", *(f"    {node}: {format_type(value_of(node))}," for node in inputs), "):"]
    for node in graph.nodes:
        if node.op == "output":
            lines.append(f"    return {node.args[0]!r}")
        elif node.op != "placeholder":
            stack = node.meta.get("stack")
            lines.append(f"    {format_node(node)}" + (f"  # {stack[-1]}" if stack else ""))
    return "\n".join(lines)


def format_node(node: fx.Node) -> str:
    text = str(node.target)
    if node.op == "call_function":
        target = node.target if isinstance(node.target, Operator) else getattr(node.target, "__name__", node.target)
        operands = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
        text = f"{str(target).removesuffix('.default')}({', '.join(operands)})"
    return f"{node}: {format_type(value_of(node))} = {text}"


def format_type(value: Any) -> str:
    """`float32[2, 3]`, with the strides after it if they are not the usual ones."""
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(format_type, value))})"
    if not isinstance(value, Tensor):
        return str(value)
    text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    text += "" if is_contiguous(value) else str(list(value.stride()))
    return text if value.device.type == "cpu" else f"{text} on {value.device}"
