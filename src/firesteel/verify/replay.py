"""Runs one call of a graph several times while its effects happen once, and compares the runs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from firesteel.compare.comparator import Comparator, Comparison, Verdict
from firesteel.compare.reruns import Tape, detached_copies
from firesteel.compare.tolerance import Difference
from firesteel.errors import CompilerError
from firesteel.platform import current_platform, is_out_of_memory
from firesteel.process.quiet import quiet
from firesteel.report.counters import timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import CompiledGraph, Run
from firesteel.runtime.transactions.random_streams import RandomState
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.autograd import Modes

Result = TypeVar("Result")
Operands = dict[str, list[Tensor]]  # of each call of a custom operator


class RunResult(NamedTuple):
    """Everything that one run leaves behind."""

    outputs: list[Any]
    inputs: dict[int, Tensor]  # those that it writes, by position
    operands: Operands
    layouts: list[Any]  # the sizes and strides of all the inputs
    random: RandomState

    def values(self, other: RunResult) -> dict[str, Any]:
        """Return the tensors and numbers that can be compared with those of `other`."""
        operands = {key: tensors for key, tensors in self.operands.items() if key in other.operands}
        return {"outputs": self.outputs, "inputs": self.inputs, "operands": operands}


class RepeatableCall:
    """The first run *records*: it draws from the shared generators, and calls the custom operators.

    Later runs *replay*: they start from the same inputs, draw the same numbers privately, and, if the call is `taped`,
    get the recorded results of custom operators. `reference` runs the captured graph operator by operator.
    """

    def __init__(
        self, graph: CompiledGraph, inputs: Sequence[Any], reference: Run, comparator: Comparator, taped: bool
    ) -> None:
        self._schedules = _schedules_of_other_threads()
        self.written = sorted(graph.written)
        self.inputs = detached_copies(inputs, self.written)
        self.reference = reference
        self.comparator = comparator
        self.modes = Modes.current()
        self.random = self._recorded_random = RandomState(graph.streams, inputs)
        self.is_taped = taped
        self._tape = Tape()

    def other_threads_have_run(self) -> bool:
        """Tell whether another Python thread has been scheduled since the start, and so may have changed an input."""
        return _schedules_of_other_threads() != self._schedules

    def drew_alone(self, replayed_to: RandomState) -> bool:
        """Tell whether a replay drew what the first run drew. It did not if another thread drew in between."""
        return replayed_to == self._recorded_random

    @contextlib.contextmanager
    def recording_draws(self) -> Iterator[None]:
        """Record the draws alone. Real Python's calls of custom operators need not be the graph's."""
        try:
            yield
        finally:
            self._recorded_random = self.random.now()

    def recording(self) -> contextlib.AbstractContextManager[Operands]:
        return self._playing(self.recording_draws())

    def replaying(self) -> contextlib.AbstractContextManager[Operands]:
        return self._playing(self.random.replayed())

    @contextlib.contextmanager
    def _playing(self, draws: contextlib.AbstractContextManager[object]) -> Iterator[Operands]:
        player = self._tape.playing()
        with draws, player if self.is_taped else contextlib.nullcontext():
            yield player.operands

    def record_reference(self) -> RunResult:
        """Make the first run with the captured graph, on copies of the inputs."""
        inputs = detached_copies(self.inputs, self.written)
        with self.modes.installed(), self.recording() as operands:
            return self.result(self.reference(*inputs), inputs, operands)

    def replay(self, run: Run, inputs: Sequence[Any] | None = None) -> RunResult:
        """Make a later run under the initial modes, on copies of the inputs unless others are given."""
        inputs = detached_copies(self.inputs, self.written) if inputs is None else inputs
        with self.modes.installed(), self.replaying() as operands:
            return self.result(run(*inputs), inputs, operands)

    def replay_reference(self) -> RunResult:
        return self.replay(self.reference)

    def result(self, outputs: Sequence[Any], inputs: Sequence[Any], operands: Operands) -> RunResult:
        written = {at: inputs[at] for at in self.written}
        return RunResult(list(outputs), written, operands, layouts_of(inputs), self.random.now())

    def agree(self, one: RunResult, other: RunResult) -> bool:
        return one.random == other.random and self.comparator.agrees(one.values(other), other.values(one))

    def compare(self, actual: RunResult, expected: RunResult) -> Comparison:
        """Compare a run with the reference's, and look into the effect of rounding if it misses the tolerance."""
        if actual.random != expected.random:
            return Comparison(Verdict.WRONG, Difference("The random state", "it is left at another point"))
        rerun = lambda: self.replay_reference().values(actual)
        verdict, found = self.comparator.compare(actual.values(expected), expected.values(actual), rerun)
        if found is not None:  # reword `['outputs'][0]`
            found = found._replace(path="The graph's " + found.path.replace("['", "", 1).replace("']", "", 1))
        return Comparison(verdict, found)


def layouts_of(inputs: Sequence[Any]) -> list[Any]:
    return [(each.shape, each.stride()) for each in inputs if isinstance(each, Tensor)]


def _schedules_of_other_threads() -> dict[int | None, object]:
    others = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
    return {thread: current_platform().scheduling_record(thread) for thread in others}


def attempt(function: Callable[[], Result]) -> Result | Exception:
    """Return the function's result, or the error that it raised."""
    try:
        return function()
    except synchronous(Exception) as error:
        return error


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Time a check, and then release the memory of eager's temporaries, which compiled code will not reuse."""
    with timed("verify"):
        yield
        current_platform().trim_heap()


def memory_allowing(step: Callable[[], Result]) -> Result | None:
    """Return None if memory runs out. A check needs more than the code that it checks, so that is no fault."""
    try:
        return step()
    except synchronous(Exception) as error:
        if not is_out_of_memory(error):
            raise
    log("perf_hints", lambda: "A check is skipped, since there is not enough memory for it.")
    return None


def run_check(what: str, check: Callable[[], Result]) -> Result | CompilerError | None:
    """Run a check with warnings hidden. Return None if memory ran out, and a fault if the check itself went wrong."""
    try:
        with checking(), quiet():
            return memory_allowing(check)
    except synchronous(Exception) as error:
        return CompilerError(f"firesteel failed to verify {what}: {type(error).__name__}: {error}").caused_by(error)
