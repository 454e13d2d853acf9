"""The command `firesteel`."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import importlib.machinery
import importlib.util
import io
import os
import pkgutil
import platform
import runpy
import shlex
import subprocess
import sys
import time
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from firesteel import api, drop_in, self_test
from firesteel.api import Explanation
from firesteel.cache import folder, store
from firesteel.errors import ExportError, FiresteelError, FiresteelWarning, MismatchError, OptionError, environment_flag
from firesteel.guards import checker
from firesteel.options import DTYPES, QUANTIZE
from firesteel.platform import current_platform
from firesteel.report.counters import stats
from firesteel.report.listings import columns, duration
from firesteel.support import private_files
from firesteel.support.lines import is_own
from firesteel.version import VERSION

DTYPE_NAMED = {str(each).removeprefix("torch."): each for each in DTYPES}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    ours, program = _split_at_program(arguments) if arguments[:1] == ["run"] else (arguments, [])
    parser = _parser()
    options = parser.parse_args(ours)
    if options.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows has a code page, which a path may not fit
    try:
        match options.command:
            case "run":
                settings = {name: getattr(options, name) for name in ("is_module", "report", "background")}
                return run(options.program, program, **settings)
            case "export":
                names = "target", "threads", "quantize", "exclude"
                settings = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
                return export(options.example, options.folder, dtype=DTYPE_NAMED.get(options.dtype), **settings)
            case "replay":
                return replay(options.reproducer)
            case "doctor":
                return self_check() if options.checks else examine()
            case "cache" if options.action == "clear":
                return clear_cache()
        print(columns(_cache()))
        return 0
    except OptionError as error:
        parser.exit(2, f"firesteel: {error}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="firesteel", description="A just-in-time compiler for PyTorch programs.")
    parser.add_argument("--version", action="version", version=f"firesteel {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", usage=usage)

    usage = "firesteel run [-h] [--background] [--report FILE] (script.py | -m module) [ARGUMENTS ...]"
    run = command("run", "run an unchanged script, with torch.compile served by firesteel", usage)
    run.add_argument("--background", action="store_true", help="compile on the side, while new calls run eagerly")
    run.add_argument("--report", metavar="FILE", help="write an HTML report there when the script ends")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("program", help="the script or module; all that follows is its own arguments")
    export = command("export", "compile a model into a shared library that needs no Python")
    example = "script.py:function or module:function, which returns (model, args), (model, kwargs) or all three"
    export.add_argument("example", help=example)
    export.add_argument("folder", help="where the export goes. Its name is that of the library and the package")
    export.add_argument("--dtype", choices=DTYPE_NAMED, help="compute in this type")
    export.add_argument("--quantize", choices=QUANTIZE, help="multiply integers, with weights of this type")
    export.add_argument("--exclude", action="append", metavar="LAYER", help="a layer that is not to be quantized")
    export.add_argument("--target", help="linux-x86_64, linux-aarch64 or windows-x86_64; by default, this machine's")
    export.add_argument("--threads", type=int, help="the size of the team to plan for; it runs on any number")
    doctor = command("doctor", "print versions, processor, threads and cache, and run a self-check")
    doctor.add_argument("--checks", action="store_true", help="run the self-check alone")
    command("cache", "describe or empty the disk cache").add_argument("action", choices=["info", "clear"])
    replay = command("replay", "run the reproducer that a mismatch or a compiler fault left")
    replay.add_argument("reproducer", nargs="?", help="the path that the warning or error named; else the newest")
    return parser


def _split_at_program(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split off what follows the program's name, which is the program's even if it looks like our options."""
    position = 1
    while position < len(arguments) and arguments[position].startswith("-"):
        takes_value = len(arguments[position]) > 2 and "--report".startswith(arguments[position])
        position += 1 + takes_value
    return arguments[: position + 1], arguments[position + 1 :]


# `firesteel run`: runs a program as `python` would, with firesteel serving `torch.compile`


