"""The one path by which the tracer reads objects from outside the trace. Every answer leaves a guard behind."""

import itertools
import re
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch

from firesteel.capture.interpreter import values
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value, Virtual, is_copied, is_plain
from firesteel.guards import kinds
from firesteel.guards.helpers import read_field
from firesteel.guards.kinds import Assumption, Equals, Guard, HasType, Identical, Truth
from firesteel.guards.sources import LITERAL_TYPES, BinarySource, ReferenceSource, Source, literal, named, tuple_source
from firesteel.runtime.cache.references import Reference, import_path
from firesteel.runtime.polyfills.operations import NULL
from firesteel.support.lines import Stack
from firesteel.support.markers import Marker
from firesteel.support.records import record

SINGLETONS = (type(None), bool, type(...), type(NotImplemented), Marker, torch.dtype)
ALWAYS_DICTS = ("__dict__", "__globals__", "__builtins__")
MARKER_NAMES = tuple(Marker.__members__)
MOST_PAIRED = 4  # objects that are told apart pair by pair; more are counted in a set


class Moment(NamedTuple):
    """A point in the traced program."""

    order: int
    step: int  # the tracer's
    steps: int  # how many the graph has so far
    inputs: int  # likewise


class Environment:
    """The guards of one trace, the values that it has read from outside, and its pending writes to them."""

    def __init__(
        self, cause: Callable[[], Stack], now: Callable[[], Moment], loosen: Callable[[Value | None], None]
    ) -> None:
        self.loosen = loosen  # to be told of each real object that a write takes out of its place
        self.guards: dict[Hashable, Assumption] = {}
        self.references: dict[str, Reference] = {}
        self.writes: list[PendingWrite] = []
        self.slots: set[Value] = set()  # of frames that an earlier segment left
        self.touched: set[Value] | None = None  # if set, it collects the objects whose state is read or written
        self.guard_log: list[Guard] = []  # in the order in which they were made
        # Tensors that stand for others, whose identity they lack. Each has what to do if the program asks for that.
        self.stand_ins: dict[Value, Callable[[], NoReturn]] = {}
        self.now = now
        self._cause = cause
        self._referred: dict[int, ReferenceSource] = {}
        self._known: dict[str, Known] = {}
        self._canonical: dict[int, Value] = {}
        self._paths: dict[int, tuple[object, Callable[[], Source]]] = {}  # to constants that have no name
        self._settled: set[str] = set()
        self._identified: defaultdict[type, dict[int, Source]] = defaultdict(dict)

    def close(self) -> None:
        for value in self._known.values():
            value.obj = value.content = None
        vars(self).clear()

    # Guards

    def guard(self, guard: Guard, *, about: Hashable = None, cause: Stack | None = None) -> None:
        """Assume `guard`. A later one `about` the same thing must imply it, and takes its place."""
        key: Hashable = (type(guard).__name__, guard.text) if about is None else about
        if about is not None or key not in self.guards:
            self.guards[key] = Assumption(guard, self._cause() if cause is None else cause)
            self.guard_log.append(guard)

    def known(self, obj: object, source: Source, *, typed: bool = False) -> Known:
        """Return the value for `obj`, which `source` reaches. It assumes nothing, not even that `source` evaluates."""
        if (value := self._known.get(source.text)) is None:
            value = self._known[source.text] = Known(obj, source, typed=typed)
        return value

    def value_at(self, source: Source) -> Known | None:
        """Return the value that `source` has reached in this trace, if any."""
        return self._known.get(source.text)

    def found(self, obj: object, source: Source, *, typed: bool = False) -> Known:
        """Like `known`, for a source whose evaluation may fail in another call. The segment then does not apply."""
        if source.text not in self.guards:
            self.guard(kinds.Exists(source), about=source.text)
        return self.known(obj, source, typed=typed)

    def type_of(self, value: Value) -> type:
        if type(value) is Const:
            return type(value.obj)
        if type(value) is not Known:
            assert isinstance(value, (Virtual, Symbolic))
            if value.cls is values.DeferredClass:
                raise RunInCPython
            return value.cls
        cls = type(value.obj)
        if not value.typed:
            value.typed = True
            source = value.source
            for marker in MARKER_NAMES:  # the guard below implies that it is none of them
                self.guards.pop((source.text, marker), None)
            guard = Identical(source, literal(None)) if value.obj is None else HasType(source, self._reference(cls))
            self.guard(guard, about=source.text)
        return cls

    def is_instance(self, value: Value, classes: type | tuple[type, ...]) -> bool:
        """Test the real type alone, as C code does."""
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
            self.guard(Identical(source, literal(obj)), about=source.text)
        elif cls in (int, str, bytes, torch.device) or (cls is float and obj == obj and obj != 0):
            self.type_of(value)
            self.guard(Equals(source, literal(obj)))
        elif is_plain(cls):
            self.type_of(value)
            self.guard(kinds.SameValue(source, self.refer_to(obj)))
        else:
            # The guard on its type may be all that finds that class in another process.
            keeps_type_guard = value.typed and not import_path(cls)
            self.guard(kinds.IsObject(source, self._reference(obj)), about=None if keeps_type_guard else source.text)
        value.typed = True
        self._settled.add(source.text)
        return obj

    def truth(self, value: Known) -> bool:
        """Specialise on `bool(value)`, which must have no effects."""
        if value.source.text not in self._settled:
            self.guard(Truth(value.source, bool(value.obj)))
        return bool(value.obj)

    def is_object(self, value: Value, singleton: object) -> bool:
        """Decide `value is singleton`, for None, True, False and the markers."""
        if type(value) is Symbolic and value.cls is type(singleton):
            raise GraphBreak("a branch depends on the data of a tensor")
        if type(value) is not Known:
            return type(value) is Const and value.obj is singleton
        if value.obj is singleton or type(value.obj) is type(singleton):
            return self.constant(value) is singleton
        if not value.typed:
            other = literal(singleton)
            about = value.source.text if singleton is None else (value.source.text, other.text)
            if singleton is None or about not in self.guards:
                self.guard(Identical(value.source, other, False), about=about)
        return False

    def is_absent(self, value: Value) -> bool:
        """Whether a slot of a frame is empty. Only what an earlier segment left there can be in doubt."""
        if value in self.slots:
            return self.is_object(value, NULL)
        return type(value) is Const and value.obj is NULL

    def same(self, left: Value, right: Value) -> bool:
        """Decide `left is right`."""
        if left is right:
            return True
        for one, other in ((left, right), (right, left)):
            if type(one) is Const and type(one.obj) in SINGLETONS:
                return self.is_object(other, one.obj)
        for one, other in ((left, right), (right, left)):
            if one in self.stand_ins and self.is_instance(other, torch.Tensor):
                self.require_identity(one)
        left, right = map(_shared, (left, right))
        if not (isinstance(left, (Const, Known)) and isinstance(right, (Const, Known))):
            return False
        answer = left.obj is right.obj
        for one, other in ((left, right), (right, left)):
            if type(one) is Const and _is_literal(one.obj):
                return self._is_literal_itself(other, one.obj) if type(other) is Known else answer
        settled_by_value = is_plain(type(left.obj)) and type(left.obj) not in SINGLETONS
        if settled_by_value or not (self.is_settled(left) and self.is_settled(right)):
            self.guard(Identical(self.source_of(left), self.source_of(right), answer))
        return answer

    def _is_literal_itself(self, value: Known, constant: object) -> bool:
        if self.type_of(value) is not type(constant):
            return False
        if type(constant) is not tuple and constant == constant:
            equal = bool(value.obj == constant)
            if not self.is_settled(value):
                other = self.refer_to(constant)
                self.guard(Equals(value.source, other) if equal else Truth(BinarySource(value.source, "!=", other)))
            if not equal or (type(constant) is int and not is_copied(constant)):
                return equal
        answer = value.obj is constant
        # Any other constant is new in each call, or is `value` itself.
        if not is_copied(constant) or id(constant) in self._paths:
            original = self._paths[id(constant)][1]() if is_copied(constant) else self.refer_to(constant)
            # A call, since Python warns of `is` with a literal.
            self.guard(Truth(named("operator.is_").call(value.source, original), answer))
        return answer

    def require_identity(self, value: Value) -> None:
        if value in self.stand_ins:
            self.stand_ins[value]()

    # Objects with state

    def canonical(self, value: Value) -> Value:
        """Return the one value for this object, however it was reached. It carries the object's state."""
        first = self._canonical.setdefault(id(value.obj), value) if isinstance(value, (Const, Known)) else value
        if first is not value:
            self.same(first, value)
        return self.touch(first)

    def touch(self, value: Value) -> Value:
        if self.touched is not None:
            self.touched.add(value)
        return value

    def identify(self, value: Value) -> Value:
        """Like `canonical`, where it matters too that different values stay different objects."""
        self.require_identity(value)
        value = self.canonical(value)
        if type(value) is Known or (type(value) is Const and not _is_literal(value.obj)):
            self._identified[self.type_of(value)][id(value.obj)] = self.source_of(value)
        return value

    def is_identified(self, value: Const | Known) -> bool:
        return id(value.obj) in self._identified.get(type(value.obj), ())

    def keep_apart(self, few: list[Source], others: list[Source]) -> None:
        """Assume that none of `few` is any other of them, or any of `others`."""
        if len(few) > MOST_PAIRED:
            addresses = named("map").call(named("id"), tuple_source(few + others))
            self.guard(kinds.HasLength(named("set").call(addresses), len(few + others)))
            return
        for position, one in enumerate(few):
            for other in few[position + 1 :] + others:
                self.guard(Identical(one, other, False))

    def guard_identities(self) -> None:
        for sources in self._identified.values():
            self.keep_apart(list(sources.values()), [])

    def field(self, value: Value, name: str) -> Value:
        """Read a slot or a C-level attribute, which must have no effects. Return ABSENT if it is empty."""
        if type(value) is Const:
            owner = value.obj
            obj = read_field(owner, name)
            self.set_source(obj, lambda: self.refer_to(owner).attribute(name))
            return Const(obj)
        cls = self.type_of(value)
        if not (cls is types.MethodType or is_plain(cls)):
            value = self.canonical(value)
            if type(value) is Const:
                return self.field(value, name)
        if name in value.fields or type(value) is not Known:
            return value.fields.get(name, values.ABSENT)
        obj = read_field(value.obj, name)
        if obj is NULL:
            self.guard(Identical(value.source.field(name), literal(NULL)))
            field: Value = values.ABSENT
        else:
            is_intercepted = isinstance(cls.__getattribute__, types.FunctionType)
            source = value.source.field(name) if is_intercepted else value.source.attribute(name)
            field = self.found(obj, source, typed=name in ALWAYS_DICTS)
        value.fields[name] = field
        return field

    def set_field(self, value: Value, name: str, new: Value) -> None:
        """Write a slot or a C-level attribute; ABSENT empties it."""
        value = self.canonical(value)
        if type(value) is Const:
            raise GraphBreak(f"a write to `{name}` of a {type(value.obj).__name__}")
        if type(value) is Known:
            self.loosen(value.fields.get(name) or self.known(read_field(value.obj, name), value.source.field(name)))
            self.write("write_field({}, {}, {})", value, Const(name), new, target=(value, name))
        value.fields[name] = new

    def write(self, statement: str, *operands: Value, target: Hashable = None) -> None:
        """Have the segment run a statement after its graph, in program order. It must not fail."""
        self.writes.append(PendingWrite(statement, operands, target, self.now()))

    def examined(self, among: Iterable[int] | None = None) -> Iterable[Known]:
        """Return the objects whose state has been used, or those of them whose `id` is `among` these."""
        found = self._canonical.values() if among is None else map(self._canonical.get, among)
        return [value for value in found if type(value) is Known]

    def reached(self) -> dict[Source, object]:
        """Return the real objects that sources have led to."""
        return {value.source: value.obj for value in self._known.values()}

    # Naming objects in generated code

    def source_of(self, value: Value) -> Source:
        assert isinstance(value, (Const, Known)), value
        return value.source if isinstance(value, Known) else self.refer_to(value.obj)

    def set_source(self, obj: object, path: Callable[[], Source]) -> None:
        """Say how generated code would reach a constant that has no name of its own."""
        self._paths.setdefault(id(obj), (obj, path))

    def refer_to(self, obj: Any) -> Source:
        """Return a source for a constant: a literal, an expression that rebuilds it, or a reference."""
        cls = type(obj)
        if cls in LITERAL_TYPES:
            return literal(obj)
        if id(obj) in self._referred:
            return self._referred[id(obj)]
        if cls in (tuple, torch.Size) or (cls is frozenset and id(obj) not in self._paths):
            items = tuple_source(map(self.refer_to, obj))
            return items if cls is tuple else self.refer_to(cls).call(items)
        if cls is re.Pattern:
            return self.refer_to(re.compile).call(literal(obj.pattern), literal(obj.flags))
        if cls is slice:
            return named("slice").call(*map(self.refer_to, (obj.start, obj.stop, obj.step)))
        if cls.__module__ == "numpy" and is_plain(cls):
            return self.refer_to(cls).call(literal(obj.item()))
        if id(obj) in self._paths and import_path(obj) is None:
            return self._paths[id(obj)][1]()
        return self._reference(obj, pinned=False)

    def _reference(self, obj: object, *, pinned: bool = True) -> ReferenceSource:
        if id(obj) in self._referred:
            return self._referred[id(obj)]
        label = re.sub(r"^[^A-Za-z]+|\W", "", _name_of(obj), flags=re.ASCII) or "object"
        name = next(name for serial in itertools.count() if (name := f"{label}_{serial}") not in self.references)
        reference = self.references[name] = Reference.to(obj, label, name, pinned=pinned)
        source = self._referred[id(obj)] = ReferenceSource(label, name, reference.weak, reference.path is not None)
        return source


@record(slots=True, eq=False)
class PendingWrite:
    """One statement to replay. Of a run of writes to one `target`, only the last is kept."""

    statement: str
    operands: tuple[Value, ...]
    target: Hashable
    moment: Moment


def _shared(value: Value) -> Value:
    """Return the constant for a virtual empty tuple, since CPython has only one."""
    return Const(()) if type(value) is Virtual and value.cls is tuple and not value.content else value


def _is_literal(obj: object) -> bool:
    return type(obj) in LITERAL_TYPES or type(obj) is tuple


def _name_of(obj: object) -> str:
    if isinstance(obj, (type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)):
        return obj.__name__
    return obj.co_name if isinstance(obj, types.CodeType) else type(obj).__name__
