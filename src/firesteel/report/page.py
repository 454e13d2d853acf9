"""A journal as one HTML page, with no script and no outside resource. The template escapes every text."""

from __future__ import annotations

import bisect
import html
import itertools
import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from firesteel.report import listings
from firesteel.report.journal import Compilation, Journal, Span
from firesteel.support.lines import Stack, UserLine, format_stack, is_in_torch, line_of

if TYPE_CHECKING:
    from firesteel.runtime.cpu.timing import KernelTime

CONTEXT = 2  # lines shown around each marked one
MOST_KERNELS, MOST_COMPILATIONS = 200, 200
COLOURS = 8  # in the style sheet


@dataclass
class SourceRow:
    number: int
    text: str
    state: str = ""  # "traced", "graph", "recompile" or "break": the last of these that applies
    seconds: float = 0.0  # in the kernels that this line led to
    notes: list[tuple[str, str]] = field(default_factory=list)  # each with its kind
    after_gap: bool = False


class SourceFile(NamedTuple):
    path: str
    rows: list[SourceRow]
    is_open: bool  # a library's file starts folded, unless something in it needs attention


class TimelineBar(NamedTuple):
    phase: str
    seconds: float
    left: float  # fractions of the longest compilation
    width: float
    depth: int


class KernelRow(NamedTuple):
    time: KernelTime
    share: float
    lines: list[UserLine]
    rate: str
    of_limit: float | None


def render(name: str, journal: Journal, kernels: Sequence[KernelTime], limits: tuple[float, float] | None) -> str:
    """Render the page. `limits` are the machine's operations and bytes a second."""
    loader = jinja2.FileSystemLoader(os.path.dirname(__file__))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(
        duration=listings.duration, counted=listings.counted, stack=format_stack, basename=os.path.basename
    )
    files = _files(journal, kernels)
    anchors = {(file.path, row.number): f"f{at}-{row.number}" for at, file in enumerate(files) for row in file.rows}
    total = sum(kernel.seconds for kernel in kernels)
    slowest = sorted(kernels, key=lambda kernel: -kernel.seconds)[:MOST_KERNELS]
    phases = list(dict.fromkeys(span.phase for span in sorted(journal.spans, key=lambda span: span.start)))
    return environment.get_template("page.html").render(
        name=name,
        line_of=line_of,
        journal=journal,
        recompiles=Counter(journal.recompiles),
        files=files,
        anchors=anchors,
        timeline=_timeline(journal),
        colours={phase: at % COLOURS for at, phase in enumerate(phases)},
        kernels=[_kernel(kernel, total, limits) for kernel in slowest],
        kernel_count=len(kernels),
        kernel_seconds=total,
        limits=limits,
    )


def framed(page: str) -> str:
    """Wrap a page in an iframe, so that a notebook's styles and ours do not mix."""
    style = "width:100%;height:36em;border:1px solid #8884;resize:vertical"
    return f'<iframe sandbox title="firesteel" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _files(journal: Journal, kernels: Sequence[KernelTime]) -> list[SourceFile]:
    marked: defaultdict[str, dict[int, SourceRow]] = defaultdict(dict)

    def row(file: str, number: int) -> SourceRow:
        return marked[file].setdefault(number, SourceRow(number, linecache.getline(file, number).rstrip()))

    def note(stack: Stack, kind: str, text: str) -> None:
        if stack:
            here = row(*line_of(stack)[:2])
            here.state = here.state if kind == "fallback" else kind
            here.notes += [(kind, text)] * ((kind, text) not in here.notes)

    for file, number in sorted(journal.traced):
        if not is_in_torch(file):
            row(file, number).state = "traced"
    for line in (line for graph in journal.graphs for line in graph.lines):
        row(*line[:2]).state = "graph"
    for kernel in kernels:
        for place in {line[:2] for stack in kernel.stacks for line in stack if not is_in_torch(line.file)}:
            row(*place).seconds += kernel.seconds
    for fallback in journal.fallbacks:
        note(fallback.stack, "fallback", f"{fallback.operator} is left to ATen: {fallback.reason}")
    for _, failed in journal.recompiles:
        note(failed.stack, "recompile", f"Recompiled: {failed.change or failed.guard + ' no longer holds'}")
    for found in journal.breaks:
        note(found.stack, "break", f"Graph break: {found.reason}. {found.hint}")
    files = [_file(path, rows) for path, rows in marked.items() if linecache.getlines(path)]
    return sorted(files, key=lambda file: (not file.is_open, _is_library(file.path), file.path))


def _file(path: str, marked: dict[int, SourceRow]) -> SourceFile:
    source = linecache.getlines(path)
    near = {number + step for number in marked for step in range(-CONTEXT, CONTEXT + 1)}
    numbers = sorted(number for number in near if 1 <= number <= len(source))
    rows = [marked.get(number) or SourceRow(number, source[number - 1].rstrip()) for number in numbers]
    for before, after in itertools.pairwise(rows):
        after.after_gap = after.number > before.number + 1
    return SourceFile(path, rows, not _is_library(path) or any(row.state in ("break", "recompile") for row in rows))


def _is_library(path: str) -> bool:
    return "-packages" in path or path.startswith(os.path.dirname(os.__file__))


def _timeline(journal: Journal) -> list[tuple[Compilation, list[TimelineBar]]]:
    """Lay out each compilation's phases. A later one, such as verification, goes at the end of the one before."""
    compilations = sorted(journal.compilations, key=lambda each: each.start)
    starts = [each.start for each in compilations]
    ends = [each.seconds for each in compilations]
    rows: list[list[Span]] = [[] for _ in compilations]
    for span in journal.spans:
        if (at := bisect.bisect(starts, span.start) - 1) < 0:
            continue
        if span.start - starts[at] < compilations[at].seconds:
            rows[at].append(span._replace(start=span.start - starts[at]))
        elif not span.depth:
            rows[at].append(span._replace(start=ends[at]))
            ends[at] += span.seconds
    longest = max(ends[:MOST_COMPILATIONS], default=0) or 1.0
    bar = lambda span: TimelineBar(span.phase, span.seconds, span.start / longest, span.seconds / longest, span.depth)
    return [(each, list(map(bar, row))) for each, row in zip(compilations[:MOST_COMPILATIONS], rows)]


def _kernel(time: KernelTime, total: float, limits: tuple[float, float] | None) -> KernelRow:
    """Rate a kernel against the limit that it comes nearer to: that of arithmetic, or that of memory."""
    lines = list(dict.fromkeys(line_of(stack) for stack in time.stacks if stack))
    rates = (time.flops / time.seconds, time.bytes / time.seconds) if time.seconds else (0.0, 0.0)
    fractions = [rate / limit for rate, limit in zip(rates, limits)] if limits else None
    by_memory = fractions[1] > fractions[0] if fractions else time.kind == "loops"
    rate = f"{rates[by_memory] / 1e9:,.1f} {'GB/s' if by_memory else 'GFLOP/s'}"
    return KernelRow(time, time.seconds / (total or 1), lines, rate, fractions[by_memory] if fractions else None)
