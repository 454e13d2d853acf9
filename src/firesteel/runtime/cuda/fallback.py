"""Turns to ATen when Triton fails.

Triton compiles a kernel when it is launched, and again for new sizes and alignments. So it can fail in any call: on
code from the disk cache, or in a backward pass, which has no Python to go back to.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from firesteel.errors import CompilerError, environment_flag, report_fault
from firesteel.report.counters import count
from firesteel.runtime.artifact import Run


class LaunchError(CompilerError):
    """Triton could not compile or launch a kernel."""

    is_too_late = False  # the call has had an effect that running it again would repeat


_reported: set[str] = set()  # a missing C compiler fails every graph alike


class FallingBack:
    def __init__(self, kernels: Run, in_aten: Run) -> None:
        self._run, self._in_aten = kernels, in_aten

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        try:
            return self._run(*inputs)
        except LaunchError as error:
            self._run = self._in_aten
            count("faults")
            if error.is_too_late:
                raise
            if str(error) not in _reported or environment_flag("FIRESTEEL_STRICT"):
                _reported.add(str(error))
                report_fault(error, "Each graph that this befalls runs operator by operator instead.")
        return self._in_aten(*inputs)


@contextlib.contextmanager
def past_return() -> Iterator[None]:
    """For the steps from a call's first lasting effect on. Their kernels have been compiled ahead of it."""
    try:
        yield
    except LaunchError as error:
        error.is_too_late = True
        raise
