"""Teams of any size: who gets how many threads, what absent helpers cost, and code that is compiled for many."""

import ctypes
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu_harness import load, lowered
from native_harness import thread_count
from torch.nn import functional as F

import firesteel
from firesteel.options import Options
from firesteel.platform import current_platform, planned_threads
from firesteel.runtime.cpu import abi, occupancy
from firesteel.targets.cpu.compile import compile_program
from firesteel.targets.cpu.executor import thread_pools
from firesteel.targets.cpu.executor.team import Team


class Watched(thread_pools.ThreadPool):
    """Notes the size of each team that starts."""

    def __init__(self):
        self.log = torch.zeros(1000, dtype=torch.int64)

    def emit_parallel(self, b, pool, threads, function, argument):
        log = b.at(b.value(self.log.data_ptr()), torch.int64)
        b.store(log + b.min(b.atomic_add(log, 1) + 1, 999), threads)
        self.start(b, pool, threads, function, argument)

    start = thread_pools.torch_pool().emit_parallel

    def teams(self):
        sizes = self.log[1 : 1 + self.log[0]].tolist()
        self.log.zero_()
        return sizes


class WithoutHelpers(Watched):
    def start(self, b, pool, threads, function, argument):
        b.call(function, argument, 0, threads)


class Busy(type(current_platform())):
    def __init__(self, processors, quota=None, others=0.0):
        self.count, self.quota, self.others = processors, quota, others

    def processors(self):
        return self.count

    def cores(self):
        return self.quota or self.count

    def cpu_time_of_others(self):
        return self.others * occupancy.monotonic()


@pytest.fixture
def substitute(monkeypatch):
    def install(part):
        if isinstance(part, thread_pools.ThreadPool):
            monkeypatch.setattr(thread_pools, "torch_pool", lambda: part)
        else:
            monkeypatch.setattr("firesteel.platform._current", part)
        return part

    monkeypatch.setenv("FIRESTEEL_NO_CACHE", "1")
    monkeypatch.setattr(occupancy, "_last", None)
    yield install
    occupancy._forget()
    occupancy.shared.peak = 0


def chain(x, weight, layers=4):
    for _ in range(layers):
        x = (x @ weight).tanh()
    return x


def chain_inputs():
    return torch.randn(384, 256), torch.randn(256, 256) / 16


def test_callers_divide_the_cores(substitute):
    platform, inputs = substitute(Watched()), chain_inputs()
    run = load(lowered(chain, *inputs))

    def teams(cores, others=(), recent=0):
        shared = occupancy.shared
        shared.cores, shared.callers, shared.threads = cores, len(others), sum(others)
        shared.peak, shared.peak_ends = recent, 2**62
        torch.testing.assert_close(run(*inputs), (chain(*inputs),), rtol=1e-4, atol=1e-4)
        assert (shared.callers, shared.threads) == (len(others), sum(others))
        return platform.teams()

    with thread_count(6):
        assert teams(6) == teams(64) == teams(12, [6]) == [6]
        assert teams(4) == [4]
        assert teams(6, [6]) == teams(6, recent=2) == teams(7, [4]) == [3]
        assert teams(7, [3]) == [4]
        assert teams(6, [1] * 7) == teams(1) == []


def test_a_short_call_takes_a_whole_team_or_none(substitute):
    platform, x = substitute(Watched()), torch.randn(100_000)
    run = load(lowered(torch.tanh, x))
    with thread_count(4):
        run(x)
        assert platform.teams() == [4]
        occupancy.shared.callers = occupancy.shared.threads = 1
        torch.testing.assert_close(run(x), (x.tanh(),))
        assert platform.teams() == []


