"""Runs a compiled graph's first call beside the captured graph, and compares the two."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from firesteel.compare import calls
from firesteel.compare.calls import Outcome, attempt, checking, shapes_of
from firesteel.compare.comparator import Comparator, Comparison, Verdict
from firesteel.compare.samples import detached_copies
from firesteel.compare.tape import is_foreign
from firesteel.compare.tolerance import Difference, other_strides
from firesteel.errors import FiresteelError, MismatchError, report_fault
from firesteel.graph.builder import plain_modes
from firesteel.graph.nodes import draws, op_name
from firesteel.platform.resources import is_out_of_memory
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact, CompiledGraph, Run
from firesteel.runtime.cpu.operands import has_memory
from firesteel.runtime.transactions.random_streams import RandomState, Stream
from firesteel.runtime.transactions.rollback import Escaping, with_undo_log
from firesteel.support.generated import execute
from firesteel.support.quiet import quiet
from firesteel.torch_api.autograd import has_saved_tensor_hooks
from firesteel.verify.bisect.cases import Case, Values
from firesteel.verify.bisect.script import write_captured
from firesteel.verify.graph.gradients import BackwardCheck, Stretch
from firesteel.verify.graph.subject import Subject, outcome_of

MOST_WATCHED = 8  # calls that wait for a backward pass to check, before it is taken that none will come


class Call(calls.Call):
    """A call of a graph whose operators were recorded."""

    def __init__(self, subject: Subject, inputs: Sequence[Any], written: Sequence[int], streams: Sequence[Stream]):
        self.subject = subject
        super().__init__(inputs, written, streams, any(map(self._needs_taping, subject.effects)))
        self.is_repeatable = True  # as far as is known, `effects` draws the numbers that the leader drew

    def _needs_taping(self, node: Any) -> bool:
        args, kwargs, *_ = self.subject.recording.steps[node]
        return not draws(node.target, args, kwargs) and (not op_name(node) or is_foreign(node.target))

    def effects(self, also: Sequence[Any] = ()) -> Values:
        """The values of the inputs, of the forward pass's effects, and `also` of some other nodes."""
        subject = self.subject
        with self.again(), plain_modes():
            given = dict(zip(subject.inputs, self.inputs))
            values = subject.recording.evaluate([*subject.forward_effects, *also], given)
            self.is_repeatable = self.drew_alone(self.random.now())
        return values

    def case(self) -> Case:
        return self.subject.case(self.effects(), self.subject.results, self.subject.writes)


