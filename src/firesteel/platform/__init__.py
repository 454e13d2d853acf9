"""Everything that depends on the operating system, behind one value: `current_platform()`.

Start at `interface.py`, which lists what a system must provide. `linux.py` is the one implementation, and a port adds
another beside it. `loader.py` and `resources.py` are portable code on top. Nothing here imports LLVM.
"""

from __future__ import annotations

import sys

from firesteel.platform.interface import Platform


def _detect() -> Platform:
    if sys.platform == "linux":
        from firesteel.platform.linux import Linux

        return Linux()
    return Platform()


_current = _detect()


def current_platform() -> Platform:
    return _current
