"""Finds the integer and boolean tensors that are simple functions of their own indices, as attention masks are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx
from torch.fx import Node

from firesteel.graph.geometry import equal
from firesteel.graph.nodes import arguments, op_name
from firesteel.support.fx_nodes import is_tensor, value_of
from firesteel.torch_api.symbolic import statically_known_true

Size: TypeAlias = Any  # an int or a SymInt
_TOO_LARGE = 1 << 31  # nothing smaller wraps in int64, whatever few steps are taken with it


class Line(NamedTuple):
    """`offset + sum(slope * index)`, with the slopes counted from the last axis, as broadcasting does."""

    offset: Size
    slopes: tuple[int, ...] = ()

    def slope(self, axis: int) -> int:
        return self.slopes[-1 - axis] if -axis <= len(self.slopes) else 0

    def plus(self, other: Line, times: int = 1) -> Line:
        axes = range(-1, -1 - max(len(self.slopes), len(other.slopes)), -1)
        return Line(self.offset + times * other.offset, tuple(self.slope(a) + times * other.slope(a) for a in axes))

    def extreme(self, sizes: Sequence[Size], pick: Callable[[int, int], int]) -> Size:
        return self.offset + sum(pick(slope, 0) * (size - 1) for slope, size in zip(self.slopes, reversed(sizes)))


class Half(NamedTuple):
    """True where the line is not negative."""

    line: Line

    def opposite(self) -> Half:
        return Half(Line(-1).plus(self.line, -1))

    def is_causal(self) -> bool:
        """Whether row i holds the columns up to i."""
        slopes = self.line.slopes
        return equal(self.line.offset, 0) and slopes[:2] == (-1, 1) and not any(slopes[2:])


Form: TypeAlias = Line | Half | bool | None


class Positions:
    """What is known of each node. A 0-or-1 float is known as the bool that it stands for."""

    def __init__(self, graph: fx.Graph) -> None:
        self.forms: dict[Node, Form] = {}
        self.safe_lookups: list[Node] = []  # whose indices are sure to be in range
        for node in graph.nodes:
            if (rule := _RULES.get(op_name(node))) and is_tensor(node) and (form := rule(self, node)) is not None:
                self.forms[node] = _settled(form, value_of(node))

    def of(self, operand: Any) -> Form:
        value = value_of(operand) if isinstance(operand, Node) else operand
        if isinstance(value, torch.SymInt) or (type(value) is int and abs(value) < _TOO_LARGE):
            return Line(value)
        return self.forms.get(operand) if isinstance(operand, Node) else None

    def line(self, operand: Any) -> Line | None:
        form = self.of(operand)
        return form if isinstance(form, Line) else None

    def truth(self, operand: Any) -> Half | bool | None:
        form = self.of(operand)
        return None if isinstance(form, Line) else form


def _settled(form: Line | Half | bool, tensor: torch.Tensor) -> Form:
    if isinstance(form, bool):
        return form
    line, sizes = form.line if isinstance(form, Half) else form, tensor.shape
    line = Line(line.offset, tuple(0 if equal(size, 1) else slope for slope, size in zip(line.slopes, reversed(sizes))))
    if isinstance(form, Line):
        return line if tensor.dtype is torch.int64 and all(abs(slope) < _TOO_LARGE for slope in line.slopes) else None
    if statically_known_true(line.extreme(sizes, min) >= 0):
        return True
    return False if statically_known_true(line.extreme(sizes, max) < 0) else Half(line)


def _negated(form: Half | bool | None) -> Half | bool | None:
    return None if form is None else form.opposite() if isinstance(form, Half) else not form


def _moved(form: Form, move: Callable[[Line], Line | None]) -> Form:
    if form is None or isinstance(form, bool):
        return form
    line = move(form.line if isinstance(form, Half) else form)
    return Half(line) if isinstance(form, Half) and line is not None else line


def _axis(node: Node, axis: int) -> int:
    return axis if axis < 0 else axis - int(value_of(node).ndim)


def _count(known: Positions, node: Node) -> Form:
    named = arguments(node)
    start, step = known.line(named.get("start", 0)), named.get("step", 1)
    return Line(start.offset, (step,)) if start and type(step) is int else None


def _fill(known: Positions, node: Node) -> Form:
    fill = {"ones": 1, "zeros": 0}.get(op_name(node), node.args[-1])
    if value_of(node).dtype is torch.int64:
        return known.line(fill)
    return bool(fill) if isinstance(fill, (int, float)) and fill in (0, 1) else None


def _sum(known: Positions, node: Node) -> Form:
    left, right, alpha = known.line(node.args[0]), known.line(node.args[1]), arguments(node)["alpha"]
    return (
        left.plus(right, alpha if op_name(node) == "add" else -alpha) if left and right and type(alpha) is int else None
    )


def _comparison(known: Positions, node: Node) -> Form:
    left, right, kind = known.line(node.args[0]), known.line(node.args[1]), op_name(node)
    if left is None or right is None:
        flag, other = known.truth(node.args[0]), node.args[1]
        if kind in ("eq", "ne") and isinstance(other, (int, float)) and other in (0, 1):
            return flag if (kind == "eq") == (other == 1) else _negated(flag)
        return None
    excess = right.plus(left, -1) if kind in ("le", "lt") else left.plus(right, -1)
    if kind in ("eq", "ne"):
        return (kind == "eq") if equal(excess.offset, 0) and not any(excess.slopes) else None
    return Half(excess.plus(Line(-1)) if kind in ("lt", "gt") else excess)


def _both(known: Positions, node: Node) -> Form:
    left, right = map(known.truth, node.args)
    return right if left is True else left if right is True else None


def _not(known: Positions, node: Node) -> Form:
    return _negated(known.truth(node.args[0])) if value_of(node).dtype is torch.bool else None


def _triangle(known: Positions, node: Node) -> Form:
    diagonal = known.line(arguments(node)["diagonal"])
    if known.of(node.args[0]) is not True or diagonal is None or value_of(node).dtype is torch.int64:
        return None
    return Half(Line(diagonal.offset, (-1, 1)) if op_name(node) == "tril" else Line(-diagonal.offset, (1, -1)))


def _same(known: Positions, node: Node) -> Form:
    form = known.of(node.args[0])
    return None if not isinstance(form, Line) and value_of(node).dtype is torch.int64 else form


def _reshaped(known: Positions, node: Node) -> Form:
    """Only where axes of size 1 come and go."""

    def long_axes(each: Node) -> list[tuple[int, Size]]:
        return [(-1 - at, size) for at, size in enumerate(reversed(value_of(each).shape)) if not equal(size, 1)]

    def move(line: Line) -> Line | None:
        old, new = long_axes(node.args[0]), long_axes(node)
        if len(old) != len(new) or not all(equal(a[1], b[1]) for a, b in zip(old, new)):
            return None
        slopes = {axis: line.slope(was) for (was, _), (axis, _) in zip(old, new)}
        return Line(line.offset, tuple(slopes.get(-1 - at, 0) for at in range(value_of(node).ndim)))

    return _moved(known.of(node.args[0]), move) if value_of(node).dtype is value_of(node.args[0]).dtype else None


def _sliced(known: Positions, node: Node) -> Form:
    named = arguments(node)
    start, axis = known.line(named["start"] or 0), _axis(node, named["dim"])
    if start is None or named["step"] != 1 or not statically_known_true(start.offset >= 0):
        return None
    return _moved(known.of(node.args[0]), lambda line: line.plus(Line(start.offset * line.slope(axis))))


def _joined(known: Positions, node: Node) -> Form:
    """A line with one more element ahead of it, as `diff(prepend=)` makes, if that element lies on the line."""
    pieces, axis = node.args[0], _axis(node, arguments(node)["dim"])
    if len(pieces) != 2 or any(value_of(each).ndim != value_of(node).ndim for each in pieces):
        return None
    first, rest = map(known.line, pieces)
    if first is None or rest is None or not equal(value_of(pieces[0]).shape[axis], 1):
        return None
    line = rest.plus(Line(-rest.slope(axis)))
    gap = line.plus(first, -1)
    return line if equal(gap.offset, 0) and not any(s for at, s in enumerate(gap.slopes) if -1 - at != axis) else None


def _running_count(known: Positions, node: Node) -> Form:
    return Line(0) if known.of(node.args[0]) is False else None


def _looked_up(known: Positions, node: Node) -> Form:
    table, indices, sizes = value_of(node.args[0]), [known.line(each) for each in node.args[1]], value_of(node).shape
    lines = [line for line in indices if line is not None]
    if len(lines) != len(indices) or len(lines) != table.ndim:
        return None
    for line, size in zip(lines, table.shape):
        if not (statically_known_true(line.extreme(sizes, min) >= 0) and _is_below(line.extreme(sizes, max), size)):
            return None
    known.safe_lookups.append(node)

    def move(source: Line) -> Line:
        result = Line(source.offset)
        for slope, line in zip(source.slopes, reversed(lines)):
            result = result.plus(line, slope)
        return result

    return _moved(known.of(node.args[0]), move)


def _is_below(value: Size, limit: Size) -> bool:
    return bool(statically_known_true(value < limit))


_RULES: dict[str, Callable[[Positions, Node], Form]] = {
    operator: rule
    for names, rule in {
        "arange": _count,
        "full ones zeros scalar_tensor": _fill,
        "add sub": _sum,
        "eq ne lt le gt ge": _comparison,
        "bitwise_and logical_and": _both,
        "bitwise_not logical_not": _not,
        "tril triu": _triangle,
        "expand clone alias detach _to_copy": _same,
        "view unsqueeze squeeze": _reshaped,
        "slice": _sliced,
        "cat": _joined,
        "cumsum": _running_count,
        "index": _looked_up,
    }.items()
    for operator in names.split()
}
