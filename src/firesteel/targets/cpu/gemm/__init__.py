"""Matrix products, convolution and attention, as schedules round one register tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from firesteel.llvm.ssa import IntValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Attention, AttentionGradients
from firesteel.targets.cpu.gemm import banded
from firesteel.targets.cpu.gemm.attention import emit_attention, emit_attention_gradients
from firesteel.targets.cpu.gemm.scheduled import Scheduled, schedule_for
from firesteel.targets.cpu.kernel import KernelBuilder, Strided
from firesteel.targets.cpu.vectorize.statements import Epilogue


class _Layout(NamedTuple):
    sizes: tuple[ix.Index, ...]
    strides: tuple[ix.Index, ...]


def emit(
    k: KernelBuilder, step: ir.Contract, operands: Sequence[Any], epilogue: Any, extras: Sequence[Strided]
) -> None:
    """Write the kernel of one `Contract` step. The product says which of its arguments may be None."""
    match product := Scheduled.of(step) or step.contraction:
        case Scheduled():
            left, *rights = pointers = [each.pointer for each in operands]
            layouts = [_Layout(each.symbolic_sizes, each.symbolic_strides) for each in operands]
            plan = product.plan(k.machine, layouts, [pointer.dtype for pointer in pointers])

            def multiply(offset: IntValue, epilogue: Epilogue) -> None:
                schedule_for(plan)(k, plan, [left + offset, *rights], epilogue).schedule()

            if step.consumer is None:
                multiply(0, epilogue)
            else:
                banded.emit(k, step, plan.axes, epilogue, multiply)
        case Attention():
            emit_attention(k, product, operands, epilogue, *extras)
        case AttentionGradients():
            emit_attention_gradients(k, product, operands, extras)
        case _:
            raise TypeError(f"no schedule for {product}")
