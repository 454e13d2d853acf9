"""The kinds of guard. Each gives its meaning here, and nowhere else.

`python` is the condition, `rows` are the tests that check it in a guard table, and `expectation` is what a message
says about a call that fails it. A guard whose `holds` is False assumes the opposite.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from firesteel.guards import sources
from firesteel.guards.sources import BinarySource, CallSource, LiteralSource, Node, Show, Source, literal, named, node
from firesteel.guards.table import LARGEST_NUMBER, Opcode
from firesteel.support.lines import Stack

Test = tuple[Opcode, tuple[Source, ...], int]  # a row of the table, whose operands have no registers yet


class Expectation(NamedTuple):
    """The source that a message shows, and the value that it had, or did not have, when the guard was made."""

    subject: Source
    value: Source | None = None
    holds: bool = True


@node
class Guard(Node):
    """A condition on `subject`. It also fails if evaluating a source raises."""

    subject: Source

    def rows(self) -> list[Test] | None:
        """Return the tests that check this guard in a table, or None to leave it to Python."""
        return None

    def expectation(self) -> Expectation:
        return Expectation(self.subject)

    def parts(self) -> Sequence[Guard]:
        """Return the guards that Python checks in its place, one on each line."""
        return (self,)


class Assumption(NamedTuple):
    guard: Guard
    cause: Stack  # the user's lines that led to it


@node
class Exists(Guard):
    """The subject evaluates."""

    def python(self, show: Show) -> str:
        return show(self.subject)

    def readable(self, show: Show) -> str:
        return f"{show(self.subject)} exists"

    def rows(self) -> list[Test]:
        return []


@node
class Truth(Guard):
    holds: bool = True

    def python(self, show: Show) -> str:
        return show(self.subject) if self.holds else f"not {show(self.subject)}"

    def readable(self, show: Show) -> str:
        is_comparison = self.holds and isinstance(self.subject, BinarySource)
        return self.subject.readable(show) if is_comparison else self.python(show)

    def rows(self) -> list[Test]:
        if isinstance(self.subject, CallSource) and self.subject.callee == sources.LEN:
            return [(Opcode.LONGER if self.holds else Opcode.LENGTH, self.subject.args, 0)]
        return [(Opcode.TRUTH, (self.subject,), self.holds)]

    def expectation(self) -> Expectation:
        match self.subject:
            case CallSource(sources.ScopeSource("bool"), (inner,)):
                return Truth(inner, self.holds).expectation()
            case BinarySource(left, "==" | "!=" as symbol, right):
                return Expectation(left, right, self.holds == (symbol == "=="))
            case BinarySource(left, "<" | "<=" | ">" | ">=", right):
                return Expectation(right if isinstance(left, LiteralSource) else left)
            case CallSource(sources.LEN):
                return Expectation(self.subject, literal(0), not self.holds)
        return Expectation(self.subject, literal(self.holds))


# Identity


@node
class Identical(Guard):
    other: Source
    holds: bool = True

    def python(self, show: Show) -> str:
        return f"{show(self.subject)} {'is' if self.holds else 'is not'} {show(self.other)}"

    def rows(self) -> list[Test]:
        return [(Opcode.IS, (self.subject, self.other), self.holds)]

    def expectation(self) -> Expectation:
        match self.subject, self.other:
            case BinarySource() | CallSource(sources.ScopeSource("bool")), LiteralSource(bool(truth)):
                return Truth(self.subject, self.holds == truth).expectation()
        return Expectation(self.subject, self.other, self.holds)


@node
class Pin(Guard):
    """A comparison with an object that the segment refers to.

    A segment from the disk cache lacks the objects that cannot be imported. The guard then offers the one that it
    finds to `binds`, which takes it if its fingerprint matches.
    """

    reference: sources.ReferenceSource

    def _or_binds(self, test: str, found: str) -> str:
        return test if self.reference.is_importable else f"{test} or binds({self.reference.name!r}, {found})"


@node
class IsObject(Pin):
    """The subject is the object itself. A dead weak reference gives None, which must not match."""

    def python(self, show: Show) -> str:
        test = self.readable(show) + (" is not None" if self.reference.is_weak else "")
        return self._or_binds(test, show(self.subject))

    def readable(self, show: Show) -> str:
        return f"{show(self.subject)} is {show(self.reference)}"

    def rows(self) -> list[Test]:
        is_alive: list[Test] = [(Opcode.IS, (self.reference, literal(None)), False)] if self.reference.is_weak else []
        return [(Opcode.IS, (self.subject, self.reference), True), *is_alive]

    def expectation(self) -> Expectation:
        return Expectation(self.subject, self.reference)


@node
class HasType(Pin):
    def python(self, show: Show) -> str:
        found = f"type({show(self.subject)})"
        return self._or_binds(f"{found} is {show(self.reference)}", found)

    def readable(self, show: Show) -> str:
        return f"type({show(self.subject)}) is {show(self.reference)}"

    def rows(self) -> list[Test]:
        return [(Opcode.TYPE_IS, (self.subject, self.reference), 0)]

    def expectation(self) -> Expectation:
        return Expectation(named("type").call(self.subject), self.reference)


# Values


@node
class Equals(Guard):
    """The subject equals `expected`, which is no NaN."""

    expected: Source

    def python(self, show: Show) -> str:
        return f"{show(self.subject)} == {show(self.expected)}"

    def rows(self) -> list[Test]:
        if self.expected.operands:  # it may give a NaN, which CPython's API takes to equal itself
            return Truth(BinarySource(self.subject, "==", self.expected)).rows()
        return [(Opcode.EQUALS, (self.subject, self.expected), 0)]

    def expectation(self) -> Expectation:
        return Expectation(self.subject, self.expected)


@node
class SameValue(Equals):
    """The subject has the very value of `expected`: 0.0 and -0.0 differ, and a NaN is itself."""

    def python(self, show: Show) -> str:
        return f"same_value({show(self.subject)}, {show(self.expected)})"

    def rows(self) -> list[Test]:
        return Truth(named("same_value").call(self.subject, self.expected)).rows()


@node
class Between(Guard):
    least: Source
    greatest: Source

    def python(self, show: Show) -> str:
        return f"{show(self.least)} <= {show(self.subject)} <= {show(self.greatest)}"


@node
class Learns(Guard):
    """In an opener, it takes the place of a guard that fixes the subject's value."""

    def python(self, show: Show) -> str:
        return f"learns({show(self.subject)})"


