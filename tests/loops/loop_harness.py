"""Looks at the programs that `firesteel.compile` lowers, and runs them in the evaluator on request."""

import contextlib
import copy
from unittest import mock

import torch
from loop_evaluator import evaluate
from torch.utils._pytree import tree_leaves

import firesteel
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.target import ReductionSplit
from firesteel.loops.schedule import fuse
from firesteel.runtime.artifact import Artifact
from firesteel.targets.cpu import compile as target
from firesteel.targets.cpu import description
from firesteel.targets.cuda import compile as cuda_target


@contextlib.contextmanager
def programs(evaluated=False):
    """Collects each program that is compiled meanwhile. `evaluated` ones run in the evaluator, not natively."""
    made, native = [], target.compile_program

    def compile_program(program, *args, **kwargs):
        made.append(program)
        if not evaluated:
            return native(program, *args, **kwargs)
        return Artifact("run = evaluated\n", live={"evaluated": lambda *inputs: evaluate(program, inputs)})

    def launches(program, device, real=cuda_target.CudaLaunches):
        made.append(program)
        return real(program, device)

    with mock.patch.object(target, "compile_program", compile_program):
        with mock.patch.object(cuda_target, "CudaLaunches", launches):
            yield made


@contextlib.contextmanager
def as_if_large():
    """Lowers the thresholds of fusion, so that small programs meet the choices that large ones do."""
    with mock.patch.object(fuse, "MAX_TERMS", 25), cpu_with(cache_bytes=32, reduction_split=ReductionSplit(8, 4, 3)):
        yield


def cpu_with(**changes):
    """Makes the CPU describe itself with other fields."""
    real = description.CpuTarget
    return mock.patch.object(description, "CpuTarget", lambda **fields: real(**fields | changes))


def calls_in(program):
    """The ATen operators that it leaves to the host."""
    return [str(call.target) for call in analysis.calls_in(program.steps) if hasattr(call.target, "_schema")]


def kernels_in(program):
    return [step for step in analysis.walk(program.steps) if isinstance(step, ir.Launch)]


def compiled(function, *calls, evaluated=False, left=(), dynamic=False, **tolerances):
    """Checks each call against eager, with what it writes to its arguments, and gives the programs that ran.

    No ATen operator may be left in them but those named in `left`.
    """
    firesteel.reset()
    fast = firesteel.compile(function, fullgraph=True, dynamic=dynamic, verify="never")
    with programs(evaluated) as made:
        for arguments in calls:
            want, got = (observed(each, copy.deepcopy(arguments)) for each in (function, fast))
            torch.testing.assert_close(got, want, equal_nan=True, **tolerances)
    assert made
    calls = {call for program in made for call in calls_in(program)}
    assert calls == set(left), f"ATen runs {calls}"
    return made


def observed(function, arguments):
    """The results, the tensors among the arguments afterwards, and the gradients of those that ask for one."""
    results = tree_leaves(function(*arguments))
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    outputs, inputs = ([x for x in each if getattr(x, "requires_grad", False)] for each in (results, tensors))
    slopes = [torch.linspace(-1, 2, x.numel(), dtype=x.dtype).view(x.shape) for x in outputs]
    return results, tensors, torch.autograd.grad(outputs, inputs, slopes) if inputs else []


def only(made):
    (program,) = made
    return program
