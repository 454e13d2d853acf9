"""What the trampoline needs to know of bytecode: where an error goes, and how CPython takes a frame over."""

from __future__ import annotations

import inspect
from typing import Any

from firesteel.capture.bytecode import generator_protocol
from firesteel.capture.bytecode.decode import decode
from firesteel.capture.bytecode.instructions import Instruction
from firesteel.runtime.segment import Place, Record
from firesteel.runtime.trampoline import Callers
from firesteel.runtime.user_frames import stand_in
from firesteel.support.lines import is_own

_FIRST_SLOT = 2  # after the function and the handled exception


def finish(place: Place, frame: Record, callers: Callers) -> Any:
    from firesteel.capture.bytecode import resume

    listing = decode(place.code)
    function, handled = frame[:_FIRST_SLOT]
    end = _FIRST_SLOT + len(listing.slot_names)
    above = [stand_in(caller, _instruction_before(at).line) for at, caller in callers if not is_own(at.code)]
    scope = function.__globals__
    result = resume.finish(listing, place.index, scope, frame[_FIRST_SLOT:end], frame[end:], handled, above=above)
    return generator_protocol.proceed(result, None, None) if place.code.co_flags & inspect.CO_GENERATOR else result


def catch(place: Place, frame: Record, error: BaseException) -> tuple[int, int | None]:
    listing = decode(place.code)
    instruction = _instruction_before(place)
    handler, first = instruction.handler, _FIRST_SLOT + len(listing.slot_names)
    if handler is None or len(frame) < first + handler.depth:
        return instruction.line, None
    frame[first + handler.depth :] = [0] * handler.lasti + [error]
    return instruction.line, handler.target


def _instruction_before(place: Place) -> Instruction:
    return decode(place.code).instructions[max(place.index - 1, 0)]
