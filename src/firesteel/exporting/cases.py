"""A case: the model traced at some sizes and lowered to a loop program, with the domain of sizes that it serves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from firesteel import pipeline
from firesteel.capture.interpreter.exits import RetraceState
from firesteel.capture.whole.attempt import NotWholeError, WholeCall, capture_whole
from firesteel.capture.whole.results import Path
from firesteel.exporting.arguments import ExampleCall, Point
from firesteel.exporting.domains import Domain, DomainBuilder, by_name, value_at
from firesteel.graph.joint import optimize, partition
from firesteel.graph.nodes import UnsupportedError
from firesteel.graph.optimize.freezing import narrow_tables
from firesteel.graph.optimize.rewrite import as_pass
from firesteel.graph.pairs.convert import compile_as_pairs
from firesteel.graph.wrapper.ir import ResultRef
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.target import Target
from firesteel.loops.lowering import is_lowered, lower
from firesteel.options import Options
from firesteel.process.quiet import quiet
from firesteel.report import events
from firesteel.report.journal import Break, Journal
from firesteel.runtime.artifact import Artifact, CompiledGraph
from firesteel.runtime.history import History
from firesteel.runtime.ops import sampling
from firesteel.support.fx_nodes import meta, placeholders, stack_of
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.lines import Stack
from firesteel.support.records import record
from firesteel.targets.cpu.standalone.to_native import is_native
from firesteel.torch_api.symbolic import expression

_DRAWS = "it draws random numbers", "If this is dropout, call `model.eval()` first. Otherwise pass the noise in."
_WRITES_ARGUMENT = "Clone it first. To keep it between calls, hold it in a buffer of the module or in an object."


class RefusedError(Exception):
    """A call cannot be exported."""

    def __init__(self, causes: Sequence[Break], *, is_cut_short: bool = False, raises: bool = False) -> None:
        self.causes = causes
        self.is_cut_short = is_cut_short  # the trace has stopped at the last cause, and more may follow it
        self.raises = raises  # the model itself fails at these sizes


@record(eq=False)
class Case:
    point: Point  # at which it was traced
    domain: Domain
    program: ir.Program
    arguments: Mapping[str, int]  # for some of the program's inputs, the position among the call's arguments
    held: Mapping[str, Tensor]  # the others that it uses: state
    written: Mapping[int, Tensor]  # by id
    frozen: Sequence[Tensor]
    sizes: Mapping[str, ix.Index]  # its integer inputs
    prologue: Sequence[ir.Call]  # which computes its floats
    outputs: Mapping[Path, ir.Buffer | ir.View]
    names: Mapping[int, str]  # of the tensors that the model holds, by id
    passes_checks: Callable[[Point], bool]  # whether its graph runs on the example, resized

    def shape_of(self, path: Path) -> tuple[ix.Index, ...]:
        return tuple(by_name(size, self.sizes) for size in self.outputs[path].sizes)


class Lowered(NamedTuple):
    graph: fx.GraphModule  # as it was captured
    program: ir.Program
    inputs: list[tuple[Any, fx.Node]]  # of the graph: each real value, with its placeholder
    written: Mapping[int, Stack]  # by position, with the line of a write
    frozen: Sequence[int]
    results: Sequence[int]  # for each output of the graph, its position among the program's


class Lowering:
    """The stages after capture, up to the loop program. It notes the `causes` that keep a graph from native code."""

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
        if job.joint.trains or not all(isinstance(each, ResultRef) for each in wrapper.outputs):
            if self._variable is not None:
                raise UnsupportedError("it records gradients for a later backward pass")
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
        return Lowered(
            graph,
            programs[0],
            [*zip(inputs, nodes)],
            dict.fromkeys(job.joint.written, stack),
            list(job.weights),
            results,
        )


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
        elif here:
            causes += [
                Break(f"the operator {each.operator} has no native code: {each.reason}", "", stack)
                for each in named or here
            ]
        else:
            causes.append(Break(f"the call of `{name}` has no native code", "", stack))
    return causes


def trace_case(call: ExampleCall, point: Point, options: Options, target: Target, state: Collection[int]) -> Case:
    """`state` has the ids of the tensors that other cases write."""
    blanks = [each.blank(point) for each in call.arguments]
    positions = {id(tensor): at for at, tensor in enumerate(blanks)}
    stages = Lowering(target, {*positions, *state})
    owner = getattr(call.model, "__self__", call.model)
    retrace = RetraceState(options, History(), {}, True, owner if isinstance(owner, torch.nn.Module) else None)
    try:
        whole = capture_whole((call.model, *call.with_tensors(blanks)), retrace, stages)
    except synchronous(NotWholeError) as stop:
        raise RefusedError([stop.why], is_cut_short=True, raises=stop.raises) from None
    causes, lowered = [*whole.effects, *stages.causes], stages.lowered
    for at, stack in lowered.written.items() if lowered else ():
        assert lowered is not None
        if (position := positions.get(id(real := lowered.inputs[at][0]))) is not None:
            if real is not (argument := call.arguments[position]).example:
                causes.append(Break(f"it writes its argument {argument.name!r} in place", _WRITES_ARGUMENT, stack))
    if not causes and lowered is None:
        causes.append(Break("it returns no tensor and writes none", "", ()))
    if causes or lowered is None:
        raise RefusedError(causes)
    return _case(call, point, blanks, whole, lowered)


def _case(call: ExampleCall, point: Point, blanks: Sequence[Tensor], whole: WholeCall, lowered: Lowered) -> Case:
    marked = {(id(blank), each.axis): each for blank, given in zip(blanks, call.arguments) for each in given.dimensions}
    places = {
        symbol: (id(tensor), axis) for symbol, (tensor, axis) in (whole.sizes.dimensions if whole.sizes else {}).items()
    }
    symbols = {symbol: marked[place] for symbol, place in places.items() if place in marked}
    domain = DomainBuilder(call.dimensions, point, whole.sizes, symbols)
    for (tensor, axis), dimension in marked.items():
        if tensor in whole.shapes:
            domain.has_size(dimension, whole.shapes[tensor][axis])

    program, positions = lowered.program, {id(tensor): at for at, tensor in enumerate(blanks)}
    arguments, held, sizes = {}, {}, {}
    form = lambda node: expression(node.meta["example_value"])
    for at, (given, (real, node)) in enumerate(zip(program.inputs, lowered.inputs, strict=True)):
        if isinstance(given, ir.Scalar) and given.type is float:
            domain.compute(given, form(node), real, stack_of(node))
        elif isinstance(given, ir.Scalar):
            sizes[given.name] = domain.integer(form(node), real, stack_of(node))
        elif given is not None and id(real) in positions:
            arguments[given.name] = positions[id(real)]
        elif given is not None and at not in lowered.frozen:
            held[given.name] = real
    outputs = {path: program.outputs[at] for path, at in zip(whole.paths, lowered.results, strict=True)}
    shapes = [each.sizes for each in outputs.values()]
    shapes += [each.sizes for step in program.steps for each in analysis.writes(step)]
    if any(symbol.name not in sizes for shape in shapes for size in shape for symbol in ix.symbols_of(size)):
        found = (call.stacks[0] for call in analysis.calls_in(program.steps) if call.stacks)
        raise RefusedError(
            [Break("a size depends on data, or on a loop's turn", "Pad, or use a mask.", next(found, ()))]
        )
    written = {id(lowered.inputs[at][0]): lowered.inputs[at][0] for at in lowered.written}
    frozen = [lowered.inputs[at][0] for at in lowered.frozen]
    finished = domain.finish()

    def passes_checks(other: Point) -> bool:
        def operand(real: Any, node: fx.Node) -> Any:
            if id(real) in positions and isinstance(real, Tensor):
                return call.arguments[positions[id(real)]].resized(other)
            if type(real) is int:
                return value_at(domain.integer(form(node), real), other)
            return real.clone() if id(real) in written else real

        with suppress(Exception), quiet():
            run = pipeline.captured_transaction(lowered.graph, (), (), ()).load()
            run(*(operand(*each) for each in lowered.inputs))
            return True
        return False

    return Case(
        point,
        finished,
        program,
        arguments,
        held,
        written,
        frozen,
        sizes,
        domain.prologue,
        outputs,
        whole.names,
        passes_checks,
    )
