"""Records which ATen call made each of autograd's functions, and what the function saved of that call."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.functionalize.aliasing import Alias, TracedStorage
from firesteel.graph.functionalize.functionalizer import Args, Functionalizer, Kwargs, written_arguments
from firesteel.graph.geometry import is_lazy
from firesteel.graph.nodes import UnsupportedError
from firesteel.runtime.autograd.eager_graph import TensorLayout
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import aten_properties, operators
from firesteel.torch_api.autograd import exposes_saved_tensors, holds_saved, saved_names, version, view_base
from firesteel.torch_api.operators import COMPUTING_NAMESPACES, Operator
from firesteel.torch_api.symbolic import SYMBOLIC, expression

aten = torch.ops.aten
GradFn: TypeAlias = Any  # a node of autograd's graph. Each kind is a class of its own, with no common base


class Edge(NamedTuple):
    """A tensor as autograd knows it: the function that made it, and which of that function's results it was."""

    function: GradFn
    slot: int

    @staticmethod
    def of(tensor: Tensor) -> Edge:
        return Edge(tensor.grad_fn, tensor.output_nr)


def next_edges(function: GradFn) -> list[Edge]:
    return [Edge(*pair) for pair in function.next_functions if pair[0] is not None]


@dataclass(eq=False)
class TensorUse:
    """One operand or result of a call, as it was at the time."""

    tensor: Tensor
    alias: Alias
    requires_grad: bool
    version: int
    base: Alias | None = None  # if it is a view that the call writes
    before: Node | None = None  # its old value, if the call writes it
    edge: Edge | None = None
    is_saved: bool = False
    value: Node | None = None  # if a derivative may read it
    layout: TensorLayout | None = None  # with nodes for symbolic sizes
    whole: TensorLayout | None = None  # of all that gets a new history, if the call writes it


@dataclass(eq=False)
class AutogradCall:
    """An ATen call that autograd saw. A `TensorUse` stands for each tensor in `args`, `kwargs` and `result`."""

    op: Any  # an operator, or the function that replays a region
    args: Args
    kwargs: Kwargs
    operands: list[TensorUse]
    is_checkpointed: bool
    is_reentrant: bool  # of that checkpoint
    result: Any = None
    results: list[TensorUse] = field(default_factory=list)
    saves: bool = False
    reach: dict[int, int] = field(default_factory=dict)  # for a region: a mask of the operands behind each result

    @property
    def uses(self) -> list[TensorUse]:
        return [*self.operands, *self.results]

    @property
    def is_custom(self) -> bool:
        return not self.is_region and self.op.namespace not in COMPUTING_NAMESPACES

    @property
    def is_region(self) -> bool:
        return not isinstance(self.op, Operator)


