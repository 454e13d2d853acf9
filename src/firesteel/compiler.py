"""Supplies the segments of one compiled function: from the disk cache, or from the pipeline with verification attached.

A fault of any stage becomes eager execution here. The stages are imported on the first cache miss, so that
`import firesteel` and a warm start stay quick.
"""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from firesteel.errors import CompilerError, UnsupportedPlatformError, is_fault, report_fault, warn
from firesteel.options import Options
from firesteel.platform import has_room, require_room
from firesteel.process.collector import collector_paused
from firesteel.process.shield import import_uninterrupted
from firesteel.report import events, logs
from firesteel.report.counters import count, timed
from firesteel.report.journal import Break, journals
from firesteel.runtime.cache.segment_cache import SegmentCache, may_store
from firesteel.runtime.dispatch import Site
from firesteel.runtime.segment import FirstCall, PastCall, Place, Record, Segment
from firesteel.runtime.trampoline import Callers
from firesteel.self_test import require_native_code
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.functorch import transforms_set_aside

if TYPE_CHECKING:
    from firesteel.capture.interpreter.exits import RetraceState

STAGES = ("firesteel.pipeline", "firesteel.verify.attach")
ROOM_TO_CAPTURE = 24 << 20  # bytes of address space
ROOM_TO_IMPORT = 320 << 20  # LLVM's library takes half of this
FRAMES_TO_COMPILE = 500  # with fewer left below the recursion limit, running out of them is no fault
MOST_STALE = 2  # background traces of a site that came too late, after which a call waits for its own
CALLS_BEFORE_RETRY = 256  # that run eagerly after memory or frames ran short

_has_reported_platform = False


