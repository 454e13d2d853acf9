"""What users put in their programs to steer the compiler. Outside compiled code they do nothing."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from firesteel.errors import OptionError
from firesteel.torch_api.tracing import dynamic_marks

Range = tuple[int | None, int | None]
Bounds = tuple[int, int | None, int | None]  # a dimension and its range
_ATTRIBUTE = "_firesteel_dynamic"
bounds_met: set[Bounds] = set()  # in this process; others were loaded from disk, and may be an older script's


def mark_dynamic(
    tensor: torch.Tensor, dim: int | Iterable[int], *, min: int | None = None, max: int | None = None
) -> None:
    """Say that a dimension of an input will change, so that the first compilation serves every size of it.

    A call whose input in that place has a size outside `min` to `max` raises SizeRangeError.
    """
    if not isinstance(tensor, torch.Tensor):
        raise OptionError(f"mark_dynamic takes a tensor, not a {type(tensor).__name__}")
    least, greatest = (limit if limit is None else operator.index(limit) for limit in (min, max))
    if least is not None and greatest is not None and least > greatest:
        raise OptionError(f"mark_dynamic: min={least} is greater than max={greatest}")
    marks = dict(vars(tensor).get(_ATTRIBUTE, {}))
    rank = tensor.dim()
    for each in map(operator.index, dim if isinstance(dim, Iterable) else [dim]):
        if not -rank <= each < rank:
            raise OptionError(f"mark_dynamic: a tensor of shape {tuple(tensor.shape)} has no dimension {each}")
        marks[each % rank] = (least, greatest)
    vars(tensor)[_ATTRIBUTE] = marks


def marked_ranges(tensor: torch.Tensor) -> dict[int, Range]:
    """Return the dimensions marked by `mark_dynamic`, ours or torch's, with the least and greatest size of each."""
    marks = dynamic_marks(tensor) | vars(tensor).get(_ATTRIBUTE, {})
    return {dim: limits for dim, limits in marks.items() if dim < tensor.dim()}


def marked_bounds(tensor: torch.Tensor) -> tuple[Bounds, ...]:
    """Return the marks that limit a size, and note that this process has met them."""
    bounds = tuple(sorted((dim, *limits) for dim, limits in marked_ranges(tensor).items() if limits != (None, None)))
    bounds_met.update(bounds)
    return bounds


def graph_break() -> None:
    """End the graph here, and start a new one."""


def _eager_wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=("__dict__",) if type(function) is types.FunctionType else ())
    def run_eagerly(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return run_eagerly


_WRAPPER_CODE = _eager_wrapper(graph_break).__code__


def disable(function: Callable[..., Any] | None = None) -> Any:
    """Have a function, and all that it calls, run eagerly when compiled code calls it. Also a decorator.

    A module, or a module class, is returned as it is, with its `forward` so marked.
    """
    if function is None:
        return disable
    if not callable(function):
        raise TypeError(f"firesteel.disable takes a function or a module, not {type(function).__name__}")
    if callable(getattr(function, "forward", None)):
        function.forward = _eager_wrapper(function.forward)  # type: ignore[attr-defined]
        return function
    return _eager_wrapper(function)


def is_disabled(function: object) -> bool:
    return type(function) is types.FunctionType and function.__code__ is _WRAPPER_CODE
