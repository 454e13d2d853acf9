"""`firesteel run`: runs a program as `python` would, with firesteel serving `torch.compile`."""

from __future__ import annotations

import builtins
import contextlib
import importlib.machinery
import os
import pkgutil
import runpy
import shlex
import sys
import types
from collections.abc import Iterator

from firesteel import drop_in
from firesteel.errors import OptionError
from firesteel.explanation import Explanation
from firesteel.support import private_files
from firesteel.support.lines import is_own


def run(program: str, arguments: list[str], *, is_module: bool, report: str | None) -> int:
    """Run the program, and return its exit code. Its SystemExit passes through, and so does Ctrl-C."""
    if not is_module and not os.path.exists(program):
        raise OptionError(f"cannot open {program!r}: there is no such file")
    sys.argv = [program, *arguments]
    drop_in.install()
    with _reported(report, shlex.join(sys.argv)) if report else contextlib.nullcontext():
        try:
            _run_module(program) if is_module else _run_script(program)
        except Exception as error:
            entry = error.__traceback__
            while entry and (is_own(entry.tb_frame.f_code) or entry.tb_frame.f_globals is vars(runpy)):
                entry = entry.tb_next
            sys.excepthook(type(error), error.with_traceback(entry), entry)
            return 1
    return 0


def _run_module(name: str) -> None:
    _search_first(os.getcwd())
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(path: str) -> None:
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file with a __main__.py
        runpy.run_path(path, run_name="__main__")
        return
    _search_first(os.path.dirname(os.path.realpath(path)))
    # Unlike runpy's, this module stays `__main__` for the threads and exit handlers that outlive the last line.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", os.path.abspath(path))
    vars(main).update(__file__=loader.path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True), vars(main))


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


@contextlib.contextmanager
def _reported(path: str, title: str) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        stem, suffix = os.path.splitext(path)
        path = f"{stem}.rank{os.environ.get('RANK', '0')}{suffix}"
    path = os.path.abspath(path)
    explanation = Explanation(name=title)
    process = os.getpid()
    try:
        private_files.touch(path)  # fail now, not after hours of training
    except OSError as error:
        raise OptionError(f"cannot write the report to {path!r}: {error.strerror}") from None
    try:
        with explanation.recording():
            yield
    finally:
        if os.getpid() == process:  # not in a forked child
            try:
                explanation.save(path)
                print(f"firesteel: the report is in {path}", file=sys.stderr)
            except OSError as error:  # the program's own exit code counts for more
                print(f"firesteel: cannot write the report to {path!r}: {error.strerror}", file=sys.stderr)
