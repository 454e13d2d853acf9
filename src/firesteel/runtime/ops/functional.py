"""Calls operators that write their arguments, and have no functional twin, as if they had one."""

from __future__ import annotations

from typing import Any

import torch

from firesteel.torch_api.operators import Operator, results, written_parameters


def on_copies(op: Operator, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Give the new value of each tensor that `op` writes, and then those of its results that are new."""
    positional, copies = list(args), []

    def copy(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [copy(item) for item in value]
        if value is not None:
            # The same strides, since a random operator's stream can depend on them.
            value = value.new_empty_strided(value.shape, value.stride()).copy_(value)
            copies.append(value)
        return value

    for position, name in written_parameters(op):
        if position < len(positional):
            positional[position] = copy(positional[position])
        elif name in kwargs:
            kwargs[name] = copy(kwargs[name])
    returned, declared = op(*positional, **kwargs), results(op)
    returned = (returned,) if len(declared) == 1 else returned or ()
    return (*copies, *(value for value, result in zip(returned, declared) if result.alias_info is None))


def lstm_layer(*args: Any) -> tuple[Any, ...]:
    """oneDNN fills the workspace that the backward pass reads only while gradients are enabled."""
    args = tuple(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args)
    with torch.enable_grad():
        return tuple(torch.ops.aten.mkldnn_rnn_layer.default(*args))
