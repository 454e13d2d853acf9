"""Runs generated Python."""

from __future__ import annotations

from typing import Any


def execute(source: str, kind: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Run `source` as a module whose globals are `namespace`, and give those back."""
    exec(compile(source, f"<firesteel {kind}>", "exec", dont_inherit=True), namespace)
    return namespace
