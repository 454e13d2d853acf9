"""Compiles the cases for each instruction set of a platform, over one table of weights."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from firesteel.derivations import weights_behind
from firesteel.errors import OptionError
from firesteel.exporting.arguments import ExampleCall, UniqueNames, memory_of
from firesteel.exporting.cases import Case
from firesteel.exporting.library.pool import POOL
from firesteel.exporting.program import BODY, Variant
from firesteel.exporting.signature import Signature
from firesteel.llvm import machine as machines
from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.target import Target
from firesteel.options import Options
from firesteel.platform import current_platform
from firesteel.support.trees import map_leaves
from firesteel.targets.cpu.compile import specialize
from firesteel.targets.cpu.description import describe
from firesteel.targets.cpu.standalone.body import INPUTS, OUTPUTS, STATES, WEIGHTS, BoundProgram, Place, compile_body
from firesteel.torch_api import unsafe


class ExportTarget(NamedTuple):
    system: str
    instruction_sets: tuple[str, ...]  # the fastest first
    integer_feature: str  # that the first needs too, if the model multiplies codes


TARGETS = {
    "linux-x86_64": ExportTarget("linux", ("avx512", "avx2"), "avx512vnni"),
    "linux-aarch64": ExportTarget("linux", ("neon",), "dotprod"),
    "windows-x86_64": ExportTarget("windows", ("avx512", "avx2"), "avx512vnni"),
}


def host_target() -> str:
    return f"{current_platform().system}-{machines.host().architecture}"


def target_named(name: object) -> ExportTarget:
    if not isinstance(name, str) or name not in TARGETS:
        raise OptionError(f"Unknown target {name!r}. The valid ones are {', '.join(map(repr, TARGETS))}.")
    return TARGETS[name]


def machines_for(target: ExportTarget, threads: int, *, multiplies_codes: bool) -> list[Machine]:
    """They owe nothing to this host. All pack as the first does."""
    first, *others = (machines.generic(each, target.system) for each in target.instruction_sets)
    if multiplies_codes:
        first, others = replace(first, features=first.features | {target.integer_feature}), others or [first]
    return [replace(each, threads=threads, packs_as=first) for each in (first, *others)]


def lowering_target(target: ExportTarget, threads: int, *, has_dynamic_sizes: bool) -> Target:
    """One lowering serves all machines. What it does for few rows would give such a case weights of its own."""
    described = replace(describe(machines_for(target, threads, multiplies_codes=True)[0]), has_aten=False)
    return (
        replace(described, gemm=replace(described.gemm, sibling_rows=0, split_k=None))
        if has_dynamic_sizes
        else described
    )


def multiplies_codes(cases: Sequence[Case]) -> bool:
    steps = (step for case in cases for step in analysis.walk(case.program.steps) if isinstance(step, ir.Contract))
    return any(getattr(step.contraction, "codes", None) for step in steps)


class Weights:
    """The constants of all cases and variants. Those with equal bytes are one."""

    def __init__(self, taken: Sequence[str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names = UniqueNames(taken)
        self._by_address: dict[tuple[int, int], tuple[int, Tensor]] = {}  # the tensor keeps the address its own
        self._by_content: dict[bytes, int] = {}

    def position(self, constant: Tensor, case: Case) -> int:
        memory = memory_of(constant)
        if (address := (memory.data_ptr(), memory.nbytes)) not in self._by_address:
            content = hashlib.sha256(unsafe.window(*address) if memory.nbytes else b"").digest()
            if content not in self._by_content:
                self._by_content[content] = len(self.tensors)
                self.tensors[self._names.take(_name_of(constant, case))] = memory
            self._by_address[address] = self._by_content[content], constant
        return self._by_address[address][0]


def _name_of(constant: Tensor, case: Case) -> str:
    """Name a constant after the largest weight that it is made from."""
    sources = [case.frozen[at] for at in weights_behind(constant)]
    if not sources:
        return "constant"
    source = max(sources, key=Tensor.numel)
    is_as_given = (source.data_ptr(), source.shape) == (constant.data_ptr(), constant.shape)
    return (case.names.get(id(source)) or "constant") + ("" if is_as_given else ".prepared")


def compile_variant(
    call: ExampleCall,
    cases: Sequence[Case],
    signature: Signature,
    weights: Weights,
    machine: Machine,
) -> Variant:
    inputs = {position: Place(INPUTS, at) for at, position in enumerate(signature.arguments)}
    states = {key: Place(STATES, at) for at, key in enumerate(signature.held)}

    def bind(case: Case, margin: ix.Index) -> BoundProgram:
        program = specialize(case.program, Options(freeze=True), machine)
        places = {name: inputs.get(at) or states[id(call.arguments[at].example)] for name, at in case.arguments.items()}
        places |= {name: states[id(tensor)] for name, tensor in case.held.items()}
        places |= {name: Place(WEIGHTS, weights.position(each, case)) for name, each in program.constants.items()}
        copies = []
        for at, path in enumerate(signature.paths):
            buffer, place = analysis.buffer_of(case.outputs[path]), Place(OUTPUTS, at)
            if places.setdefault(buffer.name, place) != place:
                copies.append((buffer, place))
        sizes = {name: signature.in_sizes(size) for name, size in case.sizes.items()}
        prologue = [replace(each, args=map_leaves(signature.in_sizes, each.args, ix.Expr)) for each in case.prologue]
        return BoundProgram(program, margin, places, sizes, prologue, copies)

    bound = list(map(bind, cases, signature.margins))
    return Variant(machine, *compile_body(BODY, bound, [each.name for each in signature.sizes], machine, POOL))
