"""A symbolic batch size may be 1, unless the program could tell that from eager."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tensor_harness import agree
from torch import nn

from firesteel.support.tested import Shortcut, is_tested

pytestmark = pytest.mark.skipif(not is_tested(Shortcut.ONE_ROW), reason=Shortcut.ONE_ROW.value)
W = nn.Parameter(torch.linspace(-1, 1, 36).view(6, 6), requires_grad=False)
SEVERAL_FIRST = pytest.param((3, 1, 2), id="several first")
ONE_FIRST = pytest.param((1, 3, 1), id="one first", marks=pytest.mark.slow)
ORDERS = pytest.mark.parametrize("rows", [SEVERAL_FIRST, ONE_FIRST])


def observed(program, *inputs):
    """All that can be seen of a call: values, strides, aliasing, warnings and errors."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            results = program(*inputs)
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError) as error:
            return str(error)
    results = results if isinstance(results, tuple) else (results,)
    tensors = [each for each in (*inputs, *results) if isinstance(each, torch.Tensor) and each.numel()]
    memory = [each.untyped_storage().data_ptr() for each in tensors]
    strides = [[step for step, size in zip(each.stride(), each.shape) if size > 1] for each in tensors]
    return results, inputs, strides, [memory.index(each) for each in memory], len(warned)


def counts_of(program, rows, **options):
    def scenario(compile):
        fast = compile(program)
        return [observed(fast, torch.randn(count, 4, 6)) for count in rows]

    return agree(scenario, dynamic=True, **options)


def heads_in_the_batch(x):
    heads = x.unflatten(2, (2, -1)).transpose(1, 2).reshape(len(x) * 2, x.shape[1], -1)  # a view for one row
    return (heads * 0.5) @ heads.mT


def keeps_a_copy(x):
    copy = x.transpose(0, 1).reshape(-1, 6)
    x.add_(1)
    return copy * 2


def writes_a_copy(x):
    x.transpose(0, 1).reshape(-1, 6).zero_()
    return x + 1


SHARED = {
    "layers": lambda x: F.layer_norm(F.gelu(x @ W) + x, [6]).softmax(-1)[:, 0],
    "over the batch": lambda x: (x.sum(0) / len(x), x.cumsum(0), x.flip(0), x.amax(0), x[-1] * 2),
    "the size as a number": lambda x: x.flatten(1) * len(x) ** 0.5 + torch.arange(len(x))[:, None] + max(len(x), 2),
    "heads in the batch": heads_in_the_batch,
    "joined": lambda x: torch.cat([x, x[:1]]).relu(),
}
APART = {
    "squeeze": lambda x: x.sum(1).squeeze() * 2,
    "contiguous": lambda x: x.transpose(0, 1).contiguous(),
    "reshape": lambda x: x.transpose(0, 1).reshape(-1, 6),
    "keeps a copy": keeps_a_copy,
    "writes a copy": writes_a_copy,
    "is_contiguous": lambda x: x + x.transpose(0, 1).is_contiguous(),
    "stride": lambda x: x + x.transpose(1, 2).reshape(len(x) * 6, 4).stride(0),
    "draws": lambda x: F.dropout(x.transpose(1, 2).reshape(len(x) * 6, 4), 0.5).sum(0),
    "branch": lambda x: x + 1 if len(x) > 1 else x - 1,
    "division": lambda x: x + 6 // (len(x) - 1),
    "evenly spaced": lambda x: x[:, 0, 0] + torch.linspace(1, 2, len(x)),
    "a Python index": lambda x: x * [10, 20, 30][min(len(x), 2)],
    "an axis": lambda x: x.softmax(min(len(x), 2) - 1),
    "an index that wraps": lambda x: x + x[len(x) - 2].storage_offset(),
    "slice": lambda x: x[:2] * 2,
    "tail": lambda x: x[1:].sum(0),
    "index": lambda x: x[1] * 2,
    "variance": lambda x: x.var(0),
    "batch norm": lambda x: F.batch_norm(x[:, 0], None, None, training=True),
    "broadcast": lambda x: x + torch.ones(3, 1, 1),
    "expand": lambda x: x.expand(3, -1, -1) * 2,
}


@ORDERS
@pytest.mark.parametrize("name", SHARED)
def test_one_graph_serves_one_row_and_several(name, rows):
    counts = counts_of(SHARED[name], rows, fullgraph=True)
    assert (counts["segments"], counts["reruns"]) == (1, 0)


@ORDERS
@pytest.mark.parametrize("name", APART)
def test_one_row_gets_its_own_code_where_eager_treats_it_apart(name, rows):
    assert counts_of(APART[name], rows, backend="eager", verify="never")["segments"] > 1


