"""Writes a case, or a whole captured graph, as a script that compiles it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from firesteel.compare.samples import sample_like
from firesteel.options import Options
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.ops.functional import on_copies
from firesteel.support.fx_nodes import stack_of, value_of
from firesteel.support.source import SourceWriter
from firesteel.verify.recording import Case
from firesteel.verify.reproducers.script import ReproducerScript, write_reproducer

aten = torch.ops.aten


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


def _fill(case: Case, options: Options, frozen: Collection[str], script: ReproducerScript) -> None:
    names = {node: f"v{number}" for number, node in enumerate((*case.inputs, *case.body))}

    def special(value: Any) -> str | None:
        if isinstance(value, Node):
            return names[value]
        return f"torch.ops.{value}" if type(value) is type(aten.add.Tensor) else None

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
            call = writer.call(node.target, args, kwargs)
            if node.target is on_copies:
                call = f"({writer.call(args[0], args[1:], kwargs)},)"
            lines.append(f"    {names[node]} = {call}" + (f"  # {stack[-1]}" if (stack := stack_of(node)) else ""))
    lines += [f"    {names[target]}.copy_({names[value]})" for target, value in case.writes.items()]
    lines.append(f"    return {writer.format(case.outputs)}")
    script.imports.update(line for line in writer.header().splitlines() if line.startswith("import "))
    script.statements += [line for line in writer.header().splitlines() if not line.startswith("import ")]
    script.statements.append(script.graph("\n".join(lines)))
    symbolic = any(isinstance(value_of(node), (torch.SymInt, torch.SymFloat)) for node in case.inputs)
    options = dataclasses.replace(options, dynamic=symbolic, verify="passes" if options.verify == "passes" else "first")
    script.call("graph", tuple(values.values()), {}, options)
