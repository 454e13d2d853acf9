"""Records how each constant of a frozen graph is made from the weights, and writes that out as a prologue.

A stage that computes a tensor from constants does so through `derive` or `derive_traced`. A tensor that was made in any
other way has no origin, and keeps its graph out of the disk cache. Stages may branch on the weights' values, since a
stored graph is filed under their checksums.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from firesteel.runtime import prologue
from firesteel.runtime.artifact import Artifact, Binding, Prologue
from firesteel.runtime.prologue import HugePages, Key, Result, Step, Weight
from firesteel.support.records import record
from firesteel.support.source import SourceWriter, function
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.dispatch_modes import Intercepting

Made = TypeVar("Made")


@record(eq=False)
class _Derivation:
    source: bytes
    operands: tuple[_Origin, ...]
    is_packed: bool
    key: Key

    def origins(self, results: Any) -> list[_Origin]:
        items = range(len(list(leaves(results, Tensor))))
        return [_Origin(prologue.key_of(self.key, item), _Derived(self, item)) for item in items]


class _Derived(NamedTuple):
    derivation: _Derivation
    item: int


class _Origin(NamedTuple):
    key: Key
    what: Weight | _Derived | Tensor  # the last is a literal of the program


def _origin_of(tensor: Tensor) -> _Origin | None:
    if vars(tensor).get("is_literal") and tensor.is_cpu:
        return _Origin(prologue.literal_key(tensor), tensor)
    return vars(tensor).get("origin")


def content_key(constant: Tensor) -> Key | None:
    """Return what is equal, across the graphs of this process, only for constants with equal values."""
    return origin.key if (origin := _origin_of(constant)) else None


def weights_behind(constant: Tensor) -> list[int]:
    """Return the positions of the frozen weights that a constant is made from."""
    pending, seen, found = [origin] if (origin := _origin_of(constant)) else [], set(), []
    while pending:
        if isinstance(what := pending.pop().what, Weight):
            found.append(what.position)
        elif isinstance(what, _Derived) and what.derivation not in seen:
            seen.add(what.derivation)
            pending += reversed(what.derivation.operands)
    return found


def as_literal(tensor: Tensor) -> Tensor:
    """Mark a tensor of our own as one that owes nothing to the weights, and so may be stored."""
    vars(tensor)["is_literal"] = True
    return tensor


def as_weights(weights: Sequence[Tensor]) -> tuple[list[Tensor], tuple[str, ...]]:
    """Return aliases from which constants can be derived, and their checksums, if the host can read them all."""
    aliases = [weight.detach() for weight in weights]
    checksums = tuple(map(prologue.checksum_of, aliases)) if all(map(prologue.is_readable, aliases)) else ()
    for position, (alias, checksum) in enumerate(zip(aliases, checksums)):
        vars(alias)["origin"] = _Origin(prologue.weight_key(alias, checksum), Weight(position))
    return aliases, checksums


def derive(callee: Callable[..., Made], args: Sequence[Any], kwargs: Mapping[str, Any], like: Made) -> Made:
    """Call an operator or a function of the runtime, unless another graph has the results. `like` has their nesting."""
    printer = _StepPrinter()
    derivation = printer.finish(printer.writer.call(callee, args, kwargs))
    found = [prologue.find(each.key) for each in derivation.origins(like)] if derivation else [None]
    made = callee(*args, **kwargs) if any(each is None for each in found) else like
    if any(made is each for each in leaves(args, Tensor)):
        return made
    return _with_origins(derivation, made, Tensor.detach)


def derive_traced(compute: Callable[[], Made], pages: HugePages | None = None) -> Made:
    """Run a stage's own code, and record its ATen calls. With `pages`, the tensors that it returns are moved there."""
    printer = _StepPrinter()
    with Intercepting(printer.call):
        made = compute()
    derivation = printer.finish(printer.writer.format(list(leaves(made, Tensor))), is_packed=pages is not None)
    return _with_origins(derivation, made, pages.copy_of if pages else Tensor.detach)


def keep_packed(constant: Tensor, packed: Tensor, unpack: Callable[[Tensor], Tensor]) -> None:
    """While `packed` lives, later graphs unpack a constant that is dear to derive. `unpack` must hold no tensor."""
    if (origin := _origin_of(constant)) and isinstance(origin.what, _Derived) and _origin_of(packed):
        prologue.share_packed(origin.key, vars(packed)["held"], unpack)


