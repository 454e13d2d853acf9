"""The `Platform` seam: generated code and the runtime follow a substitute, and other systems are refused politely."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from native_harness import thread_count

import firesteel
from firesteel.llvm import codegen, machine
from firesteel.platform import current_platform
from firesteel.platform.interface import OpenMP
from firesteel.runtime.cpu.timing import time_kernels


class WithoutThreads(type(current_platform())):
    openmp = OpenMP.NONE


class WithACountingClock(type(machine.host().system)):
    """Each reading is one second after the last."""

    def __init__(self):
        self.now = torch.zeros((), dtype=torch.int64)

    def emit_clock(self, b):
        return b.atomic_add(b.at(b.value(self.now.data_ptr()), torch.int64), 10**9) + 1


def project(x, weight):
    return (x @ weight).softmax(1)


@pytest.fixture
def substitute(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_NO_CACHE", "1")
    firesteel.reset()
    yield lambda platform: monkeypatch.setattr("firesteel.platform._current", platform)
    firesteel.reset()


def test_a_platform_without_threads_gets_code_that_needs_none(substitute, monkeypatch):
    substitute(WithoutThreads())
    imports, link = set(), codegen.link

    def noting(*arguments):
        image = link(*arguments)
        imports.update(image.imports)
        return image

    monkeypatch.setattr(codegen, "link", noting)
    inputs = torch.randn(300, 64), torch.randn(64, 96)
    with thread_count(2), time_kernels() as times:
        torch.testing.assert_close(firesteel.compile(project)(*inputs), project(*inputs), rtol=1e-3, atol=1e-4)
    assert times and imports and imports.isdisjoint(OpenMP.GNU.value | OpenMP.LLVM.value)


def test_kernels_are_timed_by_the_systems_clock(substitute, monkeypatch):
    host = replace(machine.host(), system=WithACountingClock())
    monkeypatch.setattr(machine, "host", lambda: host)
    fast, inputs = firesteel.compile(project), (torch.randn(5, 16), torch.randn(16, 8))
    fast(*inputs)
    with time_kernels() as times:
        fast(*inputs), fast(*inputs)
    assert [each.seconds for each in times] == [2.0, 2.0]


@pytest.mark.linux
def test_another_system_imports_the_package_and_is_told_why_nothing_compiles():
    script = """
import ctypes, mmap, os, random, sys, sysconfig, warnings
import concurrent.futures.thread, torch, llvmlite.binding
for module, name in [(os, "register_at_fork"), (os, "geteuid"), (os, "O_NOFOLLOW"), (mmap, "MAP_PRIVATE")]:
    delattr(module, name)
sysconfig.get_config_vars()  # which looks for a module named after the system
sys.platform, ctypes.CDLL, ctypes.PyDLL = "win32", None, None
sysconfig.get_platform = lambda: "win-arm64"
import firesteel
x = torch.arange(3.0)
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    assert torch.equal(firesteel.compile(lambda x: x * 2)(x), x * 2)
assert "firesteel.platform.linux" not in sys.modules and not firesteel.stats()["kernels"]
print(*(each.message for each in said if each.category is firesteel.FiresteelWarning), sep="\\n===\\n")
"""
    environment = {**os.environ, "FIRESTEEL_STRICT": "0"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "this system, which is win-arm64" in done.stdout and "===" not in done.stdout
    assert "reproducer" not in done.stdout
