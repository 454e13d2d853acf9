"""Depthwise convolutions, their gradients, and their fusion with the GEMM before them."""

from unittest import mock

import pytest
import torch
from gemm_harness import TARGETS, assert_matches, check, compiled, lowered, random
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_evaluator import evaluate
from native_harness import fenced
from torch.nn import functional as F

from firesteel.loops import ir
from firesteel.report.logs import captured
from firesteel.targets.cpu import description
from firesteel.targets.cpu.consumer_fusion import TileBudget

few = settings(max_examples=max(settings().max_examples // 2, 1))
targets = st.sampled_from(TARGETS)


def with_gradients(stride, padding, dilation):
    def function(image, filters):
        sliding = stride, padding, dilation, False, [0] * len(stride), len(filters)
        result = torch.convolution(image, filters, None, *sliding)
        wanted = [False, True, False]
        return result, torch.ops.aten.convolution_backward(result.sin(), image, filters, None, *sliding, wanted)[1]

    return function


@few
@given(st.data(), st.sampled_from([1, 2, 2, 2]), st.sampled_from([8, 20, 48]), targets)
def test_large_windows_and_their_gradients_equal_eager(data, rank, channels, target):
    each_axis = lambda values: data.draw(st.lists(values, min_size=rank, max_size=rank))
    window, padding = each_axis(st.sampled_from([3, 5, 7, 11])), each_axis(st.integers(0, 5))
    stride, dilation = (each_axis(st.sampled_from([1, 1, 1, 2])) for _ in range(2))
    sides = [taps * gap + more for taps, gap, more in zip(window, dilation, each_axis(st.integers(0, 20)))]
    image = fenced(random(data.draw(st.integers(1, 3)), channels, *sides, layout="channels"))
    with captured("kernel_code") as code:
        function = with_gradients(stride, padding, dilation)
        check(function, image, random(channels, 1, *window) / 8, target=target, threads=3)
    assert "@convolve" in code[0] and "@correlate" in code[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_compilation_of_a_large_window_serves_all_image_sizes(dtype):
    function, filters = with_gradients([1, 1], [2, 2], [1, 1]), random(20, 1, 5, 5, dtype=dtype) / 8
    run = compiled(function, (random(2, 20, 9, 11, dtype=dtype), filters), symbolic=True, static=[20, 5])
    for sizes in [(2, 20, 2, 3), (3, 20, 17, 7), (2, 20, 4, 30)]:
        inputs = random(*sizes, dtype=dtype), filters
        assert_matches(run(*inputs), function, inputs)


def small_bands(size):
    return mock.patch.object(description, "TileBudget", lambda: TileBudget(size, min_rows=0))


def banded(program):
    consumers = (step.consumer for step in program.steps if isinstance(step, ir.Contract))
    return [each for each in consumers if isinstance(each, ir.BandedConsumer)]


EXPANSIONS = {
    "pointwise": lambda x, w: F.conv2d(x, w[..., :1, :1]).relu(),
    "strided window": lambda x, w: F.silu(F.conv2d(x, w, None, 2, 1)),
    "tokens": lambda x, w: F.linear(x.flatten(2).mT, w[..., 0, 0]).mT.unflatten(2, x.shape[2:]),
    "padded with ones": lambda x, w: F.pad(F.conv2d(x, w), (0, 1, 2, 0), value=1.0),
    "with a residual": lambda x, w: F.conv2d(x, w[..., :1, :1]) + x[:, :1],
}


@pytest.mark.parametrize("name", EXPANSIONS)
@settings(max_examples=max(settings().max_examples // 8, 2))
@given(
    st.integers(1, 2), st.sampled_from([(3, 1, 1, 1), (3, 2, 1, 1), (5, 1, 2, 1), (3, 1, 0, 2), (5, 2, 4, 1)]), targets
)
def test_an_expansion_runs_band_by_band_with_its_depthwise_convolution(name, images, sliding, target):
    taps, stride, padding, dilation = sliding
    padding *= name != "padded with ones"
    block = lambda x, w, d: F.conv2d(EXPANSIONS[name](x, w), d, None, stride, padding, dilation, 20).relu()
    inputs = random(images, 8, 45, 13, layout="channels"), random(20, 8, 3, 3), random(20, 1, taps, taps)
    with small_bands(8 << 10):
        run = check(block, *inputs, target=target, threads=3)
    assert len(banded(run.program)) == 1


def test_the_evaluator_agrees_on_a_banded_convolution():
    block = lambda x, w, d: F.conv2d(F.conv2d(x, w), d, padding=1, groups=16)
    inputs = random(1, 8, 30, 9), random(16, 8, 1, 1), random(16, 1, 3, 3)
    with small_bands(8 << 10):
        program, _ = lowered(block, inputs)
    assert banded(program)
    assert_matches(evaluate(program, inputs), block, inputs)


def test_an_expansion_that_is_read_again_is_stored_whole():
    def block(x, w, d):
        wide = F.conv2d(x, w)
        return F.conv2d(wide, d, padding=1, groups=16) + wide

    with small_bands(8 << 10):
        run = check(block, random(1, 8, 30, 9), random(16, 8, 1, 1), random(16, 1, 3, 3))
    assert not banded(run.program)
