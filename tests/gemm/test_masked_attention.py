"""Block skipping, dropout and modified scores in the fused kernel, forward and backward."""

import math

import pytest
import torch
from gemm_harness import TARGETS, check
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_harness import programs
from test_attention import attend_and_back, heads
from torch.nn import functional as F

import firesteel
from firesteel.report import logs

LOWEST = torch.finfo().min


def window(queries, keys, before=50, after=0):
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    return (distance < before) & (distance >= -after)


def documents(length):
    numbers = torch.arange(length) // 70
    return numbers[:, None] == numbers


def check_training(function, *calls, skips=True, tolerance=1e-4, variants=1):
    """Compare results, gradients and the generator's state with eager's. No product may be left unfused."""
    compiled = firesteel.compile(function, fullgraph=True)

    def run(attend, args):
        torch.manual_seed(1)
        leaves = [each.clone().requires_grad_() for each in args[:3]]
        result = attend(*leaves, *args[3:])
        gradient = torch.linspace(-1, 1, result.numel(), dtype=result.dtype).sin().view(result.shape)
        return result, torch.autograd.grad(result, leaves, gradient), torch.get_rng_state().long()

    with logs.captured("schedule") as schedules:
        for args in calls:
            results = run(compiled, args), run(function, args)
            torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, equal_nan=True)
    steps = [line for each in schedules for line in each.splitlines() if "attention(" in line or "matmul(" in line]
    assert len(steps) == 2 * variants and "matmul" not in "".join(steps), steps
    query, key = calls[0][:2]
    summary = f"{-(-query.shape[2] // 24)}, {key.shape[2]}]"
    assert sum(summary in step for step in steps) == 2 * skips, steps


def spoiled(position, number, *rest):
    operands = [each.clone() for each in heads(260, 260)]
    operands[position][0, 1, 130, 2] = number
    return *operands, *rest


