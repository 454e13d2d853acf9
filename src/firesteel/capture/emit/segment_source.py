"""Puts a segment's source together: its guards, then its body.

`segment` checks every guard in Python, and is the one to read. `quick` leaves most of them to a table, cannot
tell which one failed, and is the one that runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from firesteel.guards.guard_map import GuardMap
from firesteel.guards.kinds import Assumption
from firesteel.guards.python import Prologue
from firesteel.guards.sources import Source
from firesteel.guards.tabulate import Tabulation
from firesteel.runtime.segment import SOME_GUARD
from firesteel.support.source import block, function, tuple_of

FEWEST_ROWS = 24  # that are worth a native call
FIRST_GUARD_LINE = 3  # after `def` and `try`


class SegmentSource(NamedTuple):
    source: str
    guards: GuardMap
    quick_source: str = ""
    rows: bytes = b""


def assemble(
    parameters: Sequence[str],
    assumptions: Sequence[Assumption],
    reads: Mapping[Source, str],
    body: list[str],
    labels: Mapping[str, str],
    *,
    tabulate: bool,
) -> SegmentSource:
    """`reads` are the sources that `body` needs, with their variables. `labels` are for the GuardMap."""
    prologue = Prologue(assumptions, reads, first_line=FIRST_GUARD_LINE)
    guards = GuardMap(prologue.by_line, labels, prologue.bindable)
    checks = _trying(prologue.lines, "error.__traceback__.tb_lineno")
    probe = f"if probing: return [{', '.join(reads.values())}]"
    source = function("segment", [*parameters, "probing=False"], [*checks, probe, *body])
    if not tabulate or len(table := Tabulation(parameters, assumptions, reads)) < FEWEST_ROWS:
        return SegmentSource(source, guards)
    kept = {source: reads.get(source, f"found{position}") for position, source in enumerate(table.kept)}
    quick_checks = [
        f"if (found := check_table({', '.join(parameters)})) is None: return {SOME_GUARD}",
        f"[{', '.join(kept.values())}] = found",
        *_trying(Prologue(table.residual, reads, failure=SOME_GUARD, given=kept).lines, str(SOME_GUARD)),
    ]
    quick = function("quick", parameters, quick_checks + body)
    constants = function("table_constants", [], [f"return {tuple_of(table.constants)}"])
    return SegmentSource(source, guards, quick + constants, table.encode())


def _trying(lines: list[str], failure: str) -> list[str]:
    return block("try", lines) + block("except synchronous(Exception) as error", [f"return {failure}"])
