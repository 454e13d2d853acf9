"""Ways to run the CPU target apart from capture."""

import dataclasses
import itertools

import torch
from native_harness import fenced
from torch.fx.experimental.proxy_tensor import make_fx

from firesteel.llvm import machine as machines
from firesteel.loops import ir
from firesteel.loops.ir.index import Symbol
from firesteel.loops.lowering import lower
from firesteel.options import Options
from firesteel.targets.cpu.compile import compile_program
from firesteel.targets.cpu.description import describe

CPU = torch.device("cpu")
SIZE = Symbol("n")

# What the executor may import from each system.
SYSTEM_IMPORTS = {
    "linux": {"syscall", "clock_gettime", "pthread_setspecific"},
    "macos": {"clock_gettime_nsec_np", "sched_yield", "__ulock_wait", "__ulock_wake"},
    "windows": {
        "QueryPerformanceCounter",
        "QueryPerformanceFrequency",
        "SwitchToThread",
        "WaitOnAddress",
        "WakeByAddressAll",
    },
}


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


def lowered(function, *inputs):
    """The program of a function of tensors, with static sizes."""

    def flat(*tensors):
        results = function(*tensors)
        return results if isinstance(results, tuple) else (results,)

    graph = make_fx(torch.func.functionalize(flat), tracing_mode="fake")(*inputs)
    return lower(graph, Options(), describe())


def assert_native_equals_eager(function, *inputs, machine=None, fence=False, **tolerances):
    program = lowered(function, *inputs)
    assert not [step.target for step in program.steps if isinstance(step, ir.Call)]
    run, expected = load(program, machine), function(*inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for arguments in [[fenced(x, at_end) for x in inputs] for at_end in (False, True)] if fence else [inputs]:
        torch.testing.assert_close(run(*arguments), expected, equal_nan=True, **tolerances)


def runnable_machines():
    """The host, and each narrower instruction set that it also runs."""
    host = machines.host()
    narrower = [m.name for m in machines.GENERIC.values() if m.name != host.name and m.features <= host.features]
    return [host, *(machines.generic(name, host.system.name) for name in narrower)]


def machines_to_try():
    """Where AVX-512 cannot run, its schedules still can: LLVM splits their vectors and spells out their masks."""
    runnable, wide = runnable_machines(), machines.GENERIC["avx512"]
    if runnable[0].name != "avx2":
        return runnable
    return [
        *runnable,
        dataclasses.replace(wide, system=runnable[0].system, cpu=runnable[0].cpu, features=runnable[0].features),
    ]
