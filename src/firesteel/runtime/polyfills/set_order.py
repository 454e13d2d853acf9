"""What segments call to give a set the order that it has in CPython."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from typing import Any

Program = tuple[tuple[int, ...], ...]  # each step is the register of a function, then those of its arguments


def replay(program: Program, result: int, *inputs: Any) -> Any:
    """Run the operations that made a set. The registers are the inputs, followed by the result of each step."""
    registers = list(inputs)
    for function, *operands in program:
        registers.append(registers[function](*[registers[operand] for operand in operands]))
    return registers[result]


def dict_of(keys: tuple[Any, ...]) -> dict[Any, None]:
    return dict.fromkeys(keys)


def ordered_dict_of(keys: tuple[Any, ...]) -> dict[Any, None]:
    return OrderedDict.fromkeys(keys)


def is_in_order(members: Collection[Any], expected: tuple[Any, ...]) -> bool:
    base: Any = set if isinstance(members, set) else frozenset
    pairs = zip(base.__iter__(members), expected, strict=True)
    return all(member is other or {member} == {other} for member, other in pairs)
