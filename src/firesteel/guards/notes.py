"""What a user reads about a segment's guards. Few are ever read, so they are worded on demand."""

from __future__ import annotations

import marshal
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from firesteel.support.lines import Stack, UserLine, line_of

# By line: the test, such as "{} is None", the texts of its operands, and the user's lines that led to it.
Guards = dict[int, tuple[str | None, tuple[str, ...], Stack]]
Labels = dict[str, str]  # the user's names for a segment's inputs

_INPUT = re.compile(r"(?<![\w.'])(?:target|(?:args|kwargs|frames)(?:\[(?:\d+|'\w+')\]){1,2})")
# From the path that a guard takes to the one that the user wrote.
_SHORTHANDS = [
    (re.compile(r"<[0-9a-f]{24}>"), "..."),
    (re.compile(r"read_field\(([^(), ]+), '(\w+)'\)"), r"\1.\2"),
    (re.compile(r"\.__dict__\['_(?:modules|parameters|buffers)'\]\['(\d+)'\]"), r"[\1]"),
    (re.compile(r"\.__dict__(?:\['_(?:modules|parameters|buffers)'\])?\['(\w+)'\]"), r".\1"),
    (re.compile(r"(?<![\w.'])([A-Za-z]\w*?)_\d+\b(?:\(\)(?=$|[ .]))?(?!')"), r"\1"),
    (re.compile(r"(?<![\w.\]])[\w.\[\]']+\.__(?:globals|builtins)__\['(\w+)'\]"), r"\1"),
]


class GuardNote(NamedTuple):
    text: str
    cause: Stack
    subject: str  # the generated expression whose value it tests
    code: str  # the generated test

    def __str__(self) -> str:
        return f"{self.text}  # {line_of(self.cause)}" if self.cause else self.text


class Notes(Mapping[int, GuardNote]):
    """By the line of the segment on which each guard stands."""

    def __init__(self, fetch: Callable[[], tuple[Guards, Labels]]) -> None:
        self._fetch = fetch

    @classmethod
    def of(cls, guards: Guards, labels: Labels) -> Notes:
        return cls(lambda: (guards, labels))

    @classmethod
    def from_bytes(cls, data: bytes) -> Notes:
        return cls(lambda: marshal.loads(zlib.decompress(data)))

    def to_bytes(self) -> bytes:
        guards, labels = self._data
        distinct = {id(stack): stack for _, _, stack in guards.values()}
        stacks = {key: tuple(map(tuple, stack)) for key, stack in distinct.items()}
        plain = {line: (test, operands, stacks[id(stack)]) for line, (test, operands, stack) in guards.items()}
        return zlib.compress(marshal.dumps((plain, labels)), level=1)

    @cached_property
    def _data(self) -> tuple[Guards, Labels]:
        return self._fetch()

    def __getitem__(self, line: int) -> GuardNote:
        test, operands, cause = self._data[0][line]
        text = (test or "{} exists").format(*map(self.word, operands))
        text = re.sub(r"( is \S+) is not None$", r"\1", text)
        stack = tuple(UserLine(*each) for each in cause)
        return GuardNote(text, stack, operands[0] if operands else "", (test or "{}").format(*operands))

    @property
    def labels(self) -> Labels:
        return self._data[1]

    def test_at(self, line: int) -> str | None:
        return self._data[0].get(line, (None,))[0]

    def word(self, text: str) -> str:
        """A generated expression, as the user would have written it."""
        text = _INPUT.sub(lambda found: self._label(found[0]), text)
        for pattern, shorthand in _SHORTHANDS:
            text = pattern.sub(shorthand, text)
        return text

    def _label(self, text: str) -> str:
        labels, (outer, bracket, last) = self._data[1], text.rpartition("[")
        return labels.get(text) or labels.get(outer, outer) + bracket + last

    def __iter__(self) -> Iterator[int]:
        return iter(self._data[0])

    def __len__(self) -> int:
        return len(self._data[0])
