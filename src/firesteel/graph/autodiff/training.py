"""Turns the regions of a recorded backward pass into graphs, and into the statements that hand them to autograd."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.autodiff.backward import Backward, Region
from firesteel.graph.autodiff.derivation import Derivation, Step
from firesteel.graph.autodiff.eager_nodes import Rebuilder, needed_to_rebuild
from firesteel.graph.autodiff.partition import choose_saved
from firesteel.graph.autodiff.saved_layouts import save_channels_last
from firesteel.graph.autodiff.saving import Live, SavedList, live_tensors
from firesteel.graph.extract import ancestors, extract
from firesteel.graph.functionalize.autograd_calls import Edge
from firesteel.graph.functionalize.wrapper import Boundary, Code
from firesteel.graph.geometry import dense_order
from firesteel.graph.nodes import UnsupportedError, viewed
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.autograd.custom_function import CustomBackward
from firesteel.runtime.autograd.node import Fallback, Stretch, junction, link, present_history, watch
from firesteel.support.fx_nodes import is_tensor, value_of
from firesteel.support.trees import leaves
from firesteel.torch_api.autograd import version
from firesteel.torch_api.operators import name_of

aten = torch.ops.aten
_PIECEWISE_LINEAR = (aten.relu_.default, aten.leaky_relu_.default, aten.threshold_.default)


@dataclass
class _Link:
    """One region's statement, all but what it saves."""

    region: Region
    statement: int  # its position in Boundary.with_history
    results: list[str]
    upstream: list[str]


