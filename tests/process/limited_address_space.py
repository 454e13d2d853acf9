"""Makes first calls with little address space left. Fails if one of them ends its process, or answers wrongly."""

import multiprocessing
import os
import resource
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import firesteel

ANSWERED, RAISED, WRONG = 0, 70, 71  # OpenMP exits with 1, and LLVM aborts


def call(spare_mb):
    warnings.simplefilter("ignore")
    model, x = nn.Sequential(nn.Linear(16, 2048), nn.GELU(), nn.Linear(2048, 16)), torch.randn(64, 16)
    expected = model(x)
    torch.set_num_threads(2)
    model(x.repeat(8, 1))  # eager too would end the process, if its threads could not start
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * 4096 + (spare_mb << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        fast = firesteel.compile(model)
        os._exit(ANSWERED if all(torch.allclose(fast(x), expected, atol=1e-4) for _ in range(2)) else WRONG)
    except Exception:
        os._exit(RAISED)


def exit_code(spare_mb):
    (child := multiprocessing.get_context("fork").Process(target=call, args=[spare_mb])).start()
    child.join(120)
    child.kill()
    child.join()
    return child.exitcode


def exit_codes(spares):
    return {each: exit_code(each) for each in spares}


if __name__ == "__main__":
    os.environ["FIRESTEEL_NO_CACHE"] = "1"
    torch.set_num_threads(1)
    cold = exit_codes([30, 200, 330, 400])
    firesteel.compile(lambda x: x + 1)(torch.ones(2))
    loaded = exit_codes([5, 15, 26, 35, 45, 60, 100, 200, 400])
    print("before the compiler is imported:", cold, "\nafter:", loaded)
    sys.exit(not {*cold.values(), *loaded.values()} <= {ANSWERED, RAISED})
