"""Checks a backward graph, when it first runs, against the operators that eager autograd would call.

Those are in the recording. They start from the forward pass's inputs, so the saved tensors are checked as well.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.compare.comparator import RTOL, Comparison, Verdict, typical_size
from firesteel.compare.reruns import Tape
from firesteel.compare.tolerance import Pair, difference
from firesteel.errors import FiresteelError, MismatchError
from firesteel.graph.joint import BackwardGraph
from firesteel.report.counters import count
from firesteel.runtime.artifact import Run
from firesteel.runtime.transactions.random_streams import RandomState, default_streams
from firesteel.support.fx_nodes import has_effect, is_backward
from firesteel.torch_api.autograd import backward_pass_number
from firesteel.verify.bisection import diagnose
from firesteel.verify.recording import Case, GraphRecord, Recording, Values
from firesteel.verify.replay import RepeatableCall, checking, memory_allowing, run_check
from firesteel.verify.reproducer import write_case

Graphs = Mapping[str, BackwardGraph]
Report = Callable[[FiresteelError | None], None]  # told of each check: its fault, or None

SECTION_BYTES = 2 << 20  # a forward pass with n times this much to keep is rematerialized in sqrt(n) sections
# Some gradients are zero but for rounding, such as that of a bias ahead of a softmax or a norm. So a gradient may also
# be off by this share of `rtol` times the typical size of all of them.
ZERO_GRADIENT_SHARE = 0.1


def with_checks(
    compiled: Mapping[str, Run], graphs: Graphs, record: GraphRecord, call: RepeatableCall, report: Report
) -> dict[str, Run]:
    """Return backward graphs that check their first runs. The call's inputs are let go once all of them have run."""
    unchecked = dict.fromkeys(graphs, memory_allowing(lambda: _EagerBackward(record, call, graphs, report)))

    def run(name: str, *inputs: Any) -> tuple[Any, ...]:
        if (reference := unchecked.pop(name, None)) and memory_allowing(reference.inputs_are_unchanged):
            return reference.check(name, compiled[name], inputs)
        return compiled[name](*inputs)

    return {name: functools.partial(run, name) for name in graphs}


