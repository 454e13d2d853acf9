"""Wires the stages after capture together: graph, loops and a target, or the back end that the user chose."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from firesteel.graph.functionalize.mutations import Mutations, find_mutations
from firesteel.graph.nodes import UnsupportedError
from firesteel.graph.pipeline import Target, compile_functionally
from firesteel.options import Options
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact, CompiledGraph
from firesteel.runtime.transactions.rollback import with_backups, with_undo_log
from firesteel.support.shield import import_uninterrupted
from firesteel.support.source import SourceWriter
from firesteel.targets import aten, cuda


def compile_graph(captured: fx.GraphModule, example_inputs: list[Any], options: Options) -> CompiledGraph:
    """Compile a torch-level graph, under the grad and autocast modes that it starts in."""
    as_captured = functools.cache(aten.compile_captured)
    if callable(options.backend):
        effects = find_mutations(captured, example_inputs)  # first, since the back end may edit the graph
        extras = {} if options.mode == "default" else {"mode": options.mode}
        run = options.backend(captured, example_inputs, **extras)
        if not callable(run):
            raise TypeError(f"a back end must return a callable, and {options.backend!r} returned {run!r}")
        return CompiledGraph(with_backups(run, effects.written, effects.streams), None, frozenset(effects.written))
    if options.backend != "eager":
        try:
            return compile_functionally(captured, example_inputs, options, lambda on: _target(on, options), as_captured)
        except UnsupportedError as error:
            reason = str(error)
            count("graphs_run_as_captured")
            log("perf_hints", lambda: f"This graph runs operator by operator, since {reason}.")
    return _as_transaction(captured, find_mutations(captured, example_inputs))


def _as_transaction(module: fx.GraphModule, effects: Mutations) -> CompiledGraph:
    writer, captured = SourceWriter(), aten.compile_captured(module, effects.writers)
    text = f"run = {writer.format(with_undo_log)}(captured, {writer.arguments((effects.written, effects.streams))})\n"
    artifact = Artifact(writer.header() + text, parts={"captured": captured}, live=writer.live)
    return CompiledGraph(artifact.load(), artifact, frozenset(effects.written), effects.streams)


@dataclass(frozen=True)
class _Target:
    is_lowered: Callable[[Any], bool]
    compile: Callable[[fx.GraphModule], Artifact]


def _target(devices: set[torch.device], options: Options) -> Target:
    if any(device.type != "cpu" for device in devices):
        return _accelerator_target(devices, options)
    # These bring LLVM with them, which a user of another back end need not wait for.
    import_uninterrupted(
        "firesteel.loops.lowering", "firesteel.targets.cpu.compile", "firesteel.targets.cpu.description"
    )
    from firesteel.loops.lowering import is_lowered, lower
    from firesteel.targets.cpu.compile import compile_program
    from firesteel.targets.cpu.description import describe

    return _Target(is_lowered, lambda module: compile_program(lower(module, options, describe()), options))


def _accelerator_target(devices: set[torch.device], options: Options) -> Target:
    if (device := cuda.device_for(devices)) is None:
        return _Target(lambda op: True, aten.compile_functional)
    from firesteel.targets.cuda import compile as triton

    return _Target(triton.is_lowered, lambda module: triton.compile_graph(module, options, device))
