"""Lowers what stays on the host: operators that ATen runs, and arithmetic on Python scalars."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import fx

from firesteel.loops import ir
from firesteel.loops.ir.index import Index, Symbol
from firesteel.loops.lower import layout
from firesteel.loops.lower.axes import Indices, dense
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import HostCall, Lazy, Source, Strided
from firesteel.loops.lower.terms import DTYPES
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.symbolic import hint_of

aten = torch.ops.aten

_SCALARS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool, int: int, float: float, bool: bool}


class Host:
    """`device` is the one that kernels run on. `overwrites` says whether the graph writes any input."""

    def __init__(self, cx: Context, device: torch.device, overwrites: bool) -> None:
        self.cx, self.device, self.overwrites = cx, device, overwrites
        self._numbers = itertools.count()

    def name(self, letter: str) -> str:
        return f"{letter}{next(self._numbers)}"

    def native(self, example: torch.Tensor) -> bool:
        """Whether kernels can read and write such a tensor."""
        plain = example.layout == torch.strided and not example.is_nested
        return plain and example.dtype in DTYPES and example.device == self.device

    def source(self, name: str, storage: ir.Storage, example: torch.Tensor) -> Source:
        sizes = self.cx.symbols.indices(example.shape)
        lazily_negated = example.is_neg() and storage is not ir.Storage.RESULT
        strides = self.strides(example, sizes) if self.native(example) and not lazily_negated else None
        buffer = ir.Buffer(name, storage, example.dtype, example.device, sizes, strides)
        return Source(sizes, example.dtype, strides or dense(sizes), pinned=True, buffer=buffer)

    def strides(self, example: torch.Tensor, sizes: Indices) -> Indices:
        """Eager's, or where those cannot be expressed, dense ones in the same order."""
        found = [self.cx.symbols.known(stride) for stride in example.stride()]
        if None not in found:
            return tuple(stride for stride in found if stride is not None)
        hints = [stride if isinstance(stride, int) else hint_of(stride) or 0 for stride in example.stride()]
        return dense(sizes, layout.order_of(hints, self.cx.hint))

    def argument(self, node: fx.Node) -> Any:
        """A tensor gets eager's strides: random draws, and the strides of results, depend on them."""
        tensor = self.cx.values[node]
        if not isinstance(tensor, Lazy):
            return map_leaves(lambda each: self._with_strides(each, each.stage.strides), tensor, Lazy)
        stage, strides = tensor.stage, self.strides(node.meta["val"], tensor.sizes)
        if isinstance(stage, Source) and tensor.whole:  # it may also be a copy of that source, in another layout
            if stage.buffer.strides is None or layout.same_strides(tensor.sizes, stage.strides, strides):
                return Strided(stage, tensor.sizes, stage.strides, 0)
        return self._with_strides(tensor, strides)

    def lasting_argument(self, node: fx.Node) -> Any:
        """For a call that comes after inputs have been overwritten."""
        value = self.argument(node)
        stage = value.stage if isinstance(value, Strided) else None
        if isinstance(stage, Source) and stage.buffer.storage is ir.Storage.INPUT:
            return layout.strided(self._call(aten.clone.default, (value,), {}, node.meta["val"]))
        return value

    def _with_strides(self, tensor: Lazy, strides: Indices) -> Strided:
        sizes, cx = tensor.sizes, self.cx
        view = layout.pin(tensor, lambda view: layout.same_strides(sizes, view.strides, strides), strides, cx.hint)
        if view is None:
            compact = tuple(1 if stride == 0 else size for size, stride in zip(sizes, strides, strict=True))
            packed = dense(compact, layout.order_of(strides, cx.hint))
            view = cx.copy(tensor.view(compact, lambda point: point), packed)
            strides = tuple(
                old if old == 0 or size == 1 else new for size, old, new in zip(sizes, strides, packed, strict=True)
            )
        return Strided(view.stage, sizes, strides, view.offset)

    def call(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.argument)
        assert callable(node.target), f"{node.op} nodes cannot be lowered"
        results = self._call(node.target, args, dict(kwargs), node.meta.get("val"))
        schema = getattr(node.target, "_schema", None)
        if schema is None or not any(result.alias_info for result in schema.returns):
            return results
        # Kernels take distinct buffers not to overlap, so a view that only ATen can make is copied.
        seen_by_kernels = any(self.native(each) for each in leaves(self._examples(node), torch.Tensor))
        if not self.overwrites and not seen_by_kernels:
            return results
        examples = leaves(node.meta["val"], torch.Tensor)
        return map_leaves(lambda view: self.clone(view, next(examples)), results, Lazy)

    def _examples(self, node: fx.Node) -> list[Any]:
        return [each.meta.get("val") for each in (node, *node.all_input_nodes)]

    def clone(self, tensor: Lazy, example: torch.Tensor) -> Lazy:
        whole = Strided(tensor.stage, tensor.sizes, tensor.stage.strides, 0)
        return self._call(aten.clone.default, (whole,), {}, example)

    def _call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], example: Any) -> Any:
        call = self.cx.add(HostCall(target, args, kwargs, None))
        call.results, value = self._results(call, example)
        return value

    def _results(self, call: HostCall, example: Any) -> tuple[Any, Any]:
        """How the call names what it returns, and what later nodes get."""
        if isinstance(example, list | tuple):
            pairs = [self._results(call, each) for each in example]
            return tuple(named for named, _ in pairs), tuple(value for _, value in pairs)
        if isinstance(example, torch.Tensor):
            measured = self._name_sizes(example)
            source = self.cx.add(self.source(self.name("r"), ir.Storage.RESULT, example))
            call.measures += tuple((name, source, axis) for name, axis in measured)
            return source, Lazy.of(source)
        if type(example) not in _SCALARS:
            return None, example
        scalar = ir.Scalar(self.name("v"), _SCALARS[type(example)])
        return scalar, self.scalar(scalar, example)

    def _name_sizes(self, example: torch.Tensor) -> list[tuple[str, int]]:
        """A new symbol for each size that the others do not give, with the axis to measure it on."""
        symbols = self.cx.symbols
        unknown = ((axis, size) for axis, size in enumerate(example.shape) if symbols.known(size) is None)
        return [(symbols.bind(self.name("u"), size, low=0).name, axis) for axis, size in unknown]

    def tensor_input(self, name: str, example: torch.Tensor) -> Source:
        """A gradient may have a size that only the forward graph has worked out, such as `int(n * 0.7)`."""
        measured = self._name_sizes(example)
        source = self.cx.add(self.source(name, ir.Storage.INPUT, example))
        whole = Strided(source, source.sizes, source.strides, 0)
        for symbol, axis in measured:
            self.cx.add(HostCall(torch.Tensor.size, (whole, axis), {}, ir.Scalar(symbol, int)))
        return source

    def scalar(self, scalar: ir.Scalar, example: Any, is_input: bool = False) -> Index | ir.Scalar:
        if isinstance(example, torch.SymInt):
            return self.cx.symbols.bind(scalar.name, example, is_input=is_input)
        return Symbol(scalar.name, low=None) if scalar.type is int else scalar

    def input(self, name: str, example: Any) -> tuple[ir.Scalar | None, Any]:
        """A scalar input, and its value for later nodes. One that tracing has specialised is a plain number."""
        if isinstance(example, torch.SymInt) and (known := self.cx.symbols.known(example)) is not None:
            return None, known
        if type(example) not in _SCALARS:
            return None, example
        scalar = ir.Scalar(name, _SCALARS[type(example)])
        return scalar, self.scalar(scalar, example, is_input=True)
