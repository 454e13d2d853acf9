"""Records a stretch of the trace as a closed graph: the body of a region, or the function under a transform."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from firesteel.capture.tensors.recording.call_cache import AliasSet
from firesteel.capture.tensors.recording.op_recorder import OpRecorder
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, build_graph, live_ops
from firesteel.torch_api.autograd import with_history
from firesteel.torch_api.tracing import forget_data


class Subgraph:
    """The ops that were recorded under `recording`. `own` has the placeholders that only it knows."""

    outputs: list[RecordedOp]
    ops: list[RecordedOp]  # without the dead ones
    free: list[RecordedOp]  # the ops from outside that it reads

    def __init__(self, graph: OpRecorder, own: Sequence[RecordedOp]) -> None:
        self.graph, self.own = graph, own
        self.written: set[AliasSet] = set()  # the memory of `own` and `free` that it writes
        self.keeps_modes = True  # it leaves grad mode and autocast as it found them
        self._modes = dict(graph.modes.changed), graph.modes.deeper
        self._writes = graph.inputs.cache.write_counts()

    def close(self, outputs: Iterable[RecordedOp]) -> None:
        """Give the results. This is the last thing to do under `recording`."""
        modes, aliases = self.graph.modes, self.graph.inputs.cache.aliases
        self.outputs = list(outputs)
        self.ops, read = live_ops(self.graph.ops, self.outputs)
        self.free = [op for op in read if op not in self.own]
        fakes = [op.example for op in read if isinstance(op.example, torch.Tensor)]
        for fake in fakes:
            forget_data(fake)  # or a later `item` would give a symbol that only exists in here
        self.written = {each for each in map(aliases, fakes) if each.writes != self._writes.get(each, 0)}
        before, depth = self._modes
        restored = all(now == before.get(key, modes.initial(*key)) for key, now in modes.changed.items())
        self.keeps_modes = restored and depth == modes.deeper

    def module(self, inputs: Sequence[RecordedOp]) -> torch.fx.GraphModule:
        return build_graph(inputs, self.ops, self.outputs)


@contextmanager
def recording(graph: OpRecorder, own: Sequence[RecordedOp] = ()) -> Iterator[Subgraph]:
    """Keep the ops that are recorded in here out of the enclosing graph."""
    outer = graph.ops, graph.numbers, graph.scope
    subgraph = Subgraph(graph, own)
    graph.ops, graph.numbers, graph.scope = [], dict(graph.numbers), object()
    try:
        yield subgraph
    finally:
        graph.ops, graph.numbers, graph.scope = outer


def operands_of(*subgraphs: Subgraph) -> tuple[RecordedOp, ...]:
    """List what some subgraphs read from outside, and then the inputs for the symbols that their fakes mention."""
    free = [op for each in subgraphs for op in each.free]
    examples = (op.example for each in subgraphs for op in (*each.own, *each.free))
    return tuple(dict.fromkeys([*free, *subgraphs[0].graph.inputs.symbols_in(examples)]))


def new_fake(graph: OpRecorder, like: torch.Tensor, *, rows: Any = None) -> torch.Tensor:
    """Make a fake that aliases nothing, with the sizes, strides, dtype and `requires_grad` of another.

    Given `rows`, make a contiguous stack of that many.
    """
    sizes, strides = list(like.shape), list(like.stride())
    if rows is not None:
        sizes, strides = [rows, *sizes], [1]
        for size in reversed(like.shape):
            strides.insert(0, strides[0] * (max(size, 1) if type(size) is int else size))
    with torch.inference_mode(False), torch.enable_grad():
        fake = graph.inputs.fakes.tensor(sizes, strides, like.dtype, like.device)
        return with_history(fake.requires_grad_()) if like.requires_grad else fake
