"""An interrupt at any point of a compiled call comes out as itself, and nothing runs twice."""

import contextlib
import itertools
import threading

import pytest
import torch
from native_harness import thread_count
from process_harness import Deadline, at_event, entering, nth, thread_state, throwing, warmed
from torch import nn

import firesteel


class Late(IndexError):
    pass


def at_every_point(call, check=lambda: None, kinds=(Deadline, Late, KeyboardInterrupt)):
    before, state = firesteel.stats(), thread_state()
    for kind in kinds:
        for point in itertools.count():
            caught = None
            with at_event(nth(point), throwing(kind)) as happened:
                try:
                    call()
                except kind as error:
                    caught = type(error)
            if not happened:
                break
            assert caught is kind, happened
            assert thread_state() == state, happened
            check()
        assert point > 5
    assert not {"reruns", "faults", "segments"} & set(firesteel.stats() - before)


@pytest.mark.parametrize("wait", [1, 10**6], ids=["snapshot", "table"])
def test_a_module_with_a_table_of_guards(wait, monkeypatch):
    monkeypatch.setattr("firesteel.guards.checker.FIRST_WAIT", wait)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 300)).requires_grad_(False), torch.randn(300, 8)
    fast = warmed(model, x)
    at_every_point(lambda: fast(x))
    torch.testing.assert_close(fast(x), model(x))


def test_a_forward_pass_that_autograd_records():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = warmed(lambda x: layer(x).tanh(), x, verify="never")
    at_every_point(lambda: fast(x))


def test_writes_happen_once_or_not_at_all():
    cache, steps, slots = torch.zeros(4, 4), torch.zeros(()), torch.tensor([1])

    def step(slots):
        cache.index_copy_(0, slots, torch.ones(1, 4))
        picked = torch.linalg.matrix_exp(cache)[slots]
        steps.add_(1)
        return picked

    def check():
        state = int(cache.sum()), int(steps), steps._version > versions[-1]
        assert state in ((0, 0, False), (4, 1, True))
        seen.add(state)
        reset()

    def reset():
        cache.zero_(), steps.zero_()
        versions.append(steps._version)

    fast, seen, versions = warmed(step, slots), set(), []
    for kind in (Deadline, KeyboardInterrupt):
        reset()
        at_every_point(lambda: fast(slots), check, [kind])
    assert len(seen) == 2


def test_calls_with_breaks():
    calls, x = [], torch.randn(4)

    @torch.compiler.disable
    def note():
        calls.append(1)

    def broken(x):
        y = x.sin()
        note()
        for _ in range(2 if y.sum() > -9 else 3):
            y = y.cos()
        return y

    def check():
        assert len(calls) <= 1
        calls.clear()

    fast = warmed(broken, x)
    for kind in (Deadline, KeyboardInterrupt):
        calls.clear()
        at_every_point(lambda: fast(x), check, [kind])


LAYERS = 20  # of 2**27 multiplications each, which is two pauses on one thread


@pytest.mark.parametrize("can_fail_later", [False, True])
def test_a_long_run_stops_between_kernels(can_fail_later):
    cache, w, x = torch.zeros(LAYERS, 512), torch.eye(512), torch.ones(512, 512)

    def prefill(x, picks):
        for layer in range(LAYERS):
            x = x @ w
            cache[layer] = x[0]
        return (x * 2)[picks + x[0, 0].long()] if can_fail_later else x

    with thread_count(1):
        fast = firesteel.compile(prefill, verify="never")
        fast(x, picks := torch.tensor([0]))
        assert cache.all()
        cache.fill_(-1)
        with at_event(entering("_pause"), throwing(Deadline)), pytest.raises(Deadline):
            fast(x, picks)
    written = int(cache.eq(1).all(1).sum())
    assert cache[written:].eq(-1).all()
    assert written == 0 if can_fail_later else 0 < written < LAYERS


def test_a_team_goes_on_after_a_pause():
    w, x = torch.eye(512).roll(1, 0), torch.randn(512, 512)

    def deep(x):
        for _ in range(LAYERS):
            x = x @ w
        return x

    with thread_count(2), at_event(entering("_pause"), lambda frame: None) as paused:
        result = firesteel.compile(deep, verify="never")(x)
    assert paused
    assert torch.equal(result, x.roll(-LAYERS, 1))


def in_the_graph():
    return at_event(entering("run", "<firesteel graph>"), throwing(Deadline))


def test_the_programs_own_clause_for_it_catches_it():
    def patient(x):
        try:
            return x.sin()
        except Deadline:
            return "late"

    fast = warmed(patient, x := torch.randn(4))
    with in_the_graph():
        assert fast(x) == "late"


def test_a_clause_that_the_program_has_left_does_not_swallow_it():
    def careful(x):
        try:
            print(end="")
        except Exception:
            return "swallowed"
        return x.sin()

    fast = warmed(careful, x := torch.randn(4))
    with in_the_graph(), pytest.raises(Deadline):
        fast(x)


class Held:
    def __init__(self, lock):
        self.lock = lock

    def __enter__(self):
        self.lock.acquire()
        return self

    def __exit__(self, *_):
        self.lock.release()


@contextlib.contextmanager
def holding(lock):
    lock.acquire()
    try:
        yield
    finally:
        lock.release()


def by_hand(x, lock):
    lock.acquire()
    try:
        return x.sin()
    finally:
        lock.release()


def by_manager(x, lock, manager):
    with manager(lock):
        return x.sin()


@pytest.mark.parametrize(
    "how", [(by_hand,), (by_manager, Held), (by_manager, holding), (by_manager, lambda lock: lock)]
)
def test_what_a_break_has_acquired_is_released(how):
    lock = threading.Lock()
    arguments = torch.randn(4), lock, *how[1:]
    fast = warmed(how[0], *arguments)
    with in_the_graph(), pytest.raises(Deadline):
        fast(*arguments)
    assert not lock.locked()
