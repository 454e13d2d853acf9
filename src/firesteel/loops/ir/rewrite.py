"""Rebuilds steps with other blocks or over other buffers, and statements with other indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from firesteel.loops import ir
from firesteel.loops.ir.index import Index, Symbol, substitute
from firesteel.support.trees import map_leaves

Steps = Sequence[ir.ProgramStep]


def substituted(statement: ir.Statement, values: Mapping[Symbol, Index]) -> ir.Statement:
    """Substitute in the indices that a statement evaluates. Extents stay as they are."""
    match statement:
        case ir.Load() | ir.Store() | ir.IndexValue():
            return replace(statement, index=substitute(statement.index, values))
        case ir.InRange(result, index, low, high):
            low, high = (bound and substitute(bound, values) for bound in (low, high))
            return ir.InRange(result, substitute(index, values), low, high)
        case ir.SerialLoop(loops, body):
            return ir.SerialLoop(loops, tuple(substituted(each, values) for each in body))
    return statement


def with_blocks(step: ir.ProgramStep, rewrite: Callable[[Steps], Iterable[ir.ProgramStep]]) -> ir.ProgramStep:
    """Rewrite each block of a region. Any other step stays as it is."""
    match step:
        case ir.Loop():
            return replace(step, body=tuple(rewrite(step.body)))
        case ir.WhileLoop():
            return replace(step, test=tuple(rewrite(step.test)), body=tuple(rewrite(step.body)))
        case ir.Branch():
            return replace(step, if_true=tuple(rewrite(step.if_true)), if_false=tuple(rewrite(step.if_false)))
    return step


def map_steps(steps: Steps, rewrite: Callable[[ir.ProgramStep], ir.ProgramStep]) -> tuple[ir.ProgramStep, ...]:
    """Rewrite every step, and a region after its blocks."""
    return tuple([rewrite(with_blocks(step, lambda block: map_steps(block, rewrite))) for step in steps])


def relocated(steps: Steps, locate: Callable[[ir.Buffer], ir.Pointer]) -> tuple[ir.ProgramStep, ...]:
    """Move each buffer to where `locate` says that its first element lies. Kernels stay the same objects."""

    def pointer(old: ir.Pointer) -> ir.Pointer:
        new = locate(old.buffer)
        return ir.Pointer(new.buffer, new.offset + old.offset) if old.offset else new

    def tensor(old: ir.Buffer | ir.View) -> ir.Buffer | ir.View:
        if isinstance(old, ir.View):
            buffer, offset = locate(old.buffer)
            return ir.View(buffer, old.sizes, old.strides, offset + old.offset)
        buffer, offset = locate(old)
        if old.strides is None or (old.sizes, old.strides, 0) == (buffer.sizes, buffer.strides, offset):
            return buffer
        return ir.View(buffer, old.sizes, old.strides, offset)

    def tensors(tree: object) -> Any:
        return map_leaves(tensor, tree, (ir.Buffer, ir.View))

    def launch(old: ir.Launch) -> ir.Launch:
        return ir.Launch(old.kernel, tuple(map(pointer, old.pointers)), old.scalars, None, old.stacks, old.operators)

    def step(old: ir.ProgramStep) -> ir.ProgramStep:
        match old:
            case ir.Launch():
                return launch(old)
            case ir.Contract(contraction, operands, epilogue, extras, stacks, consumer, callbacks):
                assert consumer is None, "consumers are fused once every buffer has its place"
                epilogue, callbacks = epilogue and launch(epilogue), tuple(map(launch, callbacks))
                operands, extras = tensors((operands, extras))
                return ir.Contract(contraction, operands, epilogue, extras, stacks, consumer, callbacks)
            case ir.Call(target, args, kwargs, results, measures, stacks):
                return ir.Call(target, tensors(args), tensors(kwargs), tensors(results), tensors(measures), stacks)
            case ir.WhileLoop() | ir.Branch():
                return replace(old, predicate=tensors(old.predicate))
        return old

    return map_steps(steps, step)
