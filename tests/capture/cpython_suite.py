"""Compiles the test methods of CPython's own language tests, and fails on any failure that is not listed here.

    python tests/capture/cpython_suite.py [--half 1|2] [--only FILE] [--failures FILE] [MODULE...]

Each test runs in a process of its own. It counts only if it is quick and passes twice without the compiler. It is then
called twice with it, since the first call of a segment may run the real Python in its place.
"""

import argparse
import collections
import fnmatch
import importlib
import multiprocessing
import os
import signal
import sys
import traceback
import unittest
import warnings
from pathlib import Path

os.environ["FIRESTEEL_STRICT"] = "1"

import torch
from cpython_expected import EXPECTED

import firesteel

MODULES = """dict list tuple set generators exceptions with patma dataclasses descr functools collections contextlib
scope class super property iter itertools operator ordered_dict deque defaultdict yield_from unpack keywordonlyarg
positional_only_arg named_expressions fstring raise builtin enumerate range slice richcmp binop augassign""".split()
PLAIN_SECONDS, COMPILED_SECONDS = 0.4, 60  # of CPU time
PASSED, SKIPPED = "passed", "skipped"
NEVER_EXPECTED = ("crashed", "hung", "CompilerError", "MismatchError")


def tests_of(short_name):
    module = importlib.import_module(f"test.test_{short_name}")
    for cls in list(vars(module).values()):
        if isinstance(cls, type) and issubclass(cls, unittest.TestCase) and cls.__module__ == module.__name__:
            for name in unittest.TestLoader().getTestCaseNames(cls):
                yield f"{short_name}::{cls.__name__}.{name}", cls, name


def run_twice(cls, name, wrap):
    for _ in range(2):
        case = cls(name)
        cls.setUpClass()
        case.setUp()
        try:
            wrap(getattr(case, name))()
        finally:
            case.tearDown()
            case.doCleanups()


def run_in_child(cls, name, pipe):
    """Send the verdict that stands if this process dies, and each better one."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    warnings.simplefilter("ignore")
    signal.setitimer(signal.ITIMER_VIRTUAL, PLAIN_SECONDS)
    run_twice(cls, name, lambda method: method)
    pipe.send("crashed")
    signal.setitimer(signal.ITIMER_VIRTUAL, COMPILED_SECONDS)
    try:
        run_twice(cls, name, firesteel.compile)
    except BaseException as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.name == name]
        pipe.send(f"{type(error).__name__} at {lines[-1:]}: {' '.join(str(error).split())[:300]}")
    else:
        pipe.send(PASSED)


def verdict_on(cls, name):
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run_in_child, args=(cls, name, writer))
    child.start()
    writer.close()
    verdict = SKIPPED
    try:
        while verdict in (SKIPPED, "crashed") and reader.poll(10 * COMPILED_SECONDS):
            verdict = reader.recv()
    except EOFError:
        child.join()
    child.kill()
    child.join()
    return "hung" if verdict == "crashed" and -child.exitcode in (signal.SIGVTALRM, signal.SIGKILL) else verdict


def reason_for(title):
    reasons = (reason for reason, tests in EXPECTED.items() for test in tests if fnmatch.fnmatchcase(title, test))
    return next(reasons, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modules", nargs="*", default=MODULES, help="such as `dict`, for test.test_dict")
    parser.add_argument("--half", type=int, choices=(1, 2), help="every other test of each module")
    parser.add_argument("--only", type=Path, help="run the tests that this file names, one at the start of each line")
    parser.add_argument("--failures", type=Path, help="write the unexpected failures here, as --only reads them")
    options = parser.parse_args()
    chosen = options.only and {line.split()[0] for line in options.only.read_text().splitlines() if line.strip()}

    torch.set_num_threads(1)
    firesteel.compile(lambda x: x.sin())(torch.ones(3))  # so that each child finds the compiler imported
    tally, failures = collections.Counter(), []
    for module in options.modules:
        if chosen is not None and not any(title.startswith(f"{module}::") for title in chosen):
            continue
        tests = list(tests_of(module))
        for title, cls, name in tests[options.half - 1 :: 2] if options.half else tests:
            if chosen is not None and title not in chosen:
                continue
            if (verdict := verdict_on(cls, name)) in (PASSED, SKIPPED):
                tally[verdict] += 1
            elif not verdict.startswith(NEVER_EXPECTED) and (reason := reason_for(title)):
                tally["failed as expected"] += 1
                print(f"{title} is expected to fail: {reason}", flush=True)
            else:
                failures.append(f"{title} {verdict}\n")
                print(failures[-1], end="", flush=True)
    if options.failures:
        options.failures.write_text("".join(failures))
    print(*(f"{count} {kind}," for kind, count in tally.items()), f"{len(failures)} failed")
    sys.exit(bool(failures) or not tally[PASSED])


if __name__ == "__main__":
    main()
