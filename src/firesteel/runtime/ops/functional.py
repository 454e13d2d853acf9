"""Functional forms of operators that write their arguments or depend on the thread's state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.runtime.cpu.samplers import Sampler
from firesteel.runtime.ops.sampling import draw
from firesteel.runtime.transactions.random_streams import generator_in_use
from firesteel.support.fx_nodes import operand
from firesteel.torch_api.operators import Operator, results, written_parameters


def on_copies(op: Operator, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Call `op` on copies of the tensors that it writes. Return those, and then those of its results that are new."""
    positional = list(args)
    copies = []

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
    returned = op(*positional, **kwargs)
    declared = results(op)
    returned = (returned,) if len(declared) == 1 else returned or ()
    return (*copies, *(value for value, result in zip(returned, declared) if result.alias_info is None))


def lstm_layer(*args: Any) -> tuple[Any, ...]:
    """Call oneDNN's LSTM with gradients enabled, since only then does it fill the workspace for the backward pass."""
    args = tuple(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args)
    with torch.enable_grad():
        return tuple(torch.ops.aten.mkldnn_rnn_layer.default(*args))


def random_state(device: torch.device) -> Tensor:
    return generator_in_use(device).get_state()


# A checkpoint saves the state of the CPU's generator in the place of a dropout mask.


def draw_mask(sizes: list[int], probability: float, sampler: Sampler | None = None) -> torch.Tensor:
    """Draw a mask, and return the state that it was drawn from. That carries the mask to its first reader."""
    generator = generator_in_use(torch.default_generator)
    state = generator.get_state()
    vars(state)["mask"] = _draw(generator, sizes, probability, sampler)
    return state


def mask_from(state: torch.Tensor, sizes: list[int], probability: float, sampler: Sampler | None = None) -> Tensor:
    mask: torch.Tensor | None = vars(state).pop("mask", None)
    return _draw(torch.Generator().set_state(state), sizes, probability, sampler) if mask is None else mask


def _draw(generator: torch.Generator, sizes: list[int], probability: float, sampler: Sampler | None) -> Tensor:
    return draw("bernoulli", torch.bool, [math.prod(sizes)], [1], probability, 0, generator, sampler).view(sizes)


# Writes to a part of an input. Its other elements may be another thread's, or read-only, and are left alone.
# A `copy_` of a chain of `updated` into the input that the chain starts from means: make these writes, and no others.


aten = torch.ops.aten

Views: TypeAlias = Sequence[tuple[Operator, Sequence[Any]]]  # each with its arguments after the tensor


def update(whole: Tensor, views: Views, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Call an in-place operator on a view of `whole`."""
    for view, settings in views:
        whole = view(whole, *settings)
    op(whole, *args, **kwargs)


def updated(whole: Tensor, region: Tensor, views: Views, op: Operator, /, *args: Any, **kwargs: Any) -> Tensor:
    """Return a copy of `whole` after `update`. `region` is what `views` make of it, for lowerings to read."""
    copy = whole.new_empty_strided(whole.shape, whole.stride()).copy_(whole)
    update(copy, views, op, *args, **kwargs)
    return copy


def snapshot(tensor: Tensor) -> Tensor:
    """A copy that no pass sees through, so that all its readers get the same values whatever other threads write."""
    return tensor.clone()


def store_changes(target: Tensor, old: Tensor, new: Tensor) -> None:
    """Write the elements of `new` whose bits are not those of `old`, which is a snapshot of the target."""
    target, old, new = map(_bits, (target, old, new))
    changed = old != new
    target.masked_scatter_(changed, new.masked_select(changed))


def _bits(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def updates_between(given: Node, value: Node) -> list[Node] | None:
    """Return the calls of `updated` from an input to its new value, in order, or None if all of it is written."""
    chain = []
    while value.target is updated or value.target is aten.clone.default:
        if value.target is updated:
            chain.append(value)
        value = operand(value)
    return chain[::-1] if value is given else None
