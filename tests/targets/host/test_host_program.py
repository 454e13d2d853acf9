"""The host IR that is built from a loop program, and the Python that is printed from it."""

import pytest
import torch
from native_harness import host_statements
from torch.fx.experimental.proxy_tensor import make_fx

from firesteel.errors import CompilerError
from firesteel.llvm import machine
from firesteel.loops.ir import index as ix
from firesteel.loops.lowering import lower
from firesteel.options import Options
from firesteel.targets import host
from firesteel.targets.cpu.compile import CpuLaunches
from firesteel.targets.cpu.description import describe
from firesteel.targets.cpu.kernel_set import KernelSet
from firesteel.targets.cuda.compile import CudaLaunches, _with_absolute_scalars
from firesteel.targets.host import build_host_program
from firesteel.targets.host.to_python import to_python


def lowered(function, *inputs):
    graph = make_fx(torch.func.functionalize(lambda *xs: (function(*xs),)), tracing_mode="fake")(*inputs)
    return lower(graph, Options(), describe())


def test_a_tensor_lives_from_its_first_use_to_its_last():
    program = lowered(lambda x: torch.linalg.matrix_exp(x * 2) + 1, torch.ones(4, 4))
    built = build_host_program(program, CpuLaunches(program, KernelSet(machine.current(), Options())))
    statements = list(host_statements(built.body))
    kinds = "Transaction Allocate RunKernels Call Free Allocate RunKernels"
    assert [type(each).__name__ for each in statements] == kinds.split()
    doubled, result = (each for each in statements if isinstance(each, host.Allocate))
    assert (doubled.is_output, result.is_output) == (False, True)
    assert f"\n    del {doubled.buffer.name}\n" in to_python(built, {}).source


def test_cuda_refuses_a_contraction():
    program = lowered(torch.mm, torch.ones(40, 40), torch.ones(40, 40))
    with pytest.raises(CompilerError, match="no kernel for matmul"):
        build_host_program(program, CudaLaunches(program, torch.device("cpu")))


def test_a_bound_on_indices_takes_a_signed_scalar_by_its_magnitude():
    size, shift = ix.Symbol("size"), ix.Symbol("shift", low=None)
    bound = _with_absolute_scalars(3 * shift + size)
    assert [ix.specialize(bound, {"size": 10, "shift": each}) for each in (-4, 4)] == [22, 22]
