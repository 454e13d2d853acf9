"""The C API's functions that take tensors. The body trusts its arguments, so they are all checked here."""

from __future__ import annotations

from typing import NamedTuple

from torch import int32, int64, uint8

from firesteel.exporting.library import abi, models, pool, sizes, states, workspaces
from firesteel.exporting.library.abi import Status
from firesteel.exporting.library.builder import Function, LibraryBuilder
from firesteel.exporting.library.services.interface import text
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.runtime.cpu.abi import PATIENT_SPINS, RunContext, RunStatus
from firesteel.targets.cpu.executor.c_entry import CStruct


class _Tensors(NamedTuple):
    """The inputs or the outputs of a call."""

    kind: str
    array: PointerValue
    length: SSAValue

    @staticmethod
    def parameters(b: LibraryBuilder) -> tuple[_Tensors, _Tensors]:
        inputs, outputs = (_Tensors(kind, b.pointer_parameter(int64), b.parameter()) for kind in ("input", "output"))
        return inputs, outputs

    def at(self, b: LibraryBuilder, number: IntValue) -> tuple[CStruct, CStruct]:
        """Give a tensor and its port."""
        port = b.struct(abi.Port, b.description()[f"{self.kind}s"], number, abi.PORT_WORDS)
        return b.struct(abi.Tensor, self.array, number, abi.TENSOR_WORDS), port


def _dtype(b: LibraryBuilder, code: SSAValue) -> CStruct:
    is_known = (code > 0) & (code <= len(abi.DTYPES))
    return b.struct(abi.DType, b.descriptor()["dtypes"], b.select(is_known, code, 0))


def _name(struct: CStruct) -> PointerValue:
    return struct.pointer("name", uint8)


@Function
def _bytes_of(b: LibraryBuilder) -> SSAValue:
    tensor = b.struct(abi.Tensor, b.pointer_parameter(int64))
    total = b.variable(_dtype(b, tensor["dtype"])["itemsize"])
    with b.loop(0, tensor["rank"]) as axis:
        total.value *= b.load(tensor.end + axis)
    return total.value


@Function
def _resolve(b: LibraryBuilder) -> SSAValue:
    """Check the inputs' dtypes and shapes, find the symbolic sizes, and give the outputs theirs."""
    (inputs, outputs), symbols = _Tensors.parameters(b), b.pointer_parameter(int64)
    for kind, array, count in (inputs, outputs):
        wanted = b.description()[f"{kind}_count"]
        message = f"the count of {kind}s is {{}}, and the model has {{}}"
        b.fail_if(count.ne(wanted), Status.BAD_ARGUMENT, message, count, wanted)
        b.fail_if(array.address.eq(0) & count.ne(0), Status.BAD_ARGUMENT, f"the array of {kind}s is NULL")

    with b.loop(0, inputs.length) as number:
        tensor, port = inputs.at(b, number)
        names = [_name(_dtype(b, each["dtype"])) for each in (tensor, port)]
        message = "input '{}' has dtype {}, and must have {}"
        b.fail_if(tensor["dtype"].ne(port["dtype"]), Status.BAD_DTYPE, message, _name(port), *names)
        message = "input '{}' has {} dimensions, and must have {}"
        b.fail_if(tensor["rank"].ne(port["rank"]), Status.BAD_SHAPE, message, _name(port), tensor["rank"], port["rank"])
        with b.loop(0, port["rank"]) as axis:
            size, least, most = (b.load(row + axis) for row in (tensor.end, port.end, port.end + abi.MAX_RANK))
            message, facts = "input '{}' has size {} in dimension {}, which must be ", (_name(port), size, axis, least)
            b.fail_if(size.ne(least) & least.eq(most), Status.BAD_SHAPE, message + "{}", *facts)
            b.fail_if((size < least) | (size > most), Status.BAD_SHAPE, message + "in the range {} to {}", *facts, most)

    shapes = b.stack(int64, outputs.length * abi.MAX_RANK)
    b.require(b.call_for(int32, b.descriptor().pointer("resolve"), inputs.array, symbols, shapes))
    with b.loop(0, outputs.length) as number:
        tensor, port = outputs.at(b, number)
        tensor["dtype"], tensor["rank"] = port["dtype"], port["rank"]
        with b.loop(0, port["rank"]) as axis:
            b.store(tensor.end + axis, b.load(shapes + (number * abi.MAX_RANK + axis)))
    return b.status(Status.OK)


@Function
def size_outputs(b: LibraryBuilder) -> SSAValue:
    inputs, outputs = _Tensors.parameters(b)
    b.require(_resolve(b, *inputs[1:], *outputs[1:], b.stack(int64, b.descriptor()["size_count"])))
    with b.loop(0, outputs.length) as number:
        tensor, _ = outputs.at(b, number)
        tensor["bytes"] = _bytes_of(b, tensor.start)
    return b.status(Status.OK)


