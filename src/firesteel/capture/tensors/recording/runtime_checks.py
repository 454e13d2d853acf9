"""Checks on tensor data stay in the graph. If one fails, so does the graph, and Python then raises eager's error."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch

from firesteel.capture.bytecode.instructions import Instruction, Op
from firesteel.capture.interpreter.exits import WillRaise
from firesteel.capture.interpreter.frames import is_own
from firesteel.capture.interpreter.registry import models
from firesteel.capture.interpreter.values import NONE, Const, Symbolic, Value
from firesteel.runtime.polyfills import operations
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.tracing import check, private

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import Recorder, TorchTracer

_BRANCHES = (Op.JUMP_IF_IS, Op.JUMP_IF_IS_NOT)
_LEAVING = (*_BRANCHES, Op.JUMP, Op.RETURN, Op.YIELD, Op.RERAISE)


def assume(graph: Recorder, condition: Symbolic, outcome: bool = True) -> None:
    """Have the graph check a bool that depends on data. Later operations may count on it."""
    step = condition.node
    if not outcome:
        step = graph.add(torch.sym_not, (step,), {}, torch.sym_not(step.example), optional=True)
    try:
        check(step.example)
    except synchronous(RuntimeError):
        raise WillRaise("a check that cannot pass") from None
    graph.add(check, (step,), {}, None)


def expected_truth(tracer: TorchTracer) -> bool | None:
    """If the program is testing a value only to raise an error on one outcome, the other outcome."""
    frame = next(frame for frame in reversed(tracer.frames) if not is_own(frame.listing.code))
    instructions = frame.listing.instructions
    test, branch = instructions[frame.index - 1], instructions[frame.index]
    if test.op is not Op.APPLY or test.arg[0] is not operator.truth:
        return None
    position = frame.index
    while branch.op is Op.APPLY and branch.arg[0] is operator.truth:
        branch = instructions[position := position + 1]
    if branch.op not in _BRANCHES or type(branch.arg) is not bool or branch.target is None:
        return None
    jumps_when = branch.arg == (branch.op is Op.JUMP_IF_IS)
    jump_raises, rest_raises = _raises(instructions, branch.target), _raises(instructions, position + 1)
    return None if jump_raises == rest_raises else jumps_when == rest_raises


def _raises(instructions: tuple[Instruction, ...], start: int) -> bool:
    for instruction in instructions[start:]:
        if instruction.op is Op.APPLY and instruction.arg[0] is operations.throw:
            # Under a handler the error may be the usual way on, as StopIteration is.
            return instruction.handler is None or not _catches(instructions, instruction.handler.target)
        if instruction.op in _LEAVING:
            break
    return False


def _catches(instructions: tuple[Instruction, ...], target: int) -> bool:
    """Whether a handler is an `except` clause, and not the exit of a `with`."""
    return all(each.op is not Op.CALL for each in instructions[target : target + 16])


@models(*private("_check_with"))
def check_with(tracer: TorchTracer, error_type: Value, cond: Value, message: Value = NONE) -> Value:
    if tracer.env.type_of(cond) is not bool:
        raise WillRaise("a check on something that is not a bool")
    if type(cond) is Symbolic:
        assume(tracer.graph, cond)
    elif not tracer.truth(cond):
        raise WillRaise("a check that fails")
    return NONE


@models(*private("_check_is_size"))
def check_is_size(tracer: TorchTracer, i: Value, message: Value = NONE, *, max: Value = NONE) -> Value:
    check_with(tracer, NONE, tracer.apply(operator.ge, i, Const(0)))
    if not tracer.env.is_object(max, None):
        check_with(tracer, NONE, tracer.apply(operator.le, i, max))
    return NONE
