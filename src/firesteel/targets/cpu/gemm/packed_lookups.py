"""Has kernels read a constant from its packed panels, so that an embedding and its tied head need only one copy."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import statements
from firesteel.loops.ir.rewrite import map_steps
from firesteel.targets.cpu.gemm.packing import PackedLayout
from firesteel.targets.cpu.gemm.primitives import round_up


class PackedTable(NamedTuple):
    rows: torch.Tensor  # contiguous. Each is a column of the GEMM
    panels: ir.Buffer
    layout: PackedLayout

    def holds(self, constant: torch.Tensor) -> bool:
        """Whether each of a constant's elements is a whole element of the panels."""
        is_whole = self.layout.codes_per_element == 1 and self.layout.dtype.itemsize == constant.itemsize
        is_alike = (constant.nbytes, constant.dtype) == (self.rows.nbytes, self.rows.dtype) and constant.is_contiguous()
        bytes_of = lambda tensor: tensor.reshape(-1).view(torch.uint8)
        return is_whole and is_alike and torch.equal(bytes_of(constant), bytes_of(self.rows))

    def position(self, flat: ix.Index) -> ix.Index:
        """Give the place in the panels of an element of `rows`."""
        columns, depth = self.rows.shape
        _, kr, nr, kc, _ = self.layout
        column, term = flat // depth, flat % depth
        first = term // kc * kc if kc else 0
        height, step = ix.minimum(kc or depth, depth - first), (term - first) // kr
        return first * round_up(columns, nr) + column // nr * nr * height + (step * nr + column % nr) * kr + term % kr


def look_up_in_panels(program: ir.Program, tables: Sequence[PackedTable]) -> ir.Program:
    def redirected(step: ir.ProgramStep) -> ir.ProgramStep:
        for at, (buffer, offset) in enumerate(step.pointers if isinstance(step, ir.Launch) else ()):
            constant = program.constants.get(buffer.name)
            table = next((each for each in tables if constant is not None and each.holds(constant)), None)
            if table and isinstance(offset, int) and isinstance(step, ir.Launch):
                step = _reading(step, at, offset, table)
        return step

    return replace(program, steps=map_steps(program.steps, redirected)) if tables else program


def _reading(launch: ir.Launch, pointer: int, offset: int, table: PackedTable) -> ir.Launch:
    body = launch.kernel.body
    reads_it = lambda statement: isinstance(statement, ir.Load) and statement.pointer == pointer
    has_offset = table.layout.dtype != table.rows.dtype  # the codes are stored unsigned
    if has_offset and any(reads_it(each) and each.operands for each in statements(body)):  # a mask must give zero
        return launch
    defined = (each.result.number for each in statements(body) if isinstance(each, ir.Definition))
    values = (ir.Value(number, table.rows.dtype) for number in itertools.count(max(defined) + 1))

    def rewritten(block: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
        for each in block:
            if isinstance(each, ir.SerialLoop):
                yield ir.SerialLoop(each.loops, tuple(rewritten(each.body)))
            elif not (isinstance(each, ir.Load) and reads_it(each)):
                yield each
            elif has_offset:
                yield ir.Load(stored := next(values), pointer, table.position(each.index + offset))
                yield ir.Constant(sign := next(values), -128)
                yield ir.Apply(each.result, "xor", (stored, sign))
            else:
                yield replace(each, index=table.position(each.index + offset))

    pointers = (*launch.pointers[:pointer], ir.Pointer(table.panels), *launch.pointers[pointer + 1 :])
    return replace(launch, kernel=replace(launch.kernel, body=tuple(rewritten(body))), pointers=pointers)
