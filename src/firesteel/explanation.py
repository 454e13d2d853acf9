"""`explain`: what the compiler makes of a program, as data, as text and as a page."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from firesteel import api
from firesteel.report import events
from firesteel.report.journal import Journal
from firesteel.runtime.proxy import Compiled, parts_of
from firesteel.support import private_files

if TYPE_CHECKING:
    from firesteel.runtime.cpu.timing import KernelTime

GENEROUS_LIMIT = 64  # of recompiles, so that an explanation can tell which limit would suffice
_SUMMED = ("calls", "seconds", "flops", "bytes")


@dataclass(eq=False, repr=False)
class Explanation(Journal):
    name: str = ""
    kernels: list[KernelTime] = field(default_factory=list)
    result: Any = None  # of the last call

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        from firesteel.runtime.cpu.timing import time_kernels

        times: list[KernelTime] = []
        try:
            with events.recording(self), time_kernels() as times:
                yield
        finally:
            self._add_times(times)

    def _add_times(self, times: list[KernelTime]) -> None:
        """Merge in new timings. Steps with the same code and lines, as in a model's layers, count as one kernel."""
        merged: dict[object, KernelTime] = {}
        for kernel in (*self.kernels, *times):
            if (earlier := merged.get(key := (kernel.name, kernel.stacks))) is not None:
                sums = {name: getattr(earlier, name) + getattr(kernel, name) for name in _SUMMED}
                kernel = dataclasses.replace(kernel, **sums)
            merged[key] = kernel
        self.kernels = list(merged.values())

    def __repr__(self) -> str:
        from firesteel.report import summary

        return summary.text(self.name, self, self.kernels)

    def _repr_html_(self) -> str:
        from firesteel.report import page

        return page.framed(page.render(self.name, self, self.kernels, None))

    def html(self) -> str:
        """Render one self-contained page. Measuring the machine's limits for it takes a second or two."""
        from firesteel.report import page

        return page.render(self.name, self, self.kernels, machine_limits() if self.kernels else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        private_files.write(path, self.html().encode(errors="backslashreplace"))


def machine_limits() -> tuple[float, float]:
    """Measure float32 operations a second, and bytes read from memory a second, on torch's threads."""
    from firesteel.targets.cpu.roofline import Roofline

    limits = Roofline()
    return max(limits.gflops(15)) * 1e9, max(limits.gigabytes_per_second(8)) * 1e9


def explain(model: Callable[..., Any], **settings: Any) -> Callable[..., Explanation]:
    """Return a function that compiles and calls `model` once, as `compile(model, **settings)` would, and explains it.

    Call that again with other arguments to see recompiles: each explanation covers all calls so far.
    A compiled `model` keeps its settings. `fullgraph`, `recompile_limit` and `disable` are lifted, to show all.
    """
    api.check_callable(model, "explain")
    name = settings.pop("name", None)
    for unused in ("disable", "isolate_recompiles"):
        settings.pop(unused, None)
    if issubclass(type(model), Compiled):
        model, dispatcher, _ = parts_of(model)  # type: ignore[arg-type]
        earlier, name = dispatcher.options, name or dispatcher.name
        settings = {each.name: getattr(earlier, each.name) for each in dataclasses.fields(earlier)} | settings
    options = api.options_from(settings, settings.pop("options", None))
    limit = max(options.recompile_limit, GENEROUS_LIMIT)
    options = dataclasses.replace(options, fullgraph=False, recompile_limit=limit)
    name = str(name or api.name_of(model))
    compiled = api.isolated(model, options, name)
    explanation = Explanation(name=name)

    def call(*args: Any, **kwargs: Any) -> Explanation:
        with explanation.recording():
            explanation.result = compiled(*args, **kwargs)
        return explanation

    return call
