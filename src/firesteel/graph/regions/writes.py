"""A body that writes its operands gives their new values instead. Those are then stored where eager would write."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from firesteel.graph.bodies import sweep
from firesteel.graph.functionalize.aliasing import Alias, ViewStep, may_overlap
from firesteel.graph.functionalize.trace import Trace
from firesteel.graph.geometry import equal
from firesteel.graph.nodes import UnsupportedError
from firesteel.graph.regions.tracing import TracedBody, building
from firesteel.runtime.artifact import Run
from firesteel.runtime.ops.derived_bodies import on_views
from firesteel.runtime.ops.functional import snapshot
from firesteel.support.fx_nodes import value_of
from firesteel.torch_api.autograd import view_base
from firesteel.torch_api.symbolic import free_symbols, statically_known_true

aten = torch.ops.aten
# These name the same elements whatever the strides.
_ALONG_AN_AXIS = (aten.select.int, aten.slice.Tensor)
_REORDERING = (aten.t.default, aten.transpose.int, aten.permute.default)

Parts: TypeAlias = list[list[ViewStep]]
_WHOLE: Parts = [[]]


def _steps(alias: Alias) -> list[ViewStep]:
    return [each.step for each in alias.lineage() if each.step][::-1]


def sharing(outer: Trace, traced: TracedBody, operands: Sequence[Any]) -> list[int]:
    """Return the positions of all operands in any memory that the body writes through one, and may read by another."""
    aliases = {at: outer.aliases[each] for at, each in enumerate(operands) if isinstance(each, Tensor)}
    pairs = [(aliases[at], other) for at in traced.written for position, other in aliases.items() if position != at]
    storages = {one.storage for one, other in pairs if may_overlap(one, other)}
    return [at for at, alias in aliases.items() if alias.storage in storages]


def gives_written_memory(traced: TracedBody) -> bool:
    """In eager, a later write would show in such a result."""
    return any(traced.trace.aliases[each].storage.is_written_input for each in traced.outputs)


def through_bases(outer: Trace, body: Run, operands: Sequence[Any], shared: Iterable[int]) -> tuple[Run, list[Any]]:
    """Have a loop's body take the `shared` operands as views of their bases. Return it, and its new operands."""
    bases: dict[Alias, Tensor] = {}
    views = {}
    for at in shared:
        alias, base = outer.aliases[operands[at]], view_base(operands[at])
        if base.requires_grad or outer.aliases[base] is not alias.root or free_symbols(_steps(alias)):
            raise UnsupportedError("a loop writes memory that it also has under another name")
        bases.setdefault(alias.root, base)
        views[at + 1] = list(bases).index(alias.root), [(step.op, step.args) for step in _steps(alias)]
    rest = [None if at + 1 in views else each for at, each in enumerate(operands)]
    return functools.partial(on_views, body, len(operands) + 1, views), [*rest, *bases.values()]


class WrittenOperand:
    """An operand that a body writes, in one run or in a loop of `count`. The region works on the copy `initial`.

    The caller's other elements may be another thread's. So the new value is stored through views of just the elements
    that the body writes, or, where no views have just those, to the elements that have changed.
    """

    def __init__(self, outer: Trace, traced: TracedBody, at: int, target: Tensor, count: Any = 1) -> None:
        self._outer, self._traced, self._at, self._target = outer, traced, at, target
        self._storage = outer.aliases[target].storage
        self._parts = _written_parts(outer, traced, at, count)
        self._snapshot = None
        self.initial = target.clone()
        if self._parts is None and self._storage.holds_callers_values:
            with building(outer):
                like = outer.builder.fakes.like(self.initial)
                self._snapshot = outer.builder.add(snapshot, (outer.tracer.read(target),), {}, like)
                outer.aliases[self.initial].node = self._snapshot

    def store(self, new: Tensor) -> None:
        outer, target = self._outer, self._target
        self._storage.has_selective_writes |= self._parts != _WHOLE
        if self._snapshot is not None:
            outer.aliases.revisions[outer.tracer.read(new)] = self._snapshot
        parts = self._parts if self._parts is not None and self._storage.holds_callers_values else _WHOLE
        with torch.set_grad_enabled(
            new.requires_grad and (self._at in self._traced.gaining or not target.requires_grad)
        ):
            whole = target if self._traced.inputs[self._at].counts_a_write else target.data
            for steps in parts:
                part, value = (functools.reduce(lambda x, step: step.op(x, *step.args), steps, x) for x in (whole, new))
                part.copy_(value)
        outer.aliases.revisions.clear()


def writes_whole(outer: Trace, traced: TracedBody, at: int) -> bool:
    return _written_parts(outer, traced, at, 1) == _WHOLE


def _written_parts(outer: Trace, traced: TracedBody, at: int, count: Any) -> Parts | None:
    """Return views of exactly the elements that the body writes in all iterations, or None if there are none such."""
    root = traced.inputs[at].alias
    assert root
    if root.storage.has_selective_writes or not statically_known_true(count >= 1):
        return None
    parts = [_swept(outer, traced, each, count) for each in traced.trace.aliases.written if each.root is root]
    if [] in parts:
        return _WHOLE
    distinct = {str(each): each for each in parts if each is not None}
    return None if None in parts else list(distinct.values())


def _swept(outer: Trace, traced: TracedBody, target: Alias, count: Any) -> list[ViewStep] | None:
    """Return the view of what one write reaches. An axis that the index sweeps goes last, out of the others' way."""
    has_all_of_parent = lambda view: not view.parent or equal(view.geometry.numel(), view.parent.geometry.numel())
    steps, is_swept = [], False
    for view in reversed(list(itertools.dropwhile(has_all_of_parent, target.lineage()))[:-1]):
        assert view.step and view.parent
        (op, args), sizes = view.step, view.parent.geometry.shape
        if op in _ALONG_AN_AXIS and args:
            args = args[0] % len(sizes), *args[1:]
        if free_symbols(args) <= outer.builder.symbols.keys():
            if op not in _ALONG_AN_AXIS and (is_swept or op not in _REORDERING):
                return None
            steps.append(ViewStep(op, args))
            continue
        if op is not aten.select.int or is_swept or traced.index is None:
            return None
        if (found := sweep(outer.builder, args[1], value_of(traced.index), count, sizes[args[0]])) is None:
            return None
        order = [*range(args[0]), *range(args[0] + 1, len(sizes)), args[0]]
        steps += [ViewStep(aten.slice.Tensor, (args[0], *found[:3])), ViewStep(aten.permute.default, (order,))]
        is_swept = True
    return steps[:-1] if steps and steps[-1].op is aten.permute.default else steps
