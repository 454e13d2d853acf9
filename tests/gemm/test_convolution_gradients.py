import pytest
import torch
from gemm_harness import TARGETS, TOLERANCES, assert_matches, check, compiled, lowered, random
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_evaluator import evaluate
from torch import nn

import firesteel

aten = torch.ops.aten
slow = pytest.mark.slow


def forth_and_back(stride, padding, dilation, transposed, extra, groups):
    def both(image, filters, bias):
        how = stride, padding, dilation, transposed, extra, groups
        result = aten.convolution(image, filters, bias, *how)
        return result, *aten.convolution_backward(result * 0.5, image, filters, bias.shape, *how, [True] * 3)

    return both


@settings(max_examples=settings().max_examples * 3 // 5)
@given(st.data(), st.sampled_from([1, 2, 2, 2, 3]), st.booleans(), st.sampled_from(TARGETS))
def test_any_convolution_or_its_transpose_has_eagers_gradients(data, rank, transposed, target):
    each_axis = lambda low, high: data.draw(st.tuples(*[st.integers(low, high)] * rank))
    window, stride, padding = each_axis(1, 4), each_axis(1, 3 if rank < 3 else 2), each_axis(0, 2)
    dilation = [gap if step == 1 else 1 for gap, step in zip(each_axis(1, 2), stride)]
    extra = [more % step * transposed for more, step in zip(each_axis(0, 2), stride)]
    groups = data.draw(st.sampled_from([1, 1, 3, 18]))
    inputs, outputs = (data.draw(st.sampled_from([1, 3, 12, 40] if groups < 18 else [1, 1, 2])) for _ in range(2))
    dtype = data.draw(st.sampled_from([torch.float32, *TOLERANCES]))
    layout = data.draw(st.sampled_from(["rows", "channels"]))
    image = random(data.draw(st.integers(1, 2)), groups * inputs, *each_axis(7, 10), dtype=dtype, layout=layout)
    filters = random(*((groups * inputs, outputs) if transposed else (groups * outputs, inputs)), *window, dtype=dtype)
    function = forth_and_back(stride, padding, dilation, transposed, extra, groups)
    check(function, image, filters, random(groups * outputs, dtype=dtype), target=target)


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (2, 24)])
def test_one_compilation_serves_all_image_sizes(stride, groups):
    function = forth_and_back([stride] * 2, [1, 1], [1, 1], False, [0, 0], groups)
    weights = random(24, 24 // groups, 3, 3), random(24)
    run = compiled(function, (random(2, 24, 9, 6), *weights), symbolic=True, static=[3, 24])
    for images, height, width in [(2, 4, 5), (4, 19, 22)]:
        inputs = random(images, 24, height, width), *weights
        assert_matches(run(*inputs), function, inputs)


def test_a_stride_multiplies_no_gap_so_infinity_stays_in_its_window():
    image = random(1, 8, 5, 5)
    image[0, 0, 2, 2] = torch.inf
    check(lambda x, w: torch.conv_transpose2d(x, w, stride=2), image, random(8, 8, 3, 3))


BORDERED = {
    "dense": lambda: nn.Conv2d(8, 8, 3, padding=1),
    "transposed": lambda: nn.ConvTranspose2d(8, 8, 4, stride=2, padding=1),
    "depthwise": lambda: nn.Conv2d(8, 8, 3, groups=8),
    "leftover_pixels": lambda: nn.Conv2d(8, 8, 2, stride=2),
    "strided": lambda: nn.Conv2d(8, 8, 3, stride=2),
    "output_padding": lambda: nn.ConvTranspose2d(8, 8, 2, stride=2, output_padding=1),
    "dilated": lambda: nn.ConvTranspose2d(8, 8, 3, dilation=2, groups=4),
    "bfloat16": lambda: nn.Conv2d(8, 8, 3).bfloat16(),
}


@pytest.mark.parametrize("name", [*list(BORDERED)[:2], *(pytest.param(n, marks=slow) for n in list(BORDERED)[2:])])
def test_a_weight_that_is_not_finite_reaches_the_pixels_that_it_does_in_eager(name):
    torch.manual_seed(0)
    layer = BORDERED[name]()
    image = torch.randn(2, 8, 9, 9, dtype=layer.weight.dtype, requires_grad=True)

    def spread(function):
        result = function(image)
        return result if layer.transposed else torch.autograd.grad(result, image, torch.ones_like(result))[0]

    firesteel.reset()
    fast = firesteel.compile(layer, fullgraph=True)
    torch.testing.assert_close(spread(fast), spread(layer), rtol=0.02, atol=1e-2)
    assert firesteel.stats()["kernels"] and not firesteel.stats()["reruns"]
    for value in (torch.inf, torch.nan):
        layer.weight.data[0, 0, 0, 0] = value
        torch.testing.assert_close(spread(fast), spread(layer), rtol=0.02, atol=1e-2, equal_nan=True)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_first_call_may_have_such_a_weight(freeze):
    layer, image = BORDERED["transposed"](), torch.randn(2, 8, 9, 9)
    layer.weight.data[0, 0, 0, 0] = torch.inf
    firesteel.reset()
    fast = firesteel.compile(layer, freeze=freeze)
    with torch.no_grad():
        torch.testing.assert_close(fast(image), layer(image), equal_nan=True)
        layer.weight[0, 0, 0, 0] = 1
        torch.testing.assert_close(fast(image), layer(image))
    assert firesteel.stats()["graphs_verified"] == 1 + freeze


def test_the_evaluator_agrees_with_eager():
    function = forth_and_back([2, 1], [0, 1], [1, 2], False, [0, 0], 2)
    inputs = random(2, 4, 7, 8), random(6, 2, 3, 2), random(6)
    program, arguments = lowered(function, inputs)
    assert_matches(evaluate(program, arguments(inputs)), function, inputs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_images_are_saved_with_their_channels_last(dynamic):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.Tanh(),
    ]
    model, image, saved = nn.Sequential(*layers, nn.Flatten(2)), random(2, 3, 14, 16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = firesteel.compile(model, fullgraph=True, dynamic=dynamic)(image)
    got, want = (torch.autograd.grad(each.square().sum(), model.parameters()) for each in (result, model(image)))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert result.is_contiguous()
    assert {each.stride(1) for each in saved if each.shape in [(2, 8, 12, 14), (2, 8, 6, 7)]} == {1}
