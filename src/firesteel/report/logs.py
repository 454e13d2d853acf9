"""Logs on standard `logging`, silent until FIRESTEEL_LOGS or `set_logs` asks for them.

A *component* is a package's own logger, and has a level. An *artifact* is one kind of text that
the compiler can show, on the logger `firesteel.artifacts.<name>`, and is off until it is named.
"""

from __future__ import annotations

import difflib
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import distributed

from firesteel.errors import OptionError
from firesteel.report.journal import compile_context
from firesteel.support import private_files
from firesteel.support.interrupts import synchronous

_COMPONENTS = {
    "all": ("firesteel",),
    "capture": ("firesteel.capture",),
    "aten": ("firesteel.graph",),
    "passes": ("firesteel.passes",),
    "loops": ("firesteel.loops",),
    "targets": ("firesteel.targets", "firesteel.llvm"),
    "verify": ("firesteel.verify",),
    "runtime": ("firesteel.runtime",),
    # The names that TORCH_LOGS has for the same work.
    "dynamo": ("firesteel.capture",),
    "dynamic": ("firesteel.capture",),
    "aot": ("firesteel.graph",),
    "inductor": ("firesteel.loops", "firesteel.targets", "firesteel.llvm"),
}


class _LogArtifact(NamedTuple):
    summary: str
    made_by_compiling: bool = True  # so code loaded from the disk cache cannot show it
    format: str | None = None


_artifacts = {
    "graph_breaks": _LogArtifact("each graph break, with its reason, the user's stack and a hint"),
    "recompiles": _LogArtifact("the guard that failed before each recompile", made_by_compiling=False),
    "recompiles_verbose": _LogArtifact("the guard that failed in every earlier variant", made_by_compiling=False),
    "guards": _LogArtifact("what each variant assumes"),
    "verbose_guards": _LogArtifact("the same, with the user's stack for each guard"),
    "graph": _LogArtifact("the captured graph, as a table"),
    "graph_code": _LogArtifact("the captured graph, as Python"),
    "graph_sizes": _LogArtifact("the size of each tensor in the captured graph"),
    "bytecode": _LogArtifact("a function's bytecode, and the Python that replaces it"),
    "trace_source": _LogArtifact("each line as it is traced, with its inline depth"),
    "trace_call": _LogArtifact("each traced tensor operation, with carets under its expression"),
    "trace_bytecode": _LogArtifact("each instruction as it is traced"),
    "side_effects": _LogArtifact("the writes to Python objects that are replayed"),
    "sym_node": _LogArtifact("arithmetic on symbolic sizes and scalars"),
    "aot_graphs": _LogArtifact("the functional ATen graphs, forward and backward"),
    "aot_joint_graph": _LogArtifact("forward and backward as one graph, before they are split"),
    "post_grad_graphs": _LogArtifact("the ATen graph after the passes"),
    "quantization": _LogArtifact("each layer's type and error under quantize=, and why one is wider"),
    "fusion": _LogArtifact("which operators share a kernel"),
    "schedule": _LogArtifact("the loop program: kernels, ATen calls and the memory plan"),
    "output_code": _LogArtifact("the generated code"),
    "kernel_code": _LogArtifact("the LLVM IR or the Triton source of the kernels"),
    "perf_hints": _LogArtifact("what was left to ATen, and other causes of lost speed"),
    "export": _LogArtifact("an export's ports, sizes, cases and weights, and how it was checked"),
    "ddp_graphs": _LogArtifact("how a graph is split at gradient buckets"),
    "cudagraphs": _LogArtifact("each CUDA graph that is recorded, or why there is none"),
    "cache": _LogArtifact("hits and misses of the disk cache, with reasons", made_by_compiling=False),
    "compile_times": _LogArtifact("the time of each phase, when the process ends", made_by_compiling=False),
}
_DEFAULT = ("graph_breaks", "recompiles", "perf_hints")
_LEVEL_OF_SIGN = {"+": logging.DEBUG, "-": logging.ERROR}
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)

_root = logging.getLogger("firesteel")
_artifact_root = _root.getChild("artifacts")
_loggers = {name: _artifact_root.getChild(name) for name in _artifacts}
_undo: list[Callable[[], object]] = []  # takes the present settings back
_awaited: dict[str, int] = {}  # names in FIRESTEEL_LOGS that the user's code may yet register


