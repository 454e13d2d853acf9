"""Traverses nested operator arguments and results: tuples, lists, dicts and slices."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch

Leaf = TypeVar("Leaf")
_BRANCHES = (tuple, list, dict, slice)


@overload
def leaves(tree: object, kind: None = None) -> Iterator[Any]: ...
@overload
def leaves(tree: object, kind: type[Leaf]) -> Iterator[Leaf]: ...
def leaves(tree: object, kind: type[Any] | None = None) -> Iterator[Any]:
    """Yield the instances of `kind` in order, or every leaf if no kind is given."""
    pending = [tree]  # a stack, since a generator for each leaf would cost several times as much
    while pending:
        item = pending.pop()
        if isinstance(item, kind) if kind else not isinstance(item, _BRANCHES):
            yield item
        elif isinstance(item, (tuple, list)):
            pending += reversed(item)
        elif isinstance(item, dict):
            pending += reversed(item.values())
        elif isinstance(item, slice):
            pending += item.step, item.stop, item.start


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: type | tuple[type, ...] | None = None) -> Any:
    """Copy a tree, applying `function` to the instances of `kind`, or to every leaf if no kind is given.

    Plain ints inside a sequence are skipped, since sizes make up most of all leaves. With no `kind`, a `torch.Size`
    becomes a list, because it could not hold what its symbolic sizes are mapped to.
    """
    if isinstance(tree, kind) if kind else not isinstance(tree, _BRANCHES):
        return function(tree)
    if isinstance(tree, (tuple, list)):
        items = [item if type(item) is int else map_leaves(function, item, kind) for item in tree]
        if type(tree) is tuple:
            return tuple(items)
        if isinstance(tree, list) or (kind is None and type(tree) is torch.Size):
            return items
        return getattr(tree, "_make", type(tree))(items)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item, kind) for key, item in tree.items()} if tree else {}
    if isinstance(tree, slice):
        return slice(*map_leaves(function, [tree.start, tree.stop, tree.step], kind))
    return tree