def run(program: str, arguments: list[str], *, is_module: bool, report: str | None, background: bool) -> int:
    """Run the program, and return its exit code. Its SystemExit passes through, and so does Ctrl-C."""
    if not is_module and not os.path.exists(program):
        raise OptionError(f"cannot open {program!r}: there is no such file")
    sys.argv = [program, *arguments]
    drop_in.install(background)
    with _reported(report, shlex.join(sys.argv)) if report else contextlib.nullcontext():
        try:
            _run_as_main(program, is_module)
        except Exception as error:
            entry = error.__traceback__
            while entry and (is_own(entry.tb_frame.f_code) or entry.tb_frame.f_globals is vars(runpy)):
                entry = entry.tb_next
            sys.excepthook(type(error), error.with_traceback(entry), entry)
            return 1
    return 0


def _run_as_main(path: str, is_module: bool) -> None:
    if not is_module and pkgutil.get_importer(path) is not None:  # a folder or a zip file with a __main__.py
        runpy.run_path(path, run_name="__main__")
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(path))
    if is_module:
        runpy.run_module(path, run_name="__main__", alter_sys=True)
        return
    # Unlike runpy's, this module stays `__main__` for the threads and exit handlers that outlive the last line.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", os.path.abspath(path))
    vars(main).update(__file__=loader.path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True), vars(main))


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


def export(example: str, folder: str, **options: Any) -> int:
    """Export what a function of the user's returns. Return 1 if that cannot be done."""
    place, _, name = example.rpartition(":")
    if not place or (place.endswith(".py") and not os.path.isfile(place)):
        raise OptionError(f"{example!r} is not of the form script.py:function or module:function, or has no such file")
    sys.path.insert(0, os.path.dirname(os.path.realpath(place)) if place.endswith(".py") else os.getcwd())
    if place.endswith(".py"):
        spec = importlib.util.spec_from_file_location(Path(place).stem, place)
    elif (spec := importlib.util.find_spec(place)) is None:
        raise OptionError(f"there is no module {place!r}")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)) or isinstance(function, torch.nn.Module):
        raise OptionError(f"{place} has no function {name!r} that gives a model and its example")
    match function():
        case model, Mapping() as kwargs:
            args = ()
        case model, args:
            kwargs = {}
        case model, args, kwargs:
            pass
        case _:
            raise OptionError(f"{example} must return (model, args), (model, kwargs) or (model, args, kwargs)")
    try:
        print(api.export(model, folder, args, kwargs, **options))
    except (ExportError, MismatchError, OSError) as error:
        print(f"firesteel: {error}", file=sys.stderr)
        return 1
    return 0


def replay(path: str | os.PathLike[str] | None = None) -> int:
    """Run a reproducer, or all those under a folder, or the newest. Each has a process of its own.

    Return 0 if no fault shows, 1 if one does, and 2 if there is nothing to run.
    """
    from firesteel.verify.reproducer import SCRIPT, debug_folder

    start = debug_folder() if path is None else Path(path)
    scripts = [start] if start.is_file() else sorted(start.rglob(SCRIPT))
    if not scripts:
        print(f"There is no reproducer at {start}.", file=sys.stderr)
        return 2
    failures = 0
    for script in scripts if path is not None else [max(scripts, key=lambda each: each.stat().st_mtime)]:
        print(f"Running {script}", flush=True)
        failures += subprocess.run([sys.executable, script], check=False).returncode != 0
    return min(failures, 1)


# `firesteel doctor` and `firesteel cache`

Rows = list[tuple[str, str]]


def examine() -> int:
    settings = [(name, value) for name, value in sorted(os.environ.items()) if name.startswith("FIRESTEEL_")]
    print(columns([*_versions(), *_self_test(), *_processor(), *_cache(), *settings]), end="\n\n", flush=True)
    return self_check()


