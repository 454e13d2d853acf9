"""A NaN or +inf in an added mask shows as in eager, even where the score is hidden."""

import math

import pytest
import torch
from torch.nn import functional as F

import firesteel


def causal_with_a_mask(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=True)


def added_after_a_fill(q, k, v, mask):
    scores = (q @ k.mT).masked_fill(torch.arange(40)[:, None] < torch.arange(40), -math.inf) + mask
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


@pytest.mark.parametrize("function", [causal_with_a_mask, added_after_a_fill])
def test_above_the_diagonal(function):
    if function is causal_with_a_mask and torch.__version__ >= "2.16":
        pytest.skip("this torch refuses a mask beside `is_causal`")
    torch.manual_seed(0)
    operands, mask = torch.randn(3, 1, 2, 40, 16), torch.randn(40, 40)
    fast, before = firesteel.compile(function, fullgraph=True), firesteel.stats()
    for value in (0, -math.inf, math.inf, math.nan):
        mask[3, 30] = value
        torch.testing.assert_close(fast(*operands, mask), function(*operands, mask), equal_nan=True)
        assert not value <= 0 or not (firesteel.stats() - before)["reruns"]
    assert function is causal_with_a_mask or (firesteel.stats() - before)["attentions_fused"] == 1
