"""Compiled code as plain data, which loads without any compiler stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any

import torch

from firesteel.runtime.cpu import pools
from firesteel.runtime.cpu.binding import NativeCode
from firesteel.support.interrupts import when_freed
from firesteel.support.records import record
from firesteel.support.source import execute

if TYPE_CHECKING:
    from firesteel.runtime.transactions.random_streams import Stream

Run = Callable[..., tuple[Any, ...]]


@record
class Artifact:
    """Python source that defines `run(*inputs)`, and the values of the global names that it uses."""

    source: str
    constants: Mapping[str, torch.Tensor] = field(default_factory=dict)
    parts: Mapping[str, Artifact] = field(default_factory=dict)  # each is bound to its own `run`
    live: Mapping[str, object] = field(default_factory=dict)  # objects of this process: not portable
    native: NativeCode | None = None  # machine code, and the names that the source calls it by

    def load(self, overrides: Mapping[str, Run] | None = None) -> Run:
        """Run the source, and return its `run`. Each of `overrides` takes the place of a part, which is not loaded.

        An override of `run` serves the source's own uses of that name. The result is then in no reference cycle.
        """
        overrides = overrides or {}
        parts = {name: part.load() for name, part in self.parts.items() if name not in overrides}
        native = self.native.load() if self.native else {}
        names = {"torch": torch, **self.constants, **parts, **self.live, **native, **overrides}
        run: Run = execute(self.source, "graph", names)["run"]
        names.update(overrides)
        if self.native:  # arenas are shared, so those that other code needs are simply mapped again
            when_freed(run, pools.release_arenas)
        return run


@record
class CompiledGraph:
    """What a back end makes of one captured graph.

    A call is a transaction: it returns the graph's outputs, or raises with nothing changed that the
    user can see (inputs, random state, grad and autocast modes).
    """

    run: Run
    artifact: Artifact | None = None  # loads to `run`; None if the graph must not be stored
    written: frozenset[int] = frozenset()  # the positions of the inputs that it writes
    streams: tuple[Stream, ...] = ()  # the random streams that it may draw from
    frozen: frozenset[int] = frozenset()  # the positions of the inputs whose values were compiled in
