"""The interpreter's frames."""

from __future__ import annotations

import inspect

from firesteel.capture.decode import live_slots
from firesteel.capture.instructions import Listing
from firesteel.capture.values import ABSENT, NONE, Const, Known, Value
from firesteel.lines import Stack, UserLine, is_own


class Frame:
    __slots__ = ("_lines", "callers", "function", "handled", "index", "is_own", "listing", "loops", "slots", "stack")

    def __init__(self, function: Value, listing: Listing, slots: list[Value]) -> None:
        self.function, self.listing, self.slots = function, listing, slots
        self.stack: list[Value] = []
        self.index = 0  # of the next instruction
        self.handled: Value = NONE  # what `except` is handling, here or in a caller; a generator's own only
        self.is_own = is_own(listing.code)
        self.callers: Stack = ()
        self._lines: Stack = ()
        self.loops: dict[int, tuple[int, int]] = {}  # loop header -> turns so far, graph size when it began

    @classmethod
    def from_record(cls, listing: Listing, index: int, record: list[Value]) -> Frame:
        function, handled, *rest = record
        frame = cls(function, listing, rest[: len(listing.slot_names)])
        frame.stack, frame.index, frame.handled = rest[len(listing.slot_names) :], index, handled
        return frame

    def record(self) -> list[Value]:
        """The frame as data: its function, handled exception, slots and stack.

        What was made here and will not be read again is dropped. Real objects stay, since a local
        may be all that keeps one alive.
        """
        live = live_slots(self.listing, self.index)
        if self.index:  # a waiting frame may yet be sent to the handler of the call that it waits for
            handler = self.listing.instructions[self.index - 1].handler
            live |= live_slots(self.listing, handler.target) if handler else frozenset()
        slots = [
            value if slot in live or value is ABSENT or isinstance(value, (Const, Known)) else NONE
            for slot, value in enumerate(self.slots)
        ]
        return [self.function, self.handled, *slots, *self.stack]

    def catch(self, error: Value) -> bool:
        """Go to the handler of the instruction that is running, if it has one."""
        handler = self.listing.instructions[self.index - 1].handler if self.index else None
        if handler is not None:
            self.stack[handler.depth :] = [Const(0)] * handler.lasti + [error]
            self.index = handler.target
        return handler is not None

    @property
    def is_generator(self) -> bool:
        return bool(self.listing.code.co_flags & inspect.CO_GENERATOR)

    def lines(self) -> Stack:
        """The user's stack, down to the instruction that this frame is running."""
        if self.is_own:
            return self.callers
        code, line = self.listing.code, self.listing.instructions[self.index and self.index - 1].line
        if not self._lines or self._lines[-1].number != line:
            self._lines = (*self.callers, UserLine(code.co_filename, line, code.co_name))
        return self._lines

    def take(self, count: int) -> list[Value]:
        """Pop `count` values, deepest first."""
        if not count:
            return []
        values = self.stack[-count:]
        del self.stack[-count:]
        return values


Outcome = Value | Frame  # a result, or the frame that will return it
