"""Compiles LLVM IR to machine code: each function once, and on a thread pool."""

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

from firesteel import cache
from firesteel.errors import CompilerError, absent_caller
from firesteel.llvm.function import Module
from firesteel.llvm.linker import ObjectFile, link
from firesteel.llvm.machine import Machine
from firesteel.platform import THREAD_BYTES, Image, current_platform, has_room, require_room
from firesteel.process.shield import run_in_thread
from firesteel.report.counters import count, timed
from firesteel.support import interrupts
from firesteel.support.tested import Shortcut, is_tested

MOST_THREADS = 8
BATCH_CHARACTERS = 12_000  # about 25 ms of LLVM's time, against the 2 ms that it takes to start on a module
MOST_REMEMBERED = 20_000  # functions, of about 2 KB each
# LLVM aborts when an allocation fails, so it is started only with bytes to spare: several times what it is seen to use.
LEAST_ROOM = 32 << 20
ROOM_PER_CHARACTER = 400  # of the text that a thread compiles
PARSED_PER_CHARACTER = 100  # of each text that waits for a thread
ROOM_PER_THREAD = THREAD_BYTES + (128 << 20)  # glibc maps this much to give a thread its own heap

_compiled: dict[Machine, dict[str, ObjectFile]] = {}


def machine_code(module: Module) -> Image:
    """Give the image of a module's exports, from the disk cache if they have been compiled together before."""
    machine, exports = module.machine, sorted(module.exports.items())
    key = f"{llvm.llvm_version_info} {machine.triple} {machine.cpu} {machine.feature_string} {exports}"
    image = cache.get("kernels", key, label="machine code")
    if isinstance(image, Image):
        count("kernels_from_cache")
        return image
    image = link(_object_files(module), module.exports, machine.system.support_routines)
    cache.put("kernels", key, image, label="machine code")
    return image


def _object_files(module: Module) -> dict[str, ObjectFile]:
    """Give each function's object file. Programs share many: forward and backward, or two shapes of one model."""
    names = module.functions()
    known = _compiled.setdefault(module.machine, {})
    files = {name: file for name in names if (file := known.get(name)) is not None}
    batches = _batches(module, [name for name in names if name not in files])
    count("functions_compiled", sum(map(len, batches)))
    with timed("llvm"):
        texts = [module.text(batch) for batch in batches]
        threads = 1 if absent_caller.get() else torch.get_num_threads()  # the background leaves the cores to callers
        compile_all = functools.partial(_compile, texts, module.machine, threads)
        # On this thread, an interrupt could make llvmlite free an object twice, or in the wrong order.
        for batch, elf in zip(batches, run_in_thread(compile_all) if texts else []):
            files.update(dict.fromkeys(batch, ObjectFile(elf)))
    if len(known) > MOST_REMEMBERED:
        known.clear()
    known.update(files)
    return files


def _batches(module: Module, names: Sequence[str]) -> list[list[str]]:
    """Group functions for LLVM. The longest come first, so that the threads end together."""
    batches: list[list[str]] = []
    room = 0
    for size, name in sorted(((len(module.definitions[name].text), name) for name in names), reverse=True):
        if room <= 0:
            batches.append([])
            room = BATCH_CHARACTERS
        batches[-1].append(name)
        room -= size
    return batches


def _compile(texts: Sequence[str], machine: Machine, threads: int, stop: threading.Event) -> list[bytes]:
    room = LEAST_ROOM + ROOM_PER_CHARACTER * max(map(len, texts))
    threads = min(threads, current_platform().cores(), len(texts), MOST_THREADS)
    room_for_all = threads * (room + ROOM_PER_THREAD) + PARSED_PER_CHARACTER * sum(map(len, texts))
    if threads > 1 and is_tested(Shortcut.PARALLEL_LLVM) and has_room(room_for_all):
        with interrupts.suppress(_NoThreadError):
            return _compile_on_threads(texts, machine, threads, stop)
    objects = []
    for text in texts:
        if stop.is_set():
            break
        require_room(room, "LLVM")
        with _borrowed_target(machine) as target:
            objects.append(bytes(target.emit_object(_parsed(text, machine))))
    return objects


class _NoThreadError(Exception):
    """The system refuses to start a thread."""


def _compile_on_threads(texts: Sequence[str], machine: Machine, threads: int, stop: threading.Event) -> list[bytes]:
    pool = ThreadPoolExecutor(threads, "firesteel-llvm")

    def start(module: llvm.ModuleRef) -> Future[bytes]:
        try:
            return pool.submit(_emit_unlocked, module, machine)
        except interrupts.synchronous(RuntimeError) as error:
            raise _NoThreadError from error

    try:
        jobs = [start(_parsed(text, machine)) for text in texts if not stop.is_set()]
        return [job.result() for job in jobs if not stop.is_set()]
    finally:
        pool.shutdown(cancel_futures=True)


def _parsed(text: str, machine: Machine) -> llvm.ModuleRef:
    """Parse, and run SROA and ADCE. The IR builder has already done CSE and LICM."""
    with _borrowed_target(machine) as target:
        header = f'target datalayout = "{target.target_data}"\ntarget triple = "{machine.triple}"\n'
        parsed = llvm.parse_assembly(header + text, context := llvm.create_context())
        interrupts.when_freed(parsed, id, context)  # held from outside, or the cycle collector might free it first
        parsed.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.run(parsed, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return parsed


def _emit_unlocked(module: llvm.ModuleRef, machine: Machine) -> bytes:
    """Emit an object without llvmlite's global lock, which threads that share no context or target do not need."""
    with _borrowed_target(machine) as target, ffi.OutputString() as error:
        if not (buffer := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(target, module, True, error)):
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
        kind = llvm.Target.from_triple(machine.triple)
        target = kind.create_target_machine(machine.cpu, machine.feature_string, opt=2, reloc="pic", codemodel="small")
    yield target
    idle.put(target)


@functools.cache
def _idle_targets(machine: Machine) -> queue.SimpleQueue[llvm.TargetMachine]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return queue.SimpleQueue()