# Containers


@node
class HasLength(Guard):
    count: int

    def python(self, show: Show) -> str:
        return f"len({show(self.subject)}) == {self.count}"

    def rows(self) -> list[Test] | None:
        return [(Opcode.LENGTH, (self.subject,), self.count)] if self.count <= LARGEST_NUMBER else None

    def expectation(self) -> Expectation:
        return Expectation(self.subject.length(), literal(self.count))


@node
class LongerThan(Guard):
    count: int

    def python(self, show: Show) -> str:
        return f"len({show(self.subject)}) > {self.count}"

    def rows(self) -> list[Test] | None:
        return [(Opcode.LONGER, (self.subject,), self.count)] if self.count <= LARGEST_NUMBER else None

    def expectation(self) -> Expectation:
        return Expectation(self.subject.length())


@node
class Contains(Guard):
    key: Source
    holds: bool = True

    def python(self, show: Show) -> str:
        return f"{show(self.key)} {'in' if self.holds else 'not in'} {show(self.subject)}"

    def rows(self) -> list[Test]:
        return [(Opcode.CONTAINS, (self.subject, self.key), self.holds)]

    def expectation(self) -> Expectation:
        return Expectation(self.subject if isinstance(self.key, LiteralSource) else self.key)


# Repeated blocks


@node
class Pattern(Source):
    """A function of the segment's that checks the guards on one block, with `parameters` in the place of some sources.

    It returns the line of the guard that fails, or None. The first parameter is the source of that block.
    """

    name: str
    parameters: tuple[Source, ...]
    assumptions: tuple[Assumption, ...]

    def python(self, show: Show) -> str:
        return self.name


