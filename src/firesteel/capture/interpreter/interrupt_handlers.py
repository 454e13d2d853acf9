"""Keeps a graph under the handlers that its segment starts under, where an interrupt could tell the difference.

An interrupt that stops a graph is raised where the segment started. So a segment ends before an operator if there:

- an `except` clause could swallow it, which the operator has left;
- it would miss a clause that is meant for it, such as `except Deadline`;
- it would miss the clean-up of what a graph break has just acquired, as in `with lock:`.
"""

import builtins
import enum
import os
from collections.abc import Iterator, Sequence

from firesteel.capture.bytecode.instructions import ExceptionHandler, Listing, Op
from firesteel.capture.interpreter.frames import Frame
from firesteel.runtime.polyfills import operations
from firesteel.support.lines import is_in_torch

_BROAD = {"BaseException", "Exception", "RuntimeError", "OSError"}
_FOR_INTERRUPTS = {"KeyboardInterrupt", "TimeoutError"}
_INSTALLED = {"site-packages", "dist-packages"}
_BEFORE_A_CLAUSE = (Op.HANDLED, Op.SET_HANDLED, Op.COPY, Op.SWAP)
_NAMING = (Op.LOAD_GLOBAL, Op.LOAD_CELL, Op.LOAD)


class _Clause(enum.Enum):
    WITH = enum.auto()  # or the interpreter's own clean-up, as after an inlined comprehension
    FINALLY = enum.auto()
    NARROW = enum.auto()  # `except KeyError`
    BROAD = enum.auto()
    FOR_INTERRUPTS = enum.auto()  # or for a class of the user's, which may be one


class HandlerTracker:
    def __init__(self, frames: Sequence[Frame]) -> None:
        self._given, self._at_start = set(frames), dict(_active(frames))
        self._is_entering = any(map(_is_entering, frames))
        self._has_operator = False

    def must_end_before_operator(self, frames: Sequence[Frame]) -> bool:
        now = dict(_active(frames))
        is_first, self._has_operator = not self._has_operator, True
        left = {kind for key, kind in self._at_start.items() if key not in now}
        entered = {key: kind for key, kind in now.items() if key not in self._at_start}
        if _Clause.BROAD in left or _Clause.FOR_INTERRUPTS in (*left, *entered.values()):
            return True
        owed = (_Clause.FINALLY, _Clause.BROAD, _Clause.WITH) if self._is_entering else (_Clause.FINALLY, _Clause.BROAD)
        return is_first and any(frame in self._given and kind in owed for (frame, _), kind in entered.items())


def _is_entering(frame: Frame) -> bool:
    """Tell whether a frame calls an `__enter__`. Since Python 3.14, the frame with the `with` does that itself."""
    match frame.listing.instructions[max(frame.index - 3, 0) : frame.index]:
        case [lookup, _, call] if lookup.op is Op.APPLY and lookup.arg[0] is operations.context_method:
            return call.op is Op.CALL
    return frame.listing.code is operations.enter_context.__code__


def _active(frames: Sequence[Frame]) -> Iterator[tuple[tuple[Frame, int], _Clause]]:
    for frame in frames:
        listing = frame.listing
        if frame.index and not frame.is_own and (handler := listing.instructions[frame.index - 1].handler):
            if ("handlers", handler) not in listing.derived:
                listing.derived["handlers", handler] = dict(_outwards(listing, handler))
            yield from (((frame, target), kind) for target, kind in listing.derived["handlers", handler].items())


def _outwards(listing: Listing, handler: ExceptionHandler | None) -> Iterator[tuple[int, _Clause]]:
    """Yield a handler and those around it. A handler's own code is covered by the next one."""
    seen = set()
    while handler is not None and handler not in seen:
        seen.add(handler)
        is_clause = not handler.lasti and listing.instructions[handler.target].op is Op.HANDLED
        yield handler.target, _kind(listing, handler.target) if is_clause else _Clause.WITH
        handler = listing.instructions[handler.target].handler


def _kind(listing: Listing, start: int) -> _Clause:
    names = _caught(listing, start)
    if names is None:
        return _Clause.FINALLY
    is_library = is_in_torch(listing.code.co_filename) or "torch" in names
    # An installed package catches its own errors around its operators, as einops does around each.
    is_installed = bool(_INSTALLED & set(listing.code.co_filename.split(os.sep)))
    has_own_class = not is_installed and not all(hasattr(builtins, name) for name in names)
    if not is_library and (_FOR_INTERRUPTS & names or has_own_class):
        return _Clause.FOR_INTERRUPTS
    return _Clause.BROAD if _BROAD & names else _Clause.NARROW


def _caught(listing: Listing, at: int) -> set[str] | None:
    """Return the names in the `except` clauses that start at an instruction, or None if a `finally` starts there."""
    instructions = listing.instructions
    while instructions[at].op in _BEFORE_A_CLAUSE:
        at += 1
    if instructions[at].op is Op.POP:
        return {"BaseException"}
    names = set()
    for place in range(at, len(instructions)):
        op, argument = instructions[place].op, instructions[place].arg
        if op in _NAMING:
            names.add(argument if op is Op.LOAD_GLOBAL else listing.slot_names[argument])
        elif op is Op.APPLY and argument[0] is operations.exception_matches:
            following = next(each.target for each in instructions[place:] if each.target is not None)
            return names | (_caught(listing, following) or set())
        elif op not in (Op.APPLY, Op.CONST, Op.BUILD, Op.COPY, Op.SWAP):
            break
    return None
