"""Lays a reproducer out and writes it."""

from __future__ import annotations

import ctypes
import dataclasses
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from firesteel.options import Options
from firesteel.report.counters import count
from firesteel.reproduce.disguises import Disguise
from firesteel.reproduce.folder import SCRIPT, new_folder
from firesteel.reproduce.rebuilding import CannotRebuildError, Rebuilder
from firesteel.support import private_files
from firesteel.support.interrupts import synchronous

PREFIX = "A reproducer is in "
_PROLOGUE = """
os.environ.update(FIRESTEEL_STRICT="1", FIRESTEEL_NO_CACHE="1")
torch.manual_seed(0)


def tensor(sizes, strides, dtype, device, low=0, high=1, file=None):
    count = 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    if file is not None:
        flat = torch.frombuffer(bytearray(pathlib.Path(__file__).with_name(file).read_bytes()), dtype=dtype)
    elif dtype.is_floating_point or dtype.is_complex:
        flat = torch.randn(count) if low < 0 else torch.rand(count) + 0.5
    else:
        flat = torch.randint(low, high + 1, [count])
    return flat.to(device, dtype).as_strided(sizes, strides)
"""
_NOT_PASSED_ON = ("debug_dir", "save_tensors")


class Script(Rebuilder):
    def note_modes(self) -> None:
        self.statements.append(f"torch.set_grad_enabled({torch.is_grad_enabled()})")
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            self.statements.append(f"torch.autocast({kind!r}, {torch.get_autocast_dtype(kind)}).__enter__()")

    def call(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options) -> None:
        """End with a call of `function`, compiled as the user compiled theirs."""
        chosen = {each.name: getattr(options, each.name) for each in dataclasses.fields(options)}
        chosen = {k: v for k, v in chosen.items() if k not in _NOT_PASSED_ON and v != getattr(Options(), k)}
        spelled = {name: ascii(value) if type(value) is str else self.spell(value) for name, value in chosen.items()}
        settings = "".join(f", {name}={text}" for name, text in spelled.items())
        arguments = [*map(self.spell, args), *([f"**{self.spell(dict(kwargs))}"] if kwargs else [])]
        self.statements.append(f"firesteel.compile({function}{settings})({', '.join(arguments)})")
        self.statements.append('print("The fault does not show.")')

    def graph(self, source: str) -> str:
        return self.disguise.graph(source) if self.disguise else source

    def text(self, report: str) -> str:
        values = "stand-ins. save_tensors=True would have kept the real ones" if self.disguise else "the user's own"
        header = f"{report}\n\nFound with torch {torch.__version__}. The values are {values}."
        comments = [f"# {line if line.isprintable() else ascii(line)}".rstrip() for line in header.splitlines()]
        imports = sorted({"import firesteel", "import os", "import pathlib", "import torch", *self.imports})
        spaced = [f"\n\n{each}\n\n" if "\n" in each else each for each in self.statements]
        return "\n".join([*comments, "", *imports, _PROLOGUE, *spaced, ""]).replace("\n\n\n\n", "\n\n\n")


def written(kind: str, report: str, options: Options, fill: Callable[[Script], None]) -> str:
    """Write a reproducer, and give a sentence that says where. A failure to do so is only mentioned.

    `report` goes on disk as it is, so it must hold no value and no exception's text.
    """
    disguise = None if options.save_tensors else Disguise()
    try:
        try:
            if disguise:
                fill(Script(disguise))  # it learns the words of all the code before it judges a string
            fill(script := Script(disguise))
        except synchronous(Exception) as error:
            script, why = Script(disguise), error if type(error) is CannotRebuildError else type(error).__name__
            script.statements.append(f"raise SystemExit({f'Only the report above could be kept: {why}'!a})")
        folder = new_folder(kind, options.debug_dir)
        for name, flat in script.files.items():
            private_files.write(folder / name, ctypes.string_at(flat.data_ptr(), flat.nbytes))
        private_files.write(folder / SCRIPT, script.text(report).encode())
    except synchronous(OSError) as error:
        return f"No reproducer could be written: {error}"
    count("reproducers")
    return f"{PREFIX}{folder}. Run it with `firesteel replay`."


def of_failed_compile(error: Exception, call: Sequence[Any] | None, options: Options) -> str:
    """For a fault in capture, or one that no part of a graph shows. `call` is the function, its args and kwargs.

    Gives "" if the error has a reproducer already.
    """
    if any(note.startswith(PREFIX) for note in getattr(error, "__notes__", ())):
        return ""

    def fill(script: Script) -> None:
        if call is None:
            raise CannotRebuildError("the call that was being compiled is not known")
        function, args, kwargs = call
        script.note_modes()
        script.call(script.spell(function), args, kwargs, options)

    return written("capture", _without_values(error), options, fill)


def _without_values(error: BaseException) -> str:
    """Where it was raised, and the user's lines that led there. An exception's text may quote data."""
    stacks = [note for note in getattr(error, "__notes__", ()) if note.startswith('  File "')]
    frames = "".join(traceback.format_tb(error.__traceback__))
    return "\n".join([f"Traceback (most recent call last):\n{frames}{type(error).__name__}", *stacks])
