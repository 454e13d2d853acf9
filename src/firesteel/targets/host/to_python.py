"""Prints a host program as the Python function `run`, over the helpers of `runtime/ops/host_support.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import assert_never

import torch

from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.cpu import pools
from firesteel.runtime.ops import host_support
from firesteel.runtime.ops.pairs import from_pairs
from firesteel.support.fx_nodes import Body
from firesteel.support.lines import Stack
from firesteel.support.source import SourceWriter, block, function
from firesteel.support.trees import leaves
from firesteel.targets import aten, host

# These take the same arguments as their operators, and skip the boxed call. On a GPU, the host's time counts.
BINDINGS: dict[object, object] = {
    getattr(torch.ops.aten, name).default: getattr(torch, name) for name in ("mm", "addmm", "bmm", "baddbmm")
}


def to_python(
    program: host.HostProgram, constants: Mapping[str, torch.Tensor], has_native_allocator: bool = False
) -> Artifact:
    """The target still has to define the entry points, and `allocator(dtype)` if it `has_native_allocator`."""
    printer = _HostPrinter(has_native_allocator)
    writer, lines = printer.writer, printer.body(program.body)
    if program.title is not None:
        begin = f"span = profiler._is_profiler_enabled and begin_span({writer.format(program.title)})"
        lines = [begin, *lines, *block("if span", ["end_span(span)"])]
    lines.append(f"return {writer.format(program.outputs)}")
    names = [f"unused_{position}" if each is None else each.name for position, each in enumerate(program.inputs)]
    source = f"from {host_support.__name__} import *\n{writer.header()}\n\n{function('run', names, lines)}"
    parts = {name: aten.compile_functional(body.module) for body, name in printer.bodies.items()}
    return Artifact(source, {**constants, **writer.constants}, parts, writer.live)


def comment(stacks: Sequence[Stack]) -> str:
    """Give a trailing comment that names the user's line."""
    return f"  # {stacks[0][-1]}" if stacks and stacks[0] else ""


