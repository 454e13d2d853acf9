"""Loads and stores that stand in for gathers and scatters, and the division of vectors of integers."""

import pytest
import torch
import torch.nn.functional as F
from cpu_harness import runnable_machines
from loop_harness import compiled


@pytest.fixture(autouse=True, params=runnable_machines(), ids=lambda machine: machine.name)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CPU", request.param.name)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.uint8, pytest.param(torch.float64, marks=pytest.mark.slow)], ids=str
)
def test_short_strides_touch_only_their_elements(dtype):
    def strided(x, out):
        out[1::3] += x[: len(out) - 1 : 3]
        return x[::5] + 1, x[2::8] * 2, F.pad(x[::4], (3, 2)) + 1

    compiled(strided, (torch.arange(251).to(dtype), torch.ones(200, dtype=dtype)))


def test_short_rows_are_vectorized_across():
    def rearranged(x, points):
        return x.permute(1, 2, 0).contiguous(), points.roll(1, 1) * points[:, :1], F.pad(x, (2, 3), "replicate")

    compiled(rearranged, (torch.randn(3, 7, 35), torch.randn(101, 3)))


def test_indices_near_and_far_give_the_same_elements():
    def gathers(x, small, places):
        return x[:, places], x.double()[:, places], small[:, places % 37], F.pad(x, (20, 20), "reflect")

    torch.manual_seed(0)
    x, small = torch.randn(2, 150), torch.randn(2, 37)
    ramps = torch.arange(131), torch.arange(131).flip(0) + 19, torch.arange(131) // 7 * 8, torch.randint(150, (131,))
    compiled(gathers, *((x, small, places) for places in ramps))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_quotients_are_exact(dtype):
    limits = torch.iinfo(dtype)
    small = torch.tensor([1, 2, 3, -7, 46341, 2**31 - 1, 2**31 - 2, -(2**31) + 1, -(2**31), 2**24 + 1], dtype=dtype)
    large = torch.cat([small[:7], torch.tensor([limits.max, limits.min, limits.max // 3], dtype=dtype)])
    calls = [torch.cartesian_prod(each, each).T.contiguous().unbind() for each in (small, large)]
    compiled(lambda a, b: (a // b, a % b, a.fmod(b)), *calls)
