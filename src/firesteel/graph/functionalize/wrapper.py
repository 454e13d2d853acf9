"""The Python around a functional graph, which gives back what the functional form leaves out.

That is: outputs that are views or are one object, writes to inputs that autograd must see, changed
input geometry, the modes at the end, and the random state after a failure.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.graph.functionalize.aliasing import Storage
from firesteel.graph.functionalize.trace import Input, Trace
from firesteel.graph.geometry import dense_order
from firesteel.graph.nodes import UnsupportedError
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.modes import change_modes
from firesteel.runtime.ops.partial_writes import update, updates_between
from firesteel.runtime.transactions.random_streams import RandomState, Stream
from firesteel.runtime.transactions.rollback import check_history_writable, check_writable, take_back_draws
from firesteel.support.source import SourceWriter, indented
from firesteel.torch_api import autograd
from firesteel.torch_api.symbolic import SYMBOLIC


class Code(NamedTuple):
    """Text that is Python already."""

    text: str


def gains_history(given: Input) -> bool:
    """Whether autograd recorded a write to an input."""
    return given.alias is not None and given.value.grad_fn is not given.history


def leaving_with_history(trace: Trace) -> list[Tensor]:
    """The tensors from which a backward pass through the graph can start."""
    inputs = {id(each.value) for each in trace.inputs}
    outputs = [each for each in trace.outputs if isinstance(each, Tensor) and id(each) not in inputs]
    for output in outputs:
        if output.requires_grad and autograd.view_base(output).is_leaf and id(autograd.view_base(output)) not in inputs:
            raise UnsupportedError("the graph makes a new leaf that requires gradients")
    for given in trace.inputs:
        if given.alias is not None and given.value.is_leaf and given.value.requires_grad != given.requires_grad:
            raise UnsupportedError("the graph changes whether an input requires gradients")
    rewritten = [each.value for each in trace.inputs if gains_history(each)]
    return rewritten + [each for each in outputs if each.grad_fn is not None]


class Boundary:
    """Collects the results that the functional graph must give, and the statements that use them."""

    def __init__(self, trace: Trace, kept: Collection[Storage]) -> None:
        self.trace, self.memory = trace, trace.memory
        self.results: list[Node] = []
        self.writer = SourceWriter(self._special)
        self.preamble: list[str] = []  # at module level
        self.before: list[str] = []
        self.with_history: list[str] = []  # after the call, with gradients enabled
        self.after: list[str] = []
        self.storage_of_result: dict[int, Storage] = {}
        self._kept = kept
        self._names = {id(each.value): f"x{at}" for at, each in enumerate(trace.inputs)}
        self._roots = {each.alias.storage: f"x{at}" for at, each in enumerate(trace.inputs) if each.alias}
        tensors = {id(each): each for each in trace.outputs if isinstance(each, Tensor)}
        self._sharers = Counter(self.memory[each].storage for each in tensors.values())
        self.written = [at for at, each in enumerate(trace.inputs) if each.alias and each.alias.storage.writes]
        self.rewritten = [at for at, each in enumerate(trace.inputs) if gains_history(each)]
        self._returned = ""

    # Naming values

    def result(self, node: Node) -> str:
        self.results.append(node)
        return f"r{len(self.results) - 1}"

    def root(self, tensor: Tensor) -> str:
        """The name of the whole storage behind a tensor."""
        root = self.memory[tensor].root
        return self._roots.get(root.storage) or self.final_value(tensor)

    def final_value(self, tensor: Tensor) -> str:
        """Ask the graph for the value that a tensor's storage ends with."""
        root = self.memory[tensor].root
        if (at := root.storage.input) is not None:
            if (updates := updates_between(self.trace.inputs[at].node, self.memory.read(root))) is not None:
                return self._updated_in_place(at, updates)
        self.storage_of_result[len(self.results)] = root.storage
        name = self.result(self.memory.read(root))
        self._roots.setdefault(root.storage, name)
        return name

    def _updated_in_place(self, at: int, updates: list[Node]) -> str:
        """Have ATen write the parts of an input, and name an alias of it. A `copy_` from that only records history."""
        for each in updates:
            args, kwargs = map_arg((each.args[2:], each.kwargs), lambda node: Code(self.result(node)))
            self.after.append(self.writer.call(update, (Code(f"x{at}.data"), *args), kwargs))
        self.with_history.append(f"w{at} = x{at}.data")
        return f"w{at}"

    def name(self, tensor: Tensor) -> str:
        """The name of the real tensor that a fake one stands for."""
        if id(tensor) not in self._names:
            self._names[id(tensor)] = self._introduce(tensor)
        return self._names[id(tensor)]

    def _introduce(self, tensor: Tensor) -> str:
        alias = self.memory[tensor]
        storage = alias.storage
        if alias.parent is None:
            return self.root(tensor)
        alone = self._sharers[storage] == 1 and storage not in self._roots and storage not in self._kept
        if alone and not tensor.requires_grad and dense_order(tensor) is not None:
            self.storage_of_result[len(self.results)] = storage
            return self.result(self.trace.builder.fit(self.memory.read(alias), alias.geometry))
        name = f"v{len(self._names)}"
        if tensor.grad_fn is None:
            self.after.append(f"{name} = {self.view(tensor)}{'' if tensor.requires_grad else self._detach(storage)}")
        else:
            self.with_history.append(f"{name} = {self.view(tensor, autograd.view_base(tensor))}")
        return name

    def set_apart(self, tensor: Tensor) -> str:
        """Name a tensor that lies in another's memory, though autograd does not know it for a view."""
        return self._names.setdefault(id(tensor), f"h{len(self._names)}")

    def view(self, tensor: Tensor, base: Tensor | None = None) -> str:
        """The expression that takes a tensor afresh from its storage, or from a base whose history it shares."""
        lineage = list(self.memory[tensor].lineage())
        if base is None or self.memory[base].parent is None:
            text = self.root(tensor)
        elif self.memory[base] in lineage:
            text, lineage = self._names[id(base)], lineage[: lineage.index(self.memory[base])]
        else:
            raise UnsupportedError("a view leaves the graph after its base changed shape")
        for alias in reversed(lineage):
            if alias.step is not None:
                text = self.writer.call(alias.step.op, (Code(text), *alias.step.args))
        return text

    def _detach(self, storage: Storage) -> str:
        may_require_grad = storage.input is None or self.trace.inputs[storage.input].value.requires_grad
        return ".detach()" if may_require_grad and any(each.requires_grad for each in self.trace.inputs) else ""

    def _special(self, value: Any) -> str | None:
        if isinstance(value, Code):
            return value.text
        if isinstance(value, Tensor):
            return self.name(value)
        if not isinstance(value, SYMBOLIC):
            return None
        node = self.trace.builder.scalar(value)
        if not isinstance(node, Node):
            return self.writer.format(node)
        given = next((at for at, each in enumerate(self.trace.inputs) if each.node is node), None)
        return self.result(node) if given is None else f"x{given}"

    # The end of the call

    def close(self) -> dict[Node, Node]:
        """Name the outputs, and give the new value of each input that the graph itself writes."""
        self._returned = self.writer.format(tuple(self.trace.outputs))
        writes = {}
        for at, given in enumerate(self.trace.inputs):
            if given.alias is None:
                continue
            if at in self.written and at not in self.rewritten:
                writes[given.node] = self.memory.read(given.alias)
            if self.memory[given.value] is not given.alias:
                if given.value.requires_grad:
                    raise UnsupportedError("the shape of an input that requires gradients changes in place")
                self.after.append(f"shape{at} = {self.view(given.value)}")
                self.after.append(f"x{at}.as_strided_(shape{at}.shape, shape{at}.stride(), shape{at}.storage_offset())")
        self.after.sort(key=lambda statement: ".as_strided_(" in statement)  # every view is of the old geometry
        return writes

    def artifact(self, parts: Mapping[str, Artifact], streams: tuple[Stream, ...]) -> Artifact:
        """The whole call, around `parts["forward"]`."""
        inputs = [f"x{at}" for at in range(len(self.trace.inputs))]
        results = [f"r{at}" for at in range(len(self.results))]
        call = f"forward({', '.join(map(self._argument, range(len(inputs))))})"
        body = self._within_modes(f"{self.writer.format(tuple(map(Code, results)))} = {call}")
        if streams:
            body = [f"random = {self.writer.call(RandomState, [streams])}", "try:", *indented(body)]
            call_again = [Code("random"), Code("error"), Code("run"), tuple(map(Code, inputs)), tuple(self.written)]
            body += ["except Exception as error:", f"    {self.writer.call(take_back_draws, call_again)}", "    raise"]
        body = [*self._checks(), *self.before, *body, *self._final_modes()]
        if len(body) == 1 and self._returned == self.writer.format(tuple(map(Code, results))) and ".data" not in call:
            return parts["forward"]
        lines = [*self.preamble, "", f"def run({', '.join(inputs)}):", *indented([*body, f"return {self._returned}"])]
        source = self.writer.header() + "\n".join(lines) + "\n"
        return Artifact(source, self.writer.constants, dict(parts), self.writer.live)

    def _argument(self, at: int) -> str:
        """Eager counts no version for a write through `.data`, or to the statistics of a batch norm."""
        given = self.trace.inputs[at]
        unnoticed = at in self.written and autograd.version(given.value) == given.version
        return f"x{at}.data" if unnoticed and not torch.is_inference_mode_enabled() else f"x{at}"

    def _checks(self) -> list[str]:
        checks = []
        if self.written and not torch.is_inference_mode_enabled():
            checks.append(self.writer.call(check_writable, [Code(f"x{at}") for at in self.written]))
        if self.rewritten:
            checks.append(self.writer.call(check_history_writable, [Code(f"x{at}") for at in self.rewritten]))
        return checks

    def _within_modes(self, call: str) -> list[str]:
        start, lines = self.trace.start, [call]
        if any(enabled for enabled, _ in start.autocast):
            lines = [f"with {self.writer.call(autograd.autocast_disabled)}:", *indented(lines)]
        kinds = {storage.inference for storage in self.storage_of_result.values()}
        if kinds - {torch.is_inference_mode_enabled()}:
            if len(kinds) > 1 or self.with_history or kinds == {False}:
                raise UnsupportedError("only some of the graph runs in inference mode")
            lines = ["with torch.inference_mode():", *indented(lines)]
        if not self.with_history and not (start.grad and any(each.requires_grad for each in self.trace.inputs)):
            return lines + self.after

        def switch(enabled: bool) -> str:
            return self.writer.call(autograd.set_grad_enabled, [enabled])

        lines = [switch(False), *lines]
        lines += [switch(True), *self.with_history] if self.with_history else []
        lines += [switch(False)] * bool(self.with_history and self.after) + self.after
        return ["try:", *indented(lines), "finally:", f"    {switch(start.grad)}"]

    def _final_modes(self) -> list[str]:
        start, end = self.trace.start, self.trace.end
        if start == end:
            return []
        if start._replace(grad=end.grad) == end:
            return [self.writer.call(autograd.set_grad_enabled, [end.grad])]
        deeper = end.autocast_depth - start.autocast_depth
        return [self.writer.call(change_modes, [end.grad, end.autocast, end.autocast_cache, deeper])]
