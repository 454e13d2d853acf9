"""The product of a mixture of experts. The CPU has a kernel for it, and this definition serves everywhere else."""

from __future__ import annotations

from torch import Tensor

from firesteel.torch_api.tracing import is_fake


def expert_mm(x: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
    """Multiply each row of `x`, [M, K], by the matrix of `stack`, [E, K, N], that int64 `experts`, [M], names.

    An expert outside `range(E)` is an error. Neighbouring rows with one expert share a pass over its matrix.
    """
    result = x.new_empty((x.shape[0], stack.shape[2]))
    for expert in () if is_fake(x) else experts.unique().tolist():
        if not 0 <= expert < len(stack):
            raise IndexError(f"there is no expert {expert} among {len(stack)}")
        result[experts == expert] = x[experts == expert] @ stack[expert]
    return result