def test_a_running_call_follows_its_share(substitute):
    class Changing(Watched):
        def start(self, b, *arguments):
            """As a team of three starts, a core is lost, and as one of two does, two are gained."""
            cores, threads = b.at(b.value(ctypes.addressof(occupancy.shared)), torch.int64), arguments[1]
            b.store(cores, b.select(threads.eq(3), 2, 4))
            super().start(b, *arguments)

    platform, inputs = substitute(Changing()), chain_inputs()
    run = load(lowered(lambda *each: chain(*each, 6), *inputs))
    with thread_count(4):
        expected = run(*inputs)
        occupancy.shared.cores = 3
        torch.testing.assert_close(run(*inputs), expected, rtol=0, atol=0)
    assert platform.teams() == [4, 3, 2, 4]


def test_the_leader_runs_the_parts_of_helpers_that_never_come(substitute, monkeypatch):
    def function(x, weight, query, keys):
        return chain(x, weight, 2), torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, keys, keys)[0]

    monkeypatch.setattr(Team, "dismiss", lambda *_: None)
    platform = substitute(WithoutHelpers())
    inputs = *chain_inputs(), torch.randn(1, 4, 1, 64), torch.randn(1, 4, 900, 64)  # decoding has phases
    run = load(lowered(function, *inputs))
    with thread_count(5):
        results = run(*inputs)
    assert platform.teams() == [5]
    torch.testing.assert_close(results, function(*inputs), rtol=1e-4, atol=1e-4)


def test_helpers_flush_denormals_as_the_caller_does_and_only_for_its_call():
    x = torch.full((1 << 21,), 1e-39)
    run = load(lowered(double, x))
    with thread_count(4):
        before = double(x)  # which starts the pool
        try:
            assert torch.set_flush_denormal(True)
            flushed = [run(x)[0] for _ in range(8)]
        finally:
            torch.set_flush_denormal(False)
        assert not any(each.any() for each in flushed)
        assert before.all() and double(x).all() and run(x)[0].all()


def test_many_callers_on_few_cores_get_one_answer():
    inputs = chain_inputs()
    run = load(lowered(chain, *inputs))
    with thread_count(6), ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda pause: time.sleep(pause % 3 / 500) or run(*inputs)[0], range(30))
    assert all(torch.equal(first, each) for each in others)
    assert occupancy.shared.callers == occupancy.shared.threads == 0


@pytest.mark.parametrize(
    "platform, free", [(Busy(16), 16), (Busy(16, others=4.8), 11), (Busy(2, others=2), 1), (Busy(64, 4, others=30), 4)]
)
def test_cores_that_others_use_are_not_free(platform, free, substitute, monkeypatch):
    substitute(platform)
    monkeypatch.setattr(occupancy, "get_num_threads", lambda: 64)
    monkeypatch.setattr(occupancy, "_due", 0.0)
    for now, cores in [(5.0, platform.cores()), (5.01, platform.cores()), (5.3, free)]:
        monkeypatch.setattr(occupancy, "monotonic", lambda now=now: now)
        assert occupancy.thread_limit() == 64 and occupancy.shared.cores == cores


@pytest.mark.posix
def test_a_forked_child_has_no_callers(monkeypatch):
    monkeypatch.setattr(occupancy.shared, "callers", 3)
    if not (child := os.fork()):
        os._exit(occupancy.shared.callers)
    assert os.waitpid(child, 0)[1] == 0


def test_code_is_planned_for_a_quota(substitute):
    with thread_count(8):
        assert substitute(Busy(2)) and planned_threads() == 8
        assert substitute(Busy(64, quota=4)) and planned_threads() == 4


def test_the_cache_keeps_code_for_each_thread_count(monkeypatch, tmp_path):
    def hits(threads):
        firesteel.reset()
        before = firesteel.stats()
        with thread_count(threads):
            assert firesteel.compile(double)(torch.ones(3)).sum() == 6
        return (firesteel.stats() - before)["cache_hits"]

    monkeypatch.delenv("FIRESTEEL_NO_CACHE", raising=False)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    assert [hits(1), hits(4), hits(1), hits(4)] == [0, 0, 1, 1]


def double(x):
    return x * 2


# Code for large teams


