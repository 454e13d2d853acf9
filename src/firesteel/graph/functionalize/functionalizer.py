"""Records the ATen calls that code makes on fake tensors, as a graph with no mutation.

The recorder sits below autocast and autograd, so both do just what they do in eager mode.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.functionalize import functional_variants
from firesteel.graph.functionalize.aliasing import Alias, Memory, Storage, holds_callers_values, may_overlap
from firesteel.graph.geometry import dense_order, equal, is_contiguous, same_elements, same_sizes
from firesteel.graph.nodes import UnsupportedError, bind, has_tag
from firesteel.runtime.ops.functional import lstm_layer, on_copies
from firesteel.runtime.ops.partial_writes import SELECTIVE
from firesteel.support.fx_nodes import value_of
from firesteel.support.strides import last_offset
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import CPU, Observer
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.symbolic import SYMBOLIC, statically_known_true
from firesteel.torch_api.tracing import is_fake

aten = torch.ops.aten
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Recorder(Observer):
    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self.builder, self.memory = builder, Memory(builder)

    def observe(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        if args and isinstance(args[0], (int, float, *SYMBOLIC)) and (op.is_view or op is aten._to_copy.default):
            args = self._wrapped(args[0]), *args[1:]  # as the rules of `vmap` pass them
        return _handler(op)(self, op, args, kwargs)

    def _wrapped(self, number: Any) -> Tensor:
        dtype = torch.float64 if isinstance(number, (float, torch.SymFloat)) else torch.int64
        return self.results(self.builder.call(aten.scalar_tensor.default, number, dtype=dtype, device=CPU))

    def read(self, value: Any) -> Any:
        """Replace the tensors in a nested value by their present nodes."""
        return map_leaves(lambda leaf: self.memory.read(self.memory[leaf]) if isinstance(leaf, Tensor) else leaf, value)

    def call(self, op: Any, args: Args, kwargs: Kwargs) -> Node:
        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            raise UnsupportedError("a draw from an explicit generator")
        node = self.builder.call(op, *self.read(args), **self.read(kwargs))
        for result in leaves(value_of(node)):
            if not (is_plain(result) or result is None or isinstance(result, (int, float, *SYMBOLIC))):
                raise UnsupportedError(f"{op} gives something other than dense tensors and numbers")
        return node

    def results(self, node: Node) -> Any:
        """What the traced code gets for a node whose tensors are all new."""
        value = value_of(node)
        if isinstance(value, Tensor):
            return self.memory.fresh(node)
        if isinstance(value, (tuple, list)):
            items = (
                None if item is None else self.results(self.builder.item(node, at)) for at, item in enumerate(value)
            )
            return list(items) if isinstance(value, list) else tuple(items)
        return value

    # Handlers, one for each kind of operator

    def compute(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        return self.results(self.call(op, args, kwargs))

    def refuse(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        raise UnsupportedError(f"{op} has no functional form")

    def expand(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Autograd expands these itself, but inference mode leaves autograd out."""
        with self:
            return operators.expand_composite(op, args, kwargs, symbolic=self.builder.fakes.symbolic)

    def unroll(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        with self:
            results = functional_variants.unroll_foreach(op, args, kwargs)
        if results is None:  # here below autograd, nothing else counts the writes
            torch.autograd.graph.increment_version(args[0])
        return results

    def constant(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        (data,) = args
        if is_fake(data):
            return data
        return self.memory.fresh(self.builder.constant(data, op(data)))

    def view(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        if op is aten._reshape_alias.default:
            op, args = aten.view.default, args[:2]
        return self.memory.tensor(self.memory.view(self.memory[args[0]], op, *args[1:]))

    def unsafe_view(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        """Its operand is a temporary that nobody else holds, so the result counts as new."""
        return self.results(self.call(aten.view.default, args, kwargs))

    def pieces(self, op: Operator, args: Args, kwargs: Kwargs) -> list[Tensor]:
        """`split` and `unbind`, as one view for each piece."""
        whole, axis = self.memory[args[0]], bind(op, args, kwargs)["dim"]
        views: list[Alias] = []
        start = 0
        for piece in self.builder.fakes.run(op, (whole.geometry, *args[1:]), kwargs):
            self.builder.check(self.builder.fakes.new_checks())
            if op is aten.unbind.int:
                views.append(self.memory.view(whole, aten.select.int, axis, len(views)))
            else:
                end = start + piece.shape[axis]
                views.append(self.memory.view(whole, aten.slice.Tensor, axis, start, end))
                start = end
        return [self.memory.tensor(view) for view in views]

    def strided_view(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        return self.memory.tensor(self._strided(self.memory[args[0]], *args[1:]))

    def _strided(self, alias: Alias, sizes: Any, strides: Any, offset: Any = None) -> Alias:
        """`as_strided` may reach any element of the storage, so it starts from the root."""
        root = alias.root
        if offset is not None and root.storage.input is not None:
            raise UnsupportedError("as_strided names an offset into the storage of an input")
        offset = (alias.geometry.storage_offset() if offset is None else offset) - root.geometry.storage_offset()
        last, count = offset + last_offset(sizes, strides), root.geometry.numel()
        inside = statically_known_true(offset >= 0) and statically_known_true(last < count)
        if not inside or dense_order(root.geometry) is None or root.geometry.dtype != alias.geometry.dtype:
            raise UnsupportedError("as_strided may reach outside its tensor")
        if not equal(offset, 0):
            flat = self.memory.view(root, aten.as_strided.default, [count], [1])
            root = self.memory.view(flat, aten.slice.Tensor, 0, offset, count)
        return self.memory.view(root, aten.as_strided.default, sizes, strides)

    def reshape_in_place(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        """`t_`, `squeeze_` and their kind make a tensor a view of what it was."""
        tensor, *rest = args
        old = self.memory[tensor]
        if op is aten.as_strided_.default:
            new = self._strided(old, *rest)
        elif old.parent is None and old.storage.input is None and not old.storage.has_views:
            node = self.builder.call(functional_variants.functional_twin(op), self.memory.read(old), *rest)
            new = Alias(Storage(), value_of(node), node)
        else:
            new = self.memory.view(old, functional_variants.functional_twin(op), *rest)
        self.memory[tensor] = new
        op(*args, **kwargs)
        return tensor

    def resize(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        tensor, sizes = args
        if not same_sizes(tensor.shape, sizes) or kwargs.get("memory_format") is not None:
            blank = self.builder.call(
                aten.empty.memory_format, sizes, dtype=tensor.dtype, device=tensor.device, **kwargs
            )
            self._regrow(tensor, blank)
        return tensor

    def _regrow(self, tensor: Tensor, value: Node) -> None:
        """Give a tensor that has no elements the size, strides and elements of `value`."""
        old, new = self.memory[tensor], value_of(value)
        if not equal(old.root.geometry.numel(), 0) or old.storage.input is not None:
            raise UnsupportedError("a tensor that is in use is resized")
        aten.as_strided_.default(aten.resize_.default(tensor, new.shape), new.shape, new.stride())
        self.memory[tensor] = Alias(Storage(), new, value)

    def copy(self, op: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        target, source = args[:2]
        if not isinstance(source, Tensor):
            return self.write(aten.fill_.Scalar, (target, source), {})
        if self.memory[target].storage is self.memory[source].storage and same_elements(target, source):
            alias = self.memory[target]  # eager stores nothing, as at the end of `x[i] += y`
            self.memory.note_write(alias, self.memory.read(alias.root))
        else:
            self._check_overlap(op, [target], source)
            self.memory.write(self.memory[target], self.read(source))
        return target

    def write(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        written = functional_variants.written_arguments(op, args, kwargs)
        targets = [each for each in leaves(written) if each is not None]
        self._check_overlap(op, targets, (args, kwargs))
        values = self._through_twin(op, args, kwargs, targets)
        if values is None:
            node = self.call(on_copies, (op, *args), kwargs)
            values = [self.builder.item(node, position) for position in range(len(value_of(node)))]
        for target, value in zip(targets, values):
            if same_sizes(target.shape, value_of(value).shape):
                self.memory.write(self.memory[target], value)
            elif value_of(value).dtype == target.dtype:
                self._regrow(target, value)
            else:
                raise UnsupportedError(f"{op} resizes its output")
        outputs, fresh = iter(written), iter(values[len(targets) :])
        results = [next(outputs) if each.alias_info else self.results(next(fresh)) for each in operators.results(op)]
        return results[0] if len(results) == 1 else tuple(results) or None

    def write_selected(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """The operator writes only the elements that an index or a mask selects."""
        target, *rest = args
        if not holds_callers_values(self.memory[target].storage):
            return self.write(op, args, kwargs)
        self._check_overlap(op, [target], (args, kwargs))
        self.memory.update(self.memory[target], op, *self.read(rest), **self.read(kwargs))
        return target

    def _through_twin(self, op: Operator, args: Args, kwargs: Kwargs, targets: list[Tensor]) -> list[Node] | None:
        twin = functional_variants.functional_twin(op)
        if twin is None or (has_tag(op, torch.Tag.nondeterministic_seeded) and not is_contiguous(targets[0])):
            return None  # the twin may fill a tensor in another order
        outs = {name for _, name in operators.written_parameters(op)} & set(kwargs)
        if twin is aten.bernoulli.p:  # which has no default
            args = args[0], bind(op, args, kwargs)["p"]
        node = self.call(twin, args, {name: value for name, value in kwargs.items() if name not in outs})
        many = isinstance(value_of(node), (tuple, list))
        values = [self.builder.item(node, at) for at in range(len(value_of(node)))] if many else [node]
        if outs and [value_of(value).dtype for value in values] != [target.dtype for target in targets]:
            return None  # the dtype of `out` may be the one to compute in
        return values

    def _check_overlap(self, op: Operator, targets: list[Tensor], operands: Any) -> None:
        """Eager raises, or gives what its loop order happens to, where a functional call would see old values."""
        elementwise = has_tag(op, torch.Tag.pointwise)
        tensors = [each for each in leaves(operands) if isinstance(each, Tensor)]
        for target in targets:
            sharing = [each for each in tensors if may_overlap(self.memory[target], self.memory[each])]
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
        self.builder.bind_sizes(node)
        return self.results(node)

    def batch_norm(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """It updates the running statistics in training, whatever its schema says."""
        x, weight, bias, mean, variance, training, momentum, epsilon = args
        if mean is None and variance is None:
            return self.compute(aten._native_batch_norm_legit.no_stats, (x, weight, bias, *args[5:]), {})
        if mean is None or variance is None:
            return self.refuse(op, args, kwargs)
        if not training:
            return self.compute(aten._native_batch_norm_legit_no_training.default, (*args[:5], momentum, epsilon), {})
        node = self.call(aten._native_batch_norm_legit_functional.default, args, {})
        self.memory.write(self.memory[mean], self.builder.item(node, 3))
        self.memory.write(self.memory[variance], self.builder.item(node, 4))
        return tuple(self.results(self.builder.item(node, position)) for position in range(3))

    def cudnn_batch_norm(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """What a batch norm becomes on a GPU. The plain one fuses, and its gradient needs no reserved space."""
        reserved = self.compute(aten.empty.memory_format, ([0],), {"dtype": torch.uint8, "device": args[0].device})
        return *self.batch_norm(op, args, kwargs), reserved

    def cudnn_batch_norm_backward(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        x, gradient, weight, *statistics, epsilon, _ = args
        operands = gradient, x, weight, *statistics, True, epsilon, [True] * 3
        return self.compute(aten.native_batch_norm_backward.default, operands, {})


def is_plain(value: Any) -> bool:
    """Whether a value is a dense tensor whose memory holds its elements as they are."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return not (value.is_conj() or value.is_neg() or value.is_nested or value.is_quantized)


Handler = Callable[[Recorder, Operator, Args, Kwargs], Any]

_HANDLERS: dict[Operator, Handler] = {
    aten.lift_fresh.default: Recorder.constant,
    aten.lift_fresh_copy.default: Recorder.constant,
    aten.copy_.default: Recorder.copy,
    aten.resize_.default: Recorder.resize,
    aten.as_strided.default: Recorder.strided_view,
    aten._unsafe_view.default: Recorder.unsafe_view,
    aten.native_batch_norm.default: Recorder.batch_norm,
    aten._native_batch_norm_legit.default: Recorder.batch_norm,
    aten.cudnn_batch_norm.default: Recorder.cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: Recorder.cudnn_batch_norm_backward,
    aten.mkldnn_rnn_layer.default: Recorder.lstm,
    aten.unbind.int: Recorder.pieces,
    aten.split.Tensor: Recorder.pieces,
    aten.split_with_sizes.default: Recorder.pieces,
    aten.unsafe_split.Tensor: Recorder.pieces,
    aten.unsafe_split_with_sizes.default: Recorder.pieces,
}
_VIEWS = """
    _reshape_alias alias detach diagonal expand permute select slice squeeze t transpose unfold unsqueeze view
    view_as_complex view_as_real
    """.split()
_IN_PLACE_VIEWS = "as_strided_ squeeze_ t_ transpose_ unsqueeze_".split()
# These write their arguments behind their schemas' backs, or give tensors that have no memory.
_REFUSED = """
    _efficientzerotensor batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_update_stats
    miopen_batch_norm record_stream
    """.split()


@functools.cache
def _handler(op: Operator) -> Handler:
    name = operators.name_of(op) if op.namespace == "aten" else ""
    if op in _HANDLERS:
        return _HANDLERS[op]
    if operators.is_composite(op):
        return Recorder.expand
    if functional_variants.is_foreach(op):
        return Recorder.unroll
    if name in SELECTIVE:
        return Recorder.write_selected
    if op.is_view:
        return Recorder.view if name in _VIEWS else Recorder.compute if op.namespace == "prims" else Recorder.refuse
    if has_tag(op, torch.Tag.inplace_view) or name in _REFUSED:
        return Recorder.reshape_in_place if name in _IN_PLACE_VIEWS else Recorder.refuse
    return Recorder.write if operators.written_parameters(op) else Recorder.compute
