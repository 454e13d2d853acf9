"""Adds nodes to an ATen graph, each with its fake value, and spells symbolic scalars out as nodes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.geometry import contiguous_strides, is_contiguous, same_sizes, same_strides, same_type
from firesteel.graph.nodes import UnsupportedError, draws
from firesteel.process.quiet import quiet
from firesteel.runtime.modes import Modes
from firesteel.runtime.ops.functional import on_copies
from firesteel.support.fx_nodes import value_of
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import autograd
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.operators import COMPUTING_NAMESPACES, Operator
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data, original_expression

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


def add_node(graph: fx.Graph, kind: str, target: Any, args: Any, kwargs: Any, name: str | None = None) -> Node:
    """As `graph.create_node`, which takes three times as long to look through the arguments and make up a name."""
    node = graph.create_node(kind, target, name=name or _stem(target))
    node.args = tuple(args)
    if kwargs:
        node.kwargs = kwargs
    return node


@functools.cache
def _stem(target: Any) -> str:
    return target if isinstance(target, str) else target.__name__.partition(".")[0].strip("_")


class GraphBuilder:
    """Builds at the graph's insertion point. Its fakes must be active."""

    def __init__(self, graph: fx.Graph, fakes: Fakes, constants: dict[str, Tensor]) -> None:
        self.graph, self.fakes, self.constants = graph, fakes, constants
        self.stamp: dict[str, Any] = {}  # goes into the meta of each new node
        self.made: list[Node] = []
        self._binders = {node.meta["symbol"]: node for node in graph.nodes if "symbol" in node.meta}
        self._scalars: dict[int, tuple[Any, Node]] = {}

    def placeholder(self, name: str, value: Any) -> Node:
        return self._node("placeholder", name, (), {}, value)

    def constant(self, tensor: Tensor, value: Tensor) -> Node:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = tensor
        return self._node("get_attr", name, (), {}, value)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Add a call whose arguments hold nodes, symbolic scalars and constants."""
        fake_args, fake_kwargs = map_leaves(_fake, args), map_leaves(_fake, kwargs)
        if isinstance(op, Operator):
            value = self.fakes.run(op, fake_args, fake_kwargs)
        else:
            value = op(*fake_args, **fake_kwargs)
        late = self.check(self.fakes.new_checks())
        node = self.add(op, args, kwargs, value)
        called = args[0] if op is on_copies else op
        if draws(op, args, kwargs) or getattr(called, "namespace", "aten") not in COMPUTING_NAMESPACES:
            node.meta["effect"] = True
        self.bind_sizes(node)
        if self.check(late):
            raise UnsupportedError(f"{op} assumes something of a size that the graph cannot compute")
        return node

    def add(self, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        """Add a call whose value is known."""
        return self._node(
            "call_function", target, map_leaves(self.scalar, args), map_leaves(self.scalar, kwargs), value
        )

    def item(self, node: Node, position: int) -> Node:
        return self.add(operator.getitem, (node, position), {}, value_of(node)[position])

    def fit(self, node: Node, like: Tensor) -> Node:
        """The node's values with the dtype, sizes and strides of `like`."""
        if same_type(value_of(node), like) and same_strides(value_of(node), like):
            return node
        return self.copy(node, like, like.stride())

    def cast(self, node: Node, like: Tensor) -> Node:
        """The node's values with the dtype and sizes of `like`, under any strides."""
        return node if same_type(value_of(node), like) else self.copy(node, like, contiguous_strides(like.shape))

    def contiguous(self, node: Node) -> Node:
        if is_contiguous(value_of(node)):
            return node
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def reshape(self, node: Node, sizes: Sequence[Any]) -> Node:
        if same_sizes(value_of(node).shape, sizes):
            return node
        return self.call(aten.view.default, self.contiguous(node), list(sizes))

    def copy(self, node: Node, like: Tensor, strides: Sequence[Any]) -> Node:
        blank = self.call(aten.empty_strided.default, like.shape, list(strides), dtype=like.dtype, device=like.device)
        return self.add(aten.copy.default, (blank, node), {}, self.fakes.alias(value_of(blank)))

    def _node(self, kind: str, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        node = add_node(self.graph, kind, target, args, kwargs)
        node.meta.update(self.stamp, val=value)
        self.made.append(node)
        if isinstance(value, SYMBOLIC):
            self.remember(node)
            self._bind(original_expression(value), node)
        return node

    # Symbolic scalars

    def remember(self, node: Node) -> None:
        """Let a scalar node stand for its value. A float is then computed as written, and not as sympy would."""
        value = value_of(node)
        self._scalars[id(value.node)] = value, node

    def forget_scalars(self) -> None:
        """Call this on moving to a point that the scalars seen so far may not precede."""
        self._scalars.clear()

    def scalar(self, value: Any) -> Any:
        """The node or the constant for a symbolic scalar. Other values pass through."""
        if not isinstance(value, SYMBOLIC):
            return value
        expression = value.node.expr
        if isinstance(value, torch.SymInt) and expression.is_number:
            return int(expression)
        if known := self._scalars.get(id(value.node)):
            return known[1]
        return self._spell(expression)

    def check(self, conditions: list[Any]) -> list[Any]:
        """Assert conditions at run time, and give back those whose symbols have no value yet."""
        late = []
        for condition in conditions:
            if all(symbol in self._binders for symbol in condition.free_symbols):
                node = self.add(aten._assert_scalar.default, (self._spell(condition), str(condition)), {}, None)
                node.meta["effect"] = True
            else:
                late.append(condition)
        return late

    def _bind(self, expression: Any, node: Node) -> None:
        if expression.is_Relational and expression.rhs == 1 and expression.rel_op == "==":
            expression = expression.lhs  # how an unknown bool is written
        if expression.is_Symbol and expression not in self._binders:
            self._binders[expression] = node
            node.meta["symbol"] = expression

    def bind_sizes(self, node: Node) -> None:
        """Read the sizes that the data decides from the tensors that first have them."""
        value = value_of(node)
        for position, result in enumerate(value if isinstance(value, (tuple, list)) else [value]):
            for axis, size in enumerate(result.shape if isinstance(result, Tensor) else ()):
                if type(size) is not int and (symbol := original_expression(size)).is_Symbol:
                    # A traced symbol that turned out equal to others has its value from them, and not from a tensor.
                    follows = not depends_on_data(size) and size.node.expr.free_symbols <= self._binders.keys()
                    if symbol not in self._binders and not follows:
                        holder = node if result is value else self.item(node, position)
                        self.add(aten.sym_size.int, (holder, axis), {}, size)

    def forget(self, nodes: Sequence[Node]) -> None:
        """Take back nodes that nothing else uses."""
        for node in reversed(nodes):
            self._binders.pop(node.meta.get("symbol"), None)
            self.graph.erase_node(node)
        self.forget_scalars()

    def _spell(self, expression: Any) -> Any:
        kind = type(expression).__name__
        if expression.is_Symbol and expression in self._binders:
            return self._binders[expression]
        if expression.is_Integer:
            return int(expression)
        if expression.is_Float:
            return float(expression)
        if kind in ("BooleanTrue", "BooleanFalse"):
            return bool(expression)
        if kind == "Identity":
            return self._spell(expression.args[0])
        if kind == "Piecewise":
            (first, condition), *rest = expression.args
            operands = map(self._spell, (condition, first, expression.func(*rest)))
            return self.add(torch.sym_ite, tuple(operands), {}, self.fakes.scalar(expression))
        if kind not in _SCALAR_FUNCTIONS:
            raise UnsupportedError(f"the graph cannot compute the scalar {expression}")
        parts = expression.args
        if len(parts) > 2:
            parts = functools.reduce(expression.func, parts[:-1]), parts[-1]
        return self.add(_SCALAR_FUNCTIONS[kind], tuple(map(self._spell, parts)), {}, self.fakes.scalar(expression))


def _fake(value: Any) -> Any:
    return value_of(value) if isinstance(value, Node) else value


def holds_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in leaves(value))


@contextmanager
def isolated(fakes: Fakes) -> Iterator[None]:
    """Compute on fakes, and leave no mark on the thread's modes, its cache of casts or the user's hooks and log."""
    try:
        with Modes.current()._replace(autocast_cache=False).installed(), fakes.active():
            with autograd.saved_tensor_hooks_hidden(), autograd.views_replayed():
                with torch.autograd.set_detect_anomaly(False), quiet():
                    yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def plain_modes() -> Iterator[None]:
    """The modes in which an ATen graph means what it says."""
    with torch.no_grad(), autograd.autocast_disabled():
        yield