def check_for_team(size, function, *inputs, **tolerances):
    """It equals eager, and itself to the bit on teams of other sizes. Give the program and its artifact."""
    with thread_count(size):
        program = lowered(function, *inputs)
        artifact = compile_program(program, Options())
        results = artifact.load()(*inputs)
    with thread_count(1):
        torch.testing.assert_close(results, function(*inputs), equal_nan=True, **tolerances)
    for other in (1, 2, 7):
        with thread_count(other):
            torch.testing.assert_close(artifact.load()(*inputs), results, rtol=0, atol=0, equal_nan=True)
    return program, artifact


def overlaps_in(artifact):
    (run,) = artifact.native.runs.values()
    words = struct.unpack(f"{len(run.table) // 8}q", run.table)
    first, size = len(abi.TableHead._fields), len(abi.StepHead._fields)
    steps = [abi.StepHead(*words[first + number * size :][:size]) for number in range(words[0])]
    return [step.overlap for step in steps if step.team]


def gemms(x, weight, image, filters, batch):
    hidden = F.linear(x, weight).relu()
    few = F.linear(x[:49], weight)
    return hidden @ weight, hidden.T @ x, few, F.conv2d(image, filters, padding=1), batch @ batch.mT


@pytest.mark.parametrize("size", [3, 16, pytest.param(64, marks=pytest.mark.slow)])
def test_gemms_for_a_team(size):
    shapes = (397, 300), (330, 300), (1, 24, 19, 21), (72, 24, 3, 3), (3, 150, 40)
    check_for_team(size, gemms, *[torch.randn(shape) / 4 for shape in shapes], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("size, overlaps", [(3, []), (16, [2]), (64, [2])])
def test_independent_gemms_run_side_by_side(size, overlaps):
    def function(x, a, b):
        left, right = x @ a, x @ b
        return left, right, right @ a

    inputs = torch.randn(300, 256), torch.randn(256, 256), torch.randn(256, 256)
    assert overlaps_in(check_for_team(size, function, *inputs, rtol=1e-4, atol=1e-2)[1]) == overlaps


def test_small_steps_run_side_by_side_unless_one_needs_another():
    def apart(a, b, c):
        return a.softmax(1), b.softmax(1), c.softmax(1)

    def in_turn(a, b, c):
        return ((a.softmax(1).softmax(0) + b[:60, :100]).softmax(1).softmax(0),)

    inputs = torch.randn(60, 100), torch.randn(61, 101), torch.randn(62, 102)
    assert overlaps_in(check_for_team(16, apart, *inputs)[1]) == [3]
    assert overlaps_in(check_for_team(16, in_turn, *inputs)[1]) == []


def test_a_failed_check_beside_other_steps_stops_the_writes():
    def function(table, rows, other, total):
        found, beside = table[rows].softmax(1), other.softmax(1)
        total.add_(found.sum() + beside.sum())
        return found, beside

    table, rows, other, total = torch.randn(9, 100), torch.randint(9, (60,)), torch.randn(61, 101), torch.zeros(())
    with thread_count(16):
        fast = firesteel.compile(function, fullgraph=True)
        fast(table, rows, other, total)
        with pytest.raises(IndexError):
            fast(table, rows.index_fill(0, torch.tensor(59), 9), other, total)
    assert total.item() == pytest.approx(121) and occupancy.shared.callers == occupancy.shared.threads == 0


@pytest.mark.parametrize(("seconds", "ours", "free"), [(0.1, 0, 5), (2, 0, 8), (2, 5, 5)])
def test_load_from_long_ago_counts_only_on_a_full_machine(substitute, monkeypatch, seconds, ours, free):
    substitute(Busy(8, others=3))
    for now in (0, seconds):
        monkeypatch.setattr(occupancy, "monotonic", lambda now=now: now)
        monkeypatch.setattr(occupancy, "process_time", lambda now=now: now * ours)
        occupancy.survey()
    assert occupancy.shared.cores == free
