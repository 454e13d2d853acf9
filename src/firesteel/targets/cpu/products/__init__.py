"""Matrix products, convolution and attention, as schedules round one register tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from firesteel.loops import index as ix
from firesteel.loops import ir
from firesteel.loops.contraction import Attention, AttentionGradients, Axes, Convolution, MatrixProduct
from firesteel.targets.cpu.kernel import KernelBuilder
from firesteel.targets.cpu.products import winograd
from firesteel.targets.cpu.products.attention import emit_attention, emit_attention_gradients
from firesteel.targets.cpu.products.blocking import Choices
from firesteel.targets.cpu.products.contraction import Contraction
from firesteel.targets.cpu.products.depthwise import Depthwise

if TYPE_CHECKING:
    from firesteel.targets.cpu.kernel import Strided


class _Layout(NamedTuple):
    sizes: tuple[ix.Index, ...]
    strides: tuple[ix.Index, ...]


def emit(
    k: KernelBuilder, product: ir.Product, operands: Sequence[Any], epilogue: Any, extras: Sequence[Strided]
) -> None:
    """Write the kernel of one `Contract` step. The product says which of its arguments may be None."""
    match product:
        case MatrixProduct() | Convolution():
            left, right = operands
            axes = product.axes(*[_Layout(each.symbolic_sizes, each.symbolic_strides) for each in operands])
            _kind(axes, left.pointer.dtype)(k, axes, left.pointer, right.pointer, epilogue, Choices()).schedule()
        case Attention():
            emit_attention(k, product, operands, epilogue, *extras)
        case AttentionGradients():
            emit_attention_gradients(k, product, operands, extras)
        case _:
            raise TypeError(f"no schedule for {product}")


def _kind(axes: Axes, dtype: torch.dtype) -> type[Contraction]:
    if axes.column.left != 0:
        return Depthwise
    return winograd.Winograd if winograd.applies(axes, dtype) else Contraction
