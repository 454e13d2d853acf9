"""Finds that an earlier variant of a segment has compiled the graph that is about to be compiled.

Two graphs are one if they make the same calls on inputs of the same metadata, under the same modes, and with the same
facts known of their symbols.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from firesteel.capture.interpreter.values import is_plain
from firesteel.capture.tensors.recording.graph_inputs import GraphInputs
from firesteel.options import Options
from firesteel.runtime.artifact import CompiledGraph
from firesteel.runtime.cache.references import digest
from firesteel.runtime.segment import Action, GraphKey, Segment
from firesteel.support.fx_nodes import captured_value
from firesteel.torch_api.symbolic import SYMBOLIC, expression, numbered_symbol, original_expression


class Sharing(NamedTuple):
    key: GraphKey | None = None
    captured: fx.GraphModule | None = None  # if the code is another variant's


class _OpaqueError(Exception):
    """The graph holds an object that may have changed since another graph held it."""


class GraphIdentity:
    """Describes one captured graph. `settings` are all that the trace has read of the thread's and process's modes."""

    def __init__(self, inputs: GraphInputs, module: fx.GraphModule, options: Options, settings: object) -> None:
        self._inputs, self._module = inputs, module
        self._names: dict[Any, Any] = {}  # a symbol's own name tells when the trace met it
        self._held: list[object] = []
        self._bodies: dict[fx.GraphModule, str] = {}
        self._assumed = len(inputs.fakes.assumptions())
        self._digest = None
        # A user's back end or pass is promised each graph, and frozen weights are part of the code.
        if not (callable(options.backend) or options.passes or options.freeze or options.dtype):
            try:
                self._digest = digest(self._graph(module), self._facts(), settings, options.backend)
            except _OpaqueError:
                pass

    def borrow(self, variants: Sequence[Segment]) -> tuple[CompiledGraph, Sharing] | None:
        """Return the code of a variant that has this graph, and assume what was assumed in compiling it."""
        symbols = {name: symbol for symbol, name in self._names.items()}
        for lender in sorted(variants, key=lambda each: each.shares_graph):
            key, graph = lender.graph_key, lender.graph
            if key is None or graph is None or key.digest != self._digest:
                continue
            if lender.exit and lender.exit.action is Action.EAGER:  # it has been withdrawn
                continue
            if all(self._inputs.fakes.holds(each.xreplace(symbols)) for each in key.relations):
                if (namespace := lender.namespace)["graph"] is not graph.run:  # its checks are pending, or have failed
                    graph = dataclasses.replace(graph, run=lambda *given: namespace["graph"](*given), artifact=None)
                return graph, Sharing(key, self._module)
        return None

    def once_compiled(self) -> Sharing:
        added = self._inputs.fakes.assumptions()[self._assumed :]
        if self._digest is None or not all(each.free_symbols <= self._names.keys() for each in added):
            return Sharing()
        return Sharing(GraphKey(self._digest, tuple(each.xreplace(self._names) for each in added), tuple(self._held)))

    def _graph(self, module: fx.GraphModule) -> str:
        if module not in self._bodies:
            positions = {node: at for at, node in enumerate(module.graph.nodes)}
            self._bodies[module] = digest([self._node(module, node, positions) for node in positions], module.meta)
        return self._bodies[module]

    def _node(self, module: fx.GraphModule, node: fx.Node, positions: dict[fx.Node, int]) -> object:
        notes = {name: each for name, each in node.meta.items() if name not in ("example_value", "stack")}
        if node.op == "placeholder":
            return self._example(captured_value(node)), notes
        target = getattr(module, str(node.target)) if node.op == "get_attr" else node.target
        return node.op, self._argument((target, node.args, node.kwargs), positions), notes

    def _example(self, example: Any) -> object:
        if isinstance(example, torch.Tensor):
            geometry = [self._example(each) for each in (*example.shape, *example.stride())]
            flags = example.requires_grad, example.is_leaf, example.is_conj(), example.is_neg()
            return example.dtype, example.device, geometry, flags
        if not isinstance(example, SYMBOLIC):
            return example if is_plain(type(example)) else type(example)
        forms = original_expression(example), expression(example)
        for symbol in sorted(forms[0].free_symbols | forms[1].free_symbols, key=self._order):
            self._names.setdefault(symbol, numbered_symbol(symbol, len(self._names)))
        return type(example), [str(each.xreplace(self._names)) for each in forms]

    def _order(self, symbol: Any) -> int:
        known = list(self._inputs.symbols)
        return known.index(symbol) if symbol in known else len(known)

    def _argument(self, argument: Any, positions: dict[fx.Node, int]) -> object:
        if isinstance(argument, fx.Node):
            return [positions[argument]]
        if isinstance(argument, fx.GraphModule):
            return "graph", self._graph(argument)
        if isinstance(argument, (tuple, list)):
            return isinstance(argument, list), *[self._argument(each, positions) for each in argument]
        if isinstance(argument, dict):
            return {name: self._argument(each, positions) for name, each in argument.items()}
        if isinstance(argument, slice):
            return "slice", self._argument((argument.start, argument.stop, argument.step), positions)
        if is_plain(type(argument)) and argument == argument:  # NaNs differ in bits that their text does not show
            return repr(type(argument)), repr(argument)
        if not callable(argument) or isinstance(argument, torch.nn.Module):
            raise _OpaqueError
        self._held.append(argument)
        return "object", id(argument)

    def _facts(self) -> object:
        fakes, names = self._inputs.fakes, self._names
        if not names:
            return ()
        relations = map(fakes.env.replace, [*fakes.assumptions(), *self._inputs.single_row.assumptions()])
        known = {str(each.xreplace(names)) for each in relations if each.free_symbols <= names.keys()}
        return sorted(known - {"True"}), [fakes.bounds(symbol) for symbol in names]
