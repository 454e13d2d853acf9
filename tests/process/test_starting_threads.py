"""What is sent to a thread while it starts one of ours is neither lost nor the cause of a hang."""

import _thread
import ctypes
import functools
import operator
import threading

import pytest
from process_harness import at_event

from firesteel.process import shield


class Deadline(RuntimeError):
    pass


def test_an_exception_that_lands_in_the_new_thread_comes_back(monkeypatch):
    """Until a new thread runs, CPython 3.11 knows it by its starter's number. No Python runs between these steps."""
    start, send = _thread.start_new_thread, ctypes.pythonapi.PyThreadState_SetAsyncExc
    send = functools.partial(send, ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Deadline))
    monkeypatch.setattr(
        _thread, "start_new_thread", lambda *job: list(map(operator.call, [functools.partial(start, *job), send]))
    )
    with pytest.raises(Deadline):
        shield.run_in_thread(lambda stop: 1)
    monkeypatch.undo()
    assert shield.run_in_thread(lambda stop: 1) == 1


def test_no_thread_is_left_behind():
    before = _thread._count(), threading.enumerate()
    for _ in range(50):
        shield.run_in_thread(lambda stop: threading.current_thread())
        assert (_thread._count(), threading.enumerate()) == before


def test_a_thread_of_ours_runs_no_python_as_it_is_freed():
    kept = [shield.run_in_thread(lambda stop: threading.current_thread())]
    with at_event(lambda frame, event: event == "call", print) as happened:
        kept.clear()
    assert not happened
