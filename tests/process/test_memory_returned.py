"""What compiled code keeps between calls goes back, and a shortage while compiling ends no process."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import firesteel
from firesteel import compiler
from firesteel.compare.comparator import Comparator
from firesteel.llvm import codegen
from firesteel.platform import current_platform
from firesteel.report import logs
from firesteel.runtime.cpu import pools

MB = 1 << 20
LARGE, SMALL = torch.ones(4096, 16), torch.ones(8, 16)


def arena_bytes():
    return sum(arena.size for arena in pools._idle)


@pytest.fixture(autouse=True)
def empty_pools():
    firesteel.reset()
    gc.collect()


def wide_model():
    """Its hidden layer lies in the arena, and its result is large enough to recycle."""
    return nn.Sequential(nn.Linear(16, 1024), nn.ReLU(), nn.Linear(1024, 64)).requires_grad_(False)


def call(fast, x, times):
    for _ in range(times):
        fast(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_pools_shrink_when_large_calls_stop(dynamic):
    fast = firesteel.compile(wide_model(), dynamic=dynamic, verify="never")
    fast(SMALL)
    call(fast, LARGE, 2)
    assert arena_bytes() >= 16 * MB and pools.recycled_bytes() >= MB
    call(fast, SMALL, 2 * pools.ROUND)
    assert arena_bytes() + pools.recycled_bytes() < 2 * MB and pools.recycled_bytes() == 0


def test_what_calls_keep_needing_is_kept(monkeypatch):
    fast, x = firesteel.compile(wide_model(), dynamic=True, verify="never"), LARGE[:1024]
    address = fast(x).data_ptr()
    monkeypatch.setattr(pools, "Arena", mock.Mock(side_effect=AssertionError))
    for _ in range(8):
        call(fast, SMALL, pools.ROUND // 2)
        held, reused = pools.recycled_bytes(), fast(x).data_ptr()
        assert held and reused == address
    assert not firesteel.stats()["reruns"]


def test_the_arenas_of_threads_that_have_ended_go_back():
    together = threading.Barrier(4)

    def serve(_):
        block = pools.take(8 * MB)
        together.wait()
        pools.give_back(block)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert arena_bytes() >= 32 * MB
    for _ in range(2):  # one caller goes on
        pools.give_back(pools.take(8 * MB))
        pools.trim()
    assert 8 * MB <= arena_bytes() < 16 * MB


def test_a_block_that_is_in_use_at_each_trim_is_dropped_too():
    pools.give_back(pools.take(64 * MB))
    for _ in range(2):
        block = pools.take(100)
        pools.trim()
        pools.give_back(block)
    assert arena_bytes() == 0


def test_all_goes_back_with_the_model():
    fast = firesteel.compile(wide_model())
    call(fast, LARGE, 3)
    assert arena_bytes() and pools.recycled_bytes()
    del fast
    gc.collect()
    gc.collect()  # the first has let go of the code, which refers to itself
    assert arena_bytes() + pools.recycled_bytes() == 0


def test_an_arena_that_cannot_be_mapped_leaves_the_call_to_eager(monkeypatch):
    model = wide_model()
    fast = firesteel.compile(model, dynamic=True, verify="never")
    fast(LARGE[:1024])
    monkeypatch.setattr(pools.mmap, "mmap", mock.Mock(side_effect=OSError(12, "Cannot allocate memory")))
    torch.testing.assert_close(fast(LARGE), model(LARGE))
    assert firesteel.stats()["reruns"] == 1 and arena_bytes() + pools.recycled_bytes() == 0


@pytest.mark.parametrize("room", [0, 30 * MB], ids=["capture", "LLVM"])
def test_a_shortage_costs_one_warning_and_passes(room, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_STRICT", "0")
    monkeypatch.setattr(compiler, "CALLS_BEFORE_RETRY", 2)
    firesteel.compile(lambda x: -x)(SMALL)
    codegen._compiled.clear()
    fast, before = firesteel.compile(lambda x: x.sin() * 3), firesteel.stats()
    with monkeypatch.context() as short, pytest.warns(firesteel.FiresteelWarning, match="too little memory") as said:
        for module in ("platform", "compiler", "llvm.codegen"):
            short.setattr(f"firesteel.{module}.has_room", lambda size: size <= room)
        for _ in range(4):
            torch.testing.assert_close(fast(SMALL), SMALL.sin() * 3)
    assert len(said) == 1 and not (firesteel.stats() - before)["reproducers"]
    call(fast, SMALL, 2)
    assert (firesteel.stats() - before)["graphs_verified"] == 1


def test_llvm_does_without_threads_that_cannot_start(monkeypatch):
    monkeypatch.setattr(codegen, "BATCH_CHARACTERS", 1)
    monkeypatch.setattr(current_platform(), "cores", lambda: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    start = mock.Mock(side_effect=RuntimeError("can't start new thread"))
    monkeypatch.setattr(threading.Thread, "start", start)
    codegen._compiled.clear()
    torch.testing.assert_close(firesteel.compile(lambda x: x.cos() * 3)(SMALL), SMALL.cos() * 3)
    assert start.called and firesteel.stats()["graphs_verified"] == 1


def on_a_gpu(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory")


def on_the_cpu(*args, **kwargs):
    torch.empty(1 << 50)


@pytest.mark.parametrize("run_out", [on_a_gpu, on_the_cpu])
@pytest.mark.parametrize("step", ["_EagerBackward.inputs_are_unchanged", "ForwardValues.take"])
def test_a_backward_check_without_memory_is_skipped_and_keeps_the_code(step, run_out, monkeypatch):
    fast, x = firesteel.compile(lambda x: x.sin() * x), torch.arange(4.0, requires_grad=True)
    monkeypatch.setattr(f"firesteel.verify.backward_check.{step}", run_out)
    with logs.captured("perf_hints") as said:
        for _ in range(3):
            torch.testing.assert_close(torch.autograd.grad(y := fast(x), x, torch.ones(4))[0], x.cos() * x + x.sin())
    assert any("not enough memory" in each for each in said) and "Mul" not in y.grad_fn.name()
    assert not firesteel.stats()["backward_graphs_verified"]


def test_a_doubt_is_no_fault_for_want_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        Comparator(torch.float32).compare(torch.ones(2), torch.zeros(2), on_a_gpu)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["resident_memory.py", "limited_address_space.py"])
def test_in_processes_of_their_own(script):
    environment = {name: value for name, value in os.environ.items() if name != "FIRESTEEL_STRICT"}
    done = subprocess.run([sys.executable, Path(__file__).with_name(script)], env=environment, capture_output=True)
    assert done.returncode == 0, done
