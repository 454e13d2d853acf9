"""Sources: Python expressions that reach an object from a segment's inputs, and guards on them."""

from __future__ import annotations

import hashlib
import keyword
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firesteel.runtime.polyfills.operations import Marker
from firesteel.support.lines import Stack

LONGEST_TEXT = 600


class Source:
    """An expression without effects, such as `{}.bias` over another source. Equal texts are one source.

    A template must be an atom, or bring its own parentheses. It never holds the user's text: that
    enters through `literal`.
    """

    __slots__ = ("operands", "template", "text")
    text: str

    def __init__(self, template: str, *operands: Source) -> None:
        self.template, self.operands = template, operands
        text = template.format(*[operand.text for operand in operands]) if operands else template
        # Arithmetic that reuses its results would otherwise double the text at every step.
        if operands and len(text) > LONGEST_TEXT:
            text = f"<{hashlib.blake2b(text.encode(errors='replace'), digest_size=12).hexdigest()}>"
        self.text = text

    def attribute(self, name: str) -> Source:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return Source("{}." + name, self)
        return Source("getattr({}, {})", self, literal(name))

    def item(self, key: object) -> Source:
        return Source("{}[{}]", self, key if isinstance(key, Source) else literal(key))

    def depends_on(self, other: Source) -> bool:
        pending, seen = [self], set[Source]()
        while pending and other not in seen:
            seen.add(source := pending.pop())
            pending += set(source.operands) - seen
        return other in seen

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


class Guard(NamedTuple):
    """An assumption, and the user's lines that led to it. With no test, it is that the source evaluates."""

    test: str | None  # "{} is None"
    operands: tuple[Source, ...]
    cause: Stack
    binds: str = ""  # the reference that it compares with, which a segment from the disk cache learns here
    unless: Source | None = None  # it is checked last, and only if this is false


def display(opening: str, items: list[Source], closing: str) -> Source:
    """A tuple, list or call over `items`."""
    fields = ", ".join(["{}"] * len(items)) + ("," if opening == "(" and len(items) == 1 else "")
    return Source(opening + fields + closing, *items)


def call_of(callee: Source, args: list[Source], kwargs: dict[str, Source]) -> Source:
    fields = ["{}"] * len(args) + ["**{{{}: {}}}"] * len(kwargs)
    named = [part for name, source in kwargs.items() for part in (literal(name), source)]
    return Source("{}(" + ", ".join(fields) + ")", callee, *args, *named)


def _spell_float(number: float) -> str:
    if not math.isfinite(number):
        return f"float_from_bits({struct.pack('<d', number).hex()!r})"
    return f"({number!r})" if math.copysign(1, number) < 0 else repr(number)


def _spell_int(number: int) -> str:
    text = repr(number) if number.bit_length() < 256 else hex(number)  # decimal text has a length limit
    return f"({text})" if number < 0 else text


def _spell_call(name: str, *arguments: object) -> str:
    return f"{name}({', '.join(literal(argument).text for argument in arguments)})"


SPELLINGS: dict[type, Callable[[Any], str]] = {
    **dict.fromkeys((type(None), bool, str, bytes, type(...), type(NotImplemented)), ascii),
    **dict.fromkeys((torch.dtype, torch.layout, torch.memory_format, torch.qscheme), repr),
    int: _spell_int,
    float: _spell_float,
    complex: lambda number: _spell_call("complex", number.real, number.imag),
    range: lambda steps: _spell_call("range", steps.start, steps.stop, steps.step),
    torch.device: lambda device: _spell_call("torch.device", str(device)),
    torch.finfo: lambda info: f"torch.finfo(torch.{info.dtype})",
    torch.iinfo: lambda info: f"torch.iinfo(torch.{info.dtype})",
    Marker: lambda marker: str(marker.name),
}


def literal(value: object) -> Source:
    """Spell a value of one of the types in SPELLINGS, or a tuple of them."""
    if isinstance(value, tuple):
        return Source(f"({', '.join([literal(item).text for item in value])}{',' * (len(value) == 1)})")
    return Source(SPELLINGS[type(value)](value))
