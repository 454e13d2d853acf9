"""Runs each row of a benchmark in a process of its own. All rows compile at once, and are then timed one at a time."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

Prepare = Callable[[str], Callable[[], Any]]  # compiles a row, and gives the function that times it


def run_rows(prepare: Prepare, names: Sequence[str]) -> dict[str, Any]:
    """Give the result of each row that has one."""
    context, results = multiprocessing.get_context("spawn"), {}
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        all_prepared, alone = manager.Barrier(len(names)), manager.Lock()
        for name, future in [(name, pool.submit(_run, prepare, name, all_prepared, alone)) for name in names]:
            if error := future.exception():
                print(f"{name} FAILED: {error!r}")
            else:
                results[name] = future.result()
    return results


def _run(prepare: Prepare, name: str, all_prepared: Any, alone: Any) -> Any:
    try:
        measure = prepare(name)
    finally:
        all_prepared.wait()
    with alone:
        return measure()
