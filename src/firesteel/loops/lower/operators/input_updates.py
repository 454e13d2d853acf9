"""Writes to a part of an input, as stores to just the elements that eager stores to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops.ir.index import at_most
from firesteel.loops.lower.axes import axes_of
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Computed, Lazy, Write
from firesteel.loops.lower.operators.promotion import aten
from firesteel.loops.lower.operators.writes import moved, writing
from firesteel.loops.lower.rules import RULES, TAKE_ANY_SIZES, Unsupported, lowers, require
from firesteel.loops.lower.terms import constant, widened
from firesteel.runtime.ops.partial_writes import updated
from firesteel.support.trees import leaves
from firesteel.torch_api.operators import Operator, name_of

Writes = Callable[[Lazy], Sequence[Write]]  # given the region that they go to


@lowers(updated, any_sizes=True)
def update(cx: Context, whole: Lazy, region: Lazy, _: Any, op: Operator, /, *args: Any, **kwargs: Any) -> Lazy:
    require(whole.whole and region.stage is whole.stage, "only ATen can take the view that it writes")
    twin = _out_of_place(op)
    require(twin in RULES, "it has no lowering")
    sizes = [size for each in (whole, region, *leaves(args, Lazy)) for size in each.sizes]
    if 0 in sizes or cx.symbols.data_dependent(sizes):
        require(twin in TAKE_ANY_SIZES and all(at_most(0, size) for size in sizes), "a size is 0, or depends on data")
    cx.sizes, cx.dtype = region.sizes, region.dtype
    writes = _KINDS.get(name_of(op), _indexed)(cx, twin, region, *args, **kwargs)
    return cx.update(whole, lambda result: writes(Lazy(result.stage, region.sizes, region.coordinates)))


def _out_of_place(op: Operator) -> Any:
    """`aten.scatter.src` for `aten.scatter_.src`, or None."""
    name, _, overload = op.__name__.partition(".")
    return getattr(getattr(aten, name.removesuffix("_"), None), overload, None)


def _dense(cx: Context, twin: Operator, region: Lazy, source: Lazy) -> Writes:
    value = cx.apart_from(region, cx.emit(twin, region, source))
    return lambda target: [writing(target, value)]


def _indexed(cx: Context, twin: Operator, region: Lazy, *args: Any, **kwargs: Any) -> Writes:
    """The stores that the operator's own rule makes, if they go straight to the region."""
    stage = cx.emit(twin, region, *args, **kwargs).stage
    if not isinstance(stage, Computed) or (base := stage.base) is None or base.stage is not region.stage:
        raise Unsupported("it takes several passes over the input that it writes")
    return lambda target: [moved(write, Lazy(target.stage, base.sizes, base.coordinates)) for write in stage.writes]


def _where(cx: Context, mask: Lazy, twin: Operator, region: Lazy, *args: Any) -> Writes:
    """Where the mask holds, the operator gives the same for any old values."""
    value, point = cx.apart_from(region, cx.emit(twin, _filled(cx, region, 0), *args)), axes_of(region.sizes)
    chosen = mask.expand(region.sizes).at(point)
    return lambda target: [Write(region.sizes, target.place(point), value.at(point), only_where=chosen)]


def _masked(cx: Context, twin: Operator, region: Lazy, mask: Lazy, value: Any) -> Writes:
    mask = cx.apart_from(region, mask)
    require(mask.rank <= region.rank and cx.broadcast([region, mask]) == region.sizes)
    return _where(cx, mask, twin, region, mask, value)


def _subscripted(cx: Context, twin: Operator, region: Lazy, indices: Sequence[Lazy | None], *args: Any) -> Writes:
    *skipped, mask = indices
    if any(skipped) or mask is None or mask.dtype != torch.bool:
        return _indexed(cx, twin, region, indices, *args)
    mask = cx.apart_from(region, mask)
    spread = mask.reshape((*mask.sizes, *[1] * (region.rank - len(skipped) - mask.rank)))
    return _where(cx, spread, twin, region, [*skipped, mask], *args)


def _triangle(cx: Context, twin: Operator, region: Lazy, *diagonal: Any) -> Writes:
    kept = cx.emit(twin, _filled(cx, region, 1), *diagonal)
    return _where(cx, cx.emit(aten.logical_not.default, cx.cast(kept, torch.bool)), twin, region, *diagonal)


def _filled(cx: Context, like: Lazy, value: int) -> Lazy:
    return cx.map(like.sizes, lambda _: constant(value, widened(like.dtype)), like.dtype)


_KINDS: dict[str, Callable[..., Writes]] = {
    "copy_": _dense,
    "index_put_": _subscripted,
    "masked_fill_": _masked,
    "masked_scatter_": _masked,
    "tril_": _triangle,
    "triu_": _triangle,
}
