#!/usr/bin/env python3
"""Simulates teams of any size on one core, and reports the critical path, the serial share and the barriers.

    python benchmarks/cores.py [WORKLOAD ...] [--threads 16,64] [--steps 10] [--check]

A workload is compiled for each team. Then one thread runs every part of every step, and times each by its CPU clock.
A step takes as long as its longest part, plus a barrier. Efficiency is the time of one thread, over the team's size
times the critical path. The figures are simulated, and leave out:

- Shared resources. Each part has the memory bandwidth, the L3 cache and the clock rate of a core that runs alone, and
  there is no NUMA or hyperthreading. A real machine is slower for all of these.
- Whose cache holds what. A part finds in L2 what the part before it has read, where a real core would fetch it, and
  does not find what it wrote itself in the step before, where a real core might.
- Work stealing, which would even out some steps, and parallelism inside ATen calls, which count as serial.
- The cost of waiting. It is assumed, and not measured: see `barrier_seconds`.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import int64
from workloads import WORKLOADS, Workload

import firesteel
from firesteel.guards import checker
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.platform import Image, Library
from firesteel.platform.linux import Linux
from firesteel.runtime.cpu import binding, occupancy
from firesteel.runtime.cpu.timing import KernelTime, time_kernels
from firesteel.targets.cpu import kernel
from firesteel.targets.cpu.executor import thread_pools
from firesteel.targets.cpu.executor.team import FIRST_THREAD, PRIVATE_STRIDE, Team
from firesteel.targets.cpu.gemm import emitter

TARGETS = {"bert": 0.8, "vit": 0.8, "train_llama": 0.8, "resnet50": 0.7}
TARGET_THREADS = 16
CLOCK_THREAD_CPUTIME_ID = 3
LOG_RECORDS = 1 << 20


def barrier_seconds(parts: int) -> float:
    """A microsecond to post a step and see it end, and 50 ns for each part's turn at one cache line."""
    return 1e-6 + 50e-9 * parts if parts > 1 else 0.0


class Part(NamedTuple):
    kernel: int  # its address
    number: int
    start: int  # in nanoseconds
    end: int


class Replay(Linux, thread_pools.ThreadPool):
    """A machine of many cores, whose helpers never come. So the leader claims each part in turn, and logs it."""

    def __init__(self) -> None:
        self.threads = 1
        self.log = torch.zeros(1 + LOG_RECORDS, len(Part._fields), dtype=int64)  # the first row has the count
        self.kernel_names: dict[int, str] = {}

    def processors(self) -> int:
        return self.threads

    cores = processors

    def cpu_time_of_others(self) -> float:
        return 0.0

    def emit_parallel(
        self, b: IRBuilder, handle: SSAValue, threads: SSAValue, function: str, argument: PointerValue
    ) -> None:
        b.call(function, argument, 0, threads)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        run_part, replay = Team.run_part, self

        def run_and_log(team: Team, address: SSAValue, words: PointerValue, part: IntValue, parts: IntValue) -> None:
            b, log = team.b, team.b.at(team.b.value(replay.log.data_ptr()), int64)
            b.store(words + PRIVATE_STRIDE, b.value(0))  # a core's scratch stays in its own cache
            start = cpu_clock(b)
            run_part(team, address, words, part, parts)
            record = Part(address, b.load(words + FIRST_THREAD) + part, start, cpu_clock(b))
            row = b.min(b.atomic_add(log, 1) + 1, LOG_RECORDS)
            for column, value in enumerate(record):
                b.store(log + (row * len(record) + column), value)

        def tasks_in_turns(k: kernel.KernelBuilder, count: IntValue) -> Any:
            return k.loop(k.thread, count, k.threads)

        def load(image: Image, **options: Any) -> Library:
            library = Library(image, **options)
            replay.kernel_names.update((library.address(name), name) for name in image.exports)
            return library

        with (
            mock.patch.dict(os.environ, FIRESTEEL_NO_CACHE="1", FIRESTEEL_STRICT="1"),
            mock.patch("firesteel.platform._current", self),
            mock.patch.object(thread_pools, "torch_pool", lambda: self),
            mock.patch.object(torch, "get_num_threads", lambda: self.threads),
            mock.patch.object(occupancy, "get_num_threads", lambda: self.threads),
            mock.patch.object(binding, "Library", load),
            mock.patch.multiple(Team, run_part=run_and_log, dismiss=lambda *_: None),
            mock.patch.object(checker, "FIRST_WAIT", 1),  # guards are at once as quick as in a long run
            # The first part would take all the work that is up for taking.
            mock.patch.object(emitter, "VICTIMS", 0),
            mock.patch.object(kernel.KernelBuilder, "tasks", tasks_in_turns),
        ):
            yield

    def run(self, call: Callable[[], object], threads: int) -> tuple[float, torch.Tensor]:
        """Give the CPU time of a call, and a row for each `Part`."""
        self.threads = threads
        occupancy.survey()
        self.log[0, 0] = 0
        start = time.thread_time()
        call()
        seconds, count = time.thread_time() - start, int(self.log[0, 0])
        assert count <= LOG_RECORDS, "the log is too short"
        return seconds, self.log[1 : 1 + count].clone()


def cpu_clock(b: IRBuilder) -> SSAValue:
    timespec = b.stack(int64, 2)
    b.call_for(torch.int32, "clock_gettime", CLOCK_THREAD_CPUTIME_ID, timespec, declare=True)
    return b.load(timespec) * 10**9 + b.load(timespec + 1)


class Step(NamedTuple):
    """One phase of a kernel, or kernels that run side by side, which go under the name of the first."""

    kernel: str
    parts: list[float]  # the seconds of each

    @property
    def span(self) -> float:
        return max(self.parts) + barrier_seconds(len(self.parts))


