"""Draws eager's random numbers with native samplers, once a self-check has found them to match this build of torch.

A sampler advances the generator's own Mersenne twister under the generator's own lock, as ATen's kernels do. So it
needs no care for threads, interrupts or failed calls that an ATen call would not need.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.runtime.cpu.samplers import Sampler
from firesteel.runtime.transactions.random_streams import generator_in_use
from firesteel.torch_api.dispatch_modes import CPU, bypassing_modes

FEWEST = 64  # elements that repay a sampler's call
WIDE_RANGE = 1 << 28  # from here on, an integer takes two words
# Elements drawn in turn by the self-check. They cross refills of the twister, with and without a ragged end.
_TRIAL_COUNTS = 1003, 2048, 77
# The first uniform number of seed 0 is nearly 0 in this range, so even 16 bits show whether its multiply-add was fused.
_CANCELLING = -496.25659, 503.74341


class Distribution(NamedTuple):
    """Each has two parameters, of which it may ignore the second."""

    in_aten: Callable[..., Tensor]  # (tensor, a, b, generator)
    accepts: Callable[[Tensor, Any, Any], bool]  # ATen takes the rest, mostly to raise its error
    trials: Sequence[tuple[Any, Any]]
    has_integer_parameters: bool = False


def _fit(out: Tensor, *numbers: float) -> bool:
    return all(abs(each) <= torch.finfo(out.dtype).max for each in numbers)


def _integers(least_range: int, most_range: int, trials: Sequence[tuple[int, int]]) -> Distribution:
    def accepts(out: Tensor, low: int, high: int) -> bool:
        limits = torch.iinfo(out.dtype)
        return least_range <= high - low <= most_range and limits.min <= low and high <= min(limits.max + 1, 2**63 - 1)

    return Distribution(lambda out, low, high, source: out.random_(low, high, generator=source), accepts, trials, True)


DISTRIBUTIONS = {
    "uniform": Distribution(
        lambda out, low, high, source: out.uniform_(low, high, generator=source),
        lambda out, low, high: (low, high) == (0, 1) or (low <= high and _fit(out, low, high, high - low)),
        [_CANCELLING, (0, 1), (-0.7, 1.9), (1, 1 + 2**-21), (1, 1 + 2**-50)],  # narrow ones round to the upper bound
    ),
    "normal": Distribution(
        lambda out, mean, std, source: out.normal_(mean, std, generator=source),
        lambda out, mean, std: 0 <= std < math.inf and math.isfinite(mean) and out.is_contiguous(),
        [(0, 1), (0.3, 1.7)],
    ),
    "exponential": Distribution(
        lambda out, rate, _, source: out.exponential_(rate, generator=source),
        lambda out, rate, _: 0 < rate < math.inf,
        [(1, 0), (0.37, 0)],
    ),
    "bernoulli": Distribution(
        lambda out, probability, _, source: out.bernoulli_(probability, generator=source),
        lambda out, probability, _: 0 <= probability <= 1,
        [(0.9, 0), (0, 0), (1, 0)],
    ),
    "integers": _integers(1, WIDE_RANGE - 1, [(0, 100), (-7, 20), (0, WIDE_RANGE - 1)]),
    "wide_integers": _integers(WIDE_RANGE, 2**63 - 1, [(0, WIDE_RANGE), (-7, 2**30 + 5), (-(2**61), 2**62 + 9)]),
}

_verdicts: dict[str, bool] = {}  # by a sampler's name, which holds a digest of its code


def draw(
    distribution: str,
    dtype: torch.dtype,
    sizes: Sequence[int],
    strides: Sequence[int],
    a: float,
    b: float,
    generator: Generator | None,
    sampler: Sampler | None = None,
) -> Tensor:
    """Return a dense tensor that is filled as ATen's in-place operator would fill it. The target adds the `sampler`."""
    out = torch.empty_strided(sizes, strides, dtype=dtype, device=CPU)
    kind = DISTRIBUTIONS[distribution]
    source = generator_in_use(generator or torch.default_generator)
    if sampler and out.numel() >= FEWEST and source.device == CPU and kind.accepts(out, a, b):
        if (matches := _verdicts.get(sampler.name)) is None:
            matches = _verdicts[sampler.name] = _matches_aten(sampler, distribution, dtype)
        if matches:
            sampler.fill(out, source, a, b, kind.has_integer_parameters)
            return out
    return kind.in_aten(out, a, b, source)


def aten_fuses_multiply_add() -> bool:
    """Whether torch's compiler has contracted the arithmetic of its samplers, as GCC does and MSVC does not."""
    with bypassing_modes():
        fraction, scaled = (
            torch.empty(1, dtype=torch.float32, device=CPU).uniform_(*bounds, generator=Generator().manual_seed(0))
            for bounds in ((0, 1), _CANCELLING)
        )
        low, high = torch.tensor(_CANCELLING, dtype=torch.float32, device=CPU)
        return not torch.equal(scaled, fraction * (high - low) + low)


def _matches_aten(sampler: Sampler, distribution: str, dtype: torch.dtype) -> bool:
    """Draw both ways from private generators, and compare the bits and the states."""
    with bypassing_modes():
        matches = sampler.can_run() and all(_trial_results(sampler, DISTRIBUTIONS[distribution], dtype))
    if matches:
        count("samplers_verified")
    else:
        what = f"{distribution.replace('_', ' ')} in {dtype}"
        log("perf_hints", lambda: f"ATen draws random numbers ({what}), since this build's stream cannot be matched.")
    return matches


def _trial_results(sampler: Sampler, kind: Distribution, dtype: torch.dtype) -> list[bool]:
    ours, theirs = Generator().manual_seed(0), Generator().manual_seed(0)
    results = []
    for a, b in kind.trials:
        for length in _TRIAL_COUNTS:
            actual, expected = (torch.empty(length, dtype=dtype, device=CPU) for _ in range(2))
            if kind.accepts(actual, a, b):
                sampler.fill(actual, ours, a, b, kind.has_integer_parameters)
                kind.in_aten(expected, a, b, theirs)
                results.append(torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)))
    return [*results, torch.equal(ours.get_state(), theirs.get_state())]
