"""Records tensor operations over fake tensors, and closes them into a torch-level FX graph."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from firesteel.capture.interpreter.environment import Moment
from firesteel.capture.interpreter.eval_loop import Interpreter
from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.retrace import RetraceState
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value, is_plain, new_tuple
from firesteel.capture.tensors.recording import input_guards, kernel_settings, symbolic_numbers
from firesteel.capture.tensors.recording.recorded_ops import Step, build, needed
from firesteel.capture.tensors.recording.traced_modes import ThreadState
from firesteel.guards.sources import Source
from firesteel.options import Options
from firesteel.process.quiet import quiet
from firesteel.runtime.artifact import CompiledGraph
from firesteel.torch_api.fakes.mode import activated
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, constant_of, expression, hint_of
from firesteel.torch_api.tracing import function_modes_hidden

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.graph_inputs import Inputs

Backend = Callable[[torch.fx.GraphModule, list[Any], Options], CompiledGraph]
DATA_HINT = "Use `torch.where` or `torch.cond`, state the fact with `torch._check`, or accept the split."


class GraphCall(NamedTuple):
    compiled: CompiledGraph
    inputs: list[Source]


class Recorder:
    def __init__(self, tracer: TorchTracer) -> None:
        self.tracer = tracer
        self.size = 0  # operations recorded; each one also resets `tracer.work`
        self.steps: list[Step] = []
        self.state = ThreadState(self)
        self.numbers: dict[Any, Symbolic] = {}  # by sympy expression, so that a size is one value however it is read
        self.hooked: list[tuple[torch.Tensor, int]] = []  # fakes that get a hook after the graph, and their versions
        self.batch_levels = 0  # calls of vmap that are under way
        self.skipped_modes = 0  # torch function modes that the program is in, and that the trace does without
        self.replays_warnings = False  # of its operators, so those that stay in ATen must not give theirs too
        self.needs_eager = False  # as when the graph reads memory that its inputs' sizes and strides do not describe

    @cached_property
    def inputs(self) -> Inputs:
        """Made at the first tensor operation, which spares other segments the import of sympy."""
        self.state.require_plain_dispatch()
        from firesteel.capture.tensors.recording.graph_inputs import Inputs

        return Inputs(self.tracer)

    @property
    def has_inputs(self) -> bool:
        return "inputs" in vars(self)

    # Recording

    def step_of(self, tensor: Value) -> Step:
        """The step that gives a tensor. One from outside becomes an input."""
        if type(tensor) is Symbolic:
            step: Step = tensor.node
            return step
        return self.inputs.tensor(self.known(tensor))

    def known(self, tensor: Value) -> Known:
        """The one value for a tensor from outside."""
        env = self.tracer.env
        tensor = env.canonical(tensor)
        if type(tensor) is Const:
            return env.known(tensor.obj, env.refer_to(tensor.obj), typed=True)
        assert type(tensor) is Known, tensor
        return tensor

    def add(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], example: Any, **how: Any) -> Step:
        step = Step(target, args, kwargs, example, self.tracer.stack(), **how)
        self.steps.append(step)
        if not step.optional:
            self.size += 1
            self.tracer.work = 0
        return step

    def value_of(self, step: Step, operands: dict[int, Value] | None = None) -> Value:
        """The value for what a step gives. `operands` holds those that it may hand back, by their fakes."""
        example, cls = step.example, type(step.example)
        if isinstance(example, torch.Tensor):
            return (operands and operands.get(id(example))) or Symbolic(torch.Tensor, example, step)
        if cls in SYMBOLIC_TYPES:
            return self.number(step)
        if isinstance(example, (tuple, list)):
            parts = [self.add(operator.getitem, (step, at), {}, each, optional=True) for at, each in enumerate(example)]
            items = [self.value_of(part, operands) for part in parts]
            return new_list(items) if cls is list else new_tuple(items, cls)
        if not is_plain(cls):
            raise GraphBreak(f"a tensor operation gives a {cls.__name__}")
        return Const(example)

    def number(self, step: Step) -> Value:
        """The value for a step that gives a symbolic scalar."""
        scalar = constant_of(step.example)
        if type(scalar) not in SYMBOLIC_TYPES:
            return Const(scalar)
        cls, form = SYMBOLIC_TYPES[type(scalar)], expression(scalar)
        if cls is not int:
            value = Symbolic(cls, scalar, step)
            return self.as_known(value) if self.is_backed(value) else value
        if form not in self.numbers:
            self.numbers[form] = Symbolic(int, scalar, self.inputs.symbols.get(form, step))
        return self.numbers[form]

    @contextmanager
    def faking(self, *, symbolic: bool) -> Iterator[None]:
        """Run operators on fakes, under the modes that the traced program has reached."""
        mode = self.inputs.shapes.mode
        with function_modes_hidden(), self.state.installed(), activated(mode, symbolic=symbolic), quiet():
            yield

    # Symbolic numbers

    def as_known(self, number: Symbolic) -> Value:
        """A symbolic number as a Known or Const that is worked out from the inputs' sizes, or GraphBreak."""
        scalar = constant_of(number.example) if number.cls is not torch.Tensor else None
        if type(scalar) in (int, bool):
            return Const(scalar)
        if not self.is_backed(number):
            raise GraphBreak("Python code needs a number that depends on the data of a tensor", DATA_HINT)
        return self.tracer.env.known(number.cls(hint_of(scalar)), self.inputs.spell(scalar), typed=True)

    def is_backed(self, value: Symbolic) -> bool:
        """Whether `as_known` would succeed."""
        return type(value.example) in SYMBOLIC_TYPES and self.inputs.is_backed(value.example)

    def specialise(self, value: Symbolic) -> Any:
        """The number's present value, under a guard; GraphBreak for tensors and data-dependent numbers."""
        if type(value.example) not in SYMBOLIC_TYPES:
            raise GraphBreak("Python code needs the data of a tensor", DATA_HINT)
        if value.cls is int and self.is_backed(value):
            return int(value.example)  # later sizes then simplify too
        return self.tracer.env.constant(self.as_known(value))

    def operate(self, function: Callable[..., Any], *operands: Value) -> Value | None:
        """`operator.add`, `truth`, `max`, `float`, `math.sqrt`... where an operand is a symbolic number.

        None leaves it to `folding.fold`, by way of `as_known`.
        """
        return symbolic_numbers.operate(self, function, operands)

    # Closing the graph

    def compile(self, outputs: list[Symbolic], backend: Backend) -> GraphCall | None:
        """Close the graph with these outputs, or give None if there is nothing to run.

        Mode changes that are still pending go into the graph, or into `env.write`. One more
        instruction may be traced after this, for the sake of its guards alone.
        """
        if self.skipped_modes:  # the code after this segment will need them
            self.tracer.retrace.needs_real_modes = True
            self.tracer.retrace.restart()
        results = [output.node for output in outputs]
        steps, read = needed(self.steps, results)
        if not outputs and all(map(self.state.is_change, steps)):
            self.state.replay(steps)
            return None
        inputs = self.inputs
        self.state.guard_modes()
        kernel_settings.guard_graph(self, steps)
        tensors = [step for step in read if isinstance(step.example, torch.Tensor)]
        symbols = inputs.symbols_in(step.example for step in read)
        placeholders = list(dict.fromkeys([*tensors, *symbols, *read]))
        if self.tracer.retrace.options.freeze:
            inputs.mark_weights(tensors)
        reals = [inputs.all[step].real for step in placeholders]

        def compile_with(options: Options) -> CompiledGraph:
            return backend(build(placeholders, steps, results), reals, options)

        options = self.tracer.retrace.options
        eager = dataclasses.replace(options, backend="eager")
        compiled = compile_with(eager if self.needs_eager else options)
        if compiled.written and not self.needs_eager:
            written = [step for position, step in enumerate(tensors) if position in compiled.written]
            others = [step for position, step in enumerate(tensors) if position not in compiled.written]
            if not input_guards.guard_overlap(inputs, written, others):
                compiled = compile_with(eager)
        if compiled.frozen:
            input_guards.guard_frozen(inputs, [placeholders[position] for position in sorted(compiled.frozen)])
        return GraphCall(compiled, [inputs.all[step].source for step in placeholders])

    def guard(self) -> None:
        """Last of all: add to the Environment the guards on input metadata and size relations."""
        if self.has_inputs:
            input_guards.guard_inputs(self.inputs)


class TorchTracer(Interpreter):
    """The interpreter, together with the recorder of its tensor operations."""

    graph: Recorder

    def __init__(self, retrace: RetraceState) -> None:
        super().__init__(retrace)
        self.graph = Recorder(self)

    def now(self) -> Moment:
        graph = self.graph
        return Moment(next(self.serials), self.step, len(graph.steps), graph.has_inputs and len(graph.inputs.all))
