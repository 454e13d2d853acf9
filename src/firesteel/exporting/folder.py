"""Puts an export in its place whole or not at all, and keeps whatever else the user has there."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from firesteel.errors import ExportError
from firesteel.exporting.library.files import own_files
from firesteel.process.shield import run_in_thread
from firesteel.support.interrupts import suppress


def check_destination(folder: Path) -> set[str]:
    """Give the names of the user's own files in a folder that an export may take the place of."""
    if not os.path.lexists(folder):
        return set()
    if not folder.is_dir():
        raise ExportError(f"{folder} exists and is not a folder. Nothing was written.")
    if os.path.ismount(folder) or _holds_working_directory(folder):
        what = "is a mount point" if os.path.ismount(folder) else "holds the working directory"
        raise ExportError(f"{folder} {what}, so it cannot be replaced. Name a folder inside it. Nothing was written.")
    present, own = set(os.listdir(folder)), own_files(folder)
    if present and own is None:
        raise ExportError(f"{folder} is not empty, and is not an export. Nothing was written.")
    return present - (own or set())


def _holds_working_directory(folder: Path) -> bool:
    with suppress(FileNotFoundError):  # it has been deleted
        return Path.cwd().is_relative_to(folder)
    return False


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Give an empty folder to fill. Unless the block raises, that then becomes `folder`."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    beside = folder.with_name(f".firesteel-export-{os.urandom(4).hex()}")
    beside.mkdir(mode=0o777 if sys.platform == "win32" else 0o700)  # on Windows the export would inherit 0o700
    new, old = beside / "new", beside / "old"
    try:
        new.mkdir()
        yield new
        kept = check_destination(folder)
        if clashing := sorted(kept & own_files(new)):  # type: ignore[operator]
            raise ExportError(f"{folder} has {clashing[0]!r}, which is yours, and the new export needs that name.")
        run_in_thread(lambda stop: _replace(folder, new, old))  # where no interrupt lands
    finally:
        shutil.rmtree(new, ignore_errors=True)
        with suppress(OSError):  # it stays if anything of the user's is still in it
            beside.rmdir()


def _replace(folder: Path, new: Path, old: Path) -> None:
    try:
        if folder.exists():
            shutil.copymode(folder, new)
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and new.exists():
            old.rename(folder)
        elif old.exists():
            for name in set(os.listdir(old)) - (own_files(old) or set()):
                (old / name).rename(folder / name)
            shutil.rmtree(old, ignore_errors=True)  # Windows keeps a library that is loaded
