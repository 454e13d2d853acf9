"""The one path by which the tracer reads the outside world. Every answer leaves a guard behind."""

from __future__ import annotations

import re
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython
from firesteel.capture.interpreter.values import (
    ABSENT,
    Const,
    DeferredClass,
    Known,
    Symbolic,
    Value,
    Virtual,
    is_copied,
    is_plain,
)
from firesteel.guards.checks import read_field
from firesteel.guards.sources import SPELLINGS, Guard, Source, display, literal
from firesteel.runtime.cache.references import Reference, import_path
from firesteel.runtime.polyfills.operations import EXHAUSTED, MISSING, NULL, Marker
from firesteel.support.lines import Stack

SINGLETONS = (type(None), bool, type(...), type(NotImplemented), Marker, torch.dtype)
ALWAYS_DICTS = ("__dict__", "__globals__", "__builtins__")


class Moment(NamedTuple):
    """A point in the traced program."""

    order: int
    step: int  # the tracer's
    steps: int  # how many the graph has so far
    inputs: int  # likewise


class Environment:
    def __init__(
        self, cause: Callable[[], Stack], now: Callable[[], Moment], loosen: Callable[[Value | None], None]
    ) -> None:
        self.loosen = loosen  # to be told of each real object that a write takes out of its place
        self.guards: dict[Hashable, Guard] = {}
        self.references: dict[str, Reference] = {}
        self.writes: list[Write] = []
        self.slots: set[Value] = set()  # of frames that an earlier segment left
        self._cause, self.now = cause, now
        self._names: dict[int, Source] = {}
        self._known: dict[str, Known] = {}
        self._canonical: dict[int, Value] = {}
        self._spellings: dict[int, tuple[object, Callable[[], Source]]] = {}
        self._settled: set[str] = set()
        self._identified: defaultdict[type, dict[int, Source]] = defaultdict(dict)

    def close(self) -> None:
        for value in self._known.values():
            value.obj = value.content = None
        vars(self).clear()

    # Guards

    def guard(self, test: str | None, *operands: Source, about: Hashable = None, **how: Any) -> None:
        """Assume `test`. A later guard `about` the same thing must imply this one, and takes its place."""
        if about is not None:
            self.guards[about] = Guard(test, operands, self._cause(), **how)
        elif (key := (test, *[operand.text for operand in operands])) not in self.guards:
            self.guards[key] = Guard(test, operands, self._cause(), **how)

    def known(self, obj: object, source: Source, *, typed: bool = False) -> Known:
        """The value for `obj`, which `source` reaches. It assumes nothing, not even that `source` evaluates."""
        if (value := self._known.get(source.text)) is None:
            value = self._known[source.text] = Known(obj, source, typed=typed)
        return value

    def value_at(self, source: Source) -> Known | None:
        """The value that `source` has reached in this trace, if any."""
        return self._known.get(source.text)

    def found(self, obj: object, source: Source, *, typed: bool = False) -> Known:
        """As `known`, where the evaluation may fail in another call; the segment then does not apply."""
        if source.text not in self.guards:
            self.guard(None, source, about=source.text)
        return self.known(obj, source, typed=typed)

    def type_of(self, value: Value) -> type:
        if type(value) is Const:
            return type(value.obj)
        if type(value) is not Known:
            assert isinstance(value, (Virtual, Symbolic))
            if value.cls is DeferredClass:
                raise RunInCPython
            return value.cls
        cls = type(value.obj)
        if not value.typed:
            value.typed = True
            for singleton in (EXHAUSTED, NULL, MISSING):  # which the guard below implies
                self.guards.pop(("{} is not {}", value.source.text, singleton.name), None)
            if value.obj is None:
                self.guard("{} is None", value.source, about=value.source.text)
            else:
                self._pin(cls, Source("type({})", value.source), about=value.source.text)
        return cls

    def is_instance(self, value: Value, classes: type | tuple[type, ...]) -> bool:
        """By the real type alone, as C code would tell."""
        cls = self.type_of(value)
        return any(map(cls.__mro__.__contains__, classes)) if isinstance(classes, tuple) else classes in cls.__mro__

    def is_settled(self, value: Value) -> bool:
        """Whether `constant` would cost no further guard."""
        return type(value) is Const or (type(value) is Known and value.source.text in self._settled)

    def constant(self, value: Value) -> Any:
        """Specialise on a real object: on its value if it is plain, and on its identity otherwise."""
        if type(value) is Const:
            return value.obj
        if type(value) is not Known:
            raise GraphBreak(f"the {self.type_of(value).__name__} made here is needed as a constant")
        obj, source = value.obj, value.source
        if source.text in self._settled:
            return obj
        cls = type(obj)
        if cls in SINGLETONS:
            self.guard("{} is {}", source, literal(obj), about=source.text)
        elif cls in (int, str, bytes, torch.device) or (cls is float and obj == obj and obj != 0):
            self.type_of(value)
            self.guard("{} == {}", source, literal(obj))
        elif is_plain(cls):
            self.type_of(value)
            self.guard("same_value({}, {})", source, self.spell(obj))
        else:
            # The guard on its type may be all that finds that class in another process.
            self._pin(obj, source, about=None if value.typed and not import_path(cls) else source.text)
        value.typed = True
        self._settled.add(source.text)
        return obj

    def truth(self, value: Known) -> bool:
        """Where asking has no effects."""
        if value.source.text not in self._settled:
            self.guard("{}" if value.obj else "not {}", value.source)
        return bool(value.obj)

    def is_object(self, value: Value, singleton: object) -> bool:
        """`value is singleton`, for None, True, False and the markers."""
        if type(value) is Symbolic and value.cls is type(singleton):
            raise GraphBreak("a branch depends on the data of a tensor")
        if type(value) is not Known:
            return type(value) is Const and value.obj is singleton
        if value.obj is singleton or type(value.obj) is type(singleton):
            return self.constant(value) is singleton
        if not value.typed:
            about = value.source.text if singleton is None else None
            self.guard("{} is not {}", value.source, literal(singleton), about=about)
        return False

    def is_absent(self, value: Value) -> bool:
        """Whether a slot of a frame is empty. Only what an earlier segment left there can be in doubt."""
        if value in self.slots:
            return self.is_object(value, NULL)
        return type(value) is Const and value.obj is NULL

    def same(self, left: Value, right: Value) -> bool:
        """`left is right`."""
        if left is right:
            return True
        for one, other in ((left, right), (right, left)):
            if type(one) is Const and type(one.obj) in SINGLETONS:
                return self.is_object(other, one.obj)
        left, right = map(_shared, (left, right))
        if not (isinstance(left, (Const, Known)) and isinstance(right, (Const, Known))):
            return False
        answer = left.obj is right.obj
        for one, other in ((left, right), (right, left)):
            if type(one) is Const and _is_literal(one.obj):
                return self._is_literal_itself(other, one.obj) if type(other) is Known else answer
        settled_by_value = is_plain(type(left.obj)) and type(left.obj) not in SINGLETONS
        if settled_by_value or not (self.is_settled(left) and self.is_settled(right)):
            self.guard("{} is {}" if answer else "{} is not {}", self.source_of(left), self.source_of(right))
        return answer

    def _is_literal_itself(self, value: Known, constant: object) -> bool:
        if self.type_of(value) is not type(constant):
            return False
        if type(constant) is not tuple and constant == constant:
            equal = bool(value.obj == constant)
            if not self.is_settled(value):
                self.guard("{} == {}" if equal else "{} != {}", value.source, self.spell(constant))
            if not equal or (type(constant) is int and not is_copied(constant)):
                return equal
        answer = value.obj is constant
        if (
            not is_copied(constant) or id(constant) in self._spellings
        ):  # any other is new in each call, or `value` itself
            original = self._spellings[id(constant)][1]() if is_copied(constant) else self.spell(constant)
            self.guard("{}" if answer else "not {}", Source("operator.is_({}, {})", value.source, original))
        return answer

    # Objects with state

    def canonical(self, value: Value) -> Value:
        """The one value that stands for this object, however it was reached. It carries the object's state."""
        if not isinstance(value, (Const, Known)):
            return value
        first = self._canonical.setdefault(id(value.obj), value)
        if first is not value:
            self.same(first, value)
        return first

    def identify(self, value: Value) -> Value:
        """As `canonical`, where it matters too that different values stay different objects."""
        value = self.canonical(value)
        if type(value) is Known or (type(value) is Const and not _is_literal(value.obj)):
            self._identified[self.type_of(value)][id(value.obj)] = self.source_of(value)
        return value

    def keep_apart(self, few: list[Source], others: list[Source]) -> None:
        """Assume that none of `few` is any other of them, or any of `others`."""
        if len(few) > 4:
            everything = [Source("id({})", source) for source in few + others]
            self.guard("len({}) == " + str(len(everything)), display("{{", everything, "}}"))
            return
        for position, one in enumerate(few):
            for other in few[position + 1 :] + others:
                self.guard("{} is not {}", one, other)

    def guard_identities(self) -> None:
        for sources in self._identified.values():
            self.keep_apart(list(sources.values()), [])

    def field(self, value: Value, name: str) -> Value:
        """A slot or a C-level attribute, or ABSENT if it is empty. Reading it must have no effects."""
        if type(value) is Const:
            owner = value.obj
            obj = read_field(owner, name)
            self.spelled_as(obj, lambda: self.spell(owner).attribute(name))
            return Const(obj)
        cls = self.type_of(value)
        if not (cls is types.MethodType or is_plain(cls)):
            value = self.canonical(value)
            if type(value) is Const:
                return self.field(value, name)
        if name in value.fields or type(value) is not Known:
            return value.fields.get(name, ABSENT)
        obj = read_field(value.obj, name)
        careful = Source("read_field({}, {})", value.source, literal(name))
        if obj is NULL:
            self.guard("{} is NULL", careful)
            field: Value = ABSENT
        elif isinstance(cls.__getattribute__, types.FunctionType):
            field = self.found(obj, careful, typed=name in ALWAYS_DICTS)
        else:
            field = self.found(obj, value.source.attribute(name), typed=name in ALWAYS_DICTS)
        value.fields[name] = field
        return field

    def set_field(self, value: Value, name: str, new: Value) -> None:
        """Write a slot or a C-level attribute; ABSENT empties it."""
        value = self.canonical(value)
        if type(value) is Const:
            raise GraphBreak(f"a write to `{name}` of a {type(value.obj).__name__}")
        if type(value) is Known:
            old = Source("read_field({}, {})", value.source, literal(name))
            self.loosen(value.fields.get(name) or self.known(read_field(value.obj, name), old))
        value.fields[name] = new
        if type(value) is Known:
            self.write("write_field({}, {}, {})", value, Const(name), new, target=(value, name))

    def write(self, statement: str, *operands: Value, target: Hashable = None) -> None:
        """Have the segment run a statement after its graph, in program order. It must not fail."""
        self.writes.append(Write(statement, operands, target, self.now()))

    def examined(self) -> Iterable[Known]:
        return [value for value in self._canonical.values() if type(value) is Known]

    def reached(self) -> dict[str, object]:
        """The real objects that sources have led to, by the texts of those."""
        return {text: value.obj for text, value in self._known.items()}

    # Naming objects in generated code

    def source_of(self, value: Value) -> Source:
        assert isinstance(value, (Const, Known)), value
        return value.source if isinstance(value, Known) else self.spell(value.obj)

    def spelled_as(self, obj: object, spelling: Callable[[], Source]) -> None:
        """Say how generated code would reach a constant that has no name of its own."""
        self._spellings.setdefault(id(obj), (obj, spelling))

    def spell(self, obj: Any) -> Source:
        """An expression for a constant."""
        cls = type(obj)
        if cls in SPELLINGS:
            return literal(obj)
        if id(obj) in self._names:
            return self._names[id(obj)]
        if cls in (tuple, torch.Size) or (cls is frozenset and id(obj) not in self._spellings):
            items = display("(", [self.spell(item) for item in obj], ")")
            return items if cls is tuple else Source("{}({})", self.spell(cls), items)
        if cls is re.Pattern:
            return Source("{}({}, {})", self.spell(re.compile), literal(obj.pattern), literal(obj.flags))
        if cls is slice:
            return display("slice(", [self.spell(part) for part in (obj.start, obj.stop, obj.step)], ")")
        if cls.__module__ == "numpy" and is_plain(cls):
            return Source("{}({})", self.spell(cls), literal(obj.item()))
        if id(obj) in self._spellings and import_path(obj) is None:
            return self._spellings[id(obj)][1]()
        return self._refer(obj, pinned=False)

    def _refer(self, obj: object, *, pinned: bool) -> Source:
        label = obj.co_name if isinstance(obj, types.CodeType) else _name_of(obj)
        stem = re.sub(r"^[^A-Za-z]+|\W", "", label, flags=re.ASCII) or "object"
        name = next(name for serial in range(1 << 30) if (name := f"{stem}_{serial}") not in self.references)
        reference = self.references[name] = Reference.to(obj, name, pinned=pinned)
        source = self._names[id(obj)] = Source(reference.expression)
        return source

    def _pin(self, obj: object, source: Source, about: Hashable) -> None:
        name = self._names.get(id(obj)) or self._refer(obj, pinned=True)
        may_be_none = name.text.endswith("()") and source.template != "type({})"  # as a dead reference gives
        reference = self.references[name.text.removesuffix("()")]
        test = "{} is {} is not None" if may_be_none else "{} is {}"
        self.guard(test, source, name, about=about, binds="" if reference.path else reference.name)


class Write:
    """One statement to replay. Of a run of writes to one `target`, only the last is kept."""

    __slots__ = ("moment", "operands", "statement", "target")

    def __init__(self, statement: str, operands: tuple[Value, ...], target: Hashable, moment: Moment) -> None:
        self.statement, self.operands, self.target, self.moment = statement, operands, target, moment


def _shared(value: Value) -> Value:
    """There is only one empty tuple."""
    return Const(()) if type(value) is Virtual and value.cls is tuple and not value.content else value


def _is_literal(obj: object) -> bool:
    return type(obj) in SPELLINGS or type(obj) is tuple


def _name_of(obj: object) -> str:
    named = isinstance(obj, (type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType))
    return str(obj.__name__ if named else type(obj).__name__)  # type: ignore[attr-defined]
