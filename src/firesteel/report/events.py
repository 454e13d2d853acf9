"""The events that capture and dispatch report. Each goes to the counters, the logs and any open journal."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import linecache
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, TextIO

from firesteel.errors import absent_caller, listeners, warn
from firesteel.process.shield import run_in_thread
from firesteel.report import listings, logs
from firesteel.report.counters import count
from firesteel.report.journal import (
    AtenFallback,
    Break,
    Compilation,
    CompileContext,
    Graph,
    Journal,
    LayerType,
    Recompile,
    compile_context,
    journals,
)
from firesteel.report.logs import log
from firesteel.support.fx_nodes import stack_of
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.lines import Stack, UserLine, is_in_torch, is_own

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
        if is_outermost and not absent_caller.get() and _is_ours_to_draw_on(sys.stderr):
            stack.enter_context(_progress_shown(context))
        if is_outermost and (path := os.environ.get("FIRESTEEL_PROFILE")):
            stack.enter_context(_profiled(path))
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
def _profiled(path: str) -> Iterator[None]:
    """Profile the block, and write the profile of all compilations so far."""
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
        calls = [node for each in module.modules() for node in each.graph.nodes if node.op.startswith("call")]
        lines = dict.fromkeys(line for node in calls for line in stack_of(node) if not is_in_torch(line.file))
        function = context.function if (context := compile_context.get()) else ""
        graph = Graph(function, len(calls), listings.code(module), tuple(lines))
        for journal in journals:
            journal.graphs.append(graph)


def segment_made(segment: Segment, original: CodeType | None, writes: Iterable[str]) -> None:
    """Report a new segment, the user's code in which it starts, and the statements that it replays."""
    count("segments")
    if segment.shares_graph:
        count("graphs_shared")
    log("guards", lambda: segment.guards.listing(verbose=False))
    log("verbose_guards", lambda: segment.guards.listing(verbose=True))
    log("bytecode", lambda: listings.replacement(original, segment.source))
    if logs.enabled("side_effects") and (text := "\n".join(writes)):
        log("side_effects", lambda: f"Replayed after the graph:\n{text}")


def too_small(*, has_graph: bool) -> None:
    """Report that the call which is being compiled does too little to pay for its guards."""
    context = compile_context.get()
    work = "too few operations to pay for an autograd node" if has_graph else "no tensor operations"
    name = context.function if context else "A call"
    log("perf_hints", lambda: f"{name} gains little or nothing, since it has {work}. Compile the code around it.")


def break_found(found: Break) -> None:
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
    # The variant that passed the most guards differs least from this call.
    nearest = failures[max(range(len(misses)), key=lambda age: misses[age][1])]
    each = "".join(f"\nVariant {len(failures) - 1 - age}: {failed}" for age, failed in enumerate(failures))
    with within(CompileContext(name, _frame_of(name, site.chain), site.compiled)):
        log("recompiles", lambda: f"Recompiling {name}, because this guard failed: {nearest}")
        log("recompiles_verbose", lambda: f"Recompiling {name}, because a guard failed in each variant.{each}")
    for journal in journals:
        journal.recompiles.append(Recompile(name, nearest))


def limit_needed(limit: int) -> None:
    for journal in journals:
        journal.recompile_limit = max(journal.recompile_limit, limit)


def left_to_aten(operator: str, reason: str, stack: Stack) -> None:
    count("aten_fallbacks")
    fallback = AtenFallback(operator, reason, stack)
    log("perf_hints", lambda: str(fallback))
    for journal in journals:
        journal.fallbacks[fallback] += 1


def wants_layers() -> bool:
    return bool(journals) or logs.enabled("quantization")


def layers_quantized(layers: Iterable[LayerType]) -> None:
    distinct = list(dict.fromkeys(layers))
    count("layers_quantized", sum(layer.type.startswith("int") for layer in distinct))
    if distinct:
        log("quantization", lambda: "\n".join(listings.layers(distinct)))
    for journal in journals:
        journal.layers[:] = dict.fromkeys([*journal.layers, *distinct])


def clear() -> None:
    _frames.clear()
    logs.hints_given.clear()


# One line of progress on a terminal, while a long compilation runs

