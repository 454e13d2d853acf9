"""CPython's bytecode to our one instruction set. No other part of capture knows a Python version."""

from __future__ import annotations

import dis
import re
import sys
import weakref
from types import CodeType
from typing import Any

from firesteel.capture.bytecode.flow import live_slots
from firesteel.capture.bytecode.instructions import Instruction, Listing, UndecodableError
from firesteel.capture.bytecode.translate import translate
from firesteel.capture.bytecode.versions import RULES
from firesteel.support.interrupts import when_freed

__all__ = ["SUPPORTED", "decode", "live_slots"]

SUPPORTED = sys.implementation.name == "cpython" and sys.version_info[:2] in RULES

# Both go by identity, since code from two files can compare equal. A listing holds its code, so
# only its other parts can be kept for as long as the code lives.
_listings: dict[int, weakref.ref[Listing]] = {}
_parts: dict[int, tuple[tuple[Instruction, ...], tuple[str, ...], dict[object, Any]]] = {}


def decode(code: CodeType) -> Listing:
    """The listing of a function's code. Raises UndecodableError, whose text completes "because ..."."""
    key = id(code)
    if (known := _listings.get(key)) and (listing := known()) is not None:
        return listing
    if key not in _parts:
        if not SUPPORTED:
            raise UndecodableError(f"the bytecode of Python {sys.version.split()[0]} is not known")
        cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
        _parts[key] = translate(code, RULES[sys.version_info[:2]]), code.co_varnames + cells + code.co_freevars, {}
        when_freed(code, _parts.pop, key, None)
        when_freed(code, _listings.pop, key, None)
    _listings[key] = weakref.ref(listing := Listing(code, *_parts[key]))
    return listing


_OF_DEFINITIONS = re.compile(
    r"LOAD_(CONST|SMALL_INT|CLOSURE|LOCALS|FAST\w*)|STORE_(NAME|DEREF)|BUILD_(TUPLE|CONST_KEY_MAP|MAP)|MAKE_\w+|"
    r"SET_FUNCTION_ATTRIBUTE|COPY\w*|RESUME|RETURN_\w+|PRECALL|CALL|PUSH_NULL|NOP|EXTENDED_ARG"
)


def only_defines_methods(class_body: CodeType) -> bool:
    """Whether the body of a class does nothing but bind constants and functions, with the built-in decorators."""
    return all(
        each.argval in ("__name__", "staticmethod", "classmethod", "property")
        if each.opname == "LOAD_NAME"
        else _OF_DEFINITIONS.fullmatch(each.opname) and each.argval != "__slots__"
        for each in dis.get_instructions(class_body)
    )