@dataclass
class Simulation:
    threads: int
    call: Callable[[], object]
    kernels: dict[str, KernelTime] = field(default_factory=dict)
    logs: list[torch.Tensor] = field(default_factory=list)
    host_times: list[float] = field(default_factory=list)  # Python, guards and ATen

    def measure(self, replay: Replay) -> None:
        replay.run(self.call, self.threads)  # it finds the caches as another team has left them
        seconds, log = replay.run(self.call, self.threads)
        _, numbers, starts, ends = log.unbind(1)
        is_first = numbers == 0
        self.logs.append(log)
        self.host_times.append(seconds - (ends[is_first.roll(-1)] - starts[is_first]).sum().item() / 1e9)

    def steps(self, names: dict[int, str]) -> list[Step]:
        """A part takes the median of its times, over the rounds and over the steps that run the same kernel."""
        log = [Part(*row) for row in self.logs[0].tolist()]
        keys: list[tuple[int, int, int]] = []
        for before, part in zip([None, *log], log):
            is_same = before is not None and before.kernel == part.kernel
            phase = keys[-1][1] + (part.number == 0) if is_same else 0
            keys.append((part.kernel, phase, part.number))
        rows = defaultdict(list)
        for row, key in enumerate(keys):
            rows[key].append(row)
        times = torch.stack([each[:, -1] - each[:, -2] for each in self.logs])
        seconds = {key: times[:, at].median().item() / 1e9 for key, at in rows.items()}
        steps: list[Step] = []
        for part, key in zip(log, keys):
            if part.number == 0:
                steps.append(Step(names[part.kernel], []))
            steps[-1].parts.append(seconds[key])
        return steps


def compiled_call(load: Workload) -> Callable[[], object]:
    forward = eval("lambda inputs: model(**inputs)", {"model": load.model})  # new code, or teams would share variants
    fast = firesteel.compile(forward, verify="never")
    parameters = list(load.model.parameters())

    def call() -> object:
        with torch.set_grad_enabled(load.kind == "train"):
            result = fast(load.inputs)
        if load.kind == "train":
            result.loss.backward()
            for parameter in parameters:
                parameter.grad = None
        return result

    return call


def simulate(replay: Replay, load: Workload, teams: list[int], rounds: int) -> list[Simulation]:
    """The first result is for one thread. The teams take turns, since a shared machine drifts."""
    simulations = [Simulation(threads, compiled_call(load)) for threads in (1, *teams)]
    for each in simulations:
        with time_kernels() as times:
            replay.run(each.call, each.threads)
        each.kernels = {kernel.name: kernel for kernel in times}
        replay.run(each.call, each.threads)
    for _ in range(rounds):
        for each in simulations:
            each.measure(replay)
    return simulations


def report(name: str, simulations: list[Simulation], names: dict[int, str], listed: int) -> dict[int, float]:
    """Print a row for each team, and give their efficiencies."""
    alone, *teams = simulations
    whole = median(alone.host_times) + sum(step.span for step in alone.steps(names))
    efficiencies = {}
    for team in teams:
        host, steps = median(team.host_times), team.steps(names)
        path = host + sum(step.span for step in steps)
        serial = host + sum(step.span for step in steps if len(step.parts) == 1)
        barriers = [barrier_seconds(len(step.parts)) for step in steps if len(step.parts) > 1]
        work = host + sum(sum(step.parts) for step in steps)
        efficiencies[team.threads] = whole / (team.threads * path)
        print(
            f"{name:12} {team.threads:7} {1e3 * whole:11.1f} {1e3 * path:9.2f} {efficiencies[team.threads]:10.0%} "
            f"{serial / path:7.1%} {len(barriers):8} {sum(barriers) / path:11.1%} {work / whole - 1:+10.0%}"
        )
        list_steps(team, steps, path, listed)
    return efficiencies


def list_steps(team: Simulation, steps: list[Step], path: float, count: int) -> None:
    """List the kernels that take the most of the critical path."""
    by_kernel = defaultdict(list)
    for step in steps:
        by_kernel[step.kernel].append(step)
    spans = {name: sum(step.span for step in own) for name, own in by_kernel.items()}
    for name in sorted(spans, key=spans.__getitem__, reverse=True)[:count]:
        own, known = by_kernel[name], team.kernels[name]
        busy = sum(sum(step.parts) for step in own) / (team.threads * spans[name])
        code = " ".join(known.code.split())[:100]
        print(f"    {spans[name] / path:5.1%} {len(own):3} runs, {busy:4.0%} busy: {code}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(TARGETS))
    parser.add_argument("--threads", default="16,64", help="the sizes of the teams")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=0, help="list so many of the longest steps")
    parser.add_argument("--check", action="store_true", help="exit with 1 if an efficiency misses its target")
    options = parser.parse_args()
    torch.set_num_threads(1)
    replay, missed = Replay(), False
    print("Simulated on one core. Serial and barriers are shares of the path; extra work is what dividing adds.")
    print("workload     threads  1 thread ms   path ms efficiency  serial barriers in barriers extra work")
    with replay.installed():
        for name in options.workloads:
            torch.manual_seed(0)
            teams = list(map(int, options.threads.split(",")))
            simulations = simulate(replay, WORKLOADS[name](), teams, options.rounds)
            efficiencies = report(name, simulations, replay.kernel_names, options.steps)
            missed |= efficiencies.get(TARGET_THREADS, 1.0) < TARGETS.get(name, 0.0)
    return int(options.check and missed)


if __name__ == "__main__":
    sys.exit(main())
