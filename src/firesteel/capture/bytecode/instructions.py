"""The one small instruction set that every Python version is decoded to.

A CPython instruction becomes a few of these. Between CPython instructions the stack and the local
slots are exactly CPython's, so that CPython can take a frame over there. One CPython instruction
holds at most one APPLY, CALL or CALL_STAR, and only POP, COPY, SWAP, NULL, CONST, SPREAD and jumps
follow it; those settle the result without running any of the user's code. (An APPLY that always
raises is followed by a RERAISE that is never reached, so that every path visibly ends.)
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from types import CodeType
from typing import Any, NamedTuple

from firesteel.support.records import record


class Op(enum.Enum):
    """Each comment gives the argument, then the effect on the stack, whose top is on the right."""

    __hash__ = object.__hash__  # an enum's own is written in Python, and these key the table of handlers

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
    STORE_CELL = enum.auto()  # slot: value -> ; storing NULL empties the cell
    LOAD_GLOBAL = enum.auto()  # name: -> value, from the globals or the builtins
    GLOBALS = enum.auto()  # -> the frame's globals, for APPLY to write or to import with

    APPLY = enum.auto()  # (function, n): n operands -> function(*operands)
    CALL = enum.auto()  # (n, keyword names): callee, callee, n arguments -> result
    CALL_STAR = enum.auto()  # has keywords: callee, callee, iterable[, dict or NULL] -> result
    MAKE_FUNCTION = enum.auto()  # attribute names: one value for each, code -> function

    JUMP = enum.auto()  # goes to `target`
    JUMP_IF_IS = enum.auto()  # True | False | None | EXHAUSTED: value -> ; jumps if it is that object
    JUMP_IF_IS_NOT = enum.auto()
    RETURN = enum.auto()  # value ->
    YIELD = enum.auto()  # value -> the value sent; a thrown error is raised at this instruction

    HANDLED = enum.auto()  # -> the exception being handled, or None
    SET_HANDLED = enum.auto()  # exception or None ->
    RERAISE = enum.auto()  # exception -> ; raises it as it is, with no new context


class ExceptionHandler(NamedTuple):
    """An exception handler: cut the stack to `depth`, push 0 if `lasti`, push the error and jump to `target`."""

    target: int
    depth: int
    lasti: bool


@record(slots=True)
class Instruction:
    op: Op
    arg: Any
    line: int
    target: int | None = None  # the index of the instruction that a jump goes to
    handler: ExceptionHandler | None = None
    offset: int | None = None  # in CPython's bytecode, if CPython can take over just before this one
    origin: int = 0  # the offset of the CPython instruction that this one is a part of


@record(eq=False)
class Listing:
    """A decoded code object.

    It starts with the arguments bound and the closure's cells in their slots. The listing of a
    generator starts where its first `send` would, but with nothing on the stack.
    """

    code: CodeType
    instructions: tuple[Instruction, ...]
    slot_names: tuple[str, ...]  # CPython's order: locals, then other cells, then free variables
    derived: dict[object, Any] = field(default_factory=dict, repr=False)  # liveness and resume code, made on demand


# Control-flow analyses

_ENDS = frozenset({Op.JUMP, Op.RETURN, Op.RERAISE})
_PUSH = (Op.CONST, Op.NULL, Op.COPY, Op.LOAD, Op.LOAD_RAW, Op.LOAD_CELL, Op.LOAD_GLOBAL, Op.GLOBALS, Op.HANDLED)
_POP = (Op.POP, Op.STORE, Op.STORE_CELL, Op.JUMP_IF_IS, Op.JUMP_IF_IS_NOT, Op.SET_HANDLED, Op.RETURN, Op.RERAISE)
_STACK_EFFECTS: dict[Op, Callable[[Any], int]] = {
    **dict.fromkeys(Op, lambda _: 0),
    **dict.fromkeys(_PUSH, lambda _: 1),
    **dict.fromkeys(_POP, lambda _: -1),
    Op.SPREAD: lambda count: count - 1,
    Op.BUILD: lambda arg: 1 - arg[1],
    Op.APPLY: lambda arg: 1 - arg[1],
    Op.CALL: lambda arg: -1 - arg[0],
    Op.CALL_STAR: lambda has_keywords: -2 - has_keywords,
    Op.MAKE_FUNCTION: lambda names: -len(names),
}

# Code that names one of these may read any of its locals without a LOAD.
_FRAME_BUILTINS = frozenset({"locals", "vars", "eval", "exec", "dir", "breakpoint"})
_FRAME_NAMES = frozenset({"locals", "_getframe", "currentframe", "f_locals", "set_trace"})


def _successors(index: int, instruction: Instruction) -> Iterator[int]:
    if instruction.op not in _ENDS:
        yield index + 1
    if instruction.target is not None:
        yield instruction.target


def stack_depths(instructions: Sequence[Instruction]) -> dict[int, int]:
    """Compute the depth of the stack before each reachable instruction."""
    depths: dict[int, int] = {}
    pending = [(0, 0)]
    while pending:
        index, depth = pending.pop()
        if index in depths:
            assert depths[index] == depth, f"two paths reach instruction {index} with different stacks"
            continue
        depths[index] = depth
        instruction = instructions[index]
        depth += _STACK_EFFECTS[instruction.op](instruction.arg)
        pending += [(successor, depth) for successor in _successors(index, instruction)]
        if handler := instruction.handler:
            pending.append((handler.target, handler.depth + handler.lasti + 1))
    return depths


def live_slots(listing: Listing, index: int) -> frozenset[int]:
    """Return the slots whose values may be read from instruction `index` on, through handlers too.

    A dead slot may still be deleted, so it matters whether it is bound, though not to what.
    """
    if live_slots not in listing.derived:
        listing.derived[live_slots] = _liveness(listing)
    mask = listing.derived[live_slots][index]
    return frozenset(slot for slot in range(mask.bit_length()) if mask >> slot & 1)


def _liveness(listing: Listing) -> list[int]:
    """Solve liveness by backward dataflow, as one bit mask of slots for each instruction."""
    instructions = listing.instructions
    always = _always_live(listing)
    live = [always] * len(instructions)
    changed = True
    while changed:
        changed = False
        for index in reversed(range(len(instructions))):
            instruction = instructions[index]
            mask = 0
            for successor in _successors(index, instruction):
                mask |= live[successor]
            if instruction.op in (Op.LOAD, Op.LOAD_RAW):
                mask |= 1 << instruction.arg
            elif instruction.op in (Op.STORE, Op.DELETE):
                mask &= ~(1 << instruction.arg)
            if instruction.handler:
                mask |= live[instruction.handler.target]
            if mask & ~live[index]:
                live[index] |= mask
                changed = True
    return live


def _always_live(listing: Listing) -> int:
    code = listing.code
    globals_read = {each.arg for each in listing.instructions if each.op is Op.LOAD_GLOBAL}
    if globals_read & _FRAME_BUILTINS or not _FRAME_NAMES.isdisjoint(code.co_names):
        return (1 << len(listing.slot_names)) - 1
    cells = code.co_cellvars + code.co_freevars
    first_argument = code.co_argcount > 0 and "__class__" in code.co_freevars  # which `super()` reads
    return sum(1 << slot for slot, name in enumerate(listing.slot_names) if name in cells) | first_argument
