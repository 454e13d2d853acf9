"""Bodies that are made of another body: its form without writes, and its gradient by recomputation.

Each is bound to another body and to its settings. They are traced as any body is. They lie in the
runtime since a recipe may name them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.artifact import Run
from firesteel.runtime.ops.functional import Views
from firesteel.runtime.ops.higher_order import loop
from firesteel.torch_api.autograd import Autocast, Modes, gradients_of
from firesteel.torch_api.tracing import check


def bind(function: Run, *settings: Any) -> Run:
    return functools.partial(function, *settings)


def _cut(items: Sequence[Any], *lengths: int) -> Iterator[list[Any]]:
    """Yield a piece of each length, and then the rest."""
    rest = iter(items)
    yield from (list(itertools.islice(rest, length)) for length in lengths)
    yield list(rest)


# Writes


def on_states(body: Run, leading: int, width: int, written: Sequence[int], *arguments: Any) -> tuple[Any, ...]:
    """Take and give the values of the `written` operands, after the `leading` arguments and `width` results."""
    first, states, operands = _cut(arguments, leading, len(written))
    for at, state in zip(written, states):
        operands[at] = state.new_empty_strided(state.shape, operands[at].stride()).copy_(state)
    results = body(*first, *operands)
    return *results[:width], *(operands[at] for at in written), *results[width:]


def on_views(body: Run, count: int, views: Mapping[int, tuple[int, Views]], *arguments: Any) -> tuple[Any, ...]:
    """Take some of the body's `count` arguments as views of the tensors that follow those, so that they still alias."""
    operands, bases = _cut(arguments, count)
    for at, (base, steps) in views.items():
        operands[at] = functools.reduce(lambda tensor, step: step[0](tensor, *step[1]), steps, bases[base])
    return body(*operands)


# Gradients


def differentiable_in(body: Run, kept: Sequence[int], *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(each if at in kept else each.detach() for at, each in enumerate(body(*arguments)))


def as_in_forward(autocast: Autocast) -> AbstractContextManager[None]:
    return Modes.current()._replace(grad=True, autocast=autocast, autocast_cache=False).installed()


def recomputed_gradients(
    function: Run, autocast: Autocast, inputs: Sequence[Any], wanted: Sequence[int], given: Mapping[int, Tensor]
) -> Sequence[Tensor | None]:
    """Run a function again, and return the gradients of its `wanted` inputs from those that its results are `given`."""
    inputs = list(inputs)
    keeps_history = torch.is_grad_enabled()
    with as_in_forward(autocast):
        for at in wanted:  # through an alias, the gradient stops short of an input's own hooks and history
            is_kept = keeps_history and inputs[at].requires_grad
            inputs[at] = inputs[at][...] if is_kept else inputs[at].detach().requires_grad_()
        results = function(*inputs)
    roots = [(results[at], gradient) for at, gradient in given.items() if results[at].requires_grad]
    return gradients_of(roots, [inputs[at] for at in wanted], retain=keeps_history)


def pullback(
    body: Run, autocast: Autocast, wanted: Sequence[int], given: Sequence[int], *arguments: Any
) -> tuple[Tensor, ...]:
    """Take the gradients of the `given` results and then the body's inputs. Give those of the `wanted` inputs."""
    arriving, inputs = _cut(arguments, len(given))
    found = recomputed_gradients(body, autocast, inputs, wanted, dict(zip(given, arriving)))
    return tuple(torch.zeros_like(inputs[at]) if each is None else each for at, each in zip(wanted, found))


def stacking_states(body: Run, width: int, index: int, *operands: Any) -> tuple[Tensor, ...]:
    """Stack the carried values that each iteration starts from."""
    return *body(index, *operands)[:width], *operands[:width]


def step_back(
    body: Run, autocast: Autocast, width: int, wanted: Sequence[int], given: Sequence[int], index: int, *arguments: Any
) -> tuple[Tensor, ...]:
    """One iteration of a reversed loop. It carries the gradients of carried values, and the sums of the others."""
    moving = sum(at < width for at in given)
    lengths = moving, len(wanted) - moving, len(given) - moving + width
    arriving, sums, stacks, invariants = _cut(arguments, *lengths)
    rows = [stack.select(0, index) for stack in stacks]
    found = pullback(functools.partial(body, index), autocast, wanted, given, *arriving, *rows, *invariants)
    return *found[:moving], *map(torch.add, sums, found[moving:])


# A loop whose count is data. The first operand holds it


def counting(body: Run, turns: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return turns + 1, *body(*operands)


def without_first(body: Run, _: object, *operands: Any) -> tuple[Tensor, ...]:
    return body(*operands)


def repeated(body: Run, width: int, reverse: bool, turns: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    count = turns.item()
    check(count >= 1)
    return loop(body, count, operands[:width], operands[width:], reverse)


def skipped(width: int, turns: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return operands[:width]


# These hand a loop's index to the other body.
KEEPING_THE_INDEX = (on_states, on_views, differentiable_in, stacking_states, step_back)
