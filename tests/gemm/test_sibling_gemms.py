import pytest
import torch
from gemm_harness import random
from torch import nn
from torch.nn import functional as F

import firesteel
from firesteel.report.logs import captured


class Attention(nn.Module):
    def __init__(self, bias, shared_heads):
        super().__init__()
        self.query = nn.Linear(200, 192, bias)
        self.key, self.value = (nn.Linear(200, 32 * shared_heads, bias) for _ in range(2))

    def forward(self, x):
        heads = [layer(x).unflatten(2, (-1, 32)).transpose(1, 2) for layer in (self.query, self.key, self.value)]
        return F.scaled_dot_product_attention(*heads, enable_gqa=True)


def schedule_and_result(module, x, **options):
    with captured("schedule") as logs:
        result = firesteel.compile(module, fullgraph=True, **options)(x)
    return "".join(logs), result


@pytest.mark.parametrize(
    ("rows", "bias", "shared_heads", "freeze", "dtype"),
    [
        (1, False, 2, False, torch.float32),
        (1, True, 6, True, torch.float32),
        (20, True, 2, False, torch.float32),
        (20, True, 2, True, torch.float32),
        (100, False, 6, False, torch.float32),
        (20, True, 6, False, torch.bfloat16),
    ],
)
@torch.no_grad()
def test_the_projections_of_attention_are_one_gemm(rows, bias, shared_heads, freeze, dtype):
    torch.manual_seed(0)
    module, x = Attention(bias, shared_heads).to(dtype).eval(), random(1, rows, 200, dtype=dtype)
    schedule, result = schedule_and_result(module, x, freeze=freeze)
    assert schedule.count("sibling matmuls") == 1 and "matmul(" not in schedule
    torch.testing.assert_close(result, module(x), rtol=0, atol=1e-5 if dtype == torch.float32 else 2e-2)


@torch.no_grad()
def test_merged_weights_are_still_read_in_place():
    module, x = Attention(True, 2), random(1, 3, 200)
    fast = firesteel.compile(module, fullgraph=True)
    fast(x)
    module.value.weight.data.mul_(2)
    torch.testing.assert_close(fast(x), module(x))


@torch.no_grad()
def test_gemms_with_an_epilogue_stay_apart():
    gate, up = nn.Linear(64, 128), nn.Linear(64, 128)
    schedule, _ = schedule_and_result(lambda x: F.silu(gate(x)) * up(x), random(4, 64))
    assert schedule.count("matmul(") == 2
