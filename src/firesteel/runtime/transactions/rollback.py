"""Undoes what a failed call changed, so that its code can run again as plain Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.runtime.artifact import Run
from firesteel.runtime.modes import Modes
from firesteel.runtime.transactions.random_streams import RandomState, Stream
from firesteel.runtime.transactions.undo_log import UndoLog, is_loggable
from firesteel.support.interrupts import interrupt_behind
from firesteel.support.strides import flat_view
from firesteel.torch_api.autograd import ends_recomputation, set_version, version, view_base


class Escaping(Exception):
    """Carries an error of the user's own code out of a call that cannot be rolled back, and so must not run again."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Backup:
    """A tensor's geometry and version, and its values unless an undo log has those."""

    def __init__(self, tensor: torch.Tensor, with_values: bool) -> None:
        self._tensor = tensor
        self._geometry = tensor.data
        self._version = version(tensor)
        self._memory = flat_view(tensor) if with_values and tensor.layout == torch.strided else tensor.data
        self._values = self._memory.clone() if with_values else None

    def restore(self) -> None:
        with torch.inference_mode(self._memory.is_inference()):
            if self._values is not None:
                self._memory.copy_(self._values)
            self._tensor.data = self._geometry
        set_version(self._tensor, self._version)


def with_undo_log(run: Run, written: Sequence[int], streams: Sequence[Stream]) -> Run:
    """Make a transaction of a call that writes its inputs and sets modes as it goes.

    `run` takes an `UndoLog` ahead of the inputs, and makes its writes within that.
    """
    return _transaction(run, written, streams, is_loggable)


def with_backups(run: Run, written: Sequence[int], streams: Sequence[Stream]) -> Run:
    """Do the same for code that may write by any means. All of each written input is backed up."""
    return _transaction(lambda undo_log, *inputs: run(*inputs), written, streams, lambda tensor: False)


def _transaction(
    run: Run, written: Sequence[int], streams: Sequence[Stream], is_logged: Callable[[torch.Tensor], bool]
) -> Run:
    def transaction(*inputs: Any) -> tuple[Any, ...]:
        modes = Modes.current()
        random = RandomState(streams)
        tensors = [inputs[position] for position in written]
        backups = [Backup(each, with_values=not is_logged(each)) for each in tensors]
        undo_log = UndoLog(filter(is_logged, tensors))
        try:
            return tuple(run(undo_log, *inputs))
        except BaseException as error:
            modes.install()
            if isinstance(error, Exception) and ends_recomputation(error):
                raise Escaping(error) from None
            undo_log.roll_back()
            for backup in backups:
                backup.restore()
            take_back_draws(random, error, functools.partial(run, UndoLog(())), inputs, written)
            raise

    return transaction


def take_back_draws(
    start: RandomState, error: BaseException, run: Run, inputs: Sequence[Any], written: Sequence[int]
) -> None:
    """Undo the draws of a call that failed with `error`, if plain Python is to run it again."""

    def fail_again() -> None:
        with Modes.current().installed():
            run(*(_copy_of(each) if at in written else each for at, each in enumerate(inputs)))

    if isinstance(error, Exception) and not isinstance(error, Escaping) and interrupt_behind(error) is None:
        start.take_back(fail_again)


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    return flat_view(tensor).clone().as_strided(tensor.shape, tensor.stride())


def check_writable(*tensors: torch.Tensor) -> None:
    """Fail ahead of the first write where eager would refuse one. No guard tells these tensors apart."""
    if any(tensor.is_inference() for tensor in tensors):
        raise RuntimeError("an inference tensor is written outside inference mode")


def check_history_writable(*tensors: torch.Tensor) -> None:
    """Do the same for writes that autograd records."""
    for tensor in tensors:
        if tensor.requires_grad and view_base(tensor).is_leaf:
            raise RuntimeError("a leaf that requires gradients is written in place")
