"""Undoes what a failed call changed, so that its code can run again as plain Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from firesteel.runtime.artifact import Run
from firesteel.runtime.transactions.random_streams import RandomState, Stream
from firesteel.support.interrupts import interrupt_behind
from firesteel.support.strides import flat_view
from firesteel.support.trees import leaves
from firesteel.torch_api import operators
from firesteel.torch_api.autograd import Modes, ends_recomputation, is_ordinary, set_version, version, view_base
from firesteel.torch_api.dispatch_modes import Observer
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.tracing import storage_key


class Escaping(Exception):
    """Carries an error of the user's own code out of a call that cannot be rolled back, and so must not run again."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Backup:
    """A tensor's geometry and version, and its values unless an undo log has those."""

    def __init__(self, tensor: Tensor, with_values: bool) -> None:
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


def with_backups(run: Run, written: Sequence[int], streams: Sequence[Stream]) -> Run:
    """Make a transaction of code that may write by any means. All of each written input is backed up."""
    return with_undo_log(lambda undo_log, *inputs: run(*inputs), written, streams, can_log=False)


def with_undo_log(run: Run, written: Sequence[int], streams: Sequence[Stream], *, can_log: bool = True) -> Run:
    """Make a transaction of a call that takes an `UndoLog` ahead of its inputs, and makes its writes within that."""

    def is_logged(tensor: Tensor) -> bool:
        return can_log and _is_loggable(tensor)

    def transaction(*inputs: Any) -> tuple[Any, ...]:
        modes = Modes.current()
        random = RandomState(streams, inputs)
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


def _copy_of(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    return flat_view(tensor).clone().as_strided(tensor.shape, tensor.stride())


def check_writable(*tensors: Tensor) -> None:
    """Fail ahead of the first write where eager would refuse one. No guard tells these tensors apart."""
    if not torch.is_inference_mode_enabled() and any(tensor.is_inference() for tensor in tensors):
        raise RuntimeError("an inference tensor is written outside inference mode")


def check_history_writable(*tensors: Tensor) -> None:
    """Do the same for writes that autograd records."""
    for tensor in tensors:
        if tensor.requires_grad and view_base(tensor).is_leaf:
            raise RuntimeError("a leaf that requires gradients is written in place")


# The undo log restores the elements that ATen calls wrote, and leaves all others alone


aten = torch.ops.aten
Subscript: TypeAlias = Sequence[Tensor | None]
_STATISTICS = "running_mean", "running_var"  # which norms write, whatever their schemas say


def _is_loggable(tensor: object) -> bool:
    """Tell whether each write to a tensor is an ATen call that names its storage."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized) and is_ordinary(tensor)


class UndoLog(Observer):
    """While it is active, it logs the old values of the elements that ATen calls write in some tensors' storages."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._storages = set(map(storage_key, tensors))
        self._undo: list[Callable[[], object]] = []

    def observe(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operators.written_parameters(op) and operators.is_composite(op):  # as inference mode leaves them
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=False)
        for position, name in _written_parameters(op):
            value = args[position] if position < len(args) else kwargs.get(name)
            for tensor in leaves(value, Tensor):
                if _is_loggable(tensor) and storage_key(tensor) in self._storages:
                    self._log(aten.alias.default(tensor), op, args, kwargs)
        return op(*args, **kwargs)

    def _log(self, view: Tensor, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        select = SELECTIVE.get(operators.name_of(op).removesuffix("_") + "_") if op.namespace == "aten" else None
        if not (select and view.ndim and view.is_set_to(args[0])):  # with `out` as its first operand, it is in-place
            view = view[tuple(slice(None if stride else 1) for stride in view.stride())]
            self._undo.append(functools.partial(view.copy_, view.clone()))
            return
        options = {name: value for name, value in kwargs.items() if name != "out"}
        subscript = [None if each is None else each.clone() for each in select(view, *args[1:], **options)]
        if all(each is None or each.numel() for each in subscript):  # a bad index raises here, ahead of any write
            old = aten.index.Tensor(view, subscript)
            self._undo.append(functools.partial(aten.index_put_.default, view, subscript, old))

    def roll_back(self) -> None:
        with torch.inference_mode():
            while self._undo:
                self._undo.pop()()


@functools.cache
def _written_parameters(op: Operator) -> tuple[tuple[int, str], ...]:
    """Return the position and name of each parameter whose elements the operator may write."""
    if torch.Tag.inplace_view in op.tags:
        return ()
    named = [(position, each.name) for position, each in enumerate(operators.parameters(op))]
    return tuple(each for each in named if each in operators.written_parameters(op) or each[1] in _STATISTICS)


# Which elements a call writes


def _along_axis(tensor: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Subscript:
    return [*[None] * (dim % tensor.ndim), index]


def _scattered(tensor: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Subscript:
    index = torch.atleast_1d(index)
    grid = list(torch.meshgrid([torch.arange(size, device=index.device) for size in index.shape], indexing="ij"))
    grid[dim % len(grid)] = index
    return grid


def _outside(triangle: Callable[..., Tensor]) -> Callable[..., Subscript]:
    return lambda tensor, diagonal=0: [~triangle(tensor.new_ones(tensor.shape, dtype=torch.bool), diagonal)]


def _renormed(table: Tensor, rows: Tensor, largest: float, order: float) -> Subscript:
    return [rows[torch.linalg.vector_norm(table[rows], order, dim=-1) > largest]]


# The operators that write only some elements of their first argument. Each function takes the same arguments,
# and returns the subscript of those elements.
_SELECTORS: dict[str, Callable[..., Subscript]] = {
    "index_put_ _index_put_impl_": lambda tensor, indices, *_, **__: indices,
    "index_add_ index_copy_ index_fill_ index_reduce_": _along_axis,
    "scatter_ scatter_add_ scatter_reduce_": _scattered,
    "masked_fill_ masked_scatter_": lambda tensor, mask, *_, **__: [mask.expand(tensor.shape)],
    "put_": lambda tensor, index, *_, **__: torch.unravel_index(index % max(tensor.numel(), 1), tensor.shape),
    "tril_": _outside(torch.tril),
    "triu_": _outside(torch.triu),
    "embedding_renorm_": _renormed,
}
SELECTIVE = {name: select for names, select in _SELECTORS.items() for name in names.split()}
