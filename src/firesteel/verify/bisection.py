"""Finds the pass or kernel behind a mismatch or a crash, and reduces the graph to a few operators that still show it.

A search runs the very code that is at fault. If it fails, the report only says less.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from firesteel.compare.comparator import Comparison, Verdict
from firesteel.compare.tolerance import Difference
from firesteel.errors import MismatchError, is_fault
from firesteel.graph.bodies import constants_of
from firesteel.graph.builder import plain_modes
from firesteel.graph.nodes import UnsupportedError, op_name
from firesteel.passes import Pass, apply, name_of
from firesteel.report.counters import count, timed
from firesteel.runtime.ops.higher_order import REGIONS
from firesteel.support.fx_nodes import (
    Body,
    call_as_eager,
    is_backward,
    is_tensor,
    outputs_of,
    placeholders,
    run_graph,
    stack_of,
    target_of,
)
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.lines import format_stack
from firesteel.verify.recording import Case, GraphRecord, Recording
from firesteel.verify.reproducer import write_case

REDUCTION_SECONDS = 15  # of this thread's own time, so that a busy machine finds as much; the user is waiting
MOST_CUT_SINGLY = 12  # operators of a case, up to which each is also tried as an input on its own
MOST_NAMED = 6  # operators in a report
MOST_RUNS = 128  # of a region's bodies that are searched, since their operands are all held at once
_NOT_FOUND = "The search found no pass or kernel at fault. It does not look into random operators."


class Finding(NamedTuple):
    stage: Pass | None  # None is the code generator
    case: Case  # as small as it could be made

    def write(self, kind: str, report: str, record: GraphRecord) -> str:
        return write_case(kind, report, self.case, record.options, record.frozen)

    def __str__(self) -> str:
        calls = [node for node in self.case.body if op_name(node)]
        calls = [node for node in calls if node in self.case.cut_points or not is_tensor(node)] or calls
        listed = ", ".join(f"aten.{op_name(node)}" for node in calls[-MOST_NAMED:])
        if len(calls) > MOST_NAMED:
            listed += f" and {len(calls) - MOST_NAMED} before them"
        culprit = "the kernel for" if self.stage is None else f"the pass {name_of(self.stage)}, where it meets"
        stack = next(filter(None, map(stack_of, reversed(calls))), ())
        place = "in the backward pass of" if calls and is_backward(calls[-1]) else "at"
        return f"The first at fault is {culprit} {listed}" + (f", {place}\n{format_stack(stack)}" if stack else ".")


def diagnose(
    record: GraphRecord, comparison: Comparison, make_case: Callable[[], Case], write_whole: Callable[[str], str]
) -> MismatchError | None:
    """Follow a comparison up, and return the error to report if the compiled code is wrong.

    `write_whole` writes the reproducer if no part of the case shows the fault.
    """
    verdict, found = comparison
    checks_each_pass = record.options.verify == "passes"
    if verdict is Verdict.SAME and not checks_each_pass:
        return None
    finding = None
    with timed("verify.search"), suppress(Exception):
        case = make_case()
        if checks_each_pass and verdict is not Verdict.WRONG and (faulty := _faulty_pass(record, case)):
            verdict, found = Verdict.WRONG, faulty[1]
        if verdict is Verdict.UNSURE and (operator := _first_wrong_operator(record, case)):
            verdict, case = Verdict.WRONG, operator
        if verdict is Verdict.WRONG:
            finding = find_mismatch(record, case)
    if verdict is not Verdict.WRONG:
        return None
    count("mismatches")
    summary, culprit = "Compiled code gave another result than PyTorch does.", finding or _NOT_FOUND
    report = f"{summary}\n{culprit}"  # for the disk, so without the values that differ
    where = finding.write("mismatch", report, record) if finding else write_whole(report)
    return MismatchError(f"{summary}\n{found}.\n{culprit}\n{where}")


@contextlib.contextmanager
def reproducing_crashes(record: GraphRecord) -> Iterator[None]:
    """Add to an error of the passes or the code generator which of them raised it, and where its reproducer lies."""
    try:
        yield
    except synchronous(Exception) as error:
        if is_fault(error) and not isinstance(error, (UnsupportedError, MemoryError)):
            with suppress(Exception):
                if (finding := _find_crash(record, error)) is not None:
                    error.add_note(str(finding))
                    error.add_note(finding.write("crash", f"{type(error).__name__}\n{finding}", record))
        raise


# Which stage


def _after_each_pass(record: GraphRecord, case: Case) -> Iterator[tuple[Pass, fx.GraphModule]]:
    module = case.module(record.fakes)
    for each in record.passes:
        module = apply(each, module)
        yield each, module


def _interpreted(module: fx.GraphModule) -> Callable[..., Any]:
    def call(node: fx.Node, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return getattr(module, str(node.target)) if node.op == "get_attr" else call_as_eager(node, args, kwargs)

    return lambda *inputs: run_graph(module.graph, inputs, call)


def _runnable(record: GraphRecord, case: Case, last: Pass | None = None) -> Callable[..., Any]:
    """Return the case as it is after the pass `last`, or fully compiled."""
    for each, module in _after_each_pass(record, case):
        if each is last:
            return _interpreted(module)
    return record.generate_code(module).load()


def _wrong_result(record: GraphRecord, case: Case, run: Callable[..., Any], expected: list[Any]) -> Difference | None:
    try:
        actual = case.results_of(run)
    except synchronous(RuntimeError, IndexError) as error:
        return Difference("", f"it raised {error!r}")
    verdict, found = record.comparator.compare(actual, expected, case.results)
    return found if verdict is Verdict.WRONG else None


def _faulty_pass(record: GraphRecord, case: Case) -> tuple[Pass, Difference] | None:
    expected, before = case.results(), None
    for each, module in _after_each_pass(record, case):
        now = [(node, node.target, node.args, node.kwargs) for node in module.graph.nodes]
        if now != before or hasattr(each, "__wrapped__"):  # a pass of the user's may have changed a constant
            if (found := _wrong_result(record, case, _interpreted(module), expected)) is not None:
                return each, found
        before = now
    return None


def find_mismatch(record: GraphRecord, case: Case) -> Finding | None:
    stage, _ = _faulty_pass(record, case) or (None, None)

    def fails(part: Case) -> bool:
        with suppress(Exception):  # a part may lack the node that defines one of its sizes
            return _wrong_result(record, part, _runnable(record, part, stage), part.results()) is not None
        return False

    smallest = _reduce(case, fails)
    if (inner := _mismatch_in_bodies(record, smallest)) is not None:
        return inner
    return Finding(stage, smallest) if stage is not None or smallest is not case or fails(case) else None


def _find_crash(record: GraphRecord, error: Exception) -> Finding | None:
    def crash(part: Case) -> Finding | None:
        done = 0
        try:
            for _, module in _after_each_pass(record, part):  # noqa: B007 - the last one is compiled
                done += 1
            record.generate_code(module)
        except synchronous(Exception) as again:
            if _origin(again) == _origin(error):
                return Finding(record.passes[done] if done < len(record.passes) else None, part)
        return None

    return crash(_reduce(record.case_without_values(), lambda part: crash(part) is not None))


def _origin(error: BaseException) -> tuple[object, ...]:
    """Identify a fault by its type and the line that raised it."""
    return type(error), [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][-1:]


def _first_wrong_operator(record: GraphRecord, case: Case) -> Case | None:
    """Check each operator on the very operands that compiled code gave it, so that no near tie falls otherwise."""
    everything = case.with_outputs(case.cut_points)
    values = everything.inputs | dict(zip(case.cut_points, everything.results_of(_runnable(record, everything))))
    comparator = replace(record.comparator, depth=1)
    for node in case.cut_points:
        given = {each: value for each, value in values.items() if each is not node}
        alone = Case(case.recording, given, (node,)).without_unused_inputs()
        if comparator.compare([values[node]], alone.results(), alone.results).verdict is Verdict.WRONG:
            return alone
    return None


def _mismatch_in_bodies(record: GraphRecord, case: Case) -> Finding | None:
    """Search the bodies that a case runs, each as a graph of its own, on the operands that it gets there."""
    compiled: dict[Body, Callable[..., Any]] = {}
    for body, operands in _runs_of_bodies(case):
        recording = Recording(body.graph, constants_of(body.module))
        inner = Case(recording, dict(zip(placeholders(body.graph), operands)), outputs_of(body.graph))
        if body not in compiled:
            compiled[body] = _runnable(record, inner)
        if _wrong_result(record, inner, compiled[body], inner.results()) is not None:
            return find_mismatch(record, inner)
    return None


def _runs_of_bodies(case: Case) -> Iterator[tuple[Body, tuple[Any, ...]]]:
    """Yield the first runs of each body with their operands, in order. A region that draws is no part of a case."""
    runs: list[tuple[Body, tuple[Any, ...]]] = []

    def noted(body: Body, *operands: Any) -> tuple[Any, ...]:
        if len(runs) < MOST_RUNS:
            runs.append((body, operands))
        return body(*operands)

    for node in case.body:
        args, _, operands = case.recording.arguments[node]
        if node.target in REGIONS:
            values = dict(zip(operands, case.values(operands)))
            if (uncut := case.recording.uncut.get(node)) and not uncut.states:
                yield uncut.body, fx.node.map_arg(tuple(uncut.operands), values.__getitem__)
            args = fx.node.map_arg(args, values.__getitem__)
            with plain_modes():
                target_of(node)(*(functools.partial(noted, each) if type(each) is Body else each for each in args))
            yield from runs
            runs.clear()


# Test-case reduction


def _reduce(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Find the shortest prefix that fails, then the shortest suffix of that, and then drop single operators."""
    deadline = time.thread_time() + REDUCTION_SECONDS

    def if_failing(make: Callable[[Any], Case], argument: Any) -> Case | None:
        return smaller if time.thread_time() <= deadline and fails(smaller := make(argument)) else None

    def shortest(limit: int, make: Callable[[int], Case]) -> Case | None:
        failing = functools.cache(lambda length: if_failing(make, length))
        length = 1
        while length < limit and not failing(length):  # small cases compile fastest, so gallop before bisecting
            length *= 2
        length = bisect.bisect_left(range(min(length, limit)), True, length // 2 + 1, key=lambda at: bool(failing(at)))
        return failing(length) if length < limit else None

    case = shortest(len(case.cut_points) + bool(case.writes), functools.partial(_prefix, case)) or case
    if len(case.outputs) + len(case.writes) > 1:
        case = if_failing(case.with_outputs, case.cut_points[-1:]) or case
    case = shortest(len(case.cut_points), lambda length: case.with_inputs(case.cut_points[:-length])) or case
    for node in case.cut_points[:-1] if len(case.cut_points) <= MOST_CUT_SINGLY else ():
        if node in case.cut_points:
            case = if_failing(case.with_inputs, [node]) or case
    return case


def _prefix(case: Case, length: int) -> Case:
    """Return the first few operators, with every result of theirs that the rest would read as an output."""
    prefix = set(case.cut_points[:length])
    needed = {*case.outputs, *case.writes.values()}
    for node in reversed(case.body):
        if node in needed and node not in prefix:
            needed.update(case.recording.operands(node))
    return case.with_outputs(node for node in case.cut_points[:length] if node in needed)
