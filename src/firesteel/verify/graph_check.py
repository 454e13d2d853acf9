"""Checks a compiled graph against the captured graph, which takes its place if it fails.

Where the user's real Python is the reference, `python_check` makes the runs and asks this check only for its verdict.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from firesteel.compare.comparator import Comparison, Verdict
from firesteel.compare.reruns import detached_copies
from firesteel.compare.tolerance import Difference, other_strides
from firesteel.errors import FiresteelError, MismatchError
from firesteel.pipeline import BuiltGraph, captured_transaction
from firesteel.platform import is_out_of_memory
from firesteel.process.quiet import quiet
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.runtime.artifact import CompiledGraph, Run
from firesteel.runtime.cpu.binding import has_memory
from firesteel.runtime.ops.host_support import KernelError
from firesteel.runtime.recovery import shielded
from firesteel.runtime.transactions.random_streams import RandomState
from firesteel.runtime.transactions.rollback import Escaping
from firesteel.targets import aten
from firesteel.torch_api.autograd import has_saved_tensor_hooks
from firesteel.verify.backward_check import with_checks
from firesteel.verify.bisection import diagnose
from firesteel.verify.quantized_check import FAR, QuantizedCheck, distance
from firesteel.verify.recording import GraphRecord
from firesteel.verify.replay import RepeatableCall, RunResult, attempt, checking, layouts_of, run_check
from firesteel.verify.reproducer import write_captured, write_case
from firesteel.verify.state import MOST_ATTEMPTS, CheckKind, VerificationState

Ending = RunResult | Exception
_NEEDS_FUSION = "it needs too much memory unless it is fused"


class GraphCheck:
    def __init__(
        self,
        state: VerificationState,
        graph: CompiledGraph,
        built: BuiltGraph,
        record: GraphRecord,
        report_distance: Callable[[str], None],
    ) -> None:
        self._state = state
        self._graph = graph
        self._record = record
        # Not `built` itself, which holds the example inputs.
        captured, writers = built.job.captured, built.job.joint.writers
        self._artifact = built.artifact
        self._parts = built.loaded_parts
        self._backward = built.backward
        self._report_distance = report_distance
        artifact, parts = self._artifact, self._parts
        with_forward = lambda forward: artifact.load({**parts, "forward": forward}) if "forward" in parts else forward
        self._quantized = record.quantized and QuantizedCheck(record.quantized, record.generate_code, with_forward)
        self.is_quantized = bool(self._quantized and record.options.quantize)
        # Most calls that real Python checks need none of these.
        self._reference = reference = functools.cache(lambda: aten.compile_captured(captured))
        self._load_reference = functools.cache(lambda: reference().load())
        written = sorted(graph.written)
        self._fallback = functools.cache(lambda: captured_transaction(captured, writers, written, graph.streams).load())

    def begin(self, inputs: Sequence[Any]) -> RepeatableCall | None:
        """Start a call that is to be checked. Return None if it cannot be."""
        if self._state.pending.keys() <= {CheckKind.PYTHON}:  # another thread has just finished
            return None
        if not all(has_memory(each) for each in inputs if isinstance(each, Tensor)):  # a later call is checked
            return None
        reference = lambda *given: self._load_reference()(*given)
        start = lambda: RepeatableCall(self._graph, inputs, reference, self._record.comparator, self._record.needs_tape)
        if not self._record.fits_in_memory:
            self._give_up(_NEEDS_FUSION)
        elif not RandomState(self._graph.streams, inputs).can_be_replayed:
            self._give_up("it draws from a GPU's generator, which other threads share")
        elif not isinstance(call := attempt(start), Exception):
            return call
        elif is_out_of_memory(call):
            self._give_up("there is no memory for copies of its inputs")
        else:
            raise call
        return None

    def _give_up(self, reason: str) -> None:
        log("perf_hints", lambda: f"A graph is not verified, since {reason}.")
        self._state.waive(CheckKind.FORWARD, CheckKind.BACKWARD)

    def failed(self, fault: FiresteelError) -> None:
        self._state.graph_failed(fault, self._fallback())

    # The forward pass

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        """Serve a call of the graph: run the reference, then the compiled code, and compare."""
        return shielded(lambda: self._check_forward(inputs))

    def _check_forward(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        with checking():
            call = self.begin(inputs)
            expected = None if call is None else attempt(call.record_reference)
        if call is None or expected is None:
            return self._state.run_graph_unchecked(*inputs)
        if isinstance(expected, Exception) and is_out_of_memory(expected):
            self._give_up(_NEEDS_FUSION)
            with call.replaying():
                return self._graph.run(*inputs)
        with quiet():  # the user has had the operators' warnings from the reference
            return self._run_and_compare(call, inputs, expected)

    def _run_and_compare(self, call: RepeatableCall, inputs: Sequence[Any], expected: Ending) -> tuple[Any, ...]:
        # A run that the user could notice is made on copies first, since a wrong one could not be undone.
        reshapes = isinstance(expected, RunResult) and expected.layouts != layouts_of(inputs)
        on_copies = bool(call.written) or reshapes or has_saved_tensor_hooks()
        actual = attempt(lambda: call.replay(self._graph.run) if on_copies else self._run_for_real(call, inputs))
        if (error := _error_to_raise(actual, expected)) is not None:
            if not isinstance(actual, Escaping):
                call.random.take_back(call.replay_reference)
            raise error
        is_interleaved = isinstance(actual, RunResult) and not call.drew_alone(actual.random)
        if is_interleaved:
            expected = attempt(call.replay_reference)
        if (fault := self.find_fault(call, inputs, actual, expected)) is not None:
            call.modes.install()
            return self._fall_back(call, inputs, fault, raised=isinstance(actual, Exception))
        if is_interleaved and not call.is_taped:  # another thread has had some of those numbers
            self.passed()
            return self._state.run_graph_unchecked(*inputs)
        if on_copies:
            actual = self._run_for_real(call, inputs)
        assert isinstance(actual, RunResult)
        self.passed()
        return tuple(actual.outputs)

    def check_aside(self, inputs: Sequence[Any]) -> tuple[RepeatableCall, RunResult] | None:
        """Compare the two graphs with no effect. Return the call and the reference's run, if they agree."""
        if self._record.needs_tape or (call := self.begin(inputs)) is None:
            return None
        expected = attempt(lambda: call.replay(call.reference, None if call.written else call.inputs))
        actual = attempt(lambda: call.replay(self._graph.run))
        if not (isinstance(expected, RunResult) and isinstance(actual, RunResult)):
            return None
        if (fault := self.find_fault(call, inputs, actual, expected)) is not None:
            self.failed(fault)
            return None
        return call, expected

    def passed(self, *others: CheckKind) -> None:
        count("graphs_verified")
        self._state.passed(CheckKind.FORWARD, *others)

    def _run_for_real(self, call: RepeatableCall, inputs: Sequence[Any]) -> RunResult:
        run = self.with_backward_checked(call)
        with call.replaying() as operands:
            return call.result(run(*inputs), inputs, operands)

    def _fall_back(
        self, call: RepeatableCall, inputs: Sequence[Any], fault: FiresteelError, *, raised: bool
    ) -> tuple[Any, ...]:
        eager = self._fallback()
        if not raised:
            self.failed(fault)
        with call.replaying():
            ending = attempt(lambda: eager(*inputs))
        if isinstance(ending, Exception):  # eager may refuse real inputs whose copies it took, as a write to a leaf
            call.random.take_back(call.replay_reference)
            raise ending
        self.failed(fault)
        return ending

    def find_fault(
        self, call: RepeatableCall, inputs: Sequence[Any], actual: Ending, expected: Ending
    ) -> FiresteelError | None:
        """Compare the compiled code's run with the reference's, and name the stage at fault."""
        record = self._record

        def search() -> MismatchError | None:
            if self._quantized and isinstance(actual, RunResult) and isinstance(expected, RunResult):
                if record.options.quantize or distance(actual, expected) <= FAR["int8"]:
                    return self._quantized_fault(self._quantized, call, actual, expected)
            comparison = self._compare(call, actual, expected)
            if comparison.verdict is not Verdict.SAME and call.other_threads_have_run():
                # One may have written an input between the two runs, so repeat both on private copies.
                call.inputs = detached_copies(call.inputs)
                again = attempt(lambda: call.replay(self._graph.run)), attempt(call.replay_reference)
                if all(isinstance(each, Exception) for each in again):
                    return None
                comparison = self._compare(call, *again)
            make_case = lambda: record.case(record.replay_forward(call)[0], record.results, record.writes)
            write_whole = lambda report: write_captured(report, self._reference(), inputs, record.options)
            return diagnose(record, comparison, make_case, write_whole)

        return run_check("a graph", search)

    def _quantized_fault(
        self, check: QuantizedCheck, call: RepeatableCall, actual: RunResult, in_float: RunResult
    ) -> MismatchError | None:
        """Hold the kernels to the quantized graph. Its distance from the float model is no fault, but may be news."""
        record = self._record
        verdict, found = check.compare(call, actual, in_float)
        if verdict is Verdict.WRONG and call.other_threads_have_run():  # one may have written an input meanwhile
            call.inputs = detached_copies(call.inputs)
            verdict, found = check.compare(call, call.replay(self._graph.run), call.replay_reference())
        if verdict is Verdict.WRONG:
            count("mismatches")
            summary = "Compiled code gave another result than the quantized graph does."
            case = record.case(record.replay_forward(call)[0], record.results, record.writes)
            where = write_case("mismatch", summary, case, record.options, record.frozen)
            return MismatchError(f"{summary}\n{found}.\n{where}")
        if kind := record.options.quantize:
            apart = distance(actual, in_float)
            log("quantization", lambda: f"The results differ from the float model's by {apart:.2%}.")
            if not apart <= FAR[kind]:
                layer, error = check.worst_layer(call)
                worst = f" Rounding costs most in {layer}: {error:.1%} of its result. `exclude` can keep it in float."
                self._report_distance(f"differs from its float form by {apart:.0%}.{worst if layer else ''}")
        return None

    def _compare(self, call: RepeatableCall, actual: Ending, expected: Ending) -> Comparison:
        if isinstance(actual, Exception):
            return Comparison(Verdict.WRONG, Difference("The call", f"it raised {actual!r}"))
        if isinstance(expected, Exception):
            return Comparison(Verdict.WRONG, Difference("The call", f"it should have raised {expected!r}"))
        comparison = call.compare(actual, expected)
        if comparison.verdict is Verdict.SAME:
            for at, pair in enumerate(zip(actual.outputs, expected.outputs)):
                if text := other_strides(*pair, on_any_device=self._record.options.verify != "first"):
                    return Comparison(Verdict.WRONG, Difference(f"The graph's outputs[{at}]", text))
        return comparison

    # The backward pass

    def watch_for_backward(self, *inputs: Any) -> tuple[Any, ...]:
        """Serve a call of a graph whose forward pass has passed, and keep what a check of its backward pass needs."""
        if self._state.attempts[CheckKind.BACKWARD] >= MOST_ATTEMPTS or (call := self.begin(inputs)) is None:
            self._state.waive(CheckKind.BACKWARD)
            return self._state.run_graph_unchecked(*inputs)
        run = self.with_backward_checked(call)
        with call.recording():
            return run(*inputs)

    def with_backward_checked(self, call: RepeatableCall) -> Run:
        """Return the compiled code, bound to backward graphs that check themselves against this call's inputs."""
        self._state.attempts[CheckKind.BACKWARD] += 1
        if not self._backward or has_saved_tensor_hooks():  # a hook may change what is saved
            self._state.unverified_backward = ()  # no other process could check them either
            return self._graph.run
        report = lambda fault: (
            self.failed(fault) if fault else self._state.passed(CheckKind.FORWARD, CheckKind.BACKWARD)
        )
        checked = with_checks(self._parts, self._backward, self._record, call, report)
        return self._artifact.load({**self._parts, **checked, "run": self._graph.run})


def is_left_to_eager(actual: Ending, expected: Ending) -> bool:
    """Tell whether compiled code was right to fail. A kernel may also refuse values that eager takes."""
    return isinstance(actual, KernelError) or (isinstance(actual, Exception) and isinstance(expected, Exception))


def _error_to_raise(actual: Ending, expected: Ending) -> Exception | None:
    """Return the error of a call that fails through no fault of the compiled code. Plain Python then runs it."""
    if isinstance(actual, Exception):
        return actual if is_left_to_eager(actual, expected) or is_out_of_memory(actual) else None
    return expected if isinstance(expected, Warning) else None  # a filter has made it an error
