"""Handles tensor subclasses and torch function modes without running their code. This is safe on a warm start."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves
from firesteel.torch_api.dispatch_modes import Observer
from firesteel.torch_api.names import required
from firesteel.torch_api.tracing import TensorBase, function_mode_count, function_modes_hidden

Result = TypeVar("Result")

no_torch_dispatch = required("_C._disabled_torch_dispatch_impl")
subclasses_disabled = required("_C.DisableTorchFunctionSubclass")
overrides_disabled = required("_C.DisableTorchFunction")  # modes too
subclasses_are_enabled = required("_C._is_torch_function_enabled")
overrides_are_disabled = required("_C._is_torch_function_all_disabled")
push_mode = required("_C._push_on_torch_function_stack")
pop_mode = required("_C._pop_torch_function_stack")
mode_at = required("_C._get_function_stack_at")

_overrides_enabled = required("_C._EnableTorchFunction")
_push_dispatch_mode = required("_C._push_on_torch_dispatch_stack")
_pop_dispatch_mode = required("_C._pop_torch_dispatch_stack")


# Subclasses


def retyped(tensor: Tensor, cls: type[Tensor]) -> Tensor:
    """Return an alias of another class, through which gradients flow whatever the grad mode is."""
    with overrides_disabled():
        if torch.is_grad_enabled() or not tensor_field(tensor, "requires_grad"):
            return TensorBase.as_subclass(tensor, cls)  # type: ignore[no-any-return]
        with torch.enable_grad():
            return TensorBase.as_subclass(tensor, cls)  # type: ignore[no-any-return]


def detached_as(tensor: Tensor, cls: type[Tensor]) -> Tensor:
    """Return an instance over the same memory, which autograd does not take for a view."""
    return Tensor._make_subclass(cls, tensor)


def tensor_field(tensor: Tensor, name: str) -> Any:
    """Read one of torch's own attributes, which a subclass may cover with a property."""
    return vars(TensorBase)[name].__get__(tensor)


OUTLINE = ("sizes", "strides", "offset", "dtype", "device", "requires_grad")  # all that a wrapper is to torch


class _Dispatched(Exception):
    pass


class _Refusing(Observer):
    def __torch_dispatch__(self, *call: Any, **more: Any) -> Any:
        raise _Dispatched


_REFUSING = _Refusing()


def outline_of(wrapper: Tensor) -> tuple[Any, ...] | None:
    """Return the OUTLINE of a dense tensor, or None if its `__torch_dispatch__` would have to be asked for it."""
    _push_dispatch_mode(_REFUSING)  # a mode is asked ahead of the subclass
    try:
        with overrides_disabled():
            if tensor_field(wrapper, "is_nested") or tensor_field(wrapper, "layout") is not torch.strided:
                return None
            geometry = tuple(TensorBase.size(wrapper)), TensorBase.stride(wrapper), TensorBase.storage_offset(wrapper)
            return *geometry, *(tensor_field(wrapper, name) for name in OUTLINE[3:])
    except synchronous(_Dispatched):
        return None
    finally:
        _pop_dispatch_mode(None)


def new_wrapper(cls: type[Tensor], outline: tuple[Any, ...]) -> Tensor:
    sizes, strides, offset, dtype, device, requires_grad = outline
    return Tensor._make_wrapper_subclass(
        cls, sizes, strides, offset, dtype=dtype, device=device, requires_grad=requires_grad
    )


class Listening(Tensor):
    """A wrapper that leaves the result of each operator to a function."""

    answer: Callable[[Any], Any]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, *call: Any) -> Any:  # type: ignore[override]
        return next(iter(leaves(call, cls))).answer(op)


def count_write(tensor: Tensor) -> None:
    torch._C._increment_version([tensor])


# A mode would see the guards, the kernels' bindings and the compiler itself. So the user's modes are off the stack
# while any of those run, and segments read them from here.


class _Thread(threading.local):
    modes: Any = ()  # a list while any are set aside, outermost first
    has_transforms = False  # those of `torch.func` are set aside too, while the compiler runs


set_aside = _Thread()


def modes_set_aside() -> tuple[object, ...]:
    return tuple(set_aside.modes)


def enter_mode(mode: object) -> None:
    """Push a mode, onto those that have been set aside."""
    set_aside.modes.append(mode)


def leave_mode() -> None:
    set_aside.modes.pop()


def users_mode_count() -> int:
    """Count the modes on the stack, apart from the one at the bottom that only sets a default device."""
    if not (count := function_mode_count()):
        return 0
    return int(count - (type(mode_at(0)) is getattr(sys.modules.get("torch.utils._device"), "DeviceContext", None)))


def with_modes_aside(work: Callable[[], Result]) -> Result:
    """Afterwards the stack has these modes, as segments have left them."""
    if not (count := users_mode_count()):
        return work()
    outer, top = set_aside.modes, function_mode_count()
    modes = list(map(mode_at, range(top - count, top)))
    # Each of these runs within one call of C code, so no interrupt finds some of the modes moved.
    popping, pushing = itertools.starmap(pop_mode, [()] * count), map(push_mode, modes)
    try:
        set_aside.modes = modes
        list(popping)
        return work()
    finally:
        set_aside.modes = outer
        list(pushing)


# What an override is told of a call. `x + y` arrives as `Tensor.add`, for one, and only torch's C code knows that.


class Report(NamedTuple):
    function: Any
    types: tuple[type, ...]
    arguments: tuple[Any, ...]  # `args`, and `kwargs` if it is passed


class _Reported(Exception):
    pass


def _report(_: object, function: Any, types: Any, *arguments: Any) -> Any:
    raise _Reported(Report(function, types, arguments))


class _Spy(torch.overrides.TorchFunctionMode):
    __torch_function__ = _report


@functools.cache
def stand_in_class(number: int, base: type) -> type:
    """Return a class to take the place of the `number`th of the user's in one call."""
    return type("StandIn", (base,), {"number": number, "__torch_function__": classmethod(_report)})


def stand_in_tensor(cls: type[Tensor]) -> Tensor:
    """Return a tensor that torch's parsers accept as a tensor, a size or a scalar."""
    with overrides_disabled():
        return torch.zeros((), dtype=torch.int64, device="cpu").as_subclass(cls)


def report_of(function: Callable[..., Any], args: Any, kwargs: Any, *, has_mode: bool) -> Report | None:
    """Call a function of torch's as far as its overrides. Return None if it asks none. Its parser's errors escape."""
    try:
        with function_modes_hidden(), _overrides_enabled(), _Spy() if has_mode else nullcontext():
            function(*args, **kwargs) if kwargs else function(*args)
    except synchronous(_Reported) as reported:
        report: Report = reported.args[0]
        return report
    return None
