"""Puts a segment's source together: its guards, then its body.

`segment` checks every guard in Python, and is the one to read. `quick` leaves most of them to a table, cannot
tell which one failed, and is the one that runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from firesteel.guards.notes import Guards
from firesteel.guards.python import Prologue
from firesteel.guards.sources import Guard, Source
from firesteel.guards.tabulate import Tabulation
from firesteel.runtime.segment import SOME_GUARD

FEWEST_ROWS = 24  # that are worth a native call


class Assembled(NamedTuple):
    source: str
    notes: Guards
    quick_source: str = ""
    rows: bytes = b""


def assemble(
    parameters: list[str], guards: list[Guard], reads: Mapping[Source, str], body: list[str], *, tabulate: bool
) -> Assembled:
    listed = ", ".join(parameters)
    prologue = Prologue(guards, reads, first_line=3)
    checks = _trying(prologue.lines, "error.__traceback__.tb_lineno")
    read = ", ".join(reads.values())
    source = _function(f"segment({listed}, probing=False)", [*checks, f"if probing: return [{read}]", *body])
    if not tabulate or len(table := Tabulation(parameters, guards, reads)) < FEWEST_ROWS:
        return Assembled(source, prologue.notes)
    kept = {source: reads.get(source, f"found{position}") for position, source in enumerate(table.kept)}
    lines = [
        f"if (found := check_table({listed})) is None: return {SOME_GUARD}",
        f"[{', '.join(kept.values())}] = found",
        *_trying(Prologue(table.others, reads, first_line=None, given=kept).lines, str(SOME_GUARD)),
    ]
    constants = _function("table_constants()", [f"return ({''.join(f'{each}, ' for each in table.constants)})"])
    return Assembled(source, prologue.notes, _function(f"quick({listed})", lines + body) + constants, table.encode())


def _trying(lines: list[str], failure: str) -> list[str]:
    return ["try:", *_indent(lines or ["pass"]), "except synchronous(Exception) as error:", f"    return {failure}"]


def _function(header: str, lines: list[str]) -> str:
    return "\n".join([f"def {header}:", *_indent(lines), ""])


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
