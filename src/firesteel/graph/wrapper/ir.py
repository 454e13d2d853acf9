"""The wrapper around a functional graph."""

from __future__ import annotations

from typing import NamedTuple

from firesteel.graph.functionalize.wrapper import Boundary
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.transactions.random_streams import Stream


class Wrapper(NamedTuple):
    boundary: Boundary
    rebuilders: dict[str, Artifact]
    streams: tuple[Stream, ...]
