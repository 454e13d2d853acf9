"""Runs NumPy code plainly and compiled, and compares values, types, layouts, aliasing, writes, warnings and errors."""

import warnings

import numpy as np
import torch

import firesteel

TOLERANCES = {2: 4e-3, 4: 2e-5, 8: 1e-11}


def flat(value):
    return [each for item in value for each in flat(item)] if isinstance(value, (tuple, list)) else [value]


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, (tuple, list)):
        for one, other in zip(got, want, strict=True):
            assert_same(one, other)
    elif isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, equal_nan=True)
    elif isinstance(want, (np.ndarray, np.generic, float)):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape, got.flags.writeable) == (want.dtype, want.shape, want.flags.writeable)
        assert want.size == 0 or all(a == b or n == 1 for a, b, n in zip(got.strides, want.strides, want.shape))
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=TOLERANCES[want.itemsize], atol=TOLERANCES[want.itemsize])
        else:
            np.testing.assert_array_equal(got, want)
    else:
        assert got == want


def observe(function, args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*args)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            result = f"{type(error).__name__}: {error}"
    arrays = [each for each in flat([result, args]) if isinstance(each, np.ndarray)]
    sharing = [(a is b, bool(np.shares_memory(a, b))) for at, a in enumerate(arrays) for b in arrays[:at]]
    return [result, list(args), sharing, [(str(each.message), each.filename, each.lineno) for each in caught]]


def agree(function, *makers, **options):
    """Each maker gives a call's arguments from a generator, and is used twice. Gives the compiler's counts."""
    fast, before = firesteel.compile(function, **options), firesteel.stats()
    for seed, make in enumerate(each for each in makers for _ in range(2)):
        got, want = (observe(each, make(np.random.default_rng(seed))) for each in (fast, function))
        assert_same(got, want)
    return firesteel.stats() - before


def one_graph(function, make, **options):
    counts = agree(function, make, fullgraph=True, **options)
    assert (counts["segments"], counts["graphs"], counts["reruns"]) == (1, 1, 0)
    assert counts["segments_verified"] == 1
    return counts
