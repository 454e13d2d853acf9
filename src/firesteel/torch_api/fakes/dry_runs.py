"""Infers the results of a CPU operator by a dry run on zeros, where that is quick.

The answer has eager's own strides and passes eager's own checks, which torch's fake kernels only approximate.
Those kernels also import sympy and torch._dynamo, which take longer than compiling a small model does.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.platform import current_platform
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.dispatch_modes import bypassing_modes
from firesteel.torch_api.operators import Operator, name_of
from firesteel.torch_api.symbolic import SYMBOLIC, constant_of, hint_of, unbacked_scalars

SMALL = 1 << 12  # elements; a larger elementwise call runs on a miniature of its operands
MAX_WORK = 1 << 22  # elements read or written, which is a few milliseconds
FMAS_PER_ELEMENT = 64  # multiply-adds that take as long as moving one element


class TensorSpec(NamedTuple):
    sizes: Sequence[Any]
    strides: Sequence[Any]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> TensorSpec:
        return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype)


Strategy = Callable[[Operator, Sequence[Any], dict[str, Any]], Any]


def dry_run(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the TensorSpec of each result, or None. The operator is ATen's, and writes at most its first operand."""
    strategy = _strategy_for(op)
    if strategy is None or _is_sized_by_data(op, args):
        return None
    try:
        with bypassing_modes():
            return strategy(op, args, kwargs)
    except synchronous(Exception):  # either the call is wrong or zeros do not suit it, and the fake kernel knows which
        return None


def _is_sized_by_data(op: Operator, args: Any) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags


def _zeros(layout: TensorSpec) -> Tensor:
    length = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(layout.sizes, layout.strides))
    if length <= SMALL:
        return torch.zeros(length, dtype=layout.dtype, device="cpu").as_strided(layout.sizes, layout.strides)
    pages = current_platform().map_memory(length * layout.dtype.itemsize)
    return torch.frombuffer(pages, dtype=layout.dtype).as_strided(layout.sizes, layout.strides)


def _run(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], layout: Callable[[Tensor], TensorSpec]) -> Any:
    args, kwargs = map_leaves(lambda tensor: _zeros(layout(tensor)), (args, kwargs), Tensor)
    return map_leaves(TensorSpec.of, op(*args, **kwargs), Tensor)


# Elementwise operators cost the same at any size


def _elementwise(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    sizes = _broadcast([tensor.shape for tensor in leaves((args, kwargs), Tensor)])
    if math.prod(sizes) <= SMALL:
        return _run(op, args, kwargs, TensorSpec.of)
    result = _run(op, args, kwargs, _miniature)
    if type(result) is not TensorSpec or result.sizes != tuple(min(size, 2) for size in sizes):
        return None
    return _dense(sizes, result)


def corrected_strides(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], made: Any) -> list[Any] | None:
    """Return eager's strides for an elementwise result of symbolic size, if torch's fake kernel has given others.

    That kernel misplaces axes of size 1, whose strides decide the memory format of a later convolution.
    """
    if _strategy_for(op) is not _elementwise or not isinstance(made, Tensor) or made.ndim < 2:
        return None
    ones = [constant_of(size) for size in made.shape if hint_of(size) == 1]
    if {*map(type, ones)} != {int} or unbacked_scalars((args, kwargs, made)):
        return None
    try:
        with bypassing_modes():
            args, kwargs = map_leaves(hint_of, (args, kwargs), SYMBOLIC)
            eager, ours = _run(op, args, kwargs, _miniature), _miniature(made)
    except synchronous(Exception):
        return None
    if list(eager.sizes) != ours.sizes or list(eager.strides) == ours.strides or 0 in ours.sizes:
        return None
    if any(size > 1 and a != b for size, a, b in zip(ours.sizes, ours.strides, eager.strides)):
        return None
    # Each stride of a dense tensor is that of a longer axis, or the number of its elements.
    extents = {stride: made.stride(axis) for axis, stride in enumerate(ours.strides) if ours.sizes[axis] > 1}
    extents[math.prod(ours.sizes)] = made.numel()
    return [extents[each] for each in eager.strides] if extents.keys() >= set(eager.strides) else None


def _broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    sizes = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        (size,) = set(column) - {1} or {1}
        sizes.append(size)
    return tuple(reversed(sizes))


def _miniature(tensor: Tensor) -> TensorSpec:
    """Shrink each size to at most 2. The strides keep their order, their zeros and whether they leave gaps."""
    layout = TensorSpec(list(map(hint_of, tensor.shape)), list(map(hint_of, tensor.stride())), tensor.dtype)
    spread = [size if stride else 1 for size, stride in zip(layout.sizes, layout.strides)]
    packed = _dense(spread, layout).strides
    gap = 1 if all(size == 1 or old == new for size, old, new in zip(spread, layout.strides, packed)) else 2
    strides = _dense([min(size, 2) for size in spread], layout).strides
    return layout._replace(
        sizes=[min(size, 2) for size in layout.sizes],
        strides=[new * gap if old else 0 for old, new in zip(layout.strides, strides)],
    )


def _dense(sizes: Sequence[int], like: TensorSpec) -> TensorSpec:
    """Lay `sizes` out without gaps, in the axis order of `like`."""
    strides = [0] * len(sizes)
    step = 1
    for axis in sorted(range(len(sizes)), key=lambda axis: (like.strides[axis], like.sizes[axis] != 1, -axis)):
        strides[axis] = step
        step *= max(sizes[axis], 1)
    return TensorSpec(tuple(sizes), tuple(strides), like.dtype)


