"""Records and replays the calls of effectful operators, so that a program can run many times while they happen once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.runtime.transactions.random_streams import RandomState, default_streams
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import Observer
from firesteel.torch_api.operators import Operator


def is_foreign(op: Operator) -> bool:
    """Tell whether an operator may have any effect at all, as a custom operator or a collective may."""
    return op.namespace not in (*operators.COMPUTING_NAMESPACES, "profiler") or operators.name_of(op) == "_print"


def is_random(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in operators.name_of(op)


def written_by(op: Operator, args: Any, kwargs: Any) -> list[Tensor]:
    places = operators.written_parameters(op)
    return list(leaves([args[at] if at < len(args) else kwargs.get(name) for at, name in places], Tensor))


class Interceptor(Observer):
    """A dispatch mode that sees the same operators in inference mode as outside it."""

    def observe(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operators.is_composite(op):
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=False)
        return self.intercept(op, args, kwargs)

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _RecordedCall(NamedTuple):
    result: Any  # or the error that it raised
    written: list[Tensor]
    random: RandomState  # as it left the streams that it drew from


class Tape:
    """Holds the results of some operators' calls. The first run that reaches an operator's nth call makes it."""

    def __init__(self, keeps: Callable[[Operator], bool] = is_foreign) -> None:
        self.keeps = keeps
        self.entries: defaultdict[Operator, list[_RecordedCall]] = defaultdict(list)

    def playing(self) -> TapePlayer:
        return TapePlayer(self)


class TapePlayer(Interceptor):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self._calls = Counter[Operator]()
        self._given: dict[int, Tensor] = {}
        self.operands: dict[str, list[Tensor]] = {}  # a replayed result would hide an error in them

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._tape.keeps(op) or op.is_view:
            return op(*args, **kwargs)
        entries, number = self._tape.entries[op], self._calls[op]
        written = written_by(op, args, kwargs)
        self._calls[op] += 1
        # What another effect gave may still be on its way, as a collective's result is until the wait.
        operands = [each for each in leaves((args, kwargs), Tensor) if each.numel() and id(each) not in self._given]
        self.operands[f"call {number + 1} of {op}"] = [each.detach().clone() for each in operands]
        if number == len(entries):
            before = RandomState(default_streams())
            try:
                result = op(*args, **kwargs)
            except synchronous(Exception) as error:
                entries.append(_RecordedCall(error, [each.clone() for each in written], before.moved()))
                raise
            entries.append(_RecordedCall(_copied(result, written), [each.clone() for each in written], before.moved()))
        else:
            result = _replay(entries[number], written)
        self._given.update((id(each), each) for each in leaves(result, Tensor) if op.namespace.endswith("_functional"))
        return result


class _WrittenArgument(NamedTuple):
    """A result that is one of the written arguments."""

    position: int


def _copied(result: Any, written: list[Tensor]) -> Any:
    positions = {id(each): at for at, each in enumerate(written)}
    copy = lambda each: _WrittenArgument(positions[id(each)]) if id(each) in positions else each.clone()
    return map_leaves(copy, result, Tensor)


def _replay(entry: _RecordedCall, written: list[Tensor]) -> Any:
    for target, value in zip(written, entry.written):
        target.copy_(value)
    entry.random.skip_to()
    if isinstance(entry.result, Exception):
        raise entry.result
    rebuild = lambda each: each.clone() if isinstance(each, Tensor) else written[each.position]
    return map_leaves(rebuild, entry.result, (Tensor, _WrittenArgument))
