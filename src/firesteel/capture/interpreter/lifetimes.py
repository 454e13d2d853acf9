"""Frees an object when the program drops it, wherever the program could tell the difference.

A segment's writes come after its graph, so what they remove lives until then. That shows only to a finalizer or a weak
reference. So a segment ends where the program drops the last reference to an object with a finalizer, and before it
reads a weak reference whose object may have gone. A guard says that the other dropped objects have no finalizer.
"""

import dis
import operator
import types
from collections.abc import Iterable
from typing import Any

from firesteel.capture.bytecode.generator_protocol import suspension_of
from firesteel.capture.bytecode.instructions import Listing, Op
from firesteel.capture.interpreter.exits import Raised, new_error
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Known, Value, Virtual, held_by, is_const, is_plain
from firesteel.guards.kinds import Truth
from firesteel.runtime import finalizers
from firesteel.runtime.polyfills.operations import exception_matches
from firesteel.support.lines import is_own

_ENTERS_A_HANDLER = dis.opmap["PUSH_EXC_INFO"]
_VALUES_PER_INSTRUCTION = 8  # that a search visits, in the time that tracing one takes


class Lifetimes:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.loose: dict[Known, bool] = {}  # what only the program may still hold, and whether it has a finalizer
        self.watched: dict[Known, list[object]] = {}  # those with finalizers that are still held
        self._last_seen: dict[Known, Frame] = {}

    def loosen(self, value: Value | None) -> None:
        """Note an object that has been taken out of a container, or that an earlier segment left in a frame."""
        if type(value) is Known and value not in self.loose:
            searched = self.tracer.retrace.finalizers
            if (finalized := searched.get(value.source)) is None:
                behind = finalizers.behind([value.obj], finalizers.TRACE_BUDGET)
                finalized = searched[value.source] = list(filter(_has_finalizer, behind))
            self.loose[value] = bool(finalized)
            if finalized:
                self.watched[value] = finalized

    def is_finalizer_due(self) -> bool:
        frames = self.tracer.frames
        if len(frames) == 1 and frames[0].is_own:  # the call is about to return
            return False
        if not (missing := [value for value in self.watched if not self._is_in_a_frame(value)]):
            return False
        held = {id(each.obj) for frame in frames for each in (*frame.slots, *frame.stack) if type(each) is Known}
        if not held.issuperset(id(value.obj) for value in missing):
            everything = self._held(frames)
            self.tracer.work += len(everything) // _VALUES_PER_INSTRUCTION
            held = {id(value.obj) for value in everything if type(value) is Known}
        dropped = (self.watched.pop(value) for value in missing if id(value.obj) not in held)
        return any(not all(map(self._has_ended, finalized)) for finalized in dropped)

    def released(self, frames: Iterable[Frame], *others: Value) -> list[Known]:
        """Return the real objects that the program has dropped, if these frames and values are all that it holds."""
        loose = [value for value in self.loose if not (value.typed and is_plain(type(value.obj)))]
        held = set(self._held(frames, *others)) if loose else ()
        return [value for value in loose if value not in held]

    def guard(self, frames: Iterable[Frame], *others: Value) -> None:
        """Keep what has a finalizer until the segment's writes are done, and assume that nothing else has one."""
        env, released = self.tracer.env, self.released(frames, *others)
        for value in filter(self.loose.get, released):
            env.write("{}  # is freed only now", value)
        if sources := [value.source for value in released if not self.loose[value]]:
            env.guard(Truth(env.refer_to(finalizers.go_unnoticed).call(*sources)))

    def _is_in_a_frame(self, value: Known) -> bool:
        for frame in (self._last_seen.get(value), *self.tracer.frames):
            if frame and (value in frame.slots or value in frame.stack) and frame in self.tracer.frames:
                self._last_seen[value] = frame
                return True
        return False

    def _held(self, frames: Iterable[Frame], *others: Value) -> list[Value]:
        roots = [*others, *self.in_outside()]
        for frame in frames:
            roots += [frame.function, frame.handled, *frame.slots, *frame.stack]
        return held_by(roots)

    def in_outside(self) -> list[Value]:
        """Return the values that the trace may have put into objects from outside."""
        tracer, roots = self.tracer, list[Value]()
        for value in tracer.env.examined() if tracer.env.writes else ():
            roots += value.fields.values()
        for items in tracer.modified_sequences():
            roots += items.all() if items.loaded else items.appended()
        for table in tracer.edited:
            roots += table.written()
        return roots

    def _has_ended(self, obj: object) -> bool:
        """Whether it is a generator that this trace has run to its end."""
        state = suspension_of(obj) if type(obj) is types.GeneratorType else None
        examined = self.tracer.env.examined() if state else ()
        return any(value.obj is state and is_const(value.fields.get("frame"), None) for value in examined)


def _has_finalizer(obj: Any) -> bool:
    if type(obj) is not types.GeneratorType:
        return finalizers.has_finalizer(obj)
    if (state := suspension_of(obj)) is None:
        return obj.gi_frame is not None and _ENTERS_A_HANDLER in obj.gi_code.co_code[::2]
    return type(state.frame) is tuple and _ENTERS_A_HANDLER in state.frame[1].__code__.co_code[::2]


# Generators that are made and dropped within one segment

_EFFECTLESS = {
    Op.CONST, Op.POP, Op.COPY, Op.SWAP, Op.BUILD, Op.LOAD_GLOBAL, Op.JUMP, Op.JUMP_IF_IS, Op.JUMP_IF_IS_NOT,
    Op.HANDLED, Op.SET_HANDLED, Op.RERAISE,
}  # fmt: skip
_TESTS = (exception_matches, operator.truth)


class MadeGenerators(list[tuple[Virtual, Listing]]):
    """The suspension and code of each generator that the trace has made."""


def check_dropped(tracer: Tracer, kept: dict[Value, str]) -> None:
    """Retrace with a graph break if the segment drops a generator whose `close` would run the user's code.

    CPython closes a generator the moment that nothing holds it, and only CPython knows that moment.
    """
    for state, listing in tracer.scratch(MadeGenerators):
        suspended = state.fields["frame"]
        if state in kept or type(suspended) is not Virtual or is_own(listing.code):
            continue
        index, *record = tracer.items(suspended).all()
        if not _closes_quietly(tracer, Frame.from_record(listing, tracer.constant(index), record)):
            tracer.retrace.dropped_generators.add(listing.code)
            tracer.retrace.restart()


def _closes_quietly(tracer: Tracer, frame: Frame) -> bool:
    """Whether GeneratorExit gets out of the frame having met nothing but `except` clauses that do not match."""
    error = new_error(GeneratorExit)
    if not frame.catch(error):
        return True
    if frame.listing.instructions[frame.index].offset is None:  # in a `yield from`, whose delegate is checked apart
        frame.index += 1
        if not frame.catch(error):
            return True
    floor = len(tracer.frames)
    tracer.enter(frame)
    try:
        while (at := tracer.instruction).op in _EFFECTLESS or (at.op is Op.APPLY and at.arg[0] in _TESTS):
            tracer.advance(floor)
    except Raised as raised:
        return raised.error is error
    finally:
        del tracer.frames[floor:]
    return False
