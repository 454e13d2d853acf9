"""Plain text for a terminal: captured graphs and segments for the logs, and a journal for `explain`."""

from __future__ import annotations

import dis
import textwrap
from collections import Counter
from collections.abc import Sequence
from types import CodeType
from typing import TYPE_CHECKING

import torch

from firesteel.report.journal import Journal, LayerType
from firesteel.report.logs import without_controls
from firesteel.support.fx_nodes import captured_value, placeholders, stack_of
from firesteel.support.lines import line_of
from firesteel.torch_api.symbolic import SYMBOLIC, hint_of

if TYPE_CHECKING:
    from torch import fx

    from firesteel.runtime.cpu.timing import KernelTime


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def table(graph: fx.Graph) -> str:
    rows = [(node.op, node.name, _target(node), _operands(node), _place(node)) for node in graph.nodes]
    return columns([("kind", "name", "target", "operands", "line"), *rows])


def code(module: fx.GraphModule, name: str = "graph") -> str:
    """Print a graph as Python, with each value's type, and each user line ahead of the operations that it made.

    The bodies of its regions come first, each as a function in it.
    """
    lines = [
        f"def {name}(",
        *(f"    {node}: {_type_of(captured_value(node))}," for node in placeholders(module.graph)),
        "):",
    ]
    for inner, body in module.named_children():
        lines += (f"    {line}" for line in code(body, inner).splitlines())
    last = ""
    for node in module.graph.nodes:
        if node.op == "output":
            lines.append(f"    return {node.args[0]!r}")
        elif node.op.startswith("call"):
            if (place := _place(node)) and place != last:
                lines.append(f"    # {(last := place)}")
            if node.op == "call_method":
                call = f"{node.args[0]}.{node.target}({_operands(node, skip=1)})"
            else:
                call = f"{_target(node)}({_operands(node)})"
            lines.append(f"    {node}: {_type_of(captured_value(node))} = {call}")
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
    listing = dis.Bytecode(original).dis()
    place = f"{original.co_qualname} ({original.co_filename}:{original.co_firstlineno})"
    return f"The bytecode of {place}:\n{listing}\nThe segment that replaces it, up to its next exit:\n{source}"


def _type_of(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"({', '.join(map(_type_of, value))})" if isinstance(value, (tuple, list)) else str(value)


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
    return str(line_of(stack)) if (stack := stack_of(node)) else ""


# A journal

SLOWEST_SHOWN = 5


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:,.0f} {unit}" if seconds * scale >= 100 else f"{seconds * scale:.3g} {unit}"


def summary(name: str, journal: Journal, kernels: Sequence[KernelTime]) -> str:
    graphs = [
        f"{number}. {counted(graph.operations, 'operation')}" + "".join(f", from {line}" for line in graph.lines[:1])
        for number, graph in enumerate(journal.graphs, 1)
    ]
    breaks = [_with_count(str(found).removeprefix("Graph break: "), times) for found, times in journal.breaks.items()]
    recompiles = [
        _with_count(f"{recompile.function}, because this guard failed: {recompile.failed}", times)
        for recompile, times in Counter(journal.recompiles).items()
    ]
    if recompiles:
        recompiles.append(f"recompile_limit={journal.recompile_limit} would suffice.")
    left = Counter(map(str, journal.fallbacks.elements()))  # stacks that differ only inside torch read the same
    fallbacks = [_with_count(text.replace(" is left to ATen", "", 1), times) for text, times in left.most_common()]
    sections = {
        "Graphs": graphs,
        "Graph breaks": breaks,
        "Recompiles": recompiles,
        "Left to ATen": fallbacks,
        "Layers": layers(journal.layers),
        "Hints and warnings": journal.hints,
        "Slowest kernels": _slowest(kernels),
    }
    numbers = {"graph": journal.graphs, "graph break": journal.breaks, "recompile": journal.recompiles}
    totals = ", ".join(counted(len(items), noun) for noun, items in numbers.items())
    lines = [f"{name}: {totals}; compiled in {duration(journal.compile_seconds)}"]
    for title, items in sections.items():
        if items:
            lines += [
                "",
                title,
                *(without_controls(textwrap.indent(item, "    ").removeprefix("  ")) for item in items),
            ]
    return "\n".join(lines)


def layers(rows: Sequence[LayerType]) -> list[str]:
    heads = "layer", "weight", "type", "error", "why it is wider"
    return columns([heads, *(row.cells() for row in rows)]).splitlines() if rows else []


def _with_count(text: str, times: int) -> str:
    return f"({times:,} times) {text}" if times > 1 else text


def _slowest(kernels: Sequence[KernelTime]) -> list[str]:
    total = sum(kernel.seconds for kernel in kernels) or 1.0
    rows = []
    for kernel in sorted(kernels, key=lambda kernel: -kernel.seconds)[:SLOWEST_SHOWN]:
        line = next((str(line_of(stack)) for stack in kernel.stacks if stack), "")
        rows.append((duration(kernel.seconds), f"{kernel.seconds / total:.0%}", kernel.kind, line))
    return columns(rows).splitlines()
