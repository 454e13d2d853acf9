"""The private parts of `torch.func` and of pytrees. This is safe to import on a warm start."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms, pyfunctorch, utils, vmap
from torch.utils import _pytree

from firesteel.torch_api.names import required
from firesteel.torch_api.overrides import set_aside

MODULES = (eager_transforms.__name__, vmap.__name__)
CLOSURES = ("_vjp_with_argnums.<locals>.wrapper", "linearize.<locals>.jvp_fn")  # what `vjp` and `linearize` give
# In torch 2.11 the transforms stay in inference mode, where each derivative is 0.
LEAVES_INFERENCE_MODE = hasattr(eager_transforms, "_disable_inference_mode")

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
broadcast_to_leaves = _pytree._broadcast_to_and_flatten
batched_inputs = vmap._process_batched_inputs
slice_argnums = eager_transforms._slice_argnums
replace_args = eager_transforms._replace_args

_C: Any = required("_C._functorch")
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction  # which the active transforms do not see
at_one_level = utils.enable_single_level_autograd_function  # a context that allows such a function
without_dead_wrappers = utils.unwrap_dead_wrappers


def public_name(callers: Sequence[CodeType]) -> str | None:
    """Name the Jacobian whose code is making this call of a simpler transform, if any. Callers are outermost first."""
    inside = itertools.takewhile(lambda code: "_functorch" in code.co_filename, reversed(callers))
    names = (code.co_qualname.partition(".")[0] for code in inside)
    return next((name for name in names if name in ("jacrev", "jacfwd")), None)


def in_users_dual_level() -> bool:
    """Tell whether plain tensors may have tangents. In a level that `jvp` has entered, only its wrappers do."""
    return torch.autograd.forward_ad._current_level >= 0 and not eager_transforms.JVP_NESTING


class Layer:
    """One of the transforms that are active on this thread."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter
        self._level = interpreter.level()
        self.kind: str = interpreter.key().name

    def left(self) -> AbstractContextManager[Any]:
        """Return a context in which only the outer transforms are active."""
        return self._interpreter.lower()  # type: ignore[no-any-return]

    def wraps(self, value: object) -> bool:
        return isinstance(value, Tensor) and _C.maybe_get_level(value) == self._level

    def unwrap(self, value: Any) -> Any:
        return _C._unwrap_for_grad(value, self._level) if isinstance(value, Tensor) else value

    def wrap(self, tensor: Tensor) -> Any:
        return _C._wrap_for_grad(tensor, self._level)

    def lift(self, values: Sequence[Any]) -> list[Any]:
        return [self.wrap(each) if isinstance(each, Tensor) and not self.wraps(each) else each for each in values]

    def unbatch(self, value: Any) -> tuple[Any, int | None]:
        return _C._unwrap_batched(value, self._level) if isinstance(value, Tensor) else (value, None)

    def batch(self, tensor: Tensor, dim: int | None) -> Any:
        return tensor if dim is None else _C._add_batch_dim(tensor, dim, self._level)

    def batch_dims_of(self, function: Callable[..., Any], values: Sequence[Any], dims: Sequence[int | None]) -> Any:
        """Run a function as `vmap` would, and return where each result has its batch dimension, if it has one."""
        size = self._interpreter.batch_size()
        return vmap.restore_vmap(function, dims, size, "error")(*values)[1]


def innermost_layer() -> Layer | None:
    found = _C.peek_interpreter_stack()
    return None if found is None else Layer(pyfunctorch.coerce_cinterpreter(found))


def is_transformed() -> bool:
    """Tell whether the user's code runs under a transform."""
    return set_aside.has_transforms or torch._C._are_functorch_transforms_active()


@contextmanager
def transforms_set_aside() -> Iterator[None]:
    """Keep the compiler's own tensors out of the user's transforms."""
    before = set_aside.has_transforms
    try:
        set_aside.has_transforms = is_transformed()
        with pyfunctorch.temporarily_clear_interpreter_stack():
            yield
    finally:
        set_aside.has_transforms = before