@settings(max_examples=settings().max_examples // 10)
@given(
    st.sampled_from([(96, 192), (130, 300), (530, 515)]),
    st.sampled_from([(1, 0), (60, 0), (-100, 200), (0, 0)]),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from(TARGETS),
    st.integers(1, 5),
)
def test_any_band_equals_eager(lengths, band, causal, dtype, target, threads):
    mask = torch.zeros(lengths, dtype=dtype).masked_fill(~window(*lengths, *band), -math.inf)
    check(attend_and_back(causal), *heads(*lengths, group=2, dtype=dtype), mask, target=target, threads=threads)


def test_skipping_keeps_what_is_not_finite_in_hidden_places():
    calls = [spoiled(0, 0.0, window(260, 260)), spoiled(0, 0.0, documents(260))]
    calls += [spoiled(position, math.nan, documents(260)) for position in range(3)]
    check_training(F.scaled_dot_product_attention, *calls)


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_a_bad_key_stays_inside_its_document(fill):
    attend = lambda q, k, v, shown: (q @ k.mT / 4).masked_fill(~shown, fill).softmax(-1) @ v
    with_empty_row = documents(260).index_fill(0, torch.tensor([140]), False)
    calls = [spoiled(1, number, documents(260)) for number in (0.0, math.nan)]
    check_training(attend, *calls, spoiled(2, math.inf, documents(260)), spoiled(0, 0.0, with_empty_row))


def test_a_finite_mask_hides_only_beside_a_higher_term():
    attend = lambda q, k, v, mask: (q @ k.mT / 4 + mask).softmax(-1) @ v
    mask = torch.where(window(260, 260), 0, LOWEST)
    even, weak = mask.index_fill(0, torch.tensor([3, 200]), LOWEST), mask.clamp(min=-1e9)
    check_training(attend, spoiled(0, 0.0, mask), spoiled(0, 0.0, even))
    compiled, args = firesteel.compile(attend), spoiled(1, 1e11, weak)
    compiled(*spoiled(0, 0.0, weak))
    torch.testing.assert_close(compiled(*args), attend(*args))


@pytest.mark.parametrize("adds", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_soft_cap_keeps_the_skipping(adds):
    def attend(q, k, v, shown):
        scores = (q @ k.mT / 9).tanh() * 3
        return (scores + torch.where(shown, 0, LOWEST) if adds else scores.where(shown, -math.inf)).softmax(-1) @ v

    check_training(attend, *[spoiled(1, number, documents(260)) for number in (0.0, 1.0, math.nan, math.inf)])


def test_the_evaluator_agrees_with_the_callbacks():
    with programs(evaluated=True):
        check_training(lambda *args: DROPOUTS["capped"](*args), (*heads(5, 7), window(5, 7, 3)), skips=False)


def test_a_hidden_score_keeps_a_derivative_that_is_nan():
    attend = lambda q, k, v, shown: (q @ k.mT + 50).sqrt().where(shown, -math.inf).softmax(-1) @ v
    hard = [each.abs() for each in heads(20, 20)]
    hard[0][0, 0, 0, 0], hard[1][0, 0, 19, 0] = 100, -100
    check_training(attend, (*heads(20, 20), window(20, 20)), (*hard, window(20, 20)), skips=False)


@pytest.mark.parametrize("length", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_a_causal_fill_hides_a_bias_that_is_nan(length):
    def attend(q, k, v):
        distance = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
        return (q @ k.mT - (distance + 1.0).log()).masked_fill(distance < 0, -math.inf).softmax(-1) @ v

    plain, hard = heads(length, length), heads(length, length)
    hard[2][0, 1, 2, 2] = math.nan
    check_training(attend, plain, hard, skips=False)


def test_an_infinite_score_spoils_the_gradient_of_every_value():
    attend = lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v
    hard = torch.zeros(9, 20)
    hard[3, 4] = math.inf
    check_training(attend, (*heads(9, 20), torch.zeros(9, 20)), (*heads(9, 20), hard), skips=False)


def test_an_infinite_gradient_passes_through_dropout_as_in_eager():
    attend = lambda q, k, v, weight: F.scaled_dot_product_attention(q, k, v, dropout_p=0.3) * weight
    hard = torch.ones(9, 1).index_fill(0, torch.tensor([3]), math.inf)
    check_training(attend, (*heads(9, 20), torch.ones(9, 1)), (*heads(9, 20), hard), skips=False)


def test_a_fill_that_autograd_does_not_see_stops_no_gradient():
    def attend(q, k, v, hidden):
        scores = q @ k.mT
        with torch.no_grad():
            scores.masked_fill_(hidden, -1e9)
        return scores.softmax(-1) @ v

    compiled, (q, k, v) = firesteel.compile(attend, fullgraph=True), heads(9, 9)
    q.requires_grad_()
    for hidden in (~window(9, 9), ~window(9, 9, after=-1)):
        results = (torch.autograd.grad(each(q, k, v, hidden).sum(), q) for each in (compiled, attend))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


DROPOUTS = {
    "causal": lambda q, k, v, shown: F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True),
    "masked": lambda q, k, v, shown: F.scaled_dot_product_attention(q, k, v, shown, dropout_p=0.1),
    "capped": lambda q, k, v, shown: F.dropout(((q @ k.mT / 9).tanh() * 3 - ~shown * 1e9).softmax(-1), 0.5) @ v,
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_has_eager_s_bits(name):
    calls = [spoiled(2, number, window(260, 260)) for number in (0.0, 1.0, math.nan)]
    check_training(DROPOUTS[name], *calls, skips=name != "causal")


@pytest.mark.slow
def test_dropout_is_fused_for_symbolic_lengths():
    attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.2)
    check_training(
        attend, *[heads(length, length + 1, shared=3) for length in (30, 7, 4, 300)], skips=False, variants=2
    )


def test_dropout_with_grouped_heads_of_bfloat16():
    attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, enable_gqa=True)
    check_training(attend, heads(3, 37, group=2, dtype=torch.bfloat16), skips=False, tolerance=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked", "capped"])
def test_a_second_derivative_passes_through_dropout(name):
    def second(attend):
        torch.manual_seed(1)
        q, k, v = (each.clone().requires_grad_() for each in heads(9, 9))
        (first,) = torch.autograd.grad(attend(q, k, v, window(9, 9, 3)).sin().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (q, k, v))

    torch.testing.assert_close(second(firesteel.compile(DROPOUTS[name])), second(DROPOUTS[name]))
