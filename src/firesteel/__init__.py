"""A just-in-time compiler for PyTorch programs. Every module whose names are not listed here is private."""

from firesteel.api import compile, explain, export, reset
from firesteel.errors import (
    CompilerError,
    ExportError,
    FiresteelError,
    FiresteelWarning,
    GraphBreakError,
    MismatchError,
    RecompileLimitError,
)
from firesteel.marks import disable, graph_break, mark_dynamic
from firesteel.report.counters import compile_times, stats
from firesteel.report.logs import set_logs
from firesteel.runtime.dispatch import set_stance
from firesteel.runtime.worker import wait

__all__ = [
    "CompilerError",
    "ExportError",
    "FiresteelError",
    "FiresteelWarning",
    "GraphBreakError",
    "MismatchError",
    "RecompileLimitError",
    "compile",
    "compile_times",
    "disable",
    "explain",
    "export",
    "graph_break",
    "mark_dynamic",
    "reset",
    "set_logs",
    "set_stance",
    "stats",
    "wait",
]
