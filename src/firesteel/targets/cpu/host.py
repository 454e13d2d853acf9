"""Writes the Python that runs a program: allocations, ATen calls, and one native call for each run of kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from firesteel.loops import index as ix
from firesteel.loops import ir
from firesteel.spelling import Speller
from firesteel.targets.cpu import plan, schedule
from firesteel.targets.cpu.kernels import Emitted, Kernels, pointers_of
from firesteel.targets.cpu.plan import Plan, Source

NativeStep: TypeAlias = ir.Launch | ir.Contract | ir.Commit
Stage: TypeAlias = "ir.Call | list[NativeStep]"

HEADER = "from firesteel.runtime.host import KernelError, bump_versions, conform, give_back, roll_back, take, view\n"
TENSORS = (ir.Storage.FRESH, ir.Storage.RESULT)


class Host:
    def __init__(self, program: ir.Program, kernels: Kernels) -> None:
        self.plans: dict[str, Plan] = {}
        self.spell = Speller(self._spell_ir)
        self._program = program
        self._kernels = kernels
        self._lines: list[str] = []
        self._allocated: set[str] = set()
        self._has_undo = False

    def write(self) -> str:
        program, stages = self._program, list(_stages(self._program.steps))
        dying = _last_uses(stages, program.outputs)
        for position, stage in enumerate(stages):
            self._allocate(_buffers_in(stage))
            if isinstance(stage, ir.Call):
                self._call(stage)
            else:
                self._run(stage)
            if dying[position] and position < len(stages) - 1:
                self._lines.append(f"del {', '.join(dying[position])}")
        self._allocate(_buffers_in(program.outputs))
        return self._function()

    def _function(self) -> str:
        program, lines = self._program, self._lines
        if self._has_undo:
            handler = ["except BaseException:", "    roll_back(undo_log)", "    raise"]
            lines = ["undo_log = []", "try:", *(f"    {line}" for line in lines), *handler]
        if program.offsets:
            lines = [f"arena = take({program.arena_bytes})", *lines, "give_back(arena)"]
        if any(each.wants_team for each in self.plans.values()):
            lines.insert(0, f"threads = {self.spell.define('torch.get_num_threads', 'get_num_threads')}()")
        if program.written:
            lines.append(f"bump_versions({self.spell.arguments(program.written)})")
        lines.append(f"return {self.spell(tuple(program.outputs))}")
        names = (f"unused_{position}" if each is None else each.name for position, each in enumerate(program.inputs))
        body = "".join(f"    {line}\n" for line in lines)
        return f"{HEADER}{self.spell.header()}\n\ndef run({', '.join(names)}):\n{body}"

    def _spell_ir(self, value: Any) -> str | None:
        if isinstance(value, ir.Buffer | ir.Scalar):
            return value.name
        if isinstance(value, ir.View):
            layout = self.spell.arguments((value.sizes, value.strides, value.offset))
            if value.buffer.storage is ir.Storage.FRESH:
                return f"{value.buffer.name}.as_strided({layout})"
            return f"view({value.buffer.name}, {layout})"
        return str(value) if isinstance(value, ix.Expr) else None

    def _allocate(self, buffers: Iterator[ir.Buffer]) -> None:
        for buffer in buffers:
            if buffer.storage is ir.Storage.FRESH and buffer.name not in self._allocated:
                self._allocated.add(buffer.name)
                empty = self.spell.define(f"allocator({buffer.dtype})", str(buffer.dtype).replace("torch", "empty"))
                self._lines.append(f"{buffer.name} = {empty}({self.spell.arguments((buffer.sizes, buffer.strides))})")

    def _call(self, call: ir.Call) -> None:
        target = "" if call.results is None else f"{_pattern(call.results)} = "
        place = f"  # {call.stacks[0][-1]}" if call.stacks and call.stacks[0] else ""
        self._lines.append(target + self.spell.call(call.target, call.args, call.kwargs) + place)
        self._lines += [f"{name} = {buffer.name}.size({axis})" for name, buffer, axis in call.measures]
        for buffer in _buffers_in(call.results):
            if buffer.strides is not None:
                layout = self.spell.arguments((buffer, buffer.dtype, buffer.sizes, buffer.strides))
                self._lines.append(f"{buffer.name} = conform({layout})")

    def _run(self, steps: Sequence[NativeStep]) -> None:
        name, arguments, scratch = self._plan("kernels", steps)
        call = f"{name}({', '.join(arguments)})"
        undoing = [step.undo for step in reversed(steps) if isinstance(step, ir.Launch) and step.undo]
        may_fail = any(map(_may_fail, steps))
        if scratch != 0:
            self._lines.append(f"scratch = take({scratch})")
        self._lines.append(f"failed = {call}" if may_fail else call)
        if scratch != 0:
            self._lines.append("give_back(scratch)")
        if undoing:
            self._has_undo = True
            name, arguments, scratch = self._plan("undo", undoing)
            assert scratch == 0, "an undo only copies"
            self._lines.append(f"undo_log.append(({name}, {', '.join(arguments)}))")
        if may_fail:
            self._lines += ["if failed:", "    raise KernelError()"]

    def _plan(self, kind: str, steps: Sequence[NativeStep]) -> tuple[str, list[str], ix.Index]:
        """Give the name of a new native function, its arguments, and the bytes of scratch that it needs."""
        emitted = [None if isinstance(step, ir.Commit) else self._kernels.emit(step) for step in steps]
        kernels = [each for each in emitted if each is not None]
        work = sum((each.work for each in kernels if not ix.at_most(each.work, 2 * plan.WORK_FOR_A_THREAD - 1)), 0)
        threads = ix.Symbol("threads") if plan.wants_team(work) else 1
        # Each thread has the same private bytes in every step, which so stay in its own cache.
        private, shared = (
            _largest([getattr(each, f"{part}_bytes") for each in kernels]) for part in ("private", "shared")
        )
        rows = [plan.Step(None, [[]]) for _ in steps]
        for position, (step, kernel) in enumerate(zip(steps, emitted)):
            if kernel is not None and not isinstance(step, ir.Commit):
                rows[position] = plan.Step(kernel.name, self._words(step, kernel, private, private * threads))
        name = f"{kind}_{len(self.plans)}"
        self.plans[name] = Plan(rows, work)
        return name, self.plans[name].arguments(), private * threads + shared

    def _words(
        self, step: ir.Launch | ir.Contract, kernel: Emitted, private_stride: ix.Index, shared_offset: ix.Index
    ) -> list[plan.Word]:
        scratch = (Source(plan.INT, "scratch.address"), 1)
        words = [plan.word_of(kernel.work), [scratch, *plan.word_of(shared_offset)] if kernel.shared_bytes != 0 else []]
        words += [[scratch], plan.word_of(private_stride)] if kernel.private_bytes != 0 else [[], []]
        pointers = pointers_of(step)
        for argument in kernel.arguments:
            if isinstance(argument, ir.Scalar):
                words.append([(Source(plan.FLOAT if argument.type is float else plan.INT, argument.name), 1)])
                continue
            buffer, offset = pointers[argument]
            base, offset = Source(plan.TENSOR, buffer.name), offset * buffer.dtype.itemsize
            if buffer.storage is ir.Storage.ARENA:
                base, offset = Source(plan.INT, "arena.address"), offset + self._program.offsets[buffer.name]
            words.append([(base, 1), *plan.word_of(offset)])
        return words


def _largest(sizes: Sequence[ix.Index]) -> ix.Index:
    largest: ix.Index = 0
    for size in dict.fromkeys(sizes):
        largest = ix.maximum(largest, size)
    return largest


def _may_fail(step: NativeStep) -> bool:
    launch = step.epilogue if isinstance(step, ir.Contract) else step
    return isinstance(launch, ir.Launch) and any(
        isinstance(statement, ir.Check) for statement in schedule.flattened(launch.kernel.body)
    )


def _stages(steps: Sequence[ir.Step]) -> Iterator[Stage]:
    run: list[NativeStep] = []
    for step in steps:
        if isinstance(step, ir.Call):
            if run:
                yield run
            yield step
            run = []
        elif not isinstance(step, ir.Commit) or any(map(_may_fail, run)):
            run.append(step)
    if run:
        yield run


def _buffers_in(value: Any) -> Iterator[ir.Buffer]:
    match value:
        case ir.Buffer():
            yield value
        case ir.View() | ir.Pointer():
            yield value.buffer
        case ir.Launch():
            yield from _buffers_in((value.pointers, value.undo))
        case ir.Contract():
            yield from _buffers_in(pointers_of(value))
        case ir.Call():
            yield from _buffers_in((value.args, list(value.kwargs.values()), value.results))
        case list() | tuple():
            yield from itertools.chain.from_iterable(map(_buffers_in, value))


def _last_uses(stages: Sequence[Stage], outputs: Any) -> list[list[str]]:
    """For each stage, the tensors that nothing needs after it."""
    needed = {buffer.name for buffer in _buffers_in(outputs)}
    dying = []
    for stage in reversed(stages):
        names = dict.fromkeys(buffer.name for buffer in _buffers_in(stage) if buffer.storage in TENSORS)
        dying.append([name for name in names if name not in needed])
        needed.update(names)
    return dying[::-1]


def _pattern(results: Any) -> str:
    if isinstance(results, ir.Buffer | ir.Scalar):
        return results.name
    return "_" if results is None else f"[{', '.join(map(_pattern, results))}]"
