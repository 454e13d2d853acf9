"""Sources: expressions without effects that reach an object from a segment's inputs, such as `args[0].shape`.

Each node prints itself as Python, and names the row that computes it in a guard table, if there is one.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from firesteel.guards.table import MOST_ARGUMENTS, Opcode
from firesteel.support import source as syntax
from firesteel.support.markers import Marker
from firesteel.support.records import record

LONGEST_TEXT = 600
LITERAL_TYPES = frozenset({*syntax.LITERALS, Marker})
BINARY_OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul",
    "&": "and_", "|": "or_", "^": "xor", "<<": "lshift", ">>": "rshift",
    "<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge",
}  # fmt: skip
UNARY_OPERATORS = {"-": "neg", "+": "pos", "~": "invert"}

Show = Callable[["Source"], str]  # how a printer writes an operand
Computation = tuple[Opcode, tuple["Source", ...]]

KINDS: dict[str, type[Node]] = {}
_Kind = TypeVar("_Kind", bound=type)


@dataclass_transform(eq_default=False, frozen_default=True)
def node(cls: _Kind) -> _Kind:
    """Declare a kind of node."""
    kind: Any = record(eq=False, slots=True)(cls)
    KINDS[kind.__name__] = kind
    return kind  # type: ignore[no-any-return]


class Node:
    """A source or a guard. Two nodes are equal if they print alike, so `text` is a node's identity."""

    __slots__ = ("operands", "text")
    __match_args__: ClassVar[tuple[str, ...]]  # its fields
    operands: list[Source]  # in the order in which they are printed
    text: str

    def __post_init__(self) -> None:
        operands = self.operands = []

        def show(operand: Source) -> str:
            operands.append(operand)
            return operand.text

        text = self.python(show)
        # Arithmetic that reuses its results would otherwise double the text at every step.
        if len(text) > LONGEST_TEXT and operands:
            text = f"<{hashlib.blake2b(text.encode(errors='replace'), digest_size=12).hexdigest()}>"
        self.text = text

    def python(self, show: Show) -> str:
        """Print the node as a Python expression. That of a source is an atom."""
        raise NotImplementedError

    def readable(self, show: Show) -> str:
        """Print the node for a message, in which it stands alone."""
        return self.python(show)

    def map(self, change: Callable[[Source], Source]) -> Self:
        """Return a node of the same kind, with `change` applied to each operand."""

        def changed(field: object) -> object:
            if type(field) is tuple:
                return tuple(map(changed, field))
            return change(field) if isinstance(field, Source) else field

        return type(self)(*[changed(getattr(self, name)) for name in self.__match_args__])

    def may_contain(self, other: Source) -> bool:
        """Return False if the text alone shows that `other` is no part of this node."""
        return other.text in self.text or "<" in self.text  # as in a digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


class Source(Node):
    __slots__ = ()

    def row(self) -> Computation | None:
        """Return the row that computes this source in a guard table, or None if it is a leaf or needs Python."""
        return None

    def attribute(self, name: str) -> Source:
        return AttrSource(self, name) if syntax.is_name(name) else named("getattr").call(self, literal(name))

    def field(self, name: str) -> Source:
        return FieldSource(self, name) if syntax.is_name(name) else named("read_field").call(self, literal(name))

    def item(self, key: object) -> Source:
        return ItemSource(self, key if isinstance(key, Source) else literal(key))

    def length(self) -> Source:
        return LEN.call(self)

    def call(self, /, *args: Source, **kwargs: Source) -> CallSource:
        return CallSource(self, args, tuple([(literal(name), value) for name, value in kwargs.items()]))

    def method(self, name: str, *args: Source) -> Source:
        return MethodSource(self, name, args)

    def walk(self) -> Iterator[Source]:
        return reachable([self])

    def depends_on(self, other: Source) -> bool:
        return self.may_contain(other) and other in self.walk()

    def mentions(self, *names: str) -> bool:
        """Whether the path leads through an attribute or a key with one of these names."""
        for part in self.walk():
            match part:
                case AttrSource(_, name) | LiteralSource(str(name)) if name in names:
                    return True
        return False


