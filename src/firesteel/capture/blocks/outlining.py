"""Outlining: the stretches of a stack that recorded the same ops become `call` nodes, which share one body.

The later stages then work on that body once. This compares the ops themselves, so it also serves the layers that had
to be traced one by one.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from firesteel.capture.blocks.masks import Masks
from firesteel.capture.interpreter.values import is_plain
from firesteel.capture.tensors.recording.op_recorder import OpRecorder
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, build_graph, folded, scalars_in
from firesteel.capture.tensors.recording.tensor_tracer import Ops, TorchTracer
from firesteel.options import Options
from firesteel.runtime.ops import higher_order
from firesteel.support.lines import Stack
from firesteel.support.strides import last_offset
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.symbolic import statically_known_true

FEWEST_CALLS = 5  # that are worth a shared body
FEWEST_OPS = 12  # in a body. Nothing fuses across its edges, so smaller layers go several to a body


@dataclass
class Layers:
    """The calls of the modules of one class in one container, as ranges of `ops`."""

    count: int  # of modules
    is_marked: bool  # by the user, as worth sharing
    ops: Ops
    calls: list[range] = field(default_factory=list)


class Stacks(dict[Hashable, Layers]):
    """All that one trace has met."""


class Span(NamedTuple):
    ops: Sequence[RecordedOp]
    operands: list[RecordedOp]  # the ops from outside that they read
    results: list[RecordedOp]  # those of them that are read outside


def outline(tracer: TorchTracer, ops: Ops, results: Ops, options: Options) -> tuple[Ops, Ops]:
    """Return the ops and results of an equivalent graph. The given ops stay as they are."""
    graph = tracer.graph
    is_flat = options.backend not in (None, "firesteel") or options.passes or options.freeze or options.dtype
    if is_flat or graph.has_transforms or graph.confined or tracer.retrace.differentiates:
        return ops, results
    # A layer that runs many times is a recurrence, whose gradients are summed best in a flat graph.
    stacks = [each for each in tracer.scratch(Stacks).values() if each.ops is graph.ops]
    stacks = [each for each in stacks if _fewest(each) < len(each.calls) <= 2 * each.count]
    groups = list(_Finder(graph, ops, results).groups(stacks)) if stacks else []
    if not groups:
        return ops, results
    inside = {op for spans in groups for span in spans for op in span.ops}
    masks = Masks(graph, [op for op in ops if op not in inside], ops)
    calls = {span.ops[-1]: (span, call) for spans in groups for span, call in zip(spans, _calls(masks, spans))}
    new: dict[RecordedOp, RecordedOp] = {}
    outlined = []
    for op in ops:
        if op in calls:
            span, call = calls[op]
            outlined.append(call := _copy(call, new))
            for at, result in enumerate(span.results):
                new[result] = RecordedOp(operator.getitem, (call, at), {}, result.example, call.stack)
                outlined.append(new[result])
        elif op not in inside:
            outlined.append(_copy(op, new))
    return outlined, [new.get(op, op) for op in results]


def _fewest(stack: Layers) -> int:
    return 2 if stack.is_marked else FEWEST_CALLS


# Making the calls


def _calls(masks: Masks, spans: Sequence[Span]) -> Iterator[RecordedOp]:
    first = spans[0]
    common = [op for at, op in enumerate(first.operands) if all(span.operands[at] is op for span in spans)]
    sunk = list(dict.fromkeys(each for op in common for each in masks.makers_of(op)))
    own = [at for at, op in enumerate(first.operands) if op not in common]
    shared = [*common, *(each for op in sunk for each in op.operands())]
    shared += masks.graph.inputs.symbols_in(
        leaves([op.example for op in (*first.operands, *shared, *sunk, *first.ops)])
    )
    shared = [op for op in dict.fromkeys(shared) if op not in sunk]
    given = [*[first.operands[at] for at in own], *shared]
    placeholders = [RecordedOp.placeholder(op.example, op.stack) for op in given]
    new = dict(zip(shared, placeholders[len(own) :], strict=True))
    ops = [_copy(op, new) for op in sunk]
    new |= zip(given, placeholders[: len(own)])  # the mask may be made of what only the first call takes
    ops += [_copy(op, new) for op in first.ops]
    body = build_graph(placeholders, ops, [new[op] for op in first.results])
    for span in spans:
        operands = (*[span.operands[at] for at in own], *shared)
        examples = tuple(op.example for op in span.results)
        yield RecordedOp(higher_order.call, (body, operands), {}, examples, _common_stack(span))


def _copy(op: RecordedOp, new: dict[RecordedOp, RecordedOp]) -> RecordedOp:
    args, kwargs = map_leaves(lambda each: new.get(each, each), (op.args, op.kwargs), RecordedOp)
    new[op] = replace(op, args=args, kwargs=kwargs)
    return new[op]


def _common_stack(span: Span) -> Stack:
    """Return the user's lines that lead to the layer's call."""
    first, last = span.ops[0].stack, span.ops[-1].stack
    shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, last)))
    return first[: max(shared, 1)]


# Finding equal spans


class _Finder:
    def __init__(self, graph: OpRecorder, ops: list[RecordedOp], results: list[RecordedOp]) -> None:
        self.graph, self.ops, self.returned = graph, ops, set(results)
        self.operands = {op: op.operands() for op in ops}
        self.last_use = {operand: at for at, op in enumerate(ops) for operand in self.operands[op]}
        self.last_use |= dict.fromkeys(results, len(ops))
        self.live_before = [0, *itertools.accumulate(op in self.operands for op in graph.ops)]
        self.checkpoints = Counter(op.meta["recompute"] for op in ops if "recompute" in op.meta)
        self.taken: set[int] = set()

    def groups(self, stacks: Iterable[Layers]) -> Iterator[list[Span]]:
        """Yield the groups of equal spans.

        A span runs up to the next layer's start if it can, so that it takes in what the caller does between layers,
        such as adding a residual. The last layer is left out: often only some of its rows are read.
        """
        for stack in sorted(stacks, key=lambda each: (-each.count, each.calls[0].start)):
            calls = [range(*map(self._position, (each.start, each.stop))) for each in stack.calls]
            starts = [each.start for each in calls]
            step = -(-FEWEST_OPS // max(starts[len(starts) // 2] - starts[len(starts) // 2 - 1], 1))
            periods = itertools.starmap(range, itertools.pairwise(starts[:: 1 if stack.is_marked else step]))
            for ranges in periods, (each for each in calls[:-1] if len(each) >= FEWEST_OPS):
                yield from self._equal(ranges, _fewest(stack))

    def _position(self, index: int) -> int:
        return self.live_before[min(index, len(self.live_before) - 1)]

    def _equal(self, ranges: Iterable[range], fewest: int) -> Iterator[list[Span]]:
        equal: defaultdict[Hashable, dict[range, Span]] = defaultdict(dict)
        end = 0
        for each in ranges:
            if each and each.start >= end and self.taken.isdisjoint(each):
                end = each.stop
                if self._has_plain_edges(span := self._span(each)):
                    equal[self._key(span)][each] = span
        for spans in equal.values():
            if len(spans) >= fewest and self._can_share(group := list(spans.values())):
                self.taken.update(*spans)
                yield group

    def _span(self, positions: range) -> Span:
        ops = self.ops[positions.start : positions.stop]
        own = set(ops)
        operands = {operand: None for op in ops for operand in self.operands[op] if operand not in own}
        return Span(ops, list(operands), [op for op in ops if self.last_use.get(op, -1) >= positions.stop])

    def _has_plain_edges(self, span: Span) -> bool:
        """A call gives new tensors, and all of the gradient of each arrives from outside, where a hook would see it."""
        if not span.results or not all(isinstance(op.example, torch.Tensor) for op in span.results):
            return False
        if any(isinstance(op.example, (tuple, list)) or op.example is None for op in span.operands):
            return False
        if not self._has_whole_checkpoints(span):
            return False
        if len({self.graph.inputs.cache.aliases(op.example) for op in span.results}) < len(span.results):
            return False
        visible = {op for op in span.results if op in self.returned and op.example.requires_grad}
        return not visible or visible.isdisjoint(operand for op in span.ops for operand in self.operands[op])

    def _has_whole_checkpoints(self, span: Span) -> bool:
        marked = [op.meta for op in span.ops if op.meta]
        if any(each.keys() != {"recompute"} for each in marked):
            return False
        return all(
            self.checkpoints[key] == count for key, count in Counter(each["recompute"] for each in marked).items()
        )

    def _key(self, span: Span) -> Hashable:
        numbers = {op: at for at, op in enumerate((*span.operands, *span.ops))}
        examples = [op.example for op in span.operands]
        metadata = self.graph.inputs.cache.metadata(examples) or span.ops[0]  # which no other span has
        calls = [(op.target, _describe((op.args, op.kwargs), numbers), op.stack[-1:]) for op in span.ops]
        ids = [op.meta.get("recompute") for op in span.ops]
        checkpoints = tuple(each and ids.index(each) + 1 for each in ids)
        return metadata, checkpoints, *calls, *map(numbers.__getitem__, span.results)

    def _can_share(self, spans: Sequence[Span]) -> bool:
        graph, first = self.graph, spans[0]
        # Layers that all read one tensor, as heads do, are better left side by side, where their GEMMs merge.
        is_chained = any(one is not other and other.target for one, other in zip(first.operands, spans[1].operands))
        if not is_chained or any(map(graph.modes.is_change, first.ops)):
            return False
        examples = list(leaves([op.example for op in (*first.operands, *first.ops)]))
        is_on_the_cpu = all(each.device.type == "cpu" for each in examples if isinstance(each, torch.Tensor))
        are_backed = all(graph.inputs.is_backed(scalar) for each in examples for scalar in scalars_in(each))
        return is_on_the_cpu and are_backed and all(_fills_its_memory(op.example) for op in first.results)


def _describe(argument: Any, numbers: Mapping[RecordedOp, int]) -> Any:
    """Return a key that is equal only for equal arguments."""
    cls = type(argument)
    if cls is int or cls is str or argument is None:
        return argument
    if cls is RecordedOp:
        return (cls, numbers[argument]) if argument in numbers else folded(argument)
    if isinstance(argument, (tuple, list)):
        return cls, *[_describe(each, numbers) for each in argument]
    if cls is dict:
        return cls, *[(key, _describe(each, numbers)) for key, each in argument.items()]
    if cls is slice:
        return cls, _describe((argument.start, argument.stop, argument.step), numbers)
    return cls, repr(argument) if is_plain(cls) else id(argument)


def _fills_its_memory(fake: torch.Tensor) -> bool:
    spans_its_elements = last_offset(fake.shape, fake.stride()) + 1 == fake.numel()
    return statically_known_true(fake.storage_offset() == 0) and statically_known_true(spans_its_elements)
