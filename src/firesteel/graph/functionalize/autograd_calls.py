"""Notes which ATen call made each of autograd's functions, and what the function saved of that call."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.functionalize.aliasing import Alias, Storage
from firesteel.graph.functionalize.functionalizer import Recorder
from firesteel.graph.nodes import UnsupportedError
from firesteel.runtime.autograd.eager_graph import Layout
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import operators
from firesteel.torch_api.autograd import holds_saved, saved_names, tells_what_it_saves, version, view_base
from firesteel.torch_api.operators import COMPUTING_NAMESPACES, Operator
from firesteel.torch_api.symbolic import SYMBOLIC

aten = torch.ops.aten

# Autograd saves the `self` of these, and no derivative of any order reads more of it than its layout.
_LAYOUT_ONLY = frozenset(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d gather
    max_pool2d_with_indices max_pool3d_with_indices nll_loss2d_forward nll_loss_forward reflection_pad1d
    reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d take
    """.split()
)


class Edge(NamedTuple):
    """A tensor as autograd knows it: the function that made it, and which result it was."""

    function: Any
    slot: int

    @staticmethod
    def of(tensor: Tensor) -> Edge:
        return Edge(tensor.grad_fn, tensor.output_nr)


@dataclass(eq=False)
class Place:
    """One tensor that a call takes or gives, as it then was."""

    tensor: Tensor
    alias: Alias
    requires_grad: bool
    version: int
    base: Alias | None = None  # if it is a view that the call writes
    before: Node | None = None  # its old value, if the call writes it
    edge: Edge | None = None
    is_saved: bool = False
    value: Node | None = None  # if a derivative may read it
    layout: Layout | None = None  # with nodes for symbolic sizes
    whole: Layout | None = None  # of all that gets a new history, if the call writes it


@dataclass(eq=False)
class Origin:
    """An ATen call that autograd saw, with a place for each tensor."""

    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Place]
    is_checkpointed: bool
    is_reentrant: bool  # of that checkpoint
    result: Any = None
    results: list[Place] = field(default_factory=list)
    saves: bool = False

    @property
    def places(self) -> list[Place]:
        return [*self.operands, *self.results]

    @property
    def is_foreign(self) -> bool:
        return self.op.namespace not in COMPUTING_NAMESPACES


