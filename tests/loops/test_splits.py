"""Long scans, scatters and sums of few results are cut into parts for a large team."""

import math

import pytest
import torch
from loop_harness import compiled, kernels_in, only
from native_harness import thread_count
from torch.nn import functional as F

from firesteel.loops.ir.index import trip_count

N = 20_011
TEAMS = [3, 16, pytest.param(64, marks=pytest.mark.slow)]


def longest_serial_loop(program):
    kernels = [launch.kernel for launch in kernels_in(program)]
    return max(trip_count(serial.loops) for kernel in kernels for serial in kernel.serial_loops)


def with_specials(x):
    x = x.clone()
    x.view(-1)[[5000, 9000, 15000]] = torch.tensor([math.inf, -math.inf, math.nan], dtype=x.dtype)
    return x


@pytest.mark.parametrize("team", TEAMS)
def test_long_scans(team):
    def scans(x, rows, counts):
        return x.cumsum(0), rows.cumsum(0), counts.cumsum(1), *x.cummax(0)

    inputs = torch.randn(N), torch.randn(N, 3), torch.randint(-(2**62), 2**62, (2, N))
    with thread_count(team):
        program = only(compiled(scans, inputs, (with_specials(inputs[0]), *inputs[1:])))
    assert longest_serial_loop(program) == (N if team == 3 else 2048)


def test_a_running_sum_never_falls_and_a_running_product_keeps_its_order():
    x = torch.rand(N, dtype=torch.float64) * (torch.rand(N) < 0.5)
    factors = torch.full((N,), 1e30).index_fill(0, torch.tensor(0), 0)
    with thread_count(16):
        compiled(lambda x: (x.cumsum(0).diff() >= 0).all(), (x,))
        assert longest_serial_loop(only(compiled(lambda x: x.cumprod(0), (factors,)))) == N


@pytest.mark.parametrize("team", TEAMS)
def test_long_scatters(team):
    def scatters(base, places, values, table, rows):
        counts = torch.zeros(50, dtype=torch.int64).scatter_add(0, places, torch.ones_like(places))
        largest = base.scatter_reduce(0, places, values, "amax")
        sums = base.scatter_add(0, places, values)
        return counts, largest, sums, sums[-1].signbit(), table.index_add_(0, places, rows)

    base = torch.randn(50).index_fill(0, torch.tensor(49), -0.0)
    inputs = [base, torch.randint(49, (N,)), torch.randn(N), torch.randn(50, 5), torch.randn(N, 5)]
    with thread_count(team):
        made = compiled(scatters, inputs, [*inputs[:2], with_specials(inputs[2]), *inputs[3:]], rtol=1e-4, atol=1e-3)
    assert (longest_serial_loop(only(made)) < N) == (team > 3)


def test_a_long_scatter_keeps_the_signs_of_zeros():
    values = torch.tensor([0.0, -0.0, 1.0, -1.0]).repeat(N // 4)
    inputs = torch.full((4,), -0.0), torch.tensor([0, 1, 2, 2]).repeat(N // 4), values
    with thread_count(16):
        compiled(lambda base, places, values: 1 / base.index_add(0, places, values), inputs)


@pytest.mark.parametrize("team", TEAMS)
def test_sums_of_columns_and_gradients_of_embeddings(team):
    def function(x, table, tokens):
        return x.sum((0, 1)), x.amax((0, 1)), F.embedding(tokens, table)

    inputs = torch.randn(5, 211, 130), torch.randn(7, 8, requires_grad=True), torch.randint(7, (3, 1001))
    with thread_count(team):
        forward, backward = compiled(function, inputs, rtol=1e-4, atol=1e-2)
    assert (longest_serial_loop(forward) < 5 * 211) == (longest_serial_loop(backward) < 3003) == (team > 3)


def test_parts_suit_any_size():
    def function(x, places):
        return x.cumsum(0), x.new_zeros(9).index_add(0, places, x)

    calls = [(torch.randn(size), torch.randint(9, (size,))) for size in (N, 3, 2048, 2049, 4096)]
    with thread_count(16):
        only(compiled(function, *calls, dynamic=True, rtol=1e-4, atol=1e-3))


def test_the_later_zero_is_the_extreme_across_blocks():
    zeros = torch.where(torch.arange(N) % 3 == 0, 0.0, -0.0)
    with thread_count(16):
        compiled(lambda x: (1 / x.cummax(0).values, 1 / x.cummin(0).values), (zeros,))


def test_the_sum_of_a_lone_negative_zero_is_positive():
    compiled(lambda x: [1 / each(0) for each in (x.sum, x.mean, x.cumsum)], (torch.full((1, 4), -0.0),))
