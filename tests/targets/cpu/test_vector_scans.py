"""Running extremes go by whole vectors."""

import math

import pytest
import torch

import firesteel
from firesteel.report.logs import captured


def scans(x):
    return *x.cummax(1), *x.cummin(1), *(x > 4).cummax(1)


@pytest.mark.parametrize(
    ("dtype", "length"), [(torch.float32, 77), (torch.float64, 5), (torch.bfloat16, 32), (torch.uint8, 77)], ids=str
)
def test_ties_zeros_and_nans_are_eagers(dtype, length):
    torch.manual_seed(0)
    x = (torch.randn(6, length) * 3).round().to(dtype)
    fast = firesteel.compile(scans, fullgraph=True, dynamic=False)
    with captured("kernel_code") as code:
        fast(x)
    assert "shufflevector" in code[0]
    x[0] = x[0] * 0
    if dtype.is_floating_point:
        x[1, 2] = x[1, -2] = math.nan
        x[2, :3], x[3, :3] = -math.inf, math.inf
    assert [repr(each.tolist()) for each in fast(x)] == [repr(each.tolist()) for each in scans(x)]
