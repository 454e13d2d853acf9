"""Calls, loops and branches, from ATen graphs down to the executor."""

import random
import signal
from unittest import mock

import loop_harness
import pytest
import torch
from loop_evaluator import CheckFailedError, evaluate
from loop_harness import calls_in, kernels_in, only
from native_harness import thread_count
from region_harness import Compiled, aten, checked, cond, loop, shared, while_loop

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.index import specialize, trip_count
from firesteel.loops.ir.printer import format_fusion, format_program
from firesteel.runtime.cpu import binding
from firesteel.runtime.cpu.timing import time_kernels
from firesteel.runtime.ops.host_support import KernelError

tanh, total = aten.tanh.default, aten.sum.default


def steps_of(compiled, kind):
    return [step for step in analysis.walk(compiled.program.steps) if isinstance(step, kind)]


def is_one_native_call(compiled):
    return len(compiled.artifact.native.runs) == 1 and not steps_of(compiled, ir.Call)


def rnn(n, xs, h, weight, reverse=False):
    def turn(t, h, xs, weight):
        h = tanh(h @ aten.t.default(weight) + xs[t])
        return h, aten.clone.default(h)

    return loop(turn, n, [h], [xs, weight], reverse)


def rnn_inputs(n, rows=5, width=24):
    return n, torch.randn(n, rows, width), torch.randn(rows, width), torch.randn(width, width) / width


@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrence_with_a_gemm_is_one_native_call(reverse):
    compiled = checked(lambda *inputs: rnn(*inputs, reverse), *map(rnn_inputs, (7, 2, 3)))
    assert is_one_native_call(compiled) and not any(map(analysis.may_fail, compiled.program.steps))
    assert "for turn" in format_program(compiled.program) and "    matmul" in format_fusion(compiled.program)


def test_a_count_may_be_zero_or_negative():
    def integrate(n, x, y):
        return loop(lambda t, x, y: (x + y * 0.1, y - x * 0.1), n, [x, y])

    x, y = torch.randn(2, 37, dtype=torch.float64)
    assert is_one_native_call(checked(integrate, *[(n, x, y.clone()) for n in (9, 0, 1, -3, 4)]))


def test_carried_values_may_change_places():
    def rotate(n, x, y, z):
        return loop(lambda t, x, y, z: (y, aten.flip.default(x, [0]) + 1, z, x), n, [x, y, z])

    checked(rotate, *[(n, *(torch.randn(19) for _ in range(3))) for n in (4, 1, 3)])


def test_a_row_is_written_in_place():
    def fill(n, out):
        return loop(lambda t, out: [aten.select_scatter.default(out, tanh(out[t]) + 1, 0, t + 1)], n - 1, [out])

    compiled = checked(fill, *[(n, torch.randn(n, 40)) for n in (6, 2)])
    (inner,) = steps_of(compiled, ir.Loop)
    assert all(not step.kernel.loops[0].extent - 40 for step in inner.body) and is_one_native_call(compiled)


def test_a_row_that_is_read_after_it_is_cleared_needs_no_copy():
    def turn(t, rows, x):
        cleared = aten.select_scatter.default(rows, aten.zeros_like.default(x), 0, t)
        return cleared, tanh(aten.flip.default(x, [0]) + rows[t])

    function = lambda n, rows, x: loop(turn, n, [rows, x], reverse=True)
    compiled = checked(function, *[(n, torch.randn(n, 40), torch.randn(40)) for n in (6, 2)])
    assert [step.kernel.loops[0].extent for step in steps_of(compiled, ir.Loop)[0].body] == [40, 40]


def test_a_stencil_takes_one_pass():
    def turn(t, u):
        rows = lambda first, stop: aten.slice.Tensor(u, 0, first, stop)
        inner = aten.slice.Tensor(rows(0, -2) + rows(2, 99) - rows(1, -1), 1, 2, -1)
        u = aten.slice_scatter.default(u, aten.slice_scatter.default(rows(1, -1), inner, 1, 2, -1), 0, 1, -1)
        return [aten.select_scatter.default(u, u[1], 0, 0)]

    compiled = checked(lambda n, u: loop(turn, 3, [u]), *[(n, torch.randn(n, 20)) for n in (12, 4)])
    (inner,) = steps_of(compiled, ir.Loop)
    points = [specialize(trip_count(step.kernel.loops), {"n0": 12}) for step in inner.body]
    assert sum(points) <= 12 * 20 + 2 * 20


