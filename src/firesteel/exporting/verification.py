"""Runs a written export in a child process, and compares each of its variants with eager."""

from __future__ import annotations

import functools
import json
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from firesteel.capture.whole.results import follow
from firesteel.compare.comparator import Comparator, Verdict, coarsest
from firesteel.compare.tolerance import Deviation, pairs, rms, structural_difference
from firesteel.errors import MismatchError, warn
from firesteel.exporting.arguments import ExampleCall, Point, memory_of
from firesteel.exporting.build import Built
from firesteel.exporting.coverage import describe
from firesteel.exporting.library.processors import instruction_set
from firesteel.exporting.signature import Signature
from firesteel.loops.ir import analysis
from firesteel.options import Options
from firesteel.process.quiet import quiet
from firesteel.support.interrupts import suppress
from firesteel.verify.quantized_check import FAR

RUNNER = Path(__file__).with_name("trial_runner.py")
UNRELATED = 0.9  # a relative distance that no quantizing explains: zeros are at 1
MANY = 64  # numbers. Fewer may all lie near 0, and then be far off by chance
MOST_GROWTH, SMALL = 16, 1 << 14  # a trial has at most so many times the example's elements, or else few

Results = dict[str, Tensor]  # the outputs and the states, by name


class Trial(NamedTuple):
    point: Point
    calls: int = 1  # one after another, from the initial state

    def __str__(self) -> str:
        return (describe(self.point) or "the example") + (f", in call {self.calls}" if self.calls > 1 else "")


class Checked(NamedTuple):
    instruction_sets: tuple[str, ...]
    trials: tuple[Trial, ...]
    distance: float | None  # of a quantized export from the float model, if that was the measure


def verify(folder: Path, call: ExampleCall, built: Built, options: Options) -> Checked:
    reference = functools.partial(_eager, call, built.signature)
    first, *others = _trials(call, built)
    expected = [(first, reference(first))]
    for trial in others:
        with suppress(Exception), quiet():  # the example's values, repeated or cut, need not be valid
            expected.append((trial, reference(trial)))
    with tempfile.TemporaryDirectory(prefix="firesteel-") as name:
        scratch = Path(name)
        (scratch / "calls.json").write_text(json.dumps([trial.calls for trial, _ in expected]))
        for number, (trial, _) in enumerate(expected):
            tensors = [call.arguments[at].resized(trial.point) for at in built.signature.arguments]
            _save(scratch / f"inputs-{number}.npz", tensors)
        variants = _run(folder, scratch)
        names = [instruction_set(built.program.variants[at].machine) for at in variants]
        distances: list[float] = []
        for variant, label in zip(variants, names):
            for number, (trial, results) in enumerate(expected):
                actual = _load(scratch / f"{variant}-{number}.npz", results)
                if unlike := next(filter(None, map(structural_difference, pairs(actual, results, ""))), None):
                    fault: str | None = str(unlike)
                elif options.quantize and options.rtol is None and options.atol is None:
                    distances.append(distance := _distance(actual, results))
                    is_telling = sum(each.numel() for each in results.values() if each.is_floating_point()) >= MANY
                    is_wrong = distance >= (UNRELATED if is_telling else math.inf)
                    fault = f"its relative distance is {distance:.2g}" if is_wrong else None
                else:
                    verdict, found = _comparator(built, options).compare(
                        actual, results, functools.partial(reference, trial)
                    )
                    fault = str(found) if verdict is Verdict.WRONG else None
                if fault:
                    raise MismatchError(f"The export's {label} code differs from eager, for {trial}: {fault}")
    if options.quantize and max(distances, default=0) > FAR[options.quantize]:
        remedy = "Check its accuracy, and `exclude` the layers that suffer."
        warn(f"Quantized, {built.program.name} is {max(distances):.0%} away from the float model. {remedy}")
    return Checked(tuple(names), tuple(trial for trial, _ in expected), max(distances, default=None))


def _trials(call: ExampleCall, built: Built) -> list[Trial]:
    """The example, and in each case the sizes that it was traced at, its smallest, and larger ones."""
    points = [call.example]
    for case in built.cases:
        free = {name: span for name, span in case.domain.ranges.items() if name not in case.domain.equal}
        larger = ({name: min(case.point[name] + step, high) for name, (_, high) in free.items()} for step in (3, 4, 8))
        complete = case.domain.completed
        smallest = complete({name: low for name, (low, _) in free.items()})
        points += [case.point, smallest, *[*filter(case.domain.holds, map(complete, larger))][:1]]
    elements = lambda point: sum(math.prod(each.shape_at(point)) for each in call.arguments)
    budget = max(MOST_GROWTH * elements(call.example), SMALL)
    served = [each for each in points if any(case.domain.holds(each) for case in built.cases)]
    distinct = {tuple(sorted(each.items())): Trial(each) for each in served if elements(each) <= budget}
    return [*distinct.values(), *([Trial(call.example, 2)] if built.program.states else [])]


def _eager(call: ExampleCall, signature: Signature, trial: Trial) -> Results:
    with call.run_eagerly(trial.point, signature.held, trial.calls) as result:
        outputs = {port.name: follow(result, path) for port, path in zip(signature.outputs, signature.paths)}
        states = {state.port.name: memory_of(each) for state, each in zip(signature.states, signature.held.values())}
        return {name: tensor.detach().clone() for name, tensor in (outputs | states).items()}


def _comparator(built: Built, options: Options) -> Comparator:
    programs = [case.program for case in built.cases]
    buffers = (
        each for program in programs for step in program.steps for each in analysis.reads(step) + analysis.writes(step)
    )
    dtypes = {options.dtype, *(each.dtype for each in buffers), *(each.dtype for each in built.cases[0].frozen)}
    depth = sum(len(launch.operators) for step in programs[0].steps for launch in analysis.launches_of(step))
    return Comparator(coarsest(dtypes), options.rtol, options.atol, depth)


def _distance(actual: Results, expected: Results) -> float:
    """Give the relative RMS error of the float results, of which each counts by its size."""
    total = count = 0.0
    for ours, theirs in zip(actual.values(), expected.values()):
        if not ours[theirs.isfinite()].isfinite().all():
            return math.inf
        if theirs.is_floating_point() and theirs.numel():
            found = Deviation(*(each.where(theirs.isfinite(), 0) for each in (ours, theirs)))
            if size := rms(found.expected):
                total += theirs.numel() * (found.distance_of(found.actual) / size) ** 2
                count += theirs.numel()
    return math.sqrt(total / count) if count else 0.0


def _run(folder: Path, scratch: Path) -> list[int]:
    command = [sys.executable, "-P", "-B", *map(str, (RUNNER, folder, scratch))]
    child = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )
    if child.returncode:
        last = re.sub(r"(?s)Traceback.*\n  File .*?\n(?=\S)", "", child.stderr).strip()  # without the script's frames
        raise MismatchError(f"The export fails on inputs that eager takes, with status {child.returncode}. {last}")
    return list(map(int, child.stdout.split()))


def _save(path: Path, tensors: Sequence[Tensor]) -> None:
    import numpy

    numpy.savez(path, *(each.float().numpy() if each.dtype is torch.bfloat16 else each.numpy() for each in tensors))


def _load(path: Path, like: Results) -> Results:
    import numpy

    with numpy.load(path) as arrays:
        found = [torch.from_numpy(arrays[f"arr_{at}"]) for at in range(len(like))]
    return {name: ours.bfloat16() if like[name].dtype is torch.bfloat16 else ours for name, ours in zip(like, found)}
