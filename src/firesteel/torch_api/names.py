"""Looks up torch's private names so that firesteel still imports on a release that lacks one."""

from __future__ import annotations

from typing import Any

import torch

# Calls and backward passes use these where no fallback could catch their absence.
_USED_LATER = (
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._autograd._unsafe_set_version_counter",
    "_C._will_engine_execute_node",
    "Tensor._make_wrapper_subclass",
    "_C._increment_version",
    "autograd.forward_ad._current_level",
    "autograd.profiler._is_profiler_enabled",
)
_missing: list[str] = []


def private(path: str) -> list[Any]:
    """Return a list of the one object at a dotted path under `torch`, or an empty list if there is none."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return [] if found is None else [found]


def required(path: str) -> Any:
    """Return the object at a dotted path under `torch`. If it is missing, disable compiling and return a dummy."""
    if found := private(path):
        return found[0]
    _missing.append(path)
    return type("Missing", (), {})


def missing() -> list[str]:
    """List the required names that this release lacks."""
    paths = [*_missing, *(path for path in _USED_LATER if not private(path))]
    return [f"torch.{path}" for path in dict.fromkeys(paths)]
