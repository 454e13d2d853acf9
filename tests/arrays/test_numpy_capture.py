import copy
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy_harness import agree, assert_same, one_graph
from numpy_programs import GROUPS, operands, program

import firesteel


def normal(*shapes, dtype=np.float64):
    return lambda rng: [rng.normal(size=shape).astype(dtype) for shape in shapes]


def breaks(function, *args):
    return [each.reason for each in firesteel.explain(function)(*args).breaks]


@pytest.mark.parametrize("group", GROUPS)
def test_everyday_code_is_one_native_graph(group):
    assert one_graph(program(GROUPS[group]), operands)["kernels"]


@pytest.mark.slow
@pytest.mark.parametrize("group", sorted(GROUPS.keys() - {"attributes"}))
def test_everyday_code_takes_any_number_of_rows(group):
    makers = [lambda rng, rows=rows: operands(rng, rows) for rows in (11, 13, 19)]
    counts = agree(program(GROUPS[group]), *makers, fullgraph=True)
    assert (counts["graphs"], counts["reruns"]) == (2, 0)


def test_sizes_and_numbers_become_symbols():
    def assign(points, means, scale, first):
        return np.argmin(np.linalg.norm(points * scale - means[first:, None], axis=2), axis=0)

    makers = [lambda rng, n=n: (*normal((n * 9, 2), (n, 2))(rng), n / 7, n % 3 + 2) for n in (7, 9, 11, 13)]
    assert agree(assign, *makers, fullgraph=True)["graphs"] == 2


# Writes and aliasing


def updates_in_place(a, b):
    a += b
    a[1:] *= a[:-1]
    b[:, 0] = 3
    b[1:] = b[:-1]
    b[a > 1] = 0
    b[[0, 2], 1:3] += 1
    return a, b.T, a[2]


def writes_to_out(a, b):
    total = np.zeros(5)
    return np.multiply(a, 2, a), np.exp(a, out=(b,)), b.sum(0, out=total), np.add(a, b, out=np.empty((4, 5), "f4"))


def writes_through_views(a, b):
    made = a + b
    row, flat = made[1], made.ravel()
    row.fill(2)
    flat[::3] -= 1
    np.copyto(a.T[0], made[:, 1])
    np.add.at(flat, np.array([0, 0, 7]), 1.5)
    return made, row, flat, made[0, 0]


def keeps_scalars_apart(a, b):
    corner = total = a[0, 0]
    a[0, 0] = 9
    total += 1
    return corner, total, copy.copy(b), copy.deepcopy(b.T)


@pytest.mark.parametrize("function", [updates_in_place, writes_to_out, writes_through_views, keeps_scalars_apart])
def test_writes(function):
    one_graph(function, normal((4, 5), (4, 5)))


@pytest.mark.parametrize("second", [lambda a: a, lambda a: a.T, lambda a: a[::-1], lambda a: a[1]])
def test_arguments_that_overlap(second):
    def function(a, b):
        before = b * 1
        a += 1
        a *= b
        return before + b

    agree(function, normal((4, 4), (4, 4)), lambda rng: (a := rng.normal(size=(4, 4)), second(a)))


def writes_a_reversed_view(a):
    backwards = (made := a * 2)[::-1]
    backwards[0] = 5
    return made, backwards


def reads_a_reversed_view_late(a):
    backwards = np.flip(a)
    a += 1
    return backwards * 2


def writes_a_read_only_view(a):
    a += 1
    np.broadcast_to(a, (2, *a.shape))[0] = 1


@pytest.mark.parametrize(
    "function",
    [
        writes_a_reversed_view,
        reads_a_reversed_view_late,
        writes_a_read_only_view,
        lambda a: ((a + 1).diagonal(), a[::-2]),
    ],
)
def test_views_that_no_tensor_can_be(function):
    assert agree(function, normal((4, 4)))["graphs"]


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("make", [read_only, lambda a: a[::-1, ::-2], lambda a: np.broadcast_to(a[0], a.shape)])
def test_odd_arguments(make):
    def scale(a):
        a *= 2
        return a[1]

    plain, odd = normal((4, 6)), lambda rng: [make(rng.normal(size=(4, 6)))]
    one_graph(lambda a: (a * 2 + a[1]).sum(1), odd)
    agree(scale, plain, odd, plain)
    agree(lambda a: (a[1:], a + 1), plain, odd)


