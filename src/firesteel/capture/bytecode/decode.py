"""Decodes a code object: expands each opcode by its version's table, and links the jumps and handlers."""

import dis
import re
import sys
import weakref
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_ITERABLE_COROUTINE, CO_OPTIMIZED
from itertools import accumulate
from types import CodeType
from typing import Any

from firesteel.capture.bytecode import versions
from firesteel.capture.bytecode.instructions import ExceptionHandler, Instruction, Listing, Op, stack_depths
from firesteel.capture.bytecode.versions import CPythonOp, Expansion, JumpGoal, MicroOps, UndecodableError
from firesteel.support.interrupts import when_freed

_PREFIXES = frozenset({"EXTENDED_ARG", "KW_NAMES", "PRECALL"})
_SYNTAX = {"CHECK_EG_MATCH": "except*", "BUILD_INTERPOLATION": "a t-string", "BUILD_TEMPLATE": "a t-string"}
SUPPORTED = sys.implementation.name == "cpython" and sys.version_info[:2] in versions.RULES

# Both go by identity, since code from two files can compare equal. A listing holds its code, so
# only its other parts can be kept for as long as the code lives.
_listings: dict[int, weakref.ref[Listing]] = {}
_parts: dict[int, tuple[tuple[Instruction, ...], tuple[str, ...], dict[object, Any]]] = {}


def decode(code: CodeType) -> Listing:
    """Return the listing of a function's code. Raise UndecodableError, whose text completes "because ..."."""
    key = id(code)
    if (known := _listings.get(key)) and (listing := known()) is not None:
        return listing
    if key not in _parts:
        if not SUPPORTED:
            raise UndecodableError(f"the bytecode of Python {sys.version.split()[0]} is not known")
        cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
        instructions = translate(code, versions.RULES[sys.version_info[:2]])
        _parts[key] = instructions, code.co_varnames + cells + code.co_freevars, {}
        when_freed(code, _parts.pop, key, None)
        when_freed(code, _listings.pop, key, None)
    _listings[key] = weakref.ref(listing := Listing(code, *_parts[key]))
    return listing


def translate(code: CodeType, rules: Mapping[str, Expansion]) -> tuple[Instruction, ...]:
    if code.co_flags & (CO_COROUTINE | CO_ITERABLE_COROUTINE | CO_ASYNC_GENERATOR):
        raise UndecodableError("it is asynchronous")
    if not code.co_flags & CO_OPTIMIZED:
        raise UndecodableError("it is the body of a class or a module")
    opcodes = _read(code)
    body_start = next(opcode.offset for opcode in opcodes if opcode.name == "RESUME")
    # What else comes before the body sets the frame up, which is done before a listing starts.
    opcodes = [opcode for opcode in opcodes if opcode.offset >= body_start or opcode.name == "MAKE_CELL"]
    expansions = [_expand(opcode, rules) for opcode in opcodes]
    firsts = list(accumulate(map(len, expansions), initial=0))
    index_at = {opcode.start: first for opcode, first in zip(opcodes, firsts)}
    handlers = _handlers(code, opcodes, index_at)

    instructions = []
    for opcode, steps, handler, following in zip(opcodes, expansions, handlers, firsts[1:]):
        offset = opcode.start if opcode.offset >= body_start else None
        for op, arg, goal in steps:
            target = None if goal is None else following if goal is JumpGoal.NEXT else index_at[opcode.value]
            instructions.append(Instruction(op, arg, opcode.line, target, handler, offset, opcode.offset))
            offset = None
    if sends := [first for opcode, first in zip(opcodes, firsts) if opcode.name == "SEND"]:
        _pass_throws_to_delegates(instructions, sends)
    return tuple(instructions)


def _read(code: CodeType) -> list[CPythonOp]:
    """Read the opcodes, joining those that CPython cannot be started between."""
    opcodes: list[CPythonOp] = []
    cells = {*code.co_cellvars, *code.co_freevars}
    line, start = code.co_firstlineno, None
    keywords: tuple[str, ...] = ()
    for each in dis.get_instructions(code):
        name, arg = each.opname, each.arg or 0
        line = each.positions and each.positions.lineno or line
        start = each.offset if start is None else start
        if name == "KW_NAMES":
            keywords = code.co_consts[arg]
        if name in _PREFIXES:
            continue
        if name == "CALL_KW":
            load = opcodes.pop()
            keywords, start = load.value, load.start
        if name == "SET_FUNCTION_ATTRIBUTE":
            opcodes[-1].names = _attributes(arg) + opcodes[-1].names
        else:
            names = _attributes(arg) if name == "MAKE_FUNCTION" else keywords
            opcodes.append(CPythonOp(name, arg, each.argval, line, each.offset, start, names))
            if cells and "LOAD_FAST" in name:
                opcodes[-1].on_cell = not cells.isdisjoint(each.argval if type(each.argval) is tuple else [each.argval])
        keywords, start = (), None
    return opcodes


def _attributes(flags: int) -> tuple[str, ...]:
    """Return the attributes of a new function that these flags stand for."""
    names = ("__defaults__", "__kwdefaults__", "__annotations__", "__closure__", "__annotate__")
    return tuple(name for bit, name in enumerate(names) if flags >> bit & 1)


def _expand(opcode: CPythonOp, rules: Mapping[str, Expansion]) -> MicroOps:
    rule = rules.get(opcode.name)
    if rule is None:
        raise UndecodableError(f"it uses {_SYNTAX.get(opcode.name, opcode.name)} on line {opcode.line}")
    return rule(opcode) if callable(rule) else rule


def _handlers(code: CodeType, opcodes: list[CPythonOp], index_at: dict[int, int]) -> list[ExceptionHandler | None]:
    handlers: list[ExceptionHandler | None] = [None] * len(opcodes)
    offsets = [opcode.offset for opcode in opcodes]
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        target = opcodes[bisect_left(offsets, entry.target)]
        if (target.name, target.arg) != ("CALL_INTRINSIC_1", versions.STOP_ITERATION_INTRINSIC):
            first, end = bisect_left(offsets, entry.start), bisect_left(offsets, entry.end)
            handlers[first:end] = [ExceptionHandler(index_at[entry.target], entry.depth, entry.lasti)] * (end - first)
    return handlers


def _pass_throws_to_delegates(instructions: list[Instruction], sends: list[int]) -> None:
    """Make explicit what CPython's `throw` does for a generator that is suspended in a `yield from`.

    The YIELD gets a handler that throws the error into the delegate. That gives the same kind of answer as sending to
    it does, so the handler then joins the instructions of the SEND.
    """
    depths = stack_depths(instructions)
    for first in filter(depths.__contains__, sends):
        send = replace(instructions[first], offset=None)
        suspension = next(index for index in range(first, len(instructions)) if instructions[index].op is Op.YIELD)
        handler = ExceptionHandler(len(instructions), depths[suspension] - 1, lasti=False)
        instructions[suspension] = replace(instructions[suspension], handler=handler)
        instructions += [replace(send, op=op, arg=arg) for op, arg, _ in versions.THROW_TO_DELEGATE]
        instructions.append(replace(send, op=Op.JUMP, arg=None, target=first + len(versions.THROW_TO_DELEGATE)))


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