class Compiler:
    def __init__(self, name: str, options: Options, module: Callable[[], torch.nn.Module | None] | None = None) -> None:
        self.name = name
        self._module = module  # a weak reference to the module that `quantize` names layers in
        self.options = options
        self._is_native = options.backend != "eager" and not callable(options.backend)
        self._split_loops: dict[Any, Any] = {}
        self._reported_breaks: set[Break] = set()
        self._reported_shortage = self._reported_distance = False
        if options.background:
            import_uninterrupted("firesteel.background.deferred_call")
            if has_room(ROOM_TO_IMPORT):  # now, since loading LLVM holds the GIL for a third of a second
                import_uninterrupted(*STAGES, "firesteel.loops.lowering", "firesteel.targets.cpu.compile")

    def defer(self, site: Site, inputs: tuple[Any, ...], compile: Callable[[PastCall], None]) -> FirstCall | None:
        """Return what runs this call eagerly and then queues `compile`, or None if that is not to be queued."""
        from firesteel.background.deferred_call import defer

        return defer(id(site), inputs, compile, is_held=site.stale >= MOST_STALE)

    def segment_for(self, site: Site, inputs: tuple[Any, ...], past: PastCall | None = None) -> Segment:
        """Load or compile the segment that starts at `site`. `inputs` are its arguments, now or in a `past` call."""
        try:
            if self._is_native:
                require_native_code()
            # Compiling makes many lasting objects, which would set off collections of all of torch's to no gain.
            with events.compiling(self.name, site.chain, site.compiled), collector_paused(), transforms_set_aside():
                segment = self._load_or_compile(site, inputs, past)
                if segment.exit and segment.exit.why and not segment.exit.should_raise:
                    self.report_break(segment.exit.why)
                return segment
        except UnsupportedPlatformError as error:
            _report_platform(error)
            return Segment.fallback()
        except synchronous(Exception) as error:
            if not is_fault(error):
                raise
            if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or not has_room(ROOM_TO_CAPTURE):
                count("faults")
                if not self._reported_shortage:
                    fault = CompilerError(f"There is too little memory to compile {self.name}: {error!r}")
                    report_fault(fault, f"It runs eagerly, and is tried again every {CALLS_BEFORE_RETRY} calls.")
                    self._reported_shortage = True
                return _temporary_fallback()
            frames_left = sys.getrecursionlimit() - sum(1 for _ in traceback.walk_stack(None))
            if isinstance(error, RecursionError) and frames_left < FRAMES_TO_COMPILE:
                return _temporary_fallback()
            self._report_fault(error, None if site.chain else inputs)
            return Segment.fallback()

    def _load_or_compile(self, site: Site, inputs: tuple[Any, ...], past: PastCall | None) -> Segment:
        # After a break, the same guards may lead to a layer that is excluded, and to one that is not.
        is_stored = may_store(self.options) and not (self.options.exclude and site.chain)
        cache = SegmentCache(self.name, self.options, site.chain, inputs) if is_stored else None
        if cache and not (logs.needs_compiling() or journals):
            with timed("load", "firesteel.runtime"):
                if segment := cache.find(inputs, site.history):
                    return segment
        require_room(ROOM_TO_CAPTURE if "firesteel.pipeline" in sys.modules else ROOM_TO_IMPORT, "compiling")
        import_uninterrupted(*STAGES)
        from firesteel.pipeline import BuiltGraph, GraphJob, capture_segment
        from firesteel.verify.attach import attach_checks, recorded_build

        def build(job: GraphJob) -> BuiltGraph:
            if past and past.release:
                past.release()
            return recorded_build(job)

        retrace = self.retrace_state(site)
        segment, references, rehearsal, opener, shared = capture_segment(site.chain, inputs, retrace, build)
        if segment.exit:  # CPython may have to take a frame over when too few frames are left to import this
            import_uninterrupted("bytecode")
        is_recompile = site.compiled > 0
        entry = cache.prepare(segment, references, opener(), site.history, is_recompile) if cache else None
        attach_checks(segment, rehearsal, entry, self.name, self.options, self._report_distance, past, shared)
        return segment

    def retrace_state(self, site: Site) -> RetraceState:
        from firesteel.capture.interpreter.exits import RetraceState

        reports_compiling = self.options.fullgraph or not site.chain
        module = self._module() if self._module else None
        return RetraceState(self.options, site.history, self._split_loops, reports_compiling, module, site.segments)

    def _report_fault(self, error: Exception, call: tuple[Any, ...] | None) -> None:
        from firesteel.verify.reproducer import write_failed_compile

        error.add_note(write_failed_compile(error, call, self.options))
        notes = "".join(f"\n{note}" for note in error.__notes__ if note)
        fault = CompilerError(f"firesteel failed to compile {self.name}: {type(error).__name__}: {error}{notes}")
        count("faults")
        report_fault(fault.caused_by(error))

    def _report_distance(self, text: str) -> None:
        if not self._reported_distance:
            self._reported_distance = True
            warn(f"Quantized, {self.name} {text}")

    def report_break(self, found: Break) -> None:
        if found not in self._reported_breaks:
            self._reported_breaks.add(found)
            events.break_found(found)

    def finish(self, place: Place, frame: Record, callers: Callers) -> Any:
        from firesteel.capture.bytecode import resume

        return resume.finish_record(place, frame, callers)

    def catch(self, place: Place, frame: Record, error: BaseException) -> tuple[int, int | None]:
        from firesteel.capture.bytecode import resume

        return resume.catch(place, frame, error)


def _report_platform(error: UnsupportedPlatformError) -> None:
    """Warn once in a process, however many functions it compiles."""
    global _has_reported_platform
    if not _has_reported_platform:
        report_fault(UnsupportedPlatformError(f"{error}."), "Everything runs eagerly instead.")
        _has_reported_platform = True


def _temporary_fallback() -> Segment:
    """Return a segment that leaves some calls to CPython and then retires, so that compiling is tried again."""
    segment = Segment.fallback()
    calls, leave = itertools.count(1), segment.run

    def run(*inputs: Any) -> Any:
        if next(calls) >= CALLS_BEFORE_RETRY:
            segment.retire()
        return leave(*inputs)

    segment.run = run
    return segment
