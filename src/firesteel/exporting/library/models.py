"""The C API's functions that load and free a model."""

from __future__ import annotations

import functools
import operator

from torch import int64, uint8

from firesteel.exporting.library import abi, checksum, pool, processors, weights, workspaces
from firesteel.exporting.library.abi import Status
from firesteel.exporting.library.builder import Function, LibraryBuilder
from firesteel.exporting.library.containers.shared_library import WORD
from firesteel.exporting.library.services.interface import PATH_BYTES, MappedFile, call_int, call_word, text
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.platform.interface import HUGE_PAGE
from firesteel.targets.cpu.executor.c_entry import CStruct
from firesteel.targets.cpu.executor.team import MAX_THREADS

MOST_FORMAT_DIGITS = 9


def weight_addresses(model: CStruct) -> PointerValue:
    return model.end + workspaces.SLOTS


def require_model(b: LibraryBuilder, model: CStruct) -> None:
    b.fail_if(model.start.address.eq(0), Status.BAD_ARGUMENT, "the model is NULL")
    b.fail_if(model["tag"].ne(b.descriptor()["tag"]), Status.BAD_ARGUMENT, "the model is not one of this export")


def _model_bytes(b: LibraryBuilder) -> SSAValue:
    return (b.descriptor()["weight_count"] + (len(abi.Model._fields) + workspaces.SLOTS)) * WORD


@Function
def describe(b: LibraryBuilder) -> SSAValue:
    return b.descriptor()["description"]


@Function
def load(b: LibraryBuilder) -> SSAValue:
    folder, given, result = b.pointer_parameter(uint8), b.parameter(), b.pointer_parameter(int64)
    b.fail_if(result.address.eq(0), Status.BAD_ARGUMENT, "the place for the model is NULL")
    b.store(result, b.value(0))
    b.fail_if(folder.address.eq(0), Status.BAD_ARGUMENT, "the folder is NULL")
    defaults = b.table([0] * len(abi.Options._fields), int64)
    options = b.struct(abi.Options, b.select(given.eq(0), defaults.address, given))

    size = _model_bytes(b)
    address = b.services.map_memory(b, size)
    b.fail_if(address.eq(0), Status.OUT_OF_MEMORY, "out of memory: cannot map {} bytes for the model", size)
    model = b.struct(abi.Model, address)
    model["tag"], model["references"] = b.descriptor()["tag"], b.value(1)
    abandon = lambda: release(b, model.start)
    b.require(set_threads(b, model.start, options["threads"]), abandon)
    b.require(_choose_variant(b, model.start, options["instruction_set"]), abandon)
    b.require(_map_weights(b, model.start, folder, options["trust_weights"]), abandon)
    b.store(result, address)
    return b.status(Status.OK)


@Function
def set_threads(b: LibraryBuilder) -> SSAValue:
    model, wanted = b.struct(abi.Model, b.pointer_parameter(int64)), b.parameter()
    require_model(b, model)
    b.fail_if(wanted < 0, Status.BAD_ARGUMENT, "the count of threads is {}, and cannot be negative", wanted)
    threads = b.variable(wanted)
    with b.when(wanted.eq(0)):
        threads.value = b.services.processors(b)
    b.atomic_store(model.address("threads"), b.min(threads.value, MAX_THREADS))
    return b.status(Status.OK)


@Function
def instruction_set(b: LibraryBuilder) -> SSAValue:
    model = b.struct(abi.Model, b.pointer_parameter(int64))
    with b.when(model.start.address.ne(0)), b.when(model["tag"].eq(b.descriptor()["tag"])):
        b.leave(b.struct(abi.Variant, model["variant"])["name"])
    return text(b, "").address


@Function
def free(b: LibraryBuilder) -> SSAValue:
    model = b.struct(abi.Model, b.pointer_parameter(int64))
    with b.when(model.start.address.ne(0)), b.when(model["tag"].eq(b.descriptor()["tag"])):
        release(b, model.start)
    return b.value(0)


@Function
def release(b: LibraryBuilder) -> SSAValue:
    """Drop a reference to a model, which may be only partly loaded."""
    model = b.struct(abi.Model, b.pointer_parameter(int64))
    with b.when(b.atomic_add(model.address("references"), -1).eq(1)):
        with b.when(model["pool"].ne(0)):
            pool.free_pool(b, model.pointer("pool"))
        with b.when(model["weights"].ne(0)):
            b.services.unmap_file(b, model["weights"], b.descriptor()["file_bytes"])
        workspaces.free_all(b, model.end)
        b.services.unmap_memory(b, model.start.address, _model_bytes(b))
    return b.value(0)