@pytest.mark.parametrize("width", [1, 300])
def test_a_pointwise_recurrence_runs_inside_its_kernel(width):
    def turn(t, x, y, last, xs):
        new = aten.where.self(x < 0, y * (t * 0.01), x * 0.5 - xs[t])
        return new, x + y * 0.5, xs[t] * 2, new + 1

    def scan(n, xs, x):
        return loop(turn, n, [x, x + 1, x], [xs], reverse=True)

    calls = [(n, torch.randn(n, width), torch.randn(1, width)[0]) for n in (40, 2)]
    compiled = checked(scan, *calls)
    with time_kernels() as times:
        compiled.run(*calls[0])
    assert max(each.calls for each in times) <= 3 and is_one_native_call(compiled)


@pytest.mark.parametrize("mixes_rows", [False, True])
def test_threads_keep_their_rows_only_if_those_are_independent(mixes_rows):
    def turn(t, h, xs, up, down):
        wide = aten._softmax.default(h @ up, 1, False)
        h = aten._softmax.default(tanh(wide @ down) @ up, 1, False) @ down + xs[t]
        return aten.flip.default(h, [0 if mixes_rows else 1]), wide

    def inputs(n):
        return n, torch.randn(n, 24, 40), torch.randn(24, 40), torch.randn(40, 96) / 4, torch.randn(96, 40)

    compiled = Compiled(lambda n, xs, h, *weights: loop(turn, n, [h], [xs, *weights]), *inputs(5))
    with thread_count(3):
        compiled.check(*inputs(5))
    for count in (1, 2, 4):
        with thread_count(count), time_kernels() as times:
            compiled.check(*inputs(9), evaluated=False)
        assert any("in 3 parts" in each.code for each in times) != mixes_rows


def test_weights_are_packed_once_ahead_of_a_loop():
    def power(n, x, weight):
        return loop(lambda t, x, weight: [tanh(x @ aten.t.default(weight))], n, [x], [weight])

    x, weight = torch.randn(7, 1100), torch.randn(1100, 1100) / 40
    compiled = Compiled(power, 3, x, weight).check(3, x, weight, evaluated=False)
    with time_kernels() as times:
        compiled.check(4, x, weight.mul_(2), evaluated=False)
    assert [(each.calls, each.code.split("(")[0]) for each in times if each.calls > 1] == [(4, "matmul prepacked")]


