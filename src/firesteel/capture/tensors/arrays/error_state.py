"""NumPy's floating-point error state, as the traced program sees it."""

from __future__ import annotations

from typing import Any

import numpy

from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.interpreter.tracer import models
from firesteel.capture.interpreter.values import NONE, Const, Value, Virtual
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.kinds import Equals
from firesteel.guards.sources import literal
from firesteel.runtime.polyfills.arrays import error_state

_ERRORS = ("divide", "over", "under", "invalid")
_MODES = (None, "ignore", "warn", "raise")
_SETTINGS, _WAS_ENTERED = "<settings>", "<was entered>"


class _Entered(list[dict[str, str]]):
    """The settings of the `errstate` blocks that the trace is in, outermost first."""


def modes_now(tracer: TorchTracer) -> dict[str, str]:
    """Return what is done about each error that is not ignored."""
    modes = {name: mode for settings in tracer.scratch(_Entered) for name, mode in settings.items()}
    if len(modes) < len(_ERRORS):
        outer = error_state()
        modes = dict(zip(_ERRORS, outer, strict=True)) | modes
        tracer.env.guard(Equals(tracer.env.refer_to(error_state).call(), literal(outer)))
    return {name: mode for name, mode in modes.items() if mode != "ignore"}


@models(numpy.errstate)
def new_block(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    """The block is only followed. If it outlives the segment, CPython makes it, and so enters it too."""
    given: dict[str, Any] = {name: tracer.constant(value) for name, value in kwargs.items()}
    if args or given.keys() - {"all", *_ERRORS} or not all(mode in _MODES for mode in given.values()):
        raise RunInCPython
    settings = tuple((name, mode) for name in _ERRORS if (mode := given.get(name) or given.get("all")))
    block = Virtual(numpy.errstate, **{_SETTINGS: Const(settings)})
    tracer.made_at[block] = tracer.step
    return block


@models(numpy.errstate.__enter__)
def enter(tracer: TorchTracer, block: Value) -> Value:
    if type(block) is not Virtual or _SETTINGS not in block.fields or _WAS_ENTERED in block.fields:
        raise RunInCPython
    block.fields[_WAS_ENTERED] = Const(True)
    tracer.scratch(_Entered).append(dict(tracer.constant(block.fields[_SETTINGS])))
    return NONE


@models(numpy.errstate.__exit__)
def leave(tracer: TorchTracer, block: Value, *error: Value) -> Value:
    if type(block) is not Virtual or _WAS_ENTERED not in block.fields or not tracer.scratch(_Entered):
        raise RunInCPython
    tracer.scratch(_Entered).pop()
    return NONE
