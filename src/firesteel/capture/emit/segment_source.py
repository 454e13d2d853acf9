"""Puts a segment's source together from its guards and its body, and writes the opener of one that is stored.

`segment` checks every guard in Python, and is the one to read. `quick` leaves most of them to a table, cannot
tell which one failed, and is the one that runs. `runtime/cache/segment_cache.py` explains openers.
"""

import marshal
import types
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from firesteel import cache
from firesteel.guards import sources
from firesteel.guards.guard_map import GuardMap
from firesteel.guards.kinds import Assumption, Between, Contains, Equals, Guard, Identical, Learns, Like, Pin, Truth
from firesteel.guards.printers import FIRST_GUARD_LINE, Prologue, Tabulation, define, evaluate, trying
from firesteel.guards.sources import AttrSource, CallSource, ItemSource, LiteralSource, MethodSource, Source
from firesteel.runtime.cache.segment_cache import Learner, Opener, content_of
from firesteel.runtime.segment import SOME_GUARD, Segment
from firesteel.support.lines import Stack, is_in_torch
from firesteel.support.source import function, tuple_of

FEWEST_ROWS = 24  # that are worth a native call
# Literals of these types are mere names, and hold neither text nor a number.
_NAMED_TYPES = (
    *(types.NoneType, bool, types.EllipsisType, types.NotImplementedType),
    *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme),
)


class SegmentSource(NamedTuple):
    source: str
    guards: GuardMap
    quick_source: str = ""
    rows: bytes = b""


def assemble(
    parameters: Sequence[str],
    assumptions: Sequence[Assumption],
    reads: Mapping[Source, str],
    body: list[str],
    labels: Mapping[str, str],
    *,
    tabulate: bool,
) -> SegmentSource:
    """`reads` are the sources that `body` needs, with their variables. `labels` are for the GuardMap."""
    prologue = Prologue(assumptions, reads, first_line=FIRST_GUARD_LINE)
    checks = trying(prologue.lines, "error.__traceback__.tb_lineno")
    probe = f"if probing: return [{', '.join(reads.values())}]"
    source = function("segment", [*parameters, "probing=False"], [*checks, probe, *body])
    for pattern in dict.fromkeys(guard.pattern for guard, _ in assumptions if type(guard) is Like):
        definition, by_line = define(pattern, first_line=source.count("\n") + 1)
        source += definition
        prologue.by_line |= by_line
    guards = GuardMap(prologue.by_line, labels, prologue.bindable)
    if not tabulate or len(table := Tabulation(parameters, assumptions, reads)) < FEWEST_ROWS:
        return SegmentSource(source, guards)
    kept = {source: reads.get(source, f"found{position}") for position, source in enumerate(table.kept)}
    quick_checks = [
        f"if (found := check_table({', '.join(parameters)})) is None: return {SOME_GUARD}",
        f"[{', '.join(kept.values())}] = found",
        *trying(Prologue(table.residual, reads, failure=SOME_GUARD, given=kept).lines, str(SOME_GUARD)),
    ]
    quick = function("quick", parameters, quick_checks + body)
    constants = function("table_constants", [], [f"return {tuple_of(table.constants)}"])
    return SegmentSource(source, guards, quick + constants, table.encode())


def write_opener(segment: Segment, parameters: Sequence[str], assumptions: Sequence[Assumption]) -> Opener | None:
    """Return None if the guards fix no private value."""
    fixed = enumerate(_private_value(guard, cause, segment.namespace) for guard, cause in assumptions)
    if not (values := {at: value for at, value in fixed if value is not None}):
        return None
    guards = [Learns(guard.subject) if at in values else guard for at, (guard, _) in enumerate(assumptions)]
    concealer = _Concealer()
    concealed = []
    for at in _backward_slice(guards[: max(values) + 1]):
        concealed.append(Assumption(guards[at].map(concealer.conceal), assumptions[at].cause))
        if at in values:
            concealer.learn(values[at])
    in_the_clear = {source.text for source in concealer.concealed.values()}
    labels = {text: label for text, label in segment.guards.labels.items() if text in in_the_clear}
    made = assemble(parameters, concealed, {}, [], labels, tabulate=False)
    opener = Segment.from_source(made.source, {}, None, made.guards)
    return Opener(opener, concealer.literals(), concealer.learner.secret)


