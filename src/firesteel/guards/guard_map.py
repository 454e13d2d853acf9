"""Maps a segment's lines back to its guards, also after a trip through the disk, and words them for the user."""

import enum
import functools
import marshal
import types
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch

from firesteel.guards.kinds import Assumption, Like, Pattern
from firesteel.guards.printers import evaluate
from firesteel.guards.sources import (
    KINDS,
    LONGEST_TEXT,
    AttrSource,
    ItemSource,
    LiteralSource,
    Node,
    ReferenceSource,
    Show,
    Source,
    rerooting,
)
from firesteel.report.journal import FailedGuard
from firesteel.support.interrupts import suppress
from firesteel.support.lines import Stack, UserLine, format_stack, line_of

LONGEST_VALUE = 120
DEEPEST_SHOWN = 40  # steps of a path or of a computation
# Showing these runs none of the user's code.
SHOWN_BY_REPR = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.layout)
SHOWN_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType)


class GuardNote(NamedTuple):
    """One guard, in the user's words."""

    text: str
    cause: Stack
    subject: Source

    def __str__(self) -> str:
        return f"{self.text}  # {line_of(self.cause)}" if self.cause else self.text


class GuardMap:
    """Few guards are ever read, so each is worded on demand."""

    def __init__(
        self, by_line: Mapping[int, Assumption], labels: Mapping[str, str], bindable: Collection[str] = ()
    ) -> None:
        self.by_line = by_line
        self.labels = labels  # the user's names for the segment's inputs, by the texts of their sources
        self.bindable = bindable  # see `Prologue`
        self._words = dict(labels)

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
        guard, cause = self.by_line[line]
        scope = {**namespace, **dict(zip(namespace["segment"].__code__.co_varnames, inputs))}
        if type(guard) is Like:
            with suppress(Exception):
                inner, cause = self.by_line[evaluate(guard.pattern.call(guard.subject, *guard.others), scope)]
                guard = inner.map(rerooting(guard.model, guard.subject))
        subject, expected, holds = guard.expectation()
        old = new = ""
        if expected is not None:
            old = self.word(expected)
            if type(expected) is LiteralSource and type(expected.value) in SHOWN_BY_REPR:
                old = describe(expected.value)
            old = old if holds else f"not {old}"
        with suppress(Exception):  # sources have no effects, but the path to the subject may be gone
            value = evaluate(subject, scope)
            new = describe(value)
            if type(value) in (tuple, list, dict, set):
                old = {"False": "empty", "True": "not empty"}.get(old, old)
        return FailedGuard(guard.readable(self.word), self.word(subject), old, new, cause)

    def word(self, source: Source, depth: int = 0) -> str:
        """Print a source as the user would have written it."""
        if source.text not in self._words:
            if depth > DEEPEST_SHOWN:
                return "..."
            inner = functools.partial(self.word, depth=depth + 1)
            text = _shorthand(source, inner) or source.python(inner)
            self._words[source.text] = "..." if source.operands and len(text) > LONGEST_TEXT else text
        return self._words[source.text]

    def to_bytes(self) -> bytes:
        """Flatten the nodes for `marshal`. Each is its kind and its fields, in which `[n]` stands for the n-th node."""
        nodes: list[list[Any]] = []
        positions: dict[str, list[int]] = {}  # of sources, by text

        def add(node: Node) -> int:
            if type(node) is Pattern or (
                type(node) is LiteralSource and type(node.value) not in (bool, int, float, str)
            ):
                nodes.append(["ScopeSource", node.text])  # a message needs no more of it
            else:
                nodes.append([type(node).__name__, *[encode(getattr(node, name)) for name in node.__match_args__]])
            return len(nodes) - 1

        def encode(field: object) -> object:
            if isinstance(field, Source):
                return positions.get(field.text) or positions.setdefault(field.text, [add(field)])
            return tuple(map(encode, field)) if type(field) is tuple else field

        causes = {id(cause): cause for _, cause in self.by_line.values()}
        stacks: dict[int, Any] = {key: tuple(map(tuple, cause)) for key, cause in causes.items()}
        lines = {line: (add(guard), stacks[id(cause)]) for line, (guard, cause) in self.by_line.items()}
        return zlib.compress(marshal.dumps((nodes, lines, dict(self.labels))), level=1)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """No bytes stand for no guards."""
        nodes, lines, labels = marshal.loads(zlib.decompress(data)) if data else ([], {}, {})
        return cls(_StoredAssumptions(nodes, lines), labels)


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


def _shorthand(source: Source, word: Show) -> str | None:
    """Turn the path that a guard takes, through namespaces, into the one that the user wrote."""
    match source:
        case ReferenceSource(label):
            return label
        case AttrSource(base, name):
            return f"{word(base)}.{name}"
        case ItemSource(namespace, LiteralSource(str(name))) if name.isidentifier() or name.isdecimal():
            match namespace:
                case AttrSource(_, "__globals__" | "__builtins__"):
                    return name
                case AttrSource(owner, "__dict__") | ItemSource(
                    AttrSource(owner, "__dict__"), LiteralSource("_modules" | "_parameters" | "_buffers")
                ):
                    return word(owner) + (f"[{name}]" if name.isdecimal() else f".{name}")
    return None


def describe(value: Any, depth: int = 0) -> str:
    """Describe a value briefly, without running any of the user's code."""
    kind = type(value)
    if kind in SHOWN_BY_REPR:
        text = hex(value) if kind is int and value.bit_length() >= 256 else repr(value)  # Python limits decimal text
    elif kind in (tuple, list, torch.Size) and depth < 2:
        items = ", ".join(describe(item, depth + 1) for item in value[:LONGEST_VALUE])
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
