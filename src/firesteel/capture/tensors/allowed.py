"""Functions under `torch.compiler.allow_in_graph`, which promise to do nothing but call operators.

One is interpreted like any other where that works, so that its effects happen all the same. Where its bookkeeping
defeats the interpreter, it becomes one step, and later stages trace through it by running it on fakes.
"""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

from firesteel.capture import calls, folding
from firesteel.capture.frames import Outcome
from firesteel.capture.registry import Model, rule
from firesteel.capture.stops import Commit, GraphBreak, Restart, RunEagerly, Stop, WillRaise
from firesteel.capture.tensors.operators import record
from firesteel.capture.values import Value
from firesteel.torch_api.tracing import is_allowed_in_graph

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

WHOLE, LINE_BY_LINE = "whole", "line by line"


@rule
def allowed_function(target: Any) -> Model | None:
    is_allowed = type(target) is types.FunctionType and is_allowed_in_graph(target)
    return functools.partial(_call, target) if is_allowed else None


def _call(function: Any, tracer: Tracer, /, *args: Value, **kwargs: Value) -> Outcome:
    ways = tracer.plan.notes.setdefault("allowed functions", {})
    callee = tracer.world.known(function, tracer.world.spell(function), typed=True)
    if (way := ways.get(function)) is LINE_BY_LINE:
        return calls.inline(tracer, callee, args, kwargs)
    try:
        if way is WHOLE:
            return _record_whole(tracer, function, args, kwargs)
        return tracer.run(calls.inline(tracer, callee, args, kwargs))
    except RunEagerly:
        raise
    except Stop as stop:
        ways[function] = WHOLE if way is None and _is_bookkeeping(tracer, stop) else LINE_BY_LINE
        tracer.plan.forget_stop()
        raise Restart from None


def _is_bookkeeping(tracer: Tracer, stop: Stop) -> bool:
    """Such as a lock or a cache. A `print` is left to happen on every call, unless breaks are forbidden."""
    if isinstance(stop, GraphBreak):
        return isinstance(stop, folding.NotPlain) or tracer.plan.options.fullgraph
    return isinstance(stop, Commit) and not isinstance(stop, WillRaise)


def _record_whole(tracer: Tracer, function: Any, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    def allowed(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # No guard covers the code that it runs. A segment that refers to a local function stays off the disk.
    tracer.world.guard("{} is not None", tracer.world.spell(allowed))
    return record(tracer, allowed, args, kwargs)
