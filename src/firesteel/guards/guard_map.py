"""Maps a segment's lines back to its guards, also after a trip through the disk, and words them for the user."""

from __future__ import annotations

import enum
import marshal
import types
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from firesteel.guards.kinds import Assumption, Expectation
from firesteel.guards.printers import evaluate
from firesteel.guards.sources import (
    KINDS,
    LONGEST_TEXT,
    AttrSource,
    ItemSource,
    LiteralSource,
    Node,
    ReferenceSource,
    Source,
)
from firesteel.report.journal import FailedGuard
from firesteel.support.interrupts import suppress
from firesteel.support.lines import Stack, UserLine, format_stack, line_of


class GuardNote(NamedTuple):
    """One guard, in the user's words."""

    text: str
    cause: Stack
    subject: Source

    def __str__(self) -> str:
        return f"{self.text}  # {line_of(self.cause)}" if self.cause else self.text


class GuardMap:
    """Few guards are ever read, so each is worded on demand.

    `labels` has the user's names for the segment's inputs, by the texts of their sources.
    """

    def __init__(
        self, by_line: Mapping[int, Assumption], labels: Mapping[str, str], bindable: Collection[str] = ()
    ) -> None:
        self.by_line = by_line
        self.labels = labels
        self.bindable = bindable  # see `Prologue`
        self.word = Wording(labels)

    def get(self, line: int) -> GuardNote | None:
        if line not in self.by_line:
            return None
        guard, cause = self.by_line[line]
        return GuardNote(guard.readable(self.word), cause, guard.subject)

    def listing(self, *, verbose: bool) -> str:
        notes = filter(None, map(self.get, self.by_line))
        texts = (f"{note.text}\n{format_stack(note.cause)}".rstrip() if verbose else str(note) for note in notes)
        return "\n".join(dict.fromkeys(texts))

    def failure(self, line: int, namespace: Mapping[str, Any], inputs: tuple[Any, ...]) -> FailedGuard:
        """Explain why `inputs` fail the guard on `line`, in the segment whose globals are `namespace`."""
        if line not in self.by_line:
            return FailedGuard("the code that was compiled earlier has been withdrawn", "", "", "", ())
        parameters = namespace["segment"].__code__.co_varnames
        return explain_failure(self.by_line[line], self.word, {**namespace, **dict(zip(parameters, inputs))})

    def to_bytes(self) -> bytes:
        encoder = _NodeEncoder()
        causes = {id(cause): cause for _, cause in self.by_line.values()}
        stacks: dict[int, Any] = {key: tuple(map(tuple, cause)) for key, cause in causes.items()}
        lines = {line: (encoder.add(guard), stacks[id(cause)]) for line, (guard, cause) in self.by_line.items()}
        return zlib.compress(marshal.dumps((encoder.nodes, lines, dict(self.labels))), level=1)

    @classmethod
    def from_bytes(cls, data: bytes) -> GuardMap:
        """No bytes stand for no guards."""
        nodes, lines, labels = marshal.loads(zlib.decompress(data)) if data else ([], {}, {})
        return cls(_StoredAssumptions(nodes, lines), labels)


class _NodeEncoder:
    """Flattens nodes for `marshal`. Each is its kind and its fields, in which `[n]` stands for the n-th node."""

    def __init__(self) -> None:
        self.nodes: list[list[Any]] = []
        self._positions: dict[str, list[int]] = {}  # of sources, by text

    def add(self, node: Node) -> int:
        encoded: list[Any]
        if type(node) is LiteralSource and type(node.value) not in (bool, int, float, str):
            encoded = ["ScopeSource", node.text]  # a message needs no more of it
        else:
            encoded = [type(node).__name__]
            for name in node.__match_args__:
                encoded.append(self._field(getattr(node, name)))
        self.nodes.append(encoded)
        return len(self.nodes) - 1

    def _field(self, field: object) -> object:
        if isinstance(field, Source):
            return self._positions.get(field.text) or self._positions.setdefault(field.text, [self.add(field)])
        return tuple(map(self._field, field)) if type(field) is tuple else field


