"""Operations that see a tensor's place in its storage, which no guard fixes and no fake knows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.tensors.recording.recorded_ops import Step, substitute
from firesteel.guards.kinds import Truth
from firesteel.support.interrupts import synchronous
from firesteel.support.strides import last_offset

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.graph_inputs import Input
    from firesteel.capture.tensors.recording.tensor_tracer import Recorder


def aliased_input(graph: Recorder, step: Step) -> Input | None:
    """The input whose memory a tensor is a view of."""
    inputs = graph.inputs
    root = inputs.cache.aliases(step.example).root
    return next((inputs.all[each] for each in inputs.tensors.values() if each.example is root), None)


def check_as_strided(graph: Recorder, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Compiled code sees an input's own elements, counted from its first. Any other use needs the real storage."""
    if not args or type(args[0]) is not Step or (given := aliased_input(graph, args[0])) is None:
        return
    names = ("self", *(["src"] if name == "as_strided_scatter" else []), "size", "stride", "storage_offset")
    call = substitute(dict(zip(names, args)) | kwargs, lambda step: step.example)
    try:
        offset = call["self"].storage_offset() if call.get("storage_offset") is None else call["storage_offset"]
        reach = offset + last_offset(call["size"], call["stride"])
    except synchronous(KeyError, TypeError):
        return  # the call itself will say what is wrong
    if reach > last_offset(given.sizes, given.strides):
        raise RunInCPython
    if not (given.real.is_contiguous() or given.real.permute(given.real.dim_order()).is_contiguous()):
        graph.needs_eager = True
    elif call.get("storage_offset") is not None or name == "as_strided_scatter":
        at_start = given.real.storage_offset() == 0
        graph.tracer.env.guard(Truth(given.source.method("storage_offset"), not at_start))
        graph.needs_eager |= not at_start
