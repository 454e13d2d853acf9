"""Factorizations and solves of tiny matrices: eager's values, gradients and errors, and LAPACK's accuracy."""

import math

import pytest
import torch
from loop_harness import calls_in, compiled, programs
from torch import linalg

import firesteel


def everything(a, b):
    definite = a @ a.mT + torch.eye(a.shape[-1])
    lower = linalg.cholesky(definite)
    return (
        *(linalg.solve(a, b), linalg.solve(a, b[..., 0]), linalg.solve(a, b.mT, left=False), linalg.solve(a[0], b)),
        *(linalg.inv(a), linalg.det(a), linalg.det(a.mT), *linalg.slogdet(a), lower),
        *(
            linalg.cholesky(definite, upper=True),
            torch.cholesky_solve(b, lower),
            torch.cholesky_solve(b, lower.mT, True),
        ),
        linalg.solve_triangular(lower, b[0], upper=False),
        linalg.solve_triangular(a, b.mT, upper=True, left=False, unitriangular=True),
    )


@pytest.mark.parametrize("order", [3, *(pytest.param(order, marks=pytest.mark.slow) for order in (1, 2, 5))])
def test_values_and_gradients_are_eagers(order):
    torch.manual_seed(0)
    a, b = (torch.randn(2, 5, order, n, dtype=torch.float64, requires_grad=True) for n in (order, 2))
    compiled(everything, (a, b), evaluated=order == 3)


def native(function, *examples):
    fast = firesteel.compile(function, fullgraph=True, dynamic=False)
    with programs() as made:
        fast(*examples)
    assert made and not any(map(calls_in, made))
    return fast


def reruns():
    return firesteel.stats()["reruns"]


@pytest.mark.parametrize("order", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_pivoting_keeps_the_residual_as_small_as_lapacks(order):
    torch.manual_seed(0)
    a, b = torch.randn(301, order, order), torch.randn(301, order, 1)
    solve = native(lambda a, b: linalg.solve(a, b), a, b)
    a[:, 0, 0] *= 1e-9
    a[::2] *= torch.logspace(-3, 3, order)[:, None]

    def backward_error(x):
        return ((a.double() @ x.double() - b).abs().amax((1, 2)) / (a.abs().amax((1, 2)) * x.abs().amax((1, 2)))).max()

    before = reruns()
    assert backward_error(solve(a, b)) <= 2 * backward_error(linalg.solve(a, b))
    assert reruns() == before


def outcome(function, a):
    try:
        return function(a)
    except linalg.LinAlgError as error:
        return str(error)


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky, linalg.inv_ex], ids=lambda each: each.__name__)
def test_singular_matrices_get_eagers_error_or_result(function):
    torch.manual_seed(0)
    batch = torch.eye(4).repeat(3, 1, 1)
    fast = native(lambda a: function(a), batch)
    errors = 0
    for turn in range(150):
        left, right = torch.randint(-2, 3, (2, 4, 3)).float()
        batch[1] = left @ (left if function is linalg.cholesky else right).T
        batch[1, 2, 1] = [batch[1, 2, 1], math.nan, math.inf][turn % 3 * (turn < 6)]
        want, got = outcome(function, batch), outcome(fast, batch)
        if isinstance(want, str):
            assert got == want
        else:
            torch.testing.assert_close(got, want, equal_nan=True)
        errors += isinstance(want, str) or (function is linalg.inv_ex and bool(want.info.any()))
    assert errors > 10


def test_singular_determinants_need_no_rerun():
    a = torch.tensor(
        [[[1.0, 2, 3], [1, 2, 3], [0, 1, 5]], [[0, 1, 2], [0, 3, 4], [0, 5, 6]], [[0, 1, 0], [1, 0, 0], [0, 0, 2]]]
    )
    det = native(lambda a: linalg.det(a), torch.randn(3, 3, 3))
    before = reruns()
    assert det(a).tolist() == [pytest.approx(0, abs=1e-6), 0, -2]
    assert reruns() == before


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_a_subnormal_pivot_gives_lapacks_determinant(dtype):
    torch.manual_seed(0)
    a, tiny = torch.randn(40, 3, 3, dtype=dtype), torch.finfo(dtype).tiny
    det = native(lambda a: linalg.det(a), a)
    one_row, singular = a.clone(), a.clone()
    one_row[:, 0] *= tiny / 100
    singular[:, 1] = singular[:, 0] * 3
    for each in (a * tiny / 1e5, a * tiny / 8, one_row, singular * tiny * 1e3):
        torch.testing.assert_close(det(each), linalg.det(each), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_first_call_that_is_left_to_eager_is_no_mismatch(breaks):
    a = torch.tensor([[1.0, 1.0], [1.0, 1 + 2**-23]])
    firesteel.reset()
    fast = firesteel.compile(lambda a: (linalg.inv(a), breaks and print(end=""))[0])
    assert torch.equal(fast(a), linalg.inv(a)) and not firesteel.stats()["graphs_verified"]
    assert torch.equal(fast(torch.eye(2)), torch.eye(2)) and firesteel.stats()["graphs_verified"]


def test_larger_matrices_are_left_to_lapack():
    left = ["aten.linalg_inv_ex.default", "aten._linalg_check_errors.default"]
    compiled(lambda a: linalg.inv(a), (torch.eye(9) * 2,), left=left)
