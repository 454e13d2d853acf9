"""Makes a number on the device that uses it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.nodes import is_pointwise, op_name
from firesteel.graph.optimize.editing import move_to
from firesteel.runtime.ops.partial_writes import updated
from firesteel.support.fx_nodes import is_tensor, value_of
from firesteel.torch_api.operators import name_of

_NUMBERS = frozenset("full ones scalar_tensor zeros".split())
_COPIES = frozenset("_to_copy copy index_put where".split())
_FILLS = frozenset("fill index_fill masked_fill".split())


def move_numbers(builder: GraphBuilder, is_lowered: Callable[[Any], bool]) -> None:
    """Eager lets a CPU tensor with no axes meet a GPU's, and `x[0] = 1` makes one. It would keep its reader in ATen."""
    for node in list(builder.graph.nodes):
        if op_name(node) not in _NUMBERS or (number := value_of(node)).ndim or number.device.type != "cpu":
            continue
        for user in list(node.users):
            if is_lowered(user.target) and _reads_alike_on_a_gpu(user, number.dtype):
                with move_to(builder, node):
                    moved = builder.call(node.target, *node.args, **{**node.kwargs, "device": value_of(user).device})
                user.replace_input_with(node, moved)


def _reads_alike_on_a_gpu(user: Node, dtype: torch.dtype) -> bool:
    """16-bit arithmetic takes a number from the CPU in float32, but would round one from the GPU."""
    if not is_tensor(user) or (result := value_of(user)).device.type != "cuda":
        return False
    called = name_of(user.args[3]).removesuffix("_") if user.target is updated else op_name(user)
    if called in _FILLS:  # ATen checks on the host that a number of another type fits
        return bool(result.dtype == dtype)
    return called in _COPIES or (is_pointwise(user) and (result.itemsize != 2 or result.dtype == dtype))
