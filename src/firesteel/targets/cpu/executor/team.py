"""How a team runs a kernel. The leader, which is the calling thread, posts it in parts, and helpers claim them.

There is no barrier that every thread must reach. The leader waits for parts and not for threads, and whoever finishes
a part tries to claim the next one too. So a helper that is late, asleep or descheduled loses its part to a neighbour,
and can hold the team up only with a part that it has begun.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import int32, int64

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue

# The first words that a kernel is given. Its threads come after FIRST_THREAD others, if it runs beside other kernels.
WORK, FIRST_THREAD, SHARED, PRIVATE, PRIVATE_STRIDE, FIRST_ARGUMENT = range(6)

# A team shares an array of int64 on the leader's stack. Fields whose writers differ lie in separate cache lines.
LINE = 8
FAILED, SPINS, FLOAT_MODE = range(3)
SLEPT_ON, AWAITED = range(3, 5)  # the ticket that a helper sleeps on, and the count that the leader does
TICKET, PHASE, KERNELS = range(LINE, LINE + 3)  # what the leader has posted
ADDRESS, WORDS, END = KERNEL_FIELDS = range(3)  # for each of KERNELS. Its parts end at END
MAX_KERNELS = (3 * LINE - KERNELS) // len(KERNEL_FIELDS)
FINISHED = 3 * LINE  # parts that have been run, not counting first parts
NEXT_TASK = 4 * LINE
POSTED, PHASES, HAS_COUNTED = range(5 * LINE, 5 * LINE + 3)  # for the leader. A kernel's first part sets the last two
HEAD_WORDS = 6 * LINE
CLAIM, TAKEN = range(2)  # in the line of each part: the last ticket that it was claimed for, and a counter for stealing

# A ticket is a serial number, and in its low bits the number of parts. One with no parts dismisses the helpers.
SERIAL = 1 << 16
FIRST_TICKET = SERIAL + 1
MAX_THREADS = 1024

# Spins before a thread begins to offer its core to others. The leader's core is the harder to do without.
HELPER_SPINS, LEADER_SPINS = 256, 2048
SPINS_PER_YIELD = 64
ISB_FULL_SYSTEM = 15


def line_of(team: PointerValue, part: IntValue) -> PointerValue:
    return team + (part * LINE + HEAD_WORDS)


def _float_mode(b: IRBuilder) -> SSAValue:
    """Read the thread's control register, which says how to round and whether denormals are flushed."""
    if not b.machine.is_x86:
        return b.call_for(int64, "llvm.aarch64.get.fpcr", declare=True)
    word = b.stack(int32, 1)
    b.call("llvm.x86.sse.stmxcsr", word, declare=True)
    return b.load(word).to(int64)


def _set_float_mode(b: IRBuilder, mode: SSAValue) -> None:
    if b.machine.is_x86:
        b.call("llvm.x86.sse.ldmxcsr", b.spill(mode.to(int32)), declare=True)
    else:
        b.call("llvm.aarch64.set.fpcr", mode, declare=True)


