"""Looks for sizes in the marked ranges that no case serves yet, and traces a case for each.

The search only decides how much an export accepts. What it misses is refused by the export's conditions at run time.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from firesteel.errors import warn
from firesteel.exporting.arguments import Dimension, ExampleCall, Point
from firesteel.exporting.cases import Case, RefusedError
from firesteel.exporting.domains import value_at
from firesteel.loops.ir import index as ix
from firesteel.report.journal import Break
from firesteel.support.interrupts import synchronous

MOST_CASES = 8
MOST_POINTS = 20_000  # that are tested against the cases, in one round
MOST_BYTES = 1 << 30  # of the arguments at a point. They are never written
TYPICAL_SIZE = 16  # for a dimension whose example is 1

Trace = Callable[[Point], Case]


def describe(point: Point) -> str:
    return ", ".join(f"{name} = {size}" for name, size in point.items())


def cover(call: ExampleCall, trace: Trace) -> list[Case]:
    """Give the cases, the most general first."""
    cases = _first_cases(call, trace)
    base, failing = cases[0].point, list[Point]()  # the sizes, among those of a point, at which the model raises
    seen: set[tuple[int, ...]] = set()

    def is_new(point: Point) -> bool:
        if (sizes := tuple(point.values())) in seen:
            return False
        seen.add(sizes)
        is_known_to_fail = any(each.items() <= point.items() for each in failing)
        return not (is_known_to_fail or any(each.domain.holds(point) for each in cases))

    def candidates() -> Iterator[Point]:
        """The nearest come first. So if the cases run out, the sizes that are left are the least likely."""
        points = (each for it in groupings for each in itertools.islice(_points(call, cases, it), MOST_POINTS))
        distance = lambda point: sorted((abs(math.log(point[name] / base[name])) for name in base), reverse=True)
        return filter(is_new, sorted(points, key=distance))

    groupings = _alike(call, cases[0]), _independent(call, cases[0])
    points = candidates()
    while point := next(points, None):
        if len(cases) == MOST_CASES:
            _give_up(call, cases, point)
            break
        try:
            cases.append(trace(point))
            assert cases[-1].domain.holds(point), f"the case for {point} serves only {cases[-1].domain}"
            points = candidates()
        except synchronous(RefusedError) as refusal:
            if not refusal.raises:
                hint = "Narrow the range with mark_dynamic, if such sizes are not needed."
                causes = [Break(f"where {describe(point)}, {why}", own or hint, at) for why, own, at in refusal.causes]
                raise RefusedError(causes) from None
            failing.append({name: size for name, size in point.items() if size != base[name]})
    return cases


def _first_cases(call: ExampleCall, trace: Trace) -> list[Case]:
    """A size of 1 is traced as a constant, and so says nothing of how the sizes are related."""
    example = trace(call.example)
    general = {
        each.name: each.example if each.example > 1 else min(TYPICAL_SIZE, each.high) for each in call.dimensions
    }
    if example.domain.holds(general):
        return [example]
    try:
        case = trace(general)
    except synchronous(RefusedError):  # the search comes to it again
        return [example]
    return [case] if case.domain.holds(call.example) else [case, example]


def _points(call: ExampleCall, cases: Sequence[Case], groups: Sequence[Sequence[Dimension]]) -> Iterator[Point]:
    """Vary the first case's point: one group of dimensions at a time, then two, and so on."""
    choices = [_sizes_to_try(group, cases) for group in groups]
    for count in range(1, len(groups) + 1):
        for chosen in itertools.combinations(range(len(groups)), count):
            for sizes in itertools.product(*(choices[at] for at in chosen)):
                point = _completed(
                    cases[0], {each.name: size for at, size in zip(chosen, sizes) for each in groups[at]}
                )
                total = sum(math.prod(each.shape_at(point)) * each.example.itemsize for each in call.arguments)
                if total <= MOST_BYTES and all(each.low <= point[each.name] <= each.high for each in call.dimensions):
                    yield point


def _followers(case: Case) -> dict[str, ix.Index]:
    return {name: size for name, size in case.domain.equal.items() if not isinstance(size, int)}


def _completed(case: Case, changes: Point) -> Point:
    point = {**case.point, **changes}
    return point | {name: value_at(size, point) for name, size in _followers(case).items()}


def _alike(call: ExampleCall, case: Case) -> list[list[Dimension]]:
    """Dimensions that are marked alike most likely change together, as those of tokens and of their mask do."""
    groups = defaultdict(list)
    for each in call.dimensions:
        if each.name not in _followers(case):
            groups[each.axis, each.low, each.high, each.example].append(each)
    return list(groups.values())


def _independent(call: ExampleCall, case: Case) -> list[list[Dimension]]:
    """Split the groups in which each member may exceed the others. Only a run shows whether an index forbids that."""

    def may_exceed(dimension: Dimension, group: Sequence[Dimension]) -> bool:
        small = max(case.domain.ranges[dimension.name][0], 2)
        point = _completed(case, {each.name: small + (each is dimension) for each in group})
        return case.domain.holds(point) and case.passes_checks(point)

    is_loose = lambda group: len(group) > 1 and all(may_exceed(each, group) for each in group)
    return [part for group in _alike(call, case) for part in ([[it] for it in group] if is_loose(group) else [group])]


def _sizes_to_try(group: Sequence[Dimension], cases: Sequence[Case]) -> list[int]:
    """The ends of the range, the neighbours of what has been traced, and those of each number in a guard."""
    names, low, high = {each.name for each in group}, group[0].low, group[0].high
    centres = [case.point[name] + step for case in cases for name in names for step in (-1, 0, 1, 2)]
    centres += [end for case in cases for name in names for end in case.domain.ranges[name]]
    margins = [each.margin for case in cases for each in case.domain.conditions]
    relevant = [margin for margin in margins if names & {each.name for each in ix.symbols_of(margin)}]
    centres += [abs(coefficient) for margin in relevant for _, coefficient in ix.nested_terms(margin)]
    own = cases[0].point[group[0].name]
    sizes = {low, high, 2 * own, *(centre + step for centre in centres for step in (-1, 0, 1))} - {own}
    return sorted(size for size in sizes if low <= size <= high)


def _give_up(call: ExampleCall, cases: Sequence[Case], point: Point) -> None:
    for name in point:
        fixing = [case.domain for case in cases if isinstance(size := case.domain.equal.get(name), int) and size > 1]
        if len({each.equal[name] for each in fixing}) > 2:
            reason = f"it needs other code for each value of {name}, and an export holds at most {MOST_CASES} cases"
            hint = "Leave that dimension unmarked, or give it a narrower range."
            raise RefusedError([Break(reason, hint, fixing[0].fixed_by.get(name, ()))])
    warn(f"The export has its {MOST_CASES} cases, so it refuses some sizes in the marked ranges, as {describe(point)}.")
