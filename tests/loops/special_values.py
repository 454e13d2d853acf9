"""Values that compiled code is apt to get wrong, for the later calls of the fuzzer and the operator sweep."""

import math

import torch


def _among(*numbers, share):
    def sprinkle(x, generator):
        picks = torch.tensor(numbers, dtype=x.dtype)[torch.randint(len(numbers), x.shape, generator=generator)]
        draws = torch.rand(x.shape, generator=generator)
        return picks.where(draws <= max(share, draws.min() if x.numel() else 0), x)

    return sprinkle


def _scaled(exponent):
    """By a power of two, whose square is beyond the dtype's range."""
    return lambda x, _: x * 2.0 ** round(exponent * math.log2(torch.finfo(x.dtype).max))


def _extremes(x, generator):
    limits = torch.finfo(x.dtype)
    return _among(limits.max, limits.min, limits.tiny, -limits.tiny / 4, share=0)(x, generator)


KINDS = {
    "nan": _among(math.nan, share=0.02),
    "inf": _among(math.inf, share=0.02),
    "-inf": _among(-math.inf, share=0.3),
    "zeros": _among(0.0, -0.0, share=0.7),
    "mask": _among(0.0, 1.0, share=1),
    "edges": _among(0.0, -0.0, 1, -1, 0.5, -2.5, 3, -3, 100, -100, math.inf, -math.inf, math.nan, share=1),
    "equal": _among(1000.1, share=1),
    "huge": _scaled(0.57),
    "tiny": _scaled(-0.65),
    "extremes": _extremes,
}


def with_special_values(x, kind, generator):
    """The values of `x`, changed as `kind` says if they are floats."""
    return KINDS[kind](x, generator) if x.is_floating_point() else x
