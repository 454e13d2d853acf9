"""How this build of ATen orders equal values on the CPU, where the caller has not asked for a stable order."""

from __future__ import annotations

import functools

import torch

from firesteel.torch_api.dispatch_modes import real_tensors

GRAIN_SIZE = 32768


@functools.cache
def has_gnu_ties() -> bool:
    """Whether it shuffles equal values as GNU's `std::sort`, `std::nth_element` and `std::partial_sort` do."""
    with real_tensors():
        zeros = torch.zeros(256, dtype=torch.float32, device="cpu")
        found = [each.indices.tolist() for each in (zeros[:17].sort(), zeros[:9].topk(4), zeros.topk(4))]
    return found == [[8, *range(16, 8, -1), 0, *range(7, 0, -1)], [7, 5, 6, 4], [1, 3, 0, 2]]


@functools.cache
def radix_sort_length() -> int | None:
    """The length from which integers in a vector go up by the stable radix sort of FBGEMM, if the build has it."""
    with real_tensors():
        places = torch.zeros(GRAIN_SIZE, dtype=torch.int8, device="cpu").sort().indices
        return GRAIN_SIZE if places[:17].tolist() == list(range(17)) else None
