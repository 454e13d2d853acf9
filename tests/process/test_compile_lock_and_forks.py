"""Nobody waits for a compile that is itself waiting in the user's code, and a fork inherits nothing half done."""

import contextlib
import gc
import logging
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from process_harness import Deadline, at_event, entering, exit_code_of, raising_on_signal, warmed

import firesteel
from firesteel.llvm import codegen
from firesteel.runtime import compile_lock

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
X = torch.ones(4)


@contextlib.contextmanager
def stalled_in(place):
    """Another thread's compile waits there until the block ends. Gives its function, and a count of the arrivals."""
    arrived, may_go_on, arrivals = threading.Event(), threading.Event(), []

    def wait(*_):
        if not arrivals or place == "back end":
            arrivals.append(None)
            arrived.set()
            assert may_go_on.wait(120)
        return True

    logger = logging.getLogger("firesteel.capture")
    level, backend = logger.level, (lambda graph, inputs: wait() and graph) if place == "back end" else "eager"
    if place == "log":
        logger.setLevel(logging.DEBUG)
        logger.addFilter(wait)
    fast = firesteel.compile(lambda x: x + 1, backend=backend)
    (thread := threading.Thread(target=fast, args=(X,))).start()
    try:
        assert arrived.wait(120)
        yield fast, arrivals
    finally:
        may_go_on.set()
        thread.join()
        logger.removeFilter(wait)
        logger.setLevel(level)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(compile_lock, "STALL_SECONDS", 0.01)
    monkeypatch.setattr(compile_lock, "LONGEST_WAIT", 600)


@pytest.mark.parametrize("place", ["back end", "log"])
def test_others_go_on_while_a_compile_waits(place):
    with stalled_in(place) as (same, arrivals):
        assert torch.equal(same(X), X + 1)
        assert torch.equal(warmed(lambda x: x * 3, X)(X), X * 3)
    assert len(arrivals) == 1
    assert gc.isenabled()


def test_compiling_leaves_no_thread_behind():
    before = threading.enumerate()
    codegen._compiled.clear()
    warmed(lambda x: x.erf(), X)
    assert threading.enumerate() == before


def test_a_child_of_a_stalled_compile_can_compile():
    def child():
        torch.set_num_threads(1)
        assert gc.isenabled()
        assert not compile_lock._queue
        assert torch.equal(warmed(lambda x: x * 5, X)(X), X * 5)

    with stalled_in("back end"):
        assert not gc.isenabled()
        assert exit_code_of(child) == 0


def test_a_fork_waits_for_a_compile_that_is_under_way():
    started, forking, fast = threading.Event(), threading.Event(), firesteel.compile(lambda x: x * 7)

    def hold_until_the_fork(frame):
        started.set()
        forking.wait(120)

    def compile_it():
        with at_event(entering("machine_code"), hold_until_the_fork):
            fast(X)

    def child():
        assert gc.isenabled()
        assert (firesteel.stats() - before)["segments"] == 1

    before = firesteel.stats()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compile_lock, "STALL_SECONDS", 600)
        (thread := threading.Thread(target=compile_it)).start()
        assert started.wait(120)
        with at_event(entering("is_stalled"), lambda frame: forking.set()):
            assert exit_code_of(child) == 0
    thread.join()


def test_an_interrupt_of_a_waiting_fork_is_not_lost(monkeypatch):
    def fork():
        if os.fork() == 0:
            os._exit(0)
        str(os.getpid())

    def interrupted(turn, stacks):
        signal.raise_signal(signal.SIGTERM)

    with stalled_in("back end"), raising_on_signal(Deadline), pytest.raises(Deadline):
        monkeypatch.setattr(compile_lock._Ticket, "is_stalled", interrupted)
        fork()


PRE_FORKED = """
import os, signal, sys, torch

def in_a_child(action):
    if (child := os.fork()) == 0:
        signal.alarm(120)
        action()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def worker():
    import firesteel
    torch.set_num_threads(threads)
    fast = firesteel.compile(lambda x: x.exp().sum(1), verify="never")
    fast(x)
    in_a_child(lambda: in_a_child(lambda: fast(x)))

x = torch.empty(1000, 1000)
threads = 2  # whose pool is the worker's own, and must be ended
in_a_child(worker)
torch.set_num_threads(2)
x.fill_(1).sum()
threads = 1  # since it has inherited a pool that is dead
in_a_child(worker)
"""


@pytest.mark.slow
def test_a_forked_worker_can_fork_again():
    subprocess.run([sys.executable, "-c", PRE_FORKED], check=True, timeout=400)
