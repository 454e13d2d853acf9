"""Gives a reference backward pass the forward values that it reads, without holding them all at once."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from firesteel.graph.geometry import estimated_bytes
from firesteel.graph.nodes import is_view
from firesteel.support.fx_nodes import has_effect
from firesteel.verify.bisect.cases import Recording, Values

SECTION_BYTES = 2 << 20  # a forward pass with n times this much to keep is cut into the root of n sections


class ForwardValues:
    """The forward pass runs once for what crosses between its sections, and each section again when it is read.

    `start` gives the inputs, the results of all effects, and the values of the nodes that it is passed.
    """

    def __init__(self, recording: Recording, readers: Counter[Node], start: Callable[[Sequence[Node]], Values]):
        self._recording, self._readers = recording, readers
        given = {node for node in recording.steps if node.op == "placeholder" or has_effect(node)}
        nodes = recording.needed(readers, given)
        sizes = [self._bytes(node) for node in nodes]
        share = math.sqrt(max(sum(sizes), SECTION_BYTES) * SECTION_BYTES) + 1
        self._section = {node: int(total // share) for node, total in zip(nodes, itertools.accumulate(sizes))}
        self._nodes = {number: list(group) for number, group in itertools.groupby(nodes, self._section.get)}
        crossing = [
            operand
            for node, number in self._section.items()
            for operand in recording.steps[node].operands
            if self._section.get(operand, number) != number
        ]
        self._kept, self._ready = start(crossing), Values()

    def _bytes(self, node: Node) -> int:
        value = self._recording.steps[node].value
        return estimated_bytes(value) if isinstance(value, Tensor) and not is_view(node) else 0

    def take(self, node: Node) -> Any:
        """Each of its `readers` may ask once."""
        self._readers[node] -= 1
        if node in self._kept:
            return self._kept[node]
        if node not in self._ready:
            nodes = [each for each in self._nodes[self._section[node]] if each not in self._kept]
            wanted = {each for each in nodes if self._readers[each] > 0} | {node}
            self._ready.update(self._recording.run(nodes, self._kept.__getitem__, wanted))
        return self._ready[node] if self._readers[node] > 0 else self._ready.pop(node)
