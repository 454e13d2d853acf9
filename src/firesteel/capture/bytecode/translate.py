"""Applies one version's rules to a code object, and links the jumps and handlers."""

from __future__ import annotations

import dis
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_ITERABLE_COROUTINE, CO_OPTIMIZED
from itertools import accumulate
from types import CodeType

from firesteel.capture.bytecode.flow import stack_depths
from firesteel.capture.bytecode.instructions import Handler, Instruction, Op, UndecodableError
from firesteel.capture.bytecode.micro_ops import Goal, Native, Rule, Steps
from firesteel.capture.bytecode.versions import FUNCTION_ATTRIBUTES, STOP_ITERATION_INTRINSIC, THROW_TO_DELEGATE

_PREFIXES = frozenset({"EXTENDED_ARG", "KW_NAMES", "PRECALL"})
_SYNTAX = {"CHECK_EG_MATCH": "except*", "BUILD_INTERPOLATION": "a t-string", "BUILD_TEMPLATE": "a t-string"}


def translate(code: CodeType, rules: Mapping[str, Rule]) -> tuple[Instruction, ...]:
    if code.co_flags & (CO_COROUTINE | CO_ITERABLE_COROUTINE | CO_ASYNC_GENERATOR):
        raise UndecodableError("it is asynchronous")
    if not code.co_flags & CO_OPTIMIZED:
        raise UndecodableError("it is the body of a class or a module")
    natives = _read(code)
    body_start = next(native.offset for native in natives if native.name == "RESUME")
    # What else comes before the body sets the frame up, which is done before a listing starts.
    natives = [native for native in natives if native.offset >= body_start or native.name == "MAKE_CELL"]
    expansions = [_expand(native, rules) for native in natives]
    firsts = list(accumulate(map(len, expansions), initial=0))
    index_at = {native.start: first for native, first in zip(natives, firsts)}
    handlers = _handlers(code, natives, index_at)

    instructions = []
    for native, steps, handler, following in zip(natives, expansions, handlers, firsts[1:]):
        offset = native.start if native.offset >= body_start else None
        for op, arg, goal in steps:
            target = None if goal is None else following if goal is Goal.NEXT else index_at[native.value]
            instructions.append(Instruction(op, arg, native.line, target, handler, offset, native.offset))
            offset = None
    if sends := [first for native, first in zip(natives, firsts) if native.name == "SEND"]:
        _pass_throws_to_delegates(instructions, sends)
    return tuple(instructions)


def _read(code: CodeType) -> list[Native]:
    """The instructions, each joined with those that CPython cannot be started between."""
    natives: list[Native] = []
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
            load = natives.pop()
            keywords, start = load.value, load.start
        if name == "SET_FUNCTION_ATTRIBUTE":
            natives[-1].names = (FUNCTION_ATTRIBUTES[arg], *natives[-1].names)
        else:
            natives.append(Native(name, arg, each.argval, line, each.offset, start, keywords))
            if cells and "LOAD_FAST" in name:
                natives[-1].on_cell = not cells.isdisjoint(each.argval if type(each.argval) is tuple else [each.argval])
        keywords, start = (), None
    return natives


def _expand(native: Native, rules: Mapping[str, Rule]) -> Steps:
    rule = rules.get(native.name)
    if rule is None:
        raise UndecodableError(f"it uses {_SYNTAX.get(native.name, native.name)} on line {native.line}")
    return rule(native) if callable(rule) else rule


def _handlers(code: CodeType, natives: list[Native], index_at: dict[int, int]) -> list[Handler | None]:
    handlers: list[Handler | None] = [None] * len(natives)
    offsets = [native.offset for native in natives]
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        target = natives[bisect_left(offsets, entry.target)]
        if (target.name, target.arg) != ("CALL_INTRINSIC_1", STOP_ITERATION_INTRINSIC):
            first, end = bisect_left(offsets, entry.start), bisect_left(offsets, entry.end)
            handlers[first:end] = [Handler(index_at[entry.target], entry.depth, entry.lasti)] * (end - first)
    return handlers


def _pass_throws_to_delegates(instructions: list[Instruction], sends: list[int]) -> None:
    """Spell out what CPython's `throw` does for a generator that is suspended in a `yield from`.

    The YIELD gets a handler that throws the error into the delegate. That gives the same kind of
    answer as sending to it does, so the handler then joins the instructions of the SEND.
    """
    depths = stack_depths(instructions)
    for first in filter(depths.__contains__, sends):
        send = replace(instructions[first], offset=None)
        suspension = next(index for index in range(first, len(instructions)) if instructions[index].op is Op.YIELD)
        handler = Handler(len(instructions), depths[suspension] - 1, lasti=False)
        instructions[suspension] = replace(instructions[suspension], handler=handler)
        instructions += [replace(send, op=op, arg=arg) for op, arg, _ in THROW_TO_DELEGATE]
        instructions.append(replace(send, op=Op.JUMP, arg=None, target=first + len(THROW_TO_DELEGATE)))
