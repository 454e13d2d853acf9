"""Analyses that the scheduler and all targets share: a kernel's statements, a step's buffers, and live ranges."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from firesteel.loops import ir
from firesteel.loops.ir.index import Expr, Symbol, symbols_of
from firesteel.support.trees import leaves

LiveRange = tuple[int, int]  # the first and the last step that need a buffer, as `walk` counts them


def buffers_in(value: object) -> list[ir.Buffer]:
    return [*leaves(value, ir.Buffer), *(view.buffer for view in leaves(value, ir.View))]


def buffer_of(tensor: ir.Buffer | ir.View) -> ir.Buffer:
    return tensor.buffer if isinstance(tensor, ir.View) else tensor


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
        if isinstance(statement, ir.Reload | ir.Scan | ir.Hadamard | ir.Reduce | ir.Carry):
            varying.add(statement.result)
        elif isinstance(statement, ir.Store | ir.Check | ir.SerialLoop | ir.Yield):
            continue
        elif not varying.isdisjoint(dependencies(statement)):
            varying.add(statement.symbol if isinstance(statement, ir.IndirectIndex) else statement.result)
    return {each for each in varying if isinstance(each, Symbol)} - {loop}


def blocks(step: ir.ProgramStep) -> tuple[Sequence[ir.ProgramStep], ...]:
    """The lists of steps inside a region. Other steps have none."""
    match step:
        case ir.Loop():
            return (step.body,)
        case ir.WhileLoop():
            return step.test, step.body
        case ir.Branch():
            return step.if_true, step.if_false
    return ()


def walk(steps: Iterable[ir.ProgramStep]) -> Iterator[ir.ProgramStep]:
    """Yield every step, with each region followed by its blocks."""
    for step in steps:
        yield step
        for block in blocks(step):
            yield from walk(block)


def launches_of(step: ir.ProgramStep) -> list[ir.Launch]:
    return step.launches if isinstance(step, ir.Contract) else [step] if isinstance(step, ir.Launch) else []


def may_fail(step: ir.ProgramStep) -> bool:
    """Whether a step can set the error flag."""
    if isinstance(step, ir.Launch):
        return ir.Check in map(type, statements(step.kernel.body))
    return any(may_fail(each) for block in blocks(step) for each in block)  # a contraction never does


def calls_in(steps: Iterable[ir.ProgramStep]) -> list[ir.Call]:
    return [step for step in walk(steps) if isinstance(step, ir.Call)]


def scalars_defined_by(call: ir.Call) -> list[str]:
    return [*(each.name for each in leaves(call.results, ir.Scalar)), *(name for name, _, _ in call.measures)]


def scalars_used_by(step: ir.Launch | ir.Contract | ir.Call) -> set[str]:
    """The names of the scalars that a step's arguments depend on."""
    launches = launches_of(step)
    arguments = (step.args, step.kwargs) if isinstance(step, ir.Call) else ()
    views = leaves((step.operands, step.extras) if isinstance(step, ir.Contract) else arguments, ir.View)
    indices = [pointer.offset for launch in launches for pointer in launch.pointers]
    indices += [index for view in views for index in (*view.sizes, *view.strides, view.offset)]
    indices += [size for buffer in reads(step) + writes(step) for size in buffer.sizes]
    names = {symbol.name for index in (*indices, *leaves(arguments, Expr)) for symbol in symbols_of(index)}
    return names.union(*(launch.scalars for launch in launches), (each.name for each in leaves(arguments, ir.Scalar)))


def live_ranges(steps: Sequence[ir.ProgramStep]) -> dict[str, tuple[ir.Buffer, LiveRange]]:
    """Find when each buffer of the arena is live. One that enters or leaves a block is live in all of its region.

    An undo log is live to the end.
    """
    buffers: dict[str, ir.Buffer] = {}
    ranges: dict[str, LiveRange] = {}
    undo_logs: list[ir.Buffer] = []
    spans: list[tuple[LiveRange, list[LiveRange]]] = []  # of each region and of its blocks, the innermost first

    def visit(block: Sequence[ir.ProgramStep], number: int) -> int:
        for step in block:
            start, number = number, number + 1
            if inner := blocks(step):
                ends = [number, *[number := visit(each, number) for each in inner]]
                spans.append(((start, number - 1), [(first, stop - 1) for first, stop in zip(ends, ends[1:])]))
                continue
            logs = reads(step.undo) if isinstance(step, ir.Launch) and step.undo else []
            undo_logs.extend(logs)
            for buffer in reads(step) + writes(step) + logs:
                if buffer.storage is ir.Storage.ARENA:
                    buffers[buffer.name] = buffer
                    ranges[buffer.name] = ranges.get(buffer.name, (start,))[0], start
        return number

    end = visit(steps, 0)
    ranges.update({each.name: (ranges[each.name][0], end) for each in undo_logs if each.name in ranges})
    for (start, stop), inner in spans:
        for name, (first, last) in ranges.items():
            if first <= stop and start <= last and not any(low <= first and last <= high for low, high in inner):
                ranges[name] = min(first, start), max(last, stop)
    return {name: (buffer, ranges[name]) for name, buffer in buffers.items()}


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
            return [
                view.buffer for view in (step.extras if written else (*step.operands, *step.filters)) if view
            ] + fused
        case ir.Call():
            return buffers_in(step.results if written else (step.args, step.kwargs))
    predicate = buffers_in(step.predicate) if isinstance(step, ir.WhileLoop | ir.Branch) and not written else []
    return predicate + [buffer for block in blocks(step) for each in block for buffer in _buffers(each, written)]
