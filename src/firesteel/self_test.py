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
from firesteel.process.shield import POLL_SECONDS
from firesteel.support.interrupts import suppress, synchronous

SWITCH = "FIRESTEEL_SELF_TEST"
COMMAND = "-m", "firesteel", "doctor", "--checks"
PASSED = "All checks have passed."  # the child's last words. Its status is always 0 to a parent that ignores SIGCHLD
PASSED_ON = "FIRESTEEL_CPU", "FIRESTEEL_CACHE_DIR"  # our other variables are for the program, and not for its self-test
FAILURE_SECONDS = 24 * 3600  # for which one is believed, since the machine may only have been busy or short of memory
LONGEST_SECONDS = 300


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
    match cache.get("self_test", _key()):
        case str(failure), float(when) if not failure or abs(time.time() - when) < FAILURE_SECONDS:
            return failure
    verdict = _run_child()
    if verdict.is_lasting:
        cache.put("self_test", _key(), (verdict.failure, time.time()))
    return verdict.failure


def _key() -> str:
    return repr([sys.prefix, [each.version for each in metadata.distributions(name="llvmlite")]])


def _run_child() -> Verdict:
    python = os.fsdecode(multiprocessing.spawn.get_executable() or "")
    is_frozen = hasattr(sys, "frozen") and python == sys.executable
    if is_frozen or "python" not in os.path.basename(python).lower():  # the program would start itself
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
    """The verdict serves later programs too. So a team is tried even if this one has a single thread."""
    return {
        **{name: text for name, text in os.environ.items() if name in PASSED_ON or not name.startswith("FIRESTEEL_")},
        SWITCH: "0",
        "FIRESTEEL_STRICT": "1",
        "OMP_NUM_THREADS": "2",
        "MKL_NUM_THREADS": "2",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONIOENCODING": "utf-8",
        "PYTHONWARNINGS": "",
    }


def _verdict(status: int, output: str) -> Verdict:
    lines = output.strip().splitlines()
    if status == 0 and PASSED in lines:
        return Verdict("")
    if status not in (0, 1):
        names = {-each: each.name for each in signal.Signals}
        how = f"was ended by {names[status]}" if status in names else f"ended with the status {status:#x}"
        return Verdict(f"its process {how}", is_lasting=names.get(status) not in ("SIGKILL", "SIGTERM"))
    if failed := next((line for line in lines if line.startswith("FAILED")), None):
        return Verdict(failed.removeprefix("FAILED").strip().rstrip("."))
    # Windows gives a killed process the status 1, and Python gives it to one that has no memory to import torch in.
    return Verdict(lines[-1].rstrip(".") if status and lines else "its process ended early", is_lasting=False)
