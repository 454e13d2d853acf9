"""Records the `loop` node, and sees to it that the program cannot tell its results from those of the last turn.

They are copies, which share no memory, and they come from one autograd node. Mostly that cannot show. Where it could,
as the segment's end reveals, the trace starts again and leaves the last turn out of the loop.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from torch import Tensor

from firesteel.capture.interpreter.values import Symbolic, Value
from firesteel.capture.rolling.index import example_of
from firesteel.capture.rolling.lists import StackedRows
from firesteel.capture.tensors.recording.call_cache import AliasSet
from firesteel.capture.tensors.recording.op_arguments import op_of
from firesteel.capture.tensors.recording.op_recorder import number_argument
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.subgraphs import Subgraph, new_fake, operands_of
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.runtime.ops import higher_order
from firesteel.support.trees import leaves

_SHARED = "the program relies on which of the loop's tensors share memory"
_GRADIENT = "the program may ask for the gradient of one turn's tensor"


class Remedies(NamedTuple):
    """Each of these traces again, for the given reason."""

    unroll: Callable[[str], NoReturn]
    peel_last: Callable[[str], NoReturn]


class Results:
    def __init__(
        self, tracer: TorchTracer, body: Subgraph, firsts: list[RecordedOp], count: Value, remedies: Remedies
    ) -> None:
        self.tracer, self.body, self.count, self.remedies = tracer, body, count, remedies
        graph, width = tracer.graph, len(firsts)
        self._carried, self._rows = body.outputs[:width], body.outputs[width:]
        fakes = [new_fake(graph, op.example) for op in self._carried]
        fakes += [new_fake(graph, op.example, rows=example_of(count)) for op in self._rows]
        invariants = operands_of(body)
        call = body.module([*body.own, *invariants]), number_argument(graph, count), tuple(firsts), invariants
        outputs = graph.results(higher_order.loop, call, {}, tuple(fakes))
        self._final_of = dict(reversed([*zip(self._carried, outputs)]))  # one tensor in two places stays one
        self.finals = [self._final_of[op] for op in self._carried]
        self._stacks = iter(outputs[width:])
        self._lists: list[StackedRows] = []
        self._watch(firsts)

    def rows_of(self, item: list[RecordedOp], *, in_tuples: bool) -> StackedRows:
        """Return the rows for the next list, to which the body adds these tensors."""
        stacks, last = [next(self._stacks) for _ in item], [self._final_of.get(op) for op in item]
        give_up = partial(self.remedies.unroll, "the program needs each item of the list that it fills")
        rows = StackedRows(self.tracer, stacks, self.count, last, give_up, in_tuples=in_tuples)
        rows.are_contiguous = all(op.example.is_contiguous() for op in item)
        rows.are_new = all(op not in self._shared and self._rows.count(op) == 1 for op in item)
        self._lists.append(rows)
        return rows

    def _watch(self, firsts: list[RecordedOp]) -> None:
        graph, finals = self.tracer.graph, self._final_of
        self._shared = [op for op in self.body.outputs if not self._is_new(op)]
        self._inexact = [final for op, final in finals.items() if op in self._shared]
        self._feeding = [final for op, final in finals.items() if op.example.requires_grad and self._feeds(op)]
        # A later write to any of this memory would have changed another of the program's tensors too.
        unwritten = set(map(self._memory, self._shared))
        if not unwritten.isdisjoint(map(self._memory, self.body.own[1:])):  # the first turn hands on what it is given
            unwritten.update(map(self._memory, firsts))
        unwritten.update(self._memory(final) for op, final in finals.items() if op in self._shared + self._rows)
        self._writes = {aliases: aliases.writes for aliases in unwritten}
        self.tracer.env.stand_ins.update(dict.fromkeys(self._inexact, partial(self.remedies.peel_last, _SHARED)))
        graph.watched.update(unwritten, map(self._memory, self._feeding))
        graph.preconditions.append(self._check)
        if any(op in self._shared for op in self._rows):
            graph.postconditions.append(partial(self._check_overlap, graph.inputs.writes()))

    def _check_overlap(self, earlier_writes: int) -> None:
        """If inputs may overlap, a later write to any of them may have changed an item that is a view."""
        graph = self.tracer.graph
        if graph.needs_eager and graph.inputs.writes() != earlier_writes:
            self.remedies.unroll(_SHARED)

    def _check(self, outputs: Sequence[Symbolic]) -> None:
        escaped = {self._memory(output) for output in outputs if isinstance(output.example, Tensor)}
        copies = [op_of(self.tracer, copy) for rows in self._lists for copy in rows.copies]
        inexact = [*self._inexact, *(copies if self._shared else ())]
        writes = self._writes | dict.fromkeys(map(self._memory, copies), 0)
        if any(each.writes != count for each, count in writes.items()) or escaped & set(map(self._memory, inexact)):
            self.remedies.peel_last(_SHARED)
        is_exposed = any(op.example.requires_grad and self._memory(op) in escaped for op in copies)
        if is_exposed or any(final in outputs for final in self._feeding):
            self.remedies.peel_last(_GRADIENT)

    def _memory(self, tensor: RecordedOp | Value) -> AliasSet:
        op = tensor if isinstance(tensor, RecordedOp) else op_of(self.tracer, tensor)
        return self.tracer.graph.inputs.cache.aliases(op.example)

    def _is_new(self, op: RecordedOp) -> bool:
        """Tell whether a result of the body has memory of its own: that of no operand, and of no other result."""
        given = [*self.body.own, *self.body.free]
        others = [each for each in (*given, *self.body.outputs) if isinstance(each.example, Tensor) and each is not op]
        is_whole = self._memory(op).root is op.example or op.example.is_contiguous()
        return is_whole and op not in given and self._memory(op) not in map(self._memory, others)

    def _feeds(self, op: RecordedOp) -> bool:
        """Tell whether a carried result goes into another result. Its own gradient would then miss that part."""
        needed = {*(each for each in self._carried if each is not op), *self._rows}
        for each in reversed(self.body.ops):
            if each in needed or self.body.written:  # a write may lead anywhere
                needed.update(leaves((each.args, each.kwargs), RecordedOp))
        return op in needed