def _gemm(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a GEMM is contiguous, whatever the strides of its operands."""
    *addend, left, right = args
    sizes = (*left.shape[:-1], right.shape[-1])
    if (*left.shape[:-2], left.shape[-1]) != right.shape[:-1] or 0 in (*sizes, left.shape[-1]):
        return None
    if addend and _broadcast([addend[0].shape, sizes]) != sizes:
        return None
    dtype = _run(op, args, kwargs, _miniature).dtype
    return _dense(sizes, TensorSpec(sizes, range(len(sizes), 0, -1), dtype))


# The others run at full size, if an upper bound on their work allows


def _within(work: Callable[..., float]) -> Strategy:
    def strategy(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return _run(op, args, kwargs, TensorSpec.of) if work(*args, **kwargs) <= MAX_WORK else None

    return strategy


def _variance(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """torch's function makes a Python warning of too few elements. The bare operator would print it."""
    return _within(_operands)(getattr(torch, name_of(op)), args, kwargs)


def _operands(*args: Any, **kwargs: Any) -> int:
    """Bound the work of an operator whose result is no larger than its operands. An empty axis counts as 1."""
    return sum(math.prod(max(size, 1) for size in tensor.shape) for tensor in leaves((args, kwargs), Tensor)) // 2


def _range(first: float, end: float | None = None, step: float = 1, **kwargs: Any) -> float:
    return first if end is None else (end - first) / step


def _rows(table: Tensor, *args: Any, **kwargs: Any) -> int:
    """Bound the work of a lookup, which at worst takes the largest slice of the table for each index."""
    indices = _broadcast([index.shape for index in leaves((args, kwargs), Tensor)])
    return math.prod(indices) * table.numel() // min((size for size in table.shape if size > 1), default=1)


def _padded(tensor: Tensor, padding: Sequence[int], *args: Any) -> int:
    margins = itertools.chain(map(sum, zip(padding[::2], padding[1::2])), itertools.repeat(0))
    return math.prod(size + margin for size, margin in zip(reversed(tensor.shape), margins))


def _convolution(
    image: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, _: Any, transposed: bool, *rest: Any
) -> float:
    if transposed:
        return math.inf
    positions = image.shape[0] * math.prod(size + 2 * max(padding) for size in image.shape[2:])
    return positions / math.prod(stride) * max(weight.numel() / FMAS_PER_ELEMENT, weight.shape[0])


def _attention(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> int:
    return query.numel() * max(key.shape[2] // FMAS_PER_ELEMENT, 1)


_NO_LARGER = """
    _log_softmax _log_softmax_backward_data _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _safe_softmax _softmax _softmax_backward_data _weight_norm_interface all amax
    amin aminmax any argmax argmin avg_pool2d avg_pool2d_backward avg_pool3d binary_cross_entropy
    binary_cross_entropy_with_logits cat channel_shuffle cummax cummin cumprod cumsum diagonal_scatter dot flip gather
    glu index_add index_add_ index_copy index_copy_ linalg_vector_norm logsumexp max max_pool2d_with_indices
    max_pool2d_with_indices_backward max_pool3d_with_indices mean min mse_loss mse_loss_backward mv native_batch_norm
    native_batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm
    native_layer_norm_backward nll_loss_backward nll_loss_forward pixel_shuffle prod roll scatter scatter_add
    select_scatter slice_scatter smooth_l1_loss sort stack sum topk tril triu
    """
_ELEMENTWISE = """
    _prelu_kernel _to_copy clone copy_ elu elu_backward empty_like fill_ floor_divide full_like gelu gelu_backward
    hardsigmoid hardswish hardtanh leaky_relu leaky_relu_backward masked_fill masked_fill_ mish ones_like softplus
    hardsigmoid_ hardswish_ hardtanh_ leaky_relu_ scalar_tensor silu_ zero_ zeros_like
    """
_SIZED = """
    empty empty_strided full new_empty new_empty_strided new_full new_ones new_zeros ones select_backward slice_backward
    zeros
    """
_RESIZED = "_adaptive_avg_pool2d upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d"
_FAMILIES: dict[str, Strategy] = {
    _NO_LARGER: _within(_operands),
    _ELEMENTWISE: _elementwise,
    _SIZED: _within(lambda *args, **_: math.prod(next(arg for arg in args if isinstance(arg, (tuple, list))))),
    _RESIZED: _within(lambda x, sizes, *_: x.numel() + math.prod(x.shape[: -len(sizes)]) * math.prod(sizes)),
    "std std_mean var var_mean": _variance,
    "mm bmm addmm baddbmm": _gemm,
    "index index_select": _within(_rows),
    "_grouped_mm": _within(lambda *args, **kwargs: 0),  # with offsets of zero, every group is empty
    "arange": _within(_range),
    "constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d": _within(_padded),
    "repeat": _within(lambda x, counts: x.numel() * math.prod(counts)),
    "convolution": _within(_convolution),
    "embedding _embedding_bag _embedding_bag_forward_only": _within(
        lambda table, indices, *_: indices.numel() * table.shape[1]
    ),
    "_scaled_dot_product_flash_attention_for_cpu": _within(_attention),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _within(lambda _, *args, **__: 2 * _attention(*args)),
}
STRATEGIES = {name: strategy for names, strategy in _FAMILIES.items() for name in names.split()}


@functools.cache
def _strategy_for(op: Operator) -> Strategy | None:
    is_elementwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return _elementwise if is_elementwise else STRATEGIES.get(name_of(op))
