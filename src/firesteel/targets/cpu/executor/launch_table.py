"""The table by which the driver runs kernels.

A native call's arguments land in slots: the number 1, then the thread count, other ints, floats and the addresses
of tensors. Each word that a kernel takes is a sum of slots times coefficients. In int64:

    plan = Counts, row (what is expected of a tensor, or nothing)..., row (the work to share, and in all), step...
    step = StepHead, row (the kernel's words)
    row  = number of terms, (slot, coefficient, 1 if the term ends a word)...
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from firesteel.loops.ir import index as ix
from firesteel.support.lines import Stack
from firesteel.targets.host.writer import comment

ONE, THREADS = 0, 1  # slots
CHECK = -1  # in place of a kernel: stop if the error flag is set

# In the unit of `KernelBuilder.work`: about 1 and 5 microseconds.
WORK_FOR_A_THREAD = 48 * 1024
WORK_FOR_A_TEAM = 256 * 1024
WORK_TO_RELEASE_THE_GIL = 2**21  # some 40 microseconds
WORK_BETWEEN_PAUSES = 2**30  # for each thread: some 20 ms


class Counts(NamedTuple):
    first_float: int  # among the arguments
    first_tensor: int
    steps: int
    most_words: int
    first_row_of_steps: int  # words after these counts
    progress: int  # the slot with the address of the call's `Progress`, or 0
    is_undo: int  # then it reads that count, and otherwise adds to it


class StepHead(NamedTuple):
    kernel: int  # its offset, or CHECK
    may_pause: int  # before it
    undoes: int  # it is skipped unless the call has got past this many steps


class Source(NamedTuple):
    """An argument of the native call, as Python."""

    order: int
    text: str


INT, FLOAT, TENSOR = range(3)
PROGRESS = Source(INT, "addressof(progress)")
Word: TypeAlias = Sequence[tuple[Source | None, int]]  # None is the number 1


class Step(NamedTuple):
    kernel: str | None  # None: a check
    words: Sequence[Word]
    stacks: Sequence[Stack] = ()
    may_pause: bool = False
    undoes: int = 0


def word_of(index: ix.Index) -> Word:
    terms = ix.terms_of(index)
    return [(Source(INT, "*".join(map(str, monomial))) if monomial else None, c) for monomial, c in terms]


def _sum(words: Sequence[Word]) -> Word:
    totals = Counter[Source | None]()
    for word in words:
        for source, coefficient in word:
            totals[source] += coefficient
    return list(totals.items())


def shareable(works: Sequence[ix.Index]) -> ix.Index:
    """The work in those steps that may be worth more than one thread."""
    counts = Counter(works).items()
    return sum((work * times for work, times in counts if not ix.at_most(work, 2 * WORK_FOR_A_THREAD - 1)), 0)


def wants_team(work: ix.Index) -> bool:
    return not ix.at_most(work, WORK_FOR_A_TEAM - 1)


@dataclass
class Plan:
    steps: list[Step]
    work: ix.Index
    expected: Mapping[Source, Sequence[Word]] = field(default_factory=dict)  # see runtime/cpu/operands.py
    has_progress: bool = False

    def __post_init__(self) -> None:
        rows = [*(step.words for step in self.steps), *self.expected.values(), [[(PROGRESS, 1)]] * self.has_progress]
        words = [word_of(self.work), *(word for row in rows for word in row)]
        sources = dict.fromkeys(source for word in words for source, _ in word if source is not None)
        self.sources = sorted(sources, key=lambda source: source.order)

    @property
    def wants_team(self) -> bool:
        return wants_team(self.work)

    def arguments(self) -> list[str]:
        return ["threads" if self.wants_team else "1", *(source.text for source in self.sources)]

    def describe(self, name: str) -> str:
        """As a comment. The `kernel_code` log has the functions of these names."""
        steps = (f"#     {step.kernel or 'stop if a check has failed'}{comment(step.stacks)}\n" for step in self.steps)
        return f"\n# {name} runs:\n{''.join(steps)}"

    def encode(self, offsets: Mapping[str, int]) -> bytes:
        slots: dict[Source | None, int] = {source: slot for slot, source in enumerate(self.sources, THREADS + 1)}
        slots[None] = ONE

        def row(words: Sequence[Word]) -> list[int]:
            numbers = []
            for word in words:
                for source, coefficient in word or [(None, 0)]:
                    numbers += [slots[source], (coefficient + 2**63) % 2**64 - 2**63, 0]
                numbers[-1] = 1
            return [len(numbers) // 3, *numbers]

        floats, tensors = (1 + sum(source.order < order for source in self.sources) for order in (FLOAT, TENSOR))
        expected = [self.expected.get(source, ()) for source in self.sources if source.order == TENSOR]
        operands = [number for words in expected for number in row(words)]
        most_words = max(2, *map(len, expected), *(len(step.words) for step in self.steps))
        all_work = _sum([step.words[0] for step in self.steps])
        is_undo = any(step.undoes for step in self.steps)
        counts = Counts(floats, tensors, len(self.steps), most_words, len(operands), slots.get(PROGRESS, 0), is_undo)
        table = [*counts, *operands, *row([word_of(self.work), all_work])]
        for step in self.steps:
            table += StepHead(CHECK if step.kernel is None else offsets[step.kernel], step.may_pause, step.undoes)
            table += row(step.words)
        return array("q", table).tobytes()