class Training:
    def __init__(self, boundary: Boundary, backward: Backward) -> None:
        self.boundary, self.backward, self.trace = boundary, backward, boundary.trace
        self.rebuilders: dict[str, Artifact] = {}  # parts of the call, beside the backward graphs
        self._carriers: dict[Edge, str] = {edge: f"x{at}" for edge, at in backward.inputs.items()}
        for edge, at in backward.inputs.items():
            if at in boundary.rewritten:
                self._carriers[edge] = f"old{at}"
                boundary.with_history.append(f"old{at} = {boundary.writer.call(present_history, [Code(f'x{at}')])}")
        self._custom_saved = {Edge.of(each): each for region in backward.regions for each in region.custom_saved}
        self._links = [self._plan(region) for region in reversed(backward.regions)]
        self._recorded = {node: Step.of(node) for node in self.trace.builder.graph.nodes}
        self._live: dict[Node, Live] = {}
        self._saved_names = {each.node: f"x{at}" for at, each in enumerate(self.trace.inputs) if each.alias is None}

    def gradients(self) -> list[Node]:
        return [node for each in self._links for node in each.region.gradients if node is not None]

    # Before the passes: everything that the fake tensors know

    def _plan(self, region: Region) -> _Link:
        boundary, edges = self.boundary, [Edge(region.function, slot) for slot in region.tangents]
        upstream = [self._carriers.get(edge) or boundary.name(self.backward.views[edge]) for edge in region.upstream]
        results = [self._result(edge, value_of(region.tangents[edge.slot])) for edge in edges]
        stretch = region.custom and self._custom_stretch(region, region.custom)
        planned = _Link(region, len(boundary.with_history), results, upstream)
        boundary.with_history.append("")
        if stretch:
            carriers = dict(zip([*region.upstream, *edges], [*upstream, *results]))
            self._link(planned, stretch, [], [self._saved_by_user(each, carriers) for each in region.custom_saved])
        for edge in edges:
            alias = self.trace.memory[self.backward.held[edge]] if edge in self.backward.held else None
            if alias is not None and alias.parent is None and (at := alias.storage.input) is not None:
                boundary.with_history.append(f"x{at}.copy_({self._carriers[edge]})")
                self._carriers[edge] = f"x{at}"
        return planned

    def _result(self, edge: Edge, gradient: Tensor) -> str:
        """Name the tensor that carries an edge. It has no history yet."""
        boundary, tensor = self.boundary, self.backward.held.get(edge)
        if tensor is None:
            name = self._carriers[edge] = f"j{len(self._carriers)}"
            blank = boundary.writer.call(junction, (list(gradient.shape), gradient.dtype, gradient.device))
            saved = self._custom_saved.get(edge)  # the user's backward reads its values, and may use its history
            boundary.with_history.append(f"{name} = {blank if saved is None else f'{boundary.view(saved)}.detach()'}")
        elif (alias := self.trace.memory[tensor]).parent is not None:
            if alias.storage.input is not None and alias.storage.writes:
                raise UnsupportedError("a written input shares its memory with a tensor of another history")
            name = self._carriers[edge] = boundary.set_apart(tensor)
            boundary.with_history.append(f"{name} = {boundary.view(tensor)}.detach()")
        else:
            name = self._carriers[edge] = (boundary.name if alias.storage.input is None else boundary.final_value)(
                tensor
            )
        return name

    def _custom_stretch(self, region: Region, custom: CustomBackward) -> str:
        boundary, named = self.boundary, len(self.boundary.after)
        for kept in (each for each in leaves(custom.attributes) if isinstance(each, Tensor)):
            boundary.root(kept)  # so that a view shares its memory with the outputs
        backward = Code(boundary.writer.call(CustomBackward, custom._replace(fed=tuple(region.tangents))))
        boundary.with_history += boundary.after[named:]  # the views on its context are needed by now
        del boundary.after[named:]
        routes = tuple(range(len(region.tangents), len(region.tangents) + len(region.upstream)))
        return boundary.writer.call(Stretch, (backward, routes, bool(region.custom_saved)))

    def _saved_by_user(self, tensor: Tensor, carriers: dict[Edge, str]) -> str:
        alias = self.trace.memory[tensor]
        if alias.storage.input is not None and alias.storage.writes:
            raise UnsupportedError("a custom function saves an input that the graph writes")
        given = next((f"x{at}" for at, each in enumerate(self.trace.inputs) if each.value is tensor), None)
        return given or carriers.get(Edge.of(tensor)) or f"{self.boundary.view(tensor)}.detach()"

    # After the passes

    def split(self, gradients: list[Node]) -> Iterator[tuple[str, fx.GraphModule]]:
        """Give the backward graphs by name, and add what they save to the forward results."""
        boundary, builder = self.boundary, self.trace.builder
        self._live = live_tensors(boundary, set().union(*(region.saved for region in self.backward.regions)))
        free = {*self._live, *self._saved_names}
        exposed = {*(each.node for each in self.trace.inputs), *(viewed(node) for node in boundary.results)}
        saved = save_channels_last(builder, choose_saved(builder, gradients, free, exposed), free | exposed)
        derivation = Derivation(builder, self._recorded, saved, free)
        remaining = iter(gradients)
        for number, planned in enumerate(self._links):
            nodes = [None if node is None else next(remaining) for node in planned.region.gradients]
            if not planned.region.custom and (module := self._link_compiled(planned, number, nodes, saved, derivation)):
                yield f"backward_{number}", module

    def _link_compiled(
        self, planned: _Link, number: int, gradients: list[Node | None], saved: set[Node], derivation: Derivation
    ) -> fx.GraphModule | None:
        region, writer, builder, module = planned.region, self.boundary.writer, self.trace.builder, None
        tangents = list(region.tangents.values())
        computed = list(dict.fromkeys(node for node in gradients if node is not None and node not in tangents))
        scalars, tensors, body = self._needs(computed, tangents, saved)
        if computed:
            module = extract(builder, [*scalars, *tensors, *tangents], body, computed, {})
            recorded = dict(zip(gradients, region.gradients))  # as they were before the passes, for verification
            live = {at: self._live[node].place for at, node in enumerate(tensors, len(scalars)) if node in self._live}
            module.meta["recorded"] = tangents, [recorded[node] for node in computed], live
        nodes = needed_to_rebuild(region, derivation)
        listed = SavedList(region, self._live, self._saved_name)
        listed.extend([*scalars, *tensors, *(node for node in nodes if node in derivation.given)])
        held = listed.finish({at: name for at, name in enumerate(planned.results) if self._is_held(region, at)})
        self.rebuilders[f"rebuild_{number}"] = Rebuilder(region, derivation, listed.locate).artifact(
            nodes, builder.constants
        )
        origins = region.origins.values()
        acts = any(each.is_foreign for each in origins)
        has_gaps = any(dense_order(value_of(node)) is None for node in region.gradients if node is not None)
        is_separable = name_of(region.origins[region.function].op).startswith("_foreach_")
        facts = region.branches(), acts, held, listed.twins, has_gaps, is_separable, region.behind_reentrant()
        fallback = writer.call(Fallback, (Code(f"rebuild_{number}"), *facts))
        position = {node: at for at, node in enumerate(tangents + computed)}
        routes = tuple(None if node is None else position[node] for node in gradients)
        saves = bool(listed.tensors or held) or any(each.saves for each in origins)
        orders = tuple(_order(value_of(tangent)) for tangent in tangents)
        backward, reads = Code(f"backward_{number}" if computed else "None"), (len(scalars), len(tensors))
        stretch = writer.call(Stretch, (backward, routes, saves, Code(fallback), reads, orders))
        self.boundary.preamble.append(f"stretch_{number} = {stretch}")
        self._link(planned, f"stretch_{number}", listed.scalars, listed.tensors)
        if watched := [Code(f"x{at}") for at in self._saved_once_written(region)]:
            self.boundary.after.append(writer.call(watch, (Code(planned.results[0]), *watched)))
        return module

    def _saved_once_written(self, region: Region) -> list[int]:
        """The inputs that autograd sees written, and that one of ATen's functions then saves."""
        inputs = self.trace.inputs
        origins = [each for each in region.origins.values() if not (each.is_foreign or each.is_checkpointed)]
        places = [place for each in origins for place in each.places if place.is_saved and not place.before]
        saved = {place.alias.storage.input for place in places}
        return [at for at in self.boundary.written if at in saved and version(inputs[at].value) != inputs[at].version]

    def _is_held(self, region: Region, position: int) -> bool:
        """Whether the user holds a result of the region that its last function saves."""
        edge, last = Edge(region.function, list(region.tangents)[position]), region.origins[region.function]
        places = [each for each in last.results if each.is_saved and each.edge == edge]
        if not places or edge not in self.backward.held:
            return False
        if places[0].alias.storage.input is not None and last.op not in _PIECEWISE_LINEAR:
            raise UnsupportedError("a second derivative could not reach an input that is written and then saved")
        return places[0].alias.storage.input is None

    def _link(self, planned: _Link, stretch: str, scalars: list[str], saved: list[str]) -> None:
        names = (planned.results, scalars, saved, planned.upstream)
        call = self.boundary.writer.call(link, (Code(stretch), *(tuple(map(Code, each)) for each in names)))
        results = self.boundary.writer.format(tuple(map(Code, planned.results)))
        self.boundary.with_history[planned.statement] = f"{results} = {call}"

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
