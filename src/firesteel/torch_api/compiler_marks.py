"""Recognizes the options and marks of torch's own compiler, without the seconds that importing it takes."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from firesteel.support.interrupts import synchronous

_TORCH_COMPILE_OPTIONS = frozenset({"guard_filter_fn", "use_aoti"})


def is_inductor_option(name: str) -> bool:
    """Tell whether a name is one such as `max_autotune` or `triton.cudagraphs`, and not a misspelling."""
    return name in _TORCH_COMPILE_OPTIONS or name.partition(".")[0] in _configured_names()


@functools.cache
def _configured_names() -> frozenset[str]:
    try:
        source = Path(torch.__file__).with_name("_inductor").joinpath("config.py").read_bytes()
    except synchronous(OSError):
        return frozenset()
    return frozenset(_defined_in(ast.parse(source)))


def _defined_in(block: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef):
            yield from _defined_in(node)


def is_allowed_in_graph(function: object) -> bool:
    """Tell whether a function is marked with `allow_in_graph`. None can be until Dynamo, which keeps the set, loads."""
    marked = getattr(sys.modules.get("torch._dynamo.trace_rules"), "_allowed_callable_ids", None)
    is_users = not str(getattr(function, "__module__", "")).startswith("torch.")
    return is_users and id(function) in (getattr(marked, "function_ids", None) or ())


def dynamic_marks(tensor: torch.Tensor) -> dict[int, tuple[int | None, int | None]]:
    """Return the dimensions that torch's helpers marked as dynamic, with the least and greatest size of each."""
    if not (marks := vars(tensor)):
        return {}
    found: dict[int, tuple[int | None, int | None]] = {}
    for name in ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices"):
        found.update(dict.fromkeys(marks.get(name, ()), (None, None)))
    found.update({each.dim: (each.min, each.max) for each in marks.get("_dynamo_dynamic_range", ())})
    return {dim % tensor.dim(): limits for dim, limits in found.items() if -tensor.dim() <= dim < tensor.dim()}


def static_marks(tensor: torch.Tensor) -> set[int]:
    return {dim % max(tensor.dim(), 1) for dim in vars(tensor).get("_dynamo_static_indices", ())}
