"""The releases on which each use of raw memory or of private state has been tested. Elsewhere it is left out.

Each use also probes the layout that it relies on, but a probe cannot prove that nothing else has changed.
docs/development.md says how to add a release.
"""

import enum
import re
import sys


class Shortcut(enum.Enum):
    """Each value says what happens without it."""

    GUARD_TABLE = "guards are checked in Python"
    GUARD_SNAPSHOTS = "the whole table of guards runs on each call"
    LRU_CACHES = "a function under `lru_cache` is called between two graphs"
    TENSOR_LAYOUT = "tensors are read and made through Python"
    RECYCLING = "each result is allocated anew"
    LIGHT_FAKES = "torch's own fake mode is set up in full, which imports sympy"
    PARALLEL_LLVM = "machine code is made on one thread"
    SAMPLERS = "ATen draws all random numbers"
    ONE_ROW = "a batch of one row gets a graph of its own"
    DIVIDED_SIZES = "a size that is divided stage after stage becomes static"


_PYTHONS = ("3.11", "3.12", "3.13", "3.14")
_TORCHES = ("2.11", "2.13", "2.14", "2.16")
TESTED: dict[Shortcut, dict[str, tuple[str, ...]]] = {
    Shortcut.GUARD_TABLE: {"python": _PYTHONS},
    Shortcut.GUARD_SNAPSHOTS: {"python": _PYTHONS, "torch": _TORCHES},
    Shortcut.LRU_CACHES: {"python": _PYTHONS},
    Shortcut.TENSOR_LAYOUT: {"python": _PYTHONS, "torch": _TORCHES},
    Shortcut.RECYCLING: {"python": _PYTHONS, "torch": _TORCHES},
    Shortcut.LIGHT_FAKES: {"torch": _TORCHES},
    Shortcut.PARALLEL_LLVM: {"llvmlite": ("0.50",)},
    Shortcut.SAMPLERS: {"torch": _TORCHES},
    Shortcut.ONE_ROW: {"torch": _TORCHES},
    Shortcut.DIVIDED_SIZES: {"torch": _TORCHES},
}


def is_tested(shortcut: Shortcut) -> bool:
    return all(series_of(package) in known for package, known in TESTED[shortcut].items())


def series_of(package: str) -> str | None:
    """Return `2.13` for `2.13.1+cpu`, and None for a nightly, a candidate, or a Python with other object layouts."""
    if package == "python":
        is_usual = sys.maxsize > 2**32 and object.__basicsize__ == 16  # no free threading, no tracing of references
        return "{}.{}".format(*sys.version_info) if is_usual and sys.version_info.releaselevel == "final" else None
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?", __import__(package).__version__)
    return release[1] if release else None