def self_check() -> int:
    from unittest import mock

    passed = True
    for kind, step in SELF_CHECKS.items():
        name, start = f"{kind} compiles to native code, and equals eager", time.perf_counter()
        try:
            # An entry of the disk cache would hide a compiler that no longer works.
            with warnings.catch_warnings(), mock.patch.dict(os.environ, FIRESTEEL_NO_CACHE="1"):
                warnings.simplefilter("error", FiresteelWarning)
                _compare(step)
            print(f"ok      {name} ({duration(time.perf_counter() - start)})", flush=True)
        except Exception as error:
            passed = False
            print(f"FAILED  {name}: {error}", flush=True)
    if passed:
        print(self_test.PASSED, flush=True)
    return 0 if passed else 1


def clear_cache() -> int:
    before = folder.all_files()
    folder.clear()
    left = folder.all_files()
    freed = sum(file.size for file in before) - sum(file.size for file in left)
    print(f"Removed {len(before) - len(left):,} entries ({_size(freed)}) from {folder.location()}")
    if left:
        print(f"{len(left):,} could not be removed, or have just been written")
    return int(bool(left))


def _versions() -> Rows:
    rows = [(name, store.fingerprint()[name]) for name in ("firesteel", "torch", "Python")]
    for name in ("llvmlite", "triton"):
        rows.append((name, next((each.version for each in metadata.distributions(name=name)), "not installed")))
    return [*rows, ("system", platform.platform())]


def _self_test() -> Rows:
    if current_platform().refusal or not self_test.is_wanted():
        return []
    failure = self_test.run_again()
    return [("self-test", f"failed: {failure}" if failure else "passed, in a process of its own")]


def _processor() -> Rows:
    try:
        from firesteel.llvm import machine

        cpu = machine.current()
        target = f"{cpu.cpu}, {cpu.name}: {cpu.registers} vector registers of {cpu.vector_bytes * 8} bits"
    except (ImportError, OSError, FiresteelError) as error:
        target = f"cannot be compiled for: {error}"
    has_openmp = current_platform().thread_pool() is not None
    team = "torch's OpenMP" if has_openmp else "but kernels use one, since this torch has no OpenMP runtime"
    return [
        ("CPU", target),
        ("CPU features", store.fingerprint()["CPU features"] or "unknown"),
        ("threads", f"{torch.get_num_threads()} ({team})"),
        ("GPU", torch.cuda.get_device_name() if torch.cuda.is_available() else "none"),
    ]


def _cache() -> Rows:
    files = folder.all_files()
    kinds = Counter(file.path.parent.name.partition("-")[0] for file in files)
    by_kind = ", ".join(f"{number:,} {kind}" for kind, number in sorted(kinds.items()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FiresteelWarning)
        refusal = folder.refusal()
    nearest = next(filter(os.path.exists, folder.entries().parents), None)  # a whole drive may be missing
    is_writable = nearest is not None and os.access(nearest, os.W_OK)
    return [
        ("cache folder", str(folder.location())),
        ("cache state", f"off: {refusal}" if refusal else "on" if is_writable else "read-only"),
        ("cache entries", f"{len(files):,}" + (f" ({by_kind})" if files else "")),
        ("cache size", f"{_size(sum(file.size for file in files))} of at most {_size(folder.size_cap())}"),
    ]


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _compare(run: Callable[[torch.nn.Module, torch.Tensor], object]) -> None:
    if environment_flag("FIRESTEEL_DISABLE"):
        raise FiresteelError("FIRESTEEL_DISABLE is set, so nothing is compiled")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(96, 200), torch.nn.GELU(), torch.nn.LayerNorm(200), torch.nn.Softmax(1))
    x = torch.randn(257, 96)
    api.reset()
    compiled = api.compile(model, fullgraph=True)
    for _ in range(checker.FIRST_WAIT + 2):  # so that the last call meets a snapshot of the guards
        torch.testing.assert_close(run(compiled, x), run(model, x), rtol=1e-3, atol=1e-4)
    if not stats()["kernels"]:
        raise FiresteelError("no kernel was generated")


SELF_CHECKS: dict[str, Callable[[torch.nn.Module, torch.Tensor], object]] = {
    "inference": torch.no_grad()(lambda model, x: model(x)),
    "training": lambda model, x: torch.autograd.grad(model(x).square().sum(), list(model.parameters())),
}
