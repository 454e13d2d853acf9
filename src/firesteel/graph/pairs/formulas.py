"""Complex arithmetic on the nodes of real tensors.

Each formula has eager's infinities, NaNs and signed zeros. For products and quotients those come from the order of
ATen's operations, and for `exp`, `log` and `sqrt` from Annex G of the C standard.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.support.fx_nodes import tensor_of
from firesteel.support.trees import map_leaves

aten = torch.ops.aten


def _method(op: Any) -> Callable[..., Real]:
    return lambda x, *others: x.call(op, x, *others)


@dataclass(frozen=True, eq=False)
class Real:
    """A node with Python's operators. A bool tensor is one too."""

    builder: GraphBuilder
    node: Node

    @property
    def dtype(self) -> torch.dtype:
        return tensor_of(self.node).dtype

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Real:
        nodes = map_leaves(lambda each: each.node, args, Real)
        return Real(self.builder, self.builder.call(op, *nodes, **kwargs))

    def to(self, dtype: torch.dtype) -> Real:
        return self if dtype == self.dtype else self.call(aten._to_copy.default, self, dtype=dtype)

    def constant(self, number: float) -> Real:
        return self.call(aten.scalar_tensor.default, number, dtype=self.dtype, device=tensor_of(self.node).device)

    def where(self, a: Real, b: Real) -> Real:
        return self.call(aten.where.self, self, a, b)

    __add__, __sub__, __mul__, __truediv__ = map(
        _method, (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
    )
    __neg__, __abs__, reciprocal = map(_method, (aten.neg.default, aten.abs.default, aten.reciprocal.default))
    __and__, __or__ = map(_method, (aten.bitwise_and.Tensor, aten.bitwise_or.Tensor))
    at_least, equals, differs = map(_method, (aten.ge.Tensor, aten.eq.Tensor, aten.ne.Tensor))
    __gt__, __lt__, is_ = map(_method, (aten.gt.Scalar, aten.lt.Scalar, aten.eq.Scalar))
    exp, log, sqrt, cos, sin = (_method(getattr(aten, name).default) for name in ("exp", "log", "sqrt", "cos", "sin"))
    hypot, atan2, copysign = map(_method, (aten.hypot.default, aten.atan2.default, aten.copysign.Tensor))


class Complex(NamedTuple):
    re: Real
    im: Real

    def map(self, function: Callable[[Real], Real]) -> Complex:
        return Complex(function(self.re), function(self.im))

    def constant(self, number: complex) -> Complex:
        return Complex(self.re.constant(number.real), self.re.constant(number.imag))


def conjugate(z: Complex) -> Complex:
    return Complex(z.re, -z.im)


def add(a: Complex, b: Complex) -> Complex:
    return Complex(a.re + b.re, a.im + b.im)


def multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def divide(a: Complex, b: Complex) -> Complex:
    """Smith's algorithm, which scales by the divisor's larger part so that no square overflows."""
    is_flat = abs(b.re).at_least(abs(b.im))
    large, small = is_flat.where(b.re, b.im), is_flat.where(b.im, b.re)
    ratio = small / large
    is_zero = is_flat & large.is_(0)
    scale = is_zero.where(abs(large), large + small * ratio).reciprocal()
    re, im = a.re * ratio, a.im * ratio
    turned = Complex(is_flat.where(a.re + im, re + a.im), is_flat.where(a.im - re, im - a.re))
    return Complex(is_zero.where(a.re, turned.re) * scale, is_zero.where(a.im, turned.im) * scale)


def reciprocal(z: Complex) -> Complex:
    return divide(z.constant(1), z)


def magnitude(z: Complex) -> Real:
    return z.re.hypot(z.im)


def angle(z: Complex) -> Real:
    return z.im.atan2(z.re)


def sign(z: Complex) -> Complex:
    size = magnitude(z)
    return z.map(lambda part: size.is_(0).where(size, part / size))


def polar(size: Real, phase: Real) -> Complex:
    return Complex(size * phase.cos(), size * phase.sin())


def exp(z: Complex) -> Complex:
    """Where `exp(x)` would overflow and its product with a sine might not, it is applied as four equal factors."""
    x, y = z
    is_large = x > math.floor(math.log(torch.finfo(x.dtype).max))
    first = is_large.where(x * 0.25, x).exp()
    rest = is_large.where(first, x.constant(1))
    re, im = polar(first, y).map(lambda part: part * rest * rest * rest)
    # An infinite real part decides the size, even if the phase is lost.
    is_lost = abs(x).is_(math.inf) & (y - y).differs(y - y)
    im = (is_lost & (x < 0)).where(first.copysign(y), im)
    return Complex(is_lost.where(first, re), y.is_(0).where(y, im))


# For complex64 alone. Its squares neither overflow nor lose a digit in float64, so these need no scaling.


def _has_infinity(z: Complex) -> Real:
    return abs(z.re).is_(math.inf) | abs(z.im).is_(math.inf)


def _squared_magnitude(z: Complex) -> Real:
    x, y = z.map(lambda part: part.to(torch.float64))
    return _has_infinity(z).where(x.constant(math.inf), x * x + y * y)


def log(z: Complex) -> Complex:
    return Complex((_squared_magnitude(z).log() * 0.5).to(z.re.dtype), angle(z))


def sqrt(z: Complex) -> Complex:
    """The larger part comes from a sum that cannot cancel, and the smaller from their product, which is `y / 2`."""
    x, y = z
    wide = ((_squared_magnitude(z).sqrt() + abs(x).to(torch.float64)) * 0.5).sqrt()
    large = wide.to(x.dtype)
    small = large.is_(0).where(large, (abs(y).to(torch.float64) / (wide * 2)).to(x.dtype))
    is_left, is_vertical = x < 0, abs(y).is_(math.inf)
    re, im = (is_vertical.where(abs(y), is_left.where(*each)) for each in ((small, large), (large, small)))
    return Complex(re, im.copysign(y))
