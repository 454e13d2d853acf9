"""Runs a program plainly and compiled, and compares all that can be seen of the results."""

import copy

import numpy as np
import torch

import firesteel


def assert_alike(got, want, tolerance=1e-4):
    assert type(got) is type(want)
    if isinstance(want, np.ndarray):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    elif isinstance(want, torch.Tensor):
        assert got.requires_grad == want.requires_grad
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
    elif isinstance(want, dict):
        assert_alike(list(got.items()), list(want.items()), tolerance)
    elif isinstance(want, (tuple, list)):
        for one, other in zip(got, want, strict=True):
            assert_alike(one, other, tolerance)
    elif isinstance(want, float):
        assert got == want or abs(got - want) <= tolerance * (1 + abs(want)) or (got != got and want != want)
    else:
        assert got == want


def agree(scenario, tolerance=1e-4, **options):
    """Run `scenario(compile)` with and without the compiler. Gives the compiler's counts."""
    torch.manual_seed(0)
    want = scenario(lambda function: function)
    firesteel.reset()
    before = firesteel.stats()
    torch.manual_seed(0)
    got = scenario(lambda function: firesteel.compile(function, **options))
    assert_alike(got, want, tolerance)
    return firesteel.stats() - before


def agree_on(function, *calls, **options):
    """Call `function` with each tuple of arguments, twice over. The arguments are compared afterwards too."""

    def scenario(compile):
        fast, arguments = compile(function), copy.deepcopy(calls) + copy.deepcopy(calls)
        return [fast(*each) for each in arguments], arguments

    return agree(scenario, **options)


def one_graph(function, *args, **options):
    counts = agree_on(function, args, fullgraph=True, **options)
    assert (counts["graphs"], counts["reruns"]) == (1, 0)