# Leaves


@node
class RootSource(Source):
    """A parameter of the segment: `target`, `args` and `kwargs`, or `frames`."""

    name: str

    def python(self, show: Show) -> str:
        return self.name


@node
class ScopeSource(Source):
    """A constant that needs nothing but the scope of every segment, such as `len` or `torch.strided`."""

    expression: str

    def python(self, show: Show) -> str:
        return self.expression


@node
class LiteralSource(Source):
    """A value that is written out. The user's text enters generated code only here."""

    value: Any

    def python(self, show: Show) -> str:
        text = syntax.literal(self.value)
        return f"({text})" if text[0] == "-" else text


@node
class ReferenceSource(Source):
    """An object that the segment holds, strongly or weakly, in a global of its own."""

    label: str  # the user's name for it
    name: str
    is_weak: bool
    is_importable: bool  # if not, another process finds it through the first guard that compares with it

    def python(self, show: Show) -> str:
        return f"{self.name}()" if self.is_weak else self.name

    def row(self) -> Computation | None:
        return (Opcode.CALL, (named(self.name),)) if self.is_weak else None


# Access paths


@node
class AttrSource(Source):
    """An attribute whose lookup runs none of the user's code."""

    base: Source
    name: str

    def python(self, show: Show) -> str:
        return f"{show(self.base)}.{self.name}"

    def row(self) -> Computation:
        return Opcode.ATTRIBUTE, (self.base, literal(self.name))


@node
class FieldSource(AttrSource):
    """A slot or a C-level attribute, read past any `__getattribute__`. It gives NULL if it is empty."""

    def python(self, show: Show) -> str:
        return f"read_field({show(self.base)}, {self.name!r})"

    def row(self) -> Computation:
        return Opcode.CALL, (named("read_field"), self.base, literal(self.name))


@node
class ItemSource(Source):
    base: Source
    key: Source

    def python(self, show: Show) -> str:
        return f"{show(self.base)}[{show(self.key)}]"

    def row(self) -> Computation:
        return Opcode.ITEM, (self.base, self.key)


@node
class SliceSource(Source):
    """A slice of a sequence's items, as a list."""

    base: Source
    start: int | None
    stop: int | None

    def python(self, show: Show) -> str:
        return f"list({show(self.base)})[{self.start or ''}:{'' if self.stop is None else self.stop}]"


# Computations


@node
class CallSource(Source):
    """A call of a function without effects."""

    callee: Source
    args: tuple[Source, ...]
    keywords: tuple[tuple[Source, Source], ...] = ()
    serial: int = 0  # tells apart equal calls that each make a mutable object

    def python(self, show: Show) -> str:
        callee = show(self.callee)
        arguments = [*map(show, self.args), *[f"**{{{show(name)}: {show(value)}}}" for name, value in self.keywords]]
        call = f"{callee}({', '.join(arguments)})"
        return f"({call}, {self.serial})[0]" if self.serial else call

    def row(self) -> Computation | None:
        match self:
            case CallSource(ScopeSource("tuple"), (iterable,), (), 0):
                return Opcode.TUPLE, (iterable,)
            case CallSource(callee, args, (), 0) if len(args) <= MOST_ARGUMENTS:
                return Opcode.CALL, (callee, *args)
        return None


@node
class MethodSource(Source):
    """A call of a method without effects. It stays in Python, which calls it without binding it."""

    base: Source
    name: str
    args: tuple[Source, ...]

    def python(self, show: Show) -> str:
        return f"{show(self.base)}.{self.name}({', '.join(map(show, self.args))})"


@node
class BinarySource(Source):
    left: Source
    symbol: str
    right: Source

    def python(self, show: Show) -> str:
        return f"({self.readable(show)})"

    def readable(self, show: Show) -> str:
        return f"{show(self.left)} {self.symbol} {show(self.right)}"

    def row(self) -> Computation:
        return Opcode.CALL, (named(f"operator.{BINARY_OPERATORS[self.symbol]}"), self.left, self.right)


