"""Compiles a loop program to an artifact: native kernels, and the Python that calls them.

The host program makes one call of the executor for each run of kernels, and takes one workspace for all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from firesteel.llvm import machine
from firesteel.llvm.codegen import machine_code
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.options import Options
from firesteel.platform import current_platform
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.cpu import timing
from firesteel.runtime.cpu.binding import ANY, Expected, NativeCode
from firesteel.runtime.ops.functional import update
from firesteel.support.trees import leaves
from firesteel.targets import host
from firesteel.targets.cpu.executor import launch_table
from firesteel.targets.cpu.executor.cpython_entry import cpython_binding
from firesteel.targets.cpu.executor.launch_table import LaunchTable, Slot, TableStep, Word, word_of
from firesteel.targets.cpu.gemm.autotune import tune
from firesteel.targets.cpu.gemm.prepack import pack_constants
from firesteel.targets.cpu.kernel_set import KernelSet, pointers_of
from firesteel.targets.host import HostStatement, NativeStep, build_host_program, may_fail, scalars_defined_by
from firesteel.targets.host.to_python import comment, to_python
from firesteel.torch_api.native import DTYPE_CODES
from firesteel.torch_api.operators import Operator, written_parameters

MEMORY = host.Workspace("memory")  # the arena, and after it the kernels' scratch
SCRATCH = host.Workspace("scratch")  # the scratch of one run, if its size is found out on the way
EXPOSED = (ir.Storage.INPUT, ir.Storage.RESULT)  # tensors that the host did not make, and that others may reach


def compile_program(program: ir.Program, options: Options, target: machine.Machine | None = None) -> Artifact:
    target = target or machine.current()
    if options.mode.startswith("max-autotune"):
        program = tune(program, target, lambda each: compile_program(each, replace(options, mode="default"), target))
    program = pack_constants(program, target)
    kernels = KernelSet(target, options)
    with timed("codegen"):
        launches = CpuLaunches(program, kernels)
        artifact = to_python(build_host_program(program, launches), program.constants, has_native_allocator=True)
    log("output_code", lambda: artifact.source + "".join(_listing(*each) for each in launches.tables.items()))
    log("kernel_code", lambda: str(kernels.module))
    count("kernels", len(kernels.names))
    kernels.module.include(cpython_binding(target, current_platform()))
    image = machine_code(kernels.module)
    runs = {entry: table.encode(image.exports) for entry, table in launches.tables.items()}
    profile_info = timing.encode({entry: table.profile_info() for entry, table in launches.tables.items()})
    return replace(artifact, native=NativeCode(image, runs, profile_info))


def _listing(entry: str, table: LaunchTable) -> str:
    """List a table's steps as a comment. The `kernel_code` log has the functions of these names."""
    steps = (s.kernel.name + comment(s.stacks) if s.kernel else "stop if a check has failed" for s in table.steps)
    return f"\n# {entry} runs:\n" + "".join(f"#     {step}\n" for step in steps)


