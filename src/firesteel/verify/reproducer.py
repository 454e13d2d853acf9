"""Writes standalone scripts that show a fault again. Each process has a private folder for its own."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from firesteel.cache.folder import location
from firesteel.compare.reruns import sample_like
from firesteel.options import Options
from firesteel.report.counters import count
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.ops.functional import on_copies
from firesteel.support import private_files
from firesteel.support.fx_nodes import Body, invoke, outputs_of, placeholders, stack_of, value_of
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.source import SourceWriter
from firesteel.torch_api.unsafe import read_data
from firesteel.verify.object_writer import CannotRebuildError, ObjectWriter, Redactor

if TYPE_CHECKING:
    from firesteel.verify.recording import Case

SCRIPT = "reproduce.py"
MOST_IN_A_RUN = 32


def debug_folder(debug_dir: str | None = None) -> Path:
    return Path(debug_dir).expanduser() if debug_dir else location() / "debug"


@functools.cache
def _run_name(process: int) -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{process}"


def _new_folder(kind: str, debug_dir: str | None) -> Path:
    """Make a folder for one reproducer. It is private, since that shows the user's code and may hold their data."""
    run = debug_folder(debug_dir) / _run_name(os.getpid())
    private_files.make_folder(run)
    for number in range(len(list(run.iterdir())) + 1, MOST_IN_A_RUN + 1):
        with suppress(FileExistsError):  # another thread was first
            (folder := run / f"{number:02}-{kind}").mkdir(mode=private_files.folder_mode(run))
            return folder
    raise OSError(f"{run} has {MOST_IN_A_RUN} already")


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
_NOT_PASSED_ON = ("debug_dir", "save_tensors", "exclude")


class ReproducerScript(ObjectWriter):
    def note_modes(self) -> None:
        """Add statements that set the present grad and autocast modes."""
        self.statements.append(f"torch.set_grad_enabled({torch.is_grad_enabled()})")
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            self.statements.append(f"torch.autocast({kind!r}, {torch.get_autocast_dtype(kind)}).__enter__()")

    def call(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options) -> None:
        """End with a call of `function`, compiled as the user compiled theirs."""
        chosen = {each.name: getattr(options, each.name) for each in dataclasses.fields(options)}
        chosen = {k: v for k, v in chosen.items() if k not in _NOT_PASSED_ON and v != getattr(Options(), k)}
        texts = {name: ascii(value) if type(value) is str else self.format(value) for name, value in chosen.items()}
        settings = "".join(f", {name}={text}" for name, text in texts.items())
        arguments = [*map(self.format, args), *([f"**{self.format(dict(kwargs))}"] if kwargs else [])]
        self.statements.append(f"firesteel.compile({function}{settings})({', '.join(arguments)})")
        self.statements.append('print("The fault does not show.")')

    def graph(self, source: str) -> str:
        return self.redactor.graph(source) if self.redactor else source

    def text(self, report: str) -> str:
        values = "placeholders. save_tensors=True would have kept the real ones" if self.redactor else "the user's own"
        header = f"{report}\n\nFound with torch {torch.__version__}. The values are {values}."
        comments = [f"# {line if line.isprintable() else ascii(line)}".rstrip() for line in header.splitlines()]
        imports = sorted({"import firesteel", "import os", "import pathlib", "import torch", *self.imports})
        spaced = [f"\n\n{each}\n\n" if "\n" in each else each for each in self.statements]
        return "\n".join([*comments, "", *imports, _PROLOGUE, *spaced, ""]).replace("\n\n\n\n", "\n\n\n")


def write_reproducer(kind: str, report: str, options: Options, fill: Callable[[ReproducerScript], None]) -> str:
    """Write a reproducer, and return a sentence that says where. A failure to do so is only mentioned.

    `report` goes on disk as it is, so it must hold no value and no exception's text.
    """
    redactor = None if options.save_tensors else Redactor()
    try:
        try:
            if redactor:
                fill(ReproducerScript(redactor))  # it learns the words of all the code before it redacts a string
            fill(script := ReproducerScript(redactor))
        except synchronous(Exception) as error:
            script = ReproducerScript(redactor)
            why = error if type(error) is CannotRebuildError else type(error).__name__
            script.statements.append(f"raise SystemExit({f'Only the report above could be kept: {why}'!a})")
        folder = _new_folder(kind, options.debug_dir)
        for name, flat in script.files.items():
            private_files.write(folder / name, read_data(flat, flat.nbytes))
        private_files.write(folder / SCRIPT, script.text(report).encode())
    except synchronous(OSError) as error:
        return f"No reproducer could be written: {error}"
    count("reproducers")
    return f"{PREFIX}{folder}. Run it with `firesteel replay`."


