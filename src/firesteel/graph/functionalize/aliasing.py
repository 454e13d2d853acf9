"""Tracks which tensors share memory, and turns each write into a new value for all of them.

A storage has one root tensor, and each view is a step from its parent. A write to a view goes through the inverse of
each step, and gives a new value of the root. The other views are regenerated when they are next read.
A write to a part of an input is not inverted. It stays one node, so that the target can store just those elements.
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
from firesteel.graph.geometry import contiguous_strides, disjoint, equal, is_dense, is_lazy, may_self_overlap, same_type
from firesteel.graph.nodes import UnsupportedError
from firesteel.runtime.ops.functional import store_changes, updated
from firesteel.support.fx_nodes import tensor_of
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.operators import Operator

aten = torch.ops.aten
_IDENTITY_VIEWS = (aten.detach.default, aten.alias.default)


class ViewStep(NamedTuple):
    op: Operator
    args: tuple[Any, ...]  # after the tensor


@dataclass(eq=False)
class TracedStorage:
    input: int | None = None  # the position of the graph input that owns it
    writes: list[Tensor] = field(default_factory=list)  # the geometry of each so far
    is_overwritten: bool = False  # one write has covered all of it
    has_views: bool = False
    has_selective_writes: bool = False  # one has left some elements of its target alone
    inference: bool = field(default_factory=torch.is_inference_mode_enabled)

    @property
    def holds_callers_values(self) -> bool:
        """Whether it belongs to an input, and may still have elements that the graph must leave alone."""
        return self.input is not None and not self.is_overwritten

    @property
    def is_written_input(self) -> bool:
        return self.input is not None and bool(self.writes)


@dataclass(eq=False)
class Alias:
    """The root tensor of a storage, or a view of it."""

    storage: TracedStorage
    geometry: Tensor
    node: Node  # its value after the first `seen` writes
    seen: int = 0
    parent: Alias | None = None
    step: ViewStep | None = None

    def lineage(self) -> Iterator[Alias]:
        """Yield this alias, its parent, and so on up to the root."""
        alias: Alias | None = self
        while alias is not None:
            yield alias
            alias = alias.parent

    @property
    def root(self) -> Alias:
        *_, root = self.lineage()
        return root


def may_overlap(a: Alias, b: Alias) -> bool:
    if a.storage is not b.storage or disjoint(a.geometry, b.geometry):
        return False
    # Addresses are hard to compare where strides are symbolic, but the pieces of one split are plainly apart.
    slices = [[each for each in alias.lineage() if each.step and each.step.op is aten.slice.Tensor] for alias in (a, b)]
    return not any(_precedes(*pair) or _precedes(*pair[::-1]) for pair in itertools.product(*slices))


def _precedes(a: Alias, b: Alias) -> bool:
    """Tell whether one slice of a tensor ends where another starts."""
    assert a.step and b.step and a.parent
    if a.parent is not b.parent or len(a.step.args) < 3 or len(b.step.args) < 3 or may_self_overlap(a.parent.geometry):
        return False
    axis, _, end, *_ = a.step.args
    other_axis, start, *_ = b.step.args
    return axis == other_axis and end is not None and start is not None and equal(end, start)


def _refuse_self_overlap(*targets: Tensor) -> None:
    if any(map(may_self_overlap, targets)):
        raise UnsupportedError("a write to a tensor whose elements overlap")


class AliasTracker:
    """Maps each fake tensor that the traced code holds to its alias, and so to the node of its current value."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.touched: set[TracedStorage] = set()  # those read since this was last cleared
        self.written: list[Alias] = []  # the target of each write to an input
        self.revisions: dict[Node, Node] = {}  # to write one of these is to store how it differs from a snapshot
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}

    def __getitem__(self, tensor: Tensor) -> Alias:
        try:
            return self._aliases[id(tensor)][1]
        except synchronous(KeyError):
            raise UnsupportedError("a tensor reaches an operator from outside the graph") from None

    def __setitem__(self, tensor: Tensor, alias: Alias) -> None:
        self._aliases[id(tensor)] = tensor, alias

    def storages(self) -> set[TracedStorage]:
        return {alias.storage for _, alias in self._aliases.values()}

    def tensor(self, alias: Alias) -> Tensor:
        """Make a fake for the traced code to hold. It is not the node's own, which must never change."""
        tensor = self.builder.fakes.alias(alias.geometry)
        self[tensor] = alias
        return tensor

    def fresh(self, node: Node, position: int | None = None) -> Tensor:
        """Make a fake with a new storage, which belongs to the input at `position` if that is given."""
        return self.tensor(Alias(TracedStorage(position), tensor_of(node), node))

    def view(self, parent: Alias, op: Operator, *args: Any) -> Alias:
        step = ViewStep(op, args)
        node = self._apply(step, self.read(parent))
        parent.storage.has_views = True
        geometry = parent.geometry if op in _IDENTITY_VIEWS else tensor_of(node)
        return Alias(parent.storage, geometry, node, len(parent.storage.writes), parent, step)

    def read(self, alias: Alias) -> Node:
        """Return the alias's current value, regenerating a view that a write has made stale."""
        writes = alias.storage.writes
        self.touched.add(alias.storage)
        if alias.seen < len(writes):
            assert alias.parent is not None and alias.step is not None  # a root is never stale
            if not all(disjoint(alias.geometry, written) for written in writes[alias.seen :]):
                alias.node = self._apply(alias.step, self.read(alias.parent))
            alias.seen = len(writes)
        return alias.node

    def write(self, target: Alias, value: Node) -> None:
        _refuse_self_overlap(target.geometry)
        part, whole = target.geometry, target.root.geometry
        if value in self.revisions and target.storage.holds_callers_values:
            return self.write_part(target, store_changes, self.revisions[value], value)
        if not same_type(tensor_of(value), part) or is_lazy(tensor_of(value)):
            value = self.builder.copy(value, part, contiguous_strides(part.shape))
        if equal(part.numel() * part.itemsize, whole.numel() * whole.itemsize):
            target.storage.is_overwritten = True
        if target.storage.holds_callers_values:
            return self.write_part(target, aten.copy_.default, value)
        for alias in target.lineage():
            if alias.parent is None or alias.step is None:
                self.note_write(target, self.builder.fit(value, alias.geometry))
            elif inverse := _INVERSES.get(alias.step.op):
                value = inverse(self.builder, self.read(alias.parent), value, *alias.step.args)
            else:
                raise UnsupportedError(f"a write through {alias.step.op}")

    def write_part(self, target: Alias, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Write a part of an input with an in-place operator, whose other arguments hold nodes."""
        _refuse_self_overlap(target.geometry, target.root.geometry)
        steps = [alias.step for alias in target.lineage() if alias.step and alias.step.op not in _IDENTITY_VIEWS][::-1]
        whole = region = self.read(target.root)
        for step in steps:
            region = self._apply(step, region)
        operands = whole, region, list(map(tuple, steps)), op, *args
        self.note_write(target, self.builder.add(updated, operands, kwargs, self.builder.fakes.like(tensor_of(whole))))

    def note_write(self, target: Alias, whole: Node) -> None:
        """Record that a write to `target` has given the root the value `whole`."""
        root = target.root
        if is_lazy(root.geometry):
            raise UnsupportedError("a write to an input that is lazily conjugated or negated")
        root.storage.writes.append(target.geometry)
        if root.storage.input is not None:
            self.written.append(target)
        root.node = whole
        root.seen = len(root.storage.writes)

    def _apply(self, step: ViewStep, parent: Node) -> Node:
        return parent if step.op in _IDENTITY_VIEWS else self.builder.call(step.op, parent, *step.args)


# (builder, the parent's old value, the view's new value, *the view's arguments) -> the parent's new value
ViewInverse = Callable[..., Node]


def _unreshape(builder: GraphBuilder, parent: Node, value: Node, *_: object) -> Node:
    return builder.reshape(value, tensor_of(parent).shape)


def _unexpand(builder: GraphBuilder, parent: Node, value: Node, *_: object) -> Node:
    if may_self_overlap(builder.fakes.run(aten.expand.default, (tensor_of(parent), tensor_of(value).shape), {})):
        raise UnsupportedError("a write through expand")
    return _unreshape(builder, parent, value)


def _unpermute(builder: GraphBuilder, parent: Node, value: Node, order: list[int]) -> Node:
    axes = [axis % len(order) for axis in order]
    return builder.call(aten.permute.default, value, [axes.index(axis) for axis in range(len(axes))])


def _unbitcast(builder: GraphBuilder, parent: Node, value: Node, dtype: torch.dtype) -> Node:
    return builder.call(aten.view.dtype, builder.contiguous(value), tensor_of(parent).dtype)


def _as_complex(builder: GraphBuilder, parent: Node, value: Node) -> Node:
    pairs = builder.call(aten.clone.default, value, memory_format=torch.contiguous_format)
    return builder.call(aten.view_as_complex.default, pairs)


def _by_view(op: Operator) -> ViewInverse:
    return lambda builder, parent, value, *args: builder.call(op, value, *args)


def _by_scatter(op: Operator) -> ViewInverse:
    def scatter(builder: GraphBuilder, parent: Node, value: Node, *args: Any) -> Node:
        if may_self_overlap(tensor_of(parent)):
            raise UnsupportedError("a write to part of a tensor whose elements overlap")
        # A scatter would copy all the storage behind a view with gaps, and keep the gaps.
        if op is not aten.as_strided_scatter.default and not is_dense(tensor_of(parent)):
            parent = builder.contiguous(parent)
        return builder.add(op, (parent, value, *args), {}, builder.fakes.like(tensor_of(parent)))

    return scatter


_INVERSES: dict[Operator, ViewInverse] = {
    **dict.fromkeys([*_IDENTITY_VIEWS, aten.view.default, aten.unsqueeze.default], _unreshape),
    **dict.fromkeys([aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims], _unreshape),
    aten.view.dtype: _unbitcast,
    aten.expand.default: _unexpand,
    aten.permute.default: _unpermute,
    aten.t.default: _by_view(aten.t.default),
    aten.transpose.int: _by_view(aten.transpose.int),
    aten.view_as_complex.default: _by_view(aten.view_as_real.default),
    aten.view_as_real.default: _as_complex,
    aten._conj.default: _by_view(aten._conj_physical.default),
    aten._neg_view.default: _by_view(aten.neg.default),
    aten.select.int: _by_scatter(aten.select_scatter.default),
    aten.slice.Tensor: _by_scatter(aten.slice_scatter.default),
    aten.diagonal.default: _by_scatter(aten.diagonal_scatter.default),
    aten.as_strided.default: _by_scatter(aten.as_strided_scatter.default),
}
