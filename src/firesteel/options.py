"""The one frozen value that carries the user's choices to every stage."""

from __future__ import annotations

import fnmatch
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.errors import OptionError

BACKENDS = ("firesteel", "eager")
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
VERIFY = ("first", "always", "passes", "never")
QUANTIZE = ("int8", "int4")
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True, slots=True)
class Options:
    fullgraph: bool = False
    dynamic: bool | None = None
    backend: str | Callable[..., Any] | None = None
    mode: str = "default"
    recompile_limit: int = 8
    freeze: bool = False
    dtype: torch.dtype | None = None
    passes: tuple[Callable[..., Any], ...] = ()
    verify: str = "first"
    rtol: float | None = None  # of verification; None suits the dtype
    atol: float | None = None
    debug_dir: str | None = None  # where reproducers go; None is `debug` in the cache's folder
    save_tensors: bool = False  # whether a reproducer holds the user's values
    quantize: str | None = None
    exclude: tuple[str, ...] = ()  # the layers that are not to be quantized: names, with `*` for any text
    background: bool = False

    def __post_init__(self) -> None:
        _check_one_of("fullgraph", self.fullgraph, (False, True))
        _check_one_of("dynamic", self.dynamic, (None, True, False))
        _check_one_of("mode", self.mode, MODES)
        if not callable(self.backend):
            _check_one_of("backend", self.backend, (None, *BACKENDS), ", or a function of (graph_module, inputs)")
        if type(self.recompile_limit) is not int or self.recompile_limit < 1:
            raise OptionError(f"recompile_limit must be a positive int, not {self.recompile_limit!r}")
        _check_one_of("background", self.background, (False, True))
        _check_one_of("freeze", self.freeze, (False, True))
        _check_one_of("dtype", self.dtype, (None, *DTYPES))
        _check_one_of("verify", self.verify, VERIFY)
        _check_one_of("save_tensors", self.save_tensors, (False, True))
        check_tolerances(self.rtol, self.atol)
        if not isinstance(self.passes, (list, tuple)) or not all(map(callable, self.passes)):
            raise OptionError(f"passes must be a list of functions from GraphModule to GraphModule: {self.passes!r}")
        if not isinstance(self.debug_dir, (str, os.PathLike, type(None))):
            raise OptionError(f"debug_dir must be a path, not {self.debug_dir!r}")
        _check_one_of("quantize", self.quantize, (None, *QUANTIZE))
        exclude = [self.exclude] if isinstance(self.exclude, str) else self.exclude
        if not isinstance(exclude, (list, tuple, set, frozenset)) or not all(type(each) is str for each in exclude):
            raise OptionError(f"exclude must be a list of the names of layers, not {self.exclude!r}")
        if exclude and not self.quantize:
            raise OptionError("exclude names the layers that quantize= is to leave alone, so it needs that option")
        if self.quantize and self.backend is not None and self.backend != "firesteel":
            raise OptionError(f"quantize needs firesteel's own back end, not {self.backend!r}")
        object.__setattr__(self, "exclude", tuple(sorted(exclude)))
        object.__setattr__(self, "freeze", self.freeze or self.quantize is not None)
        object.__setattr__(self, "passes", tuple(self.passes))
        object.__setattr__(self, "debug_dir", self.debug_dir and os.fspath(self.debug_dir))
        if callable(self.backend) and (self.freeze or self.dtype or self.passes):
            raise OptionError(f"freeze, dtype and passes need firesteel's own back end, not {self.backend!r}")

    @property
    def checks_capture(self) -> bool:
        """Whether first calls are compared with real Python. A back end of the user's may differ on purpose."""
        return self.verify != "never" and not callable(self.backend)

    @property
    def trades_exactness(self) -> bool:
        """Whether the user allows algorithms that differ from eager's in more than rounding."""
        return self.freeze or self.dtype is not None or self.mode.startswith("max-autotune")

    def excludes(self, parameter: str) -> bool:
        return any(is_named_by(pattern, parameter) for pattern in self.exclude)


# A pickle holds the fields in order, and may end early. `dataclass` would replace this method in the class's body.
Options.__setstate__ = lambda self, values: self.__init__(*values)  # type: ignore[attr-defined]


def is_named_by(pattern: str, parameter: str) -> bool:
    """Tell whether a pattern of `exclude` names a parameter, or a module that holds it."""
    return fnmatch.fnmatchcase(parameter, pattern) or fnmatch.fnmatchcase(parameter, f"{pattern}.*")


def check_tolerances(rtol: object, atol: object) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, (int, float)) and 0 <= value < math.inf):
            raise OptionError(f"{name} must be a finite number that is not negative, not {value!r}")


def _check_one_of(name: str, value: object, valid: tuple[object, ...], or_else: str = "") -> None:
    if value not in valid:
        raise OptionError(f"Unknown {name} {value!r}. The valid ones are {', '.join(map(repr, valid))}{or_else}.")
