"""The calling convention of a kernel, and the builder through which it gets arguments, scratch and its team.

A kernel is `void kernel(int64 *words, int64 thread, int64 threads, int64 *team)`, called once for each of `threads`
parts. These may run at once or one after another, so none may wait for another. `words` holds the fields that
`executor/team.py` names, then its pointers and scalars in the order in which it asked for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.options import Options
from firesteel.targets.cpu.executor import team
from firesteel.targets.cpu.executor.team import FIRST_ARGUMENT, FIRST_THREAD, PRIVATE, PRIVATE_STRIDE, SHARED
from firesteel.targets.cpu.indices import emit_index

CACHE_LINE = 64
LARGE_TEAM = 4  # from which a thread's share is small enough for its edges to count


class KernelView(NamedTuple):
    """A view, as a kernel sees it. `sizes` and `strides` are ints where they are static."""

    pointer: PointerValue
    sizes: tuple[IntValue, ...]
    strides: tuple[IntValue, ...]
    symbolic_sizes: tuple[ix.Index, ...]  # for `work` and for the size of scratch


class KernelBuilder(IRBuilder):
    def __init__(self, module: Module, options: Options | None = None) -> None:
        super().__init__(module)
        self.options = options or Options()
        self._words = self.pointer_parameter(torch.int64)
        self.thread, self.threads = self.parameter(), self.parameter()
        self._own_thread = self.thread
        self._team = self.pointer_parameter(torch.int64)
        # In multiply-adds, of which a core does about 16 in a cycle. The executor sizes the team by it.
        self.work: ix.Index = 0
        self.flops: ix.Index | None = None  # for reports, if it is not twice `work`
        self.needs_whole_team = False  # it uses what a team has only one of, so no kernel can run beside it
        self.private_bytes: ix.Index = 0
        self.shared_bytes: ix.Index = 0
        self.arguments: list[int | ir.Scalar] = []  # an int is a position among the step's pointers
        self._pointers = 0

    def next_pointer(self, dtype: torch.dtype) -> PointerValue:
        self._pointers += 1
        return self.at(self._argument(self._pointers - 1), dtype)

    def next_view(self, view: ir.View) -> KernelView:
        sizes, strides = (tuple(map(self.index, indices)) for indices in (view.sizes, view.strides))
        return KernelView(self.next_pointer(view.buffer.dtype), sizes, strides, view.sizes)

    def scalar(self, name: str, type_: type[int | float] = int) -> SSAValue:
        word = self._argument(ir.Scalar(name, type_))
        return word.view(torch.float64) if type_ is float else word

    def index(self, index: ix.Index, lookup: Callable[[ix.Symbol], IntValue] | None = None) -> IntValue:
        """Emit an expression in the program's sizes, or in the ints, scalars and vectors that `lookup` gives."""
        return emit_index(self, index, lookup or (lambda symbol: self.scalar(symbol.name)))

    def private(self, dtype: torch.dtype, count: ix.Index) -> PointerValue:
        """Allocate scratch of this thread's own, aligned to a cache line."""
        slot = self._word(FIRST_THREAD) + self._own_thread
        start = self._word(PRIVATE) + slot * self._word(PRIVATE_STRIDE) + self.index(self.private_bytes)
        self.private_bytes += _whole_lines(count * dtype.itemsize)
        return self.at(start, dtype)

    def shared(self, dtype: torch.dtype, count: ix.Index) -> PointerValue:
        """Allocate scratch that all threads see, aligned to a cache line."""
        if self.is_alone:
            return self.private(dtype, count)
        self.needs_whole_team = True
        start = self._word(SHARED) + self.index(self.shared_bytes)
        self.shared_bytes += _whole_lines(count * dtype.itemsize)
        return self.at(start, dtype)

    def in_phases(self, *phases: Callable[[], object]) -> None:
        """Emit bodies of which each begins when all threads have finished the one before.

        A team calls the whole kernel again for each. So nothing outside them may have an effect, and only scratch
        carries values between them.
        """
        if self.is_alone or len(phases) == 1:
            for phase in phases:
                phase()
            return
        self.needs_whole_team = True
        self._tell_leader(team.PHASES, len(phases))
        for number, phase in enumerate(phases):
            with self.when(self.threads.eq(1) | self.load(self._team + team.PHASE).eq(number)):
                phase()

    def counters(self) -> PointerValue:
        """Give a counter for each thread of a team of several, a cache line apart. They are zero as a phase begins."""
        self._tell_leader(team.HAS_COUNTED, 1)
        return team.line_of(self._team, self._word(FIRST_THREAD)) + team.TAKEN

    def _tell_leader(self, field: int, value: int) -> None:
        with self.when(self.thread.eq(0) & (self.threads > 1)):
            self.atomic_store(self._team + field, value)  # kernels that run side by side each have a thread 0

    @contextmanager
    def alone(self, part: IntValue = 0, parts: IntValue = 1) -> Iterator[None]:
        """Emit the body as if each thread were a whole team of one, or did a `part` in a team that never meets."""
        whole = self.thread, self.threads
        self.thread, self.threads = self.value(part), self.value(parts)
        yield
        self.thread, self.threads = whole

    @property
    def is_alone(self) -> bool:
        return self.thread is not self._own_thread

    @property
    def has_large_team(self) -> bool:
        """Whether the code is meant for many threads. It must be right for any number."""
        return not self.is_alone and self.machine.planned_threads >= LARGE_TEAM

    def call_alone(self, kernel: str, shared: PointerValue, private: PointerValue, words: Sequence[SSAValue]) -> None:
        """Call another kernel as a whole team of one, with this scratch, and with its arguments as `words`."""
        passed = self.stack(torch.int64, FIRST_ARGUMENT + len(words))
        zero = self.value(0)
        header = {FIRST_THREAD: zero, SHARED: shared.address, PRIVATE: private.address, PRIVATE_STRIDE: zero}
        for position, word in (*header.items(), *enumerate(words, FIRST_ARGUMENT)):
            self.store(passed + position, word)
        self.call(kernel, passed, 0, 1, self._team)

    def share(self, count: IntValue) -> tuple[SSAValue, SSAValue]:
        """Schedule `range(count)` statically: give this thread's start and stop. Its part may be empty."""
        return self.divide(self.thread * count, self.threads), self.divide((self.thread + 1) * count, self.threads)

    @contextmanager
    def tasks(self, count: IntValue) -> Iterator[SSAValue]:
        """Loop over `range(count)` with a dynamic schedule. There can be only one such loop in a phase."""
        task, self.needs_whole_team = self.variable(self.thread), True
        self._tell_leader(team.HAS_COUNTED, 1)
        with self.repeat_while(lambda: task.value < count):
            yield task.value
            task.value += 1
            with self.when(self.threads > 1):
                task.value = self.atomic_add(self._team + team.NEXT_TASK, 1) + self.threads

    def fail_if(self, condition: SSAValue) -> None:
        """Set the call's error flag if any lane is true."""
        with self.when(self.any(condition), rarely=True):
            self.atomic_store(self._team + team.FAILED, 1)

    def _argument(self, source: int | ir.Scalar) -> SSAValue:
        if source not in self.arguments:
            self.arguments.append(source)
        return self._word(FIRST_ARGUMENT + self.arguments.index(source))

    def _word(self, position: int) -> SSAValue:
        address, _ = self.define(f"getelementptr i64, {self._words}, i64 {position}", floor=0)
        return SSAValue(self, torch.int64, 1, *self.define(f"load i64, ptr {address}", floor=0))


def _whole_lines(size: ix.Index) -> ix.Index:
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
