"""Loop kernels against eager, on each instruction set, with every input against a fence."""

import platform

import pytest
import torch
from cpu_harness import assert_native_equals_eager, load, lowered, machines_to_try
from hypothesis import given, settings
from hypothesis import strategies as st
from native_harness import fenced, thread_count
from torch.nn import functional as F

import firesteel
from firesteel.llvm import machine as machines

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
on_each_machine = pytest.mark.parametrize("machine", machines_to_try(), ids=lambda machine: machine.name)


def sample(*sizes, dtype=torch.float32):
    values = torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes)))
    return (
        values > 0 if dtype == torch.bool else (values if dtype.is_floating_point else (values * 30).long()).to(dtype)
    )


def indices(high, *sizes):
    return torch.randint(high, sizes, generator=torch.Generator().manual_seed(high))


PROGRAMS = {
    "light tail": (lambda x, y: x + y, sample(5, 37), sample(37)),
    "heavy tail": (lambda x: F.gelu(x) * x.sin(), sample(1003)),
    "scalars": (lambda x, y: x * y + 1, sample(), sample()),
    "every other": (lambda x: (x[:, ::2] + 1, x[:, 2::2] * x[:, 1::2]), sample(3, 75)),
    "every other, whole vectors": (lambda x: x[::2] + 1, sample(63)),
    "strided": (lambda x: x[:, ::3] * 2, sample(4, 100)),
    "reversed": (lambda x: x.flip(1) + x, sample(3, 37)),
    "rolled": (lambda x: x.roll(5, 1), sample(3, 37)),
    "padded": (lambda x: F.pad(x, (3, 20, 1, 2), value=2.0), sample(4, 21)),
    "joined": (lambda x, y: (torch.cat([x, y], 1).exp(), torch.cat([x, x], 0) + 1), sample(3, 21), sample(3, 30)),
    "reflected": (lambda x: (F.pad(x, (9, 3), mode="reflect"), F.pad(x, (2, 20), mode="replicate")), sample(3, 70)),
    "repeated": (lambda x: x.repeat(1, 5) + 1, sample(3, 7)),
    "transposed": (lambda x, y: x + y.T, sample(37, 50), sample(50, 37)),
    "two layouts": (lambda x: (x.exp(), x.exp().T.contiguous()), sample(33, 18)),
    "channels last": (lambda x: x.contiguous(memory_format=torch.channels_last), sample(2, 24, 5, 7)),
    "rows": (lambda x: (x.sum(1), x.amax(1), x.amin(1), (x > 2).any(1), (x > -2).all(1)), sample(7, 300)),
    "columns": (lambda x: (x.sum(0), x.amax(0), (x > 2).any(0)), sample(300, 70)),
    "slabs": (lambda x: (x.sum(0), x.amin(0) * 2, (x > 3).any(0), x.cumsum(0)), sample(131, 4203)),
    "middle": (lambda x: x.mean((0, 2)), sample(5, 6, 21)),
    "short rows": (lambda x: x.prod(1), sample(50, 3)),
    "everything": (lambda x: (x.sum(), x.max()), sample(301, 503)),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(0)), sample(19, 131)),
    "layer norm": (lambda x, w: F.layer_norm(x + 1, (70,), w, w), sample(9, 70), sample(70)),
    "argmax": (lambda x: (x.argmax(0), x.argmin(1)), sample(40, 50)),
    "scans": (lambda x: (x.cumsum(0), x.cumsum(1)), sample(21, 40)),
    "embedding": (lambda w, i: F.embedding(i, w), sample(10, 37), indices(10, 3, 4)),
    "gather": (lambda x, i: x.gather(1, i), sample(3, 20), indices(20, 3, 37)),
    "scatter add": (lambda x, i, v: x.scatter_add(1, i, v), sample(3, 5), indices(5, 3, 37), sample(3, 37)),
    "index add": (lambda x, i, v: x.index_add(0, i, v), sample(4, 37), indices(4, 9), sample(9, 37)),
    "pooling": (lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2)), sample(1, 3, 9, 41)),
    "several vectors at once": (lambda x: (x.sin() + x).softmax(1), sample(300, 1024)),
    "next rows prefetched": (lambda x: x.log_softmax(1), sample(700, 401)),
    "masked gather": (lambda x, i: F.pad(x.gather(1, i), (5, 9)), sample(3, 20), indices(20, 3, 37)),
    "division": (lambda a, b: (a // (b + 1), a % (b + 1)), sample(37, dtype=torch.int64), indices(9, 37)),
}


@on_each_machine
@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_equal_eager_and_stay_inside_their_inputs(name, machine):
    function, *inputs = PROGRAMS[name]
    assert_native_equals_eager(function, *inputs, machine=machine, rtol=1e-4, atol=1e-4, fence=True)


@on_each_machine
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_converts_and_transposes_exactly(dtype, machine):
    def function(x):
        return x.T.contiguous(), x[:, 1::3].clone(), *(x.to(other) for other in DTYPES if other != dtype)

    x = sample(19, 21, dtype=dtype)
    x = x.abs() * 20 if dtype.is_floating_point else x
    assert_native_equals_eager(function, x, machine=machine, rtol=0, atol=0, fence=True)


@on_each_machine
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_round_as_in_eager(dtype, machine):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    ties = ((every.double() + every.roll(1).double()) / 2).float()
    x = torch.cat([every.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    assert_native_equals_eager(lambda x, h: (x.to(dtype), h.float()), x, every, machine=machine, rtol=0, atol=0)


@on_each_machine
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8], ids=str)
def test_a_tail_of_one_narrow_element_leaves_its_neighbour_alone(dtype, machine, monkeypatch):
    monkeypatch.setattr(machines, "current", lambda: machine)
    firesteel.reset()
    fast = firesteel.compile(lambda y, x, mask: y.copy_(x.masked_fill(mask < 0, 2)), fullgraph=True, verify="never")
    memory = torch.full((4, 300), 7, dtype=dtype)
    fast(memory[:, :289], torch.ones(289, dtype=dtype), torch.ones(4, 289, 3, dtype=torch.bool)[..., 0])
    assert memory[:, :289].eq(1).all() and memory[:, 289:].eq(7).all()


@on_each_machine
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_symbolic_tails_of_every_length_touch_nothing_beyond(dtype, machine, monkeypatch):
    def function(x, y):
        y.copy_(torch.where(x != 0, x, y))
        return torch.cat([x, y], 1).flip(1), F.pad(x[:, ::3], (2, 5)), x.T.contiguous(), x.amax(1)

    monkeypatch.setattr(machines, "current", lambda: machine)
    firesteel.reset()
    fast, before = firesteel.compile(function, dynamic=True, fullgraph=True, verify="never"), firesteel.stats()
    for length in range(40, 6, -1):
        x, y = sample(5, length, dtype=dtype), sample(length + 1, 5, dtype=dtype)[1:].T.contiguous()
        written = fenced(y, at_end=length % 2)
        found = fast(fenced(x, at_end=length % 3), written)
        torch.testing.assert_close((found, written), (function(x, y), y), rtol=0, atol=0)
    assert (firesteel.stats() - before)["graphs"] == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_addresses_past_two_to_the_31(dynamic):
    def function(x, rows, places):
        x[4, 1:] = 7
        return x + 1, x.T.contiguous(), x.sum(0), x[rows], x.gather(0, places)

    memory = torch.empty(2**32 + 99, dtype=torch.uint8)  # only the pages that are touched exist
    x = memory.as_strided((9, 40), (2**29, 1)).copy_(sample(9, 40, dtype=torch.uint8))
    small, others = x.clone(), (indices(9, 12), indices(9, 3, 40))
    if machines.host().name == "neon" and platform.machine() == "x86_64":
        pytest.skip("the emulator would be sent a copy of all that memory")
    firesteel.reset()
    found = firesteel.compile(function, dynamic=dynamic, fullgraph=True, verify="never")(x, *others)
    torch.testing.assert_close((found, x), (function(small, *others), small), rtol=0, atol=0)


@pytest.mark.slow
def test_loops_of_more_than_two_to_the_31_points():
    x = torch.zeros(2**31 + 1000, dtype=torch.uint8)
    x[-5] = 9
    result, place, total = firesteel.compile(lambda x: (x + 1, x.argmax(), x.sum()), verify="never")(x)
    assert result[-6:-3].tolist() == [1, 10, 1] and result[0] == 1 and (place, total) == (len(x) - 5, 9)


def test_nan_wins_extremes_in_any_lane():
    x = sample(70, 70).fill_diagonal_(torch.nan)
    x[5, 5] = 0
    assert_native_equals_eager(lambda x: (x.amax(0), x.amin(1), x.maximum(x.T), x.relu(), x.clamp(max=0.5)), x)


@pytest.mark.parametrize("sizes, axis", [((3, 1_000_003), 1), ((200_000, 16), 0)])
def test_long_sums_stay_accurate(sizes, axis):
    x = torch.full(sizes, 0.1)
    (total,) = load(lowered(lambda x: x.sum(axis), x))(x)
    torch.testing.assert_close(total.double(), x.double().sum(axis), rtol=2e-6, atol=0)


def test_any_team_covers_each_point_once():
    def function(x, y):
        x.add_(y.transpose(1, 2))
        return x.softmax(-1), x.sum(1), x.sum()

    x, y = sample(7, 211, 307), sample(7, 307, 211)
    run = load(lowered(function, x, y))
    expected = function(x.clone(), y)
    for count in (1, 2, 3, 7, 33):
        with thread_count(count):
            written = fenced(x)
            torch.testing.assert_close(run(written, y), expected, rtol=1e-4, atol=1e-3)
            assert torch.equal(written, x + y.transpose(1, 2))


@settings(max_examples=20)
@given(st.data())
def test_layouts_and_sizes_that_fill_no_vector(data):
    sizes = data.draw(st.lists(st.sampled_from([1, 2, 3, 5, 16, 17, 33, 64, 70]), min_size=1, max_size=3))
    axes = range(len(sizes))

    def tensor():
        order = data.draw(st.permutations(axes))
        return sample(*(sizes[axis] for axis in order)).permute([order.index(axis) for axis in axes])

    axis, machine = data.draw(st.sampled_from(axes)), data.draw(st.sampled_from(machines_to_try()))
    function = lambda x, y: (x * y, (x - y).softmax(axis), (x + y).sum(axis))
    assert_native_equals_eager(function, tensor(), tensor(), machine=machine, rtol=1e-4, atol=1e-4, fence=True)
