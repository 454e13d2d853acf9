"""Generators, as ordinary frames that return what is left of them.

A generator is a Suspension that holds its frame as a tuple. The protocol around it is plain Python,
traced like the user's own, so a break inside a generator is like any other. One that outlives its
segment becomes a real generator that drives the Suspension, which a later segment opens up again.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from firesteel.capture.bytecode import decode
from firesteel.capture.bytecode.instructions import Instruction, Op
from firesteel.capture.interpreter.exits import GraphBreak, Raised, new_error
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.values import Const, Known, Value, Virtual, new_tuple
from firesteel.runtime.polyfills.operations import exception_matches, pass_on
from firesteel.support.lines import is_own

if TYPE_CHECKING:
    from firesteel.capture.interpreter.tracer import Tracer


class Suspension:
    """`frame` is `(index, *record)`, a real generator that CPython took over, True while running, or None."""

    __slots__ = ("frame",)
    frame: Any


def proceed(frame: Any, value: Any, error: BaseException | None) -> tuple[Any, Any]:
    """Run a frame to its next `yield`. Gives what is left of it (None once it returns) and its value."""
    if type(frame) is tuple:
        from firesteel.capture.bytecode.resume import suspend

        index, function, handled, *rest = frame
        listing = decode(function.__code__)
        slots = len(listing.slot_names)
        frame = suspend(listing, index, function.__globals__, rest[:slots], rest[slots:], handled)
    try:
        return frame, frame.send(value) if error is None else frame.throw(error)
    except StopIteration as stop:
        return None, stop.value


def advance(state: Suspension, value: Any, error: BaseException | None) -> Any:
    frame = state.frame
    if frame is None:
        if error is not None:
            pass_on(error)
        return None
    if frame is True:
        raise ValueError("generator already executing")
    if value is not None and type(frame) is tuple and frame[0] == 0:
        raise TypeError("can't send non-None value to a just-started generator")
    state.frame = True
    try:
        state.frame, result = proceed(frame, value, error)
    except BaseException as failure:
        state.frame = None
        if isinstance(failure, StopIteration):
            raise RuntimeError("generator raised StopIteration") from failure
        raise
    return result


def next_or(state: Suspension, default: Any) -> Any:
    result = advance(state, None, None)
    return default if state.frame is None else result


def send(state: Suspension, value: Any = None, error: BaseException | None = None) -> Any:
    result = advance(state, value, error)
    if state.frame is None:
        raise StopIteration() if result is None else StopIteration(result)
    return result


def throw(state: Suspension, error: Any, value: Any = None, traceback: Any = None) -> Any:
    if isinstance(error, type):
        error = value if isinstance(value, error) else error() if value is None else error(value)
    return send(state, None, error)


def close(state: Suspension) -> None:
    if state.frame is None:
        return
    try:
        advance(state, None, GeneratorExit())
    except GeneratorExit:
        return
    if state.frame is not None:
        raise RuntimeError("generator ignored GeneratorExit")


def _drive(state: Suspension) -> Generator[Any, Any, Any]:
    result = None
    while True:
        try:
            value, error = (yield result), None
        except BaseException as thrown:
            if state.frame is True:  # dropped while a segment runs its frame
                raise
            value, error = None, thrown
        result = advance(state, value, error)
        if state.frame is None:
            return result


def real_generator(state: Suspension, name: str, qualname: str) -> Generator[Any, Any, Any]:
    generator: Any = _drive(state)
    next(generator)
    if getattr(state, "frame", True) is None:
        generator.close()
    generator.__name__, generator.__qualname__ = name, qualname
    return generator  # type: ignore[no-any-return]


def suspension_of(generator: Any) -> Suspension | None:
    """None for the generators that CPython made."""
    frame = generator.gi_frame
    return frame.f_locals["state"] if frame is not None and frame.f_code is _drive.__code__ else None


# The tracer's side

_EFFECTLESS = {
    Op.NOP, Op.CONST, Op.POP, Op.COPY, Op.SWAP, Op.BUILD, Op.LOAD_GLOBAL, Op.JUMP, Op.JUMP_IF_IS, Op.JUMP_IF_IS_NOT,
    Op.HANDLED, Op.SET_HANDLED, Op.RERAISE,
}  # fmt: skip
_TESTS = (exception_matches, operator.truth)


def new_generator(tracer: Tracer, frame: Frame) -> Value:
    code = frame.listing.code
    if code in tracer.retrace.dropped_generators:
        reason = f"the generator `{code.co_qualname}` is dropped while a `try` or `with` in it is open"
        raise GraphBreak(reason, "Exhaust it, or call its `close()`.")
    state = Virtual(Suspension, frame=new_tuple([Const(0), frame.function, frame.handled, *frame.slots]))
    tracer.state.setdefault("generators", []).append((state, frame.listing))
    renamed = frame.function.fields if type(frame.function) is Virtual else {}
    names = {"__name__": code.co_name, "__qualname__": code.co_qualname}
    fields = {field: renamed.get(field, Const(name)) for field, name in names.items()}
    if type(function := frame.function) is Known and not frame.is_own:  # read only if the program comes to ask
        fields = {
            name: tracer.env.known(getattr(function.obj, name), function.source.attribute(name)) for name in names
        }
    return Virtual(types.GeneratorType, state, **fields)


def state_of(tracer: Tracer, generator: Value) -> Value:
    if isinstance(generator, Known):
        state = tracer.compute(suspension_of(generator.obj), "{}({})", Const(suspension_of), generator)
        if tracer.env.is_object(state, None):
            hint = "Make the generator inside the compiled function."
            raise GraphBreak("a generator that was made outside compiled code is advanced", hint)
        return state
    virtual: Value = generator.content
    return virtual


def check_dropped(tracer: Tracer, kept: dict[Value, str]) -> None:
    """CPython closes a generator the moment that nothing holds it, and only CPython knows that moment."""
    for state, listing in tracer.state.get("generators", ()):
        suspended = state.fields["frame"]
        if state in kept or type(suspended) is not Virtual or is_own(listing.code):
            continue
        index, *record = suspended.content
        if not _closes_quietly(tracer, Frame.from_record(listing, index.obj, record)):
            tracer.retrace.dropped_generators.add(listing.code)
            tracer.retrace.restart()


def _closes_quietly(tracer: Tracer, frame: Frame) -> bool:
    """Whether GeneratorExit gets out of the frame having met nothing but `except` clauses that do not match."""
    error, instructions = new_error(GeneratorExit), frame.listing.instructions
    if not frame.catch(error):
        return True
    if instructions[frame.index].offset is None:  # the handler of a `yield from`, whose delegate is checked apart
        frame.index += 1
        if not frame.catch(error):
            return True
    floor = len(tracer.frames)
    tracer.enter(frame)
    try:
        while _only_tests(tracer.instruction):
            tracer.advance(floor)
    except Raised as raised:
        return raised.error is error
    finally:
        del tracer.frames[floor:]
    return False


def _only_tests(instruction: Instruction) -> bool:
    return instruction.op in _EFFECTLESS or (instruction.op is Op.APPLY and instruction.arg[0] in _TESTS)