class _EagerBackward:
    """The backward pass of one call, run operator by operator from that call's inputs."""

    def __init__(self, record: GraphRecord, call: RepeatableCall, graphs: Graphs, report: Report) -> None:
        self._record = record
        self._call = call
        self._graphs = graphs
        self._report = report
        self._checksums = _checksums(call.inputs)
        self._unchanged_in_pass: int | None = None
        self._drew_the_same = True  # as far as is known, a replay of the forward pass draws what the real one drew

    def inputs_are_unchanged(self) -> bool:
        """Tell whether the inputs are as the forward pass saw them. Look once in each backward pass."""
        if self._unchanged_in_pass != (number := backward_pass_number()) and not self._checksums_differ():
            self._unchanged_in_pass = number
        return self._unchanged_in_pass == number

    def _checksums_differ(self) -> bool:
        return not torch.equal(self._checksums, _checksums(self._call.inputs))

    def check(self, name: str, compiled: Run, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Run one backward graph and report on it. Return its gradients, or eager's if they are wrong."""
        graph, record = self._graphs[name], self._record
        tangents = dict(zip(graph.tangents, inputs[len(inputs) - len(graph.tangents) :]))
        effects = [node for node in self._bodies[name] if has_effect(node)]
        expected: Iterable[tuple[Node, Any]] = self._results(name, tangents, effects)
        given = dict(tangents)
        if effects:  # these happen once, on operands that are sure to be right
            tape, random = Tape(), RandomState(default_streams())
            with checking(), tape.playing():
                results = memory_allowing(lambda: list(expected))
            with random.replayed(), tape.playing():
                actual = compiled(*inputs)
            if results is None:
                self._report(None)
                return actual
            expected = results
            given.update((node, value) for node, value in results if node in effects)
        else:
            actual = compiled(*inputs)

        @functools.cache
        def case() -> Case:  # with the forward results, since some passes rewrite gradients only together with those
            return record.case(self._replay_forward() | given, [*graph.gradients, *record.results], {})

        def search() -> MismatchError | None:
            held = {position: inputs[at] for at, position in graph.live.items()}
            comparison = self._compare(dict(zip(graph.gradients, actual)), expected, case, held)
            write_whole = lambda report: write_case("mismatch", report, case(), record.options, ())
            mismatch = diagnose(record, comparison, case, write_whole)
            count("backward_graphs_verified", mismatch is None)
            return mismatch

        self._report(fault := run_check("a graph", search))
        if isinstance(fault, MismatchError):
            return tuple(each.clone() for each in case().values(graph.gradients))
        return actual

    def _replay_forward(self, also: Sequence[Node] = ()) -> Values:
        values, self._drew_the_same = self._record.replay_forward(self._call, also)
        return values

    @functools.cached_property
    def _bodies(self) -> dict[str, list[Node]]:
        recording = self._record.recording
        outside = {node for node in recording.nodes if node.op == "placeholder" or not is_backward(node)}
        return {name: recording.needed(graph.gradients, outside) for name, graph in self._graphs.items()}

    @functools.cached_property
    def _forward(self) -> ForwardValues:
        recording = self._record.recording
        readers: Counter[Node] = Counter()
        for name, body in self._bodies.items():
            read = {operand for node in body for operand in recording.operands(node)}
            readers.update(read.difference(body, self._graphs[name].tangents))
        return ForwardValues(recording, readers, self._replay_forward)

    def _results(self, name: str, tangents: Values, effects: Sequence[Node]) -> Iterator[tuple[Node, Any]]:
        """Yield the gradients and the results of `effects`, each as soon as it is made."""
        forward = self._forward
        fetch = lambda node: tangents[node] if node in tangents else forward.take(node)
        wanted = {*self._graphs[name].gradients, *effects}
        yield from self._record.recording.run(self._bodies[name], fetch, wanted, quick=True)

    def _compare(
        self, actual: Values, expected: Iterable[tuple[Node, Any]], case: Callable[[], Case], held: Mapping[int, Tensor]
    ) -> Comparison:
        comparator = self._record.comparator
        floor = ZERO_GRADIENT_SHARE * RTOL[comparator.precision] * typical_size(list(actual.values()))
        # Each is dropped once it is compared, so there are never two of every gradient.
        pairs = ((node, Pair("", actual[node], value)) for node, value in expected if node in actual)
        missed = [node for node, pair in pairs if difference(pair, comparator.tolerance(floor))]
        # A hook may have stepped the optimizer meanwhile, or another thread may have drawn during the forward pass.
        if not missed or self._checksums_differ() or not self._drew_the_same or self._were_changed(held, case()):
            return Comparison(Verdict.SAME)
        positions = [list(actual).index(node) for node in missed]
        rerun = lambda: dict(zip(positions, case().values(missed)))
        verdict, found = comparator.compare(dict(zip(positions, map(actual.get, missed))), rerun(), rerun, floor)
        return Comparison(verdict, found and found._replace(path=f"The backward pass's gradients{found.path}"))

    def _were_changed(self, held: Mapping[int, Tensor], case: Case) -> bool:
        """Tell whether the user has given an input other `.data`, or has written to that of an output."""
        nodes = [*self._record.inputs, *self._record.results]
        pairs = zip(held.values(), case.values([nodes[position] for position in held]))
        tolerance = self._record.comparator.tolerance()
        return any(difference(Pair("", now.detach(), then.detach()), tolerance) for now, then in pairs)


def _checksums(inputs: Sequence[Any]) -> Tensor:
    """Sum each tensor. This shows a write through `.data`, which changes no version counter."""
    tensors = [each for each in inputs if isinstance(each, Tensor) and not each.is_meta]
    with torch.no_grad():  # 8-bit floats have no sum
        sums = [complex(each.sum()) for each in tensors if each.itemsize > 1 or not each.is_floating_point()]
    return torch.view_as_real(torch.tensor(sums, dtype=torch.complex128, device="cpu")).nan_to_num()


class ForwardValues:
    """Rematerializes the forward values that a reference backward pass reads, without holding them all at once.

    The forward pass runs once for the values that cross between its sections, and each section again when it is read.
    `start` returns the inputs, the results of all effects, and the values of the nodes that it is given.
    """

    def __init__(self, recording: Recording, readers: Counter[Node], start: Callable[[Sequence[Node]], Values]) -> None:
        self._recording = recording
        self._readers = readers
        given = {node for node in recording.nodes if node.op == "placeholder" or has_effect(node)}
        nodes = recording.needed(readers, given)
        sizes = [recording.allocated_bytes(node) for node in nodes]
        section_bytes = math.sqrt(max(sum(sizes), SECTION_BYTES) * SECTION_BYTES) + 1
        self._section = {node: int(total // section_bytes) for node, total in zip(nodes, itertools.accumulate(sizes))}
        self._sections = {number: list(group) for number, group in itertools.groupby(nodes, self._section.get)}
        crossing = [
            operand
            for node, number in self._section.items()
            for operand in recording.operands(node)
            if self._section.get(operand, number) != number
        ]
        self._kept = start(crossing)
        self._ready: Values = {}

    def take(self, node: Node) -> Any:
        """Return a node's value. Each of its `readers` may ask once."""
        self._readers[node] -= 1
        if node in self._kept:
            return self._kept[node]
        if node not in self._ready:
            nodes = [each for each in self._sections[self._section[node]] if each not in self._kept]
            wanted = {each for each in nodes if self._readers[each] > 0} | {node}
            self._ready.update(self._recording.run(nodes, self._kept.__getitem__, wanted))
        return self._ready[node] if self._readers[node] > 0 else self._ready.pop(node)
