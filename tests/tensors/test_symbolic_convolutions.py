"""One graph serves a convolution at every size, with eager's strides, whichever back end eager picks for that size."""

import pytest
import torch
from torch import nn

import firesteel

LAYERS = {
    "3x3": lambda: nn.Conv2d(4, 8, 3),
    "1x1": lambda: nn.Conv2d(4, 8, 1),
    "grouped": lambda: nn.Conv2d(4, 8, 3, stride=2, groups=2),
    "1-d": lambda: nn.Conv1d(4, 8, 3),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_one_graph_for_every_back_end(name, channels_last):
    layer = LAYERS[name]()
    fast, before = firesteel.compile(layer, dynamic=True), firesteel.stats()
    for batch, side in ((2, 9), (3, 90), (17, 7), (1, 11)):
        x = torch.randn(batch, *[side] * (layer.weight.ndim - 2), 4).movedim(-1, 1)
        x = x if channels_last else x.contiguous()
        actual, expected = fast(x), layer(x)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        assert actual.stride()[1:] == expected.stride()[1:]
    made = firesteel.stats() - before
    assert made["graphs"] == 1 and made["kernels"] + made["kernels_from_cache"]
    with pytest.raises(RuntimeError, match="Kernel size|channels"):
        fast(torch.randn(2, 4 + (name == "1x1"), *[2] * (layer.weight.ndim - 2)))
