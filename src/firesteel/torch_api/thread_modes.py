"""The modes of one thread, as a value that another thread can take on."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from firesteel.torch_api.autograd import Modes, has_saved_tensor_hooks
from firesteel.torch_api.functorch import in_users_dual_level, is_transformed
from firesteel.torch_api.overrides import function_mode_count, mode_at, pop_mode, push_mode, set_aside

_C: Any = torch._C


class ThreadModes(NamedTuple):
    autograd: Modes
    is_inference: bool
    on_stack: tuple[Any, ...]  # torch function modes, such as the one that sets a default device
    aside: tuple[Any, ...]

    @staticmethod
    def can_move() -> bool:
        """Tell whether this thread is free of the modes that end with the block which has set them."""
        is_observed = _C._len_torch_dispatch_stack() or has_saved_tensor_hooks()
        return not (is_observed or is_transformed() or in_users_dual_level())

    @staticmethod
    def current() -> ThreadModes:
        on_stack = tuple(map(mode_at, range(function_mode_count())))
        return ThreadModes(Modes.current(), torch.is_inference_mode_enabled(), on_stack, tuple(set_aside.modes))

    @property
    def signature(self) -> Hashable:
        return self.autograd, self.is_inference, *map(type, (*self.on_stack, *self.aside))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """For a thread that has no modes of its own."""
        with torch.inference_mode(self.is_inference), self.autograd.installed():
            try:
                set_aside.modes = list(self.aside) or ()
                for mode in self.on_stack:
                    push_mode(mode)
                yield
            finally:
                set_aside.modes = ()
                while function_mode_count():
                    pop_mode()
