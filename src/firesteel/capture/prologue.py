"""Lays the guards out as Python. A source that is used twice is evaluated once."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from firesteel.capture.sources import Guard, Source
from firesteel.runtime.segment import GuardNote

DEEPEST_INLINE = 12  # Python's parser has a limit

# From the path that a guard takes to the one that the user wrote.
_SHORTHANDS = [
    (re.compile(r"read_field\(([^(), ]+), '(\w+)'\)"), r"\1.\2"),
    (re.compile(r"\.__dict__\['_(?:modules|parameters|buffers)'\]\['(\d+)'\]"), r"[\1]"),
    (re.compile(r"\.__dict__(?:\['_(?:modules|parameters|buffers)'\])?\['(\w+)'\]"), r".\1"),
    (re.compile(r"\b([A-Za-z]\w*?)_\d+\b(?:\(\)(?=$|[ .]))?(?!')"), r"\1"),
    (re.compile(r"(?<![\w.\]])[\w.\[\]']+\.__(?:globals|builtins)__\['(\w+)'\]"), r"\1"),
]


class Prologue:
    def __init__(self, guards: Iterable[Guard], reads: Mapping[Source, str], labels: Mapping[str, str]) -> None:
        guards = list(guards)
        self.lines: list[tuple[str, Guard | None]] = []
        self._labels = labels
        self._wanted, self._names = reads, dict[Source, str]()
        self._uses: Counter[Source] = Counter()
        self._count([*(source for guard in guards for source in guard.operands), *reads])
        for guard in guards:
            self._guard: Guard | None = guard
            if guard.test is None:
                self._bind(guard.operands[0])
            else:
                test = guard.test.format(*map(self._express, guard.operands))
                self.lines.append((f"if not ({test}): return {{line}}", guard))
        self._guard = None
        for source in reads:
            self._bind(source)

    def _count(self, sources: list[Source]) -> None:
        while sources:
            source = sources.pop()
            self._uses[source] += 1
            if self._uses[source] == 1:
                sources += source.operands

    def _express(self, source: Source, depth: int = 0) -> str:
        if not source.operands:
            return source.text
        if source in self._names or source in self._wanted or self._uses[source] > 1 or depth > DEEPEST_INLINE:
            return self._bind(source)
        return source.template.format(*[self._express(operand, depth + 1) for operand in source.operands])

    def _bind(self, source: Source) -> str:
        if not source.operands:
            return source.text
        if source not in self._names:
            expression = source.template.format(*map(self._express, source.operands))
            name = self._names[source] = self._wanted.get(source, f"v{len(self._names)}")
            self.lines.append((f"{name} = {expression}", self._guard and Guard(None, (source,), self._guard.cause)))
        return self._names[source]

    def render(self, first_line: int) -> tuple[list[str], Mapping[int, GuardNote]]:
        """The lines, and what to tell the user about each line that can fail."""
        lines, guards, cause = [], {}, None
        for number, (text, guard) in enumerate(self.lines, first_line):
            if text.endswith("{line}"):
                text = text.removesuffix("{line}") + str(number)
            if guard is not None:
                guards[number] = guard
                if guard.cause and guard.cause[-1] != cause:
                    text += f"  # {(cause := guard.cause[-1])}"
            lines.append(text)
        return lines, Notes(guards, self._labels)


class Notes(Mapping[int, GuardNote]):
    """Guards in the user's terms. Few are ever read, so they are worded on demand."""

    def __init__(self, guards: Mapping[int, Guard], labels: Mapping[str, str]) -> None:
        self._guards, self._labels = guards, labels

    def __getitem__(self, line: int) -> GuardNote:
        guard = self._guards[line]
        text = (guard.test or "{} exists").format(*[self._word(source) for source in guard.operands])
        text = re.sub(r"( is \S+) is not None$", r"\1", text)
        return GuardNote(text, guard.cause, guard.operands[0].text if guard.operands else "")

    def _word(self, source: Source) -> str:
        text = self._label(source, 0)
        for pattern, shorthand in _SHORTHANDS:
            text = pattern.sub(shorthand, text)
        return text

    def _label(self, source: Source, depth: int) -> str:
        if source.text in self._labels or not source.operands:
            return self._labels.get(source.text, source.text)
        if depth > 64 or (depth > 4 and source.text.startswith("<")):
            return "..."
        return source.template.format(*[self._label(operand, depth + 1) for operand in source.operands])

    def __iter__(self) -> Iterator[int]:
        return iter(self._guards)

    def __len__(self) -> int:
        return len(self._guards)
