"""Calls the native samplers of a program's image. `targets/cpu/sampling/` is the other half.

A sampler is `void sampler(void *mutex, void *twister, void *out, int64 count, T a, T b)`, where T is int64 or double.
"""

from __future__ import annotations

from ctypes import CFUNCTYPE, c_double, c_int64, c_void_p

from torch import Generator, Tensor

from firesteel.platform import Library
from firesteel.torch_api.unsafe import GENERATOR_MUTEX, address_of, twister_offset

# A call releases the GIL, so it can wait for the mutex as ATen's kernels do.
_PROTOTYPES = [CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_int64, each, each) for each in (c_double, c_int64)]


class Sampler:
    def __init__(self, library: Library, name: str) -> None:
        self.name = name
        self._library = library  # which stays mapped
        self._functions = [prototype(library.address(name)) for prototype in _PROTOTYPES]

    @staticmethod
    def can_run() -> bool:
        return bool(twister_offset())

    def fill(self, out: Tensor, generator: Generator, a: float, b: float, has_integer_parameters: bool) -> None:
        """Fill a dense tensor in the order of its memory, from a generator of the CPU."""
        start, function = address_of(generator), self._functions[has_integer_parameters]
        function(start + GENERATOR_MUTEX, start + twister_offset(), out.data_ptr(), out.numel(), a, b)


class Samplers:
    """Has an image's samplers as attributes."""

    def __init__(self, library: Library) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Sampler:
        if name.startswith("_"):
            raise AttributeError(name)
        sampler: Sampler = vars(self).setdefault(name, Sampler(self._library, name))
        return sampler
