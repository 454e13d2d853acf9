"""Turns the regions of a recorded backward pass into graphs, and into the statements that hand them to autograd."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.backward import Backward, Edge, Region
from firesteel.graph.boundary import Boundary, Code, gains_history
from firesteel.graph.extract import ancestors, extract
from firesteel.graph.geometry import dense_order
from firesteel.graph.layouts import save_channels_last
from firesteel.graph.nodes import UnsupportedError, is_tensor, value_of, viewed
from firesteel.graph.partition import choose_saved
from firesteel.runtime.autograd import Stretch, junction, link, present_history
from firesteel.runtime.autograd_custom import CustomBackward
from firesteel.runtime.autograd_replay import Replay
from firesteel.runtime.transaction import Stream
from firesteel.torch_api.autograd import view_base

aten = torch.ops.aten


@dataclass
class _Link:
    """One region's statement, all but what it saves."""

    region: Region
    statement: int  # its position in Boundary.with_history
    results: list[str]
    blanks: list[Any]
    upstream: list[Edge]  # the region's own, and then those further up that only a replay sends gradients to
    upstream_names: list[str]
    custom: str = ""
    saved: list[str] = field(default_factory=list)


class Training:
    def __init__(self, boundary: Boundary, backward: Backward) -> None:
        self.boundary, self.backward, self.trace = boundary, backward, boundary.trace
        self._points = self._replay_points()
        self._carriers: dict[Edge, str] = {edge: f"x{at}" for edge, at in backward.inputs.items()}
        for edge, at in backward.inputs.items():
            if at in boundary.rewritten:
                self._carriers[edge] = f"old{at}"
                boundary.with_history.append(f"old{at} = {boundary.spell.call(present_history, [Code(f'x{at}')])}")
        self._beyond: dict[Any, list[Edge]] = {}  # for a region's function, the nearest edges that a replay knows
        self._links = [self._plan(region) for region in reversed(backward.regions)]
        self._saved_names: dict[Node, str] = {}

    def gradients(self) -> list[Node]:
        return [node for each in self._links for node in each.region.gradients if node is not None]

    # Before the passes: everything that the fake tensors know

    def _replay_points(self) -> dict[Edge, int]:
        inputs, outputs = self.trace.inputs, self.trace.outputs
        points = dict(self.backward.inputs)
        places = [(len(inputs) + at, each.value) for at, each in enumerate(inputs) if gains_history(each)]
        tensors = [(at, each) for at, each in enumerate(outputs) if isinstance(each, Tensor) and each.grad_fn]
        places += [(2 * len(inputs) + at, each) for at, each in tensors]
        places += [(2 * len(inputs) + len(outputs) + at, view_base(each)) for at, each in tensors]
        for point, tensor in places:
            if Edge.of(tensor) in self.backward.held or Edge.of(tensor) in self.backward.views:
                points.setdefault(Edge.of(tensor), point)
        return points

    def _plan(self, region: Region) -> _Link:
        boundary, edges = self.boundary, [Edge(region.function, slot) for slot in region.tangents]
        known = [[edge] if edge in self._points else self._beyond[edge.function] for edge in region.upstream]
        beyond = self._beyond[region.function] = list(dict.fromkeys(edge for each in known for edge in each))
        upstream = list(region.upstream)
        if any(edge in self._points for edge in edges):
            own = set(upstream)
            upstream += [edge for edge in beyond if edge not in own]
        names = [self._carriers.get(edge) or boundary.name(self.backward.views[edge]) for edge in upstream]
        blanks = [self._result(edge, value_of(region.tangents[edge.slot])) for edge in edges]
        planned = _Link(
            region, len(boundary.with_history), [self._carriers[edge] for edge in edges], blanks, upstream, names
        )
        boundary.with_history.append("")
        for edge in edges:
            alias = self.trace.memory[self.backward.held[edge]] if edge in self.backward.held else None
            if alias is not None and alias.parent is None and (at := alias.storage.input) is not None:
                boundary.with_history.append(f"x{at}.copy_({self._carriers[edge]})")
                self._carriers[edge] = f"x{at}"
        if region.custom is not None:
            planned.custom = boundary.spell.call(CustomBackward, region.custom._replace(fed=tuple(region.tangents)))
            planned.saved = [self._custom_saved(each) for each in region.custom_saved]
        return planned

    def _result(self, edge: Edge, gradient: Tensor) -> Code:
        """Name the tensor that carries an edge, and give the expression for it before it has a history."""
        tensor = self.backward.held.get(edge)
        if tensor is None:
            self._carriers[edge] = f"j{len(self._carriers)}"
            return Code(self.boundary.spell.call(junction, (list(gradient.shape), gradient.dtype, gradient.device)))
        alias = self.trace.memory[tensor]
        if alias.parent is not None:
            if alias.storage.input is not None and alias.storage.writes:
                raise UnsupportedError("a written input shares its memory with a tensor of another history")
            self._carriers[edge] = self.boundary.set_apart(tensor)
            return Code(f"{self.boundary.view(tensor)}.detach()")
        if alias.storage.input is None:
            self._carriers[edge] = self.boundary.name(tensor)
        else:
            self._carriers[edge] = self.boundary.final_value(tensor)
        return Code(self._carriers[edge])

    def _custom_saved(self, tensor: Tensor) -> str:
        alias = self.trace.memory[tensor]
        if alias.storage.input is not None and alias.storage.writes:
            raise UnsupportedError("a custom function saves an input that the graph writes")
        return f"{self.boundary.view(tensor)}.detach()"

    # After the passes

    def split(self, gradients: list[Node], streams: tuple[Stream, ...]) -> Iterator[tuple[str, fx.GraphModule]]:
        """Give the backward graphs by name, and add what they save to the forward results."""
        boundary, inputs = self.boundary, self.trace.inputs
        kept = set().union(*(region.saved for region in self.backward.regions))
        free = {each.node: f"x{at}" for at, each in enumerate(inputs) if self._is_free(at, kept)}
        for at, storage in boundary.storage_of_result.items():
            if storage in kept and storage.input is None and not boundary.results[at].meta.get("recompute"):
                free.setdefault(boundary.results[at], f"r{at}.detach()")
        exposed = {*(each.node for each in inputs), *(viewed(node) for node in boundary.results)}
        self._saved_names = free
        saved = save_channels_last(self.trace.builder, choose_saved(gradients, free, exposed), {*free, *exposed})
        remaining = iter(gradients)
        for number, planned in enumerate(self._links):
            nodes = [None if node is None else next(remaining) for node in planned.region.gradients]
            if (module := self._finish(planned, f"backward_{number}", nodes, saved)) is not None:
                yield f"backward_{number}", module
        given = tuple(Code(f"x{at}") for at in range(len(inputs)))
        replay = boundary.spell.call(Replay, (Code("captured"), given, tuple(boundary.written), streams))
        boundary.before.append(f"replay = {replay}")

    def _is_free(self, position: int, kept: set[Any]) -> bool:
        """Whether an input can be saved as it is: eager relies on it too, so the user leaves it alone."""
        given = self.trace.inputs[position]
        if given.alias is None:
            return True
        recomputed_from = any(user.meta.get("recompute") for user in given.node.users)
        return not given.alias.storage.writes and (given.alias.storage in kept or recomputed_from)

    def _finish(self, planned: _Link, name: str, gradients: list[Node | None], saved: set[Node]) -> Any:
        boundary, region, spell = self.boundary, planned.region, self.boundary.spell
        tangents, module, scalars = list(region.tangents.values()), None, []
        edges = [Edge(region.function, slot) for slot in region.tangents]
        if region.custom is not None:
            backward, orders, reads = Code(planned.custom), None, len(planned.saved)
            routes: list[int | None] = [len(tangents) + at for at in range(len(region.upstream))]
        else:
            computed = list(dict.fromkeys(node for node in gradients if node is not None and node not in tangents))
            scalars, tensors, body = self._needs(computed, tangents, saved)
            if computed:
                module = extract(self.trace.builder, [*scalars, *tensors, *tangents], body, computed, {})
                recorded = dict(zip(gradients, region.gradients))  # as they were before the passes, for verification
                module.meta["recorded"] = tangents, [recorded[node] for node in computed]
            position = {node: at for at, node in enumerate(tangents + computed)}
            routes = [None if node is None else position[node] for node in gradients]
            backward, reads = Code(name if computed else "None"), len(tensors)
            orders = tuple(_order(value_of(tangent)) for tangent in tangents)
            checked = [each.node for each in self.trace.inputs if each.alias and each.alias.storage in region.saved]
            tensors += [node for node in checked if node in self._saved_names and node not in tensors]
            planned.saved = [self._saved_name(node) for node in tensors]
        routes += [None] * (len(planned.upstream) - len(routes))
        points = [tuple(map(self._points.get, each)) for each in (edges, planned.upstream)]
        stretch = spell.call(Stretch, (backward, reads, orders, tuple(routes), *points))
        if region.custom is None:
            boundary.preamble.append(f"{name}_stretch = {stretch}")
            stretch = f"{name}_stretch"
        replay = Code("replay") if any(point is not None for point in points[0]) else None
        names = (map(self._saved_name, scalars), planned.saved, planned.upstream_names)
        call = spell.call(
            link, (Code(stretch), tuple(planned.blanks), *(tuple(map(Code, each)) for each in names), replay)
        )
        boundary.with_history[planned.statement] = f"{spell(tuple(map(Code, planned.results)))} = {call}"
        return module

    def _needs(self, outputs: list[Node], tangents: list[Node], saved: set[Node]) -> tuple[list[Node], ...]:
        """The saved scalars and tensors that a backward graph reads, and its nodes in the order to run them."""
        graph = self.trace.builder.graph
        # Sizes appear in the shapes of nodes without being their operands.
        sizes = [node for node in graph.nodes if "symbol" in node.meta and not node.meta.get("backward")]
        sizes = [node for node in sizes if isinstance(value_of(node), torch.SymInt)]
        given = {*saved, *sizes, *tangents}
        own = {node for node in ancestors(outputs, given) if node.meta.get("backward")}
        body = ancestors([*(node for node in graph.nodes if node in own), *outputs], given)
        read = dict.fromkeys([*sizes, *(operand for node in body for operand in node.all_input_nodes), *outputs])
        inputs = [node for node in read if node in given and node not in tangents]
        return [node for node in inputs if not is_tensor(node)], [node for node in inputs if is_tensor(node)], body

    def _saved_name(self, node: Node) -> str:
        if node not in self._saved_names:
            self._saved_names[node] = self.boundary.result(node)
        return self._saved_names[node]


def _order(gradient: Tensor) -> tuple[int, ...] | None:
    order = dense_order(gradient)
    return None if order is None or order == sorted(order) else tuple(order)
