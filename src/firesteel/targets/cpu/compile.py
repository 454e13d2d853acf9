"""Compiles a loop program to an artifact: native kernels, and the Python that calls them.

The host program makes one call of the executor for each run of kernels, and takes one workspace for all of them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from firesteel.llvm import machine
from firesteel.llvm.codegen import machine_code
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import may_fail, scalars_defined_by
from firesteel.options import Options
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.cpu import abi, timing
from firesteel.runtime.cpu.binding import ANY, Expected, NativeCode
from firesteel.runtime.ops.functional import update
from firesteel.support.trees import leaves
from firesteel.targets import host
from firesteel.targets.cpu.append_fusion import fuse_appends
from firesteel.targets.cpu.executor import launch_table, thread_pools
from firesteel.targets.cpu.executor.assembler import Assembler
from firesteel.targets.cpu.executor.cpython_entry import cpython_binding
from firesteel.targets.cpu.executor.launch_table import LaunchTable, Slot, TableStep, Term, Word, word_of
from firesteel.targets.cpu.gemm.autotune import tune
from firesteel.targets.cpu.gemm.loop_packing import pack_ahead_of_loops
from firesteel.targets.cpu.gemm.prepack import pack_constants
from firesteel.targets.cpu.kernel_set import EmittedKernel, KernelSet, is_kernel, pointers_of, strips_of
from firesteel.targets.cpu.overlap import find_overlaps
from firesteel.targets.cpu.row_parts import schedule_loops
from firesteel.targets.cpu.sampling.samplers import attach_samplers
from firesteel.targets.host import HostStatement, NativeStep, build_host_program
from firesteel.targets.host.to_python import comment, to_python
from firesteel.torch_api.native import DTYPE_CODES
from firesteel.torch_api.operators import Operator, written_parameters

MEMORY = host.Workspace("memory")  # the arena, and after it the kernels' scratch
SCRATCH = host.Workspace("scratch")  # the scratch of one run, if its size is found out on the way
EXPOSED = (ir.Storage.INPUT, ir.Storage.RESULT)  # tensors that the host did not make, and that others may reach


def specialize(program: ir.Program, options: Options, target: machine.Machine) -> ir.Program:
    """Make the rewrites that follow from the processor: schedule loops, choose blockings, and pack operands."""
    has_regions = any(isinstance(step, ir.Region) for step in program.steps)
    program = schedule_loops(program, target) if has_regions else program
    if options.mode.startswith("max-autotune"):
        program = tune(program, target, lambda each: compile_program(each, replace(options, mode="default"), target))
    program = fuse_appends(pack_constants(program, target), target)
    return pack_ahead_of_loops(program, target) if has_regions else program


def compile_program(program: ir.Program, options: Options, target: machine.Machine | None = None) -> Artifact:
    target = target or machine.current()
    program = specialize(program, options, target)
    kernels = KernelSet(target, options)
    with timed("codegen"):
        program = attach_samplers(program, kernels.module)
        launches = CpuLaunches(program, kernels)
        artifact = to_python(build_host_program(program, launches), program.constants, has_native_allocator=True)
    log("output_code", lambda: artifact.source + "".join(listing(*each) for each in launches.tables.items()))
    log("kernel_code", lambda: str(kernels.module))
    count("kernels", len(kernels.names))
    if not kernels.names and (calls := [step for step in program.steps if isinstance(step, ir.Call)]):
        log("perf_hints", lambda: f"A graph gains nothing, since ATen does all of its work.{comment(calls[0].stacks)}")
    kernels.module.include(cpython_binding(target, thread_pools.torch_pool()))
    image = machine_code(kernels.module)
    runs = {entry: table.encode(image.exports) for entry, table in launches.tables.items()}
    profile_info = timing.encode({entry: table.profile_info() for entry, table in launches.tables.items()})
    return replace(artifact, native=NativeCode(image, runs, profile_info))


def listing(entry: str, table: LaunchTable) -> str:
    """List a table's steps as a comment. The `kernel_code` log has the functions of these names."""

    def line(step: TableStep) -> str:
        if isinstance(step.operation, timing.KernelInfo):
            return step.operation.name + comment(step.stacks)
        return step.operation.name.lower() + f" to {step.target}" * (step.operation is abi.Instruction.JUMP)

    return f"\n# {entry} runs:\n" + "".join(f"#  {at:3}  {line(step)}\n" for at, step in enumerate(table.steps))


