"""What the compiler has done in this process, and how long each phase took."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

counts: Counter[str] = Counter()
seconds: defaultdict[str, float] = defaultdict(float)


def count(event: str, times: int = 1) -> None:
    counts[event] += times


@contextmanager
def timed(phase: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds[phase] += time.perf_counter() - start
