"""Lets a program run many times while its effects happen once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from firesteel.runtime.transactions.random_streams import RandomState, default_streams
from firesteel.support.interrupts import synchronous
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import Observer
from firesteel.torch_api.operators import Operator


def is_foreign(op: Operator) -> bool:
    """A custom operator or a collective may do anything."""
    return op.namespace not in (*operators.COMPUTING_NAMESPACES, "profiler") or operators.name_of(op) == "_print"


def is_random(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in operators.name_of(op)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(value, lambda leaf: found.append(leaf) if isinstance(leaf, Tensor) else None)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def written_by(op: Operator, args: Any, kwargs: Any) -> list[Tensor]:
    places = operators.written_parameters(op)
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in places])


class Interceptor(Observer):
    """Sees the same operators in inference mode as outside it."""

    def observe(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operators.is_composite(op):
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=False)
        return self.intercept(op, args, kwargs)

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Entry(NamedTuple):
    result: Any  # or the error that it raised
    written: list[Tensor]
    random: RandomState  # as it left the streams that it drew from


class Tape:
    """The results of some operators' calls. Whoever comes first to an operator's nth call makes it."""

    def __init__(self, keeps: Callable[[Operator], bool] = is_foreign) -> None:
        self.keeps = keeps
        self.entries: defaultdict[Operator, list[_Entry]] = defaultdict(list)

    def playing(self) -> Player:
        return Player(self)


class Player(Interceptor):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape, self._turns = tape, Counter[Operator]()
        self._given: dict[int, Tensor] = {}
        self.operands: dict[str, list[Tensor]] = {}  # a replayed result would hide an error in them

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._tape.keeps(op) or op.is_view:
            return op(*args, **kwargs)
        entries, turn, written = self._tape.entries[op], self._turns[op], written_by(op, args, kwargs)
        self._turns[op] += 1
        # What another effect gave may still be on its way, as a collective's result is until the wait.
        operands = [each for each in tensors_in((args, kwargs)) if each.numel() and id(each) not in self._given]
        self.operands[f"call {turn + 1} of {op}"] = [each.detach().clone() for each in operands]
        if turn == len(entries):
            before = RandomState(default_streams())
            try:
                result = op(*args, **kwargs)
            except synchronous(Exception) as error:
                entries.append(_Entry(error, [each.clone() for each in written], before.moved()))
                raise
            entries.append(_Entry(_copied(result, written), [each.clone() for each in written], before.moved()))
        else:
            result = _replay(entries[turn], written)
        self._given.update((id(each), each) for each in tensors_in(result) if op.namespace.endswith("_functional"))
        return result


class _Argument(NamedTuple):
    """A result that is one of the written arguments."""

    position: int


def _copied(result: Any, written: list[Tensor]) -> Any:
    positions = {id(each): at for at, each in enumerate(written)}
    return map_tensors(lambda each: _Argument(positions[id(each)]) if id(each) in positions else each.clone(), result)


def _replay(entry: _Entry, written: list[Tensor]) -> Any:
    def rebuilt(value: Any) -> Any:
        if isinstance(value, _Argument):
            return written[value.position]
        if isinstance(value, (tuple, list)):
            return type(value)(map(rebuilt, value))
        return value.clone() if isinstance(value, Tensor) else value

    for target, value in zip(written, entry.written):
        target.copy_(value)
    entry.random.skip_to()
    if isinstance(entry.result, Exception):
        raise entry.result
    return rebuilt(entry.result)
