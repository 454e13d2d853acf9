"""Each result of a convolution and of its gradients comes from the elements that eager reads, and is as exact."""

import math

import pytest
import torch
from gemm_harness import TARGETS, compiled
from native_harness import thread_count
from torch.nn import functional as F

aten = torch.ops.aten

# The image's sizes, the weight's, and then stride, padding, dilation, whether it is transposed, and groups.
LAYERS = {
    "dense": ((2, 32, 14, 13), (48, 32, 3, 3), 1, 1, 1, False, 1),
    "small_image": ((1, 64, 7, 7), (64, 64, 3, 3), 1, 1, 1, False, 1),
    "strided": ((2, 16, 12, 12), (20, 16, 3, 3), 2, 1, 1, False, 1),
    "stem": ((1, 3, 30, 30), (16, 3, 7, 7), 2, 3, 1, False, 1),
    "dilated": ((2, 9, 12, 12), (8, 9, 3, 2), 1, 2, 2, False, 1),
    "skipping": ((2, 16, 9, 9), (8, 16, 1, 1), 2, 0, 1, False, 1),
    "patches": ((2, 3, 14, 14), (8, 3, 4, 4), 4, 0, 1, False, 1),
    "narrow": ((1, 20, 12, 12), (2, 20, 3, 3), 1, 1, 1, False, 1),
    "depthwise": ((2, 20, 11, 11), (20, 1, 5, 5), 1, 2, 1, False, 20),
    "small_groups": ((2, 20, 9, 9), (40, 2, 3, 3), 2, 1, 1, False, 10),
    "transposed": ((2, 16, 7, 7), (16, 12, 3, 3), 2, 1, 1, True, 2),
}
QUICK = "dense", "small_groups", "transposed"


def counts(sizes):
    """Small whole numbers and no zero, so every sum is exact and no infinity meets a zero."""
    return torch.randint(1, 4, sizes).float()


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in LAYERS])
def test_a_special_value_reaches_only_the_results_that_read_it(name):
    image_sizes, weight_sizes, *moves, transposed, groups = LAYERS[name]
    settings = *[[each] * 2 for each in moves], transposed, [0, 0], groups

    def layer(image, weight, gradient):
        gradients = aten.convolution_backward(gradient, image, weight, None, *settings, [True, True, False])
        return aten.convolution(image, weight, None, *settings), *gradients[:2]

    torch.manual_seed(0)
    image, weight = counts(image_sizes), counts(weight_sizes)
    gradient = counts(aten.convolution(image, weight, None, *settings).shape)
    run = compiled(layer, (image, weight, gradient))
    for ours, eager in zip(run(image, weight, gradient), layer(image, weight, gradient)):
        assert torch.equal(ours, eager)
    for value in (math.nan, math.inf, 2.0**100):
        for place in ((0, 1, 2, 1), (-1, -1, -1, -1), (0, 0, 0, 0)):
            odd_image, odd_gradient = image.clone(), gradient.clone()
            odd_image[place] = value
            odd_gradient[(*place[:2], *[size // 2 for size in gradient.shape[2:]])] = value  # padding is not near
            for operands in ((odd_image, weight, gradient), (image, weight, odd_gradient)):
                torch.testing.assert_close(run(*operands), layer(*operands), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize(("images", "stride", "frozen"), [(1, 1, False), (3, 2, True)])
def test_tiles_on_a_border_skip_the_taps_on_its_padding(images, stride, frozen, target):
    """An infinite weight shows which of the padding's zeros are multiplied."""
    convolve = lambda image, weight: F.conv2d(image, weight, None, stride, 1)
    image, weight = counts((images, 130, 7 * stride, 7 * stride)), counts((70, 130, 3, 3))
    exact = convolve(image, weight)
    weight[0, 0, 0, 1] = math.inf
    function, inputs = (lambda image: convolve(image, weight), [image]) if frozen else (convolve, [image, weight])
    with thread_count(3):
        (result,) = compiled(function, inputs, target=target)(*inputs)
    assert torch.equal(result[:, 1:], exact[:, 1:]) and result[:, 0, 1:].isposinf().all()
    top = result[:, 0, 0]
    assert (top == exact[:, 0, 0]).sum() >= 5 * images and ((top == exact[:, 0, 0]) | top.isnan()).all()
