"""How far a call that writes its inputs has come, and so whether it can still be taken back."""

from __future__ import annotations

import ctypes
from typing import NoReturn

import torch

from firesteel.runtime.transactions.rollback import Escaping
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.native import bump_versions

__all__ = ["Progress", "addressof", "stop_past_undoing"]

Progress = ctypes.c_int64  # the steps that have run. The driver counts them, so no interrupt can come in between
addressof = ctypes.addressof


def stop_past_undoing(*written: torch.Tensor) -> NoReturn:
    """Pass on the exception in hand, such that nobody runs the call again."""
    bump_versions(*written)
    try:
        raise
    except synchronous(Exception) as error:
        raise Escaping(error) from None
