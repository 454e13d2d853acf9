"""The vocabulary in which the decoding rules are written."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from firesteel.capture.bytecode.instructions import Op


@dataclass(slots=True)
class Native:
    """One CPython instruction, together with the neighbours that only qualify it."""

    name: str
    arg: int
    value: Any  # what `arg` stands for: a constant, a name, or the offset that a jump goes to
    line: int
    offset: int
    start: int  # the offset of the first of its prefixes
    names: tuple[str, ...] = ()  # the keywords of a call, or the attributes of a new function
    on_cell: bool = False  # its slot may hold a cell


class Goal(enum.Enum):
    TARGET = enum.auto()  # where the CPython instruction jumps to
    NEXT = enum.auto()  # the CPython instruction after this one


class Step(NamedTuple):
    op: Op
    arg: Any = None
    goal: Goal | None = None


Steps = Sequence[Step]
Rule = Steps | Callable[[Native], Steps]

POP, NULL, GLOBALS = Step(Op.POP), Step(Op.NULL), Step(Op.GLOBALS)
JUMP, RERAISE = Step(Op.JUMP, goal=Goal.TARGET), Step(Op.RERAISE)


def const(value: object) -> Step:
    return Step(Op.CONST, value)


def copy(position: int) -> Step:
    return Step(Op.COPY, position)


def swap(position: int) -> Step:
    return Step(Op.SWAP, position)


def spread(count: int) -> Step:
    return Step(Op.SPREAD, count)


def build(kind: type, count: int) -> Step:
    return Step(Op.BUILD, (kind, count))


def apply(function: Callable[..., Any], count: int) -> Step:
    return Step(Op.APPLY, (function, count))


def jump_if(value: object, goal: Goal = Goal.TARGET) -> Step:
    return Step(Op.JUMP_IF_IS, value, goal)


def jump_unless(value: object, goal: Goal = Goal.TARGET) -> Step:
    return Step(Op.JUMP_IF_IS_NOT, value, goal)


def with_arg(op: Op) -> Rule:
    return lambda native: [Step(op, native.arg)]
