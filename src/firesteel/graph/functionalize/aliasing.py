"""Tracks which tensors share memory, and turns each write into a new value for all of them.

A storage has one root tensor, and each view is a step from its parent. A write to a view is folded,
step by step, into a new value of the root. The other views are then taken afresh when they are next read.
A write to a part of an input is not folded. It stays one node, so that the target can store just those elements.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import dense_order, disjoint, equal, repeats_elements
from firesteel.graph.nodes import UnsupportedError
from firesteel.runtime.ops.partial_writes import updated
from firesteel.support.fx_nodes import value_of
from firesteel.support.interrupts import synchronous

aten = torch.ops.aten
SAME_ELEMENTS = (aten.detach.default, aten.alias.default)


class Step(NamedTuple):
    op: Any
    args: tuple[Any, ...]  # after the tensor


@dataclass(eq=False)
class Storage:
    input: int | None = None  # the position of the graph input that owns it
    writes: list[Tensor] = field(default_factory=list)  # the geometry of each so far
    is_overwritten: bool = False  # one write has covered all of it
    has_views: bool = False
    inference: bool = field(default_factory=torch.is_inference_mode_enabled)


@dataclass(eq=False)
class Alias:
    """One way of looking at a storage."""

    storage: Storage
    geometry: Tensor
    node: Node  # its value after the first `seen` writes
    seen: int = 0
    parent: Alias | None = None
    step: Step | None = None

    def lineage(self) -> Iterator[Alias]:
        """This alias, its parent, and so on up to the root."""
        alias: Alias | None = self
        while alias is not None:
            yield alias
            alias = alias.parent

    @property
    def root(self) -> Alias:
        *_, root = self.lineage()
        return root


def holds_callers_values(storage: Storage) -> bool:
    """Whether it is an input's, and may still have elements that the graph must leave alone."""
    return storage.input is not None and not storage.is_overwritten


def _covers(view: Tensor, whole: Tensor) -> bool:
    return equal(view.numel() * view.itemsize, whole.numel() * whole.itemsize)


def may_overlap(a: Alias, b: Alias) -> bool:
    if a.storage is not b.storage or disjoint(a.geometry, b.geometry):
        return False
    # Addresses are hard to compare where strides are symbolic, but the pieces of one split are plainly apart.
    cuts = [[each for each in alias.lineage() if each.step and each.step.op is aten.slice.Tensor] for alias in (a, b)]
    return not any(_precedes(*pair) or _precedes(*pair[::-1]) for pair in itertools.product(*cuts))


def _precedes(a: Alias, b: Alias) -> bool:
    """Whether one slice of a tensor ends where another starts."""
    assert a.step and b.step and a.parent
    if a.parent is not b.parent or len(a.step.args) < 3 or len(b.step.args) < 3 or repeats_elements(a.parent.geometry):
        return False
    (axis, _, end, *_), (other_axis, start, *_) = a.step.args, b.step.args
    return axis == other_axis and end is not None and start is not None and equal(end, start)


