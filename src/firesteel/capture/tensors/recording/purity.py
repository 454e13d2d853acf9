"""Detects side effects and random draws in a traced call that eager would run twice, or perhaps not at all."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.hash_tables import KnownTable
from firesteel.capture.interpreter.values import Known, Value, parts, reachable
from firesteel.capture.tensors.recording.op_recorder import OpRecorder
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.runtime.autograd.custom_function import attach
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import map_leaves
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import Observer


@contextmanager
def without_effects(tracer: TorchTracer, what: str, given: Iterable[Value]) -> Iterator[None]:
    """Break the graph if the code traced in here writes to an outside object, or to one reachable from `given`."""
    made = reachable(given)
    before = _outside(tracer), list(map(parts, made))
    yield
    if (_outside(tracer), list(map(parts, made))) != before:
        raise GraphBreak(f"{what} has side effects", "Move them out of it.")


def _outside(tracer: TorchTracer) -> tuple[Any, ...]:
    items = {each: list(each.all() if each.changed else each.appended()) for each in tracer.known_sequences()}
    changed = {each: (values, len(each.dropped)) for each, values in items.items() if each.is_modified}
    last = {(table, tracer.key(key)): value for table in tracer.edited for key, value in table.edits}
    edits = {place: value for place, value in last.items() if not _is_put_back(*place, value)}
    return len(tracer.env.writes), tracer.graph.inputs.writes(), changed, edits


def _is_put_back(table: KnownTable, key: Hashable, value: Value | None) -> bool:
    """Tell whether an edit restores the original item, as `functional_call` does with the weights it swaps."""
    if key in table.read:
        return table.read[key] is value
    if type(value) is not Known or value.source.operands[:1] != [table.source]:
        return False
    return type(table.real) is dict and table.real.get(key) is value.obj


class _DrawDetector(Observer):
    may_draw = False

    def observe(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.may_draw |= operators.draws(op, args, kwargs) or op.namespace not in operators.COMPUTING_NAMESPACES
        return op(*args, **kwargs)


def may_draw(graph: OpRecorder, ops: Sequence[RecordedOp]) -> bool:
    """Tell whether ops may consume random numbers, by rerunning them on new fakes and watching their ATen calls."""
    calls = [op for op in ops if isinstance(op.example, (Tensor, tuple, list)) and not op.optional]
    try:
        with graph.on_fakes(symbolic=bool(graph.inputs.symbols)), torch.no_grad(), _DrawDetector() as detector:
            for op in (each for each in calls if each.target is not attach):
                args, kwargs = map_leaves(_new_example, (op.args, op.kwargs), RecordedOp)
                op.function(*args, **kwargs)
    except synchronous(Exception):  # so assume the worst
        return True
    return bool(detector.may_draw)


def _new_example(op: RecordedOp) -> Any:
    fake = op.example
    if not isinstance(fake, Tensor):
        return fake
    return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
