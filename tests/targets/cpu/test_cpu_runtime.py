"""A native call as its caller sees it: a transaction, safe among threads, loadable from plain data."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu_harness import SYSTEM_IMPORTS, load, lowered, pointwise_program, runnable_machines
from native_harness import thread_count
from torch.nn import functional as F

from firesteel import stats
from firesteel.errors import CompilerError, OptionError
from firesteel.llvm import codegen, machine
from firesteel.loops import ir
from firesteel.options import Options
from firesteel.platform import Image, Library, current_platform
from firesteel.runtime.cpu import binding, pools
from firesteel.runtime.ops import host_support
from firesteel.targets.cpu.compile import compile_program

OPTIONAL_IMPORTS = current_platform().openmp.value | binding.ALLOCATION | binding.INSPECTION


def layers(x, count):
    for _ in range(count):
        x = (x - x.mean(0)).softmax(1)
    return x


def test_code_follows_distinct_kernels_and_not_depth():
    x = torch.randn(40, 50)
    shallow, deep = (compile_program(lowered(lambda x: layers(x, count), x), Options()) for count in (3, 12))
    assert len(deep.native.runs) == 1
    assert deep.native.image == shallow.native.image
    torch.testing.assert_close(deep.load()(x), (layers(x, 12),))


def test_object_code_is_reused_in_a_process_and_from_the_disk():
    def compiled_functions(function):
        before, x = stats(), torch.randn(30, 70)
        torch.testing.assert_close(load(lowered(function, x))(x)[0], function(x))
        return (stats() - before)["functions_compiled"]

    codegen._compiled.clear()
    assert compiled_functions(lambda x: layers(x, 1)) > 5
    assert compiled_functions(lambda x: layers(x, 1).cumsum(0)) in (1, 2)  # not the executor, nor the mean
    codegen._compiled.clear()
    assert compiled_functions(lambda x: layers(x, 1)) == 0


def test_llvm_runs_on_several_threads(monkeypatch):
    def function(x):
        return [getattr(x[size:], name)() for size, name in enumerate(("sin", "exp", "erf", "log", "tanh", "atan"))]

    monkeypatch.setattr(codegen, "BATCH_CHARACTERS", 1)
    codegen._compiled.clear()
    x = torch.rand(100)
    with thread_count(4):
        run = load(lowered(lambda x: tuple(function(x)), x))
    torch.testing.assert_close(list(run(x)), function(x))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("firesteel")]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("between", [torch.neg, torch.linalg.matrix_exp], ids=["one run", "two runs"])
def test_a_failed_call_leaves_its_inputs_as_they_were(between, count):
    def step(cache, total, slots, values, picks):
        cache.index_copy_(0, slots, values)
        total.add_(1)
        return between(cache[:4, :4])[picks]

    cache, total, values = torch.randn(9, 40_000), torch.zeros(300_000), torch.randn(3, 40_000)
    good, bad = torch.tensor([1, 3, 2]), torch.tensor([1, 1, 9])
    run = load(lowered(step, cache, total, good, values, good.clone()))
    before = cache.clone(), total.clone()
    with thread_count(count):
        for slots, picks in ((bad, good), (good, bad)):
            with pytest.raises(host_support.KernelError):
                run(cache, total, slots, values, picks)
            torch.testing.assert_close((cache, total), before, rtol=0, atol=0)
            assert cache._version == total._version == 0
        (result,) = run(cache, total, good, values, good)
    torch.testing.assert_close((result, cache, total), (step(*before, good, values, good), *before))
    assert cache._version == total._version == 1


def test_an_exception_in_aten_undoes_earlier_writes():
    def step(cache, slots, values):
        cache.index_copy_(0, slots, values)
        return torch.multinomial(cache.sum(0), 1)

    cache, slots = torch.ones(4, 8), torch.tensor([2])
    run = load(lowered(step, cache, slots, torch.ones(1, 8)))
    with pytest.raises(RuntimeError, match="probability"):
        run(cache, slots, torch.full((1, 8), -9.0))
    assert cache.eq(1).all()


def test_a_zero_divisor_fails_the_call_and_does_not_trap():
    a, b = torch.tensor([-(2**63), 7, 7]), torch.tensor([-1, 2, 1])
    run = load(lowered(lambda a, b: a // b, a, b))
    assert run(a, b)[0].tolist() == [-(2**63), 3, 7]
    with pytest.raises(host_support.KernelError):
        run(a, b - 1)


def test_many_threads_call_one_program():
    inputs = [torch.randn(300, 400) for _ in range(6)]
    run = load(lowered(lambda x: layers(x * 50, 2), inputs[0]))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(run, inputs * 5))
    torch.testing.assert_close(results, [(layers(x * 50, 2),) for x in inputs] * 5)


def test_calls_share_memory_one_after_the_other_and_never_at_once():
    pools.release()
    outer, inner = host_support.take(1000), host_support.take(1000)
    assert outer.address != inner.address
    host_support.give_back(inner)
    assert host_support.take(500) is inner


def test_results_are_ordinary_tensors():
    run, x = load(pointwise_program(["neg"], torch.float32)), torch.randn(5)
    (result,) = run(5, x)
    assert type(result) is torch.Tensor and not result.is_inference() and result._version == 0
    assert result.resize_(1000).shape == (1000,)
    with torch.inference_mode():
        assert run(5, x)[0].is_inference()
    assert run(0, x[:0])[0].shape == (0,)


def test_bad_arguments_raise():
    run = load(pointwise_program(["neg"], torch.float32))
    with pytest.raises(AttributeError):
        run(5, None)
    with pytest.raises(OverflowError):
        run(2**70, torch.ones(1))
    with pytest.raises((MemoryError, RuntimeError)):
        run(2**60, torch.ones(1))


def test_without_torchs_c_interface_or_openmp(monkeypatch):
    missing, find = OPTIONAL_IMPORTS, current_platform().find_function
    monkeypatch.setattr(current_platform(), "find_function", lambda name: 0 if name in missing else find(name))
    x = torch.randn(500_000)
    assert torch.equal(*load(pointwise_program(["neg"], torch.float32))(len(x), x), -x)


def test_code_lives_as_long_as_its_function():
    def libraries():
        gc.collect()
        return sum(type(each) is Library for each in gc.get_objects())

    artifact = compile_program(pointwise_program(["neg"], torch.float32), Options())
    before, run = libraries(), artifact.load()
    assert libraries() > before and run(1, torch.ones(1))[0].item() == -1
    del run
    assert libraries() == before


def test_another_process_loads_an_artifact_with_no_compiler():
    x = torch.arange(600_000.0).view(600, 1000) / 1e5
    artifact = compile_program(lowered(lambda x: layers(x, 1), x), Options())
    script = f"""
