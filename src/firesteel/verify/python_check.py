"""Checks a segment against the user's real Python, which CPython runs for the first call.

The real run comes first, and its effects stand. The segment is then *rehearsed*: its graph runs on copies of the
tensors that it writes, and its writes to Python objects go to shadow copies of those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.compare.comparator import Comparator, Verdict, coarsest
from firesteel.compare.reruns import detached_copies
from firesteel.compare.tolerance import Difference
from firesteel.errors import CompilerError, FiresteelError, MismatchError
from firesteel.guards.helpers import copy_rows
from firesteel.guards.sources import Source
from firesteel.options import Options
from firesteel.platform import is_out_of_memory
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime import dispatch
from firesteel.runtime.artifact import CompiledGraph, Run
from firesteel.runtime.recovery import shielded
from firesteel.runtime.segment import SOME_GUARD, FirstCall, Rehearsal, Segment
from firesteel.runtime.transactions.random_streams import RandomState
from firesteel.support.interrupts import synchronous
from firesteel.support.source import execute
from firesteel.torch_api.autograd import has_saved_tensor_hooks, is_ordinary
from firesteel.torch_api.overrides import subclasses_disabled, tensor_field, with_modes_aside
from firesteel.verify.graph_check import Ending, GraphCheck, is_left_to_eager
from firesteel.verify.heap import HeapMatcher, ShadowHeap, write_field
from firesteel.verify.replay import RepeatableCall, RunResult, attempt, run_check
from firesteel.verify.state import MOST_ATTEMPTS, CheckKind, VerificationState

_NOT_OF_THE_PROGRAM = (RecursionError, Warning, FiresteelError)  # errors that say nothing about capture
_RACE = "another thread may have changed what it reads or writes"


@dataclass(eq=False)
class PythonCheck:
    """Takes a segment's calls until one has shown that the segment does what the real Python does.

    `graph_check` is None if the segment has no graph, or one that runs as captured. Only capture can then be at fault.
    So too if another variant has checked the graph: `reference` then runs it as captured, in place of its code.
    """

    state: VerificationState
    segment: Segment
    rehearsal: Rehearsal
    graph_check: GraphCheck | None
    name: str
    options: Options
    reference: Run | None = None

    def __post_init__(self) -> None:
        self._graph = self.segment.graph or CompiledGraph(lambda: ())
        scope = self.segment.namespace | {"write_field": write_field}
        self.rehearse = execute(self.rehearsal.source, "rehearsal", scope).pop("rehearsal")

    def __call__(self, *inputs: Any) -> Any:
        if dispatch.this_thread.is_in_reference_run:  # the function has called itself
            return SOME_GUARD
        reached = self.rehearsal.reached
        self.forget_trace()
        if isinstance(reads := self.segment.read(inputs), int):
            return reads
        with timed("verify"):
            operands, places, replay = self.rehearse(*inputs, reads)
            # Both runs would fire the hooks, and a checkpoint counts on its two runs saving the same tensors.
            can_compare = not has_saved_tensor_hooks() and not self._writes_a_temporary(operands, reached)
            call = shielded(partial(self._begin, operands)) if can_compare else None
            # A container may be unreadable, as an OrderedDict is once `dict`'s own methods have changed it.
            if call and isinstance(heap := attempt(lambda: ShadowHeap(places, reached.values())), ShadowHeap):
                return _CheckedCall(self, call, operands, heap, replay, reached)
        self.state.waive(CheckKind.PYTHON)
        return self.segment.run(*inputs)

    def forget_trace(self) -> None:
        """Let go of the objects that were traced. Later calls may have others."""
        self.rehearsal = replace(self.rehearsal, reached={})

    def _writes_a_temporary(self, operands: Sequence[Any], reached: dict[Source, object]) -> bool:
        """Tell whether the graph writes an array that the guards have made. Real Python makes another."""
        lasting = set(map(id, reached.values()))
        if not (made := [operands[at] for at in self._graph.written if lasting and id(operands[at]) not in lasting]):
            return False
        arrays: list[Any] = [each for each in reached.values() if type(each).__name__ == "ndarray"]
        addresses = {each.__array_interface__["data"][0] for each in arrays}
        return not all(is_ordinary(each) and each.data_ptr() in addresses for each in made)

    def _begin(self, operands: Sequence[Any]) -> RepeatableCall | None:
        if self.graph_check:
            return self.graph_check.begin(operands)
        if not RandomState(self._graph.streams, operands).can_be_replayed:
            return None
        comparator = Comparator(coarsest(getattr(each, "dtype", None) for each in operands))
        return RepeatableCall(self._graph, operands, self.reference or self._graph.run, comparator, taped=False)

    def passed(self) -> None:
        count("segments_verified")
        if self.graph_check:
            self.graph_check.passed(CheckKind.PYTHON)
        else:
            self.state.passed(CheckKind.PYTHON)

    def undecided(self, reason: str) -> None:
        log("perf_hints", lambda: f"This call of {self.name} could not be checked against real Python: {reason}.")
        self.state.attempts[CheckKind.PYTHON] += 1
        if self.state.attempts[CheckKind.PYTHON] >= MOST_ATTEMPTS and not self.state.repeats:
            self.state.waive(CheckKind.PYTHON)


class _Conclusion(NamedTuple):
    act: Callable[[], None]
    replacement: tuple[Any] | None = None  # a result to return in place of real Python's


@dataclass(eq=False, repr=False)
class _CheckedCall(FirstCall):
    check: PythonCheck
    call: RepeatableCall
    operands: Sequence[Any]  # the graph's real inputs
    heap: ShadowHeap
    replay: Callable[..., tuple[Any]]  # the segment's epilogue
    reached: dict[Source, object]
    _given: Sequence[Any] = ()  # the inputs of the last run of the compiled code

    def run(self, python: Callable[[], Any]) -> Any:
        try:
            with timed("verify"), self.call.recording_draws(), dispatch.reference_run():
                result = python()
        except synchronous(Exception) as error:
            if isinstance(error, _NOT_OF_THE_PROGRAM) or is_out_of_memory(error):
                raise
            if not (replacement := shielded(partial(self._conclude, self._after_error, error))):
                raise
            return replacement[0]
        return (shielded(partial(self._conclude, self._after_result, result)) or (result,))[0]

    def _conclude(self, compare: Callable[[Any], _Conclusion], real: Any) -> tuple[Any] | None:
        with subclasses_disabled():
            found = with_modes_aside(partial(run_check, self.check.name, partial(compare, real)))
            conclusion = found or self._undecided("memory ran out")
        if isinstance(conclusion, CompilerError):
            conclusion = _Conclusion(partial(self.check.state.capture_failed, conclusion))
        vars(self).clear()  # a traceback may hold this frame, and must not keep the copies
        conclusion.act()
        return conclusion.replacement

    def _after_error(self, error: Exception) -> _Conclusion:
        actual = self._run_compiled(with_history=False)
        if isinstance(actual, Exception):  # as it should, and the next call is checked
            return _Conclusion(lambda: None)
        if failure := self._graph_failure(actual, _ending_of(self.call.replay_reference)):
            return failure
        if self.check.rehearsal.depends_on_compiling:
            outputs = self._with_real_inputs(self._run_compiled(with_history=True))
            return self._adopt_rehearsal(self.replay(self.heap.shadow_of, copy_rows, *outputs), actual)
        if self.call.written:  # eager refuses some writes to the real tensors that it allows to their copies
            return self._undecided("it raised")
        return self._differs(Difference("The call", f"it should have raised {error!r}"))

    def _after_result(self, result: Any) -> _Conclusion:
        check, call = self.check, self.call
        real = call.result((), self.operands, {})
        may_replace = check.rehearsal.depends_on_compiling or check.graph_check is not None
        # A history that starts at the copy of a written input would lead nowhere.
        with_history = may_replace and not any(each.requires_grad for each in real.inputs.values())
        can_replace = with_history and not check.rehearsal.hooks_tensors
        actual = self._run_compiled(with_history=with_history)
        if isinstance(actual, Exception):  # if the reference raises too, the program has caught that error
            return self._graph_failure(actual, _ending_of(call.replay_reference)) or self._undecided("its graph raised")
        outputs = self._with_real_inputs(actual)
        matcher = HeapMatcher(outputs, set(map(id, self.reached.values())), with_history=with_history)
        rehearsed = self.replay(self.heap.shadow_of, matcher.copy_rows, *outputs)
        for shadow in self.heap.shadows.values():
            matcher.match_shadow(partial(self._name_of, shadow.original), shadow)
        left_in_heap = list(matcher.visited)
        matcher.match([("The result", rehearsed[0], result)])
        real = real._replace(outputs=matcher.counterparts(actual.outputs))
        difference = matcher.difference
        if difference or not call.agree(actual, real) or check.options.verify == "passes":
            expected = _ending_of(call.replay_reference)
            if failure := self._graph_failure(actual, expected):
                return failure
            assert isinstance(expected, RunResult)
            real = real._replace(outputs=matcher.counterparts(expected.outputs))
            if call.other_threads_have_run() and (difference or not call.agree(expected, real)):
                return self._undecided(_RACE)
            # These two call the same operators, but for such things as `empty`.
            if difference is None and (comparison := call.compare(real, expected)).verdict is Verdict.WRONG:
                difference = comparison.difference
        if difference is None:
            if check.graph_check and check.graph_check.is_quantized:  # so real Python's values are another model's
                if can_replace and _identities(outputs).isdisjoint(_identities(actual.inputs.values())):
                    return self._adopt_rehearsal(rehearsed, actual)
                self._adopt_writes(actual)
            _give_compiled_values(matcher.pairs(actual.outputs), self.operands)
            returned = matcher.visited[len(left_in_heap) :]
            replaces = can_replace and _prefers_rehearsed(returned, left_in_heap, actual.inputs.values())
            return _Conclusion(check.passed, rehearsed if replaces else None)
        if not check.rehearsal.depends_on_compiling:
            return self._differs(difference)
        return self._adopt_rehearsal(rehearsed, actual) if can_replace else _Conclusion(check.passed)

    def _run_compiled(self, *, with_history: bool) -> Ending:
        call, graph_check = self.call, self.check.graph_check
        inputs = detached_copies(call.inputs, call.written)
        if with_history:  # the real tensors themselves, apart from those that real Python has written
            inputs = [inputs[at] if at in call.written else real for at, real in enumerate(self.operands)]
        self._given = inputs
        load = lambda: graph_check.with_backward_checked(call) if graph_check else call.reference
        return _ending_of(lambda: call.replay(load(), inputs))

    def _with_real_inputs(self, actual: Ending) -> list[Any]:
        """Return the outputs. One that is an input is the real tensor, and not its copy."""
        if isinstance(actual, Exception):
            raise actual
        real = {id(copy): each for copy, each in zip(self._given, self.operands) if isinstance(each, Tensor)}
        return [real.get(id(output), output) for output in actual.outputs]

    def _graph_failure(self, actual: Ending, expected: Ending) -> _Conclusion | None:
        graph_check = self.check.graph_check
        if graph_check is None or is_left_to_eager(actual, expected):
            return None
        fault = graph_check.find_fault(self.call, self.operands, actual, expected)
        return None if fault is None else _Conclusion(partial(graph_check.failed, fault))

    def _adopt_rehearsal(self, result: tuple[Any], actual: RunResult) -> _Conclusion:
        """Make the rehearsal's writes for real. The real run was in float, or was not told of compiling."""
        for shadow in self.heap.shadows.values():
            shadow.commit()
        self._adopt_writes(actual)
        return _Conclusion(self.check.passed, result)

    def _adopt_writes(self, actual: RunResult) -> None:
        for at, values in actual.inputs.items():
            _overwrite(self.operands[at], values)

    def _differs(self, difference: Difference) -> _Conclusion:
        if self.call.other_threads_have_run():
            return self._undecided(_RACE)
        count("mismatches")
        text = f"The code compiled for {self.check.name} does not do what its Python does.\n{difference}."
        fault = MismatchError(f"{text}\nThe fault lies in capture: the passes and kernels keep to the captured graph.")
        return _Conclusion(partial(self.check.state.capture_failed, fault))

    def _undecided(self, reason: str) -> _Conclusion:
        return _Conclusion(partial(self.check.undecided, reason))

    def _name_of(self, obj: object) -> str:
        sources = (source for source, each in self.reached.items() if each is obj)
        return next((f"`{self.check.segment.guards.word(source)}`" for source in sources), f"A {type(obj).__name__}")


