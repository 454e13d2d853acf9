"""Recurrent layers as loops, and packed sequences as gathers.

Each function here is traced in the place of one of torch's, whose own code would be unrolled or would read its data.
It gives None for a call that it leaves to that code: another device or precision, or arguments that eager refuses.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from firesteel.runtime.ops.higher_order import loop, row_at
from firesteel.torch_api.autograd import any_autocast_enabled, in_forward_mode
from firesteel.torch_api.symbolic import statically_known_true
from firesteel.torch_api.tracing import check, pack_padded, pad_packed, transforms_active

aten = torch.ops.aten
State = Sequence[Tensor]  # the hidden state, and an LSTM's cell state
Cell = Callable[[Tensor, Tensor, State], State]  # from the projections of the input and of the hidden state


def lstm_cell(given: Tensor, recurrent: Tensor, state: State) -> State:
    entering, forgetting, candidate, leaving = (recurrent + given).chunk(4, 1)
    cell = forgetting.sigmoid() * state[1] + entering.sigmoid() * candidate.tanh()
    return leaving.sigmoid() * cell.tanh(), cell


def gru_cell(given: Tensor, recurrent: Tensor, state: State) -> State:
    (reset, update, new), (hidden_reset, hidden_update, hidden_new) = given.chunk(3, 1), recurrent.chunk(3, 1)
    candidate = (new + hidden_new * (hidden_reset + reset).sigmoid()).tanh()
    return [(state[0] - candidate) * (hidden_update + update).sigmoid() + candidate]


def tanh_cell(given: Tensor, recurrent: Tensor, state: State) -> State:
    return [(recurrent + given).tanh()]


def relu_cell(given: Tensor, recurrent: Tensor, state: State) -> State:
    return [(recurrent + given).relu()]


def time_step(cell: Cell, index: int, *operands: Any) -> tuple[Tensor, ...]:
    """The body of a layer's loop. Code motion makes one GEMM of the inputs' projections."""
    *state, inputs, live, input_weight, hidden_weight, input_bias, hidden_bias, projection = operands
    given = functional.linear(row_at(inputs, index), input_weight, input_bias)
    hidden, *rest = cell(given, functional.linear(state[0], hidden_weight, hidden_bias), state)
    new = [hidden if projection is None else functional.linear(hidden, projection), *rest]
    if live is not None:  # a sequence keeps its state once it has ended, or until it begins
        new = [each.where(row_at(live, index).unsqueeze(1), old) for each, old in zip(new, state)]
    return *new, new[0]


def _assume(condition: Any) -> None:
    if condition is not True:  # torch imports sympy even to check that
        check(condition)


# Packed sequences


class _Packing(NamedTuple):
    """How the rows of packed data lie in a grid of time steps by sequences."""

    live: Tensor  # whether the sequence has that step
    rows: Tensor  # and if so, its row

    @staticmethod
    def of(batch_sizes: Tensor, row_count: Any, batch: Any) -> _Packing:
        is_descending = (batch_sizes[:-1] >= batch_sizes[1:]).all() & (batch_sizes[-1] >= 0)
        aten._assert_async(is_descending & (batch_sizes[0] == batch) & (batch_sizes.sum() == row_count))
        lanes, sizes = torch.arange(batch, device="cpu"), batch_sizes.unsqueeze(1)
        live = lanes < sizes
        return _Packing(live, (sizes.cumsum(0) - sizes + lanes) * live)

    def padded(self, data: Tensor, padding: Any = 0) -> Tensor:
        is_padding = ~self.live.view(*self.live.shape, *[1] * (data.ndim - 1))
        gathered = data.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)
        return gathered.masked_fill(is_padding, padding).contiguous()

    def places(self, row_count: Any) -> Tensor:
        """Return each row's position in the flattened grid."""
        targets = self.rows.masked_fill(~self.live, row_count).flatten()  # all padding goes to one spare place
        places = torch.arange(targets.shape[0], device="cpu")
        return targets.new_zeros(row_count + 1).scatter(0, targets, places).narrow(0, 0, row_count)


def _is_lengths(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.ndim == 1 and tensor.dtype is torch.int64 and _has_elements(tensor)


def _has_elements(tensor: Tensor) -> bool:
    return not any(statically_known_true(size == 0) for size in tensor.shape)


def _batch_of(batch_sizes: Tensor) -> Any:
    """Return the number of sequences. Where the same graph packed them, no data need be read."""
    _assume(batch_sizes.shape[0] >= 1)
    if (batch := getattr(batch_sizes, "firesteel_batch", None)) is None:
        batch = batch_sizes[0].item()
        _assume(batch >= 1)
    return batch


def pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor] | None:
    if not (padded.is_cpu and padded.ndim >= 2 and _has_elements(padded) and _is_lengths(lengths)):
        return None
    padded = padded.transpose(0, 1) if batch_first else padded
    _assume(lengths.shape[0] == padded.shape[1])
    aten._assert_async((lengths[:-1] >= lengths[1:]).all() & (lengths[-1] > 0))
    longest: Any = lengths[0].item()
    _assume(longest >= 1)
    _assume(longest <= padded.shape[0])
    live = torch.arange(longest, device="cpu").unsqueeze(1) < lengths
    steps, lanes = live.nonzero().unbind(1)
    _assume(steps.shape[0] >= 1)
    batch_sizes: Any = live.sum(1)
    batch_sizes.firesteel_batch = padded.shape[1]
    return padded[steps, lanes].contiguous(), batch_sizes


