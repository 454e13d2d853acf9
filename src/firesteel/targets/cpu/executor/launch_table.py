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
WORK_FOR_A_THREAD = 48 * 1024  # about 1 microsecond
WORK_FOR_A_TEAM = 256 * 1024  # about 5 microseconds
WORK_TO_RELEASE_THE_GIL = 2**21  # about 40 microseconds
WORK_BETWEEN_PAUSES = 2**30  # for each thread: about 20 ms

# What the host passes in a slot. A buffer stands for its address, and None for the number 1.
Slot: TypeAlias = ir.Scalar | ix.Index | host.Workspace | host.ProgressAddress | ir.Buffer | None
Word: TypeAlias = Sequence[tuple[Slot, int]]  # a sum of slots times coefficients

THREADS = ir.Scalar(host.THREADS.name, int)
INTEGER, FLOAT, TENSOR = range(3)  # the kinds of arguments, in their order


class TableStep(NamedTuple):
    kernel: KernelInfo | None  # None: stop if a check has failed
    words: Sequence[Word] = ((),)  # the first is its work
    stacks: tuple[Stack, ...] = ()
    may_pause: bool = False
    undoes: int = 0


def word_of(index: ix.Index) -> Word:
    """Split a polynomial into terms. The host evaluates the monomials, and the executor the sum."""
    return [(_slot(monomial), coefficient) for monomial, coefficient in ix.terms_of(index)]


def _slot(monomial: ix.Monomial) -> Slot:
    if len(monomial) == 1 and isinstance(monomial[0], ix.Symbol):
        return ir.Scalar(monomial[0].name, int)
    return ix.product(monomial) if monomial else None


def shareable(works: Iterable[ix.Index]) -> ix.Index:
    """Sum the work of those steps that may be worth more than one thread."""
    counts = Counter(works).items()
    return sum((work * times for work, times in counts if not ix.at_most(work, 2 * WORK_FOR_A_THREAD - 1)), 0)


def wants_team(work: ix.Index) -> bool:
    return not ix.at_most(work, WORK_FOR_A_TEAM - 1)


class LaunchTable:
    """`work` is `shareable`, `expected` has an `Expected` row for each tensor to validate, and `extra` more slots."""

    def __init__(
        self, steps: Sequence[TableStep], work: ix.Index, expected: Mapping[ir.Buffer, list[Word]], extra: list[Slot]
    ) -> None:
        self.steps, self.expected = steps, expected
        self.wants_team = wants_team(work)
        self._shareable_work = word_of(work)
        rows = [[self._shareable_work], *(step.words for step in steps), *expected.values()]
        used = dict.fromkeys([THREADS, *(slot for row in rows for word in row for slot, _ in word), *extra])
        self.slots: list[Slot] = sorted((slot for slot in used if slot is not None), key=_kind)  # from THREADS_SLOT on

    def arguments(self) -> list[Slot]:
        return [THREADS if self.wants_team else 1, *self.slots[1:]]

    def profile_info(self) -> RunInfo:
        steps = [(step.kernel, step.stacks) if step.kernel and not step.undoes else None for step in self.steps]
        return RunInfo(steps, {slot.name: at for at, slot in enumerate(self.slots) if isinstance(slot, ir.Scalar)})

    def encode(self, offsets: Mapping[str, int]) -> EncodedRun:
        """`offsets` has each kernel's place in the image."""
        numbers: dict[Slot, int] = {slot: number for number, slot in enumerate(self.slots, abi.THREADS_SLOT)}
        numbers[None] = abi.ONE_SLOT

        max_words = max(len(step.words) for step in self.steps)
        is_undo = any(step.undoes for step in self.steps)
        table = [*abi.TableHead(len(self.steps), max_words, numbers.get(host.ProgressAddress(), 0), is_undo)]
        table += _row([self._shareable_work], numbers)
        for step in self.steps:
            kernel = abi.CHECK if step.kernel is None else offsets[step.kernel.name]
            table += abi.StepHead(kernel, step.may_pause, step.undoes)
            table += _row(step.words, numbers)

        total_work = Counter[Slot]()
        for slot, coefficient in (term for step in self.steps for term in step.words[0]):
            total_work[slot] += coefficient
        rows: list[Sequence[Word]] = [[list(total_work.items())]]
        rows += [self.expected.get(slot, ()) for slot in self.slots if isinstance(slot, ir.Buffer)]
        words = [number for row in rows for number in _row(row, numbers)]
        first_float, first_tensor = (sum(_kind(slot) < kind for slot in self.slots) for kind in (FLOAT, TENSOR))
        head = SignatureHead(first_float, first_tensor, max(map(len, rows)), len(SignatureHead._fields) + len(words))
        return EncodedRun(array("q", [*head, *words]).tobytes(), array("q", table).tobytes())


def _kind(slot: Slot) -> int:
    if isinstance(slot, ir.Buffer):
        return TENSOR
    return FLOAT if isinstance(slot, ir.Scalar) and slot.type is float else INTEGER


def _row(words: Sequence[Word], numbers: Mapping[Slot, int]) -> list[int]:
    terms = []
    for word in words:
        for slot, coefficient in word or [(None, 0)]:
            wrapped = (coefficient + 2**63) % 2**64 - 2**63
            terms += [numbers[slot], wrapped, 0]
        terms[-1] = 1
    return [len(terms) // 3, *terms]
