"""`flex_attention` is one graph and one fused kernel. The reference is eager's, without torch's compiler."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import firesteel
from firesteel.report import logs

pytestmark = pytest.mark.filterwarnings("ignore:return_lse is deprecated")
SLOPES, TABLE = torch.linspace(0.01, 0.1, 4), torch.linspace(-1, 1, 700).sin()
DOCUMENTS = torch.arange(350) // 77


@pytest.fixture(autouse=True)
def plain_eager(monkeypatch):
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def causal(b, h, q, k):
    return q >= k


def window(b, h, q, k):
    return q - k < 40


def same_document(b, h, q, k):
    return DOCUMENTS[q] == DOCUMENTS[k]


def alibi(score, b, h, q, k):
    return score - SLOPES[h] * (q - k)


def capped(score, b, h, q, k):
    return torch.tanh(score / 2) * 2 + TABLE[q - k + 349] * b


def operands(queries=300, keys=300, *, batch=1, shared=4, width=16, dtype=torch.float32):
    query = torch.randn(batch, queries, 4, 16, dtype=dtype).transpose(1, 2)
    return (
        query,
        torch.randn(batch, shared, keys, 16, dtype=dtype),
        torch.randn(batch, shared, keys, width, dtype=dtype),
    )


def block_mask(mask_mod, queries=300, keys=300, batch=None, heads=None):
    return flex.create_block_mask(mask_mod, batch, heads, queries, keys, device="cpu")


def check(function, *calls, fused=True, **options):
    """Compare with eager on each tuple of arguments. Return the schedules."""
    compiled = firesteel.compile(function, fullgraph=True, **options)
    with logs.captured("schedule") as schedules:
        for args in calls:
            result, expected = compiled(*args), function(*args)
            tolerance = 2e-5 if args[0].itemsize > 2 and not torch.is_autocast_enabled("cpu") else 2e-2
            torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
            first, second = (each[0] if isinstance(each, tuple) else each for each in (result, expected))
            assert first.squeeze().stride() == second.squeeze().stride()
    text = "\n".join(schedules)
    assert ("attention(" in text and "matmul" not in text) == fused, text
    return text


MASKS = {
    "window": flex.and_masks(causal, window),
    "documents": flex.and_masks(same_document, causal),
    "sinks": flex.or_masks(flex.and_masks(causal, window), lambda b, h, q, k: k < 3),
    "by head, with empty rows": lambda b, h, q, k: (k > q + 50 * h) & (k < q + 200 + b),
}


@pytest.mark.parametrize(("mask", "score_mod"), list(zip(MASKS, [alibi, None, capped, alibi])))
def test_masks_skip_blocks_and_no_score_is_stored(mask, score_mod):
    mask = block_mask(MASKS[mask], 290, 350, 2, 4)
    attend = lambda q, k, v: flex.flex_attention(q, k, v, score_mod, mask, enable_gqa=True)
    plain, bad_key, bad_value = (operands(290, 350, batch=2, shared=2, width=24) for _ in range(3))
    bad_key[1][0, 1, 100, 3], bad_value[2][1, 0, 200, 5] = math.nan, math.inf
    text = check(attend, plain, bad_key, bad_value)
    assert "13, 350]" in text and "290, 350]" not in text


def test_logsumexp_of_empty_infinite_and_nan_rows():
    mask, bias = block_mask(lambda b, h, q, k: q > k, 9, 20), torch.zeros(9, 20)
    request = flex.AuxRequest(lse=True)
    attend = lambda q, k, v, bias: flex.flex_attention(
        q, k, v, lambda s, b, h, i, j: s + bias[i, j], mask, scale=0.3, return_aux=request
    )
    hard = bias.clone()
    hard[3, 1] = hard[4, 0] = math.inf
    hard[4, 2], hard[5], hard[6] = math.nan, -math.inf, torch.finfo().min
    check(attend, (*operands(9, 20), bias), (*operands(9, 20), hard))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_and_one_query(dtype):
    attend = lambda q, k, v: flex.flex_attention(q, k, v, capped, return_lse=True)
    check(attend, operands(1 if dtype is torch.float64 else 33, 50, batch=2, dtype=dtype))


@pytest.mark.slow
def test_autocast():
    with torch.autocast("cpu"):
        check(lambda q, k, v: flex.flex_attention(q, k, v, alibi), operands(20, 30))


def test_the_mask_is_what_mask_mod_says_now():
    documents = DOCUMENTS.clone()
    mask = block_mask(lambda b, h, q, k: documents[q] == documents[k])
    compiled, args = firesteel.compile(flex.flex_attention, fullgraph=True), operands()
    for length in (77, 300, 10):
        documents.copy_(torch.arange(350) // length)
        torch.testing.assert_close(compiled(*args, block_mask=mask), flex.flex_attention(*args, block_mask=mask))


@pytest.mark.slow
def test_score_mod_sees_what_mask_mod_writes_to_an_index():
    def shifted(b, h, q, k):
        q += 5
        return q >= k

    mask, args = block_mask(shifted, 9, 20), operands(9, 20)
    attend = lambda q, k, v: flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + i * j % 3, mask)
    torch.testing.assert_close(firesteel.compile(attend)(*args), attend(*args))


def test_no_keys_are_refused_as_in_eager():
    with pytest.raises(IndexError, match="non-zero size"):
        firesteel.compile(lambda *args: flex.flex_attention(*args))(*operands(9, 0))


@pytest.mark.slow
def test_a_mask_made_in_the_graph_serves_all_lengths():
    def attend(q, k, v, documents):
        mask_mod = lambda b, h, i, j: (documents[i] == documents[j]) & (i >= j)
        return flex.flex_attention(q, k, v, alibi, block_mask(mask_mod, q.shape[2], k.shape[2]))

    calls = [(*operands(length, length), DOCUMENTS[:length]) for length in (300, 349, 257)]
    assert check(attend, *calls, dynamic=True).count("program(") == 1


@pytest.mark.slow
def test_a_block_mask_that_is_returned_has_eager_s_tables():
    def tables(documents):
        mask_mod = lambda b, h, i, j: (documents[i] <= documents[j] + h) & (i >= j - 9)
        return flex.create_block_mask(mask_mod, None, 2, 60, 70, "cpu", BLOCK_SIZE=(8, 16)).as_tuple()[2:10]

    documents = torch.arange(70) // 25
    torch.testing.assert_close(
        firesteel.compile(tables, fullgraph=True)(documents), tables(documents), check_stride=True
    )


@pytest.mark.parametrize("learns_bias", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_which_eager_lacks_on_the_cpu(learns_bias):
    mask, table = block_mask(MASKS["window"], 70, 70), TABLE.clone().requires_grad_(learns_bias)
    score_mod = lambda s, b, h, q, k: torch.tanh(s) * 3 + table[q - k + 349]

    def written_out(q, k, v):
        distance = torch.arange(70)[:, None] - torch.arange(70)
        scores = torch.tanh(q @ k.mT / 4) * 3 + table[distance + 349]
        return scores.masked_fill((distance < 0) | (distance >= 40), -math.inf).softmax(-1) @ v

    compiled = firesteel.compile(lambda q, k, v: flex.flex_attention(q, k, v, score_mod, mask), fullgraph=True)
    with logs.captured("schedule") as schedules:
        for _ in range(2):
            args = [each.requires_grad_() for each in operands(70, 70)]
            wanted = [*args, table] if learns_bias else args
            results = [torch.autograd.grad(each(*args).sin().sum(), wanted) for each in (compiled, written_out)]
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert ("matmul" in "".join(schedules)) == learns_bias


@pytest.mark.parametrize(
    "settings",
    [
        {"block_mask": block_mask(causal, 8, 9)},
        {"block_mask": block_mask(causal, 9, 9)[0]},
        {"kernel_options": {"BACKEND": "none"}},
        {"return_aux": flex.AuxRequest(max_scores=True)},
        {"score_mod": lambda s, b, h, q, k: s + SLOPES[k]},
    ],
)
def test_errors_are_eager_s(settings):
    with pytest.raises(Exception) as expected:
        flex.flex_attention(*operands(9, 9), **settings)
    with pytest.raises(expected.type) as raised:
        firesteel.compile(lambda *args: flex.flex_attention(*args, **settings))(*operands(9, 9))
    assert str(raised.value) == str(expected.value)
