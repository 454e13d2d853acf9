"""The gradients of one cluster, as a function that is compiled on demand like any other.

That gives it guards, symbolic sizes, verification and the disk cache. Its own results have compiled clusters behind
them, so derivatives of every order are compiled. Plain Python runs it with eager's functions.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.autograd.eager_graph import EagerGraph, LazyValue, Recipe, SavedValue, force, resolver
from firesteel.torch_api.autograd import graph_is_retained

Gradients = Sequence[Tensor | None]
MOST_VARIANTS = 32  # for sizes and strides, and for which gradients arrive and are wanted


class Derivative:
    """`key` is equal for equal recipes. `compile` has the user's options, and is None if only eager may run it."""

    def __init__(self, recipe: Callable[[], Recipe], key: str, compile: Callable[..., Any] | None) -> None:
        self.recipe = functools.cache(recipe)
        self.key = key
        self.compile = compile
        self._compiled: dict[bool, Any] = {}  # by grad mode
        self._tap_types: tuple[Any, list[Any]] = None, []  # for the last scalars

    def compiled(self) -> Any:
        """Return the compiled function. Passes with and without `create_graph` take turns, so each kind has its own."""
        if (kind := torch.is_grad_enabled()) not in self._compiled:
            assert self.compile is not None
            twin = Derivative(self.recipe, self.key, None)  # which keeps the two out of a reference cycle
            name = f"{'differentiable ' * kind}derivative {self.key[:8]}"
            self._compiled[kind] = self.compile(twin, name=name, recompile_limit=MOST_VARIANTS)
        return self._compiled[kind]

    def tap_types(self, scalars: Sequence[Any]) -> list[Any]:
        """Return the sizes, dtype and device of each of the recipe's taps."""
        known, types = self._tap_types
        if known != scalars:
            recipe = self.recipe()
            layouts = force(resolver(recipe, scalars, defaultdict(LazyValue))(recipe.layouts))
            types = [(each.sizes, each.dtype, each.device) for each in (layouts[tap.layout] for tap in recipe.taps)]
            self._tap_types = scalars, types
        return types

    def __call__(
        self,
        scalars: Sequence[Any],
        saved: Sequence[Tensor | LazyValue],
        constants: Sequence[Tensor],
        histories: Sequence[Tensor | None],
        taps: Sequence[Tensor],
        given: Gradients,
        wanted: Sequence[bool],
        freed_in: set[int],
    ) -> Gradients:
        """Return the `wanted` gradients upstream, from those `given` for the results and then for the recipe's taps.

        In grad mode they get a history, which leads to `given`, to the `histories` of the tensors upstream, and to
        `taps`, which have the histories of the recipe's taps. `freed_in` is as for `EagerGraph`.
        """
        held = {tap.held: tensor for tap, tensor in zip(self.recipe().taps, taps) if tap.held is not None}
        later = freed_in if graph_is_retained() else set()  # the call itself has no effects
        return self.graph(scalars, saved, constants, histories, held, later).gradients(given, wanted)

    def graph(
        self,
        scalars: Sequence[Any],
        saved: Sequence[Tensor | LazyValue],
        constants: Sequence[Tensor],
        histories: Sequence[Tensor | None],
        held: Mapping[int, Tensor],
        freed_in: set[int],
    ) -> EagerGraph:
        values = [SavedValue(each) if isinstance(each, Tensor) else each for each in saved]
        return EagerGraph(self.recipe()._replace(constants=constants), scalars, values, histories, held, freed_in)


def derivative(function: Callable[..., Gradients], *operands: Any) -> Gradients:
    """The node for a call of a `Derivative`, in a captured graph."""
    return function(*operands, set())


def traced_derivative(
    function: Derivative,
    scalars: Sequence[Any],
    saved: Sequence[Tensor],
    constants: Sequence[Tensor],
    histories: Sequence[Tensor | None],
    taps: Sequence[Tensor],
    given: Gradients,
    wanted: Sequence[bool],
) -> tuple[Gradients, dict[tuple[Any, int], Tensor]]:
    """Run that node on fakes. The gradients' histories then end at the edges of shells: return what each stands for."""
    graph = function.graph(scalars, saved, constants, [None] * len(wanted), {}, set())
    ends = {graph.entries[at]: each for at, each in enumerate(histories) if each is not None and at in graph.entries}
    ends.update(zip(graph.taps, taps))
    edges = {(edge.node, edge.output_nr): each for edge, each in ends.items() if each.requires_grad}
    return graph.gradients(given, wanted), edges
