"""Pairs up the leaves of two nested results, and measures how far each pair lies apart."""

from __future__ import annotations

import dataclasses
import math
import numbers
import operator
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.support.strides import same_addresses


class Pair(NamedTuple):
    path: str
    actual: Any
    expected: Any
    structure: str = ""  # how their structures differ, if they do


def pairs(actual: Any, expected: Any, path: str = "output", within: frozenset[int] = frozenset()) -> Iterator[Pair]:
    """Yield the leaves that lie in the same places, and the places where the two structures differ."""
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        yield Pair(path, actual, expected)
    elif type(actual) is not type(expected):
        yield Pair(path, actual, expected, f"its type is {type(actual).__name__}, not {type(expected).__name__}")
    elif (theirs := _children(expected)) is None:
        yield Pair(path, actual, expected)
    elif (ours := _children(actual) or {}).keys() != theirs.keys():
        extra, missing = (", ".join(key for key in a if key not in b) for a, b in ((ours, theirs), (theirs, ours)))
        faults = [f"it lacks {missing}"] * bool(missing) + [f"it should not have {extra}"] * bool(extra)
        yield Pair(path, actual, expected, " and ".join(faults))
    elif id(expected) not in within:
        for key, child in theirs.items():
            yield from pairs(ours[key], child, path + key, within | {id(expected)})


def _children(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        if names and len(names) == len(value):
            return {f".{name}": item for name, item in zip(names, value)}
    if isinstance(value, (tuple, list, deque)):
        return {f"[{at}]": item for at, item in enumerate(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f".{field.name}": getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, (type, numbers.Number, str, bytes)) or hasattr(value, "__code__"):
        return None
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if hasattr(value, name)]
    state = {name: getattr(value, name) for name in slots if not name.startswith("__")} | getattr(value, "__dict__", {})
    has_equality = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])
    is_record = not has_equality or any(isinstance(item, Tensor) for item in state.values())
    if not state or not is_record or type(value).__module__ in ("builtins", "enum"):
        return None
    return {f".{name}": item for name, item in state.items()}


CHUNK = 1 << 18  # elements compared at a time, so that a comparison needs next to no memory
DOMINANT = 1e3  # an element this large, and this many times any that differs, would swamp an RMS
OUTLIER_SHARE = 0.01  # of a tensor's elements, that may miss the tolerance by `Tolerance.outliers`
DRIFT_TAIL = 8  # times the tolerance, by which the worst element of a tensor that has only drifted may be off


class Difference(NamedTuple):
    path: str
    text: str
    excess: float = math.inf  # the error, as a multiple of what was allowed

    def __str__(self) -> str:
        return f"{self.path}: {self.text}"


class Tolerance(NamedTuple):
    """An element may be off by `atol + rtol * |expected| + scaled * (the RMS of the expected elements)`."""

    rtol: float
    atol: float = 0.0
    scaled: float = 0.0
    outliers: float = 1.0  # one element in a hundred may be off by this multiple of that
    drift: float = 0.0  # the relative RMS error that a long chain of roundings explains


def tensor_of(value: Any) -> Tensor | None:
    """Convert a number, an array or any kind of tensor to a dense real tensor. Return None for anything else."""
    if isinstance(value, (bool, float, complex)) or (isinstance(value, int) and abs(value) < 1 << 63):
        dtype = {float: torch.float64, complex: torch.complex128}.get(type(value))
        value = torch.tensor(value, dtype=dtype, device="cpu")
    elif type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "biufc":
        value = _from_array(value.__array__())
    if not isinstance(value, Tensor):
        return None
    value = value.detach()
    if value.is_nested:
        value = torch.cat([each.flatten() for each in value.unbind()])
    elif value.layout != torch.strided:
        value = value.to_dense()
    elif value.is_quantized:
        value = value.dequantize()
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def _from_array(array: Any) -> Tensor:
    """torch has one dtype of each kind and size, in the machine's byte order, and no extended precision."""
    kind, size = array.dtype.kind, array.dtype.itemsize
    name = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}[kind]
    bits = "" if kind == "b" else min(8 * size, 128 if kind == "c" else 64)
    return torch.from_numpy(array.astype(f"{name}{bits}", order="C"))