class Team:
    """Emits each side of the protocol."""

    def __init__(self, b: IRBuilder, memory: PointerValue) -> None:
        self.b, self.memory = b, memory

    def form(self, threads: SSAValue, spins: SSAValue) -> None:
        """Prepare the memory, all but the error flag, before the threads start."""
        b = self.b
        with b.loop(LINE, threads * LINE + HEAD_WORDS, LINE) as line:
            b.store(self.memory + line, b.value(0, int64, LINE))
        self[SPINS] = spins
        for field, value in {SLEPT_ON: 0, AWAITED: 0, TICKET: FIRST_TICKET}.items():
            self[field] = value
        self[FLOAT_MODE] = _float_mode(b)

    def __getitem__(self, field: int) -> SSAValue:
        return self.b.load(self.memory + field)

    def __setitem__(self, field: int, value: IntValue) -> None:
        self.b.store(self.memory + field, self.b.value(value))

    def assign(self, position: IntValue, kernel: SSAValue, words: PointerValue, end: SSAValue) -> None:
        """Give a kernel the parts from those of the kernel before it, up to `end`."""
        for field, value in zip(KERNEL_FIELDS, (kernel, words.address, end)):
            self.b.store(self.memory + (position * len(KERNEL_FIELDS) + (KERNELS + field)), value)

    def lead(self, parts: SSAValue) -> None:
        """Run each phase of the kernels that have been assigned, and return when all their parts have finished."""
        b = self.b
        phase = b.variable(0)
        self[PHASES] = 1
        with b.repeat_while(lambda: phase.value < self[PHASES]):
            self[PHASE] = phase.value
            ticket = self._post(parts)
            self._run_assigned(b.value(0))
            self._run_unclaimed(ticket, b.value(1))
            self._await(parts - 1)
            with b.when(self[HAS_COUNTED].ne(0)):
                self[HAS_COUNTED] = self[NEXT_TASK] = 0
                with b.loop(0, parts) as part:
                    b.store(line_of(self.memory, part) + TAKEN, b.value(0))
            phase.value += 1

    def dismiss(self, helpers: SSAValue) -> None:
        """The pool's own join would spin for milliseconds, on the very core that a helper may be waiting for."""
        self._post(self.b.value(0))
        self._await(helpers)

    def help(self, thread: SSAValue) -> None:
        """A helper takes on the leader's floating-point mode, or a result would depend on who has run each part."""
        b, own_mode = self.b, _float_mode(self.b)
        _set_float_mode(b, self[FLOAT_MODE])
        ticket = b.variable(FIRST_TICKET)
        with b.repeat_while(lambda: (ticket.value & (SERIAL - 1)).ne(0)):
            last = ticket.value
            ticket.value = self._wait(TICKET, lambda now: now.ne(last), SLEPT_ON, last, HELPER_SPINS)
            self._run_unclaimed(ticket.value, thread)
        _set_float_mode(b, own_mode)
        self._finish_one()

    def run_part(self, kernel: SSAValue, words: PointerValue, part: IntValue, parts: IntValue) -> None:
        self.b.call(self.b.at(kernel, torch.uint8), words, part, parts, self.memory)

    def _run_assigned(self, part: SSAValue) -> None:
        b = self.b
        row, first = b.variable(KERNELS), b.variable(0)
        read = lambda field: b.load(self.memory + (row.value + field))
        with b.repeat_while(lambda: part >= read(END)):
            first.value = read(END)
            row.value += len(KERNEL_FIELDS)
        self.run_part(read(ADDRESS), b.at(read(WORDS), int64), part - first.value, read(END) - first.value)

    def _post(self, parts: SSAValue) -> SSAValue:
        b, last = self.b, self[TICKET]
        ticket = (last & -SERIAL) + SERIAL + parts
        b.atomic_add(self.memory + TICKET, ticket - last)
        self._wake(TICKET, SLEPT_ON, last)
        return ticket

    def _run_unclaimed(self, ticket: SSAValue, first: SSAValue) -> None:
        """Run parts from `first` on, until one has been claimed. Whoever has that one goes on from there.

        All parts of an old ticket have been claimed. Once a claim succeeds, the leader posts nothing until it is done.
        """
        b, parts = self.b, ticket & (SERIAL - 1)
        part = b.variable(first)
        with b.repeat_while(lambda: part.value < parts):
            own, claim = part.value, line_of(self.memory, part.value) + CLAIM
            part.value = parts
            with b.when(b.atomic_load(claim) < ticket), b.when(b.atomic_max(claim, ticket) < ticket):
                self._run_assigned(own)
                self._finish_one()
                part.value = own + 1

    def _finish_one(self) -> None:
        self._wake(FINISHED, AWAITED, self.b.atomic_add(self.memory + FINISHED, 1) + 1)

    def _await(self, count: SSAValue) -> None:
        self[POSTED] = total = self[POSTED] + count
        self._wait(FINISHED, total.eq, AWAITED, total, LEADER_SPINS)

    def _wait(
        self, field: int, is_ready: Callable[[SSAValue], SSAValue], note: int, reason: SSAValue, eager_spins: int
    ) -> SSAValue:
        """Spin, then yield, then sleep, until a field is ready. Give its value. A sleeper leaves `reason` at `note`."""
        b, word = self.b, self.memory + field
        value, spins = b.variable(b.atomic_load(word)), b.variable(0)

        def sleep() -> None:
            b.atomic_max(self.memory + note, reason)
            b.machine.system.emit_wait(b, word.view(int32), value.value.to(int32))  # its low half

        def pause() -> None:
            if b.machine.is_x86:
                b.call("llvm.x86.sse2.pause", declare=True)
            else:
                b.call("llvm.aarch64.isb", b.value(ISB_FULL_SYSTEM, int32), declare=True)

        with b.repeat_while(lambda: ~is_ready(value.value)):
            spins.value += 1
            yields = (spins.value >= eager_spins) & (spins.value & (SPINS_PER_YIELD - 1)).eq(0)
            give_way = lambda: b.machine.system.emit_yield(b)
            b.first_that_holds([(spins.value > self[SPINS], sleep), (yields, give_way), (True, pause)])
            value.value = b.atomic_load(word)
        return value.value

    def _wake(self, field: int, note: int, reason: SSAValue) -> None:
        b = self.b
        with b.when(b.atomic_load(self.memory + note).eq(reason), rarely=True):
            b.machine.system.emit_wake(b, (self.memory + field).view(int32), b.value(MAX_THREADS))
