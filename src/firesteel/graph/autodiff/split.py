"""Splits the backward pass off the joint graph: for each cluster a graph, the values that it saves, and a recipe."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.autodiff.backward import BackwardCluster, BackwardPass
from firesteel.graph.autodiff.min_cut import choose_saved
from firesteel.graph.builder import GraphBuilder, ancestors, extract
from firesteel.graph.functionalize.aliasing import Alias, TracedStorage
from firesteel.graph.functionalize.autograd_calls import AutogradCall, Edge, TensorUse
from firesteel.graph.functionalize.trace import Trace
from firesteel.graph.geometry import dense_order, is_dense
from firesteel.graph.nodes import UnsupportedError, is_view, storage_owner
from firesteel.runtime.autograd.eager_graph import Recipe, Ref, ShellSpec, Tap, TensorLayout
from firesteel.runtime.autograd.node import ClusterInfo
from firesteel.support.fx_nodes import (
    Arguments,
    bodies_of,
    checkpoint_of,
    defines_symbol,
    has_effect,
    is_backward,
    is_tensor,
    meta,
    provenance_of,
    target_of,
    tensor_of,
    value_of,
)
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.symbolic import SYMBOLIC

aten = torch.ops.aten
_PIECEWISE_LINEAR = (aten.relu_.default, aten.leaky_relu_.default, aten.threshold_.default)


class BackwardGraph(NamedTuple):
    """The backward pass of one cluster, and how it corresponds to the joint graph as recorded."""

    module: fx.GraphModule  # (*saved scalars, *saved tensors, *tangents) -> gradients
    tangents: Sequence[Node]
    gradients: Sequence[Node]
    live: Mapping[int, int]  # its inputs that the user holds, and their positions in the forward (*inputs, *results)


class SavedLive(NamedTuple):
    """An input or an output that is saved with no copy.

    Eager saves such a tensor itself, and then follows an assignment to its `.data`, or it saves a view, and does not.
    """

    position: int  # in the forward graph's (*inputs, *results)
    as_view: bool


class SavedResult(NamedTuple):
    """One of the cluster's own results, saved with the history that the cluster gives it."""

    position: int


class SplitCluster(NamedTuple):
    """All that the backward pass of one cluster needs. The forward graph must return each `Node` that it saves."""

    graph: BackwardGraph | None  # None if it only passes gradients on
    scalars: list[Node]
    tensors: list[Node | SavedLive | SavedResult]
    info: ClusterInfo
    recipe: Recipe
    watched: list[int]  # inputs that autograd sees written, and that one of ATen's functions then saves


class _LiveTensor(NamedTuple):
    """An input or an output that eager saves too, so that the user must leave it alone."""

    storage: TracedStorage
    tensor: Tensor | None  # the fake of what the user holds
    position: int


