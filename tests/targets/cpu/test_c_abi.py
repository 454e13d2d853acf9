"""The executor through its C ABI: ctypes runs a host program, from an image without the CPython binding."""

import ctypes
import struct

import pytest
import torch
from cpu_harness import SYSTEM_IMPORTS, lowered
from native_harness import host_statements

from firesteel.llvm import machine
from firesteel.llvm.codegen import machine_code
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.options import Options
from firesteel.platform import Library, current_platform
from firesteel.runtime.cpu import abi
from firesteel.targets import host
from firesteel.targets.cpu.compile import CpuLaunches
from firesteel.targets.cpu.executor.c_entry import executor
from firesteel.targets.cpu.executor.thread_pools import torch_pool
from firesteel.targets.cpu.kernel_set import KernelSet
from firesteel.targets.host import build_host_program


class Standalone:
    """Interprets a host program with static sizes. Tensors only provide memory: the executor gets addresses."""

    def __init__(self, function, *inputs, threads=1):
        program, kernels = lowered(function, *inputs), KernelSet(machine.current(), Options())
        launches = CpuLaunches(program, kernels)
        self.program, self.threads = build_host_program(program, launches), threads
        kernels.module.include(executor(machine.current(), torch_pool()))
        self.image = machine_code(kernels.module)
        self.library = Library(self.image)
        self.tables = {entry: table.encode(self.image.exports).table for entry, table in launches.tables.items()}

    def __call__(self, *inputs):
        """Give each status that the executor has returned, and the outputs."""
        tensors, statuses = {each.name: x for each, x in zip(self.program.inputs, inputs)}, []

        def slot(argument):
            if isinstance(argument, ir.Buffer | host.Workspace):
                return tensors[argument.name].data_ptr()
            return self.threads if isinstance(argument, ir.Scalar) else argument

        for statement in host_statements(self.program.body):
            match statement:
                case host.Allocate(buffer):
                    tensors[buffer.name] = torch.empty_strided(buffer.sizes, buffer.strides, dtype=buffer.dtype)
                case host.WithWorkspace(workspace, size):
                    size = ix.specialize(size, {host.THREADS.name: self.threads})
                    tensors[workspace.name] = torch.empty(size, dtype=torch.uint8)
                case host.RunKernels(entry, arguments):
                    statuses += self._run(self.tables[entry], [1, *map(slot, arguments)])
                case _:
                    assert isinstance(statement, host.Transaction | host.ReadThreadCount)
        return statuses, [tensors[each.name] for each in self.program.outputs]

    def _run(self, table, slots):
        run = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(self.library.address("firesteel_run"))
        occupancy = (ctypes.c_int64 * 5)(self.threads)
        context = struct.pack("6q", self.library.start, self.threads, ctypes.addressof(occupancy), 100, 0, 0)
        head = abi.TableHead(*struct.unpack_from(f"{len(abi.TableHead._fields)}q", table))
        cursor, statuses = (ctypes.c_int64 * (len(abi.RunCursor._fields) + head.registers))(), []
        while not statuses or statuses[-1] == abi.RunStatus.PAUSED:
            statuses.append(run(context, table, struct.pack(f"{len(slots)}q", *slots), cursor))
        return statuses


@pytest.mark.parametrize("threads", [1, 3])
def test_a_program_runs_without_cpython_or_torch(threads):
    def classify(table, picks, weight):
        return (table[picks] @ weight).softmax(1)

    table, picks, weight = torch.randn(50, 96), torch.randint(50, (200,)), torch.randn(96, 80)
    standalone = Standalone(classify, table, picks, weight, threads=threads)
    system = current_platform().openmp.value | SYSTEM_IMPORTS[current_platform().system]
    assert set(standalone.image.imports) <= system
    statuses, (result,) = standalone(table, picks, weight)
    assert statuses == [0]
    torch.testing.assert_close(result, classify(table, picks, weight), rtol=1e-4, atol=1e-5)
    assert standalone(table, picks + 50, weight)[0] == [1]


def test_a_long_run_pauses_and_remembers_a_failed_check():
    def deep(table, picks, weight):
        x = table[picks]
        for _ in range(20):
            x = x @ weight
        return x

    table, picks, weight = torch.randn(512, 512), torch.arange(512), torch.eye(512).roll(1, 0)
    standalone = Standalone(deep, table, picks, weight)
    (*pauses, last), (result,) = standalone(table, picks, weight)
    assert set(pauses) == {2} and last == 0 and torch.equal(result, table.roll(-20, 1))
    assert standalone(table, picks + 1, weight)[0] == [*pauses, 1]