def test_a_batch_size_that_has_changed_may_be_one():
    def scenario(compile):
        fast = compile(lambda x, scale: x.softmax(-1) * scale)
        return [fast(torch.randn(rows, 4), scale) for rows, scale in [(3, 1), (2, 1), (1, 1), (1, 0.5), (5, 0.5)]]

    assert agree(scenario, backend="eager", fullgraph=True)["graphs"] == 3


def test_one_query_keeps_the_kernel_for_decoding():
    def scenario(compile):
        fast = compile(lambda query: F.scaled_dot_product_attention(query[None, None], W[None, None], W[None, None]))
        return [fast(torch.randn(rows, 6)) for rows in (3, 1)]

    assert agree(scenario, backend="eager", dynamic=True, fullgraph=True)["graphs"] == 2


def test_one_row_may_be_broadcast_after_it_was_a_batch():
    def scenario(compile):
        fast = compile(lambda x, y: (x + y, y * 2))
        sizes = [(1, 1), (3, 3), (3, 1), (1, 1), (1, 4), (2, 1), (2, 2)]
        return [observed(fast, torch.randn(first, 4), torch.randn(second, 4)) for first, second in sizes]

    assert agree(scenario, dynamic=True, fullgraph=True)["graphs"] == 3


def test_inputs_that_were_never_compared_have_one_row_together_or_not_at_all():
    def scenario(compile):
        fast = compile(lambda x, y: (x.sum(1), y.squeeze(1)))
        return [observed(fast, torch.randn(x, 4), torch.randn(y, 1)) for x, y in [(3, 3), (2, 5), (1, 1), (1, 4)]]

    assert agree(scenario, dynamic=True, backend="eager")["segments"] == 2


@pytest.mark.slow
@ORDERS
def test_gradients(rows):
    def scenario(compile):
        model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh())
        fast = compile(lambda x: model(x).square().mean())
        inputs = [torch.randn(count, 6, requires_grad=True) for count in rows]
        return [torch.autograd.grad(fast(x), [x, *model.parameters()]) for x in inputs]

    assert agree(scenario, dynamic=True, fullgraph=True)["graphs"] == 1


STEPS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.movedim(0, min(1, x.ndim - 1)),
    lambda x: x.contiguous(),
    lambda x: x.reshape(-1, x.shape[-1]),
    lambda x: x.flatten(),
    lambda x: x.squeeze(0),
    lambda x: x[None],
    lambda x: x[..., ::2],
    lambda x: x[-2:],
    lambda x: x * 2,
    lambda x: x.add_(1),
    lambda x: x.cumsum(0),
    lambda x: torch.cat([x, x]),
    lambda x: x.roll(1, 0),
    lambda x: x + torch.rand_like(x),
    lambda x: x.masked_fill(torch.arange(x.shape[-1]) >= x.shape[0] - 1, 0),
]


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=5), st.permutations([1, 3]))
def test_any_chain_of_views_and_writes_is_exact(steps, rows):
    def program(x):
        for step in steps:
            x = step(x) if x.ndim else x
        return x

    counts = counts_of(program, rows * 2, verify="never")
    assert counts["segments"] or counts["cache_hits"]


@pytest.mark.parametrize(
    "program", [lambda x: x.transpose(0, 1) * 2, lambda x: x[:, None].transpose(0, 1) + x[0]], ids=["batch", "new axis"]
)
def test_an_axis_of_size_one_has_eagers_stride(program):
    def scenario(compile):
        fast = compile(program)
        return [fast(torch.randn(rows, 4, 6)).stride() for rows in (3, 1)]

    agree(scenario, dynamic=True, fullgraph=True)


@pytest.mark.parametrize(
    "program",
    [lambda x: x.flatten(2).transpose(1, 2) * 2, lambda x: F.batch_norm(F.adaptive_avg_pool2d(x, 1), W[0], W[0].abs())],
    ids=["view", "batch norm"],
)
def test_channels_last_axes_of_size_one_have_eagers_strides(program):
    def scenario(compile):
        fast = compile(program)
        return [fast(torch.randn(rows, 6, 3, 5).to(memory_format=torch.channels_last)).stride() for rows in (3, 1)]

    agree(scenario, dynamic=True, fullgraph=True)


def test_a_variance_of_one_row_warns_only_as_eager_does(capfd):
    counts_of(lambda x: (x.var(0), x[:1].std(0), *torch.var_mean(x, 0)), (1, 1))
    assert not capfd.readouterr().err
