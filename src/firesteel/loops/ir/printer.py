"""Prints programs and kernels, for the `schedule` and `fusion` logs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from firesteel.loops import ir
from firesteel.loops.ir.analysis import blocks, launches_of, reads, walk, writes
from firesteel.loops.ir.index import Symbol
from firesteel.support.lines import Stack, line_of

_DTYPES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u"}


def format_program(program: ir.Program) -> str:
    """Print each distinct kernel once, and then the steps."""
    names = _kernel_names(program)
    lines = [format_kernel(kernel, name) + "\n" for kernel, name in names.items()]
    lines.append(f"program({', '.join(_declared(each, program) for each in program.inputs)}):")
    lines.append(f"    arena of {program.arena_bytes} bytes")
    declared = {each.name for each in program.inputs if each is not None}

    def block(steps: Sequence[ir.ProgramStep], indent: str) -> None:
        for step in steps:
            for buffer in reads(step) + writes(step):
                if buffer.name not in declared:
                    declared.add(buffer.name)
                    lines.append(indent + _declared(buffer, program))
            lines.append(indent + _step(step, names) + _comment(getattr(step, "stacks", ())[:1]))
            for number, inner in enumerate(blocks(step)):
                if number:
                    lines.append(indent + (f"while {step.predicate.name}:" if type(step) is ir.WhileLoop else "else:"))
                block(inner, indent + "    ")

    block(program.steps, "    ")
    lines.append(f"    return {_argument(program.outputs)}")
    return "\n".join(lines)


def format_fusion(program: ir.Program) -> str:
    """List, for each step, the operators and the user's lines that it computes."""
    names = _kernel_names(program)

    def line(step: ir.ProgramStep) -> str:
        if isinstance(step, ir.Call):
            return f"host: {_target(step)}"
        if blocks(step):
            return _step(step, names)
        launches = launches_of(step)
        kernels = [names[launch.kernel] for launch in launches]
        chain = " -> ".join([str(step.contraction), *kernels] if isinstance(step, ir.Contract) else kernels)
        return f"{chain}: {', '.join(name for launch in launches for name in launch.operators)}" if launches else chain

    def lines(steps: Sequence[ir.ProgramStep], indent: str) -> Iterator[str]:
        for step in steps:
            if not isinstance(step, ir.Commit):
                yield indent + line(step) + _comment(step.stacks)
            for inner in blocks(step):
                yield from lines(inner, indent + "    ")

    return "\n".join(lines(program.steps, ""))


def format_kernel(kernel: ir.Kernel, name: str = "kernel") -> str:
    pointers = [f"p{n}: {'out ' * each.written}{_dtype(each.dtype)}*" for n, each in enumerate(kernel.pointers)]
    scalars = [f"{scalar.name}: {scalar.type.__name__}" for scalar in kernel.scalars]
    lines = [f"{name}({', '.join(pointers + scalars)}):", f"    parallel {_loops(kernel.loops)}:"]
    return "\n".join([*lines, *_body(kernel.body, " " * 8)])


def _kernel_names(program: ir.Program) -> dict[ir.Kernel, str]:
    launches = [each for step in walk(program.steps) for each in launches_of(step)]
    launches += [launch.undo for launch in launches if launch.undo]
    kernels = dict.fromkeys(launch.kernel for launch in launches)
    return {kernel: f"kernel{number}" for number, kernel in enumerate(kernels)}


def _comment(stacks: Sequence[Stack]) -> str:
    return "  # " + ", ".join(dict.fromkeys(str(line_of(stack)) for stack in stacks)) if stacks else ""


