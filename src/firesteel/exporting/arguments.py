"""The example call: the tensors among its arguments, their names, and the same call with other tensors."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.errors import ExportError, OptionError
from firesteel.exporting.library.abi import MAX_RANK
from firesteel.exporting.program import LARGEST_SIZE, THREADS
from firesteel.loops import ir
from firesteel.marks import mark_dynamic, marked_ranges
from firesteel.support.interrupts import synchronous
from firesteel.support.strides import flat_view
from firesteel.torch_api.autograd import set_version, version

Point = Mapping[str, int]  # a size for each dimension, by its name
_DTYPE_NAMES = "bool, uint8, int8 to int64, bfloat16 and float16 to float64"
_SEQUENCES = (tuple, list, deque, set, frozenset)


class Dimension(NamedTuple):
    """One that is marked as dynamic."""

    name: str
    axis: int
    low: int
    high: int
    example: int


class Argument(NamedTuple):
    name: str
    example: Tensor
    dimensions: tuple[Dimension, ...]
    is_held: bool  # by an object, such as a cache. Only such a tensor may be state

    def shape_at(self, point: Point) -> list[int]:
        chosen = {each.axis: point[each.name] for each in self.dimensions}
        return [chosen.get(axis, size) for axis, size in enumerate(self.example.shape)]

    def blank(self, point: Point) -> Tensor:
        """Give a tensor to trace with. One that may be state stays itself, since the model may hold it too."""
        if self.is_held and not self.dimensions and self.example.is_contiguous():
            return self.example
        tensor = torch.empty(self.shape_at(point), dtype=self.example.dtype, device="cpu")
        for each in self.dimensions:
            mark_dynamic(tensor, each.axis, min=each.low, max=None if each.high == LARGEST_SIZE else each.high)
        return tensor

    def resized(self, point: Point) -> Tensor:
        """Repeat or cut the example, whose values are the only ones known to be valid."""
        tensor = self.example.detach()
        for each in self.dimensions:
            tensor = tensor.index_select(each.axis, torch.arange(point[each.name], device="cpu") % each.example)
        return tensor.clone(memory_format=torch.contiguous_format)


def memory_of(tensor: Tensor) -> Tensor:
    """Give a contiguous alias of all that a tensor spans, in its own shape if possible."""
    return tensor.data if tensor.is_contiguous() else flat_view(tensor)


class UniqueNames:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def take(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            name = f"{wanted}_{(number := number + 1)}"
        self._taken.add(name)
        return name


class ExampleCall:
    def __init__(self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.model, self._args, self._kwargs = model, args, kwargs
        self._positional = _positional_names(model, len(args))
        self.arguments: list[Argument] = []
        names, sizes = UniqueNames(), UniqueNames([THREADS])

        def note(name: str, tensor: Tensor, is_held: bool) -> Tensor:
            _check_tensor(name := names.take(name), tensor)
            self.arguments.append(Argument(name, tensor, _dimensions(name, tensor, sizes), is_held))
            return tensor

        self._mapped(note)
        self.dimensions = [dimension for each in self.arguments for dimension in each.dimensions]
        self.example: Point = {each.name: each.example for each in self.dimensions}

    def with_tensors(self, tensors: Iterable[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = iter(tensors)
        return self._mapped(lambda name, tensor, is_held: next(given))

    @contextmanager
    def run_eagerly(self, point: Point, state: Mapping[int, Tensor], calls: int = 1) -> Iterator[Any]:
        """Give the last result. When the block ends, the tensors of the `state`, which are by id, are as they were."""
        saved = [(each, memory_of(each).clone(), version(each)) for each in state.values()]
        is_state = lambda each: each.is_held and id(each.example) in state
        with torch.inference_mode(any(each.is_inference() for each in state.values())), torch.no_grad():
            try:
                for _ in range(calls):
                    args, kwargs = self.with_tensors(
                        each.example if is_state(each) else each.resized(point) for each in self.arguments
                    )
                    result = self.model(*args, **kwargs)
                yield result
            finally:
                for tensor, values, count in saved:
                    memory_of(tensor).copy_(values)
                    if not tensor.is_inference():
                        set_version(tensor, count)

    def _mapped(self, change: Callable[[str, Tensor, bool], Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        shared: dict[int, tuple[Any, Any]] = {}  # what objects share stays one. A cycle leads to the original

        def visit(value: Any, name: str, is_held: bool, within: frozenset[int]) -> Any:
            is_held |= not (isinstance(value, (Tensor, Mapping, *_SEQUENCES)) or dataclasses.is_dataclass(value))
            if id(value) in within:
                return value
            if not is_held:
                return changed(value, name, False, within)
            if id(value) not in shared:
                shared[id(value)] = value, changed(value, name, True, within)
            return shared[id(value)][1]

        def changed(value: Any, name: str, is_held: bool, within: frozenset[int]) -> Any:
            if isinstance(value, Tensor):
                return change(name, value, is_held)
            if type(value).__module__ == "numpy" and getattr(value, "shape", ()) != ():
                raise ExportError(f"The argument {name!r} is a NumPy array. Give the example as a tensor.")
            old = _children(value)
            new = {key: visit(each, f"{name}.{key}", is_held, within | {id(value)}) for key, each in old.items()}
            return value if all(new[key] is old[key] for key in old) else _with_children(value, new)

        args = tuple(visit(each, name, False, frozenset()) for name, each in zip(self._positional, self._args))
        return args, {name: visit(each, name, False, frozenset()) for name, each in self._kwargs.items()}


def _positional_names(model: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters
    except synchronous(TypeError, ValueError):
        parameters = types.MappingProxyType({})
    names = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[at] if at < len(names) else f"input_{at}" for at in range(count)]


def _children(value: Any) -> dict[Any, Any]:
    """Modules, functions and classes are part of the model, and not of its input."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, _SEQUENCES):
        return dict(zip(getattr(value, "_fields", range(len(value))), value))
    if isinstance(value, torch.nn.Module | types.ModuleType | type) or inspect.isroutine(value):
        return {}
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def _with_children(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, set | frozenset):
        raise ExportError("An argument has tensors in a set, which gives them no order. Use a list.")
    if isinstance(value, deque):
        return deque(children.values(), value.maxlen)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(children.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return children
    twin = copy.copy(value)
    for key, child in children.items():
        (type(twin).__setitem__ if isinstance(twin, MutableMapping) else object.__setattr__)(twin, key, child)
    return twin


def _check_tensor(name: str, tensor: Tensor) -> None:
    faults = {
        f"is a {type(tensor).__name__}": type(tensor) not in (Tensor, torch.nn.Parameter),
        "is not dense": tensor.layout is not torch.strided or tensor.is_nested,
        f"has more than {MAX_RANK} dimensions": tensor.ndim > MAX_RANK,
        f"is on {tensor.device}": not tensor.is_cpu,
        f"has the dtype {tensor.dtype}": tensor.dtype not in ir.DTYPES,
    }
    if fault := next((text for text, holds in faults.items() if holds), None):
        raise ExportError(f"The argument {name!r} {fault}. An export takes dense CPU tensors of {_DTYPE_NAMES}.")


def _dimensions(name: str, tensor: Tensor, names: UniqueNames) -> tuple[Dimension, ...]:
    found = []
    stem = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    for axis, (least, most) in sorted(marked_ranges(tensor).items()):
        low, high = max(least or 1, 1), LARGEST_SIZE if most is None else min(most, LARGEST_SIZE)
        if not low <= (size := tensor.shape[axis]) <= high:
            raise OptionError(f"Dimension {axis} of the example {name!r} is {size}, outside its range {low} to {high}.")
        if low < high:
            found.append(Dimension(names.take(f"{stem}_dim{axis}"), axis, low, high, size))
    return tuple(found)
