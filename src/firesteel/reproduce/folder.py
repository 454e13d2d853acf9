"""Where reproducers lie: one folder for each process that has any, and in it one for each fault."""

from __future__ import annotations

import functools
import itertools
import os
import time
from pathlib import Path

from firesteel.cache.folder import location
from firesteel.support import private_files

SCRIPT = "reproduce.py"
MOST_IN_A_RUN = 32


def root(debug_dir: str | None = None) -> Path:
    return Path(debug_dir).expanduser() if debug_dir else location() / "debug"


@functools.cache
def _run(process: int) -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{process}"


def new_folder(kind: str, debug_dir: str | None) -> Path:
    """It is private to its user, since a reproducer shows the user's code and may hold their data."""
    run = root(debug_dir) / _run(os.getpid())
    private_files.make_folder(run)
    for number in itertools.count(len(list(run.iterdir())) + 1):
        if number > MOST_IN_A_RUN:
            break
        try:
            (folder := run / f"{number:02}-{kind}").mkdir(mode=0o700)
        except FileExistsError:  # another thread was first
            continue
        return folder
    raise OSError(f"{run} has {MOST_IN_A_RUN} already")