class _StoredAssumptions(Mapping[int, Assumption]):
    """Rebuilds only the guards that are asked for."""

    def __init__(self, nodes: list[list[Any]], lines: dict[int, tuple[int, tuple[Any, ...]]]) -> None:
        self._nodes = nodes
        self._lines = lines
        self._built: dict[int, Any] = {}

    def __getitem__(self, line: int) -> Assumption:
        position, stack = self._lines[line]
        # Without recursion, since a chain of arithmetic may be thousands of nodes long.
        needed = set()
        pending: list[Any] = [[position]]
        while pending:
            field = pending.pop()
            if type(field) is tuple:
                pending += field
            elif type(field) is list and field[0] not in needed and field[0] not in self._built:
                needed.add(field[0])
                pending += self._nodes[field[0]]
        for at in sorted(needed):
            kind, *fields = self._nodes[at]
            self._built[at] = KINDS[kind](*map(self._field, fields))
        return Assumption(self._built[position], tuple(UserLine(*each) for each in stack))

    def _field(self, field: Any) -> Any:
        if type(field) is tuple:
            return tuple(map(self._field, field))
        return self._built[field[0]] if type(field) is list else field

    def __iter__(self) -> Iterator[int]:
        return iter(self._lines)

    def __len__(self) -> int:
        return len(self._lines)


LONGEST_VALUE = 120
DEEPEST_SHOWN = 40  # steps of a path or of a computation
# Showing these runs none of the user's code.
SHOWN_BY_REPR = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.layout)
SHOWN_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType)


class Wording:
    """Prints a source as the user would have written it. `labels` has their names for the inputs, by text."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._words = dict(labels)

    def __call__(self, source: Source, depth: int = 0) -> str:
        if source.text not in self._words:
            if depth > DEEPEST_SHOWN:
                return "..."
            text = self._shorthand(source, depth + 1) or source.python(lambda operand: self(operand, depth + 1))
            self._words[source.text] = "..." if source.operands and len(text) > LONGEST_TEXT else text
        return self._words[source.text]

    def _shorthand(self, source: Source, depth: int) -> str | None:
        """Turn the path that a guard takes, through namespaces, into the one that the user wrote."""
        match source:
            case ReferenceSource(label):
                return label
            case AttrSource(base, name):
                return f"{self(base, depth)}.{name}"
            case ItemSource(namespace, LiteralSource(str(name))) if name.isidentifier() or name.isdecimal():
                step = f"[{name}]" if name.isdecimal() else f".{name}"
                match namespace:
                    case AttrSource(_, "__globals__" | "__builtins__"):
                        return name
                    case AttrSource(owner, "__dict__") | ItemSource(
                        AttrSource(owner, "__dict__"), LiteralSource("_modules" | "_parameters" | "_buffers")
                    ):
                        return self(owner, depth) + step
        return None


def explain_failure(assumption: Assumption, word: Wording, scope: Mapping[str, Any]) -> FailedGuard:
    """Sources have no effects, so the subject of the failed guard can be evaluated again to see its new value."""
    guard, cause = assumption
    expectation = guard.expectation()
    old = _old_value(expectation, word)
    new = ""
    with suppress(Exception):  # the path to it may be gone
        value = evaluate(expectation.subject, scope)
        new = show(value)
        if type(value) in (tuple, list, dict, set):
            old = {"False": "empty", "True": "not empty"}.get(old, old)
    return FailedGuard(guard.readable(word), word(expectation.subject), old, new, cause)


def _old_value(expectation: Expectation, word: Wording) -> str:
    _, value, holds = expectation
    if value is None:
        return ""
    text = show(value.value) if type(value) is LiteralSource and type(value.value) in SHOWN_BY_REPR else word(value)
    return text if holds else f"not {text}"


def show(value: Any, depth: int = 0) -> str:
    """Describe a value briefly, without running any of the user's code."""
    kind = type(value)
    if kind in SHOWN_BY_REPR:
        text = hex(value) if kind is int and value.bit_length() >= 256 else repr(value)  # Python limits decimal text
    elif kind in (tuple, list, torch.Size) and depth < 2:
        items = ", ".join(show(item, depth + 1) for item in value[:LONGEST_VALUE])
        text = f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    elif issubclass(kind, SHOWN_BY_NAME):
        text = value.__qualname__
    elif issubclass(kind, enum.Enum):
        text = f"{kind.__name__}.{value.name}"
    elif kind in (dict, set, frozenset):
        text = f"a {kind.__name__} of {len(value)}"
    else:
        text = f"a {kind.__qualname__}"
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 3]}..."
