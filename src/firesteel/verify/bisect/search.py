"""Takes a case through the passes and the target again, to find the first of them that is at fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from firesteel.compare.comparator import Comparator, Verdict
from firesteel.compare.tolerance import Difference
from firesteel.graph.nodes import op_name
from firesteel.passes import Pass
from firesteel.passes.chaining import apply, name_of
from firesteel.runtime.artifact import Artifact
from firesteel.support.fx_nodes import is_tensor
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.lines import format_stack
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.verify.bisect.cases import Case, Recording, interpreted
from firesteel.verify.bisect.shrinking import shrink

MOST_NAMED = 6


class Finding(NamedTuple):
    stage: Pass | None  # None is the target
    case: Case  # as small as it could be made

    def __str__(self) -> str:
        calls = [node for node in self.case.body if op_name(node) and (node in self.case.work or not is_tensor(node))]
        calls = calls or [node for node in self.case.body if op_name(node)]
        names = [f"aten.{op_name(node)}" for node in calls[-MOST_NAMED:]]
        listed = ", ".join(names) + (f" and {len(calls) - MOST_NAMED} before them" if len(calls) > MOST_NAMED else "")
        culprit = "the kernel for" if self.stage is None else f"the pass {name_of(self.stage)}, where it meets"
        stack = next((node.meta["stack"] for node in reversed(calls) if node.meta.get("stack")), ())
        place = "in the backward pass of" if calls and calls[-1].meta.get("backward") else "at"
        return f"The first at fault is {culprit} {listed}" + (f", {place}\n{format_stack(stack)}" if stack else ".")


@dataclass(frozen=True)
class Stages:
    """The way from a recording to code that runs."""

    fakes: Fakes
    passes: Sequence[Pass]
    compile: Callable[[fx.GraphModule], Artifact]

    def modules(self, case: Case) -> Iterator[tuple[Pass, fx.GraphModule]]:
        module = case.module(self.fakes)
        for each in self.passes:
            module = apply(each, module)
            yield each, module

    def runnable(self, case: Case, last: Pass | None) -> Any:
        """The case after one of the passes, or with None, compiled."""
        for each, module in self.modules(case):
            if each is last:
                return interpreted(module)
        return self.compile(module).load()

    def faulty_pass(self, case: Case, judge: Comparator) -> tuple[Pass, Difference] | None:
        expected, before = case.results(), None
        for each, module in self.modules(case):
            now = [(node, node.target, step[:2]) for node, step in Recording(module.graph, {}).steps.items()]
            if now != before or hasattr(each, "__wrapped__"):  # the user's may have changed a constant
                if (found := wrong_result(case, interpreted(module), expected, judge)) is not None:
                    return each, found
            before = now
        return None

    def find_mismatch(self, case: Case, judge: Comparator) -> Finding | None:
        def fails(smaller: Case) -> bool:
            with suppress(Exception):  # a part may lack the node that measures one of its sizes
                return wrong_result(smaller, self.runnable(smaller, stage), smaller.results(), judge) is not None
            return False

        stage, _ = self.faulty_pass(case, judge) or (None, None)
        smallest = shrink(case, fails)
        return Finding(stage, smallest) if stage is not None or smallest is not case or fails(case) else None

    def find_crash(self, case: Case, error: Exception) -> Finding | None:
        def crash(smaller: Case) -> list[Pass | None]:
            done = 0
            try:
                for _, module in self.modules(smaller):  # noqa: B007 - the last is compiled
                    done += 1
                self.compile(module)
            except synchronous(Exception) as again:
                return [[*self.passes, None][done]] if _origin(again) == _origin(error) else []
            return []

        smallest = shrink(case, lambda smaller: bool(crash(smaller)))
        return next((Finding(stage, smallest) for stage in crash(smallest)), None)

    def first_wrong_operator(self, case: Case, judge: Comparator) -> tuple[Case, Difference] | None:
        """Judge each operator on the very operands that compiled code gave it, so that no near tie falls otherwise."""
        everything = case.giving(case.work)
        values = everything.inputs | dict(zip(case.work, everything.results_of(self.runnable(everything, None))))
        for node in case.work:
            given = {each: value for each, value in values.items() if each is not node}
            alone = Case(case.recording, given, (node,)).giving([node])
            ruling = replace(judge, depth=1).rule([values[node]], alone.results(), alone.results)
            if ruling.verdict is Verdict.WRONG and ruling.difference is not None:
                return alone, ruling.difference
        return None


def wrong_result(case: Case, run: Any, expected: list[Any], judge: Comparator) -> Difference | None:
    try:
        actual = case.results_of(run)
    except synchronous(RuntimeError, IndexError) as error:
        return Difference("", f"it raised {error!r}")
    ruling = judge.rule(actual, expected, case.results)
    return ruling.difference if ruling.verdict is Verdict.WRONG else None


def _origin(error: BaseException) -> tuple[Any, ...]:
    """Two errors are one fault if the same line raised them."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return type(error), trace and (trace.tb_frame.f_code, trace.tb_lineno)
