"""Generators in the tracer: a virtual generator holds a Suspension, whose frame is a virtual tuple."""

from __future__ import annotations

import operator
import types

from firesteel.capture.bytecode.generator_protocol import Suspension, suspension_of
from firesteel.capture.bytecode.instructions import Instruction, Listing, Op
from firesteel.capture.interpreter.exits import GraphBreak, Raised, new_error
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Const, Known, Value, Virtual, new_tuple
from firesteel.runtime.polyfills.operations import exception_matches
from firesteel.support.lines import is_own

_EFFECTLESS = {
    Op.NOP, Op.CONST, Op.POP, Op.COPY, Op.SWAP, Op.BUILD, Op.LOAD_GLOBAL, Op.JUMP, Op.JUMP_IF_IS, Op.JUMP_IF_IS_NOT,
    Op.HANDLED, Op.SET_HANDLED, Op.RERAISE,
}  # fmt: skip
_TESTS = (exception_matches, operator.truth)


class _Generators(list[tuple[Virtual, Listing]]):
    """The suspension and code of each generator that the trace has made."""


def new_generator(tracer: Tracer, frame: Frame) -> Value:
    code = frame.listing.code
    if code in tracer.retrace.dropped_generators:
        reason = f"the generator `{code.co_qualname}` is dropped while a `try` or `with` in it is open"
        raise GraphBreak(reason, "Exhaust it, or call its `close()`.")
    state = Virtual(Suspension, frame=new_tuple([Const(0), frame.function, frame.handled, *frame.slots]))
    tracer.scratch(_Generators).append((state, frame.listing))
    renamed = frame.function.fields if type(frame.function) is Virtual else {}
    names = {"__name__": code.co_name, "__qualname__": code.co_qualname}
    fields = {field: renamed.get(field, Const(name)) for field, name in names.items()}
    if type(function := frame.function) is Known and not frame.is_own:  # read only if the program comes to ask
        fields = {
            name: tracer.env.known(getattr(function.obj, name), function.source.attribute(name)) for name in names
        }
    return Virtual(types.GeneratorType, state=state, **fields)


def state_of(tracer: Tracer, generator: Value) -> Value:
    if isinstance(generator, Known):
        state = tracer.compute(suspension_of(generator.obj), suspension_of, generator)
        if tracer.env.is_object(state, None):
            hint = "Make the generator inside the compiled function."
            raise GraphBreak("a generator that was made outside compiled code is advanced", hint)
        return state
    return generator.fields["state"]


def check_dropped(tracer: Tracer, kept: dict[Value, str]) -> None:
    """Retrace with a graph break if the segment drops a generator whose `close` would run the user's code.

    CPython closes a generator the moment that nothing holds it, and only CPython knows that moment.
    """
    for state, listing in tracer.scratch(_Generators):
        suspended = state.fields["frame"]
        if state in kept or type(suspended) is not Virtual or is_own(listing.code):
            continue
        index, *record = tracer.items(suspended).all()
        if not _closes_quietly(tracer, Frame.from_record(listing, tracer.constant(index), record)):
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
