"""Runs generated Python."""

from __future__ import annotations

import functools
from typing import Any


def execute(source: str, kind: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Run `source` as a module whose globals are `namespace`, and return those."""
    exec(compile(source, f"<firesteel {kind}>", "exec", dont_inherit=True), namespace)
    return namespace


class LazyRun:
    """The `run` of source that few programs need, which is compiled when it is first called."""

    def __init__(self, source: str, namespace: dict[str, Any]) -> None:
        self._source, self._namespace = source, dict(namespace)

    @functools.cached_property
    def _run(self) -> Any:
        return execute(self._source, "graph", self._namespace)["run"]

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)
