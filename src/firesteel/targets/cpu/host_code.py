"""The host code of the CPU: one native call for each run of kernels, and one block of memory for the whole call."""

from __future__ import annotations

from collections.abc import Sequence

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.runtime.cpu.operands import ANY, Expected
from firesteel.runtime.cpu.recycling import SMALLEST
from firesteel.targets.cpu.executor import launch_table
from firesteel.targets.cpu.executor.launch_table import Plan, Source
from firesteel.targets.cpu.executor.stops import Writes
from firesteel.targets.cpu.kernels import Emitted, Kernels, pointers_of
from firesteel.targets.cpu.profile_info import Notes
from firesteel.targets.host.writer import Host, NativeStep, may_fail
from firesteel.torch_api.native import DTYPE_CODES

THREADS = ix.Symbol("threads")
MEMORY, SCRATCH = (Source(launch_table.INT, f"{block}.address") for block in ("memory", "scratch"))
EXPOSED = (ir.Storage.INPUT, ir.Storage.RESULT)  # tensors that the host did not make


class CpuHost(Host):
    """`memory` holds the arena and then the kernels' scratch, unless the size of that is found out on the way."""

    def __init__(self, program: ir.Program, kernels: Kernels) -> None:
        super().__init__(program)
        self.plans: dict[str, Plan] = {}
        self.notes = Notes()
        self._kernels = kernels
        self._results = {buffer.name for buffer in analysis.buffers_in(program.outputs)}
        self._scratch: list[ix.Index] = []
        self._known_at_once = {THREADS.name, *(each.name for each in program.inputs if isinstance(each, ir.Scalar))}
        self._writes = Writes(program)
        self._steps = 0  # rows so far, which is what `progress` counts
        self._undoable_until: int | None = None  # the progress past which an input is written for good

    def write(self) -> str:
        return (
            "from firesteel.runtime.transactions.commit_point import *\n" * bool(self.program.written) + super().write()
        )

    def empty(self, buffer: ir.Buffer) -> str:
        allocate = self.writer.define(f"allocator({buffer.dtype})", str(buffer.dtype).replace("torch", "empty"))
        if buffer.name in self._results and not ix.at_most(buffer.dense_bytes, SMALLEST - 1):
            recycler = f"Recycler({allocate}, {buffer.dtype.itemsize}).empty  # for {buffer.name}"
            allocate = self.writer.define(recycler, f"empty_{buffer.name}")
        return f"{allocate}({self.writer.arguments((buffer.sizes, buffer.strides))})"

    def enclose(self, lines: list[str]) -> list[str]:
        if self.program.written:
            lines = ["progress = Progress()", *lines]
        if any(MEMORY in each.sources for each in self.plans.values()):
            size = self.program.arena_bytes + _largest(self._scratch)
            lines = [f"memory = take({size})", *lines, "give_back(memory)"]
        if any(each.wants_team for each in self.plans.values()):
            lines = [f"{THREADS} = {self.writer.define('torch.get_num_threads', 'get_num_threads')}()", *lines]
        return lines

    def recovery(self) -> list[str]:
        if self._undoable_until is None:
            return super().recovery()
        stop = f"stop_past_undoing({self.writer.arguments(self.program.written)})"
        return [f"if progress.value > {self._undoable_until}:", f"    {stop}", *super().recovery()]

    def call(self, call: ir.Call) -> None:
        super().call(call)
        if self._writes.is_final(call):
            self._count(call)
            self.lines.append("progress.value += 1")

    def run(self, steps: Sequence[NativeStep]) -> None:
        steps = _checked_before_writes(steps)
        reached = [(step, self._count(step)) for step in steps]
        name, own_scratch = self._plan("kernels", steps)
        if undoing := [(step.undo, at) for step, at in reversed(reached) if isinstance(step, ir.Launch) and step.undo]:
            undo, scratch = self._plan("undo", *zip(*undoing))
            assert scratch == 0, "an undo only copies"
            self.log_undo(undo, self.plans[undo].arguments())
        call, can_fail = f"{name}({', '.join(self.plans[name].arguments())})", any(map(may_fail, steps))
        lines = [f"failed = {call}" if can_fail else call]
        self.lines += lines if own_scratch == 0 else [f"scratch = take({own_scratch})", *lines, "give_back(scratch)"]
        if can_fail:
            self.lines += ["if failed:", "    raise KernelError()"]

    def _count(self, step: ir.ProgramStep) -> int:
        """Give the call's progress once `step` has run."""
        if self._undoable_until is None and self._writes.is_final(step):
            self._undoable_until = self._steps
        self._steps += 1
        return self._steps

    def _plan(self, kind: str, steps: Sequence[NativeStep], undoes: Sequence[int] = ()) -> tuple[str, ix.Index]:
        """Give the name of a new native function, and the bytes of scratch that it needs apart from `memory`."""
        emitted = [None if isinstance(step, ir.Commit) else self._kernels.emit(step) for step in steps]
        kernels = [each for each in emitted if each is not None]
        work = launch_table.shareable([each.work for each in kernels])
        # Each thread has the same private bytes in every step, which so stay in its own cache.
        private = _largest([each.private_bytes for each in kernels])
        all_private = private * (THREADS if launch_table.wants_team(work) else 1)
        scratch = all_private + _largest([each.shared_bytes for each in kernels])
        start: launch_table.Word = [(SCRATCH, 1)]
        if all(symbol.name in self._known_at_once for symbol in ix.symbols_of(scratch)):
            self._scratch.append(scratch)
            start, scratch = [(MEMORY, 1), *launch_table.word_of(self.program.arena_bytes)], 0
        shared_start, private_stride = [*start, *launch_table.word_of(all_private)], launch_table.word_of(private)

        name, rows = f"{kind}_{len(self.plans)}", []
        for step, kernel, undone in zip(steps, emitted, undoes or [0] * len(steps)):
            self.notes.add(name, step, None if kind == "undo" else kernel)
            if kernel is None or isinstance(step, ir.Commit):
                rows.append(launch_table.Step(None, [[]]))
                continue
            words = [launch_table.word_of(kernel.work), shared_start if kernel.shared_bytes != 0 else []]
            words += [start, private_stride] if kernel.private_bytes != 0 else [[], []]
            may_pause = not undone and self._writes.may_stop_before(step)
            rows.append(
                launch_table.Step(kernel.name, words + self._arguments(step, kernel), step.stacks, may_pause, undone)
            )
        buffers = {
            each.buffer.name: each.buffer
            for step in steps
            if not isinstance(step, ir.Commit)
            for each in pointers_of(step)
        }
        expected = {
            Source(launch_table.TENSOR, at): _expected(each) for at, each in buffers.items() if each.storage in EXPOSED
        }
        self.plans[name] = Plan(rows, work, expected, has_progress=bool(self.program.written))
        return name, scratch

    def _arguments(self, step: ir.Launch | ir.Contract, kernel: Emitted) -> list[launch_table.Word]:
        pointers, words = pointers_of(step), list[launch_table.Word]()
        for argument in kernel.arguments:
            if isinstance(argument, ir.Scalar):
                words.append(
                    [(Source(launch_table.FLOAT if argument.type is float else launch_table.INT, argument.name), 1)]
                )
                continue
            buffer, offset = pointers[argument]
            base, offset = Source(launch_table.TENSOR, buffer.name), offset * buffer.dtype.itemsize
            if buffer.storage is ir.Storage.ARENA:  # one with no place there is in the kernel's own scratch
                base, offset = MEMORY, offset + self.program.offsets.get(buffer.name, 0)
            words.append([(base, 1), *launch_table.word_of(offset)])
        return words


