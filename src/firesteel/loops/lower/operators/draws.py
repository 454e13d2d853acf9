"""Random operators on the CPU. Each is one call of `draw` on the host, and arithmetic that fuses like any other.

The call needs only sizes, so the operand of `randn_like` is never stored, and a mask is drawn as bools.
"""

from __future__ import annotations

from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir.axes import Indices, dense
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.promotion import Argument, ScalarArg, elementwise, python_type, require_float
from firesteel.loops.lower.rules import Reason, aten, aten_ops, lowers, require
from firesteel.loops.lower.stages import BufferStage, HostCall, Lazy
from firesteel.loops.lower.terms import Formula, Term
from firesteel.runtime.ops.functional import on_copies
from firesteel.runtime.ops.sampling import WIDE_RANGE, draw
from firesteel.support.trees import leaves


def _draw(
    cx: Context,
    distribution: str,
    parameters: tuple[ScalarArg, ScalarArg],
    generator: object,
    dtype: torch.dtype | None = None,
    strides: Indices | None = None,
) -> Lazy:
    """Draw a tensor with the sizes of the node's result, and unless told with the strides that it has in eager."""
    require(cx.target.device.type == "cpu", Reason.NO_LOWERING)
    require(all(python_type(each) in (int, float, bool) for each in parameters), Reason.NOT_REAL)
    require(not any(isinstance(each, Formula) for each in parameters), "a parameter follows the index of a loop")
    sizes, strides = cx.sizes, strides or cx.symbols.indices(next(leaves(cx.example, torch.Tensor)).stride())
    require(layout.is_dense(sizes, strides, cx.hint), "it fills a tensor that has gaps")
    dtype = dtype or cx.dtype
    call = cx.add(HostCall(draw, (distribution, dtype, sizes, strides, *parameters, generator), {}, None))
    buffer = ir.Buffer(cx.fresh_name("r"), ir.Storage.RESULT, dtype, cx.target.device, sizes, strides)
    call.results = cx.add(BufferStage(sizes, dtype, strides, pinned=True, buffer=buffer))
    return Lazy.of(call.results)


def _floats(cx: Context, distribution: str, a: ScalarArg, b: ScalarArg, generator: object) -> Lazy:
    require(cx.dtype.is_floating_point, Reason.NOT_FLOAT)
    return _draw(cx, distribution, (a, b), generator)


@lowers(*aten_ops("rand rand_like", "default", "generator"), distribution="uniform")
@lowers(*aten_ops("randn randn_like", "default", "generator"), distribution="normal")
def standard(cx: Context, _: object, *, distribution: str, generator: object = None, **options: object) -> Lazy:
    return _floats(cx, distribution, 0, 1, generator)


@lowers(aten.uniform.default, distribution="uniform")
@lowers(aten.normal_functional.default, distribution="normal")
def refill(
    cx: Context, _: Lazy, a: ScalarArg = 0, b: ScalarArg = 1, *, distribution: str, generator: object = None
) -> Lazy:
    return _floats(cx, distribution, a, b, generator)


@lowers(aten.exponential.default)
def exponential(cx: Context, _: Lazy, rate: ScalarArg = 1, *, generator: object = None) -> Lazy:
    return _floats(cx, "exponential", rate, 0, generator)


@lowers(*aten_ops("normal", "float_float", "float_Tensor", "Tensor_float", "Tensor_Tensor"))
def normal(
    cx: Context, mean: Argument, std: Argument = 1, *_: object, generator: object = None, **options: Any
) -> Lazy:
    if not isinstance(mean, Lazy) and not isinstance(std, Lazy):
        return _floats(cx, "normal", mean, std, generator)
    require(all(each.dtype == cx.dtype for each in leaves((mean, std), Lazy)), Reason.MIXED_DTYPES)
    require(cx.dtype in (torch.float32, torch.float64), "its dtype is not float32 or float64")
    noise = _draw(cx, "normal", (0, 1 if isinstance(std, Lazy) else std), generator, strides=dense(cx.sizes))
    if isinstance(std, Lazy):
        cx.check(lambda each: each >= 0, std)
        noise = elementwise(cx, Term.__mul__, noise, std)
    return elementwise(cx, Term.__add__, noise, mean)


@lowers(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(cx: Context, x: Lazy, p: Argument | None = None, *, generator: object = None) -> Lazy:
    p = x if p is None else p
    if not isinstance(p, Lazy):
        return _draw(cx, "bernoulli", (p, 0), generator, torch.bool)
    require_float(p)
    require(p.rank <= x.rank and cx.broadcast([x, p]) == x.sizes, Reason.SHAPES_DIFFER)
    cx.check(lambda each: (each >= 0) & (each <= 1), p)
    fractions = _draw(cx, "uniform", (0, 1), generator, torch.promote_types(p.dtype, torch.float32))
    return cx.pointwise(Term.__lt__, fractions, p)


@lowers(*aten_ops("randint", "default", "generator"), bounds=slice(0, 1))
@lowers(*aten_ops("randint", "low", "low_generator"), bounds=slice(0, 2))
@lowers(*aten_ops("randint_like", "default", "generator"), aten.random.to, bounds=slice(1, 2))
@lowers(*aten_ops("randint_like", "low_dtype", "low_generator_dtype"), *aten_ops("random", "from"), bounds=slice(1, 3))
def integers(cx: Context, *args: Any, bounds: slice, generator: object = None, **options: object) -> Lazy:
    require(cx.dtype in ir.INTEGERS, "its dtype is not an integer")
    low, high = (0, *args[bounds])[-2:]
    require(python_type(low) is python_type(high) is int, "it has no upper bound")
    return _draw(cx, "wide_integers" if cx.hint(high - low) >= WIDE_RANGE else "integers", (low, high), generator)


_IN_PLACE = {
    aten.uniform_.default: aten.uniform.default,
    aten.normal_.default: aten.normal_functional.default,
    aten.exponential_.default: aten.exponential.default,
    aten.bernoulli_.Tensor: aten.bernoulli.Tensor,
    aten.bernoulli_.float: aten.bernoulli.p,
}


@lowers(on_copies)
def draw_in_place(cx: Context, op: Any, *args: Any, **kwargs: Any) -> list[Lazy]:
    """A draw into a tensor that is not contiguous, such as the dropout mask of a transposed one."""
    require(op in _IN_PLACE, Reason.NO_LOWERING)
    defaults = (0.5,) if op is aten.bernoulli_.float and len(args) == 1 else ()
    return [cx.emit(_IN_PLACE[op], *args, *defaults, **kwargs)]
