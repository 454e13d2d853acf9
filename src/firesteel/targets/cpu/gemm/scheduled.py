"""A contraction together with what was settled about it ahead of code generation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir.contraction import GemmLike, Layout, Operands
from firesteel.loops.ir.index import Index
from firesteel.targets.cpu.gemm import narrow, winograd
from firesteel.targets.cpu.gemm.banded import of_a_band
from firesteel.targets.cpu.gemm.blocking import Choices, Plan
from firesteel.targets.cpu.gemm.depthwise import Depthwise
from firesteel.targets.cpu.gemm.im2col import Gathered
from firesteel.targets.cpu.gemm.loop_nest import Contraction


@dataclass(frozen=True)
class Scheduled:
    contraction: GemmLike
    choices: Choices = Choices()
    packed_from: torch.dtype | None = None  # if set, the right operand's buffer is prepacked and its view a memento
    band: tuple[Index, ...] = ()  # the sizes of the box of the result that is made at a time, if not all

    @classmethod
    def of(cls, step: ir.Contract) -> Scheduled | None:
        if isinstance(step.contraction, GemmLike):
            return cls(step.contraction, band=step.consumer.sizes if step.consumer else ())
        return step.contraction if isinstance(step.contraction, cls) else None

    def __str__(self) -> str:
        return f"{self.contraction}{' prepacked' * (self.packed_from is not None)}"

    def evaluate(self, operands: Operands) -> Sequence[torch.Tensor]:
        assert self.packed_from is None, "only a kernel reads panels"
        return self.contraction.evaluate(operands)

    def plan(self, machine: Machine, layouts: Sequence[Layout], dtypes: Sequence[torch.dtype]) -> Plan:
        axes, is_packed = self.contraction.axes(*layouts), self.packed_from is not None
        axes = of_a_band(axes, self.band) if self.band else axes
        return Plan(machine, axes, dtypes[0], self.packed_from or dtypes[1], self.choices, is_packed)


def schedule_for(plan: Plan) -> type[Contraction]:
    if plan.axes.im2col:
        return Gathered
    if plan.axes.column.left != 0:
        return Depthwise
    if narrow.suits(plan):
        return narrow.Narrow
    return winograd.Winograd if winograd.scheme_for(plan) else Contraction
