"""Layouts, integers and flags that everyday code seldom meets, and code that is better left to NumPy."""

import numpy as np
import pytest
from numpy_harness import agree

import firesteel
from firesteel.runtime import payoff


def given(*values, dtype=None):
    return lambda rng: [np.array(each, dtype) for each in values]


def writes_a_contiguous_copy(a):
    copy = np.ascontiguousarray(a[::-1])
    copy[0] = 9
    return copy, a[::-1].ravel()


def test_a_contiguous_form_of_a_reversed_view_is_a_copy():
    assert agree(writes_a_contiguous_copy, given([1.0, 2, 3]), fullgraph=True)["graphs"] == 1
    assert agree(np.ascontiguousarray, lambda rng: [np.arange(4.0)[::-1]], fullgraph=True)["graphs"] == 1


def test_floats_that_are_added_at_integers():
    def function(a, at):
        np.add.at(a, at, 1.5)

    agree(function, given([1, -2, -3], [0, 1, 1]))


@pytest.mark.parametrize("function", [lambda a, b: a // b, lambda a, b: a[0] + b[0], lambda a, b: a[0] * b[0]])
def test_integers_that_overflow_warn(function):
    counts = agree(function, given([5, 6], [2, -1], dtype="i1"), given([-128, 6], [-1, 2], dtype="i1"), fullgraph=True)
    assert (counts["graphs"], counts["reruns"]) == (1, 2)


def test_a_power_is_no_root():
    def function(a):
        with np.errstate(all="ignore"):
            return a**-0.5

    agree(function, given([1.0, 4.0]), given([-0.0, -np.inf]), fullgraph=True)


@pytest.mark.parametrize("dtype", [">f8", np.longdouble, np.longlong])
def test_dtypes_that_torch_lacks(dtype):
    fast, a = firesteel.compile(lambda a: (a[1:], a * 2, a.sum())), np.arange(4).astype(dtype)
    for got, want in zip(fast(a), (a[1:], a * 2, a.sum()), strict=True):
        assert got.dtype.char == want.dtype.char and np.array_equal(got, want)


def test_a_result_can_be_locked_and_unlocked():
    fast = firesteel.compile(lambda a: (a * 2, a.transpose(1, 2, 0) + 1, a[0, 0, 0, ...].copy()), fullgraph=True)
    for result in [*fast(np.ones((2, 3, 4))), *fast(np.ones((2, 3, 4)))]:
        result.flags.writeable = False
        result.flags.writeable = True
        result[...] = 7
        assert (result == 7).all()


def update(a, b):
    a *= 0.5
    a += b


def is_compiled(fast, *arrays):
    """Only the graph makes a result that does not own its memory."""
    return not fast(*arrays).flags.owndata


@pytest.mark.parametrize(
    ("function", "rests"),
    [
        (lambda a, b: a + b, True),
        (lambda a, b: a[b > 0], True),
        (lambda a, b: update(a, b) or a[:2].copy(), True),
        (lambda a, b: a * b + a, False),
    ],
)
def test_code_with_too_little_to_fuse_is_left_to_numpy(function, rests, monkeypatch):
    monkeypatch.setattr(payoff, "LEAST_LOSS", 0)
    fast, arrays = firesteel.compile(function), np.ones((2, 50_000))
    for _ in range(payoff.LEAST_CALLS + 2):
        fast(*arrays)
    assert is_compiled(fast, *arrays) is not rests


def test_large_arrays_are_compiled_while_tiny_ones_rest(monkeypatch):
    monkeypatch.setattr(payoff, "LEAST_LOSS", 0)
    fast, tiny, large = firesteel.compile(lambda a: a * a + a, dynamic=False), np.ones(4), np.ones(50_000)
    fast(large)
    for _ in range(payoff.LEAST_CALLS + 2):
        fast(tiny)
    assert [is_compiled(fast, each) for each in (tiny, large, large, tiny, large)] == [False, True, True, False, True]


def test_sums_of_negative_zeros_have_numpys_signs():
    a = np.array([[-0.0, -0.0, 1, -1], [-0.0, 0.0, -0.0, -0.0]])
    for function in (lambda a: a.cumsum(1), lambda a: a[:1].mean(0)):
        fast = firesteel.compile(function, fullgraph=True)
        fast(a + 1)
        assert is_compiled(fast, a + 1)
        assert repr(fast(a)) == repr(function(a))
