"""The guards on a graph's inputs: their metadata, the relations between their sizes, and their overlap."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from firesteel.capture.tensors.recording.graph_inputs import INT64, GraphInput, GraphInputs
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.guards.helpers import are_as_frozen, are_disjoint, sample_of
from firesteel.guards.kinds import Between, Equals, Guard, MarkedAs, TensorMatch, Truth, metadata_guards
from firesteel.guards.sources import BinarySource, Source, literal, tuple_source
from firesteel.marks import marked_bounds
from firesteel.runtime.cpu.binding import have_memory
from firesteel.support.strides import last_offset
from firesteel.torch_api.symbolic import constant_of


def guard_inputs(inputs: GraphInputs) -> None:
    env = inputs.env
    for op in inputs.tensors.values():
        for guard in _tensor_guards(inputs, inputs.all[op]):
            env.guard(guard, cause=op.stack)
    floats = {symbol for symbol, op in inputs.symbols.items() if type(op.example) is torch.SymFloat}
    for symbol, op in inputs.symbols.items():
        if symbol not in floats:
            env.guard(_bounds_guard(inputs, symbol, inputs.all[op]), cause=op.stack)
    for relation in inputs.fakes.assumptions():
        ops = [op for symbol, op in inputs.symbols.items() if symbol in relation.free_symbols]
        if relation.is_Equality and floats & relation.free_symbols:
            for given in map(inputs.all.__getitem__, ops):  # floats are equal only if their bits are
                env.constant(env.known(given.real, given.source))
        elif ops:
            env.guard(Truth(inputs.source_of_expression(relation)), cause=ops[-1].stack)
    if on_gpu := [op for op in inputs.tensors.values() if inputs.all[op].real.is_cuda]:
        listed = tuple_source(inputs.all[op].source for op in on_gpu)
        env.guard(Truth(env.refer_to(have_memory).call(listed)), cause=on_gpu[0].stack)


def _tensor_guards(inputs: GraphInputs, given: GraphInput) -> Iterator[Guard]:
    real, source = given.real, given.source
    if _are_static([*given.sizes, *given.strides]):
        yield TensorMatch(source, real.dtype, real.device, tuple(given.sizes), tuple(given.strides))
    else:
        sizes, strides = _tuple(inputs, given.sizes), _tuple(inputs, given.strides)
        yield from metadata_guards(source, real.dtype, real.device, sizes, strides)
    if real.is_floating_point() or real.is_complex():
        yield Truth(source.attribute("requires_grad"), real.requires_grad)
    if given.sizes and not given.is_weight:
        # A tensor that is marked with other ranges must meet the tracer, which enforces them.
        yield MarkedAs(source, inputs.env.refer_to(marked_bounds), literal(marked_bounds(real)))


def _are_static(numbers: Sequence[object]) -> bool:
    return all(type(number) is int for number in numbers)


def _tuple(inputs: GraphInputs, numbers: Sequence[Any]) -> Source:
    return literal(tuple(numbers)) if _are_static(numbers) else tuple_source(map(inputs.source_of, numbers))


def _bounds_guard(inputs: GraphInputs, symbol: Any, given: GraphInput) -> Guard:
    least, greatest = inputs.fakes.bounds(symbol)
    if type(given.origin.obj) is int:  # unlike a size, it may not fit a register
        least = INT64[0] if least is None else least
        greatest = INT64[-1] if greatest is None else greatest
    if greatest is None:
        return Truth(BinarySource(given.source, ">=", literal(least)))
    return Between(given.source, literal(least), literal(greatest))


def guard_overlap(inputs: GraphInputs, written: list[RecordedOp], others: list[RecordedOp]) -> bool:
    """Assume that the written tensors stay apart from all the rest, or go on overlapping. Return which."""
    count = sum(inputs.all[op].real.numel() > 0 for op in written)
    tensors = [inputs.all[op] for op in written + others if inputs.all[op].real.numel()]
    if not count or len(tensors) < 2:
        return True
    reals = [given.real for given in tensors]
    apart = are_disjoint(reals, [_span(real.shape, real.stride(), real) for real in reals], count)
    lengths = _tuple(inputs, [constant_of(_span(given.sizes, given.strides, given.real)) for given in tensors])
    listed = tuple_source(given.source for given in tensors)
    call = inputs.env.refer_to(are_disjoint).call(listed, lengths, literal(count))
    inputs.env.guard(Truth(call, apart), cause=written[0].stack)
    return apart


def _span(sizes: Sequence[Any], strides: Sequence[Any], like: torch.Tensor) -> Any:
    """Count the bytes from the start of a tensor's first element to the end of its last."""
    return (1 + last_offset(sizes, strides)) * like.element_size()


def guard_frozen(inputs: GraphInputs, ops: Sequence[RecordedOp]) -> None:
    """Assume that the weights whose values were compiled in are the same tensors, and have not been written."""
    weights = [inputs.all[op] for op in ops]
    for op, given in zip(ops, weights):
        inputs.env.constant(given.origin)
        inputs.env.guard(Equals(given.source.attribute("_version"), literal(given.real._version)), cause=op.stack)
    addresses = tuple(given.real.data_ptr() for given in weights)
    samples = [sample_of(given.real) for given in weights]
    known = map(literal, (addresses, tuple(map(len, samples)), zlib.crc32(b"".join(samples))))
    listed = tuple_source(given.source for given in weights)
    inputs.env.guard(Truth(inputs.env.refer_to(are_as_frozen).call(listed, *known)), cause=ops[0].stack)
