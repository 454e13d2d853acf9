"""Decides which loops are rolled, and from which turn. Each lesson goes into a plan, and the trace restarts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from firesteel.capture.builtins.iteration import Cursor
from firesteel.capture.interpreter import limits
from firesteel.capture.interpreter.exits import GraphBreak, RetraceState, Rewind, SideExit, WillRaise
from firesteel.capture.interpreter.frames import Frame, Turns
from firesteel.capture.interpreter.values import Known, Value, reachable
from firesteel.capture.rolling.carries import Carries
from firesteel.capture.rolling.generic_turn import GenericTurn, NeedsSymbols, Relearn, is_for
from firesteel.capture.rolling.index import IRREGULAR, TooShort
from firesteel.capture.rolling.lists import GrowsAtFront, LooksBack
from firesteel.capture.rolling.results import Remedies
from firesteel.capture.rolling.state import Differs, Snapshot, Unrollable, compare
from firesteel.capture.tensors.models.tensor_rows import Unbinds
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.kinds import Identical, LongerThan, Truth
from firesteel.report.logs import log
from firesteel.support.lines import UserLine

MOST_PEELED = 4  # turns that differ, ahead of those that are rolled
MOST_PEELED_LAST = 2
MOST_LOOKED_BACK = 4  # items of a list
MOST_PHASES = 3  # `loop` nodes for one Python loop, as before and after a warm-up
MOST_ATTEMPTS = 8  # that fail, for one loop
_TESTS = (Truth, Identical, LongerThan)  # the guards that a loop's test may leave


@dataclass(eq=False)
class Plan:
    """What the attempts have learned of one loop."""

    line: UserLine | None
    pinned: set[str]  # the static sources from before any attempt
    is_worth_symbols: bool  # its count changes, it trains, or unrolling has come to cost as much as loading sympy
    is_put_off: bool = False  # it needs symbols, and is unrolled until it is worth them
    peeled: int = 0  # turns that are unrolled ahead of the rolled ones
    peeled_last: int = 0
    carries: Carries | None = None  # None until a turn has been watched
    is_refused: bool = False
    failures: int = 0
    too_short: set[int] = field(default_factory=set)  # the runs of the loop, by their order in the trace


@dataclass
class Progress:
    """One run of a loop."""

    phase: int = 0
    marks: tuple[int, int, int] = (0, 0, 0)  # at the last back edge: operations, input tensors, guards
    watched: Snapshot | None = None  # the state at the last header
    is_judged: bool = False  # it has been found worth rolling, or impossible to roll
    is_generic: bool = False  # the turn that stands for all is under way


class RollingTracer(TorchTracer):
    def __init__(self, retrace: RetraceState) -> None:
        super().__init__(retrace)
        self.plans: dict[tuple[Any, ...], Plan] = retrace.loop_plans
        self.headers = {key[:2] for key, plan in self.plans.items() if not (plan.is_refused or plan.is_put_off)}
        self._put_off = set[int]()  # the operations of loops that are put off, by their order in the trace
        self._runs = Counter[Plan]()
        self._rolled: set[Plan] = set()

    def _key(self, frame: Frame, header: int, progress: Progress) -> tuple[Hashable, ...]:
        return frame.listing, header, frame.callers, progress.phase

    # Noticing a loop that is worth rolling

    def end_turn(self, frame: Frame, header: int, turns: Turns) -> None:
        graph = self.graph
        if not graph.has_inputs or (turns.count > 1 and graph.size == turns.first_size):
            return
        progress = turns.progress = turns.progress or Progress()
        size, tensors, guards = progress.marks
        progress.marks = graph.size, len(graph.inputs.tensors), len(self.env.guard_log)
        # A turn that reads new tensors, as each layer of a model does, is unlike the one before it.
        if turns.count < 2 or graph.size == size or len(graph.inputs.tensors) > tensors:
            return
        key = self._key(frame, header, progress)
        if (plan := self.plans.get(key)) and plan.is_put_off:
            self._put_off.update(range(size, graph.size))
            self._review_put_off(turns)
        if plan or progress.is_judged or progress.phase == MOST_PHASES or not self.can_roll():
            return
        tests = [guard.subject for guard in self.env.guard_log[guards:] if type(guard) in _TESTS]
        changes = sum(map(graph.inputs.follows_a_change, tests))  # each of them enters the history
        grown = graph.size - turns.first_size
        is_long = any(turns.count > count and grown > operations for count, operations in limits.WORTH_ROLLING)
        progress.is_judged = is_long or bool(changes)
        if progress.is_judged and not (is_for(frame, header) and _takes_separate_items(frame.stack[-1])):
            code, number = frame.listing.code, frame.listing.instructions[header].line
            line = frame.lines()[-1] if frame.is_own else UserLine(code.co_filename, number, code.co_name)
            trains = any(getattr(op.example, "requires_grad", False) for op in graph.ops[size - graph.size :])
            self.plans[key] = Plan(line, set(self.retrace.static_sources), is_worth_symbols=bool(changes) or trains)
            self.retrace.restart()

    def _review_put_off(self, turns: Turns) -> None:
        """Roll all the loops that were put off, once they are together worth the import or this one would be split."""
        is_too_long = turns.count > limits.LONG_LOOP and self.graph.size - turns.first_size > limits.LONG_LOOP_NODES
        if is_too_long or len(self._put_off) > limits.WORTH_SYMBOLS or self.graph.inputs.fakes.mode.has_symbols:
            for plan in self.plans.values():
                plan.is_worth_symbols, plan.is_put_off = True, False
            self.retrace.restart()

    # Following a plan

    def begin_turn(self, frame: Frame) -> None:
        turns = frame.loops.setdefault(frame.index, Turns(self.graph.size))
        progress = turns.progress = turns.progress or Progress()
        while not progress.is_generic and (plan := self.plans.get(self._key(frame, frame.index, progress))):
            if plan.is_refused or plan.is_put_off or turns.count < plan.peeled or not self.can_roll():
                return
            if plan.carries is None:
                return self._watch(plan, frame, turns, progress)
            if turns.count > plan.peeled:
                return
            self._runs[plan] += 1
            if self._runs[plan] in plan.too_short:
                return
            progress.is_generic = True
            self._roll(plan, plan.carries, frame)
            progress = turns.progress = Progress(progress.phase + 1)
            turns.count, turns.first_size = 0, self.graph.size

    def _watch(self, plan: Plan, frame: Frame, turns: Turns, progress: Progress) -> None:
        """Learn from an ordinary turn what the loop carries. One that differs from the next is peeled."""
        before, progress.watched = progress.watched, Snapshot(self, frame)
        if before is None:
            return
        try:
            (carries := Carries()).learn(self, compare(before, progress.watched))
        except Differs as reason:
            plan.peeled, plan.failures = turns.count, plan.failures + 1
            if plan.failures > MOST_PEELED:
                self._unroll(plan, str(reason))
        except (Unrollable, SideExit) as reason:
            self._unroll(plan, str(reason))
        else:
            plan.carries = carries
            self.retrace.restart()

    def _roll(self, plan: Plan, carries: Carries, frame: Frame) -> None:
        remedies = Remedies(partial(self._unroll, plan), partial(self._peel_last, plan))
        try:
            turn = GenericTurn(self, frame, carries, remedies, is_worth_symbols=plan.is_worth_symbols)
            turn.roll(plan.peeled_last)
        except NeedsSymbols:
            plan.is_put_off = True
            self.retrace.restart()
        except Differs as reason:
            self._peel(plan, 1, str(reason))
        except TooShort as short:
            if short.turns > 0 and plan not in self._rolled:
                self._peel(plan, short.turns, IRREGULAR)
            plan.too_short.add(self._runs[plan])
            self._try_again(plan, "it is often short")
        except Relearn:
            self._try_again(plan, "the turns change different things")
        except LooksBack as look:
            carries.looks_back[_path_of(turn, look)] = look.turns
            if look.turns > MOST_LOOKED_BACK:
                self._unroll(plan, "a turn reads an old item of a list that the loop adds to")
            self._try_again(plan, "a turn reads a list that the loop adds to")
        except GrowsAtFront as growth:
            carries.lists[_path_of(turn, growth)] = True
            self._try_again(plan, "a turn adds to both ends of a list")
        except Unrollable as reason:
            self._unroll(plan, str(reason))
        except (SideExit, Rewind) as stop:
            self._unroll(
                plan, f"in a turn that stands for all, {getattr(stop, 'reason', '') or 'CPython must run a step'}"
            )
        self._rolled.add(plan)

    def reconsider(self, stop: SideExit) -> None:
        """A float that a rolled loop has carried is known only to the graph, which may be the cause of an exit."""
        for plan in self._rolled:
            if isinstance(stop, (GraphBreak, WillRaise)) and plan.carries and plan.carries.floats:
                self._unroll(plan, "Python code may need a float that it computes")

    # Remedies

    def _peel(self, plan: Plan, turns: int, reason: str) -> NoReturn:
        plan.peeled, plan.carries = plan.peeled + turns, None
        plan.failures += 1  # twice as much as any other failure, since it takes two attempts
        self._try_again(plan, reason)

    def _peel_last(self, plan: Plan, reason: str) -> NoReturn:
        plan.peeled_last += 1
        if plan.peeled_last > MOST_PEELED_LAST:
            self._unroll(plan, reason)
        self.retrace.restart()

    def _try_again(self, plan: Plan, reason: str) -> NoReturn:
        plan.failures += 1
        if plan.failures > MOST_ATTEMPTS:
            self._unroll(plan, reason)
        self.retrace.restart()

    def _unroll(self, plan: Plan, reason: str) -> NoReturn:
        log("perf_hints", lambda: f"The loop at {plan.line} is unrolled, since {reason}.")
        plan.is_refused = True
        self.retrace.static_sources &= plan.pinned
        if all(each.is_refused for each in self.plans.values()):  # which saves the attempt that would find that out
            self.retrace.whole_unbinds.update(rows.site for rows in self.scratch(Unbinds))
        self.retrace.restart()


def _path_of(turn: GenericTurn, lesson: LooksBack | GrowsAtFront) -> str:
    for path, items in turn.growing.items():
        if items.old is lesson.items.old:
            return path
    raise lesson  # the list is an outer loop's


def _takes_separate_items(iterator: Value) -> bool:
    """Tell whether an iterator draws from a container of items, none of which can stand for the others."""
    cursors = [each.content for each in reachable([iterator]) if isinstance(each.content, Cursor)]
    return type(iterator) is Known or not all(cursor.takes_symbols for cursor in cursors)
