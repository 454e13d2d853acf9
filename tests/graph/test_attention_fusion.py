"""Attention that is written out becomes the fused operator, and means the same."""

import math

import pytest
import torch
from graph_harness import compile_and_run, lines_with, same_as_eager
from torch import nn
from torch.nn import functional as F

import firesteel


def fused(text, suffix=""):
    """The calls of our fused operator, and of ATen's."""
    names = f" attend{suffix}(", f"_flash_attention_for_cpu{suffix}("
    return [line for line in text.splitlines() if any(name in line for name in names)]


def masking(line):
    """Whether the call is causal, and whether a mask is left."""
    return "is_causal=True" in line, any(
        f"{key}=" in line.replace(f"{key}=None", "") for key in ("attn_mask", "visible")
    )


def operands(*leading, rows=5, keys=7, width=8, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(*leading, length, width, dtype=dtype) for length in (rows, keys, keys)]


def padding(batch=2, keys=7):
    """Its last row hides every key."""
    return (torch.arange(keys) >= torch.tensor([4] * (batch - 1) + [0])[:, None])[:, None, None]


WRITTEN_OUT = {
    "divided": lambda q, k, v, m: (q @ k.mT / math.sqrt(8)).softmax(-1) @ v,
    "scaled first": lambda q, k, v, m: F.dropout(F.softmax((q * 0.3) @ k.transpose(2, 3), 3), 0.1, False) @ v,
    "-inf fill": lambda q, k, v, m: (q @ k.mT * 0.3).masked_fill(m, -math.inf).softmax(-1) @ v,
    "finite fill": lambda q, k, v, m: (q @ k.mT * 0.3).masked_fill(m, -1e9).softmax(-1) @ v,
    "fill, then scale": lambda q, k, v, m: ((q @ k.mT).masked_fill(m, -math.inf) / 3).softmax(-1) @ v,
    "where": lambda q, k, v, m: torch.where(~m, q @ k.mT, torch.finfo().min).softmax(-1) @ v,
    "added": lambda q, k, v, m: (m * torch.finfo().min + q @ k.mT * 0.3).softmax(-1, dtype=torch.float32) @ v,
    "bias and fill": lambda q, k, v, m: (q @ k.mT + k[:1, :, None, :, 0]).masked_fill(m, -math.inf).softmax(-1) @ v,
    "einsum": lambda q, k, v, m: torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v),
}


@pytest.mark.parametrize("form", WRITTEN_OUT)
def test_attention_written_by_hand_is_fused(form):
    text = same_as_eager(WRITTEN_OUT[form], *operands(2, 3), padding())
    assert fused(text) and not lines_with(text, "bmm")


@pytest.mark.parametrize("form", ["-inf fill", "finite fill", "where"])
def test_a_fill_hides_padding_that_is_not_finite(form):
    q, k, v = operands(2, 3)
    k[0, :, 4], k[0, :, 5], q[1] = math.nan, math.inf, math.nan
    assert fused(same_as_eager(WRITTEN_OUT[form], q, k, v, padding(), verify="never"))


@pytest.mark.parametrize("leading", [(), (3,), (2, 2, 3)])
def test_any_number_of_leading_axes(leading):
    bias = torch.randn(*leading[1:], 1, 7)
    text = same_as_eager(lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, *operands(*leading), bias)
    assert fused(text)


MODIFIED = {
    "mild fill": lambda q, k, v, m: (q @ k.mT).masked_fill(m, -3.0).softmax(-1) @ v,
    "fill, then negated": lambda q, k, v, m: ((q @ k.mT).masked_fill(m, -1e9) * -1).softmax(-1) @ v,
    "rounded scores": lambda q, k, v, m: (q.round() @ k.round().mT * 37).bfloat16().float().softmax(-1) @ v,
    "capped": lambda q, k, v, m: (q @ k.mT).tanh().softmax(-1) @ v,
    "gated": lambda q, k, v, m: ((s := q @ k.mT) * s.sigmoid()).softmax(-1) @ v,
}


@pytest.mark.parametrize("form", MODIFIED)
def test_any_function_of_each_score_is_fused(form):
    (line,) = fused(same_as_eager(MODIFIED[form], *operands(2, 3), padding()))
    assert "modified=" in line


LEFT_ALONE = {
    "weights returned": lambda q, k, v, m: ((w := (q @ k.mT).softmax(-1)) @ v, w),
    "other axis": lambda q, k, v, m: (q @ k.mT).softmax(-2) @ v,
    "rounded weights": lambda q, k, v, m: (q @ k.mT * 0).softmax(-1).bfloat16().float() @ v,
    "wider mask": lambda q, k, v, m: (q @ k.mT + m.double() * -1e300).softmax(-1).float() @ v,
    "symmetric": lambda q, k, v, m: ((s := k @ k.flip(2).mT).tanh() + s.mT).softmax(-1) @ v,
}


@pytest.mark.parametrize("form", LEFT_ALONE)
def test_what_only_looks_like_attention_is_left_alone(form):
    assert not fused(same_as_eager(LEFT_ALONE[form], *operands(2, 3), padding()))


def attend(q, k, v, visible):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)


def grid(q, k):
    return torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])


