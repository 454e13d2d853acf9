"""Solves, inverses, determinants and Cholesky factors of tiny matrices, one matrix to a lane.

LAPACK's algorithms are unrolled, and rows are exchanged by selects. Whether a matrix is singular, or not positive
definite, can be a matter of rounding. So one that is nearly so fails the call, as does a result that is not finite.
Eager then runs, and gives its own error or result.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from firesteel.loops.ir.axes import Indices, axes_of, dense
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.construction import jointly, stored
from firesteel.loops.lower.rules import Reason, aten, lowers, require, static
from firesteel.loops.lower.stages import Lazy
from firesteel.loops.lower.term_math import fma, log, sqrt
from firesteel.loops.lower.terms import ConstantTerm, Term, constant, from_index, holds, mask_of, where
from firesteel.support.fx_nodes import is_backward

MAX_ORDER = 8
ROUNDING = 2  # epsilons by which rounding is taken to move each term of a factorization, here and in LAPACK together
NO_RERUN = "a backward pass could not leave a singular matrix to eager"

Vector = list[Term]
Matrix = list[Vector]


class Factors(NamedTuple):
    """As from `getrf`. The pivots count from 1."""

    lu: Lazy
    pivots: Lazy


# The algorithms, on the terms of one matrix


def _exchanged(rows: Matrix, step: int, pivot: Term) -> Matrix:
    """Exchange row `step` with the later one that `pivot` names."""
    rows, old = list(rows), rows[step]
    for other in range(step + 1, len(rows)):
        is_it = pivot.eq(other + 1)
        rows[step] = [where(is_it, a, b) for a, b in zip(rows[other], rows[step])]
        rows[other] = [where(is_it, a, b) for a, b in zip(old, rows[other])]
    return rows


def _lu(rows: Matrix) -> tuple[Matrix, Vector]:
    """Gaussian elimination with partial pivoting."""
    order, pivots = len(rows), []
    for k in range(order):
        largest, pivot = abs(rows[k][k]), constant(k + 1, rows[k][k].dtype)
        for i in range(k + 1, order):
            is_larger = abs(rows[i][k]) > largest
            largest, pivot = where(is_larger, abs(rows[i][k]), largest), where(is_larger, i + 1, pivot)
        pivots.append(pivot)
        rows = _exchanged(rows, k, pivot)
        divisor = where(largest.eq(0), 1, rows[k][k])
        for i in range(k + 1, order):
            factor = rows[i][k] / divisor
            rows[i] = [*rows[i][:k], factor, *(fma(-factor, rows[k][j], rows[i][j]) for j in range(k + 1, order))]
    return rows, pivots


def _less_products(total: Term, left: Vector, right: Vector) -> Term:
    for a, b in zip(left, right):
        total = fma(-a, b, total)
    return total


def _cholesky(rows: Matrix) -> Matrix:
    """It reads the lower triangle. A matrix that is not positive definite gets a NaN or a 0 on its diagonal."""
    lower: Matrix = []
    for i, given in enumerate(rows):
        row: Vector = []
        for j in range(i):
            row.append(_less_products(given[j], row, lower[j]) / lower[j][j])
        row.append(sqrt(_less_products(given[i], row, row)))
        lower.append([*row, *[constant(0, given[i].dtype)] * (len(rows) - 1 - i)])
    return lower


def _is_regular(lower: Matrix, upper: Matrix, *, unit: bool) -> Term:
    """Whether each pivot exceeds what rounding could have put there. With `unit`, the lower diagonal is 1.

    The factors are exact for a matrix that is off by about `eps |L| |U|`. To first order that moves pivot `k` by
    `eps |y| |L| |U| |x|`, where `x` and `y` are the null vectors of the leading block if that pivot were 0.
    """

    def reach(rows: Matrix, k: int, unit: bool) -> Vector:
        null = _substituted([row[:k] for row in rows[:k]], [row[k] for row in rows[:k]], upper=True, unit=unit)
        sizes = [[abs(x) if unit and j == m else abs(rows[m][j] * x) for j, x in enumerate(null)] for m in range(k)]
        return [sum(sizes[m][m:], abs(rows[m][k])) for m in range(k)]

    limits, result = torch.finfo(upper[0][0].dtype), constant(True, torch.bool)
    for k in range(len(upper)):
        pivot = abs(upper[k][k] if unit else lower[k][k] * upper[k][k])
        noise = sum(map(operator.mul, reach(_transposed(lower), k, unit), reach(upper, k, False)), pivot)
        result &= pivot > noise * (ROUNDING * limits.eps) + limits.tiny
    return result


def _has_normal_pivots(lu: Matrix) -> Term:
    """Whether no pivot is subnormal, or could be by rounding. LAPACK multiplies by its reciprocal, which overflows."""
    limits, result = torch.finfo(lu[0][0].dtype), constant(True, torch.bool)
    for k in range(len(lu) - 1):
        pivot = abs(lu[k][k])
        column = sum((abs(row[k]) for row in lu[:k]), pivot)
        is_noise_normal = column.eq(0) | (column >= limits.tiny / limits.eps**2)
        result &= (pivot >= limits.tiny / limits.eps) | (pivot.eq(0) & is_noise_normal)
    return result


def _substituted(rows: Matrix, column: Vector, *, upper: bool, unit: bool = False) -> Vector:
    """Solve a triangular system. An upper one is a lower one, backwards."""
    if upper:
        return _substituted([row[::-1] for row in rows[::-1]], column[::-1], upper=False, unit=unit)[::-1]
    solution: Vector = []
    for i, (row, value) in enumerate(zip(rows, column, strict=True)):
        rest = _less_products(value, row, solution)
        solution.append(rest if unit else rest / row[i])
    return solution


def _transposed(rows: Matrix) -> Matrix:
    return [list(column) for column in zip(*rows)]


def _lu_solved(lu: Matrix, pivots: Vector, column: Vector, *, transposed: bool) -> Vector:
    def permuted(column: Vector, steps: range) -> Vector:
        rows = [[each] for each in column]
        for step in steps:
            rows = _exchanged(rows, step, pivots[step])
        return [each for (each,) in rows]

    steps = range(len(lu))
    if not transposed:
        return _substituted(lu, _substituted(lu, permuted(column, steps), upper=False, unit=True), upper=True)
    lu = _transposed(lu)
    return permuted(_substituted(lu, _substituted(lu, column, upper=False), upper=True, unit=True), steps[::-1])


# Batches


def _order_of(cx: Context, a: Lazy, *others: Lazy) -> int:
    require(cx.on_the_cpu, Reason.OTHER_DEVICE)
    require(a.dtype in (torch.float32, torch.float64), "its input is not float32 or float64")
    require(all(each.dtype == a.dtype for each in others), Reason.MIXED_DTYPES)
    require(a.rank >= 2 and a.sizes[-1] == a.sizes[-2], Reason.SHAPES_DIFFER)
    cx.require_nonempty(*a.sizes, *(size for each in others for size in each.sizes))
    (order,) = static(a.sizes[-1])
    require(order <= MAX_ORDER, "its matrices are too large to unroll")
    return int(order)


def _mt(x: Lazy) -> Lazy:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _vector(x: Lazy, batch: Indices) -> Vector:
    """The terms of one of the vectors of `x`, whose batch is broadcast."""
    return [x.at([*batch[len(batch) - (x.rank - 1) :], i]) for i in range(*static(x.sizes[-1]))]


def _matrix(x: Lazy, batch: Indices) -> Matrix:
    steps = range(*static(x.sizes[-1]))
    return [[x.at([*batch[len(batch) - (x.rank - 2) :], i, j]) for j in steps] for i in steps]


def _for_each(cx: Context, sizes: Indices, batch_rank: int, compute: Callable[[Indices], Vector]) -> Lazy:
    """Compute a vector at each point. It is the last axis, but the batch is innermost in memory."""
    return jointly(cx, sizes, (*range(batch_rank, len(sizes) + 1), *range(batch_rank)), compute)


def _part(packed: Lazy, start: int, *sizes: int) -> Lazy:
    """View some of the values of `_for_each` as a scalar, a vector, or a matrix by columns."""
    rank = packed.rank - 1
    place = lambda at: start + sum(i * sizes[0] ** axis for axis, i in enumerate(at))
    return packed.view([*packed.sizes[:rank], *sizes], lambda at: [*at[:rank], place(at[rank:])])


def _leave_to_eager_unless(cx: Context, condition: Callable[[Term], Term], x: Lazy) -> None:
    if not is_backward(cx.node):  # which cannot run again, and has met these matrices in its forward pass
        cx.check(condition, x)


def _finite(cx: Context, x: Lazy) -> Lazy:
    _leave_to_eager_unless(cx, lambda value: abs(value) < math.inf, x)
    return x


def _factors(cx: Context, a: Lazy, may_be_singular: bool = False) -> Factors:
    order = _order_of(cx, a)

    def compute(batch: Indices) -> Vector:
        lu, pivots = _lu(_matrix(a, batch))
        is_safe = _has_normal_pivots(lu) if may_be_singular else _is_regular(lu, lu, unit=True)
        return [*(each for column in _transposed(lu) for each in column), *pivots, _verdict(is_safe, a.dtype)]

    packed = _finite(cx, _for_each(cx, a.sizes[:-2], a.rank - 2, compute))
    return Factors(_part(packed, 0, order, order), _part(packed, order**2, order))


def _verdict(is_regular: Term, dtype: torch.dtype) -> Term:
    """A value that the check for finite results takes up."""
    return where(is_regular, constant(0, dtype), math.nan)


def _by_columns(cx: Context, a: Lazy, b: Lazy, left: bool, solve: Callable[[Indices, Vector], Vector]) -> Lazy:
    """Solve for each column of `b`, or unless `left` for each row, given the point of the batch."""
    require(b.rank >= 2 and b.sizes[-1 - left] == _order_of(cx, a, b), Reason.SHAPES_DIFFER)
    vectors = _mt(b) if left else b
    batch = cx.broadcast([each.view(each.sizes[:-2], lambda at: (*at, 0, 0)) for each in (a, b)])
    solved = _for_each(cx, (*batch, vectors.sizes[-2]), len(batch), lambda at: solve(at[:-1], _vector(vectors, at)))
    return _mt(_finite(cx, solved)) if left else _finite(cx, solved)


def _solved(cx: Context, lu: Lazy, pivots: Lazy, b: Lazy, left: bool, adjoint: bool = False) -> Lazy:
    def solve(at: Indices, column: Vector) -> Vector:
        return _lu_solved(_matrix(lu, at), _vector(pivots, at), column, transposed=adjoint == left)

    return _by_columns(cx, lu, b, left, solve)


def _no_errors(cx: Context, a: Lazy) -> Lazy:
    """LAPACK's `info`."""
    require(not is_backward(cx.node), NO_RERUN)
    return cx.zeros(a.sizes[:-2], torch.int32)


