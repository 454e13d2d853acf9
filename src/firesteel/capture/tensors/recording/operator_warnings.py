"""An operator's own warnings. They are overheard while it runs on fakes, and each call of the segment gives them."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.interpreter.values import Const, Known, Value
from firesteel.process.quiet import CapturedWarning, capturing_warnings, may_be_error, quiet
from firesteel.runtime.polyfills import stdlib
from firesteel.support import interrupts
from firesteel.torch_api.symbolic import statically_known_true

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

MOST_CALLERS = 4  # the frames above an operator that its `stacklevel` is followed to
_SYMBOL = re.compile(r"\b[su]\d+\b")
_VARIANCES = ("var", "std", "var_mean", "std_mean")


class Given(NamedTuple):
    text: str
    category: type[Warning]
    callers_up: int | None  # how far above the calling frame it points, or None if into torch's own Python
    module: str
    file: str
    line: int


def _relay(relays: Sequence[Any], function: Any, args: Any, kwargs: Any) -> Any:
    return relays[-1](relays[:-1], function, args, kwargs) if relays else function(*args, **kwargs)


# Each has a module name of its own, by which a warning tells which one it points at.
_CALLERS = {f"{__name__}.caller{up}": up for up in range(MOST_CALLERS)}
_RELAYS = [types.FunctionType(_relay.__code__, {**globals(), "__name__": name}) for name in _CALLERS]


def overhear(tracer: TorchTracer, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[Given]]:
    """Call an operator on fakes. Gives its result, and the warnings that it would give on every call."""
    result, given = _call(tracer, function, args, kwargs)
    if given and not getattr(function, "__name__", "").endswith("_") and "out" not in kwargs:
        again = _call(tracer, function, args, kwargs)[1]
        for warning in given:
            if warning not in again:
                _give_now(tracer, warning)
        given = [warning for warning in given if warning in again]
    return result, given


def _call(tracer: TorchTracer, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[Given]]:
    scope = getattr(function, "__globals__", {})
    shown = scope.pop("__warningregistry__", None)  # no filter is asked about a warning that is in there
    try:
        with capturing_warnings() as heard:
            result = _relay(_RELAYS, function, args, kwargs)
    finally:
        if shown is not None:
            scope["__warningregistry__"] = shown
    if heard:  # a kernel that has warned must be tried the next time too
        tracer.graph.inputs.shapes.mode.dry_runs.clear()
    return result, list(map(_placed, heard))


def _placed(warning: CapturedWarning) -> Given:
    is_inside_torch = warning.module.startswith("torch.") and warning.module in sys.modules
    is_of_the_fakes = warning.module.startswith(("torch._", "torch.fx", "firesteel.torch_api"))
    up = None if is_inside_torch and not is_of_the_fakes else _CALLERS.get(warning.module, 0)
    return Given(warning.text, warning.category, up, warning.module, warning.file, warning.line)


def _place(tracer: TorchTracer, warning: Given) -> tuple[Value, int, Value]:
    """The file, the line and the globals."""
    frames = [frame for frame in tracer.frames if not frame.is_own]
    if warning.callers_up is None:
        return Const(warning.file), warning.line, tracer.env.field(Const(sys.modules[warning.module]), "__dict__")
    if not frames:
        raise RunInCPython
    frame = frames[max(len(frames) - 1 - warning.callers_up, 0)]
    file = tracer.attribute(Const(frame.listing.code), "co_filename")
    return file, frame.lines()[-1].number, tracer.env.field(frame.function, "__globals__")


def _give_now(tracer: TorchTracer, warning: Given) -> None:
    """torch gives some warnings once in a process, and the run on fakes has used that up."""
    file, line, scope = _place(tracer, warning)
    if isinstance(file, (Const, Known)) and isinstance(scope, (Const, Known)):
        with quiet(False), interrupts.suppress(Warning):
            stdlib.warn_at(warning.text, warning.category, file.obj, line, scope.obj)


def replay(tracer: TorchTracer, given: Sequence[Given]) -> None:
    env = tracer.env
    for warning in given:
        could_raise = env.refer_to(may_be_error).call(env.refer_to(warning.category))
        if env.truth(env.known(may_be_error(warning.category), could_raise)) or _SYMBOL.search(warning.text):
            raise RunInCPython
        file, line, scope = _place(tracer, warning)
        operands = Const(warning.text), Const(warning.category), file, Const(line), scope
        env.write("{}({}, {}, {}, {}, {})", Const(stdlib.warn_at), *operands)
        tracer.graph.replays_warnings = True


def check_unheard(name: str, args: Any, kwargs: Any, result: Any) -> None:
    """Only the real kernel of a variance warns of too few degrees of freedom, and fakes do not always try that."""
    if name in _VARIANCES and (tensor := args[0] if args else kwargs.get("input")) is not None:
        is_biased = any(each is False for each in (*args[1:3], kwargs.get("unbiased")))
        correction = 0 if is_biased else 1 if kwargs.get("correction") is None else kwargs["correction"]
        results = (result[0] if isinstance(result, tuple) else result).numel()
        if statically_known_true(results > 0) and statically_known_true(tensor.numel() <= correction * results):
            raise RunInCPython
