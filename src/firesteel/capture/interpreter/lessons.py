"""What one attempt at tracing learns for the next. Tracing has no effects, so it is simply redone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from firesteel.capture.interpreter.stops import Stop
from firesteel.options import Options


@dataclass
class Plan:
    options: Options
    history: dict[str, Any]  # what earlier variants of this segment saw, by source; it outlives the plan
    rolled: dict[tuple[str, int, int], Stop]  # what to do at the head of each loop too long to unroll; likewise
    compiling: bool  # what `torch.compiler.is_compiling()` says
    asked_compiling: bool = False
    stop: Stop | None = None
    stop_step: int = -1  # the step before which the segment ends
    notes: dict[str, Any] = field(default_factory=dict)  # for models that raise Restart
    forced_exit: tuple[int, Callable[[], Stop]] | None = None  # tests put a stop at each step in turn

    def stop_before(self, step: int, stop: Stop) -> None:
        stop.__traceback__ = stop.__context__ = None  # whose frames hold the user's objects, in a cycle with this
        self.stop, self.stop_step = stop, step
        if self.compiling and not self.options.fullgraph:
            # Libraries trade thread-local state for shared state under the flag, which is sound only
            # if the whole call is one segment. Without it the program may take another path.
            self.compiling = False
            if self.asked_compiling:
                self.forget_stop()

    def forget_stop(self) -> None:
        """The next attempt takes other steps, so it must find its stop anew."""
        self.stop, self.stop_step = None, -1
