"""`torch.cond` and `torch.while_loop` at run time. Their branches are graphs, which take and give flat tuples."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.artifact import Artifact, Run


def cond(predicate: Any, if_true: Run, if_false: Run, operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple((if_true if predicate else if_false)(*operands))


def while_loop(condition: Run, body: Run, carried: Sequence[Any], extra: Sequence[Any]) -> tuple[Any, ...]:
    first = carried
    while condition(*carried, *extra)[0]:
        carried = body(*carried, *extra)
    return tuple(tensor.clone() for tensor in first) if carried is first else tuple(carried)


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
    """The backward pass of a branch or a loop, which is known only once the data has chosen a path."""

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = iter(ctx.saved_tensors)
        inputs = [
            next(tensors).detach().requires_grad_(needed) if scalar is None else scalar
            for scalar, needed in zip(ctx.scalars, ctx.needs_input_grad)
        ]
        with torch.enable_grad():
            outputs = ctx.again(*inputs)
        given = [(out, each) for out, each in zip(outputs, gradients) if each is not None and out.requires_grad]
        if given:
            torch.autograd.backward(*zip(*given))
        return tuple(each.grad if isinstance(each, Tensor) else None for each in inputs)
