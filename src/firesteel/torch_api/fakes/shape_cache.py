"""Caches the results of shape inference by the metadata of a call's arguments, so that a repeated layer is a lookup."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data, original_expression
from firesteel.torch_api.tracing import FakeTensor

Entry = TypeVar("Entry")


class UncacheableError(Exception):
    """A value is more than its metadata: a real or constant tensor, say, or a size that depends on data."""


def is_dense_fake(fake: Any) -> bool:
    """Tell whether a fake is strided, has no lazy conjugate or negation, and carries no constant value."""
    return fake.constant is None and fake.layout is torch.strided and not fake.is_conj() and not fake.is_neg()


class ShapeCache(dict[Hashable | None, Entry]):
    """Maps `key(...)` to whatever its user needs to rebuild a result.

    Reading symbolic sizes is slow, so tensor metadata is interned: a key holds a small number for each tensor, and a
    *pinned* fake keeps its number without being read again.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._pinned: dict[int, tuple[Tensor, int]] = {}  # by id; the fake is held so that its id stays unique

    def key(self, args: Sequence[object], kwargs: dict[str, Any], *context: Hashable) -> Hashable | None:
        """Return a key for the metadata of a call's arguments, or None. `context` has all else that matters."""
        try:
            return context, self._describe(args), *map(self._describe, kwargs.items())
        except UncacheableError:
            return None

    def store(self, key: Hashable | None, entry: Entry) -> Entry:
        if key is not None:
            self[key] = entry
        return entry

    def pin(self, fake: Tensor, number: int | None = None) -> int:
        """Promise that a fake keeps its metadata until `unpin`. Pass `number` if it is known from an equal fake."""
        if number is None:
            number = self._number_of(fake)
        self._pinned[id(fake)] = fake, number
        return number

    def unpin(self, fake: Tensor) -> None:
        self._pinned.pop(id(fake), None)

    def _number_of(self, fake: Any) -> int:
        if pinned := self._pinned.get(id(fake)):
            return pinned[1]
        if type(fake) is not FakeTensor or not is_dense_fake(fake):
            raise UncacheableError
        geometry = self._describe((*fake.shape, *fake.stride(), fake.storage_offset()))
        metadata = fake.dtype, fake.fake_device, fake.is_inference(), geometry
        return self._numbers.setdefault(metadata, len(self._numbers))

    def _describe(self, value: Any) -> Hashable:
        cls: Any = type(value)
        if cls is FakeTensor:
            return Tensor, self._number_of(value)
        if cls is int or cls is str or value is None:
            return value
        if isinstance(value, (tuple, list)):
            return cls, *[item if type(item) is int else self._describe(item) for item in value]
        if cls is slice:
            return slice, self._describe((value.start, value.stop, value.step))
        if cls in SYMBOLIC:
            if depends_on_data(value):
                raise UncacheableError
            return cls, original_expression(value)
        if cls.__hash__ is None or isinstance(value, Tensor):
            raise UncacheableError
        return cls, repr(value) if isinstance(value, (float, complex)) else value  # 0.0 == -0.0, and NaN != NaN
