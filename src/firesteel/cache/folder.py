"""The cache's folder: where it is, who may write to it, and how large it grows.

    <folder>/entries/<kind>-<key>/<environment>-<variant>.entry
    <folder>/entries/tally      the sizes written since the last count, so that a write need not list every entry

No lock is taken. A file appears whole, by a rename, and any process may remove any file at any time.
"""

from __future__ import annotations

import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from firesteel.errors import OptionError, environment_flag, warn
from firesteel.platform import current_platform
from firesteel.support import private_files
from firesteel.support.interrupts import suppress

ENTRY, PARTIAL = ".entry", ".partial"
DEFAULT_CAP = "2G"
MOST_VARIANTS = 64  # of one key: edits to a program leave old ones behind, and each costs a look
KEPT_FRACTION = 0.8  # of the cap, after an eviction, so that the next write does not start another
ABANDONED_AFTER = 3600  # seconds, for the partial file of a writer that was killed

_warned: set[str] = set()


class EntryFile(NamedTuple):
    used: float
    size: int
    path: Path


def location() -> Path:
    if named := os.environ.get("FIRESTEEL_CACHE_DIR"):
        return Path(os.path.expanduser(named)).absolute()
    home = os.environ.get("XDG_CACHE_HOME", "")  # a relative one is invalid, and would follow the working directory
    return Path(home if os.path.isabs(home) else current_platform().cache_home(), "firesteel").absolute()


def size_cap() -> int:
    text = os.environ.get("FIRESTEEL_CACHE_SIZE") or DEFAULT_CAP
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", text.strip().upper())):
        raise OptionError(f"FIRESTEEL_CACHE_SIZE must be a size such as 500M or 2G, not {text!r}")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def refusal() -> str | None:
    """Return why the cache is not used, or None if it is."""
    if environment_flag("FIRESTEEL_NO_CACHE"):
        return "FIRESTEEL_NO_CACHE is set"
    if reason := current_platform().refusal:
        return reason
    for path in (location(), entries()):
        with suppress(OSError):  # the first write makes it
            if not current_platform().is_private(path):  # whoever can write an entry can run code as us
                reason = f"another user can write to {path}, and it would hold code that this process runs"
                if reason not in _warned:
                    _warned.add(reason)
                    how = current_platform().way_to_privacy
                    warn(f"The compile cache is off: {reason}. Make it yours alone ({how}), or name another.")
                return reason
    return None


def entries() -> Path:
    return location() / "entries"


def add_entry(path: Path, content: bytes) -> None:
    try:
        _write(path, content)
    except FileNotFoundError:  # another process has just swept the empty folder away
        _write(path, content)
    for file in files_in(path.parent)[MOST_VARIANTS:]:
        remove(file.path)
    with suppress(OSError):
        _account_for(len(content))


def _write(path: Path, content: bytes) -> None:
    """Put a file in place, whole or not at all. After a power cut it may be torn, which its checksum shows."""
    private_files.make_folder(path.parent)
    partial = path.with_name(f"{os.urandom(8).hex()}{PARTIAL}")
    try:
        with open(partial, "xb", opener=_open_privately) as file:
            file.write(content)
        current_platform().change_file(lambda: os.replace(partial, path))
    finally:
        remove(partial)


def _open_privately(path: str, flags: int) -> int:
    return private_files.opener(path, flags | current_platform().no_follow_flag)


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def files_in(folder: Path, suffix: str | tuple[str, ...] = ENTRY) -> list[EntryFile]:
    """List a folder's entries, the most recently used first."""
    found = []
    with suppress(OSError), os.scandir(folder) as listing:
        for item in listing:
            with suppress(OSError):
                if item.name.endswith(suffix) and item.is_file(follow_symlinks=False):
                    found.append(EntryFile(item.stat().st_mtime, item.stat().st_size, Path(item.path)))
    return sorted(found, reverse=True)


def all_files(suffix: str | tuple[str, ...] = ENTRY) -> list[EntryFile]:
    return sorted((file for folder in _key_folders() for file in files_in(folder, suffix)), reverse=True)


def _key_folders() -> list[Path]:
    with suppress(OSError):
        return [Path(item.path) for item in os.scandir(entries()) if item.is_dir(follow_symlinks=False)]
    return []


def _account_for(size: int) -> None:
    """Note a write, and evict the entries that were used longest ago if the cap may have been passed."""
    tally, cap = entries() / "tally", size_cap()
    with suppress(OSError, ValueError):  # a tally that is missing or damaged is counted anew
        if sum(map(int, tally.read_bytes().split())) + size <= cap:
            with open(tally, "ab", opener=_open_privately) as file:
                file.write(b"%d\n" % size)
            return
    files = all_files()
    total = sum(file.size for file in files)
    if total > cap:
        while total > cap * (KEPT_FRACTION if len(files) > 1 else 1):
            total -= files[-1].size
            remove(files.pop().path)
    _sweep([file for file in all_files(PARTIAL) if file.used < time.time() - ABANDONED_AFTER])
    _write(tally, b"%d\n" % total)


def clear() -> None:
    """Remove our own files and nothing else, whatever folder the user named."""
    _sweep(all_files((ENTRY, PARTIAL)))
    remove(entries() / "tally")


def _sweep(files: list[EntryFile]) -> None:
    for file in files:
        remove(file.path)
    for folder in _key_folders():
        with suppress(OSError):  # it is not empty
            folder.rmdir()
