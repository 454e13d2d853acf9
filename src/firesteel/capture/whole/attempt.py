"""Traces a call to its end, and gives its graph with all else that Python would have had to do around it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from firesteel.capture.builtins.iteration import SteppedIterators
from firesteel.capture.bytecode.instructions import Op
from firesteel.capture.cached_calls import FirstQuery
from firesteel.capture.emit import side_effects
from firesteel.capture.emit.epilogue import EpilogueWriter, SideEffect
from firesteel.capture.interpreter import exits
from firesteel.capture.interpreter.environment import Moment
from firesteel.capture.interpreter.exits import RetraceState, SideExit
from firesteel.capture.interpreter.values import Concrete, Const, Value, is_const, is_plain
from firesteel.capture.rolling.planner import RollingTracer
from firesteel.capture.segments import LaterStages, TraceAttempt, until_done
from firesteel.capture.whole.results import Path, call_for_tensors
from firesteel.capture.whole.size_guards import SizeFacts, size_facts
from firesteel.guards.helpers import SCOPE, read_field, same_value
from firesteel.guards.sources import AttrSource, CallSource, ItemSource, LiteralSource, MethodSource, Source
from firesteel.report.journal import Break
from firesteel.runtime.polyfills.operations import NULL
from firesteel.runtime.polyfills.stdlib import warn_at
from firesteel.runtime.segment import Place, Segment
from firesteel.support.interrupts import suppress
from firesteel.support.lines import Stack, is_in_torch
from firesteel.torch_api.symbolic import expression

_PLUMBING = ("_modules", "_parameters", "_buffers", "cell_contents")
_SIDE_EFFECT = "it changes a Python object that outlives the call"
_WEIGHT_HOOKS = os.path.join("torch", "nn", "utils", "")
_REMOVE_HOOK = "Make the weight permanent first, with `remove_weight_norm`, `remove_spectral_norm` or `prune.remove`."
_IN_PYTHON = "only Python can run this, since it is a custom operator, or reads or changes something outside the graph"
_WARM_UP = "If only the first call does this, call the model once before exporting it."
_KEEP_STATE = f"Keep state in a tensor that is written in place, as by `copy_`. {_WARM_UP}"


class NotWholeError(Exception):
    """Python would have to run in the middle of the call."""

    def __init__(self, why: Break, *, raises: bool) -> None:
        self.why = why
        self.raises = raises  # the call itself fails there


class WholeCall(NamedTuple):
    paths: list[Path]  # in the call's result, of the graph's outputs
    effects: list[Break]
    names: dict[int, str]  # by which the program reached each tensor, by its id
    shapes: dict[int, list[Any]]  # likewise: ints and sympy expressions
    sizes: SizeFacts | None


def capture_whole(call: tuple[Any, ...], retrace: RetraceState, backend: LaterStages) -> WholeCall:
    """`call` is the callable, its arguments and its keywords. None of it runs, but for a `FirstQuery`."""
    queried: list[Callable[[], object]] = []
    return until_done(lambda: _WholeAttempt(call, retrace, backend, queried), _WholeAttempt.whole)


def capture_surveyed(
    chain: Sequence[Place], inputs: tuple[Any, ...], retrace: RetraceState, backend: LaterStages
) -> tuple[Segment, list[Break]]:
    """Capture a segment as usual, and list what it leaves to Python."""

    def finish(attempt: _SurveyAttempt) -> tuple[Segment, list[Break]]:
        segment = attempt.run()
        why = (
            segment.exit
            and not isinstance(retrace.stop, exits.WillRaise)
            and (segment.exit.why or (retrace.stop and _reason_for(retrace.stop)))
        )
        return segment, [*attempt.effects, *([why] if why else [])]

    return until_done(lambda: _SurveyAttempt(chain, inputs, retrace, backend), finish)


def _reason_for(stop: SideExit) -> Break | None:
    if isinstance(stop, exits.Split):
        return None
    return Break(stop.reason or _IN_PYTHON, stop.hint if stop.reason else "Move it out of the model.", stop.stack)


class _LocatingTracer(RollingTracer):
    """Notes the user's line for each write, and for each assumption that torch makes of sizes."""

    def __init__(self, retrace: RetraceState) -> None:
        self.moments: dict[Moment, Stack] = {}
        self.assumed_at: list[Stack] = []
        self.last_stack: Stack = ()  # of the user's last `return`
        super().__init__(retrace)

    def now(self) -> Moment:
        self.moments[moment := super().now()] = self.stack()
        return moment

    def advance(self, floor: int = 0) -> Value | None:
        if self.instruction.op is Op.RETURN and (stack := self.stack()) and not is_in_torch(stack[-1].file):
            self.last_stack = stack
        result = super().advance(floor)
        if self.graph.has_inputs and (fakes := self.graph.inputs.fakes).mode.has_symbols:
            if new := len(fakes.env.guards) - len(self.assumed_at):
                self.assumed_at += [self.stack()] * new
        return result