def _ending_of(run: Callable[[], RunResult]) -> Ending:
    if isinstance(ending := attempt(run), Exception) and is_out_of_memory(ending):
        raise ending
    return ending


# Making the first call give what later calls will give


def _give_compiled_values(pairs: Sequence[tuple[Any, Any]], inputs: Iterable[Any]) -> None:
    """Put the compiled values into the tensors that real Python made. Its writes to the inputs stand as they are."""
    given = _identities(inputs)
    if any(_is_dense(real) and real.shape != compiled.shape for compiled, real in pairs):
        return  # a size depends on data, which quantizing has changed
    for compiled, real in pairs:
        if _is_dense(real) and given.isdisjoint(_identities([real])):
            _overwrite(real, compiled)


def _prefers_rehearsed(returned: Sequence[object], left: Sequence[object], written: Iterable[Tensor]) -> bool:
    """Tell whether to return the rehearsal's result, so that the first backward pass is the compiled one too.

    `returned` are the new objects in that result, and `left` are those that the call has left elsewhere. The latter
    stay real Python's, so the two must have nothing in common: no object, no memory and no history.
    """
    if not any(map(_has_history, returned)) or any(map(_has_history, left)):
        return False
    return _identities(returned).isdisjoint(_identities([*left, *written]))


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    """Write unseen by autograd. A dimension that is expanded is written once."""
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()):
        tensor.data[distinct].copy_(values.detach()[distinct])


def _is_dense(value: object) -> bool:
    if not (isinstance(value, Tensor) and is_ordinary(value)):
        return False
    return value.layout == torch.strided and not value.is_nested and value.numel() > 0


def _has_history(value: object) -> bool:
    return isinstance(value, Tensor) and tensor_field(value, "grad_fn") is not None


def _identities(objects: Iterable[Any]) -> set[object]:
    return {(each.device, each.untyped_storage().data_ptr()) if _is_dense(each) else id(each) for each in objects}
