"""Views, copies and casts, and then writes through a view: functional ones, gradients, and those to part of an input.

A view only changes coordinates, and a copy is its original, since no stage is mutable.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops.ir import HALVES
from firesteel.loops.ir.axes import Indices, axes_of, bindings, removed, replaced, rewrite
from firesteel.loops.ir.index import (
    Index,
    at_most,
    dot,
    extent_of,
    maximum,
    minimum,
    product,
    stride_along,
    substitute,
    symbols_of,
)
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context, Writes
from firesteel.loops.lower.operators.promotion import Argument, full, require_float
from firesteel.loops.lower.rules import Declined, Reason, aten, aten_ops, lowers, require, static
from firesteel.loops.lower.stages import Computed, Lazy, StageWrite
from firesteel.loops.lower.terms import ConstantTerm, Term, holds, mask_of
from firesteel.runtime.ops.functional import updated
from firesteel.support.fx_nodes import operand, tensor_of
from firesteel.support.trees import leaves
from firesteel.torch_api.operators import Operator, name_of

Bound = Index | None  # of a slice
_TO_THE_END = 1 << 62


def view_forms(names: str, *kinds: str) -> list[Any]:
    return aten_ops(" ".join(f"{name} {name}_copy" for name in names.split()), *kinds)


_RESHAPES = (*view_forms("view"), aten._unsafe_view.default, aten._reshape_copy.default)
_EXPANDS = view_forms("expand")


def axis_of(x: Lazy, dim: object) -> int:
    return static(dim)[0] % max(x.rank, 1)


@lowers(*view_forms("alias detach lift_fresh"), aten.clone.default, any_sizes=True)
@lowers(aten._to_copy.default, torch.ops.prims.convert_element_type.default, any_sizes=True)
def convert(cx: Context, x: Lazy, dtype: torch.dtype | None = None, **options: Any) -> Lazy:
    return cx.cast(x, dtype or x.dtype)


@lowers(aten.copy.default, any_sizes=True)
@lowers(aten.fill.Tensor)
def copy(cx: Context, destination: Lazy, source: Lazy, non_blocking: bool = False) -> Lazy:
    require(isinstance(source, Lazy) and source.rank <= destination.rank, Reason.SHAPES_DIFFER)
    cx.broadcast([destination, source])
    return cx.cast(source, destination.dtype).expand(destination.sizes)


@lowers(aten.view.dtype)
def bitcast(cx: Context, x: Lazy, dtype: torch.dtype) -> Lazy:
    require(dtype.itemsize == x.dtype.itemsize, "the dtypes differ in size")
    require({dtype, x.dtype}.isdisjoint({torch.bool, *HALVES}), "a dtype is bool or a 16-bit float")
    return cx.pointwise(lambda value: Term("bitcast", dtype, (value,)), x)


@lowers(*_RESHAPES, any_sizes=True)
def reshape(cx: Context, x: Lazy, sizes: Sequence[Index]) -> Lazy:
    if -1 in sizes or not all(isinstance(size, int) for size in sizes):
        known = product(size for size in sizes if size != -1)
        own = cx.node.target in _RESHAPES  # tracing has worked the sizes out
        sizes = cx.sizes if own else [product(x.sizes) // known if size == -1 else size for size in sizes]
    if product(sizes) != product(x.sizes):
        cx.require_traced(*sizes, *x.sizes)
    return x.reshape(sizes)


@lowers(*_EXPANDS, any_sizes=True)
def expand(cx: Context, x: Lazy, sizes: Sequence[Index], *, implicit: bool = False) -> Lazy:
    old = (1,) * (len(sizes) - x.rank) + x.sizes
    if cx.node.target in _EXPANDS:
        sizes = cx.sizes
    new = [before if size == -1 else size for size, before in zip(sizes, old, strict=True)]
    for before, size in zip(old, new, strict=True):
        if before not in (1, size):
            cx.require_traced(before, size)
    return x.expand(new)


@lowers(*view_forms("permute"), any_sizes=True)
def permute(cx: Context, x: Lazy, dims: Sequence[int]) -> Lazy:
    return x.permute([axis_of(x, dim) for dim in dims])


@lowers(*view_forms("transpose", "int"), *view_forms("t"), any_sizes=True)
def transpose(cx: Context, x: Lazy, dim0: int = 0, dim1: int = -1) -> Lazy:
    a, b = axis_of(x, dim0), axis_of(x, dim1)
    return x.permute([b if axis == a else a if axis == b else axis for axis in range(x.rank)])


@lowers(*view_forms("unsqueeze"), any_sizes=True)
def unsqueeze(cx: Context, x: Lazy, dim: int) -> Lazy:
    axis = static(dim)[0] % (x.rank + 1)
    return x.view((*x.sizes[:axis], 1, *x.sizes[axis:]), lambda point: removed(point, axis))


@lowers(*view_forms("squeeze", "default", "dim", "dims"))
def squeeze(cx: Context, x: Lazy, dim: int | Sequence[int] | None = None) -> Lazy:
    dims = range(x.rank) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    return without_axes(x, [axis for axis in (axis_of(x, each) for each in dims) if x.rank and x.sizes[axis] == 1])


def without_axes(x: Lazy, axes: Sequence[int]) -> Lazy:
    kept = [axis for axis in range(x.rank) if axis not in axes]
    sizes = [x.sizes[axis] for axis in kept]
    return x.view(sizes, lambda point: [0 if axis in axes else point[kept.index(axis)] for axis in range(x.rank)])


def _from_the_start(index: Index, size: Index) -> Index:
    """A negative index counts from the end. Where the sign is not known, arithmetic decides at run time."""
    return index if at_most(0, index) else index + size * minimum(1, maximum(0, -index))


@lowers(*view_forms("slice", "Tensor"), any_sizes=True)
def slice_of(cx: Context, x: Lazy, dim: int = 0, start: Bound = None, end: Bound = None, step: Index = 1) -> Lazy:
    axis = axis_of(x, dim)
    size = x.sizes[axis]
    cx.require_traced(step)
    start, end = (each and cx.symbols.ranged(each) for each in (start, end))
    first = 0 if start is None else maximum(0, _from_the_start(start, size))
    is_huge = isinstance(end, int) and end >= _TO_THE_END
    last = size if end is None or is_huge else minimum(size, _from_the_start(end, size))
    length = maximum(0, (last - first + step - 1) // step)
    if length == size and first == 0 and step == 1:
        return x
    return narrow(x, axis, cx.symbols.unranged(first), cx.symbols.unranged(length), step)


def narrow(x: Lazy, axis: int, first: Index, length: Index, step: Index = 1) -> Lazy:
    return x.view(replaced(x.sizes, axis, length), lambda point: replaced(point, axis, first + point[axis] * step))


@lowers(aten.narrow_copy.default)
def narrow_copy(cx: Context, x: Lazy, dim: int, start: Index, length: Index) -> Lazy:
    axis = axis_of(x, dim)
    first = _from_the_start(start, x.sizes[axis])
    require(at_most(0, first) and at_most(first + length, x.sizes[axis]), "it may reach outside its input")
    return narrow(x, axis, first, length)


@lowers(*view_forms("select", "int"), any_sizes=True)
def select(cx: Context, x: Lazy, dim: int, index: Index) -> Lazy:
    axis = axis_of(x, dim)
    size = x.sizes[axis]
    chosen = _checked(cx, index, size) if cx.symbols.data_dependent([index, size]) else _from_the_start(index, size)
    return x.view(removed(x.sizes, axis), lambda point: (*point[:axis], chosen, *point[axis:]))


def _checked(cx: Context, index: Index, size: Index) -> Index:
    """Check and clamp an index that tracing could not guard on, unless it is known to be in range."""
    symbols = cx.symbols
    ranged = _from_the_start(symbols.ranged(index), size)
    if at_most(0, ranged) and at_most(ranged + 1, size):
        return symbols.unranged(ranged)
    cx.require_nonempty(size)
    ends = [index]
    turn = symbols.own_turn
    if turn is not None and stride_along(index, turn) and turn not in symbols_of(size):  # the check can leave the loop
        ends = [substitute(index, {turn: each}) for each in (0, extent_of(symbols.turns[turn]) - 1)]
    given = map(symbols.unranged, ends)
    cx.check(lambda: holds(mask_of(*[(each, -size, size) for each in given])))
    return symbols.unranged(minimum(maximum(ranged, 0), size - 1))


@lowers(*view_forms("unbind", "int"))
def unbind(cx: Context, x: Lazy, dim: int = 0) -> list[Lazy]:
    return [select(cx, x, dim, index) for index in range(len(cx.example))]


@lowers(*view_forms("split", "Tensor"), *view_forms("split_with_sizes"))
@lowers(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def split(cx: Context, x: Lazy, _: object, dim: int = 0) -> list[Lazy]:
    axis = axis_of(x, dim)
    lengths = [cx.symbols.index(piece.shape[axis]) for piece in cx.example]
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, first, length) for first, length in zip(starts, lengths, strict=False)]


@lowers(*view_forms("diagonal"))
def diagonal(cx: Context, x: Lazy, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Lazy:
    shifts = {axis_of(x, dim1): max(0, -static(offset)[0]), axis_of(x, dim2): max(0, offset)}
    length = maximum(0, minimum(*[x.sizes[axis] - shift for axis, shift in shifts.items()]))
    others = [axis for axis in range(x.rank) if axis not in shifts]
    locate = lambda at: [at[-1] + shifts[a] if a in shifts else at[others.index(a)] for a in range(x.rank)]
    return x.view([*(x.sizes[axis] for axis in others), length], locate)


@lowers(*view_forms("unfold"))
def unfold(cx: Context, x: Lazy, dim: int, size: Index, step: Index) -> Lazy:
    require(x.rank, Reason.NO_AXES)
    axis = axis_of(x, dim)
    return x.view(cx.sizes, lambda point: replaced(point[:-1], axis, point[axis] * step + point[-1]))


@lowers(*view_forms("as_strided"))
def as_strided(cx: Context, x: Lazy, sizes: Indices, strides: Indices, offset: Index | None = None) -> Lazy:
    """Address eager's layout of the first argument, which must be dense and hold all that is addressed."""
    own = cx.eager_strides(0)
    start = cx.symbols.index(tensor_of(operand(cx.node)).storage_offset())
    first = 0 if offset is None else offset - start
    last = dot([size - 1 for size in sizes], strides, first)
    require(layout.is_dense(x.sizes, own, cx.hint), "its input has gaps or overlaps")
    require(at_most(0, first) and at_most(last + 1, product(x.sizes)), "it may reach outside its input")
    memory = x.permute(layout.order_of(own, cx.hint)).flatten()
    return memory.view(sizes, lambda point: [dot(point, strides, first)])