def _checked_before_writes(steps: Sequence[NativeStep]) -> list[NativeStep]:
    """After a failed check an index is wrong, and even a write that is undone could hit another thread's elements."""
    checked, is_unchecked = list[NativeStep](), False
    for step in steps:
        if is_unchecked and isinstance(step, ir.Launch) and step.undo:
            checked.append(ir.Commit())
            is_unchecked = False
        checked.append(step)
        is_unchecked |= may_fail(step)
    return checked


def _expected(buffer: ir.Buffer) -> list[launch_table.Word]:
    """A stride counts only where the size is sure to exceed 1."""
    sizes, strides = buffer.sizes, buffer.strides
    assert strides is not None
    span = ix.dot([size - 1 for size in sizes], strides, 1)
    expected = Expected(ix.product(sizes), span, buffer.dtype.itemsize, DTYPE_CODES.get(buffer.dtype, ANY), len(sizes))
    fixed = [stride if type(stride) is int and ix.at_most(2, size) else ANY for size, stride in zip(sizes, strides)]
    return [launch_table.word_of(each) for each in (*expected, *fixed)]


def _largest(sizes: Sequence[ix.Index]) -> ix.Index:
    largest: ix.Index = 0
    for size in dict.fromkeys(sizes):
        largest = ix.maximum(largest, size)
    return largest
