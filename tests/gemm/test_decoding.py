"""Attention for one query, and the copy of a growing cache that it takes over."""

import pytest
import torch
from gemm_harness import TARGETS, TOLERANCES, assert_matches, check, compiled, random
from hypothesis import given, settings
from hypothesis import strategies as st
from native_harness import thread_count

import firesteel
from firesteel.runtime.cpu.timing import time_kernels

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def attend(query, key, value, mask=None):
    return flash(query, key, value, attn_mask=mask)


def decode(query, keys, values, key, value, mask=None):
    keys, values = torch.cat([keys, key.sin()], 2), torch.cat([values, value], 2)
    return keys, values, attend(query, keys, values, mask)[0]


def step(past, new=1, *, batch=2, shared=3, group=2, width=16, dtype=torch.float32, layout="rows"):
    rows = lambda count, layout="rows": random(batch, shared, count, width, dtype=dtype, layout=layout)
    cached = rows(past, layout), rows(past + 1, layout)[:, :, 1:]
    return random(batch, shared * group, 1, width, dtype=dtype), *cached, rows(new), rows(new).flip(3)


def appends(run, *inputs):
    with time_kernels() as times:
        run(*inputs)
    return any(each.code.startswith("appending") for each in times)


@settings(max_examples=settings().max_examples // 4)
@given(
    st.tuples(st.sampled_from([2, 63, 64, 200]), st.sampled_from([1, 3])),
    st.fixed_dictionaries(
        {
            "batch": st.sampled_from([1, 2]),
            "shared": st.sampled_from([1, 3]),
            "group": st.sampled_from([1, 3, 4, 7]),
            "width": st.sampled_from([16, 80, 128]),
            "dtype": st.sampled_from(list(TOLERANCES)),
            "layout": st.sampled_from(["rows", "padded"]),
        }
    ),
    st.booleans(),
    st.sampled_from(TARGETS),
    st.integers(1, 5),
)
def test_any_step_equals_eager(lengths, kind, is_masked, target, threads):
    inputs = step(*lengths, **kind)
    if is_masked:
        mask = random(1, inputs[0].shape[1], 1, sum(lengths), dtype=kind["dtype"])
        inputs = *inputs, mask.masked_fill(mask > 0.5, -torch.inf)
    check(decode, *inputs, target=target, threads=threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_copies_a_cache_of_any_length(dtype):
    run = compiled(decode, step(7, width=80, dtype=dtype), symbolic=True, static=[3, 6, 80])
    for past in (2, 63, 64, 65, 700):
        inputs = step(past, width=80, dtype=dtype)
        assert appends(run, *inputs)
        with thread_count(3):
            results = run(*inputs)
        assert_matches(results, decode, inputs)
        assert torch.equal(results[1], decode(*inputs)[1])
        with thread_count(1):
            assert torch.equal(results[2], run(*inputs)[2])


@pytest.mark.parametrize("interlude", [lambda keys: keys[:, :, 0].zero_(), lambda keys: keys.sum(2).mT @ keys[:, :, 0]])
def test_a_cache_that_is_touched_before_attention_is_copied_first(interlude):
    def function(query, keys, values, key, value):
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        query = query + interlude(keys).mean()
        return keys, values, attend(query, keys, values)[0]

    run, inputs = firesteel.compile(function, verify="never"), step(100)
    torch.testing.assert_close(run(*inputs), function(*inputs))
    assert not appends(run, *inputs)


def test_a_cache_that_is_overwritten_afterwards_gives_its_old_rows():
    def function(query, keys, values, key, value):
        grown = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        keys.zero_()
        return *grown, attend(query, *grown)[0]

    torch.testing.assert_close(firesteel.compile(function, verify="never")(*step(100)), function(*step(100)))


def test_hidden_keys_large_scores_and_nan():
    query, key, value, *_ = step(200, group=3)
    query, mask = query * 30, torch.zeros(1, 9, 1, 200)
    mask[0, 0], mask[0, 1], mask[0, 2, :, :130] = -torch.inf, torch.finfo().min, torch.finfo().min
    query[1, 4, 0, 0], value[0, 2, 70, 3] = torch.nan, torch.inf
    inputs = query, key, value, mask
    result = compiled(attend, inputs)(*inputs)[0]
    torch.testing.assert_close(result[:, :6], attend(*inputs)[0][:, :6], equal_nan=True, atol=1e-4, rtol=0)
    assert not result[0, 6:, 0, 3].isfinite().any() and result[0, 6:, 0, 4:].isfinite().all()