@lowers(aten.flip.default)
def flip(cx: Context, x: Lazy, dims: Sequence[int]) -> Lazy:
    axes = {axis_of(x, dim) for dim in dims}
    return x.view(x.sizes, lambda point: [x.sizes[a] - 1 - i if a in axes else i for a, i in enumerate(point)])


@lowers(aten.rot90.default)
def rot90(cx: Context, x: Lazy, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Lazy:
    for _ in range(static(turns)[0] % 4):
        x = transpose(cx, flip(cx, x, dims[1:]), *dims)
    return x


@lowers(aten.repeat.default)
def repeat(cx: Context, x: Lazy, _: Sequence[Index]) -> Lazy:
    return x.view(cx.sizes, lambda point: [i % size for i, size in zip(point[len(point) - x.rank :], x.sizes)])


@lowers(aten.pixel_shuffle.default)
def pixel_shuffle(cx: Context, x: Lazy, factor: int) -> Lazy:
    (n,) = static(factor)
    return x.view(cx.sizes, lambda at: (*at[:-3], (at[-3] * n + at[-2] % n) * n + at[-1] % n, at[-2] // n, at[-1] // n))


@lowers(aten.pixel_unshuffle.default)
def pixel_unshuffle(cx: Context, x: Lazy, factor: int) -> Lazy:
    (n,) = static(factor)
    return x.view(cx.sizes, lambda p: (*p[:-3], p[-3] // (n * n), p[-2] * n + p[-3] // n % n, p[-1] * n + p[-3] % n))


@lowers(aten.channel_shuffle.default)
def channel_shuffle(cx: Context, x: Lazy, groups: int) -> Lazy:
    (n,) = static(groups)
    require(x.rank > 2 and n > 0 and x.sizes[1] % n == 0, "its channels may not divide into the groups")
    return x.view(x.sizes, lambda at: replaced(at, 1, at[1] % n * (x.sizes[1] // n) + at[1] // n))


def write_through(cx: Context, base: Lazy, value: Lazy, region_of: Callable[[Lazy], Lazy]) -> Lazy:
    """Define `base` with `value` in the view that `region_of` makes of it."""
    old = region_of(base)
    if old is base:
        return cx.cast(value, base.dtype)
    stage = value.stage
    if isinstance(stage, Computed) and stage.base is not None and value.whole and value.dtype == base.dtype:
        if (stage.base.stage, stage.base.sizes, stage.base.coordinates) == (old.stage, old.sizes, old.coordinates):
            return cx.update(base, lambda result: [write.through(region_of(result)) for write in stage.writes])
    value = cx.apart_from(base, cx.cast(value, base.dtype))
    return cx.update(base, lambda result: [StageWrite.copying(value, region_of(result))])


def _over_constant(cx: Context, base: Lazy, value: Lazy, axis: int, region: Lazy) -> Lazy | None:
    """A slice written over a constant, as in gradients, is padding, which can be inlined."""
    stage = base.stage
    if not (base.whole and isinstance(stage, Computed) and isinstance(stage.body, ConstantTerm)):
        return None
    first = rewrite(region.coordinates, bindings(axes_of(region.sizes), [0] * region.rank))[axis]
    after = base.sizes[axis] - first - value.sizes[axis]
    if cx.symbols.data_dependent([first]):
        return None
    padding = [0, 0] * (base.rank - 1 - axis) + [first, after]
    return cx.emit(aten.constant_pad_nd.default, cx.cast(value, base.dtype), padding, stage.body.value)


@lowers(aten.slice_scatter.default)
def slice_scatter(
    cx: Context, base: Lazy, value: Lazy, dim: int = 0, start: Bound = None, end: Bound = None, step: Index = 1
) -> Lazy:
    axis = axis_of(base, dim)
    region = slice_of(cx, base, dim, start, end, step)
    if region.sizes != value.sizes:
        cx.require_traced(*region.sizes)
    require(list(map(cx.hint, region.sizes)) == list(map(cx.hint, value.sizes)), Reason.SHAPES_DIFFER)
    if step == 1 and (padded := _over_constant(cx, base, value, axis, region)):
        return padded
    return write_through(cx, base, value, lambda tensor: slice_of(cx, tensor, dim, start, end, step))


@lowers(aten.select_scatter.default)
def select_scatter(cx: Context, base: Lazy, value: Lazy, dim: int, index: Index) -> Lazy:
    axis = axis_of(base, dim)
    region = select(cx, base, dim, index)
    require(list(map(cx.hint, region.sizes)) == list(map(cx.hint, value.sizes)), Reason.SHAPES_DIFFER)
    if padded := _over_constant(cx, base, unsqueeze(cx, value, axis), axis, region):
        return padded
    return write_through(cx, base, value, lambda tensor: select(cx, tensor, dim, index))


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(cx: Context, base: Lazy, value: Lazy, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Lazy:
    require(diagonal(cx, base, offset, dim1, dim2).sizes == value.sizes, Reason.SHAPES_DIFFER)
    return write_through(cx, base, value, lambda tensor: diagonal(cx, tensor, offset, dim1, dim2))


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(
    cx: Context, base: Lazy, value: Lazy, sizes: Indices, strides: Indices, offset: Index | None = None
) -> Lazy:
    reach: Index = 1
    for size, stride in sorted(zip(sizes, strides, strict=True), key=lambda pair: cx.hint(pair[1])):
        require(size == 1 or at_most(reach, stride), "the elements that it writes may overlap")
        reach = reach + (size - 1) * stride
    require(tuple(sizes) == value.sizes, Reason.SHAPES_DIFFER)
    return write_through(cx, base, value, lambda tensor: as_strided(cx, tensor, sizes, strides, offset))


@lowers(aten.slice_backward.default, scatter=slice_scatter)
@lowers(aten.select_backward.default, scatter=select_scatter)
@lowers(aten.diagonal_backward.default, scatter=diagonal_scatter)
def view_backward(cx: Context, gradient: Lazy, _: object, *settings: Index, scatter: Callable[..., Lazy]) -> Lazy:
    return scatter(cx, cx.zeros(cx.sizes, gradient.dtype), gradient, *settings)


@lowers(aten.unfold_backward.default)
def unfold_backward(cx: Context, gradient: Lazy, _: object, dim: int, size: Index, step: Index) -> Lazy:
    require(cx.sizes, Reason.NO_AXES)
    require_float(gradient)
    axis = dim % len(cx.sizes)

    def spread(point: Indices, g: Term) -> list[tuple[Indices, Term]]:
        return [(replaced(point[:-1], axis, point[axis] * step + point[-1]), g)]

    return cx.scatter_add(gradient, cx.sizes, [axis, gradient.rank - 1], spread)


@lowers(updated, any_sizes=True)
def update_input(cx: Context, whole: Lazy, region: Lazy, _: object, op: Operator, /, *args: Any, **kwargs: Any) -> Lazy:
    """Lower a write to a part of an input, as stores to just the elements that eager stores to."""
    require(whole.whole and region.stage is whole.stage, "only ATen can take the view that it writes")
    require(isinstance(op, Operator), Reason.NO_LOWERING)
    name, _, overload = op.__name__.partition(".")
    functional: Any = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    cx.require_rule(functional, [size for each in (whole, region, *leaves(args, Lazy)) for size in each.sizes])
    cx.sizes, cx.dtype = region.sizes, region.dtype
    writes = _KINDS.get(name_of(op), _indexed)(cx, functional, region, *args, **kwargs)
    return cx.update(whole, lambda result: writes(Lazy(result.stage, region.sizes, region.coordinates)))


def _dense(cx: Context, functional: Operator, region: Lazy, source: Lazy) -> Writes:
    value = cx.apart_from(region, cx.emit(functional, region, source))
    return lambda target: [StageWrite.copying(value, target)]


def _indexed(cx: Context, functional: Operator, region: Lazy, *args: Any, **kwargs: Any) -> Writes:
    """Take the stores that the operator's own rule makes, if they go straight to the region."""
    stage = cx.emit(functional, region, *args, **kwargs).stage
    if not isinstance(stage, Computed) or (base := stage.base) is None or base.stage is not region.stage:
        raise Declined("it takes several passes over the input that it writes")
    return lambda target: [write.through(Lazy(target.stage, base.sizes, base.coordinates)) for write in stage.writes]


def _where(cx: Context, mask: Lazy, functional: Operator, region: Lazy, *args: Any) -> Writes:
    """Store only where the mask holds. There, the operator's result does not depend on the old values."""
    value = cx.apart_from(region, cx.emit(functional, full(cx, region.sizes, 0, region.dtype), *args))
    point = axes_of(region.sizes)
    chosen = mask.expand(region.sizes).at(point)
    return lambda target: [StageWrite(region.sizes, target.place(point), value.at(point), only_where=chosen)]


def _masked(cx: Context, functional: Operator, region: Lazy, mask: Lazy, value: Argument) -> Writes:
    mask = cx.apart_from(region, mask)
    require(mask.rank <= region.rank and cx.broadcast([region, mask]) == region.sizes, Reason.SHAPES_DIFFER)
    return _where(cx, mask, functional, region, mask, value)


def _subscripted(cx: Context, functional: Operator, region: Lazy, indices: Sequence[Lazy | None], *args: Any) -> Writes:
    *skipped, mask = indices
    if any(skipped) or mask is None or mask.dtype != torch.bool:
        return _indexed(cx, functional, region, indices, *args)
    mask = cx.apart_from(region, mask)
    spread = mask.reshape((*mask.sizes, *[1] * (region.rank - len(skipped) - mask.rank)))
    return _where(cx, spread, functional, region, [*skipped, mask], *args)


def _triangle(cx: Context, functional: Operator, region: Lazy, *diagonal: Index) -> Writes:
    kept = cx.emit(functional, full(cx, region.sizes, 1, region.dtype), *diagonal)
    return _where(cx, cx.emit(aten.logical_not.default, cx.cast(kept, torch.bool)), functional, region, *diagonal)


_KINDS: dict[str, Callable[..., Writes]] = {
    "copy_": _dense,
    "index_put_": _subscripted,
    "masked_fill_": _masked,
    "masked_scatter_": _masked,
    "tril_": _triangle,
    "triu_": _triangle,
}
