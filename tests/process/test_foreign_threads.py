"""Threads that C code has started are threads too."""

import ctypes
import threading

from firesteel.process.shield import is_only_thread


def answers_around_a_foreign_thread():
    libc, thread, answers, asked, done = ctypes.CDLL(None), ctypes.c_void_p(), [], threading.Event(), threading.Event()

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def serve(_):
        answers.append(is_only_thread())
        asked.set()
        done.wait()

    assert libc.pthread_create(ctypes.byref(thread), None, serve, None) == 0
    asked.wait()
    answers.append(is_only_thread())
    done.set()
    libc.pthread_join(thread, None)
    return answers


def test_neither_a_foreign_thread_nor_the_main_one_is_alone(monkeypatch):
    monkeypatch.setattr("_thread._count", lambda: 0)  # whatever other tests have left running
    monkeypatch.setattr(threading, "active_count", lambda: len(threading.enumerate()))
    monkeypatch.setattr(threading, "_active", {threading.get_ident(): threading.main_thread()})
    assert is_only_thread()
    assert answers_around_a_foreign_thread() == [False, False]
