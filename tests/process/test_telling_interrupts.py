"""Interrupts are told from errors by where they come from, whatever their class."""

import ctypes
import functools
import signal
import threading

import pytest

from firesteel.support.interrupts import interrupt_behind, suppress, synchronous


def plain(number, frame):
    raise IndexError("late")


def forgetful(number, frame):
    del number, frame
    raise IndexError("late")


def once(*arguments):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise IndexError("late")


class Timer:
    def __call__(self, number, frame):
        del number, frame
        raise IndexError("late")


class Worded(RuntimeError):
    def __init__(self, text="too late"):
        super().__init__(text)


@pytest.fixture(autouse=True)
def handler_restored():
    before = signal.signal(signal.SIGTERM, plain)
    yield
    signal.signal(signal.SIGTERM, before)


def is_caught(action):
    try:
        try:
            action()
        except synchronous(Exception):
            return True
    except Exception:
        return False
    raise AssertionError("nothing was raised")


def send():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("handler", [plain, forgetful, once, Timer(), Timer().__call__, functools.partial(forgetful)])
def test_what_a_handler_raises_passes(handler):
    signal.signal(signal.SIGTERM, handler)
    assert not is_caught(send)


@pytest.mark.parametrize("kind", [RuntimeError, TimeoutError, Worded])
def test_what_a_thread_sends_passes(kind):
    def throw():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(kind))
        for _ in range(100):
            pass

    assert not is_caught(throw)


def bare():
    raise RuntimeError


@pytest.mark.parametrize("action", [bare, lambda: [][0], lambda: {}[0], lambda: next(iter(())), lambda: open("")])
def test_errors_are_caught_even_while_an_interrupt_is_handled(action):
    assert is_caught(action)
    try:
        send()
    except IndexError:
        assert is_caught(action)


def test_an_interrupt_is_found_behind_a_librarys_error():
    def library():
        try:
            send()
        except Exception as error:
            raise RuntimeError("it failed") from error

    with pytest.raises(RuntimeError) as caught, suppress(RuntimeError):
        library()
    assert type(interrupt_behind(caught.value)) is IndexError
