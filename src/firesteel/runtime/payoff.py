"""Leaves to eager PyTorch the calls that break so often, on tensors so small, that their segments lose time.

It goes by the compiler's estimates and by no clock, so which calls run eagerly is the same in every run of a program.
"""

from __future__ import annotations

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

    def __call__(self, *inputs: Any) -> Any:
        if has_saved_tensor_hooks():  # a checkpoint's two runs must save the same tensors
            return self._run(*inputs)
        if failed := self._segment.probe(inputs):
            return failed
        self._left -= 1
        if self._left <= 0 and self._segment.run is self:
            self._segment.run = self._run
        return AT_REST
