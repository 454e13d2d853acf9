"""Real FFTs skip the frequencies that nobody reads, and those that are zero."""

import math

import pytest
import torch
from loop_harness import programs
from torch import fft

import firesteel
from firesteel.loops.ir.analysis import calls_in


def two_corners(x, weights):
    spectrum = fft.rfft2(x, norm="ortho")
    mixed = torch.zeros_like(spectrum)
    mixed[..., :2, :3] = spectrum[..., :2, :3] * weights
    mixed[..., -2:, :3] = spectrum[..., -2:, :3] * weights.conj()
    return fft.irfft2(mixed, s=x.shape[-2:], norm="ortho")


def low_pass(x, weights):
    return fft.irfftn(fft.rfftn(x, dim=(0, 1, 2))[..., :3] * weights[0], s=x.shape, dim=(0, 1, 2))


def band_along_the_middle(x, weights):
    spectrum = fft.rfftn(x, dim=(2, 1))[:, 1:3] * weights[0, 0]
    return fft.irfftn(torch.nn.functional.pad(spectrum, (0, 0, 1, 0)), s=(x.shape[2], x.shape[1]), dim=(2, 1))


def all_is_read(x, weights):
    spectrum = fft.rfft2(x)
    return fft.irfft2(spectrum * spectrum[..., :2, :3].mul(weights).sum(), s=x.shape[-2:]) / 1e3


def along_one_axis(x, weights):
    return (fft.rfft(x) * weights[0, 0]).abs()


@pytest.mark.parametrize("size", [16, pytest.param(15, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("function", "pruned"),
    [(two_corners, 4), (along_one_axis, 1)]
    + [
        pytest.param(*each, marks=pytest.mark.slow)
        for each in [(low_pass, 4), (band_along_the_middle, 4), (all_is_read, 0)]
    ],
)
def test_values_and_gradients(function, pruned, size):
    torch.manual_seed(0)
    inputs = torch.randn(3, 14, size, requires_grad=True), torch.randn(2, 3, dtype=torch.cfloat, requires_grad=True)
    firesteel.reset()
    with programs() as made:
        results = [each(*inputs) for each in (firesteel.compile(function, fullgraph=True, verify="never"), function)]
    transforms = [call for each in made for call in calls_in(each.steps) if "fft_r2c" in str(call.target)]
    assert not pruned or all(len(call.args[1]) == 1 for call in transforms)
    slope = torch.randn_like(results[0])
    torch.testing.assert_close(
        *[(each, torch.autograd.grad(each, inputs, slope)) for each in results], rtol=1e-4, atol=1e-4
    )
    assert not firesteel.stats()["graphs_run_as_captured"]
    assert results[0].stride() == results[1].stride()
    assert firesteel.stats()["transforms_pruned"] == pruned


@pytest.mark.slow
def test_second_derivatives():
    torch.manual_seed(0)
    inputs = torch.randn(3, 14, 16, requires_grad=True), torch.randn(2, 3, dtype=torch.cfloat, requires_grad=True)

    def curvature(function):
        slopes = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.abs().square().sum() for each in slopes), inputs)

    fast = firesteel.compile(two_corners, fullgraph=True)
    torch.testing.assert_close(curvature(fast), curvature(two_corners), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("verify", ["never", pytest.param(None, marks=pytest.mark.slow)])
def test_what_is_not_finite_spreads_as_in_eager(verify):
    torch.manual_seed(0)
    weights = torch.randn(2, 3, dtype=torch.cfloat)
    firesteel.reset()
    fast = firesteel.compile(two_corners, fullgraph=True, **{"verify": verify} if verify else {})
    for value, slope in [(1, math.inf), (1, 1), (math.inf, 1), (1, 3e38), (3e38, 1), (1, math.nan)]:
        x, slopes = torch.randn(2, 14, 16), torch.randn(2, 14, 16)
        x[0, 0], slopes[1, 0] = value, slope
        results = [each(x.requires_grad_(), weights) for each in (fast, two_corners)]
        found = [(each, torch.autograd.grad(each, x, slopes)) for each in results]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert firesteel.stats()["transforms_pruned"] == 4
