"""Builds ATen graphs: adds nodes with their fake values, emits symbolic scalars, and copies a part into a module."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.graph.geometry import (
    Size,
    is_contiguous,
    is_dense,
    may_self_overlap,
    same_sizes,
    same_strides,
    same_type,
)
from firesteel.graph.nodes import UnsupportedError, draws, is_view, storage_owner
from firesteel.process.quiet import quiet
from firesteel.runtime.ops.functional import on_copies
from firesteel.support.fx_nodes import (
    Provenance,
    defines_symbol,
    is_tensor,
    meta,
    operand,
    outputs_of,
    provenance_of,
    stack_of,
    tensor_of,
    value_of,
)
from firesteel.support.trees import map_leaves
from firesteel.torch_api import autograd
from firesteel.torch_api.autograd import Modes
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.operators import COMPUTING_NAMESPACES, Operator
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data, expression, original_expression
from firesteel.torch_api.tracing import graph_module

if TYPE_CHECKING:
    import sympy

aten = torch.ops.aten

# By the name of a sympy class. A function of two operands is folded over more.
_SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Mul": operator.mul, "Pow": operator.pow, "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod,
    "Max": torch.sym_max, "Min": torch.sym_min, "Abs": operator.abs,
    "IntTrueDiv": operator.truediv, "FloatTrueDiv": operator.truediv, "FloatPow": operator.pow,
    "ToFloat": torch.sym_float, "CeilToInt": math.ceil, "FloorToInt": math.floor, "TruncToInt": math.trunc,
    "RoundToInt": round, "OpaqueUnaryFn_sqrt": math.sqrt,
    "Equality": operator.eq, "Unequality": operator.ne, "StrictLessThan": operator.lt, "LessThan": operator.le,
    "StrictGreaterThan": operator.gt, "GreaterThan": operator.ge,
    "And": operator.and_, "Or": operator.or_, "Not": torch.sym_not,
}  # fmt: skip


@contextmanager
def isolated(fakes: Fakes) -> Iterator[None]:
    """Compute on fakes, leaving no trace in the thread's modes, autocast's cache, or the user's hooks and warnings."""
    try:
        with Modes.current()._replace(autocast_cache=False).installed(), fakes.active():
            with autograd.saved_tensor_hooks_hidden(), autograd.views_replayed():
                with torch.autograd.set_detect_anomaly(False), quiet():
                    yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def plain_modes() -> Iterator[None]:
    """Turn off autograd and autocast, which an ATen graph has already been through."""
    with torch.no_grad(), autograd.autocast_disabled():
        yield


def add_node(graph: fx.Graph, kind: str, target: Any, args: Any, kwargs: Any, name: str | None = None) -> Node:
    """Do as `graph.create_node`, which takes three times as long to scan the arguments and make up a name."""
    node = graph.create_node(kind, target, name=name or _stem(target))
    node.args = tuple(args)
    if kwargs:
        node.kwargs = kwargs
    return node


@functools.cache
def _stem(target: Any) -> str:
    return target if isinstance(target, str) else target.__name__.partition(".")[0].strip("_")


