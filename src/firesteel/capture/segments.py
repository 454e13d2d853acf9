"""Captures one segment: traces until a return or a side exit, and assembles the function for that region."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import CodeType
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import torch
from torch import fx

import firesteel.capture.blocks.repeats
import firesteel.capture.builtins
import firesteel.capture.emit.reconstruct
import firesteel.capture.tensors.models  # noqa: F401
from firesteel.capture.blocks.outlining import outline
from firesteel.capture.bytecode.decode import decode
from firesteel.capture.bytecode.instructions import Op
from firesteel.capture.emit import side_effects
from firesteel.capture.emit.epilogue import EpilogueWriter, rehearsal_of
from firesteel.capture.emit.segment_source import assemble, write_opener
from firesteel.capture.gain import SEGMENT, estimate_gain, is_numpy
from firesteel.capture.interpreter import eval_loop, exits, lifetimes, limits
from firesteel.capture.interpreter.exits import Raised, Restart, RetraceState, RunEagerly, RunInCPython, SideExit, Split
from firesteel.capture.interpreter.frames import DeadSlot, Frame
from firesteel.capture.interpreter.interrupt_handlers import HandlerTracker
from firesteel.capture.interpreter.tracer import models_on_demand
from firesteel.capture.interpreter.values import ABSENT, Concrete, Const, Known, Value, Virtual
from firesteel.capture.rolling.planner import RollingTracer
from firesteel.capture.tensors.recording.tensor_tracer import GraphCall
from firesteel.errors import FiresteelError, GraphBreakError
from firesteel.guards.guard_map import GuardMap
from firesteel.guards.sources import RootSource, Source, is_input
from firesteel.guards.table import GuardTable
from firesteel.options import Options
from firesteel.platform import Image
from firesteel.process.quiet import quiet
from firesteel.process.shield import is_only_thread
from firesteel.report import events
from firesteel.report.journal import Break
from firesteel.runtime.artifact import CompiledGraph
from firesteel.runtime.cache.references import Reference
from firesteel.runtime.cache.segment_cache import Opener
from firesteel.runtime.polyfills.operations import invoke
from firesteel.runtime.segment import MOST_CALLERS, Action, Exit, Place, Record, Rehearsal, Segment
from firesteel.support.interrupts import synchronous
from firesteel.support.lines import format_stack, is_own
from firesteel.support.source import block

CALLS = (Op.APPLY, Op.CALL, Op.CALL_STAR)
RACES = (LookupError, RuntimeError)  # from a container that another thread changes between two looks at it
MOST_RACES = 3
LABELLED_DEPTH = 16  # of the frames whose locals lend their names to sources in messages
RECEIVER = RootSource("target").attribute("__self__")  # of a compiled method
STEPS_BETWEEN_CHECKS = 64  # of the limits

Attempt = TypeVar("Attempt", bound="TraceAttempt")
Result = TypeVar("Result")


@models_on_demand("numpy", torch.Tensor.numpy, torch.from_numpy)
@cache
def _import_numpy_models() -> None:
    """torch imports NumPy if it is installed. Before version 2, its dtypes followed from values."""
    if (numpy := sys.modules.get("numpy")) and not numpy.__version__.startswith("1."):
        import firesteel.capture.emit.numpy_objects
        import firesteel.capture.tensors.arrays.models  # noqa: F401


class LaterStages(Protocol):
    """What capture needs of the later stages."""

    def compile_graph(self, graph: fx.GraphModule, inputs: list[Any], options: Options) -> CompiledGraph: ...

    def guard_loop(self) -> Image | None:
        """Return the code that checks a table of guards, or None to have them all checked in Python."""


class Captured(NamedTuple):
    segment: Segment
    references: list[Reference]
    rehearsal: Rehearsal | None
    opener: Callable[[], Opener | None]  # for the disk cache
    shared: fx.GraphModule | None  # the graph, if its code is an earlier variant's


def capture(chain: Sequence[Place], inputs: tuple[Any, ...], retrace: RetraceState, backend: LaterStages) -> Captured:
    return until_done(lambda: TraceAttempt(chain, inputs, retrace, backend), TraceAttempt.captured)


def until_done(new_attempt: Callable[[], Attempt], finish: Callable[[Attempt], Result]) -> Result:
    """Make attempts until one does not ask for another."""
    races = 0
    while True:
        attempt = new_attempt()
        try:
            return finish(attempt)
        except Restart:
            continue
        except FiresteelError:
            raise
        except synchronous(Exception) as error:
            if isinstance(error, RACES) and races < MOST_RACES and attempt.is_tracing and not is_only_thread():
                races += 1
                attempt.retrace.forget_stop()
                continue
            error.add_note(format_stack(attempt.tracer.stack()))
            raise
        finally:
            attempt.tracer.close()


def _as_break(stop: SideExit) -> Break:
    return Break(stop.reason, stop.hint, stop.stack)


def _is_at_boundary(frame: Frame) -> bool:
    """Whether CPython could take over before the frame's next instruction."""
    instructions = frame.listing.instructions
    return instructions[frame.index].offset is not None or instructions[frame.index - 1].op in CALLS


