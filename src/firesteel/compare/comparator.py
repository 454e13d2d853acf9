"""Decides whether a result equals a reference's but for rounding."""

from __future__ import annotations

import contextlib
import enum
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from firesteel.compare.reruns import InFloat64, Tape, WithNoise, is_random
from firesteel.compare.tolerance import Deviation, Difference, Tolerance, difference, pairs, rms, tensor_of
from firesteel.options import DTYPES
from firesteel.platform import is_out_of_memory
from firesteel.report.counters import count
from firesteel.support.interrupts import synchronous
from firesteel.support.records import record
from firesteel.support.strides import flat_view

RTOL = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
ROUNDING_MARGIN = 4  # times the error that rounding is seen to make, which a result may have
MOST_OUTLIER = 30  # times the tolerance
SIZE_SAMPLE = 4096  # elements of a tensor, from which its RMS is estimated
TENSOR_SAMPLE = 64  # tensors of a result, from which their median is
SLIGHT = 0.02  # relative RMS; an error beyond this leaves room for a fault to hide behind it


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    """Return the float type among these that has the fewest digits."""
    floats = {dtype.to_real() for dtype in dtypes if dtype is not None} & set(DTYPES)
    return max(floats, key=RTOL.__getitem__, default=torch.float64)


class Verdict(enum.Enum):
    SAME = enum.auto()
    UNSURE = enum.auto()  # rounding alone could make this large a difference, as it does by tipping a near tie
    WRONG = enum.auto()


class Comparison(NamedTuple):
    verdict: Verdict
    difference: Difference | None = None


@record
class Comparator:
    precision: torch.dtype  # the coarsest type that the program computes in
    rtol: float | None = None
    atol: float | None = None
    depth: int = 0  # the most operators that round, on any path through the program

    def tolerance(self, floor: float = 0.0) -> Tolerance:
        rtol = RTOL[self.precision] if self.rtol is None else self.rtol
        if self.atol is not None:
            return Tolerance(rtol, self.atol)
        if self.rtol is not None:
            return Tolerance(rtol, floor, rtol)
        # The errors of long sums have heavy tails, where a fault is either widespread or gross.
        outliers = min(max(SLIGHT / rtol, 1), MOST_OUTLIER)
        # Eager rounds each 16-bit result, where fused code keeps float32, so the two part as in a random walk.
        walk = torch.finfo(self.precision).eps / 4 * math.sqrt(self.depth) if self.precision.itemsize == 2 else 0.0
        return Tolerance(rtol, floor, rtol, outliers, drift=min(walk, rtol))

    def agrees(self, actual: Any, expected: Any) -> bool:
        """Tell whether a result is within the plain tolerance."""
        return not any(difference(pair, self.tolerance()) for pair in pairs(actual, expected, ""))

    def compare(self, actual: Any, expected: Any, rerun: Callable[[], Any], floor: float = 0.0) -> Comparison:
        """Compare two nested results. `rerun` computes `expected` again, if the tolerance is missed."""
        tolerance = self.tolerance(floor)
        misses = {}
        for pair in pairs(actual, expected, ""):
            if (found := difference(pair, tolerance)) is not None:
                ours, theirs = tensor_of(pair.actual), tensor_of(pair.expected)
                if pair.structure or ours is None or theirs is None or ours.dtype != theirs.dtype:
                    return Comparison(Verdict.WRONG, found)
                misses[pair.path] = _Miss(ours, theirs, found)
        return self._explain_by_rounding(misses, expected, rerun, floor) if misses else Comparison(Verdict.SAME)

    def _explain_by_rounding(
        self, misses: dict[str, _Miss], expected: Any, rerun: Callable[[], Any], floor: float
    ) -> Comparison:
        """Rerun the reference with noise and in float64, to learn whether rounding alone explains the misses."""

        def results(*modes: Any) -> list[tuple[str, torch.Tensor]]:
            """Return the missed results under these modes, or none if an operator refuses them or a perturbed index."""
            try:
                with contextlib.ExitStack() as stack:
                    for mode in modes:
                        stack.enter_context(mode)
                    again = rerun()
            except synchronous(RuntimeError, IndexError, ValueError) as error:
                if is_out_of_memory(error):  # without these runs, a miss would be taken for a fault
                    raise
                return []
            found = [(pair.path, pair.actual) for pair in pairs(again, expected, "") if pair.path in misses]
            return [(path, tensor) for path, value in found if (tensor := tensor_of(value)) is not None]

        count("results_in_doubt")
        narrow = torch.finfo(self.precision).eps if self.precision.itemsize == 2 else 0.0
        share = max(SLIGHT, ROUNDING_MARGIN * RTOL[self.precision])
        floor = max(floor, RTOL[torch.float32] * typical_size(expected))
        for seed, sign in ((1, 1), (1, -1), (2, 1), (2, -1)):
            for path, noisy in results(WithNoise(seed, sign, narrow)):
                miss = misses[path]
                miss.spread = max(miss.spread, miss.distance_of(noisy))
                is_slight = miss.dtype.is_floating_point and miss.error <= max(share * rms(miss.expected), floor)
                if miss.is_within_spread() and is_slight:
                    del misses[path]
            if misses and (seed, sign) == (1, -1):
                draws = Tape(is_random)  # a wider type would take other numbers from the stream
                results(draws.playing())
                for path, exact in results(draws.playing(), InFloat64()):
                    if misses[path].is_as_accurate(exact):
                        del misses[path]
            if not misses:
                return Comparison(Verdict.SAME)
        wrong = [miss for miss in misses.values() if not miss.is_within_spread()]
        return Comparison(Verdict.WRONG if wrong else Verdict.UNSURE, (wrong or [*misses.values()])[0].difference)


def typical_size(results: Any) -> float:
    """Return the median RMS of the float tensors in a result. One that should be zero is small beside this."""
    tensors = [pair.expected for pair in pairs(results, results) if isinstance(pair.expected, torch.Tensor)]
    floats = [each for each in tensors if each.is_floating_point() and each.numel() and not each.is_meta]
    samples = map(flat_view, floats[:: len(floats) // TENSOR_SAMPLE | 1])
    sizes = sorted(rms(each[:: len(each) // SIZE_SAMPLE | 1]) for each in samples)
    return sizes[(len(sizes) - 1) // 2] if len(sizes) > 2 else 0.0


class _Miss(Deviation):
    """A tensor that misses the tolerance."""

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor, found: Difference) -> None:
        super().__init__(actual, expected)
        self.difference = found
        self.dtype = expected.dtype
        self.error = self.distance_of(actual)
        self.spread = 0.0  # the farthest that noise has moved the expected result

    def is_within_spread(self) -> bool:
        return self.error <= ROUNDING_MARGIN * self.spread

    def is_as_accurate(self, exact: torch.Tensor) -> bool:
        if not exact.shape == self.actual.shape == self.expected.shape:
            return False
        if not self.dtype.is_floating_point:
            return torch.equal(self.actual, exact)
        ours, theirs = self.errors_from(exact)
        size = rms(self._masked(exact))
        # Where eager's result is mostly error, one that is no worse may still be wrong for another reason.
        return ours <= min(ROUNDING_MARGIN * theirs, SLIGHT * size) + torch.finfo(self.dtype).eps * size
