"""Readers, for guards, of the settings for which torch has none that gives a plain value."""

from __future__ import annotations

import struct

import torch

from firesteel.torch_api.tracing import attention_order

(_DENORMAL,) = struct.unpack("<d", (1).to_bytes(8, "little"))


def flushes_denormals() -> bool:
    """`torch.set_flush_denormal` sets a register of the calling thread, which Python's own floats obey too."""
    return not _DENORMAL


def fills_empty_tensors() -> bool:
    return bool(torch.utils.deterministic.fill_uninitialized_memory)  # type: ignore[attr-defined]


def einsum_strategy() -> str | None:
    return str(torch.backends.opt_einsum.strategy) if torch.backends.opt_einsum.enabled else None


def attention_priorities() -> tuple[int, ...]:
    return tuple(attention_order())
