"""Leaves to CPython the calls that lose time: those that break often on small tensors, and slight NumPy code.

It goes by the compiler's estimates and by no clock, so which calls run eagerly is the same in every run of a program.
"""

from __future__ import annotations

import sys
from typing import Any

from firesteel.runtime.segment import Segment
from firesteel.torch_api.autograd import has_saved_tensor_hooks

AT_REST: Any = object()  # the outcome of a segment that applies, and leaves the call to CPython
LEAST_CALLS = 24  # that lose in a row, before the first rest
LEAST_LOSS = 1000  # of those together, in the unit of `capture/gain.py`
REST_CALLS = 255  # after these, one call is compiled, in case the program has come to do more


def account(first: Segment, gain: float) -> bool:
    """Note what a call that began with this segment has gained. Return whether the next ones are left to eager."""
    if gain >= 0:
        first.losses = 0, 0.0
        return False
    calls, loss = first.losses = first.losses[0] + 1, first.losses[1] - gain
    if calls < LEAST_CALLS or loss < LEAST_LOSS or type(first.run) is _Resting:
        return False
    first.run = _Resting(first)
    return True


class _Resting:
    def __init__(self, segment: Segment) -> None:
        self._segment, self._run, self._left = segment, segment.run, REST_CALLS
        # Guards cost more than a few NumPy calls do. Eager is always right, so arguments that look alike may skip them.
        self._array = sys.modules["numpy"].ndarray if segment.exit is None else None
        self._passed: list[Any] | None = None

    def __call__(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outline = None
        if (array := self._array) and not kwargs:
            outline = [each.shape if (cls := type(each)) is array else each if cls is int else id(cls) for each in args]
        if outline is None or outline != self._passed:
            if has_saved_tensor_hooks():  # a checkpoint's two runs must save the same tensors
                return self._run(target, args, kwargs)
            if failed := self._segment.probe((target, args, kwargs)):
                return failed
            self._passed = outline
        self._left -= 1
        if self._left <= 0 and self._segment.run is self:
            self._segment.run = self._run
        return AT_REST