@Function
def _choose_variant(b: LibraryBuilder) -> SSAValue:
    """Take the first that the processor can run, or the one that the caller names."""
    model, wanted = b.struct(abi.Model, b.pointer_parameter(int64)), b.at(b.parameter(), uint8)
    descriptor, words = b.descriptor(), processors.emit_words(b)
    with b.loop(0, descriptor["variant_count"]) as number:
        variant = b.struct(abi.Variant, descriptor["variants"], number)
        lacking = (b.load(variant.pointer("features") + at) & ~word for at, word in enumerate(words))
        runs = functools.reduce(operator.or_, lacking).eq(0)
        is_chosen = b.variable(runs)
        with b.when(wanted.address.ne(0)):
            is_chosen.value = call_int(b, "strcmp", wanted, variant.pointer("name", uint8)).eq(0)
        with b.when(is_chosen.value):
            b.fail_if(~runs, Status.UNSUPPORTED_PROCESSOR, "this processor cannot run {} code", wanted)
            model["variant"] = variant.start.address
            b.leave(b.status(Status.OK))
    names = descriptor.pointer("instruction_sets", uint8)
    b.fail_if(wanted.address.ne(0), Status.BAD_ARGUMENT, "the export has no code for '{}', only for: {}", wanted, names)
    b.explain("this processor is not supported: the export needs one of these instruction sets: {}", names)
    return b.status(Status.UNSUPPORTED_PROCESSOR)


@Function
def _map_weights(b: LibraryBuilder) -> SSAValue:
    model = b.struct(abi.Model, b.pointer_parameter(int64))
    folder, is_trusted = b.pointer_parameter(uint8), b.parameter().ne(0)
    descriptor, path = b.descriptor(), _path_in(b, folder, abi.WEIGHTS_FILE)
    file = b.services.map_file(b, path)
    with b.when(file.error.ne(0)):
        b.explain("cannot read {}: {}", path, b.services.error_text(b, file.error))
        lacks_memory = functools.reduce(operator.or_, map(file.error.eq, b.services.out_of_memory))
        b.leave(b.select(lacks_memory, b.status(Status.OUT_OF_MEMORY), b.status(Status.UNREADABLE_FILE)))

    def unmap() -> None:
        with b.when(file.address.ne(0)):
            b.services.unmap_file(b, file.address, file.size)

    with b.when(file.size >= HUGE_PAGE):  # a file that is not cached is then read in larger pieces too
        b.machine.system.emit_advise_huge_pages(b, file.address, file.size)
    b.require(_identify(b, path, *file), unmap)
    model["weights"] = file.address
    with b.loop(0, descriptor["weight_count"]) as number:
        b.store(weight_addresses(model) + number, file.address + b.load(descriptor.pointer("weight_offsets") + number))
    with b.when(~is_trusted):
        threads, words = model["threads"], b.at(file.address, int64)
        total = checksum.emit_of_file(b, pool.sized_pool(b, model, threads), threads, words, file.size // WORD)
        b.fail_if(total.ne(descriptor["checksum"]), Status.BAD_WEIGHTS, "{} is damaged: its checksum is wrong", path)
    return b.status(Status.OK)


def _path_in(b: LibraryBuilder, folder: PointerValue, name: str) -> PointerValue:
    length, path, tail = call_word(b, "strlen", folder), b.stack(uint8, PATH_BYTES), f"/{name}"
    b.fail_if(length.eq(0), Status.BAD_ARGUMENT, "the folder's path is empty")
    b.fail_if(length >= PATH_BYTES - len(tail), Status.BAD_ARGUMENT, "the folder's path is too long: {} bytes", length)
    call_word(b, "memcpy", path, folder, length)
    call_word(b, "memcpy", path + length, text(b, tail), len(tail) + 1)
    return path


@Function
def _identify(b: LibraryBuilder) -> SSAValue:
    """Check all that can be known of the file without reading its tensors."""
    path, file = b.pointer_parameter(uint8), MappedFile(b.parameter(), b.parameter(), b.parameter())
    descriptor, header = b.descriptor(), b.at(file.address, uint8) + WORD
    differs = lambda count: call_int(b, "memcmp", header, descriptor.pointer("signature", uint8), count).ne(0)
    whole = descriptor["file_bytes"]
    is_cut = "{} is damaged or cut short: it has {} bytes, and should have {}"
    b.fail_if(file.size < WORD + weights.SIGNATURE_BYTES, Status.BAD_WEIGHTS, is_cut, path, file.size, whole)

    at, number = b.variable(len(weights.BEFORE_FORMAT)), b.variable(0)
    digit = lambda: b.load(header + at.value) - ord("0")
    with b.repeat_while(lambda: (digit() < 10) & (at.value < len(weights.BEFORE_FORMAT) + MOST_FORMAT_DIGITS)):
        number.value, at.value = number.value * 10 + digit().to(int64), at.value + 1
    is_newer = ~differs(len(weights.BEFORE_FORMAT)) & (number.value > abi.FORMAT)
    message = "{} has format {}, which is newer than this library's format {}"
    b.fail_if(is_newer, Status.NEWER_FORMAT, message, path, number.value, abi.FORMAT)

    message = "{} is damaged, or is not the weights file of an export"
    b.fail_if(differs(weights.SIGNATURE_BYTES - weights.ID_CHARACTERS), Status.BAD_WEIGHTS, message, path)
    message = "{} holds the weights of another export than this library's, or its header is damaged"
    b.fail_if(differs(weights.SIGNATURE_BYTES), Status.BAD_WEIGHTS, message, path)
    b.fail_if(file.size.ne(whole), Status.BAD_WEIGHTS, is_cut, path, file.size, whole)
    return b.status(Status.OK)
