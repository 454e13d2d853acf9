"""Operators, truth, identity and hashing. Plain operands are folded, and all others go to their special methods."""

from __future__ import annotations

import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from firesteel.capture.builtins.descriptors import call_special
from firesteel.capture.interpreter import attributes, folding, values
from firesteel.capture.interpreter.calls import call_method
from firesteel.capture.interpreter.containers import is_bound_slot
from firesteel.capture.interpreter.exits import NoAddressYet, RunInCPython, WillRaise
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.tracer import Outcome, Tracer, exits_with, models, polyfills
from firesteel.capture.interpreter.values import NOT_IMPLEMENTED, Concrete, Const, Known, Symbolic, Value, Virtual
from firesteel.guards.sources import named
from firesteel.runtime.polyfills import operations
from firesteel.runtime.polyfills.operations import hash_from, special_method
from firesteel.support.interrupts import synchronous

ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
COMPARISONS = {
    "eq": ("==", "eq"), "ne": ("!=", "ne"),
    "lt": ("<", "gt"), "le": ("<=", "ge"), "gt": (">", "lt"), "ge": (">=", "le"),
}  # fmt: skip


def fold_numbers(tracer: Tracer, function: Callable[..., Any], *operands: Value) -> Value:
    """Fold a pure function of plain values. Symbolic numbers stay symbolic where the graph can follow."""
    if any(type(operand) is Symbolic for operand in operands):
        if (result := tracer.graph.operate(function, *operands)) is not None:
            return result
    return folding.fold(tracer, function, operands)


def all_plain(tracer: Tracer, *operands: Value) -> bool:
    return all(values.is_plain(tracer.env.type_of(operand)) for operand in operands)


def _first_implemented(attempts: tuple[Any, ...], symbol: str, left: Any, right: Any) -> Any:
    for method, other in attempts:
        result = method(other)
        if result is not NotImplemented:
            return result
    if symbol == "==":
        return left is right
    if symbol == "!=":
        return left is not right
    kinds = f"'{operations.type_name(type(left))}' and '{operations.type_name(type(right))}'"
    if symbol in ("<", "<=", ">", ">="):
        raise TypeError(f"'{symbol}' not supported between instances of {kinds}")
    raise TypeError(f"unsupported operand type(s) for {symbol}: {kinds}")


def _bound_attempt(tracer: Tracer, method: Value, obj: Value, other: Value) -> Value:
    return values.new_tuple([tracer.run(attributes.bind(tracer, method, obj, tracer.env.type_of(obj))), other])


class BinaryOperator(NamedTuple):
    function: Callable[[Any, Any], Any]  # for plain operands, which have no in-place form
    symbol: str
    method: str
    reflected: str
    in_place: str | None = None

    def __call__(self, tracer: Tracer, left: Value, right: Value, /) -> Outcome:
        if all_plain(tracer, left, right):
            return fold_numbers(tracer, self.function, left, right)
        attempts = self._attempts(tracer, left, right)
        for position, (method, obj, other) in enumerate(attempts):
            outcome = call_method(tracer, method, obj, [other])
            if isinstance(outcome, Frame):
                rest = values.new_tuple(_bound_attempt(tracer, *attempt) for attempt in attempts[position:])
                symbol = Const(self.symbol + "=" * bool(self.in_place))
                return tracer.inline(_first_implemented, rest, symbol, left, right)
            if not values.is_const(outcome, NotImplemented):
                return outcome
        if self.symbol in ("==", "!="):
            return Const(tracer.env.same(left, right) is (self.symbol == "=="))
        raise WillRaise(f"`{self.symbol}` of operands that do not support it")

    def _attempts(self, tracer: Tracer, left: Value, right: Value) -> list[tuple[Value, Value, Value]]:
        """Return the methods to try, in CPython's order, each with its two operands."""
        first, second = tracer.env.type_of(left), tracer.env.type_of(right)
        compares = self.method[2:-2] in COMPARISONS
        order = [(first, self.method, left, right)]
        if compares or first is not second:
            precedes = first is not second and first in second.__mro__
            if precedes and not compares:  # only a subclass that has its own reflected method goes first
                own = second.__mro__[: second.__mro__.index(first)]
                precedes = any(self.reflected in vars(base) for base in own)
            order.insert(0 if precedes else 1, (second, self.reflected, right, left))
        if self.in_place:
            order.insert(0, (first, self.in_place, left, right))
        found = [(tracer.class_attribute(cls, name), obj, other) for cls, name, obj, other in order]
        return [(method, obj, other) for method, obj, other in found if method is not None]


for _name, _symbol in ARITHMETIC.items():
    _binary = BinaryOperator(getattr(operator, f"__{_name}__"), _symbol, f"__{_name}__", f"__r{_name}__")
    models(_binary.function)(_binary)
    models(getattr(operator, f"__i{_name}__"))(_binary._replace(in_place=f"__i{_name}__"))
