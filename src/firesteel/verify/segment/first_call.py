"""The first call of a segment: CPython runs the user's real Python, and the segment is rehearsed beside it.

The real run comes first, and its effects stand. The rehearsal then runs the graph on copies of the tensors that it
writes, and replays the segment's writes on copies of the objects that they are meant for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from firesteel.compare.calls import Call, Outcome, attempt, checking
from firesteel.compare.comparator import Verdict
from firesteel.compare.samples import detached_copies
from firesteel.compare.tolerance import Difference
from firesteel.errors import CompilerError, FiresteelError, MismatchError, report_fault
from firesteel.options import Options
from firesteel.platform.resources import is_out_of_memory
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime import stance
from firesteel.runtime.recovery import shielded
from firesteel.runtime.rehearsal import Rehearsal
from firesteel.runtime.segment import SOME_GUARD, FirstCall, Segment
from firesteel.support.generated import execute
from firesteel.support.interrupts import synchronous
from firesteel.support.quiet import quiet
from firesteel.torch_api.autograd import has_saved_tensor_hooks
from firesteel.verify.segment import adoption
from firesteel.verify.segment.copies import Copies, write_field
from firesteel.verify.segment.graphs import AsCaptured, Candidate
from firesteel.verify.segment.matching import Matching

MOST_UNDECIDED = 8  # calls that could not be judged, before only the graph is checked
_NOT_OF_THE_PROGRAM = (RecursionError, Warning, FiresteelError)  # errors that say nothing of capture


class Check:
    """Takes a segment's calls until one of them has shown that it does what the real Python does."""

    def __init__(self, segment: Segment, rehearsal: Rehearsal, name: str, options: Options) -> None:
        self.segment, self.name, self.options = segment, name, options
        self.hooks_tensors, self.depends_on_compiling = rehearsal.hooks_tensors, rehearsal.depends_on_compiling
        trial = segment.graph and segment.graph.trial
        self.graph: Candidate = trial if isinstance(trial, Candidate) else AsCaptured(segment.graph)
        scope = segment.namespace | {"write_field": write_field}
        self._rehearsal = execute(rehearsal.source, "rehearsal", scope).pop("rehearsal")
        self._reached, self._undecided = rehearsal.reached, 0

    def __call__(self, *inputs: Any) -> Any:
        if stance.is_in_real_run():  # the function has called itself
            return SOME_GUARD
        reached, self._reached = self._reached, {}  # later calls may have other objects
        if isinstance(reads := self.segment.read(inputs), int):
            return reads
        with timed("verify"):
            operands, places, replay = self._rehearsal(*inputs, reads)
            # Both runs would fire the hooks, and a checkpoint counts on its two runs saving the same tensors.
            can_compare = not has_saved_tensor_hooks() and not self._writes_its_own(operands, reached)
            call = shielded(partial(self.graph.begin, operands)) if can_compare else None
            # A container may be unreadable, as an OrderedDict is once `dict`'s own methods have changed it.
            if call is not None and isinstance(copies := attempt(lambda: Copies(places, reached.values())), Copies):
                return _Comparison(self, call, operands, copies, replay, reached)
        self.segment.release()
        return self.segment.run(*inputs)

    def _writes_its_own(self, operands: Sequence[Any], reached: dict[str, object]) -> bool:
        """Whether the graph writes a tensor that the guards made, as of a NumPy array. Real Python makes another."""
        lasting, graph = set(map(id, reached.values())), self.segment.graph
        return bool(lasting) and graph is not None and any(id(operands[at]) not in lasting for at in graph.written)

    def passed(self) -> None:
        count("segments_verified")
        self.graph.passed()
        if self.options.verify != "always":
            self.segment.release()

    def undecided(self, reason: str) -> None:
        log("perf_hints", lambda: f"This call of {self.name} could not be checked against real Python: {reason}.")
        self._undecided += 1
        if self._undecided >= MOST_UNDECIDED and self.options.verify != "always":
            self.segment.release()

    def graph_failed(self, fault: FiresteelError) -> None:
        try:
            self.graph.fail(fault)
        finally:
            self.segment.release()

    def capture_failed(self, fault: FiresteelError) -> None:
        self.segment.withdraw()
        report_fault(fault)


