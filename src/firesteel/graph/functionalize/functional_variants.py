"""Finds the functional operator that does what an in-place, `out=` or foreach operator does."""

from __future__ import annotations

import functools
from typing import Any

import torch

from firesteel.torch_api.operators import Operator, is_written, name_of, overloads, parameters, written_parameters

aten = torch.ops.aten

_IRREGULAR = {
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.normal_.default: aten.normal_functional.default,
    aten._index_put_impl_.default: None,
}


@functools.cache
def functional_twin(op: Operator) -> Any:
    """The operator that takes the same operands and returns what `op` writes, or None."""
    if op in _IRREGULAR or op.namespace != "aten":
        return _IRREGULAR.get(op)
    name, written = name_of(op), [each for each in parameters(op) if is_written(each)]
    if name.endswith("_") and written_parameters(op) == ((0, "self"),):
        name, wanted = name[:-1], _signature(parameters(op))
    elif all(each.kwarg_only for each in written) and torch.Tag.nondeterministic_seeded not in op.tags:
        wanted = _signature([each for each in parameters(op) if not is_written(each)])
    else:
        return None
    candidates = (each for each in overloads(name) if not written_parameters(each))
    return next((each for each in candidates if _signature(parameters(each)) == wanted), None)


def _signature(declared: list[Any]) -> list[tuple[str, Any, str]]:
    return [(str(each.type), each.kwarg_only and each.name, repr(each.default_value)) for each in declared]


def written_arguments(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [args[position] if position < len(args) else kwargs.get(name) for position, name in written_parameters(op)]


# Each of these foreach operators is, on a CPU, a loop over the tensor method of the same name.
_FOREACH = frozenset(
    """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc zero
    """.split()
)
_METHODS = {"maximum": "clamp_min", "minimum": "clamp_max"}


def is_foreach(op: Operator) -> bool:
    name = name_of(op)
    if op.namespace != "aten" or not name.startswith("_foreach_") or "out" in str(op).rpartition(".")[2]:
        return False
    return name.removeprefix("_foreach_").removesuffix("_") in _FOREACH


def unroll_foreach(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    """Run a foreach operator one tensor at a time, so that the steps for each tensor can be fused."""
    name = name_of(op).removeprefix("_foreach_")
    stem, suffix = name.removesuffix("_"), "_" * name.endswith("_")
    count = len(next(arg for arg in args if isinstance(arg, (list, tuple))))
    results = []
    for position in range(count):
        first, *rest = (arg[position] if isinstance(arg, (list, tuple)) else arg for arg in args)
        options = dict(kwargs)
        if stem in ("addcdiv", "addcmul") and len(rest) == 3:
            value = rest.pop()
            options["value"] = value[position].item() if isinstance(value, torch.Tensor) else value
        if stem == "norm":
            results.append(torch.linalg.vector_norm(first, **dict(zip(("ord", "dtype"), rest))))
        elif not isinstance(first, torch.Tensor):
            results.append(torch.pow(first, *rest))
        else:
            results.append(getattr(first, _METHODS.get(stem, stem) + suffix)(*rest, **options))
    return None if suffix else results
