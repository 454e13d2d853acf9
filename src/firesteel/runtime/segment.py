"""A segment: the compiled part of a program from a call or a side exit to the next side exit.

Its generated function checks the guards, calls the graph, replays the writes, and returns one of:

    an int           the line of the guard that failed; nothing has happened
    an exception     the graph failed and nothing has happened, or it was interrupted
    a FirstCall      CPython is to run its frames, under the check of that object
    (result,)        the outermost of its frames returned
    (frames, call)   it reached its exit; `call` is `(function, args, kwargs)` or None

A frame is a list: its function, the exception it is handling, its slots and its stack.
"""

from __future__ import annotations

import enum
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from types import CodeType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from firesteel.guards.checker import Checker
from firesteel.guards.helpers import SCOPE
from firesteel.guards.table import GuardTable
from firesteel.report.journal import Break
from firesteel.runtime.artifact import CompiledGraph
from firesteel.support.records import record

if TYPE_CHECKING:
    from firesteel.guards.guard_map import GuardMap
    from firesteel.guards.sources import Source

Record = list[Any]
MOST_CALLERS = 6  # of the user's frames, that Python code finds above itself at an exit
PASSED, SOME_GUARD = 0, -1  # in place of the line of the guard that failed


class Place:
    """An instruction of some code. Places are interned, so that chains of them hash quickly."""

    __slots__ = ("__weakref__", "code", "index")
    _all: ClassVar[dict[tuple[int, int], weakref.ref[Place]]] = {}

    def __init__(self, code: CodeType, index: int) -> None:
        self.code = code
        self.index = index

    @classmethod
    def at(cls, code: CodeType, index: int) -> Place:
        key = id(code), index
        new = cls(code, index)
        # A WeakValueDictionary runs Python as an entry dies, and so could drop an interrupt.
        return cls._all.setdefault(key, weakref.ref(new, partial(cls._all.pop, key)))() or new


class Action(enum.Enum):
    CALL = enum.auto()  # CPython runs one operation, and the innermost frame gets its result
    CONTINUE = enum.auto()  # the next segment starts at once
    FINISH = enum.auto()  # CPython runs the rest of the innermost frame
    EAGER = enum.auto()  # the segment did nothing: CPython runs all the frames that it was given


@record
class Exit:
    action: Action
    indices: tuple[int, ...] = ()  # where each frame goes on, outermost first
    callers: tuple[tuple[int, int], ...] = ()  # the user's frames, innermost first: each one's position and line
    why: Break | None = None
    should_raise: bool = False  # the call is expected to fail, and is a graph break only if it does not


@record
class Rehearsal:
    """A segment's body in a form that changes nothing: each write goes to a shadow copy of its object.

    `source` defines `rehearsal(*inputs, reads)`, where `reads` is what the segment's guards have read. That returns the
    graph's inputs, the places that are written, and `replay(copy_of, *outputs)`, which returns the segment's result.
    """

    source: str
    reached: dict[Source, object]  # the objects from outside that the trace saw, by their sources
    hooks_tensors: bool  # the segment puts hooks on tensors, which a rehearsal leaves out
    depends_on_compiling: bool  # the program was told that it is being compiled, as real Python will not be


@record
class GraphKey:
    """What a later variant's graph must be, for it to share this one's code."""

    digest: str
    relations: tuple[Any, ...]  # between its symbols, that compiling it has assumed
    held: tuple[object, ...]  # the objects whose addresses went into the digest


class FirstCall:
    """The outcome of a call that CPython is to run under watch: its segment is unchecked, or not yet compiled."""

    def run(self, python: Callable[[], Any]) -> Any:
        """Return the result of the segment's outermost frame. `python` has CPython run the frames to their end."""
        raise NotImplementedError


class PastCall(NamedTuple):
    """A call that has run eagerly, as the background compiles and checks it."""

    inputs: tuple[Any, ...]  # of the segment, as they were
    copies: Mapping[int, Any] | None  # of the tensors among those, by their ids; None if they were too large
    result: tuple[Any] | None
    result_copies: Mapping[int, Any]
    release: Callable[[], None] | None = None  # if the call has yet to run, and waits until it is traced