class Splitter:
    """Splits a joint graph, whose forward `results` are as the passes left them."""

    def __init__(
        self, traced: Trace, backward: BackwardPass, results: list[Node], result_storages: Mapping[int, TracedStorage]
    ) -> None:
        self.traced = traced
        self.backward = backward
        self.exposed = {*(each.node for each in traced.inputs), *map(storage_owner, results)}
        self.live: dict[Node, _LiveTensor] = {}
        self.private = {each.node for each in traced.inputs if id(each.value) in traced.private}
        kept = backward.saved
        for at, given in enumerate(traced.inputs):
            is_read_again = given.node in self.private or any(map(checkpoint_of, given.node.users))
            if given.alias and not given.is_written and (given.alias.storage in kept or is_read_again):
                self.live[given.node] = _LiveTensor(given.alias.storage, given.value, at)
        outputs = [each for each in traced.outputs if isinstance(each, Tensor) and traced.aliases[each].parent is None]
        roots = {traced.aliases[each].storage: each for each in outputs}
        for at, storage in result_storages.items():
            if storage in kept and storage.input is None and not checkpoint_of(results[at]):
                self.live.setdefault(results[at], _LiveTensor(storage, roots.get(storage), len(traced.inputs) + at))

    def split(self, gradients: list[Node], recorded: Mapping[Node, Arguments]) -> dict[int, SplitCluster]:
        """Return the clusters by number, but for the user's own. `recorded` has the graph from before the passes."""
        free = {*self.live, *(each.node for each in self.traced.inputs if each.alias is None)} - self.private
        self.saved = choose_saved(self.traced.builder, gradients, free, self.exposed, self.private)
        self.derivation = _Derivation(self.traced.builder, recorded, self.saved | self.private, free)
        remaining = iter(gradients)
        return {
            number: self._cluster(cluster, [None if node is None else next(remaining) for node in cluster.gradients])
            for number, cluster in enumerate(self.backward.clusters)
            if cluster.custom is None
        }

    def _cluster(self, cluster: BackwardCluster, gradients: list[Node | None]) -> SplitCluster:
        tangents = list(cluster.tangents.values())
        computed = list(dict.fromkeys(node for node in gradients if node is not None and node not in tangents))
        scalars, tensors, body = self._subgraph(computed, tangents)
        graph = None
        if computed:
            module = extract(self.traced.builder, [*scalars, *tensors, *tangents], body, computed, {})
            recorded = {new: old for new, old in zip(gradients, cluster.gradients) if old is not None}
            live = {at: self.live[node].position for at, node in enumerate(tensors, len(scalars)) if node in self.live}
            graph = BackwardGraph(module, tangents, [recorded[node] for node in computed], live)
        needed = self.derivation.needed_by(cluster)
        saves = _SavedList(
            cluster, self.live, [*scalars, *tensors, *filter(self.derivation.saved.__contains__, needed)]
        )
        held = saves.add_results(self._saved_results(cluster))
        positions = {node: at for at, node in enumerate(tangents + computed)}
        routes = tuple(None if node is None else positions[node] for node in gradients)
        parts = iter(positions[node] for node in gradients[len(cluster.upstream) :] if node is not None)
        branches, reentrant = _reachability(cluster)
        info = ClusterInfo(
            routes=routes[: len(cluster.upstream)],
            lookups=tuple(
                (cluster.upstream.index(each.table), next(parts), next(parts), each.table_rows, each.padding)
                for each in cluster.lookups
            ),
            saves=bool(saves.tensors or held) or any(call.saves for call in cluster.calls),
            scalar_count=len(scalars),
            tensor_count=len(tensors),
            orders=tuple(_axis_order(tensor_of(tangent)) for tangent in tangents),
            held=held,
            alias_pairs=saves.alias_pairs,
            branches=branches,
            reentrant=reentrant,
            has_custom_op=any(call.is_custom for call in cluster.calls),
            has_gaps=not all(is_dense(tensor_of(node)) for node in cluster.gradients if node is not None),
            reach=tuple(_reach(cluster.calls[0], slot) for slot in cluster.tangents),
        )
        private = [at for at, each in enumerate(saves.tensors) if self._is_private(each)]
        recipe = _make_recipe(cluster, needed, self.derivation, saves, held)._replace(private=private)
        return SplitCluster(graph, saves.scalars, saves.tensors, info, recipe, self._saved_after_write(cluster))

    def _is_private(self, saved: Node | SavedLive | SavedResult) -> bool:
        if isinstance(saved, SavedLive):
            return any(self.live[node].position == saved.position for node in self.private)
        return isinstance(saved, Node)

    def _subgraph(self, outputs: list[Node], tangents: list[Node]) -> tuple[list[Node], list[Node], list[Node]]:
        """Return the saved scalars and tensors that a backward graph reads, and its nodes in the order to run them."""
        nodes = self.traced.builder.graph.nodes
        # Sizes appear in the shapes of nodes without being their operands.
        symbols = [node for node in nodes if defines_symbol(node) and not is_backward(node)]
        sizes = [node for node in symbols if isinstance(value_of(node), torch.SymInt)]
        given = {*self.saved, *sizes, *tangents}
        own = set(filter(is_backward, ancestors(outputs, given)))
        body = ancestors([*(node for node in nodes if node in own), *outputs], given)
        read = dict.fromkeys([*sizes, *(source for node in body for source in node.all_input_nodes), *outputs])
        inputs = [node for node in read if node in given and node not in tangents]
        return [node for node in inputs if not is_tensor(node)], list(filter(is_tensor, inputs)), body

    def _saved_results(self, cluster: BackwardCluster) -> dict[int, Alias]:
        """Return, by position, the results that the user holds and that the call which made them saves."""
        last = cluster.calls[0]
        found = {}
        for at, edge in enumerate(cluster.results):
            use = next((use for use in last.results if use.is_saved and use.edge == edge), None)
            if use is None or edge not in self.backward.held:
                continue
            if use.alias.storage.input is None:
                found[at] = self.traced.aliases[self.backward.held[edge]]
            elif last.op not in _PIECEWISE_LINEAR:
                raise UnsupportedError("a second derivative could not reach an input that is written and then saved")
        return found

    def _saved_after_write(self, cluster: BackwardCluster) -> list[int]:
        calls = [call for call in cluster.calls if not (call.is_custom or call.is_checkpointed)]
        saved = {use.alias.storage.input for call in calls for use in call.uses if use.is_saved and not use.before}
        inputs = enumerate(self.traced.inputs)
        return [at for at, each in inputs if at in saved and each.is_written and each.counts_a_write]