class _HostPrinter:
    def __init__(self, has_native_allocator: bool) -> None:
        self.writer = SourceWriter(self._operand)
        self._has_native_allocator = has_native_allocator
        self._has_undo = False
        self.bodies: dict[Body, str] = {}  # of the regions that are left to ATen

    def body(self, statements: Sequence[host.HostStatement]) -> list[str]:
        return [line for statement in statements for line in self._statement(statement)]

    def _statement(self, statement: host.HostStatement) -> list[str]:
        writer = self.writer
        match statement:
            case host.Allocate(buffer, is_output):
                return [f"{buffer.name} = {self._allocation(buffer, is_output)}"]
            case host.Free(names):
                return [f"del {', '.join(names)}"]
            case ir.Call(target, args, kwargs, results, measures, stacks):
                assignment = "" if results is None else f"{_pattern(results)} = "
                lines = [assignment + writer.call(BINDINGS.get(target, target), args, kwargs) + comment(stacks)]
                lines += [f"{name} = {buffer.name}.size({axis})" for name, buffer, axis in measures]
                for buffer in leaves(results, ir.Buffer):
                    if buffer.strides is not None and buffer.storage in host.OWNED:
                        layout = writer.arguments((buffer.dtype, buffer.sizes, buffer.strides))
                        lines.append(f"{buffer.name} = conform({buffer.name}, {layout})")
                return lines
            case host.ReadThreadCount():
                return [f"{host.THREADS} = thread_limit()"]
            case host.RunKernels(entry, arguments, reports_failure, stacks):
                run = f"{entry}({writer.arguments(arguments)})"
                return block(f"if {run}", ["raise KernelError()"]) if reports_failure else [run + comment(stacks)]
            case host.LogUndo(undo):
                self._has_undo = True
                return [f"{host.UNDO_LOG.name}.append(({undo.entry}, {writer.arguments(undo.arguments)}))"]
            case host.CountStep():
                return ["progress.value += 1"]
            case host.RuntimeCall(result=result):
                return [("" if result is None else f"{result.name} = ") + writer.format(statement)]
            case host.WithContext(context, body):
                return block(f"with {writer.format(context)}", self.body(body))
            case host.WithWorkspace(workspace, size, body):
                return [f"{workspace.name} = take({size})", *self.body(body), f"give_back({workspace.name})"]
            case host.For(index, count, body):
                return block(f"for {index} in range({count})", self.body(body))
            case host.While(test, predicate, body):
                leave = block(f"if not {predicate.name}", ["break"])
                return block("while True", [*self.body(test), *leave, *self.body(body)])
            case host.If(predicate, body, otherwise):
                return [*block(f"if {predicate.name}", self.body(body)), *block("else", self.body(otherwise))]
            case host.Transaction():
                return self._transaction(statement)
        assert_never(statement)

    def _transaction(self, transaction: host.Transaction) -> list[str]:
        written, lines = self.writer.arguments(transaction.written), self.body(transaction.body)
        if written:
            lines.append(f"bump_versions({written})")
        setup = ["progress = Progress()"] if transaction.counts_progress else []
        recovery = []
        if transaction.undoable_until is not None:
            recovery += block(f"if progress.value > {transaction.undoable_until}", [f"stop_past_undoing({written})"])
        if self._has_undo:
            setup.append(f"{host.UNDO_LOG.name} = []")
            recovery.append(f"roll_back({host.UNDO_LOG.name})")
        if recovery:
            lines = [*block("try", lines), *block("except BaseException", [*recovery, "raise"])]
        return setup + lines

    def _allocation(self, buffer: ir.Buffer, is_output: bool) -> str:
        layout, dtype = (buffer.sizes, buffer.strides), buffer.dtype
        if not self._has_native_allocator:
            return self.writer.call(torch.empty_strided, layout, {"dtype": dtype, "device": buffer.device})
        allocate = self.writer.define(f"allocator({dtype})", str(dtype).replace("torch", "empty"))
        if is_output and not ix.at_most(buffer.dense_bytes, pools.SMALLEST_RECYCLED - 1):
            recycler = f"Recycler({allocate}, {dtype.itemsize}).empty  # for {buffer.name}"
            allocate = self.writer.define(recycler, f"empty_{buffer.name}")
        return f"{allocate}({self.writer.arguments(layout)})"

    def _operand(self, value: object) -> str | None:
        match value:
            case int():  # the most common by far
                return None
            case ir.Buffer() | ir.Scalar():
                return value.name
            case ix.Expr():
                return str(value)
            case ir.View(buffer, (columns, rows), (down, across), 0) if _is_matrix(buffer, rows, columns, across, down):
                return f"{buffer.name}.t()"
            case ir.View(buffer, sizes, strides, offset):
                layout = self.writer.arguments((sizes, strides, offset))
                is_fresh = buffer.storage is ir.Storage.FRESH
                return f"{buffer.name}.as_strided({layout})" if is_fresh else f"view({buffer.name}, {layout})"
            case ir.ComplexView():
                return self.writer.call(from_pairs, value)
            case Body():
                return self.bodies.setdefault(value, f"body_{len(self.bodies)}")
            case host.HostVariable(name, attribute):
                return name if attribute is None else f"{name}.{attribute}"
            case host.Workspace(name):
                return f"{name}.address"
            case host.ProgressAddress():
                return "addressof(progress)"
            case host.RuntimeCall(callee, args, kwargs):
                return self.writer.call(callee, args, kwargs)
        return None


def _is_matrix(buffer: ir.Buffer, *layout: ix.Index) -> bool:
    return (*buffer.sizes, *(buffer.strides or ())) == layout and len(buffer.sizes) == 2


def _pattern(results: object) -> str:
    """Give the assignment target for the results of a call."""
    if isinstance(results, ir.Buffer | ir.Scalar):
        return results.name
    return f"[{', '.join(map(_pattern, results))}]" if isinstance(results, Sequence) else "_"
