"""Runs the CUDA target on a GPU if FIRESTEEL_TEST_GPU is set, and otherwise on CPU tensors in Triton's interpreter.

Interpreted, it also notes each launch, for `compile_ahead.py` to compile as a GPU's driver would.
"""

import contextlib
import json
import linecache
import math
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch

import firesteel
from firesteel import pipeline
from firesteel.runtime.cuda import launch
from firesteel.targets import cuda

ON_GPU = bool(os.environ.get("FIRESTEEL_TEST_GPU"))
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
tl = pytest.importorskip("triton.language", reason="`make test-triton` installs Triton and runs these")

RENAMED = {"rint": "round"}


def libdevice_function(name):
    """The interpreter has no libdevice, so torch stands in for it."""
    from triton.runtime.interpreter import TensorHandle

    def function(*blocks):
        result = getattr(torch, RENAMED.get(name, name))(*(torch.tensor(block.handle.data) for block in blocks))
        dtype = blocks[0].dtype
        return tl.tensor(TensorHandle(result.numpy(), dtype), tl.block_type(dtype, list(result.shape)))

    return function


@contextlib.contextmanager
def triton_target():
    """Send every graph to the CUDA target, and give a list of the launches."""
    from triton.language.extra import libdevice

    from firesteel.targets.cuda import expressions

    launches, real_launch = [], launch.launch

    def noting(function, grid, arguments, warps):
        launches.append(describe(function, grid, arguments, warps))
        with numpy.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            real_launch(function, grid, arguments, warps)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(launch, "launch", noting))
        if not ON_GPU:
            patches.enter_context(mock.patch.object(cuda, "device_for", lambda devices: DEVICE))
            patches.enter_context(mock.patch.object(pipeline, "code_generator", pipeline.accelerator_generator))
            texts = (text for text in expressions.FOR_DOUBLES.values() if text.startswith("libdevice."))
            for name in (text.removeprefix("libdevice.").partition("(")[0] for text in texts):
                patches.enter_context(mock.patch.object(libdevice, name, libdevice_function(name)))
        firesteel.reset()
        yield launches
    firesteel.reset()


def describe(function, grid, arguments, warps):
    def plain(value):
        if isinstance(value, torch.Tensor):
            return {"tensor": str(value.dtype).removeprefix("torch."), "is_aligned": value.data_ptr() % 16 == 0}
        return value if isinstance(value, int) else {"type": value.name}

    source = "".join(linecache.getlines(function.fn.__code__.co_filename))
    name, arguments = function.fn.__name__, [plain(each) for each in arguments]
    return {"source": source, "name": name, "arguments": arguments, "warps": warps, "programs": math.prod(grid)}


def alone(job):
    """A launch without its graph's other kernels and its own name, so that equal ones are compiled once."""
    header, *functions = job["source"].split("\n\n\n")
    (function,) = (each for each in functions if f"def {job['name']}(" in each)
    source = f"{header}\n\n\n{function.replace(job['name'], 'kernel')}\nlauncher = Launcher(kernel, None)\n"
    return {"source": source, "arguments": job["arguments"], "warps": job["warps"]}


def assert_compile_ahead(launches):
    """Triton is either an interpreter or a compiler in one process, so this takes another."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, jobs = [sys.executable, Path(__file__).with_name("compile_ahead.py")], list(map(alone, launches))
    done = subprocess.run(command, input=json.dumps(jobs), env=environment, text=True, stdout=subprocess.PIPE)
    assert done.returncode == 0
    counts = json.loads(done.stdout)
    assert jobs and [each["launches"] for each in counts.values()] == [len(jobs)] * 2
    return counts


def sample(*sizes, dtype=torch.float32):
    values = torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes)))
    values = values > 0 if dtype == torch.bool else values if dtype.is_floating_point else (values * 30).long()
    return values.to(DEVICE, dtype)


def indices(high, *sizes):
    return torch.randint(high, sizes, generator=torch.Generator().manual_seed(high)).to(DEVICE)