class CpuLaunches:
    """Implements `Launches`. It has `kernels` emit each step, and collects `tables`."""

    def __init__(self, program: ir.Program, kernels: KernelSet) -> None:
        self.tables: dict[str, LaunchTable] = {}
        self._program, self._kernels = program, kernels
        self._scratch_sizes: list[ix.Index] = []  # of the runs whose scratch is in MEMORY
        self._input_scalars = {host.THREADS.name, *(each.name for each in leaves(program.inputs, ir.Scalar))}
        self._defined_scalars = set(self._input_scalars)
        self._final, self._uninterruptible = _final_writes(program.steps)
        self._counts_progress = bool(program.written)
        self._progress = 0
        self._undoable_until: int | None = None

    def is_native(self, region: ir.Region) -> bool:
        """The host is needed for ATen, and for memory whose size changes from one iteration to the next."""
        steps = list(analysis.walk([region]))
        indices = {step.index.name for step in steps if isinstance(step, ir.Loop)}
        sizes = [size for buffer in analysis.writes(region) for size in buffer.sizes]
        for kernel in (self._kernels.emit(step) for step in steps if isinstance(step, ir.Launch | ir.Contract)):
            sizes += kernel.private_bytes, kernel.shared_bytes
        varies = any(symbol.name in indices for size in sizes for symbol in ix.symbols_of(size))
        return not (varies or analysis.calls_in([region]))

    def region(self, region: ir.Region, build: host.BuildBlock) -> list[HostStatement]:
        """Its runs are no progress of the transaction, since they write no input."""
        outside = self._counts_progress, set(self._defined_scalars)
        self._counts_progress = False
        self._defined_scalars.update([region.index.name] if isinstance(region, ir.Loop) else ())
        statement = host.control_flow(region, build)
        self._counts_progress, self._defined_scalars = outside
        return [statement]

    def launch(self, steps: Sequence[NativeStep]) -> list[HostStatement]:
        steps = _with_checks(steps)
        entry, own_scratch, lengths = self._add_table("kernels", [(step, 0) for step in steps])
        progress = [self._count(step, length * self._counts_progress) for step, length in zip(steps, lengths)]
        statements: list[HostStatement] = []
        undos = [(step.undo, at) for step, at in zip(steps, progress) if isinstance(step, ir.Launch) and step.undo]
        if undos:
            undo_entry, undo_scratch, _ = self._add_table("undo", undos[::-1])
            assert undo_scratch == 0, "an undo only copies"
            statements.append(host.LogUndo(host.RunKernels(undo_entry, self.tables[undo_entry].arguments())))
        run = host.RunKernels(entry, self.tables[entry].arguments(), reports_failure=any(map(may_fail, steps)))
        return [*statements, run if own_scratch == 0 else host.WithWorkspace(SCRATCH, own_scratch, [run])]

    def call(self, call: ir.Call) -> list[HostStatement]:
        self._defined_scalars.update(scalars_defined_by(call))
        if id(call) not in self._final:
            return [call]
        self._count(call, 1)
        return [call, host.CountStep()]

    def enclose(self, body: list[HostStatement]) -> list[HostStatement]:
        written = self._program.written
        body = [host.Transaction(body, written, counts_progress=bool(written), undoable_until=self._undoable_until)]
        if any(MEMORY in table.slots for table in self.tables.values()):
            body = [host.WithWorkspace(MEMORY, self._program.arena_bytes + largest(self._scratch_sizes), body)]
        if any(table.wants_team for table in self.tables.values()):
            body = [host.ReadThreadCount(), *body]
        return body

    def _count(self, step: ir.ProgramStep, length: int) -> int:
        """Give the transaction's progress once `step` has run, which takes `length` steps of a table."""
        if self._undoable_until is None and id(step) in self._final:
            self._undoable_until = self._progress
        self._progress += length
        return self._progress

    def _add_table(self, kind: str, steps: Sequence[tuple[NativeStep, int]]) -> tuple[str, ix.Index, list[int]]:
        """Each step comes with the progress that it undoes, or 0.

        Give the entry's name, its bytes of SCRATCH, and how many steps of the table each of these has become.
        """
        nested = analysis.walk(step for step, _ in steps)
        emitted = {id(step): self._kernels.emit(step) for step in nested if is_kernel(step)}
        builder = _TableBuilder(self._program, emitted, self._uninterruptible, self._kernels.module.machine)
        lengths = builder.add_all(steps)
        work = builder.assembler.work

        # Each thread has the same private bytes in every step, which therefore stay in its own cache.
        private = largest(kernel.private_bytes for kernel in emitted.values())
        all_private = private * (host.THREADS if launch_table.wants_team(work.shareable) else 1)
        scratch = all_private + largest(kernel.shared_bytes for kernel in emitted.values())
        private_start: Word = [(SCRATCH, 1)]
        if all(symbol.name in self._input_scalars for symbol in ix.symbols_of(scratch)):
            self._scratch_sizes.append(scratch)
            private_start = [(MEMORY, 1), *word_of(self._program.arena_bytes)]
            scratch = 0
        builder.shared_start += [*private_start, *word_of(all_private)]
        builder.private_start += private_start
        builder.private_stride += word_of(private)

        known = {symbol.name for kernel in emitted.values() for symbol in kernel.info_symbols} & self._defined_scalars
        extra: list[Slot] = [ir.Scalar(name, int) for name in sorted(known)]
        if self._counts_progress:
            extra.append(host.ProgressAddress())
        expected = {each: _expected(each.sizes, each.strides, each.dtype) for each in builder.exposed}
        entry = f"{kind}_{len(self.tables)}"
        self.tables[entry] = LaunchTable(builder.assembler.steps, work, expected, extra)
        return entry, scratch, lengths