@node
class Like(Guard):
    """The subject passes the guards that `model` has passed. So a deep model's guards are written out for one block."""

    model: Source
    pattern: Pattern
    others: tuple[Source, ...]  # the arguments for the rest of the pattern's parameters

    def python(self, show: Show) -> str:
        return f"not {show(self.pattern)}({', '.join(map(show, (self.subject, *self.others)))})"

    def readable(self, show: Show) -> str:
        return f"{show(self.subject)} is like {show(self.model)}"


# Tensors


@node
class MarkedAs(Guard):
    """The tensor has no marks on its sizes, or these. `reader` is the function that lists them."""

    reader: Source
    marks: Source

    def python(self, show: Show) -> str:
        marks = f"{show(self.reader)}({show(self.subject)})"
        return f"not {show(self.subject)}.__dict__ or {marks} in ((), {show(self.marks)})"

    def expectation(self) -> Expectation:
        return Expectation(self.reader.call(self.subject))


@node
class TensorMatch(Guard):
    """The subject is a dense tensor with this dtype, device and static geometry. In a table it is one row."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def python(self, show: Show) -> str:
        return f"{show(self.subject)} in {self._pattern().text}"

    def parts(self) -> list[Guard]:
        return metadata_guards(self.subject, self.dtype, self.device, literal(self.sizes), literal(self.strides))

    def rows(self) -> list[Test]:
        return [(Opcode.TENSOR, (self._pattern(), self.subject), 0)]

    def _pattern(self) -> Source:
        return _tensor_pattern(self.dtype, self.device, self.sizes, self.strides)


@node
class TensorMatchesPeer(Guard):
    """As `TensorMatch`, for symbolic geometry. Other guards hold `peer` to the same, so a table compares the two."""

    peer: Source
    dtype: torch.dtype
    device: torch.device
    sizes: Source
    strides: Source

    def python(self, show: Show) -> str:
        return f"{show(self.subject)} in {show(self._pattern())}"

    def parts(self) -> list[Guard]:
        return metadata_guards(self.subject, self.dtype, self.device, self.sizes, self.strides)

    def rows(self) -> list[Test]:
        return [(Opcode.TENSOR, (self._pattern(), self.subject), 0)]

    def _pattern(self) -> Source:
        return named("TensorPattern.like").call(self.peer)


def metadata_guards(
    tensor: Source,
    dtype: torch.dtype,
    device: torch.device,
    sizes: Source,
    strides: Source,
    *,
    is_conj: bool = False,
    is_neg: bool = False,
) -> list[Guard]:
    """Return the guards on what torch keeps in the tensor itself. Sizes and strides may be symbolic."""
    is_cpu = device.type == "cpu"
    guards: list[Guard] = [
        Identical(tensor.attribute("layout"), literal(torch.strided)),
        Identical(tensor.attribute("dtype"), literal(dtype)),
        Truth(tensor.attribute("is_cpu")) if is_cpu else Equals(tensor.attribute("device"), literal(device)),
        Equals(tensor.attribute("shape"), sizes),
    ]
    if sizes != literal(()):
        guards.append(Equals(tensor.method("stride"), strides))
    if dtype.is_complex:
        guards.append(Truth(tensor.method("is_conj"), is_conj))
    if dtype.is_complex or dtype.is_floating_point:
        guards.append(Truth(tensor.method("is_neg"), is_neg))
    return guards


@functools.lru_cache(maxsize=256)  # a model has few, for all its weights
def _tensor_pattern(
    dtype: torch.dtype, device: torch.device, sizes: tuple[int, ...], strides: tuple[int, ...]
) -> Source:
    def inline(source: Source) -> str:
        return source.python(inline)

    guards = metadata_guards(sources.RootSource("tensor"), dtype, device, literal(sizes), literal(strides))
    return named(f"TensorPattern(lambda tensor: {' and '.join([guard.python(inline) for guard in guards])})")