def _dtype(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    kind = name.rstrip("0123456789")
    return _DTYPES.get(kind, kind) + name[len(kind) :]


def _loops(loops: Sequence[Symbol]) -> str:
    return ", ".join(f"{loop} < {loop.extent}" for loop in loops) or "once"


def _body(body: Sequence[ir.Statement], indent: str) -> Iterator[str]:
    for statement in body:
        result = getattr(statement, "result", None)
        definition = f"v{result.number}: {_dtype(result.dtype)} = " if result else ""
        yield indent + definition + _statement(statement)
        if isinstance(statement, ir.SerialLoop):
            yield from _body(statement.body, indent + "    ")


def _statement(statement: ir.Statement) -> str:
    operands = [f"v{value.number}" for value in statement.operands]
    masked = f" if {operands[-1]}" if isinstance(statement, ir.Load | ir.Store) and statement.mask else ""
    match statement:
        case ir.Constant():
            return statement.text
        case ir.Argument(_, name):
            return name
        case ir.IndexValue(_, index):
            return str(index)
        case ir.InRange(_, index, low, high):
            return f"{'' if low is None else f'{low} <= '}{index}{'' if high is None else f' < {high}'}"
        case ir.Apply(_, op):
            return f"{op}({', '.join(operands)})"
        case ir.Load(_, pointer, index):
            return f"p{pointer}[{index}]{masked}"
        case ir.Store(pointer, index):
            return f"p{pointer}[{index}] {statement.combine or ''}= {operands[0]}{masked}"
        case ir.IndirectIndex(symbol):
            return f"{symbol} < {symbol.extent} = {operands[0]}"
        case ir.Reduce() | ir.Scan():
            return f"{type(statement).__name__.lower()} {statement.combine} {operands[0]}"
        case ir.Hadamard(_, block):
            return f"hadamard {block} {operands[0]}"
        case ir.ContractionResult(_, position) if position:
            return f"argument {position}"
        case ir.Reload() | ir.Check() | ir.Yield():
            return f"{type(statement).__name__.lower()} {operands[0]}"
        case ir.Carry():
            return f"{operands[0]}, then {operands[1]}"
        case ir.SerialLoop(loops):
            return f"for {_loops(loops)}:"
    return "contraction result"


def _declared(value: ir.Buffer | ir.Scalar | None, program: ir.Program) -> str:
    if not isinstance(value, ir.Buffer):
        return "_" if value is None else f"{value.name}: {value.type.__name__}"
    text = f"{value.name}: {_dtype(value.dtype)}{list(value.sizes)}"
    text += f" by {list(value.strides)}" if value.strides else ""
    if value.storage is ir.Storage.ARENA:
        return f"{text} at {program.offsets[value.name]}"
    return text if value.storage is ir.Storage.INPUT else f"{text} {value.storage.name.lower()}"


def _argument(value: object) -> str:
    match value:
        case ir.Buffer() | ir.Scalar():
            return value.name
        case ir.Pointer(buffer, offset):
            return f"{buffer.name} + {offset}" if offset != 0 else buffer.name
        case ir.View(buffer, sizes, strides, offset):
            return f"{_argument(ir.Pointer(buffer, offset))} as {list(sizes)} by {list(strides)}"
        case ir.ComplexView(pairs, is_conjugated):
            return f"{'conjugate' if is_conjugated else 'complex'}({_argument(pairs)})"
        case list() | tuple():
            return f"[{', '.join(map(_argument, value))}]"
    return type(value).__name__ if isinstance(value, torch.nn.Module) else repr(value)


def _target(call: ir.Call) -> str:
    return str(call.target if hasattr(call.target, "_schema") else getattr(call.target, "__name__", call.target))


def _step(step: ir.ProgramStep, names: dict[ir.Kernel, str]) -> str:
    match step:
        case ir.Launch():
            undo = f" undone by {_step(step.undo, names)}" if step.undo else ""
            return f"{names[step.kernel]}({', '.join([*map(_argument, step.pointers), *step.scalars])}){undo}"
        case ir.Contract():
            results = ([_step(step.epilogue, names)] if step.epilogue else []) + [*map(_argument, step.extras)]
            text = f"{step.contraction}({', '.join(map(_argument, step.operands))}) -> {', '.join(results)}"
            text += "".join(f", with {_step(each, names)}" for each in step.callbacks)
            if isinstance(consumer := step.consumer, ir.BandedConsumer):
                text += f" -> {consumer.contraction}({_argument(consumer.image)}, {_argument(consumer.filters)})"
                text += f" -> {_step(consumer.launch, names)} in bands of {consumer.band.lines} lines"
            elif consumer:
                text += f" -> {_step(consumer.launch, names)} in {consumer.tile.extent} tiles"
            return text
        case ir.Call():
            arguments = [*map(_argument, step.args), *(f"{k}={_argument(v)}" for k, v in step.kwargs.items())]
            sizes = "".join(f"; {name} = {buffer.name}.size({axis})" for name, buffer, axis in step.measures)
            return f"{_argument(step.results)} = {_target(step)}({', '.join(arguments)}){sizes}"
        case ir.Loop(index, count):
            return f"for {index} < {count}:"
        case ir.WhileLoop():
            return "test:"
        case ir.Branch(predicate):
            return f"if {predicate.name}:"
    return "commit"