def _identity(cx: Context, a: Lazy) -> Lazy:
    return cx.map(a.sizes[-2:], lambda at: holds(mask_of((at[1] - at[0], 0, 1))), a.dtype)


@lowers(aten._linalg_check_errors.default)
def check_errors(cx: Context, info: Lazy, *_: object, **options: object) -> None:
    code = info.at(axes_of(info.sizes))
    require(isinstance(code, ConstantTerm) and not code.value, "ATen has the error to raise")


@lowers(aten._linalg_solve_ex.default)
def solve(cx: Context, a: Lazy, b: Lazy, *, left: bool = True, check_errors: bool = False) -> Sequence[Lazy]:
    lu, pivots = _factors(cx, a)
    is_vector = b.rank == 1 or b.sizes == a.sizes[:-1]
    require(left or not is_vector, Reason.SHAPES_DIFFER)
    require(len(cx.sizes) == (a.rank - 1 if is_vector else max(a.rank, b.rank)), Reason.SHAPES_DIFFER)
    solution = _solved(cx, lu, pivots, b.reshape([*b.sizes, 1]) if is_vector else b, left)
    return solution.reshape(solution.sizes[:-1]) if is_vector else solution, lu, pivots, _no_errors(cx, a)


@lowers(aten.linalg_inv_ex.default)
def invert(cx: Context, a: Lazy, *, check_errors: bool = False) -> tuple[Lazy, Lazy]:
    lu, pivots = _factors(cx, a)
    return _solved(cx, lu, pivots, _identity(cx, a), left=True), _no_errors(cx, a)


