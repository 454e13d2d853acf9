"""Tells the options of torch's own back end from misspelt ones, without the seconds that importing it takes."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from pathlib import Path

import torch

from firesteel.support.interrupts import synchronous

TAKEN_BY_TORCH_COMPILE = frozenset({"guard_filter_fn", "use_aoti"})


def is_inductor_option(name: str) -> bool:
    """`max_autotune`, or one of a group such as `triton.cudagraphs`."""
    return name in TAKEN_BY_TORCH_COMPILE or name.partition(".")[0] in _configured_names()


@functools.cache
def _configured_names() -> frozenset[str]:
    try:
        return frozenset(
            _defined_in(ast.parse(Path(torch.__file__).with_name("_inductor").joinpath("config.py").read_bytes()))
        )
    except synchronous(OSError):
        return frozenset()


def _defined_in(block: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef):
            yield from _defined_in(node)
