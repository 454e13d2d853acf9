"""The calls into CUDA's driver, against a stub that is built from NVIDIA's header."""

import ctypes
import functools
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from triton_harness import tl

from firesteel.runtime.cuda import driver

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
BINARY, DEVICE, STREAM = driver.Binary(b"\x7fELF\0x", "kernel0", 4, 70_000), torch.device("cuda:1"), 5 << 40


@pytest.fixture
def seen(tmp_path, monkeypatch):
    headers = Path(tl.__file__).parents[1] / "backends" / "nvidia" / "include"
    source, library = Path(__file__).with_name("driver_stub.c"), tmp_path / "stub.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source, "-o", library], check=True)
    stub = ctypes.CDLL(library)
    monkeypatch.setattr(driver, "_driver", lambda: stub)
    monkeypatch.setattr(driver, "_primary_context", functools.cache(driver._primary_context.__wrapped__))
    monkeypatch.setattr(driver, "raw_cuda_stream", lambda index: STREAM + index)
    return (ctypes.c_int64 * 16).in_dll(stub, "seen")


def test_a_launch_arrives_whole_from_any_thread(seen):
    driver.load(BINARY, DEVICE, 6)(1, 1, [9] * 6)  # what it leaves behind must not reach Triton's own parameters
    launch, words = driver.load(BINARY, DEVICE, 3), [0x7F12_3456_7890, -3, 2**63 - 1]
    with ThreadPoolExecutor(1) as pool:  # which has no context
        pool.submit(launch, 2**31 - 1, 64, words).result()
    assert list(seen) == [2**31 - 1, 64, 1, 128, 1, 1, 70_000, STREAM + 1, (7 << 32) + 1, 101 << 32, *words, 0, 0, 0]


def test_a_kernel_may_have_as_many_parameters_as_the_assembler_allows(seen):
    count = 32_764 // 8 - 2  # and two of Triton's
    driver.load(BINARY, DEVICE, count)(1, 1, range(count))
    assert list(seen)[-6:] == list(range(6))


def test_a_refusal_has_the_drivers_words(seen):
    with pytest.raises(driver.LaunchError, match="cuModuleLoadData failed: bad image"):
        driver.load(BINARY._replace(cubin=b"garbage"), DEVICE, 1)
