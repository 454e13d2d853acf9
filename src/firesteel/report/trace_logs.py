"""Logs the interpreter's steps through the user's code, for the `trace_*` artifacts and for journals."""

from __future__ import annotations

import dis
import itertools
import linecache
from types import CodeType

from firesteel.report import logs
from firesteel.report.journal import journals
from firesteel.report.logs import log
from firesteel.support.lines import UserLine, is_own


def trace_logger() -> TraceLogger | None:
    """Return a logger for one pass of the tracer, or None if nobody listens."""
    wanted = journals or any(map(logs.enabled, ("trace_source", "trace_call", "trace_bytecode")))
    return TraceLogger() if wanted else None


class TraceLogger:
    def __init__(self) -> None:
        self._at: tuple[CodeType, int] | None = None  # the last instruction of the user's
        self._line: tuple[UserLine, int] | None = None
        self._operations = 0
        self._listings: dict[CodeType, dict[int, dis.Instruction]] = {}

    def step(self, code: CodeType, offset: int, number: int, depth: int, operations: int) -> None:
        """Log an instruction before it runs. `depth` counts the user's frames, and `operations` the graph so far."""
        if operations > self._operations and self._at is not None:
            at = self._at
            log("trace_call", lambda: _underlined(*at))
        self._operations = operations
        if is_own(code) or (code, offset) == self._at:
            return
        self._at, line = (code, offset), UserLine(code.co_filename, number, code.co_name)
        if number and (line, depth) != self._line:
            self._line = line, depth
            log("trace_source", lambda: f"{line} (inline depth {depth}): {linecache.getline(*line[:2]).strip()}")
            for journal in journals:
                journal.traced.add((line.file, number))
        log("trace_bytecode", lambda: f"{line}: {self._instruction(code, offset)}")

    def _instruction(self, code: CodeType, offset: int) -> str:
        if code not in self._listings:
            self._listings[code] = {each.offset: each for each in dis.get_instructions(code)}
        instruction = self._listings[code][offset]
        return f"{offset} {instruction.opname} {instruction.argrepr}".rstrip()


def _underlined(code: CodeType, offset: int) -> str:
    """Return the source of one instruction, with carets under it."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    first = first or code.co_firstlineno
    rows = [str(UserLine(code.co_filename, first, code.co_name))]
    for number in range(first, (last or first) + 1):
        if text := linecache.getline(code.co_filename, number).rstrip().expandtabs(1):
            left = _column(text, start) if number == first and start is not None else len(text) - len(text.lstrip())
            right = _column(text, end) if number == last and end is not None else len(text)
            rows += [text, " " * left + "^" * (right - left)]
    return "\n".join(rows)


def _column(text: str, offset: int) -> int:
    """Convert CPython's offset in bytes to one in characters."""
    return len(text.encode(errors="replace")[:offset].decode(errors="ignore"))