class GraphBuilder:
    """Adds nodes at the graph's insertion point. It must be used inside `isolated`."""

    def __init__(self, graph: fx.Graph, fakes: Fakes, constants: dict[str, Tensor]) -> None:
        self.graph = graph
        self.fakes = fakes
        self.constants = constants  # by the targets of the `get_attr` nodes
        self.provenance: Provenance = {}  # goes into the meta of each new node
        self.added: list[Node] = []  # since the last call of `before`
        self._definitions = {meta(node)["symbol"]: node for node in graph.nodes if defines_symbol(node)}
        self._scalars: dict[int, tuple[object, Node]] = {}

    def before(self, node: Node) -> AbstractContextManager[object]:
        """Return a context in which new nodes go just ahead of `node`, and inherit its provenance."""
        self.provenance = provenance_of(node)
        self.added = []
        self._scalars.clear()  # their nodes may come later than this point
        return self.graph.inserting_before(node)

    def placeholder(self, name: str, value: object) -> Node:
        return self._node("placeholder", name, (), {}, value)

    def constant(self, tensor: Tensor, value: Tensor) -> Node:
        """Add a real tensor, whose fake is `value`."""
        names = (f"constant_{number}" for number in itertools.count(len(self.constants)))
        name = next(each for each in names if each not in self.constants)
        self.constants[name] = tensor
        return self._node("get_attr", name, (), {}, value)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Add a call whose arguments hold nodes, symbolic scalars and constants, and infer its value."""
        fake_args, fake_kwargs = map_leaves(_fake, args), map_leaves(_fake, kwargs)
        is_operator = isinstance(op, Operator)
        value = self.fakes.run(op, fake_args, fake_kwargs) if is_operator else op(*fake_args, **fake_kwargs)
        deferred = self.check(self.fakes.new_checks())
        node = self.add(op, args, kwargs, value)
        callee = args[0] if op is on_copies else op
        if draws(op, args, kwargs) or getattr(callee, "namespace", "aten") not in COMPUTING_NAMESPACES:
            meta(node)["effect"] = True
        self.define_sizes(node)
        if self.check(deferred):
            raise UnsupportedError(f"{op} assumes something of a size that the graph cannot compute")
        return node

    def add(self, target: Any, args: Any, kwargs: Any, value: object) -> Node:
        """Add a call whose value is known."""
        args, kwargs = map_leaves(self.scalar, args), map_leaves(self.scalar, kwargs)
        return self._node("call_function", target, args, kwargs, value)

    def item(self, node: Node, position: int) -> Node:
        return self.add(operator.getitem, (node, position), {}, value_of(node)[position])

    def fit(self, node: Node, like: Tensor) -> Node:
        """Return the node's values with the dtype, sizes and strides of `like`."""
        if same_type(tensor_of(node), like) and same_strides(tensor_of(node), like):
            return node
        return self.copy(node, like, like.stride())

    def contiguous(self, node: Node) -> Node:
        if is_contiguous(tensor_of(node)):
            return node
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def reshape(self, node: Node, sizes: Sequence[Size]) -> Node:
        if same_sizes(tensor_of(node).shape, sizes):
            return node
        return self.call(aten.view.default, self.contiguous(node), list(sizes))

    def copy(self, node: Node, like: Tensor, strides: Sequence[Size]) -> Node:
        empty = self.call(aten.empty_strided.default, like.shape, list(strides), dtype=like.dtype, device=like.device)
        return self.add(aten.copy.default, (empty, node), {}, self.fakes.alias(tensor_of(empty)))

    def _node(self, kind: str, target: Any, args: Any, kwargs: Any, value: object) -> Node:
        node = add_node(self.graph, kind, target, args, kwargs)
        node.meta.update(self.provenance, val=value)
        self.added.append(node)
        if isinstance(value, SYMBOLIC):
            self.remember(node)
            self._define(original_expression(value), node)
        return node

    # Symbolic scalars

    @property
    def symbols(self) -> Mapping[sympy.Basic, Node]:
        """The symbols that are defined so far, with their nodes."""
        return self._definitions

    def remember(self, node: Node) -> None:
        """Let a scalar node stand for its value. A float is then computed as written, and not as sympy would."""
        value = value_of(node)
        self._scalars[id(value.node)] = value, node

    def scalar(self, value: Any) -> Any:
        """Return the node or the constant for a symbolic scalar. Other values pass through."""
        if not isinstance(value, SYMBOLIC):
            return value
        formula = expression(value)
        if isinstance(value, torch.SymInt) and formula.is_number:
            return int(formula)
        known = self._scalars.get(id(value.node))
        return known[1] if known else self._emit(formula)

    def check(self, conditions: Iterable[sympy.Basic]) -> list[sympy.Basic]:
        """Assert conditions at run time. Return those that must wait, since a symbol is not defined yet."""
        deferred = []
        for condition in conditions:
            if all(symbol in self._definitions for symbol in condition.free_symbols):
                node = self.add(aten._assert_scalar.default, (self._emit(condition), str(condition)), {}, None)
                meta(node)["effect"] = True
            else:
                deferred.append(condition)
        return deferred

    def define_sizes(self, node: Node) -> None:
        """Define each new size symbol in a node's results, by reading it from the tensor that first has it."""
        value = value_of(node)
        for position, result in enumerate(value if isinstance(value, (tuple, list)) else [value]):
            for axis, size in enumerate(result.shape if isinstance(result, Tensor) else ()):
                if type(size) is not int and (symbol := original_expression(size)).is_Symbol:
                    # A traced symbol that turned out equal to others has its value from them, and not from a tensor.
                    is_implied = not depends_on_data(size) and expression(size).free_symbols <= self._definitions.keys()
                    if symbol not in self._definitions and not is_implied:
                        holder = node if result is value else self.item(node, position)
                        self.add(aten.sym_size.int, (holder, axis), {}, size)

    def _define(self, formula: sympy.Basic, node: Node) -> None:
        if formula.is_Relational and formula.rhs == 1 and formula.rel_op == "==":
            formula = formula.lhs  # how an unknown bool is written
        if formula.is_Symbol and formula not in self._definitions:
            self._definitions[formula] = node
            meta(node)["symbol"] = formula

    def _emit(self, formula: sympy.Basic) -> Node | int | float:
        kind = type(formula).__name__
        if formula.is_Symbol and formula in self._definitions:
            return self._definitions[formula]
        if formula.is_Integer or formula.is_Float:
            return int(formula) if formula.is_Integer else float(formula)
        if kind in ("BooleanTrue", "BooleanFalse"):
            return bool(formula)
        if kind == "Identity":
            return self._emit(formula.args[0])
        if kind == "Piecewise":
            (first, condition), *rest = formula.args
            operands = map(self._emit, (condition, first, formula.func(*rest)))
            return self.add(torch.sym_ite, tuple(operands), {}, self.fakes.scalar(formula))
        if kind not in _SCALAR_FUNCTIONS:
            raise UnsupportedError(f"the graph cannot compute the scalar {formula}")
        parts = formula.args
        if len(parts) > 2:
            parts = functools.reduce(formula.func, parts[:-1]), parts[-1]
        return self.add(_SCALAR_FUNCTIONS[kind], tuple(map(self._emit, parts)), {}, self.fakes.scalar(formula))


