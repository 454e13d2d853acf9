"""The trampoline's two operations on a frame record: deoptimizing it into CPython, and finding its handler."""

import inspect
from typing import Any

from firesteel.capture.bytecode import generator_protocol
from firesteel.capture.bytecode.decode import decode
from firesteel.capture.bytecode.instructions import Instruction
from firesteel.runtime.segment import Place, Record
from firesteel.runtime.trampoline import Callers, fake_caller
from firesteel.support.lines import is_own

_FIRST_SLOT = 2  # after the function and the handled exception


def finish(place: Place, frame: Record, callers: Callers) -> Any:
    """Have CPython run a frame to its end. This empties the record, which would keep dropped locals alive."""
    from firesteel.capture.bytecode import resume  # its library is slow to import, and seldom needed

    listing = decode(place.code)
    above = [fake_caller(caller, _instruction_before(at).line) for at, caller in callers if not is_own(at.code)]
    function, handled = _take(frame, _FIRST_SLOT)
    slots, scope = len(listing.slot_names), function.__globals__
    result = resume.finish(
        listing, place.index, scope, _take(frame, slots), _take(frame, len(frame)), handled, above=above
    )
    return generator_protocol.proceed(result, None, None) if place.code.co_flags & inspect.CO_GENERATOR else result


def catch(place: Place, frame: Record, error: BaseException) -> tuple[int, int | None]:
    """Return the frame's line and the index of its handler, if it has one, and prepare its stack for that."""
    listing = decode(place.code)
    instruction = _instruction_before(place)
    handler, first = instruction.handler, _FIRST_SLOT + len(listing.slot_names)
    if handler is None or len(frame) < first + handler.depth:
        return instruction.line, None
    frame[first + handler.depth :] = [0] * handler.lasti + [error]
    return instruction.line, handler.target


def _take(frame: Record, count: int) -> list[Any]:
    taken = frame[:count]
    del frame[:count]
    return taken


def _instruction_before(place: Place) -> Instruction:
    return decode(place.code).instructions[max(place.index - 1, 0)]
