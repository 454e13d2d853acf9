"""Chooses the wrapper's steps, and with them the results that the forward graph must return."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.graph.autodiff.backward import BackwardCluster, BackwardPass
from firesteel.graph.autodiff.split import SavedLive, SavedResult, SplitCluster
from firesteel.graph.functionalize.aliasing import TracedStorage
from firesteel.graph.functionalize.autograd_calls import Edge
from firesteel.graph.functionalize.trace import Trace
from firesteel.graph.geometry import is_dense
from firesteel.graph.nodes import UnsupportedError
from firesteel.graph.wrapper import ir
from firesteel.runtime.autograd.node import CustomBackward
from firesteel.runtime.ops.functional import updates_between
from firesteel.runtime.transactions.random_streams import Stream
from firesteel.support.fx_nodes import tensor_of
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import autograd
from firesteel.torch_api.symbolic import SYMBOLIC


def backward_name(cluster: int) -> str:
    return f"backward_{cluster}"


class WrapperPlanner:
    """It plans all that needs the fake tensors before the passes run. `finish` adds what the clusters save."""

    def __init__(self, traced: Trace, backward: BackwardPass) -> None:
        self.results: list[Node] = []  # of the forward graph
        self.result_storages: dict[int, TracedStorage] = {}  # of those that reach the user, by position
        self.writes: dict[Node, Node] = {}  # the new value of each input that the forward graph stores itself
        self._traced = traced
        self._aliases = traced.aliases
        self._backward = backward
        self._kept = backward.saved
        self._inputs = {ir.InputRef(at): each for at, each in enumerate(traced.inputs)}
        self._with_grad: list[ir.WrapperStep] = []  # after the call, with gradients enabled
        self._without_grad: list[ir.WrapperStep] = []  # after those
        self._numbers = itertools.count()
        # The variables for fake tensors (by id), for whole storages, for graph inputs and for autograd's edges.
        self._tensors: dict[int, ir.Variable] = {id(each.value): ref for ref, each in self._inputs.items()}
        self._roots: dict[TracedStorage, ir.Variable] = {
            each.alias.storage: ref for ref, each in self._inputs.items() if each.alias
        }
        self._scalars = {each.node: ref for ref, each in self._inputs.items() if each.alias is None}
        self._edges: dict[Edge, ir.Variable] = {edge: ir.InputRef(at) for edge, at in backward.inputs.items()}
        outputs = {id(each): each for each in traced.outputs if isinstance(each, Tensor)}
        self._outputs_per_storage = Counter(self._aliases[each].storage for each in outputs.values())
        for edge, at in backward.inputs.items() if backward.clusters else ():
            if traced.inputs[at].gains_history:
                self._edges[edge] = self._name(ir.HistoryOf(ir.InputRef(at)))
        self._saved_by_users = {Edge.of(each): each for cluster in backward.clusters for each in cluster.custom_saved}
        self._cluster_results = [
            self._plan_cluster(number, cluster) for number, cluster in enumerate(backward.clusters)
        ]
        self._outputs = self._translate(traced.outputs)
        for given in traced.inputs:
            # Capture ends the graph at any call that it knows to change an input's geometry.
            if given.alias and self._aliases[given.value] is not given.alias:
                raise UnsupportedError("the shape of an input changes in place")
            if given.alias and given.is_written and not given.gains_history:
                self.writes[given.node] = self._aliases.read(given.alias)

    # Values

    def _result(self, node: Node, storage: TracedStorage | None = None) -> ir.ResultRef:
        if storage is not None:
            self.result_storages[len(self.results)] = storage
        self.results.append(node)
        return ir.ResultRef(len(self.results) - 1)

    def _name(self, value: ir.Expression | ir.HistoryOf | ir.Junction, *, with_grad: bool = True) -> ir.LocalRef:
        kind = "junction" if isinstance(value, (ir.HistoryOf, ir.Junction)) else "view"
        target = ir.LocalRef(f"{kind}_{next(self._numbers)}")
        (self._with_grad if with_grad else self._without_grad).append(ir.Assign(target, value))
        return target

    def _translate(self, tree: Any) -> Any:
        """Replace the fake tensors, generators and symbolic scalars in a nested value by values of the IR."""

        def leaf(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._variable(value)
            if isinstance(value, torch.Size):
                return ir.ShapeOf(self._translate(list(value)))
            if isinstance(value, torch.Generator):  # the stand-in for an input, kept on a custom function's context
                return next(ref for ref, each in self._inputs.items() if each.value is value)
            node = self._traced.builder.scalar(value)
            return (self._scalars.get(node) or self._result(node)) if isinstance(node, Node) else node

        return map_leaves(leaf, tree, (Tensor, torch.Size, torch.Generator, *SYMBOLIC))

    def _variable(self, tensor: Tensor) -> ir.Variable:
        """Return the variable for the real tensor that a fake one stands for."""
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = self._define(tensor)
        return self._tensors[id(tensor)]

    def _define(self, tensor: Tensor) -> ir.Variable:
        alias = self._aliases[tensor]
        storage = alias.storage
        if alias.parent is None:
            return self._root(tensor)
        is_alone = self._outputs_per_storage[storage] == 1 and storage not in self._roots and storage not in self._kept
        if is_alone and not tensor.requires_grad and is_dense(tensor):  # nobody can tell that it is no view
            return self._result(self._traced.builder.fit(self._aliases.read(alias), alias.geometry), storage)
        if tensor.grad_fn is not None:
            return self._name(self._view(tensor, autograd.view_base(tensor)))
        view = self._view(tensor)
        inputs = self._traced.inputs
        may_require_grad = storage.input is None or inputs[storage.input].value.requires_grad
        detaches = may_require_grad and not tensor.requires_grad and any(each.requires_grad for each in inputs)
        return self._name(ir.Detached(view) if detaches else view, with_grad=False)

    def _root(self, tensor: Tensor) -> ir.Variable:
        """Return the variable for the whole storage behind a tensor."""
        return self._roots.get(self._aliases[tensor].storage) or self._final_value(tensor)

    def _final_value(self, tensor: Tensor) -> ir.Variable:
        """Ask the graph for the value that a tensor's storage ends with."""
        root = self._aliases[tensor].root
        value = self._aliases.read(root)
        at = root.storage.input
        if at is not None and (updates := updates_between(self._traced.inputs[at].node, value)) is not None:
            # ATen writes the parts. The `CopyBack` from an alias of the input then only records history.
            whole = ir.Untracked(ir.InputRef(at))
            for each in updates:
                self._without_grad.append(ir.WritePart(whole, *map_arg((each.args[2:], each.kwargs), self._result)))
            return self._name(whole)
        result = self._result(value, root.storage)
        self._roots.setdefault(root.storage, result)
        return result

    def _view(self, tensor: Tensor, base: Tensor | None = None) -> ir.Expression:
        """Return the view chain that makes a tensor from its storage, or from a base whose history it shares."""
        lineage = list(self._aliases[tensor].lineage())
        view: ir.Expression
        if base is None or self._aliases[base].parent is None:
            view = self._root(tensor)
        elif self._aliases[base] in lineage:
            view = self._tensors[id(base)]
            del lineage[lineage.index(self._aliases[base]) :]
        else:
            raise UnsupportedError("a view leaves the graph after its base changed shape")
        for alias in reversed(lineage):
            if alias.step is not None:
                view = ir.ViewOf(view, alias.step.op, self._translate(alias.step.args))
        return view

    # Autograd's graph

    def _plan_cluster(self, number: int, cluster: BackwardCluster) -> tuple[ir.Variable, ...]:
        """Attach a cluster to autograd's graph, and return the variables for its results."""
        held = self._backward.held
        views = self._backward.views
        for edge in cluster.upstream:
            if edge in self._backward.leaves and edge not in self._edges:
                leaf = edge.function.variable
                sizes = self._translate(list(leaf.shape))
                self._edges[edge] = self._name(ir.Junction(sizes, leaf.dtype, leaf.device, is_leaf=True))
        upstream = tuple(self._edges.get(edge) or self._variable(views[edge]) for edge in cluster.upstream)
        for edge, tangent in zip(cluster.results, cluster.tangents.values()):
            if edge in held:
                self._edges[edge] = self._held_result(held[edge])
            elif (kept := self._saved_by_users.get(edge)) is not None:  # the user's backward reads it and its history
                self._edges[edge] = self._name(ir.Detached(self._view(kept)))
            else:
                like = tensor_of(tangent)
                self._edges[edge] = self._name(ir.Junction(self._translate(list(like.shape)), like.dtype, like.device))
        results = tuple(self._edges[edge] for edge in cluster.results)
        if cluster.custom is None:
            self._with_grad.append(ir.AttachBackward(number, results, upstream))
        else:
            backward = self._custom_backward(cluster.custom._replace(fed=tuple(cluster.tangents)))
            ends = dict(zip([*cluster.upstream, *cluster.results], [*upstream, *results]))
            saved = tuple(self._saved_by_user(each, ends) for each in cluster.custom_saved)
            self._with_grad.append(ir.AttachCustomBackward(backward, results, upstream, saved))
        for edge, result in zip(cluster.results, results):
            alias = self._aliases[held[edge]] if edge in held else None
            if alias is not None and alias.parent is None and alias.storage.input is not None:
                self._edges[edge] = written = ir.InputRef(alias.storage.input)
                self._with_grad.append(ir.CopyBack(written, result))
        return results

    def _held_result(self, tensor: Tensor) -> ir.Variable:
        """Return the variable for a cluster's result that the user holds. It has no history yet."""
        alias = self._aliases[tensor]
        if alias.parent is None:
            return self._variable(tensor) if alias.storage.input is None else self._final_value(tensor)
        # It lies in another tensor's memory, though autograd does not know it for a view.
        if alias.storage.is_written_input:
            raise UnsupportedError("a written input shares its memory with a tensor of another history")
        target = self._tensors.setdefault(id(tensor), ir.LocalRef(f"view_{next(self._numbers)}"))
        self._with_grad.append(ir.Assign(target, ir.Detached(self._view(tensor))))
        return target

    def _custom_backward(self, custom: CustomBackward) -> CustomBackward:
        earlier = len(self._without_grad)
        for kept in leaves(custom.attributes, Tensor):
            self._root(kept)  # so that a view shares its memory with the outputs
        translated = self._translate(custom)
        self._with_grad += self._without_grad[earlier:]  # the views on its context are needed by now
        del self._without_grad[earlier:]
        return translated

    def _saved_by_user(self, tensor: Tensor, ends: Mapping[Edge, ir.Variable]) -> ir.Expression:
        if self._aliases[tensor].storage.is_written_input:
            raise UnsupportedError("a custom function saves an input that the graph writes")
        given = next((ref for ref, each in self._inputs.items() if each.value is tensor), None)
        return given or ends.get(Edge.of(tensor)) or ir.Detached(self._view(tensor))

    # After the passes

    def finish(self, clusters: Mapping[int, SplitCluster], streams: tuple[Stream, ...]) -> ir.Wrapper:
        """Add the nodes that the clusters save to `results`, and return the wrapper."""
        saved: dict[Node, ir.Variable] = dict(self._scalars)
        wrapped = {number: self._wrap_cluster(number, cluster, saved) for number, cluster in clusters.items()}
        for number, cluster in clusters.items():
            if watched := list(map(ir.InputRef, cluster.watched)):
                self._without_grad.append(ir.WatchVersions(self._cluster_results[number][0], watched))
        steps = self._in_grad_modes(self._call_forward(), self._without_grad)
        written = [ref for ref, each in self._inputs.items() if each.is_written]
        if streams:
            steps = [ir.UndoDrawsOnError(steps, streams, tuple(ref.position for ref in written))]
        if rewritten := [ref for ref, each in self._inputs.items() if each.gains_history]:
            steps.insert(0, ir.CheckWritable(rewritten, with_history=True))
        if written and not torch.is_inference_mode_enabled():
            steps.insert(0, ir.CheckWritable(written, with_history=False))
        return ir.Wrapper(len(self._inputs), steps + self._final_modes(), self._outputs, wrapped)

    def _wrap_cluster(self, number: int, cluster: SplitCluster, saved: dict[Node, ir.Variable]) -> ir.WrappedCluster:
        def returned(node: Node) -> ir.Variable:
            if node not in saved:
                saved[node] = self._result(node)
            return saved[node]

        def tensor(entry: Node | SavedLive | SavedResult) -> ir.Expression:
            if isinstance(entry, SavedResult):
                return self._cluster_results[number][entry.position]
            if not isinstance(entry, SavedLive):
                return returned(entry)
            if entry.position < len(self._inputs):
                given = ir.InputRef(entry.position)
                return ir.AliasOf(given) if entry.as_view else given
            result = ir.ResultRef(entry.position - len(self._inputs))
            return ir.Detached(result) if entry.as_view else result

        scalars = tuple(map(returned, cluster.scalars))
        tensors = tuple(map(tensor, cluster.tensors))
        return ir.WrappedCluster(
            cluster.graph and backward_name(number), scalars, tensors, cluster.info, cluster.recipe
        )

    def _call_forward(self) -> ir.CallForward:
        inference = torch.is_inference_mode_enabled()
        kinds = {storage.inference for storage in self.result_storages.values()}
        normal = [at for at, storage in self.result_storages.items() if not storage.inference]
        enters_mode = True in kinds and not inference
        if (enters_mode and normal) or (kinds - {inference} and self._with_grad):
            raise UnsupportedError("only some of the graph runs in inference mode")
        arguments = [
            ir.Untracked(ref) if each.is_written and not each.counts_a_write and not inference else ref
            for ref, each in self._inputs.items()
        ]
        is_autocast = any(enabled for enabled, _ in self._traced.start.autocast)
        converted = tuple(map(ir.ResultRef, normal)) if inference else ()
        return ir.CallForward(arguments, len(self.results), is_autocast, enters_mode, converted)

    def _in_grad_modes(self, call: ir.CallForward, without_grad: list[ir.WrapperStep]) -> list[ir.WrapperStep]:
        grad = self._traced.start.grad
        if not self._with_grad and not (grad and any(each.requires_grad for each in self._traced.inputs)):
            return [call, *without_grad]
        steps: list[ir.WrapperStep] = [ir.SetGradMode(False), call]
        if self._with_grad:
            steps += [ir.SetGradMode(True), *self._with_grad]
            if without_grad:
                steps.append(ir.SetGradMode(False))
        return [ir.TryFinally(steps + without_grad, ir.SetGradMode(grad))]

    def _final_modes(self) -> list[ir.WrapperStep]:
        start, end = self._traced.start, self._traced.end
        if start == end:
            return []
        if start._replace(grad=end.grad) == end:
            return [ir.SetGradMode(end.grad)]
        return [ir.SetModes(end._replace(autocast_depth=end.autocast_depth - start.autocast_depth))]
