"""The interpreter with its tensor recorder, which compiles the recorded graph when a segment ends."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firesteel.capture.interpreter.environment import Moment
from firesteel.capture.interpreter.eval_loop import Interpreter
from firesteel.capture.interpreter.exits import RetraceState
from firesteel.capture.interpreter.values import Symbolic, Value
from firesteel.capture.tensors.recording import input_guards, kernel_settings, symbolic_numbers
from firesteel.capture.tensors.recording.op_recorder import OpRecorder
from firesteel.capture.tensors.recording.recorded_ops import build_graph, live_ops
from firesteel.guards.sources import Source
from firesteel.options import Options
from firesteel.runtime.artifact import CompiledGraph

Backend = Callable[[torch.fx.GraphModule, list[Any], Options], CompiledGraph]


class GraphCall(NamedTuple):
    compiled: CompiledGraph
    inputs: list[Source]


class TensorRecorder(OpRecorder):
    """Completes the interpreter's `GraphRecorder` protocol, and closes the graph."""

    def operate(self, function: Callable[..., Any], *operands: Value) -> Value | None:
        """Apply a function such as `operator.add` or `max` to symbolic numbers. None leaves it to `folding.fold`."""
        return symbolic_numbers.operate(self, function, operands)

    def compile(self, outputs: list[Symbolic], backend: Backend) -> GraphCall | None:
        """Compile the graph with these outputs, or return None if there is nothing to run.

        Mode changes that are still pending go into the graph, or into `env.write`. One more
        instruction may be traced after this, for the sake of its guards alone.
        """
        if self.skipped_modes:  # the code after this segment will need them
            self.tracer.retrace.needs_real_modes = True
            self.tracer.retrace.restart()
        results = [output.node for output in outputs]
        ops, read = live_ops(self.ops, results)
        if not outputs and all(map(self.modes.is_change, ops)):
            self.modes.replay(ops)
            return None
        inputs = self.inputs
        self.modes.guard_modes()
        kernel_settings.guard_graph(self, ops)
        tensors = [op for op in read if isinstance(op.example, torch.Tensor)]
        symbols = inputs.symbols_in(op.example for op in read)
        placeholders = list(dict.fromkeys([*tensors, *symbols, *read]))
        if self.tracer.retrace.options.freeze:
            inputs.mark_weights(tensors)
        reals = [inputs.all[op].real for op in placeholders]

        def compile_with(options: Options) -> CompiledGraph:
            return backend(build_graph(placeholders, ops, results), reals, options)

        options = self.tracer.retrace.options
        eager = dataclasses.replace(options, backend="eager")
        compiled = compile_with(eager if self.needs_eager else options)
        if compiled.written and not self.needs_eager:
            written = [op for position, op in enumerate(tensors) if position in compiled.written]
            others = [op for position, op in enumerate(tensors) if position not in compiled.written]
            if not input_guards.guard_overlap(inputs, written, others):
                compiled = compile_with(eager)
        if compiled.frozen:
            input_guards.guard_frozen(inputs, [placeholders[position] for position in sorted(compiled.frozen)])
        return GraphCall(compiled, [inputs.all[op].source for op in placeholders])

    def guard(self) -> None:
        """Add the guards on input metadata and size relations. Call it last, when no more can be assumed."""
        if self.has_inputs:
            input_guards.guard_inputs(self.inputs)


class TorchTracer(Interpreter):
    """The interpreter, together with the recorder of its tensor operations."""

    graph: TensorRecorder

    def __init__(self, retrace: RetraceState) -> None:
        super().__init__(retrace)
        self.graph = TensorRecorder(self)

    def now(self) -> Moment:
        graph = self.graph
        return Moment(next(self.serials), self.step, len(graph.ops), graph.has_inputs and len(graph.inputs.all))