class _StepPrinter:
    def __init__(self) -> None:
        self.writer = SourceWriter(self._name)
        self.lines: list[str] = []
        self._names: dict[int, tuple[str, Tensor]] = {}  # the tensor keeps its id from being reused
        self._operands: dict[str, _Origin | None] = {}

    def _name(self, value: object) -> str | None:
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self._names:
            self._operands[self._define(value)] = _origin_of(value)
        return self._names[id(value)][0]

    def _define(self, tensor: Tensor) -> str:
        return self._names.setdefault(id(tensor), (f"t{len(self._names)}", tensor))[0]

    def call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # as from `torch.tensor`
            as_literal(args[0])
        call = self.writer.call(op, args, kwargs)
        results = op(*args, **kwargs)
        if isinstance(results, Tensor):
            self.lines.append(f"{self._define(results)} = {call}")
        elif isinstance(results, Sequence) and results:
            self.lines.append(f"[{', '.join(map(self._define, results))}] = {call}")
        return results

    def finish(self, returned: str, *, is_packed: bool = False) -> _Derivation | None:
        """Return None if something that the step reads has no origin."""
        operands = tuple(filter(None, self._operands.values()))
        if self.writer.live or len(operands) < len(self._operands):
            return None
        body = [*self.lines, f"return {returned}"]
        source = (self.writer.header() + function("run", list(self._operands), body)).encode()
        key = prologue.step_key(source, [each.key for each in operands], is_packed)
        return _Derivation(source, operands, is_packed, key)


def _with_origins(derivation: _Derivation | None, made: Made, place: Callable[[Tensor], Tensor]) -> Made:
    """Give each tensor in `made` its origin, or put an equal one that another graph has in its place."""
    if derivation is None:
        return map_leaves(place, made, Tensor)  # type: ignore[no-any-return]
    origins = iter(derivation.origins(made))

    def with_origin(tensor: Tensor) -> Tensor:
        origin = next(origins)
        if (held := prologue.find(origin.key)) is None:
            held = prologue.share(origin.key, place(tensor))
        alias = held.detach()  # another graph may number the weights otherwise
        vars(alias).update(origin=origin, held=held)
        return alias

    return map_leaves(with_origin, made, Tensor)  # type: ignore[no-any-return]


def without_weights(artifact: Artifact) -> Artifact | None:
    """Return the artifact with a prologue in place of its constants, or None if one of them has no origin."""
    steps: list[Step] = []
    positions: dict[_Derivation, int] = {}
    bindings: list[Binding] = []

    def operand_for(origin: _Origin) -> Weight | Result | Tensor:
        what = origin.what
        return Result(positions[what.derivation], what.item) if isinstance(what, _Derived) else what

    def add_steps(origin: _Origin) -> None:
        pending = _unplaced([origin], positions)  # a stack, since a folded recurrence can be deep
        while pending:
            if earlier := _unplaced(pending[-1].operands, positions):
                pending += earlier
            elif (last := pending.pop()) not in positions:
                positions[last] = len(steps)
                steps.append(Step(last.source, tuple(map(operand_for, last.operands)), last.is_packed))

    def stripped(part: Artifact, path: tuple[str, ...]) -> Artifact:
        literals = {}
        for name, tensor in part.constants.items():
            if (origin := _origin_of(tensor)) is None:
                raise LookupError(name)
            add_steps(origin)
            if isinstance(made := operand_for(origin), Tensor):
                literals[name] = made
            else:
                bindings.append(Binding(path, name, made))
        parts = {name: stripped(each, (*path, name)) for name, each in part.parts.items()}
        return replace(part, constants=literals, parts=parts)

    try:
        return replace(stripped(artifact, ()), prologue=Prologue(tuple(steps), tuple(bindings)))
    except LookupError:
        return None


def _unplaced(origins: Iterable[_Origin], positions: dict[_Derivation, int]) -> list[_Derivation]:
    derived = (each.what for each in origins if isinstance(each.what, _Derived))
    return [each.derivation for each in derived if each.derivation not in positions]
