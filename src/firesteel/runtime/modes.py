"""The thread's grad and autocast modes, as a value."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from firesteel.torch_api.autograd import set_grad_enabled

AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


class Modes(NamedTuple):
    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]  # for each kind of device
    autocast_cache: bool
    autocast_depth: int

    @staticmethod
    def current() -> Modes:
        autocast = tuple((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in AUTOCAST_DEVICES)
        return Modes(torch.is_grad_enabled(), autocast, torch.is_autocast_cache_enabled(), autocast_depth())

    def install(self) -> None:
        set_grad_enabled(self.grad)
        for kind, (enabled, dtype) in zip(AUTOCAST_DEVICES, self.autocast):
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self.autocast_cache)
        depth = autocast_depth()
        for _ in range(depth, self.autocast_depth):
            torch.autocast_increment_nesting()
        for _ in range(self.autocast_depth, depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()

    @contextmanager
    def installed(self) -> Iterator[None]:
        before = Modes.current()
        self.install()
        try:
            yield
        finally:
            before.install()


def change_modes(grad: bool, autocast: tuple[tuple[bool, torch.dtype], ...], cache: bool, deeper: int) -> None:
    """Set the modes that a graph leaves behind. No guard fixes the autocast nesting depth, so it is relative."""
    Modes(grad, autocast, cache, autocast_depth() + deeper).install()


def autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())