class AutogradTracer(Functionalizer):
    """A functionalizer that also records the calls for which autograd may make a function."""

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__(builder)
        self._calls: dict[GradFn, AutogradCall] = {}
        self._unmatched: list[AutogradCall] = []
        self._resolved: dict[int, Tensor] = {}  # lazily conjugated or negated tensors, by the ids of their copies
        self._layouts: dict[int, TensorLayout] = {}
        self._sizes: dict[object, Node | int] = {}

    def observe(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        if self._unmatched:
            self._match_functions()
        call = self._begin_call(op, args, kwargs)
        result = super().observe(op, args, kwargs)
        if call is not None:
            call.result = self._with_uses(result, call.results)
            self._unmatched.append(call)
            if op is aten.clone.default and is_lazy(args[0]):
                self._resolved[id(result)] = args[0]
        return result

    def _begin_call(self, op: Operator, args: Args, kwargs: Kwargs) -> AutogradCall | None:
        if not torch.is_grad_enabled() and op.namespace in COMPUTING_NAMESPACES:
            return None  # the autograd kernel of a custom operator turns gradients off around it
        if self._resolved:
            args, kwargs = map_leaves(self._as_autograd_saw, (args, kwargs), Tensor)
        if not any(each.requires_grad for each in leaves((args, kwargs), Tensor)):
            return None
        if any(map(is_lazy, leaves(written_arguments(op, args, kwargs), Tensor))):
            raise UnsupportedError("a write with gradients goes through a lazy conjugate or negation")
        operands: list[TensorUse] = []
        args, kwargs = self._with_uses((args, kwargs), operands)
        if operators.works_in_place(op):
            target = operands[0]
            target.before = self.aliases.read(target.alias)
            if (base := view_base(target.tensor)) is not target.tensor:
                target.base = self.aliases[base]
        provenance = self.builder.provenance
        return AutogradCall(op, args, kwargs, operands, "recompute" in provenance, "reentrant" in provenance)

    def _as_autograd_saw(self, tensor: Tensor) -> Tensor:
        """Below autograd, torch hands most operators a copy of a lazy conjugate, which has no history."""
        return tensor if tensor.requires_grad else self._resolved.get(id(tensor), tensor)

    def record_replay(self, replay: Any, args: Args, results: Any) -> AutogradCall:
        """Record a region that autograd has made a function of. Its replay reads the value of each operand."""
        operands: list[TensorUse] = []
        args = self._with_uses(args, operands)
        for use in operands:
            use.value = self.aliases.read(use.alias)
        provenance = self.builder.provenance
        call = AutogradCall(
            replay, args, {}, operands, "recompute" in provenance, "reentrant" in provenance, saves=True
        )
        call.result = self._with_uses(results, call.results)
        self._unmatched.append(call)
        return call

    def _with_uses(self, nested: Any, uses: list[TensorUse]) -> Any:
        """Copy arguments or results with a `TensorUse` for each tensor, and add those to `uses`."""

        def use(tensor: Tensor) -> TensorUse:
            uses.append(TensorUse(tensor, self.aliases[tensor], tensor.requires_grad, version(tensor)))
            return uses[-1]

        # A recipe's calls run no kernel, so they need no generator.
        return map_leaves(use, map_leaves(lambda _: None, nested, torch.Generator), Tensor)

    def _match_functions(self) -> None:
        """Find the function of each recent call. Results get it after the mode returns, or later if it is custom."""
        waiting = []
        for call in reversed(self._unmatched):
            for use in call.results:
                owner = view_base(use.tensor) if call.operands[0].base is not None else use.tensor
                if (function := owner.grad_fn) is not None and self._calls.setdefault(function, call) is call:
                    use.edge = Edge(function, owner.output_nr)
            if call.is_custom and not any(use.tensor.grad_fn for use in call.results):
                waiting.append(call)
        self._unmatched = waiting[::-1]

    def has_seen(self, function: GradFn) -> bool:
        self._match_functions()
        return function in self._calls

    def call_behind(self, function: GradFn, read: Collection[TracedStorage]) -> AutogradCall:
        """Complete and return the call that made a function, whose backward has `read` these forward storages."""
        self._match_functions()
        if (call := self._calls.get(function)) is None:
            raise UnsupportedError(f"no single operator stands behind {function.name()}")
        target = call.operands[0]
        if target.base is not None and target.base.geometry.dtype != target.tensor.dtype:
            raise UnsupportedError("a write with gradients goes through a view of another dtype")
        _connect_operands(call, function)
        if call.is_region:
            pass  # its backward pass has marked what it saves
        elif call.is_custom or target.base is not None or not exposes_saved_tensors(function):
            _infer_saved(call, read)
        else:
            _find_saved(call, function)
        for use in call.uses:
            use.layout = self._layout(use.alias.geometry)
            if use.is_saved and not use.value and not (use is target and _needs_only_layout(call)):
                use.value = use.before or self.aliases.read(use.alias)
        if target.before is not None:
            target.whole = self._layout((target.base or target.alias).geometry)
        call.args, call.kwargs = map_leaves(self._scalar, (call.args, call.kwargs))
        return call

    def _layout(self, geometry: Any) -> TensorLayout:
        if id(geometry) not in self._layouts:  # its alias keeps it alive
            parts = tuple(geometry.shape), geometry.stride(), geometry.storage_offset()
            sizes, strides, offset = map_leaves(self._scalar, parts)
            self._layouts[id(geometry)] = TensorLayout(sizes, strides, offset, geometry.dtype, geometry.fake_device)
        return self._layouts[id(geometry)]

    def _scalar(self, value: object) -> object:
        """Do as `GraphBuilder.scalar`, with one node for all equal sizes."""
        if type(value) is not torch.SymInt:
            return self.builder.scalar(value)
        if (formula := expression(value)) not in self._sizes:
            self._sizes[formula] = self.builder.scalar(value)
        return self._sizes[formula]


def _connect_operands(call: AutogradCall, function: GradFn) -> None:
    """Give the operands their edges. To ask a view for its `grad_fn` during the call could have changed that."""
    edges = next_edges(function)
    operands = [each for each in call.operands if each.requires_grad]
    if len(operands) > len(edges):  # the operator is not differentiable in some of them
        variables = {id(edge.function.variable) for edge in edges if hasattr(edge.function, "variable")}
        operands = [
            each
            for each in operands
            if version(each.tensor) != each.version or id(each.tensor) in variables or Edge.of(each.tensor) in edges
        ]
    if len(operands) != len(edges):
        raise UnsupportedError(f"it is unclear which operands {function.name()} differentiates")
    for use, edge in zip(operands, edges):
        use.edge = edge


def _find_saved(call: AutogradCall, function: GradFn) -> None:
    """Mark what one of ATen's functions saves. It names those attributes after the operator's schema."""
    if not (names := saved_names(function.__class__)):
        return
    parameter_names, result_names = _schema_names(call.op)
    results = (call.result,) if len(result_names) == 1 else call.result
    named = dict(zip(result_names, results)) | dict(zip(parameter_names, call.args)) | call.kwargs
    for name in names:
        if isinstance(named.get(name), (int, float, complex, *SYMBOLIC)):
            call.saves = True
        elif holds_saved(function, name):
            for use in leaves(named.get(name, call.uses), TensorUse):  # an overload has other names
                call.saves = use.is_saved = True


def _infer_saved(call: AutogradCall, read: Collection[TracedStorage]) -> None:
    """Mark what any other function saves, from what it read. It has made any unknown tensor from its operands."""
    known = {use.alias.storage for use in call.uses}
    for use in call.uses:
        use.is_saved = use.before is None and use.alias.storage in read
    if any(storage not in known for storage in read):
        for use in call.operands if call.is_custom else call.operands[:1]:
            use.is_saved = True
    call.saves = bool(read)


def _needs_only_layout(call: AutogradCall) -> bool:
    if call.op is aten.convolution.default:
        return call.operands[1].edge is None  # the weight is frozen
    return not call.is_custom and operators.name_of(call.op) in aten_properties.SAVES_ONLY_LAYOUT


@functools.cache
def _schema_names(op: Operator) -> tuple[list[str], list[str]]:
    """Return the names of an operator's parameters, and those of its results."""
    results = operators.results(op)
    defaults = ["result"] if len(results) == 1 else [f"result{at}" for at in range(len(results))]
    result_names = [each.name or default for each, default in zip(results, defaults)]
    return [each.name for each in operators.parameters(op)], result_names