QUIET_SECONDS = 3.0
REDRAW_SECONDS = 0.2


@contextlib.contextmanager
def _progress_shown(context: CompileContext) -> Iterator[None]:
    done = threading.Event()
    drawer = threading.Thread(target=_draw, args=(sys.stderr, context, done), name="firesteel progress", daemon=True)
    try:
        with suppress(RuntimeError):  # no further thread is to be had
            run_in_thread(lambda stop: drawer.start())  # from where no interrupt can land inside `start`
        yield
    finally:
        done.set()
        if drawer.ident is not None:
            drawer.join()


def _is_ours_to_draw_on(stream: TextIO) -> bool:
    """Tell whether the stream is a terminal to which no log and no other rank writes."""
    with suppress(AttributeError, OSError, ValueError):
        is_alone = not logs.any_asked_for() and os.environ.get("LOCAL_RANK", "0") == "0"
        return stream.isatty() and os.environ.get("TERM") != "dumb" and is_alone
    return False


def _draw(stream: TextIO, context: CompileContext, done: threading.Event) -> None:
    start = time.perf_counter()
    if done.wait(QUIET_SECONDS):
        return
    width = 0  # of the longest line. Spaces erase it, since a console on Windows may show an escape sequence as text
    with suppress(OSError, ValueError):
        while not done.is_set():
            phase = f": {context.phase}" if context.phase else ""
            text = f"firesteel is compiling {context.function}{phase} ({time.perf_counter() - start:.0f} s)"
            text = " ".join(logs.without_controls(text).split())
            width = min(max(width, len(text)), shutil.get_terminal_size().columns - 1)
            print(f"\r{text[:width]:{width}}", end="", file=stream, flush=True)
            done.wait(REDRAW_SECONDS)
        print(f"\r{'':{width}}\r", end="", file=stream, flush=True)


# The interpreter's steps through the user's code, for the `trace_*` artifacts and for journals


def trace_logger() -> TraceLogger | None:
    """Return a logger for one pass of the tracer, or None if nobody listens."""
    wanted = journals or any(map(logs.enabled, ("trace_source", "trace_call", "trace_bytecode")))
    return TraceLogger() if wanted else None


class TraceLogger:
    def __init__(self) -> None:
        self._at: tuple[CodeType, int] | None = None  # the last instruction of the user's
        self._line: tuple[UserLine, int] | None = None
        self._operations = 0
        self._disassembled = functools.cache(lambda code: {each.offset: each for each in dis.get_instructions(code)})

    def step(self, code: CodeType, offset: int, number: int, depth: int, operations: int) -> None:
        """Log an instruction before it runs. `depth` counts the user's frames, and `operations` the graph so far."""
        if operations > self._operations and self._at is not None:
            at = self._at
            log("trace_call", lambda: _underlined(*at))
        self._operations = operations
        if is_own(code) or (code, offset) == self._at:
            return
        self._at, line = (code, offset), UserLine(code.co_filename, number, code.co_name)
        if number and (line, depth) != self._line:
            self._line = line, depth
            log("trace_source", lambda: f"{line} (inline depth {depth}): {linecache.getline(*line[:2]).strip()}")
            for journal in journals:
                journal.traced.add((line.file, number))
        if logs.enabled("trace_bytecode"):
            instruction = self._disassembled(code)[offset]
            log("trace_bytecode", lambda: f"{line}: {offset} {instruction.opname} {instruction.argrepr}".rstrip())


def _underlined(code: CodeType, offset: int) -> str:
    """Return the source of one instruction, with carets under it."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    first = first or code.co_firstlineno
    column = lambda text, bytes_before: len(text.encode(errors="replace")[:bytes_before].decode(errors="ignore"))
    rows = [str(UserLine(code.co_filename, first, code.co_name))]
    for number in range(first, (last or first) + 1):
        if text := linecache.getline(code.co_filename, number).rstrip().expandtabs(1):
            left = column(text, start) if number == first and start is not None else len(text) - len(text.lstrip())
            right = column(text, end) if number == last and end is not None else len(text)
            rows += [text, " " * left + "^" * (right - left)]
    return "\n".join(rows)