def log(artifact: str, text: Callable[[], str]) -> None:
    """Record `text()` under an artifact's name. The text is made only if someone listens."""
    if (logger := _loggers[artifact]).isEnabledFor(logging.INFO):
        logger.info("%s", text(), stacklevel=2)


def _is_new_hint(record: logging.LogRecord) -> bool:
    if len(hints_given) >= MOST_HINTS:
        hints_given.clear()
    is_new = (text := record.getMessage()) not in hints_given
    hints_given.add(text)
    return is_new


MOST_HINTS = 4096
hints_given: set[str] = set()
_loggers["perf_hints"].addFilter(_is_new_hint)


def enabled(artifact: str) -> bool:
    return _loggers[artifact].isEnabledFor(logging.INFO)


def needs_compiling() -> bool:
    """Tell whether an artifact is on that code from the disk cache would not show."""
    return any(enabled(name) for name, artifact in _artifacts.items() if artifact.made_by_compiling)


def any_asked_for() -> bool:
    return bool(_undo)


@contextmanager
def captured(artifact: str) -> Iterator[list[str]]:
    """Turn an artifact on, and collect its texts."""
    texts: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        texts.append(record.getMessage())
        return was_on

    logger = _loggers[artifact]
    was_on, level = enabled(artifact), logger.level
    logger.filters.insert(0, collect)  # ahead of an enclosing capture, which may stop the record
    logger.setLevel(logging.INFO)
    try:
        yield texts
    finally:
        logger.removeFilter(collect)
        logger.setLevel(level)


def register_artifact(name: str, summary: str, format: str | None = None) -> Callable[[Callable[[], str]], None]:
    """Add an artifact, and return the function that logs to it.

    `format` is a `logging` format for each line, in place of the usual prefix.
    """
    artifact = _LogArtifact(summary, format=format)
    if not name.isidentifier() or name in (*_COMPONENTS, "default", "help"):
        raise OptionError(f"{name!r} cannot name a log artifact: it must be an identifier, and not a component")
    if _artifacts.setdefault(name, artifact) != artifact:
        raise OptionError(f"there is already a log artifact named {name!r}")
    _loggers[name] = _artifact_root.getChild(name)
    if name in _awaited:
        _switch(name, _awaited.pop(name))
    return lambda text: log(name, text)


def set_logs(settings: str = "", /, *, modules: Mapping[str, int] | None = None, **named: int | str | None) -> None:
    """Choose what is logged, in place of all earlier choices. With no arguments, nothing is.

    `set_logs("+capture,guards")` takes the syntax of FIRESTEEL_LOGS. The same with keywords is
    `set_logs(capture=logging.DEBUG, guards=True)`, and `modules` gives levels to module paths.
    """
    hints_given.clear()
    levels = _parse(settings)
    given = {**(modules or {}), **named}
    for name in (*given, *levels):
        _check_name(name)
    _apply(levels | {name: _level_of(name, value) for name, value in given.items() if value is not None})


def check_environment() -> None:
    """Refuse a wrong name in FIRESTEEL_LOGS. Not done on import, when users' artifacts are not yet known."""
    for name in _awaited:
        _check_name(name)


def _parse(settings: str) -> dict[str, int]:
    if not isinstance(settings, str):
        raise OptionError(f"log settings are a string such as '+capture,guards', not {settings!r}")
    items = filter(None, (item.strip() for item in settings.split(",")))
    return {item[item[0] in "+-" :]: _LEVEL_OF_SIGN.get(item[0], logging.INFO) for item in items}


def _level_of(name: str, value: object) -> int:
    if name in _artifacts or name in ("default", "help"):
        if type(value) is not bool:
            raise OptionError(f"the log artifact {name} is set to True or False, not {value!r}")
        return logging.INFO if value else logging.ERROR
    value = logging.getLevelNamesMapping().get(value, value) if isinstance(value, str) else value
    if type(value) is not int or value not in _LEVELS:
        raise OptionError(f"the log component {name} is set to a level such as logging.INFO, not {value!r}")
    return value


def _is_known(name: str) -> bool:
    return name in (*_artifacts, *_COMPONENTS, "default", "help") or name in sys.modules or bool(_own_modules(name))


def _own_modules(name: str) -> list[str]:
    """Find the modules of ours that a path names, without importing them. It may omit a module's innermost folders."""
    parts = name.split(".")
    if parts[0] != "firesteel" or not all(map(str.isidentifier, parts)):
        return []
    home = Path(__file__).parents[2]
    if (path := home.joinpath(*parts)).is_dir() or path.with_suffix(".py").is_file():
        return [name]
    return [".".join(file.relative_to(home).with_suffix("").parts) for file in path.parent.rglob(f"{parts[-1]}.py")]


