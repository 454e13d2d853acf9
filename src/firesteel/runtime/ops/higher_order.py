"""Regions: operators that run a *body*, a closed graph that takes and gives a flat tuple. Nodes may share one.

These functions are the references that define them. docs/internals/graph.md says what a body may do in a captured
graph and in an ATen graph. Like any operator, a region is seen by the tracer, and only infers its results on fakes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from firesteel.runtime.artifact import Run
from firesteel.support.trees import leaves
from firesteel.torch_api.autograd import is_batched
from firesteel.torch_api.dispatch_modes import are_tensors_fake, innermost_with

Region: TypeAlias = Callable[..., tuple[Any, ...]]


def _region(on_fakes: Region | None = None) -> Callable[[Region], Region]:
    def define(reference: Region) -> Region:
        @functools.wraps(reference)
        def region(*args: Any) -> tuple[Any, ...]:
            if (tracer := innermost_with("record_region")) is not None:
                return tuple(tracer.record_region(region, args))
            return on_fakes(*args) if on_fakes and are_tensors_fake() else reference(*args)

        return region

    return define


def reference_of(region: Region) -> Region:
    """Return the plain Python of a region, under which a tracer sees each operator of each iteration."""
    return region.__wrapped__  # type: ignore[attr-defined]


def row_at(stack: Tensor, index: Any) -> Tensor:
    """Select with a loop's index. A body that has no other use for that can be traced with no symbol for it."""
    return index.row_of(stack) if hasattr(index, "row_of") else stack.select(0, index)


# On fakes a body runs only as often as it takes to learn the results' types


def _iterations(body: Run, carried: Sequence[Tensor], invariants: Sequence[Any]) -> tuple[Tensor, ...]:
    """A gradient may take an iteration to get from each carried value to the next."""
    width = len(carried)
    needs_gradients = torch.is_grad_enabled() and any(
        each.requires_grad for each in leaves((carried, invariants), Tensor)
    )
    for _ in range(1 + width * needs_gradients):
        results = body(*carried, *invariants)
        carried = [each.clone() for each in results[:width]]
    return *carried, *results[width:]


def _loop_on_fakes(
    body: Run, count: int, carried: Sequence[Tensor], invariants: Sequence[Any], reverse: bool = False
) -> tuple[Tensor, ...]:
    results = _iterations(functools.partial(body, 0), carried, invariants)
    stacks = (row.expand(count, *row.shape) for row in results[len(carried) :])
    return *results[: len(carried)], *(each.clone(memory_format=torch.contiguous_format) for each in stacks)


def _cond_on_fakes(predicate: Any, if_true: Run, if_false: Run, operands: Sequence[Any]) -> tuple[Tensor, ...]:
    if isinstance(predicate, Tensor) and is_batched(predicate):
        return reference_of(cond)(predicate, if_true, if_false, operands)

    def either(one: Tensor, other: Tensor) -> Tensor:
        both = one + other if one.requires_grad or other.requires_grad else one.clone()
        return both if str(one.stride()) == str(other.stride()) else both.contiguous()

    return tuple(map(either, if_true(*operands), if_false(*operands)))


def _while_on_fakes(test: Run, body: Run, carried: Sequence[Tensor], invariants: Sequence[Any]) -> tuple[Tensor, ...]:
    test(*carried, *invariants)
    return _iterations(body, carried, invariants)


@_region()
def call(body: Run, operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(body(*operands))


@_region(_loop_on_fakes)
def loop(
    body: Run, count: int, carried: Sequence[Tensor], invariants: Sequence[Any], reverse: bool = False
) -> tuple[Tensor, ...]:
    """Run `body(index, *carried, *invariants) -> (*carried, *rows)`. Return the last carried values, and the stacks.

    Row `index` of a stack comes from the iteration with that index, whichever way the loop runs. Only a loop that
    stacks nothing may have a count of 0.
    """
    if count <= 0:
        return tuple(tensor.clone() for tensor in carried)
    width = len(carried)
    rows = []
    for index in reversed(range(count)) if reverse else range(count):
        results = body(index, *carried, *invariants)
        carried = results[:width]
        rows.append(results[width:])
    return *carried, *(torch.stack(each).contiguous() for each in zip(*(rows[::-1] if reverse else rows)))


@_region(_cond_on_fakes)
def cond(predicate: Any, if_true: Run, if_false: Run, operands: Sequence[Any]) -> tuple[Tensor, ...]:
    if isinstance(predicate, Tensor) and is_batched(predicate):  # as in eager, both branches then run
        chosen = predicate.reshape(()).bool()
        return tuple(one.where(chosen, other) for one, other in zip(if_true(*operands), if_false(*operands)))
    return tuple((if_true if predicate else if_false)(*operands))


@_region(_while_on_fakes)
def while_loop(test: Run, body: Run, carried: Sequence[Tensor], invariants: Sequence[Any]) -> tuple[Tensor, ...]:
    first = carried
    while test(*carried, *invariants)[0]:
        carried = body(*carried, *invariants)
    return tuple(tensor.clone() for tensor in first) if carried is first else tuple(carried)


REGIONS = (call, loop, cond, while_loop)
