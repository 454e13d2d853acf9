"""Facts that follow from a listing's control flow: stack depths and live slots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from firesteel.capture.bytecode.instructions import Instruction, Listing, Op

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
    """The depth of the stack before each instruction that can be reached."""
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
    """The slots whose values may be read from instruction `index` on, through handlers too.

    A dead slot may still be deleted, so it matters whether it is bound, though not to what.
    """
    if live_slots not in listing.derived:
        listing.derived[live_slots] = _liveness(listing)
    mask = listing.derived[live_slots][index]
    return frozenset(slot for slot in range(mask.bit_length()) if mask >> slot & 1)


def _liveness(listing: Listing) -> list[int]:
    """A bit mask of slots for each instruction."""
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