class _SurveyAttempt(TraceAttempt):
    tracer_type = _LocatingTracer
    tracer: _LocatingTracer
    effects: Sequence[Break] = ()

    def _replay(self) -> EpilogueWriter:
        writer = super()._replay()
        self.effects = list(self._effects(writer))
        return writer

    def _effects(self, writer: EpilogueWriter) -> Iterator[Break]:
        if self.tracer.scratch(SteppedIterators):
            yield Break("it advances an iterator that outlives the call", _KEEP_STATE, ())
        idle = set(_idle_writes(self.tracer))
        for line in writer.lines:
            if isinstance(line, SideEffect) and line.moment and line.moment not in idle:
                stack = self.tracer.moments[line.moment]
                is_in_a_hook = any(_WEIGHT_HOOKS in each.file for each in stack)
                yield Break(_SIDE_EFFECT, _REMOVE_HOOK if is_in_a_hook else _KEEP_STATE, stack)


def _idle_writes(tracer: RollingTracer) -> Iterator[Moment]:
    """Yield the writes to each place that ends up as it was, as a flag does that is set and cleared, and warnings."""

    def is_as_before(new: Value | None, old: object) -> bool:
        if not isinstance(new, Concrete):
            return new is None and old is NULL
        return new.obj is old or (type(new.obj) is type(old) and is_plain(type(old)) and same_value(new.obj, old))

    for table in tracer.edited:
        if isinstance(table.real, Mapping) and all(tracer.env.is_settled(key) for key, _ in table.edits):
            keys = [tracer.constant(key) for key, _ in table.edits]
            last = {key: value for key, (_, value) in zip(keys, table.edits)}
            old = dict(dict.items(table.real) if isinstance(table.real, dict) else table.real)
            yield from (at for key, at in zip(keys, table.moments) if is_as_before(last[key], old.get(key, NULL)))
    for write in tracer.env.writes:  # only the last one to a field is replayed
        if is_const(write.operands[0], warn_at):
            yield write.moment
        if type(write.target) is tuple and is_as_before(
            write.operands[-1], read_field(write.target[0].obj, write.target[1])
        ):
            yield write.moment


class _WholeAttempt(_SurveyAttempt):
    outermost = staticmethod(call_for_tensors)

    def __init__(self, call: tuple[Any, ...], retrace: RetraceState, backend: LaterStages, queried: list[Any]) -> None:
        super().__init__((), call, retrace, backend)
        self._call, self._queried = call, queried

    def _stop_at(self, step: int, stop: SideExit) -> NoReturn:
        if isinstance(stop, FirstQuery) and stop.function not in self._queried:
            self._queried.append(stop.function)
            with suppress(Exception):  # the next attempt then stops here
                stop.function()
            self.retrace.restart()
        stop.stack = stop.stack or self.tracer.stack() or self.tracer.last_stack
        why = _reason_for(stop) or Break("a loop or a finalizer splits the graph here", "", stop.stack)
        raise NotWholeError(why, raises=isinstance(stop, exits.WillRaise)) from None

    def whole(self) -> WholeCall:
        tracer, writer = self.tracer, EpilogueWriter(self.tracer)
        try:
            result = self._trace()
            assert result is not None
            pairs = [tracer.items(each).all() for each in tracer.items(result).all()]
            writer.names(tensor for _, tensor in pairs)
            outputs = list(writer.outputs)
            side_effects.replay_mutations(writer)
            writer.replay_writes()
            writer.outputs = outputs  # without what only those writes need
            self._compile_graph(writer)
        except exits.Rewind:
            self._stop_at(tracer.step, exits.RunInCPython())
        except exits.RunEagerly as stop:
            self._stop_at(tracer.step, stop)
        paths = [path.obj for path, _ in pairs if isinstance(path, Const)]
        effects = list(self._effects(writer))
        if not tracer.graph.has_inputs:
            return WholeCall(paths, effects, {}, {}, None)
        inputs = tracer.graph.inputs
        inputs.single_row.settle([], [])
        inputs.require_guards_to_hold()
        tensors = {key: inputs.all[op] for key, op in inputs.tensors.items()}
        form = lambda size: expression(size) if isinstance(size, torch.SymInt) else size
        bindings = {name: reference.binding for name, reference in tracer.env.references.items()}
        scope = {**SCOPE, **bindings, **dict(zip(self.parameters, self._call))}
        return WholeCall(
            paths,
            effects,
            {key: _name_of(given.source) for key, given in tensors.items()},
            {key: list(map(form, given.sizes)) for key, given in tensors.items()},
            size_facts(inputs, scope, tracer.assumed_at),
        )


def _name_of(source: Source) -> str:
    """Give the attributes and keys on a path, as a `state_dict` would."""
    steps: list[object] = []
    while source.operands:
        match source:
            case (
                AttrSource(_, step) | ItemSource(_, LiteralSource(step)) | MethodSource(_, _, (LiteralSource(step), *_))
            ):
                steps.append(step)
        source = source.operands[min(isinstance(source, CallSource), len(source.operands) - 1)]
    return ".".join(str(step) for step in reversed(steps) if step not in _PLUMBING and not str(step).startswith("__"))