def _fake(value: object) -> object:
    return value_of(value) if isinstance(value, Node) else value


# Copying part of a graph


def ancestors(
    roots: Iterable[Node],
    given: Iterable[Node] = (),
    operands: Callable[[Node], Iterable[Node]] = operator.attrgetter("all_input_nodes"),
) -> list[Node]:
    """Return the nodes that `roots` need beyond those `given`, each as late as the order of the roots allows."""
    done = set(given)
    order = []
    stack = list(roots)[::-1]
    while stack:
        if stack[-1] in done:
            stack.pop()
        elif missing := [each for each in operands(stack[-1]) if each not in done]:
            stack += reversed(missing)
        else:
            done.add(stack[-1])
            order.append(stack.pop())
    return order


def extract(
    source: GraphBuilder, inputs: Sequence[Node], body: Iterable[Node], outputs: list[Any], writes: Mapping[Node, Node]
) -> fx.GraphModule:
    """Return a module that computes `body` from `inputs`, stores `writes` into inputs, and gives fresh `outputs`."""
    graph = fx.Graph()
    copies: dict[Node, Node] = {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update(node.meta)
    for node in body:
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = add_node(graph, node.op, node.target, args, kwargs, node.name)
        copies[node].meta.update(node.meta)
    constants = {node.target: source.constants[node.target] for node in graph.find_nodes(op="get_attr")}
    builder = GraphBuilder(graph, source.fakes, constants)
    for target, value in writes.items():
        builder.provenance = {"stack": stack_of(value)}
        meta(builder.add(aten.copy_.default, (copies[target], copies[value]), {}, value_of(target)))["effect"] = True
    graph.output(map_arg(tuple(outputs), copies.__getitem__))
    unalias_results(builder)
    return graph_module(graph, constants)


def input_stores(graph: fx.Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=aten.copy_.default)


def unalias_results(builder: GraphBuilder) -> None:
    """Give a graph the form that targets take: each output has memory of its own, and the stores to inputs come last.

    It copies the outputs that share memory with an input, a constant or an earlier output, and views with gaps.
    """
    graph = builder.graph
    stores = input_stores(graph)
    results = list(outputs_of(graph))
    claimed = set()
    with graph.inserting_before(stores[0] if stores else graph.output_node()):
        for at, node in enumerate(results):
            if is_tensor(node):
                owner = storage_owner(node)
                has_gaps = owner is not node and not is_dense(tensor_of(node))
                if owner in claimed or owner.op != "call_function" or has_gaps:
                    results[at] = _copy(builder, node)
                claimed.add(storage_owner(results[at]))
        for store in stores:
            if storage_owner(operand(store, 1)).op == "placeholder":  # it must be read before any input is overwritten
                store.update_arg(1, _copy(builder, operand(store, 1)))
    graph.output_node().args = (tuple(results),)


def _copy(builder: GraphBuilder, node: Node) -> Node:
    """Copy a tensor. Only a view loses its gaps: a whole tensor with gaps may have them in eager too."""
    builder.provenance = {"stack": stack_of(node)}
    value = tensor_of(node)
    if not is_view(node) and not is_dense(value) and not may_self_overlap(value):
        return builder.copy(node, value, value.stride())
    return builder.call(aten.clone.default, node)
