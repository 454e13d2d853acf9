"""The interpreter's frames."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firesteel.capture.bytecode.instructions import Listing, live_slots
from firesteel.capture.interpreter.exits import LoopKey
from firesteel.capture.interpreter.values import NONE, Concrete, Const, Value, Virtual
from firesteel.support.lines import Stack, UserLine, is_own

_BUILTINS_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "builtins", "")


class DeadSlot:
    """The class of the value in a dead slot. Its field `of` is what the program left there."""


@dataclass(slots=True)
class Turns:
    """A loop that a frame is in."""

    first_size: int  # of the graph
    count: int = 0  # back edges so far
    progress: Any = None  # see `rolling/planner.py`


class Frame:
    __slots__ = (
        "_lines", "called_at", "callers", "function", "handled", "index", "is_own", "listing", "loops", "on_return",
        "slots", "stack",
    )  # fmt: skip

    def __init__(self, function: Value, listing: Listing, slots: list[Value]) -> None:
        self.function, self.listing, self.slots = function, listing, slots
        self.stack: list[Value] = []
        self.index = 0  # of the next instruction
        self.handled: Value = NONE  # what `except` is handling, here or in a caller; a generator's own only
        self.is_own = is_own(listing.code)
        self.called_at: int | None = None  # the step of the call, if that is in this segment
        self.on_return: tuple[Callable[[Value], None], ...] = ()  # each is told of the result
        self.callers: Stack = ()
        self._lines: Stack = ()
        self.loops: dict[int, Turns] = {}  # by the index of their headers

    @classmethod
    def from_record(cls, listing: Listing, index: int, record: list[Value]) -> Frame:
        function, handled, *rest = record
        frame = cls(function, listing, rest[: len(listing.slot_names)])
        frame.stack, frame.index, frame.handled = rest[len(listing.slot_names) :], index, handled
        return frame

    def record(self) -> list[Value]:
        """Return the frame as data: its function, current exception, slots and stack.

        A virtual object in a dead slot is not built. Real objects stay, since a local may be all that keeps one alive.
        """
        live = live_slots(self.listing, self.index)
        if self.index:  # a waiting frame may yet be sent to the handler of the call that it waits for
            handler = self.listing.instructions[self.index - 1].handler
            live |= live_slots(self.listing, handler.target) if handler else frozenset()
        slots = [value if slot in live else self._dead(value) for slot, value in enumerate(self.slots)]
        return [self.function, self.handled, *slots, *self.stack]

    def _dead(self, value: Value) -> Value:
        if isinstance(value, Concrete) or (type(value) is Virtual and value.cls is DeadSlot):
            return value
        return NONE if self.is_own else Virtual(DeadSlot, of=value)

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

    @property
    def is_polyfill(self) -> bool:
        """Whether it runs the polyfill of a builtin."""
        return self.listing.code.co_filename.startswith(_BUILTINS_FOLDER)

    def lines(self) -> Stack:
        """Return the user's stack, down to the instruction that this frame is running."""
        if self.is_own:
            return self.callers
        code, line = self.listing.code, self.listing.instructions[self.index and self.index - 1].line
        if not self._lines or self._lines[-1].number != line:
            self._lines = (*self.callers, UserLine(code.co_filename, line, code.co_name))
        return self._lines

    def loop_key(self, header: int) -> LoopKey:
        return self.listing.code.co_qualname, self.listing.code.co_firstlineno, header

    def take(self, count: int) -> list[Value]:
        """Pop `count` values, deepest first."""
        start = len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values
