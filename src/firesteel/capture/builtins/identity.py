"""`is`, `id` and `hash`."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from firesteel.capture.builtins.descriptors import call_special
from firesteel.capture.builtins.operator_dispatch import ARITHMETIC, all_plain
from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.exits import NoAddressYet, RunInCPython, WillRaise
from firesteel.capture.interpreter.frames import Frame, Outcome
from firesteel.capture.interpreter.registry import models
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value, Virtual, is_copied
from firesteel.guards.sources import Source
from firesteel.runtime.polyfills.operations import hash_from, special_method
from firesteel.support.interrupts import synchronous

if TYPE_CHECKING:
    from firesteel.capture.interpreter.tracer import Tracer


def _is_same(tracer: Tracer, left: Value, right: Value) -> bool:
    # Our models ask `is` only ahead of `==`, so they need not specialise a size for it.
    if left is not right and Symbolic in (type(left), type(right)) and not tracer.frames[-1].is_own:
        if tracer.env.type_of(left) is tracer.env.type_of(right) is int:
            size = tracer.constant(left)
            return bool(size == tracer.constant(right) and not is_copied(size))
    return tracer.env.same(left, right)


models(operator.is_)(lambda tracer, left, right, /: Const(_is_same(tracer, left, right)))
models(operator.is_not)(lambda tracer, left, right, /: Const(not _is_same(tracer, left, right)))


def _needs_the_number(address: Address, /, *args: Any) -> Any:
    raise NotImplementedError  # only the tracer has an Address


@models(_needs_the_number)
def need_the_number(tracer: Tracer, /, *args: Value) -> Value:
    raise NoAddressYet


class Address:
    """The `id()` of an object that has none yet. It equals only itself, and any other use makes the object real."""

    __slots__ = ("of",)
    stands_for = int
    __getattr__ = _needs_the_number


_USES = "lt le gt ge neg pos abs invert int float index round repr str format dir reduce_ex".split()
for _name in (*_USES, *[side + name for name in (*ARITHMETIC, "divmod") for side in ("", "r")]):
    setattr(Address, f"__{_name}__", _needs_the_number)


@models(id)
def address(tracer: Tracer, obj: Value, /) -> Value:
    """That of a real object is a number like any other, which each call works out afresh."""
    if type(obj) is Virtual and obj.cls is tuple and not obj.content:
        obj = Const(())
    if type(obj) is Known or (type(obj) is Const and not is_copied(obj.obj)):
        number = tracer.env.known(id(obj.obj), Source("id({})", tracer.env.source_of(obj)), typed=True)
        tracer.addresses[number] = obj
        return number
    key = id(obj.obj) if type(obj) is Const else obj
    made: Value = tracer.state.setdefault(("address", key), Virtual(Address, of=obj))
    return made


@models(object.__hash__)
def hash_of_address(tracer: Tracer, obj: Value, /) -> Value:
    if not isinstance(obj, (Const, Known)):
        raise NoAddressYet
    return tracer.compute(object.__hash__(obj.obj), "{}({})", Const(object.__hash__), obj)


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
    """The hash of a string differs from process to process, so it is never written into a segment."""
    if not (all_plain(tracer, value) or tracer.env.type_of(value) in (tuple, frozenset)):
        number = call_special(tracer, value, "__hash__")
        return tracer.inline(_hash_by_method, value) if isinstance(number, Frame) else number
    plain = folding.reify(tracer, value)
    if plain.obj != plain.obj and type(value) is not Known:
        raise RunInCPython  # a NaN hashes by its address
    try:
        return tracer.env.found(hash(plain.obj), Source("hash({})", plain.source()))
    except synchronous(TypeError) as error:
        raise WillRaise(str(error)) from None