class _SavedList:
    """The scalars and tensors that one cluster saves, such that a change to a live tensor reaches it as in eager."""

    def __init__(self, cluster: BackwardCluster, live: Mapping[Node, _LiveTensor], nodes: Iterable[Node]) -> None:
        self.scalars: list[Node] = []
        self.tensors: list[Node | SavedLive | SavedResult] = []
        self.alias_pairs: dict[int, int] = {}  # the positions of a view and of its tensor, where eager saves both
        self._live = live
        self._positions: dict[Node, int] = {}
        self._is_checkpointed = cluster.calls[0].is_checkpointed
        held = {id(each.tensor) for each in live.values()}
        as_is, as_view = set[TracedStorage](), set[TracedStorage]()  # how eager saves each
        for call in cluster.calls:
            for use in filter(lambda use: use.is_saved, call.uses):
                # A checkpoint reads its weights afresh.
                is_itself = call.is_checkpointed or (use in call.operands and id(use.tensor) in held)
                (as_is if is_itself else as_view).add(use.alias.storage)
        for_versions = (node for node, each in live.items() if each.storage in cluster.saved)
        for node in dict.fromkeys([*nodes, *for_versions]):
            self._positions[node] = len(self.tensors if is_tensor(node) else self.scalars)
            if each := live.get(node):
                is_itself = each.storage.input is not None or (each.storage in as_is and each.tensor is not None)
                self.tensors.append(SavedLive(each.position, as_view=each.storage in as_view or not is_itself))
            elif is_tensor(node):
                self.tensors.append(node)
            else:
                self.scalars.append(node)
        for node, each in live.items():
            if each.storage in as_is and each.storage in as_view and each.tensor is not None:
                self.alias_pairs[self._positions[node]] = len(self.tensors)
                self.tensors.append(SavedLive(each.position, as_view=False))

    def add_results(self, results: Mapping[int, Alias]) -> dict[int, int]:
        """Save some of the cluster's own results, each in the place of a view of it if any. Return where they are."""
        if self._is_checkpointed:  # the runtime adds these at the end, without their memory
            return {at: position for position, at in enumerate(results, len(self.tensors))}
        views = {self._live[node].storage: at for node, at in self._positions.items() if node in self._live}
        positions = {}
        for at, alias in results.items():
            if alias.parent is None and alias.storage in views:
                positions[at] = views[alias.storage]
                self.tensors[positions[at]] = SavedResult(at)
            else:
                positions[at] = len(self.tensors)
                self.tensors.append(SavedResult(at))
        return positions

    def locate(self, node: Node, use: TensorUse | None) -> Ref:
        """Find a saved node, for one use of it or as an operand of other nodes."""
        at = self._positions[node]
        if use is not None and node in self._live and use.tensor is self._live[node].tensor:
            at = self.alias_pairs.get(at, at)
        return Ref("saved" if is_tensor(node) else "scalars", at)


def _reachability(cluster: BackwardCluster) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
    """Compute `ClusterInfo.branches` and `ClusterInfo.reentrant`, from a mask of each call's upstream edges."""
    reach = {edge: 1 << at for at, edge in enumerate(cluster.upstream)}
    of_saving_calls = set()
    of_reentrant_calls = 0
    for call in reversed(cluster.calls):
        mask = functools.reduce(operator.or_, (reach.get(use.edge, 0) for use in call.operands if use.edge), 0)
        reach.update((use.edge, mask) for use in call.results if use.edge)
        if mask and (call.saves or call.is_custom):
            of_saving_calls.add(mask)
        if call.is_reentrant:
            of_reentrant_calls |= mask
    minimal: list[int] = []
    for mask in sorted(of_saving_calls):
        if all(mask & each != each for each in minimal):
            minimal.append(mask)
    return list(map(_set_bits, minimal)), _set_bits(of_reentrant_calls)


