"""What the compiles at one site have seen. It decides which sizes and numbers the next variant makes symbolic."""

import marshal
from dataclasses import dataclass, field
from typing import Any, TypedDict


class SeenTensor(TypedDict):
    shapes: list[list[int]]  # distinct, oldest first
    strides: list[list[int]]  # [dimension, stride] that no size explained
    dynamic: list[int]  # dimensions that were marked, or guessed, to change
    bounds: list[list[Any]]  # [dimension, least, greatest] of the last marks


@dataclass
class History:
    # These three go to the disk cache. A source may hold a private key, so their keys are digests.
    tensors: dict[str, SeenTensor] = field(default_factory=dict)
    numbers: dict[str, list[str | bytes]] = field(default_factory=dict)  # a private one is a salted digest, as bytes
    changing_sizes: list[int] = field(default_factory=list)
    # These two are of addresses, and stay in the process. Their keys are the texts of sources.
    weight_states: dict[str, list[list[int]]] = field(default_factory=dict)
    set_orders: dict[str, list[list[int]]] = field(default_factory=dict)

    def dumps(self) -> bytes:
        """Serialize for other processes. They cannot recognize a private number, only that it changed."""
        numbers = {key: seen for key, seen in self.numbers.items() if len(seen) > 1 or isinstance(seen[0], str)}
        return marshal.dumps((self.tensors, numbers, self.changing_sizes))

    def learn(self, dumped: bytes) -> None:
        """Add what another process saw, where this one has seen nothing."""
        tensors, numbers, changing_sizes = marshal.loads(dumped)
        self.tensors = tensors | self.tensors
        self.numbers = numbers | self.numbers
        self.changing_sizes = self.changing_sizes or changing_sizes
