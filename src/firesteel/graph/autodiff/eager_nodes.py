"""Writes the Python that builds eager's own autograd functions for one region."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.autodiff.backward import Region
from firesteel.graph.autodiff.derivation import Derivation
from firesteel.graph.functionalize.autograd_calls import Edge, Origin, Place
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.autograd import eager_graph
from firesteel.runtime.autograd.saved_values import Derived
from firesteel.support.generated import LazyRun
from firesteel.support.source import SourceWriter

aten = torch.ops.aten
Locate = Callable[[Node, Place | None], str]  # spells a node that is given, for a place or as an operand of other nodes


def needed_to_rebuild(region: Region, derivation: Derivation) -> list[Node]:
    places = [place for origin in region.origins.values() for place in origin.places]
    layouts = {layout for place in places for layout in (place.layout, place.whole) if layout}
    wanted = [place.value for place in places if place.value is not None]
    torch.fx.node.map_arg([[each.args, each.kwargs] for each in region.origins.values()], wanted.append)
    sizes = {size for layout in layouts for size in (*layout.sizes, *layout.strides, layout.offset)}
    return derivation.needed([*wanted, *sorted((size for size in sizes if isinstance(size, Node)), key=str)])


class Rebuilder:
    """The code takes an `EagerGraph`, the scalars and the saved tensors, and gives the region's results."""

    def __init__(self, region: Region, derivation: Derivation, locate: Locate) -> None:
        self._region, self._derivation, self._locate = region, derivation, locate
        self._writer = SourceWriter(self._special)
        self._names: dict[Any, str] = {}  # of nodes, operators and layouts
        self._new_place, self._new_layout = (
            self._writer.format(eager_graph.Place),
            self._writer.format(eager_graph.layout_of),
        )
        self._lines: list[str] = []
        self._edges = {edge: f"graph.upstream[{at}]" for at, edge in enumerate(region.upstream)}

    def artifact(self, nodes: list[Node], constants: Mapping[str, Tensor]) -> Artifact:
        for node in nodes:
            self._define(node, constants)
        for origin in reversed(self._region.origins.values()):
            self._call(origin)
        ends = [self._edges[Edge(self._region.function, slot)] for slot in self._region.tangents]
        body = "".join(f"    {line}\n" for line in (*self._lines, f"return [{', '.join(ends)}]"))
        source = f"{self._writer.header()}\ndef run(graph, scalars, saved):\n{body}"
        outer = SourceWriter()
        text = f"run = {outer.format(LazyRun)}({source!r}, globals())\n"
        return Artifact(outer.header() + text, self._writer.constants, live=self._writer.live)

    def _assign(self, text: str) -> str:
        self._lines.append(f"v{len(self._lines)} = {text}")
        return f"v{len(self._lines) - 1}"

    def _define(self, node: Node, constants: Mapping[str, Tensor]) -> None:
        if node in self._derivation.given:
            self._names[node] = self._locate(node, None)
        elif node.op == "get_attr":
            self._names[node] = self._writer.format(constants[node.target])
        else:
            args, kwargs, _ = self._derivation.step(node)
            self._names[node] = self._assign(self._writer.call(Derived, (node.target, args, kwargs)))

    def _call(self, origin: Origin) -> None:
        op, result = origin.op, origin.result
        if op is aten.cudnn_batch_norm.default:  # the recorder has put the plain one in its place
            op, result = aten.native_batch_norm.default, result[:3]
        method = "last_call" if origin is self._region.origins[self._region.function] else "call"
        if op not in self._names:
            self._names[op] = self._writer.format(op)
        arguments = self._writer.arguments((origin.args, origin.kwargs, result))
        name = self._assign(f"graph.{method}({self._names[op]}, {arguments})")
        self._edges.update((place.edge, f"{name}[{at}]") for at, place in enumerate(origin.results) if place.edge)

    def _special(self, value: Any) -> str | None:
        if isinstance(value, Node):
            return self._names[self._derivation.heir(value)]
        return self._place(value) if isinstance(value, Place) else None

    def _place(self, place: Place) -> str:
        value = "None"
        if place.value is not None:
            node = self._derivation.heir(place.value)
            value = self._locate(node, place) if node in self._derivation.given else self._names[node]
        source = self._edges.get(place.edge) if place.edge else None  # the edge of a result has no name yet
        parts = f"{self._layout(place.layout)}, {value}, {source}, {self._layout(place.whole)}"
        return f"{self._new_place}({parts})"

    def _layout(self, layout: eager_graph.Layout | None) -> str:
        if layout is None:
            return "None"
        if layout not in self._names:
            self._names[layout] = self._assign(f"{self._new_layout}({self._writer.arguments(layout)})")
        return self._names[layout]
