"""What operators do to the parts of complex numbers. ATen keeps one that has no rule, or whose rule gives None."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import size_hint
from firesteel.graph.nodes import named_arguments, op_name
from firesteel.graph.pairs import formulas
from firesteel.graph.pairs.formulas import Complex, Real, add, divide, multiply
from firesteel.support.fx_nodes import args_of, is_tensor, meta, operand, tensor_of
from firesteel.support.trees import leaves
from firesteel.torch_api.operators import overloads, parameters, written_parameters

aten = torch.ops.aten

MAX_INLINED_PIECES = 3  # of a concatenation that lowering computes in its readers
THIN = 4  # rows and terms of a product that is written out as pointwise arithmetic, as for a quantum gate
TINY = 128  # multiplications in a matrix product that is not worth a call of the library


class Converter(Protocol):
    """What rules need of `convert.py`. They are given nodes of the old graph, and add nodes to the new one."""

    builder: GraphBuilder

    def is_lowered(self, op: object) -> bool: ...
    def plain(self, arguments: Any) -> Any: ...
    def complex(self, value: Any, dtype: torch.dtype) -> Complex: ...
    def in_memory(self, node: Node) -> Complex: ...
    def of_pairs(self, pairs: Node) -> Complex: ...
    def values_of(self, node: Node) -> Node: ...
    def interleaved(self, parts: Complex, like: Tensor) -> Node: ...
    def part_like(self, value: Tensor) -> Tensor: ...
    def pairs_like(self, value: Tensor) -> Tensor: ...


Result: TypeAlias = Complex | Real | None
Rule: TypeAlias = Callable[[Converter, Node], Result]
AnyRule = TypeVar("AnyRule", bound=Callable[..., Result])
RULES: dict[object, Rule] = {}


def converts(*targets: object, **settings: object) -> Callable[[AnyRule], AnyRule]:
    def register(rule: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(targets, functools.partial(rule, **settings)))
        return rule

    return register


def _functional(names: str) -> list[Any]:
    return [op for name in names.split() for op in overloads(name) if not written_parameters(op)]


def is_complex(argument: object) -> bool:
    return is_tensor(argument) and tensor_of(argument).is_complex()


# Operators that move, select, fill or add up elements do the same to each part

_VIEWS = "_conj alias detach diagonal expand permute select slice squeeze t transpose unfold unsqueeze view"
_ON_EACH_PART = """
    _to_copy clone constant_pad_nd copy diagonal_backward diagonal_scatter embedding empty empty_like empty_strided fill
    flip full gather index index_fill index_select masked_fill neg repeat roll scalar_tensor scatter scatter_add
    select_backward slice_backward stack sum tril triu unfold_backward where zeros"""
_VALUES = frozenset("fill_value grad_in grad_output other s self source src tensors value values weight".split())


@converts(*(op for op in _functional(_VIEWS) if op is not aten.view.dtype))
def view(cx: Converter, node: Node) -> Result:
    """It acts on what is in memory. Whether that is conjugated follows from each fake."""
    x, *settings = args_of(node)
    if not is_complex(x):
        return None
    if node.target is aten._conj.default:
        return cx.in_memory(x)
    like = cx.part_like(tensor_of(node))
    add_view = lambda part: cx.builder.add(node.target, (part.node, *cx.plain(settings)), cx.plain(node.kwargs), like)
    return cx.in_memory(x).map(lambda part: Real(cx.builder, add_view(part)))


@converts(*_functional(_ON_EACH_PART))
def on_each_part(cx: Converter, node: Node) -> Result:
    target: Any = node.target
    named = dict(zip([each.name for each in parameters(target)], node.args)) | node.kwargs
    if node.target is aten._to_copy.default and tensor_of(node).dtype == torch.bool:
        return comparison(cx, node, differs=True)
    if not is_complex(node) or not cx.is_lowered(target) or "reduce" in named or named.get("alpha", 1) != 1:
        return None
    dtype, like = tensor_of(node).dtype, cx.part_like(tensor_of(node))
    values = {name: _halves(cx, value, dtype) for name, value in named.items() if name in _VALUES}
    if None in values.values():
        return None
    others = {name: cx.plain(value) for name, value in named.items() if name not in values}
    others |= {"dtype": like.dtype} if others.get("dtype") else {}

    def part(which: int) -> Real:
        given = others | {name: halves[which] for name, halves in values.items()}
        args, kwargs = [given[name] for name in named if name not in node.kwargs], {n: given[n] for n in node.kwargs}
        return Real(cx.builder, cx.builder.add(target, args, kwargs, like))

    return Complex(part(0), part(1))


@converts(*_functional("cat cumsum index_add index_copy index_put select_scatter slice_scatter"))
def on_pairs(cx: Converter, node: Node) -> Result:
    """These are stored piece by piece, so on parts they would take one more pass to interleave."""
    target: Any = node.target
    named, value = named_arguments(node), tensor_of(node)
    tensors = list(leaves([each for name, each in named.items() if name in _VALUES], Node))
    masks = [each for each in leaves(named.get("indices"), Node) if tensor_of(each).itemsize == 1]
    is_padding = op_name(node).endswith("scatter") and tensors[0].target is aten.full.default
    is_inlined = is_padding or masks or (op_name(node) == "cat" and len(tensors) <= MAX_INLINED_PIECES)
    is_plain = all(tensor_of(each).dtype == value.dtype for each in tensors) and named.get("alpha", 1) == 1
    if is_inlined or not (is_plain and is_complex(node) and value.ndim) or named.get("dtype"):
        return on_each_part(cx, node)
    given = {name: map_arg(each, cx.values_of) if name in _VALUES else cx.plain(each) for name, each in named.items()}
    given |= {"dim": named["dim"] % value.ndim} if "dim" in named else {}
    keywords = {each.name: given.pop(each.name) for each in parameters(target) if each.kwarg_only}
    return cx.of_pairs(cx.builder.add(target, tuple(given.values()), keywords, cx.pairs_like(value)))


def _halves(cx: Converter, value: Any, dtype: torch.dtype) -> Any:
    """Return an argument's real half and its imaginary half, each of the argument's own kind."""
    if isinstance(value, (list, tuple)):
        return [list(each) for each in zip(*(_halves(cx, item, dtype) for item in value))]
    if not isinstance(value, Node):
        return value.real, value.imag
    if not is_tensor(value):
        return cx.plain(value), 0
    re, im = cx.complex(value, dtype)
    return re.node, (im if is_complex(value) else re.call(aten.zeros_like.default, re)).node


@converts(aten.view_as_complex.default)
def view_as_complex(cx: Converter, node: Node) -> Result:
    return cx.of_pairs(cx.plain(operand(node)))


@converts(aten.view_as_real.default)
def view_as_real(cx: Converter, node: Node) -> Result:
    return Real(cx.builder, cx.values_of(operand(node)))


def selected_part(cx: Converter, node: Node) -> Real | None:
    """`z.real` and `z.imag` come as a row of `view_as_real(z)`, which they need not wait for."""
    if node.target is not aten.select.int or (pairs := operand(node)).target is not aten.view_as_real.default:
        return None
    _, axis, index = args_of(node)
    is_a_part = axis in (-1, tensor_of(node).ndim) and isinstance(index, int)
    return cx.complex(whole := operand(pairs), tensor_of(whole).dtype)[index] if is_a_part else None


# Pointwise arithmetic


def _common_dtype(node: Node) -> torch.dtype:
    if is_complex(node):
        return tensor_of(node).dtype
    values = [tensor_of(each) if is_tensor(each) else 0j for each in node.args[:2]]
    return torch.result_type(values[0], values[-1])


def _scaled_sum(a: Complex, b: Complex, alpha: Complex) -> Complex:
    """Eager multiplies even by an `alpha` of 1, so an infinite part of `b` makes its other part NaN."""
    return add(a, multiply(alpha, b))


def _difference(a: Complex, b: Complex, alpha: Complex) -> Complex:
    return _scaled_sum(a, b, Complex(-alpha.re, alpha.im.constant(0) - alpha.im))  # a real `alpha` stays real


_FORMULAS: Mapping[str, Callable[..., Complex | Real]] = {
    "add": _scaled_sum,
    "sub": _difference,
    "rsub": lambda a, b, alpha: _difference(b, a, alpha),
    "mul": multiply,
    "div": divide,
    "addcmul": lambda a, b, c, value: add(a, multiply(multiply(value, b), c)),
    "addcdiv": lambda a, b, c, value: add(a, divide(multiply(value, b), c)),
    "_conj_physical": formulas.conjugate,
    "reciprocal": formulas.reciprocal,
    "abs": formulas.magnitude,
    "angle": formulas.angle,
    "sgn": formulas.sign,
    "exp": formulas.exp,
    "sigmoid": lambda z: formulas.reciprocal(add(z.constant(1), formulas.exp(z.map(operator.neg)))),
    "isnan": lambda z: z.re.differs(z.re) | z.im.differs(z.im),
}
_FORMULAS_OF_COMPLEX64: Mapping[str, Callable[..., Complex]] = {
    "log": formulas.log,
    "sqrt": formulas.sqrt,
    "rsqrt": lambda z: formulas.reciprocal(formulas.sqrt(z)),
}
# The exponents for which eager does not go by way of `exp` and `log`.
_POWERS: Mapping[object, Callable[..., Complex]] = {
    0: lambda z: z.constant(1),
    1: lambda z: z,
    2: lambda z: multiply(z, z),
    3: lambda z: multiply(multiply(z, z), z),
    -1: formulas.reciprocal,
    -2: lambda z: formulas.reciprocal(multiply(z, z)),
}
_ROOTS: Mapping[object, Callable[..., Complex]] = {0.5: formulas.sqrt, -0.5: _FORMULAS_OF_COMPLEX64["rsqrt"]}


@converts(*_functional(" ".join([*_FORMULAS, *_FORMULAS_OF_COMPLEX64])))
def pointwise(cx: Converter, node: Node) -> Result:
    named, dtype = named_arguments(node), _common_dtype(node)
    formula = {**_FORMULAS, **(_FORMULAS_OF_COMPLEX64 if dtype == torch.complex64 else {})}.get(op_name(node))
    if formula is None or named.pop("rounding_mode", None):
        return None
    return formula(*(cx.complex(each, dtype) for each in named.values()))


@converts(aten.pow.Tensor_Scalar)
def power(cx: Converter, node: Node) -> Result:
    (base, exponent), dtype = node.args, tensor_of(node).dtype
    formula = {**_POWERS, **(_ROOTS if dtype == torch.complex64 else {})}.get(exponent)
    return formula(cx.complex(base, dtype)) if formula and not isinstance(exponent, complex) else None


@converts(aten.eq.Tensor, aten.eq.Scalar, differs=False)
@converts(aten.ne.Tensor, aten.ne.Scalar, differs=True)
def comparison(cx: Converter, node: Node, *, differs: bool) -> Result:
    a, b = (cx.complex(each, _common_dtype(node)) for each in (*args_of(node), 0)[:2])
    return a.re.differs(b.re) | a.im.differs(b.im) if differs else a.re.equals(b.re) & a.im.equals(b.im)


@converts(aten.complex.default, formula=Complex)
@converts(aten.polar.default, formula=formulas.polar)
def from_two_reals(cx: Converter, node: Node, *, formula: Callable[[Real, Real], Complex]) -> Result:
    return None if _mixes_dtypes(node) else formula(*(Real(cx.builder, each) for each in cx.plain(node.args)))


# Reductions and draws


@converts(aten.mean.default, aten.mean.dim)
def mean(cx: Converter, node: Node) -> Result:
    x, result = operand(node), tensor_of(node)
    if not is_complex(node):
        return None
    named = named_arguments(node)
    total = lambda part: part.call(aten.sum.dim_IntList, part, named.get("dim"), named.get("keepdim", False))
    count = cx.builder.scalar(tensor_of(x).numel() // result.numel())
    return divide(cx.complex(x, result.dtype).map(total), cx.complex(count, result.dtype))


@converts(aten.linalg_vector_norm.default)
def norm(cx: Converter, node: Node) -> Result:
    x, *settings = args_of(node)
    if node.kwargs.get("dtype"):
        return None
    sizes = formulas.magnitude(cx.complex(x, tensor_of(x).dtype))
    return sizes.call(node.target, sizes, *cx.plain(settings))


@converts(*_functional("rand rand_like"), op=aten.uniform.default, second=1.0)
@converts(*_functional("randn randn_like"), op=aten.normal_functional.default, second=1 / math.sqrt(2))
def draw(cx: Converter, node: Node, *, op: Any, second: float) -> Result:
    """Eager fills the pairs as one real tensor."""
    if not is_complex(node) or not tensor_of(node).is_contiguous():
        return None
    like = cx.pairs_like(tensor_of(node))
    empty = cx.builder.call(aten.empty.memory_format, like.shape, dtype=like.dtype, device=like.device)
    drawn = cx.builder.add(op, (empty, 0.0, second), {"generator": cx.plain(node.kwargs.get("generator"))}, like)
    meta(drawn)["effect"] = True
    return cx.of_pairs(drawn)


# Products


@converts(aten.dot.default, aten.vdot.default, aten.mv.default)
def dot(cx: Converter, node: Node) -> Result:
    if _mixes_dtypes(node):
        return None
    a, b = (cx.complex(each, tensor_of(node).dtype) for each in node.args)
    a = formulas.conjugate(a) if node.target is aten.vdot.default else a
    return multiply(a, b).map(lambda part: part.call(aten.sum.dim_IntList, part, [-1]))


@converts(aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
def matmul(cx: Converter, node: Node) -> Result:
    """One real GEMM: the two parts of the left operand, one above the other, times the pairs of the right one.

    The library's complex GEMM is faster, unless ATen would first copy the matrices of a batch one by one.
    """
    if _mixes_dtypes(node):
        return None
    *bias, left, right = args_of(node)
    dtype, builder = tensor_of(node).dtype, cx.builder
    *batch, rows, depth = tensor_of(left).shape
    columns = tensor_of(right).shape[-1]
    is_tiny = math.prod(map(size_hint, (rows, depth, columns))) <= TINY
    has_gaps = any(1 not in map(size_hint, tensor_of(each).stride()[-2:]) for each in (left, right))
    is_thin = type(depth) is int and depth <= THIN and size_hint(rows) <= THIN < size_hint(columns)
    if any(each != 1 for each in node.kwargs.values()) or not (is_thin or is_tiny or (batch and has_gaps)):
        return None
    a, b = cx.complex(left, dtype), cx.complex(right, dtype)
    added = [cx.complex(each, dtype) for each in bias]
    if is_thin:
        return functools.reduce(add, [*(multiply(_line(a, -1, at), _line(b, -2, at)) for at in range(depth)), *added])
    stacked = builder.call(aten.cat.default, [a.re.node, a.im.node], -2)
    pairs = builder.reshape(cx.interleaved(b, tensor_of(right)), [*batch, depth, 2 * columns])
    product = builder.call(aten.bmm.default if batch else aten.mm.default, stacked, pairs)
    both = builder.call(aten.view.default, product, [*batch, 2, rows, columns, 2])
    upper, lower = (cx.of_pairs(builder.call(aten.select.int, both, len(batch), half)) for half in (0, 1))
    result = Complex(upper.re - lower.im, upper.im + lower.re)
    return functools.reduce(add, added, result)


def _mixes_dtypes(node: Node) -> bool:
    """ATen raises for such a call of an operator that does not promote, where its fake kernel may not."""
    return len({tensor_of(each).dtype for each in args_of(node)}) > 1


def _line(z: Complex, axis: int, at: int) -> Complex:
    return z.map(lambda part: part.call(aten.slice.Tensor, part, axis, at, at + 1))
