"""Gives a large result the memory of the one before it, once nothing else holds that.

The C library returns such blocks to the system, and faulting them in again can take a quarter of a training step.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable

import torch

from firesteel.support.interrupts import synchronous
from firesteel.support.tested import Shortcut, is_tested
from firesteel.torch_api.unsafe import storage_state

Numbers = tuple[int, ...]

SMALLEST = 256 << 10  # bytes of one result
MOST_KEPT = 1 << 30  # bytes of all
SPARES = 2  # for each result, since in `y = f(x)` the last one still lives during the call


class _Spare:
    """A tensor that the user never sees, over the storage of one that they were given."""

    __slots__ = ("__weakref__", "_state", "_unused", "is_needed", "layout", "tensor")

    def __init__(self, tensor: torch.Tensor, layout: object, state: memoryview) -> None:
        self.tensor, self.layout = tensor, layout
        self.is_needed = True
        self._state = state
        self._unused = bytes(state)  # the state of a storage that only `tensor` refers to
        _sizes[weakref.ref(self, _sizes.pop)] = tensor.nbytes  # a callback in Python could swallow a Ctrl-C

    @property
    def is_free(self) -> bool:
        return self._state == self._unused


class Recycler:
    """Allocates one result of one program, call after call."""

    def __init__(self, allocate: Callable[[Numbers, Numbers], torch.Tensor], itemsize: int) -> None:
        self._allocate = allocate
        self._fewest = SMALLEST // itemsize if is_tested(Shortcut.RECYCLING) else math.inf
        self._spares: list[_Spare] = []
        self._reference = weakref.ref(self, _holders.discard)

    def empty(self, sizes: Numbers, strides: Numbers) -> torch.Tensor:
        if math.prod(sizes) < self._fewest:
            return self._allocate(sizes, strides)
        layout = sizes, strides, torch.is_inference_mode_enabled()
        spares = self._take()
        spare = next((each for each in spares if each.layout == layout and each.is_free), None)
        if spare is None:
            spares = [each for each in spares if each.layout == layout][1 - SPARES :]
            tensor = self._allocate(sizes, strides)
            if held() + tensor.nbytes > MOST_KEPT or (state := storage_state(tensor)) is None:
                return tensor
            spares.append(spare := _Spare(tensor, layout, state))
        result = spare.tensor.data  # no view, and with a version of its own
        spare.is_needed = True
        self._put_back(spares)
        return result

    def trim(self) -> None:
        needed = [spare for spare in self._take() if spare.is_needed]
        for spare in needed:
            spare.is_needed = False
        self._put_back(needed)

    def _put_back(self, spares: list[_Spare]) -> None:
        if spares:
            self._spares += spares
            _holders.add(self._reference)

    def _take(self) -> list[_Spare]:
        """Remove all spares, one at a time, so that no two threads get the same."""
        taken: list[_Spare] = []
        while self._spares:
            try:
                taken.insert(0, self._spares.pop())
            except synchronous(IndexError):  # another thread has taken the last
                break
        return taken


_sizes: dict[weakref.ref[_Spare], int] = {}
_holders: set[weakref.ref[Recycler]] = set()  # those that may have spares


def trim() -> None:
    """Let go of the spares that no call has used since the last time."""
    for recycler in _take_holders() if _holders else ():
        recycler.trim()


def release() -> None:
    for recycler in _take_holders():
        recycler._take()


def held() -> int:
    """Count the bytes of all spares, also of those that the user holds too."""
    return sum(_sizes.copy().values())


def _take_holders() -> list[Recycler]:
    references = _holders.copy()
    _holders.difference_update(references)
    return [recycler for reference in references if (recycler := reference()) is not None]
