"""Resizing, large windows, padding's gradient and thin products, in the layouts and sizes that choose their plans."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_harness import calls_in, compiled, kernels_in, only

from firesteel.loops import ir

MODES = [("nearest", None), ("bilinear", False), ("bilinear", True), ("bicubic", False), ("bicubic", True)]


def image(*sizes, channels_last=False, dtype=torch.float32):
    torch.manual_seed(0)
    x = torch.randn(sizes, dtype=dtype)
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x).requires_grad_()


def check_resizing(sizes, counts, mode, antialias, channels_last):
    options = {"mode": mode[0], "align_corners": mode[1], "antialias": antialias and mode[1] is not None}
    x, slope = image(1, 2, *sizes, channels_last=channels_last), torch.ones(1, 2, *counts)
    slope[0, 1, 0, -1] = math.inf
    compiled(lambda x, s: F.interpolate(x, counts, **options) * s, (x, slope), evaluated=True, atol=2e-3, rtol=1e-4)


RESIZINGS = st.tuples(st.integers(2, 14), st.integers(2, 14)), st.tuples(st.integers(2, 70), st.integers(2, 9))


@given(*RESIZINGS, st.sampled_from(MODES), st.booleans(), st.booleans())
@settings(max_examples=5, deadline=None, derandomize=True)
def test_the_transposed_filter_has_room_for_every_tap(sizes, counts, mode, antialias, channels_last):
    check_resizing(sizes, counts, mode, antialias, channels_last)


def test_bilinear_resizing_with_channels_last_makes_no_image_in_between():
    x = image(2, 16, 20, 20, channels_last=True)
    for program in compiled(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (x,), evaluated=True):
        assert program.arena_bytes < x.nbytes / 4


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_float64_position_just_below_a_pixel_reads_eagers_neighbors(mode):
    x = image(1, 1, 2, 7, dtype=torch.float64).detach()
    x[..., 0, 0] = x[..., 1, 3] = math.nan
    compiled(lambda x: F.interpolate(x, scale_factor=(1, 3), mode=mode), (x.requires_grad_(),))


def test_gradients_of_resizing_serve_any_size():
    calls = [(image(1, 2, size, 5), torch.ones(count)) for size, count in ((6, 9), (3, 40), (17, 2), (7, 7))]
    resize = lambda x, like: F.interpolate(x, (len(like), 8), mode="bilinear")
    assert len(compiled(resize, *calls, dynamic=True, evaluated=True, atol=1e-4, rtol=1e-4)) == 2


@pytest.mark.parametrize("channels_last", [False, True])
def test_large_windows_find_eagers_first_maximum_and_last_nan(channels_last):
    x = image(1, 3, 12, 21, channels_last=channels_last).detach().round()
    x[0, 0, 3, 4] = x[0, 0, 5, 2] = x[0, 0, 5, 3] = math.nan
    x[0, 1, :8] = -math.inf
    pools = lambda x: (F.max_pool2d(x, 5, 1, 2, return_indices=True), F.adaptive_max_pool2d(x, (5, 4), True))
    compiled(pools, (x.requires_grad_(),), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("sizes", "padding"), [((2, 3, 5, 6), "zeros"), ((1, 9, 4, 5), "border"), ((1, 2, 3, 4, 3), "zeros")]
)
def test_grid_sample_has_eagers_gradients_inside_and_outside(sizes, padding):
    x, grid = image(*sizes), image(sizes[0], *(size + 1 for size in sizes[2:]), len(sizes) - 2)
    sample = lambda x, grid: F.grid_sample(x, grid, padding_mode=padding, align_corners=padding == "border")
    compiled(sample, (x, grid), evaluated=len(sizes) == 5, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("channels", [3, 32])
def test_large_scatters_with_an_index_for_each_element_keep_every_collision(channels):
    x = image(4, channels, 90, 70, channels_last=True)
    compiled(lambda x: F.max_pool2d(x, 3, 1, 1), (x,), atol=1e-4, rtol=1e-4)


def test_the_gradient_of_a_grid_loses_nothing_to_a_bright_image():
    x, grid = image(1, 9, 5, 5).detach() + 1e5, image(1, 4, 4, 2).detach().tanh()
    sample = lambda x, grid: F.grid_sample(x, grid, align_corners=True)
    compiled(
        lambda x, grid: sample(x, grid) - sample(x, grid.detach()), (x, grid.requires_grad_()), atol=1e-3, rtol=1e-4
    )


def test_group_norm_with_channels_last_has_eagers_gradients():
    x, weight = image(2, 6, 3, 5, channels_last=True), torch.randn(6, requires_grad=True)
    compiled(lambda x, w: F.group_norm(x, 3, w, w * 2), (x, weight), evaluated=True, atol=1e-4, rtol=1e-4)


def test_a_lone_pointwise_convolution_transposes_nothing():
    inputs = torch.randn(2, 12, 11, 13), torch.randn(20, 12, 1, 1), torch.randn(20)
    program = only(compiled(lambda x, w, b: F.conv2d(x, w, b).relu(), inputs, atol=1e-4, rtol=1e-4))
    assert [type(step) for step in program.steps if isinstance(step, ir.Contract | ir.Launch)] == [ir.Contract]
    assert not program.arena_bytes


@pytest.mark.parametrize("shape", [(200, 1, 200), (50, 3, 3), (3, 3, 30_000), (9, 8, 40)], ids=str)
def test_a_thin_product_is_no_gemm(shape):
    left, right = torch.randn(shape[:2]), torch.randn(shape[:0:-1]).T
    program = only(compiled(lambda a, b: (a @ b).relu(), (left, right)))
    assert not calls_in(program) and not any(isinstance(step, ir.Contract) for step in program.steps)
    assert len(kernels_in(program)) <= 2
