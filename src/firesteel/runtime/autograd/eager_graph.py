"""Eager's own autograd functions for one cluster of a backward pass, made on demand from what compiled code saved.

Each operator is called under autograd on shell tensors, which have a layout and no memory. So no kernel runs, nothing
is drawn, and autograd makes the very function that it makes in eager. What that saves is computed when read.

Higher derivatives are compiled by tracing these functions. They run as they are for what compiled code cannot serve,
such as batched gradients, and a pass that leaves a branch for later.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, saved_tensors_hooks

from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import autograd
from firesteel.torch_api.dispatch_modes import Intercepting
from firesteel.torch_api.operators import Operator

aten = torch.ops.aten
SECOND_TIME = (
    "Trying to backward through the graph a second time, after its saved tensors have been freed. "
    "Pass retain_graph=True to the earlier call of .backward() or autograd.grad()."
)


def junction(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Make a tensor that only marks a point of autograd's graph. Nobody reads its values."""
    return torch.empty_strided(sizes, [0] * len(sizes), dtype=dtype, device=device)


# The recipe, which the compiler makes


class Ref(NamedTuple):
    table: Literal["scalars", "saved", "constants", "derived"]
    position: int


class TensorLayout(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype
    device: torch.device


class ShellSpec(NamedTuple):
    """One tensor that a call takes or gives."""

    layout: int  # a position in `Recipe.layouts`
    value: Ref | None  # None where no derivative reads it
    history: tuple[int, int] | None  # (n, i) is result i of call n, counted from 1, and (0, i) is upstream
    whole: int | None  # the layout of all that gets a new history, if the call writes it


class Tap(NamedTuple):
    """An intermediate tensor that a function saves, so that a second derivative can reach it."""

    history: tuple[int, int | str]  # as for a shell. The view that call n writes is (n, "before") and (n, "after")
    layout: int
    held: int | None  # its position among the cluster's results, if the user holds it
    frees: bool  # a function between it and the tensors upstream saves something


class Recipe(NamedTuple):
    """A cluster's forward calls. A `Ref` may stand for any number or tensor in these."""

    derived: list[tuple[Callable[..., Any], Any, Any]]  # (op, args, kwargs) that compute what eager saves
    layouts: list[TensorLayout]
    calls: list[tuple[Operator, Any, Any, Any]]  # (op, args, kwargs, result), with a `ShellSpec` for each tensor
    results: list[tuple[int, int]]  # the histories of the cluster's results
    taps: list[Tap]
    private: Sequence[int]  # the positions of the saved tensors that the user cannot reach, and so cannot write
    constants: Sequence[Tensor]


# The tensors that eager would have saved, each computed from what compiled code saved when it is first read


class LazyValue:
    def get(self) -> Any:
        raise NotImplementedError


def force(tree: Any) -> Any:
    """Replace each lazy value in nested arguments by what it stands for."""
    return map_leaves(lambda value: value.get(), tree, LazyValue)


class SavedValue(LazyValue):
    """A tensor whose version is checked on each read, as autograd checks those that it saves."""

    def __init__(self, tensor: Tensor, expected: int | None = None) -> None:
        self._tensor = tensor
        self._version = autograd.version(tensor) if expected is None else expected

    def get(self) -> Tensor:
        if (current := autograd.version(self._tensor)) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{self._tensor.type()} {list(self._tensor.shape)}] is at version {current}; "
                f"expected version {self._version} instead."
            )
        return self._tensor.detach()


class FreedValue(LazyValue):
    def __init__(self, message: str) -> None:
        self._message = message

    def get(self) -> Tensor:
        raise RuntimeError(self._message)


class DerivedValue(LazyValue):
    """A call on other values. A view is regenerated for each reader, so that a write to its base is noticed."""

    def __init__(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._is_view = getattr(op, "is_view", False)
        op = torch.reshape if op is torch.ops.aten.view.default else op  # a kernel may have chosen other strides
        self._call: tuple[Any, ...] | None = op, args, kwargs  # None once the result is known
        self._result: Any = None

    def get(self) -> Any:
        with torch.no_grad(), autograd.autocast_disabled():
            stack = self._missing()
            while stack:  # a chain may be longer than Python's stack is deep
                if missing := stack[-1]._missing():
                    stack += missing
                else:
                    stack.pop()._compute()
            return self._compute()

    def _missing(self) -> list[DerivedValue]:
        pending = [each for each in leaves(self._call, DerivedValue) if each._call is not None]
        return [missing for each in pending for missing in (each._missing() if each._is_view else [each])]

    def _compute(self) -> Any:
        if self._call is None:
            return self._result
        op, args, kwargs = force(self._call)
        result = op(*args, **kwargs)
        if not self._is_view:
            self._result = result
            self._call = None
        return result


# Shell tensors


class ShellTensor(Tensor):
    """Stands for a tensor of the forward pass."""

    __torch_function__ = autograd.no_torch_function
    geometry: TensorLayout
    value: LazyValue | Tensor | None
    answer: tuple[Operator, Callable[[], Any]] | None  # the call that is being made on it, and what gives its result

    @staticmethod
    def __new__(cls: type[ShellTensor], layout: TensorLayout, value: LazyValue | Tensor | None = None) -> ShellTensor:
        shell = autograd.without_memory(cls, *layout)
        shell.geometry = layout
        shell.value = value
        shell.answer = None
        return shell

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs)  # one that a custom operator kept on its context is read later


