"""Follows a fault into `torch.cond` and `while_loop`, whose branches are compiled as graphs of their own."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import fx

from firesteel.graph.builder import plain_modes
from firesteel.graph.functionalize.control_flow import OPERATORS
from firesteel.runtime.ops.higher_order import Branch
from firesteel.verify.bisect.cases import Case

if TYPE_CHECKING:
    from firesteel.verify.graph.subject import Subject

MOST_TURNS = 64  # of one loop, whose operands are all held at once


@dataclass(eq=False, repr=False)
class RecordedBranch(Branch):
    subject: Subject


def branches_run_by(case: Case) -> Iterator[tuple[Subject, Case]]:
    """Each call of a branch, with the operands that it gets, in order. One that draws is no part of a case."""
    for node in case.body:
        if node.target in OPERATORS:
            step = case.recording.steps[node]
            calls: list[tuple[Subject, Any]] = []
            values = dict(zip(step.operands, case.values(step.operands)))
            args = fx.node.map_arg(step.args, values.__getitem__)
            noting = [functools.partial(_noted, calls, it) if isinstance(it, RecordedBranch) else it for it in args]
            with plain_modes():
                node.target(*noting)
            for subject, operands in calls:
                yield subject, subject.case(dict(zip(subject.inputs, operands)), subject.results, {})


def _noted(calls: list[tuple[Subject, Any]], branch: RecordedBranch, *operands: Any) -> tuple[Any, ...]:
    if len(calls) < 2 * MOST_TURNS:  # a turn calls the condition and the body
        calls.append((branch.subject, operands))
    return branch(*operands)
