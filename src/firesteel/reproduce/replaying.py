"""`firesteel replay`."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from firesteel.reproduce.folder import SCRIPT, root


def replay(path: str | os.PathLike[str] | None = None) -> int:
    """Run a reproducer, or all those under a folder, or the newest. Each has a process of its own.

    Gives 0 if no fault shows, 1 if one does, and 2 if there is nothing to run.
    """
    start = root() if path is None else Path(path)
    scripts = [start] if start.is_file() else sorted(start.rglob(SCRIPT))
    if not scripts:
        print(f"There is no reproducer at {start}.", file=sys.stderr)
        return 2
    failures = 0
    for script in scripts if path is not None else [max(scripts, key=lambda each: each.stat().st_mtime)]:
        print(f"Running {script}", flush=True)
        failures += subprocess.run([sys.executable, script], check=False).returncode != 0
    return min(failures, 1)
