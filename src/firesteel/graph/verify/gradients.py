"""Checks a backward graph, when it is first run, against the operators that eager autograd would call.

Those are in the recording. They start from the forward pass's inputs, so what was saved is checked as well.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.compare.closeness import difference
from firesteel.compare.judge import RTOL, Ruling, Verdict, typical_size
from firesteel.compare.tape import Tape
from firesteel.compare.trees import Pair
from firesteel.errors import MismatchError
from firesteel.graph.nodes import has_effect
from firesteel.graph.verify.cases import Values
from firesteel.report.counters import count, timed
from firesteel.runtime.artifact import Run
from firesteel.runtime.transaction import RandomState

if TYPE_CHECKING:
    from firesteel.graph.verify.trial import Call


class Stretch(NamedTuple):
    """The recorded nodes that stand for a backward graph's last inputs, and for its outputs."""

    tangents: Sequence[Node]
    gradients: Sequence[Node]


class BackwardCheck:
    """For the backward graphs of one forward call."""

    def __init__(self, call: Call, stretches: Mapping[str, Stretch], ends: Callable[[MismatchError | None], None]):
        self._call: Call | None = call
        self._pending, self._ends = dict(stretches), ends
        self._sums = _sums(call.inputs)
        self._forward: Values | None = None  # what the pending graphs read of the forward pass
        self._bodies: dict[str, list[Node]] = {}
        self._readers: Counter[Node] = Counter()

    def run(self, part: str, compiled: Run, *inputs: Any) -> tuple[Any, ...]:
        call, stretch = self._call, self._pending.pop(part, None)
        if call is None or stretch is None:
            return compiled(*inputs)
        try:
            return self._check(call, part, stretch, compiled, inputs)
        finally:
            if not self._pending:
                self._call = self._forward = None

    def _check(self, call: Call, part: str, stretch: Stretch, compiled: Run, inputs: Sequence[Any]) -> tuple[Any, ...]:
        subject, recording = call.subject, call.subject.recording
        tangents = dict(zip(stretch.tangents, inputs[len(inputs) - len(stretch.tangents) :]))
        body = self._body(call, part, stretch)
        effects = [node for node in body if has_effect(node)]
        known: Values = {}
        try:
            if effects:  # these run once, on operands that are sure to be right
                tape, random = Tape(), RandomState([torch.device("cpu")])
                with timed("verify"), tape.playing():
                    given = self._reads(call, body) | tangents
                    known = dict(recording.run(body, given, {*effects, *stretch.gradients}))
                random.restore()
                with tape.playing():
                    actual = compiled(*inputs)
                expected: Iterable[tuple[Node, Any]] = [(node, (given | known)[node]) for node in stretch.gradients]
            else:
                actual = compiled(*inputs)
                with timed("verify"):
                    expected = recording.run(body, self._reads(call, body) | tangents, set(stretch.gradients))
        except _ChangedError:
            return compiled(*inputs) if effects else actual

        def make_case() -> Any:
            given = call.effects() | tangents | {node: known[node] for node in effects}
            return subject.case(given, stretch.gradients, {})

        with timed("verify"):
            # Some gradients are zero but for rounding, such as that of a bias ahead of a softmax or a norm.
            found, floor = (
                dict(zip(stretch.gradients, actual)),
                RTOL[subject.judge.precision] * typical_size(actual) / 10,
            )
            tolerance, ruling = subject.judge.tolerance(floor), Ruling(Verdict.SAME)
            # Each is compared as it is made and then dropped, so there are never two of every gradient.
            if any(difference(Pair("", found[node], value), tolerance) for node, value in expected if node in found):
                del expected
                if not torch.equal(self._sums, _sums(call.inputs)):
                    return actual
                case = make_case()
                rerun = lambda: case.values(stretch.gradients)
                ruling = _about_gradients(subject.judge.rule(list(actual), rerun(), rerun, floor))
            fault = subject.fault_in(ruling, make_case)
        count("backward_graphs_verified", fault is None)
        self._ends(fault)
        return actual if fault is None else tuple(each.clone() for each in make_case().values(stretch.gradients))

    def _body(self, call: Call, part: str, stretch: Stretch) -> list[Node]:
        if not self._bodies:
            recording = call.subject.recording
            outside = {node for node in recording.steps if node.op == "placeholder" or not node.meta.get("backward")}
            for name, each in {part: stretch, **self._pending}.items():
                self._bodies[name] = recording.needed(each.gradients, outside)
                self._readers.update(_operands(call, self._bodies[name]))
        return self._bodies[part]

    def _reads(self, call: Call, body: list[Node]) -> Values:
        if self._forward is None:
            try:
                self._forward = call.effects([node for node in self._readers if node.op != "placeholder"])
            except (RuntimeError, IndexError) as error:
                self._pending.clear()
                raise _ChangedError from error
        operands = _operands(call, body)
        self._readers.subtract(operands)
        forward = self._forward
        return {node: forward[node] if self._readers[node] else forward.pop(node) for node in operands & forward.keys()}


class _ChangedError(Exception):
    """The forward pass fails on its inputs as they are now, so the user has written to them."""


def _operands(call: Call, body: list[Node]) -> set[Node]:
    return {operand for node in body for operand in call.subject.recording.steps[node].operands} - set(body)


def _sums(inputs: Sequence[Any]) -> Tensor:
    """Tells whether the user has written to an input since the forward pass, which `.data` would hide."""
    dense = [each for each in inputs if isinstance(each, Tensor) and each.itemsize > 1 and not each.is_meta]
    sums = [complex(each.sum()) for each in dense]
    return torch.view_as_real(torch.tensor(sums, dtype=torch.complex128, device="cpu")).nan_to_num()


def _about_gradients(ruling: Ruling) -> Ruling:
    found = ruling.difference
    return ruling._replace(difference=found and found._replace(path=f"The backward pass's gradients{found.path}"))