def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, length: Any
) -> tuple[Tensor, Tensor] | None:
    if not (data.is_cpu and data.ndim >= 1 and _has_elements(data) and _is_lengths(batch_sizes)):
        return None
    batch, steps = _batch_of(batch_sizes), batch_sizes.shape[0]
    if not statically_known_true(length == steps) and length > 0:
        _assume(length >= steps)
        known = torch.arange(length, device="cpu")
        batch_sizes = batch_sizes[known.clamp(max=steps - 1)] * (known < steps)
    packing = _Packing.of(batch_sizes, data.shape[0], batch)
    padded = packing.padded(data, padding)
    return padded.transpose(0, 1) if batch_first else padded, packing.live.sum(0)


# Stacks of layers


def _layers(cell: Cell, gates: int, inputs: Tensor, *arguments: Any) -> tuple[Tensor, ...] | None:
    """Take the arguments of `torch.lstm` and its kind: with `batch_sizes` first, or else with `batch_first` last."""
    if len(arguments) != 8:
        return None
    named: Sequence[Any] = (None, *arguments) if type(arguments[2]) is bool else (*arguments, False)
    batch_sizes, first, parameters, has_biases, depth, dropout, is_training, is_bidirectional, batch_first = named
    states = [first] if isinstance(first, Tensor) else list(first)
    directions = 1 + is_bidirectional
    if not _is_plain(inputs, *states, *parameters) or inputs.ndim != (3 if batch_sizes is None else 2):
        return None
    if any(each.ndim != 3 or each.shape[0] != depth * directions for each in states):
        return None
    if (weights := _weights(parameters, has_biases, gates, states)) is None:
        return None
    if batch_sizes is None:
        inputs, live = inputs.transpose(0, 1) if batch_first else inputs, None
        _assume(inputs.shape[0] >= 1)
    elif _is_lengths(batch_sizes):
        packing = _Packing.of(batch_sizes, inputs.shape[0], _batch_of(batch_sizes))
        places, inputs, live = packing.places(inputs.shape[0]), packing.padded(inputs), packing.live
    else:
        return None
    for each in states:
        _assume(each.shape[1] == inputs.shape[1])
    body, finals = functools.partial(time_step, cell), []
    for layer in range(depth):
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            state = [each[at] for each in states]
            *last, stack = loop(body, inputs.shape[0], state, [inputs, live, *weights[at]], at > layer * directions)
            finals.append(last)
            outputs.append(stack)
        inputs = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
        is_dropped = bool(dropout) and is_training and layer < depth - 1
        if live is not None and (is_dropped or layer == depth - 1):  # eager draws a number for each packed row
            inputs = inputs.flatten(0, 1).index_select(0, places)
        if is_dropped:
            inputs = torch.dropout(inputs, dropout, True)
            inputs = inputs if live is None else packing.padded(inputs)
    return inputs.transpose(0, 1) if batch_first else inputs, *(torch.stack(each) for each in zip(*finals))


def _is_plain(first: Tensor, *others: Tensor) -> bool:
    """In 16 bits eager's own kernels round at other points, and a GPU has cuDNN."""
    if first.dtype not in (torch.float32, torch.float64) or any_autocast_enabled():
        return False
    return all(each.is_cpu and each.dtype is first.dtype and _has_elements(each) for each in (first, *others))


def _weights(parameters: Sequence[Tensor], has_biases: bool, gates: int, states: State) -> list[list[Any]] | None:
    """Group the parameters by layer and direction, as `time_step` takes them."""
    is_projected = bool(states[0].shape[2] != states[-1].shape[2])
    size = 2 + 2 * has_biases + is_projected
    if len(parameters) != size * states[0].shape[0]:
        return None
    groups = [list(parameters[at : at + size]) for at in range(0, len(parameters), size)]
    if any(each.shape[0] != gates * states[-1].shape[2] for group in groups for each in group[: size - is_projected]):
        return None
    return [
        [*each[:2], *(each[2:4] if has_biases else (None, None)), each[-1] if is_projected else None] for each in groups
    ]


_STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.lstm: functools.partial(_layers, lstm_cell, 4),
    torch.gru: functools.partial(_layers, gru_cell, 3),
    torch.rnn_tanh: functools.partial(_layers, tanh_cell, 1),
    torch.rnn_relu: functools.partial(_layers, relu_cell, 1),
    pack_padded: pack,
    pad_packed: pad,
}


def without_loops(function: Any) -> Any:
    """Return ATen's operator for a recurrent layer, which has no stand-in. Any other function stays as it is."""
    is_layer = inspect.isbuiltin(function) and function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
    return getattr(torch.ops.aten, function.__name__) if is_layer else function


def as_traced(function: Any) -> Any:
    """Return the function to call on fakes in the place of one of torch's. For most, that is the function itself."""
    if not inspect.isbuiltin(function) or (stand_in := _STAND_INS.get(function)) is None:
        return function

    def traced(*args: Any, **kwargs: Any) -> Any:
        applies = not (kwargs or transforms_active() or in_forward_mode())
        if results := applies and stand_in(*args):
            return results
        if stand_in is pack:
            raise NotImplementedError("the fake kernel for packing gives wrong sizes")
        return function(*args, **kwargs)

    return traced
