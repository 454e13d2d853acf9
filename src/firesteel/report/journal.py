"""What the compiler did during part of a program, as data. `explain` and the HTML report read it."""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from firesteel.support.lines import Stack, UserLine, format_stack, line_of


class Break(NamedTuple):
    reason: str
    hint: str
    stack: Stack

    def __str__(self) -> str:
        hint = f"Hint: {self.hint}" if self.hint else ""
        return "\n".join(filter(None, [f"Graph break: {self.reason}.", format_stack(self.stack), hint]))


class FailedGuard(NamedTuple):
    """A guard that failed. `old` and `new` are the values of `subject` as text, or empty if unknown."""

    guard: str
    subject: str
    old: str
    new: str
    stack: Stack  # of the line that made the assumption

    @property
    def change(self) -> str:
        if not self.new:
            return ""
        return f"{self.subject} was {self.old} and is now {self.new}" if self.old else f"{self.subject} is {self.new}"

    def __str__(self) -> str:
        place = format_stack((line_of(self.stack),)) if self.stack else ""
        return "\n".join(filter(None, [self.guard, self.change and f"  {self.change}", place]))


class Recompile(NamedTuple):
    function: str
    failed: FailedGuard


class Graph(NamedTuple):
    function: str
    operations: int
    code: str
    lines: tuple[UserLine, ...]  # every line outside torch on the way to one of its operations


class AtenFallback(NamedTuple):
    """An operator that runs in ATen, between runs of generated kernels."""

    operator: str
    reason: str
    stack: Stack

    def __str__(self) -> str:
        place = f"  # {line_of(self.stack)}" if self.stack else ""
        return f"{self.operator} is left to ATen: {self.reason}{place}"


class LayerType(NamedTuple):
    """What `quantize` has made of a layer."""

    name: str
    sizes: tuple[int, ...]  # of its weight
    type: str
    error: float | None  # of its rounded weights, relative to a typical one
    reason: str  # why it is wider than was asked

    def cells(self) -> tuple[str, ...]:
        error = "" if self.error is None else f"{self.error:.2%}"
        return self.name, "x".join(map(str, self.sizes)), self.type, error, self.reason


class Span(NamedTuple):
    """One run of a phase, by `time.perf_counter`."""

    phase: str
    start: float
    seconds: float
    depth: int  # how many phases it ran inside


class Compilation(NamedTuple):
    function: str
    frame: int
    version: int  # how many variants of that segment there were before it
    start: float
    seconds: float


@dataclass
class CompileContext:
    """The compilation that a thread is in. Logs, the progress line and journals read it."""

    function: str
    frame: int  # numbers the places at which segments start
    version: int
    phase: str = ""  # the innermost that is being timed


compile_context: ContextVar[CompileContext | None] = ContextVar("firesteel_compile_context", default=None)


@dataclass(eq=False)
class Journal:
    compilations: list[Compilation] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    breaks: Counter[Break] = field(default_factory=Counter)  # how often the program passed through each
    recompiles: list[Recompile] = field(default_factory=list)
    fallbacks: Counter[AtenFallback] = field(default_factory=Counter)
    layers: list[LayerType] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)  # the other texts of perf_hints, and our warnings
    spans: list[Span] = field(default_factory=list)
    traced: set[tuple[str, int]] = field(default_factory=set)  # files and line numbers
    recompile_limit: int = 1  # the least that lets every variant so far be compiled

    @property
    def compile_seconds(self) -> float:
        return sum(compilation.seconds for compilation in self.compilations)


journals: list[Journal] = []  # those that are being kept now; nearly always none
