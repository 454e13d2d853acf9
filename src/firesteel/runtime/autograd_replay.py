"""Gradients that compiled code cannot give, such as those of `create_graph=True`, from a rerun in eager autograd."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.artifact import Run
from firesteel.runtime.modes import Modes
from firesteel.runtime.transaction import RandomState, Stream
from firesteel.torch_api.autograd import has_saved_tensor_hooks, version, view_base

MOST_WATCHED = 8  # calls that wait for a backward pass to check, before it is taken that none will come


class Unproven:
    """A captured graph from the disk, whose compiled backward pass has never been checked."""

    def __init__(self, run: Run) -> None:
        self._run, self._watched = run, 0

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self._run(*inputs)

    def watches_another_call(self) -> bool:
        self._watched += 1
        return self._watched <= MOST_WATCHED and not has_saved_tensor_hooks()  # a hook may change what is saved


class Replay:
    """All that is needed to run one call of a captured graph again.

    The rerun's tensors are named by their position among its *points*: the inputs as they were
    given, the inputs as they were left, the outputs, and the base of each output.
    """

    def __init__(self, captured: Run, inputs: tuple[Any, ...], written: tuple[int, ...], streams: Sequence[Stream]):
        self._captured, self._inputs, self._written, self._streams = captured, list(inputs), written, streams
        with torch.enable_grad():
            for position in written:
                self._inputs[position] = inputs[position].clone()
        self._versions = self._present_versions()
        self._modes, self._random = Modes.current(), RandomState(streams)
        self._points: list[Any] = []
        is_watched = isinstance(captured, Unproven) and captured.watches_another_call()
        self._sums = checksums(self._inputs) if is_watched else None

    def is_preferred(self) -> bool:
        """Whether to serve a plain backward pass too: the compiled one is unchecked, and a rerun gives the same."""
        if self._sums is None or self._points:
            return self._sums is not None
        return self._present_versions() == self._versions and torch.equal(self._sums, checksums(self._inputs))

    def gradients(
        self, results: Sequence[int | None], gradients: Sequence[Tensor | None], upstream: Sequence[int | None]
    ) -> list[Tensor | None]:
        """What flows from `results` to each point upstream, by the paths that pass through no other of them."""
        points = self._points = self._points or self._rerun()
        given = [(points[at], each) for at, each in zip(results, gradients) if at is not None and each is not None]
        targets = {at: points[at] for at in upstream if at is not None and points[at].requires_grad}
        if not given or not targets:
            return [None] * len(upstream)
        with ExitStack() as barriers:
            for target in targets.values():
                barriers.callback(_block(target).remove)
            found = torch.autograd.grad(
                [result for result, _ in given],
                list(targets.values()),
                [gradient.reshape(result.shape) for result, gradient in given],
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        by_point: dict[int | None, Tensor | None] = dict(zip(targets, found))
        return [by_point.pop(at, None) for at in upstream]

    def _present_versions(self) -> list[int]:
        return [version(each) for each in self._inputs if isinstance(each, Tensor)]

    def _rerun(self) -> list[Any]:
        if self._present_versions() != self._versions:
            raise RuntimeError(
                "an input of a compiled call was modified in place before a backward pass with create_graph=True, "
                "which has to run that call again"
            )
        with torch.enable_grad():
            # Through an alias, the gradient stops short of the input's own hooks and history.
            given = [each.view_as(each) if getattr(each, "requires_grad", False) else each for each in self._inputs]
            left = [each.clone() if at in self._written else each for at, each in enumerate(given)]
        random = RandomState(self._streams)
        self._random.restore()
        try:
            with self._modes.installed():
                outputs = self._captured(*left)
        finally:
            random.restore()
        return [*given, *left, *outputs, *(view_base(each) if isinstance(each, Tensor) else each for each in outputs)]


def checksums(inputs: Sequence[Any]) -> Tensor:
    """These show a write through `.data`, which leaves no version."""
    with torch.no_grad():
        sums = [complex(each.sum()) for each in inputs if isinstance(each, Tensor) and _can_sum(each)]
    return torch.view_as_real(torch.tensor(sums, dtype=torch.complex128, device="cpu")).nan_to_num()


def _can_sum(tensor: Tensor) -> bool:
    return not tensor.is_meta and (tensor.itemsize > 1 or not tensor.is_floating_point())


def _block(tensor: Tensor) -> Any:
    """Let no gradient past a tensor, once it has been noted there."""
    slot = tensor.output_nr
    return tensor.grad_fn.register_prehook(lambda gradients: (*gradients[:slot], None, *gradients[slot + 1 :]))
