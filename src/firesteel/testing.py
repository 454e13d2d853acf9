"""Compares what compiled code gives with what eager code gives."""

from __future__ import annotations

from typing import Any

import torch

from firesteel.compare.tolerance import Deviation, Pair, Tolerance, difference, pairs, structural_difference, tensor_of
from firesteel.errors import OptionError
from firesteel.options import check_tolerances

__all__ = ["assert_same"]

_MOST_SHOWN = 8
_TOLERANCES = {8: Tolerance(1e-7, 1e-7), 4: Tolerance(1e-5, 1e-5), 2: Tolerance(1e-3, 1e-5)}  # by bytes
_BFLOAT16 = Tolerance(1.6e-2, 1e-5)


def assert_same(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    exact: Any = None,
    multiple: float = 3.0,
    cosine: float | None = None,
) -> None:
    """Raise AssertionError unless two nested results have the same structure, dtypes and values. NaN equals NaN.

    Args:
        rtol, atol: An element may be off by `atol + rtol * abs(expected)`. The defaults suit each dtype.
        exact: The result of the same program in float64. A tensor that misses the tolerance then passes if its RMS
            error from this is at most `multiple` times that of `expected`.
        cosine: A float tensor that misses the tolerance passes if its cosine similarity is at least this.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    check_tolerances(rtol, atol)
    if cosine is not None and (isinstance(cosine, bool) or not -1 <= cosine <= 1):
        raise OptionError(f"cosine is the least similarity that passes, such as 0.999, not {cosine!r}")
    truths = {} if exact is None else {pair.path: pair for pair in pairs(exact, expected)}
    if odd := next((pair for pair in truths.values() if pair.structure), None):
        raise OptionError(f"exact must have the structure of expected, and at {odd.path} {odd.structure}")
    failures = []
    for pair in pairs(actual, expected):
        dtype = getattr(tensor_of(pair.expected), "dtype", torch.float64)
        default = _BFLOAT16 if dtype is torch.bfloat16 else _TOLERANCES.get(dtype.itemsize, _BFLOAT16)
        tolerance = Tolerance(default.rtol if rtol is None else rtol, default.atol if atol is None else atol)
        if (found := difference(pair, tolerance)) is not None:
            truth = tensor_of(truths[pair.path].actual) if pair.path in truths else None
            if (measures := _unless_excused(pair, truth, multiple, cosine)) is not None:
                failures.append(f"{found}.{measures}")
    if failures:
        more = [f"... and {len(failures) - _MOST_SHOWN} more."] if len(failures) > _MOST_SHOWN else []
        raise AssertionError("\n".join(["The results differ.", *failures[:_MOST_SHOWN], *more]))


def _unless_excused(pair: Pair, exact: torch.Tensor | None, multiple: float, cosine: float | None) -> str | None:
    """Return None if `exact` or `cosine` lets a pair pass, and otherwise what they measured."""
    if structural_difference(pair):
        return ""
    actual, expected, text = tensor_of(pair.actual), tensor_of(pair.expected), ""
    if actual is None or expected is None or not expected.is_floating_point():
        return ""
    if exact is not None and exact.shape == expected.shape:
        ours, theirs = Deviation(actual, expected).errors_from(exact)
        if ours <= multiple * theirs:
            return None
        text += f" Its RMS error from the exact result is {ours:.3g}, and that of the expected one is {theirs:.3g}."
    if cosine is not None:
        if (similarity := _cosine_similarity(actual.double().flatten(), expected.double().flatten())) >= cosine:
            return None
        text += f" The cosine similarity is {similarity:.6f}."
    return text


def _cosine_similarity(a: torch.Tensor, b: torch.Tensor) -> float:
    shared = (a.isnan() & b.isnan()) | (a.isinf() & (a == b))
    a, b = a.masked_fill(shared, 0), b.masked_fill(shared, 0)
    return 1.0 if torch.equal(a, b) else float(a @ b / (a.norm() * b.norm()))
