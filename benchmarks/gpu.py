"""Times the race's workloads on a GPU, beside eager and torch.compile.

python benchmarks/gpu.py [--only bert,vit] [--json results.json]

Contestants take turns in one process. A time is that of a whole call, up to the end of its work on the GPU.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from workloads import WORKLOADS, Workload

import firesteel

CONTESTANTS: dict[str, Callable[[torch.nn.Module], Any]] = {
    "eager": lambda model: model,
    "firesteel": firesteel.compile,
    "firesteel-graphs": lambda model: firesteel.compile(model, mode="reduce-overhead"),
    "torch": torch.compile,
    "torch-graphs": lambda model: torch.compile(model, mode="reduce-overhead"),
}
WARM_UP_CALLS, ROUNDS, CALLS = 4, 7, 10


def call(model: Any, workload: Workload) -> torch.Tensor:
    """Gives the first tensor of the result."""
    torch.compiler.cudagraph_mark_step_begin()
    with torch.set_grad_enabled(workload.kind == "train"):
        result = model(**workload.inputs)
    first = result if isinstance(result, torch.Tensor) else result[0]
    if workload.kind == "train":
        workload.model.zero_grad()
        first.backward()
    return first.detach()


def measure(workload: Workload, device: torch.device, names: list[str]) -> dict[str, dict[str, float]]:
    workload.model.to(device)
    workload.inputs = {name: tensor.to(device) for name, tensor in workload.inputs.items()}

    def seconds(model: Any, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call(model, workload)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    expected, models, results = call(workload.model, workload), {}, {}
    for name in names:
        models[name] = CONTESTANTS[name](workload.model)
        start_up = seconds(models[name], WARM_UP_CALLS)
        error = (call(models[name], workload) - expected).abs().max() / expected.abs().max()
        results[name] = {"start_s": start_up, "error": error.item()}
    rounds = [{name: seconds(model, CALLS) / CALLS for name, model in models.items()} for _ in range(ROUNDS)]
    for name, result in results.items():
        result["ms"] = 1e3 * statistics.median(each[name] for each in rounds)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(name for name in WORKLOADS if "generate" not in name))
    parser.add_argument("--contestants", default=",".join(CONTESTANTS))
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        print("Skipped: this PyTorch sees no CUDA device.")
        return
    hardware = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else str(options.device)
    print(f"{hardware}, torch {torch.__version__}, float32")
    table = {}
    for workload in options.only.split(","):
        table[workload] = measure(WORKLOADS[workload](), options.device, options.contestants.split(","))
        for name, result in table[workload].items():
            figures = "{ms:10.3f} ms   first calls {start_s:6.1f} s   error {error:.1e}".format(**result)
            print(f"{workload:14}{name:18}{figures}", flush=True)
        firesteel.reset()
        torch.compiler.reset()
    if options.json:
        options.json.write_text(json.dumps({"hardware": hardware, "torch": torch.__version__, "results": table}))


if __name__ == "__main__":
    main()
