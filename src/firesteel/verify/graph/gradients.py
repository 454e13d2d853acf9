"""Checks a backward graph, when it is first run, against the operators that eager autograd would call.

Those are in the recording. They start from the forward pass's inputs, so what was saved is checked as well.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.compare.calls import checking
from firesteel.compare.comparator import RTOL, Comparison, Verdict, typical_size
from firesteel.compare.pairing import Pair
from firesteel.compare.tape import Tape
from firesteel.compare.tolerance import difference
from firesteel.errors import FiresteelError, MismatchError
from firesteel.platform.resources import is_out_of_memory
from firesteel.report.counters import count
from firesteel.runtime.artifact import Run
from firesteel.runtime.transactions.random_streams import RandomState, default_streams
from firesteel.support.fx_nodes import has_effect
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.autograd import backward_pass_number
from firesteel.verify.bisect.cases import Case, Values
from firesteel.verify.bisect.script import write_case
from firesteel.verify.graph.recomputing import ForwardValues
from firesteel.verify.graph.subject import outcome_of, skip_for_memory

if TYPE_CHECKING:
    from firesteel.verify.graph.graph_check import Call

Result = TypeVar("Result")


class Stretch(NamedTuple):
    """The recorded nodes that stand for a backward graph's last inputs, and for its outputs."""

    tangents: Sequence[Node]
    gradients: Sequence[Node]
    live: Mapping[int, int]  # its inputs that the user holds, by their places among the graph's inputs and results


class BackwardCheck:
    """For the backward graphs of one forward call. It lets go of the call's inputs once it has seen them all."""

    def __init__(self, call: Call, stretches: Mapping[str, Stretch], ends: Callable[[FiresteelError | None], None]):
        self._pending, self._ends = dict(stretches), ends
        self._reference = _memory_allowing(lambda: _Reference(call, stretches))

    def run(self, part: str, compiled: Run, *inputs: Any) -> tuple[Any, ...]:
        reference, stretch = self._reference, self._pending.pop(part, None)
        if not self._pending:
            self._reference = None
        if reference is None or stretch is None or not _memory_allowing(reference.inputs_are_unchanged):
            return compiled(*inputs)
        tangents = dict(zip(stretch.tangents, inputs[len(inputs) - len(stretch.tangents) :]))
        effects = [node for node in reference.bodies[part] if has_effect(node)]
        expected: Iterable[tuple[Node, Any]] = reference.results(part, tangents, effects)
        known: Values = {}
        if effects:  # these happen once, on operands that are sure to be right
            tape, random = Tape(), RandomState(default_streams())
            with checking(), tape.playing():
                results = _memory_allowing(lambda: list(expected))
            with random.replayed(), tape.playing():
                actual = compiled(*inputs)
            if results is None:
                self._ends(None)
                return actual
            expected, known = results, {node: value for node, value in results if node in effects}
        else:
            actual = compiled(*inputs)
        case = functools.cache(lambda: reference.case(stretch, tangents | known))
        found, subject = dict(zip(stretch.gradients, actual)), reference.call.subject
        rule = lambda: reference.rule(found, expected, case, {place: inputs[at] for at, place in stretch.live.items()})
        write_whole = lambda text: write_case("mismatch", text, case(), subject.options, ())

        def check() -> MismatchError | None:
            mismatch = subject.fault_in(rule(), case, write_whole)
            count("backward_graphs_verified", mismatch is None)
            return mismatch

        self._ends(fault := outcome_of(check))
        if not isinstance(fault, MismatchError):
            return actual
        return tuple(each.clone() for each in case().values(stretch.gradients))