def test_arrays_and_tensors_share_memory():
    def function(x, a):
        shared = x.numpy()
        shared *= 2
        x += torch.from_numpy(a)
        torch.as_tensor(a).sub_(1)
        made = x.sin()
        np.asarray(made)[0] = a.max()
        return (
            shared,
            made * shared.sum(),
            np.asarray(x).copy(),
            torch.tensor([a.min(), 1]),
            x[np.argsort(a)],
            a.mean() + x,
        )

    one_graph(function, lambda rng: (torch.from_numpy(rng.normal(size=5)), rng.normal(size=5)))


def test_a_write_through_an_array_counts_no_version():
    fast, x = firesteel.compile(lambda x: np.add(a := x.numpy(), 1, out=a), fullgraph=True), torch.zeros(3)
    for _ in range(3):
        fast(x)
    assert (x.tolist(), x._version) == ([3, 3, 3], 0)


def test_gradients_go_around_numpy():
    def function(x):
        return (x * torch.from_numpy(np.tanh(x.detach().numpy()))).sum()

    fast = firesteel.compile(function, fullgraph=True)
    for _ in range(2):
        x = torch.randn(5, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(each(x), x) for each in (fast, function)))
    with pytest.raises(RuntimeError, match="requires grad"):
        firesteel.compile(lambda x: x.numpy() + 1)(x)


def test_the_modes_of_torch_do_not_reach_numpy():
    with torch.autocast("cpu"), torch.device("meta"):
        one_graph(lambda a: a @ a + np.ones(8, "f4"), normal((8, 8), dtype=np.float32))


# Errors and warnings

HARD = [0.0, -1.0, 1e300, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize(
    "text",
    ["1 / a", "a * a > 0", "np.log(a).argmax()", "a - a", "np.exp(a) ** -1", "np.where(a > 0, np.sqrt(a), 0)",
     "a.astype(int)", "a.astype('f4')", "a @ a", "a.std()", "np.concatenate([a / a, a])", "np.divide(1, a, out=a)",
     "7 // a.astype(bool)"],
)  # fmt: skip
def test_floating_point_warnings_are_those_of_numpy(text):
    makers = [lambda rng, value=value: [np.r_[rng.uniform(1, 2, 18), value]] for value in (1.0, *HARD)]
    assert agree(eval(f"lambda a: {text}"), *makers, fullgraph=True)["graphs"] == 1


def test_a_write_that_overflows_happens_once():
    def update(a, b):
        a[1:] += b[1:] * b[:-1]
        a[np.array([0, 2])] *= b[:2]
        a *= b

    agree(update, normal(40, 40), lambda rng: (np.ones(40), np.r_[np.ones(38), 1e200, 1e200]), fullgraph=True)


def test_special_values_that_are_handed_on_need_no_rerun():
    one_graph(lambda a: np.nanmax(np.exp(a * 2 + 1)) - a, lambda rng: [np.array([1, -math.inf, math.nan])])


def test_errstate_inside_and_outside():
    def quotient(a, b):
        with np.errstate(divide="ignore", invalid="ignore"):
            return a / b

    def guarded(a, b):
        try:
            with np.errstate(all="ignore", divide="raise"):
                return (a / b)[1:]
        except FloatingPointError:
            return a

    ones, zeros = (lambda rng, b=b: (np.arange(1.0, 4), np.array([b, 1, 1])) for b in (1.0, 0.0))
    one_graph(quotient, zeros)
    assert agree(quotient, zeros, lambda rng: (np.full(3, 1e300), np.full(3, 1e-300)))["reruns"] == 2
    agree(guarded, ones, zeros)
    fast = firesteel.compile(lambda a, b: a / b)
    for _ in range(2):
        with np.errstate(all="ignore"):
            assert fast(*zeros(None))[0] == math.inf
        with np.errstate(all="raise"), pytest.raises(FloatingPointError):
            fast(np.full(3, 1e-300), np.full(3, 1e300))


def test_a_break_inside_errstate():
    def function(a):
        with np.errstate(all="ignore"):
            b = a / 0
            print(end="")
            b = b * 0
        return b, a / 0

    assert agree(function, normal(3))["graphs"] >= 2
    assert np.geterr()["divide"] == "warn"


@pytest.mark.parametrize(
    "text",
    ["x + v[:4]", "u + 300", "x[7]", "x[i[0] * 9]", "x.reshape(7)", "x.sum(2)", "m - m", "i ** -1", "i ** i", "x @ x",
     "np.add(i, 0.5, out=i)", "x[:0].max()", "bool(x)", "len(x.sum())", "v[x.sum()]", "x[:0].mean()",
     "np.stack([x, v])"],
)  # fmt: skip
def test_errors_are_those_of_numpy(text):
    agree(program(f"np.add(y, 1, out=y), {text}"), operands)


# What the graph cannot have


def test_python_may_use_the_values_of_small_arrays():
    def function(x, sizes):
        rates = np.linspace(0, 0.3, 4)
        for rate, size in zip(rates.tolist(), sizes):
            x = x * (1 - rate) if rate > 0.15 and sizes.max() > 2 else x[:size]
        return x.view(*np.cumprod(sizes[2:])[:1] * 0 - 1), np.interp(0.5, rates, sizes)

    makers = [lambda rng, sizes=sizes: (torch.ones(9), np.array(sizes)) for sizes in ([8, 7, 1, 2], [2, 2, 1, 1])]
    agree(function, *makers, fullgraph=True)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: np.unique(x.numpy()), "`numpy.unique` is not compiled"),
        (lambda x: np.sum(x.numpy(), where=True), "such as `where`"),
        (lambda x: x.numpy().astype(complex), "the dtype complex128"),
        (lambda x: np.fft.fft(x.numpy()), "`numpy.fft.fft` is not compiled"),
        (lambda x: 1 if x.numpy().sum() > 0 else 2, "a branch depends on the data"),
        (lambda x: f"{x.numpy().sum():.1f}", "`__format__` needs the value"),
    ],
)
def test_the_rest_breaks_and_says_why(function, reason):
    assert reason in breaks(function, torch.ones(3))[0]
    agree(function, lambda rng: [torch.ones(3)])


