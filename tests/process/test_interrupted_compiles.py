"""An interrupt at any point of a first call leaves firesteel and torch as they were."""

import ast
import logging
import random
import re
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from process_harness import (
    Deadline,
    at_event,
    entering,
    nth,
    raising_on_signal,
    signalling,
    thread_state,
    throwing,
)
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import BaseTorchDispatchMode

import firesteel
from firesteel.process.collector import collector_paused
from firesteel.runtime.recovery import shielded
from firesteel.torch_api.fakes.mode import FakeMode

MISTAKES = {"faults", "graph_breaks", "reruns", "aten_fallbacks", "mismatches"}
SENDERS = {"signal": signalling, "thread": throwing(Deadline)}


@pytest.fixture(autouse=True)
def handler(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_NO_CACHE", "1")
    with raising_on_signal(Deadline) as installed:
        yield installed


def is_ours(frame, event):
    return "firesteel" in frame.f_globals.get("__name__", "")


def sweep(sender, tries, **options):
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    # Nothing keeps another library's `except Exception` from swallowing what a thread has sent.
    is_counted = is_ours if sender == "thread" else lambda frame, event: True

    def first_call(is_the_one):
        firesteel.reset()
        fast = firesteel.compile(lambda x: layer(x).relu(), **options)
        with at_event(is_the_one, SENDERS[sender]) as happened:
            try:
                fast(x)
            except Deadline:
                return fast, happened, True
        return fast, happened, False

    first_call(lambda frame, event: False)
    events = []
    first_call(lambda frame, event: events.append(None) if is_counted(frame, event) else False)
    state, sent = thread_state(), 0
    for point in random.Random(0).sample(range(len(events)), tries):
        fast, happened, was_raised = first_call(nth(point, is_counted))
        assert was_raised == bool(happened), happened
        assert thread_state() == state, happened
        assert not MISTAKES & set(firesteel.stats()), happened
        sent += was_raised
    assert sent > tries // 2
    torch.testing.assert_close(fast(x), layer(x).relu())
    assert firesteel.stats()["graphs_verified"]
    assert not MISTAKES & set(firesteel.stats())


@pytest.mark.parametrize("sender", SENDERS)
def test_at_some_points(sender):
    sweep(sender, 12)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sender", SENDERS)
def test_at_many_points(sender, dynamic):
    sweep(sender, 300, dynamic=dynamic)


@pytest.mark.parametrize("sender", SENDERS)
def test_in_a_finalizer(sender):
    class Thing:
        pass

    def dropping(graph, inputs):
        watch = weakref.finalize(thing := Thing(), int)
        with at_event(entering("__call__", "weakref"), SENDERS[sender]) as happened:
            del thing
        assert happened
        assert watch
        return graph

    with pytest.raises(Deadline):
        firesteel.compile(lambda x: x + 1, backend=dropping)(torch.ones(2))


def test_in_a_finalizer_after_another_thread_has_left_the_compiler():
    class Thing:
        pass

    entered, may_leave = threading.Event(), threading.Event()
    other = threading.Thread(target=shielded, args=(lambda: (entered.set(), may_leave.wait()),))
    hook = sys.unraisablehook
    other.start()
    entered.wait()

    def work():
        may_leave.set()
        other.join()
        weakref.finalize(thing := Thing(), int)
        with at_event(entering("__call__", "weakref"), throwing(Deadline)):
            del thing

    with pytest.raises(Deadline):
        shielded(work)
    assert sys.unraisablehook is hook


def test_modes_and_locks_that_were_left_open_are_put_back():
    state, opened = thread_state(), []

    def interrupted(graph, inputs):
        opened.extend([torch.no_grad(), BaseTorchFunctionMode(), FakeMode(), BaseTorchDispatchMode()])
        for each in opened:
            each.__enter__()
        torch._C._dispatch_tls_set_dispatch_key_included(torch._C.DispatchKey.Meta, True)
        logging._lock.acquire()
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Deadline):
        firesteel.compile(lambda x: x + 1, backend=interrupted)(torch.ones(2))
    assert not logging._lock._is_owned()
    assert thread_state() == state
    assert torch.ones(1).add(1).item() == 2


def test_a_back_end_is_interrupted_at_once(handler):
    reached = []

    def slow(graph, inputs):
        signal.raise_signal(signal.SIGTERM)
        reached.append(True)

    with pytest.raises(Deadline):
        firesteel.compile(lambda x: x + 1, backend=slow)(torch.ones(2))
    assert not reached
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_first_call_leaves_its_inputs_to_die_at_once():
    watch = weakref.ref(x := torch.ones(2))
    with collector_paused():
        firesteel.compile(lambda x: x + 1, backend="eager", verify="never")(x)
        del x
        assert watch() is None


IN_AN_IMPORT = """
import ctypes, signal, sys, threading, torch, firesteel

class Interrupting:
    def find_spec(self, name, *_):
        if name == "torch._dynamo.variables.torch":
            sys.meta_path.remove(self)
            main = threading.main_thread().ident
            if sys.argv[1] == "signal":
                signal.pthread_kill(main, signal.SIGINT)
            else:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(main), ctypes.py_object(KeyboardInterrupt))

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupting())
model, x = torch.nn.Linear(4, 4), torch.randn(3, 4)
fast = firesteel.compile(model, dynamic=True)
try:
    fast(x)
    sys.exit("the interrupt was lost")
except KeyboardInterrupt:
    fast(x).sum().backward()
    torch.optim.Adam(model.parameters()).step()
    assert firesteel.stats()["kernels"]
"""


@pytest.mark.slow
@pytest.mark.parametrize("sender", SENDERS)
def test_in_one_of_torchs_imports(sender):
    subprocess.run([sys.executable, "-c", IN_AN_IMPORT, sender], check=True, timeout=300)


def test_no_broad_handler_catches_interrupts():
    def kinds_of(node):
        if isinstance(node, ast.ExceptHandler) and node.type is not None:
            return node.type.elts if isinstance(node.type, ast.Tuple) else [node.type]
        return node.args if isinstance(node, ast.Call) and ast.unparse(node.func) == "contextlib.suppress" else []

    package = Path(firesteel.__file__).parent
    found = [
        f"{path.relative_to(package)}:{kind.lineno}"
        for path in package.rglob("*.py")
        if path != package / "cli.py"
        and re.search(r"(except|suppress).*(Exception|RuntimeError|OSError)", text := path.read_text())
        for node in ast.walk(ast.parse(text))
        for kind in kinds_of(node)
        if getattr(kind, "id", None) in ("Exception", "RuntimeError", "OSError")
    ]
    assert not found, "write these with `synchronous` or `suppress` of firesteel.support.interrupts"
