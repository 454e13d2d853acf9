"""LLVM's text to machine code, at the least cost: each function once, and on all of torch's threads."""

from __future__ import annotations

import ctypes
import functools
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch
from llvmlite import binding as llvm
from llvmlite.binding import ffi

from firesteel.errors import CompilerError
from firesteel.report.counters import count, timed
from firesteel.runtime import cache
from firesteel.runtime.loader import Image
from firesteel.targets.cpu.function import Module
from firesteel.targets.cpu.link import ObjectFile, link
from firesteel.targets.cpu.machine import Machine

MOST_THREADS = 8
BATCH_CHARACTERS = 12_000  # about 25 ms of LLVM's time, against the 2 ms that it takes to start on a module
MOST_REMEMBERED = 20_000  # functions, of about 2 KB each

_compiled: dict[Machine, dict[str, ObjectFile]] = {}
_lock = threading.Lock()


def machine_code(module: Module) -> Image:
    """The image of a module's exports, from the disk cache if they have been compiled together before."""
    machine = module.machine
    key = f"{llvm.llvm_version_info} {machine.name} {machine.cpu} {sorted(module.exports.items())}"
    image = cache.get("kernels", key, label="machine code")
    if isinstance(image, Image):
        count("kernels_from_cache")
        return image
    image = link(_object_files(module), module.exports)
    cache.put("kernels", key, image, label="machine code")
    return image


def assembly(module: Module) -> str:
    with _borrowed_target(module.machine) as target:
        return str(target.emit_assembly(_parsed(str(module), module.machine)))


def forget_object_code() -> None:
    with _lock:
        _compiled.clear()


def _object_files(module: Module) -> dict[str, ObjectFile]:
    """The file that holds each function. Programs share many: forward and backward, or two shapes of one model."""
    names = module.functions()
    with _lock:
        known = _compiled.setdefault(module.machine, {})
        files = {name: known[name] for name in names if name in known}
    batches = _batches(module, [name for name in names if name not in files])
    count("functions_compiled", sum(map(len, batches)))
    with timed("llvm"):
        for batch, elf in zip(batches, _compile_all([module.text(batch) for batch in batches], module.machine)):
            files.update(dict.fromkeys(batch, ObjectFile(elf)))
    with _lock:
        if len(known) > MOST_REMEMBERED:
            known.clear()
        known.update(files)
    return files


def _batches(module: Module, names: Sequence[str]) -> list[list[str]]:
    """The longest functions come first, so that the threads end together."""
    batches: list[list[str]] = []
    room = 0
    for size, name in sorted(((len(module.definitions[name].text), name) for name in names), reverse=True):
        if room <= 0:
            batches.append([])
            room = BATCH_CHARACTERS
        batches[-1].append(name)
        room -= size
    return batches


def _compile_all(texts: Sequence[str], machine: Machine) -> list[bytes]:
    threads = min(torch.get_num_threads(), len(texts), MOST_THREADS)
    if threads <= 1:
        return [_emit(_parsed(text, machine), machine) for text in texts]
    pool = ThreadPoolExecutor(threads, "firesteel-llvm")
    try:
        jobs: list[Future[bytes]] = [pool.submit(_emit, _parsed(text, machine), machine) for text in texts]
        return [job.result() for job in jobs]
    finally:
        pool.shutdown(cancel_futures=True)


def _parsed(text: str, machine: Machine) -> llvm.ModuleRef:
    """Parse, and turn variables into registers. The builder has done what other passes would."""
    with _borrowed_target(machine) as target:
        header = f'target datalayout = "{target.target_data}"\ntarget triple = "{machine.triple}"\n'
        parsed = llvm.parse_assembly(header + text, llvm.create_context())
        parsed.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.run(parsed, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return parsed


def _emit(module: llvm.ModuleRef, machine: Machine) -> bytes:
    """llvmlite holds one lock over all its calls. LLVM needs none between threads that share no context or target."""
    with _borrowed_target(machine) as target:
        emit_unlocked = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
        if emit_unlocked is None:
            return bytes(target.emit_object(module))
        with ffi.OutputString() as error:
            buffer = emit_unlocked(target, module, True, error)
            if not buffer:
                raise CompilerError(f"LLVM made no machine code: {error}")
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@contextmanager
def _borrowed_target(machine: Machine) -> Iterator[llvm.TargetMachine]:
    idle = _idle_targets(machine)
    try:
        target = idle.get_nowait()
    except queue.Empty:
        features = [f"+{name}" for name in sorted(machine.features)]
        if machine.is_x86 and "avx512f" not in machine.features:
            features.append("-avx512f")  # the processor's name may promise what a hypervisor has switched off
        kind = llvm.Target.from_triple(machine.triple)
        target = kind.create_target_machine(machine.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small")
    yield target
    idle.put(target)


@functools.cache
def _idle_targets(machine: Machine) -> queue.SimpleQueue[llvm.TargetMachine]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return queue.SimpleQueue()
