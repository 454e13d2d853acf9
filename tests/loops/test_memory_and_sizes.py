"""The arena, writes to inputs, eager's errors, and sizes that are known only at run time."""

import pytest
import torch
import torch.nn.functional as F
from loop_harness import compiled, kernels_in, only, programs

import firesteel
from firesteel.loops import ir
from firesteel.loops.ir.analysis import writes
from firesteel.loops.ir.index import specialize

both_ways = pytest.mark.parametrize("evaluated", [False, True], ids=["native", "evaluated"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layers(x, w):
    for _ in range(12):
        x = x + (F.layer_norm(x, [16]) @ w).relu() @ w.T / 50
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_arena_does_not_grow_with_the_depth(dynamic):
    x, w = torch.randn(40, 16), torch.randn(16, 64)
    torch._dynamo.mark_static(w)
    program = only(compiled(layers, (x, w), evaluated=True, dynamic=dynamic, atol=1e-4, rtol=1e-4))
    sizes = {size.name: 40 for size in program.inputs if isinstance(size, ir.Scalar)}
    assert specialize(program.arena_bytes, sizes) <= 4 * 40 * (64 + 4 * 16)


def cache_step(cache, place, new, table, ids):
    cache.index_copy_(1, place, new * 2)
    return cache.sum(1), table[cache[:, 0, 0].long() * 0 + ids]


def cache_arguments(place=3, row=1):
    return torch.randn(2, 500, 8), torch.tensor([place]), torch.randn(2, 1, 8), torch.randn(4), torch.tensor(row)


@both_ways
def test_an_indexed_write_goes_in_place_with_an_undo_log(evaluated):
    program = only(compiled(cache_step, cache_arguments(), evaluated=evaluated, atol=1e-4, rtol=0))
    assert program.arena_bytes < 1000
    assert [launch.undo is not None for launch in kernels_in(program) if program.written[0] in writes(launch)] == [True]


def test_a_write_that_no_check_follows_needs_no_log():
    def update(keys, values, length, new):
        for cache in (keys, values):
            cache[:, torch.arange(1) + length] = new = new.sin()
        return keys.sum() + values.sum()

    arguments = torch.randn(2, 50), torch.randn(2, 50), torch.tensor(7), torch.randn(2, 1)
    program = only(compiled(update, arguments))
    assert program.arena_bytes < 400 and not any(launch.undo for launch in kernels_in(program))


@both_ways
@pytest.mark.parametrize("place, row", [(500, 1), (3, 4)])
def test_a_failed_call_takes_its_writes_back(evaluated, place, row):
    """Eager then runs the same lines, so a write that is left behind would be made twice."""

    def step(cache, place, new, table, ids):
        cache.index_add_(1, place, new)
        return table[cache[:, 0, 0].long() * 0 + ids]

    def last_write(cache, place, new, table, ids):
        picked = table[ids]
        cache.index_add_(1, place, new)
        return picked

    for function in (step, last_write):
        firesteel.reset()
        fast, arguments = firesteel.compile(function, fullgraph=True, verify="never"), cache_arguments(place, row)
        with programs(evaluated) as made:
            fast(*cache_arguments())
        want, got = arguments[0].clone(), arguments[0].clone()
        with pytest.raises((IndexError, RuntimeError)) as eager:
            function(want, *arguments[1:])
        with pytest.raises(eager.type):
            fast(got, *arguments[1:])
        assert made and torch.equal(got, want)


@both_ways
def test_a_write_in_place_sees_none_of_its_own_stores(evaluated):
    def shuffle(x, y):
        old = x.clone()
        x.sub_(x.flip(0) + x.T)
        y.add_(old.roll(1, 1) - y.mean(0))

    compiled(shuffle, (torch.randn(19, 19), torch.randn(19, 19)), evaluated=evaluated)


BAD = {
    "subscript": lambda x, i: x[i],
    "select": lambda x, i: x[i[1]] + x[i[0] - 5],
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "take": lambda x, i: x.take(i * 5),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "one_hot": lambda x, i: F.one_hot(i, 5),
    "unused": lambda x, i: (x[i], x + 1)[1],
    "division": lambda x, i: 7 // (i.abs() - 2**40),
    "masked_scatter": lambda x, i: x.masked_scatter(x * 0 + i.abs().max() > 9, x[0]),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_index_or_divisor_raises_as_in_eager(name):
    function, x = BAD[name], torch.randn(5, 5)
    fast = firesteel.compile(function, fullgraph=True, verify="never")
    with programs() as made:
        torch.testing.assert_close(fast(x, torch.tensor([4, 0])), function(x, torch.tensor([4, 0])))
    assert kernels_in(only(made))
    for bad in (2**40, -(2**40)):
        with pytest.raises(Exception) as eager:
            function(x, torch.tensor([1, bad]))
        with pytest.raises(eager.type) as ours:
            fast(x, torch.tensor([1, bad]))
        assert str(ours.value) == str(eager.value)


def test_one_program_serves_all_sizes_with_the_kernels_of_a_static_one():
    def block(x, past):
        heads = F.layer_norm(x, [12]).view(*x.shape[:2], 3, 4).transpose(1, 2)
        joined = torch.cat([past, heads], 2)
        return joined[:, :, 1:].softmax(2).transpose(1, 2).reshape(len(x), -1, 12), joined.flatten(1).mean(1)

    calls = [(torch.randn(b, n, 12), torch.randn(b, 3, p, 4)) for b, n, p in [(2, 5, 7), (6, 33, 2), (3, 2, 70)]]
    static = only(compiled(block, calls[0], evaluated=True))
    symbolic = compiled(block, *calls, dynamic=None)[1:]
    assert len(only(symbolic).steps) == len(static.steps)
    assert "//" not in str([launch.kernel.body for launch in kernels_in(only(symbolic))])


@both_ways
def test_sizes_that_depend_on_data_may_be_0_or_1(evaluated):
    def select(x, limit):
        kept = x[x[:, 0] > limit]
        normed = kept.softmax(0), F.layer_norm(kept, [4]), x.index_add(0, torch.arange(kept.shape[0]), kept)
        return (kept * 2).tanh(), kept.sum(0), kept.mean(), torch.cat([kept, x]), *normed

    x = torch.arange(36.0).view(9, 4)
    calls = [(x, torch.tensor(limit)) for limit in (10.0, 99.0, 30.0, -1.0)]
    assert len(compiled(select, *calls, evaluated=evaluated, left=["aten.index.Tensor"])) == 1


def test_sizes_0_and_1():
    def mixed(x):
        return x.sum(0), x.softmax(1), torch.cat([x, x + 1]).cumsum(0), x.T.reshape(-1), x.any(0)

    fast = firesteel.compile(mixed, dynamic=True, fullgraph=True)
    for rows in (3, 1, 0):
        torch.testing.assert_close(fast(x := torch.randn(rows, 4)), mixed(x))


def test_addresses_past_two_to_the_31():
    """Only the pages that are touched take memory."""
    memory = torch.empty(2**32 + 64, dtype=torch.uint8)
    rows = memory.as_strided((5, 40), (2**30, 1)).copy_(torch.randint(99, (5, 40)))
    places, before = torch.tensor([2**32 + 3, 2**31 + 1, -25]), rows.clone()
    want = before.sum(1), torch.stack([before[4, 3], before[2, 1], before[4, 39]])
    with programs() as made:
        assert torch.equal(firesteel.compile(lambda x: x.sum(1), verify="never")(rows), want[0])
        assert torch.equal(firesteel.compile(lambda x, i: x[i], verify="never")(memory, places), want[1])
        firesteel.compile(lambda x: x.add_(1), verify="never")(rows)
    assert torch.equal(rows, before + 1) and all(map(kernels_in, made)) and len(made) == 3
