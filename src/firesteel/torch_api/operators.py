"""Reads an operator's schema, tags and kernels from the dispatcher."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any

import torch

from firesteel.process.shield import run_in_thread
from firesteel.support.interrupts import suppress
from firesteel.torch_api.names import required

if TYPE_CHECKING:
    from torch._ops import OpOverload as Operator
else:
    Operator = required("_ops.OpOverload")

# torch's release fixes what the operators of these namespaces mean. Any other has its rules in the user's Python.
COMPUTING_NAMESPACES = frozenset({"aten", "prim", "prims"})  # these touch only their operands and the random state
OWN_NAMESPACES = COMPUTING_NAMESPACES | {"c10d", "_c10d_functional", "profiler"}

_COMPOSITE = required("_C.DispatchKey.CompositeImplicitAutograd")


def name_of(op: Operator) -> str:
    """Return `add_` for `aten.add_.Tensor`."""
    return str(op._schema.name.partition("::")[2])


def parameters(op: Operator) -> list[Any]:
    return list(op._schema.arguments)


def results(op: Operator) -> list[Any]:
    return list(op._schema.returns)


def is_written(parameter: Any) -> bool:
    return parameter.alias_info is not None and bool(parameter.alias_info.is_write)


@functools.cache
def written_parameters(op: Operator) -> tuple[tuple[int, str], ...]:
    """Return the position and name of each parameter that the operator's schema says it writes."""
    return tuple((position, each.name) for position, each in enumerate(parameters(op)) if is_written(each))


@functools.cache
def works_in_place(op: Operator) -> bool:
    """Tell whether the operator writes its first operand and returns it."""
    return len(results(op)) == 1 and is_written(results(op)[0]) and is_written(parameters(op)[0])


@functools.cache
def _is_seeded(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def draws(op: Operator, args: Any, kwargs: Any) -> bool:
    """Tell whether a call consumes random numbers."""
    if not _is_seeded(op):
        return False
    named = {each.name: each.default_value for each in parameters(op)}
    rate = (named | dict(zip(named, args)) | dict(kwargs)).get("dropout_p")
    return not (type(rate) in (int, float) and rate == 0)


def overloads(name: str) -> list[Operator]:
    """List the overloads of `aten.<name>` that the dispatcher has, which leaves out TorchScript's own."""
    packet = getattr(torch.ops.aten, name, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())]


@functools.cache
def is_composite(op: Operator) -> bool:
    """Tell whether the operator is defined as a sequence of other operators, as `linear` is."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    return bool(torch._C._dispatch_has_kernel(name) and has(name, _COMPOSITE) and not has(name, "CPU"))


def expand_composite(op: Operator, args: Any, kwargs: Any, *, symbolic: bool) -> Any:
    # The kernels written in Python cope with symbolic sizes, but only those in C++ are what eager runs.
    return op.decompose(*args, **kwargs) if symbolic else op._op_dk(_COMPOSITE, *args, **kwargs)


def call_cpu_kernel(op: Operator, args: Any, kwargs: Any) -> Any:
    """Enter the operator's own kernel, so that an active dispatch mode sees the operators that this calls."""
    keys = torch._C.DispatchKey
    has_own = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), keys.CPU)
    return op._op_dk(keys.CPU if has_own else keys.CompositeExplicitAutograd, *args, **kwargs)


def overloads_of(target: Any) -> list[Operator]:
    """List the overloads that a call of `torch.ops.space.name`, or of one overload, may reach."""
    return [target] if isinstance(target, Operator) else [getattr(target, name) for name in target.overloads()]


def python_kernel(op: Operator) -> Any:
    """Return the function that `torch.library.custom_op` made the operator from, or None if another may run instead."""
    definition = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}).get(op.name())
    function, kernels = getattr(definition, "_init_fn", None), getattr(definition, "_backend_fns", {}).values()
    closures = [getattr(getattr(kernel, "__wrapped__", None), "__closure__", None) or () for kernel in kernels]
    return function if all(any(cell.cell_contents is function for cell in each) for each in closures) else None


def schema_of(op: Operator) -> str:
    return str(op._schema)


def composite_kernel(op: Operator) -> FunctionType | None:
    """Return the Python function that is an operator's only kernel, as `CompositeImplicitAutograd`, or None."""
    return _composite_kernel(op, torch._C._dispatch_dump(op.name()))


_ARGUMENTS: dict[str, Any] = {
    "Optional": None, "List": [], "int": 0, "SymInt": 0, "float": 0.0, "number": 0, "bool": False, "str": "",
    "ScalarType": torch.float32, "Device": "cpu",
}  # fmt: skip


class _Stopped(Exception):
    pass


@functools.cache
def _composite_kernel(op: Operator, registrations: str) -> FunctionType | None:
    """Only C++ holds the function. So the operator is called, and a profiler hook stops it before its first line."""
    kernels = [line for line in registrations.splitlines() if " :: " in line]
    if len(kernels) != 1 or not kernels[0].startswith("CompositeImplicitAutograd") or ":: (none) " not in kernels[0]:
        return None
    frames: list[FrameType] = []

    def stop(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            frames.append(frame)
            raise _Stopped

    def call() -> None:
        examples = _ARGUMENTS | {"Tensor": torch.empty(0)}
        arguments = {each.name: examples[kind_of(each)] for each in parameters(op)}
        with contextlib.suppress(_Stopped):  # not ours, which takes an error from a hook for an interrupt
            sys.setprofile(stop)
            try:
                op._op(**arguments)
            finally:
                sys.setprofile(None)

    with suppress(Exception):
        run_in_thread(lambda _: call())  # a new thread has no mode, and no profiler of the user's
    functions = (each for frame in frames for each in gc.get_referents(frame) if type(each) is FunctionType)
    kernel = next((each for each in functions if each.__code__ is frames[0].f_code), None)
    own = list(inspect.signature(kernel, follow_wrapped=False).parameters.values()) if kernel else []
    return kernel if len(own) == len(parameters(op)) and all(map(_is_declared, own, parameters(op))) else None


def _is_declared(own: inspect.Parameter, declared: Any) -> bool:
    """Another signature means that arguments are bound on the way, as by a `partial`, or that two defaults compete."""
    is_same_kind = own.name == declared.name if declared.kwarg_only else own.kind is own.POSITIONAL_OR_KEYWORD
    if own.default is own.empty or not declared.has_default_value():
        return is_same_kind and own.default is own.empty and not declared.has_default_value()
    default = list(own.default) if type(own.default) is tuple else own.default
    return is_same_kind and (type(default) is torch.dtype or default == declared.default_value)


def kind_of(parameter: Any) -> str:
    """Return the outermost name in a parameter's type, such as `Tensor`, `List` or `ScalarType`."""
    return str(parameter.real_type).partition("[")[0]
