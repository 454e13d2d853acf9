"""Times the race's workloads on a GPU, beside eager and torch.compile.

python benchmarks/gpu.py [--only bert,vit-large] [--profile] [--json results.json]

A row is a workload in float32, or with `-large` one in bfloat16 with 16 times the batch, which trains under autocast.
Contestants take turns. A time is that of a whole call, up to the end of its work on the GPU.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from row_processes import run_rows
from workloads import WORKLOADS

import firesteel

CONTESTANTS: dict[str, Callable[[torch.nn.Module], Any]] = {
    "eager": lambda model: model,
    "firesteel": firesteel.compile,
    "firesteel-graphs": lambda model: firesteel.compile(model, mode="reduce-overhead"),
    "torch": torch.compile,
    "torch-graphs": lambda model: torch.compile(model, mode="reduce-overhead"),
}
LARGE = "bert gpt2 resnet50 vit fused_chain train_minilm train_llama".split()
ROWS = [*(name for name in WORKLOADS if "generate" not in name), *(f"{name}-large" for name in LARGE)]
LARGE_BATCH = 16
WARM_UP_CALLS, ROUNDS, CALLS = 4, 5, 10


class Row:
    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        workload, is_large = WORKLOADS[name.removesuffix("-large")](), name.endswith("-large")
        self.trains = workload.kind == "train"
        self.autocasts = is_large and self.trains
        dtype = torch.bfloat16 if is_large and not self.trains else torch.float32
        self.model = workload.model.to("cuda", dtype)
        self.parameters = list(self.model.parameters())
        self.inputs = {
            key: torch.cat([x] * (LARGE_BATCH if is_large else 1)).to("cuda", dtype if x.is_floating_point() else None)
            for key, x in workload.inputs.items()
        }
        torch.set_grad_enabled(self.trains)

    def call(self, model: Any) -> list[torch.Tensor]:
        """Give the first tensor of the result, or the gradients."""
        torch.compiler.cudagraph_mark_step_begin()
        if not self.trains:
            result = model(**self.inputs)
            return [result if isinstance(result, torch.Tensor) else result[0]]
        for parameter in self.parameters:
            parameter.grad = None
        with torch.autocast("cuda", torch.bfloat16, self.autocasts):
            loss = model(**self.inputs)[0]
        loss.backward()
        return [each.grad for each in self.parameters if each.grad is not None]

    def result(self, model: Any) -> torch.Tensor:
        return torch.cat([each.flatten() for each in self.call(model)]).float()

    def seconds(self, model: Any, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            self.call(model)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    def kernels(self, model: Any) -> str:
        """List the GPU's work in one call, the longest first."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.seconds(model, 1)
        events = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
        rows = [(each.device_time_total, each.count, each.key) for each in events if each.device_time_total]
        rows.insert(0, (sum(row[0] for row in rows), sum(row[1] for row in rows), "all"))
        return "\n".join(f"{micros:10.1f} us {count:5} x {name[:110]}" for micros, count, name in rows)


def prepare(options: argparse.Namespace, name: str) -> Callable[[], dict[str, dict[str, Any]]]:
    row, models, results = Row(name), {}, {}
    expected = row.result(row.model)
    for contestant in options.contestants:
        try:
            model = CONTESTANTS[contestant](row.model)
            start_up = row.seconds(model, WARM_UP_CALLS) * WARM_UP_CALLS
            error = (row.result(model) - expected).norm() / expected.norm()
            models[contestant], results[contestant] = model, {"start_s": start_up, "error": error.item()}
        except Exception:
            results[contestant] = {"failed": traceback.format_exc()}

    def measure() -> dict[str, dict[str, Any]]:
        rounds = [{key: row.seconds(model, CALLS) for key, model in models.items()} for _ in range(ROUNDS)]
        for contestant in models:
            results[contestant]["ms"] = 1e3 * statistics.median(each[contestant] for each in rounds)
        cells = ("FAILED" if "failed" in each else "{ms:.3f} {error:.0e}".format(**each) for each in results.values())
        print(f"{name:20}" + "".join(f"{cell:>18}" for cell in cells), flush=True)
        for contestant in models if options.profile else ():  # last, since the profiler slows every later launch
            results[contestant]["kernels"] = row.kernels(models[contestant])
        return results

    return measure


def main() -> None:
    names = lambda text: text.split(",")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", type=names, default=ROWS)
    parser.add_argument("--contestants", type=names, default=list(CONTESTANTS))
    parser.add_argument("--profile", action="store_true", help="put each contestant's kernel times in the JSON")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("Skipped: this PyTorch sees no CUDA device.")
        return
    os.environ["FIRESTEEL_STRICT"] = "1"
    hardware = torch.cuda.get_device_name()
    print(f"{hardware}, torch {torch.__version__}. Milliseconds a call, and the distance from eager's result.")
    print(" " * 20 + "".join(f"{name:>18}" for name in options.contestants), flush=True)
    table = run_rows(functools.partial(prepare, options), options.only)
    if options.json:
        options.json.write_text(json.dumps({"hardware": hardware, "torch": torch.__version__, "results": table}))


if __name__ == "__main__":
    main()