@lowers(aten.linalg_lu_solve.default)
def lu_solve(cx: Context, lu: Lazy, pivots: Lazy, b: Lazy, *, left: bool = True, adjoint: bool = False) -> Lazy:
    order = _order_of(cx, lu)
    require(pivots.dtype == torch.int32 and pivots.sizes == lu.sizes[:-1], Reason.SHAPES_DIFFER)
    ahead = cx.map(pivots.sizes, lambda at: pivots.at(at) > from_index(at[-1]).to(torch.int32))
    _leave_to_eager_unless(cx, lambda is_valid: is_valid, cx.pointwise(lambda a, p: a & (p <= order), ahead, pivots))
    return _solved(cx, _batch_last(cx, lu), pivots, b, left, adjoint)


@lowers(aten._linalg_det.default, as_log=False)
@lowers(aten._linalg_slogdet.default, as_log=True)
def determinant(cx: Context, a: Lazy, *, as_log: bool) -> Sequence[Lazy]:
    """Eager factors the transpose of a contiguous matrix, and its backward pass counts on that."""
    _order_of(cx, a)
    require(not (as_log and is_backward(cx.node)), NO_RERUN)
    is_contiguous = layout.same_strides(a.sizes, cx.eager_strides(0), dense(a.sizes))
    lu, pivots = _factors(cx, _mt(a) if is_contiguous else a, may_be_singular=not as_log)

    def over_diagonal(combine: Callable[[Term, Term], Term], each: Callable[[Term, Term], Term]) -> Lazy:
        def total(at: Indices) -> Term:
            signs = [where(pivot.eq(k), constant(1, a.dtype), -1) for k, pivot in enumerate(_vector(pivots, at), 1)]
            return functools.reduce(combine, [each(lu.at([*at, k, k]), sign) for k, sign in enumerate(signs)])

        return cx.map(a.sizes[:-2], total)

    if not as_log:
        return over_diagonal(operator.mul, operator.mul), lu, pivots
    sign = over_diagonal(operator.mul, lambda u, sign: where(u < 0, -sign, sign))
    return sign, over_diagonal(operator.add, lambda u, _: log(abs(u))), lu, pivots


