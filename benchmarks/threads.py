"""Races the workloads at several thread counts, on a machine with many cores.

python benchmarks/threads.py [--threads 1,2,4,8,16] [--only bert,vit] [--json results.json]

Each workload has a process, in which the contestants take turns. A time is the median of the turns' medians. firesteel
compiles for each count. torch.compile compiles once, with `cpp.dynamic_threads`.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import race
import torch
from row_processes import run_rows
from workloads import WORKLOADS

import firesteel
from firesteel.platform import current_platform
from firesteel.runtime.cpu.timing import time_kernels

TURNS, TURN_SECONDS, REST_SECONDS = 3, 0.1, 0.05


def prepare(options: argparse.Namespace, folder: Path, name: str) -> Callable[[], dict[int, dict[str, Any]]]:
    import torch._inductor.config

    torch._inductor.config.cpp.dynamic_threads = True
    torch.manual_seed(0)
    load = WORKLOADS[name]()
    torch.set_grad_enabled(load.kind == "train")
    contestants = [each for each in options.contestants if race.can_run(each, load.kind)]
    step_of = lambda contestant: race.step_of(contestant, load, folder / f"{name}.onnx")

    def use(threads: int) -> None:
        torch.set_num_threads(threads)
        firesteel.reset()  # its code for each count stays in the disk cache

    use(1)
    expected = race.flat(step_of("eager")())
    for threads in options.threads:
        use(threads)
        for contestant in [each for each in contestants if each in race.COMPILERS or threads == options.threads[0]]:
            try:
                error = (race.flat(step_of(contestant)()) - expected).norm() / expected.norm()
                assert error <= race.ERROR_LIMIT, f"its result is {error:.1e} away from eager's"
            except Exception as failure:
                print(f"{name}: {contestant} FAILED with {threads} threads: {failure!r:.200}")
                contestants.remove(contestant)

    def measure(threads: int) -> dict[str, Any]:
        use(threads)
        steps = {contestant: step_of(contestant) for contestant in contestants}

        def turn(step: race.Step) -> float:
            time.sleep(REST_SECONDS)  # the last contestant's threads stop spinning
            return race.one_turn(step, TURN_SECONDS)

        for contestant in steps.keys() - {"eager"}:
            steps[contestant]()
        turns = [{contestant: turn(step) for contestant, step in steps.items()} for _ in range(TURNS)]
        results: dict[str, Any] = {each: 1e3 * statistics.median(row[each] for row in turns) for each in steps}
        if options.profile:
            with time_kernels() as times:
                turn(steps["firesteel"])
            results["kernels"] = [(each.kind, each.name, each.calls, each.seconds, each.flops) for each in times]
        print(f"{name:14}{threads:3}", *(f"{each} {results[each]:9.3f}" for each in steps), sep="   ", flush=True)
        return results

    return lambda: {threads: measure(threads) for threads in options.threads}


def main() -> None:
    names = lambda text: text.split(",")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=lambda text: list(map(int, names(text))), default=[1, 2, 4, 8, 16])
    parser.add_argument("--only", type=names, default=[name for name in WORKLOADS if "generate" not in name])
    parser.add_argument("--contestants", type=names, default=["eager", "firesteel", "torch", "onnxruntime"])
    parser.add_argument("--profile", action="store_true", help="put the times of firesteel's kernels in the JSON")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    options.threads = [count for count in options.threads if count <= current_platform().cores()]
    os.environ["FIRESTEEL_STRICT"] = "1"
    print(f"{current_platform().processor().model}, torch {torch.__version__}. Milliseconds a call.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        table = run_rows(functools.partial(prepare, options, Path(folder)), options.only)
    if options.json:
        options.json.write_text(json.dumps(table))


if __name__ == "__main__":
    main()