def _dispatch(op: Operator, args: Any, kwargs: Any) -> Any:
    first = next(leaves((args, kwargs), ShellTensor), None)
    if first is not None and first.answer is not None and first.answer[0] is op:
        return first.answer[1]()
    if first is not None and op in (aten.clone.default, aten.detach.default):  # as autograd does with what it saves
        return ShellTensor(first.geometry, first.value)
    args, kwargs = map_leaves(lambda shell: _unpack(_pack(shell)), (args, kwargs or {}), ShellTensor)
    return op(*args, **kwargs)  # the `setup_context` of a custom operator computes something


def _call_answered(first: ShellTensor, op: Operator, args: Any, kwargs: Any, answer: Callable[[], Any]) -> Any:
    """Call an operator under autograd, with `answer` in the place of its kernel. `first` is its first tensor."""
    first.answer = op, answer
    result = op(*args, **kwargs)
    first.answer = None
    return result


def _clone(shell: ShellTensor, layout: TensorLayout) -> ShellTensor:
    return _call_answered(shell, aten.clone.default, [shell], {}, lambda: ShellTensor(layout))


def _edge_of(shell: ShellTensor) -> GradientEdge:
    return GradientEdge(shell.grad_fn, shell.output_nr)  # type: ignore[arg-type]


def _pack(tensor: Tensor) -> tuple[TensorLayout | None, Any]:
    return (tensor.geometry, tensor.value) if isinstance(tensor, ShellTensor) else (None, SavedValue(tensor.detach()))


def _unpack(packed: tuple[Any, Any]) -> Tensor:
    layout, value = packed
    if value is None:
        return torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device=layout.device)
    tensor = force(value)
    if layout is not None:
        bool(tuple(tensor.shape) == tuple(layout.sizes))  # in a trace, this tells that their symbols are equal
    return tensor


# The graph