@lowers(aten.linalg_cholesky_ex.default)
def cholesky(cx: Context, a: Lazy, *, upper: bool = False, check_errors: bool = False) -> tuple[Lazy, Lazy]:
    order = _order_of(cx, a)

    def compute(batch: Indices) -> Vector:
        lower = _cholesky(_matrix(_mt(a) if upper else a, batch))
        verdict = _verdict(_is_regular(lower, _transposed(lower), unit=False), a.dtype)
        return [*(each for column in (lower if upper else _transposed(lower)) for each in column), verdict]

    packed = _finite(cx, _for_each(cx, a.sizes[:-2], a.rank - 2, compute))
    return _part(packed, 0, order, order), _no_errors(cx, a)


@lowers(aten.linalg_solve_triangular.default)
def solve_triangular(
    cx: Context, a: Lazy, b: Lazy, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Lazy:
    _order_of(cx, a, b)
    system = _batch_last(cx, a if left else _mt(a))
    solve = lambda at, column: _substituted(_matrix(system, at), column, upper=upper == left, unit=unitriangular)
    return _by_columns(cx, a, b, left, solve)


@lowers(aten.cholesky_solve.default)
def cholesky_solve(cx: Context, b: Lazy, factor: Lazy, upper: bool = False) -> Lazy:
    _order_of(cx, factor, b)
    lower = _batch_last(cx, _mt(factor) if upper else factor)

    def solve(at: Indices, column: Vector) -> Vector:
        rows = _matrix(lower, at)
        return _substituted(_transposed(rows), _substituted(rows, column, upper=False), upper=True)

    return _by_columns(cx, factor, b, True, solve)


def _batch_last(cx: Context, x: Lazy) -> Lazy:
    """Transpose matrices once, where each column of a right-hand side would gather them again."""
    order = layout.order_of(cx.layout_of(x), cx.hint)
    return stored(cx, x, dense(x.sizes, tuple(sorted(order, key=lambda axis: axis < x.rank - 2))))
