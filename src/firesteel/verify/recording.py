"""The ATen graph as it was before any pass, and parts of it that can be run or compiled on their own."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.compare.comparator import Comparator, coarsest
from firesteel.compare.reruns import detached_copies, is_foreign
from firesteel.graph.builder import GraphBuilder, extract, isolated, plain_modes
from firesteel.graph.geometry import estimated_bytes, size_hint
from firesteel.graph.nodes import draws, is_view, op_name
from firesteel.graph.optimize.rewrite import Edit, as_pass
from firesteel.pipeline import GraphJob
from firesteel.platform import current_platform
from firesteel.runtime.ops.functional import random_state
from firesteel.runtime.ops.higher_order import REGIONS, loop
from firesteel.runtime.transactions.random_streams import RandomState
from firesteel.support.fx_nodes import (
    Arguments,
    Body,
    UncutCall,
    call_as_eager,
    has_effect,
    interpret,
    is_backward,
    is_tensor,
    meta,
    nested_nodes,
    value_of,
)
from firesteel.support.records import record
from firesteel.support.strides import with_strides
from firesteel.support.trees import leaves
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.verify.replay import RepeatableCall

aten = torch.ops.aten
Values = dict[Node, Any]

LIVE_COPIES = 4  # of its largest value, that a reference run is taken to hold at once


class Recording:
    """A snapshot of a graph's arguments and fake values. Passes edit and erase nodes, and a copy would cost more."""

    def __init__(self, graph: fx.Graph, constants: Mapping[str, Any]) -> None:
        self.constants = dict(constants)
        self.nodes = [node for node in graph.nodes if node.op != "output"]
        self.arguments = {node: Arguments.of(node) for node in self.nodes}
        self.fakes = {node: value_of(node) for node in self.nodes}
        self.uncut = {node: meta(node)["uncut"] for node in self.nodes if "uncut" in meta(node)}
        for node, uncut in self.uncut.items():
            self.operands(node).extend(uncut.states.values())
        self._positions = {node: position for position, node in enumerate(self.nodes)}

    def operands(self, node: Node) -> list[Node]:
        return self.arguments[node].operands

    def tensors_among(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if isinstance(self.fakes[node], Tensor)]

    def allocated_bytes(self, node: Node) -> int:
        fake = self.fakes[node]
        return estimated_bytes(fake) if isinstance(fake, Tensor) and not is_view(node) else 0

    def needed(self, roots: Iterable[Node], given: Collection[Node]) -> list[Node]:
        """Return the nodes that `roots` need beyond those that are `given`, in order."""
        found, pending = set(), list(roots)
        while pending:
            if (node := pending.pop()) not in found and node not in given:
                found.add(node)
                pending += self.operands(node)
        return sorted(found, key=self._positions.__getitem__)

    def run(
        self, nodes: Sequence[Node], fetch: Callable[[Node], Any], wanted: Collection[Node], *, quick: bool = False
    ) -> Iterator[tuple[Node, Any]]:
        """Call the operators one by one, and yield each value that is `wanted`.

        A backward call runs as it was recorded. If `quick`, only the first of each body does, which tests the passes.
        """
        uncut = [node for node in nodes if node in self.uncut]
        as_recorded = {self.uncut[node].body if quick else node: node for node in reversed(uncut)}.values()
        changed = {node: Arguments((self.uncut[node],), {}, self.operands(node)) for node in as_recorded}
        for node, value in interpret(nodes, fetch, self._call, lambda node: changed.get(node) or self.arguments[node]):
            if node in wanted:
                yield node, value
            del value  # which may be dead before the next operator runs

    def _call(self, node: Node, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if node in self.uncut and type(uncut := args[0]) is UncutCall:
            with RandomState.of(uncut.states).replayed():
                return uncut.body(*uncut.operands)
        return self.constants[str(node.target)] if node.op == "get_attr" else call_as_eager(node, args, kwargs)

    def evaluate(self, nodes: Collection[Node], given: Values) -> Values:
        """Return what is `given`, and the values of `nodes`."""
        return given | dict(self.run(self.needed(nodes, given), given.__getitem__, set(nodes)))


@record
class Case:
    """Part of a recording, with a value for each input, or None where there is none."""

    recording: Recording
    inputs: Values
    outputs: tuple[Node, ...]
    writes: Mapping[Node, Node] = field(default_factory=dict)  # the new values of inputs

    @functools.cached_property
    def body(self) -> list[Node]:
        return self.recording.needed([*self.outputs, *self.writes.values()], self.inputs)

    @functools.cached_property
    def cut_points(self) -> list[Node]:
        """The nodes that compute a tensor, and so can be the outputs or inputs of a smaller case."""
        calls = [node for node in self.body if node.op == "call_function" and is_tensor(node)]
        return [node for node in calls if not is_view(node) and "empty" not in op_name(node)]

    def values(self, nodes: Sequence[Node]) -> list[Any]:
        with plain_modes():
            found = self.recording.evaluate(nodes, self.inputs)
        return [found[node] for node in nodes]

    def results(self) -> list[Any]:
        return self.values([*self.outputs, *self.writes.values()])

    def with_outputs(self, outputs: Iterable[Node]) -> Case:
        return replace(self, outputs=tuple(outputs), writes={}).without_unused_inputs()

    def with_inputs(self, nodes: Iterable[Node]) -> Case:
        blank = replace(self, inputs=self.inputs | dict.fromkeys(nodes)).without_unused_inputs()
        if any(value is None for value in self.inputs.values()):
            return blank
        added = [node for node in blank.inputs if node not in self.inputs]
        return replace(blank, inputs=blank.inputs | dict(zip(added, map(_as_declared, added, self.values(added)))))

    def without_unused_inputs(self) -> Case:
        used = {operand for node in self.body for operand in self.recording.operands(node)}
        used.update(self.outputs, self.writes, self.writes.values())
        used.update(node for node in self.inputs if isinstance(value_of(node), torch.SymInt))
        return replace(self, inputs={node: value for node, value in self.inputs.items() if node in used})

    def module(self, fakes: Fakes) -> fx.GraphModule:
        """Build a new module of the case, in the form that passes and targets take."""
        graph = fx.Graph()
        copies: dict[Node, Node] = {}
        for node in (*self.inputs, *self.body):
            keys = ["stack", "symbol", "names"]
            if node in self.inputs:
                copies[node] = graph.placeholder(node.name)
            else:
                args, kwargs, _ = self.recording.arguments[node]
                args, kwargs = fx.node.map_arg((args, kwargs), copies.__getitem__)
                copies[node] = graph.create_node(node.op, node.target, args, dict(kwargs), node.name)
                keys += ["effect", "backward"]
            copies[node].meta.update({key: node.meta[key] for key in keys if key in node.meta})
            copies[node].meta["val"] = self.recording.fakes[node]
        inputs, body, outputs = ([copies[node] for node in nodes] for nodes in (self.inputs, self.body, self.outputs))
        writes = {copies[target]: copies[value] for target, value in self.writes.items()}
        with isolated(fakes), plain_modes():
            return extract(GraphBuilder(graph, fakes, self.recording.constants), inputs, body, outputs, writes)

    def results_of(self, run: Callable[..., Any]) -> list[Any]:
        """Run code that was made from `module`, and return its results in the order of `results`."""
        written = [list(self.inputs).index(target) for target in self.writes]
        inputs = detached_copies(list(self.inputs.values()), written)
        with plain_modes():
            return [*run(*inputs), *(inputs[at] for at in written)]


def _as_declared(node: Node, value: Any) -> Any:
    """Give a tensor the strides of the node's fake value, which compiled code counts on."""
    if not isinstance(value, Tensor):
        return value
    strides = value_of(node).stride()
    return with_strides(value, strides) if all(type(stride) is int and stride for stride in strides) else value


def _roundings(node: Node, args: tuple[Any, ...]) -> int:
    """Bound the operators that round on a path through a node."""
    if node.target not in REGIONS:
        return 1
    turns = size_hint(value_of(args[1]) if isinstance(args[1], Node) else args[1]) if node.target is loop else 1
    return turns * max(len(each.graph.nodes) for each in args[:3] if type(each) is Body)


class GraphRecord:
    """A joint graph before any pass, and the way that it was compiled, which bisection takes again."""

    def __init__(self, job: GraphJob) -> None:
        joint = job.joint
        self.options = job.options
        self.recording = Recording(joint.graph, joint.constants)
        self.effects = [node for node in self.recording.nodes if has_effect(node)]
        self.inputs = list(joint.inputs)
        self.results = list(joint.results)
        self.writes = dict(joint.writes)
        self.gradients = list(joint.gradients)
        self.frozen = frozenset(joint.inputs[at].name for at in job.weights)
        self.fakes = joint.fakes
        # The bodies of calls were optimized and cut while the graph was recorded, so all that is left is the name.
        edits: dict[str, Edit] = {"cut_bodies": lambda builder: None} if self.recording.uncut else {}
        self.passes = [as_pass(name, edit, joint.fakes) for name, edit in {**edits, **job.joint_passes}.items()]
        self.passes += job.late_passes.passes
        self.generate_code = job.generator.compile
        self.quantized: fx.GraphModule | None = None  # the forward graph after all passes, if it computes with codes

    @functools.cached_property
    def comparator(self) -> Comparator:
        fakes = [self.recording.fakes, *map(value_of, self._nodes_of_bodies)]
        dtypes = {fake.dtype for fake in leaves(fakes, Tensor)}
        depths: dict[Node, int] = {}
        for node, (args, _, operands) in self.recording.arguments.items():
            rounds = 0 if not operands or is_view(node) or is_backward(node) else _roundings(node, args)
            depths[node] = rounds + max(map(depths.__getitem__, operands), default=0)
        precision = coarsest([*dtypes, self.options.dtype])
        return Comparator(precision, self.options.rtol, self.options.atol, max(depths.values(), default=0))

    @functools.cached_property
    def _nodes_of_bodies(self) -> list[Node]:
        bodies = {each for args, _, _ in self.recording.arguments.values() for each in args[:3] if type(each) is Body}
        return [node for body in bodies for node in nested_nodes(body.graph)]

    @functools.cached_property
    def fits_in_memory(self) -> bool:
        """Whether eager could hold the largest value, which fused code may never materialize."""
        recording = self.recording
        computed = recording.tensors_among(filter(recording.operands, recording.nodes))
        sizes = [recording.allocated_bytes(node) for node in computed if recording.fakes[node].device.type == "cpu"]
        return LIVE_COPIES * max(sizes, default=0) < current_platform().physical_memory()

    @functools.cached_property
    def needs_tape(self) -> bool:
        """Whether the graph has effects that a private generator does not make repeatable."""
        for node in (*self.effects, *filter(has_effect, self._nodes_of_bodies)):
            op: Any = node.target
            args, kwargs, _ = self.recording.arguments.get(node) or Arguments.of(node)
            if (
                op not in (*REGIONS, random_state)
                and not draws(op, args, kwargs)
                and (not op_name(node) or is_foreign(op))
            ):
                return True
        return False

    def replay_forward(self, call: RepeatableCall, also: Sequence[Node] = ()) -> tuple[Values, bool]:
        """Return the values of the inputs, the forward effects and `also`, and whether the draws were the call's."""
        effects = [node for node in self.effects if not is_backward(node)]
        with call.modes.installed(), call.replaying(), plain_modes():
            values = self.recording.evaluate([*effects, *also], dict(zip(self.inputs, call.inputs)))
            return values, call.drew_alone(call.random.now())

    def case(self, given: Values, outputs: Sequence[Node], writes: Mapping[Node, Node]) -> Case:
        """Return a case that can run any number of times: the results of effects, which are `given`, are its inputs."""
        recording = self.recording
        inputs = {}
        for node, (args, _, _) in recording.arguments.items():
            if node.target is operator.getitem and isinstance(given.get(args[0]), (tuple, list)):
                inputs[node] = _as_declared(node, given[args[0]][args[1]])
            elif node in given and isinstance(given[node], (Tensor, int, float)):
                inputs[node] = _as_declared(node, given[node])
        operands = [each for node in self.effects if node in given for each in recording.operands(node)]
        outputs = [*outputs, *(node for node in recording.tensors_among(operands) if node not in inputs)]
        return Case(recording, inputs, tuple(dict.fromkeys(outputs)), writes).without_unused_inputs()

    def case_without_values(self) -> Case:
        """Return the whole graph as a case that can be compiled, but not run."""
        inputs = dict.fromkeys(node for node in self.recording.nodes if node.op == "placeholder")
        outputs = self.recording.tensors_among([*self.results, *self.gradients, *self.effects])
        return Case(self.recording, inputs, tuple(outputs), self.writes)