def write_failed_compile(error: Exception, call: Sequence[Any] | None, options: Options) -> str:
    """Write the reproducer of a fault in capture, or of one that no part of a graph shows, unless it has one.

    `call` is the function with its args and kwargs.
    """
    notes = getattr(error, "__notes__", ())
    if any(note.startswith(PREFIX) for note in notes):
        return ""

    def fill(script: ReproducerScript) -> None:
        if call is None:
            raise CannotRebuildError("the call that was being compiled is not known")
        function, args, kwargs = call
        script.note_modes()
        script.call(script.format(function), args, kwargs, options)

    # The error's text is left out, since it may quote data.
    frames = "".join(traceback.format_tb(error.__traceback__))
    stacks = "".join(f"\n{note}" for note in notes if note.startswith('  File "'))
    report = f"Traceback (most recent call last):\n{frames}{type(error).__name__}{stacks}"
    return write_reproducer("capture", report, options, fill)


# Reproducers of graphs


def write_case(kind: str, text: str, case: Case, options: Options, frozen: Collection[str]) -> str:
    """Write a reproducer for part of an ATen graph, and return a sentence that says where."""
    return write_reproducer(kind, text, options, functools.partial(_fill, case, options, frozen))


def write_captured(text: str, captured: Artifact, inputs: Sequence[Any], options: Options) -> str:
    """Write a reproducer for a whole graph, as the calls that the user's code made."""

    def globals_of(artifact: Artifact, script: ReproducerScript) -> dict[str, str]:
        names = {name: script.format(value) for name, value in {**artifact.constants, **artifact.live}.items()}
        for name, part in artifact.parts.items():
            given = "".join(f"{key!a}: {value}, " for key, value in globals_of(part, script).items())
            names[name] = f"(exec({script.graph(part.source)!a}, names := {{{given}}}) or names['run'])"
        return names

    def fill(script: ReproducerScript) -> None:
        script.statements += [f"{name} = {value}" for name, value in globals_of(captured, script).items()]
        script.statements.append(script.graph(captured.source).strip())
        script.note_modes()
        script.call("run", inputs, {}, options)

    return write_reproducer("mismatch", text, options, fill)


def _format_node(node: Node, args: Any, kwargs: Any, writer: SourceWriter) -> str:
    call = writer.call(node.target, args, kwargs)
    if node.target is on_copies:
        call = f"({writer.call(args[0], args[1:], kwargs)},)"
    return f"    {writer.format(node)} = {call}" + (f"  # {stack[-1]}" if (stack := stack_of(node)) else "")


def _format_body(body: Body, writer: SourceWriter, script: ReproducerScript) -> list[str]:
    lines = [f"def {body.name}({writer.arguments(placeholders(body.graph))}):"]
    for node in body.graph.nodes:
        if node.op == "get_attr":
            script.statements.append(f"{writer.format(node)} = {script.format(invoke(node, (), {}))}")
        elif node.op == "call_function":
            lines.append(_format_node(node, node.args, node.kwargs, writer))
    return [*lines, f"    return {writer.format(tuple(outputs_of(body.graph)))}"]


def _fill(case: Case, options: Options, frozen: Collection[str], script: ReproducerScript) -> None:
    names = {node: f"v{number}" for number, node in enumerate((*case.inputs, *case.body))}

    def special(value: Any) -> str | None:
        if isinstance(value, Node):
            return names.setdefault(value, f"v{len(names)}")
        if isinstance(value, Body):
            if value not in functions:
                functions[value] = _format_body(value, writer, script)
            return value.name
        return f"torch.ops.{value}" if type(value) is type(torch.ops.aten.add.Tensor) else None

    functions: dict[Body, list[str]] = {}
    writer = SourceWriter(special)
    generator = torch.Generator().manual_seed(0)
    values = {node: case.recording.constants[str(node.target)] for node in case.body if node.op == "get_attr"}
    for node, value in case.inputs.items():
        values[node] = sample_like(value_of(node), generator) if value is None else value
        if node.name in frozen:
            values[node] = torch.nn.Parameter(values[node], requires_grad=False)
    lines = [f"def graph({', '.join(map(writer.format, values))}):"]
    for node in case.body:
        if node not in values:
            args, kwargs, _ = case.recording.arguments[node]
            lines.append(_format_node(node, args, kwargs, writer))
    lines += [f"    {names[target]}.copy_({names[value]})" for target, value in case.writes.items()]
    lines.append(f"    return {writer.format(case.outputs)}")
    script.imports.update(line for line in writer.header().splitlines() if line.startswith("import "))
    script.statements += [line for line in writer.header().splitlines() if not line.startswith("import ")]
    script.statements += [script.graph("\n".join(each)) for each in (*functions.values(), lines)]
    symbolic = any(isinstance(value_of(node), (torch.SymInt, torch.SymFloat)) for node in case.inputs)
    options = dataclasses.replace(options, dynamic=symbolic, verify="passes" if options.verify == "passes" else "first")
    script.call("graph", tuple(values.values()), {}, options)
