"""Runs the CUDA target on a GPU if FIRESTEEL_TEST_GPU is set, and otherwise on CPU tensors in Triton's interpreter.

Interpreted, it also notes each launch, for `compile_ahead.py` to compile for real GPUs.
"""

import contextlib
import ctypes
import os
import pickle
import re
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy
import pytest
import torch

import firesteel
from firesteel import pipeline
from firesteel.runtime.cuda import binaries, driver
from firesteel.targets import cuda

ON_GPU = bool(os.environ.get("FIRESTEEL_TEST_GPU"))
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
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


def convert_float(data, source, result, rounding):
    """The interpreter's own conversion to bfloat16 truncates, and a GPU's rounds."""
    if result == tl.bfloat16:
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
    return torch.tensor(data).view(torch.bfloat16).float().numpy()


def interpreted(kernel, device):
    """The interpreter takes tensors, and uses only their addresses and dtypes."""
    function = binaries.function_of(kernel.source)
    at = lambda address, dtype: torch.frombuffer((ctypes.c_char * 8).from_address(address), dtype=dtype)

    def launch(width, height, words):
        arguments = [
            word if dtype is None else at(word, dtype) if word else torch.empty(0, dtype=dtype)
            for word, dtype in zip(words, kernel.parameters, strict=True)
        ]
        with numpy.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            function[width, height](*arguments, **kernel.constants())

    return launch


class ImmediateReadback:
    def send(self, source):
        self.source = source

    def receive(self):
        return int(self.source)


class Launched(NamedTuple):
    kernel: binaries.Specialization
    programs: int

    @property
    def name(self):
        return name_of(self.kernel)


def name_of(kernel):
    return re.match(r"def (\w+)", kernel.source)[1]


def submit(launch, *arguments):
    """All launches come through here, for a test to put them off."""
    launch(*arguments)


@contextlib.contextmanager
def triton_target():
    """Send every graph to the CUDA target, and give a list of the launches."""
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    from firesteel.targets.cuda import expressions

    launches, load = [], binaries.load if ON_GPU else interpreted

    def noting(kernel, device):
        loaded = load(kernel, device)

        def launch(width, height, words):
            launches.append(Launched(kernel, width * height))
            submit(loaded, width, height, words)

        return launch

    stand_ins = [(binaries, "load", noting)]
    if not ON_GPU:
        texts = (text for text in expressions.FOR_DOUBLES.values() if text.startswith("libdevice."))
        names = (text.removeprefix("libdevice.").partition("(")[0] for text in texts)
        stand_ins += [(libdevice, name, libdevice_function(name)) for name in names]
        stand_ins += [(interpreter, "_convert_float", convert_float), (cuda, "device_for", lambda devices: DEVICE)]
        stand_ins += [(driver, "Readback", ImmediateReadback), (driver, "current_stream", lambda device: 0)]
        stand_ins.append((pipeline, "code_generator", pipeline.accelerator_generator))
    with contextlib.ExitStack() as patches:
        for stand_in in stand_ins:
            patches.enter_context(mock.patch.object(*stand_in))
        firesteel.reset()
        yield launches
    firesteel.reset()


def assert_compile_ahead(launches):
    """Triton is either an interpreter or a compiler in one process, so this takes another."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    kernels = {each.kernel._replace(source=each.kernel.source.replace(each.name, "kernel")) for each in launches}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py")]
    done = subprocess.run(command, input=pickle.dumps(kernels), env=environment, stdout=subprocess.PIPE, check=True)
    assert kernels and int(done.stdout) == len(kernels)
    return len(kernels)


def sample(*sizes, dtype=torch.float32):
    values = torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes)))
    values = values > 0 if dtype == torch.bool else values if dtype.is_floating_point else (values * 30).long()
    return values.to(DEVICE, dtype)


def indices(high, *sizes):
    return torch.randint(high, sizes, generator=torch.Generator().manual_seed(high)).to(DEVICE)
