"""What `firesteel.export` returns, and the text of the `export` log."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from firesteel.exporting.build import Built
from firesteel.exporting.coverage import describe
from firesteel.exporting.library.abi import dtype_name
from firesteel.exporting.library.processors import instruction_set
from firesteel.exporting.program import Port
from firesteel.exporting.verification import Checked
from firesteel.report.listings import columns


@dataclass(frozen=True, repr=False)
class Export:
    folder: Path
    target: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    states: tuple[str, ...]
    verified: tuple[str, ...]  # the instruction sets whose code has been run and compared with eager
    text: str

    def __repr__(self) -> str:
        return self.text

    def __fspath__(self) -> str:
        return str(self.folder)


def summarize(folder: Path, target: str, built: Built, checked: Checked | str) -> Export:
    """`checked` may be the reason that the export was not run."""
    program = built.program
    kinds = {"input": program.inputs, "output": program.outputs, "state": [each.port for each in program.states]}
    rows = [(kind, port.name, _type_of(port)) for kind, ports in kinds.items() for port in ports]
    rows += [("size", each.name, f"{each.low} to {each.high}") for each in program.sizes]
    rows += [("condition", "", each.text) for each in program.conditions]
    names = [instruction_set(each.machine) for each in program.variants]
    code = sum(len(each.image.code) for each in program.variants)
    weights = sum(each.nbytes for each in program.weights.values())
    lines = [f"Exported {program.name} to {folder}, for {target}.", columns(rows)]
    lines.append(f"It has {code:,} bytes of code for {' and '.join(names)}, and {weights:,} bytes of weights.")
    verified = () if isinstance(checked, str) else checked.instruction_sets
    if isinstance(checked, str):
        lines.append(f"It was not run, since {checked}.")
    else:
        verdict = "agrees with eager" if checked.distance is None else f"is within {checked.distance:.1%} of eager"
        lines.append(f"Its code for {' and '.join(verified)} {verdict} at each size that was tried.")
        lines += [
            f"Its code for {each} was not run, since this processor lacks that."
            for each in names
            if each not in verified
        ]
    ports = (tuple(port.name for port in each) for each in kinds.values())
    return Export(folder, target, *ports, verified, "\n".join(lines))  # type: ignore[call-arg, arg-type]


def details(built: Built, checked: Checked | str) -> Iterator[str]:
    for number, case in enumerate(built.cases):
        yield f"Case {number}, traced at {describe(case.point) or 'the example'}, has {len(case.program.steps)} steps."
        spans = case.domain.ranges.items()
        yield from (f"  {low} <= {name} <= {high}" for name, (low, high) in spans if name not in case.domain.equal)
        yield from (f"  {name} == {size}" for name, size in case.domain.equal.items())
        yield from (f"  {each.text}" for each in case.domain.conditions)
    for each in built.program.variants:
        yield f"The workspace for {instruction_set(each.machine)} has {each.workspace_bytes} bytes."
    yield columns([("weight", name, f"{tensor.nbytes:,} bytes") for name, tensor in built.program.weights.items()])
    yield from (f"Tried {trial}." for trial in (() if isinstance(checked, str) else checked.trials))


def _type_of(port: Port) -> str:
    return f"{dtype_name(port.dtype)}[{', '.join(map(str, port.sizes))}]"
