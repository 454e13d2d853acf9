"""Captures the warnings that an operator gives on fakes, so that each call of the segment can replay them."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.interpreter.values import Const, Known, Value
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.process.quiet import CapturedWarning, capturing_warnings, may_be_error, quiet
from firesteel.runtime.polyfills import stdlib
from firesteel.support import interrupts
from firesteel.torch_api.symbolic import statically_known_true

MAX_CALLERS = 4  # how many frames above an operator its `stacklevel` is followed
_SYMBOL = re.compile(r"\b[su]\d+\b")
_VARIANCES = ("var", "std", "var_mean", "std_mean")


class OperatorWarning(NamedTuple):
    text: str
    category: type[Warning]
    callers_up: int | None  # how far above the calling frame it points, or None if into torch's own Python
    module: str
    file: str
    line: int


def _relay(relays: Sequence[Any], function: Any, args: Any, kwargs: Any) -> Any:
    return relays[-1](relays[:-1], function, args, kwargs) if relays else function(*args, **kwargs)


# An operator is called through a chain of relays. Each has its own module name, which reveals a warning's `stacklevel`.
_CALLERS = {f"{__name__}.caller{up}": up for up in range(MAX_CALLERS)}
_RELAYS = [types.FunctionType(_relay.__code__, {**globals(), "__name__": name}) for name in _CALLERS]


def call_with_warnings(
    tracer: TorchTracer, function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, list[OperatorWarning]]:
    """Call an operator on fakes. Return its result, and the warnings that it would give on every call."""
    result, given = _call(tracer, function, args, kwargs)
    if given and not getattr(function, "__name__", "").endswith("_") and "out" not in kwargs:
        again = _call(tracer, function, args, kwargs)[1]
        for warning in given:
            if warning not in again:
                _give_now(tracer, warning)
        given = [warning for warning in given if warning in again]
    return result, given


def _call(
    tracer: TorchTracer, function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, list[OperatorWarning]]:
    scope = getattr(function, "__globals__", {})
    shown = scope.pop("__warningregistry__", None)  # no filter is asked about a warning that is in there
    try:
        with capturing_warnings() as captured:
            result = _relay(_RELAYS, function, args, kwargs)
    finally:
        if shown is not None:
            scope["__warningregistry__"] = shown
    if captured:  # a kernel that has warned must get a dry run the next time too
        tracer.graph.inputs.fakes.mode.dry_runs.clear()
    return result, list(map(_placed, captured))


def _placed(warning: CapturedWarning) -> OperatorWarning:
    is_inside_torch = warning.module.startswith("torch.") and warning.module in sys.modules
    is_of_the_fakes = warning.module.startswith(("torch._", "torch.fx", "firesteel.torch_api"))
    up = None if is_inside_torch and not is_of_the_fakes else _CALLERS.get(warning.module, 0)
    return OperatorWarning(warning.text, warning.category, up, warning.module, warning.file, warning.line)


def _place(tracer: TorchTracer, warning: OperatorWarning) -> tuple[Value, int, Value]:
    """Return the file, line and globals that eager would attribute a warning to."""
    frames = [frame for frame in tracer.frames if not frame.is_own]
    if warning.callers_up is None:
        return Const(warning.file), warning.line, tracer.env.field(Const(sys.modules[warning.module]), "__dict__")
    if not frames:
        raise RunInCPython
    frame = frames[max(len(frames) - 1 - warning.callers_up, 0)]
    file = tracer.attribute(Const(frame.listing.code), "co_filename")
    return file, frame.lines()[-1].number, tracer.env.field(frame.function, "__globals__")


def _give_now(tracer: TorchTracer, warning: OperatorWarning) -> None:
    """Give a once-per-process warning now, since the run on fakes has used it up."""
    file, line, scope = _place(tracer, warning)
    if isinstance(file, (Const, Known)) and isinstance(scope, (Const, Known)):
        with quiet(False), interrupts.suppress(Warning):
            stdlib.warn_at(warning.text, warning.category, file.obj, line, scope.obj)


def replay(tracer: TorchTracer, given: Sequence[OperatorWarning]) -> None:
    env = tracer.env
    for warning in given:
        could_raise = env.refer_to(may_be_error).call(env.refer_to(warning.category))
        if env.truth(env.known(may_be_error(warning.category), could_raise)) or _SYMBOL.search(warning.text):
            raise RunInCPython
        file, line, scope = _place(tracer, warning)
        operands = Const(warning.text), Const(warning.category), file, Const(line), scope
        env.write("{}({}, {}, {}, {}, {})", Const(stdlib.warn_at), *operands)
        tracer.graph.replays_warnings = True


def check_variance(name: str, args: Any, kwargs: Any, result: Any) -> None:
    """Leave a variance with too few degrees of freedom to eager, since only its real kernel warns of that."""
    if name in _VARIANCES and (tensor := args[0] if args else kwargs.get("input")) is not None:
        is_biased = any(each is False for each in (*args[1:3], kwargs.get("unbiased")))
        correction = 0 if is_biased else 1 if kwargs.get("correction") is None else kwargs["correction"]
        results = (result[0] if isinstance(result, tuple) else result).numel()
        if statically_known_true(results > 0) and statically_known_true(tensor.numel() <= correction * results):
            raise RunInCPython
