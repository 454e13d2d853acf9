"""A norm or a pooling runs inside the kernel of the GEMM before it, tile by tile."""

from unittest import mock

import pytest
import torch
from gemm_harness import TARGETS, assert_matches, check, compiled, lowered, random
from hypothesis import event, given, settings
from hypothesis import strategies as st
from loop_evaluator import evaluate
from native_harness import thread_count
from torch.nn import functional as F

from firesteel.loops import ir
from firesteel.targets.cpu import description
from firesteel.targets.cpu.consumer_fusion import TileBudget


def joined(program):
    return [step.consumer for step in program.steps if isinstance(step, ir.Contract) and step.consumer]


def small_tiles(size):
    return mock.patch.object(
        description, "TileBudget", lambda: TileBudget(size, min_rows=0, min_per_thread=1, max_overlap=9)
    )


def over_channels(function):
    return lambda y: function(y.movedim(1, -1))


FOLLOWERS = {
    "max pool": lambda y: F.max_pool2d(y.relu(), 2),
    "overlapping": lambda y: F.max_pool2d(y, 3, 2, 1),
    "average": lambda y: F.avg_pool2d(y, 3, 1, 1),
    "with gaps": lambda y: F.avg_pool2d(y, 2, 3, ceil_mode=True),
    "dilated": lambda y: F.max_pool2d(y, 2, 1, 1, 2),
    "global": lambda y: y.mean((2, 3)),
    "layer norm": over_channels(lambda y: F.layer_norm(y, y.shape[-1:])),
    "softmax": over_channels(lambda y: y[:, 1:].softmax(-1)),
    "next image": lambda y: y[1:] - y[:-1] if len(y) > 1 else y,
    "across images": lambda y: y.flatten(2).mT.flatten(0, 1).diff(n=1, dim=0),
    "upside down": lambda y: y + y.flip(2),
}


@settings(max_examples=settings().max_examples * 2)
@given(
    st.sampled_from(sorted(FOLLOWERS)),
    st.tuples(st.integers(1, 3), st.sampled_from([3, 16]), st.integers(9, 30), st.integers(6, 13)),
    st.sampled_from([(1, 1), (3, 1), (3, 2)]),
    st.booleans(),
    st.sampled_from([10, 20]),
    st.sampled_from(TARGETS),
)
def test_any_kernel_after_a_convolution_equals_eager(name, sizes, window, depthwise, kilobytes, target):
    (taps, stride), channels = window, sizes[1]
    filters = random(channels, 1, taps, taps) if depthwise else random(16, channels, taps, taps)
    layer = lambda x, w: FOLLOWERS[name](F.conv2d(x, w, None, stride, taps // 2, 1, channels if depthwise else 1))
    with small_tiles(kilobytes << 10), thread_count(2):
        run = check(layer, random(*sizes, layout="channels"), filters, target=target, threads=3)
    event(f"{name}: {len(joined(run.program))} joined")


@pytest.mark.parametrize("images", [1, 3])
@pytest.mark.parametrize("name", ["max pool", "overlapping", "average", "layer norm", "softmax"])
def test_the_array_between_them_is_never_stored(name, images):
    layer = lambda x, w: FOLLOWERS[name](F.conv2d(x, w))
    with small_tiles(16 << 10), thread_count(2):
        run = check(layer, random(images, 16, 36, 18, layout="channels"), random(16, 16, 3, 3), threads=5)
    assert (len(joined(run.program)), len(run.program.steps), run.program.arena_bytes) == (1, 1, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_linear_layer_with_its_residual_and_norm_is_one_step(frozen, dtype):
    x, weights, bias = random(4, 1001, 96, dtype=dtype), random(96, 96, dtype=dtype), random(96, dtype=dtype)
    layer = lambda x, weights=weights: F.layer_norm(x + F.linear(x, weights, bias), [96], bias, bias)
    inputs = [x] if frozen else [x, weights]
    with thread_count(2):
        run = compiled(layer, inputs)
    assert_matches(
        run(*inputs),
        lambda x: F.layer_norm(x + F.linear(x, weights.to(x), bias.to(x)), [96], bias.to(x), bias.to(x)),
        [x],
    )
    assert len(joined(run.program)) == len(run.program.steps) == 1


def test_few_rows_are_shared_out_by_their_columns_instead():
    layer = lambda x, weights: F.layer_norm(F.linear(x, weights), [96])
    assert not joined(lowered(layer, [random(64, 96), random(96, 96)])[0])


def test_the_evaluator_agrees_with_eager():
    layer, inputs = (
        lambda x, w: F.max_pool2d(F.conv2d(x, w), 2),
        [random(1, 8, 30, 30, layout="channels"), random(8, 8, 3, 3)],
    )
    with small_tiles(8 << 10), thread_count(2):
        program, arguments = lowered(layer, inputs)
    assert joined(program)
    assert_matches(evaluate(program, arguments(inputs)), layer, inputs)
