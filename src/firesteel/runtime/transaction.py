"""Undoes what a failed call changed, so that its code can run again as plain Python."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch

from firesteel.runtime.artifact import Run
from firesteel.runtime.modes import Modes
from firesteel.torch_api.autograd import ends_recomputation, set_version, version, view_base

Stream: TypeAlias = torch.device | torch.Generator  # a device stands for its default generator


class Escaping(Exception):
    """Carries an error of the user's own code out of a call that is past undoing, and so must not run again."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class RandomState:
    """Where some streams of random numbers stand."""

    __slots__ = ("_states",)

    def __init__(self, streams: Iterable[Stream]) -> None:
        self._states = [(generator, generator.get_state()) for generator in map(_generator, streams)]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)

    def moved(self) -> RandomState:
        """Where those of the streams that have been drawn from stand now."""
        return RandomState(each for each, state in self._states if not torch.equal(each.get_state(), state))


def default_streams() -> list[Stream]:
    """The CPU's, and those of the GPUs once they are in use."""
    return [torch.default_generator, *torch.cuda.default_generators]


def _generator(stream: Stream) -> torch.Generator:
    if isinstance(stream, torch.Generator):
        return stream
    if stream.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(stream)
    module.init()
    return module.default_generators[module.current_device() if stream.index is None else stream.index]


def memory_span(tensor: torch.Tensor) -> torch.Tensor:
    """All memory from the tensor's first element to its last, as a flat alias that autograd does not watch."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data.as_strided((length if tensor.numel() else 0,), (1,))


class Backup:
    """A tensor's values, geometry and version."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._geometry, self._version = tensor, tensor.data, version(tensor)
        self._memory = memory_span(tensor) if tensor.layout == torch.strided else tensor.data
        self._values = self._memory.clone()

    def restore(self) -> None:
        with torch.inference_mode(self._memory.is_inference()):
            self._memory.copy_(self._values)
            self._tensor.data = self._geometry
        set_version(self._tensor, self._version)


def undoable(run: Run, written: Sequence[int], streams: Sequence[Stream]) -> Run:
    """Make a transaction of a call that writes its inputs and sets modes as it goes."""

    def transaction(*inputs: Any) -> tuple[Any, ...]:
        modes, random = Modes.current(), RandomState(streams)
        backups = [Backup(inputs[position]) for position in written]
        try:
            return tuple(run(*inputs))
        except BaseException as error:
            modes.install()
            if isinstance(error, Exception) and ends_recomputation(error):
                raise Escaping(error) from None
            for backup in backups:
                backup.restore()
            random.restore()
            raise

    return transaction


def check_writable(*tensors: torch.Tensor) -> None:
    """Fail ahead of the first write where eager would refuse one. No guard tells these tensors apart."""
    if any(tensor.is_inference() for tensor in tensors):
        raise RuntimeError("an inference tensor is written outside inference mode")


def check_history_writable(*tensors: torch.Tensor) -> None:
    """The same, for writes that autograd records."""
    for tensor in tensors:
        if tensor.requires_grad and view_base(tensor).is_leaf:
            raise RuntimeError("a leaf that requires gradients is written in place")
