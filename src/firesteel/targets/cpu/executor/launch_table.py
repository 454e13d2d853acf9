"""A run of kernels as a table for the executor, and its encoding. `runtime/cpu/abi.py` gives the format."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.runtime.cpu import abi
from firesteel.runtime.cpu.binding import EncodedRun, SignatureHead
from firesteel.runtime.cpu.timing import KernelInfo, RunInfo
from firesteel.support.lines import Stack
from firesteel.targets import host

# In the unit of `KernelBuilder.work`.
WORK_OF_A_STEP = 1024  # in the executor itself
WORK_FOR_A_THREAD = 48 * 1024  # about 1 microsecond
WORK_FOR_A_TEAM = 256 * 1024  # about 5 microseconds
WORK_TO_RELEASE_THE_GIL = 2**21  # about 40 microseconds
WORK_BETWEEN_REVIEWS = 2**23  # of the team's size, for each thread: about 0.2 ms
WORK_TO_RESIZE = 2**26  # about 1 ms. OpenMP ends the threads that a smaller team leaves out, and must start them again
WORK_OF_A_STRIP = 2**27  # the iterations that a kernel with a loop inside runs at a time: about 3 ms
WORK_BETWEEN_PAUSES = 2**30  # for each thread: about 20 ms

# What the host passes in a slot. A buffer stands for its address, and None for the number 1.
Slot: TypeAlias = ir.Scalar | ix.Index | host.Workspace | host.ProgressAddress | ir.Buffer | None


class InRegister(NamedTuple):
    """The value of one of the executor's registers, times a slot."""

    number: int
    slot: Slot = None


Term: TypeAlias = tuple[Slot | InRegister, int]  # with its coefficient
Word: TypeAlias = Sequence[Term]  # a sum

THREADS = ir.Scalar(host.THREADS.name, int)
INTEGER, FLOAT, TENSOR = range(3)  # the kinds of arguments, in their order


class TableStep(NamedTuple):
    operation: KernelInfo | abi.Instruction
    words: Sequence[Word] = ((),)  # the first is its work
    stacks: tuple[Stack, ...] = ()
    may_pause: bool = False
    undoes: int = 0
    register: int = 0  # that an instruction sets
    target: int = 0  # of a jump
    team: int = 0  # these three are as in `abi.StepHead`
    overlap: int = 0
    threads: int = 0


def word_of(index: ix.Index) -> Word:
    """Split a polynomial into terms. The host evaluates the monomials, and the executor the sum."""
    return [(slot_of(monomial), coefficient) for monomial, coefficient in ix.terms_of(index)]


def slot_of(monomial: ix.Monomial) -> Slot:
    if len(monomial) == 1 and isinstance(monomial[0], ix.Symbol):
        return ir.Scalar(monomial[0].name, int)
    return ix.product(monomial) if monomial else None


class Work(NamedTuple):
    """Estimates for a whole run."""

    total: ix.Index
    shareable: ix.Index  # that of the steps which may be worth more than one thread

    @staticmethod
    def of(steps: Iterable[tuple[ix.Index, ix.Index]]) -> Work:
        """Sum, over steps, the work of one run times the number of runs."""
        counts = [(work, work * runs * times) for (work, runs), times in Counter(steps).items()]
        shareable = (whole for each, whole in counts if not ix.at_most(each, 2 * WORK_FOR_A_THREAD - 1))
        return Work(sum((whole for _, whole in counts), 0), sum(shareable, 0))


def wants_team(work: ix.Index) -> bool:
    return not ix.at_most(work, WORK_FOR_A_TEAM - 1)


class LaunchTable:
    """`expected` has an `Expected` row for each tensor to validate, and `extra` more slots."""

    def __init__(
        self, steps: Sequence[TableStep], work: Work, expected: Mapping[ir.Buffer, list[Word]], extra: list[Slot]
    ) -> None:
        self.steps, self.expected = steps, expected
        self.wants_team = wants_team(work.shareable)
        self._total_work, self._shareable_work = map(word_of, work)
        rows = [[self._shareable_work, self._total_work], *(step.words for step in steps), *expected.values()]
        self._factors = dict.fromkeys([THREADS, *(factor for row in rows for word in row for factor, _ in word)])
        used = dict.fromkeys([*(each.slot if isinstance(each, InRegister) else each for each in self._factors), *extra])
        self.slots: list[Slot] = sorted((slot for slot in used if slot is not None), key=_kind)  # from THREADS_SLOT on

    def arguments(self) -> list[Slot]:
        return [THREADS if self.wants_team else 1, *self.slots[1:]]

    def profile_info(self) -> RunInfo:
        steps = [
            (op, stacks) if type(op) is KernelInfo and not undoes else None
            for op, _, stacks, _, undoes, *_ in self.steps
        ]
        return RunInfo(steps, {slot.name: at for at, slot in enumerate(self.slots) if isinstance(slot, ir.Scalar)})

    def encode(self, offsets: Mapping[str, int]) -> EncodedRun:
        """`offsets` has each kernel's place in the image."""
        slots: dict[Slot, int] = {slot: number for number, slot in enumerate(self.slots, abi.THREADS_SLOT)}
        slots[None] = abi.ONE_SLOT
        numbers = {
            each: (slots[each.slot], each.number) if isinstance(each, InRegister) else (slots[each], abi.ONE_REGISTER)
            for each in (*self._factors, None)
        }

        max_words = max(len(step.words) for step in self.steps)
        registers = 1 + max(step.register for step in self.steps)
        progress_slot, is_undo = slots.get(host.ProgressAddress(), 0), any(step.undoes for step in self.steps)
        table = [*abi.TableHead(len(self.steps), max_words, registers, progress_slot, is_undo)]
        first_row = len(table) + len(self.steps) * len(abi.StepHead._fields)
        encoded = _row([self._shareable_work], numbers)
        for step in self.steps:
            operation = offsets[step.operation.name] if isinstance(step.operation, KernelInfo) else step.operation
            row = first_row + len(encoded)
            head = step.register, step.target, step.may_pause, step.undoes, step.team, step.overlap, step.threads
            table += abi.StepHead(operation, row, *head)
            encoded += _row(step.words, numbers)

        rows: list[Sequence[Word]] = [[self._total_work]]
        rows += [self.expected.get(slot, ()) for slot in self.slots if isinstance(slot, ir.Buffer)]
        words = [number for row in rows for number in _row(row, numbers)]
        first_float, first_tensor = (sum(_kind(slot) < kind for slot in self.slots) for kind in (FLOAT, TENSOR))
        start = SignatureHead(first_float, first_tensor, max(map(len, rows)), len(SignatureHead._fields) + len(words))
        return EncodedRun(array("q", [*start, *words]).tobytes(), array("q", table + encoded).tobytes())


def _kind(slot: Slot) -> int:
    if isinstance(slot, ir.Buffer):
        return TENSOR
    return FLOAT if isinstance(slot, ir.Scalar) and slot.type is float else INTEGER


def _row(words: Sequence[Word], numbers: Mapping[Slot | InRegister, tuple[int, int]]) -> list[int]:
    terms = []
    for word in words:
        for slot, coefficient in word or [(None, 0)]:
            wrapped = (coefficient + 2**63) % 2**64 - 2**63
            terms += [*numbers[slot], wrapped, 0]
        terms[-1] = 1
    return [len(terms) // abi.TERM_WORDS, *terms]
