"""A case: the model traced at some sizes and lowered to a loop program, with the domain of sizes that it serves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from firesteel import pipeline
from firesteel.capture.interpreter.exits import RetraceState
from firesteel.capture.whole.attempt import NotWholeError, WholeCall, capture_whole
from firesteel.capture.whole.results import Path
from firesteel.exporting.arguments import ExampleCall, Point
from firesteel.exporting.domains import Domain, DomainBuilder, by_name, value_at
from firesteel.exporting.lowering import Lowered, Lowering
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.target import Target
from firesteel.options import Options
from firesteel.process.quiet import quiet
from firesteel.report.journal import Break
from firesteel.runtime.history import History
from firesteel.support.fx_nodes import stack_of
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.records import record
from firesteel.torch_api.symbolic import expression

_WRITES_ARGUMENT = "Clone it first. To keep it between calls, make it a buffer of the module."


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


def trace_case(call: ExampleCall, point: Point, options: Options, target: Target, state: Collection[int]) -> Case:
    """`state` has the ids of the tensors that other cases write."""
    blanks = [each.blank(point) for each in call.arguments]
    stages = Lowering(target, {*map(id, blanks), *state})
    owner = getattr(call.model, "__self__", call.model)
    retrace = RetraceState(options, History(), {}, True, owner if isinstance(owner, torch.nn.Module) else None)
    try:
        whole = capture_whole((call.model, *call.with_tensors(blanks)), retrace, stages)
    except synchronous(NotWholeError) as stop:
        raise RefusedError([stop.why], is_cut_short=True, raises=stop.raises) from None
    causes = [*whole.effects, *stages.causes]
    if (lowered := stages.lowered) is None:
        raise RefusedError(causes or [Break("it returns no tensor and writes none", "", ())])
    copies = {id(blank): each.name for blank, each in zip(blanks, call.arguments) if blank is not each.example}
    for at, stack in lowered.written.items():
        if (name := copies.get(id(lowered.inputs[at][0]))) is not None:
            causes.append(Break(f"it writes its argument {name!r} in place", _WRITES_ARGUMENT, stack))
    if causes:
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
    for margin in program.assumptions:
        domain.assume(by_name(margin, sizes))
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
