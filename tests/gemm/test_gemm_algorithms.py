"""Each GEMM algorithm, on sizes at its edges."""

from functools import partial

import pytest
import torch
from gemm_harness import TARGETS, WITH_WINOGRAD, assert_matches, check, compiled, lowered, random
from native_harness import fenced, thread_count
from torch.nn import functional as F

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.options import Options
from firesteel.report.logs import captured
from firesteel.targets.cpu.compile import compile_program

each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


@each_target
@pytest.mark.parametrize(("rows", "columns", "depth"), [(12, 301, 258), (32, 250, 333), (49, 500, 2200)])
def test_the_transposed_gemm_reads_linear_weights_in_place(rows, columns, depth, target):
    layer = lambda x, weights, bias: F.gelu(F.linear(x, weights, bias))
    check(layer, random(rows, depth), random(columns, depth), random(columns), target=target, threads=3)


@each_target
def test_one_compilation_of_a_linear_layer_serves_every_algorithm(target):
    weights = random(300, 320)
    run = compiled(F.linear, (random(5, 320), weights), symbolic=True, static=[300, 320], target=target)
    for rows in (*range(2, 20), 33, 76, 77, 78, 191, 192, 193, 601, 1543):
        with thread_count(1 + rows % 4):
            assert_matches(run(random(rows, 320), weights), F.linear, (random(rows, 320), weights))


@each_target
@pytest.mark.parametrize(("rows", "columns", "depth"), [(5, 129, 2), (9, 1301, 49), (32, 576, 200)])
def test_the_no_pack_gemm_reads_row_major_weights_in_place(rows, columns, depth, target):
    """The weights end at a page that cannot be touched."""
    with captured("kernel_code") as code:
        check(torch.mm, random(rows, depth), fenced(random(depth, columns)), target=target, threads=3)
    assert "pack_copied" not in code[0]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("depth", "layout"), [(8192, "rows"), (5003, "columns")])
def test_split_k_shares_a_long_sum_into_few_results(depth, layout, symbolic):
    operands = lambda depth: (random(20, depth, layout=layout), random(depth, 33))
    run = check(torch.mm, *operands(depth), symbolic=symbolic, static=[20, 33], threads=5)
    gemm = next(step for step in run.program.steps if isinstance(step, ir.Contract))
    assert gemm.operands[0].sizes[0] >= 4
    for other in (2, 7, 9001) if symbolic else ():
        assert_matches(run(*operands(other)), torch.mm, operands(other))


@pytest.mark.parametrize(("images", "groups", "parts"), [(6, 1, 3), (8, 2, 4), (7, 1, 1)])
def test_threads_share_the_images_of_a_filter_s_gradient(images, groups, parts):
    gradient = lambda image, slope: torch.nn.grad.conv2d_weight(image, (6, 4 // groups, 3, 3), slope, groups=groups)
    run = check(gradient, random(images, 4, 30, 30), random(images, 6, 28, 28), threads=5)
    assert [step.contraction.parts for step in run.program.steps if isinstance(step, ir.Contract)] == [parts]


def test_work_stealing_gives_the_same_bits():
    """With more threads than cores some are held up, so their shares are stolen."""
    step = lambda total, left, right: torch.addmm(total, left, right)
    inputs = random(700, 200), random(700, 300), random(300, 200)
    run = compiled(step, inputs)
    with thread_count(1):
        (alone,) = run(*inputs)
    assert_matches([alone], step, inputs)
    for threads in (2, 3, 7, 16, 33):
        with thread_count(threads):
            for _ in range(3):
                scale = 2.0 ** (threads % 5)  # memory that a call leaves unwritten then holds other values
                assert torch.equal(run(inputs[0] * scale, inputs[1] * scale, inputs[2])[0], alone * scale)


@pytest.mark.parametrize(
    ("convolve", "filters"),
    [(partial(F.conv2d, groups=16), (16, 1, 3, 3)), (partial(F.conv_transpose2d, stride=2), (16, 8, 4, 4))],
    ids=["depthwise", "transposed"],
)
def test_constant_filters_are_not_rearranged_in_every_call(convolve, filters):
    image, filters = random(1, 16, 9, 9, layout="channels"), random(*filters)
    run = compiled(lambda image: convolve(image, filters), [image])
    assert_matches(run(image), convolve, [image, filters])
    read = [each.storage for step in run.program.steps if isinstance(step, ir.Launch) for each in analysis.reads(step)]
    assert ir.Storage.CONSTANT not in read


@each_target
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("channels", "side", "layout"), [(96, 7, "rows"), (270, 14, "channels")])
def test_winograd_on_small_images(channels, side, layout, frozen, target):
    convolve = lambda image, filters: F.conv2d(image, filters, padding=1)
    image, filters = random(1, channels, side, side), random(100, channels, 3, 3, layout=layout)
    function, inputs = (lambda image: convolve(image, filters), [image]) if frozen else (convolve, [image, filters])
    with captured("kernel_code") as code:
        run = compiled(function, inputs, target=target, options=WITH_WINOGRAD)
    assert_matches(run(*inputs), convolve, [image, filters])
    assert "winograd_output" in code[0] or (side == 7 and not frozen)


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 1), (7, 2, 1), (31, 1, 2)])
def test_depthwise_lines_of_any_length(taps, stride, dilation):
    convolve = lambda signal, filters: F.conv1d(signal, filters, None, stride, taps, dilation, 20)
    filters = random(20, 1, taps)
    run = compiled(convolve, (random(2, 20, 40), filters), symbolic=True, static=[20, taps])
    for length in (2, 4, 5, 6, 13, 100):
        assert_matches(run(random(2, 20, length), filters), convolve, (random(2, 20, length), filters))


