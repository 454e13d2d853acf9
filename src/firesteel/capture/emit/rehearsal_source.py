"""Emits a segment's rehearsal: its epilogue with each write aimed at a copy, for first-call verification."""

import contextvars
import inspect
import types
from collections.abc import Iterable, Sequence
from typing import Any

from firesteel.capture.builtins.exceptions import VirtualTraceback
from firesteel.capture.builtins.operator_dispatch import Address
from firesteel.capture.bytecode.generator_protocol import Suspension, suspension_of
from firesteel.capture.bytecode.instructions import Listing
from firesteel.capture.emit.epilogue import EpilogueWriter, SideEffect
from firesteel.capture.interpreter.values import Virtual
from firesteel.report.logs import log
from firesteel.runtime.segment import Rehearsal
from firesteel.support.source import block, function

# Making a second one of these is an effect in itself, or gives something that cannot be compared.
_UNREPEATABLE = (types.GeneratorType, Suspension, contextvars.Token, Address, VirtualTraceback)


def _runs_torchs_compiler(callee: Any) -> bool:
    is_control_flow = str(callee.__module__).startswith("torch._higher_order_ops")
    return is_control_flow or callee.__code__.co_qualname.startswith("_TorchDynamoContext.")


def rehearsal_of(
    writer: EpilogueWriter,
    parameters: Sequence[str],
    graph_inputs: Sequence[str],
    result: str,
    resumed: Sequence[Listing],
) -> Rehearsal | None:
    """Return the rehearsal of a segment that ends with `result`, or None if real Python cannot check it."""
    tracer = writer.tracer
    reached = tracer.env.reached()
    if obstacle := _obstacle(writer, reached.values(), resumed):
        log("perf_hints", lambda: f"The first call is not checked against real Python, since {obstacle}.")
        return None
    statements = [line.rehearsed if isinstance(line, SideEffect) else line for line in writer.lines]
    outputs = [writer.built[output] for output in writer.outputs]
    body = [
        f"[{', '.join(writer.reads.values())}] = reads",
        *block(f"def replay({', '.join(['copy_of', *outputs])})", [*filter(None, statements), f"return {result}"]),
        f"return [{', '.join(graph_inputs)}], [{', '.join(writer.places)}], replay",
    ]
    saw_compiling = tracer.retrace.asked_compiling and tracer.retrace.compiling
    source = function("rehearsal", [*parameters, "reads"], body)
    return Rehearsal(source, reached, bool(tracer.graph.hooked), saw_compiling)


def _obstacle(writer: EpilogueWriter, reached: Iterable[object], resumed: Sequence[Listing]) -> str | None:
    callees = [callee for callee, _ in writer.tracer.models.values() if type(callee) is types.FunctionType]
    for callee in filter(_runs_torchs_compiler, callees):
        return f"`{callee.__name__}` would start torch's own compiler"
    for cls in {value.cls for value in writer.built if type(value) is Virtual}:
        if issubclass(cls, _UNREPEATABLE) or any("__del__" in vars(base) for base in cls.__mro__):
            return f"it makes a `{cls.__name__}` that outlives it"
    in_generator = any(listing.code.co_flags & inspect.CO_GENERATOR for listing in resumed)
    if in_generator or any(map(_is_paused_by_us, reached)):
        return "it goes on with a generator that compiled code started"
    return None


def _is_paused_by_us(obj: object) -> bool:
    return type(obj) is Suspension or (type(obj) is types.GeneratorType and suspension_of(obj) is not None)
