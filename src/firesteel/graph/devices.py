"""Makes a number on the device that uses it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from firesteel.graph.builder import Builder
from firesteel.graph.nodes import is_pointwise, is_tensor, name, value_of
from firesteel.graph.optimize.editing import move_to

_NUMBERS = frozenset("full ones scalar_tensor zeros".split())
_FILLS = frozenset("fill index_fill index_put masked_fill".split())


def move_numbers(builder: Builder, is_lowered: Callable[[Any], bool]) -> None:
    """Eager lets a CPU tensor with no axes meet a GPU's, and `x[0] = 1` makes one. It would keep its reader in ATen."""
    for node in list(builder.graph.nodes):
        if name(node) not in _NUMBERS or (number := value_of(node)).ndim or number.device.type != "cpu":
            continue
        for user in list(node.users):
            takes_numbers = is_tensor(user) and (is_pointwise(user) or name(user) in _FILLS)
            if takes_numbers and is_lowered(user.target) and (device := value_of(user).device).type == "cuda":
                with move_to(builder, node):
                    moved = builder.call(node.target, *node.args, **{**node.kwargs, "device": device})
                user.replace_input_with(node, moved)
