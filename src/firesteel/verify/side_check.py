"""Checks a segment that was compiled in the background, on the record of a call that has run eagerly.

Nothing here may have an effect, so real Python cannot run again: its recorded result is the reference. What that
cannot decide stays pending, and the next call checks it as any first call does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from firesteel.process.quiet import quiet
from firesteel.runtime.segment import PastCall, Segment
from firesteel.torch_api.autograd import is_ordinary
from firesteel.torch_api.overrides import subclasses_disabled
from firesteel.verify.graph_check import GraphCheck
from firesteel.verify.heap import HeapMatcher
from firesteel.verify.python_check import PythonCheck
from firesteel.verify.replay import RepeatableCall, RunResult, attempt, checking


class _Reached(Exception):
    """Carries a graph's inputs out of its segment, which has done nothing so far."""


def check_aside(segment: Segment, graph: GraphCheck, python: PythonCheck | None, past: PastCall) -> None:
    """No other thread may have the segment yet."""
    if past.copies is None or (operands := _operands_of(segment, past.inputs)) is None:
        return
    if not all(each.is_cpu and is_ordinary(each) for each in operands if isinstance(each, Tensor)):
        return
    with checking(), quiet(), subclasses_disabled():
        if (runs := graph.check_aside([past.copies.get(id(each), each) for each in operands])) is None:
            return
        if python is None:
            graph.passed()
        elif python.rehearsal.depends_on_compiling or attempt(lambda: _gives_result(python, past, *runs)) is True:
            python.passed()  # a program that was told of compiling may differ from its real run, as on a first call


def _operands_of(segment: Segment, inputs: tuple[Any, ...]) -> Sequence[Any] | None:
    def stop(*operands: Any) -> None:
        raise _Reached(operands)

    namespace = segment.namespace
    graph, namespace["graph"] = namespace["graph"], stop
    try:
        outcome = namespace["segment"](*inputs)
    finally:
        namespace["graph"] = graph
    return outcome.with_traceback(None).args[0] if isinstance(outcome, _Reached) else None


def _gives_result(python: PythonCheck, past: PastCall, call: RepeatableCall, captured: RunResult) -> bool:
    """Tell whether the segment writes nothing, and builds real Python's result from the captured graph's outputs."""
    if past.result is None or call.written or isinstance(reads := python.segment.read(past.inputs), int):
        return False
    operands, places, replay = python.rehearse(*past.inputs, reads)
    if places:
        return False
    real = {id(copy): each for copy, each in zip(call.inputs, operands) if isinstance(each, Tensor)}
    outputs = [real.get(id(each), each) for each in captured.outputs]
    matcher = HeapMatcher(outputs, set(map(id, python.rehearsal.reached.values())), with_history=False)
    matcher.match([("The result", replay(None, matcher.copy_rows, *outputs)[0], past.result[0])])
    values = [past.result_copies.get(id(each), each) for each in matcher.counterparts(captured.outputs)]
    return matcher.difference is None and call.comparator.agrees(captured.outputs, values)
