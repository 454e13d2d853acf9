"""Files and folders that only their owner may read, whatever the umask. All that firesteel writes is made here."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def opener(path: str, flags: int) -> int:
    """Open a file for `open(opener=)`. One that exists already keeps its mode."""
    return os.open(path, flags, 0o600)


def write(path: str | os.PathLike[str], content: bytes) -> None:
    with open(path, "wb", opener=opener) as file:
        file.write(content)


def touch(path: str | os.PathLike[str]) -> None:
    open(path, "ab", opener=opener).close()


def make_folder(folder: Path) -> None:
    """Make a folder and its parents. `Path.mkdir` would leave the mode of the parents to the umask."""
    try:
        folder.mkdir(mode=folder_mode(folder), exist_ok=True)
    except FileNotFoundError:
        if folder.parent == folder:  # a drive that is not there
            raise
        make_folder(folder.parent)
        folder.mkdir(mode=folder_mode(folder), exist_ok=True)


def folder_mode(folder: Path) -> int:
    """In a profile on Windows, a folder inherits the user's own rights.

    0o700 would give them to its owner, so one that an elevated process has made would shut the user out (gh-157876).
    """
    return 0o777 if sys.platform == "win32" and folder.is_relative_to(os.path.expanduser("~")) else 0o700
