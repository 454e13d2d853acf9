"""Analyses that the scheduler and all targets share: the statements of a kernel, and the buffers of a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from firesteel.loops import ir
from firesteel.loops.ir.index import Symbol, symbols_of
from firesteel.support.trees import leaves


def buffers_in(value: object) -> list[ir.Buffer]:
    return [*leaves(value, ir.Buffer), *(view.buffer for view in leaves(value, ir.View))]


def statements(body: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
    """Yield every statement, with each serial loop followed by its body."""
    for statement in body:
        yield statement
        if isinstance(statement, ir.SerialLoop):
            yield from statement.body


def flattened(body: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
    """The statements of `body`, with each serial loop replaced by its own."""
    return (statement for statement in statements(body) if not isinstance(statement, ir.SerialLoop))


def dependencies(statement: ir.Statement) -> set[ir.Value | Symbol]:
    """The values and the symbols that a statement uses."""
    return {*statement.operands, *(symbol for index in statement.indices for symbol in symbols_of(index))}


def varying_symbols(body: Sequence[ir.Statement], loop: Symbol) -> set[Symbol]:
    """The indirect indices in `body` that may change along `loop`."""
    varying: set[ir.Value | Symbol] = {loop}
    for statement in statements(body):
        if isinstance(statement, ir.Reload | ir.Scan | ir.Reduce):
            varying.add(statement.result)
        elif isinstance(statement, ir.Store | ir.Check | ir.SerialLoop):
            continue
        elif not varying.isdisjoint(dependencies(statement)):
            varying.add(statement.symbol if isinstance(statement, ir.IndirectIndex) else statement.result)
    return {each for each in varying if isinstance(each, Symbol)} - {loop}


def reads(step: ir.ProgramStep) -> list[ir.Buffer]:
    """The buffers that a step only reads. It may read those that it writes, too."""
    return _buffers(step, written=False)


def writes(step: ir.ProgramStep) -> list[ir.Buffer]:
    return _buffers(step, written=True)


def _buffers(step: ir.ProgramStep, written: bool) -> list[ir.Buffer]:
    match step:
        case ir.Launch():
            pairs = zip(step.pointers, step.kernel.pointers, strict=True)
            return [pointer.buffer for pointer, parameter in pairs if parameter.written == written]
        case ir.Contract():
            intermediate = step.consumer and step.consumer.intermediate
            fused = [each for launch in step.launches for each in _buffers(launch, written) if each is not intermediate]
            return buffers_in(step.extras if written else step.operands) + fused
        case ir.Call():
            return buffers_in(step.results if written else (step.args, step.kwargs))
    return []
