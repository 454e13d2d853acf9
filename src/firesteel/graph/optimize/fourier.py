"""Prunes real FFTs whose spectrum is cut short, as in a Fourier layer or a low-pass filter. They stay library calls.

A transform over several axes is a real one along the last, and a complex one over the others. That one is needed only
for the *prefix* of frequencies that is read, or that is not zero. All that changes is the order of sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import contiguous_strides
from firesteel.graph.nodes import is_pointwise, named_arguments
from firesteel.graph.optimize.rewrite import replace
from firesteel.graph.optimize.simplify import eliminate_dead_code
from firesteel.report.counters import count
from firesteel.runtime.ops.screening import screened
from firesteel.support.fx_nodes import args_of, has_effect, is_backward, is_tensor, operand, tensor_of
from firesteel.support.trees import map_leaves

aten = torch.ops.aten
_SCATTERS = aten.slice_scatter.default, aten.slice_backward.default
MOST_STEPS = 24  # between a transform and the slices that bound it


def prune_transforms(builder: GraphBuilder) -> None:
    rewrites = {aten._fft_r2c.default: _forward, aten._fft_c2r.default: _inverse, aten._fft_c2c.default: _real_part}
    pruned = []
    transforms = [each for each in builder.graph.nodes if each.target in rewrites]
    if transforms and any(is_backward(each) and has_effect(each) for each in builder.graph.nodes):
        transforms = [each for each in transforms if not is_backward(each)]  # that pass must not fail, and run again
    for node in transforms:
        if node.users and (value := tensor_of(node)).is_cpu and _is_static(node) and (axes := args_of(node)[1]):
            if rewrites[node.target](_Axis(builder, axes[-1] % value.ndim - value.ndim), node):
                count("transforms_pruned")
                pruned.append(node)
                eliminate_dead_code(builder)
    for node in set(pruned).intersection(builder.graph.nodes):  # it stayed in case it fails, as its successor would
        if not node.users:
            builder.graph.erase_node(node)


def _is_static(node: Node) -> bool:
    nodes = node, *node.all_input_nodes
    return all(is_tensor(each) and all(type(size) is int and size for size in tensor_of(each).shape) for each in nodes)


def _forward(axis: _Axis, node: Node) -> bool:
    signal, axes, norm, is_onesided = args_of(node)
    length, readers = axis.demand(node, MOST_STEPS)
    if len(axes) < 2 or not is_onesided or not 0 < 2 * length <= axis.size(node):
        return False
    builder = axis.builder
    with builder.before(node):
        half = builder.call(aten._fft_r2c.default, signal, axes[-1:], norm, True)
        axis.known[node] = _across(builder, axis.sliced(half, 0, length), axes[:-1], norm, is_forward=True)
    for reader in sorted(readers):
        with builder.before(reader):
            axis.known[reader] = axis.prefix(reader, axis.size(reader))
    for reader in readers:
        replace(builder, reader, axis.known[reader])
    return True


def _inverse(axis: _Axis, node: Node) -> bool:
    spectrum, axes, norm, size = args_of(node)
    if len(axes) < 2 or not 0 < 2 * (length := axis.support(spectrum)) <= min(axis.size(spectrum), size // 2 + 1):
        return False
    with axis.builder.before(node):
        signal = _from_prefix(axis, axis.prefix(spectrum, length), axes, norm, size)
    replace(axis.builder, node, signal)
    return True


def _real_part(axis: _Axis, node: Node) -> bool:
    """The gradient of a real transform is the real part of a complex one, half of whose operand is zeros.

    A real transform gives that too, if the frequencies that it counts twice are halved.
    """
    spectrum, axes, norm, is_forward = args_of(node)
    builder, size = axis.builder, axis.size(node)
    readers = [each for pairs in node.users for each in pairs.users]
    is_real_part = lambda each: each.target is aten.select.int and each.args[1:] in ((-1, 0), (tensor_of(each).ndim, 0))
    if is_forward or any(each.target is not aten.view_as_real.default for each in node.users):
        return False
    most = size // 2 + 1 if len(axes) == 1 else (size // 2 + 1) // 2
    if not all(map(is_real_part, readers)) or not 0 < (length := axis.support(spectrum)) <= most:
        return False
    with builder.before(node):
        part, stop = axis.prefix(spectrum, length), min(length, (size + 1) // 2)
        if stop > 1:
            halved = builder.call(aten.mul.Tensor, axis.sliced(part, 1, stop), 0.5)
            part = builder.call(aten.slice_scatter.default, builder.contiguous(part), halved, axis.number, 1, stop)
        signal = _from_prefix(axis, part, axes, norm, size)
    for reader in readers:
        replace(builder, reader, signal)
    return True


def _from_prefix(axis: _Axis, part: Node, axes: Sequence[int], norm: int, size: int) -> Node:
    builder = axis.builder
    part = _across(builder, part, axes[:-1], norm, is_forward=False) if len(axes) > 1 else _in_range(builder, part)
    padding = [0, 0] * (-1 - axis.number) + [0, size // 2 + 1 - axis.size(part)]
    half = builder.contiguous(builder.call(aten.constant_pad_nd.default, part, padding))
    return builder.call(aten._fft_c2r.default, half, axes[-1:], norm, size)


def _across(builder: GraphBuilder, part: Node, axes: Sequence[int], norm: int, *, is_forward: bool) -> Node:
    """The complex transform. Its axes are made innermost, or ATen would copy its operand to that end."""
    value = tensor_of(part)
    order = [*(each for each in range(value.ndim) if each not in axes), *axes]
    return builder.call(aten._fft_c2c.default, _in_range(builder, part, order), list(axes), norm, is_forward)


def _in_range(builder: GraphBuilder, part: Node, order: Sequence[int] | None = None) -> Node:
    """Copy a prefix, or leave the call to eager: where a NaN or an overflow spreads depends on the algorithm."""
    value = tensor_of(part)
    pairs = builder.call(aten.view_as_real.default, builder.copy(part, value, contiguous_strides(value.shape, order)))
    checks = {"nans": True, "infinities": True, "limit": math.sqrt(torch.finfo(value.dtype).max)}
    checked = builder.add(screened, (pairs, [], None), checks, builder.fakes.like(tensor_of(pairs)))
    return builder.call(aten.view_as_complex.default, checked)


class _Axis:
    """Follows one axis, counted from the last, through slices, their inverses, padding and pointwise operators."""

    def __init__(self, builder: GraphBuilder, number: int) -> None:
        self.builder, self.number = builder, number
        self.known: dict[Node, Node] = {}  # prefixes that are long enough for all who ask
        self.demand, self.support, self.prefix = cache(self._demand), cache(self._support), cache(self._prefix)

    def size(self, node: Node) -> int:
        shape = tensor_of(node).shape
        return shape[self.number] if len(shape) >= -self.number else 1

    def sliced(self, node: Node, start: int, stop: int) -> Node:
        if (start, stop) == (0, self.size(node)):
            return node
        return self.builder.call(aten.slice.Tensor, node, tensor_of(node).ndim + self.number, start, stop)

    def sources(self, node: Node) -> dict[Node, int] | None:
        """Return the operands that span the axis, each with the node's position of its first element there.

        Return None unless the node's elements at a position come from its operands' at the same one.
        """
        if has_effect(node) or not _is_static(node):
            return None
        if node.target is aten.full.default:
            return {}
        if node.target is aten.constant_pad_nd.default:
            return {operand(node): self.padding(node)[-2 * self.number - 2]}
        if node.target is aten.slice.Tensor or node.target in _SCATTERS:
            named, part = named_arguments(node), operand(node, int(node.target is aten.slice_scatter.default))
            whole = part if node.target is aten.slice.Tensor else node
            start = slice(named["start"], None).indices(self.size(whole))[0] if self.is_along(node) else 0
            if named["step"] != 1 or len(node.all_input_nodes) < sum(map(is_tensor, node.args)):
                return None
            return {operand(node): 0} | {part: start if whole is node else -start}
        if is_pointwise(node) and node.target is not aten.copy.default:
            return {each: 0 for each in node.all_input_nodes if self.size(each) == self.size(node)}
        return None

    def padding(self, node: Node) -> list[int]:
        """Return a pad's amounts for every axis, the last one first."""
        amounts = list(args_of(node)[1])
        return amounts + [0] * (2 * tensor_of(node).ndim - len(amounts))

    def is_along(self, node: Node) -> bool:
        rank = tensor_of(node).ndim
        return named_arguments(node)["dim"] % rank - rank == self.number

    def _demand(self, node: Node, steps: int) -> tuple[int, set[Node]]:
        """Return how long a prefix of a node is read, and the slices at which it stops shrinking."""
        longest, readers = 0, set[Node]()
        for user in node.users:
            if not steps or node not in (starts := self.sources(user) or {}):
                return self.size(node), readers
            wanted, beyond = self.demand(user, steps - 1)
            readers |= {user} if wanted == self.size(user) else beyond
            longest = max(longest, wanted - starts[node])
        return min(longest, self.size(node)), readers

    def _support(self, node: Node, steps: int = MOST_STEPS) -> int:
        """Return the length of the prefix after which a node is zeros."""
        pads_zeros = node.target is aten.constant_pad_nd.default and not named_arguments(node)["value"]
        is_sum = node.target is aten.add.Tensor and not node.kwargs and all(map(is_tensor, node.args))
        keeps_zeros = is_sum or pads_zeros or node.target in (aten.slice.Tensor, aten.clone.default, *_SCATTERS)
        if node.target is aten.full.default and node.args[1] == 0:
            return 0
        if not (steps and keeps_zeros) or (starts := self.sources(node)) is None:
            return self.size(node)
        if len(starts) < len(node.all_input_nodes):  # one is broadcast
            return self.size(node)
        ends = [start + length for each, start in starts.items() if (length := self.support(each, steps - 1))]
        return min(max([0, *ends]), self.size(node))

    def _prefix(self, node: Node, length: int, steps: int = MOST_STEPS) -> Node:
        """Compute the first elements of a node from the first elements of its operands."""
        builder = self.builder
        if node in self.known or not steps or (starts := self.sources(node)) is None:
            return self.sliced(self.known.get(node, node), 0, length)
        lengths = {each: min(length - start, self.size(each)) for each, start in starts.items()}
        parts = {each: self.prefix(each, kept, steps - 1) for each, kept in lengths.items() if kept > 0}
        sizes = list(tensor_of(node).shape)
        sizes[self.number] = length
        options = {"dtype": tensor_of(node).dtype, "device": tensor_of(node).device}
        if node.target is aten.full.default:
            return builder.call(node.target, sizes, node.args[1], **options)
        if node.target is aten.constant_pad_nd.default:
            if (part := operand(node)) not in parts:
                return self.sliced(node, 0, length)
            padding = self.padding(node)
            padding[-2 * self.number - 1] = length - starts[part] - lengths[part]
            return builder.call(node.target, parts[part], padding, *node.args[2:])
        if node.target is aten.slice.Tensor and self.is_along(node):
            return self.sliced(parts[operand(node)], -starts[operand(node)], lengths[operand(node)])
        if node.target in _SCATTERS:
            named, has_base = named_arguments(node), node.target is aten.slice_scatter.default
            base = parts[operand(node)] if has_base else builder.call(aten.full.default, sizes, 0, **options)
            if (part := operand(node, int(has_base))) not in parts:
                return base
            bounds = (
                (starts[part], starts[part] + lengths[part]) if self.is_along(node) else (named["start"], named["end"])
            )
            return builder.call(
                aten.slice_scatter.default, builder.contiguous(base), parts[part], named["dim"], *bounds
            )
        args, kwargs = map_leaves(lambda each: parts.get(each, each), (node.args, node.kwargs), Node)
        return builder.call(node.target, *args, **kwargs)
