"""Writes through a view: in functional form, in the gradients of views, and in place to a part of an input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops.ir.axes import Indices, axes_of, bindings, replaced, rewrite
from firesteel.loops.ir.index import Index, at_most
from firesteel.loops.lower.context import Context, Writes
from firesteel.loops.lower.operators import views
from firesteel.loops.lower.operators.concat_pad import pad
from firesteel.loops.lower.operators.promotion import Argument, full, require_float
from firesteel.loops.lower.operators.views import Bound
from firesteel.loops.lower.rules import RULES, Declined, Reason, aten, lowers, require
from firesteel.loops.lower.stages import Computed, Lazy, StageWrite
from firesteel.loops.lower.terms import ConstantTerm, Term
from firesteel.runtime.ops.functional import updated
from firesteel.support.trees import leaves
from firesteel.torch_api.operators import Operator, name_of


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
    return pad(cx, cx.cast(value, base.dtype), [0, 0] * (base.rank - 1 - axis) + [first, after], stage.body.value)


@lowers(aten.slice_scatter.default)
def slice_scatter(
    cx: Context, base: Lazy, value: Lazy, dim: int = 0, start: Bound = None, end: Bound = None, step: Index = 1
) -> Lazy:
    axis = views.axis_of(base, dim)
    region = views.slice_of(cx, base, dim, start, end, step)
    require(list(map(cx.hint, region.sizes)) == list(map(cx.hint, value.sizes)), Reason.SHAPES_DIFFER)
    if step == 1 and (padded := _over_constant(cx, base, value, axis, region)):
        return padded
    return write_through(cx, base, value, lambda tensor: views.slice_of(cx, tensor, dim, start, end, step))


@lowers(aten.select_scatter.default)
def select_scatter(cx: Context, base: Lazy, value: Lazy, dim: int, index: Index) -> Lazy:
    axis = views.axis_of(base, dim)
    region = views.select(cx, base, dim, index)
    require(list(map(cx.hint, region.sizes)) == list(map(cx.hint, value.sizes)), Reason.SHAPES_DIFFER)
    if padded := _over_constant(cx, base, views.unsqueeze(cx, value, axis), axis, region):
        return padded
    return write_through(cx, base, value, lambda tensor: views.select(cx, tensor, dim, index))


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(cx: Context, base: Lazy, value: Lazy, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Lazy:
    require(views.diagonal(cx, base, offset, dim1, dim2).sizes == value.sizes, Reason.SHAPES_DIFFER)
    return write_through(cx, base, value, lambda tensor: views.diagonal(cx, tensor, offset, dim1, dim2))


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(
    cx: Context, base: Lazy, value: Lazy, sizes: Indices, strides: Indices, offset: Index | None = None
) -> Lazy:
    reach: Index = 1
    for size, stride in sorted(zip(sizes, strides, strict=True), key=lambda pair: cx.hint(pair[1])):
        require(size == 1 or at_most(reach, stride), "the elements that it writes may overlap")
        reach = reach + (size - 1) * stride
    require(tuple(sizes) == value.sizes, Reason.SHAPES_DIFFER)
    return write_through(cx, base, value, lambda tensor: views.as_strided(cx, tensor, sizes, strides, offset))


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
    name, _, overload = op.__name__.partition(".")
    functional: Any = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    require(functional in RULES, Reason.NO_LOWERING)
    cx.require_sizes_for(functional, [size for each in (whole, region, *leaves(args, Lazy)) for size in each.sizes])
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
