"""The guards on a graph's inputs: their metadata, the relations between their sizes, and their overlap."""

from __future__ import annotations

import hashlib
import operator
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.tensors.recording.recorded_ops import Step
from firesteel.guards.sources import Guard, Source, call_of, display, literal
from firesteel.guards.tensor_checks import are_as_frozen, are_disjoint, note_passed, passed_before, sample_of
from firesteel.marks import marked_bounds
from firesteel.runtime.cpu.operands import have_memory
from firesteel.torch_api.symbolic import constant_of

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.graph_inputs import Input, Inputs

INT64 = range(-(2**63), 2**63)
FEW_WEIGHTS = 3  # fewer are quicker to check one by one


def guard_inputs(inputs: Inputs) -> None:
    weights = [step for step in inputs.tensors.values() if _rarely_changes(inputs.all[step])]
    together = dict.fromkeys(weights if len(weights) >= FEW_WEIGHTS else ())
    for step in inputs.tensors.values():
        if step not in together:
            for test, *operands in _metadata(inputs, inputs.all[step]):
                _assume(inputs, test, operands, step)
            _guard_marks(inputs, step)
    floats = {symbol for symbol, step in inputs.symbols.items() if type(step.example) is torch.SymFloat}
    for symbol, step in inputs.symbols.items():
        if symbol not in floats:
            _guard_bounds(inputs, symbol, step)
    for relation in inputs.shapes.assumptions():
        steps = [step for symbol, step in inputs.symbols.items() if symbol in relation.free_symbols]
        if relation.is_Equality and floats & relation.free_symbols:
            for given in map(inputs.all.__getitem__, steps):  # floats are equal only if their bits are
                inputs.env.constant(inputs.env.known(given.real, given.source))
        elif steps:
            source = inputs.spell_expression(relation)
            _assume(inputs, source.template[1:-1], source.operands, steps[-1])
    if together:
        _guard_weights(inputs, list(together))
    if on_gpu := [step for step in inputs.tensors.values() if inputs.all[step].real.is_cuda]:
        listed = display("(", [inputs.all[step].source for step in on_gpu], ")")
        _assume(inputs, "{}", [call_of(inputs.env.spell(have_memory), [listed], {})], on_gpu[0])


def _assume(inputs: Inputs, test: str, operands: Sequence[Source], step: Step, unless: Source | None = None) -> None:
    """A guard whose cause is the line that first used an input."""
    key: Hashable = (test, *[operand.text for operand in operands])
    inputs.env.guards[key] = Guard(test, tuple(operands), step.stack, unless=unless)


def _metadata(inputs: Inputs, given: Input) -> Iterator[tuple[Any, ...]]:
    """Each test, with its operands."""
    real, source = given.real, given.source
    yield "{} is torch.strided", source.attribute("layout")
    yield "{} is {}", source.attribute("dtype"), literal(real.dtype)
    if real.is_cpu:
        yield "{}", source.attribute("is_cpu")
    else:
        yield "{} == {}", source.attribute("device"), inputs.env.spell(real.device)
    yield "{} == {}", source.attribute("shape"), _tuple(inputs, given.sizes)
    if given.sizes:
        yield "{} == {}", Source("{}.stride()", source), _tuple(inputs, given.strides)
    if real.is_floating_point() or real.is_complex():
        yield "{}" if real.requires_grad else "not {}", source.attribute("requires_grad")
        for name in ("is_conj", "is_neg") if real.is_complex() else ("is_neg",):
            yield "not {}", Source(f"{{}}.{name}()", source)


def _guard_marks(inputs: Inputs, step: Step) -> None:
    """A tensor that is marked with other ranges must meet the tracer, which enforces them."""
    given = inputs.all[step]
    if given.sizes and not given.is_weight:
        operands = (given.source, inputs.env.spell(marked_bounds), literal(marked_bounds(given.real)))
        _assume(inputs, "not {0}.__dict__ or {1}({0}) in ((), {2})", operands, step)


def _tuple(inputs: Inputs, numbers: Sequence[Any]) -> Source:
    if all(type(number) is int for number in numbers):
        return literal(tuple(numbers))
    return display("(", [inputs.spell(number) for number in numbers], ")")


def _rarely_changes(given: Input) -> bool:
    return given.is_weight and all(type(number) is int for number in (*given.sizes, *given.strides))


def _guard_weights(inputs: Inputs, weights: list[Step]) -> None:
    """The same tests, which a call skips if these very tensors have passed them and are as they were."""
    env = inputs.env
    tests = [(step, test) for step in weights for test in _metadata(inputs, inputs.all[step])]
    name = literal(hashlib.blake2b(repr([test for _, test in tests]).encode(), digest_size=12).hexdigest())
    arguments = [name, display("(", [inputs.all[step].source for step in weights], ")")]
    skip = call_of(env.spell(passed_before), arguments, {})
    for step, (test, *operands) in tests:
        _assume(inputs, test, operands, step, unless=skip)
    _assume(inputs, "{}", [call_of(env.spell(note_passed), arguments, {})], weights[-1], unless=skip)


def _guard_bounds(inputs: Inputs, symbol: Any, step: Step) -> None:
    given, (least, greatest) = inputs.all[step], inputs.shapes.bounds(symbol)
    if type(given.origin.obj) is int:  # unlike a size, it may not fit a register
        least, greatest = INT64[0] if least is None else least, INT64[-1] if greatest is None else greatest
    if greatest is None:
        _assume(inputs, "{} >= {}", (given.source, literal(least)), step)
    else:
        _assume(inputs, "{1} <= {0} <= {2}", (given.source, literal(least), literal(greatest)), step)


def guard_overlap(inputs: Inputs, written: list[Step], others: list[Step]) -> bool:
    """Assume that the written tensors stay apart from all the rest, or stay entangled. Say which."""
    count = sum(inputs.all[step].real.numel() > 0 for step in written)
    tensors = [inputs.all[step] for step in written + others if inputs.all[step].real.numel()]
    if not count or len(tensors) < 2:
        return True
    reals = [given.real for given in tensors]
    apart = are_disjoint(reals, [_span(real.shape, real.stride(), real) for real in reals], count)
    lengths = _tuple(inputs, [constant_of(_span(given.sizes, given.strides, given.real)) for given in tensors])
    listed = display("(", [given.source for given in tensors], ")")
    call = call_of(inputs.env.spell(are_disjoint), [listed, lengths, literal(count)], {})
    _assume(inputs, "{}" if apart else "not {}", [call], written[0])
    return apart


def _span(sizes: Sequence[Any], strides: Sequence[Any], like: torch.Tensor) -> Any:
    """The bytes from the start of a tensor's first element to the end of its last."""
    return (1 + sum(map(operator.mul, (size - 1 for size in sizes), strides))) * like.element_size()


def guard_frozen(inputs: Inputs, steps: Sequence[Step]) -> None:
    """Assume that the weights whose values were compiled in are the same tensors, and have not been written."""
    weights = [inputs.all[step] for step in steps]
    for step, given in zip(steps, weights):
        inputs.env.constant(given.origin)
        _assume(inputs, "{} == {}", (given.source.attribute("_version"), literal(given.real._version)), step)
    addresses, samples = tuple(given.real.data_ptr() for given in weights), [sample_of(given.real) for given in weights]
    known = map(literal, (addresses, tuple(map(len, samples)), zlib.crc32(b"".join(samples))))
    listed = display("(", [given.source for given in weights], ")")
    _assume(inputs, "{}", [call_of(inputs.env.spell(are_as_frozen), [listed, *known], {})], steps[0])
