"""Attaches verification to the pipeline and to its segments. Neither knows of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace

from torch import fx

from firesteel import pipeline
from firesteel.options import Options
from firesteel.runtime.artifact import Artifact, CompiledGraph
from firesteel.runtime.cache.segment_cache import CacheEntry
from firesteel.runtime.segment import PastCall, Rehearsal, Segment
from firesteel.support.records import record
from firesteel.targets import aten
from firesteel.verify.bisection import reproducing_crashes
from firesteel.verify.graph_check import GraphCheck
from firesteel.verify.python_check import PythonCheck
from firesteel.verify.quantized_check import is_quantized
from firesteel.verify.recording import GraphRecord
from firesteel.verify.side_check import check_aside
from firesteel.verify.state import CheckKind, VerificationState


def recorded_build(job: pipeline.GraphJob) -> pipeline.BuiltGraph:
    """Run `pipeline.build`, and keep a record of the graph as it was before, for the checks and for bisection."""
    record = GraphRecord(job)

    def generate(module: fx.GraphModule) -> Artifact:
        if not job.joint.trains and is_quantized(module.graph):
            record.quantized = module
        return job.generator.compile(module)

    with reproducing_crashes(record):
        built = pipeline.build(replace(job, generator=job.generator._replace(compile=generate)))
    return _RecordedBuild(job, built.artifact, built.backward, record)


@record
class _RecordedBuild(pipeline.BuiltGraph):
    record: GraphRecord

    def load(self) -> CompiledGraph:
        graph = super().load()
        if self.job.options.verify == "never":
            return graph
        return _UncheckedGraph(*(getattr(graph, field.name) for field in fields(graph)), graph=graph, build=self)


@record(kw_only=True)
class _UncheckedGraph(CompiledGraph):
    """Carries a graph's record through capture, to `attach_checks`."""

    graph: CompiledGraph
    build: _RecordedBuild


def attach_checks(
    segment: Segment,
    rehearsal: Rehearsal | None,
    entry: CacheEntry | None,
    name: str,
    options: Options,
    report_distance: Callable[[str], None],
    past: PastCall | None = None,
    shared: fx.GraphModule | None = None,
) -> None:
    """Route a new segment's first calls through the checks that apply, and have it stored once it has passed them.

    If it was compiled for a `past` call, make the checks that this allows now. If its graph is `shared` with another
    variant, that one answers for the code, and only capture is checked here.
    """
    state = VerificationState(segment, entry, repeats=options.verify == "always")
    graph_check = None
    if isinstance(unchecked := segment.graph, _UncheckedGraph):
        segment.use(unchecked.graph)  # which holds no record and no example input
        graph_check = GraphCheck(state, unchecked.graph, unchecked.build, unchecked.build.record, report_distance)
        state.pending[CheckKind.FORWARD] = graph_check
        if backward := unchecked.build.backward:
            state.pending[CheckKind.BACKWARD] = graph_check.watch_for_backward
            state.unverified_backward = tuple(backward)
    reference = aten.compile_captured(shared).load() if shared and rehearsal else None
    python_check = PythonCheck(state, segment, rehearsal, graph_check, name, options, reference) if rehearsal else None
    if python_check:
        state.pending[CheckKind.PYTHON] = python_check
    state.apply()
    if past and graph_check:
        check_aside(segment, graph_check, python_check, past)
    if past and python_check:
        python_check.forget_trace()
