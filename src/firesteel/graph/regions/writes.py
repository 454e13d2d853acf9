"""A body that writes its operands gives their new values instead. Those are then stored where eager would write."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.graph.bodies import sweep
from firesteel.graph.functionalize.aliasing import Alias, ViewStep, may_overlap
from firesteel.graph.functionalize.trace import Trace
from firesteel.graph.nodes import UnsupportedError
from firesteel.graph.regions.tracing import TracedBody
from firesteel.runtime.artifact import Run
from firesteel.runtime.ops.derived_bodies import on_views
from firesteel.support.fx_nodes import value_of
from firesteel.support.trees import leaves
from firesteel.torch_api.autograd import view_base
from firesteel.torch_api.symbolic import free_symbols

aten = torch.ops.aten
# These name the same elements whatever the strides.
_BY_POSITION = (aten.select.int, aten.slice.Tensor, aten.t.default, aten.transpose.int, aten.permute.default)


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


def store(outer: Trace, traced: TracedBody, at: int, target: Tensor, new: Tensor, count: Any = None) -> None:
    """Write the new value of an operand. Of the caller's own memory, store only the parts that the body writes."""
    has_history = new.requires_grad and (at in traced.gaining or not target.requires_grad)
    is_callers = outer.aliases[target].storage.holds_callers_values
    parts = _written_parts(outer, traced, at, count) if is_callers and not has_history else [[]]
    with torch.set_grad_enabled(has_history):
        whole = target if traced.inputs[at].counts_a_write else target.data
        for steps in parts:
            part, value = (functools.reduce(lambda x, step: step.op(x, *step.args), steps, x) for x in (whole, new))
            part.copy_(value)


def _written_parts(outer: Trace, traced: TracedBody, at: int, count: Any) -> list[list[ViewStep]]:
    """Return views that cover what the body writes in all iterations."""
    root = traced.inputs[at].alias
    index = traced.index and value_of(traced.index)
    parts: dict[str, list[ViewStep]] = {}
    for alias in (each for each in traced.trace.aliases.written if each.root is root):
        steps = []
        for view in [each for each in alias.lineage() if each.step][::-1]:
            assert view.step and view.parent
            op, args = view.step
            if op in _BY_POSITION and free_symbols(list(leaves(args))) <= outer.builder.symbols.keys():
                steps.append(view.step)
                continue
            if op is aten.select.int and (
                found := sweep(outer.builder, args[1], index, count, view.parent.geometry.shape[args[0]])
            ):
                steps.append(ViewStep(aten.slice.Tensor, (args[0], found.start, found.stop, found.step)))
            break
        parts[str(steps)] = steps
    return [[]] if "[]" in parts else list(parts.values())
