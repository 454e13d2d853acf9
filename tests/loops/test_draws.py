"""Native draws give eager's bits, and leave the generator in eager's state."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loop_harness import calls_in, programs
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.runtime.cpu.samplers import Sampler
from firesteel.runtime.ops import sampling
from firesteel.targets.cpu.sampling.transforms import AtenBuild

pytestmark = pytest.mark.skipif(not Sampler.can_run(), reason="generators have an unknown layout in this release")


@pytest.fixture
def fills(monkeypatch):
    """The number of elements in each native draw."""
    counts, fill = [], Sampler.fill
    monkeypatch.setattr(Sampler, "fill", lambda self, out, *rest: counts.append(out.numel()) or fill(self, out, *rest))
    return counts


def observed(function, arguments, skipped):
    torch.manual_seed(skipped)
    torch.rand(skipped)
    return function(*arguments), torch.get_rng_state()


def assert_eagers(fast, function, *arguments, skipped=0):
    got, want = (observed(each, arguments, skipped) for each in (fast, function))
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)


def floats(x):
    drawn = torch.rand_like(x), torch.randn_like(x), torch.empty_like(x).exponential_(0.3)
    return *drawn, x.clone().uniform_(-2, 3), x.clone().normal_(1, 2), torch.randn(x.shape, dtype=x.dtype)


def masks(x):
    return F.dropout(x, 0.5), F.dropout(x.t(), 0.75), torch.bernoulli(x.t()), x.t().clone().bernoulli_(x[0, :, None])


def whole_numbers(x):
    small = torch.randint_like(x.t(), -5, 100, dtype=torch.int8), x.t().long().contiguous().random_(3, 9)
    return *small, torch.randint(2**28 - 1, x.shape), torch.randint(2**28, x.shape), torch.randint(-5, 2**62, x.shape)


def shifted(x):
    return torch.normal(x, 2.0), torch.normal(1.0, x), torch.normal(x.t(), x[0, :, None]), torch.normal(1, 3, x.shape)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(each, torch.float32) for each in (floats, masks, whole_numbers, shifted)]
    + [(masks, torch.float64)]
    + [pytest.param(floats, each, marks=pytest.mark.slow) for each in (torch.bfloat16, torch.float16, torch.float64)],
)
def test_draws_are_eagers(function, dtype, fills):
    fast, x = firesteel.compile(function, fullgraph=True), torch.rand(37, 61, dtype=dtype)
    with programs() as made:
        for skipped in (0, 623, 624):
            fills.clear()
            assert_eagers(fast, function, x, skipped=skipped)
    assert [calls_in(each) for each in made] == [[]]
    is_atens = function is shifted and not AtenBuild.current().has_vector_box_muller
    assert fills or is_atens or not any(sampling._verdicts.values())


def test_this_build_is_matched_where_it_draws_with_the_twister(fills):
    function = lambda: torch.rand(100)
    assert_eagers(firesteel.compile(function, verify="never"), function)
    assert fills[-1] == 100


@pytest.mark.skipif(not AtenBuild.current().has_vector_box_muller, reason="ATen draws with the C library")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])  # in which few elements show another rounding
def test_this_builds_box_muller_is_matched(dtype, fills):
    function = lambda: torch.empty(100_000, dtype=dtype).normal_(1, 2)
    assert_eagers(firesteel.compile(function, verify="never"), function)
    assert fills[-1] == 100_000


def test_any_count_from_any_place_in_the_stream():
    function = lambda x: (torch.randn_like(x), F.dropout(x, 0.5), torch.rand_like(x))
    fast = firesteel.compile(function, fullgraph=True, dynamic=True)

    @given(st.integers(2, 80) | st.integers(600, 4000), st.integers(0, 1300))
    def check(count, skipped):
        assert_eagers(fast, function, torch.ones(count), skipped=skipped)

    check()


def test_a_sampler_that_misses_a_bit_is_not_used(monkeypatch, fills):
    fill = Sampler.fill
    monkeypatch.setattr(sampling, "_verdicts", {})
    monkeypatch.setattr(Sampler, "fill", lambda self, out, *rest: (fill(self, out, *rest), out[5].add_(2**-20)))
    function = lambda: torch.rand(100)
    fast = firesteel.compile(function, verify="never")
    assert_eagers(fast, function)
    fills.clear()
    assert_eagers(fast, function)
    assert not fills


def test_bad_parameters_raise_as_in_eager():
    function = lambda p, high: (torch.bernoulli(p), torch.randint(5, high, p.shape))
    fast, p = firesteel.compile(function), torch.rand(100)
    for high in (9, 2**40, 17):
        assert_eagers(fast, function, p, high)
    for arguments in ((p + 1, 9), (p, 5)):
        states = []
        for each in (fast, function):
            torch.manual_seed(0)
            with pytest.raises(RuntimeError):
                each(*arguments)
            states.append(torch.get_rng_state())
        assert torch.equal(*states)


def test_each_turn_of_a_loop_and_each_pass_of_a_checkpoint_draws(fills):
    def function(x):
        for _ in range(40):
            x = x * 0.5 + torch.randn(100)
        return checkpoint(lambda each: F.dropout(each).square(), x, use_reentrant=False)

    fast, x = firesteel.compile(function, fullgraph=True), torch.ones(100, requires_grad=True)
    with_gradient = lambda forward: lambda: (result := forward(x), torch.autograd.grad(result.sum(), x))
    for _ in range(2):
        assert_eagers(with_gradient(fast), with_gradient(function))


def test_threads_share_out_the_stream_with_aten():
    count, draws = 5000, 40
    eager = lambda: torch.rand(count)
    fast = firesteel.compile(eager)
    fast()
    torch.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        drawn = list(pool.map(lambda each: [each() for _ in range(draws)], (fast, eager, fast, eager)))
    torch.manual_seed(0)
    rows = lambda tensors: sorted(tuple(each[::999].tolist()) for each in tensors)
    assert rows(sum(drawn, [])) == rows(eager() for _ in range(4 * draws))


def test_a_draw_has_eagers_strides_which_decide_the_order_of_the_next():
    def function(x):
        drawn = torch.normal(x, x), torch.normal(0.0, x), torch.poisson(x), F.rrelu(-x, training=True)
        return [(each, torch.rand_like(each)) for each in (*drawn, torch._standard_gamma(x))]

    assert_eagers(firesteel.compile(function, fullgraph=True, verify="never"), function, torch.rand(9, 11).t())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_self_check_sees_another_rounding_through_16_bits(dtype, monkeypatch):
    current = AtenBuild.current
    otherwise = lambda: current()._replace(fuses_multiply_add=not current().fuses_multiply_add)
    monkeypatch.setattr(AtenBuild, "current", otherwise)
    monkeypatch.setattr(sampling, "_verdicts", {})
    firesteel.compile(lambda: torch.rand(123, dtype=dtype), fullgraph=True)()
    assert list(sampling._verdicts.values()) == [False]
