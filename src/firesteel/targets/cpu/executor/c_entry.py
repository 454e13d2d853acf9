"""Generates the executor, `firesteel_run` of `runtime/cpu/abi.py`. It imports nothing from CPython or torch.

It interprets a table and is the same for every program, so compile time follows the distinct kernels and not the
number of steps.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import int64

from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.runtime.cpu import abi
from firesteel.targets.cpu.executor import launch_table, team
from firesteel.targets.cpu.executor.team import Team
from firesteel.targets.cpu.executor.thread_pools import ThreadPool

PEAK_NANOSECONDS = 2_000_000  # for which a caller still counts after its call, since its next one is likely to follow


class CStruct:
    """Emits accesses to a C struct of int64 fields."""

    def __init__(self, fields: Sequence[str], start: PointerValue) -> None:
        self._fields, self.start = fields, start

    def __getitem__(self, name: str) -> SSAValue:
        return self.start.builder.load(self.address(name))

    def __setitem__(self, name: str, value: SSAValue) -> None:
        self.start.builder.store(self.address(name), value)

    def address(self, name: str) -> PointerValue:
        return self.start + self._fields.index(name)

    def pointer(self, name: str, dtype: torch.dtype = int64) -> PointerValue:
        return self.start.builder.at(self[name], dtype)

    @property
    def end(self) -> PointerValue:
        return self.start + len(self._fields)


class _Call(NamedTuple):
    """The state of one call of the executor. It outlasts each team that works on the call."""

    context: int
    table: int
    slots: int
    team: int
    cursor: int
    progress: int  # for an undo: how far the failed call had come
    work_left: int  # for each thread, before the next pause
    is_paused: int
    timed_step: int  # whose clock is running
    limit: int  # the most threads that it may take, or 1 if it is not worth a team
    is_long: int  # so it is worth a team of any size
    size: int  # of the team that it has asked for
    next_size: int


def evaluate_row(
    b: IRBuilder, row: PointerValue, slots: PointerValue, words: PointerValue, registers: PointerValue | None = None
) -> PointerValue:
    """Fill `words` from a row of terms, and give the row's end. A row outside the steps needs no registers."""
    length = b.load(row) * abi.TERM_WORDS
    word, total = b.variable(0), b.variable(0)
    with b.loop(0, length, abi.TERM_WORDS) as term:
        slot, register, coefficient, ends_word = (b.load(row + (term + part)) for part in (1, 2, 3, 4))
        factor = coefficient if registers is None else coefficient * b.load(registers + register)
        total.value += b.load(slots + slot) * factor
        b.store(words + word.value, total.value)
        word.value += ends_word
        total.value &= ends_word - 1
    return row + (length + 1)


def _step_head(table: CStruct, number: SSAValue) -> CStruct:
    return CStruct(abi.StepHead._fields, table.end + number * len(abi.StepHead._fields))


def _copy(b: IRBuilder, source: PointerValue, target: PointerValue, count: SSAValue) -> None:
    with b.loop(0, count) as at:
        b.store(target + at, b.load(source + at))


@functools.cache
def executor(machine: Machine, pool: ThreadPool) -> Module:
    b = IRBuilder(Module(machine))
    context = CStruct(abi.RunContext._fields, b.pointer_parameter(int64))
    table = CStruct(abi.TableHead._fields, b.pointer_parameter(int64))
    slots = b.pointer_parameter(int64)
    cursor = CStruct(abi.RunCursor._fields, b.pointer_parameter(int64))

    work = b.stack(int64, 1)
    evaluate_row(b, _step_head(table, table["steps"]).start, slots, work)
    threads = b.min(b.min(b.load(slots + abi.THREADS_SLOT), context["max_threads"]), team.MAX_THREADS)
    limit = b.select(b.load(work) >= launch_table.WORK_FOR_A_TEAM, b.max(threads, 1), 1)
    shared = b.stack(int64, limit * team.LINE + team.HEAD_WORDS)
    b.store(shared + team.FAILED, cursor["has_failed"])
    b.store(cursor.end + abi.ONE_REGISTER, b.value(1))
    first_step, progress = cursor["next_step"], b.at(b.load(slots + table["progress_slot"]), int64)

    call = CStruct(_Call._fields, b.stack(int64, len(_Call._fields)))
    pointers = {"context": context.start, "table": table.start, "slots": slots, "team": shared, "cursor": cursor.start}
    for name, pointer in pointers.items():
        call[name] = pointer.address
    call["limit"], call["is_long"] = limit, (b.load(work) >= launch_table.WORK_TO_RESIZE).to(int64)
    call["timed_step"], call["work_left"] = table["steps"], b.value(launch_table.WORK_BETWEEN_PAUSES)
    call["progress"] = call["size"] = b.value(0)
    with b.when(table["is_undo"].ne(0), rarely=True):
        call["progress"] = b.load(progress)

    steps = b.subroutine("steps", _emit_steps, "steps")
    b.either(limit > 1, lambda: _run_in_teams(b, pool, call, steps), lambda: b.call(steps, call.start, 1))

    with b.when(table["progress_slot"].ne(0) & table["is_undo"].eq(0)):
        b.store(progress, b.load(progress) + cursor["next_step"] - first_step)
    cursor["has_failed"] = b.load(shared + team.FAILED)
    _switch_clocks(b, call, table["steps"])
    outcome = b.select(cursor["has_failed"].ne(0), abi.RunStatus.CHECK_FAILED.value, abi.RunStatus.DONE.value)
    b.finish(abi.ENTRY, b.select(call["is_paused"].ne(0), abi.RunStatus.PAUSED.value, outcome), export=True)
    return b.module


