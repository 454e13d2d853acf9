"""Carries one call from segment to segment, and has CPython run what lies between them."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, MethodType, TracebackType
from typing import Any, Protocol

from firesteel.errors import FiresteelError
from firesteel.report import events
from firesteel.report.journal import Break, journals
from firesteel.runtime.polyfills.operations import invoke
from firesteel.runtime.segment import MOST_CALLERS, Action, FirstCall, Place, Record, Segment
from firesteel.support.lines import is_own

Callers = Sequence[tuple[Place, FunctionType]]

_NO_RESULT: Any = object()
_CALLERS = slice(-2, -2 - MOST_CALLERS, -1)  # of the innermost frame, nearest first


class Handover(Protocol):
    """The operations on a frame that need its bytecode. `capture/bytecode/resume.py` implements them."""

    def finish(self, place: Place, frame: Record, callers: Callers) -> Any: ...
    def catch(self, place: Place, frame: Record, error: BaseException) -> tuple[int, int | None]: ...


class SegmentRunner(Protocol):
    """What a trampoline needs of its dispatcher."""

    @property
    def compiler(self) -> Handover: ...
    def resume(self, places: list[Place], frames: list[Record]) -> tuple[Segment | None, Any, int]: ...
    def report_late_break(self, found: Break) -> None: ...


class Trampoline:
    """The waiting frames of one call, outermost first. A segment takes over the innermost few.

    This is the hot path, so a frame is a bare list: its function at 0, its current exception at 1, its slots and its
    stack.
    """

    def __init__(self, dispatcher: SegmentRunner, segment: Segment, outcome: tuple[Any, ...]) -> None:
        self.dispatcher = dispatcher
        self.first = [(segment, outcome, 0)]  # until it is acted on
        self.places: list[Place] = []
        self.frames: list[Record] = []
        self.eager_above = sys.maxsize  # CPython runs the frames beyond this many
        self.gain = 0.0  # of the segments so far

    def run(self) -> Any:
        """Go on from the exit of a call's first segment, to the call's end."""
        while True:
            try:
                return self._go_on()
            except BaseException as error:
                if not self._unwind(error):
                    raise

    def _go_on(self) -> Any:
        while True:
            if self.first:
                result = self._leave(*self.first.pop())
            elif len(self.frames) > self.eager_above:
                result = self._finish_frame()
            else:
                self.eager_above = sys.maxsize
                result = self._leave(*self.dispatcher.resume(self.places, self.frames))
            if result is not _NO_RESULT:
                if not self.frames:
                    return result
                self.frames[-1].append(result)
                del result

    def _leave(self, segment: Segment | None, outcome: Any, count: int) -> Any:
        """Act on the outcome of a segment that was given `count` frames. Return what the innermost now awaits."""
        floor = len(self.frames) - count
        if segment is None:
            self.eager_above = floor
            return _NO_RESULT
        self.gain += segment.gain
        if isinstance(outcome, FirstCall):
            return outcome.run(lambda: self._finish_frames(floor))
        if len(outcome) == 1:
            del self.places[floor:], self.frames[floor:]
            return outcome[0]
        frames, call = outcome
        self.places[floor:], self.frames[floor:] = segment.places(frames), frames
        exit = segment.exit
        assert exit is not None
        if journals and exit.why and not exit.should_raise:
            events.break_taken(exit.why)
        if exit.action is not Action.CALL:
            return self._finish_frame() if exit.action is Action.FINISH else _NO_RESULT
        if len(self.frames) > sys.getrecursionlimit():
            raise RecursionError("maximum recursion depth exceeded")
        caller: Callable[..., Any] = invoke
        may_look_up = type(call[0]) in (FunctionType, MethodType)
        for position, line in exit.callers if may_look_up else exit.callers[:1]:
            call = call if caller is invoke else (caller, call, {})
            caller = fake_caller(frames[position][0], line)
        handled = self._handled()
        result = caller(*call) if handled is None else _call_while_handling(handled, caller, *call)
        if exit.should_raise and exit.why:
            self.dispatcher.report_late_break(exit.why)
        return result

    def _finish_frames(self, floor: int) -> Any:
        """Have CPython run the frames beyond the first `floor`, and return the result of the outermost of those."""
        while True:
            try:
                result = self._finish_frame()
            except BaseException as error:
                if not self._unwind(error, floor):
                    raise
                continue
            if len(self.frames) == floor:
                return result
            self.frames[-1].append(result)
            del result

    def _finish_frame(self) -> Any:
        finish, places, frames = self.dispatcher.compiler.finish, self.places, self.frames
        callers = [(place, frame[0]) for place, frame in zip(places[_CALLERS], frames[_CALLERS])]
        if len(frames) > 1 and frames[-1][1] is None and (handled := self._handled()) is not None:
            return _call_while_handling(handled, finish, places.pop(), frames.pop(), callers)
        return finish(places.pop(), frames.pop(), callers)

    def _handled(self) -> BaseException | None:
        """Return the exception being handled. If a generator's frame has none of its own, its consumer's shows."""
        frames = self.frames
        handled: BaseException | None = frames[-2][1] if frames[-1][1] is None and len(frames) > 1 else frames[-1][1]
        return handled

    def _unwind(self, error: BaseException, floor: int = 0) -> bool:
        """Drop frames, down to `floor` of them, until one has a handler for `error`. Return False if none has."""
        if isinstance(error, FiresteelError) or not isinstance(error, Exception):
            self.eager_above = 0  # after a refusal or Ctrl-C, run the clean-up without compiling it first
        if not isinstance(error, FiresteelError):
            _hide_own_frames(error)
        while len(self.frames) > floor:
            place, frame = self.places[-1], self.frames[-1]
            line, target = self.dispatcher.compiler.catch(place, frame, error)
            _add_to_traceback(error, frame[0], line)
            if target is not None:
                self.places[-1] = Place.at(place.code, target)
                break
            del self.places[-1], self.frames[-1]
        del error  # its traceback now leads to this frame, which would close a cycle
        return len(self.frames) > floor


# The user's frames exist only as data here. So what CPython runs is called from a fake frame with the user's file,
# name, line and globals, and warnings, logging and tracebacks name the user's line as they would have.

_PARAMETERS = (".function", ".args", ".kwargs")  # no user's frame has such names
_EIGHT_UNITS_OF_THE_SAME_LINE = bytes([0x80 | 13 << 3 | 7, 0])  # in a line table; without columns, so no carets


@functools.lru_cache(maxsize=4096)
def _code(file: str, name: str, line: int) -> CodeType:
    table = _EIGHT_UNITS_OF_THE_SAME_LINE * (len(invoke.__code__.co_code) // 16 + 1)
    place = {"co_filename": file, "co_name": name, "co_qualname": name, "co_firstlineno": line}
    return invoke.__code__.replace(co_varnames=_PARAMETERS, co_linetable=table, **place)  # type: ignore[arg-type]


def fake_caller(function: FunctionType, line: int) -> Callable[..., Any]:
    """Make a `call(function, args, kwargs)` whose frame looks like that of `function` at `line`."""
    code = function.__code__
    return FunctionType(_code(code.co_filename, code.co_name, line), function.__globals__)


def _add_to_traceback(error: BaseException, function: FunctionType, line: int) -> None:
    if not is_own(function.__code__):
        frame = fake_caller(function, line)(sys._getframe, (), {})
        error.__traceback__ = TracebackType(error.__traceback__, frame, frame.f_lasti, line)
        del error, frame  # that frame leads back to this one, which would close a cycle


def _hide_own_frames(error: BaseException) -> None:
    """Drop our own frames and the fake ones from the outer end of a traceback."""
    entry = error.__traceback__
    while entry and (is_own(entry.tb_frame.f_code) or entry.tb_frame.f_code.co_varnames == _PARAMETERS):
        entry = entry.tb_next
    error.__traceback__ = entry


def _call_while_handling(handled: BaseException, function: Callable[..., Any], *args: Any) -> Any:
    """Call as from inside the `except` block of `handled`."""
    traceback, context = handled.__traceback__, handled.__context__
    try:
        raise handled
    except BaseException:
        handled.__traceback__, handled.__context__ = traceback, context
        return function(*args)
