"""Operators whose arguments are graphs, which take and give flat tuples.

A *region* is a node that runs a *body*: a closed graph, which several nodes may share. These functions are the
references that define them. docs/internals/graph.md says what a body may do in a captured graph and in an ATen graph.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.artifact import Artifact, Run


def call(body: Run, operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(body(*operands))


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
    return (*carried, *map(torch.stack, zip(*(rows[::-1] if reverse else rows))))


def cond(predicate: Any, if_true: Run, if_false: Run, operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple((if_true if predicate else if_false)(*operands))


def while_loop(condition: Run, body: Run, carried: Sequence[Any], extra: Sequence[Any]) -> tuple[Any, ...]:
    first = carried
    while condition(*carried, *extra)[0]:
        carried = body(*carried, *extra)
    return tuple(tensor.clone() for tensor in first) if carried is first else tuple(carried)


REGIONS = (call, loop, cond, while_loop)


@dataclass(eq=False, repr=False)
class Branch:
    """A compiled graph, as an argument in another."""

    artifact: Artifact

    @functools.cached_property
    def _run(self) -> Run:
        return self.artifact.load()

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self._run(*inputs)

    def __repr__(self) -> str:
        return "<branch>"


class Rerun(torch.autograd.Function):
    """Differentiates a branch or a loop by running the path that the data chose again, under eager autograd."""

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = iter(ctx.saved_tensors)
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():  # through an alias, the gradient stops short of an operand's own hooks and history
            inputs = [next(tensors)[...] if scalar is None else scalar for scalar in ctx.scalars]
            outputs = ctx.again(*inputs)
        given = [(out, each) for out, each in zip(outputs, gradients) if each is not None and out.requires_grad]
        if not given:
            return (None,) * len(inputs)
        results, given_gradients = zip(*given)
        targets = list(itertools.compress(inputs, ctx.needs_input_grad))
        found = iter(torch.autograd.grad(results, targets, given_gradients, None, create_graph, allow_unused=True))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
