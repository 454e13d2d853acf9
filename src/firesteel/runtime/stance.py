"""The stance: whether calls use compiled code, and whether they may compile more. It holds for the whole process."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from firesteel.errors import OptionError, RecompileRefusedError

STANCES = (
    "default",
    "force_eager",
    "eager_on_recompile",
    "fail_on_recompile",
    "eager_then_compile",
    "aot_eager_then_compile",
)

current = "default"
forces_eager = False  # read on every call
_called_once: weakref.WeakSet[Any] = weakref.WeakSet()


class set_stance(contextlib.ContextDecorator):
    """Change how all compiled functions behave. As torch's, it is a call, a context manager or a decorator.

    Guards are always checked and the back end stays, whatever the other arguments of torch's say.
    """

    def __init__(
        self, stance: str = "default", *, skip_guard_eval_unsafe: bool = False, force_backend: object = None
    ) -> None:
        if stance not in STANCES:
            raise OptionError(f"Unknown stance {stance!r}. The valid ones are {', '.join(map(repr, STANCES))}.")
        self._stance = stance
        self._before = [_switch_to(stance)]
        self._is_entered = True

    def __call__(self, function: Any) -> Any:
        self.__exit__()
        return super().__call__(function)

    def __enter__(self) -> None:
        if not self._is_entered:
            self._before.append(_switch_to(self._stance))
        self._is_entered = False

    def __exit__(self, *_: object) -> None:
        self._is_entered = False
        if self._before:
            _switch_to(self._before.pop())


def _switch_to(stance: str) -> str:
    global current, forces_eager
    before, current, forces_eager = current, stance, stance == "force_eager"
    return before


class _Thread(threading.local):
    is_in_reference_run = False


thread = _Thread()


@contextlib.contextmanager
def reference_run() -> Iterator[None]:
    """Compile nothing on this thread, while it runs plain Python as the reference for a segment that inlined it all."""
    before = thread.is_in_reference_run
    try:
        thread.is_in_reference_run = True
        yield
    finally:
        thread.is_in_reference_run = before


def allows_compiling(dispatcher: Any, failed: object) -> bool:
    """Tell whether a call that no segment serves may compile. `failed` is the guard that failed, if any did."""
    if thread.is_in_reference_run:
        return False
    if current == "fail_on_recompile":
        cause = "it has not been compiled yet" if failed is None else f"this guard failed: {failed}"
        raise RecompileRefusedError(f"The stance is {current!r}, and {dispatcher.name} needs compiling: {cause}")
    if current.endswith("eager_then_compile") and dispatcher not in _called_once:
        _called_once.add(dispatcher)
        return False
    return current not in ("eager_on_recompile", "force_eager")
