"""Only the rows that are read are computed."""

import pytest
import torch
from graph_harness import lines_with, same_as_eager
from torch import nn
from torch.nn import functional as F

import firesteel


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.kv, self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 16), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x, causal=False):
        q, k, v = (each.unflatten(2, (2, 4)).transpose(1, 2) for each in (self.q(x), *self.kv(x).chunk(2, 2)))
        mask = None if causal else x[:, None, :, None, 0] * x[:, None, None, :, 1]
        x = x + F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal).transpose(1, 2).flatten(2)
        x = x * x.square().mean(-1, keepdim=True).rsqrt()
        return F.layer_norm(x + self.down(F.gelu(self.up(x))), [8])


READERS = {  # and how many GEMMs and attentions then have fewer rows
    "first token": (lambda layer, x: layer(x)[:, 0].tanh(), 4),
    "last two, reshaped": (lambda layer, x: layer(x)[:, -2:].transpose(0, 1).reshape(-1) + 1, 4),
    "one of the batch": (lambda layer, x: layer(x)[1] * 2, 0),
    "causal": (lambda layer, x: layer(x, causal=True)[:, -1].softmax(-1), 2),
    "one channel": (lambda layer, x: layer(x)[..., 0] * 2, 0),
    "two tokens": (lambda layer, x: (y := layer(x))[:, 0] + y[:, 1], 0),
    "all of it too": (lambda layer, x: ((y := layer(x))[:, 0] * 2, y), 0),
    "across tokens": (lambda layer, x: layer(x).softmax(1)[:, 0] * 2, 0),
}


@pytest.mark.parametrize("reader, dynamic", [*((name, False) for name in READERS), ("causal", True)])
def test_only_the_rows_that_are_read_are_computed(reader, dynamic):
    layer, (read, narrowed) = Layer(), READERS[reader]
    text = same_as_eager(lambda x: read(layer, x), torch.randn(3, 7, 8), dynamic=dynamic)
    assert firesteel.stats()["products_narrowed"] == narrowed and len(lines_with(text, "addmm")) == 4


def test_an_operand_that_is_on_both_sides_stays_whole():
    same_as_eager(lambda x: (x @ x)[0] + 1, torch.randn(6, 6))


def test_a_cut_of_a_cut():
    x, weight = torch.randn(6, 4, 8), torch.randn(8, 8)
    same_as_eager(lambda x, weight: ((x @ weight)[:, 1] @ weight)[2] + 1, x, weight)
    assert firesteel.stats()["products_narrowed"] == 2


@pytest.mark.parametrize(
    "read", [lambda y: (y * 1j).t().view(-1) * 2, lambda y: torch.rand_like(y + 1), torch.randn_like]
)
def test_the_rows_keep_their_order_in_memory(read):
    function = lambda x, weight: read((x @ weight).permute(2, 1, 0)[:, 0])
    inputs, results = (torch.randn(4, 6, 8), torch.randn(8, 8)), []
    firesteel.reset()
    for each in (firesteel.compile(function, verify="never"), function):
        torch.manual_seed(1)
        results.append(each(*inputs))
    torch.testing.assert_close(*results, check_stride=True)
    assert firesteel.stats()["products_narrowed"] == (read is not torch.randn_like)
