"""A segment: one compiled stretch of a program, from a call or an exit to the next exit.

Its generated function checks the guards, calls the graph, replays the writes, and returns one of:

    an int           the line of the guard that failed; nothing has happened
    an exception     the graph failed; nothing has happened
    (result,)        the outermost of its frames returned
    (frames, call)   it reached its exit; `call` is `(function, args, kwargs)` or None

A frame is a list: its function, the exception it is handling, its slots and its stack.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, ClassVar, NamedTuple

from firesteel.lines import Stack
from firesteel.runtime import checks
from firesteel.runtime.artifact import CompiledGraph
from firesteel.runtime.generated import execute

Record = list[Any]


class Place:
    """An instruction of some code. There is one object for each, so that chains of them hash quickly."""

    __slots__ = ("__weakref__", "code", "index")
    _all: ClassVar[weakref.WeakValueDictionary[tuple[int, int], Place]] = weakref.WeakValueDictionary()

    def __init__(self, code: CodeType, index: int) -> None:
        self.code, self.index = code, index

    @classmethod
    def at(cls, code: CodeType, index: int) -> Place:
        return cls._all.setdefault((id(code), index), cls(code, index))


class Action(enum.Enum):
    CALL = enum.auto()  # CPython runs one operation, and the innermost frame gets its result
    CONTINUE = enum.auto()  # the next segment starts at once
    FINISH = enum.auto()  # CPython runs the rest of the innermost frame
    EAGER = enum.auto()  # the segment did nothing: CPython runs all the frames that it was given


@dataclass(frozen=True)
class Exit:
    action: Action
    indices: tuple[int, ...] = ()  # where each frame goes on, outermost first
    caller: tuple[int, int] | None = None  # the innermost frame that is the user's, and its line
    unless_it_raises: str = ""  # the call is expected to fail; if it does not, this is the graph break to report


class GuardNote(NamedTuple):
    """What a user reads about the guard on one line of a segment."""

    text: str
    cause: Stack
    subject: str  # the generated expression whose value it tests

    def __str__(self) -> str:
        return f"{self.text}  # {self.cause[-1]}" if self.cause else self.text


class Segment:
    def __init__(
        self,
        source: str,
        bindings: Mapping[str, object],
        graph: CompiledGraph | None,
        exit: Exit | None,
        guards: Mapping[int, GuardNote],
    ) -> None:
        self.source, self.graph, self.exit, self.guards = source, graph, exit, guards
        self.namespace = execute(source, "segment", {**checks.SCOPE, **bindings})
        self.run: Callable[..., Any] = self.namespace["segment"]
        self._places: tuple[Place, ...] | None = None
        if graph is not None:
            self.namespace["graph"] = graph.run if graph.trial is None else _on_trial(graph, self.namespace)

    def places(self, frames: Sequence[Record]) -> tuple[Place, ...]:
        """Where the frames at the exit stand. Guards have fixed their code, so the first answer holds for good."""
        if self._places is None:
            assert self.exit is not None
            pairs = zip(frames, self.exit.indices, strict=True)
            self._places = tuple(Place.at(frame[0].__code__, index) for frame, index in pairs)
        return self._places

    @property
    def is_dead(self) -> bool:
        """Whether something that it was compiled for is gone, so that it can never apply again."""
        return any(type(value) is weakref.ref and value() is None for value in self.namespace.values())


def _on_trial(graph: CompiledGraph, namespace: dict[str, Any]) -> Callable[..., Any]:
    def first_call(*inputs: Any) -> Any:
        outputs = (graph.trial or graph.run)(*inputs)
        graph.trial = None
        namespace["graph"] = graph.run
        return outputs

    return first_call
