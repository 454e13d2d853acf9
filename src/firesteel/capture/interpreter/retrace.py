"""The state that survives a retrace. Tracing has no effects, so an attempt that goes wrong is simply redone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

from firesteel.capture.interpreter.exits import Restart, SideExit
from firesteel.guards.sources import Source
from firesteel.options import Options
from firesteel.support.lines import Stack

LoopKey = tuple[str, int, int]  # a function's name and first line, and the index of the loop header


@dataclass
class RetraceState:
    """The settings of one segment's capture, and what each attempt has learned for the next."""

    options: Options
    history: dict[str, Any]  # the sizes and numbers that earlier variants saw; it belongs to the site
    rolled_loops: dict[LoopKey, SideExit]  # the exit at the header of each loop that is too long to unroll
    compiling: bool  # what `torch.compiler.is_compiling()` returns
    asked_compiling: bool = False
    stop: SideExit | None = None
    stop_step: int = -1  # the segment ends before this step
    forced_exit: tuple[int, Callable[[], SideExit]] | None = None  # lets tests exit at any step

    finalizers: dict[Source, list[object]] = field(default_factory=dict)  # caches the search behind each object
    dropped_generators: set[CodeType] = field(default_factory=set)  # dropped inside a `try` or `with`
    used_classes: set[CodeType] = field(default_factory=set)  # class bodies that cannot be deferred
    refused_misses: set[int] = field(default_factory=set)  # steps whose `lru_cache` miss CPython runs
    refused_calls: set[tuple[object, Stack]] = field(default_factory=set)  # of `allow_in_graph` functions
    unstable_operators: set[tuple[object, Stack]] = field(default_factory=set)  # they would fix a changing size
    static_sources: set[str] = field(default_factory=set)  # inputs whose sizes some operator needs static
    python_sites: set[str] = field(default_factory=set)  # higher-order operators that cannot be one node
    needs_real_modes: bool = False  # torch function modes outlive the segment, so they cannot be skipped
    needs_exact_fakes: bool = False  # memoized fake tensors have lost some aliasing

    def stop_before(self, step: int, stop: SideExit) -> None:
        stop.__traceback__ = stop.__context__ = None  # their frames hold the user's objects, in a cycle with this
        self.stop, self.stop_step = stop, step
        if self.compiling and not self.options.fullgraph:
            # Libraries trade thread-local state for shared state under the flag, which is sound only
            # if the whole call is one segment. Without it the program may take another path.
            self.compiling = False
            if self.asked_compiling:
                self.forget_stop()

    def forget_stop(self) -> None:
        self.stop, self.stop_step = None, -1

    def restart(self) -> NoReturn:
        """Start an attempt that takes other steps, and so must find its exit anew."""
        self.forget_stop()
        raise Restart from None