class _Relay(torch.autograd.Function):
    """Makes a shell with the history of `source`. A tensor from upstream enters the cluster through one.

    With `held`, it sends what a later pass brings to the last function to the results that the user holds, whose hooks
    must see it. Autograd has no way to give a function's own result another history. So a hook puts those gradients in
    `taken`, and this function, which lies just upstream, hands them over.
    """

    @staticmethod
    def forward(ctx: Any, layout: TensorLayout, taken: list[Any], source: Tensor, *held: Tensor) -> ShellTensor:
        ctx.set_materialize_grads(False)
        ctx.taken = taken
        ctx.held_count = len(held)
        return ShellTensor(layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, gradient, *(ctx.taken.pop() if ctx.taken else [None] * ctx.held_count)


def _take(taken: list[Any], slots: list[int], gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    taken[:] = [tuple(gradients[slot] for slot in slots)]
    return tuple(None if slot in slots else each for slot, each in enumerate(gradients))


class EagerGraph:
    """A cluster's autograd functions. Only they hold values, so each is freed when eager would free it.

    There is one of the `histories` for each tensor upstream. `held` has the results that the user holds and that the
    last function saves, by their position among the cluster's results. A pass that frees what one of the functions
    saved adds its number to `freed_in`.
    """

    def __init__(
        self,
        recipe: Recipe,
        scalars: Sequence[Any],
        saved: Sequence[LazyValue],
        histories: Sequence[Tensor | None],
        held: Mapping[int, Tensor],
        freed_in: set[int],
    ) -> None:
        def unpack(packed: tuple[Any, Any]) -> Tensor:
            if not autograd.graph_is_retained():
                freed_in.add(autograd.backward_pass_number())
            return _unpack(packed)

        # With no mode, torch would import its distributed tensors to ask whether a shell is one.
        with autograd.only_autograd(), Intercepting(_dispatch), saved_tensors_hooks(_pack, unpack):
            replay = _RecipeReplay(recipe, scalars, saved, histories)
            for call in recipe.calls:
                replay.call(*call, held=list(held.values()) if call is recipe.calls[-1] else [])
            results = [replay.results[call - 1][at] for call, at in recipe.results]
            self.taps = [replay.edges[tap.history] for tap in recipe.taps]
            self._diverted = [_edge_of(results[at]) for at in held]
            self._results = [_clone(each, each.geometry) for each in results]
        self.entries = {at: _edge_of(shell) for at, shell in sorted(replay.entered.items())}
        self._taken = replay.taken

    def gradients(self, given: Sequence[Tensor | None], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
        """Run as a part of the pass that is under way. Gradients are `given` for the results, and then for any taps."""
        roots = [(root, each) for root, each in zip([*self._results, *self.taps], given) if each is not None]
        targets = {at: entry for at, entry in self.entries.items() if wanted[at]}
        found = dict(zip(targets, autograd.run_nested(roots, list(targets.values())))) if targets else {}
        if self._diverted:
            slots = [edge.output_nr for edge in self._diverted]
            self._diverted[0].node.register_prehook(functools.partial(_take, self._taken, slots))
            self._diverted = []
        return tuple(map(found.get, range(len(wanted))))


def resolver(recipe: Recipe, scalars: Sequence[Any], saved: Any) -> Callable[[Any], Any]:
    """Return a function that replaces each `Ref` in a tree by its value, which may be lazy."""
    derived: list[LazyValue] = []
    tables = {"scalars": scalars, "saved": saved, "constants": recipe.constants, "derived": derived}

    def resolve(tree: Any) -> Any:
        return map_leaves(lambda ref: tables[ref.table][ref.position], tree, Ref)

    for call in recipe.derived:
        derived.append(DerivedValue(*resolve(call)))
    return resolve


class _RecipeReplay:
    def __init__(
        self, recipe: Recipe, scalars: Sequence[Any], saved: Sequence[LazyValue], histories: Sequence[Tensor | None]
    ) -> None:
        self.results: list[list[ShellTensor]] = []  # for each call, the shells that have its results' histories
        self.edges: dict[tuple[int, int | str], GradientEdge] = {}  # for taps
        self.entered: dict[int, ShellTensor] = {}  # by position upstream
        self.taken: list[tuple[Tensor | None, ...]] = []
        self._histories = histories
        self._resolve = resolver(recipe, scalars, saved)
        self._layouts: list[TensorLayout] = force(self._resolve(recipe.layouts))

    def _with_history(self, history: tuple[int, int] | None, layout: TensorLayout) -> ShellTensor:
        if history is None:
            return ShellTensor(layout)
        call, at = history
        if call:
            return self.results[call - 1][at]
        if at not in self.entered:
            upstream = self._histories[at]
            if upstream is None or not upstream.requires_grad:
                upstream = ShellTensor(layout).requires_grad_()
            self.entered[at] = _Relay.apply(layout, [], upstream)
        return self.entered[at]

    def call(self, op: Operator, args: Any, kwargs: Any, result: Any, held: list[Tensor]) -> None:
        operands: list[ShellTensor] = []
        written: list[ShellTensor] = []
        fresh: list[ShellTensor] = []

        def argument(spec: ShellSpec | Ref) -> Any:
            if isinstance(spec, Ref):
                return force(self._resolve(spec))
            layout = self._layouts[spec.layout]
            whole = layout if spec.whole is None else self._layouts[spec.whole]
            shell = self._with_history(spec.history, whole)
            if held and spec.history is not None:
                shell = _Relay.apply(shell.geometry, self.taken, shell, *held)
                held.clear()
            if spec.whole is not None:
                written.append(shell := _clone(shell, whole))
                if whole != layout:
                    view = aten.as_strided.default
                    shell = _call_answered(shell, view, [shell, *layout[:3]], {}, lambda: ShellTensor(layout))
            if spec.value is not None:
                shell.value = self._resolve(spec.value)
            operands.append(shell)
            return shell

        def new_result(spec: ShellSpec) -> ShellTensor:
            fresh.append(ShellTensor(self._layouts[spec.layout], self._resolve(spec.value)))
            return fresh[-1]

        def overwrite() -> ShellTensor:
            target, layout = operands[0], self._layouts[result.layout]
            if target.geometry != layout:  # as by `t_`
                autograd.restride(target, *layout[:3])
            target.geometry = layout
            target.value = self._resolve(result.value)
            return target

        args, kwargs = map_leaves(argument, (args, kwargs), (ShellSpec, Ref))
        answer = overwrite if written else lambda: map_leaves(new_result, result, ShellSpec)
        number = len(self.results) + 1
        self.edges[number, "before"] = _edge_of(operands[0])
        _call_answered(operands[0], op, args, kwargs, answer)
        self.edges[number, "after"] = _edge_of(operands[0])
        self.edges.update(((number, at), _edge_of(each)) for at, each in enumerate(written or fresh))
        self.results.append(written or fresh)
