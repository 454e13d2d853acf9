"""Views, copies, and the functions that join, split and repeat arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.tensors.arrays.definitions.table import (
    Axes,
    Call,
    Data,
    Operand,
    Tensors,
    aten,
    axes_of,
    defines,
    require,
    sizes_of,
    with_axis,
)


def _reversed(x: Tensor) -> Tensor:
    return x.permute(*reversed(range(x.dim()))) if x.dim() else x.view(())


def _spread_out(arguments: Sequence[Any]) -> Any:
    """A method takes a shape as one argument or as several."""
    return arguments[0] if len(arguments) == 1 else list(arguments)


@defines("reshape")
def reshape(call: Call, a: Tensor, shape: Any, order: str = "C") -> Tensor:
    require(order in ("C", "F"), f"has the order {order!r}")
    sizes = sizes_of(shape)
    return a.reshape(sizes) if order == "C" else _reversed(_reversed(a).reshape(sizes[::-1]))


@defines("ndarray.reshape")
def reshape_method(call: Call, a: Tensor, *shape: Any, order: str = "C") -> Tensor:
    return reshape(call, a, _spread_out(shape), order)


@defines("ravel flatten")
def ravel(call: Call, a: Tensor, order: str = "C") -> Tensor:
    return reshape(call, a, -1, order)


@defines("transpose")
def transpose(call: Call, a: Tensor, axes: Axes = None) -> Tensor:
    return _reversed(a) if axes is None else a.permute(axes_of(axes, a.dim()))


@defines("ndarray.transpose")
def transpose_method(call: Call, a: Tensor, *axes: Any) -> Tensor:
    return transpose(call, a, _spread_out(axes) if axes else None)


@defines("matrix_transpose")
def matrix_transpose(call: Call, x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


@defines("swapaxes")
def swapaxes(call: Call, a: Tensor, axis1: int, axis2: int) -> Tensor:
    return a.transpose(int(axis1), int(axis2))


@defines("moveaxis")
def moveaxis(call: Call, a: Tensor, source: Axes, destination: Axes) -> Tensor:
    return a.movedim(axes_of(source, a.dim()), axes_of(destination, a.dim()))


@defines("squeeze")
def squeeze(call: Call, a: Tensor, axis: Axes = None) -> Tensor:
    axes = axes_of(axis, a.dim())
    if axis is not None and any(a.shape[each] != 1 for each in axes):
        raise ValueError("an axis that is squeezed out must have size 1")
    return a.squeeze(axes)


@defines("expand_dims")
def expand_dims(call: Call, a: Tensor, axis: Axes) -> Tensor:
    for each in sorted(axes_of(axis, a.dim() + len(sizes_of(axis)))):
        a = a.unsqueeze(each)
    return a


@defines("broadcast_to")
def broadcast_to(call: Call, array: Tensor, shape: Any) -> Tensor:
    return array.expand(sizes_of(shape))


@defines("diagonal")
def diagonal(call: Call, a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return a.diagonal(offset, axis1, axis2)


def _of_one_array(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def definition(call: Call, a: Tensor) -> Tensor:
        return function(a)

    return definition


for _name in ("atleast_1d", "atleast_2d", "atleast_3d", "flipud", "fliplr", "real"):
    defines(_name)(_of_one_array(getattr(torch, _name)))


@defines("copy")
def copy(call: Call, a: Tensor, order: str = "K") -> Tensor:
    return a


@defines("flip")
def flip(call: Call, m: Tensor, axis: Axes = None) -> Tensor:
    return m.flip(axes_of(axis, m.dim()))


@defines("rot90")
def rot90(call: Call, m: Tensor, k: int = 1, axes: Axes = (0, 1)) -> Tensor:
    return m.rot90(int(k), axes_of(axes, m.dim()))


@defines("roll")
def roll(call: Call, a: Tensor, shift: Any, axis: Axes = None) -> Tensor:
    shifts = sizes_of(shift)
    if axis is None:
        return a.roll(sum(shifts))
    axes = axes_of(axis, a.dim())
    count = max(len(shifts), len(axes))
    return a.roll(shifts * (count // len(shifts)), axes * (count // len(axes)))


@defines("tile")
def tile(call: Call, A: Tensor, reps: Any) -> Tensor:
    return A.tile(sizes_of(reps))


@defines("repeat")
def repeat(call: Call, a: Tensor, repeats: Data, axis: int | None = None) -> Tensor:
    x, axis = with_axis(a, axis)
    if isinstance(repeats, (Tensor, tuple, list)):
        return x.repeat_interleave(torch.as_tensor(repeats, dtype=torch.int64, device="cpu"), axis)
    sizes: list[Any] = [*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :]]
    return x.unsqueeze(axis + 1).expand(sizes).flatten(axis, axis + 1)


# Joining and splitting


@defines("concatenate")
def concatenate(call: Call, arrays: Tensors, axis: int | None = 0, out: None = None) -> Tensor:
    parts = list(map(call.cast, arrays))
    return torch.cat([each.reshape(-1) for each in parts]) if axis is None else torch.cat(parts, int(axis))


@defines("stack")
def stack(call: Call, arrays: Tensors, axis: int = 0, out: None = None) -> Tensor:
    return torch.stack(list(map(call.cast, arrays)), int(axis))


@defines("append")
def append(call: Call, arr: Tensor, values: Tensor, axis: int | None = None) -> Tensor:
    return concatenate(call, [arr, values], axis)


def _joining(function: Callable[[list[Tensor]], Tensor]) -> Callable[..., Tensor]:
    def definition(call: Call, tup: Tensors) -> Tensor:
        return function(list(map(call.cast, tup)))

    return definition


for _name in ("vstack", "hstack", "dstack", "column_stack"):
    defines(_name)(_joining(getattr(torch, _name)))


@defines("array_split")
def array_split(call: Call, ary: Tensor, indices_or_sections: Any, axis: int = 0) -> Sequence[Tensor]:
    if isinstance(indices_or_sections, (tuple, list)):
        cuts = [None, *indices_or_sections, None]
    else:
        count = int(indices_or_sections)
        each, extra = ary.shape[axis] // count, ary.shape[axis] % count
        cuts = [part * each + torch.sym_min(part, extra) for part in range(count + 1)]
    return [aten.slice(ary, axis, start, stop) for start, stop in zip(cuts, cuts[1:])]


@defines("split")
def split(call: Call, ary: Tensor, indices_or_sections: Any, axis: int = 0) -> Sequence[Tensor]:
    if not isinstance(indices_or_sections, (tuple, list)) and ary.shape[axis] % indices_or_sections != 0:
        raise ValueError("the parts would not be equal")
    return array_split(call, ary, indices_or_sections, axis)


# Padding

# Each gives, for the places along a padded axis that count from the array's first element, the elements to read.
_PADDINGS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "edge": lambda at, size: at.clamp(0, size - 1),
    "wrap": lambda at, size: at % size,
    "reflect": lambda at, size: size - 1 - (at % torch.sym_max(2 * size - 2, 1) - (size - 1)).abs(),
    "symmetric": lambda at, size: torch.minimum(at % (2 * size), 2 * size - 1 - at % (2 * size)),
}


@defines("pad")
def pad(call: Call, array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Operand = 0) -> Tensor:
    given = sizes_of(pad_width)
    pairs = [sizes_of(each) for each in given] if isinstance(given[0], (tuple, list)) else [given]
    widths = [(pair[0], pair[-1]) for pair in pairs] * (array.dim() // len(pairs))
    if mode == "constant":
        require(not isinstance(constant_values, Tensor), "has several constants")
        margins = [each for pair in reversed(widths) for each in pair]
        return torch.constant_pad_nd(array, margins, constant_values)  # type: ignore[arg-type]
    require(mode in _PADDINGS, f"has the mode {mode!r}")
    for axis, (before, after) in enumerate(widths):
        size = array.shape[axis]
        array = array.index_select(axis, _PADDINGS[mode](torch.arange(-before, size + after, device="cpu"), size))
    return array