MASKS = {  # the mask, and then whether is_causal is set and whether a mask is left
    "causal": (lambda row, column, m: column <= row, True, False),
    "strict, shifted": (lambda row, column, m: row + 1 > column, True, False),
    "tril": (lambda row, column, m: torch.ones(row.shape[0], column.shape[0]).tril().bool(), True, False),
    "not triu": (lambda r, c, m: ~torch.ones(r.shape[0], c.shape[0], dtype=torch.bool).triu(1), True, False),
    "causal and padded": (lambda row, column, m: (column <= row) & ~m, True, True),
    "everything": (lambda row, column, m: (column >= 0) & (row >= 0), False, False),
    "one ahead": (lambda row, column, m: column <= row + 1, False, True),
    "strict": (lambda row, column, m: column < row, False, True),
    "backwards": (lambda row, column, m: column >= row, False, True),
    "window": (lambda row, column, m: (column <= row) & (column > row - 2), True, True),
}


@pytest.mark.parametrize("form, dynamic", [*((form, False) for form in MASKS), ("causal and padded", True)])
def test_masks_made_from_positions(form, dynamic):
    mask, causal, is_left = MASKS[form]
    function = lambda q, k, v, m: attend(*[x.view(*x.shape[:3], 8) for x in (q, k, v)], mask(*grid(q, k), m))
    (line,) = fused(same_as_eager(function, *operands(2, 3), padding(), dynamic=dynamic))
    assert masking(line) == (causal, is_left)


def test_a_frozen_triangle_becomes_is_causal():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.triangle = nn.Parameter(torch.ones(1, 1, 16, 16).tril(), requires_grad=False)

        def forward(self, q, k, v):
            return (q @ k.mT).masked_fill(self.triangle[:, :, :7, :7] == 0, -math.inf).softmax(-1) @ v

    (line,) = fused(same_as_eager(Head(), *operands(2, 3, rows=7), freeze=True))
    assert masking(line) == (True, False)


def test_repeated_keys_are_shared_in_both_directions():
    def function(q, k, v):
        k, v = k.repeat_interleave(2, 1), v[:, :, None].expand(2, 2, 2, 7, 8).reshape(2, 4, 7, 8)
        return attend(q, k, v, torch.arange(7) <= torch.arange(5)[:, None])

    inputs = [each.requires_grad_() for each in (operands(2, 4)[0], *operands(2, 2)[1:])]
    result, text = compile_and_run(function, *inputs)
    slope, expected = torch.randn_like(result), function(*inputs)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(torch.autograd.grad(result, inputs, slope), torch.autograd.grad(expected, inputs, slope))
    assert not lines_with(text, "expand") and not lines_with(text, "sum") and not lines_with(text, "where")


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_what_transformers_adds_under_tracing_is_removed(implementation):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
    config = transformers.LlamaConfig(
        **sizes, num_key_value_heads=2, use_cache=False, attn_implementation=implementation
    )
    model = transformers.LlamaModel(config).eval()
    with torch.no_grad():
        text = same_as_eager(lambda ids: model(ids).last_hidden_state, torch.randint(50, (2, 7)))
    (line,) = fused(text)
    assert masking(line) == (True, False)
    assert not any(lines_with(text, word) for word in ("cumsum", "index.", "expand", "where"))
    assert firesteel.stats()["attentions_fused"] == (implementation == "eager")


def causal(q, k):
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)


def scaled_unseen(q, k, v, m):
    scores = q @ k.mT
    with torch.no_grad():
        scores *= 0.3
    return scores.softmax(-1) @ v


TRAINED = {  # and whether it is fused
    "plain": (lambda q, k, v, m: (q @ k.mT / 3).softmax(-1) @ v, True),
    "causal": (lambda q, k, v, m: (q @ k.mT).masked_fill(causal(q, k), -1e9).softmax(-1) @ v, True),
    "padded": (lambda q, k, v, m: (q @ k.mT * 0.3).masked_fill(m[:1], -math.inf).softmax(-1) @ v, True),
    "fixed keys": (lambda q, k, v, m: (q @ k.detach().mT).softmax(-1) @ v.detach(), True),
    "one tensor": (lambda q, k, v, m: (k @ k.mT).softmax(-1) @ k, True),
    "hidden rows": (lambda q, k, v, m: (q @ k.mT).masked_fill(m, -1e9).softmax(-1) @ v, True),
    "scaled under no_grad": (scaled_unseen, False),
    "learned bias": (lambda q, k, v, m: (q @ k.mT + v[:, :, None, :, 0]).softmax(-1) @ v, False),
}


@pytest.mark.parametrize("form", TRAINED)
def test_the_backward_pass_is_fused_too(form):
    (function, is_fused), inputs = TRAINED[form], [each.requires_grad_() for each in operands(2, 3)]
    result, text = compile_and_run(function, *inputs, padding())
    slope, results = torch.randn_like(result), (result, function(*inputs, padding()))
    torch.testing.assert_close(
        *[(each, torch.autograd.grad(each, inputs, slope, allow_unused=True)) for each in results]
    )
    assert (bool(fused(text, "_backward")), bool(lines_with(text, "bmm"))) == (is_fused, not is_fused)


def test_masks_that_are_applied_under_other_shapes():
    def function(q, k, v, m, slopes):
        scores = torch.baddbmm(slopes, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.3).view(2, 3, 5, 7) + m * -1e9
        return scores.softmax(-1).flatten(0, 1) @ v.flatten(0, 1)

    assert fused(same_as_eager(function, *operands(2, 3), padding()[:1], torch.randn(6, 1, 7)))
