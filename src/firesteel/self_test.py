"""Decides whether native code may run in this process.

On a platform that has not been run on hardware, a child process tries the compiler first, since what would go wrong
there is a crash. Its verdict is kept in the disk cache, whose entries belong to one installation on one processor.
"""

from __future__ import annotations

import functools
import multiprocessing.spawn
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from typing import NamedTuple

from firesteel import cache
from firesteel.errors import UnsupportedPlatformError, environment_flag
from firesteel.platform import current_platform
from firesteel.support.interrupts import suppress, synchronous

SWITCH = "FIRESTEEL_SELF_TEST"
COMMAND = "-m", "firesteel", "doctor", "--checks"
LONGEST_SECONDS = 300
POLL_SECONDS = 0.05


class Verdict(NamedTuple):
    failure: str  # empty if it has passed
    is_lasting: bool = True  # it tells of the installation, and not of this process or this moment


def require_native_code() -> None:
    if reason := current_platform().refusal:
        raise UnsupportedPlatformError(reason)
    if is_wanted() and (failure := _failure()):
        advice = f"`firesteel doctor` runs it again, and {SWITCH}=0 skips it"
        raise UnsupportedPlatformError(f"firesteel's self-test has failed here: {failure}. {advice}")


def is_wanted() -> bool:
    return environment_flag(SWITCH) if os.environ.get(SWITCH) else not current_platform().has_run_on_hardware


def run_again() -> str:
    """Replace the verdict, and give why it is a failure, if it is one."""
    cache.discard("self_test", _key())
    _failure.cache_clear()
    return _failure()


@functools.cache
def _failure() -> str:
    if isinstance(failure := cache.get("self_test", _key()), str):
        return failure
    verdict = _run_child()
    if verdict.is_lasting:
        cache.put("self_test", _key(), verdict.failure)
    return verdict.failure


def _key() -> str:
    return repr([sys.prefix, [each.version for each in metadata.distributions(name="llvmlite")]])


def _run_child() -> Verdict:
    python = os.fsdecode(multiprocessing.spawn.get_executable() or "")
    if not os.path.basename(python).lower().startswith("python"):  # a frozen or embedding program would start itself
        return Verdict("this program has no Python to run it with", is_lasting=False)
    try:
        child = subprocess.Popen(
            [python, "-P", *COMMAND],
            env=_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # Away from the terminal, so that Ctrl-C is ours alone, and a program without a console opens no window.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except synchronous(OSError) as error:
        return Verdict(f"its process could not start ({error})", is_lasting=False)
    with child:
        try:
            deadline = time.monotonic() + LONGEST_SECONDS
            while time.monotonic() < deadline:  # in short waits, between which an interrupt can be raised
                with suppress(subprocess.TimeoutExpired):
                    output, _ = child.communicate(timeout=POLL_SECONDS)
                    return _verdict(child.returncode, output)
            return Verdict(f"it did not end in {LONGEST_SECONDS} seconds")
        finally:
            child.kill()


def _environment() -> dict[str, str]:
    others = {name: value for name, value in os.environ.items() if not name.startswith("FIRESTEEL_")}
    ours = {SWITCH: "0", "FIRESTEEL_STRICT": "1", "FIRESTEEL_CPU": os.environ.get("FIRESTEEL_CPU", "")}
    path = os.pathsep.join(os.path.abspath(each) for each in sys.path)
    return {**others, **ours, "PYTHONPATH": path, "PYTHONIOENCODING": "utf-8"}


def _verdict(status: int, output: str) -> Verdict:
    lines = output.strip().splitlines()
    if status == 0:
        return Verdict("")
    if status == 1 and lines:
        said = next((line for line in lines if line.startswith("FAILED")), lines[-1])
        return Verdict(said.removeprefix("FAILED").strip().rstrip("."))
    if -status in signal.valid_signals():
        name = signal.Signals(-status).name
        return Verdict(f"its process was ended by {name}", is_lasting=name not in ("SIGKILL", "SIGTERM"))
    return Verdict(f"its process ended with the status {status:#x}")