class _TableBuilder:
    """Gives each step of a run its words. Those of the scratch are filled in last, when its size is known."""

    def __init__(
        self, program: ir.Program, emitted: Mapping[int, EmittedKernel], uninterruptible: set[int], on: machine.Machine
    ) -> None:
        self._program, self._emitted, self._uninterruptible = program, emitted, uninterruptible
        self._team = on.planned_threads
        self.assembler = Assembler()
        self.exposed: dict[ir.Buffer, None] = {}
        self.shared_start: list[Term] = []
        self.private_start: list[Term] = []
        self.private_stride: list[Term] = []

    def add_all(self, steps: Sequence[tuple[ir.ProgramStep, int]]) -> list[int]:
        """Each step comes with the progress that it undoes. Give the number of the table's steps that each takes."""
        start, team = len(self.assembler.steps), self._team
        lengths = [self._add(step, undoes) for step, undoes in steps]
        numbers = list(itertools.accumulate(lengths, initial=start))
        for first, shares in find_overlaps([step for step, _ in steps], self._emitted, self._program, team):
            if set(lengths[first : first + len(shares)]) == {1}:  # no instructions lie between them
                self.assembler.overlap(numbers[first], shares, team)
        return lengths

    def _add(self, step: ir.ProgramStep, undoes: int) -> int:
        assembler, start = self.assembler, len(self.assembler.steps)
        blocks = [functools.partial(self._add_block, block) for block in analysis.blocks(step)]
        match step:
            case ir.Launch() | ir.Contract():
                self._add_kernel(step, undoes)
            case ir.Loop(part=ix.Symbol()):
                kernel = self._emitted[id(step)]
                strip = functools.partial(self._add_kernel, step, 0)
                assembler.loop(*strips_of(step, kernel.turns), strip, kernel.serial_work)
            case ir.Loop(index, count):
                assembler.loop(index, count, blocks[0], self._serial_work(step))
            case ir.WhileLoop(predicate=predicate):
                assembler.while_loop(blocks[0], [(predicate, 1)], blocks[1], self._serial_work(step))
            case ir.Branch(ir.Scalar(name)):
                assembler.branch([(ir.Scalar(name, int), 1)], *blocks)
            case ir.Branch(predicate):
                assembler.branch(assembler.read([(predicate, 1)]), *blocks)
            case _:
                assembler.add(TableStep(abi.Instruction.CHECK))
        return len(assembler.steps) - start

    def _serial_work(self, loop: ir.Loop | ir.WhileLoop) -> ix.Index:
        launches = (step for block in analysis.blocks(loop) for step in block if isinstance(step, ir.Launch))
        return sum((self._emitted[id(step)].serial_work for step in launches), 0)

    def _add_block(self, steps: Sequence[ir.ProgramStep]) -> None:
        self.add_all([(step, 0) for step in steps])

    def _add_kernel(self, step: ir.Launch | ir.Contract | ir.Loop, undoes: int) -> None:
        kernel, pointers = self._emitted[id(step)], pointers_of(step)
        words = [self.assembler.word(kernel.work), [], self.shared_start if kernel.shared_bytes != 0 else []]
        words += [self.private_start, self.private_stride] if kernel.private_bytes != 0 else [[], []]
        words += [self._argument(each, pointers) for each in kernel.arguments]
        may_pause = not undoes and id(step) not in self._uninterruptible
        self.assembler.add(TableStep(kernel.info, words, step.stacks, may_pause, undoes), kernel.work)
        self.exposed.update((pointer.buffer, None) for pointer in pointers if pointer.buffer.storage in EXPOSED)

    def _argument(self, argument: int | ir.Scalar, pointers: Sequence[ir.Pointer]) -> Word:
        word = self.assembler.word
        if isinstance(argument, ir.Scalar):  # a bool travels as an integer
            return [(argument, 1)] if argument.type is float else word(ix.Symbol(argument.name))
        buffer, elements = pointers[argument]
        offset = elements * buffer.dtype.itemsize
        if buffer.storage is not ir.Storage.ARENA:
            return [(buffer, 1), *word(offset)]
        # A buffer with no place in the arena is in the kernel's own scratch.
        return [(MEMORY, 1), *word(offset + self._program.offsets.get(buffer.name, 0))]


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


