"""Gives a large result the memory of the one before it, once nothing else holds that.

The C library returns such blocks to the system, and faulting them in again can take a quarter of a training step.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable

import torch

from firesteel.torch_api.metadata import storage_state

Numbers = tuple[int, ...]

SMALLEST, MOST_KEPT = 256 << 10, 1 << 30  # bytes: of one result, and of all
SPARES = 2  # for each result, since in `y = f(x)` the last one still lives during the call


class _Spare:
    """A tensor that the user never sees, over the storage of one that they were given."""

    __slots__ = ("_size", "_state", "_unused", "layout", "tensor")
    kept = 0

    def __init__(self, tensor: torch.Tensor, layout: object, state: memoryview) -> None:
        self.tensor, self.layout, self._size = tensor, layout, tensor.nbytes
        self._state, self._unused = state, bytes(state)
        _Spare.kept += self._size

    def __del__(self) -> None:
        type(self).kept -= self._size

    @property
    def is_free(self) -> bool:
        return self._state == self._unused


class Recycler:
    """Allocates one result of one program, call after call."""

    def __init__(self, allocate: Callable[[Numbers, Numbers], torch.Tensor], itemsize: int) -> None:
        self._allocate, self._fewest = allocate, SMALLEST // itemsize
        self._spares: list[_Spare] = []
        _recyclers.add(self)

    def empty(self, sizes: Numbers, strides: Numbers) -> torch.Tensor:
        if math.prod(sizes) < self._fewest:
            return self._allocate(sizes, strides)
        layout, spares = (sizes, strides, torch.is_inference_mode_enabled()), self._take()
        spare = next((each for each in spares if each.layout == layout and each.is_free), None)
        if spare is None:
            spares = [each for each in spares if each.layout == layout][1 - SPARES :]
            tensor = self._allocate(sizes, strides)
            if _Spare.kept + tensor.nbytes > MOST_KEPT or (state := storage_state(tensor)) is None:
                return tensor
            spares.append(spare := _Spare(tensor, layout, state))
        result = spare.tensor.data  # no view, and with a version of its own
        self._spares += spares
        return result

    def _take(self) -> list[_Spare]:
        """One at a time, so that no two threads get the same."""
        taken: list[_Spare] = []
        try:
            while True:
                taken.insert(0, self._spares.pop())
        except IndexError:
            return taken


_recyclers: weakref.WeakSet[Recycler] = weakref.WeakSet()


def release_spares() -> None:
    for recycler in list(_recyclers):
        recycler._take()
