"""Runs a graph under the `torch.func` transforms that are active around a compiled function.

The innermost transform is taken off the inputs, and becomes part of the function: `vmap(graph)`, its `jvp`, or the
graph and later its `vjp`. When none is left, that function is compiled like any other. One eager run of each teaches
what fakes would not: which results are batched, or have tangents or gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from firesteel.runtime.artifact import Run
from firesteel.torch_api import functorch
from firesteel.torch_api.functorch import Layer

Made = TypeVar("Made")
Results = tuple[Any, ...]


class Transformable:
    """A pure function from tensors and numbers to new tensors. `compile` has the user's options.

    Unless it is `separable`, one result is computed from another, whose gradient a single node would hide.
    """

    def __init__(self, function: Run, name: str, compile: Callable[..., Any], separable: bool = True) -> None:
        self.function = function
        self.name = name
        self.compile = compile
        self.separable = separable
        self._made: dict[Hashable, Any] = {}

    def __call__(self, *inputs: Any) -> Results:
        inputs = functorch.without_dead_wrappers(inputs)
        if (layer := functorch.innermost_layer()) is None:
            return tuple(self.once((), lambda: self.compile(self.function, name=self.name))(*inputs))
        rule = _RULES.get(layer.kind)
        return rule(self, layer, inputs) if rule else self.function(*inputs)

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        made: Made = self._made[key] if key in self._made else self._made.setdefault(key, make())
        return made

    def derived(self, transform: str, function: Run) -> Transformable:
        return Transformable(function, f"{transform} of {self.name}", self.compile)


def _replaced(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    result = list(values)
    for at, each in zip(positions, new):
        result[at] = each
    return result


def _where(flags: Sequence[object]) -> tuple[int, ...]:
    return tuple(at for at, flag in enumerate(flags) if flag)


def _batch(graph: Transformable, layer: Layer, inputs: Results) -> Results:
    values, dims = zip(*map(layer.unbatch, inputs)) if inputs else ((), ())

    def batched() -> tuple[Transformable, tuple[int | None, ...]]:
        out_dims = layer.batch_dims_of(graph.function, values, dims)
        return graph.derived("vmap", torch.vmap(graph.function, dims, out_dims)), out_dims

    with layer.left():
        if all(dim is None for dim in dims):
            return graph(*values)
        lower, out_dims = graph.once(("vmap", dims), batched)
        results = lower(*values)
    return tuple(map(layer.batch, results, out_dims))


def _push_forward(graph: Transformable, layer: Layer, inputs: Results) -> Results:
    pairs = [forward_ad.unpack_dual(each) if layer.wraps(each) else (each, None) for each in inputs]
    moved = _where([tangent is not None for _, tangent in pairs])
    function, count = graph.function, len(inputs)

    def pushed() -> tuple[Transformable, tuple[int, ...]]:
        moving = _where([forward_ad.unpack_dual(each).tangent is not None for each in function(*inputs)])

        def jvp(*operands: Any) -> Results:
            def at_points(*points: Tensor) -> tuple[Results, Results]:
                results = function(*_replaced(operands[:count], moved, points))
                return tuple(results[at] for at in moving), results

            points = tuple(operands[at] for at in moved)
            _, tangents, *results = torch.func.jvp(at_points, points, operands[count:], has_aux=True)
            return (*tangents, *results[0])

        return (graph.derived("jvp", jvp) if moving else graph), moving

    lower, moving = graph.once(("jvp", moved), pushed)
    tangents = [pairs[at][1] for at in moved] if moving else []
    operands = list(map(layer.unwrap, [*(primal for primal, _ in pairs), *tangents]))
    with layer.left():
        found = lower(*operands)
    found = tuple(map(layer.wrap, found))
    results = found[len(moving) :]
    return tuple(_replaced(results, moving, list(map(forward_ad.make_dual, [results[at] for at in moving], found))))


def _differentiate(graph: Transformable, layer: Layer, inputs: Results) -> Results:
    tracked = _where([layer.wraps(each) and each.requires_grad for each in inputs] if torch.is_grad_enabled() else [])
    if tracked and not graph.separable:
        return graph.function(*inputs)
    probe = lambda: _where([not each.requires_grad for each in graph.function(*inputs)])
    constant = graph.once(("grad", tracked), probe) if tracked else ()
    operands = list(map(layer.unwrap, inputs))
    with layer.left():
        results = graph(*operands)
    results = tuple(map(layer.wrap, results))
    if not tracked:
        return results
    # Eager may save less, so the user must stay free to write the inputs, and the weights among them.
    kept = layer.lift([each.clone() if isinstance(each, Tensor) else each for each in inputs])
    with functorch.at_one_level():
        return tuple(_Pullback.apply((graph, results, tracked, constant), *kept))


class _Pullback(functorch.SingleLevelFunction):
    """One node in the autograd graph of one `grad` or `vjp`. Its backward pass computes the graph again."""

    @staticmethod
    def forward(ctx: Any, payload: tuple[Any, ...], *inputs: Any) -> Results:
        ctx.graph, results, ctx.tracked, ctx.constant = payload
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(results[at] for at in ctx.constant))
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
        ctx.numbers = [None if isinstance(each, Tensor) else each for each in inputs]
        return results  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Results:
        inputs = [number if tensor is None else tensor for tensor, number in zip(ctx.saved_tensors, ctx.numbers)]
        fed = _where([each is not None and at not in ctx.constant for at, each in enumerate(gradients)])
        cotangents = [gradients[at] for at in fed]
        found, reached = (), ()
        if fed:
            make = lambda: _pulled_back(ctx.graph, inputs, ctx.tracked, fed, cotangents)
            lower, reached = ctx.graph.once(("vjp", ctx.tracked, fed), make)
            found = lower(*inputs, *cotangents) if reached else ()
        return None, *_replaced([None] * len(inputs), reached, found)


def _pulled_back(
    graph: Transformable, inputs: Sequence[Any], tracked: Sequence[int], fed: Sequence[int], cotangents: Sequence[Any]
) -> tuple[Transformable, Any]:
    """Return the function from the inputs and the cotangents of the `fed` results to gradients, and who gets those."""
    function, count = graph.function, len(inputs)
    reached: list[int] = []

    def probe(*points: Tensor) -> Tensor:
        results = function(*_replaced(inputs, tracked, points))
        found = torch.autograd.grad([results[at] for at in fed], points, cotangents, allow_unused=True)
        reached.extend(at for at, each in zip(tracked, found) if each is not None)
        return points[0]

    def vjp(*operands: Any) -> Results:
        def at_points(*points: Tensor) -> Results:
            results = function(*_replaced(operands[:count], reached, points))
            return tuple(results[at] for at in fed)

        return tuple(torch.func.vjp(at_points, *(operands[at] for at in reached))[1](operands[count:]))

    torch.func.vjp(probe, *(inputs[at] for at in tracked))
    return graph.derived("vjp", vjp), reached


_RULES = {"Vmap": _batch, "Jvp": _push_forward, "Grad": _differentiate}
