"""The stages from a captured graph to its loop program, and the causes that keep a graph from native code."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from firesteel import pipeline
from firesteel.graph.joint import optimize, partition
from firesteel.graph.nodes import UnsupportedError
from firesteel.graph.optimize.freezing import narrow_tables
from firesteel.graph.optimize.rewrite import as_pass
from firesteel.graph.pairs.convert import compile_as_pairs
from firesteel.graph.wrapper.ir import ResultRef
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.target import Target
from firesteel.loops.lowering import is_lowered, lower
from firesteel.options import Options
from firesteel.report import events
from firesteel.report.journal import Break, Journal
from firesteel.runtime.artifact import Artifact, CompiledGraph
from firesteel.runtime.ops import sampling
from firesteel.support.fx_nodes import meta, placeholders, stack_of
from firesteel.support.interrupts import synchronous
from firesteel.support.lines import Stack
from firesteel.targets.cpu.standalone.to_native import is_native

_DRAWS = "it draws random numbers", "If this is dropout, call `model.eval()` first. Otherwise pass the noise in."


class Lowered(NamedTuple):
    graph: fx.GraphModule  # as it was captured
    program: ir.Program
    inputs: list[tuple[Any, fx.Node]]  # of the graph: each real value, with its placeholder
    written: Mapping[int, Stack]  # by position, with the line of a write
    frozen: Sequence[int]
    results: Sequence[int]  # for each output of the graph, its position among the program's


class Lowering:
    """Implements capture's `LaterStages`. The graph that it gives back is never run."""

    def __init__(self, target: Target, variable: Collection[int] | None) -> None:
        self._target = target
        self._variable = variable  # the ids of the tensors that are not to be frozen. None leaves it to capture
        self.causes: list[Break] = []
        self.lowered: Lowered | None = None

    def guard_loop(self) -> None:
        return None

    def compile_graph(self, graph: fx.GraphModule, inputs: list[Any], options: Options) -> CompiledGraph:
        events.graph_captured(graph)
        self.causes, self.lowered = [], None
        stack = next(filter(None, map(stack_of, reversed(graph.graph.nodes))), ())
        try:
            if options.backend == "eager":
                raise UnsupportedError(
                    "it writes a tensor that shares its memory with another, or only eager can run it"
                )
            self.lowered = self._lower(graph, inputs, options)
        except synchronous(UnsupportedError) as error:
            self.causes.append(Break(f"its graph cannot be compiled, since {error}", "", stack))
        return CompiledGraph(lambda *inputs: (), written=frozenset(self.lowered.written if self.lowered else ()))

    def _lower(self, graph: fx.GraphModule, inputs: list[Any], options: Options) -> Lowered:
        nodes = placeholders(graph.graph)
        for node, real in zip(nodes, inputs):
            if isinstance(real, Tensor) and not real.is_cpu:
                raise UnsupportedError(f"a tensor is on {real.device}, and an export is for the CPU")
            if self._variable is not None:
                meta(node)["weight"] = isinstance(real, Tensor) and id(real) not in self._variable
        freezable = [each.clone() if isinstance(each, Tensor) and each.is_inference() else each for each in inputs]
        job = pipeline.prepare(graph, freezable, options)
        optimize(job.joint, job.joint_passes)
        forward, _, wrapper = partition(job.joint)
        if self._variable is not None and not all(isinstance(each, ResultRef) for each in wrapper.outputs):
            raise UnsupportedError("only Python can make its results")
        programs: list[ir.Program] = []

        def lower_real(module: fx.GraphModule) -> Artifact:
            with events.recording(journal := Journal()):
                programs.append(lower(module, options, self._target))
            self.causes += _left_to_python(programs[0], journal)
            return Artifact("")

        forward = as_pass("narrow_tables", narrow_tables, job.joint.fakes)(job.late_passes(forward))
        compile_as_pairs(forward, is_lowered, lower_real)
        stack = min((stack_of(node) for node in job.joint.writers), default=())
        results = [getattr(each, "position", -1) for each in wrapper.outputs]
        written = dict.fromkeys(job.joint.written, stack)
        return Lowered(graph, programs[0], [*zip(inputs, nodes)], written, list(job.weights), results)


def _left_to_python(program: ir.Program, journal: Journal) -> list[Break]:
    causes = []
    for call in analysis.calls_in(program.steps):
        if is_native(call):
            continue
        stack, name = call.stacks[0] if call.stacks else (), getattr(call.target, "__name__", str(call.target))
        operands = call.target, *call.args
        is_seeded = any(torch.Tag.nondeterministic_seeded in getattr(each, "tags", ()) for each in operands)
        here = [each for each in journal.fallbacks if each.stack == stack]
        named = [each for each in here if each.operator in map(str, operands)]
        if (is_seeded and "attention" not in name) or getattr(call.target, "__module__", None) == sampling.__name__:
            causes.append(Break(*_DRAWS, stack))
        elif call.measures:
            causes.append(Break(f"the size of what {call.target} gives depends on data", "Use `torch.where`.", stack))
        elif here:
            causes += [
                Break(f"the operator {each.operator} has no native code: {each.reason}", "", stack)
                for each in named or here
            ]
        else:
            causes.append(Break(f"the call of `{name}` has no native code", "", stack))
    return causes
