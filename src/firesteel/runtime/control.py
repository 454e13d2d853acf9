"""`torch.cond` and `torch.while_loop` at run time. Their branches are graphs, which take and give flat tuples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from firesteel.runtime.artifact import Run


def cond(predicate: Any, if_true: Run, if_false: Run, operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple((if_true if predicate else if_false)(*operands))


def while_loop(condition: Run, body: Run, carried: Sequence[Any], extra: Sequence[Any]) -> tuple[Any, ...]:
    while condition(*carried, *extra)[0]:
        carried = body(*carried, *extra)
    return tuple(carried)
