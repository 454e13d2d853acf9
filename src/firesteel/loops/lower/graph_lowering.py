"""Lowers the nodes of a functional ATen graph in order: each by its rule if that takes it, or else as a host call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from firesteel.loops import ir
from firesteel.loops.ir.axes import Indices, dense
from firesteel.loops.ir.index import Index, Symbol, product
from firesteel.loops.lower import layout, operators  # noqa: F401 - importing `operators` fills the table of rules
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.scalars import following_loops
from firesteel.loops.lower.rules import RULES, Declined, Reason, aten, require
from firesteel.loops.lower.stages import BufferStage, HostCall, Lazy, NodeOrigin, Stage, StridedView
from firesteel.loops.lower.terms import Formula
from firesteel.report.events import left_to_aten
from firesteel.runtime.ops.functional import update, updated, updates_between
from firesteel.runtime.ops.pairs import clone_conjugate, from_pairs
from firesteel.support import fx_nodes
from firesteel.support.fx_nodes import tensor_of, value_of
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.symbolic import SYMBOLIC, SYMBOLIC_TYPES, depends_on_data, expression, hint_of, lower_bound

_SCALAR_TYPES: dict[Any, Any] = {**SYMBOLIC_TYPES, **{each: each for each in (int, float, bool, torch.Generator)}}


class InputWrite(NamedTuple):
    """The new value of an input."""

    value: Lazy
    origin: NodeOrigin
    updates: Sequence[Stage] | None  # if only their writes may reach the input: the stages from it to the value


@dataclass
class LoweredGraph:
    """The graph's boundary. Its stages and calls are the context's `events`."""

    inputs: tuple[ir.Buffer | ir.Scalar | None, ...] = ()
    outputs: tuple[Any, ...] = ()  # with a `StridedView` for each tensor
    kernel_writes: dict[BufferStage, InputWrite] = field(default_factory=dict)
    aten_writes: list[HostCall] = field(default_factory=list)  # in-place calls on inputs, which run after all kernels

    @property
    def written(self) -> tuple[ir.Buffer, ...]:
        stages = [*self.kernel_writes, *(call.args[0].stage for call in self.aten_writes)]
        return tuple(stage.buffer for stage in dict.fromkeys(stages))


class GraphLowering:
    """`lower_region` takes a node that has bodies, and gives its results or declines."""

    def __init__(self, cx: Context, module: fx.GraphModule, lower_region: Callable[[GraphLowering], Any]) -> None:
        self.cx = cx
        self.module = module
        self.lower_region = lower_region
        self.host = HostCalls(cx, writes_inputs=any(node.target is aten.copy_.default for node in module.graph.nodes))
        self.result = LoweredGraph()

    def run(self) -> LoweredGraph:
        self.result.inputs = self.bind_inputs(fx_nodes.placeholders(self.module.graph))
        self.result.outputs = self.lower_nodes(self.output)
        return self.result

    def lower_nodes(self, finish: Callable[[fx.Node], Any]) -> tuple[Any, ...]:
        """The placeholders have their values. Return what `finish` makes of each output."""
        cx = self.cx
        *nodes, output = self.module.graph.nodes
        outputs = dict.fromkeys(output.all_input_nodes)
        for node in nodes:
            if node.op != "placeholder":
                cx.node = node
                name = getattr(node.target, "__name__", "").partition(".")[0]
                cx.origin = NodeOrigin(cx.origin.number + 1, name, fx_nodes.stack_of(node))
                cx.values[node] = self.lower_node(node)
            if node in outputs:
                outputs[node] = finish(node)  # at once, before any reader pins another layout
        return tuple(fx.node.map_arg(fx_nodes.args_of(output)[0], outputs.__getitem__))

    def bind_inputs(self, nodes: list[fx.Node]) -> tuple[ir.Buffer | ir.Scalar | None, ...]:
        """Bind plain symbols first, since the other scalars and the sizes of the tensors are made of them."""

        def priority(number: int) -> int:
            example = value_of(nodes[number])
            return 2 if not isinstance(example, torch.SymInt) else 0 if expression(example).is_Symbol else 1

        inputs: list[ir.Buffer | ir.Scalar | None] = [None] * len(nodes)
        for number in sorted(range(len(nodes)), key=priority):
            node = nodes[number]
            if isinstance(example := value_of(node), torch.Tensor):
                stage = self.host.tensor_input(f"x{number}", example)
                inputs[number] = stage.buffer
                self.cx.values[node] = Lazy.of(stage)
            else:
                inputs[number], self.cx.values[node] = self.host.scalar_input(f"s{number}", example)
        return tuple(inputs)

    def lower_node(self, node: fx.Node) -> Any:
        cx = self.cx
        if node.op == "get_attr":
            return self.host.constant(operator.attrgetter(str(node.target))(self.module))
        if node.target is operator.getitem and isinstance(whole := cx.values[fx_nodes.operand(node)], tuple | list):
            return whole[fx_nodes.args_of(node)[1]]
        if node.target is aten.copy_.default:
            return self.write_input(node)
        if node.target is from_pairs:  # each call that reads it makes it anew
            return Lazy.of(self.host.add_buffer(cx.fresh_name("r"), ir.Storage.RESULT, cx.example))
        if isinstance(example := cx.example, torch.SymInt) and not fx_nodes.has_effect(node):
            if (known := cx.symbols.known(example)) is not None:
                is_traced = hint_of(example) is not None and not cx.symbols.data_dependent([known])
                if is_traced or node.target is aten.sym_size.int:  # other arithmetic on data may raise
                    return known
        if cx.symbols.turns and isinstance(example, SYMBOLIC) and not fx_nodes.has_effect(node):
            args = fx.node.map_arg(fx_nodes.args_of(node), cx.values.__getitem__)
            if (number := following_loops(cx, node.target, args)) is not None:
                return number
        reason: str = Reason.NO_LOWERING
        if (is_region := bool(fx_nodes.bodies_of(node))) or node.target in RULES:
            mark = len(cx.events)
            try:
                return self.lower_region(self) if is_region else self.apply_rule(node)
            except Declined as refusal:
                del cx.events[mark:]
                reason = str(refusal)
        called = node.args[3] if node.target is updated else node.target
        if is_region:
            left_to_aten(fx_nodes.target_of(node).__name__, reason, cx.origin.stack)
        elif hasattr(called, "_schema") and any(True for _ in leaves(example, torch.Tensor)):
            left_to_aten(str(called), reason, cx.origin.stack)
        return self.host.call(node)

    def apply_rule(self, node: fx.Node) -> Any:
        cx = self.cx
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), cx.values.__getitem__)
        operands = list(leaves([cx.values[each] for each in node.all_input_nodes], Lazy))
        examples = list(leaves(cx.example, torch.Tensor))
        is_native = all(map(self.host.is_native, examples)) and not any(each.is_opaque for each in operands)
        require(is_native, "kernels do not take this dtype, layout or device")
        require(not kwargs.get("pin_memory"), "it pins memory")
        shapes = [cx.symbols.indices(each.shape) for each in examples] + [each.sizes for each in operands]
        cx.require_rule(node.target, [size for shape in shapes for size in shape])
        if not examples:
            return cx.emit(node.target, *args, **kwargs)
        cx.sizes = shapes[0]
        cx.dtype = examples[0].dtype
        result = cx.emit(node.target, *args, **kwargs)
        if isinstance(cx.example, torch.Tensor):
            return self.conform(result, cx.example)
        return tuple(self.conform(*pair) for pair in zip(result, cx.example, strict=True))

    def conform(self, result: Lazy | None, example: torch.Tensor | None) -> Lazy | None:
        """Give a rule's result eager's dtype, and its sizes the expressions that tracing gave them."""
        if result is None or example is None:
            return None
        cx = self.cx
        sizes = cx.symbols.indices(example.shape)
        if result.sizes != sizes:
            cx.require_traced(*sizes, *result.sizes)
            assert [*map(cx.hint, sizes)] == [*map(cx.hint, result.sizes)], f"{cx.node.target} gave {result.sizes}"
            result = result.view(sizes, lambda point: point)
        return cx.cast(result, example.dtype)

    def write_input(self, node: fx.Node) -> Lazy:
        """Lower a `copy_` into an input. Kernels make it if they can, and otherwise ATen does."""
        cx = self.cx
        given, new = fx_nodes.args_of(node)[:2]
        target, value = cx.values[given], cx.values[new]
        updates = updates_between(given, new)
        stages = [cx.values[each].stage for each in updates or ()]
        if updates is not None and (target.is_opaque or any(isinstance(each, BufferStage) for each in stages)):
            for each in updates:
                self.write_in_aten(update, given, each.args[2:], each.kwargs)
        elif target.is_opaque or value.is_opaque:
            self.write_in_aten(aten.copy_.default, given, (new,), {})
        elif 0 not in target.sizes:
            value = cx.cast(value, target.dtype).expand(target.sizes)
            self.result.kernel_writes[target.stage] = InputWrite(value, cx.origin, None if updates is None else stages)
        return target

    def write_in_aten(self, function: Callable[..., Any], given: fx.Node, args: Any, kwargs: Any) -> None:
        args, kwargs = fx.node.map_arg((args, kwargs), self.host.late_argument)
        args = self.host.argument(given), *args
        self.result.aten_writes.append(HostCall(function, args, dict(kwargs), None, origin=self.cx.origin))

    def output(self, node: fx.Node) -> Any:
        if node.target is from_pairs:
            return self.host.argument(node)
        tensor = self.cx.values[node]
        if not isinstance(tensor, Lazy):
            return tensor
        if tensor.is_opaque:
            return layout.strided(tensor)
        return self.placed(tensor, self.host.strides(tensor_of(node), tensor.sizes))

    def placed(self, tensor: Lazy, strides: Indices) -> StridedView:
        """Let the stage fill an output's own memory, if the output is all of it and in the same order."""
        cx = self.cx
        stage, sizes = tensor.stage, tensor.sizes
        if isinstance(stage, BufferStage):
            fits = stage.buffer.storage is ir.Storage.RESULT and tensor.whole and stage.strides == strides
        else:
            fits = product(sizes) == product(stage.sizes) and layout.is_dense(sizes, strides, cx.hint)

        def accept(view: StridedView) -> bool:
            return view.offset == 0 and layout.same_strides(sizes, view.strides, strides)

        if not (fits and stage.output is None and layout.pin(tensor, accept, strides, cx.hint)):
            stage = cx.copy(tensor, strides).stage
        stage.output = sizes, strides
        return StridedView(stage, sizes, strides)


