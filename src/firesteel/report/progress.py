"""Shows one line of progress on a terminal while a long compilation runs."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from firesteel.report import logs
from firesteel.report.journal import CompileContext
from firesteel.support.interrupts import suppress

QUIET_SECONDS = 3.0
REDRAW_SECONDS = 0.2
ERASE = "\r\x1b[K"


@contextlib.contextmanager
def shown(context: CompileContext) -> Iterator[None]:
    if not _is_ours_to_draw_on(sys.stderr):
        yield
        return
    done = threading.Event()
    drawer = threading.Thread(target=_draw, args=(sys.stderr, context, done), name="firesteel progress", daemon=True)
    drawer.start()
    try:
        yield
    finally:
        done.set()
        drawer.join()


def _is_ours_to_draw_on(stream: TextIO) -> bool:
    """Tell whether the stream is a terminal to which no log and no other rank writes."""
    with suppress(AttributeError, OSError, ValueError):
        is_alone = not logs.any_asked_for() and os.environ.get("LOCAL_RANK", "0") == "0"
        return stream.isatty() and os.environ.get("TERM") != "dumb" and is_alone
    return False


def _draw(stream: TextIO, context: CompileContext, done: threading.Event) -> None:
    start = time.perf_counter()
    if done.wait(QUIET_SECONDS):
        return
    with suppress(OSError, ValueError):
        while not done.is_set():
            phase = f": {context.phase}" if context.phase else ""
            text = f"firesteel is compiling {context.function}{phase} ({time.perf_counter() - start:.0f} s)"
            text = " ".join(logs.without_controls(text).split())
            print(ERASE + text[: shutil.get_terminal_size().columns - 1], end="", file=stream, flush=True)
            done.wait(REDRAW_SECONDS)
        print(ERASE, end="", file=stream, flush=True)
