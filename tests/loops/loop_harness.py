"""Looks at the programs that `firesteel.compile` lowers, and runs them in the evaluator on request."""

import contextlib
from unittest import mock

from firesteel.loops import ir
from firesteel.loops.evaluate import evaluate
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


def calls_in(program):
    """The ATen operators that it leaves to the host."""
    return [str(step.target) for step in program.steps if isinstance(step, ir.Call) and hasattr(step.target, "_schema")]


def kernels_in(program):
    return [step for step in program.steps if isinstance(step, ir.Launch)]
