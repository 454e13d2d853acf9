"""Keeps disturbed data away from the checks of operators.

On a GPU a failed check is a device-side assertion, after which the process cannot use the device again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from firesteel.compare.tape import map_tensors, tensors_in
from firesteel.torch_api.dispatch_modes import bare
from firesteel.torch_api.operators import Operator, name_of, parameters

# The range that some parameters must lie in. Noise can push a value out of it here, or at any earlier operator.
_UNIT, _NOT_NEGATIVE = (0, 1), (0, None)
DOMAINS: dict[str, dict[str, tuple[int, int | None]]] = {
    "binary_cross_entropy": {"self": _UNIT, "target": _UNIT},
    "bernoulli": {"self": _UNIT, "p": _UNIT},
    "bernoulli_": {"p": _UNIT},
    "binomial": {"count": _NOT_NEGATIVE, "prob": _UNIT},
    "multinomial": {"self": _NOT_NEGATIVE},
    "normal": {"std": _NOT_NEGATIVE},
    "poisson": {"self": _NOT_NEGATIVE},
}
_ONLY_ON_GPUS = ("attention", "cudnn", "miopen")  # their integers are seeds and lengths, which no noise reaches


def call_safely(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raise the CPU's error where a device would assert."""
    if domains := DOMAINS.get(name_of(op)):
        names = [each.name for each in parameters(op)]
        args = tuple(_within(value, domains.get(name)) for name, value in zip(names, args))
        kwargs = {name: _within(value, domains.get(name)) for name, value in kwargs.items()}
    tensors = tensors_in((args, kwargs))
    if any(map(_is_on_a_device, tensors)) and _may_assert(op, tensors):
        _try_on_the_cpu(op, args, kwargs)
    return op(*args, **kwargs)


def _within(value: Any, domain: tuple[int, int | None] | None) -> Any:
    return value.clamp(*domain) if domain and isinstance(value, Tensor) and value.is_floating_point() else value


def _is_on_a_device(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def _may_assert(op: Operator, tensors: list[Tensor]) -> bool:
    """Any integer may be an index, and may have been computed from a float."""
    name = name_of(op)
    if name in DOMAINS or "assert" in name:
        return True
    if op.is_view or torch.Tag.pointwise in op.tags or any(word in name for word in _ONLY_ON_GPUS):
        return False
    return len(tensors) + ("repeat" in name) > 1 and any(each.dtype in (torch.int32, torch.int64) for each in tensors)


def _try_on_the_cpu(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """On copies, with a generator of its own, and unseen by other modes."""
    with bare():
        args, kwargs = map_tensors(lambda each: each.detach().to("cpu", copy=True), (args, kwargs))
        own = {"generator": torch.Generator(), "device": torch.device("cpu")}
        op(*args, **kwargs | {each.name: own[each.name] for each in parameters(op) if each.name in own})