def structural_difference(pair: Pair) -> Difference | None:
    """Find a difference in anything but the values of numbers."""
    path, actual, expected, structure = pair
    if structure:
        return Difference(path, structure)
    for name in ("dtype", "device", "layout", "shape") if not getattr(expected, "is_nested", False) else ("dtype",):
        if (ours := getattr(actual, name, None)) != (theirs := getattr(expected, name, None)):
            return Difference(path, f"its {name} is {ours}, not {theirs}")
    if not isinstance(expected, Tensor) and actual is not expected:
        if tensor_of(actual) is not None and tensor_of(expected) is not None:
            return None
        equal = actual == expected
        if not (equal if isinstance(equal, bool) else all(getattr(equal, "flat", [equal]))):
            return Difference(path, f"it is {actual!r}, not {expected!r}")
    return None


def other_strides(actual: Any, expected: Any, *, on_any_device: bool = False) -> str | None:
    """Say how two tensors of one shape differ in their strides, apart from those of dimensions of size one.

    A GPU's libraries choose layouts of their own, and right values under others are no reason to run eagerly.
    """
    if not isinstance(actual, Tensor) or actual.layout != torch.strided or actual.is_nested or not actual.numel():
        return None
    if same_addresses(actual.shape, actual.stride(), expected.stride()) or not (actual.is_cpu or on_any_device):
        return None
    return f"its strides are {actual.stride()}, not {expected.stride()}"


