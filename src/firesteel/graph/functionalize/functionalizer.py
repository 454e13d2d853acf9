"""A dispatch mode that records the ATen calls that code makes on fake tensors, as a graph with no mutation.

It sits below autocast and autograd, so both do just what they do in eager mode.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.derivations import as_literal
from firesteel.graph.builder import GraphBuilder
from firesteel.graph.functionalize.aliasing import Alias, AliasTracker, TracedStorage, may_overlap
from firesteel.graph.geometry import Size, equal, is_contiguous, is_dense, is_lazy, same_elements, same_sizes
from firesteel.graph.nodes import UnsupportedError, bind_arguments, has_tag
from firesteel.runtime.ops.functional import lstm_layer, on_copies
from firesteel.runtime.transactions.rollback import SELECTIVE
from firesteel.support.fx_nodes import tensor_of, value_of
from firesteel.support.strides import last_offset
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import aten_properties, operators
from firesteel.torch_api.dispatch_modes import CPU, Observer
from firesteel.torch_api.fakes.forward_mode import ForwardMode
from firesteel.torch_api.operators import Operator, is_written, name_of, overloads, parameters, written_parameters
from firesteel.torch_api.symbolic import SYMBOLIC, statically_known_true
from firesteel.torch_api.tracing import is_fake
from firesteel.torch_api.unsafe import address_of

aten = torch.ops.aten
_NUMBERS = int, float, complex, *SYMBOLIC
_SEEDED = torch.Tag.nondeterministic_seeded
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Functionalizer(Observer):
    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self.builder = builder
        self.aliases = AliasTracker(builder)
        self._forward_mode = ForwardMode()

    def observe(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        if args and isinstance(args[0], _NUMBERS) and (op.is_view or op is aten._to_copy.default):
            dtype = torch.float64 if isinstance(args[0], (float, torch.SymFloat)) else torch.int64
            dtype = torch.complex128 if isinstance(args[0], complex) else dtype
            number = self.builder.call(aten.scalar_tensor.default, args[0], dtype=dtype, device=CPU)
            args = self.results(number), *args[1:]  # the rules of `vmap` pass a number for a tensor
        if self._forward_mode.takes(op, args, kwargs):
            return self._forward_mode.call(self, self._handle, op, args, kwargs)
        return self._handle(op, args, kwargs)

    def _handle(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        return _handler(op)(self, op, args, kwargs)

    def record_region(self, region: Any, args: Args) -> Sequence[Tensor]:
        raise UnsupportedError("a region is called where only operators can be recorded")

    def record_function(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Record one of our own operators, which torch's dispatcher does not know."""
        with self.suspended():
            return self.compute(function, args, kwargs)

    def read(self, value: Any) -> Any:
        """Replace the tensors and generators in a nested value by the nodes of their current values."""
        return map_leaves(self._node_of, value, (Tensor, torch.Generator))

    def _node_of(self, value: Tensor | torch.Generator) -> Node:
        if isinstance(value, Tensor):
            return self.aliases.read(self.aliases[value])
        for node in self.builder.graph.find_nodes(op="placeholder"):  # torch hands a mode new wrappers
            if type(given := value_of(node)) is torch.Generator and address_of(given) == address_of(value):
                return node
        raise UnsupportedError("a draw from a generator that is no input of the graph")

    def call(self, op: Any, args: Args, kwargs: Kwargs) -> Node:
        node = self.builder.call(op, *self.read(args), **self.read(kwargs))
        for result in leaves(value_of(node)):
            if not (
                (is_strided(result) and not is_lazy(result))
                or result is None
                or isinstance(result, (int, float, *SYMBOLIC))
            ):
                raise UnsupportedError(f"{op} gives something other than dense tensors and numbers")
        return node

    def results(self, node: Node) -> Any:
        """Make the fakes that the traced code gets for a node whose tensors are all new."""
        value = value_of(node)
        if isinstance(value, Tensor):
            return self.aliases.fresh(node)
        if isinstance(value, (tuple, list)):
            nodes = (None if item is None else self.builder.item(node, at) for at, item in enumerate(value))
            items = [each and self.results(each) for each in nodes]
            return items if isinstance(value, list) else tuple(items)
        return value

    def _items(self, node: Node) -> list[Node]:
        return [self.builder.item(node, position) for position in range(len(value_of(node)))]

    # Handlers, one for each kind of operator

    def compute(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        return self.results(self.call(op, args, kwargs))

    def refuse(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        raise UnsupportedError(f"{op} has no functional form")

    def expand(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Expand a composite operator. Autograd does that itself, but inference mode skips autograd."""
        with self:
            return operators.expand_composite(op, args, kwargs, symbolic=self.builder.fakes.symbolic)

    def unroll(self, op: Operator, args: Args, kwargs: Kwargs) -> list[Tensor] | None:
        """Run a foreach operator one tensor at a time, so that the steps for each tensor can be fused."""
        name = name_of(op).removeprefix("_foreach_")
        count = len(next(arg for arg in args if isinstance(arg, (list, tuple))))
        with self:
            results = [_foreach_step(name, position, args, kwargs) for position in range(count)]
        if not name.endswith("_"):
            return results
        torch.autograd.graph.increment_version(args[0])  # here below autograd, nothing else counts the writes
        return None

    def constant(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        (data,) = args
        if is_fake(data):
            return data
        return self.aliases.fresh(self.builder.constant(as_literal(data), op(data)))

    def view(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        if op in (aten._conj.default, aten._neg_view.default) and not args[0].is_cpu:
            return self.refuse(op, args, kwargs)
        if op is aten._reshape_alias.default:
            op, args = aten.view.default, args[:2]
        return self.aliases.tensor(self.aliases.view(self.aliases[args[0]], op, *args[1:]))

    def unsafe_view(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        """Treat the result as new, since the operand is a temporary that nobody else holds."""
        return self.results(self.call(aten.view.default, args, kwargs))

    def pieces(self, op: Operator, args: Args, kwargs: Kwargs) -> list[Tensor]:
        """Record `split` or `unbind` as one view for each piece."""
        whole = self.aliases[args[0]]
        axis = bind_arguments(op, args, kwargs)["dim"]
        views: list[Alias] = []
        start = 0
        for piece in self.builder.fakes.run(op, (whole.geometry, *args[1:]), kwargs):
            self.builder.check(self.builder.fakes.new_checks())
            if op is aten.unbind.int:
                views.append(self.aliases.view(whole, aten.select.int, axis, len(views)))
            else:
                end = start + piece.shape[axis]
                views.append(self.aliases.view(whole, aten.slice.Tensor, axis, start, end))
                start = end
        return [self.aliases.tensor(view) for view in views]

    def strided_view(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        return self.aliases.tensor(self._strided(self.aliases[args[0]], *args[1:]))

    def _strided(self, alias: Alias, sizes: Sequence[Size], strides: Sequence[Size], offset: Size = None) -> Alias:
        """Record `as_strided` as a view of the root, since it may reach any element of the storage."""
        root = alias.root
        if offset is not None and root.storage.input is not None:
            raise UnsupportedError("as_strided names an offset into the storage of an input")
        offset = (alias.geometry.storage_offset() if offset is None else offset) - root.geometry.storage_offset()
        count = root.geometry.numel()
        last = offset + last_offset(sizes, strides)
        inside = statically_known_true(offset >= 0) and statically_known_true(last < count)
        if is_lazy(alias.geometry) or is_lazy(root.geometry):
            raise UnsupportedError("as_strided is taken of a tensor that is lazily conjugated or negated")
        if not inside or not is_dense(root.geometry) or root.geometry.dtype != alias.geometry.dtype:
            raise UnsupportedError("as_strided may reach outside its tensor")
        if not equal(offset, 0):
            flat = self.aliases.view(root, aten.as_strided.default, [count], [1])
            root = self.aliases.view(flat, aten.slice.Tensor, 0, offset, count)
        return self.aliases.view(root, aten.as_strided.default, sizes, strides)

    def reshape_in_place(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        """Record `t_`, `squeeze_` and the like, which make a tensor a view of what it was."""
        tensor, *rest = args
        old = self.aliases[tensor]
        if op is aten.as_strided_.default:
            new = self._strided(old, *rest)
        elif old.parent is None and old.storage.input is None and not old.storage.has_views:
            node = self.builder.call(functional_variant(op), self.aliases.read(old), *rest)
            new = Alias(TracedStorage(), value_of(node), node)
        else:
            new = self.aliases.view(old, functional_variant(op), *rest)
        self.aliases[tensor] = new
        op(*args, **kwargs)
        return tensor

    def resize(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        tensor, sizes = args
        if not same_sizes(tensor.shape, sizes) or kwargs.get("memory_format") is not None:
            options = {"dtype": tensor.dtype, "device": tensor.device, **kwargs}
            self._regrow(tensor, self.builder.call(aten.empty.memory_format, sizes, **options))
        return tensor

    def _regrow(self, tensor: Tensor, value: Node) -> None:
        """Give a tensor that has no elements the size, strides and elements of `value`."""
        old, new = self.aliases[tensor], value_of(value)
        if not equal(old.root.geometry.numel(), 0) or old.storage.input is not None:
            raise UnsupportedError("a tensor that is in use is resized")
        aten.as_strided_.default(aten.resize_.default(tensor, new.shape), new.shape, new.stride())
        self.aliases[tensor] = Alias(TracedStorage(), new, value)

    def copy(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        target, source = args[:2]
        if not isinstance(source, Tensor):
            return self.write(aten.fill_.Scalar, (target, source), {})
        if self.aliases[target].storage is self.aliases[source].storage and same_elements(target, source):
            alias = self.aliases[target]  # eager stores nothing, as at the end of `x[i] += y`
            self.aliases.note_write(alias, self.aliases.read(alias.root))
        else:
            self._check_overlap(op, [target], source)
            self.aliases.write(self.aliases[target], self.read(source))
        return target

    def write(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Record an in-place or `out=` operator as a functional call, and a write of its results."""
        written = written_arguments(op, args, kwargs)
        targets = list(leaves(written, Tensor))
        self._check_overlap(op, targets, (args, kwargs))
        values = self._call_variant(op, args, kwargs, targets)
        if values is None:
            values = self._items(self.call(on_copies, (op, *args), kwargs))
        for target, value in zip(targets, values):
            if same_sizes(target.shape, tensor_of(value).shape):
                self.aliases.write(self.aliases[target], value)
            elif tensor_of(value).dtype == target.dtype:
                self._regrow(target, value)
            else:
                raise UnsupportedError(f"{op} resizes its output")
        outputs, fresh = iter(written), iter(values[len(targets) :])
        results = [next(outputs) if each.alias_info else self.results(next(fresh)) for each in operators.results(op)]
        return results[0] if len(results) == 1 else tuple(results) or None

    def write_selected(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Record an operator that writes only the elements that an index or a mask selects."""
        target, *rest = args
        self.aliases[target].storage.has_selective_writes = True
        if not self.aliases[target].storage.holds_callers_values:
            return self.write(op, args, kwargs)
        self._check_overlap(op, [target], (args, kwargs))
        self.aliases.write_part(self.aliases[target], op, *self.read(rest), **self.read(kwargs))
        return target

    def _call_variant(self, op: Operator, args: Args, kwargs: Kwargs, targets: list[Tensor]) -> list[Node] | None:
        variant = functional_variant(op)
        if variant is None or (has_tag(op, _SEEDED) and not is_contiguous(targets[0])):
            return None  # the variant may fill a tensor in another order
        outs = {name for _, name in written_parameters(op)} & set(kwargs)
        if variant is aten.bernoulli.p:  # which has no default
            args = args[0], bind_arguments(op, args, kwargs)["p"]
        node = self.call(variant, args, {name: value for name, value in kwargs.items() if name not in outs})
        values = self._items(node) if isinstance(value_of(node), (tuple, list)) else [node]
        if outs and [tensor_of(value).dtype for value in values] != [target.dtype for target in targets]:
            return None  # the dtype of `out` may be the one to compute in
        return values

    def _check_overlap(self, op: Operator, targets: list[Tensor], operands: Any) -> None:
        """Refuse a write to memory that the call also reads. Eager raises, or its result depends on its loop order."""
        elementwise = has_tag(op, torch.Tag.pointwise)
        tensors = list(leaves(operands, Tensor))
        for target in targets:
            sharing = [each for each in tensors if may_overlap(self.aliases[target], self.aliases[each])]
            if len(sharing) > 1 or any(each is not target for each in sharing):
                if not (elementwise and all(same_elements(target, each) for each in sharing)):
                    raise UnsupportedError(f"{op} writes memory that it also reads")

    def lstm(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Only oneDNN knows the size of the workspace, and it gives none unless gradients are enabled."""
        *results, workspace = self.builder.fakes.run(op, args, kwargs)
        if not torch.is_grad_enabled():
            node = self.builder.add(op, self.read(args), {}, (*results, None))
            return *self.results(node)[:3], self.builder.fakes.alias(workspace)
        workspace = torch.empty(self.builder.fakes.unknown_size(), dtype=torch.uint8, device="cpu")
        node = self.builder.add(lstm_layer, self.read(args), {}, (*results, workspace))
        self.builder.define_sizes(node)
        return self.results(node)

    def batch_norm(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Record the writes to the running statistics in training, which the schema does not declare."""
        x, weight, bias, mean, variance, training, momentum, epsilon = args
        if mean is None and variance is None:
            return self.compute(aten._native_batch_norm_legit.no_stats, (x, weight, bias, *args[5:]), {})
        if mean is None or variance is None:
            return self.refuse(op, args, kwargs)
        if not training:
            return self.compute(aten._native_batch_norm_legit_no_training.default, (*args[:5], momentum, epsilon), {})
        node = self.call(aten._native_batch_norm_legit_functional.default, args, {})
        self.aliases.write(self.aliases[mean], self.builder.item(node, 3))
        self.aliases.write(self.aliases[variance], self.builder.item(node, 4))
        return tuple(self.results(self.builder.item(node, position)) for position in range(3))

    def cudnn_batch_norm(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Record the native batch norm instead, which fuses, and whose gradient needs no reserved space."""
        reserved = self.compute(aten.empty.memory_format, ([0],), {"dtype": torch.uint8, "device": args[0].device})
        return *self.batch_norm(op, args, kwargs), reserved

    def cudnn_batch_norm_backward(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        x, gradient, weight, *statistics, epsilon, _ = args
        operands = gradient, x, weight, *statistics, True, epsilon, [True] * 3
        return self.compute(aten.native_batch_norm_backward.default, operands, {})


def is_strided(value: object) -> bool:
    """Tell whether a value is a strided tensor of plain numbers. Only on the CPU may it be lazily conjugated."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return not ((is_lazy(value) and not value.is_cpu) or value.is_nested or value.is_quantized)


Handler = Callable[[Functionalizer, Operator, Args, Kwargs], Any]

_HANDLERS: dict[Operator, Handler] = {
    aten.lift_fresh.default: Functionalizer.constant,
    aten.lift_fresh_copy.default: Functionalizer.constant,
    aten.copy_.default: Functionalizer.copy,
    aten.resize_.default: Functionalizer.resize,
    aten.as_strided.default: Functionalizer.strided_view,
    aten._unsafe_view.default: Functionalizer.unsafe_view,
    aten.native_batch_norm.default: Functionalizer.batch_norm,
    aten._native_batch_norm_legit.default: Functionalizer.batch_norm,
    aten.cudnn_batch_norm.default: Functionalizer.cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: Functionalizer.cudnn_batch_norm_backward,
    aten.mkldnn_rnn_layer.default: Functionalizer.lstm,
    **dict.fromkeys([aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default], Functionalizer.pieces),
    **dict.fromkeys([aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default], Functionalizer.pieces),
}


@functools.cache
def _handler(op: Operator) -> Handler:
    name = name_of(op) if op.namespace == "aten" else ""
    if op in _HANDLERS:
        return _HANDLERS[op]
    if operators.is_composite(op):
        return Functionalizer.expand
    if name.startswith("_foreach_") and "out" not in str(op).rpartition(".")[2]:
        if name.removeprefix("_foreach_").removesuffix("_") in aten_properties.FOREACH_LOOPS:
            return Functionalizer.unroll
    if name in SELECTIVE:
        return Functionalizer.write_selected
    if op.is_view:
        if name in aten_properties.VIEWS:
            return Functionalizer.view
        return Functionalizer.compute if op.namespace == "prims" else Functionalizer.refuse
    if has_tag(op, torch.Tag.inplace_view) or name in aten_properties.MISLEADING_SCHEMA:
        return Functionalizer.reshape_in_place if name in aten_properties.IN_PLACE_VIEWS else Functionalizer.refuse
    return Functionalizer.write if written_parameters(op) else Functionalizer.compute


# The functional variants of in-place and `out=` operators

_IRREGULAR_VARIANTS = {
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.normal_.default: aten.normal_functional.default,
    aten._index_put_impl_.default: None,
}


@functools.cache
def functional_variant(op: Operator) -> Operator | None:
    """Find, by its schema, the operator that takes the same operands and returns what `op` writes."""
    if op in _IRREGULAR_VARIANTS or op.namespace != "aten":
        return _IRREGULAR_VARIANTS.get(op)
    name = name_of(op)
    declared = parameters(op)
    if name.endswith("_") and written_parameters(op) == ((0, "self"),):
        name = name[:-1]
    elif all(each.kwarg_only for each in declared if is_written(each)) and not has_tag(op, _SEEDED):
        declared = [each for each in declared if not is_written(each)]
    else:
        return None
    candidates = (each for each in overloads(name) if not written_parameters(each))
    return next((each for each in candidates if _signature(parameters(each)) == _signature(declared)), None)


def _signature(declared: list[Any]) -> list[tuple[str, object, str]]:
    return [(str(each.type), each.kwarg_only and each.name, repr(each.default_value)) for each in declared]


def written_arguments(op: Operator, args: Args, kwargs: Kwargs) -> list[Any]:
    return [args[position] if position < len(args) else kwargs.get(name) for position, name in written_parameters(op)]


# Foreach operators

_FOREACH_METHODS = {"maximum": "clamp_min", "minimum": "clamp_max"}  # the others have their operators' names


def _foreach_step(name: str, position: int, args: Args, kwargs: Kwargs) -> Tensor:
    stem = name.removesuffix("_")
    first, *rest = (arg[position] if isinstance(arg, (list, tuple)) else arg for arg in args)
    if stem in ("addcdiv", "addcmul") and len(rest) == 3:
        value = rest.pop()
        kwargs = kwargs | {"value": value[position].item() if isinstance(value, Tensor) else value}
    if stem == "norm":
        return torch.linalg.vector_norm(first, **dict(zip(("ord", "dtype"), rest)))
    if not isinstance(first, Tensor):
        return torch.pow(first, *rest)
    return getattr(first, name.replace(stem, _FOREACH_METHODS.get(stem, stem)))(*rest, **kwargs)
