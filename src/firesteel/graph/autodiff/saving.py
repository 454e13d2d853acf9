"""Names what a region saves, so that a later change to a tensor that the user holds reaches it just as in eager.

Eager saves such a tensor itself, and then follows an assignment to its `.data`, or it saves a view, and does not.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from firesteel.graph.autodiff.backward import Region
from firesteel.graph.functionalize.aliasing import Storage
from firesteel.graph.functionalize.autograd_calls import Place
from firesteel.graph.functionalize.wrapper import Boundary
from firesteel.support.fx_nodes import is_tensor


class Live(NamedTuple):
    """An input or an output that is saved with no copy. Eager relies on it too, so the user leaves it alone."""

    storage: Storage
    tensor: Tensor | None  # the fake of what the user holds
    itself: str
    view: str
    place: int  # among the graph's inputs and then its results


def live_tensors(boundary: Boundary, kept: Collection[Storage]) -> dict[Node, Live]:
    trace, live = boundary.trace, {}
    for at, given in enumerate(trace.inputs):
        if given.alias is not None and not given.alias.storage.writes:
            if given.alias.storage in kept or any(user.meta.get("recompute") for user in given.node.users):
                live[given.node] = Live(given.alias.storage, given.value, f"x{at}", f"x{at}[...]", at)
    outputs = [each for each in trace.outputs if isinstance(each, Tensor) and trace.memory[each].parent is None]
    roots = {trace.memory[each].storage: each for each in outputs}
    for at, storage in boundary.storage_of_result.items():
        if storage in kept and storage.input is None and not (node := boundary.results[at]).meta.get("recompute"):
            live.setdefault(
                node, Live(storage, roots.get(storage), f"r{at}", f"r{at}.detach()", len(trace.inputs) + at)
            )
    return live


class SavedList:
    """The expressions for the scalars and the tensors that one region saves."""

    def __init__(self, region: Region, live: Mapping[Node, Live], name: Callable[[Node], str]) -> None:
        self.scalars: list[str] = []
        self.tensors: list[str] = []
        self.twins: list[tuple[int, int]] = []  # the positions of a view and of its tensor, where eager saves both
        self._region, self._live, self._name = region, live, name
        self._positions: dict[Node, int] = {}
        self._itself: set[Storage] = set()
        self._viewed: set[Storage] = set()
        holders = {id(each.tensor) for each in live.values()}
        for origin in region.origins.values():
            for place in (each for each in origin.places if each.is_saved):
                is_itself = place in origin.operands and id(place.tensor) in holders
                # A checkpoint reads its weights afresh.
                (self._itself if is_itself or origin.is_checkpointed else self._viewed).add(place.alias.storage)

    def extend(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self._positions:
                names = self.tensors if is_tensor(node) else self.scalars
                self._positions[node] = len(names)
                names.append(self._live_name(self._live[node]) if node in self._live else self._name(node))

    def _live_name(self, live: Live) -> str:
        is_itself = live.storage.input is not None or (live.storage in self._itself and live.tensor is not None)
        return live.itself if is_itself and live.storage not in self._viewed else live.view

    def finish(self, results: Mapping[int, str]) -> dict[int, int]:
        """Add what is only there for its version, and some of the region's own `results`. Gives where those are."""
        self.extend(node for node, live in self._live.items() if live.storage in self._region.saved)
        for node, live in self._live.items():
            if live.storage in self._itself and live.storage in self._viewed and live.tensor is not None:
                self.twins.append((self._positions[node], len(self.tensors)))
                self.tensors.append(live.itself)
        if self._region.origins[self._region.function].is_checkpointed:  # `link` adds these, without their memory
            return {at: position for position, at in enumerate(results, len(self.tensors))}
        for name in results.values():
            if f"{name}.detach()" in self.tensors:
                self.tensors[self.tensors.index(f"{name}.detach()")] = name
            else:
                self.tensors.append(name)
        return {at: self.tensors.index(name) for at, name in results.items()}

    def locate(self, node: Node, place: Place | None) -> str:
        at = self._positions[node]
        if place is not None and node in self._live and place.tensor is self._live[node].tensor:
            at = dict(self.twins).get(at, at)
        return f"saved[{at}]" if is_tensor(node) else f"scalars[{at}]"
