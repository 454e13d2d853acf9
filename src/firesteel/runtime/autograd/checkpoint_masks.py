"""The dropout masks of a checkpoint, which keeps the state of the CPU's generator in their place."""

from __future__ import annotations

import torch

from firesteel.runtime.transactions.random_streams import generator_in_use


def draw_mask(sizes: list[int], chance: float) -> torch.Tensor:
    """Draw a mask, and give the state that it was drawn from. That carries the mask to its first reader."""
    generator = generator_in_use(torch.default_generator)
    state = generator.get_state()
    vars(state)["mask"] = _draw(generator, sizes, chance)
    return state


def mask_from(state: torch.Tensor, sizes: list[int], chance: float) -> torch.Tensor:
    mask: torch.Tensor | None = vars(state).pop("mask", None)
    return _draw(torch.Generator().set_state(state), sizes, chance) if mask is None else mask


def _draw(generator: torch.Generator, sizes: list[int], chance: float) -> torch.Tensor:
    return torch.empty(sizes, dtype=torch.bool, device="cpu").bernoulli_(chance, generator=generator)