class CpuLaunches:
    """Implements `Launches`. It has `kernels` emit each step, and collects `tables`."""

    def __init__(self, program: ir.Program, kernels: KernelSet) -> None:
        self.tables: dict[str, LaunchTable] = {}
        self._program, self._kernels = program, kernels
        self._scratch_sizes: list[ix.Index] = []  # of the runs whose scratch is in MEMORY
        self._input_scalars = {host.THREADS.name, *(each.name for each in leaves(program.inputs, ir.Scalar))}
        self._defined_scalars = set(self._input_scalars)
        self._final, self._uninterruptible = _final_writes(program.steps)
        self._progress = 0
        self._undoable_until: int | None = None

    def launch(self, steps: Sequence[NativeStep]) -> list[HostStatement]:
        steps = _checked_before_writes(steps)
        progress = [self._count(step) for step in steps]
        entry, own_scratch = self._add_table("kernels", [(step, 0) for step in steps])
        statements: list[HostStatement] = []
        undos = [(step.undo, at) for step, at in zip(steps, progress) if isinstance(step, ir.Launch) and step.undo]
        if undos:
            undo_entry, undo_scratch = self._add_table("undo", undos[::-1])
            assert undo_scratch == 0, "an undo only copies"
            statements.append(host.LogUndo(host.RunKernels(undo_entry, self.tables[undo_entry].arguments())))
        run = host.RunKernels(entry, self.tables[entry].arguments(), reports_failure=any(map(may_fail, steps)))
        return [*statements, run if own_scratch == 0 else host.WithWorkspace(SCRATCH, own_scratch, [run])]

    def call(self, call: ir.Call) -> list[HostStatement]:
        self._defined_scalars.update(scalars_defined_by(call))
        if id(call) not in self._final:
            return [call]
        self._count(call)
        return [call, host.CountStep()]

    def enclose(self, body: list[HostStatement]) -> list[HostStatement]:
        written = self._program.written
        body = [host.Transaction(body, written, counts_progress=bool(written), undoable_until=self._undoable_until)]
        if any(MEMORY in table.slots for table in self.tables.values()):
            body = [host.WithWorkspace(MEMORY, self._program.arena_bytes + _largest(self._scratch_sizes), body)]
        if any(table.wants_team for table in self.tables.values()):
            body = [host.ReadThreadCount(), *body]
        return body

    def _count(self, step: ir.ProgramStep) -> int:
        """Give the transaction's progress once `step` has run."""
        if self._undoable_until is None and id(step) in self._final:
            self._undoable_until = self._progress
        self._progress += 1
        return self._progress

    def _add_table(self, kind: str, steps: Sequence[tuple[NativeStep, int]]) -> tuple[str, ix.Index]:
        """Each step comes with the progress that it undoes, or 0. Give the entry's name, and its bytes of SCRATCH."""
        kernels = [None if isinstance(step, ir.Commit) else self._kernels.emit(step) for step, _ in steps]
        emitted = [kernel for kernel in kernels if kernel is not None]
        work = launch_table.shareable(kernel.work for kernel in emitted)

        # Each thread has the same private bytes in every step, which therefore stay in its own cache.
        private = _largest(kernel.private_bytes for kernel in emitted)
        all_private = private * (host.THREADS if launch_table.wants_team(work) else 1)
        scratch = all_private + _largest(kernel.shared_bytes for kernel in emitted)
        private_start: Word = [(SCRATCH, 1)]
        if all(symbol.name in self._input_scalars for symbol in ix.symbols_of(scratch)):
            self._scratch_sizes.append(scratch)
            private_start = [(MEMORY, 1), *word_of(self._program.arena_bytes)]
            scratch = 0
        shared_start = [*private_start, *word_of(all_private)]

        rows: list[TableStep] = []
        exposed: set[ir.Buffer] = set()
        for (step, undoes), kernel in zip(steps, kernels):
            if kernel is None or isinstance(step, ir.Commit):
                rows.append(TableStep(None))
                continue
            pointers = pointers_of(step)
            words = [word_of(kernel.work), shared_start if kernel.shared_bytes != 0 else []]
            words += [private_start, word_of(private)] if kernel.private_bytes != 0 else [[], []]
            words += [self._argument(each, pointers) for each in kernel.arguments]
            may_pause = not undoes and id(step) not in self._uninterruptible
            rows.append(TableStep(kernel.info, words, step.stacks, may_pause, undoes))
            exposed.update(pointer.buffer for pointer in pointers if pointer.buffer.storage in EXPOSED)

        profiled = {symbol.name for kernel in emitted for symbol in kernel.info_symbols}
        extra: list[Slot] = [ir.Scalar(name, int) for name in sorted(profiled & self._defined_scalars)]
        if self._program.written:
            extra.append(host.ProgressAddress())
        expected = {buffer: _expected(buffer) for buffer in sorted(exposed, key=lambda buffer: buffer.name)}
        entry = f"{kind}_{len(self.tables)}"
        self.tables[entry] = LaunchTable(rows, work, expected, extra)
        return entry, scratch

    def _argument(self, argument: int | ir.Scalar, pointers: Sequence[ir.Pointer]) -> Word:
        if isinstance(argument, ir.Scalar):  # a bool travels as an integer
            return [(ir.Scalar(argument.name, float if argument.type is float else int), 1)]
        buffer, elements = pointers[argument]
        offset = elements * buffer.dtype.itemsize
        if buffer.storage is not ir.Storage.ARENA:
            return [(buffer, 1), *word_of(offset)]
        # A buffer with no place in the arena is in the kernel's own scratch.
        return [(MEMORY, 1), *word_of(offset + self._program.offsets.get(buffer.name, 0))]


def _final_writes(steps: Sequence[ir.ProgramStep]) -> tuple[set[int], set[int]]:
    """Give the ids of the steps that write inputs with no undo, and of those before which a call must not stop.

    An interrupt must leave inputs as eager could have. So it comes between such writes only if they keep eager's order.
    """
    commits = ((at, step) for at, step in enumerate(steps) if isinstance(step, ir.Commit))
    start, commit = next(commits, (len(steps), ir.Commit()))
    final = [at for at in range(start, len(steps)) if _writes_an_input(steps[at])]
    uninterruptible = steps[final[0] + 1 : final[-1] + 1] if final and not commit.keeps_order else ()
    return {id(steps[at]) for at in final}, set(map(id, uninterruptible))


def _writes_an_input(step: ir.ProgramStep) -> bool:
    if isinstance(step, ir.Call):
        return step.target is update or (isinstance(step.target, Operator) and bool(written_parameters(step.target)))
    return any(buffer.storage is ir.Storage.INPUT for buffer in analysis.writes(step))


def _checked_before_writes(steps: Sequence[NativeStep]) -> list[NativeStep]:
    """Test the flag before each undoable write: with a wrong index, it could hit another thread's elements."""
    checked: list[NativeStep] = []
    is_unchecked = False
    for step in steps:
        if is_unchecked and isinstance(step, ir.Launch) and step.undo:
            checked.append(ir.Commit())
            is_unchecked = False
        checked.append(step)
        is_unchecked |= may_fail(step)
    return checked


def _expected(buffer: ir.Buffer) -> list[Word]:
    """Give a tensor's `Expected` row. A stride counts only where the size is sure to exceed 1."""
    sizes, strides = buffer.sizes, buffer.strides
    assert strides is not None
    span = ix.dot([size - 1 for size in sizes], strides, 1)
    expected = Expected(ix.product(sizes), span, buffer.dtype.itemsize, DTYPE_CODES.get(buffer.dtype, ANY), len(sizes))
    fixed = [stride if type(stride) is int and ix.at_most(2, size) else ANY for size, stride in zip(sizes, strides)]
    return [word_of(each) for each in (*expected, *fixed)]


def _largest(sizes: Iterable[ix.Index]) -> ix.Index:
    return functools.reduce(ix.maximum, dict.fromkeys([0, *sizes]))