class Trial:
    """Stands in for a graph's code until that has passed, and puts the captured graph in its place if it fails.

    Where the user's real Python is the reference, its check drives this one: see `firesteel.verify`.
    """

    def __init__(
        self,
        graph: CompiledGraph,
        artifact: Artifact,
        subject: Subject,
        stretches: Mapping[str, Stretch],
        captured: Callable[[], Artifact],
        journaling: Callable[[], Artifact],
    ) -> None:
        self._graph, self._source, self._stretches = graph, artifact.source, stretches
        self.subject: Subject | None = subject
        self.judge: Comparator = subject.judge
        self._compiled, self._written = graph.run, sorted(graph.written)
        self._as_captured, self._load_captured = captured, functools.cache(lambda: captured().load())
        self._journaling = journaling
        self._verify = subject.options.verify
        self._watched, self.failed = 0, False
        self._run: Run = self._checked
        graph.unproven = tuple(stretches)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self._run(*inputs)

    def captured(self, *inputs: Any) -> tuple[Any, ...]:
        """Run the captured graph, operator by operator."""
        return self._load_captured()(*inputs)

    def _fallback(self) -> Run:
        """The captured graph, as a call that takes back its own writes if it fails."""
        return with_undo_log(self._journaling().load(), self._written, self._graph.streams)

    def begin(self, inputs: Sequence[Any]) -> Call | None:
        """The start of a call that is to be checked, or None if it cannot be."""
        if (subject := self.subject) is None:  # another thread has just finished
            return None
        if not all(has_memory(each) for each in inputs if isinstance(each, Tensor)):  # a later call is checked
            return None
        if not subject.fits_in_memory:
            self._give_up("it needs too much memory unless it is fused")
        elif not RandomState(self._graph.streams).can_be_replayed:
            self._give_up("it draws from a GPU's generator, which other threads share")
        elif isinstance(call := attempt(lambda: Call(subject, inputs, self._written, self._graph.streams)), Call):
            return call
        elif is_out_of_memory(call):
            self._give_up("there is no memory for copies of its inputs")
        else:
            raise call
        return None

    def _give_up(self, reason: str) -> None:
        log("perf_hints", lambda: f"A graph is not verified, since {reason}.")
        self._settle(self._compiled)

    def _checked(self, *inputs: Any) -> tuple[Any, ...]:
        with checking():
            call = self.begin(inputs)
            expected = None if call is None else attempt(lambda: call.lead(self.captured))
        if call is None or expected is None:
            return (self._compiled if self._run == self._checked else self._run)(*inputs)
        if isinstance(expected, Exception) and is_out_of_memory(expected):
            self._give_up("it needs too much memory unless it is fused")
            with call.following():
                return self._compiled(*inputs)
        # A run that the user could notice is made on copies first, since a wrong one could not be taken back.
        reshapes = isinstance(expected, Outcome) and expected.shapes != shapes_of(inputs)
        rehearse = bool(self._written) or reshapes or has_saved_tensor_hooks()
        with quiet():  # the user has had the operators' warnings from the run above
            actual = attempt(lambda: call.observe(self._compiled) if rehearse else self._for_real(call, inputs))
            if isinstance(expected, Exception) and (isinstance(actual, Exception) or isinstance(expected, Warning)):
                if not isinstance(actual, Escaping):
                    call.random.take_back(lambda: call.observe(self.captured))
                raise actual if isinstance(actual, Exception) else expected
            if isinstance(actual, Exception) and is_out_of_memory(actual):  # no fault, and plain Python has its turn
                call.random.take_back(lambda: call.observe(self.captured))
                raise actual
            is_interleaved = isinstance(actual, Outcome) and not call.drew_alone(actual.random)
            if is_interleaved:
                expected = attempt(lambda: call.observe(self.captured))
            if (fault := self.fault(call, inputs, actual, expected)) is not None:
                call.modes.install()
                return self._instead(call, inputs, fault, raised=isinstance(actual, Exception))
            if is_interleaved and not call.is_taped:  # another thread has had some of those numbers
                self.passed()
                return self._graph.run(*inputs)
            if rehearse:
                actual = self._for_real(call, inputs)
        assert isinstance(actual, Outcome)
        self.passed()
        return tuple(actual.outputs)

    def _for_real(self, call: Call, inputs: Sequence[Any]) -> Outcome:
        run = self.with_backward_checked(call)
        with call.following() as operands:
            return call.outcome(run(*inputs), inputs, operands)

    def fault(
        self, call: Call, inputs: Sequence[Any], actual: Outcome | Exception, expected: Outcome | Exception
    ) -> FiresteelError | None:
        """Compare what the compiled code gave with what the captured graph gave, and name the stage at fault."""

        def search() -> MismatchError | None:
            write_whole = lambda text: write_captured(text, self._as_captured(), inputs, call.subject.options)
            ruling = self._rule(call, actual, expected)
            if ruling.verdict is Verdict.SAME or not call.others.have_run():
                return call.subject.fault_in(ruling, call.case, write_whole)
            # Another thread may have written an input between the two runs, so run both again on inputs of our own.
            call.inputs = detached_copies(call.inputs)
            again = [attempt(functools.partial(call.observe, run)) for run in (self._compiled, self.captured)]
            if all(isinstance(each, Exception) for each in again):
                return None
            return call.subject.fault_in(self._rule(call, *again), call.case, write_whole)

        return outcome_of(search)

    def _rule(self, call: Call, actual: Outcome | Exception, expected: Outcome | Exception) -> Comparison:
        if isinstance(actual, Exception):
            return Comparison(Verdict.WRONG, Difference("The call", f"it raised {actual!r}"))
        if isinstance(expected, Exception):
            return Comparison(Verdict.WRONG, Difference("The call", f"it should have raised {expected!r}"))
        if actual.random != expected.random:
            return Comparison(Verdict.WRONG, Difference("The graph's random state", "it drew other numbers"))
        rerun = lambda: call.observe(self.captured).values(actual)
        verdict, found = self.judge.rule(actual.values(expected), expected.values(actual), rerun)
        for at, pair in enumerate(zip(actual.outputs, expected.outputs) if verdict is Verdict.SAME else ()):
            if text := other_strides(*pair, on_any_device=self._verify != "first"):
                return Comparison(Verdict.WRONG, Difference(f"The graph's outputs[{at}]", text))
        return Comparison(verdict, found and found.of_a_graph())

    def _instead(self, call: Call, inputs: Sequence[Any], fault: FiresteelError, *, raised: bool) -> tuple[Any, ...]:
        eager = self._fallback()
        if raised:  # eager may refuse the real inputs where it took their copies, as it does a write to a leaf
            with call.following():
                outputs = eager(*inputs)
            self.fail(fault)
            return outputs
        self.fail(fault)
        with call.following():
            ending = attempt(lambda: eager(*inputs))
        if isinstance(ending, Exception):
            call.random.take_back(lambda: call.observe(self.captured))
            raise ending
        return ending

    def passed(self) -> None:
        count("graphs_verified")
        if self._verify != "always" and not self.failed and self._run == self._checked:
            self._settle(self._watching if self._stretches else self._compiled)

    def fail(self, fault: FiresteelError) -> None:
        if not self.failed:
            self.failed, self._graph.artifact = True, None
            self._settle(self._fallback())
            self._graph.changed()
            report_fault(fault)

    def _settle(self, run: Run) -> None:
        self._run, self._graph.trial = run, None
        self._graph.run = self if self._stretches else run  # a backward pass may yet fail
        if run != self._watching:
            self.subject = None

    # The backward pass

    def _watching(self, *inputs: Any) -> tuple[Any, ...]:
        if self._watched >= MOST_WATCHED or (call := self.begin(inputs)) is None:
            if not self.failed:
                self._settle(self._compiled)
            return self._run(*inputs)
        run = self.with_backward_checked(call)
        with call.leading():
            return run(*inputs)

    def with_backward_checked(self, call: Call) -> Run:
        """The compiled code, bound to backward graphs that know this call."""
        self._watched += 1
        if not self._stretches or has_saved_tensor_hooks():  # a hook may change what is saved
            self._graph.unproven = ()  # so no other process could check it either
            return self._compiled
        names, check = dict(self._compiled.__globals__), BackwardCheck(call, self._stretches, self._backward_ends)
        names |= {part: functools.partial(check.run, part, names[part]) for part in self._stretches}
        run: Run = execute(self._source, "graph", names).pop("run")  # no cycle, so the inputs are freed at once
        return run

    def _backward_ends(self, fault: FiresteelError | None) -> None:
        if fault is not None:
            self.fail(fault)
        elif self._verify != "always" and not self.failed:
            self._settle(self._compiled)
            if self._graph.unproven:
                self._graph.unproven = ()
                self._graph.changed()