for _name, (_symbol, _mirror) in COMPARISONS.items():
    _binary = BinaryOperator(getattr(operator, _name), _symbol, f"__{_name}__", f"__{_mirror}__")
    models(_binary.function)(_binary)
models(divmod)(BinaryOperator(divmod, "divmod()", "__divmod__", "__rdivmod__"))


@models(pow)
def power(tracer: Tracer, base: Value, exp: Value, mod: Value | None = None) -> Outcome:
    if mod is None or tracer.env.is_object(mod, None):
        return tracer.call(Const(operator.pow), [base, exp])
    return folding.fold(tracer, pow, [base, exp, mod])


@models(operations.holds)
def holds(tracer: Tracer, left: Value, right: Value, compare: Value) -> Outcome:
    if all_plain(tracer, left, right):
        return truth(tracer, tracer.run(tracer.call(compare, [left, right])))
    return tracer.inline(operations.holds, left, right, compare)


# Equality and truth

models(object.__eq__)(lambda tracer, left, right, /: Const(True) if tracer.env.same(left, right) else NOT_IMPLEMENTED)
models(*[vars(object)[f"__{name}__"] for name in ("lt", "le", "gt", "ge")])(lambda tracer, a, b, /: NOT_IMPLEMENTED)


@models(object.__ne__, types.MethodType.__ne__, types.BuiltinFunctionType.__ne__, dict.__ne__, OrderedDict.__ne__)
def differs(tracer: Tracer, left: Value, right: Value, /) -> Value:
    equal = tracer.run(call_special(tracer, left, "__eq__", right))
    return equal if values.is_const(equal, NotImplemented) else Const(not tracer.truth(equal))


@polyfills(types.MethodType.__eq__)
def _same_method(left: Any, right: Any) -> Any:
    if type(right) is not types.MethodType:
        return NotImplemented
    return left.__self__ is right.__self__ and left.__func__ == right.__func__


models(types.MethodWrapperType.__ne__)(differs)


@models(types.BuiltinFunctionType.__eq__, types.MethodWrapperType.__eq__)
def same_built_in(tracer: Tracer, left: Value, right: Value, /) -> Value:
    if any(are_slots := [is_bound_slot(tracer, each) for each in (left, right)]):
        return Const(tracer.key(left) == tracer.key(right)) if all(are_slots) else NOT_IMPLEMENTED
    if tracer.env.type_of(right) is not types.BuiltinFunctionType:
        return NOT_IMPLEMENTED
    return Const(tracer.constant(left) == tracer.constant(right))


def _truth_by_method(method: Callable[[], Any]) -> bool:
    answer = method()
    if type(answer) is not bool:
        raise TypeError(f"__bool__ should return bool, returned {type(answer).__name__}")
    return answer


def _truth_by_length(sized: Any) -> bool:
    return len(sized) != 0


@models(operator.truth)
def truth(tracer: Tracer, value: Value, /) -> Outcome:
    """Always specialise on the answer. A number that only the graph knows breaks here, where CPython can be asked."""
    if type(value) is Const and type(value.obj) is bool:
        return value
    cls = tracer.env.type_of(value)
    if values.is_plain(cls) and cls is not bool and type(value) is Known:
        return Const(tracer.env.truth(value))
    if values.is_plain(cls):
        answer: Outcome = value if cls is bool else fold_numbers(tracer, operator.truth, value)
    elif (method := tracer.class_attribute(cls, "__bool__")) is not None:
        answer = call_method(tracer, method, value, [])
        if isinstance(answer, Frame):
            return tracer.inline(_truth_by_method, tracer.run(attributes.bind(tracer, method, value, cls)))
    elif tracer.class_attribute(cls, "__len__") is not None:
        length = call_special(tracer, value, "__len__")
        return tracer.inline(_truth_by_length, value) if isinstance(length, Frame) else truth(tracer, length)
    else:
        return Const(True)
    assert isinstance(answer, Value)
    return Const(bool(tracer.constant(answer)))


models(bool)(lambda tracer, value=Const(False), /: truth(tracer, value))


def _negate(value: Any) -> bool:
    return False if value else True


@models(operator.not_)
def negate(tracer: Tracer, value: Value, /) -> Outcome:
    answer = truth(tracer, value)
    return tracer.inline(_negate, value) if isinstance(answer, Frame) else Const(not tracer.constant(answer))


# Containers


def _length_by_method(sized: Any) -> int:
    count = operator.index(type(sized).__len__(sized))
    if count < 0:
        raise ValueError("__len__() should return >= 0")
    if count > sys.maxsize:
        raise OverflowError("cannot fit 'int' into an index-sized integer")
    return int(count)


@models(len)
def length(tracer: Tracer, sized: Value, /) -> Outcome:
    count = call_special(tracer, sized, "__len__")
    method = tracer.class_attribute(tracer.env.type_of(sized), "__len__")
    is_python = method is not None and tracer.env.type_of(method) is types.FunctionType
    return tracer.inline(_length_by_method, sized) if is_python and isinstance(count, Frame) else count


