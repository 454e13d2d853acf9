"""Files and folders that only their owner may read, whatever the umask. All that firesteel writes is made here."""

from __future__ import annotations

import os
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
        folder.mkdir(mode=0o700, exist_ok=True)
    except FileNotFoundError:
        make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
