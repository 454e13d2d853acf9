import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from firesteel.errors import GraphBreakError

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
LENGTHS = [3, 5, 2], [4, 2, 7, 1], [6, 9, 3, 2, 2]


def jagged(lengths, requires_grad=False):
    rows = [torch.randn(length, 8) for length in lengths]
    return torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=requires_grad)


def dense(result):
    if isinstance(result, (tuple, list)):
        return [each for item in result for each in dense(item)]
    if isinstance(result, torch.Tensor) and result.is_nested:
        return [result.values(), result.offsets(), result.dim(), result._ragged_idx, result._maybe_max_seqlen or 0]
    return [result]


def agree(function, all_lengths=LENGTHS, trains=False, **options):
    firesteel.reset()
    fast, before = firesteel.compile(function, **options), firesteel.stats()
    weights = list(function.parameters()) if isinstance(function, nn.Module) else []
    for lengths in all_lengths:
        x, found = jagged(lengths, trains), []
        for each in fast, function:
            torch.manual_seed(0)
            results = dense(each(x))
            if trains:
                loss = sum(each.sin().sum() for each in results if getattr(each, "requires_grad", False))
                nested, *others = torch.autograd.grad(loss, [x, *weights])
                results += [nested.values(), *others]
            found.append(results)
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    return firesteel.stats() - before


def computes_pointwise(x):
    y = (F.gelu(x) * 2 - x.sin() / (1 + x**2)).relu_()
    y += torch.arange(8.0)
    return y, torch.where(x > 0, x, 0.5).double(), 1 - x.masked_fill(x < -1, 0), F.dropout(x, 0.5)


def reshapes(x):
    batch, ragged, width = x.shape
    heads = x.view(batch, ragged, 2, width // 2).transpose(1, 2)
    left, right = x.chunk(2, dim=-1)
    joined = torch.cat([right, left, x[..., 1:3]], -1)
    return (heads * 2).transpose(1, 2).flatten(-2), joined.unsqueeze(-1), x.size(-1), ragged == joined.size(1)


def reduces(x):
    centred = x - x.mean(1, keepdim=True)
    return x.sum(1), centred, x.amax(1), x.softmax(1), x.softmax(-1), x.sum(), x.mean(-1, keepdim=True), x.sum((0, 1))


def constructs(x):
    values, offsets = x.values().tanh(), x.offsets()
    same = torch.nested.nested_tensor_from_jagged(values, offsets)
    by_lengths = torch.nested.nested_tensor_from_jagged(values, lengths=offsets.diff())
    listed = torch.nested.as_nested_tensor([values[:2], values[2:5] * 2], layout=torch.jagged)
    return same * x, by_lengths.sum(1), listed + 1, x.to_padded_tensor(-1.0), x.is_nested


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = (each.contiguous().unflatten(-1, (2, 4)) for each in self.project(self.norm(x)).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return x + self.out(attended.transpose(1, 2).flatten(-2))


PROGRAMS = [computes_pointwise, reshapes, reduces, constructs, Block()]


@pytest.mark.parametrize("function", PROGRAMS)
def test_is_one_graph(function):
    with torch.no_grad():
        counts = agree(function, LENGTHS[:1] * 2, fullgraph=True)
    assert (counts["segments"], counts["graphs"], counts["reruns"]) == (1, 1, 0) and counts["kernels"]


def has_gradients(x):
    y = F.dropout(F.gelu(x) * 2 - x.sin() / (1 + x**2)) @ torch.ones(8, 3)
    return y.softmax(-1), y.amax(1), F.rms_norm(x, (8,)).values(), x.to_padded_tensor(0.0), x.sum()


@pytest.mark.slow
@pytest.mark.parametrize("function", PROGRAMS)
def test_takes_changing_lengths(function):
    with torch.no_grad():
        counts = agree(function, fullgraph=True)
    assert (counts["segments"], counts["reruns"]) == (2, 0)


def test_trains():
    assert agree(Block(), LENGTHS[:1] * 2, trains=True, fullgraph=True)["graphs"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("function", [has_gradients, Block()])
def test_trains_with_changing_lengths(function):
    counts = agree(function, trains=True, fullgraph=True)
    assert (counts["segments"], counts["reruns"]) == (2, 0)


def test_results_share_the_ragged_size_of_their_input():
    fast, x = firesteel.compile(lambda x: (x * 2, x.shape), fullgraph=True), jagged([2, 3])
    for doubled, shape in fast(x), fast(x):
        assert doubled.offsets() is x.offsets() and (doubled + x).shape == shape == x.shape


def test_a_nan_stays_in_its_sequence():
    fast, x = firesteel.compile(Block(), fullgraph=True), jagged([3, 5, 2])
    with torch.no_grad():
        fast(x)
        x.values()[3] = math.nan
        assert [bool(each.isnan().any()) for each in fast(x).unbind()] == [False, True, False]


def test_an_empty_sequence():
    agree(lambda x: (x.sum(1), x.amax(1), x.to_padded_tensor(0.0)), [[2, 3, 3], [3, 0, 5]])


def test_a_write_reaches_the_argument():
    fast, x = firesteel.compile(lambda x: x.mul_(2).sum(1)), jagged([2, 3])
    expected = x.values() * 8
    for _ in range(3):
        fast(x)
    torch.testing.assert_close(x.values(), expected)


@pytest.mark.parametrize("function", [lambda x: x.unbind(), lambda x: (x * 2)[1], lambda x: x.max(1)])
def test_the_rest_breaks(function):
    agree(function, LENGTHS[:1] * 2)
    with pytest.raises(GraphBreakError, match="of a jagged tensor"):
        firesteel.compile(function, fullgraph=True)(jagged([2, 3]))


def test_errors_are_those_of_eager():
    with pytest.raises(RuntimeError, match="cannot call binary pointwise function"):
        firesteel.compile(lambda a, b: a + b)(jagged([2, 3]), jagged([2, 3]))
    with pytest.raises(RuntimeError, match="batch dimension"):
        firesteel.compile(lambda a: a.sum(0))(jagged([2, 3]))