def test_other_dtypes_and_subclasses_stay_with_numpy():
    fast = firesteel.compile(lambda a: (a + a)[::-1][0])
    for array in np.array(["a"]), np.array([1j]), np.array([[1]], object), np.ma.ones(2), np.ones(2, ">f8"), np.ones(2):
        assert_same(repr(fast(array)), repr((array + array)[::-1][0]))


def test_a_loop_is_rolled():
    def diffuse(u, steps):
        for _ in range(steps):
            u = u + 0.1 * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
            u[0] = 0
        return u

    counts = agree(diffuse, *[lambda rng, n=n: (rng.normal(size=50), n) for n in (300, 500, 700)], fullgraph=True)
    assert counts["graphs"] <= 2


@pytest.mark.slow
def test_a_loop_that_runs_until_it_converges():
    def root(a):
        x = np.ones_like(a)
        while np.abs(x * x - a).max() > 1e-9:
            x = (x + a / x) / 2
        return x

    counts = agree(root, *[lambda rng, top=top: [rng.uniform(1, top, 9)] for top in (2, 50, 900, 1e4, 1e5)])
    assert counts["segments"] < 12


def test_long_float32_sums_keep_the_error_of_numpy():
    agree(
        lambda a: (a.mean(0), a[:, 0].cumsum(), a.sum()), lambda rng: [np.full((100_000, 2), 0.1, "f4")], fullgraph=True
    )


@pytest.mark.parametrize("group", ["reductions", "attributes"])
def test_segments_are_stored(group):
    function = program(GROUPS[group])
    one_graph(function, operands)
    firesteel.reset()
    counts = agree(function, operands, fullgraph=True)
    assert counts["cache_hits"] and not counts["graphs"]


@pytest.mark.slow
def test_firesteel_runs_without_numpy():
    code = "import torch, firesteel; firesteel.compile(torch.sin)(torch.ones(3))"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['numpy'] = None; {code}"], check=True)


def test_the_models_are_imported_only_for_a_program_that_meets_numpy():
    code = """if True:
        import sys, numpy, torch, firesteel
        from firesteel.capture.interpreter import attributes, tracer
        firesteel.compile(lambda x: x.sin() + len(x.shape), backend="eager")(torch.ones(3))
        assert "firesteel.capture.tensors.arrays.values" not in sys.modules
        known = lambda: {id(each): each for each in (*tracer._registered, *tracer.GETTERS, *attributes.LOOKUPS)}
        before = known()
        assert firesteel.compile(lambda x: x.numpy() * 2, backend="eager", fullgraph=True)(torch.ones(1)) == 2
        added = [each for key, each in known().items() if key not in before]
        missed = [each for each in added if tracer._package_of(each) not in ("numpy", "firesteel")]
        assert len(added) > 300 and not missed, missed
    """
    subprocess.run([sys.executable, "-c", code], check=True)
