"""Joins the C API, a program's variants and the constants that describe it into one shared library."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from firesteel.exporting.library import abi, builder, calls, models, processors, sizes, states
from firesteel.exporting.library.containers.shared_library import WORD, Address, Code, Constants, SharedLibrary, aligned
from firesteel.exporting.library.services.interface import c_string
from firesteel.exporting.library.weights import WeightsFile
from firesteel.exporting.program import ALIGNMENT, BODY, ExportedProgram, Port
from firesteel.llvm.codegen import machine_code
from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.loops.ir import index as ix
from firesteel.platform import Image

# By their public names, less the export's prefix.
API = {
    "describe": models.describe,
    "load": models.load,
    "set_threads": models.set_threads,
    "instruction_set": models.instruction_set,
    "size_outputs": calls.size_outputs,
    "run": calls.run,
    "free": models.free,
    "create_state": states.create_state,
    "reset_state": states.reset_state,
    "state_tensor": states.state_tensor,
    "free_state": states.free_state,
    "last_error": builder.last_error,
}
HOOKS = {"initialize": builder.initialize, "finalize": builder.finalize}


class Identity(NamedTuple):
    """What a library knows of the files beside it."""

    prefix: str
    file_name: str
    manifest: str
    tag: int
    weights: WeightsFile
    initial_offsets: Sequence[int]  # of each state's first value among the weights, or 0 for zeros


def link(program: ExportedProgram, identity: Identity) -> SharedLibrary:
    machine, code = processors.baseline(program.variants[0].machine), Code()
    functions = _add(code, _compile(machine, API | HOOKS))
    own = {f"workspace_{at}": sizes.workspace_sizer(program, each) for at, each in enumerate(program.variants)}
    functions |= _add(code, _compile(machine, {"resolve": sizes.resolver(program), **own}))

    constants = Constants(reserved_words=len(abi.Descriptor._fields))
    variants = []
    for variant, sizer in zip(program.variants, own):
        image = code.add(variant.image)
        name = constants.add_bytes(c_string(processors.instruction_set(variant.machine)))
        features = constants.add_words(processors.required_bits(variant.machine))
        variants.append(abi.Variant(name, features, image, image + variant.image.exports[BODY], functions[sizer]))
    constants.put(0, _descriptor(constants, program, identity, variants, functions["resolve"]))

    exports = {f"{identity.prefix}_{name}": functions[name].offset for name in API}
    hooks = functions["initialize"].offset, functions["finalize"].offset
    return SharedLibrary(identity.file_name, machine.architecture, code, constants, WORD, exports, *hooks)


def _compile(machine: Machine, functions: Mapping[str, builder.Function]) -> Image:
    b = IRBuilder(Module(machine))
    b.module.exports.update({name: function.define(b) for name, function in functions.items()})
    return machine_code(b.module)


def _add(code: Code, image: Image) -> dict[str, Address]:
    start = code.add(image)
    return {name: start + offset for name, offset in image.exports.items()}


def _descriptor(
    constants: Constants, program: ExportedProgram, identity: Identity, variants: list[abi.Variant], resolve: Address
) -> abi.Descriptor:
    text = lambda string: constants.add_bytes(c_string(string))

    def array(structs: Iterable[Sequence[abi.Word]]) -> Address:
        return constants.add_words([word for struct in structs for word in struct])

    def port_words(port: Port) -> list[abi.Word]:
        assert len(port.sizes) <= abi.MAX_RANK, port
        ranges = [_range(program, size) for size in port.sizes] + [(0, 0)] * (abi.MAX_RANK - len(port.sizes))
        least, most = zip(*ranges)
        return [*abi.Port(text(port.name), abi.DTYPE_CODES[port.dtype], len(port.sizes)), *least, *most]

    state_tensors, state_bytes = [], ALIGNMENT
    for state, initial in zip(program.states, identity.initial_offsets):
        state_tensors.append(abi.StateTensor(state_bytes, state.initial.nbytes, initial))
        state_bytes += aligned(state.initial.nbytes, ALIGNMENT)

    inputs, outputs, state_ports = groups = program.inputs, program.outputs, [state.port for state in program.states]
    counts = len(inputs), len(outputs), len(state_ports)
    ports = [array(map(port_words, group)) for group in groups]
    dtypes = [abi.DType(text(abi.dtype_name(each)), each.itemsize, each.to_real().itemsize) for each in abi.DTYPES]
    places = "".join(f"\n  {line}" for line in program.checks)
    return abi.Descriptor(
        description=array([abi.Description(abi.FORMAT, text(identity.manifest), *counts, *ports)]),
        tag=identity.tag,
        dtypes=array([abi.DType(text("unknown"), 1, 1), *dtypes]),
        size_count=len(program.sizes),
        resolve=resolve,
        checks=text(f"an index is out of range, or another check of a value has failed{places and ', at:'}{places}"),
        variant_count=len(variants),
        variants=array(variants),
        instruction_sets=text(", ".join(processors.instruction_set(each.machine) for each in program.variants)),
        signature=text(identity.weights.signature),
        file_bytes=identity.weights.size,
        checksum=identity.weights.checksum,
        weight_count=len(program.weights),
        weight_offsets=constants.add_words(identity.weights.offsets[: len(program.weights)]),
        state_bytes=state_bytes,
        state_tensors=array(state_tensors),
    )


def _range(program: ExportedProgram, size: ix.Index) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    named = (each for each in program.sizes if isinstance(size, ix.Symbol) and each.name == size.name)
    return next(((each.low, each.high) for each in named), (0, 2**63 - 1))
