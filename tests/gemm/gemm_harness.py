"""Compiles a function from its ATen graph on, and holds the result to eager's in float64."""

import re
from dataclasses import replace

import torch
from native_harness import thread_count
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from firesteel.llvm import codegen, machine
from firesteel.loops import ir
from firesteel.loops.ir.printer import format_program
from firesteel.loops.lowering import lower
from firesteel.options import Options
from firesteel.targets.cpu.compile import compile_program
from firesteel.targets.cpu.description import describe
from firesteel.targets.cpu.gemm import microkernel
from firesteel.targets.cpu.gemm.prepack import pack_constants
from firesteel.targets.cpu.kernel_set import KernelSet
from firesteel.torch_api.fakes.mode import FakeMode

TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
WITH_WINOGRAD = Options(freeze=True)
HOST = machine.host()
AVX2 = replace(machine.GENERIC["avx2"], system=HOST.system) if HOST.is_x86 else machine.GENERIC["avx2"]
# Both widths run on either kind of x86: LLVM splits vectors that are wider than the processor's.
WIDE = HOST if HOST.name == "avx512" else replace(HOST, name="avx512", vector_bytes=64, registers=32, l2=1 << 20)
TARGETS = [HOST] if not HOST.is_x86 else [replace(AVX2, l2=1 << 19) if HOST is WIDE else HOST, WIDE]


def with_mmla(monkeypatch):
    """Give a target with Arm's matrix instructions. A host that lacks them does their sums term by term."""
    if HOST.features >= {"bf16", "dotprod", "i8mm"}:
        return HOST

    def emulated(row):
        lefts, rights = ([0, 0, 1, 1], [0, 1, 0, 1]) if row.lanewise else (range(4), range(4))

        def emit(b, left, right, sums):
            for term in range(row.kr):
                pick = lambda x, words: b.shuffle(x, x, [word * row.kr + term for word in words]).to(sums.dtype)
                sums = b.fma(pick(left, lefts), pick(right, rights), sums)
            return sums

        return replace(row, features=(), emit=emit, lanewise=row.lanewise and emulated(row.lanewise))

    arm = replace(machine.GENERIC["neon"], features=frozenset({"bf16", "dotprod", "i8mm"}))
    rows = [emulated(row) if row.features else row for row in microkernel.Microkernel.all_on(arm)]
    monkeypatch.setattr(microkernel, "MICROKERNELS", rows)
    return replace(TARGETS[0], vector_bytes=16, registers=32)


def lowered(function, inputs, *, symbolic=False, static=(), target=None, options=Options()):
    """With `symbolic`, every size above 1 is a symbol, but for those in `static`."""
    function(*inputs)  # eager accepts them
    mode, fakes = FakeMode(ShapeEnv()), []
    mode.allow_non_fake_inputs = True
    for each in inputs:
        kinds = [DimDynamic.DUCK if symbolic and size not in static else DimDynamic.STATIC for size in each.shape]
        fakes.append(mode.from_tensor(each.detach(), symbolic_context=StatelessSymbolicContext(kinds)))
    places = {}
    for position, fake in enumerate(fakes):
        for kind, numbers in (("size", fake.shape), ("stride", fake.stride())):
            for axis, size in enumerate(numbers):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    places.setdefault(size.node.expr, (size, position, kind, axis))
    sizes = [size for size, *_ in places.values()]

    def flat(*arguments):
        results = function(*arguments[len(sizes) :])
        return tuple(each.clone() for each in (results if isinstance(results, tuple | list) else [results]))

    with torch.no_grad():
        graph = make_fx(flat, tracing_mode="symbolic" if symbolic else "fake")(*sizes, *fakes)
    graph.graph.eliminate_dead_code()
    arguments = lambda real: [*[getattr(real[at], kind)(axis) for _, at, kind, axis in places.values()], *real]
    cpu = describe(target)
    with_thin_gemms = replace(cpu, gemm=replace(cpu.gemm, thin_depth=0))  # as symbolic sizes may turn out to be
    return lower(graph, options, with_thin_gemms), arguments


def compiled(function, inputs, *, symbolic=False, static=(), target=None, options=Options()):
    """Fails if any tensor operation is left to ATen. The result's `program` is the loop IR."""
    program, arguments = lowered(function, inputs, symbolic=symbolic, static=static, target=target, options=options)
    assert any(isinstance(step, ir.Contract) for step in program.steps), format_program(program)
    assert [step.target for step in program.steps if isinstance(step, ir.Call) and "aten" in str(step.target)] == [], (
        format_program(program)
    )
    native = compile_program(program, options, target).load()

    def run(*real):
        return native(*arguments(real))

    run.program = program
    return run


def assembly(function, inputs, target):
    kernels = KernelSet(target, Options())
    for step in pack_constants(lowered(function, inputs, target=target)[0], target).steps:
        kernels.emit(step)
    with codegen._borrowed_target(kernels.module.machine) as emitter:
        return emitter.emit_assembly(codegen._parsed(str(kernels.module), kernels.module.machine))


def inner_loop(text, instruction):
    """The basic block of some assembly that has the most of an instruction."""
    text = re.sub(r"^\s+(#|//)[A-Z_]+\n", "", text, flags=re.MULTILINE)  # the marks around empty assembly
    blocks = re.split(r"^\.LBB|^\s+(?:j\w+|b\.\w+)\s.*$", text, flags=re.MULTILINE)
    return max(blocks, key=lambda block: len(re.findall(instruction, block)))


def assert_matches(got, function, inputs):
    with torch.no_grad():
        eager = function(*inputs)
        exact = function(*[each.double() if each.is_floating_point() else each for each in inputs])
    eager, exact = ([each] if isinstance(each, torch.Tensor) else each for each in (eager, exact))
    for ours, like, want in zip(got, eager, exact, strict=True):
        assert (ours.dtype, ours.shape) == (like.dtype, like.shape)
        error = TOLERANCES[like.dtype] * max(want.nan_to_num(0, 0, 0).abs().max().item(), 1.0)
        torch.testing.assert_close(ours.double(), want, rtol=0, atol=error, equal_nan=True)


def check(function, *inputs, threads=2, **settings):
    run = compiled(function, inputs, **settings)
    with thread_count(threads):
        assert_matches(run(*inputs), function, inputs)
    return run


def random(*sizes, dtype=torch.float32, layout="rows"):
    """Random values. Where the layout leaves gaps, they hold NaN, which shows any read of them."""
    values = torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes))).to(dtype)
    if layout == "columns":
        return values.mT.contiguous().mT
    if layout == "channels":
        return values.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout in ("padded", "spaced"):
        step = 2 if layout == "spaced" else 1
        memory = torch.full((*sizes[:-1], sizes[-1] * step + 3), torch.nan, dtype=dtype)
        return memory[..., : sizes[-1] * step : step].copy_(values)
    return values


def weight(*sizes, **kind):
    return torch.nn.Parameter(random(*sizes, **kind), requires_grad=False)
