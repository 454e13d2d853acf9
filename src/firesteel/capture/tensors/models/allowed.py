"""Functions under `allow_in_graph` or `assume_constant_result`, whose authors ask that they cause no graph break.

One is interpreted like any other where that works. Where it does not, CPython runs the whole call in its turn.
"""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

from firesteel.capture.interpreter import calls
from firesteel.capture.interpreter.exits import RunInCPython, SideExit
from firesteel.capture.interpreter.registry import Model, rule
from firesteel.capture.interpreter.values import Value
from firesteel.torch_api.compiler_marks import is_allowed_in_graph

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer


@rule
def allowed_function(target: Any) -> Model | None:
    if type(target) is not types.FunctionType:
        return None
    is_marked = is_allowed_in_graph(target) or vars(target).get("_dynamo_marked_constant")
    return functools.partial(_call, target) if is_marked else None


def _call(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    callee = tracer.env.known(function, tracer.env.refer_to(function), typed=True)
    # The next attempt must not go inside again, or the segment would be guarded on all that the function reads.
    refused, floor = tracer.retrace.refused_calls, len(tracer.frames)
    if (call := (function, tracer.stack())) in refused:
        raise RunInCPython
    try:
        return tracer.run(calls.inline(tracer, callee, args, kwargs))
    except SideExit:
        del tracer.frames[floor:]
        refused.add(call)
        raise RunInCPython from None
