"""Cheaper forms of the GEMMs that derivatives are full of: with seeds of ones, zero tangents and identity bases.

Each keeps what a factor of 0 makes of an infinity or a NaN. The sign of a zero is that of most of eager's kernels.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal
from firesteel.graph.nodes import named_arguments
from firesteel.graph.optimize.rewrite import NewCall, RuleSet
from firesteel.graph.optimize.simplify import eliminate_dead_code
from firesteel.support.fx_nodes import operand, target_of, tensor_of
from firesteel.torch_api.symbolic import unbacked_scalars

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)

products = RuleSet()


def simplify_products(builder: GraphBuilder) -> None:
    builder.added = []
    products.apply(builder)
    if builder.added:
        eliminate_dead_code(builder)


@products(aten.mm.default, aten.bmm.default)
def multiply_equal_lines_once(node: Node) -> NewCall | None:
    """Where the left rows or the right columns are a broadcast of one, so are the result's."""
    result = tensor_of(node)
    for side, axis in enumerate((-2, -1)):
        factor = tensor_of(operand(node, side))
        if equal(factor.stride(axis), 0) and not unbacked_scalars(factor) and factor.shape[axis] > 1:
            factors: list[object] = list(node.args)
            factors[side] = NewCall(aten.slice.Tensor, node.args[side], axis, 0, 1)
            return NewCall(aten.expand.default, NewCall(target_of(node), *factors), list(result.shape))
    return None


@products(aten.mm.default, aten.bmm.default)
def outer_product_by_elements(node: Node) -> NewCall | None:
    """A GEMM of depth 1 sums nothing, and can fuse with what reads it."""
    if not tensor_of(node).is_floating_point() or not equal(tensor_of(operand(node)).shape[-1], 1):
        return None
    return NewCall(aten.mul.Tensor, *node.args)


@products(aten.mm.default)
def select_rows_by_identity(node: Node) -> NewCall | None:
    """The standard basis of a Jacobian, perhaps one for each sample, picks the rows of the other factor."""
    basis, matrix = operand(node), operand(node, 1)
    rows, depth = tensor_of(basis).shape
    if not tensor_of(node).is_floating_point() or not _is_identity(basis, depth):
        return None

    def picked(matrix: Tensor) -> Tensor:
        poison = (matrix * 0).isnan()
        in_other_rows = poison.sum(0) > poison
        return (matrix + 0.0).masked_fill(in_other_rows, torch.nan).repeat(rows // depth, 1)

    return NewCall(picked, matrix)


def _is_identity(node: Node, side: int) -> bool:
    """Tell whether a node has the elements of square identity matrices, one after another."""
    while node.target in _RESHAPES:
        node = operand(node)
    if node.target is not aten.diagonal_scatter.default or type(side) is not int or side == 0:
        return False
    named, rank = named_arguments(node), tensor_of(node).ndim
    is_main_diagonal = named["offset"] == 0 and {named["dim1"] % rank, named["dim2"] % rank} == {rank - 2, rank - 1}
    is_square = all(equal(size, side) for size in tensor_of(node).shape[-2:])
    return is_main_diagonal and is_square and _is_full_of(operand(node), 0) and _is_full_of(operand(node, 1), 1)


def _is_full_of(node: Node, number: int) -> bool:
    return node.target is aten.full.default and not isinstance(node.args[1], Node) and bool(node.args[1] == number)