def _reach(call: AutogradCall, slot: int) -> int:
    """Each result of a foreach operator has operands of its own."""
    return 1 << slot if str(call.op).startswith("aten._foreach_") else call.reach.get(slot, 1)


def _set_bits(mask: int) -> tuple[int, ...]:
    return tuple(at for at in range(mask.bit_length()) if mask >> at & 1)


def _axis_order(gradient: Tensor) -> tuple[int, ...] | None:
    order = dense_order(gradient)
    return None if order is None or order == sorted(order) else tuple(order)


# The recipe for eager's own autograd functions. Those read what eager saves, so it derives that from what we save


class _Derivation:
    """Finds how to compute a value of the recorded graph from the saved ones.

    It follows the graph as the passes left it, and the `recorded` arguments where those dropped a value.
    The user can write to the `live` tensors through `.data`, so no value is computed from one if that can be helped.
    """

    def __init__(self, builder: GraphBuilder, recorded: Mapping[Node, Arguments], saved: set[Node], live: set[Node]):
        self.saved = saved | live  # it grows by what cannot be computed
        self.constants = builder.constants
        self._builder = builder
        self._recorded = recorded
        self._live = live
        self._present = set(builder.graph.nodes)
        self._is_computable: dict[Node, bool] = {}

    def current(self, node: Node) -> Node:
        """Return the node that now has the value which this one had."""
        last = node
        while last not in self.saved and "replaced_by" in meta(last):
            last = meta(last)["replaced_by"]
        if last not in self._present and node.target is operator.getitem:
            self._restore_item(node)
            last = meta(node).get("replaced_by", node)
        return last if last in self._present or "arguments" in meta(last) else node

    def arguments(self, node: Node) -> Arguments:
        return Arguments.of(node) if node in self._present else meta(node).get("arguments") or self._recorded[node]

    def needed_by(self, cluster: BackwardCluster) -> list[Node]:
        """Return the nodes that a cluster's recipe loads or computes, in order."""
        uses = [use for call in cluster.calls for use in call.uses]
        values = [use.value for use in uses if use.value is not None]
        scalars = leaves([(call.args, call.kwargs) for call in cluster.calls], Node)
        sizes = set(leaves(list({layout for use in uses for layout in (use.layout, use.whole)}), Node))
        wanted = [self.current(node) for node in (*values, *scalars, *sorted(sizes, key=str))]
        return self._in_order(wanted, self._load_or_save)

    def _operands(self, node: Node) -> list[Node]:
        return list(map(self.current, self.arguments(node).operands))

    def _in_order(self, roots: list[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
        return ancestors(reversed(roots), operands=lambda node: () if is_leaf(node) else self._operands(node)[::-1])

    def _load_or_save(self, node: Node) -> bool:
        """Tell whether a node is loaded rather than computed. One that cannot be computed is saved from now on."""
        if node in self.saved:
            return True
        if is_view(node) or self._can_compute(node):
            return False
        if node in self._present and isinstance(value_of(node), (Tensor, int, float, *SYMBOLIC)):
            self.saved.add(node)
            return True
        if _is_unrepeatable(node):
            raise UnsupportedError(f"autograd saves a result of {node.target} that the graph has lost")
        return False

    def _restore_item(self, item: Node) -> None:
        """Bring back a result that no compiled code reads, if its call is still made."""
        whole, position = self._recorded[item].args
        if (whole := self.current(whole)) in self._present and not bodies_of(whole):  # whose results may have moved
            self._builder.provenance = provenance_of(whole)
            with self._builder.graph.inserting_after(whole):
                restored = meta(item)["replaced_by"] = self._builder.item(whole, position)
            self._present.add(restored)

    def _can_compute(self, root: Node) -> bool:
        known = self._is_computable
        for node in self._in_order([root], lambda node: node in known or node in self.saved or _is_unrepeatable(node)):
            if node in known:
                continue
            if node in self.saved or _is_unrepeatable(node):
                known[node] = node in self.saved and not (is_tensor(node) and node in self._live)
            else:
                known[node] = all(known[each] or self._is_read_again(node, each) for each in self._operands(node))
        return known[root]

    def _is_read_again(self, reader: Node, source: Node) -> bool:
        """Tell whether eager too computes from the source as it is in the backward pass, as a checkpoint does."""
        while source not in self._live and is_view(source):
            source = self.current(self.arguments(source).args[0])
        return bool(checkpoint_of(reader)) and source in self._live


def _is_unrepeatable(node: Node) -> bool:
    return node.op == "placeholder" or has_effect(node) or defines_symbol(node) or bool(bodies_of(node))


def _taps(cluster: BackwardCluster, held: Collection[int], number: Callable[[Any], int]) -> Iterator[Tap]:
    """Yield the intermediate tensors that the cluster's functions save. `number` gives the position of a layout."""
    saved = {use.edge for call in cluster.calls for use in call.uses if use.is_saved}
    saved.update(use.edge for call in cluster.calls if call.is_region for use in call.operands)
    positions = {cluster.results[at]: at for at in held}
    frees: set[Edge | None] = set()
    for count, call in enumerate(reversed(cluster.calls), 1):
        target = call.operands[0]
        follows_a_save = any(use.edge in frees for use in call.operands)
        if target.base is not None and target.is_saved:
            yield Tap((count, "before"), number(target.layout), None, follows_a_save)
        for at, use in enumerate(call.results):
            if use.edge is not None and (call.saves or follows_a_save):
                frees.add(use.edge)
            if use.edge is not None and use.edge in saved:
                yield Tap((count, at), number(target.whole or use.layout), positions.get(use.edge), use.edge in frees)
            # Hooks on a held base must see what reaches its view, and only eager's functions can arrange that.
            if target.base is not None and use.is_saved and use.edge not in positions:
                yield Tap((count, "after"), number(use.layout), None, True)


def _make_recipe(
    cluster: BackwardCluster, nodes: list[Node], derivation: _Derivation, saves: _SavedList, held: Collection[int]
) -> Recipe:
    """Translate a cluster's calls, and the `nodes` that they need, into data that refers to no graph."""
    constants: list[Tensor] = []
    recipe = Recipe([], [], [], [], [], [], constants)
    values: dict[Node, Ref] = {}
    layouts: dict[TensorLayout, int] = {}
    histories = {edge: (0, at) for at, edge in enumerate(cluster.upstream)}

    def number(layout: TensorLayout) -> int:
        return layouts.setdefault(layout, len(layouts))

    def leaf(given: Node | TensorUse) -> Ref | ShellSpec:
        if not isinstance(given, TensorUse):
            return values[derivation.current(given)]
        assert given.layout
        value = None
        if given.value is not None:
            node = derivation.current(given.value)
            value = saves.locate(node, given) if node in derivation.saved else values[node]
        history = histories.get(given.edge) if given.edge else None  # a result has none yet
        return ShellSpec(number(given.layout), value, history, number(given.whole) if given.whole else None)

    def translate(tree: Any) -> Any:
        return map_leaves(leaf, tree, (Node, TensorUse))

    for node in nodes:
        if node in derivation.saved:
            values[node] = saves.locate(node, None)
        elif node.op == "get_attr":
            values[node] = Ref("constants", len(constants))
            constants.append(derivation.constants[str(node.target)])
        else:
            args, kwargs, _ = derivation.arguments(node)
            values[node] = Ref("derived", len(recipe.derived))
            recipe.derived.append((target_of(node), translate(args), translate(kwargs)))
    for call in reversed(cluster.calls):
        op, result = call.op, call.result
        if op is aten.cudnn_batch_norm.default:  # the native one was recorded in its place
            op, result = aten.native_batch_norm.default, result[:3]
        recipe.calls.append((op, translate(call.args), translate(call.kwargs), translate(result)))
        histories.update((use.edge, (len(recipe.calls), at)) for at, use in enumerate(call.results) if use.edge)
    recipe.taps.extend(_taps(cluster, held, number))
    recipe.layouts.extend(map(translate, layouts))
    recipe.results.extend(histories[edge] for edge in cluster.results)
    return recipe