def _run_in_teams(b: IRBuilder, pool: ThreadPool, call: CStruct, steps: str) -> None:
    """Start a team of the call's share of the cores, and another whenever that share changes."""
    context = CStruct(abi.RunContext._fields, call.pointer("context"))
    callers, threads = (context.pointer("occupancy") + abi.Occupancy._fields.index(f) for f in ("callers", "threads"))

    def emit_member(m: IRBuilder) -> None:
        call, thread, size = CStruct(_Call._fields, m.pointer_parameter(int64)), m.parameter(), m.parameter()
        own = Team(m, call.pointer("team"))

        def lead() -> None:
            m.call(steps, call.start, size)
            own.dismiss(size - 1)

        m.either(thread.eq(0), lead, lambda: own.help(thread))

    def in_parallel() -> None:
        Team(b, call.pointer("team")).form(call["size"], context["spins"])
        member = b.subroutine("member", emit_member, "member")
        pool.emit_parallel(b, context["thread_pool"], call["size"], member, call.start)

    b.atomic_add(callers, 1)
    call["next_size"] = _fair_share(b, call)
    with b.repeat_while(lambda: call["next_size"].ne(call["size"])):
        b.atomic_add(threads, call["next_size"] - call["size"])
        call["size"] = call["next_size"]
        b.either(call["size"] > 1, in_parallel, lambda: b.call(steps, call.start, 1))
    b.atomic_add(threads, 0 - call["size"])
    b.atomic_add(callers, -1)


def _fair_share(b: IRBuilder, call: CStruct) -> SSAValue:
    """Divide the free cores among the callers. The remainder goes to those that find it unused."""
    context = CStruct(abi.RunContext._fields, call.pointer("context"))
    field = lambda name: context.pointer("occupancy") + abi.Occupancy._fields.index(name)
    cores, callers, threads, last_peak = (b.atomic_load(field(f)) for f in ("cores", "callers", "threads", "peak"))
    peak = b.variable(b.max(callers, last_peak))
    with b.when(peak.value > 1):
        now = b.machine.system.emit_clock(b)
        with b.when((callers >= last_peak) | (now > b.atomic_load(field("peak_ends")))):
            peak.value = callers
            b.atomic_store(field("peak"), callers)
            b.atomic_store(field("peak_ends"), now + PEAK_NANOSECONDS)
    even = b.divide(cores, peak.value)
    unused = cores - (threads - call["size"]) - (peak.value - callers) * even
    share = even + ((even * peak.value < cores) & (unused > even)).to(int64)
    is_worthwhile = call["is_long"].ne(0) | (share >= b.min(call["limit"], cores))
    return b.select(is_worthwhile, b.max(b.min(share, call["limit"]), 1), 1)


