"""The private parts of `torch.func` and of pytrees that capture traces, or must recognize."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import CodeType

from torch._functorch import eager_transforms, vmap
from torch.utils import _pytree

MODULES = (eager_transforms.__name__, vmap.__name__)
CLOSURES = ("_vjp_with_argnums.<locals>.wrapper", "linearize.<locals>.jvp_fn")  # what `vjp` and `linearize` give

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
broadcast_to_leaves = _pytree._broadcast_to_and_flatten
batched_inputs = vmap._process_batched_inputs
slice_argnums = eager_transforms._slice_argnums
replace_args = eager_transforms._replace_args


def public_name(callers: Sequence[CodeType]) -> str | None:
    """Name the Jacobian whose code is making this call of a simpler transform, if any. Callers are outermost first."""
    inside = itertools.takewhile(lambda code: "_functorch" in code.co_filename, reversed(callers))
    names = (code.co_qualname.partition(".")[0] for code in inside)
    return next((name for name in names if name in ("jacrev", "jacfwd")), None)