class OriginRecorder(Recorder):
    """Also notes the calls for which autograd may make a function."""

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__(builder)
        self._made: dict[Any, Origin] = {}
        self._unclaimed: list[Origin] = []
        self._layouts: dict[int, Layout] = {}
        self._scalars: dict[Any, Any] = {}

    def observe(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._unclaimed:
            self._claim()
        origin = self._origin(op, args, kwargs)
        result = super().observe(op, args, kwargs)
        if origin is not None:
            origin.result = self._placed(result, origin.results)
            self._unclaimed.append(origin)
        return result

    def _origin(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Origin | None:
        if not torch.is_grad_enabled() and op.namespace in COMPUTING_NAMESPACES:
            return None  # the autograd kernel of a custom operator turns gradients off around it
        if not any(isinstance(each, Tensor) and each.requires_grad for each in leaves((args, kwargs))):
            return None
        operands: list[Place] = []
        args, kwargs = self._placed((args, kwargs), operands)
        if operators.works_in_place(op):
            target = operands[0]
            target.before = self.memory.read(target.alias)
            if (base := view_base(target.tensor)) is not target.tensor:
                target.base = self.memory[base]
        return Origin(op, args, kwargs, operands, "recompute" in self.builder.stamp, "reentrant" in self.builder.stamp)

    def _placed(self, nested: Any, places: list[Place]) -> Any:
        """Copy arguments or results with a place for each tensor, and add those to `places`."""

        def place(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            places.append(Place(leaf, self.memory[leaf], leaf.requires_grad, version(leaf)))
            return places[-1]

        return map_leaves(place, nested)

    def _claim(self) -> None:
        """Results get their history once the recorder has returned, and a custom operator's get it later still."""
        waiting = []
        for origin in reversed(self._unclaimed):
            for place in origin.results:
                owner = view_base(place.tensor) if origin.operands[0].base is not None else place.tensor
                if (function := owner.grad_fn) is not None and self._made.setdefault(function, origin) is origin:
                    place.edge = Edge(function, owner.output_nr)
            if origin.is_foreign and not any(place.tensor.grad_fn for place in origin.results):
                waiting.append(origin)
        self._unclaimed = waiting[::-1]

    def origin_of(self, function: Any, read: Collection[Storage]) -> Origin:
        """The call behind a function, whose backward pass has `read` these storages of the forward pass."""
        self._claim()
        if (origin := self._made.get(function)) is None:
            raise UnsupportedError(f"no single operator stands behind {function.name()}")
        target = origin.operands[0]
        if target.base is not None and target.base.geometry.dtype != target.tensor.dtype:
            raise UnsupportedError("a write with gradients goes through a view of another dtype")
        _connect(origin, function)
        if origin.is_foreign or target.base is not None or not tells_what_it_saves(function):
            _infer_saved(origin, read)
        else:
            _find_saved(origin, function)
        for place in origin.places:
            place.layout = self._layout(place.alias.geometry)
            if place.is_saved and not (place is target and _needs_only_layout(origin)):
                place.value = place.before or self.memory.read(place.alias)
        if target.before is not None:
            target.whole = self._layout((target.base or target.alias).geometry)
        origin.args, origin.kwargs = map_leaves(self._scalar, (origin.args, origin.kwargs))
        return origin

    def _layout(self, geometry: Any) -> Layout:
        if id(geometry) not in self._layouts:  # its alias keeps it alive
            parts = tuple(geometry.shape), geometry.stride(), geometry.storage_offset()
            sizes, strides, offset = map_leaves(self._scalar, parts)
            self._layouts[id(geometry)] = Layout(sizes, strides, offset, geometry.dtype, geometry.fake_device)
        return self._layouts[id(geometry)]

    def _scalar(self, value: Any) -> Any:
        """As `Builder.scalar`, with one node for all equal sizes."""
        if type(value) is not torch.SymInt:
            return self.builder.scalar(value)
        if value.node.expr not in self._scalars:
            self._scalars[value.node.expr] = self.builder.scalar(value)
        return self._scalars[value.node.expr]


def _connect(origin: Origin, function: Any) -> None:
    """Give the operands their edges. To ask a view for its own during the call could have changed it."""
    edges = [Edge(*pair) for pair in function.next_functions if pair[0] is not None]
    operands = [each for each in origin.operands if each.requires_grad]
    if len(operands) > len(edges):  # the operator is not differentiable in some of them
        variables = {id(edge.function.variable) for edge in edges if hasattr(edge.function, "variable")}
        operands = [
            each
            for each in operands
            if version(each.tensor) != each.version or id(each.tensor) in variables or Edge.of(each.tensor) in edges
        ]
    if len(operands) != len(edges):
        raise UnsupportedError(f"it is unclear which operands {function.name()} differentiates")
    for operand, edge in zip(operands, edges):
        operand.edge = edge


def _find_saved(origin: Origin, function: Any) -> None:
    """A function of ATen's names what it saves after the schema."""
    if not (names := saved_names(function.__class__)):
        return
    parameter_names, result_names = _names(origin.op)
    results = (origin.result,) if len(result_names) == 1 else origin.result
    named = dict(zip(result_names, results)) | dict(zip(parameter_names, origin.args)) | origin.kwargs
    for name in names:
        if isinstance(named.get(name), (int, float, complex, *SYMBOLIC)):
            origin.saves = True
        elif holds_saved(function, name):
            for place in leaves(named.get(name, origin.places)):  # an overload has other names
                if isinstance(place, Place):
                    origin.saves = place.is_saved = True


def _infer_saved(origin: Origin, read: Collection[Storage]) -> None:
    """Other functions do not tell. One that reads a tensor of its own has made that from its operands."""
    known = {place.alias.storage for place in origin.places}
    has_own = any(storage not in known for storage in read)
    for place in origin.places:
        place.is_saved = place.before is None and place.alias.storage in read
    for place in origin.operands[: None if origin.is_foreign else 1] if has_own else ():
        place.is_saved = True
    origin.saves = bool(read)


def _needs_only_layout(origin: Origin) -> bool:
    if origin.op is aten.convolution.default:
        return origin.operands[1].edge is None  # the weight is frozen
    return not origin.is_foreign and operators.name_of(origin.op) in _LAYOUT_ONLY


@functools.cache
def _names(op: Operator) -> tuple[list[str], list[str]]:
    """Of the parameters, and of the results."""
    results = operators.results(op)
    defaults = ["result"] if len(results) == 1 else [f"result{at}" for at in range(len(results))]
    return [each.name for each in operators.parameters(op)], [
        each.name or name for each, name in zip(results, defaults)
    ]
