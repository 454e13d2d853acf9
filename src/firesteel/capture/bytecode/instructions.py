"""The one small instruction set that every Python version is decoded to.

A CPython instruction becomes a few of these. Between CPython instructions the stack and the local
slots are exactly CPython's, so that CPython can take a frame over there. One CPython instruction
holds at most one APPLY, CALL or CALL_STAR, and only POP, COPY, SWAP, NULL, CONST, SPREAD and jumps
follow it; those settle the result without running any of the user's code. (An APPLY that always
raises is followed by a RERAISE that is never reached, so that every path visibly ends.)
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple


class Op(enum.Enum):
    """Each comment gives the argument, then the effect on the stack, whose top is on the right."""

    __hash__ = object.__hash__  # an enum's own is written in Python, and these key the table of handlers

    NOP = enum.auto()
    CONST = enum.auto()  # value: -> value
    NULL = enum.auto()  # -> NULL
    POP = enum.auto()
    COPY = enum.auto()  # n: pushes the nth item from the top, counting from 1
    SWAP = enum.auto()  # n: swaps the top with the nth item
    SPREAD = enum.auto()  # n: a tuple of n items -> its items, the first one deepest
    BUILD = enum.auto()  # (tuple | list | slice, n): n items -> one

    LOAD = enum.auto()  # slot: -> value; raises if the slot is unbound
    LOAD_RAW = enum.auto()  # slot: -> what it holds, be that a cell or NULL
    STORE = enum.auto()  # slot: value -> ; storing NULL unbinds the slot
    DELETE = enum.auto()  # slot
    MAKE_CELL = enum.auto()  # slot: wraps what the slot holds in a new cell
    LOAD_CELL = enum.auto()  # slot: -> the content of its cell
    STORE_CELL = enum.auto()
    DELETE_CELL = enum.auto()
    LOAD_GLOBAL = enum.auto()  # name: -> value, from the globals or the builtins
    GLOBALS = enum.auto()  # -> the frame's globals, for APPLY to write or to import with

    APPLY = enum.auto()  # (function, n): n operands -> function(*operands)
    CALL = enum.auto()  # (n, keyword names): callee, callee, n arguments -> result
    CALL_STAR = enum.auto()  # has keywords: callee, callee, iterable[, dict or NULL] -> result
    MAKE_FUNCTION = enum.auto()  # attribute names: one value for each, code -> function; see operations.make_function

    JUMP = enum.auto()  # goes to `target`
    JUMP_IF_IS = enum.auto()  # True | False | None | EXHAUSTED: value -> ; jumps if it is that object
    JUMP_IF_IS_NOT = enum.auto()
    RETURN = enum.auto()  # value ->
    YIELD = enum.auto()  # value -> the value sent; a thrown error is raised at this instruction

    HANDLED = enum.auto()  # -> the exception being handled, or None
    SET_HANDLED = enum.auto()  # exception or None ->
    RERAISE = enum.auto()  # exception -> ; raises it as it is, with no new context


class Handler(NamedTuple):
    """Where an error goes: cut the stack to `depth`, push 0 if `lasti`, push the error and jump."""

    target: int
    depth: int
    lasti: bool


@dataclass(frozen=True, slots=True)
class Instruction:
    op: Op
    arg: Any
    line: int
    target: int | None = None  # the index of the instruction that a jump goes to
    handler: Handler | None = None
    offset: int | None = None  # in CPython's bytecode, if CPython can take over just before this one
    origin: int = 0  # the offset of the CPython instruction that this one is a part of


@dataclass(frozen=True, eq=False)
class Listing:
    """A decoded code object.

    It starts with the arguments bound and the closure's cells in their slots. The listing of a
    generator starts where its first `send` would, but with nothing on the stack.
    """

    code: CodeType
    instructions: tuple[Instruction, ...]
    slot_names: tuple[str, ...]  # CPython's order: locals, then other cells, then free variables
    derived: dict[object, Any] = field(default_factory=dict, repr=False)  # liveness and resume code, made on demand


class UndecodableError(Exception):
    """The code uses an instruction that has no decoding, so a call to it is left to CPython."""
