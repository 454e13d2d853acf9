"""Writes the opener of a segment that is to be stored. See `runtime/cache/opener.py`."""

from __future__ import annotations

import marshal
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from firesteel import cache
from firesteel.capture.emit.segment_source import assemble
from firesteel.guards.notes import Notes
from firesteel.guards.sources import Guard, Source
from firesteel.runtime.cache.opener import LEARNS, Learner, Opener, content_of
from firesteel.runtime.segment import Segment
from firesteel.support.lines import is_in_torch

# The guards that fix a value, and what each one fixes, as a template over its first operand.
FIXING = {
    "{} == {}": None,
    "same_value({}, {})": None,
    "repr({}) == {}": "repr({})",
    "sorted({}) == list({})": "tuple(sorted({}))",
    "{1} <= {0} <= {2}": None,  # where the bounds meet
}
_METADATA = re.compile(r"len\(\{\}\)|\{\}\.(shape|stride\(\)|_version)")
_SETTING = re.compile(
    r"(\.__(dict|globals|kwdefaults)__|'__dict__'\))\['\w+'\]$|\.__defaults__\[\d+\]$|\.cell_contents$"
)
_NAME = re.compile(r"[A-Za-z_][\w.]*(\(\))?")


def is_setting(source: Source) -> bool:
    """Whether a number there is a variable's or an attribute's own, and so no part of a list, a dict or a text."""
    return bool(_SETTING.search(source.text))


def write_opener(segment: Segment, parameters: list[str], guards: Sequence[Guard]) -> Opener | None:
    """None if the guards fix no private value."""
    namespace = dict(segment.namespace)
    values = {at: found for at, guard in enumerate(guards) if (found := _fixed_by(guard, parameters, namespace))}
    if not values:
        return None
    learning = {at: Guard(LEARNS, (subject,), guards[at].cause) for at, (subject, _) in values.items()}
    concealer, concealed = _Concealer(), []
    for at in _slice(guards, learning):
        guard = learning.get(at, guards[at])
        concealed.append(guard._replace(operands=tuple(map(concealer.conceal, guard.operands))))
        if at in values:
            concealer.learn(values[at][1])
    made = assemble(parameters, concealed, {}, [], tabulate=False)
    unquoted = {text: label for text, label in segment.guards.labels.items() if "'" not in text}
    return Opener(made.source, Notes.of(made.notes, unquoted), concealer.literals(), concealer.learner.secret)


def _fixed_by(guard: Guard, parameters: list[str], namespace: dict[str, Any]) -> tuple[Source, Any] | None:
    """The source whose private value a guard fixes, and that value."""
    if guard.test not in FIXING or guard.unless is not None or len(set(guard.operands[1:])) != 1:
        return None
    subject, constant = guard.operands[:2]
    whole = subject.operands[0] if subject.template == "{}[{}]" else subject
    if _METADATA.fullmatch(whole.template) or (text := _constant_text(constant, parameters)) is None:
        return None
    value = eval(text, namespace)
    if not content_of(value) or _is_public(value, subject, whole, guard):
        return None
    template = FIXING[guard.test]
    return Source(template, subject) if template else subject, value


def _is_public(value: Any, subject: Source, whole: Source, guard: Guard) -> bool:
    """Numeric settings, the geometry that torch's own modules read from theirs, and the numbering of layers."""
    if type(value) is tuple:
        return value == tuple(map(str, range(len(value))))
    is_geometry = type(value) is int and is_setting(whole) and bool(guard.cause) and is_in_torch(guard.cause[-1].file)
    return is_geometry or (type(value) in (int, float) and is_setting(subject))


def _constant_text(source: Source, parameters: list[str]) -> str | None:
    """In full, unless it depends on the segment's inputs."""
    if not source.operands:
        return None if source.text in parameters else source.text
    operands = [_constant_text(operand, parameters) for operand in source.operands]
    return None if None in operands else source.template.format(*operands)


def _slice(guards: Sequence[Guard], learning: Mapping[int, Guard]) -> list[int]:
    """The positions of the guards that learn, and of those that make it safe to evaluate their sources."""
    first_binding: dict[str, Guard] = {}
    for guard in guards:
        first_binding.setdefault(guard.binds, guard)
    needed: set[Source] = set()
    names: set[str] = set()
    lookups: set[tuple[Source, ...]] = set()

    def need(source: Source) -> None:
        if source not in needed:
            needed.add(source)
            names.add(source.text.removesuffix("()"))
            lookups.add(source.operands[-2:])
            for operand in source.operands:
                need(operand)

    def is_needed(guard: Guard) -> bool:
        if guard.binds in names and first_binding[guard.binds] is guard:
            return True
        if guard.unless is not None or not guard.operands:
            return False
        subject = guard.operands[0]
        if guard.test == "{}":  # a table has the key, so that no `__missing__` runs
            return len(subject.operands) > 1 and subject.operands[-2:] in lookups
        is_pin = guard.test in ("{} is {}", "{} is {} is not None") and not guard.operands[1].operands
        return is_pin and (subject.operands[0] if subject.template == "type({})" else subject) in needed

    kept = []
    for at in reversed(range(max(learning) + 1)):
        if at in learning or is_needed(guards[at]):
            kept.append(at)
            guard = learning.get(at, guards[at])
            for operand in guard.operands[:1] if guard.binds else guard.operands:
                need(operand)
    return kept[::-1]


class _Concealer:
    """Takes out of sources the literals that may have been made of the values learned so far."""

    def __init__(self) -> None:
        self.learner = Learner({}, {})
        self._concealed: dict[Source, Source] = {}
        self._positions: dict[str, int] = {}  # of the learned values, by their text
        self._definitions: defaultdict[tuple[int, bytes], list[str]] = defaultdict(list)

    def learn(self, value: object) -> None:
        if type(value) is str or (type(value) is int and value.bit_length() < 64):
            self._positions.setdefault(ascii(value), len(self.learner.learned))
        self.learner.learns(value)

    def conceal(self, source: Source) -> Source:
        if source not in self._concealed:
            self._concealed[source] = self._inner(source) if source.operands else self._leaf(source)
        return self._concealed[source]

    def _inner(self, source: Source) -> Source:
        if source.template == "{}[{}]" and self._is_next_position(*source.operands):
            return Source(source.template, self.conceal(source.operands[0]), source.operands[1])
        return Source(source.template, *map(self.conceal, source.operands))

    def _is_next_position(self, sequence: Source, index: Source) -> bool:
        """A walk along a sequence stays in the clear. Each sealed step would confirm a guess at one element."""
        if index.operands or not re.fullmatch(r"\d+|\(-\d+\)", index.text):
            return False
        position = int(index.text.strip("()"))
        return position in (0, -1) or any(sequence.item(position + step) in self._concealed for step in (-1, 1))

    def _leaf(self, source: Source) -> Source:
        if not self.learner.learned or _NAME.fullmatch(source.text):
            return source
        if source.text in self._positions:
            return Source(f"learned[{self._positions[source.text]}]")
        name = f"private{len(self._concealed)}"
        self._definitions[len(self.learner.learned), self.learner.secret].append(f"{name} = {source.text}")
        return Source(name)

    def literals(self) -> dict[int, bytes]:
        return {
            count: cache.seal(marshal.dumps(compile("\n".join(lines), "<firesteel opener>", "exec")), secret)
            for (count, secret), lines in self._definitions.items()
        }