class Segment:
    """Wraps a generated module that defines the function `segment`. `source` is empty if it came from the disk."""

    def __init__(
        self, code: CodeType, bindings: Mapping[str, object], exit: Exit | None, guards: GuardMap | bytes
    ) -> None:
        self.code = code
        self.exit = exit
        self.source = ""
        self._guards = guards
        self.namespace: dict[str, Any] = {**SCOPE, **bindings, "binds": lambda name, obj: False}
        exec(code, self.namespace)
        self.run: Callable[..., Any] = self.namespace["segment"]
        self.graph: CompiledGraph | None = None
        self.graph_key: GraphKey | None = None
        self.shares_graph = False  # with an earlier variant
        self.cause: Hashable = None  # of its being compiled, after another variant
        self.table: GuardTable | None = None
        self.is_fallback = False  # it has no guards, and leaves everything to CPython
        self.gain = math.inf  # over eager, as `capture/gain.py` estimates it
        self.losses = 0, 0.0  # of the last calls that began here: how many lost in a row, and how much
        self._is_retired = False
        self._places: tuple[Place, ...] | None = None
        self.on_withdraw: Callable[[], None] = lambda: None

    @classmethod
    def from_source(
        cls, source: str, bindings: Mapping[str, object], exit: Exit | None, guards: GuardMap | bytes, more: str = ""
    ) -> Segment:
        segment = cls(compile(source + more, "<firesteel segment>", "exec", dont_inherit=True), bindings, exit, guards)
        segment.source = source
        return segment

    @classmethod
    def fallback(cls) -> Segment:
        source = "def segment(*inputs, probing=False):\n    return [] if probing else ((), None)\n"
        segment = cls.from_source(source, {}, Exit(Action.EAGER), b"")
        segment.is_fallback = True
        return segment

    @cached_property
    def guards(self) -> GuardMap:
        """Only a message needs these, so a warm start neither decodes them nor imports their IR."""
        from firesteel.guards.guard_map import GuardMap

        return GuardMap.from_bytes(self._guards) if isinstance(self._guards, bytes) else self._guards

    def use_table(self, table: GuardTable) -> None:
        """Run the module's function `quick` from now on. Its references must be bound by now."""
        Checker(table, self.namespace["table_constants"](), partial(self.namespace.__setitem__, "check_table"))
        self.table = table
        self.run = self.namespace["quick"]

    def use(self, graph: CompiledGraph) -> None:
        self.graph = graph
        self.namespace["graph"] = graph.run

    def withdraw(self) -> None:
        """Leave the calls that pass its guards to CPython from now on, since its code is wrong."""
        self.run = lambda *inputs: self.probe(inputs) or ((), None)
        self.exit = Exit(Action.EAGER)
        self.on_withdraw()

    def retire(self) -> None:
        """Apply to no further call, so that the next is compiled anew."""
        self._is_retired = True
        self.run = lambda *inputs: SOME_GUARD

    def probe(self, inputs: tuple[Any, ...]) -> int:
        """Run the guards alone. Return PASSED, or the line that failed."""
        reads = self.read(inputs)
        return reads if isinstance(reads, int) else PASSED

    def read(self, inputs: tuple[Any, ...]) -> int | list[Any]:
        """Run the guards alone. Return what they have read for the segment's body, or the line that failed."""
        return self.namespace["segment"](*inputs, probing=True)

    def bind(self, inputs: tuple[Any, ...], binds: Callable[[str, object], bool]) -> int:
        """Probe a segment from the disk that no other thread has yet, and let `binds` resolve its references."""
        refuse, self.namespace["binds"] = self.namespace["binds"], binds
        line = self.probe(inputs)
        self.namespace["binds"] = refuse
        return line

    def places(self, frames: Sequence[Record]) -> tuple[Place, ...]:
        """Return where the frames at the exit stand. Guards have fixed their code, so the first answer holds."""
        if self._places is None:
            assert self.exit is not None
            pairs = zip(frames, self.exit.indices, strict=True)
            self._places = tuple(Place.at(frame[0].__code__, index) for frame, index in pairs)
        return self._places

    @property
    def is_dead(self) -> bool:
        """Whether it can never apply again, as when something that it was compiled for is gone."""
        references = (value for value in self.namespace.values() if type(value) is weakref.ref)
        return self._is_retired or any(reference() is None for reference in references)
