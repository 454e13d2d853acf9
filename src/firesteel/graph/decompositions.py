"""Definitions of operators in terms of simpler ones."""

from __future__ import annotations

from typing import Any


def decomposition_of(op: Any) -> Any:
    return None
