"""The error flag of a call on a GPU. The host waits only for the kernels that can set it, and later ones run on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from firesteel.runtime.cuda import driver
from firesteel.runtime.ops.host_support import KernelError


class UnreadFlag:
    """Serves a capture of the user's, whose replays nobody can check."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(1, dtype=torch.int32, device=device)

    def send(self) -> None:
        """Start the flag on its way to the host."""

    def check(self, undo_log: Sequence[Any] = ()) -> None:
        """Raise `KernelError` if the flag was set when it was last sent."""

    def give_back(self) -> None:
        """Let a later call have this flag, which is clear."""


class ErrorFlag(UnreadFlag):
    def __init__(self, device: torch.device, pool: list[ErrorFlag]) -> None:
        with torch.inference_mode(False):  # so that any later call may write it
            super().__init__(device)
            self._readback = driver.Readback()
        self._pool = pool

    def send(self) -> None:
        self._readback.send(self.tensor)

    def check(self, undo_log: Sequence[Any] = ()) -> None:
        if self._readback.receive():
            raise KernelError()

    def give_back(self) -> None:
        self._pool.append(self)


class RecordedFlag(ErrorFlag):
    """Serves a capture of ours. Its check is put off until each replay."""

    undo_log: Sequence[Any] | None = None  # None: the program checks nothing

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, [])

    def check(self, undo_log: Sequence[Any] = ()) -> None:
        self.undo_log = undo_log

    def give_back(self) -> None:
        pass

    def has_failed(self) -> bool:
        """Whether the latest replay has set the flag, which is then cleared for the next."""
        if self.undo_log is None or not self._readback.receive():
            return False
        self.tensor.zero_()
        return True


recorded_flag: ContextVar[RecordedFlag | None] = ContextVar("recorded_flag", default=None)
# By device and stream, since kernels that are still queued may read a flag that has been given back.
_pools: defaultdict[tuple[torch.device, int], list[ErrorFlag]] = defaultdict(list)


def take_flag(device: torch.device) -> UnreadFlag:
    if (flag := recorded_flag.get()) is not None:
        return flag
    if (stream := driver.current_stream(device)) is None:
        return UnreadFlag(device)
    pool = _pools[device, stream]
    try:
        return pool.pop()
    except IndexError:
        return ErrorFlag(device, pool)
