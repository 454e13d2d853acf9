"""How the driver reads its state and its plan (see plan.py)."""

from __future__ import annotations

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.runtime.cpu.binding import Header, State
from firesteel.targets.cpu.executor import launch_table

FIELDS = Header._fields + launch_table.Counts._fields


def c_call(
    b: IRBuilder, name: str, *arguments: int | SSAValue | PointerValue, returns: torch.dtype = torch.int64
) -> SSAValue:
    """Call a C function. Addresses travel as int64."""
    words = [each.address if isinstance(each, PointerValue) else each for each in arguments]
    return b.call_for(returns, name, *words, declare=True)


def own(b: IRBuilder, state: SSAValue, name: str) -> SSAValue:
    return c_call(b, "PyTuple_GetItem", state, State._fields.index(name))


def field(b: IRBuilder, table: PointerValue, name: str) -> SSAValue:
    return b.load(table + FIELDS.index(name))


def operands_of(table: PointerValue) -> PointerValue:
    return table + len(FIELDS)


def steps_of(b: IRBuilder, table: PointerValue) -> PointerValue:
    return operands_of(table) + field(b, table, "first_row_of_steps")


def evaluate(b: IRBuilder, row: PointerValue, slots: PointerValue, words: PointerValue) -> PointerValue:
    """Fill `words` from a row of terms, and give the row's end."""
    length = b.load(row) * 3
    word, total = b.variable(0), b.variable(0)
    with b.loop(0, length, 3) as term:
        slot, coefficient, ends_word = (b.load(row + (term + part)) for part in (1, 2, 3))
        total.value += b.load(slots + slot) * coefficient
        b.store(words + word.value, total.value)
        word.value += ends_word
        total.value &= ends_word - 1
    return row + (length + 1)
