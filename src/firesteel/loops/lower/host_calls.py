"""Lowers what stays on the host: the inputs, operators that ATen runs, and arithmetic on Python scalars."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from firesteel.loops import ir
from firesteel.loops.ir.axes import Indices, dense
from firesteel.loops.ir.index import Index, Symbol
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.rules import aten
from firesteel.loops.lower.stages import BufferStage, HostCall, Lazy, StridedView
from firesteel.support.fx_nodes import target_of, tensor_of, value_of
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, hint_of

_SCALAR_TYPES: dict[Any, Any] = {**SYMBOLIC_TYPES, int: int, float: float, bool: bool}


class HostCalls:
    def __init__(self, cx: Context, writes_inputs: bool) -> None:
        self.cx = cx
        self.writes_inputs = writes_inputs
        self._numbers = itertools.count()

    def fresh_name(self, letter: str) -> str:
        return f"{letter}{next(self._numbers)}"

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

    def tensor_input(self, name: str, example: torch.Tensor) -> BufferStage:
        """A gradient may have a size that only the forward graph has worked out, such as `int(n * 0.7)`."""
        measured = self._name_sizes(example)
        stage = self.add_buffer(name, ir.Storage.INPUT, example)
        whole = StridedView(stage, stage.sizes, stage.strides)
        for symbol, axis in measured:
            self.cx.add(HostCall(torch.Tensor.size, (whole, axis), {}, ir.Scalar(symbol, int)))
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
        tensor = self.cx.values[node]
        if not isinstance(tensor, Lazy):
            return map_leaves(lambda each: self._with_strides(each, each.stage.strides), tensor, Lazy)
        stage = tensor.stage
        strides = self.strides(tensor_of(node), tensor.sizes)
        if isinstance(stage, BufferStage) and tensor.whole:  # it may also be a copy of that buffer, in another layout
            if tensor.is_opaque or layout.same_strides(tensor.sizes, stage.strides, strides):
                return StridedView(stage, tensor.sizes, stage.strides)
        return self._with_strides(tensor, strides)

    def late_argument(self, node: fx.Node) -> Any:
        """Lower an operand of a call that runs after inputs have been overwritten."""
        value = self.argument(node)
        stage = value.stage if isinstance(value, StridedView) else None
        if isinstance(stage, BufferStage) and stage.buffer.storage is ir.Storage.INPUT:
            return layout.strided(self._call(aten.clone.default, (value,), {}, tensor_of(node)))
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
        results = self._call(target_of(node), args, dict(kwargs), value_of(node))
        schema = getattr(node.target, "_schema", None)
        if schema is None or not any(result.alias_info for result in schema.returns):
            return results
        # Kernels assume that distinct buffers do not overlap, so a view that only ATen can make is copied.
        aliases = leaves([value_of(each) for each in (node, *node.all_input_nodes)], torch.Tensor)
        if not self.writes_inputs and not any(map(self.is_native, aliases)):
            return results
        examples = leaves(value_of(node), torch.Tensor)
        return map_leaves(lambda view: self._clone(view, next(examples)), results, Lazy)

    def _clone(self, tensor: Lazy, example: torch.Tensor) -> Lazy:
        whole = StridedView(tensor.stage, tensor.sizes, tensor.stage.strides)
        return self._call(aten.clone.default, (whole,), {}, example)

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
            stage = self.add_buffer(self.fresh_name("r"), ir.Storage.RESULT, example)
            call.measures += tuple((name, stage, axis) for name, axis in measured)
            return stage, Lazy.of(stage)
        if type(example) not in _SCALAR_TYPES:
            return None, example
        scalar = ir.Scalar(self.fresh_name("v"), _SCALAR_TYPES[type(example)])
        return scalar, self._bind(scalar, example)

    def _name_sizes(self, example: torch.Tensor) -> list[tuple[str, int]]:
        """Bind a new symbol to each size that the others do not give. Return each with the axis to measure it on."""
        symbols = self.cx.symbols
        unknown = ((axis, size) for axis, size in enumerate(example.shape) if symbols.known(size) is None)
        return [(symbols.bind(self.fresh_name("u"), size, low=0).name, axis) for axis, size in unknown]

    def _bind(self, scalar: ir.Scalar, example: object, is_input: bool = False) -> Index | ir.Scalar:
        if isinstance(example, torch.SymInt):
            return self.cx.symbols.bind(scalar.name, example, is_input=is_input)
        return Symbol(scalar.name, low=None) if scalar.type is int else scalar
