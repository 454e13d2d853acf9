"""Lays out the steps of a table: control flow as jumps, and arithmetic on the indices of loops in registers.

The host evaluates whatever is fixed for a whole run. So a term such as `4*t*n` is the register of `t` times the slot of
`n`, and only products, quotients and extremes of indices take instructions.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from firesteel.loops.ir import index as ix
from firesteel.runtime.cpu.abi import ONE_REGISTER, Instruction
from firesteel.targets.cpu.executor import launch_table
from firesteel.targets.cpu.executor.launch_table import InRegister, TableStep, Word, slot_of, word_of

INSTRUCTIONS = {
    ix.Quotient: Instruction.QUOTIENT,
    ix.Remainder: Instruction.REMAINDER,
    ix.Minimum: Instruction.MINIMUM,
    ix.Maximum: Instruction.MAXIMUM,
}
WHILE_TURNS = 16  # what estimates take a while loop to make


class Assembler:
    def __init__(self) -> None:
        self.steps: list[TableStep] = []
        self._works: list[tuple[ix.Index, ix.Index]] = []  # that of one run of a step, and the number of its runs
        self._runs: ix.Index = 1  # of the current block
        self._counts: dict[str, ix.Index] = {}  # of the loops around, by the name of the index
        self._registers: dict[str, int] = {}  # by the text of the value, where it is sure to have been computed
        self._numbers = itertools.count(ONE_REGISTER + 1)

    @property
    def work(self) -> launch_table.Work:
        return launch_table.Work.of(self._works)

    def add(self, step: TableStep, work: ix.Index = 0) -> None:
        self.steps.append(step)
        if self._runs != 1:
            self._works.append((launch_table.WORK_OF_A_STEP, self._runs))
        self._works.append((self.typical(work), self._runs))

    def overlap(self, first: int, shares: Sequence[int], team: int) -> None:
        """Have a team of this size run steps side by side, from the number `first` on."""
        for number, share in enumerate(shares, first):
            self.steps[number] = self.steps[number]._replace(threads=share)
        self.steps[first] = self.steps[first]._replace(team=team, overlap=len(shares))

    def typical(self, index: ix.Index) -> ix.Index:
        """Estimate an index by its value in the middle of the loops around."""
        varying = {each: self._counts[each.name] // 2 for each in ix.symbols_of(index) if each.name in self._counts}
        return ix.substitute(index, varying)

    def word(self, index: ix.Index) -> Word:
        """Add the instructions that an index needs, and give it as a word for the step that follows."""
        if not self._counts:
            return word_of(index)
        word = []
        for monomial, coefficient in ix.terms_of(index):
            varying = tuple(atom for atom in monomial if any(each.name in self._counts for each in atom.symbols))
            slot = slot_of(tuple(atom for atom in monomial if atom not in varying))
            word.append((InRegister(self._register_of(varying), slot) if varying else slot, coefficient))
        return word

    def loop(self, index: ix.Symbol, count: ix.Index, body: Callable[[], object], uncounted: ix.Index) -> None:
        """`uncounted` is the work of an iteration that its kernels do not declare. It counts toward a pause."""
        limit, counter = self.word(count), next(self._numbers)
        entry = self._jump(word_of(-1), [], counter)
        with self._block(self.typical(count)):
            self._counts[index.name], self._registers[index.name] = self.typical(count), counter
            body()
            uncounted = self.typical(uncounted)
            self._works.append((1, self._runs * uncounted))
        self._land(entry)
        self._jump([(InRegister(counter), 1), (None, 1)], limit, counter, entry + 1, uncounted)

    def while_loop(
        self, test: Callable[[], object], predicate: Word, body: Callable[[], object], uncounted: ix.Index
    ) -> None:
        self._works.append((1, launch_table.WORK_TO_RELEASE_THE_GIL))  # it may never end
        start = len(self.steps)
        with self._block(WHILE_TURNS):
            test()
            leave = self._jump_unless(self.read(predicate))
            body()
            self._jump([], word_of(1), target=start, work=self.typical(uncounted))
        self._land(leave)

    def branch(self, condition: Word, if_true: Callable[[], object], if_false: Callable[[], object]) -> None:
        otherwise = self._jump_unless(condition)
        with self._block(1):
            if_true()
        done = self._jump([], word_of(1))
        self._land(otherwise)
        with self._block(1):
            if_false()
        self._land(done)

    def read(self, address: Word) -> Word:
        """Give the bool at an address."""
        return [(InRegister(self._instruction(Instruction.READ, address, [])), 1)]

    @contextmanager
    def _block(self, runs: ix.Index) -> Iterator[None]:
        outside = self._runs, dict(self._counts), dict(self._registers)
        self._runs *= runs
        yield
        self._runs, self._counts, self._registers = outside

    def _register_of(self, factors: ix.Monomial) -> int:
        text = "*".join(map(str, factors))
        if text not in self._registers:
            match factors:
                case [ix.Operation(left, right) as operation]:
                    operands = INSTRUCTIONS[type(operation)], left, right
                case _:
                    operands = Instruction.MULTIPLY, factors[0], ix.product(factors[1:])
            self._registers[text] = self._instruction(operands[0], *map(self.word, operands[1:]))
        return self._registers[text]

    def _instruction(self, instruction: Instruction, left: Word, right: Word) -> int:
        register = next(self._numbers)
        self.add(TableStep(instruction, [[], left, right], may_pause=True, register=register))
        return register

    def _jump(self, left: Word, right: Word, register: int = 0, target: int = 0, work: ix.Index = 0) -> int:
        """Jump if `left < right`. Give the number of the step."""
        words, register = [word_of(work), left, right], register or next(self._numbers)
        self.add(TableStep(Instruction.JUMP, words, may_pause=True, register=register, target=target))
        return len(self.steps) - 1

    def _jump_unless(self, condition: Word) -> int:
        return self._jump(condition, word_of(1))

    def _land(self, jump: int) -> None:
        """Aim a jump at the next step."""
        self.steps[jump] = self.steps[jump]._replace(target=len(self.steps))
