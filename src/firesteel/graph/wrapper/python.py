"""Prints a wrapper as Python."""

from __future__ import annotations

from collections.abc import Mapping

from firesteel.graph.functionalize.control_flow import adopt_branches
from firesteel.graph.wrapper.ir import Wrapper
from firesteel.runtime.artifact import Artifact


def print_wrapper(wrapper: Wrapper, parts: Mapping[str, Artifact]) -> Artifact:
    """Return the whole call. `parts` has the compiled code of "forward" and of each backward graph."""
    return adopt_branches(wrapper.boundary.artifact({**parts, **wrapper.rebuilders}, wrapper.streams))
