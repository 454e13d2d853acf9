"""The one frozen value that carries the user's choices to every stage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firesteel.errors import OptionError

BACKENDS = ("firesteel", "eager")
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True, slots=True)
class Options:
    fullgraph: bool = False
    dynamic: bool | None = None
    backend: str | Callable[..., Any] | None = None
    mode: str = "default"
    recompile_limit: int = 8

    def __post_init__(self) -> None:
        _check_one_of("fullgraph", self.fullgraph, (False, True))
        _check_one_of("dynamic", self.dynamic, (None, True, False))
        _check_one_of("mode", self.mode, MODES)
        if not callable(self.backend):
            _check_one_of("backend", self.backend, (None, *BACKENDS), ", or a function of (graph_module, inputs)")
        if type(self.recompile_limit) is not int or self.recompile_limit < 1:
            raise OptionError(f"recompile_limit must be a positive int, not {self.recompile_limit!r}")


def _check_one_of(name: str, value: object, valid: tuple[object, ...], or_else: str = "") -> None:
    if value not in valid:
        raise OptionError(f"Unknown {name} {value!r}. The valid ones are {', '.join(map(repr, valid))}{or_else}.")
