import pytest
from gemm_harness import TARGETS, TOLERANCES, WITH_WINOGRAD, assert_matches, check, compiled, lowered, random, weight
from hypothesis import given
from hypothesis import strategies as st
from loop_evaluator import evaluate
from torch.nn import functional as F

from firesteel.loops import ir
from firesteel.options import Options
from firesteel.report.logs import captured

CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
layouts = st.sampled_from(["rows", "channels", "padded"])


@given(st.data(), st.sampled_from([1, 2, 2, 3]), st.sampled_from(list(TOLERANCES)), st.sampled_from(TARGETS))
def test_any_convolution_equals_eager(data, rank, dtype, target):
    each_axis = lambda low, high: data.draw(st.tuples(*[st.integers(low, high)] * rank))
    window, stride, dilation, padding = each_axis(1, 3), each_axis(1, 3), each_axis(1, 2), each_axis(0, 2)
    groups = data.draw(st.sampled_from([1, 1, 3, 18]))
    inputs, outputs = (data.draw(st.sampled_from([1, 2, 17, 70] if groups < 18 else [1, 1, 2, 4, 8])) for _ in range(2))
    image = random(
        data.draw(st.integers(1, 2)), groups * inputs, *each_axis(5, 9), dtype=dtype, layout=data.draw(layouts)
    )
    filters = random(groups * outputs, inputs, *window, dtype=dtype, layout=data.draw(layouts))
    convolve = lambda *tensors: CONVOLUTIONS[rank](*tensors, stride, padding, dilation, groups)
    check(
        convolve,
        image,
        filters,
        random(groups * outputs, dtype=dtype),
        target=target,
        threads=data.draw(st.integers(1, 3)),
    )


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize(("images", "inputs", "outputs", "groups"), [(1, 64, 64, 1), (2, 140, 150, 2)])
def test_winograd_on_sizes_that_fill_no_patch(images, inputs, outputs, groups, target):
    convolve = lambda image, filters: F.conv2d(image, filters, padding=1, groups=groups)
    operands = random(images, inputs, 30, 33), random(outputs, inputs // groups, 3, 3)
    with captured("kernel_code") as code:
        check(convolve, *operands, target=target, threads=3, options=WITH_WINOGRAD)
    assert "winograd_output" in code[0]


@pytest.mark.parametrize("layout", ["rows", "channels"])
def test_sums_of_several_blocks_over_taps(layout):
    check(
        lambda image, filters: F.conv2d(image, filters, stride=2),
        random(1, 250, 9, 9),
        random(70, 250, 3, 3, layout=layout),
    )


@pytest.mark.parametrize(("groups", "options"), [(1, Options()), (1, WITH_WINOGRAD), (32, Options())])
def test_one_compilation_serves_all_image_sizes(groups, options):
    convolve = lambda image, filters: F.conv2d(image, filters, padding=1, groups=groups)
    filters = weight(32, 32 // groups, 3, 3)
    run = compiled(convolve, (random(2, 32, 5, 6), filters), symbolic=True, static=[3, 32], options=options)
    for images, height, width in [(2, 2, 2), (3, 7, 4), (2, 29, 34)]:
        inputs = random(images, 32, height, width), filters
        assert_matches(run(*inputs), convolve, inputs)


def test_a_chain_stays_channels_last_and_keeps_its_activations_in_epilogues():
    def block(image, first, second, bias):
        hidden = F.conv2d(image, first, bias).relu()
        return (F.conv2d(hidden, second) + image).relu()

    run = check(block, random(2, 24, 6, 7, layout="channels"), weight(16, 24, 1, 1), weight(24, 16, 1, 1), weight(16))
    assert [type(step) for step in run.program.steps if not isinstance(step, ir.Commit)] == [ir.Contract] * 2


def test_the_evaluator_agrees_with_eager():
    convolve = lambda image, filters: F.conv2d(image, filters, None, (2, 1), (0, 1), (1, 2), 2)
    inputs = random(2, 4, 7, 8), random(6, 2, 3, 2)
    program, arguments = lowered(convolve, inputs)
    assert_matches(evaluate(program, arguments(inputs)), convolve, inputs)