import os, signal, sys, torch
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.cpu.binding import EncodedRun, Image, NativeCode
run = Artifact({artifact.source!r}, native={artifact.native!r}).load()
x = torch.arange(600_000.0).view(600, 1000) / 1e5
assert torch.allclose(run(x)[0], (x - x.mean(0)).softmax(1))
assert not [name for name in sys.modules if name.startswith(("llvmlite", "firesteel.targets", "firesteel.loops"))]
torch.set_num_threads(3)
run(x)
if not hasattr(os, "fork"):
    sys.exit()
if not os.fork():  # OpenMP's threads are gone in the child, and must not be waited for
    signal.alarm(200)
    is_right = run(x)[0].isfinite().all()
    torch.set_num_threads(1)  # as a DataLoader's worker does
    os._exit(int(not (is_right and run(x)[0].isfinite().all())))
assert os.wait()[1] == 0 and torch.get_num_threads() == 3 and run(x)[0].isfinite().all()
"""
    subprocess.run([sys.executable, "-"], input=script.encode(), check=True, timeout=300)


@pytest.mark.parametrize(
    "target",
    [*machine.GENERIC.values(), machine.generic("avx2", "windows")],
    ids=lambda target: f"{target.name}-{target.system.name}",
)
def test_code_calls_only_what_every_host_has(target):
    def everything(x, i):
        halves = [(x.to(dtype) * 2).double().to(dtype) for dtype in (torch.float16, torch.bfloat16)]
        rounded = x.round() + x.floor() + x.ceil() + x.trunc() + x.sqrt() + x.fmod(3) + F.gelu(x) + x.sin() + x.atan()
        return *halves, rounded, rounded.double().round().long() // i, i.half(), x @ x.T, x.softmax(0), x * 0

    program = lowered(everything, torch.ones(70, 70), torch.ones(70, dtype=torch.int64))
    code = compile_program(program, Options(), target).native
    library = ir.LIBRARY_MATH | {"sin", "cos", "fmod"}
    others = {name for name in code.image.imports if not name.startswith("Py")}
    assert others <= library | OPTIONAL_IMPORTS | SYSTEM_IMPORTS[target.system.name] | {
        "madvise",
        "pthread_setspecific",
    }


def test_a_missing_function_is_an_error_and_not_a_crash():
    with pytest.raises(CompilerError, match="__no_such_helper"):
        Library(Image(bytes(16), {"__no_such_helper": 8}, {}))


def test_the_instruction_set_can_be_narrowed(monkeypatch):
    for each in runnable_machines():
        monkeypatch.setenv("FIRESTEEL_CPU", each.name)
        assert machine.current().vector_bytes == each.vector_bytes
    monkeypatch.setenv("FIRESTEEL_CPU", "mmx")
    with pytest.raises(OptionError, match=machine.host().name):
        machine.current()
