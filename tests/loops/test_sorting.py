"""`sort`, `topk` and `histc` give eager's bits, in eager's order of ties."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_harness import compiled, programs

import firesteel
from firesteel.torch_api import sort_order

HARD = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42, -1e-42, 1.0, -1.0]


def orders(x, count):
    tops = [x.topk(count, largest=largest, sorted=sort) for largest, sort in ((True, True), (False, False))]
    return x.sort(), x.sort(stable=True, descending=True), *tops


def assert_same_bits(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert torch.equal(ours.indices, theirs.indices)
        assert torch.equal(ours.values.nan_to_num().view(torch.uint8), theirs.values.nan_to_num().view(torch.uint8))


def test_any_length_and_any_share_of_ties():
    fast = firesteel.compile(orders, fullgraph=True, dynamic=True)
    with programs() as made:
        fast(torch.randn(3, 700), 5)

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(st.integers(2, 1500), st.integers(2, 40), st.sampled_from([1, 3, 30, 10**6]), st.randoms())
    def check(length, count, distinct, random):
        torch.manual_seed(random.getrandbits(32))
        x = torch.randint(distinct, (3, length)).float()
        x[1] = torch.where(torch.rand(length) < 0.3, torch.tensor(HARD)[torch.randint(10, (length,))], x[1])
        x[2] = x[2].sort(descending=length % 2 == 0).values
        assert_same_bits(fast(x, min(count, length)), orders(x, min(count, length)))

    check()
    assert sum(str(getattr(step, "contraction", "")).startswith("sort") for step in made[0].steps) == 4


def against_quicksort(length):
    """McIlroy's adversary: values are fixed only as GNU's partition compares them, so that every pivot is poor."""
    values, items, fixed = [length] * length, list(range(length)), iter(range(length))

    def less(a, b):
        if values[items[a]] == values[items[b]] == length:
            values[items[b]] = next(fixed)
        return values[items[a]] < values[items[b]]

    start = 0
    for _ in range(2 * length.bit_length()):
        a, b, c = start + 1, (start + length) // 2, length - 1
        if less(a, b):
            median = b if less(b, c) else c if less(a, c) else a
        else:
            median = a if less(a, c) else c if less(b, c) else b
        items[start], items[median] = items[median], items[start]
        left, right = start + 1, length - 1
        while True:
            while less(left, start):
                left += 1
            while less(start, right):
                right -= 1
            if left >= right:
                break
            items[left], items[right], left, right = items[right], items[left], left + 1, right - 1
        start = left
    values = torch.tensor(values)
    assert (values == length).sum() > length // 2  # so these ties are left to the heap
    return values + (values == length) * torch.randint(3, (length,))


def test_ties_where_partitioning_gives_way_to_a_heap():
    compiled(lambda x: (x.sort(), x.topk(250, largest=False)), [against_quicksort(300)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.uint8])
def test_dtypes_and_axes(dtype):
    def ordered(x):
        return x.sort(0, descending=True), x.argsort(dim=1, stable=True), x.topk(3, 1), x.mT.topk(1, 0, False)

    x = torch.randint(-9, 9, (20, 35, 2)).to(dtype)
    hard = torch.tensor(HARD)[x.long() % 10].to(dtype) if dtype.is_floating_point else x * (torch.iinfo(dtype).max // 9)
    compiled(ordered, [x], [hard], rtol=0, atol=0)


def test_a_long_vector_of_integers_is_stable_as_in_eager():
    calls = [[torch.randint(5, (length,))] for length in (sort_order.GRAIN_SIZE - 1, sort_order.GRAIN_SIZE)]
    compiled(lambda x: (x.sort(), (x > 2).sort()), *calls, dynamic=True)


@pytest.mark.parametrize("evaluated", [False, True])
def test_gradients(evaluated):
    x = torch.randint(4, (3, 40)).float().requires_grad_()
    compiled(lambda x: (x.sort().values, (x * 2).topk(4).values), [x], evaluated=evaluated)


def test_one_key_at_a_time_without_avx512(monkeypatch):
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("the other tests have done so")
    monkeypatch.setenv("FIRESTEEL_CPU", "avx2")
    compiled(lambda x: orders(x, 4) + orders(x[:, :99].long(), 9), [torch.randint(20, (3, 333)).float()])


def test_another_library_keeps_its_unstable_sorts(monkeypatch):
    monkeypatch.setattr(sort_order, "has_gnu_ties", lambda: False)
    compiled(lambda x: orders(x, 2), [torch.randn(9)], left=["aten.sort.default", "aten.topk.default"])


def test_histc_bins_as_eager_does():
    edges = torch.linspace(-0.3, 2.9, 8)
    x = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), torch.tensor(HARD), torch.randn(99)])
    compiled(lambda x: (x.histc(7, -0.3, 2.9), x.double().histc(32, 0, 31)), [x], [x.round().abs()], rtol=0, atol=0)
