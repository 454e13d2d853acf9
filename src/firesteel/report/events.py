"""The events that capture and dispatch report. Each goes to the counters, the logs and any open journal."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

from firesteel.errors import listeners, warn
from firesteel.report import listings, logs, progress
from firesteel.report.counters import count
from firesteel.report.journal import (
    AtenFallback,
    Break,
    Compilation,
    CompileContext,
    Graph,
    Journal,
    Recompile,
    compile_context,
    journals,
)
from firesteel.report.logs import log
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.lines import Stack, is_in_torch

if TYPE_CHECKING:
    from torch import fx

    from firesteel.runtime.dispatch import Site
    from firesteel.runtime.segment import Place, Segment

_frames: dict[tuple[Any, ...], int] = {}
_profiles: dict[str, Any] = {}  # by the path that each is written to


@contextlib.contextmanager
def recording(journal: Journal) -> Iterator[None]:
    """Add to `journal` what happens meanwhile, on any thread. Nothing is taken from the disk cache."""
    with logs.captured("perf_hints") as hints:
        journals.append(journal)
        listeners.append(hints)
        try:
            yield
        finally:
            journals.remove(journal)
            listeners[:] = [each for each in listeners if each is not hints]
            known = {*journal.hints, *map(str, journal.fallbacks)}
            journal.hints += [hint for hint in dict.fromkeys(hints) if hint not in known]


@contextlib.contextmanager
def compiling(name: str, chain: Sequence[Place], version: int) -> Iterator[None]:
    """Enclose the compiling or loading of one segment, which starts at `chain` and follows `version` others there."""
    start = time.perf_counter()
    is_outermost = compile_context.get() is None
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(within(CompileContext(name, _frame_of(name, chain), version)))
        if is_outermost:
            stack.enter_context(progress.shown(context))
            stack.enter_context(_profiled())
        yield
    for journal in journals:
        journal.compilations.append(Compilation(name, context.frame, version, start, time.perf_counter() - start))


@contextlib.contextmanager
def within(context: CompileContext) -> Iterator[CompileContext]:
    token = compile_context.set(context)
    try:
        yield context
    finally:
        compile_context.reset(token)


def _frame_of(name: str, chain: Sequence[Place]) -> int:
    key = (name, *((place.code.co_filename, place.code.co_firstlineno, place.index) for place in chain))
    return _frames.setdefault(key, len(_frames))


@contextlib.contextmanager
def _profiled() -> Iterator[None]:
    """Profile the block if FIRESTEEL_PROFILE names a file, which then holds all compilations so far."""
    if not (path := os.environ.get("FIRESTEEL_PROFILE")):
        yield
        return
    import cProfile

    profile = _profiles.setdefault(path, cProfile.Profile())
    with suppress(ValueError):  # the program is under a profiler already
        profile.enable()
    try:
        yield
    finally:
        profile.disable()
        try:
            profile.dump_stats(path)
        except synchronous(OSError) as error:
            warn(f"FIRESTEEL_PROFILE names {path!r}, which cannot be written: {error.strerror}")


def graph_captured(module: fx.GraphModule) -> None:
    count("graphs")
    log("graph", lambda: listings.table(module.graph))
    log("graph_code", lambda: listings.code(module))
    log("graph_sizes", lambda: listings.sizes(module.graph))
    if logs.enabled("sym_node") and (arithmetic := listings.symbolic_numbers(module.graph)):
        log("sym_node", lambda: arithmetic)
    if journals:
        calls = [node for node in module.graph.nodes if node.op.startswith("call")]
        lines = tuple(
            dict.fromkeys(line for node in calls for line in node.meta.get("stack", ()) if not is_in_torch(line.file))
        )
        graph = Graph(
            context.function if (context := compile_context.get()) else "", len(calls), listings.code(module), lines
        )
        for journal in journals:
            journal.graphs.append(graph)


def segment_made(segment: Segment, original: CodeType | None, writes: Iterable[str]) -> None:
    """Report a new segment, the user's code in which it starts, and the statements that it replays."""
    count("segments")
    log("guards", lambda: segment.guards.listing(verbose=False))
    log("verbose_guards", lambda: segment.guards.listing(verbose=True))
    log("bytecode", lambda: listings.replacement(original, segment.source))
    if logs.enabled("side_effects") and (text := "\n".join(writes)):
        log("side_effects", lambda: f"Replayed after the graph:\n{text}")


def break_found(found: Break) -> None:
    """Report a graph break, once for each compiled function."""
    count("graph_breaks")
    log("graph_breaks", lambda: str(found))
    for journal in journals:
        journal.breaks[found] += 0


def break_taken(taken: Break) -> None:
    """Report that a call passed through a break. The caller tests `journals` first, to keep calls cheap."""
    for journal in journals:
        journal.breaks[taken] += 1


def recompiling(name: str, misses: Sequence[tuple[Segment, int]], inputs: tuple[Any, ...], site: Site) -> None:
    """Report a recompile. `misses` are the variants that were tried, newest first, each with its failed guard."""
    count("recompiles")
    if not (journals or logs.enabled("recompiles") or logs.enabled("recompiles_verbose")):
        return
    failures = [segment.guards.failure(line, segment.namespace, inputs) for segment, line in misses]
    if not failures:
        return
    # The variant that passed the most guards differs least from this call.
    nearest = failures[max(range(len(misses)), key=lambda age: misses[age][1])]
    each = "".join(f"\nVariant {len(failures) - 1 - age}: {failed}" for age, failed in enumerate(failures))
    with within(CompileContext(name, _frame_of(name, site.chain), site.compiled)):
        log("recompiles", lambda: f"Recompiling {name}, because this guard failed: {nearest}")
        log("recompiles_verbose", lambda: f"Recompiling {name}, because a guard failed in each variant.{each}")
    for journal in journals:
        journal.recompiles.append(Recompile(name, nearest))


def left_to_aten(operator: str, reason: str, stack: Stack) -> None:
    count("aten_fallbacks")
    fallback = AtenFallback(operator, reason, stack)
    log("perf_hints", lambda: str(fallback))
    for journal in journals:
        journal.fallbacks[fallback] += 1


def clear() -> None:
    _frames.clear()
