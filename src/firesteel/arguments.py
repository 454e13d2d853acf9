"""From the arguments of `compile`, which include all of torch.compile's, to one `Options`."""

from __future__ import annotations

import dataclasses
import difflib
import functools
from collections.abc import Mapping
from typing import Any

from firesteel.errors import OptionError, warn
from firesteel.options import Options
from firesteel.torch_api.compiler_marks import is_inductor_option

NAMES = tuple(field.name for field in dataclasses.fields(Options))
# torch's own back ends, and ours that does the same job.
BACKEND_FOR = {
    "inductor": None,
    "cudagraphs": None,
    "firesteel": None,
    "aot_eager": "eager",
    "aot_eager_decomp_partition": "eager",
}
SHAPE_HINTS = ("shapes_spec", "dynamic_shapes")  # one argument of torch.compile, by release

_noticed: set[str] = set()


def options_from(arguments: Mapping[str, Any], options: Mapping[str, Any] | None) -> Options:
    """`arguments` were given by name, and None stands for the default. `options` is that argument of torch's."""
    if not isinstance(options, Mapping | None):
        raise OptionError(f"options must be a dict from names to values, not {options!r}")
    arguments = dict(arguments)
    ignored = [name for name in SHAPE_HINTS if arguments.pop(name, None) is not None]
    for name in arguments:
        _check_name(name)
    ours = {name: value for name, value in arguments.items() if value is not None}
    foreign = {}
    for key, value in (options or {}).items():
        if (name := str(key).replace("-", "_")) in NAMES:
            ours[name] = value
        else:
            foreign[key] = value
    if isinstance(backend := ours.get("backend"), str):
        ours["backend"] = BACKEND_FOR.get(backend, backend)
    if callable(backend) and foreign:
        ours["backend"] = functools.partial(backend, options=foreign)
    else:
        for key in foreign:
            if not is_inductor_option(name := str(key).replace("-", "_")):
                _check_name(name)
            ignored.append(name)
    checked = Options(**ours)
    _notice(ignored)
    return checked


def _check_name(name: str) -> None:
    if name not in NAMES:
        nearest = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(name, NAMES, n=1))
        raise OptionError(f"Unknown option {name!r}.{nearest} The valid ones are {', '.join(NAMES)}.")


def _notice(ignored: list[str]) -> None:
    if new := [name for name in ignored if name not in _noticed]:
        _noticed.update(new)
        instead = " To treat weights as constants, pass freeze=True." if "freezing" in new else ""
        warn(f"firesteel ignores these options of torch's own compiler: {', '.join(new)}.{instead}")
