"""Traverses nested operator arguments and results: tuples, lists, dicts and slices."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch

Leaf = TypeVar("Leaf")


@overload
def leaves(tree: object, kind: None = None) -> Iterator[Any]: ...
@overload
def leaves(tree: object, kind: type[Leaf]) -> Iterator[Leaf]: ...
def leaves(tree: object, kind: type[Any] | None = None) -> Iterator[Any]:
    """Yield the instances of `kind` in order, or every leaf if no kind is given."""
    if kind is not None and isinstance(tree, kind):
        yield tree
    elif isinstance(tree, (tuple, list)):
        for item in tree:
            yield from leaves(item, kind)
    elif isinstance(tree, dict):
        yield from leaves(list(tree.values()), kind)
    elif isinstance(tree, slice):
        yield from leaves((tree.start, tree.stop, tree.step), kind)
    elif kind is None:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: type | tuple[type, ...] | None = None) -> Any:
    """Copy a tree, applying `function` to the instances of `kind`, or to every leaf if no kind is given.

    Plain ints inside a sequence are skipped, since sizes make up most of all leaves. With no `kind`, a `torch.Size`
    becomes a list, because it could not hold what its symbolic sizes are mapped to.
    """
    if kind is not None and isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, (tuple, list)):
        items = [item if type(item) is int else map_leaves(function, item, kind) for item in tree]
        if isinstance(tree, list) or (kind is None and type(tree) is torch.Size):
            return items
        return getattr(tree, "_make", type(tree))(items)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item, kind) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves(function, [tree.start, tree.stop, tree.step], kind))
    return function(tree) if kind is None else tree
