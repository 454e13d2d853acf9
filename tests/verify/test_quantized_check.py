"""Verification of quantized graphs: tight for the kernels, in spite of flipped codes, and frank about the distance."""

import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import firesteel
from firesteel.loops.lower.operators import rotation
from firesteel.loops.lower.rules import RULES
from firesteel.runtime.ops.quantized import quantized_mm
from firesteel.verify import quantized_check


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    firesteel.reset()
    with torch.no_grad():
        yield


def stack(count):
    return nn.Sequential(*[each for _ in range(count) for each in (nn.Linear(64, 64), nn.LayerNorm(64))])


def test_flipped_codes_raise_no_alarm():
    flips, follow = [], quantized_check._Follower.__call__

    def counting(self, node, args, kwargs):
        if node in self._sites:
            flips.append(int((args[0][0] != self._codes[node]).sum()))
        return follow(self, node, args, kwargs)

    model, x = stack(3), torch.randn(2048, 64)
    with mock.patch.object(quantized_check._Follower, "__call__", counting), warnings.catch_warnings():
        warnings.simplefilter("error")
        fast = firesteel.compile(model, quantize="int8")
        first = fast(x)
    assert sum(flips) > 0 and firesteel.stats()["segments_verified"] == 1 and not firesteel.stats()["results_in_doubt"]
    assert torch.equal(fast(x), first) and not torch.allclose(first, model(x), atol=1e-3)


@pytest.mark.parametrize(("layers", "where"), [(1, r"Its outputs\[0\]"), (2, "The codes for 2 at ")])
def test_a_product_that_is_off_by_far_less_than_quantizing_costs_is_caught(layers, where):
    right = RULES[quantized_mm]

    def wrong(cx, *args, **kwargs):
        return cx.pointwise(lambda value: value * 1.003, right(cx, *args, **kwargs))

    model = nn.Sequential(*[each for _ in range(layers) for each in (nn.Linear(64, 64), nn.Tanh())])
    with mock.patch.dict(RULES, {quantized_mm: wrong}), pytest.raises(firesteel.MismatchError, match=where):
        firesteel.compile(model, quantize="int8")(torch.randn(32, 64) * 2)


def test_a_wrong_rounding_is_caught():
    truncating = lambda a, b, c: (a * b - 0.1) + c
    with mock.patch.object(rotation, "fma", truncating), pytest.raises(firesteel.MismatchError, match="codes for 0"):
        firesteel.compile(stack(1), quantize="int8")(torch.randn(4, 64))


def test_a_large_distance_is_reported_once_with_the_worst_layer():
    model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 32, bias=False))
    model[0].bias.fill_(300)  # which the next layer cancels, though not once it is rounded
    model[1].weight -= model[1].weight.mean(1, keepdim=True)
    fast = firesteel.compile(model, quantize="int8", dynamic=False)
    with pytest.warns(firesteel.FiresteelWarning, match=r"differs from its float form by \d+%.* most in 1:") as caught:
        fast(torch.randn(4, 32)), fast(torch.randn(5, 32))
    assert len(caught) == 1 and firesteel.stats()["graphs_verified"] == 2


@pytest.mark.slow
def test_sizes_and_numbers_that_quantizing_changes_are_no_mismatch():
    layer = nn.Linear(64, 64)

    def function(x):
        y = layer(x)
        return y[y > 0], y.argmax(-1), y.sum().item()

    x = torch.randn(64, 64)
    fast = firesteel.compile(function, quantize="int4")
    first, second = fast(x), fast(x)
    assert len(first[0]) == len(second[0]) != len(function(x)[0]) and first[2] == second[2]
    assert firesteel.stats()["graphs_verified"]


@pytest.mark.parametrize("returns_a_view", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_first_call_writes_what_later_calls_do(returns_a_view):
    layer = nn.Linear(64, 64)

    def function(x, cache, log):
        cache[1:] = y = layer(x)
        log.append(y * 2)
        return cache[1] if returns_a_view else y[0]

    fast, x = firesteel.compile(function, quantize="int4"), torch.randn(2, 64)
    first, second = [(fast(x, cache, log), cache, log) for cache, log in ((torch.ones(3, 64), []) for _ in range(2))]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert (first[0]._base is first[1]) == returns_a_view
    assert firesteel.stats()["segments_verified"] == 1 and not torch.allclose(first[1][1:], layer(x), atol=1e-3)
