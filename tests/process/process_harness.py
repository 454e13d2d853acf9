"""Sends interrupts from known points, so that no test depends on timing."""

import contextlib
import gc
import os
import signal
import sys
import traceback

import torch

import firesteel


class Deadline(RuntimeError, LookupError):
    """Of the kinds that operators and guards raise."""


class at_event:
    """Calls `action(frame)` once, at the first call or return that `is_the_one(frame, event)`. Gives a list of it."""

    def __init__(self, is_the_one, action):
        self.is_the_one, self.action, self.happened = is_the_one, action, []

    def watch(self, frame, event, _):
        # These two are where CPython looks for signals.
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and self.is_the_one(frame, event):
            sys.setprofile(None)
            self.happened.append(f"{event} at {frame.f_code.co_filename}:{frame.f_lineno}")
            self.action(frame)

    def __enter__(self):
        sys.setprofile(self.watch)
        return self.happened

    def __exit__(self, *_):
        sys.setprofile(None)


def nth(count, is_counted=lambda frame, event: True):
    left = iter(range(count, -1, -1))
    return lambda frame, event: is_counted(frame, event) and next(left) == 0


def entering(name, file=""):
    return lambda frame, event: event == "call" and frame.f_code.co_name == name and file in frame.f_code.co_filename


def throwing(kind):
    """As an exception from another thread, which nothing can hold back."""

    def throw(frame):
        raise kind

    return throw


def signalling(frame):
    """As CPython does for a signal that arrives in `frame`."""
    signal.getsignal(signal.SIGTERM)(signal.SIGTERM, frame)


@contextlib.contextmanager
def raising_on_signal(kind):
    def handler(number, frame):
        raise kind

    before = signal.signal(signal.SIGTERM, handler)
    try:
        yield handler
    finally:
        signal.signal(signal.SIGTERM, before)


def warmed(function, *args, **options):
    """Compiled, past its checks, and seen to run without falling back."""
    firesteel.reset()
    compiled, before = firesteel.compile(function, **options), firesteel.stats()
    for _ in range(4):
        compiled(*args)
    counts = firesteel.stats() - before
    assert counts["kernels"]
    assert not counts["reruns"]
    return compiled


def thread_state():
    C = torch._C
    keys = C._dispatch_tls_local_include_set().raw_repr(), C._dispatch_tls_local_exclude_set().raw_repr()
    modes = C._len_torch_dispatch_stack(), C._len_torch_function_stack(), C._is_torch_function_enabled()
    hooks = sys.unraisablehook, signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    return keys, modes, hooks, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), gc.isenabled()


def exit_code_of(action, seconds=120):
    """Run `action` in a forked child. One that hangs ends by SIGALRM."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
