"""Keeps interrupts out of code that they would break, or that would lose them.

Compiling runs through imports, context managers, finalizers and libraries with broad `except` clauses. A signal's
handler still runs at once there, but what it raises waits until our own code is running again, or the user's.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any, TypeVar

from firesteel.platform import current_platform
from firesteel.support.interrupts import interrupt_behind, signal_handlers, synchronous
from firesteel.support.lines import is_own

Result = TypeVar("Result")

LONGEST_WAIT = 60  # seconds, for anything that another thread does
POLL_SECONDS = 0.05  # on Windows, a signal does not end the wait for a lock

_LIBRARIES = {"torch", "torchgen", "sympy", "mpmath", "networkx", "numpy", "llvmlite", "bytecode", "triton"}
_TRUSTED = (sys.stdlib_module_names | _LIBRARIES | {"firesteel", "typing_extensions"}) - {"logging", "warnings"}
_FRAGILE = ("<module>", "__enter__", "__exit__", "__del__")

_here = threading.local()
_open_shields: set[InterruptShield] = set()


def _frames_above(bottom: int, top: FrameType | None) -> Iterator[FrameType]:
    """Yield frames from `top` down to the one whose id is `bottom`. Holding that frame itself would make a cycle."""
    while top is not None and id(top) != bottom:
        yield top
        top = top.f_back


def is_users(frame: FrameType) -> bool:
    """Tell whether a frame runs a back end, a pass, a log handler or the like, which may wait for anything."""
    module = str(frame.f_globals.get("__name__", "firesteel"))  # generated code has no name
    return module.partition(".")[0] not in _TRUSTED or module.startswith("torch._inductor.compile_fx")


def postpone(error: BaseException, is_due: Callable[[FrameType, str], bool]) -> None:
    """Raise `error` on this thread at the first call or return for which `is_due(frame, event)`."""

    def watch(frame: FrameType, event: str, _: object) -> None:
        if is_due(frame, event):
            raise error  # and CPython uninstalls the watcher

    sys.setprofile(watch)


class InterruptShield:
    """Defers interrupts that arrive in the frames above the one that creates it. See `runtime.recovery.shielded`."""

    def __init__(self) -> None:
        self._bottom = id(sys._getframe(1))
        self._waiting: BaseException | None = None

    def open(self, undo: ExitStack) -> None:
        undo.callback(setattr, _here, "shield", getattr(_here, "shield", None))
        _here.shield = self
        if threading.current_thread() is threading.main_thread():
            for number, handler in signal_handlers().items():
                if type(handler) is not _DeferringHandler:
                    undo.callback(_swap_handler, number, ours := _DeferringHandler(handler), handler)
                    _swap_handler(number, handler, ours)
        undo.callback(self._release_hook)
        _open_shields.add(self)
        if type(sys.unraisablehook) is not _UnraisableHook:
            sys.unraisablehook = _UnraisableHook(sys.unraisablehook)

    def _release_hook(self) -> None:
        """All threads share the hook, so the last one out removes it. With no call in the loop, none can cut in."""
        _open_shields.discard(self)
        hook: Any
        while not _open_shields and (hook := sys.unraisablehook).__class__ is _UnraisableHook:
            sys.unraisablehook = hook.wrapped

    def deliver(self) -> None:
        """Raise the interrupt that is waiting, if one is."""
        if (error := self._take()) is not None:
            raise error

    def defers(self, error: BaseException, frame: FrameType | None) -> bool:
        """Defer an interrupt that arrived in `frame`, if need be, and say so. A second one gets through."""
        frames = list(_frames_above(self._bottom, frame))
        is_importing = any(each.f_code.co_name == "<module>" for each in frames)
        if self._take() or self._is_safe(frame) or (any(map(is_users, frames)) and not is_importing):
            return False
        self.defer(error)
        return True

    def defer(self, error: BaseException) -> None:
        self._waiting = error
        if sys.getprofile() is None:  # under a profiler it waits until the end
            postpone(error, self._is_due)

    def defer_to_the_end(self, error: BaseException) -> None:
        self._take()
        self._waiting = error

    def _take(self) -> BaseException | None:
        error, self._waiting = self._waiting, None
        if getattr(sys.getprofile(), "__module__", None) == __name__:
            sys.setprofile(None)
        return error

    def _is_due(self, frame: FrameType, event: str) -> bool:
        if event == "return" and frame.f_code.co_name not in _FRAGILE and frame.f_back:
            frame = frame.f_back
        if id(frame) == self._bottom or frame.f_code.co_filename == __file__ or not self._is_safe(frame):
            return False
        self._waiting = None
        return True

    def _is_safe(self, frame: FrameType | None) -> bool:
        frames = [each.f_code for each in _frames_above(self._bottom, frame)]
        are_ours = all(is_own(code) or code.co_filename.startswith("<firesteel") for code in frames)
        return bool(frames) and are_ours and not any(code.co_name in _FRAGILE for code in frames)


class _DeferringHandler:
    def __init__(self, handler: Any) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handler(number, frame)
        except BaseException as error:
            if (shield := getattr(_here, "shield", None)) is None or not shield.defers(error, frame):
                raise


def _swap_handler(number: int, old: object, new: object) -> None:
    """Only Python's side changes. A C library may have chained its own handler on since, or set flags."""
    if _signal.getsignal(number) is old:
        restore_action = current_platform().save_signal_action(number)
        _signal.signal(number, new)
        restore_action()


