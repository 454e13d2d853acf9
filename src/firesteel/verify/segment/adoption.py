"""Makes a first call, which real Python has served, give what later calls will give."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.verify.segment.copies import Copy


def give_values(outputs: Sequence[Any], twins: Mapping[int, Any], inputs: Iterable[Any]) -> None:
    """Put the compiled values into the tensors that real Python made. Its writes to the inputs stand as they are."""
    given = {_memory_of(each) for each in inputs if _is_dense(each)}
    for at, twin in twins.items():
        if _is_dense(twin) and _memory_of(twin) not in given:
            _overwrite(twin, outputs[at])


def prefers_rehearsed(results: Sequence[object], effects: Sequence[object], written: Mapping[int, Tensor]) -> bool:
    """Whether to return the rehearsal's result, so that the first backward pass is the compiled one too.

    `results` and `effects` are the new objects that it holds, and those that the call has left elsewhere. The latter
    are real Python's, so the two must have nothing in common: no object, no memory and no history.
    """
    if not any(map(_has_history, results)) or any(map(_has_history, effects)):
        return False
    return _identities(results).isdisjoint(_identities([*effects, *written.values()]))


def install(copies: Iterable[Copy], written: Mapping[int, Tensor], inputs: Sequence[Any]) -> None:
    """Make the rehearsal's writes for real, in place of those of a real run that went another way."""
    for copy in copies:
        copy.install()
    for at, values in written.items():
        _overwrite(inputs[at], values)


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    """Autograd does not notice, and a dimension that is expanded is written once."""
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()):
        tensor.data[distinct].copy_(values.detach()[distinct])


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested and value.numel() > 0


def _memory_of(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _has_history(value: object) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _identities(objects: Iterable[Any]) -> set[object]:
    return {_memory_of(each) if _is_dense(each) else id(each) for each in objects}
