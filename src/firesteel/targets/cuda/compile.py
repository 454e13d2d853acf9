"""Compiles an ATen graph to an artifact: Triton kernels, and the Python that launches them on the current stream.

Reading the error flag waits for the GPU. So it is read as late as can be: at the end of the call, or before an
operator whose effects could not be undone. A kernel that writes an input for good tests it on the GPU instead.
In a CUDA graph every read is put off to the end, so no write relies on one.

If Triton fails, the call starts again in ATen. So the kernels that follow an irreversible effect are compiled ahead
of it.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import fx

from firesteel.errors import CompilerError
from firesteel.loops import ir, lowering
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.target import ReductionSplit, Target
from firesteel.options import Options
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.cuda.error_flag import take_flag
from firesteel.runtime.cuda.launch import float_bits, irreversible, on_device, placed_seed
from firesteel.runtime.ops.sampling import draw
from firesteel.support.source import tuple_of
from firesteel.support.trees import leaves
from firesteel.targets import aten, host
from firesteel.targets.cuda.triton_kernel import IMPORTS, KernelVariant, TritonKernel
from firesteel.targets.host import HostStatement, HostVariable, RuntimeCall, in_program_names
from firesteel.targets.host.to_python import to_python
from firesteel.torch_api import aten_properties
from firesteel.torch_api.operators import Operator, draws, name_of, parameters

GRAPH_MODES = ("reduce-overhead", "max-autotune")
FLAG, ARENA = "flag", "arena"  # variables of the host program

WITH_CUDA_GRAPHS = """
from firesteel.runtime.cuda.graphs import CudaGraphRunner
run = CudaGraphRunner(run, torch.device({!r}), written={}, visible={})
"""
WITH_FALLBACK = """
from firesteel.runtime.cuda.launch import TritonOrAten
run = TritonOrAten(run, in_aten, expected=[{}])
"""


def is_lowered(op: Operator) -> bool:
    """Whether `op` should reach the target whole, and not be decomposed."""
    return lowering.is_lowered(op) or _is_among(op, aten_properties.VENDOR_TUNED)


def compile_graph(graph: fx.GraphModule, options: Options, device: torch.device) -> Artifact:
    in_aten = aten.compile_functional(graph)
    program = lowering.lower(graph, options, describe(device))
    with timed("codegen"):
        launches = CudaLaunches(program, device)
        artifact = to_python(host.build_host_program(program, launches), program.constants)
        kernel_source = "\n".join([IMPORTS, *(kernel.source(device) for kernel in launches.kernels.values()), ""])
    source = kernel_source + artifact.source
    if options.mode in GRAPH_MODES:
        if reason := _capture_obstacle(program, device):
            log("cudagraphs", lambda: f"This graph runs without a CUDA graph, since {reason}.")
        else:
            written = tuple(map(program.inputs.index, program.written))
            source += WITH_CUDA_GRAPHS.format(str(device), written, graph.meta.get("visible", len(program.outputs)))
    source += WITH_FALLBACK.format(", ".join(launches.expected))
    log("output_code", lambda: source)
    log("kernel_code", lambda: kernel_source)
    count("kernels", len(launches.kernels))
    return replace(artifact, source=source, parts={**artifact.parts, "in_aten": in_aten})


def _capture_obstacle(program: ir.Program, device: torch.device) -> str | None:
    """Give the reason why a program cannot be a CUDA graph, which repeats work on one GPU and does nothing else.

    A capture that CUDA refuses can leave torch's allocator broken, or leak the capture's memory (pytorch pull requests
    180395 and 190348). So only operators that are known never to wait for the device are tried.
    """
    if any(isinstance(step, ir.Branch | ir.WhileLoop) for step in analysis.walk(program.steps)):
        return "its control flow depends on data"
    for call in analysis.calls_in(program.steps):
        name = f"{call.target} ({call.stacks[0][-1]})" if call.stacks and call.stacks[0] else call.target
        read, written = analysis.reads(call), analysis.writes(call)
        if elsewhere := [buffer.device for buffer in read + written if buffer.device != device]:
            return f"{name} uses a tensor on {elsewhere[0]}"
        if call.measures:
            return f"the sizes of {name} depend on data"
        if (_reads_values(call) or read and call.results is None) and call.is_pure:
            return f"{name} brings a tensor's value to the host"
        if not call.is_pure or any(leaves((call.args, call.kwargs), torch.Generator)):
            return f"{name} may do more than launch kernels"
        if (read or written) and not _is_capturable(call.target):
            return f"{name} is not known to be capturable"
    return None if program.steps else "it computes nothing"


def _is_capturable(op: object) -> bool:
    if not isinstance(op, Operator):
        return op is operator.getitem
    return op.is_view or torch.Tag.pointwise in op.tags or _is_among(op, aten_properties.CUDA_CAPTURABLE)


def describe(device: torch.device) -> Target:
    """Describe a GPU, with no contractions, so that cuBLAS and cuDNN run those. The thresholds are not tuned."""
    return Target(
        device=device,
        threads=1,  # only contractions are divided by their number
        vector_bytes=16,
        cache_line_bytes=64,
        cache_bytes=256 << 10,
        spill_bytes=1 << 20,
        min_parallel_rows=4,
        reduction_split=ReductionSplit(length=1 << 17, results=4, parts=64),
        launch_work=1 << 25,
        is_asynchronous=True,
    )


class CudaLaunches:
    """Implements `Launches`, and collects the Triton `kernels`."""

    def __init__(self, program: ir.Program, device: torch.device) -> None:
        self.kernels: dict[tuple[ir.Kernel, KernelVariant], TritonKernel] = {}
        self.expected: dict[str, None] = {}  # the launches whose sizes are static, with a 0 for each tensor
        self._program, self._device = program, device
        self._arena_views: dict[torch.dtype, HostVariable] = {}
        self._may_have_failed = False  # an earlier kernel has a check
        self._is_unchecked = False  # a kernel may have set the flag since the host last read it
        self._unread: HostStatement | None = None  # the latest sending of the flag
        self._superseded: list[HostStatement] = []  # sendings that another follows before the host reads any
        self._has_undo = any(isinstance(step, ir.Launch) and step.undo for step in analysis.walk(program.steps))
        self._first_effect: HostStatement | ir.Region | None = None  # that cannot be undone
        self._early_scalars = {each.name for each in leaves(program.inputs, ir.Scalar)}  # known before it
        self._preparations: list[HostStatement] = []

    def is_native(self, region: ir.Region) -> bool:
        return False

    def region(self, region: ir.Region, build: host.BuildBlock) -> list[HostStatement]:
        """Each block begins and ends with the flag read, so no predicate and no later turn sees a failed check."""
        before, early_scalars = self._check_flag(), set(self._early_scalars)
        if any(map(_has_effect, analysis.calls_in([region]))):
            self._first_effect = self._first_effect or region
        statement = host.control_flow(region, lambda block: build(block) + self._check_flag())
        self._first_effect = statement if self._first_effect is region else self._first_effect
        self._early_scalars = early_scalars
        return [*before, statement]

    def launch(self, steps: Sequence[host.NativeStep]) -> list[HostStatement]:
        last_check = next(filter(analysis.may_fail, reversed(steps)), None)
        statements: list[HostStatement] = []
        for step in steps:
            if isinstance(step, ir.Contract):
                raise CompilerError(f"the CUDA target has no kernel for {step.contraction}")
            if isinstance(step, ir.Launch):  # a `Commit` needs nothing: the writes after it test the flag on the GPU
                statements += self._launch(step)
            if step is last_check:
                self._superseded += [self._unread] if self._unread else []
                statements.append(send := RuntimeCall(HostVariable(FLAG, "send")))
                self._unread = send
        return statements

    def call(self, call: ir.Call) -> list[HostStatement]:
        before = self._check_flag() if call.measures or not call.is_pure or _reads_values(call) else []
        before += [RuntimeCall(placed_seed, [seed], result=seed) for seed in _seeds_read_by(call)]
        if _has_effect(call):
            self._first_effect = self._first_effect or call
        if self._first_effect is None:
            self._early_scalars.update(analysis.scalars_defined_by(call))
        return [*before, call]

    def enclose(self, body: list[HostStatement]) -> list[HostStatement]:
        body = [each for each in body if not any(each is other for other in self._superseded)] + self._check_flag()
        if not self.kernels:
            return [host.Transaction(body, self._program.written)]
        if self._first_effect is not None:
            start = next(at for at, statement in enumerate(body) if statement is self._first_effect)
            body[start:] = [*self._preparations, host.WithContext(RuntimeCall(irreversible), body[start:])]
        has_flag = any(kernel.takes_flag for kernel in self.kernels.values())
        setup = [RuntimeCall(take_flag, [self._device], result=HostVariable(FLAG))] if has_flag else []
        if self._arena_views:
            of_bytes = {"dtype": torch.uint8, "device": self._device}
            setup.append(RuntimeCall(torch.empty, [self._program.arena_bytes], of_bytes, HostVariable(ARENA)))
        for dtype, view in self._arena_views.items():
            setup.append(RuntimeCall(HostVariable(ARENA, "view"), [dtype], result=view))
        transaction = host.Transaction(body, self._program.written)
        cleanup = [RuntimeCall(HostVariable(FLAG, "give_back"))] if has_flag else []
        return [host.WithContext(RuntimeCall(on_device, [self._device]), [*setup, transaction, *cleanup])]

    def _check_flag(self) -> list[HostStatement]:
        if not self._is_unchecked:
            return []
        self._is_unchecked, self._unread = False, None
        return [RuntimeCall(HostVariable(FLAG, "check"), [host.UNDO_LOG] if self._has_undo else [])]

    def _launch(self, launch: ir.Launch) -> list[HostStatement]:
        writes_input = any(buffer.storage is ir.Storage.INPUT for buffer in analysis.writes(launch))
        run = self._run(launch, is_gated=writes_input and self._may_have_failed and not launch.undo)
        statements: list[HostStatement] = [run]
        if launch.undo:
            undo = self._run(launch.undo, is_gated=False)
            statements = [RuntimeCall(HostVariable(undo.entry, "prepare"), undo.arguments), run, host.LogUndo(undo)]
        elif writes_input:
            self._first_effect = self._first_effect or run
        if self._first_effect is not None:
            self._prepare_early(launch, run)
        if analysis.may_fail(launch):
            self._may_have_failed = self._is_unchecked = True
        return statements

    def _prepare_early(self, launch: ir.Launch, run: host.RunKernels) -> None:
        """A 0 stands for a tensor that may not exist yet. Nothing can stand for a scalar that is computed later."""
        symbols = (symbol for pointer in launch.pointers for symbol in ix.symbols_of(self._address(pointer)[1]))
        if {*launch.scalars, *(symbol.name for symbol in symbols)} <= self._early_scalars:
            arguments = [0 if isinstance(a, ir.Buffer) and a.storage in host.OWNED else a for a in run.arguments]
            self._preparations.append(RuntimeCall(HostVariable(run.entry, "prepare"), arguments))

    def _run(self, launch: ir.Launch, is_gated: bool) -> host.RunKernels:
        """Give the call of a `Launcher`: three sizes, and then the arguments of its kernel."""
        names = [pointer.buffer.name for pointer in launch.pointers]
        addresses = [self._address(pointer) for pointer in launch.pointers]
        offsets = {number: offset for number, (_, offset) in enumerate(addresses) if offset != 0}
        variant = KernelVariant(tuple(map(names.index, names)), tuple(offsets), is_gated)
        if (kernel := self.kernels.get((launch.kernel, variant))) is None:
            kernel = TritonKernel(f"kernel{len(self.kernels)}", launch.kernel, variant)
            self.kernels[launch.kernel, variant] = kernel

        lengths = [in_program_names(launch, ix.trip_count(each.loops)) for each in launch.kernel.serial_loops]
        bounds = [_with_absolute_scalars(in_program_names(launch, each)) for each in kernel.index_bounds]
        points = in_program_names(launch, ix.trip_count(launch.kernel.loops))
        arguments = [points, _greatest(lengths), _greatest(bounds), *(tensor for tensor, _ in addresses)]
        arguments += [HostVariable(FLAG, "tensor")] * kernel.takes_flag + list(offsets.values())
        for name, (_, kind) in zip(launch.scalars, launch.kernel.scalars):  # each travels as an integer
            scalar = ir.Scalar(name, kind)
            arguments.append(scalar if kind is int else RuntimeCall(float_bits if kind is float else int, [scalar]))
        words = [0 if isinstance(each, ir.Buffer | HostVariable) else each for each in arguments]
        if all(isinstance(each, int) for each in words):
            self.expected[tuple_of([kernel.entry, *map(str, words)])] = None
        return host.RunKernels(kernel.entry, arguments, stacks=launch.stacks)

    def _address(self, pointer: ir.Pointer) -> tuple[ir.Buffer | HostVariable, ix.Index]:
        """Give a tensor, and an offset in its elements."""
        buffer, offset = pointer
        if buffer.storage is not ir.Storage.ARENA:
            return buffer, offset
        view = self._arena_views.setdefault(buffer.dtype, HostVariable(str(buffer.dtype).replace("torch.", "arena_")))
        return view, self._program.offsets[buffer.name] // buffer.dtype.itemsize + offset


def _is_among(target: object, names: Collection[str]) -> bool:
    return isinstance(target, Operator) and target.namespace == "aten" and name_of(target) in names


def _has_effect(call: ir.Call) -> bool:
    is_draw = call.target is draw or (isinstance(call.target, Operator) and draws(call.target, call.args, call.kwargs))
    return is_draw or not call.is_pure


def _reads_values(call: ir.Call) -> bool:
    """Whether a call waits for a tensor's values, to give a Python number."""
    gives_numbers = any(leaves(call.results, ir.Scalar)) and not _is_among(call.target, aten_properties.RETURNS_SIZES)
    return gives_numbers and bool(analysis.reads(call))


def _seeds_read_by(call: ir.Call) -> list[ir.Buffer]:
    if not (isinstance(call.target, Operator) and _is_among(call.target, aten_properties.READS_SEED_ON_HOST)):
        return []
    given = {**dict(zip((each.name for each in parameters(call.target)), call.args)), **call.kwargs}
    return [] if given["dropout_p"] == 0 else [given["philox_seed"], given["philox_offset"]]


def _with_absolute_scalars(bound: ix.Index) -> ix.Index:
    signed = (symbol for symbol in ix.symbols_of(bound) if not ix.at_most(0, symbol))
    return ix.substitute(bound, {symbol: ix.maximum(symbol, -symbol) for symbol in signed})


def _greatest(indices: Sequence[ix.Index]) -> object:
    static = max((each for each in indices if isinstance(each, int)), default=0)
    symbolic = dict.fromkeys(each for each in indices if not isinstance(each, int))
    return RuntimeCall(max, [static, *symbolic]) if symbolic else static
