"""A journal as plain text, for a terminal."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from firesteel.report.journal import Journal
from firesteel.report.listings import columns
from firesteel.report.logs import without_controls
from firesteel.support.lines import line_of

if TYPE_CHECKING:
    from firesteel.runtime.cpu.timing import KernelTime

SLOWEST_SHOWN = 5


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:,.0f} {unit}" if seconds * scale >= 100 else f"{seconds * scale:.3g} {unit}"


def headline(journal: Journal) -> str:
    numbers = {"graph": journal.graphs, "graph break": journal.breaks, "recompile": journal.recompiles}
    seconds = sum(compilation.seconds for compilation in journal.compilations)
    return f"{', '.join(counted(len(items), noun) for noun, items in numbers.items())}; compiled in {duration(seconds)}"


def text(name: str, journal: Journal, kernels: Sequence[KernelTime]) -> str:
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
        "Hints and warnings": journal.hints,
        "Slowest kernels": _slowest(kernels),
    }
    return "\n\n".join([f"{name}: {headline(journal)}", *(_section(*each) for each in sections.items() if each[1])])


def _with_count(text: str, times: int) -> str:
    return f"({times:,} times) {text}" if times > 1 else text


def _section(title: str, items: Iterable[str]) -> str:
    body = "\n".join(textwrap.indent(item, "    ").removeprefix("  ") for item in items)
    return f"{title}\n{without_controls(body)}"


def _slowest(kernels: Sequence[KernelTime]) -> list[str]:
    total = sum(kernel.seconds for kernel in kernels) or 1.0
    rows = [
        (duration(kernel.seconds), f"{kernel.seconds / total:.0%}", kernel.kind, _last_line(kernel))
        for kernel in sorted(kernels, key=lambda kernel: -kernel.seconds)[:SLOWEST_SHOWN]
    ]
    return columns(rows).splitlines()


def _last_line(kernel: KernelTime) -> str:
    return next((str(line_of(stack)) for stack in kernel.stacks if stack), "")