class TraceAttempt:
    """One pass of the tracer. One attempt finds a side exit, and the next stops before it, free of its effects."""

    tracer_type = RollingTracer
    outermost: Callable[..., Any] = staticmethod(invoke)  # the function whose frame a call starts in

    def __init__(
        self, chain: Sequence[Place], inputs: tuple[Any, ...], retrace: RetraceState, backend: LaterStages
    ) -> None:
        self.retrace, self.backend = retrace, backend
        self.first_code: CodeType | None = None  # the user's code in which the segment starts
        self.tracer = self.tracer_type(retrace)
        self.parameters = ["frames"] if chain else ["target", "args", "kwargs"]
        self.labels: dict[str, str] = {}  # the user's names for sources
        self.given: dict[Frame, tuple[int, list[Value], Source]] = {}
        self.boundaries: list[int] = []  # for each step, the last step before which CPython could take over
        self.is_call: list[bool] = []
        self.is_tracing = True  # until the back end is called
        self.rehearsal: Rehearsal | None = None
        self.shared: fx.GraphModule | None = None
        if chain:
            self._enter_chain(chain, inputs[0])
        else:
            self._enter_call(*inputs)

    def _enter_call(self, target: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        known = self.tracer.env.known
        arguments = known(args, RootSource("args"), typed=True), known(kwargs, RootSource("kwargs"), typed=True)
        frame = self.tracer.inline(self.outermost, known(target, RootSource("target")), *arguments)
        assert isinstance(frame, Frame)
        self.tracer.enter(frame)

    def _enter_chain(self, chain: Sequence[Place], records: list[Record]) -> None:
        env = self.tracer.env
        for position, (place, real) in enumerate(zip(chain, records, strict=True)):
            source = RootSource("frames").item(position)
            record: list[Value] = [env.known(obj, source.item(slot)) for slot, obj in enumerate(real)]
            function = record[0] = env.known(real[0], source.item(0))
            if is_own(place.code) and real[0].__closure__ is None and "<" not in place.code.co_qualname:
                record[0] = Const(real[0])
            function.typed = True
            env.set_source(place.code, partial(function.source.attribute, "__code__"))
            env.slots.update(record[2:])
            frame = Frame.from_record(decode(place.code), place.index, record)
            self.given[frame] = (place.index, record, source)
            for value in record[2:]:
                env.loosen(value)
            self.tracer.enter(frame)
            self._label(frame)

    def _label(self, frame: Frame) -> None:
        code = frame.listing.code
        if not frame.is_own:
            self.first_code = code if self.given else self.first_code or code
            for name, value in zip(frame.listing.slot_names, frame.slots, strict=True):
                if type(value) is Known and (is_input(value.source) or value.source == RECEIVER):
                    self.labels.setdefault(value.source.text, name)

    # Tracing

    def captured(self) -> Captured:
        segment, env = self.run(), self.tracer.env
        opener = partial(write_opener, segment, self.parameters, list(env.guards.values()))
        return Captured(segment, list(env.references.values()), self.rehearsal, opener, self.shared)

    def run(self) -> Segment:
        try:
            result = self._trace()
            return self._end_at_exit() if result is None else self._end_with(result)
        except exits.Rewind as rewind:
            self._stop_at(rewind.step, RunInCPython())
        except RunEagerly as stop:
            stop.stack = stop.stack or self.tracer.stack()
            self._refuse_if_whole(stop)
            exit = Exit(Action.EAGER, why=_as_break(stop))
            return self._assemble(EpilogueWriter(self.tracer), None, "(), None", exit)

    def _trace(self) -> Value | None:
        """Return the result of the outermost frame, or None at the planned exit."""
        tracer, retrace = self.tracer, self.retrace
        boundary = 0
        handlers = None if retrace.options.fullgraph else HandlerTracker(tracer.frames)
        while tracer.step != retrace.stop_step:
            frame = tracer.frames[-1]
            if _is_at_boundary(frame):
                boundary = tracer.step
            self.boundaries.append(boundary)
            self.is_call.append(frame.listing.instructions[frame.index].op in CALLS)
            if frame.index == 0 and len(tracer.frames) < LABELLED_DEPTH:
                self._label(frame)
            try:
                if retrace.split_loops and (planned := retrace.split_loops.get(frame.loop_key(frame.index))):
                    if tracer.step or not isinstance(planned, Split):  # or else the segment starts at this header
                        raise type(planned)(*planned.args)
                if tracer.lifetimes.watched and boundary == tracer.step and tracer.lifetimes.is_finalizer_due():
                    raise Split
                if not tracer.step % STEPS_BETWEEN_CHECKS:
                    tracer.check_work()
                    if tracer.graph.size > limits.MAX_NODES:
                        reason = f"the graph grows past {limits.MAX_NODES} operations"
                        raise RunEagerly(reason, "Compile the repeated part on its own.")
                size = tracer.graph.size
                if (result := tracer.advance()) is not None:
                    return result
                if handlers and tracer.graph.size > size and handlers.must_end_before_operator(tracer.frames):
                    if boundary:
                        raise Split
            except RunEagerly:
                raise
            except SideExit as stop:
                stop.stack = tracer.stack()
                tracer.reconsider(stop)
                self._stop_at(tracer.builtin_step() if isinstance(stop, exits.WillRaise) else tracer.step, stop)
            except Raised as raised:
                if raised.error not in tracer.raised_at:
                    self._stop_at(tracer.step, RunInCPython())
                self._stop_at(tracer.raised_at[raised.error], exits.WillRaise("an operation that was expected to fail"))
            tracer.step += 1
        if not self._can_stop_as_planned():
            retrace.restart()
        return None

    def _can_stop_as_planned(self) -> bool:
        """Check the instruction at the exit, which may differ if a thread has changed what the program reads."""
        tracer, stop = self.tracer, self.retrace.stop
        assert stop is not None
        if stop.finishes or isinstance(stop, Split):
            return not tracer.step or _is_at_boundary(tracer.frames[-1])
        return tracer.instruction.op in CALLS

    def _stop_at(self, step: int, stop: SideExit) -> NoReturn:
        """Retrace up to this exit. CPython can run a call on its own; for anything else, it takes over the frame."""
        self._refuse_if_whole(stop)
        if isinstance(stop, Split) and self.given and not self.boundaries[step]:
            stop = RunInCPython()  # the next segment would start where this one does
        if not isinstance(stop, Split):
            stop.finishes = stop.finishes or not self.is_call[step]
        self.retrace.stop_before(self.boundaries[step] if stop.finishes or isinstance(stop, Split) else step, stop)
        raise Restart from None

    def _refuse_if_whole(self, stop: SideExit) -> None:
        if isinstance(stop, exits.GraphBreak) and self.retrace.options.fullgraph:
            raise GraphBreakError(str(_as_break(stop))) from None

    # Ending

    def _end_with(self, result: Value) -> Segment:
        writer = self._replay()
        outcome = writer.names([result])
        users = [frame for frame in self.given if not frame.is_own]
        outermost = [frame for frame in self.given if frame.is_own or frame is users[0]]  # whose slots go last
        self.tracer.lifetimes.guard(outermost, result)
        graph = self._compile_graph(writer)
        segment = self._assemble(writer, graph, outcome, None)
        if self.retrace.options.checks_capture:
            inputs = [writer.read(source) for source in graph.inputs] if graph else []
            resumed = [frame.listing for frame in self.given]
            self.rehearsal = rehearsal_of(writer, self.parameters, inputs, outcome, resumed)
        return segment

    def _end_at_exit(self) -> Segment:
        tracer, stop = self.tracer, self.retrace.stop
        assert stop is not None
        writer = self._replay()
        frames, frame = list(tracer.frames), tracer.frames[-1]
        tracer.lifetimes.guard(frames)
        action = Action.FINISH if stop.finishes else Action.CONTINUE if isinstance(stop, Split) else Action.CALL
        index, stack = frame.index, list(frame.stack)
        call = self._write_call(writer, frame) if action is Action.CALL else "None"
        for value in [value for each in frames for value in each.record() if not isinstance(value, Concrete)]:
            if not (type(value) is Virtual and value.cls is DeadSlot):  # which keeps what the others have built
                writer.name(value)
        records = ", ".join(self._write_frame(writer, each) for each in frames)
        users = [position for position, each in enumerate(frames) if not each.is_own]
        callers = tuple((at, frames[at].lines()[-1].number) for at in reversed(users[-MOST_CALLERS:]))
        stop.stack = stop.stack or tracer.stack()
        should_raise = isinstance(stop, exits.WillRaise) and action is Action.CALL
        why = _as_break(stop) if should_raise or isinstance(stop, exits.GraphBreak) else None
        exit = Exit(action, tuple(each.index for each in frames), callers, why, should_raise)
        graph = self._compile_graph(writer)
        if action is not Action.CONTINUE:
            # The stop is needed only for operands like these, so trace it once more for their guards.
            frame.index, frame.stack = index, stack
            with contextlib.suppress(SideExit, Raised, Restart):
                tracer.advance()
                while should_raise and len(tracer.frames) > len(frames):  # it fails inside a polyfill
                    tracer.advance(len(frames))
        return self._assemble(writer, graph, f"[{records}], {call}", exit)

    def _replay(self) -> EpilogueWriter:
        if (step := side_effects.last_urgent_write(self.tracer, may_split_graph=not self.given)) is not None:
            later = (at for at in range(step + 1, len(self.boundaries)) if self.boundaries[at] == at)
            if boundary := next(later, None):
                self._stop_at(boundary, Split())
        writer = EpilogueWriter(self.tracer)
        side_effects.replay_mutations(writer)
        writer.replay_writes()
        side_effects.guard_aliasing(writer)
        return writer

    def _write_call(self, writer: EpilogueWriter, frame: Frame) -> str:
        instruction = self.tracer.instruction
        frame.index += 1
        if instruction.op is Op.CALL_STAR:
            callee, iterable, keywords = eval_loop.take_star_call(self.tracer, frame, instruction)
            named = "{}" if keywords is ABSENT else writer.name(keywords)
            return f"({writer.name(callee)}, {writer.name(iterable)}, {named})"
        callee, args, kwargs = eval_loop.take_call(self.tracer, frame, instruction)
        named = ", ".join(f"{name!a}: {writer.name(value)}" for name, value in kwargs.items())
        return f"({writer.name(callee)}, ({writer.names(args)}), {{{named}}})"

    def _write_frame(self, writer: EpilogueWriter, frame: Frame) -> str:
        record = frame.record()
        if frame in self.given and self.given[frame][:2] == (frame.index, record):
            return writer.read(self.given[frame][2])
        return f"[{writer.names(record)}]"

    def _compile_graph(self, writer: EpilogueWriter) -> GraphCall | None:
        lifetimes.check_dropped(self.tracer, writer.built)
        self.is_tracing = False
        self.tracer.headers = set()  # the step at an exit is traced once more, for its guards alone
        graph = self.tracer.graph.compile(writer.outputs, self.backend.compile_graph, partial(outline, self.tracer))
        writer.replay_writes()
        return graph

    def _assemble(self, writer: EpilogueWriter, graph: GraphCall | None, outcome: str, exit: Exit | None) -> Segment:
        env = self.tracer.env
        epilogue_reads = dict(writer.reads)  # without the graph's inputs
        body = [*_graph_call(writer, graph), *map(str, writer.lines), f"return {outcome}"]
        self.tracer.graph.guard()
        env.guard_identities()
        loop = self.backend.guard_loop()
        assumptions = list(env.guards.values())
        made = assemble(self.parameters, assumptions, writer.reads, body, self.labels, tabulate=bool(loop))
        bindings = {name: reference.binding for name, reference in env.references.items()}
        segment = Segment.from_source(made.source, bindings, exit, made.guards, made.quick_source)
        if loop and made.rows:
            segment.use_table(GuardTable(loop, made.rows))
        if graph is not None:
            segment.use(graph.compiled)
            segment.graph_key, self.shared = graph.sharing
            segment.shares_graph = self.shared is not None
        ops = self.tracer.graph.ops if graph else ()
        segment.gain = estimate_gain(ops, writer.outputs, self.tracer.step)
        if exit is None and not self.given and not is_numpy(ops):
            if segment.gain < (0 if graph is None else -SEGMENT):
                events.too_small(has_graph=graph is not None)
            segment.gain = max(segment.gain, 0)  # it never rests, since it would still pay for its guards
        events.segment_made(segment, self.first_code, _describe_epilogue(writer.lines, epilogue_reads, segment.guards))
        return segment


def _describe_epilogue(lines: Sequence[object], reads: Mapping[Source, str], guards: GuardMap) -> Iterator[str]:
    """Yield the statements after the graph, and then the user's words for the variables that the guards have read."""
    if lines:
        yield from map(str, lines)
        yield from (f"  where {name} is {guards.word(source)}" for source, name in reads.items())


def _graph_call(writer: EpilogueWriter, graph: GraphCall | None) -> list[str]:
    if graph is None:
        return []
    outputs = "".join(f"{writer.built[output]}, " for output in writer.outputs)
    call = f"{outputs}{'= ' if outputs else ''}graph({', '.join(map(writer.read, graph.inputs))})"
    if writer.tracer.graph.replays_warnings:
        call = f"with {writer.refer_to(quiet)}(): {call}"
    return [*block("try", [call]), *block("except Exception as error", ["return unless_interrupted(error)"])]