def _emit_steps(b: IRBuilder) -> None:
    """The leader's loop. It ends with the table, at a failed check, for a pause, or for a team of another size."""
    call, threads = CStruct(_Call._fields, b.pointer_parameter(int64)), b.parameter()
    context = CStruct(abi.RunContext._fields, call.pointer("context"))
    table = CStruct(abi.TableHead._fields, call.pointer("table"))
    cursor = CStruct(abi.RunCursor._fields, call.pointer("cursor"))
    slots, shared, registers = call.pointer("slots"), call.pointer("team"), cursor.end
    words, own = b.stack(int64, team.MAX_KERNELS * table["max_words"]), Team(b, shared)

    next_step, work_left = b.variable(cursor["next_step"]), b.variable(threads * call["work_left"])
    between_reviews = threads * launch_table.WORK_BETWEEN_REVIEWS
    next_review = b.variable(work_left.value - between_reviews)
    has_stopped, is_paused = b.variable(False), b.variable(False)
    goes_on = lambda: (next_step.value < table["steps"]) & ~has_stopped.value

    with b.repeat_while(goes_on):
        number = next_step.value
        step = _step_head(table, number)
        evaluate_row(b, table.start + step["row"], slots, words, registers)
        work, operation = b.load(words), step["operation"]
        _switch_clocks(b, call, number)
        next_step.value = number + 1

        def run_kernel() -> None:
            kernel, parts = context["image"] + operation, b.min(work // launch_table.WORK_FOR_A_THREAD, threads)

            def in_parts() -> None:
                own.assign(0, kernel, words, parts)
                own.lead(parts)

            with b.when(step["undoes"] <= call["progress"]):
                b.either(parts > 1, in_parts, lambda: own.run_part(kernel, words, 0, 1))

        def run_side_by_side() -> None:
            parts = b.variable(0)
            with b.loop(0, step["overlap"], runs=True) as position:
                each, its_words = _step_head(table, number + position), words + position * table["max_words"]
                evaluate_row(b, table.start + each["row"], slots, its_words, registers)
                b.store(its_words + team.FIRST_THREAD, parts.value)
                parts.value += each["threads"]
                own.assign(position, context["image"] + each["operation"], its_words, parts.value)
                work_left.value -= b.load(its_words)
            own.lead(parts.value)
            next_step.value, work_left.value = number + step["overlap"], work_left.value + work

        def check() -> None:
            has_stopped.value = b.load(shared + team.FAILED).ne(0)
            with b.when(operation.eq(abi.Instruction.READ.value)):
                b.store(registers + step["register"], b.load(b.at(b.load(words + 1), torch.uint8)))

        def compute() -> None:
            left, right = b.load(words + 1), b.load(words + 2)
            b.store(registers + step["register"], _compute(b, operation, left, right))
            is_taken = operation.eq(abi.Instruction.JUMP.value) & (left < right)
            next_step.value = b.select(is_taken, step["target"], number + 1)

        is_check = operation >= abi.Instruction.READ.value
        overlaps = step["team"].eq(threads) & context["clock"].eq(0)  # a step is timed on its own
        cases = [(overlaps, run_side_by_side), (operation >= 0, run_kernel), (is_check, check)]
        b.first_that_holds([*cases, (True, compute)])
        work_left.value -= work + launch_table.WORK_OF_A_STEP
        with b.when(work_left.value < 0, rarely=True), b.when(goes_on()):
            is_paused.value = has_stopped.value = _step_head(table, next_step.value)["may_pause"].ne(0)
        with b.when(work_left.value < next_review.value, rarely=True), b.when(goes_on() & (call["limit"] > 1)):
            next_review.value = work_left.value - between_reviews
            call["next_size"] = _fair_share(b, call)
            has_stopped.value = call["next_size"].ne(call["size"])

    cursor["next_step"], call["is_paused"] = next_step.value, is_paused.value
    call["work_left"] = b.divide(b.max(work_left.value, 0), threads)


def _compute(b: IRBuilder, instruction: SSAValue, left: SSAValue, right: SSAValue) -> SSAValue:
    result = left
    for code, value in {"MULTIPLY": left * right, "MINIMUM": b.min(left, right), "MAXIMUM": b.max(left, right)}.items():
        result = b.select(instruction.eq(abi.Instruction[code].value), value, result)
    chosen = b.variable(result)
    with b.when(instruction <= abi.Instruction.QUOTIENT.value):
        divisor = b.max(right, 1)
        sign = b.select(left < 0, -1, 0)  # the quotient of a negative number is that of its complement, complemented
        quotient = b.divide(left ^ sign, divisor) ^ sign
        chosen.value = b.select(instruction.eq(abi.Instruction.QUOTIENT.value), quotient, left - quotient * divisor)
    return chosen.value


def _switch_clocks(b: IRBuilder, call: CStruct, step: SSAValue) -> None:
    """Stop the clock of the last step and start this one's, if the caller has asked for times."""
    context = CStruct(abi.RunContext._fields, call.pointer("context"))
    with b.when(context["clock"].ne(0), rarely=True):
        now = b.machine.system.emit_clock(b)
        for word, change in ((2 * call["timed_step"], now), (2 * step, 0 - now), (2 * step + 1, b.value(1))):
            b.store(context.pointer("clock") + word, b.load(context.pointer("clock") + word) + change)
        call["timed_step"] = step