@pytest.mark.parametrize(
    "index", [lambda t: 2 * t + 1, lambda t: -1 - 2 * t, lambda t: t * t, lambda t: (t - 3) // 2 + t % 3 * t]
)
def test_an_index_out_of_range_fails_the_call(index):
    def add_up(n, table, x):
        return loop(lambda t, x, table: [x + table[index(t)]], n, [x], [table])

    table, x = torch.randn(10, 8), torch.randn(8)
    compiled = checked(add_up, *[(n, table, x) for n in (3, 4, 0)])
    assert is_one_native_call(compiled)
    with pytest.raises(IndexError):
        compiled.reference(6, table, x)
    with pytest.raises(KernelError):
        compiled.run(6, table, x)
    with pytest.raises(CheckFailedError):
        evaluate(compiled.program, (6, table, x))


def test_regions_nest():
    def inner(s, x, xs, t):
        return cond(total(x) < 0, lambda x, row: [x + aten.abs.default(row)], lambda x, row: [x - 1], [x, xs[t - s]])

    def outer(t, x, xs):
        (x,) = loop(inner, t + 1, [x], [xs, t])
        (x,) = cond(t % 3 == 1, lambda x: [x * 2], lambda x: [x + 1], [x])
        (x,) = while_loop(lambda x: [total(x * x) < 50], lambda x: [aten.flip.default(x, [0]) * 2], [x])
        return x * 0.3, total(x)

    compiled = checked(
        lambda n, xs, x: loop(outer, n, [x], [xs]), *[(n, torch.randn(n, 9), torch.randn(9)) for n in (5, 3)]
    )
    assert is_one_native_call(compiled)


def test_a_team_agrees_on_each_predicate():
    def iterate(x, weight, k):
        def turn(x, k, weight):
            (x,) = cond(aten.remainder.Scalar(k, 3), lambda x, w: [tanh(x @ w)], lambda x, w: [x + 1], [x, weight])
            return x, k + 1

        return while_loop(lambda x, k, weight: [k < 20], turn, [x, k], [weight])

    inputs = torch.randn(64, 96), torch.randn(96, 96) / 20
    compiled = Compiled(iterate, *inputs, torch.tensor(0))
    with thread_count(3):
        for start in (0, 19, 20):
            compiled.check(*inputs, torch.tensor(start), evaluated=False)
    assert is_one_native_call(compiled) and "thread_limit" in compiled.artifact.source


def test_a_body_with_aten_calls_is_a_loop_on_the_host():
    def turn(t, x, xs):
        ordered = aten.sort.default(x + xs[t])[0] + aten.mode.default(x)[0]
        (x,) = cond(t % 2 == 0, lambda x: [aten.mode.default(x * -1)[0] - x], lambda x: [x * 0.5], [ordered])
        x = aten.logaddexp2.default(x, aten.linspace.default(0, t / 2 + 1, 9))
        return x + aten.sum.dim_IntList(aten.slice.Tensor(xs, 0, 0, t), [0]), ordered

    compiled = checked(
        lambda n, xs, x: loop(turn, n, [x * 2], [xs + 1]), *[(n, torch.randn(n, 9), torch.randn(9)) for n in (4, 3)]
    )
    assert "in range(" in compiled.artifact.source and "aten.mode.default" in calls_in(compiled.program)


def test_a_region_that_kernels_cannot_carry_runs_in_aten():
    compiled = Compiled(lambda n, z: loop(lambda t, z: [z * z], n, [z]), 3, z := torch.randn(4, dtype=torch.cfloat))
    assert not compiled.check(2, z).artifact.live


def test_what_is_invariant_leaves_the_loop():
    def turn(t, x, weight, picks):
        return [tanh(x @ aten.index_select.default(weight, 0, picks))]

    x, weight, picks = torch.randn(3, 12), torch.randn(10, 12), torch.randint(10, (12,))
    function = lambda n, x, *invariants: loop(turn, n, [x], invariants)
    compiled = checked(function, (2, x, weight, picks), (0, x, weight, picks + 10))
    assert [type(step) for step in steps_of(compiled, ir.Loop)[-1].body] == [ir.Contract]


def test_a_frozen_weight_reaches_a_loop_packed():
    _, xs, h, weight = rnn_inputs(6, rows=12)
    compiled = checked(lambda n, xs, h: rnn(n, xs, h, weight), (6, xs, h))
    assert ["panels" in name for name in compiled.artifact.constants] == [True]


def test_calls_share_their_kernels_and_keep_channels_last():
    @shared
    def block(x, weight):
        return [
            aten.relu.default(x + aten.convolution.default(x, weight, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1))
        ]

    def network(x, *weights):
        for weight in weights:
            (x,) = block(x, weight)
        return [total(x)]

    compiled = checked(network, (torch.randn(1, 16, 6, 6), *torch.randn(5, 16, 16, 3, 3).div(16).unbind()))
    epilogues = [step.epilogue for step in steps_of(compiled, ir.Contract)]
    assert len(epilogues) == 5 and len({id(each.kernel) for each in epilogues}) == 2
    assert all(analysis.writes(each)[0].strides[1] == 1 for each in epilogues)


def test_calls_with_aten_calls_and_with_frozen_weights():
    block = shared(lambda x, weight: [aten.sort.default(x @ weight)[0] * aten._local_scalar_dense.default(x[0][0])])
    x, *weights = torch.randn(4, 12, 12).unbind()

    def network(x, first, second):
        return [*block(*block(x, first), second), *block(x, weights[2])]

    assert sum("panels" in name for name in checked(network, (x, *weights[:2])).artifact.constants) == 1


@pytest.mark.parametrize("counted", [False, True])
def test_a_signal_interrupts_an_endless_loop(counted):
    def spin(n, x):
        turn = lambda x: [aten.sin.default(x)]
        return loop(lambda t, x: turn(x), n, [x]) if counted else while_loop(lambda x: [total(x) < 99], turn, [x])

    def interrupt(*_):
        raise TimeoutError

    compiled = Compiled(spin, 2, torch.ones(3))
    run, handler = compiled.run, signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        with pytest.raises(TimeoutError):
            run(2**50, torch.ones(3))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


@pytest.mark.parametrize("n, size", [(2_000_001, 100), (3_001, 100_000)])
def test_a_loop_goes_on_after_a_pause_and_is_timed(n, size):
    def count(n, x):
        return loop(lambda t, x: [aten.flip.default(x, [0]) + t], n, [x])

    x = torch.arange(size)
    compiled = Compiled(count, 3, x)
    with mock.patch.object(binding, "_pause") as pause, thread_count(1):
        assert torch.equal(compiled.run(n, x)[0], x.flip(0) + n * (n - 1) // 2) and pause.called
    with time_kernels() as times:
        compiled.run(7, x)
    assert max(each.bytes for each in times) == 7 * 2 * x.nbytes and all(0 < each.seconds < 1e3 for each in times)


def test_a_failure_in_a_loop_undoes_an_earlier_write():
    def program(n, table, x):
        aten.copy_.default(table, written := aten.select_scatter.default(table, x, 0, 1))
        return loop(lambda t, x, table: [aten.flip.default(x, [0]) + table[t * t]], n, [x], [written])

    table, x = torch.randn(5, 8), torch.randn(8)
    compiled, before = Compiled(program, 2, table, x), table.clone()
    assert any(launch.undo for launch in kernels_in(compiled.program))
    with pytest.raises(KernelError):
        compiled.run(9, table, x)
    assert torch.equal(table, before)
    torch.testing.assert_close(compiled.run(3, table, x), compiled.reference(3, before, x))
    assert torch.equal(table, before)


# Random bodies, over square matrices


def random_value(rng, t, values, table, depth):
    x, y = rng.choice(values), rng.choice(values)
    side = x.node.meta["val"].shape[0]
    part = lambda x, first, stop: aten.slice.Tensor(x, 1, first, stop)
    nested = lambda t, *values: [random_value(rng, t, values[:2], values[2], depth + 1)]
    pointwise = [
        lambda: x,
        lambda: x * 0.5 - y * 0.3,
        lambda: tanh(x + table[t]),
        lambda: x * 0.5 + table[-1 - t // 2] * (t * 0.1),
        lambda: aten.where.self(x < 0, y, aten.zeros_like.default(x)),
    ]
    others = [
        lambda: aten.clone.default(aten.t.default(x), memory_format=torch.contiguous_format),
        lambda: aten.flip.default(x + 1, [0]),
        lambda: tanh(x @ y),
        lambda: aten._softmax.default(x, 1, False),
        lambda: x * 0.5 + y[0],
        lambda: aten.select_scatter.default(x, y[(t + 1) % side] + 1, 0, t % side),
        lambda: aten.slice_scatter.default(x, part(x, 0, -1) * 0.5 + part(y, 1, side), 1, 1, side),
        lambda: aten.sort.default(x)[0],
        lambda: x - aten.mode.default(x)[0],
        lambda: cond(x[0][0] < 0, lambda *a: nested(a[3], *a), lambda *a: nested(a[3], *a), [x, y, table, t])[0],
        lambda: loop(nested, t % 3, [x], [aten.flip.default(y * 0.5, [1]), table], rng.random() < 0.5)[0],
    ]
    return rng.choice(pointwise if depth > 1 else pointwise + others)()


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 150))])
def test_random_loops(seed):
    rng = random.Random(seed)
    side, width, depth = rng.choice([3, 8, 19, 72]), rng.randint(1, 3), rng.choice([0, 0, 2])

    def turn(t, *operands):
        *values, table = operands
        for _ in range(rng.randint(1, 5)):
            values.append(random_value(rng, t, values, table, depth))
        chosen = [rng.choice(values[-4:]) for _ in range(width + rng.randint(0, 2))]
        return [aten.clone.default(each, memory_format=torch.contiguous_format) for each in chosen]

    def inputs(n):
        return n, *(torch.randn(*sizes, side, side, dtype=torch.float64) for sizes in [[n], *[[]] * width])

    torch.manual_seed(seed)
    checked(lambda n, table, *carried: loop(turn, n, carried, [table], rng.random() < 0.5), *map(inputs, (5, 2, 4)))


# Sizes that tracing could not guard on


def test_a_count_and_sizes_from_data_leave_the_loop_native():
    def prefix(xs, length, h, weight, square):
        count = length.item()
        torch._check(count >= 1)
        rows = (xs[torch.arange(count)] @ weight).unsqueeze(1)
        return torch.rnn_tanh(rows, h.view(1, 1, 6), [square, square], False, 1, 0.0, False, False, False)[1]

    xs, *others = torch.randn(9, 5), torch.randn(6), torch.randn(5, 6), torch.randn(6, 6)
    calls = [(xs, torch.tensor(count), *others) for count in (4, 1, 9)]
    left = "aten._local_scalar_dense.default", "aten._assert_scalar.default"
    program = only(loop_harness.compiled(prefix, *calls, left=left))
    (inner,) = (step for step in program.steps if isinstance(step, ir.Loop))
    assert not analysis.calls_in([inner])
