"""Joins the stages for one compiled function, and turns their faults into eager execution.

The stages are imported when first needed, so that `import firesteel` and a warm start stay quick.
"""

from __future__ import annotations

import itertools
import sys
import traceback
from typing import TYPE_CHECKING, Any

import torch

from firesteel.errors import CompilerError, FiresteelError, FiresteelWarning, report_fault
from firesteel.options import Options
from firesteel.platform import resources
from firesteel.platform.loader import Image
from firesteel.report import events, logs
from firesteel.report.counters import count, timed
from firesteel.report.journal import Break
from firesteel.runtime.artifact import CompiledGraph
from firesteel.runtime.cache import segment_cache
from firesteel.runtime.dispatch import Site
from firesteel.runtime.segment import Place, Record, Segment
from firesteel.runtime.trampoline import Callers
from firesteel.support.collector import collector_paused
from firesteel.support.interrupts import synchronous
from firesteel.support.shield import import_uninterrupted
from firesteel.support.tested import Shortcut, is_tested

if TYPE_CHECKING:
    from firesteel.capture.interpreter.retrace import RetraceState

ROOM_TO_CAPTURE, ROOM_TO_IMPORT = 24 << 20, 320 << 20  # bytes of address space; LLVM's library takes half the latter
FRAMES_TO_COMPILE = 500  # with fewer left below the recursion limit, running out of them is no fault
CALLS_BEFORE_RETRY = 256  # that run eagerly after memory or frames were short


class Compiler:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.rolled: dict[Any, Any] = {}
        self.breaks: set[Break] = set()
        self.was_short_of_memory = False

    def segment_for(self, site: Site, inputs: tuple[Any, ...]) -> Segment:
        try:
            # Compiling makes many objects that live on, which would set off collections of all of torch's to no gain.
            with events.compiling(self.name, site.chain, site.compiled), collector_paused():
                segment = self._load_or_capture(site, inputs)
                if segment.exit and segment.exit.why and not segment.exit.should_raise:
                    self.report_break(segment.exit.why)
                return segment
        except synchronous(Exception) as error:
            if isinstance(error, (FiresteelError, FiresteelWarning)) and not isinstance(error, CompilerError):
                raise
            if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or not resources.has_room(ROOM_TO_CAPTURE):
                self._report_shortage(error)
                return _fallback_for_a_while()
            if isinstance(error, RecursionError) and _frames_left() < FRAMES_TO_COMPILE:
                return _fallback_for_a_while()
            self._report_fault(error, site, inputs)
            return Segment.fallback()

    def _load_or_capture(self, site: Site, inputs: tuple[Any, ...]) -> Segment:
        shelf = (
            segment_cache.Shelf(self.name, self.options, site.chain, inputs)
            if segment_cache.may_store(self.options)
            else None
        )
        if shelf and not (logs.needs_compiling() or events.journals):
            with timed("load"):
                if segment := shelf.find(inputs, site.history):
                    return segment
        resources.require_room(ROOM_TO_CAPTURE if "firesteel.backend" in sys.modules else ROOM_TO_IMPORT, "compiling")
        import_uninterrupted("firesteel.capture.segments", "firesteel.backend")
        from firesteel.capture.segments import capture
        from firesteel.capture.tensors.recording.dynamism import portable

        with timed("capture"):
            segment, references, rehearsal, opener = capture(site.chain, inputs, self.plan(site), self)
        if segment.exit:  # CPython may have to take a frame over, at a time when too few frames are left to import
            import_uninterrupted("firesteel.capture.bytecode.handover", "firesteel.capture.bytecode.resume")
        if rehearsal:
            from firesteel.verify.segment.first_call import Check

            segment.hold(Check(segment, rehearsal, self.name, self.options))
        if shelf:
            shelf.keep(segment, references, opener(), portable(site.history), again=site.compiled > 0)
        return segment

    def _report_shortage(self, error: Exception) -> None:
        fault = CompilerError(f"There is too little memory to compile {self.name}: {error!r}")
        count("faults")
        if not self.was_short_of_memory:
            report_fault(fault, f"It runs eagerly, and is tried again every {CALLS_BEFORE_RETRY} calls.")
            self.was_short_of_memory = True

    def _report_fault(self, error: Exception, site: Site, inputs: tuple[Any, ...]) -> None:
        from firesteel.reproduce import of_failed_compile

        error.add_note(of_failed_compile(error, None if site.chain else inputs, self.options))
        where = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()) if note)
        fault = CompilerError(f"firesteel failed to compile {self.name}: {type(error).__name__}: {error}{where}")
        fault.__cause__ = error
        count("faults")
        report_fault(fault)

    def plan(self, site: Site) -> RetraceState:
        from firesteel.capture.interpreter.retrace import RetraceState

        return RetraceState(self.options, site.history, self.rolled, compiling=self.options.fullgraph or not site.chain)

    def finish(self, place: Place, frame: Record, callers: Callers) -> Any:
        from firesteel.capture.bytecode import handover

        return handover.finish(place, frame, callers)

    def catch(self, place: Place, frame: Record, error: BaseException) -> tuple[int, int | None]:
        from firesteel.capture.bytecode import handover

        return handover.catch(place, frame, error)

    def report_break(self, found: Break) -> None:
        if found not in self.breaks:
            self.breaks.add(found)
            events.break_found(found)

    def compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any], options: Options) -> CompiledGraph:
        from firesteel.backend import compile_graph

        events.graph_captured(graph)
        return compile_graph(graph, inputs, options)

    def guard_loop(self) -> Image | None:
        """`backend="eager"` runs no machine code of ours at all."""
        if self.options.backend == "eager" or not is_tested(Shortcut.GUARD_TABLE):
            return None
        from firesteel.guards import native as guard_loop
        from firesteel.llvm import machine

        return guard_loop.guard_loop(machine.current())


def _frames_left() -> int:
    return sys.getrecursionlimit() - sum(1 for _ in traceback.walk_stack(None))


def _fallback_for_a_while() -> Segment:
    segment, calls = Segment.fallback(), itertools.count(1)
    leave = segment.run

    def run(*inputs: Any) -> Any:
        if next(calls) >= CALLS_BEFORE_RETRY:
            segment.retire()
        return leave(*inputs)

    segment.run = run
    return segment
