"""A segment's graph, as the check against real Python sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import torch

from firesteel.compare.calls import Call, Outcome
from firesteel.compare.comparator import Comparator, coarsest
from firesteel.errors import FiresteelError
from firesteel.runtime.artifact import CompiledGraph, Run
from firesteel.runtime.transactions.random_streams import RandomState


@runtime_checkable
class Candidate(Protocol):
    """A graph that has yet to pass. The graph stage's `Trial` is one."""

    judge: Comparator

    def begin(self, inputs: Sequence[Any]) -> Any:
        """Give the `Call` for these inputs, or None if the graph cannot be run twice."""

    def with_backward_checked(self, call: Any) -> Run:
        """Give the compiled code."""

    def captured(self, *inputs: Any) -> tuple[Any, ...]: ...

    def fault(
        self, call: Any, inputs: Sequence[Any], actual: Outcome | Exception, expected: Outcome | Exception
    ) -> FiresteelError | None:
        """Compare the compiled code's outcome with the captured graph's."""

    def passed(self) -> None: ...

    def fail(self, fault: FiresteelError) -> None: ...


class AsCaptured:
    """A graph that runs operator by operator, or the lack of a graph. Only capture can be at fault."""

    def __init__(self, graph: CompiledGraph | None) -> None:
        self._graph = graph or CompiledGraph(lambda: ())
        self.judge = Comparator(torch.float64)

    def begin(self, inputs: Sequence[Any]) -> Call | None:
        graph = self._graph
        if not RandomState(graph.streams).can_be_replayed:
            return None
        self.judge = Comparator(coarsest(getattr(each, "dtype", None) for each in inputs))
        return Call(inputs, sorted(graph.written), graph.streams, taped=False)

    def with_backward_checked(self, call: Call) -> Run:
        return self.captured

    def captured(self, *inputs: Any) -> tuple[Any, ...]:
        return self._graph.run(*inputs)

    def fault(self, *compared: Any) -> None:
        return None

    def passed(self) -> None:
        pass

    def fail(self, fault: FiresteelError) -> None:
        raise AssertionError("it reports no fault")
