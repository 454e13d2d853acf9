"""Reruns a program with other rounding than its own: next to none, or some more."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firesteel.compare.tape import Interceptor, is_foreign, written_by
from firesteel.options import DTYPES
from firesteel.support.strides import span
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import aten_properties
from firesteel.torch_api.dispatch_modes import bypassing_modes
from firesteel.torch_api.operators import Operator, name_of, parameters

THIN_SLICE = 8  # a view that spans this many times its own elements is copied densely
WIDE_NOISE = 16  # units in the last place: well above what another order of a sum makes


def _is_float(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and (tensor.dtype in DTYPES or tensor.is_complex())


def _in_its_layout(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply an elementwise change and keep the strides, which later views may count on."""
    flat = tensor.as_strided([span(tensor.shape, tensor.stride())], [1])
    if len(flat) > THIN_SLICE * tensor.numel():
        return change(tensor)
    return change(flat).as_strided(tensor.shape, tensor.stride())


class InFloat64(Interceptor):
    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view or is_foreign(op):
            return op(*args, **kwargs)
        written = written_by(op, args, kwargs)
        narrow = [each for each in written if _is_float(each) and each.dtype != _wide(each.dtype)]
        wider = {id(each): _widened(each) for each in narrow}  # such as an input that is written

        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return _wide(value)
            return map_leaves(lambda each: wider[id(each)] if id(each) in wider else _widened(each), value, Tensor)

        result = call_safely(op, tuple(map(widen, args)), {name: widen(value) for name, value in kwargs.items()})
        originals = {id(wider[id(each)]): each.copy_(wider[id(each)]) for each in narrow}
        return map_leaves(lambda each: originals[id(each)] if id(each) in originals else _widened(each), result, Tensor)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype in DTYPES else dtype


def _widened(tensor: Tensor) -> Tensor:
    if not _is_float(tensor) or tensor.dtype == _wide(tensor.dtype):
        return tensor
    return _in_its_layout(lambda flat: flat.to(_wide(flat.dtype)), tensor)


class WithNoise(Interceptor):
    """Perturbs what each inexact operator reads and gives, so the results show how much rounding can matter.

    Runs with one seed and both signs push each near tie both ways. `narrow` is the epsilon of a 16-bit type that the
    program may be computed in, and whose roundings may fall anywhere.
    """

    def __init__(self, seed: int, sign: int, narrow: float = 0.0) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._sign = sign
        self._narrow = narrow

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(op).removesuffix("_")
        if name in aten_properties.UNINITIALIZED:
            blank = op(*args, **kwargs)
            blank.untyped_storage().fill_(0xFF if self._sign > 0 else 0)  # NaN, and then 0
            return blank
        if op.is_view or torch.Tag.inplace_view in op.tags or is_foreign(op):
            return op(*args, **kwargs)
        if name in aten_properties.BIT_EXACT and not self._narrow:
            return call_safely(op, args, kwargs)
        written = {id(each) for each in written_by(op, args, kwargs)}
        if "batch_norm" in name:
            written.update(id(each) for each in args[3:5])  # whatever the schema says
        args, kwargs = map_leaves(
            lambda each: each if id(each) in written else self._perturbed(each), (args, kwargs), Tensor
        )
        result = call_safely(op, args, kwargs)
        for each in leaves(result, Tensor):
            if _is_float(each) and 0 not in each.stride():
                each.copy_(self._perturbed(each))
        return result

    def _perturbed(self, tensor: Tensor) -> Tensor:
        return _in_its_layout(self._noisy, tensor) if _is_float(tensor) else tensor

    def _noisy(self, tensor: Tensor) -> Tensor:
        info = torch.finfo(tensor.dtype)
        size = max(self._narrow, info.eps * (WIDE_NOISE if info.bits > 16 else 1))
        noise = torch.rand(tensor.shape, generator=self._generator, device="cpu").sub_(0.5).mul_(2 * size * self._sign)
        result = torch.addcmul(tensor, tensor, noise.to(tensor.device)).to(tensor.dtype)
        return torch.where(result.abs() < math.inf, result, tensor)


# On a GPU a failed check of an operator is a device-side assertion, after which the process cannot use the device.
# So perturbed data is kept away from those checks.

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
    """Call an operator on perturbed operands, and raise the CPU's error where a device would assert."""
    if domains := DOMAINS.get(name_of(op)):
        names = [each.name for each in parameters(op)]
        args = tuple(_within(value, domains.get(name)) for name, value in zip(names, args))
        kwargs = {name: _within(value, domains.get(name)) for name, value in kwargs.items()}
    tensors = list(leaves((args, kwargs), Tensor))
    if any(map(_is_on_a_device, tensors)) and _may_assert(op, tensors):
        _try_on_the_cpu(op, args, kwargs)
    return op(*args, **kwargs)


def _within(value: Any, domain: tuple[int, int | None] | None) -> Any:
    return value.clamp(*domain) if domain and isinstance(value, Tensor) and value.is_floating_point() else value


def _is_on_a_device(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def _may_assert(op: Operator, tensors: list[Tensor]) -> bool:
    """Tell whether a device may check the operands. Any integer may be an index that was computed from a float."""
    name = name_of(op)
    if name in DOMAINS or "assert" in name:
        return True
    if op.is_view or torch.Tag.pointwise in op.tags or any(word in name for word in _ONLY_ON_GPUS):
        return False
    return len(tensors) + ("repeat" in name) > 1 and any(each.dtype in (torch.int32, torch.int64) for each in tensors)


def _try_on_the_cpu(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Call the operator on CPU copies, with a generator of its own, unseen by other modes."""
    with bypassing_modes():
        args, kwargs = map_leaves(lambda each: each.detach().to("cpu", copy=True), (args, kwargs), Tensor)
        own = {"generator": torch.Generator(), "device": torch.device("cpu")}
        op(*args, **kwargs | {each.name: own[each.name] for each in parameters(op) if each.name in own})
