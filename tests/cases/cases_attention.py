"""Attention with masks and modified scores."""

import torch

CALLS = range(3)


def case_flex_attention_with_a_block_mask(compile):
    """Flex attention with a block mask and a score that reads a changing tensor is captured whole."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    slopes = torch.rand(2)
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 9), None, None, 40, 40, device="cpu")
    lean = lambda score, b, h, i, j: score + slopes[h] * (j - i)
    f, seen = compile(lambda q, k, v: flex_attention(q, k, v, lean, mask), fullgraph=True), []
    for _ in CALLS:
        seen.append(f(*(torch.randn(1, 2, 40, 16) for _ in range(3))))
        slopes.mul_(0.5)
    return seen
