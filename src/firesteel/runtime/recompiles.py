"""Decides whether a site may have another variant.

`recompile_limit` is there to catch one thing that keeps changing. A library model is called in many ways, each of which
costs a variant for a reason of its own. So the limit holds for each cause, and a multiple of it for all together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from firesteel.options import Options
from firesteel.report.journal import FailedGuard
from firesteel.runtime.segment import Segment

IN_ALL = 4  # times the limit


class Miss(NamedTuple):
    """A variant that a call did not meet, and the line of the guard that failed."""

    segment: Segment
    line: int

    @property
    def cause(self) -> Hashable:
        """What the guard looks at, and the user's line that made it look."""
        note = self.segment.guards.get(self.line)
        return note and (note.subject, note.cause[-1:])


def nearest(misses: Sequence[Miss]) -> Miss:
    """The variant that passed the most guards differs least from the call."""
    return max(misses, key=lambda miss: miss.line)


def least_limit(variants: Sequence[Segment], compiled: int, cause: Hashable) -> int:
    """Return the least limit that allows one more variant. Those that share a graph count only towards the total."""
    caused = sum(each.cause == cause and not each.shares_graph for each in variants)
    graphs = min(caused + 2, compiled + 1)  # with the new one, and the one that the cause first changed from
    return max(graphs, compiled // IN_ALL + 1)


def explain_limit(name: str, options: Options, misses: Sequence[Miss], inputs: tuple[Any, ...]) -> str:
    from firesteel.guards.advice import advice_on

    text = f"{name} has reached recompile_limit={options.recompile_limit}."
    counts = Counter(miss.segment.cause for miss in misses)
    if not (worded := [miss for miss in misses if miss.cause]):
        return f"{text} Raise it to compile more variants."
    segment, line = max(worded, key=lambda miss: (counts[miss.cause], miss.line))
    failed: FailedGuard = segment.guards.failure(line, segment.namespace, inputs)
    advice = advice_on(segment.guards.by_line[line].guard, options)
    return f"{text} The guard that keeps failing: {failed}\n{advice}, or raise recompile_limit."
