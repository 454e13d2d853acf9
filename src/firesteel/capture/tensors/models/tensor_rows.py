"""Models of `unbind`, `split`, `stack` and `cat` that leave the number of rows symbolic, for rolled loops."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from firesteel.capture.interpreter.stretches import ONE, ZERO, OpenItems, Rows, Stretch, new_sequence
from firesteel.capture.interpreter.tracer import Outcome, models_each
from firesteel.capture.interpreter.values import Const, Symbolic, Value, new_tuple
from firesteel.capture.tensors.models.torch_ops import operator_model
from firesteel.capture.tensors.recording.op_arguments import fake_of, is_tensor
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

_PLAIN = (Tensor, torch.nn.Parameter)
MOST_UNBOUND = 32  # rows of a static dimension that are made at once, since a loop over so few is seldom rolled
MOST_SELECTED = 12  # rows that are taken one by one, as the turns around a rolled loop do
CHANNELS_LAST_RANK = 4  # from here on, the strides of a concatenation follow those of its operands


class TensorRows(Rows):
    """The rows of `stacks` along their first dimension. With `in_tuples`, an item has one row of each."""

    def __init__(self, tracer: TorchTracer, stacks: Sequence[Value], length: Value, *, in_tuples: bool = False) -> None:
        super().__init__()
        self.tracer, self.stacks, self.length, self.in_tuples = tracer, stacks, length, in_tuples
        self.are_contiguous = True  # the items that the rows stand for
        self.taken: dict[object, Value] = {}

    def row(self, position: Value) -> Value:
        graph = self.tracer.graph
        key = graph.scope, position.obj if type(position) is Const else position
        if key not in self.taken:
            requires_grad = any(fake_of(self.tracer, each).requires_grad for each in self.stacks)
            if graph.overrides.has_mode or (requires_grad and not graph.modes.grad_enabled):
                self.give_up()
            rows = [self.take(stack, position) for stack in self.stacks]
            self.tracer.env.stand_ins.update(dict.fromkeys(rows, self.give_up))
            self.taken[key] = new_tuple(rows) if self.in_tuples else rows[0]
        return self.taken[key]

    def take(self, stack: Value, position: Value) -> Value:
        return self.tracer.apply(Tensor.select, stack, ZERO, position)


class UnboundRows(TensorRows):
    """The result of `unbind` or of a split into rows, which are selected as the program asks for them."""

    def __init__(self, tracer: TorchTracer, tensor: Value, dim: int, length: Value, *, keeps_dim: bool) -> None:
        super().__init__(tracer, [tracer.apply(Tensor.movedim, tensor, Const(dim), ZERO)], length)
        self.kept_dim = Const(dim) if keeps_dim else None
        self.site, self.fake = tracer.stack(), fake_of(tracer, tensor)
        self.are_contiguous = False
        self._writes = tracer.graph.inputs.cache.aliases(self.fake).writes
        tracer.scratch(Unbinds).append(self)
        tracer.graph.preconditions.append(self._check)

    def take(self, stack: Value, position: Value) -> Value:
        if self.kept_dim is None:
            return super().take(stack, position)
        row = self.tracer.apply(Tensor.narrow, stack, ZERO, position, ONE)
        return self.tracer.apply(Tensor.movedim, row, ZERO, self.kept_dim)

    def give_up(self) -> NoReturn:
        self.tracer.retrace.whole_unbinds.add(self.site)
        self.tracer.retrace.restart()

    def _check(self, outputs: Sequence[Symbolic]) -> None:
        if len(self.taken) > MOST_SELECTED:  # an unrolled loop took them, and each one's gradient would be full size
            self.give_up()
        # Autograd refuses writes to what `unbind` gave, and allows them after `select`.
        if self.fake.requires_grad and self.tracer.graph.inputs.cache.aliases(self.fake).writes != self._writes:
            self.give_up()


class Unbinds(list[UnboundRows]):
    """Those of one trace."""


def _as_any_operator(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    model = operator_model(function)
    assert model is not None
    return model(tracer, *args, **kwargs)


def _dimension(tracer: TorchTracer, rank: int, args: Sequence[Value], kwargs: dict[str, Value]) -> int | None:
    """Return the `dim` that is the only other argument, or None if the call is any less plain."""
    given = [*args, *kwargs.values()] or [ZERO]
    if len(given) > 1 or not kwargs.keys() <= {"dim", "axis"} or tracer.env.type_of(given[0]) is not int:
        return None
    dim: int = tracer.constant(given[0])
    return dim % rank if -rank <= dim < rank else None


def _lazily(tracer: TorchTracer, tensor: Value, dim: int | None, *, keeps_dim: bool) -> Value | None:
    """Return a tuple of a tensor's rows that makes them on demand, if a loop over it would be worth rolling."""
    fake, graph = fake_of(tracer, tensor), tracer.graph
    if dim is None or tracer.stack() in tracer.retrace.whole_unbinds or not tracer.can_roll():
        return None
    if fake.requires_grad and not graph.modes.grad_enabled:
        return None
    length = tracer.apply(Tensor.size, tensor, Const(dim))
    if (graph.is_backed(length) and fake.size(dim) > 0) if type(length) is Symbolic else fake.size(dim) > MOST_UNBOUND:
        rows = UnboundRows(tracer, tensor, dim, length, keeps_dim=keeps_dim)
        return new_sequence(tracer, tuple, [Stretch(rows, ZERO, length)])
    return None


