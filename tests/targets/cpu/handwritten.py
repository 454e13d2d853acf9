"""Small programs of the loop IR, written by hand, so that the target is tested apart from lowering."""

import itertools

import torch

from firesteel.loops import ir
from firesteel.loops.index import Symbol
from firesteel.options import Options
from firesteel.targets.cpu.compile import compile_program

CPU = torch.device("cpu")
SIZE = Symbol("n")


def buffer(name, storage, dtype=torch.float32, size=SIZE):
    return ir.Buffer(name, storage, dtype, CPU, (size,), (1,))


def pointwise_program(ops, dtype, arity=1):
    """`run(n, *operands)` gives one tensor for each operation."""
    inputs = [buffer(f"x{position}", ir.Storage.INPUT, dtype) for position in range(arity)]
    outputs = [buffer(f"y{position}", ir.Storage.FRESH, dtype) for position in range(len(ops))]
    i, numbers = Symbol("i", SIZE), itertools.count()
    loads = [ir.Load(ir.Value(next(numbers), dtype), position, i) for position in range(arity)]
    result = ir.Value(next(numbers), dtype)
    parameters = (ir.Parameter(dtype, False),) * arity + (ir.Parameter(dtype, True),)
    steps = []
    for op, output in zip(ops, outputs):
        body = (*loads, ir.Apply(result, op, tuple(load.result for load in loads)), ir.Store(arity, i, result))
        kernel = ir.Kernel(parameters, (ir.Scalar("n", int),), (i,), body)
        steps.append(ir.Launch(kernel, tuple(map(ir.Pointer, (*inputs, output))), ("n",)))
    return ir.Program((ir.Scalar("n", int), *inputs), tuple(steps), tuple(outputs), {}, {}, 0)


def load(program, machine=None):
    return compile_program(program, Options(), machine).load()
