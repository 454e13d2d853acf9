"""A team's threads have no data race, so a processor with a weak memory order gives the results that x86 gives."""

import pytest
import torch
from cpu_harness import load, lowered
from native_harness import thread_count
from race_detector import RaceDetector
from torch.nn import functional as F

from firesteel.llvm import machine
from firesteel.targets.cpu.executor import launch_table
from firesteel.targets.cpu.gemm import emitter

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_work_takes_a_team(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_NO_CACHE", "1")
    for name in ("WORK_FOR_A_THREAD", "WORK_FOR_A_TEAM"):
        monkeypatch.setattr(launch_table, name, 16)
    monkeypatch.setattr(emitter, "WORTH_STEALING", 16)
    monkeypatch.setattr(machine.host().system, "emit_wait", lambda *_: None)  # a sleeper would keep its turn


def run(function, *inputs, threads=3, calls=3):
    with thread_count(threads):
        compiled = load(lowered(function, *inputs))
        for _ in range(calls):
            found = compiled(*inputs)
    expected = function(*inputs)
    torch.testing.assert_close(found, expected if isinstance(expected, tuple) else (expected,), rtol=1e-4, atol=1e-3)


def rows_then_columns(x):
    return x.softmax(1).softmax(0)


def attention_gradients(q, k, v):
    aten = torch.ops.aten
    out, sums = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(out, q, k, v, out, sums, 0.0, False)


PROGRAMS = {
    "steps": (rows_then_columns, [(30, 48)], 3),
    "stealing": (lambda x, a, b: (x @ a).relu() @ b, [(100, 12), (12, 20), (20, 16)], 3),
    "side by side": (lambda x, a, b, c: (x @ a, x @ b, x @ c), [(48, 32), (32, 64), (32, 64), (32, 64)], 16),
    "decoding in phases": (F.scaled_dot_product_attention, [(1, 2, 1, 16), (1, 2, 200, 16), (1, 2, 200, 16)], 3),
    "few rows": (F.linear, [(20, 96), (150, 96)], 4),
    "split K": (torch.mm, [(6, 4200), (4200, 8)], 3),
    "attention": (attention_gradients, [(1, 3, 50, 16)] * 3, 3),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1).relu(), [(1, 8, 11, 10), (12, 8, 3, 3)], 4),
    "long reductions": (lambda x: (x.sum(), x.cumsum(0).amax()), [(40_000,)], 4),
    "sort": (lambda x: tuple(x.sort(1)), [(9, 70)], 3),
}
QUICK = "steps", "stealing"


@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=slow) for name in PROGRAMS])
def test_there_is_no_data_race(name, monkeypatch):
    (function, shapes, threads), detector = PROGRAMS[name], RaceDetector(monkeypatch)
    run(function, *map(torch.randn, shapes), threads=threads)
    assert detector.writers - {0}, "no helper did any work"
    assert not detector.races
    # A sleeper writes its note and reads a word, while its waker writes that word and reads the note. Unless all four
    # are sequentially consistent, each may miss the other's write.
    assert {order for kind, order in detector.orders if kind != "store"} == {"seq_cst"}


@pytest.mark.parametrize("weakened", [{"load": "monotonic"}, pytest.param({"add": "acquire"}, marks=slow)], ids=str)
def test_a_weaker_order_would_be_found(weakened, monkeypatch):
    detector = RaceDetector(monkeypatch, reorder=weakened.get)
    run(rows_then_columns, torch.randn(30, 48))
    assert detector.races