def _check_name(name: str) -> None:
    if not _is_known(name):
        nearest = difflib.get_close_matches(name, [*_artifacts, *_COMPONENTS, "default"], n=1)
        hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
        raise OptionError(f"There is no log named {name!r}. {hint}FIRESTEEL_LOGS=help lists them all.")


def _apply(levels: Mapping[str, int]) -> None:
    handlers = _open_handlers() if levels else []
    _awaited.clear()
    while _undo:
        _undo.pop()()
    for handler in handlers:
        _attach(_root, handler)
    for name, level in levels.items():
        if not _is_known(name):
            _awaited[name] = level
            continue
        _switch(name, level)
        if name in sys.modules and name.partition(".")[0] != "firesteel" and name not in (*_artifacts, *_COMPONENTS):
            for handler in handlers:
                _attach(logging.getLogger(name), handler)


def _open_handlers() -> list[logging.Handler]:
    handlers: list[logging.Handler] = [_StandardError()]
    if path := os.environ.get("FIRESTEEL_LOGS_OUT"):
        try:
            private_files.touch(path)
            handlers.append(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
        except synchronous(OSError) as error:
            raise OptionError(f"FIRESTEEL_LOGS_OUT names {path!r}, which cannot be written: {error.strerror}") from None
    for handler in handlers:
        handler.setFormatter(_PrefixFormatter())
    return handlers


def _attach(logger: logging.Logger, handler: logging.Handler) -> None:
    _undo.extend([handler.close, partial(logger.removeHandler, handler)])
    _undo.append(partial(setattr, logger, "propagate", logger.propagate))
    logger.propagate = False  # or a handler of the root would repeat each record
    logger.addHandler(handler)


def _switch(name: str, level: int) -> None:
    if name == "help":
        print(help_text(), file=sys.stderr)
        return
    if name == "default" or name in _artifacts:
        loggers = [_loggers[artifact] for artifact in (_DEFAULT if name == "default" else [name])]
    else:
        loggers = [logging.getLogger(path) for path in _COMPONENTS.get(name) or _own_modules(name) or [name]]
    for logger in loggers:
        _undo.append(partial(logger.setLevel, logger.level))
        logger.setLevel(level)


def help_text() -> str:
    rows = ["FIRESTEEL_LOGS is a list of names, separated by commas.", ""]
    rows += ["Components, or any module path (name: INFO, +name: DEBUG, -name: ERROR):"]
    rows += [f"  {name:20}{', '.join(paths)}" for name, paths in _COMPONENTS.items()]
    rows += ["", "Artifacts (off until named):", f"  {'default':20}{', '.join(_DEFAULT)}"]
    rows += [f"  {name:20}{artifact.summary}" for name, artifact in _artifacts.items()]
    return "\n".join(rows)


class _StandardError(logging.StreamHandler):
    """Writes to whatever `sys.stderr` is at the time, which notebooks and test runners replace."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


class _PrefixFormatter(logging.Formatter):
    """Gives every line of a record its prefix, so that `grep` and interleaved ranks stay readable."""

    def format(self, record: logging.LogRecord) -> str:
        lines = without_controls(super().format(record)).splitlines() or [""]
        name = record.name.removeprefix(f"{_artifact_root.name}.")
        if name in _artifacts and (own_format := _artifacts[name].format):
            copies = (logging.makeLogRecord({**vars(record), "msg": line, "args": ()}) for line in lines)
            return "\n".join(map(logging.Formatter(own_format).format, copies))
        compile_id = f"[{context.frame}/{context.version}] " if (context := compile_context.get()) else ""
        is_joined = distributed.is_available() and distributed.is_initialized()
        rank = distributed.get_rank() if is_joined else os.environ.get("RANK")
        rank_id = "" if rank is None else f"[rank{rank}] "
        return "\n".join(f"{rank_id}{compile_id}{record.levelname} {name}: {line}" for line in lines)


def without_controls(text: str) -> str:
    """Escape control characters, so that the user's strings cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


# A program that sets the root logger to INFO has not asked for the compiler's logs.
for _logger in (_root, _artifact_root):
    _logger.setLevel(_logger.level or logging.WARNING)
_apply(_parse(os.environ.get("FIRESTEEL_LOGS", "")))