def _private_value(guard: Guard, cause: Stack, namespace: Mapping[str, Any]) -> Any:
    """Return the value to which a guard fixes its subject, or None unless that is private."""
    if isinstance(guard, Equals):
        constant = guard.expected
    elif isinstance(guard, Between) and guard.least == guard.greatest:
        constant = guard.least
    else:
        return None
    subject = guard.subject
    whole = subject.base if isinstance(subject, ItemSource) else subject
    match whole:
        case CallSource(sources.LEN) | AttrSource(_, "shape" | "_version") | MethodSource(_, "stride", ()):
            return None  # metadata
    if isinstance(constant, LiteralSource):
        value = constant.value
    elif any(isinstance(part, sources.RootSource) for part in constant.walk()):
        return None
    else:
        value = evaluate(constant, namespace)
    return value if content_of(value) and not _is_public(value, subject, whole, cause) else None


def _is_public(value: Any, subject: Source, whole: Source, cause: Stack) -> bool:
    """Public are numeric settings, the geometry that torch's modules read from theirs, and the numbering of layers."""
    if type(value) is tuple:
        return value == tuple(map(str, range(len(value))))
    is_geometry = type(value) is int and sources.is_setting(whole) and bool(cause) and is_in_torch(cause[-1].file)
    return is_geometry or (type(value) in (int, float) and sources.is_setting(subject))


def _backward_slice(guards: Sequence[Guard]) -> list[int]:
    """Return the positions of the guards that learn, and of those that make it safe to evaluate their sources."""
    binders: dict[Source, Guard] = {}
    for guard in guards:
        if isinstance(guard, Pin) and not guard.reference.is_importable:
            binders.setdefault(guard.reference, guard)
    needed: set[Source] = set()
    lookups: set[tuple[Source, ...]] = set()  # pairs of a table and a key

    def is_needed(guard: Guard) -> bool:
        match guard:
            case Pin(subject, reference):
                return subject in needed or (reference in needed and binders.get(reference) is guard)
            case Identical(subject, other, True):
                return subject in needed and not other.operands
            case Contains(table, key, True) | Truth(MethodSource(_, "__contains__", (table, key)), True):
                return (table, key) in lookups  # so that no `__missing__` runs
        return isinstance(guard, Learns)

    kept = []
    for at, guard in reversed(list(enumerate(guards))):
        if is_needed(guard):
            kept.append(at)
            operands = [guard.subject] if isinstance(guard, Pin) else guard.operands
            for source in sources.reachable(operands, stops_at=needed.__contains__):
                needed.add(source)
                lookups.add(tuple(source.operands[-2:]))
    return kept[::-1]


class _Concealer:
    """Takes out of sources the literals that may have been made of the values learned so far."""

    def __init__(self) -> None:
        self.learner = Learner({}, {})
        self.concealed: dict[Source, Source] = {}
        self._positions: dict[Source, int] = {}  # of the learned values
        self._definitions: defaultdict[tuple[int, bytes], list[str]] = defaultdict(list)

    def learn(self, value: object) -> None:
        if type(value) is str or (type(value) is int and value.bit_length() < 64):
            self._positions.setdefault(LiteralSource(value), len(self.learner.learned))
        self.learner.learns(value)

    def conceal(self, source: Source) -> Source:
        if source not in self.concealed:
            self.concealed[source] = self._inner(source) if source.operands else self._leaf(source)
        return self.concealed[source]

    def _inner(self, source: Source) -> Source:
        """A walk along a sequence stays in the clear. Each sealed step would confirm a guess at one element."""
        match source:
            case ItemSource(sequence, LiteralSource(index) as key) if type(index) is int:
                if index in (0, -1) or any(sequence.item(index + step) in self.concealed for step in (-1, 1)):
                    return self.conceal(sequence).item(key)
        return source.map(self.conceal)

    def _leaf(self, source: Source) -> Source:
        is_name = isinstance(source, (sources.RootSource, sources.ScopeSource, sources.ReferenceSource))
        is_named_value = type(source) is LiteralSource and type(source.value) in _NAMED_TYPES
        if is_name or is_named_value or not self.learner.learned:
            return source
        if source in self._positions:
            return sources.named(f"learned[{self._positions[source]}]")
        name = f"private{len(self.concealed)}"
        self._definitions[len(self.learner.learned), self.learner.secret].append(f"{name} = {source.text}")
        return sources.named(name)

    def literals(self) -> dict[int, bytes]:
        return {
            count: cache.seal(marshal.dumps(compile("\n".join(lines), "<firesteel opener>", "exec")), secret)
            for (count, secret), lines in self._definitions.items()
        }
