"""The compiler's stages in order, from bytecode to loaded code. Read it top to bottom.

    capture -> functionalize -> differentiate -> optimize -> partition -> lower -> schedule -> emit -> load

Importing this module imports the stages, so a warm start never does. `compiler.py` decides when to call it, and
attaches verification by wrapping `build`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from firesteel.capture.interpreter.exits import RetraceState
from firesteel.capture.segments import Captured, capture
from firesteel.capture.tensors.recording.tensor_tracer import refusal_under_transform
from firesteel.derivations import as_weights, without_weights
from firesteel.errors import UnsupportedPlatformError
from firesteel.graph.functionalize.trace import find_mutations, functionalize
from firesteel.graph.joint import BackwardGraph, JointGraph, differentiate, optimize, partition
from firesteel.graph.nodes import UnsupportedError, format_graph
from firesteel.graph.optimize.freezing import weights_of
from firesteel.graph.optimize.order import joint_passes, late_passes
from firesteel.graph.optimize.quantization import name_weights
from firesteel.graph.optimize.rewrite import Edit
from firesteel.graph.pairs.convert import compile_as_pairs
from firesteel.graph.regions.recorder import RegionRecorder
from firesteel.graph.wrapper.to_python import print_compile, print_wrapper
from firesteel.options import Options
from firesteel.passes import chain
from firesteel.platform import Image
from firesteel.process.shield import import_uninterrupted
from firesteel.report import events
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact, CompiledGraph, Run
from firesteel.runtime.autograd.transformed import Transformable
from firesteel.runtime.cache.references import digest
from firesteel.runtime.segment import Place
from firesteel.runtime.transactions.rollback import with_backups, with_undo_log
from firesteel.self_test import require_native_code
from firesteel.support.fx_nodes import outputs_of
from firesteel.support.records import record
from firesteel.support.source import SourceWriter
from firesteel.support.tested import Shortcut, is_tested
from firesteel.targets import aten, cuda
from firesteel.torch_api.tracing import is_fake

GRAPH_LOGGER = "firesteel.graph"


# Bytecode to a segment


def capture_segment(
    places: tuple[Place, ...], inputs: tuple[Any, ...], retrace: RetraceState, build: Build
) -> Captured:
    """Trace one segment. Capture calls `compile_graph` before it finishes, since some guards depend on the result."""
    with timed("capture", "firesteel.capture"):
        return capture(places, inputs, retrace, _LaterStages(retrace.options, build))


class _LaterStages(NamedTuple):
    options: Options
    build: Build

    def compile_graph(self, graph: fx.GraphModule, inputs: list[Any], options: Options) -> CompiledGraph:
        events.graph_captured(graph)
        return compile_graph(graph, inputs, options, self.build)

    def guard_loop(self) -> Image | None:
        if self.options.backend == "eager" or not is_tested(Shortcut.GUARD_TABLE):  # "eager" runs no machine code
            return None
        try:
            require_native_code()
            from firesteel.guards import native_loop
            from firesteel.llvm import machine

            return native_loop.guard_loop(machine.current())
        except UnsupportedPlatformError:
            if not callable(self.options.backend):
                raise
            return None  # the user's back end needs no machine code of ours


# A captured graph to loaded code


def compile_graph(captured: fx.GraphModule, examples: list[Any], options: Options, build: Build) -> CompiledGraph:
    """Compile a torch-level graph, under the grad and autocast modes that it starts in."""
    if callable(options.backend):
        return _with_users_backend(options.backend, captured, examples, options.mode)
    if captured.meta.get("transformed"):
        return _under_transforms(captured, examples, options)
    if options.backend != "eager":
        try:
            return build(prepare(captured, examples, options)).load()
        except UnsupportedError as error:
            reason = str(error)
            count("graphs_run_as_captured")
            log("perf_hints", lambda: f"This graph runs operator by operator, since {reason}.")
    mutations = find_mutations(captured, examples)
    artifact = captured_transaction(captured, mutations.writers, mutations.written, mutations.streams)
    return CompiledGraph(artifact.load(), artifact, frozenset(mutations.written), mutations.streams)


@record
class GraphJob:
    """A joint ATen graph that no pass has touched yet, and the passes and code generator that it is to go through."""

    captured: fx.GraphModule
    examples: list[Any]
    options: Options
    joint: JointGraph
    weights: Mapping[int, Tensor]  # the inputs to freeze, by position
    checksums: tuple[str, ...]  # of the weights, if the disk cache could hold their graph
    joint_passes: Mapping[str, Edit]
    late_passes: chain  # for the forward graph and each backward graph
    generator: CodeGenerator


def prepare(captured: fx.GraphModule, examples: list[Any], options: Options) -> GraphJob:
    """Functionalize and differentiate. Raise `UnsupportedError` if the graph has no exact functional form."""
    # Freezing treats each block's weights on their own, and a user's pass may look across blocks.
    regions = RegionRecorder(
        aten.compile_captured, inlines_calls=bool(options.freeze or options.passes or options.dtype)
    )
    with timed("graph.trace", GRAPH_LOGGER):
        joint = differentiate(functionalize(captured, examples, regions))
    log("aot_joint_graph" if joint.trains else "aot_graphs", lambda: format_graph(joint.graph))
    if options.quantize:
        name_weights(captured, joint.inputs, trains=joint.trains)
    generator = code_generator(joint.devices, options)
    weights = weights_of(captured, examples, joint.written, trains=joint.trains) if options.freeze else {}
    aliases, checksums = as_weights(list(weights.values()))
    weights = dict(zip(weights, aliases))
    early = joint_passes(generator.is_lowered)
    late = late_passes(options, joint.fakes, early, {joint.inputs[at].name: weights[at] for at in weights})
    return GraphJob(captured, examples, options, joint, weights, checksums, early, late, generator)


def build(job: GraphJob) -> BuiltGraph:
    """Optimize and partition the joint graph, generate code for each part, and emit the wrapper that joins them."""
    with timed("graph.passes", GRAPH_LOGGER):
        optimize(job.joint, job.joint_passes)
        forward, backward, wrapper = partition(job.joint)
    if job.options.passes and not any(map(is_fake, job.examples)):
        forward.meta["inputs"] = job.examples
    modules = {"forward": forward} | {name: graph.module for name, graph in backward.items()}
    parts = {name: _build_part(job, name, module) for name, module in modules.items()}
    return BuiltGraph(job, print_wrapper(wrapper, parts, job.options), backward)


def _build_part(job: GraphJob, name: str, module: fx.GraphModule) -> Artifact:
    if job.joint.trains:
        log("aot_graphs", lambda: format_graph(module.graph, name))
    with timed("graph.passes", GRAPH_LOGGER):
        optimized = job.late_passes(module)
    log("post_grad_graphs", lambda: format_graph(optimized.graph, name))
    return job.generator.compile(optimized)


class CodeGenerator(NamedTuple):
    """The stages after the graph, for one device: lower, schedule and emit."""

    is_lowered: Callable[[Any], bool]  # whether an operator should reach these stages undecomposed
    compile: Callable[[fx.GraphModule], Artifact]


IN_ATEN = CodeGenerator(lambda op: True, aten.compile_functional)


def code_generator(devices: Collection[torch.device], options: Options) -> CodeGenerator:
    if any(device.type != "cpu" for device in devices):
        return accelerator_generator(devices, options)
    # These import LLVM, which the user of another back end need not wait for.
    import_uninterrupted("firesteel.loops.lowering", "firesteel.targets.cpu.compile")
    from firesteel.loops.lowering import is_lowered, lower
    from firesteel.targets.cpu.compile import compile_program
    from firesteel.targets.cpu.description import describe

    def compile_real(module: fx.GraphModule) -> Artifact:
        return compile_program(lower(module, options, describe()), options)

    return CodeGenerator(is_lowered, lambda module: compile_as_pairs(module, is_lowered, compile_real))


def accelerator_generator(devices: Collection[torch.device], options: Options) -> CodeGenerator:
    if (device := cuda.device_for(set(devices))) is None:
        return IN_ATEN
    from firesteel.targets.cuda import compile as triton

    return CodeGenerator(triton.is_lowered, lambda module: triton.compile_graph(module, options, device))


@record
class BuiltGraph:
    """The finished code of a graph, not yet loaded."""

    job: GraphJob
    artifact: Artifact
    backward: Mapping[str, BackwardGraph]  # by their names among the artifact's parts

    @functools.cached_property
    def loaded_parts(self) -> dict[str, Run]:
        return {name: part.load() for name, part in self.artifact.parts.items()}

    def load(self) -> CompiledGraph:
        joint, frozen = self.job.joint, frozenset(self.job.weights)
        storable = without_weights(self.artifact) if frozen else self.artifact
        run = self.artifact.load(self.loaded_parts)
        return CompiledGraph(run, storable, frozenset(joint.written), joint.streams, frozen, self.job.checksums)


Build = Callable[[GraphJob], BuiltGraph]


# Graphs that skip the stages


def _with_users_backend(
    backend: Callable[..., Any], captured: fx.GraphModule, examples: list[Any], mode: str
) -> CompiledGraph:
    mutations = find_mutations(captured, examples)  # first, since the back end may edit the graph
    run = backend(captured, examples, **({} if mode == "default" else {"mode": mode}))
    if not callable(run):
        raise TypeError(f"a back end must return a callable, and {backend!r} returned {run!r}")
    return CompiledGraph(with_backups(run, mutations.written, mutations.streams), None, frozenset(mutations.written))


def _under_transforms(captured: fx.GraphModule, examples: list[Any], options: Options) -> CompiledGraph:
    """Emit code that compiles a graph later, together with the transforms that it is called under."""
    mutations = find_mutations(captured, examples)
    if mutations.written or mutations.streams:
        raise refusal_under_transform("writes to an argument, or draws random numbers")
    part, writer = aten.compile_captured(captured), SourceWriter()
    separable = all(len(node.users) == 1 for node in outputs_of(captured.graph))
    operands = f"captured, 'graph {digest(part.source)[:8]}', {print_compile(writer, options)}, {separable}"
    text = f"run = {writer.format(Transformable)}({operands})\n"
    artifact = Artifact(writer.header() + text, parts={"captured": part}, live=writer.live)
    return CompiledGraph(artifact.load(), artifact)


def captured_transaction(
    captured: fx.GraphModule, writers: Collection[fx.Node], written: Collection[int], streams: Collection[Any]
) -> Artifact:
    """Emit code that runs a captured graph operator by operator, and undoes the writes of `writers` if it raises."""
    writer = SourceWriter()
    text = f"run = {writer.format(with_undo_log)}(captured, {writer.arguments([tuple(written), tuple(streams)])})\n"
    parts = {"captured": aten.compile_captured(captured, writers)}
    return Artifact(writer.header() + text, parts=parts, live=writer.live)
