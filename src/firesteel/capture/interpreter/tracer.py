"""The interpreter: it steps through frames, and offers models the object protocol."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from firesteel.capture.bytecode.instructions import Instruction
from firesteel.capture.interpreter import calls, containers, folding, limits
from firesteel.capture.interpreter.environment import Environment, Moment
from firesteel.capture.interpreter.exits import GraphBreak, Raised, Rewind
from firesteel.capture.interpreter.frames import Frame, Outcome
from firesteel.capture.interpreter.lifetimes import Lifetimes
from firesteel.capture.interpreter.opcodes import HANDLERS, Returned
from firesteel.capture.interpreter.reach import parts, reachable
from firesteel.capture.interpreter.registry import Model
from firesteel.capture.interpreter.retrace import RetraceState
from firesteel.capture.interpreter.storage import Items, KnownItems, KnownTable, Table
from firesteel.capture.interpreter.values import DONE, NONE, Const, Known, Value, Virtual, is_const
from firesteel.capture.tensors.recording.tensor_tracer import Recorder
from firesteel.guards.sources import Source
from firesteel.report import trace_logs
from firesteel.runtime.polyfills import operations
from firesteel.support.lines import Stack

if TYPE_CHECKING:
    from firesteel.capture.builtins.real_iterators import Progress

T = TypeVar("T")


class Tracer:
    def __init__(self, retrace: RetraceState) -> None:
        self.retrace = retrace
        self.frames: list[Frame] = []
        self._moments = itertools.count()
        self.lifetimes = Lifetimes(self)
        self.env: Environment = Environment(self.stack, self.now, self.lifetimes.loosen)
        self.graph = Recorder(self)
        self.step = 0  # outermost instructions begun; those of a nested run belong to one such step
        self.work = 0  # all instructions since the graph last grew
        self.raised_at: dict[Value, int] = {}  # the step that raised each virtual exception
        self.loosely_worded: set[Value] = set()  # those that a model raised in place of a builtin
        self.made_at: dict[Value, int] = {}  # the step that made each virtual object that may need CPython to
        self.addresses: dict[Value, Value] = {}  # the real object of each number that `id()` gave
        self.edited: dict[KnownTable, None] = {}
        self.stepped: dict[Value, Progress] = {}  # the real iterators that were advanced
        self.namespaces: dict[type, Table] = {}
        self.class_attributes: dict[tuple[type, str], Value | None] = {}
        self.models: dict[int, tuple[object, Model | None]] = {}
        self.logger = trace_logs.trace_logger()  # None unless a log asks for each step
        self.state: dict[Hashable, Any] = {}
        self.serials = itertools.count(1)  # tell apart sources that would otherwise be equal

    def scratch(self, record: type[T]) -> T:
        """Return this trace's one instance of `record`, in which a model keeps state of its own."""
        if record not in self.state:
            self.state[record] = record()
        return cast(T, self.state[record])

    def close(self) -> None:
        """Let go of the user's objects now. The tracer is full of cycles, which would keep them until a collection."""
        self.env.close()
        for part in (self.graph, self.lifetimes, self):
            vars(part).clear()

    # Running

    def advance(self, floor: int = 0) -> Value | None:
        """Run one instruction. Give the result once the frame at `floor` returns; its errors escape as Raised."""
        frame = self.frames[-1]
        instruction = frame.listing.instructions[frame.index]
        frame.index += 1
        self.work += 1
        if self.logger:
            code, depth = frame.listing.code, len(frame.callers)
            self.logger.step(code, instruction.origin, instruction.line, depth, self.graph.size)
        try:
            outcome = HANDLERS[instruction.op](self, frame, instruction)
        except Raised as raised:
            self._unwind(raised, floor)
            return None
        if outcome is None:
            return None
        if type(outcome) is Frame:
            self.enter(outcome)
            return None
        if type(outcome) is Returned:
            self.frames.pop()
            if len(self.frames) == floor:
                return outcome.value
            outcome = outcome.value
        assert isinstance(outcome, Value), (instruction, outcome)
        self.frames[-1].stack.append(outcome)
        return None

    def enter(self, frame: Frame) -> None:
        limits.check_depth(self)
        if self.frames:
            frame.callers = self.frames[-1].lines()
            if frame.handled is NONE and not frame.is_generator:
                frame.handled = self.handled
        self.frames.append(frame)

    @property
    def handled(self) -> Value:
        """The exception that is being handled. A generator keeps only its own, since its consumer may change."""
        frame = self.frames[-1]
        if frame.is_generator and len(self.frames) > 1 and self.env.is_object(frame.handled, None):
            return self.frames[-2].handled
        return frame.handled

    def run(self, outcome: Outcome) -> Value:
        """The value of an outcome. A break in here hands the whole outermost instruction to CPython."""
        if not isinstance(outcome, Frame):
            return outcome
        floor = len(self.frames)
        self.enter(outcome)
        while (result := self.advance(floor)) is None:
            limits.check_nested_work(self)
        return result

    def note_raise(self, error: Virtual, handled: Value) -> None:
        """Make the exception that is being handled the context of `error`, without closing a cycle."""
        if error not in self.raised_at:
            self.raised_at[error] = self.builtin_step()
            if self.raised_at[error] != self.step and issubclass(error.cls, (TypeError, ValueError)):
                self.loosely_worded.add(error)
        if handled is error or self.env.is_object(handled, None):
            return
        link, seen = handled, set()
        while type(link) is Virtual and link not in seen:
            seen.add(link)
            if link.fields.get("__context__") is error:
                link.fields["__context__"] = NONE
            link = link.fields.get("__context__", NONE)
        error.fields["__context__"] = handled

    def builtin_step(self) -> int:
        """The step that called the builtin whose model is running, or else this one. CPython can run either whole."""
        own = itertools.takewhile(lambda frame: frame.is_own, reversed(self.frames))
        return min([self.step, *(frame.called_at for frame in own if frame.is_model and frame.called_at is not None)])

    def make_for_real(self, value: Value) -> NoReturn:
        """Trace again, and leave it to CPython to make this object."""
        raise Rewind(self.made_at[value])

    def _unwind(self, raised: Raised, floor: int) -> None:
        if type(raised.error) is Virtual and raised.error not in self.raised_at:
            self.note_raise(raised.error, self.handled)
        while len(self.frames) > floor:
            if self.frames[-1].catch(raised.error):
                return
            self.frames.pop()
        raise raised

    @property
    def instruction(self) -> Instruction:
        """The one that runs next."""
        frame = self.frames[-1]
        return frame.listing.instructions[frame.index]

    def stack(self) -> Stack:
        return self.frames[-1].lines() if self.frames else ()

    def now(self) -> Moment:
        graph = self.graph
        return Moment(next(self._moments), self.step, len(graph.steps), graph.has_inputs and len(graph.inputs.all))

    # The object protocol

    def call(self, callee: Value, args: Sequence[Value], kwargs: Mapping[str, Value] | None = None) -> Outcome:
        return calls.call(self, callee, args, kwargs or {})

    def inline(self, function: Callable[..., Any] | Value, /, *args: Value, **kwargs: Value) -> Outcome:
        """Trace a function, whatever model is registered for it."""
        return calls.inline(self, function if isinstance(function, Value) else Const(function), args, kwargs)

    def apply(self, function: Callable[..., Any], /, *args: Value) -> Value:
        """Trace a call of a real function to its end, such as `apply(len, x)` or `apply(operator.add, a, b)`."""
        return self.run(calls.call(self, Const(function), args, {}))

    def attribute(self, obj: Value, name: str) -> Value:
        return self.apply(getattr, obj, Const(name))

    def truth(self, value: Value) -> bool:
        return bool(self.constant(self.apply(operator.truth, value)))

    def constant(self, value: Value) -> Any:
        """Specialise on a value: a number (a symbolic size too), string, class, or tuple or list of such."""
        return folding.constant(self, value)

    def compute(self, obj: object, template: str, *operands: Value) -> Known:
        """A value that each call works out afresh, ahead of the graph, from real operands. `obj` is today's."""
        return self.env.found(obj, Source(template, *map(self.env.source_of, operands)))

    def unpack(self, iterable: Value) -> list[Value]:
        """The items of any iterable."""
        if self.env.type_of(iterable) in containers.SEQUENCES:
            return list(self.items(iterable).all())
        iterator, items = self.apply(operations.loop_over, iterable), []
        while not is_const(item := self.apply(operations.step, iterator), DONE.obj):
            items.append(item)
            if len(items) > limits.MAX_ITEMS:
                raise GraphBreak(f"an iterable of more than {limits.MAX_ITEMS} items is consumed at once")
        return items

    def items(self, sequence: Value) -> Items:
        """The storage of a tuple, list, deque or range, or of an instance of a subclass."""
        return containers.items(self, sequence)

    def table(self, mapping: Value) -> Table:
        """The storage of a dict or set, or of an instance of a subclass."""
        return containers.table(self, mapping)

    def key(self, value: Value) -> Hashable:
        """Something that hashes and compares as `value` would."""
        return containers.key(self, value)

    def hashes_by_identity(self, cls: type) -> bool:
        return containers.hashes_by_identity(self, cls)

    def class_attribute(self, cls: type, name: str) -> Value | None:
        """What the MRO of `cls` holds under `name`, with no descriptor applied."""
        if (cls, name) not in self.class_attributes:
            self.class_attributes[cls, name] = containers.look_along(self, cls, 0, name)
        return self.class_attributes[cls, name]

    def footprint(self, values: Iterable[Value]) -> object:
        """Something that changes with each write to an object from outside, or to one that `values` lead to."""
        lists = [value.content for value in self.env.examined() if isinstance(value.content, KnownItems)]
        outside = len(self.env.writes), sum(len(table.edits) for table in self.edited)
        return outside, sum(items.version for items in lists), [parts(made) for made in reachable(values)]

    def note_edit(self, table: KnownTable) -> None:
        self.edited[table] = None
        if table.base is type:
            self.class_attributes.clear()