def _with_checks(steps: Sequence[NativeStep]) -> list[NativeStep]:
    """Test the flag before each undoable write: with a wrong index, it could hit another thread's elements.

    Test it before a loop too, whose count may be as wrong, and far too large to wait for.
    """
    checked: list[NativeStep] = []
    is_unchecked = False
    for step in steps:
        if is_unchecked and (isinstance(step, ir.Loop) or (isinstance(step, ir.Launch) and step.undo)):
            checked.append(ir.Commit())
            is_unchecked = False
        checked.append(step)
        is_unchecked |= may_fail(step)
    return checked


@ix.memoized
def _expected(sizes: Sequence[ix.Index], strides: Sequence[ix.Index] | None, dtype: torch.dtype) -> list[Word]:
    """Give a tensor's `Expected` row. A stride counts only where the size is sure to exceed 1."""
    assert strides is not None
    span = ix.dot([size - 1 for size in sizes], strides, 1)
    expected = Expected(ix.product(sizes), span, dtype.itemsize, DTYPE_CODES.get(dtype, ANY), len(sizes))
    fixed = [stride if type(stride) is int and ix.at_most(2, size) else ANY for size, stride in zip(sizes, strides)]
    return [word_of(each) for each in (*expected, *fixed)]


def largest(sizes: Iterable[ix.Index]) -> ix.Index:
    return functools.reduce(ix.maximum, dict.fromkeys([0, *sizes]))
