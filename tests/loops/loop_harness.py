"""Looks at the programs that `firesteel.compile` lowers, and runs them in the evaluator on request."""

import contextlib
import copy
from unittest import mock

import torch
from loop_evaluator import evaluate
from torch.utils._pytree import tree_leaves

import firesteel
from firesteel.loops import ir
from firesteel.loops.lower.operators import reductions
from firesteel.loops.schedule import fuse, inlining
from firesteel.runtime.artifact import Artifact
from firesteel.targets.cpu import compile as target


@contextlib.contextmanager
def programs(evaluated=False):
    """Collects each program that is compiled meanwhile. `evaluated` ones run in the evaluator, not natively."""
    made, native = [], target.compile_program

    def compile_program(program, *args, **kwargs):
        made.append(program)
        if not evaluated:
            return native(program, *args, **kwargs)
        return Artifact("run = evaluated\n", live={"evaluated": lambda *inputs: evaluate(program, inputs)})

    with mock.patch.object(target, "compile_program", compile_program):
        yield made


@contextlib.contextmanager
def as_if_large():
    """Lowers the thresholds of fusion, so that small programs meet the choices that large ones do."""
    with (
        mock.patch.multiple(inlining, SMALL=8, LARGEST=25),
        mock.patch.multiple(fuse, SMALL=8),
        mock.patch.multiple(reductions, LONG=8, PARTS=3),
    ):
        yield


def calls_in(program):
    """The ATen operators that it leaves to the host."""
    return [str(step.target) for step in program.steps if isinstance(step, ir.Call) and hasattr(step.target, "_schema")]


def kernels_in(program):
    return [step for step in program.steps if isinstance(step, ir.Launch)]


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
