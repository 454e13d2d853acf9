"""What is known of a graph that is being compiled, and the reports on it when something goes wrong."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from firesteel.compare.calls import checking
from firesteel.compare.comparator import Comparator, Comparison, Verdict, coarsest
from firesteel.errors import CompilerError, FiresteelError, FiresteelWarning, MismatchError
from firesteel.graph.geometry import estimated_bytes
from firesteel.graph.nodes import UnsupportedError, is_view
from firesteel.options import Options
from firesteel.platform import current_platform
from firesteel.platform.resources import is_out_of_memory
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.support.fx_nodes import has_effect
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.quiet import quiet
from firesteel.support.trees import leaves
from firesteel.verify.bisect.branches import branches_run_by
from firesteel.verify.bisect.cases import Case, Recording, Values, as_declared
from firesteel.verify.bisect.script import write_case
from firesteel.verify.bisect.search import Finding, Stages, wrong_result

_NOT_FOUND = "The search found no pass or kernel at fault. It does not look into random operators."


@dataclass(frozen=True)
class Subject:
    recording: Recording  # forward and backward, before any pass
    inputs: Sequence[Node]
    results: Sequence[Node]
    writes: Mapping[Node, Node]
    gradients: Sequence[Node]
    stages: Stages
    options: Options
    frozen: frozenset[str]  # names of inputs

    @functools.cached_property
    def judge(self) -> Comparator:
        values = leaves([step.value for step in self.recording.steps.values()])
        dtypes = {value.dtype for value in values if isinstance(value, torch.Tensor)}
        return Comparator(coarsest([*dtypes, self.options.dtype]), self.options.rtol, self.options.atol, self._depth())

    def _depth(self) -> int:
        depths: dict[Node, int] = {}
        for node, step in self.recording.steps.items():
            rounds = bool(step.operands) and not is_view(node) and not node.meta.get("backward")
            depths[node] = rounds + max(map(depths.__getitem__, step.operands), default=0)
        return max(depths.values(), default=0)

    @functools.cached_property
    def fits_in_memory(self) -> bool:
        """Whether eager could hold a few of the largest value, which fused code may never hold at all."""
        made = [step.value for node, step in self.recording.steps.items() if step.operands and not is_view(node)]
        sizes = [estimated_bytes(each) for each in made if isinstance(each, torch.Tensor) and each.device.type == "cpu"]
        return 4 * max(sizes, default=0) < current_platform().physical_memory()

    @functools.cached_property
    def effects(self) -> list[Node]:
        return [node for node in self.recording.steps if has_effect(node)]

    @functools.cached_property
    def forward_effects(self) -> list[Node]:
        return [node for node in self.effects if not node.meta.get("backward")]

    def case(self, given: Values, outputs: Sequence[Node], writes: Mapping[Node, Node]) -> Case:
        """A case with no effects, so that it can run any number of times. `given` holds what they gave."""
        steps, inputs = self.recording.steps, {}
        for node, step in steps.items():
            if node.target is operator.getitem and isinstance(given.get(step.args[0]), (tuple, list)):
                inputs[node] = as_declared(node, given[step.args[0]][step.args[1]])
            elif node in given and isinstance(given[node], (torch.Tensor, int, float)):
                inputs[node] = as_declared(node, given[node])
        operands = [each for node in self.effects if node in given for each in steps[node].operands]
        operands = [each for each in operands if isinstance(steps[each].value, torch.Tensor)]
        outputs = [*outputs, *(node for node in operands if node not in inputs)]
        return Case(self.recording, inputs, tuple(dict.fromkeys(outputs)), writes).taking(())

    def fault_in(
        self, ruling: Comparison, make_case: Callable[[], Case], write_whole: Callable[[str], str], *, firm: bool = True
    ) -> MismatchError | None:
        """Follow a comparison up. One that is not `firm` counts only if the fault shows again.

        `write_whole` writes the reproducer if no part of the case does show it.
        """
        verdict, found = ruling
        if verdict is Verdict.SAME and self.options.verify != "passes":
            return None
        finding = None
        with timed("verify.search"), _at_best():
            case = make_case()
            if self.options.verify == "passes" and verdict is not Verdict.WRONG:
                if (faulty := self.stages.faulty_pass(case, self.judge)) is not None:
                    verdict, found = Verdict.WRONG, faulty[1]
            if verdict is Verdict.UNSURE and (wrong := self.stages.first_wrong_operator(case, self.judge)):
                verdict, case = Verdict.WRONG, wrong[0]
            if verdict is not Verdict.SAME and (finding := self._fault_in_branches(case)) is not None:
                verdict = Verdict.WRONG
            elif verdict is Verdict.WRONG:
                finding = self.stages.find_mismatch(case, self.judge)
        if verdict is not Verdict.WRONG or (finding is None and not firm):
            return None
        count("mismatches")
        assert found is not None
        summary, culprit = "Compiled code gave another result than PyTorch does.", finding or _NOT_FOUND
        report = f"{summary}\n{culprit}"  # for the disk, so without the values that differ
        reproducer = write_whole(report) if finding is None else self._reproducer("mismatch", report, finding)
        return MismatchError(f"{summary}\n{found}.\n{culprit}\n{reproducer}")

    def _fault_in_branches(self, case: Case) -> Finding | None:
        """A case calls its branches as they were compiled, so it is blind to their faults."""
        runs: dict[Recording, Any] = {}
        for branch, inner in branches_run_by(case):
            if inner.recording not in runs:
                runs[inner.recording] = branch.stages.runnable(inner, None)
            if (finding := branch._fault_in_branches(inner)) is not None:
                return finding
            if wrong_result(inner, runs[inner.recording], inner.results(), branch.judge) is not None:
                return branch.stages.find_mismatch(inner, branch.judge)
        return None

    def _reproducer(self, kind: str, text: str, finding: Finding) -> str:
        return write_case(kind, text, finding.case, self.options, self.frozen)

    @contextlib.contextmanager
    def reproducing_crashes(self) -> Iterator[None]:
        """Add to an error of the passes or the target which of them it is, and where its reproducer lies."""
        try:
            yield
        except synchronous(Exception) as error:
            is_fault = isinstance(error, CompilerError) or not isinstance(error, (FiresteelError, FiresteelWarning))
            if is_fault and not isinstance(error, (UnsupportedError, MemoryError)):
                with _at_best():
                    inputs = dict.fromkeys(node for node in self.recording.steps if node.op == "placeholder")
                    outputs = [*self.results, *self.gradients, *self.effects]
                    outputs = [node for node in outputs if isinstance(self.recording.steps[node].value, torch.Tensor)]
                    case = Case(self.recording, inputs, tuple(outputs), self.writes)
                    if (finding := self.stages.find_crash(case, error)) is not None:
                        error.add_note(str(finding))
                        error.add_note(self._reproducer("crash", f"{type(error).__name__}\n{finding}", finding))
            raise


def outcome_of(check: Callable[[], MismatchError | None]) -> FiresteelError | None:
    """A check that itself goes wrong is a fault of the compiler like any other."""
    try:
        with checking(), quiet():
            return check()
    except synchronous(Exception) as error:
        if is_out_of_memory(error):
            skip_for_memory()
            return None
        fault = CompilerError(f"firesteel failed to verify a graph: {type(error).__name__}: {error}")
        fault.__cause__ = error
        return fault


def skip_for_memory() -> None:
    log("perf_hints", lambda: "A check is skipped, since there is not enough memory for it.")


def _at_best() -> Any:
    """A search runs the very code that is at fault. If it fails, the report only says less."""
    return suppress(Exception)