class Memory:
    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.touched: set[Storage] = set()  # those read since this was last cleared
        self.input_writes = 0
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}

    def __getitem__(self, tensor: Tensor) -> Alias:
        try:
            return self._aliases[id(tensor)][1]
        except synchronous(KeyError):
            raise UnsupportedError("a tensor reaches an operator from outside the graph") from None

    def __setitem__(self, tensor: Tensor, alias: Alias) -> None:
        self._aliases[id(tensor)] = tensor, alias

    def storages(self) -> set[Storage]:
        return {alias.storage for _, alias in self._aliases.values()}

    def tensor(self, alias: Alias) -> Tensor:
        """A fake for the traced code to hold. It is not the node's own, which must never change."""
        tensor = self.builder.fakes.alias(alias.geometry)
        self[tensor] = alias
        return tensor

    def fresh(self, node: Node, position: int | None = None) -> Tensor:
        return self.tensor(Alias(Storage(position), value_of(node), node))

    def view(self, parent: Alias, op: Any, *args: Any) -> Alias:
        step = Step(op, args)
        node = self._take(step, self.read(parent))
        parent.storage.has_views = True
        geometry = parent.geometry if op in SAME_ELEMENTS else value_of(node)
        return Alias(parent.storage, geometry, node, len(parent.storage.writes), parent, step)

    def read(self, alias: Alias) -> Node:
        """The alias's present value."""
        writes = alias.storage.writes
        self.touched.add(alias.storage)
        if alias.seen < len(writes):
            assert alias.parent is not None and alias.step is not None  # a root is never out of date
            if not all(disjoint(alias.geometry, written) for written in writes[alias.seen :]):
                alias.node = self._take(alias.step, self.read(alias.parent))
            alias.seen = len(writes)
        return alias.node

    def write(self, target: Alias, value: Node) -> None:
        if repeats_elements(target.geometry):
            raise UnsupportedError("a write to a tensor whose elements overlap")
        value = self.builder.cast(value, target.geometry)
        if _covers(target.geometry, target.root.geometry):
            target.storage.is_overwritten = True
        if holds_callers_values(target.storage):
            return self.update(target, aten.copy_.default, value)
        for alias in target.lineage():
            if alias.parent is None or alias.step is None:
                self.note_write(target, self.builder.fit(value, alias.geometry))
            elif fold := _FOLDS.get(alias.step.op):
                value = fold(self.builder, self.read(alias.parent), value, *alias.step.args)
            else:
                raise UnsupportedError(f"a write through {alias.step.op}")

    def update(self, target: Alias, op: Any, /, *args: Any, **kwargs: Any) -> None:
        """Write a part of an input with an in-place operator, whose other arguments hold nodes."""
        if any(repeats_elements(alias.geometry) for alias in (target, target.root)):
            raise UnsupportedError("a write to a tensor whose elements overlap")
        steps = [alias.step for alias in target.lineage() if alias.step and alias.step.op not in SAME_ELEMENTS]
        whole = region = self.read(target.root)
        for step in reversed(steps):
            region = self._take(step, region)
        operands = whole, region, [tuple(step) for step in reversed(steps)], op, *args
        self.note_write(target, self.builder.add(updated, operands, kwargs, self.builder.fakes.like(value_of(whole))))

    def note_write(self, target: Alias, whole: Node) -> None:
        """`whole` is the new value of the root."""
        root = target.root
        root.storage.writes.append(target.geometry)
        self.input_writes += root.storage.input is not None
        root.node, root.seen = whole, len(root.storage.writes)

    def _take(self, step: Step, parent: Node) -> Node:
        return parent if step.op in SAME_ELEMENTS else self.builder.call(step.op, parent, *step.args)


# For each view: the parent's new value, given its old one, the view's new value and the view's arguments.
Fold = Callable[..., Node]


def _reshaped(builder: GraphBuilder, parent: Node, value: Node, *sizes: Any) -> Node:
    return builder.reshape(value, value_of(parent).shape)


def _unexpanded(builder: GraphBuilder, parent: Node, value: Node, *_: Any) -> Node:
    if repeats_elements(builder.fakes.run(aten.expand.default, (value_of(parent), value_of(value).shape), {})):
        raise UnsupportedError("a write through expand")
    return _reshaped(builder, parent, value)


def _unpermuted(builder: GraphBuilder, parent: Node, value: Node, order: list[int]) -> Node:
    axes = [axis % len(order) for axis in order]
    return builder.call(aten.permute.default, value, [axes.index(axis) for axis in range(len(axes))])


def _retyped(builder: GraphBuilder, parent: Node, value: Node, dtype: torch.dtype) -> Node:
    return builder.call(aten.view.dtype, builder.contiguous(value), value_of(parent).dtype)


def _again(op: Any) -> Fold:
    return lambda builder, parent, value, *args: builder.call(op, value, *args)


def _scattered(op: Any) -> Fold:
    def fold(builder: GraphBuilder, parent: Node, value: Node, *args: Any) -> Node:
        if repeats_elements(value_of(parent)):
            raise UnsupportedError("a write to part of a tensor whose elements overlap")
        # A scatter would copy all the storage behind a view with gaps, and keep the gaps.
        if op is not aten.as_strided_scatter.default and dense_order(value_of(parent)) is None:
            parent = builder.contiguous(parent)
        return builder.add(op, (parent, value, *args), {}, builder.fakes.like(value_of(parent)))

    return fold


_FOLDS: dict[Any, Any] = {
    aten.alias.default: _reshaped,
    aten.detach.default: _reshaped,
    aten.squeeze.default: _reshaped,
    aten.squeeze.dim: _reshaped,
    aten.squeeze.dims: _reshaped,
    aten.unsqueeze.default: _reshaped,
    aten.view.default: _reshaped,
    aten.view.dtype: _retyped,
    aten.expand.default: _unexpanded,
    aten.permute.default: _unpermuted,
    aten.t.default: _again(aten.t.default),
    aten.transpose.int: _again(aten.transpose.int),
    aten.view_as_complex.default: _again(aten.view_as_real.default),
    aten.view_as_real.default: lambda builder, parent, value: builder.call(
        aten.view_as_complex.default, builder.call(aten.clone.default, value, memory_format=torch.contiguous_format)
    ),
    aten.select.int: _scattered(aten.select_scatter.default),
    aten.slice.Tensor: _scattered(aten.slice_scatter.default),
    aten.diagonal.default: _scattered(aten.diagonal_scatter.default),
    aten.as_strided.default: _scattered(aten.as_strided_scatter.default),
}