@Function
def run(b: LibraryBuilder) -> SSAValue:
    model, state = b.struct(abi.Model, b.pointer_parameter(int64)), b.struct(abi.State, b.pointer_parameter(int64))
    inputs, outputs = _Tensors.parameters(b)
    models.require_model(b, model)
    state_count = b.description()["state_count"]
    with b.when(state_count.ne(0) | state.start.address.ne(0)):
        states.require_state(b, state)
    symbols = b.stack(int64, b.descriptor()["size_count"])
    b.require(_resolve(b, *inputs[1:], *outputs[1:], symbols))

    memory = _Memory(b, inputs.length + outputs.length + state_count)
    input_addresses, output_addresses = memory.add_tensors(inputs), memory.add_tensors(outputs)
    state_addresses = memory.add_state(state)
    memory.require_no_overlap(first_written=inputs.length, first_state=inputs.length + outputs.length)

    with b.when(state_count.ne(0)):
        b.require(states.lock(b, state.start, 0))
    b.atomic_add(model.address("references"), 1)
    status = _run_body(b, model.start, symbols, input_addresses, output_addresses, state_addresses)
    with b.when(state_count.ne(0)):
        states.unlock(b, state)
    models.release(b, model.start)
    return status


class _Memory:
    """Collects where each tensor of a call lies: the inputs, the outputs, and then the state's."""

    def __init__(self, b: LibraryBuilder, count: SSAValue) -> None:
        self._b, self._count = b, b.variable(0)
        self._starts, self._ends, self._kinds, self._names = (b.stack(int64, count) for _ in range(4))

    def _add(self, kind: str, port: CStruct, start: SSAValue, size: SSAValue) -> None:
        rows = self._starts, self._ends, self._kinds, self._names
        for row, value in zip(rows, (start, start + size, text(self._b, kind).address, port["name"])):
            self._b.store(row + self._count.value, value)
        self._count.value += 1

    def add_tensors(self, tensors: _Tensors) -> PointerValue:
        """Give the array of their addresses."""
        b, addresses = self._b, self._starts + self._count.value
        with b.loop(0, tensors.length) as number:
            tensor, port = tensors.at(b, number)
            data, size, alignment = tensor["data"], _bytes_of(b, tensor.start), _dtype(b, port["dtype"])["alignment"]
            refuse = lambda fault, message, *facts: b.fail_if(
                fault & size.ne(0), Status.BAD_ARGUMENT, f"{tensors.kind} '{{}}' {message}", _name(port), *facts
            )
            refuse(data.eq(0), "has NULL for its data")
            refuse((data & (alignment - 1)).ne(0), "has data that is not aligned to {} bytes", alignment)
            refuse(tensor["bytes"] < size, "has {} bytes, and its shape needs {}", tensor["bytes"], size)
            self._add(tensors.kind, port, data, size)
        return addresses

    def add_state(self, state: CStruct) -> PointerValue:
        b, addresses, description = self._b, self._starts + self._count.value, self._b.description()
        with b.loop(0, description["state_count"]) as number:
            port, layout = (
                b.struct(abi.Port, description["states"], number, abi.PORT_WORDS),
                states.layout_of(b, number),
            )
            self._add("state", port, states.data_of(state, layout).address, layout["bytes"])
        return addresses

    def require_no_overlap(self, first_written: SSAValue, first_state: SSAValue) -> None:
        b = self._b
        with b.loop(first_written, self._count.value) as written, b.loop(0, b.min(written, first_state)) as other:
            start = b.max(b.load(self._starts + written), b.load(self._starts + other))
            with b.when(start < b.min(b.load(self._ends + written), b.load(self._ends + other)), rarely=True):
                texts = (b.at(b.load(row + at), uint8) for at in (written, other) for row in (self._kinds, self._names))
                b.explain("{} '{}' overlaps {} '{}'", *texts)
                b.leave(b.status(Status.BAD_ARGUMENT))


@Function
def _run_body(b: LibraryBuilder) -> SSAValue:
    model, symbols = b.struct(abi.Model, b.pointer_parameter(int64)), b.pointer_parameter(int64)
    tensors = [b.pointer_parameter(int64) for _ in ("inputs", "outputs", "states")]
    variant, threads = b.struct(abi.Variant, model["variant"]), b.atomic_load(model.address("threads"))
    own = pool.sized_pool(b, model, threads)
    context = b.struct(RunContext, b.stack(int64, len(RunContext._fields)))
    values: dict[str, IntValue] = {"image": variant["image"], "max_threads": threads, "spins": PATIENT_SPINS}
    values |= {"thread_pool": own.start.address, "occupancy": pool.occupancy_of(own).start.address}
    for field in RunContext._fields:
        context[field] = b.value(values.get(field, 0))

    size = b.call_for(int64, variant.pointer("workspace_bytes"), symbols, threads)
    b.fail_if(size.eq(sizes.TOO_LARGE), Status.OUT_OF_MEMORY, "out of memory: no machine has enough for these sizes")
    block = workspaces.take(b, model.end, size)
    b.fail_if(block.eq(0), Status.OUT_OF_MEMORY, "out of memory: cannot map {} bytes of workspace", size)
    weights, workspace = models.weight_addresses(model), block + workspaces.HEAD_BYTES
    outcome = b.call_for(int64, variant.pointer("body"), context.start, symbols, *tensors, weights, workspace)
    workspaces.give_back(b, model.end, block)
    b.fail_if(outcome.ne(RunStatus.DONE.value), Status.CHECK_FAILED, "{}", b.descriptor().pointer("checks", uint8))
    return b.status(Status.OK)
