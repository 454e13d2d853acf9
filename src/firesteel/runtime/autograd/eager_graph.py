"""Eager's own autograd functions for one stretch of a backward pass, made on demand from what compiled code saved.

They serve what compiled gradients cannot: `create_graph=True`, batched gradients, and a pass that leaves a branch for
later. Each operator is called under autograd on blanks, which have a layout and no memory. So no kernel runs, nothing
is drawn, and autograd makes the very function that it makes in eager. What that saves is filled in when it is read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, saved_tensors_hooks

from firesteel.runtime.autograd.saved_values import Saved, Value, substitute, values_in
from firesteel.torch_api import autograd
from firesteel.torch_api.dispatch_modes import Intercepting

aten = torch.ops.aten


class Layout(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype
    device: torch.device


def layout_of(*parts: Any) -> Layout:
    return Layout(*values_in(parts))


class Blank(Tensor):
    """Stands for a tensor of the forward pass."""

    __torch_function__ = autograd.no_torch_function
    shaped: Layout
    value: Value | Tensor | None  # None where no derivative reads it
    answer: tuple[Any, Callable[[], Any]] | None  # the call that is being made on it, and what gives its result

    @staticmethod
    def __new__(cls: type[Blank], layout: Layout, value: Value | Tensor | None = None) -> Blank:
        blank: Blank = autograd.without_memory(cls, *layout)
        blank.shaped, blank.value, blank.answer = layout, value, None
        return blank

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, args, kwargs)  # one that a custom operator kept on its context is read later


def _dispatch(op: Any, args: Any, kwargs: Any) -> Any:
    blanks: list[Blank] = [each for each in args[:1] if type(each) is Blank]
    if not blanks:
        substitute((args, kwargs), Blank, blanks.append)
    if blanks and (answer := blanks[0].answer) is not None and answer[0] is op:
        return answer[1]()
    if blanks and op in (aten.clone.default, aten.detach.default):  # as autograd does with what it saves
        return Blank(blanks[0].shaped, blanks[0].value)
    args, kwargs = substitute((args, kwargs or {}), Blank, lambda blank: _unpack(_pack(blank)))
    return op(*args, **kwargs)  # the `setup_context` of a custom operator computes something


def _pack(tensor: Tensor) -> tuple[Layout | None, Any]:
    return (tensor.shaped, tensor.value) if isinstance(tensor, Blank) else (None, Saved(tensor.detach()))


def _unpack(packed: tuple[Any, Any]) -> Any:
    layout, value = packed
    if value is None:
        return torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device=layout.device)
    return values_in(value)


def _unpack_in_pass(freed_in: set[int], packed: tuple[Any, Any]) -> Any:
    if not autograd.graph_is_retained():
        freed_in.add(autograd.backward_pass_number())
    return _unpack(packed)


class _Entry(torch.autograd.Function):
    """Where a tensor from upstream enters. Gradients stop here for now, and those of a later pass go through."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, history: Tensor) -> Blank:
        ctx.set_materialize_grads(False)
        return Blank(layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, gradient


class _Detour(torch.autograd.Function):
    """Sends what a later pass brings to the last function to the results that the user holds, whose hooks must see it.

    Autograd has no way to give a function's own result another history. So a hook takes those gradients from the
    function, and this one, which lies just upstream, hands them over.
    """

    @staticmethod
    def forward(ctx: Any, taken: list[tuple[Tensor | None, ...]], operand: Blank, *held: Tensor) -> Blank:
        ctx.set_materialize_grads(False)
        ctx.taken, ctx.slots = taken, [each.output_nr for each in held]
        return Blank(operand.shaped)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, gradient, *(ctx.taken.pop() if ctx.taken else [None] * len(ctx.slots))


class _Upstream:
    def __init__(self, history: Tensor | None) -> None:
        self._history = history
        self.blank: Any = None

    def enter(self, layout: Layout) -> Any:
        if self.blank is None:
            history = self._history
            if history is None or not history.requires_grad:
                history = Blank(layout).requires_grad_()
            self.blank = _Entry.apply(layout, history)
        return self.blank


@dataclass
class Place:
    """One tensor that a call takes or gives."""

    layout: Layout
    value: Value | Tensor | None
    source: Blank | _Upstream | None  # whose history it has
    whole: Layout | None  # of all that gets a new history, if the call writes it


class EagerGraph:
    """`rebuild` is the stretch's generated code, which makes its calls through the methods here.

    There is one of the `histories` for each tensor upstream. `held` has the results that the user holds and that the
    last function saves, by their position among the stretch's results. A pass that frees what one of the functions
    saved adds its number to `freed_in`.
    """

    def __init__(
        self,
        rebuild: Callable[..., Any],
        scalars: Sequence[Any],
        saved: Sequence[Value],
        histories: Sequence[Tensor | None],
        held: Mapping[int, Tensor],
        freed_in: set[int],
    ) -> None:
        self.upstream, self._held = [_Upstream(each) for each in histories], held
        self._taken: list[tuple[Tensor | None, ...]] = []
        unpack = functools.partial(_unpack_in_pass, freed_in)
        # With no mode, torch would import its distributed tensors to ask whether a blank is one.
        with autograd.only_autograd(), Intercepting(_dispatch), saved_tensors_hooks(_pack, unpack):
            results = rebuild(self, scalars, saved)
            self._diverted = [GradientEdge(results[at].grad_fn, results[at].output_nr) for at in held]
            self._results = [_copy(each, each.shaped) for each in results]
        # Only the functions hold values from here on, so each is freed when eager would free it.
        self._entries = [None if each.blank is None else GradientEdge(each.blank.grad_fn, 0) for each in self.upstream]
        del self.upstream, self._held

    def gradients(self, given: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
        """Run as a part of the backward pass that is under way."""
        roots = [(result, each) for result, each in zip(self._results, given) if each is not None]
        targets = {at: entry for at, entry in enumerate(self._entries) if entry is not None and wanted[at]}
        found = dict(zip(targets, autograd.run_nested(roots, list(targets.values())))) if targets else {}
        if self._diverted:
            slots = [edge.output_nr for edge in self._diverted]
            self._diverted[0].node.register_prehook(functools.partial(_take, self._taken, slots))
            self._diverted = []
        return [found.get(at) for at in range(len(wanted))]

    # For the generated code

    def call(self, op: Any, args: Any, kwargs: Any, result: Any, held: Sequence[Tensor] = ()) -> list[Blank]:
        """Gives the blanks that have the history of the call's results."""
        operands: list[Blank] = []
        whole: list[Blank] = []

        def operand(place: Place) -> Blank:
            nonlocal held
            layout, source = place.whole or place.layout, place.source
            blank = Blank(layout) if source is None else source if isinstance(source, Blank) else source.enter(layout)
            if held and source is not None:
                blank, held = _Detour.apply(self._taken, blank, *held), ()
            if place.whole is not None:
                whole.append(blank := _copy(blank, layout))
                if place.whole != place.layout:
                    blank = _answered(aten.as_strided.default, [blank, *place.layout[:3]], place.layout)
            if place.value is not None:
                blank.value = place.value
            operands.append(blank)
            return blank

        args, kwargs = substitute(values_in((args, kwargs)), Place, operand)
        results: list[Blank] = []

        def fresh(place: Place) -> Blank:
            results.append(Blank(place.layout, place.value))
            return results[-1]

        def answer() -> Any:
            return _overwrite(operands[0], result) if whole else substitute(result, Place, fresh)

        operands[0].answer = op, answer
        op(*args, **kwargs)
        operands[0].answer = None
        return whole or results

    def last_call(self, op: Any, args: Any, kwargs: Any, result: Any) -> list[Blank]:
        return self.call(op, args, kwargs, result, list(self._held.values()))


def _take(taken: list[Any], slots: list[int], gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    taken[:] = [tuple(gradients[slot] for slot in slots)]
    return tuple(None if slot in slots else each for slot, each in enumerate(gradients))


def _overwrite(target: Blank, result: Place) -> Blank:
    if target.shaped != result.layout:  # as by `t_`
        autograd.restride(target, *result.layout[:3])
    target.shaped, target.value = result.layout, result.value
    return target


def _answered(op: Any, args: list[Any], layout: Layout) -> Blank:
    args[0].answer = op, lambda: Blank(layout)
    result: Blank = op(*args)
    args[0].answer = None
    return result


def _copy(blank: Blank, layout: Layout) -> Blank:
    return _answered(aten.clone.default, [blank], layout)