@node
class UnarySource(Source):
    symbol: str
    operand: Source

    def python(self, show: Show) -> str:
        return f"({self.symbol}{show(self.operand)})"

    def row(self) -> Computation:
        return Opcode.CALL, (named(f"operator.{UNARY_OPERATORS[self.symbol]}"), self.operand)


@node
class TupleSource(Source):
    items: tuple[Source, ...]

    def python(self, show: Show) -> str:
        return syntax.tuple_of(map(show, self.items))

    def row(self) -> Computation | None:
        return (Opcode.PACK, self.items) if self.items else None


@node
class DefaultSource(Source):
    """The result of a lookup, or `default` where that is MISSING."""

    found: Source
    default: Source

    def python(self, show: Show) -> str:
        return f"({show(self.default)} if {show(self.found)} is MISSING else {show(self.found)})"


@node
class FormulaSource(Source):
    """A symbolic size, as sympy prints it, with a numbered field for each symbol. Nothing looks inside it."""

    formula: str
    symbols: tuple[Source, ...]

    def python(self, show: Show) -> str:
        return f"({self.formula.format(*map(show, self.symbols))})"


named = ScopeSource
LEN = named("len")
_BINARY = {getattr(operator, name): symbol for symbol, name in BINARY_OPERATORS.items()}
_UNARY = {getattr(operator, name): symbol for symbol, name in UNARY_OPERATORS.items()}


def reachable(roots: Iterable[Source], stops_at: Callable[[Source], bool] | None = None) -> Iterator[Source]:
    """Yield the roots and all that they are made of, each once, without entering a source that it `stops_at`."""
    pending = list(roots)
    seen = set()
    while pending:
        if (source := pending.pop()).text not in seen:
            seen.add(source.text)
            if not (stops_at and stops_at(source)):
                pending += source.operands
            yield source


def rerooting(old: Source, new: Source) -> Callable[[Source], Source]:
    """Return a function that rebuilds a source with `new` in the place of `old`."""
    done = {old.text: new}

    def reroot(source: Source) -> Source:
        pending = [source]  # a stack, since a chain of arithmetic may be thousands of nodes long
        while source.text not in done:
            if waiting := [each for each in pending[-1].operands if each.operands and each.text not in done]:
                pending += waiting
            elif (top := pending.pop()).text not in done:
                done[top.text] = top.map(lambda each: done.get(each.text, each)) if top.operands else top
        return done[source.text]

    return reroot


def literal(value: object) -> Source:
    """Return the source of a value whose type is in LITERAL_TYPES, or of a tuple of such values."""
    return named(value.name) if type(value) is Marker else LiteralSource(value)


def tuple_source(items: Iterable[Source]) -> Source:
    return TupleSource(tuple(items))


def operator_source(function: object, operands: list[Source]) -> Source | None:
    """Return the call of a function of `operator` in Python's own syntax, or None if it has none."""
    match operands:
        case [left, right] if function in _BINARY:
            return BinarySource(left, _BINARY[function], right)
        case [operand] if function in _UNARY:
            return UnarySource(_UNARY[function], operand)
        case [operand] if function is operator.truth:
            return named("bool").call(operand)
    return None


def is_input(source: Source) -> bool:
    """Whether a source is a parameter of the segment, or an argument or a local of the user's in one."""
    match source:
        case RootSource() | ItemSource(RootSource() | ItemSource(RootSource(), LiteralSource()), LiteralSource()):
            return True
    return False


def is_setting(source: Source) -> bool:
    """Whether a value there is a variable's or an attribute's own, and so no part of a list, a dict or a text."""
    match source:
        case ItemSource(AttrSource(_, "__dict__" | "__globals__" | "__kwdefaults__"), LiteralSource(str(name))):
            return name.isascii() and name.isidentifier()
        case ItemSource(AttrSource(_, "__defaults__"), LiteralSource(int())) | AttrSource(_, "cell_contents"):
            return True
    return False
