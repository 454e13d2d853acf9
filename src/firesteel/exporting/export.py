"""The steps of an export: build the program, write its files on the side, try them, and put them in place."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from firesteel.errors import CompilerError, ExportError, is_fault, warn
from firesteel.exporting.arguments import ExampleCall
from firesteel.exporting.build import Built, build
from firesteel.exporting.folder import check_destination, staged
from firesteel.exporting.library import files
from firesteel.exporting.summary import Export, details, summarize
from firesteel.exporting.variants import host_target, target_named
from firesteel.exporting.verification import Checked, verify
from firesteel.options import Options
from firesteel.process.collector import collector_paused
from firesteel.report import events
from firesteel.report.logs import log
from firesteel.support.interrupts import synchronous


def export(
    model: Callable[..., Any],
    name: str,
    folder: str | os.PathLike[str],
    call: tuple[Sequence[Any], Mapping[str, Any]],
    options: Options,
    target: str | None,
    threads: int,
) -> Export:
    target_named(target := host_target() if target is None else target)
    check_destination(place := Path(os.path.realpath(folder)))
    checked: Checked | str = f"it is for {target}" if target != host_target() else ""
    checked = checked or ('verify is "never"' if options.verify == "never" else "")
    if not checked and importlib.util.find_spec("numpy") is None:
        raise ExportError('Trying an export takes NumPy. Install it, or pass verify="never".')
    with torch.inference_mode(False), torch.no_grad():
        example = ExampleCall(model, *call)
        built = _built(name, example, options, target, threads)
        try:
            with staged(place) as new:
                files.write(built.program, new, Path(os.path.abspath(folder)).name)
                checked = checked or verify(new, example, built, options)
        except synchronous(OSError) as error:
            raise ExportError(f"The export cannot be written to {folder}: {error.strerror or error}.") from error
    summary = summarize(Path(folder), target, built, checked)
    log("export", lambda: "\n".join([summary.text, *details(built, checked)]))
    if not summary.verified and options.verify != "never":
        reason = checked if isinstance(checked, str) else "this processor lacks its instructions"
        warn(f"The export in {folder} was not run, since {reason}.")
    return summary


def _built(name: str, example: ExampleCall, options: Options, target: str, threads: int) -> Built:
    try:
        with events.compiling(name, (), 0), collector_paused():
            return build(name, example, options, target_named(target), threads)
    except synchronous(Exception) as error:
        if not is_fault(error) or isinstance(error, MemoryError):
            raise
        raise CompilerError(f"firesteel failed to export {name}: {type(error).__name__}: {error}") from error
