"""What capture hands to the check of a segment's first call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from firesteel.guards.sources import Source


@dataclass(frozen=True)
class Rehearsal:
    """A segment's body in a form that changes nothing: each write goes to a shadow copy of its object.

    `source` defines `rehearsal(*inputs, reads)`, where `reads` is what the segment's guards have read. That returns the
    graph's inputs, the places that are written, and `replay(copy_of, *outputs)`, which returns the segment's result.
    """

    source: str
    reached: dict[Source, object]  # the objects from outside that the trace saw, by their sources
    hooks_tensors: bool  # the segment puts hooks on tensors, which a rehearsal leaves out
    depends_on_compiling: bool  # the program was told that it is being compiled, as real Python will not be