class _Comparison(FirstCall):
    def __init__(
        self,
        check: Check,
        call: Call,
        operands: Sequence[Any],
        copies: Copies,
        replay: Callable[..., tuple[Any]],
        reached: dict[str, object],
    ) -> None:
        self.check, self.graph, self.call = check, check.graph, call
        self.operands, self.copies, self.replay, self.reached = operands, copies, replay, reached
        self._given: Sequence[Any] = ()  # to the last run of the compiled code
        self.verdict: Callable[[], None] = check.passed

    def run(self, python: Callable[[], Any]) -> Any:
        try:
            with timed("verify"), self.call.drawing(), stance.real_run():
                result = python()
        except synchronous(Exception) as error:
            if isinstance(error, _NOT_OF_THE_PROGRAM) or is_out_of_memory(error):
                raise
            if not (instead := shielded(partial(self._concluded, self._after_error, error))):
                raise
            return instead[0]
        return (shielded(partial(self._concluded, self._after_result, result)) or (result,))[0]

    def _concluded(self, compare: Callable[..., tuple[Any] | None], *real: Any) -> tuple[Any] | None:
        """Compare, and act on the verdict. Gives a result that is to take the place of real Python's, if any."""
        instead = None
        try:
            with checking(), quiet():
                instead = compare(*real)
        except synchronous(Exception) as error:
            fault = CompilerError(f"firesteel failed to verify {self.check.name}: {type(error).__name__}: {error}")
            fault.__cause__ = error
            self.verdict = partial(self.check.capture_failed, fault)
            if is_out_of_memory(error):
                self._is_undecided("there was not enough memory")
        verdict = self.verdict
        vars(self).clear()  # a traceback may hold this frame, and must not keep the copies
        verdict()
        return instead

    # The two ends of the real run

    def _after_error(self, error: Exception) -> tuple[Any] | None:
        actual = self._compiled(with_history=False)
        if isinstance(actual, Exception):
            self.verdict = lambda: None  # as it should, and the next call is checked
            return None
        if not self._graph_is_right(actual, self._captured()):
            return None
        if self.check.depends_on_compiling:
            result = self.replay(self.copies.twin_of, *self._with_real_inputs(self._compiled(with_history=True)))
            adoption.install(self.copies, actual.inputs, self.operands)
            return result
        if self.call.written:  # eager refuses some writes to the real tensors that it allows to their copies
            self._is_undecided("it raised")
        else:
            self._differs(Difference("The call", f"it should have raised {error!r}"))
        return None

    def _after_result(self, result: Any) -> tuple[Any] | None:
        real = self.call.outcome((), self.operands, {})
        # A history that starts at a copy would lead nowhere.
        may_take_over = self.check.depends_on_compiling or not isinstance(self.graph, AsCaptured)
        with_history = may_take_over and not any(x.requires_grad for x in real.inputs.values())
        can_swap = with_history and not self.check.hooks_tensors
        actual = self._compiled(with_history=with_history)
        if isinstance(actual, Exception):
            if self._graph_is_right(actual, self._captured()):  # so the program has caught that error
                self._is_undecided("its graph raised")
            return None
        outputs = self._with_real_inputs(actual)
        (ours,) = self.replay(self.copies.twin_of, *outputs)
        matching = Matching(outputs, set(map(id, self.reached.values())), with_history=with_history)
        for copy in self.copies:
            matching.match_copy(partial(self._name_of, copy.original), copy)
        held_by_effects = len(matching.visited)
        matching.match("The result", ours, result)
        real = real._replace(outputs=[matching.twins.get(at, each) for at, each in enumerate(actual.outputs)])
        difference = matching.difference
        is_plainly_right = difference is None and self._agree(actual, real) and self.check.options.verify != "passes"
        if not is_plainly_right:
            expected = self._captured()
            if not self._graph_is_right(actual, expected):
                return None
            assert isinstance(expected, Outcome)
            if self.call.others.have_run() and (difference or not self._agree(expected, real)):
                self._is_undecided("another thread may have changed what it reads or writes")
                return None
            difference = difference or self._difference(expected, real)
        if difference is not None:
            if not self.check.depends_on_compiling:
                self._differs(difference)
            elif can_swap:
                adoption.install(self.copies, actual.inputs, self.operands)
                return (ours,)
            return None
        adoption.give_values(actual.outputs, matching.twins, self.operands)
        effects, results = matching.visited[:held_by_effects], matching.visited[held_by_effects:]
        return (ours,) if can_swap and adoption.prefers_rehearsed(results, effects, actual.inputs) else None

    # Running the graph

    def _compiled(self, *, with_history: bool) -> Outcome | Exception:
        call = self.call
        inputs = detached_copies(call.inputs, call.written)
        if with_history:  # the real tensors themselves, apart from those that real Python has written
            inputs = [inputs[at] if at in call.written else real for at, real in enumerate(self.operands)]
        self._given = inputs
        return _unless_out_of_memory(attempt(lambda: call.observe(self.graph.with_backward_checked(call), inputs)))

    def _captured(self) -> Outcome | Exception:
        return _unless_out_of_memory(attempt(lambda: self.call.observe(self.graph.captured)))

    def _with_real_inputs(self, actual: Outcome | Exception) -> list[Any]:
        """Give the outputs, where one that is an input is the real tensor and not its copy."""
        if isinstance(actual, Exception):
            raise actual
        real = {id(copy): each for copy, each in zip(self._given, self.operands) if isinstance(each, Tensor)}
        return [real.get(id(output), output) for output in actual.outputs]

    # Judging

    def _agree(self, ours: Outcome, real: Outcome) -> bool:
        return ours.random == real.random and self.graph.judge.agrees(ours.values(real), real.values(ours))

    def _graph_is_right(self, actual: Outcome | Exception, expected: Outcome | Exception) -> bool:
        if isinstance(actual, Exception) and isinstance(expected, Exception):
            return True
        if (fault := self.graph.fault(self.call, self.operands, actual, expected)) is not None:
            self.verdict = partial(self.check.graph_failed, fault)
        return fault is None

    def _difference(self, captured: Outcome, real: Outcome) -> Difference | None:
        """Between the captured graph and real Python, which call the same operators but for such things as `empty`."""
        if captured.random != real.random:
            return Difference("The random state", "it is left at another point")
        rerun = lambda: self.call.observe(self.graph.captured).values(real)
        verdict, found = self.graph.judge.rule(real.values(captured), captured.values(real), rerun)
        return found.of_a_graph() if found and verdict is Verdict.WRONG else None

    def _differs(self, difference: Difference) -> None:
        if self.call.others.have_run():
            self._is_undecided("another thread may have changed what it reads or writes")
            return
        count("mismatches")
        check = self.check
        text = f"The code compiled for {check.name} does not do what its Python does.\n{difference}."
        fault = MismatchError(f"{text}\nThe fault lies in capture: the passes and kernels keep to the captured graph.")
        self.verdict = partial(check.capture_failed, fault)

    def _is_undecided(self, reason: str) -> None:
        self.verdict = partial(self.check.undecided, reason)

    def _name_of(self, obj: object) -> str:
        sources = (source for source, each in self.reached.items() if each is obj)
        return next((f"`{self.check.segment.guards.word(source)}`" for source in sources), f"A {type(obj).__name__}")


def _unless_out_of_memory(outcome: Outcome | Exception) -> Outcome | Exception:
    if isinstance(outcome, Exception) and is_out_of_memory(outcome):
        raise outcome
    return outcome