class HostCalls:
    """Lowers what stays on the host: the inputs, operators that ATen runs, and arithmetic on Python scalars."""

    def __init__(self, cx: Context, writes_inputs: bool) -> None:
        self.cx = cx
        self.writes_inputs = writes_inputs

    def is_native(self, example: torch.Tensor) -> bool:
        """Whether kernels can read and write such a tensor."""
        is_strided = example.layout == torch.strided and not example.is_nested
        return is_strided and example.dtype in ir.DTYPES and example.device == self.cx.target.device

    def add_buffer(self, name: str, storage: ir.Storage, example: torch.Tensor) -> BufferStage:
        sizes = self.cx.symbols.indices(example.shape)
        is_lazily_negated = example.is_neg() and storage is not ir.Storage.RESULT
        strides = self.strides(example, sizes) if self.is_native(example) and not is_lazily_negated else None
        buffer = ir.Buffer(name, storage, example.dtype, example.device, sizes, strides)
        return self.cx.add(BufferStage(sizes, example.dtype, strides or dense(sizes), pinned=True, buffer=buffer))

    def strides(self, example: torch.Tensor, sizes: Indices) -> Indices:
        """Eager's strides, or where no index expresses those, dense ones in the same order."""
        found = [self.cx.symbols.known(stride) for stride in example.stride()]
        if None not in found:
            return tuple(stride for stride in found if stride is not None)
        hints = [stride if isinstance(stride, int) else hint_of(stride) or 0 for stride in example.stride()]
        return dense(sizes, layout.order_of(hints, self.cx.hint))

    def constant(self, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        name = self.cx.fresh_name("c")
        self.cx.constants[name] = value
        return Lazy.of(self.add_buffer(name, ir.Storage.CONSTANT, value))

    def tensor_input(self, name: str, example: torch.Tensor) -> BufferStage:
        """A gradient may have a size that only the forward graph has worked out, such as `int(n * 0.7)`."""
        measured = self._name_sizes(example, is_input=True)
        stage = self.add_buffer(name, ir.Storage.INPUT, example)
        for symbol, axis in measured:
            self.cx.add(HostCall(torch.Tensor.size, (stage.memory, axis), {}, ir.Scalar(symbol, int)))
        return stage

    def scalar_input(self, name: str, example: object) -> tuple[ir.Scalar | None, object]:
        """Return the program's input, or None if other values give it, and its value for later nodes."""
        if isinstance(example, torch.SymInt) and (known := self.cx.symbols.known(example)) is not None:
            return None, known
        if type(example) not in _SCALAR_TYPES:
            return None, example
        scalar = ir.Scalar(name, _SCALAR_TYPES[type(example)])
        return scalar, self._bind(scalar, example, is_input=True)

    def argument(self, node: fx.Node) -> Any:
        """Lower an operand of a call. A tensor gets eager's strides, since draws and result strides depend on them."""
        if node.target is from_pairs:
            return ir.ComplexView(self.argument(fx_nodes.operand(node)), fx_nodes.args_of(node)[1])
        tensor = self.cx.values[node]
        if isinstance(tensor, Formula):
            return self._evaluated(tensor)
        if not isinstance(tensor, Lazy):
            return map_leaves(lambda each: self._with_strides(each, each.stage.strides), tensor, Lazy)
        stage = tensor.stage
        strides = self.strides(tensor_of(node), tensor.sizes)
        if isinstance(stage, BufferStage) and tensor.whole:  # it may also be a copy of that buffer, in another layout
            if tensor.is_opaque or layout.same_strides(tensor.sizes, stage.strides, strides):
                return stage.memory
        return self._with_strides(tensor, strides)

    def _evaluated(self, formula: Formula) -> ir.Scalar:
        function, args = formula.call
        scalar = ir.Scalar(self.cx.fresh_name("v"), formula.type)
        self.cx.add(HostCall(function, map_leaves(self._evaluated, args, Formula), {}, scalar))
        return scalar

    def late_argument(self, node: fx.Node) -> Any:
        """Lower an operand of a call that runs after inputs have been overwritten."""
        if node.target is from_pairs:
            return ir.ComplexView(self.late_argument(fx_nodes.operand(node)), fx_nodes.args_of(node)[1])
        value = self.argument(node)
        stage = value.stage if isinstance(value, StridedView) else None
        if isinstance(stage, BufferStage) and stage.buffer.storage is ir.Storage.INPUT:
            return self._clone(value, tensor_of(node)).stage.memory
        return value

    def _with_strides(self, tensor: Lazy, strides: Indices) -> StridedView:
        cx = self.cx
        sizes = tensor.sizes
        view = layout.pin(tensor, lambda view: layout.same_strides(sizes, view.strides, strides), strides, cx.hint)
        if view is None:  # copy each element once, and broadcast the copy
            compact = tuple(1 if stride == 0 else size for size, stride in zip(sizes, strides, strict=True))
            packed = dense(compact, layout.order_of(strides, cx.hint))
            view = cx.copy(tensor.view(compact, lambda point: point), packed)
            strides = tuple(old if old == 0 or size == 1 else new for size, old, new in zip(sizes, strides, packed))
        return StridedView(view.stage, sizes, strides, view.offset)

    def call(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.argument)
        results = self._call(fx_nodes.target_of(node), args, dict(kwargs), value_of(node))
        schema = getattr(node.target, "_schema", None)
        if schema is None or not any(result.alias_info for result in schema.returns):
            return results
        # Kernels assume that distinct buffers do not overlap, so a view that only ATen can make is copied.
        aliases = leaves([value_of(each) for each in (node, *node.all_input_nodes)], torch.Tensor)
        views_pairs = any(each.target is from_pairs for each in node.all_input_nodes)
        if not (self.writes_inputs or views_pairs or any(map(self.is_native, aliases))):
            return results
        examples = leaves(value_of(node), torch.Tensor)
        return map_leaves(lambda view: self._clone(view.stage.memory, next(examples)), results, Lazy)

    def _clone(self, view: StridedView, example: torch.Tensor) -> Lazy:
        return self._call(clone_conjugate if example.is_conj() else aten.clone.default, (view,), {}, example)

    def _call(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], example: object) -> Any:
        call = self.cx.add(HostCall(target, args, kwargs, None))
        call.results, value = self._results(call, example)
        return value

    def _results(self, call: HostCall, example: object) -> tuple[object, object]:
        """Return the names that the call gives to what it returns, and the values that later nodes get."""
        if isinstance(example, list | tuple):
            pairs = [self._results(call, each) for each in example]
            return tuple(named for named, _ in pairs), tuple(value for _, value in pairs)
        if isinstance(example, torch.Tensor):
            measured = self._name_sizes(example)
            stage = self.add_buffer(self.cx.fresh_name("r"), ir.Storage.RESULT, example)
            call.measures += tuple((name, stage, axis) for name, axis in measured)
            return stage, Lazy.of(stage)
        if type(example) not in _SCALAR_TYPES:
            return None, example
        scalar = ir.Scalar(self.cx.fresh_name("v"), _SCALAR_TYPES[type(example)])
        if isinstance(example, torch.SymInt) and call.target is aten._local_scalar_dense.default:
            return scalar, self._bind_checked(scalar.name, example, None)
        return scalar, self._bind(scalar, example)

    def _bind_checked(self, name: str, example: int | torch.SymInt, low: int | None) -> Symbol:
        """Bind a number that comes from data. If the graph comes to check a lower bound, check that now, and use it."""
        assumed = lower_bound(example, None) if depends_on_data(example) else None
        if assumed is not None and (low is None or assumed > low):
            holds = self._call(operator.le, (assumed, Symbol(name, low=low)), {}, True)
            self._call(aten._assert_scalar.default, (holds, f"a number is less than {assumed}"), {}, None)
            low = assumed
        return self.cx.symbols.bind(name, example, low)

    def _name_sizes(self, example: torch.Tensor, *, is_input: bool = False) -> list[tuple[str, int]]:
        """Bind a new symbol to each size that the others do not give. Return each with the axis to measure it on."""
        symbols = self.cx.symbols
        unknown = ((axis, size) for axis, size in enumerate(example.shape) if symbols.known(size) is None)
        bind = symbols.bind if is_input else self._bind_checked
        return [(bind(self.cx.fresh_name("u"), size, 0).name, axis) for axis, size in unknown]

    def _bind(self, scalar: ir.Scalar, example: object, is_input: bool = False) -> Index | ir.Scalar:
        if isinstance(example, torch.SymInt):
            return self.cx.symbols.bind(scalar.name, example, is_input=is_input)
        return Symbol(scalar.name, low=None) if scalar.type is int else scalar
