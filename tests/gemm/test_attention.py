from functools import partial

import pytest
import torch
from gemm_harness import TARGETS, TOLERANCES, assert_matches, check, compiled, lowered, random
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_evaluator import evaluate
from native_harness import thread_count

from firesteel.loops import ir

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
lengths = st.sampled_from([1, 3, 16, 25, 70, 300])


def attend(causal=False, scale=None):
    return lambda query, key, value, mask=None: flash(query, key, value, 0.0, causal, attn_mask=mask, scale=scale)[0]


def attend_and_back(causal=False, scale=None):
    def both(query, key, value, mask=None):
        result, logsumexp = flash(query, key, value, 0.0, causal, attn_mask=mask, scale=scale)
        saved = query, key, value, result, logsumexp
        return result, *flash_backward(result.cos(), *saved, 0.0, causal, attn_mask=mask, scale=scale)

    return both


def heads(queries, keys, width=16, *, batch=2, shared=2, group=1, dtype=torch.float32):
    """Query, key and value, laid out as a projection leaves them."""
    query = random(batch, queries, shared * group, width, dtype=dtype).transpose(1, 2)
    key = random(batch, shared, keys, width, dtype=dtype).flip(2)
    return query, key, random(batch, keys, shared, width, dtype=dtype).flip(3).transpose(1, 2)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from([attend, attend_and_back]),
    st.tuples(lengths, lengths, st.sampled_from([5, 32, 80])),
    st.sampled_from([(False, None), (True, None), (True, 0.3), (False, -0.1)]),
    st.sampled_from([None, "each", "keys", "queries"]),
    st.sampled_from([1, 3]),
    st.sampled_from(list(TOLERANCES)),
    st.sampled_from(TARGETS),
    st.integers(1, 5),
)
def test_any_attention_equals_eager(make, sizes, settings, masked, group, dtype, target, threads):
    inputs = heads(*sizes, group=group, dtype=dtype)
    if masked:
        shape = {"each": (1, 2 * group, *sizes[:2]), "keys": (2, 1, 1, sizes[1]), "queries": (sizes[0], 1)}[masked]
        mask = random(*shape, dtype=dtype)
        inputs = *inputs, mask.masked_fill(mask > 0.5, -torch.inf)
    check(make(*settings), *inputs, target=target, threads=threads)


@pytest.mark.parametrize("keys", [264, 300])
def test_tiles_three_vectors_wide_stay_within_a_block_of_keys(keys):
    """With 16 registers, 8 queries take such tiles."""
    check(attend(), *heads(8, keys, dtype=torch.float64), target=TARGETS[0])


@pytest.mark.parametrize("causal", [False, True])
def test_one_compilation_serves_all_lengths(causal):
    function = attend_and_back(causal)
    run = compiled(function, heads(5, 7, shared=3), symbolic=True, static=[3, 16])
    for queries, keys in [(2, 2), (4, 530), (5, 4), (33, 17), (49, 64), (520, 520), (300, 40)]:
        inputs = heads(queries, keys, shared=3)
        assert_matches(run(*inputs), function, inputs)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("threads", "group", "parts", "shares"), [(2, 4, 1, 2), (3, 1, 3, 1), (16, 2, 4, 2)])
def test_threads_share_the_gradients_of_one_key_head(threads, group, parts, shares, causal):
    function, inputs = attend_and_back(causal), partial(heads, shared=1, group=group, batch=1)
    with thread_count(threads):
        run = compiled(function, inputs(530, 530), symbolic=True, static=[group, 16])
        program, arguments = lowered(function, inputs(7, 530))
        for lengths in [(530, 530), (3, 3)]:
            assert_matches(run(*inputs(*lengths)), function, inputs(*lengths))
    node = [step.contraction for step in run.program.steps if isinstance(step, ir.Contract)][-1]
    assert (node.parts, node.shares) == (parts, shares)
    assert_matches(evaluate(program, arguments(inputs(7, 530))), function, inputs(7, 530))


def test_one_query_against_a_growing_cache():
    run = compiled(attend(), heads(1, 7, shared=3, group=2, batch=1), symbolic=True, static=[3, 6, 16])
    for keys in (2, 15, 16, 256, 257, 700):
        inputs = heads(1, keys, shared=3, group=2, batch=1)
        assert_matches(run(*inputs), attend(), inputs)


def test_hidden_rows_give_zeros_and_the_lowest_float_gives_the_mean():
    query, key, value = heads(6, 300)
    mask = torch.zeros(6, 300)
    mask[0], mask[1], mask[2, :280] = -torch.inf, torch.finfo().min, -torch.inf
    (result,) = compiled(attend(), (query, key, value, mask))(query, key, value, mask)
    torch.testing.assert_close(result, attend()(query, key, value, mask))
    assert not result[:, :, 0].any()
    torch.testing.assert_close(result[:, :, 1], value.mean(2))


def test_large_scores_do_not_overflow_and_nan_spreads():
    query, key, value = heads(6, 320)
    query = query * 30
    query[0, 0, 2, 0] = torch.nan
    (result,) = compiled(attend(), (query, key, value))(query, key, value)
    torch.testing.assert_close(result, (query @ key.mT / 4).softmax(-1) @ value, equal_nan=True, atol=1e-4, rtol=0)


def test_the_evaluator_agrees_with_eager():
    inputs = *heads(5, 7, group=2), random(5, 7).masked_fill(random(5, 1) > 0, -torch.inf)
    program, arguments = lowered(attend_and_back(True), inputs)
    assert_matches(evaluate(program, arguments(inputs)), attend_and_back(True), inputs)
