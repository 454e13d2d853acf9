"""Runs a body once, on fakes of its own and under a tracer of its own."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.bodies import closed, has_own_sizes
from firesteel.graph.builder import plain_modes
from firesteel.graph.functionalize.autograd_calls import GradFn, next_edges
from firesteel.graph.functionalize.trace import Trace, TracedInput
from firesteel.graph.nodes import UnsupportedError
from firesteel.runtime.artifact import Run
from firesteel.support.fx_nodes import Body, is_backward, tensor_of, value_of
from firesteel.torch_api import autograd
from firesteel.torch_api.autograd import Modes, saved_names


@contextmanager
def building(trace: Trace) -> Iterator[None]:
    """Step out from under a trace's tracer, in order to add nodes by hand."""
    with trace.builder.fakes.unobserved(), trace.builder.fakes.active(), plain_modes():
        yield


class StaticIndex:
    """Stands for the index in a body that only takes rows with it, since a symbol would take seconds of imports.

    The first row is traced, and then its node and that of its gradient get the index in the place of 0.
    """

    def __init__(self, trace: Trace, node: Node) -> None:
        self._trace, self._node = trace, node

    def row_of(self, stack: Tensor) -> Tensor:
        self._put_into(row := stack.select(0, 0))
        if row.grad_fn is not None:
            row.grad_fn.register_hook(lambda found, _: self._put_into(found[0]))
        return row

    def _put_into(self, result: Tensor | None) -> None:
        if result is not None:
            node = self._trace.tracer.read(result)
            node.update_arg(len(node.args) - 1, self._node)


class TracedBody:
    """A body's effect on operands like the `examples`, of which those at the positions `active` require gradients.

    A symbolic size reaches the body as it is, so the body takes each size symbol that is defined where it stands.
    """

    def __init__(
        self, outer: Trace, body: Run, examples: Sequence[Any], active: Collection[int], index: Any = None
    ) -> None:
        fakes, stack = outer.builder.fakes, outer.builder.provenance.get("stack", ())
        self.trace = trace = Trace(fakes, Modes.current(), outer.record_region, outer)
        self.builder = builder = trace.builder
        builder.provenance = {"stack": stack}
        trace.timeline.append((0, stack))
        with fakes.unobserved(), fakes.active():
            self.index = None if index is None else builder.placeholder("index", index)
            defined = [node for node in outer.builder.symbols.values() if not is_backward(node)]
            self._sizes = [size for size in map(value_of, defined) if isinstance(size, torch.SymInt)]
            symbols = [builder.placeholder("size", size) for size in self._sizes]
            builder.check(outer.owed)
            self.inputs = {
                at: self._input(example, at in active)
                for at, example in enumerate(examples)
                if isinstance(example, (Tensor, torch.SymFloat, torch.SymBool, torch.Generator))
            }
            given = [self.inputs[at].value if at in self.inputs else each for at, each in enumerate(examples)]
            if self.index is not None:
                given.insert(0, StaticIndex(trace, self.index) if type(index) is int else index)
            with trace.tracer:
                self.outputs: list[Tensor] = list(body(*given))
                if not all(isinstance(each, Tensor) for each in self.outputs):
                    raise UnsupportedError("a body gives something other than tensors")
                self._roots = [each.grad_fn for each in self.outputs]  # to ask a view may take that view again
                self.differentiable = {at for at, each in enumerate(self._roots) if each is not None}
                self.gaining = {at for at, each in self.inputs.items() if each.gains_history}
            if builder.check(fakes.new_checks()):
                raise UnsupportedError("a body assumes something of a size that it cannot compute")
            with plain_modes():
                self.results: list[Node] = trace.tracer.read(self.outputs)
        if any(has_own_sizes(outer.builder, tensor_of(each)) for each in self.results):
            raise UnsupportedError("a body gives a tensor whose size may differ each time")
        if any(hasattr(function, "custom") for function in self.functions(self.differentiable)):
            raise UnsupportedError("a body calls a custom autograd function")
        self.written = [at for at, each in self.inputs.items() if each.is_written]
        self.placeholders = [*filter(None, [self.index]), *(each.node for each in self.inputs.values()), *symbols]
        self.cuts: dict[Any, Any] = {}  # its `CutBody` for each flow of gradients, which the nodes that run it share

    def _input(self, example: Any, requires_grad: bool) -> TracedInput:
        trace, position = self.trace, len(self.trace.inputs)
        if not isinstance(example, Tensor):
            trace.inputs.append(TracedInput(example, self.builder.placeholder("number", example)))
            return trace.inputs[-1]
        with torch.inference_mode(False), torch.enable_grad():
            node = self.builder.placeholder("operand", self.builder.fakes.like(example))
            tensor = trace.aliases.fresh(node, position)
            alias = trace.aliases[tensor]
            alias.storage.is_overwritten = True  # a write to a part gives a new whole, which the region returns
            if requires_grad:
                tensor = autograd.with_history(tensor.requires_grad_())
                trace.aliases[tensor] = alias
        trace.inputs.append(TracedInput(tensor, node, alias, requires_grad, tensor.grad_fn, autograd.version(tensor)))
        return trace.inputs[-1]

    def operands(self, outer: Trace, given: Sequence[Any]) -> list[Any]:
        """Return the operands of a node that runs this body: one for each placeholder but the index."""

        def operand(at: int, node: Node) -> Any:
            read = outer.tracer.read(given[at])
            return outer.builder.fit(read, tensor_of(node)) if isinstance(given[at], Tensor) else read

        return [
            *map(outer.builder.scalar, [*(operand(at, each.node) for at, each in self.inputs.items()), *self._sizes])
        ]

    def close(self, name: str, layouts: Iterable[Tensor]) -> Body:
        """Give the results these strides, and return the ATen graph."""
        self.results = [self.builder.fit(node, like) for node, like in zip(self.results, layouts, strict=True)]
        self.body = closed(self.builder, name, self.placeholders, self.results)
        return self.body

    # Autograd's graph of the run

    @property
    def makes_history(self) -> bool:
        return not self._histories.keys() >= self.functions(self.differentiable)

    @functools.cached_property
    def _histories(self) -> dict[GradFn, int]:
        return {each.history: at for at, each in self.inputs.items() if each.history is not None}

    def functions(self, results: Iterable[int]) -> set[GradFn]:
        """Return the autograd functions behind some results, down to those of the inputs."""
        found: set[GradFn] = set()
        pending = [self._roots[at] for at in results if self._roots[at] is not None]
        while pending:
            if (function := pending.pop()) not in found:
                found.add(function)
                pending += [] if function in self._histories else [edge.function for edge in next_edges(function)]
        return found

    def sources(self, results: Iterable[int]) -> set[int]:
        """Return the positions of the inputs that get gradients from some results."""
        return {self._histories[each] for each in self.functions(results) if each in self._histories}

    def with_carried_sources(self, results: Iterable[int], width: int) -> set[int]:
        """Add to some results the carried values, of which there are `width`, that their gradients go through."""
        found = set(results)
        while more := {at for at in self.sources(found) if at < width} - found:
            found |= more
        return found

    def strands(self, width: int = 0) -> list[set[int]]:
        """Group the differentiable results so that, in eager, a pass from one group frees nothing of another's."""
        groups: list[set[Any]] = []
        for at in sorted(self.differentiable):
            results = self.with_carried_sources([at], width)
            group = results | {each for each in self.functions(results) if saved_names(each.__class__)}
            groups = [*filter(group.isdisjoint, groups), group.union(*(each for each in groups if each & group))]
        return [{each for each in group if type(each) is int} for group in groups]
