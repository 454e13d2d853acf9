"""Lays the guards out as Python. A source that is used twice is evaluated once."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from firesteel.guards.notes import Guards
from firesteel.guards.sources import Guard, Source
from firesteel.runtime.segment import SOME_GUARD

DEEPEST_INLINE = 12  # Python's parser has a limit
_NEGATION = re.compile(r"not ((?:(?! and | or | if ).)*)")


class Prologue:
    """A guard that fails returns its line, counted from `first_line`, if there is one. `given` have names already."""

    def __init__(
        self,
        guards: Iterable[Guard],
        reads: Mapping[Source, str],
        first_line: int | None,
        given: Mapping[Source, str] = {},
    ) -> None:
        self.lines: list[str] = []
        self.notes: Guards = {}  # for each line that can fail
        self._first_line = first_line
        self._wanted, self._names = reads, dict(given)
        self._guard: Guard | None = None
        self._cause: object = None
        always, skippable = list[Guard](), list[Guard]()
        for guard in guards:
            (always if guard.unless is None else skippable).append(guard)
        conditions = dict.fromkeys(guard.unless for guard in skippable if guard.unless)
        self._uses = _count_uses(
            [*(source for guard in always for source in guard.operands), *reads, *conditions], given
        )
        for self._guard in always:
            self._check(self._guard)
        self._guard = None
        for source in reads:
            self._bind(source)
        for condition, block in itertools.groupby(skippable, lambda guard: guard.unless):
            assert condition is not None
            self._add(f"if not {self._express(condition)}:", None)
            for guard in block:
                operands = map(self._inline, guard.operands)
                self._add(f"    {self._test((guard.test or '({},)').format(*operands))}", guard)

    def _check(self, guard: Guard) -> None:
        if guard.test is None:
            self._bind(guard.operands[0])
            return
        operands = [self._express(source) for source in guard.operands]
        test = guard.test.format(*operands)
        self._add(self._test(f"{test} or binds({guard.binds!r}, {operands[0]})" if guard.binds else test), guard)

    def _test(self, test: str) -> str:
        line = SOME_GUARD if self._first_line is None else self._first_line + len(self.lines)
        return f"if {opposite[1] if (opposite := _NEGATION.fullmatch(test)) else f'not ({test})'}: return {line}"

    def _add(self, line: str, guard: Guard | None) -> None:
        if guard is not None and self._first_line is not None:
            texts = tuple([source.text for source in guard.operands])
            self.notes[self._first_line + len(self.lines)] = (guard.test, texts, guard.cause)
            if guard.cause and guard.cause[-1] != self._cause:
                self._cause = guard.cause[-1]
                line += f"  # {self._cause}"
        self.lines.append(line)

    def _express(self, source: Source, depth: int = 0) -> str:
        if not source.operands:
            return source.text
        if source in self._names or source in self._wanted or self._uses[source] > 1 or depth > DEEPEST_INLINE:
            return self._bind(source)
        return source.template.format(*[self._express(operand, depth + 1) for operand in source.operands])

    def _inline(self, source: Source) -> str:
        """Binds no name, for a line that may be skipped."""
        if source in self._names or not source.operands:
            return self._names.get(source, source.text)
        return source.template.format(*map(self._inline, source.operands))

    def _bind(self, source: Source) -> str:
        if not source.operands:
            return source.text
        if source not in self._names:
            expression = source.template.format(*map(self._express, source.operands))
            name = self._names[source] = self._wanted.get(source, f"v{len(self._names)}")
            self._add(f"{name} = {expression}", self._guard and Guard(None, (source,), self._guard.cause))
        return self._names[source]


def _count_uses(sources: list[Source], given: Mapping[Source, str]) -> Counter[Source]:
    uses: Counter[Source] = Counter()
    while sources:
        source = sources.pop()
        uses[source] += 1
        if uses[source] == 1 and source not in given:
            sources += source.operands
    return uses