def difference(pair: Pair, tolerance: Tolerance) -> Difference | None:
    """Describe how a pair misses the tolerance, if it does. NaN equals NaN, and all but floats must be equal."""
    if (found := structural_difference(pair)) is not None:
        return found
    actual, expected = tensor_of(pair.actual), tensor_of(pair.expected)
    if actual is None or expected is None or expected.is_meta:
        return None
    wrong, times, got, wanted = 0, 0.0, 0.0, 0.0  # the last three are of the worst element
    place: list[int] = []
    for origin, ours, theirs in _chunks(actual, expected):
        if (excess := _excess(ours, theirs, tolerance)) is not None and (count := int((excess > 1).sum())):
            wrong += count
            flat = int(excess.argmax())
            at = tuple(flat // math.prod(ours.shape[axis + 1 :]) % size for axis, size in enumerate(ours.shape))
            if float(excess[at]) > times:
                times, got, wanted = float(excess[at]), ours[at].item(), theirs[at].item()
                place = list(map(operator.add, origin, at))
    if not wrong or (times <= tolerance.outliers and wrong <= OUTLIER_SHARE * expected.numel()):
        return None
    if times <= DRIFT_TAIL and tolerance.drift and _relative_error(actual, expected) <= tolerance.drift:
        return None
    digits = ".7g" if isinstance(got, float) else ""
    text = f"{got:{digits}} where {wanted:{digits}} is expected"
    if math.isfinite(times):
        text += f", an error of {abs(got - wanted):.3g}, which is {times:.3g} times the tolerance"
    if expected.ndim:
        text = f"{wrong} of {expected.numel()} elements differ. The worst, at {place}, is {text}"
    return Difference(pair.path, text, times)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the RMS of the error over that of the expected values, both among the elements that differ."""
    error = size = 0.0
    for _, ours, theirs in _chunks(actual, expected):
        equal = _equal(ours, theirs)
        error += float((ours.double() - theirs.double()).masked_fill_(equal, 0).square_().sum())
        size += float(theirs.double().masked_fill(equal, 0).square_().sum())
    return math.sqrt(error / size) if size else math.inf


def _chunks(actual: Tensor, expected: Tensor) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Split two tensors alike, and yield each pair of chunks with the index of its first element."""
    if expected.numel() <= CHUNK:
        yield [0] * expected.ndim, actual, expected
        return
    axis = next(axis for axis, size in enumerate(expected.shape) if size > 1)
    step = max(1, CHUNK * expected.shape[axis] // expected.numel())
    for number, halves in enumerate(zip(actual.split(step, axis), expected.split(step, axis))):
        for origin, ours, theirs in _chunks(*halves):
            origin[axis] += number * step
            yield origin, ours, theirs


def _excess(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Tensor | None:
    """Return each element's error as a multiple of what is allowed, or None if all plainly pass."""
    if expected.is_floating_point() and expected.itemsize < 4:
        actual, expected = actual.float(), expected.float()
    if torch.equal(actual, expected):
        return None
    if not expected.is_floating_point():
        return torch.where(actual == expected, 0.0, math.inf)
    # The scale leaves out what is equal anyway, such as the -1e9 of a mask and the zeros of a sparse gradient.
    error = (actual - expected).abs_()
    differing = error.sign()
    scale = float(torch.linalg.vector_norm(expected * differing) / differing.sum().sqrt())
    if math.isfinite(scale) and float(error.max()) <= tolerance.atol + tolerance.scaled * scale:
        return None
    actual, expected = actual.double(), expected.double()
    equal = _equal(actual, expected)
    scale = rms(expected[~equal])
    allowed = tolerance.atol + tolerance.rtol * expected.abs() + tolerance.scaled * scale
    return ((actual - expected).abs() / allowed).nan_to_num(math.inf, math.inf).masked_fill(equal, 0)


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def rms(tensor: Tensor) -> float:
    """Return the root mean square, with elements that are not finite taken as 0."""
    return _rms(tensor.double().nan_to_num(0, 0, 0))


def _rms(tensor: Tensor) -> float:
    largest = float(tensor.abs().max()) if tensor.numel() else 0.0
    if largest == 0 or not math.isfinite(largest):
        return largest and math.inf
    return largest * float((tensor / largest).square().mean().sqrt())  # squares of its own could overflow


def distance(actual: Tensor, expected: Tensor) -> float:
    """Return the RMS of the difference, in which unequal integers count as 1. It is infinite if the shapes differ."""
    if actual.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return _rms((actual != expected).double())
    actual, expected = actual.double(), expected.double()
    return _rms((actual - expected).masked_fill(_equal(actual, expected), 0))


class Deviation:
    """Two tensors of one shape that differ, and RMS measures of other results against them.

    These leave out huge elements on which the two agree, such as those of a mask, since they would swamp all else.
    """

    def __init__(self, actual: Tensor, expected: Tensor) -> None:
        self._dominant = None
        if actual.shape == expected.shape and expected.is_floating_point():
            agreed, sizes = _equal(actual.double(), expected.double()), expected.double().abs().nan_to_num(0, 0)
            larger = torch.maximum(sizes, actual.double().abs().nan_to_num(0, 0))
            largest_differing = float(larger.masked_fill(agreed, 0).max())
            self._dominant = agreed & (sizes > DOMINANT * largest_differing) & (sizes > DOMINANT)
        self.actual, self.expected = self._masked(actual), self._masked(expected)

    def _masked(self, tensor: Tensor) -> Tensor:
        if self._dominant is None or tensor.shape != self._dominant.shape:
            return tensor
        return tensor.double().masked_fill(self._dominant, 0)

    def distance_of(self, other: Tensor) -> float:
        return distance(self._masked(other), self.expected)

    def errors_from(self, exact: Tensor) -> tuple[float, float]:
        """Return the RMS errors of the actual and the expected tensor. To overflow where the latter did is no error."""
        exact = self._masked(exact)
        lost = ~(self.expected - exact).isfinite() & _equal(self.actual, self.expected)
        return distance(torch.where(lost, exact, self.actual), exact), rms(self.expected - exact)