class _UnraisableHook:
    """Rescues what another thread has sent into a finalizer, where CPython would drop it."""

    def __init__(self, hook: Callable[[Any], object]) -> None:
        self.wrapped = hook

    def __call__(self, dropped: Any) -> None:
        shield, error = getattr(_here, "shield", None), dropped.exc_value
        if shield is not None and error is not None and (interrupt := interrupt_behind(error)) is not None:
            shield.defer(interrupt)
        else:
            self.wrapped(dropped)


def run_in_thread(work: Callable[[threading.Event], Result]) -> Result:
    """Do the work on another thread, which no interrupt reaches. One that comes sets the event, and waits for it."""
    stop = threading.Event()
    running = threading.Lock()
    outcome: list[Any] = []

    def end(result: object, failure: BaseException | None) -> None:
        outcome.append((result, failure))
        running.release()

    def run() -> None:
        try:
            result = work(stop)
        except BaseException as error:
            end(None, error)
        else:
            end(result, None)

    def launch() -> Generator[None, None, None]:
        """An exception that is sent to a thread while it starts another can land in the new one.

        A `Thread` would die of it before it has started, and its starter would wait for ever. This hands it back.
        """
        try:
            yield
            thread.start()
        except synchronous(RuntimeError):  # no further thread is to be had
            run()
        except GeneratorExit:
            pass
        except BaseException as error:
            end(None, error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="firesteel", daemon=True)
    next(launcher := launch())
    running.acquire()
    try:
        try:
            _thread.start_new_thread(next, (launcher, None))
        except synchronous(RuntimeError):  # no thread at all
            launcher.close()
            run()
        while not running.acquire(timeout=POLL_SECONDS):  # unlike `join`, in a frame of ours, where a signal may raise
            pass
    finally:
        stop.set()
        deadline = time.monotonic() + LONGEST_WAIT
        while launcher.gi_frame is not None and time.monotonic() < deadline:  # type: ignore[attr-defined]
            time.sleep(0.0001)
        if thread.ident is not None:
            thread.join(LONGEST_WAIT)
        # A traceback may keep it for a while. This set would then run Python as it dies, and could drop an interrupt.
        threading._dangling.discard(thread)  # type: ignore[attr-defined]
    result, failure = outcome.pop()
    if failure is not None:
        raise failure
    return result  # type: ignore[no-any-return]


def import_uninterrupted(*names: str) -> None:
    """Import modules where no interrupt can reach. torch does not survive half an import of its own."""
    if missing := [name for name in names if name not in sys.modules]:
        run_in_thread(lambda stop: [__import__(name) for name in missing])


def is_only_thread() -> bool:
    """Whether the program has no other thread. Ours do not count, such as the one that shows progress.

    A thread that C code has started, as some web servers' are, counts from the time that `threading` knows of it.
    """
    if threading.current_thread() is not threading.main_thread():  # which makes it known
        return False
    others = max(_thread._count(), threading.active_count() - 1)
    return not others or others == sum(thread.name.startswith("firesteel") for thread in threading.enumerate())