@each_target
@pytest.mark.parametrize(
    ("channels", "filters", "dtype", "settings"),
    [
        (13, (3, 13, 3, 3), torch.float32, {}),
        (64, (1, 64, 2, 3), torch.bfloat16, {"dilation": 2}),
        (70, (4, 35, 1, 1), torch.float32, {"groups": 2, "stride": (1, 2)}),
        (20, (1, 20, 3, 1), torch.float64, {"padding": 1}),
    ],
)
def test_small_n_takes_vectors_along_the_sum(channels, filters, dtype, settings, target):
    image = fenced(random(2, channels, 11, 13, dtype=dtype, layout="channels"))
    image[0, 0, 5, 6] = torch.nan
    with captured("kernel_code") as code:
        check(partial(F.conv2d, **settings), image, fenced(random(*filters, dtype=dtype)), target=target, threads=3)
    assert "small_n_dots" in code[0] or target.name == "neon"  # whose vectors a few filters fill


def test_small_n_for_any_number_of_rows():
    weights = random(1, 100)
    run = compiled(F.linear, (random(70, 100, layout="padded"), weights), symbolic=True, static=[100, 103])
    for rows in (2, 25, 1000):
        inputs = random(rows, 100, layout="padded"), weights
        assert_matches(run(*inputs), F.linear, inputs)


@each_target
@pytest.mark.parametrize(
    ("inputs", "outputs", "stride", "dtype"),
    [
        (2, 2, 1, torch.float32),
        (4, 4, 2, torch.bfloat16),
        (8, 8, 1, torch.float64),
        (1, 3, 2, torch.float32),
        (4, 8, 1, torch.float32),
    ],
)
def test_vectors_lie_across_small_groups(inputs, outputs, stride, dtype, target):
    image = fenced(random(2, 5 * inputs, 9, 11, dtype=dtype, layout="channels"))
    image[0, inputs, 4, 4] = torch.nan  # which must keep to its group
    convolve = partial(F.conv2d, stride=stride, groups=5)
    with captured("kernel_code") as code:
        check(convolve, image, random(5 * outputs, inputs, 3, 3, dtype=dtype), target=target, threads=3)
    assert "@convolve" in code[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(3, 3, 3), (70, 16, 1), (5, 1, 4)])
def test_a_batch_of_tiny_gemms_is_one_kernel_with_its_neighbours(rows, depth, columns, dtype):
    function = lambda bias, left, right: torch.baddbmm(bias, left.abs(), right).tanh()
    inputs = [random(*sizes, dtype=dtype) for sizes in [(columns,), (9, rows, depth), (9, depth, columns)]]
    program, _ = lowered(function, inputs)
    assert not any(isinstance(step, ir.Contract | ir.Call) for step in program.steps)
    assert_matches(compile_program(program, Options()).load()(*inputs), function, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("channels", "taps"), [(3, 4), (24, 1)])
def test_windows_that_do_not_overlap(channels, taps, dtype):
    convolve = lambda image, filters: F.conv2d(image, filters, stride=taps)
    check(convolve, random(2, channels, 18, 21, dtype=dtype), random(40, channels, taps, taps, dtype=dtype))


@pytest.mark.parametrize(("sizes", "stride", "padding"), [((7, 7), 1, 1), ((20, 1), 1, (8, 0)), ((7, 7), 2, 3)])
def test_a_padded_1x1_convolution_keeps_its_pixels_in_order(sizes, stride, padding):
    """Borders are reordered only where the rows are read through an indirection."""
    check(partial(F.conv2d, stride=stride, padding=padding), random(1, 32, *sizes), random(32, 32, 1, 1))