def _rank(tracer: TorchTracer, args: Sequence[Value]) -> int:
    """Return that of the first argument, or 0 if it is not a plain tensor."""
    return fake_of(tracer, args[0]).dim() if args and tracer.env.type_of(args[0]) in _PLAIN else 0


@models_each(Tensor.unbind, torch.unbind)
def unbind(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    rank = _rank(tracer, args)
    rows = _lazily(tracer, args[0], _dimension(tracer, rank, args[1:], kwargs), keeps_dim=False) if rank else None
    return rows or _as_any_operator(function, tracer, *args, **kwargs)


@models_each(Tensor.split, torch.split, Tensor.chunk, torch.chunk)
def split(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    """Model `x.split(1)` and `x.chunk(len(x))`."""
    rank = _rank(tracer, args) if len(args) > 1 and type(args[1]) in (Const, Symbolic) else 0
    if rank and (dim := _dimension(tracer, rank, args[2:], kwargs)) is not None:
        wanted = ONE if function.__name__ == "split" else tracer.apply(Tensor.size, args[0], Const(dim))
        number = args[1]
        is_by_rows = number is wanted or (type(number) is type(wanted) is Const and repr(number) == repr(wanted))
        if is_by_rows and (rows := _lazily(tracer, args[0], dim, keeps_dim=True)):
            return rows
    return _as_any_operator(function, tracer, *args, **kwargs)


def stack_of(tracer: TorchTracer, stretch: Stretch) -> Value:
    """Return the tensor whose rows are the items of a stretch."""
    rows = stretch.rows
    if not isinstance(rows, TensorRows) or rows.in_tuples or (isinstance(rows, UnboundRows) and rows.kept_dim):
        rows.give_up()
    lowest = stretch.first
    if stretch.step < 0:
        lowest = tracer.apply(operator.sub, tracer.apply(operator.add, lowest, ONE), stretch.length)
    stack = rows.stacks[0]
    if stretch.length is not rows.length:
        stack = tracer.apply(Tensor.narrow, stack, ZERO, lowest, stretch.length)
    return stack if stretch.step > 0 else tracer.apply(Tensor.flip, stack, ZERO)


@models_each(torch.stack, torch.cat, torch.concat, torch.concatenate)
def join(function: Callable[..., Tensor], tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    if not args or not isinstance(items := args[0].content, OpenItems):
        return _as_any_operator(function, tracer, *args, **kwargs)
    adds_axis = function is torch.stack
    pieces, ranks = [], set()
    for part in items.parts:
        if isinstance(part, Value) and not is_tensor(tracer, part):
            items.all()
        stack = tracer.apply(Tensor.unsqueeze, part, ZERO) if isinstance(part, Value) else stack_of(tracer, part)
        rank = fake_of(tracer, stack).dim() - (not adds_axis)
        is_contiguous = isinstance(part, Value) or getattr(part.rows, "are_contiguous", False)
        dim = _dimension(tracer, rank, args[1:], kwargs)
        ranks.add(rank)  # `cat` skips an empty vector among tensors of any rank
        if dim is None or len(ranks) > 1 or (rank >= CHANNELS_LAST_RANK and not is_contiguous):
            items.all()
        piece = tracer.apply(Tensor.movedim, stack, ZERO, Const(dim)) if dim else stack
        pieces.append(piece if adds_axis else tracer.apply(Tensor.flatten, piece, Const(dim), Const(dim + 1)))
    joined = tracer.apply(torch.cat, new_tuple(pieces), Const(dim)) if len(pieces) > 1 else pieces[0]
    return tracer.call(Const(Tensor.clone), [joined], {"memory_format": Const(torch.contiguous_format)})
