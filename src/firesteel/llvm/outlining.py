"""Outlined functions. They take their sizes at run time, so all the layers of a program share one copy."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Concatenate, ParamSpec

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue
from firesteel.support.trees import leaves

P = ParamSpec("P")


class Fixed(int):
    """An argument on which an outlined function is specialized."""


def fixed(number: IntValue) -> IntValue:
    return Fixed(number) if isinstance(number, int) else number


def outlined(emit: Callable[Concatenate[IRBuilder, P], None]) -> Callable[Concatenate[IRBuilder, P], None]:
    """Make a call of `emit` emit a call of a native function, which `emit` writes once for each set of keywords.

    Positional arguments are passed at run time: numbers, values, pointers, and named tuples of them. None stays
    None, and a `Fixed` number arrives as an int.
    """

    def call(b: IRBuilder, /, *arguments: P.args, **static: P.kwargs) -> None:
        def write(callee: IRBuilder) -> None:
            emit(callee, *_map(partial(_parameter_like, callee), arguments), **static)

        key = emit, _map(_signature, arguments), tuple(static.items())
        passed = (each for each in leaves(arguments) if each is not None and not isinstance(each, Fixed))
        b.call(b.subroutine(key, write, emit.__name__.lstrip("_")), *passed)

    return call


def _map(function: Callable[[IntValue | PointerValue], object], tree: Any) -> Any:
    """Like `map_leaves`, but ints are mapped too."""
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)([_map(function, branch) for branch in tree])
    return None if tree is None else function(tree)


def _signature(argument: IntValue | PointerValue) -> Hashable:
    if isinstance(argument, Fixed):
        return argument
    if isinstance(argument, int):
        return "i1" if isinstance(argument, bool) else "i64"
    return argument.dtype if isinstance(argument, PointerValue) else argument.type


def _parameter_like(b: IRBuilder, argument: IntValue | PointerValue) -> IntValue | PointerValue:
    if isinstance(argument, PointerValue):
        return b.pointer_parameter(argument.dtype)
    return int(argument) if isinstance(argument, Fixed) else b.parameter(b.value(argument).dtype)
