"""A program whose body is written by hand, so that the library is tested apart from the compiler.

    rows = table[ids] * gains[:, None] + count;  count += 1;  seen[0] += len(ids)

`team` gives the size of the team that ran it and the number of its variant. `empty` holds nothing, so its last size can
be huge, and the workspace has the square of that size in bytes.
"""

from dataclasses import replace

import torch

from firesteel.exporting.library import files
from firesteel.exporting.library.pool import POOL
from firesteel.exporting.program import BODY, LARGEST_SIZE, Condition, ExportedProgram, Port, Size, State, Variant
from firesteel.llvm import machine
from firesteel.llvm.codegen import machine_code
from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.loops.ir import index as ix
from firesteel.runtime.cpu.abi import RunContext
from firesteel.targets.cpu.executor.c_entry import CStruct

ROWS, WIDTH = 50, 4
TABLE = torch.arange(ROWS * WIDTH, dtype=torch.float32).view(ROWS, WIDTH)
INSTRUCTION_SETS = {"x86_64": [("avx512", "avx512vnni"), ("avx2",)], "aarch64": [("neon", "dotprod"), ("neon",)]}


def machines(target=None):
    system, architecture = target.split("-") if target else (machine.host().system.name, machine.host().architecture)
    for name, *more in INSTRUCTION_SETS[architecture]:
        generic = machine.generic(name, system)
        yield replace(generic, features=generic.features.union(more))


def count_member(b):
    counter, _, _ = b.pointer_parameter(torch.int64), b.parameter(), b.parameter()
    b.atomic_add(counter, 1)


def body(target, number):
    b = IRBuilder(Module(target))
    context = CStruct(RunContext._fields, b.pointer_parameter(torch.int64))
    sizes, inputs, outputs, states, weights = (b.pointer_parameter(torch.int64) for _ in range(5))
    workspace = b.pointer_parameter(torch.uint8)
    at = lambda array, index, dtype=torch.float32: b.at(b.load(array + index), dtype)
    n, m, ids, failed = b.load(sizes), b.load(sizes + 1), at(inputs, 0, torch.int64), b.variable(False)
    with b.loop(0, n) as i:
        failed.value |= (b.load(ids + i) < 0) | (b.load(ids + i) >= ROWS)
    with b.when(~failed.value):
        count, seen, team = at(states, 0), at(states, 1, torch.int64), at(outputs, 1, torch.int64)
        with b.loop(0, n) as i:
            row = b.load(at(weights, 1) + b.load(ids + i) * WIDTH, WIDTH)
            b.store(at(outputs, 0) + i * WIDTH, row * b.load(at(inputs, 1) + i) + b.load(count))
        b.store(count, b.load(count) + 1.0)
        b.store(seen, b.load(seen) + n)
        with b.when(m > 0):
            b.store(workspace + (m * m - 1), b.value(1))
        b.store(team, b.value(0))
        b.store(team + 1, b.value(number))
        POOL.emit_parallel(b, context["thread_pool"], context["max_threads"], b.subroutine(0, count_member), team)
    b.finish(BODY, failed.value.to(torch.int64), export=True)
    return machine_code(b.module)


def program(target=None, table=TABLE, **changes):
    n, m = ix.Symbol("n"), ix.Symbol("m")
    inputs = Port("ids", torch.int64, (n,)), Port("gains", torch.float32, (n,)), Port("empty", torch.uint8, (0, m))
    count = State(Port("count", torch.float32, ()), torch.tensor(10.0))
    seen = State(Port("seen", torch.int64, (3,)), torch.zeros(3, dtype=torch.int64))
    whole = ExportedProgram(
        name="Lookup",
        sizes=(Size("n", 1, 64), Size("m", 0, LARGEST_SIZE)),
        conditions=(Condition(n % 13 - 1, "n % 13 != 0"),),
        inputs=inputs,
        outputs=(Port("rows", torch.float32, (n, WIDTH)), Port("team", torch.int64, (2,))),
        states=(count, seen),
        weights={"odd": torch.ones(3, dtype=torch.bfloat16), "table": table},
        variants=tuple(Variant(each, body(each, at), m * m) for at, each in enumerate(machines(target))),
        checks=("model.py:7 in forward",),
    )
    return replace(whole, **changes)


def write(folder, *args, **changes):
    folder.mkdir(parents=True)
    files.write(program(*args, **changes), folder, folder.name)
    return folder
