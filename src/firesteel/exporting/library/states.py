"""The C API's functions for state, the tensors that live from one call to the next."""

from __future__ import annotations

from torch import int32, int64, uint8

from firesteel.exporting.library import abi, models
from firesteel.exporting.library.abi import Status
from firesteel.exporting.library.builder import Function, LibraryBuilder
from firesteel.exporting.library.services.interface import call_word
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.targets.cpu.executor.c_entry import CStruct

ALL_THREADS = 2**31 - 1


def require_state(b: LibraryBuilder, state: CStruct) -> None:
    b.fail_if(state.start.address.eq(0), Status.BAD_ARGUMENT, "the state is NULL")
    b.fail_if(state["tag"].ne(~b.descriptor()["tag"]), Status.BAD_ARGUMENT, "the state is not one of this export")


def layout_of(b: LibraryBuilder, number: SSAValue | int) -> CStruct:
    return b.struct(abi.StateTensor, b.descriptor()["state_tensors"], number)


def data_of(state: CStruct, layout: CStruct) -> PointerValue:
    return state.start.view(uint8) + layout["offset"]


@Function
def create_state(b: LibraryBuilder) -> SSAValue:
    model, result = b.struct(abi.Model, b.pointer_parameter(int64)), b.pointer_parameter(int64)
    b.fail_if(result.address.eq(0), Status.BAD_ARGUMENT, "the place for the state is NULL")
    b.store(result, b.value(0))
    models.require_model(b, model)
    size = b.descriptor()["state_bytes"]
    address = b.services.map_memory(b, size)
    b.fail_if(address.eq(0), Status.OUT_OF_MEMORY, "out of memory: cannot map {} bytes for a state", size)
    state = b.struct(abi.State, address)
    state["tag"], state["model"] = ~model["tag"], model.start.address
    b.atomic_add(model.address("references"), 1)
    _fill(b, state, is_zeroed=True)
    b.store(result, address)
    return b.status(Status.OK)


@Function
def reset_state(b: LibraryBuilder) -> SSAValue:
    state = b.struct(abi.State, b.pointer_parameter(int64))
    require_state(b, state)
    lock(b, state.start, 1)
    _fill(b, state, is_zeroed=False)
    unlock(b, state)
    return b.status(Status.OK)


def _fill(b: LibraryBuilder, state: CStruct, *, is_zeroed: bool) -> None:
    file = b.struct(abi.Model, state["model"]).pointer("weights", uint8)
    with b.loop(0, b.description()["state_count"]) as number:
        layout = layout_of(b, number)
        copy = lambda: call_word(b, "memcpy", data_of(state, layout), file + layout["initial"], layout["bytes"])
        clear = lambda: None if is_zeroed else call_word(b, "memset", data_of(state, layout), 0, layout["bytes"])
        b.either(layout["initial"].ne(0), copy, clear)


@Function
def state_tensor(b: LibraryBuilder) -> SSAValue:
    state, number = b.struct(abi.State, b.pointer_parameter(int64)), b.parameter()
    tensor, description = b.struct(abi.Tensor, b.pointer_parameter(int64)), b.description()
    require_state(b, state)
    b.fail_if(tensor.start.address.eq(0), Status.BAD_ARGUMENT, "the place for the tensor is NULL")
    count = description["state_count"]
    b.fail_if(
        (number < 0) | (number >= count), Status.BAD_ARGUMENT, "there is no tensor {} in a state of {}", number, count
    )
    port, layout = b.struct(abi.Port, description["states"], number, abi.PORT_WORDS), layout_of(b, number)
    tensor["data"], tensor["bytes"] = data_of(state, layout).address, layout["bytes"]
    tensor["dtype"], tensor["rank"] = port["dtype"], port["rank"]
    b.store(tensor.end, b.load(port.end, abi.MAX_RANK))
    return b.status(Status.OK)


@Function
def free_state(b: LibraryBuilder) -> SSAValue:
    state, descriptor = b.struct(abi.State, b.pointer_parameter(int64)), b.descriptor()
    with b.when(state.start.address.ne(0)), b.when(state["tag"].eq(~descriptor["tag"])):
        models.release(b, state.pointer("model"))
        b.services.unmap_memory(b, state.start.address, descriptor["state_bytes"])
    return b.value(0)


@Function
def lock(b: LibraryBuilder) -> SSAValue:
    """Wait for the call that has the state. If that is in the parent of this process, it will never end."""
    state, takes_over = b.struct(abi.State, b.pointer_parameter(int64)), b.parameter().ne(0)
    word, process, expected, holder = state.address("lock"), b.services.process_id(b), b.variable(0), b.variable(0)

    def is_held() -> SSAValue:
        holder.value = b.compare_exchange(word, expected.value, process)
        return holder.value.ne(expected.value)

    with b.repeat_while(is_held):
        is_orphan = holder.value.ne(0) & holder.value.ne(process)
        message = "a call was writing this state when the process forked: reset it"
        b.fail_if(is_orphan & ~takes_over, Status.BAD_ARGUMENT, message)
        expected.value = b.select(is_orphan, holder.value, 0)
        with b.when(holder.value.eq(process)):
            b.machine.system.emit_wait(b, word.view(int32), process.to(int32))
    return b.status(Status.OK)


def unlock(b: LibraryBuilder, state: CStruct) -> None:
    b.exchange(state.address("lock"), 0)
    b.machine.system.emit_wake(b, state.address("lock").view(int32), b.value(ALL_THREADS))