@models(operator.getitem)
def get_item(tracer: Tracer, container: Value, key: Value, /) -> Outcome:
    cls = tracer.env.type_of(container)
    if issubclass(cls, type) and tracer.class_attribute(cls, "__getitem__") is None:
        return tracer.call(tracer.attribute(container, "__class_getitem__"), [key])
    return call_special(tracer, container, "__getitem__", key)


models(operator.setitem)(lambda tracer, obj, key, item, /: call_special(tracer, obj, "__setitem__", key, item))
models(operator.delitem)(lambda tracer, container, key, /: call_special(tracer, container, "__delitem__", key))


def search(container: Any, wanted: Any) -> bool:
    for item in container:
        if item is wanted or item == wanted:
            return True
    return False


def _contains_by_method(container: Any, item: Any) -> bool:
    return bool(type(container).__contains__(container, item))


@models(operator.contains)
def contains(tracer: Tracer, container: Value, item: Value, /) -> Outcome:
    method = tracer.class_attribute(tracer.env.type_of(container), "__contains__")
    if method is None:
        return tracer.inline(search, container, item)
    answer = call_method(tracer, method, container, [item])
    return tracer.inline(_contains_by_method, container, item) if isinstance(answer, Frame) else truth(tracer, answer)


@models(operations.lacks)
def lacks(tracer: Tracer, container: Value, item: Value) -> Outcome:
    answer = contains(tracer, container, item)
    return tracer.inline(operations.lacks, container, item) if isinstance(answer, Frame) else negate(tracer, answer)


# `is`, `id` and `hash`


def _is_same(tracer: Tracer, left: Value, right: Value) -> bool:
    # Polyfills ask `is` only ahead of `==`, so they need not specialise a size for it.
    if left is not right and Symbolic in (type(left), type(right)) and not tracer.frames[-1].is_own:
        if tracer.env.type_of(left) is tracer.env.type_of(right) is int:
            size = tracer.constant(left)
            return bool(size == tracer.constant(right) and not values.is_copied(size))
    return tracer.env.same(left, right)


models(operator.is_)(lambda tracer, left, right, /: Const(_is_same(tracer, left, right)))
models(operator.is_not)(lambda tracer, left, right, /: Const(not _is_same(tracer, left, right)))


def _needs_the_number(address: Address, /, *args: Any) -> Any:
    raise NotImplementedError  # only the tracer has an Address


models(_needs_the_number)(exits_with(NoAddressYet))


class Address:
    """The `id()` of an object that has none yet. It equals only itself, and any other use makes the object real."""

    __slots__ = ("of",)
    real_type = int
    __getattr__ = _needs_the_number


_USES = "lt le gt ge neg pos abs invert int float index round repr str format dir reduce_ex".split()
for _name in (*_USES, *[side + name for name in (*ARITHMETIC, "divmod") for side in ("", "r")]):
    setattr(Address, f"__{_name}__", _needs_the_number)


class _Addresses(dict[object, Virtual]):
    """The one Address of each object."""


@models(id)
def address(tracer: Tracer, obj: Value, /) -> Value:
    """Model `id`. For a real object it is a Known number, which each call recomputes."""
    tracer.env.require_identity(obj)
    if type(obj) is Virtual and obj.cls is tuple and not obj.content:
        obj = Const(())
    if type(obj) is Known or (type(obj) is Const and not values.is_copied(obj.obj)):
        number = tracer.env.known(id(obj.obj), named("id").call(tracer.env.source_of(obj)), typed=True)
        tracer.addresses[number] = obj
        return number
    key = id(obj.obj) if type(obj) is Const else obj
    return tracer.scratch(_Addresses).setdefault(key, Virtual(Address, of=obj))


@models(object.__hash__)
def hash_of_address(tracer: Tracer, obj: Value, /) -> Value:
    if not isinstance(obj, Concrete):
        raise NoAddressYet
    return tracer.compute(object.__hash__(obj.obj), object.__hash__, obj)


def _hash_by_method(obj: Any) -> int:
    number = special_method(obj, "__hash__")()
    if not isinstance(number, int):
        raise TypeError("__hash__ method should return an integer")
    return hash_from(number)


@models(hash_from)
def fit_hash(tracer: Tracer, number: Value) -> Value:
    return number if tracer.env.type_of(number) is Address else folding.fold(tracer, hash_from, [number])


@models(hash)
def hash_of(tracer: Tracer, value: Value, /) -> Outcome:
    """Model `hash`. That of a string differs from process to process, so it is never a constant."""
    if not (all_plain(tracer, value) or tracer.env.type_of(value) in (tuple, frozenset)):
        number = call_special(tracer, value, "__hash__")
        return tracer.inline(_hash_by_method, value) if isinstance(number, Frame) else number
    plain = folding.reify(tracer, value)
    if plain.obj != plain.obj and type(value) is not Known:
        raise RunInCPython  # a NaN hashes by its address
    try:
        return tracer.env.found(hash(plain.obj), named("hash").call(plain.source()))
    except synchronous(TypeError) as error:
        raise WillRaise(str(error)) from None
