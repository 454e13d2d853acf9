"""Compiled code as plain data, which loads without any compiler stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from firesteel.runtime.cpu import pools
from firesteel.runtime.cpu.binding import NativeCode
from firesteel.runtime.prologue import Result, Step, Weight, run_prologue
from firesteel.support.interrupts import when_freed
from firesteel.support.records import record
from firesteel.support.source import execute

if TYPE_CHECKING:
    from firesteel.runtime.transactions.random_streams import Stream

Run = Callable[..., tuple[Any, ...]]


class Binding(NamedTuple):
    path: tuple[str, ...]  # of names among `parts`
    name: str
    value: Weight | Result


class Prologue(NamedTuple):
    steps: tuple[Step, ...]
    bindings: tuple[Binding, ...]


@record
class Artifact:
    """Python source that defines `run(*inputs)`, and the values of the global names that it uses."""

    source: str
    constants: Mapping[str, torch.Tensor] = field(default_factory=dict)
    parts: Mapping[str, Artifact] = field(default_factory=dict)  # each is bound to its own `run`
    live: Mapping[str, object] = field(default_factory=dict)  # objects of this process: not portable
    native: NativeCode | None = None  # machine code, and the names that the source calls it by
    prologue: Prologue | None = None  # makes the constants that come from frozen weights, those of its parts too

    def with_weights(self, weights: Sequence[torch.Tensor], checksums: Sequence[str]) -> Artifact:
        """Run the prologue, and return an artifact that has all its constants."""
        assert self.prologue is not None
        steps, bindings = self.prologue
        made = list(zip(bindings, run_prologue(steps, [each.value for each in bindings], weights, checksums)))

        def completed(part: Artifact, path: tuple[str, ...]) -> Artifact:
            constants = {**part.constants, **{each.name: tensor for each, tensor in made if each.path == path}}
            parts = {name: completed(each, (*path, name)) for name, each in part.parts.items()}
            return replace(part, constants=constants, parts=parts, prologue=None)

        return completed(self, ())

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
    checksums: tuple[str, ...] = ()  # of those, in order
