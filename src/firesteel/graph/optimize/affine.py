"""Affine analysis: finds the integer and boolean tensors that are simple functions of their indices, as masks are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import fx
from torch.fx import Node

from firesteel.graph.geometry import Size, equal
from firesteel.graph.nodes import named_arguments, op_name
from firesteel.support.fx_nodes import args_of, is_tensor, operand, tensor_of, value_of
from firesteel.torch_api.symbolic import statically_known_true

_TOO_LARGE = 1 << 31  # nothing smaller wraps in int64, whatever few steps are taken with it


class AffineForm(NamedTuple):
    """`offset + sum(slope * index)`, with the slopes counted from the last axis, as broadcasting does."""

    offset: Size
    slopes: tuple[int, ...] = ()

    def slope(self, axis: int) -> int:
        return self.slopes[-1 - axis] if -axis <= len(self.slopes) else 0

    def plus(self, other: AffineForm, times: int = 1) -> AffineForm:
        axes = range(-1, -1 - max(len(self.slopes), len(other.slopes)), -1)
        slopes = tuple(self.slope(axis) + times * other.slope(axis) for axis in axes)
        return AffineForm(self.offset + times * other.offset, slopes)

    def extreme(self, sizes: Sequence[Size], pick: Callable[[int, int], int]) -> Size:
        """Return the least or the greatest value over a tensor of these sizes, as `pick` is `min` or `max`."""
        return self.offset + sum(pick(slope, 0) * (size - 1) for slope, size in zip(self.slopes, reversed(sizes)))


class HalfSpace(NamedTuple):
    """The booleans `affine >= 0`."""

    affine: AffineForm

    def opposite(self) -> HalfSpace:
        return HalfSpace(AffineForm(-1).plus(self.affine, -1))


Fact: TypeAlias = AffineForm | HalfSpace | bool | None  # a bool holds for all elements, and None is unknown


class AffineAnalysis:
    """Holds what is known of each node. A 0-or-1 float is known as the bool that it stands for."""

    def __init__(self, graph: fx.Graph) -> None:
        self.facts: dict[Node, Fact] = {}
        self.in_range_lookups: list[Node] = []  # whose indices are sure to be in range
        for node in graph.nodes:
            if (rule := _RULES.get(op_name(node))) and is_tensor(node) and (fact := rule(self, node)) is not None:
                self.facts[node] = _simplified(fact, value_of(node))

    def of(self, argument: object) -> Fact:
        value = value_of(argument) if isinstance(argument, Node) else argument
        if isinstance(value, torch.SymInt) or (type(value) is int and abs(value) < _TOO_LARGE):
            return AffineForm(value)
        return self.facts.get(argument) if isinstance(argument, Node) else None

    def affine(self, argument: object) -> AffineForm | None:
        fact = self.of(argument)
        return fact if isinstance(fact, AffineForm) else None

    def truth(self, argument: object) -> HalfSpace | bool | None:
        fact = self.of(argument)
        return None if isinstance(fact, AffineForm) else fact

    def is_causal(self, mask: object, *, inverted: bool = False) -> bool:
        """Tell whether row i of a boolean mask, or of its negation, holds the columns up to i."""
        if not isinstance(fact := self.of(mask), HalfSpace):
            return False
        offset, slopes = (fact.opposite() if inverted else fact).affine
        return equal(offset, 0) and slopes[:2] == (-1, 1) and not any(slopes[2:])


def _simplified(fact: AffineForm | HalfSpace | bool, tensor: torch.Tensor) -> Fact:
    if isinstance(fact, bool):
        return fact
    sizes = tensor.shape
    offset, slopes = fact.affine if isinstance(fact, HalfSpace) else fact
    affine = AffineForm(offset, tuple(0 if equal(size, 1) else slope for slope, size in zip(slopes, reversed(sizes))))
    if isinstance(fact, AffineForm):
        is_small = all(abs(slope) < _TOO_LARGE for slope in affine.slopes)
        return affine if tensor.dtype is torch.int64 and is_small else None
    if statically_known_true(affine.extreme(sizes, min) >= 0):
        return True
    return False if statically_known_true(affine.extreme(sizes, max) < 0) else HalfSpace(affine)


def _negated(fact: HalfSpace | bool | None) -> HalfSpace | bool | None:
    return None if fact is None else fact.opposite() if isinstance(fact, HalfSpace) else not fact


def _mapped(fact: Fact, transform: Callable[[AffineForm], AffineForm | None]) -> Fact:
    if fact is None or isinstance(fact, bool):
        return fact
    affine = transform(fact.affine if isinstance(fact, HalfSpace) else fact)
    return HalfSpace(affine) if isinstance(fact, HalfSpace) and affine is not None else affine


def _axis(node: Node, axis: int) -> int:
    return axis if axis < 0 else axis - tensor_of(node).ndim


def _arange(known: AffineAnalysis, node: Node) -> Fact:
    named = named_arguments(node)
    start = known.affine(named.get("start", 0))
    step = named.get("step", 1)
    return AffineForm(start.offset, (step,)) if start and type(step) is int else None


def _fill(known: AffineAnalysis, node: Node) -> Fact:
    fill = {"ones": 1, "zeros": 0}.get(op_name(node), node.args[-1])
    if tensor_of(node).dtype is torch.int64:
        return known.affine(fill)
    return bool(fill) if isinstance(fill, (int, float)) and fill in (0, 1) else None


def _sum(known: AffineAnalysis, node: Node) -> Fact:
    left, right = map(known.affine, node.args[:2])
    alpha = named_arguments(node)["alpha"]
    if left is None or right is None or type(alpha) is not int:
        return None
    return left.plus(right, alpha if op_name(node) == "add" else -alpha)


def _comparison(known: AffineAnalysis, node: Node) -> Fact:
    left, right = map(known.affine, node.args[:2])
    kind = op_name(node)
    if left is None or right is None:
        flag = known.truth(node.args[0])
        other = node.args[1]
        if kind in ("eq", "ne") and isinstance(other, (int, float)) and other in (0, 1):
            return flag if (kind == "eq") == (other == 1) else _negated(flag)
        return None
    excess = right.plus(left, -1) if kind in ("le", "lt") else left.plus(right, -1)
    if kind in ("eq", "ne"):
        return (kind == "eq") if equal(excess.offset, 0) and not any(excess.slopes) else None
    return HalfSpace(excess.plus(AffineForm(-1)) if kind in ("lt", "gt") else excess)


def _and(known: AffineAnalysis, node: Node) -> Fact:
    left, right = map(known.truth, node.args)
    return right if left is True else left if right is True else None


def _not(known: AffineAnalysis, node: Node) -> Fact:
    return _negated(known.truth(node.args[0])) if tensor_of(node).dtype is torch.bool else None


def _triangle(known: AffineAnalysis, node: Node) -> Fact:
    diagonal = known.affine(named_arguments(node)["diagonal"])
    if known.of(node.args[0]) is not True or diagonal is None or tensor_of(node).dtype is torch.int64:
        return None
    sign = 1 if op_name(node) == "tril" else -1
    return HalfSpace(AffineForm(sign * diagonal.offset, (-sign, sign)))


def _unchanged(known: AffineAnalysis, node: Node) -> Fact:
    fact = known.of(node.args[0])
    return None if not isinstance(fact, AffineForm) and tensor_of(node).dtype is torch.int64 else fact


def _reshape(known: AffineAnalysis, node: Node) -> Fact:
    """Follow a reshape in which only axes of size 1 come and go."""

    def long_axes(each: Node) -> list[tuple[int, Size]]:
        return [(-1 - at, size) for at, size in enumerate(reversed(tensor_of(each).shape)) if not equal(size, 1)]

    def transform(affine: AffineForm) -> AffineForm | None:
        old, new = long_axes(operand(node)), long_axes(node)
        if len(old) != len(new) or not all(equal(a[1], b[1]) for a, b in zip(old, new)):
            return None
        slopes = {axis: affine.slope(was) for (was, _), (axis, _) in zip(old, new)}
        return AffineForm(affine.offset, tuple(slopes.get(-1 - at, 0) for at in range(tensor_of(node).ndim)))

    is_bitcast = tensor_of(node).dtype is not tensor_of(operand(node)).dtype
    return None if is_bitcast else _mapped(known.of(node.args[0]), transform)


def _slice(known: AffineAnalysis, node: Node) -> Fact:
    named = named_arguments(node)
    start = known.affine(named["start"] or 0)
    axis = _axis(node, named["dim"])
    if start is None or named["step"] != 1 or not statically_known_true(start.offset >= 0):
        return None
    return _mapped(known.of(node.args[0]), lambda affine: affine.plus(AffineForm(start.offset * affine.slope(axis))))


def _cat(known: AffineAnalysis, node: Node) -> Fact:
    """Follow one element that is put ahead of an affine tensor, as by `diff(prepend=)`, if it fits the same form."""
    pieces = args_of(node)[0]
    axis = _axis(node, named_arguments(node)["dim"])
    if len(pieces) != 2 or any(tensor_of(each).ndim != tensor_of(node).ndim for each in pieces):
        return None
    first, rest = map(known.affine, pieces)
    if first is None or rest is None or not equal(tensor_of(pieces[0]).shape[axis], 1):
        return None
    affine = rest.plus(AffineForm(-rest.slope(axis)))
    gap = affine.plus(first, -1)
    return affine if equal(gap.offset, 0) and not any(s for at, s in enumerate(gap.slopes) if -1 - at != axis) else None


def _index(known: AffineAnalysis, node: Node) -> Fact:
    table = tensor_of(operand(node))
    sizes = tensor_of(node).shape
    indices = [known.affine(each) for each in args_of(node)[1]]
    affines = [affine for affine in indices if affine is not None]
    if len(affines) != len(indices) or len(affines) != table.ndim:
        return None
    for affine, size in zip(affines, table.shape):
        lowest, highest = affine.extreme(sizes, min), affine.extreme(sizes, max)
        if not (statically_known_true(lowest >= 0) and statically_known_true(highest < size)):
            return None
    known.in_range_lookups.append(node)

    def transform(source: AffineForm) -> AffineForm:
        result = AffineForm(source.offset)
        for slope, affine in zip(source.slopes, reversed(affines)):
            result = result.plus(affine, slope)
        return result

    return _mapped(known.of(node.args[0]), transform)


_RULES: dict[str, Callable[[AffineAnalysis, Node], Fact]] = {
    name: rule
    for names, rule in {
        "arange": _arange,
        "full ones zeros scalar_tensor": _fill,
        "add sub": _sum,
        "eq ne lt le gt ge": _comparison,
        "bitwise_and logical_and": _and,
        "bitwise_not logical_not": _not,
        "tril triu": _triangle,
        "expand clone alias detach _to_copy": _unchanged,
        "view unsqueeze squeeze": _reshape,
        "slice": _slice,
        "cat": _cat,
        "cumsum": lambda known, node: AffineForm(0) if known.of(node.args[0]) is False else None,
        "index": _index,
    }.items()
    for name in names.split()
}