def _memory_allowing(step: Callable[[], Result]) -> Result | None:
    """A check needs more memory than the code that it checks. The lack of that says nothing against the code."""
    try:
        return step()
    except synchronous(MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    skip_for_memory()
    return None


class _Reference:
    def __init__(self, call: Call, stretches: Mapping[str, Stretch]) -> None:
        self.call, self._stretches, self._recording = call, stretches, call.subject.recording
        self._sums = checksums(call.inputs)
        self._checked_in: int | None = None

    def inputs_are_unchanged(self) -> bool:
        """The user may have written to one since the forward pass, and through `.data` that leaves no version."""
        if self._checked_in != (task := backward_pass_number()):
            if self._sums_differ():
                return False
            self._checked_in = task
        return True

    def _sums_differ(self) -> bool:
        return not torch.equal(self._sums, checksums(self.call.inputs))

    @functools.cached_property
    def bodies(self) -> dict[str, list[Node]]:
        steps = self._recording.steps
        outside = {node for node in steps if node.op == "placeholder" or not node.meta.get("backward")}
        return {part: self._recording.needed(each.gradients, outside) for part, each in self._stretches.items()}

    @functools.cached_property
    def _forward(self) -> ForwardValues:
        readers: Counter[Node] = Counter()
        for part, body in self.bodies.items():
            read = {operand for node in body for operand in self._recording.steps[node].operands}
            readers.update(read.difference(body, self._stretches[part].tangents))
        return ForwardValues(self._recording, readers, self.call.effects)

    def results(self, part: str, tangents: Values, effects: Sequence[Node]) -> Iterator[tuple[Node, Any]]:
        """The gradients and the `effects`, each as soon as it is made."""
        forward, wanted = self._forward, {*self._stretches[part].gradients, *effects}
        fetch = lambda node: tangents[node] if node in tangents else forward.take(node)
        yield from self._recording.run(self.bodies[part], fetch, wanted)

    def case(self, stretch: Stretch, given: Values) -> Case:
        """With the forward results, since some passes rewrite gradients only together with those."""
        subject = self.call.subject
        return subject.case(self.call.effects() | given, [*stretch.gradients, *subject.results], {})

    def _were_changed(self, live: Mapping[int, Tensor], case: Case) -> bool:
        """Whether the user has given an input other `.data`, or written to that of an output."""
        subject = self.call.subject
        nodes = [*subject.inputs, *subject.results]
        pairs = zip(live.values(), case.values([nodes[place] for place in live]))
        return any(difference(Pair("", now.detach(), then.detach()), subject.judge.tolerance(0)) for now, then in pairs)

    def rule(
        self, actual: Values, expected: Iterable[tuple[Node, Any]], case: Callable[[], Case], live: Mapping[int, Tensor]
    ) -> Comparison:
        judge = self.call.subject.judge
        # Some gradients are zero but for rounding, such as that of a bias ahead of a softmax or a norm.
        floor = RTOL[judge.precision] * typical_size(list(actual.values())) / 10
        # Each is dropped once it is compared, so there are never two of every gradient.
        pairs = ((node, Pair("", actual[node], value)) for node, value in expected if node in actual)
        doubted = [node for node, pair in pairs if difference(pair, judge.tolerance(floor))]
        # A hook may have stepped the optimizer meanwhile, or another thread may have drawn during the forward pass.
        if not doubted or self._sums_differ() or not self.call.is_repeatable or self._were_changed(live, case()):
            return Comparison(Verdict.SAME)
        positions = [list(actual).index(node) for node in doubted]
        rerun = lambda: dict(zip(positions, case().values(doubted)))
        verdict, found = judge.rule(dict(zip(positions, map(actual.get, doubted))), rerun(), rerun, floor)
        return Comparison(verdict, found and found._replace(path=f"The backward pass's gradients{found.path}"))


def checksums(inputs: Sequence[Any]) -> Tensor:
    """These show a write through `.data`, which leaves no version."""
    with torch.no_grad():
        sums = [complex(each.sum()) for each in inputs if isinstance(each, Tensor) and _can_sum(each)]
    return torch.view_as_real(torch.tensor(sums, dtype=torch.complex128, device="cpu")).nan_to_num()


def _can_sum(tensor: Tensor) -> bool:
    return not tensor.is_meta and (tensor.itemsize > 1 or not tensor.is_floating_point())
