"""The names that every generated segment may use, beside the builtins and its own references."""

from __future__ import annotations

import operator
import struct
import threading
import types
from typing import Any

import torch

from firesteel.runtime.polyfills.operations import NULL, Marker
from firesteel.support.interrupts import synchronous, unless_interrupted


def float_from_bits(bits: str) -> float:
    number: float = struct.unpack("<d", bytes.fromhex(bits))[0]
    return number


def same_value(left: Any, right: Any) -> bool:
    """Equality of two values of one type, under which 0.0 and -0.0 differ and a NaN is itself."""
    if isinstance(left, (float, complex)):
        return struct.pack("<2d", left.real, left.imag) == struct.pack("<2d", right.real, right.imag)
    return repr(left) == repr(right) and bool(left == right or left != left)


def _descriptor(obj: object, name: str) -> Any:
    """The slot or C-level attribute itself, even where a subclass covers it with something else."""
    for base in type(obj).__mro__:
        found = vars(base).get(name)
        if type(found) in (types.MemberDescriptorType, types.GetSetDescriptorType):
            return found
    return None


def read_field(obj: object, name: str) -> Any:
    """Read a slot or a C-level attribute without running any of the user's code. NULL if it is empty."""
    if name == "__dict__" and issubclass(type(obj), threading.local):  # each thread has its own
        return threading.local.__getattribute__(obj, name)  # type: ignore[arg-type]
    descriptor = _descriptor(obj, name)
    try:
        return getattr(obj, name) if descriptor is None else descriptor.__get__(obj, type(obj))
    except synchronous(AttributeError, ValueError):  # an empty cell raises the latter
        return NULL


def write_field(obj: object, name: str, value: object) -> None:
    if value is not NULL:
        _descriptor(obj, name).__set__(obj, value)
    elif read_field(obj, name) is not NULL:
        _descriptor(obj, name).__delete__(obj)


SCOPE: dict[str, object] = {
    "torch": torch,
    "operator": operator,
    **Marker.__members__,
    **{
        helper.__name__: helper
        for helper in (float_from_bits, same_value, read_field, write_field, synchronous, unless_interrupted)
    },
}
