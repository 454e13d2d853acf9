"""The host code of the CPU: one native call for each run of kernels, and one block of memory for the whole call."""

from __future__ import annotations

from collections.abc import Sequence

from firesteel.loops import index as ix
from firesteel.loops import ir, walk
from firesteel.loops.arena import bytes_of
from firesteel.runtime.recycling import SMALLEST
from firesteel.targets.cpu import plan
from firesteel.targets.cpu.kernels import Emitted, Kernels, pointers_of
from firesteel.targets.cpu.notes import Notes
from firesteel.targets.cpu.plan import Plan, Source
from firesteel.targets.host import Host, NativeStep, may_fail

THREADS = ix.Symbol("threads")
MEMORY, SCRATCH = (Source(plan.INT, f"{block}.address") for block in ("memory", "scratch"))


class CpuHost(Host):
    """`memory` holds the arena and then the kernels' scratch, unless the size of that is found out on the way."""

    def __init__(self, program: ir.Program, kernels: Kernels) -> None:
        super().__init__(program)
        self.plans: dict[str, Plan] = {}
        self.notes = Notes()
        self._kernels = kernels
        self._results = {buffer.name for buffer in walk.buffers_in(program.outputs)}
        self._scratch: list[ix.Index] = []
        self._known_at_once = {THREADS.name, *(each.name for each in program.inputs if isinstance(each, ir.Scalar))}

    def empty(self, buffer: ir.Buffer) -> str:
        allocate = self.spell.define(f"allocator({buffer.dtype})", str(buffer.dtype).replace("torch", "empty"))
        if buffer.name in self._results and not ix.at_most(bytes_of(buffer), SMALLEST - 1):
            recycler = f"Recycler({allocate}, {buffer.dtype.itemsize}).empty  # for {buffer.name}"
            allocate = self.spell.define(recycler, f"empty_{buffer.name}")
        return f"{allocate}({self.spell.arguments((buffer.sizes, buffer.strides))})"

    def enclose(self, lines: list[str]) -> list[str]:
        if any(MEMORY in each.sources for each in self.plans.values()):
            size = self.program.arena_bytes + _largest(self._scratch)
            lines = [f"memory = take({size})", *lines, "give_back(memory)"]
        if any(each.wants_team for each in self.plans.values()):
            lines = [f"{THREADS} = {self.spell.define('torch.get_num_threads', 'get_num_threads')}()", *lines]
        return lines

    def run(self, steps: Sequence[NativeStep]) -> None:
        name, own_scratch = self._plan("kernels", steps)
        call, can_fail = f"{name}({', '.join(self.plans[name].arguments())})", any(map(may_fail, steps))
        lines = [f"failed = {call}" if can_fail else call]
        self.lines += lines if own_scratch == 0 else [f"scratch = take({own_scratch})", *lines, "give_back(scratch)"]
        if undoing := [step.undo for step in reversed(steps) if isinstance(step, ir.Launch) and step.undo]:
            name, own_scratch = self._plan("undo", undoing)
            assert own_scratch == 0, "an undo only copies"
            self.log_undo(name, self.plans[name].arguments())
        if can_fail:
            self.lines += ["if failed:", "    raise KernelError()"]

    def _plan(self, kind: str, steps: Sequence[NativeStep]) -> tuple[str, ix.Index]:
        """Give the name of a new native function, and the bytes of scratch that it needs apart from `memory`."""
        emitted = [None if isinstance(step, ir.Commit) else self._kernels.emit(step) for step in steps]
        kernels = [each for each in emitted if each is not None]
        work = plan.shareable([each.work for each in kernels])
        # Each thread has the same private bytes in every step, which so stay in its own cache.
        private = _largest([each.private_bytes for each in kernels])
        all_private = private * (THREADS if plan.wants_team(work) else 1)
        scratch = all_private + _largest([each.shared_bytes for each in kernels])
        start: plan.Word = [(SCRATCH, 1)]
        if all(symbol.name in self._known_at_once for symbol in ix.symbols_of(scratch)):
            self._scratch.append(scratch)
            start, scratch = [(MEMORY, 1), *plan.word_of(self.program.arena_bytes)], 0
        shared_start, private_stride = [*start, *plan.word_of(all_private)], plan.word_of(private)

        name, rows = f"{kind}_{len(self.plans)}", []
        for step, kernel in zip(steps, emitted):
            self.notes.add(name, step, None if kind == "undo" else kernel)
            if kernel is None or isinstance(step, ir.Commit):
                rows.append(plan.Step(None, [[]]))
                continue
            words = [plan.word_of(kernel.work), shared_start if kernel.shared_bytes != 0 else []]
            words += [start, private_stride] if kernel.private_bytes != 0 else [[], []]
            rows.append(plan.Step(kernel.name, words + self._arguments(step, kernel), step.stacks))
        self.plans[name] = Plan(rows, work)
        return name, scratch

    def _arguments(self, step: ir.Launch | ir.Contract, kernel: Emitted) -> list[plan.Word]:
        pointers, words = pointers_of(step), list[plan.Word]()
        for argument in kernel.arguments:
            if isinstance(argument, ir.Scalar):
                words.append([(Source(plan.FLOAT if argument.type is float else plan.INT, argument.name), 1)])
                continue
            buffer, offset = pointers[argument]
            base, offset = Source(plan.TENSOR, buffer.name), offset * buffer.dtype.itemsize
            if buffer.storage is ir.Storage.ARENA:  # one with no place there is in the kernel's own scratch
                base, offset = MEMORY, offset + self.program.offsets.get(buffer.name, 0)
            words.append([(base, 1), *plan.word_of(offset)])
        return words


def _largest(sizes: Sequence[ix.Index]) -> ix.Index:
    largest: ix.Index = 0
    for size in dict.fromkeys(sizes):
        largest = ix.maximum(largest, size)
    return largest
