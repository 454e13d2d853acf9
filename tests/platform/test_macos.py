"""The port to macOS, as far as another system can check it. `make test-arm` supplies its files, and runs its code."""

import ctypes
import mmap
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from firesteel.guards import native_loop
from firesteel.llvm import codegen, machine
from firesteel.llvm.function import Module
from firesteel.loops.lowering import lower
from firesteel.options import Options
from firesteel.platform.interface import OpenMP, Processor
from firesteel.targets.cpu.description import describe
from firesteel.targets.cpu.executor.cpython_entry import cpython_binding
from firesteel.targets.cpu.executor.thread_pools import POOLS
from firesteel.targets.cpu.gemm import autotune
from firesteel.targets.cpu.kernel_set import KernelSet
from firesteel.targets.cpu.sampling.samplers import emit_sampler

pytestmark = pytest.mark.posix
FILES = os.environ.get("FIRESTEEL_TEST_MACOS")
with_its_files = pytest.mark.skipif(not FILES, reason="`make test-arm` fetches the files of macOS")
MAC = machine.generic("neon", "macos")
MATH = "exp expm1 log log1p erf erfc sin cos tan asin atan sinh cosh tanh asinh acosh lgamma round".split()


@pytest.fixture
def macos():
    from firesteel.platform import macos

    macos._sysctl.cache_clear()
    yield macos
    macos._sysctl.cache_clear()


def kernels(function, *inputs, target=MAC):
    emitted = KernelSet(target, Options())
    for step in lower(make_fx(function, tracing_mode="fake")(*inputs), Options(), describe(target)).steps:
        emitted.emit(step)
    return emitted.module


def assembly(module):
    with codegen._borrowed_target(module.machine) as emitter:
        return emitter.emit_assembly(codegen._parsed(str(module), module.machine))


def test_x18_is_left_to_the_system():
    inputs = torch.randn(200, 64), torch.randn(64, 64)
    linear = lambda x, weight: (F.linear(x, weight),)
    linux, mac = (kernels(linear, *inputs, target=each) for each in (machine.GENERIC["neon"], MAC))
    assert re.search(r"\b[xw]18\b", assembly(linux)) and not re.search(r"\b[xw]18\b", assembly(mac))


def test_code_is_written_only_while_the_thread_may_write_it(macos, monkeypatch):
    events, pages = [], mmap.mmap(-1, 4)
    system = mock.Mock(
        pthread_jit_write_protect_np=lambda is_on: events.append((is_on, pages[:])),
        sys_icache_invalidate=lambda start, size: events.append(ctypes.string_at(start, size.value)),
    )
    monkeypatch.setattr(mmap, "mmap", mapper := mock.Mock(return_value=pages))
    monkeypatch.setattr(macos, "libc", system)
    monkeypatch.setattr(macos, "libc_with_gil", system)
    assert macos.MacOS().map_code(b"code") is pages and mapper.call_args.kwargs["flags"] & 0x800
    assert events == [(False, bytes(4)), (True, b"code"), b"code"]


def test_without_the_entitlement_for_jit_pages_code_is_mapped_as_on_linux(macos, monkeypatch):
    monkeypatch.setattr(mmap, "mmap", mock.Mock(side_effect=[OSError(), pages := mmap.mmap(-1, 4)]))
    monkeypatch.setattr(macos, "libc", system := mock.Mock())
    assert macos.MacOS().map_code(b"code") is pages and pages[:] == b"code"
    system.sys_icache_invalidate.assert_called_once()


def test_a_release_that_lacks_every_sysctl_gets_the_baseline(macos, monkeypatch):
    monkeypatch.setattr(macos, "libc", mock.Mock(sysctlbyname=lambda *_: -1))
    mac = macos.MacOS()
    assert (mac.processor().features, mac.cache_sizes(), mac.cores()) == ([], {}, os.cpu_count())


@pytest.mark.parametrize("has_onednn", [False, True])
def test_bfdot_serves_only_where_eager_uses_it_too(has_onednn, monkeypatch):
    monkeypatch.setattr(type(machine.current_platform()), "processor", lambda _: Processor("", ["bf16", "sve", "i8mm"]))
    monkeypatch.setattr(machine.current_platform(), "system", "macos")
    monkeypatch.setattr(machine, "torch", mock.Mock(**{"backends.mkldnn.is_available.return_value": has_onednn}))
    assert machine._arm_host().features == {"neon", "i8mm", *["bf16"] * has_onednn}


def test_large_float_products_are_raced_against_accelerate(monkeypatch):
    monkeypatch.setattr(autotune, "_remembered", lambda *_: True)
    asks = lambda dtype, rows=64, target=MAC: describe(target).prefers_aten(dtype, (rows, 256, 256), False)
    assert asks(torch.float32) and asks(torch.float64)
    assert not (asks(torch.bfloat16) or asks(torch.float32, 1) or asks(torch.float32, target=machine.GENERIC["neon"]))


# Against the files of the real system


@pytest.fixture(scope="module")
def everything():
    """A module with each kind of code that calls out of its image."""

    def math(x, y):
        casts = [x.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.int64)]
        return *[getattr(torch, name)(x) for name in MATH], x.fmod(y), x % y, x**y, x.atan2(y), x.hypot(y), *casts

    module = Module(MAC)
    module.include(cpython_binding(MAC, POOLS[OpenMP.LLVM]))
    for dtype in (torch.float32, torch.float64):
        module.include(kernels(math, *torch.ones(2, 99, dtype=dtype)))
    emit_sampler(module, "exponential", torch.float32)
    with mock.patch.object(native_loop, "machine_code", module.include):
        native_loop.guard_loop.__wrapped__(MAC)
    return module


def c_declarations(module):
    return {name: text for name, text in module.declarations.items() if not name.startswith("llvm.")}


@with_its_files
def test_the_real_system_exports_all_that_is_imported(everything, macos):
    image = codegen.machine_code(everything)
    assert {"__ulock_wait", "__kmpc_fork_call", "PyErr_Fetch", "sinh", "fmod", "log1p"} <= set(image.imports)
    sources = "".join(Path(macos.__file__).with_name(name).read_text() for name in ("macos.py", "posix.py"))
    called = re.findall(r"\blibc(?:_with_gil)?\.(\w+)", sources)
    by_ctypes = {*called, "PyCFunction_NewEx", "_PyObject_GetDictPtr"}
    exports = set(Path(FILES, "exports.txt").read_text().split())
    assert "sysctlbyname" in by_ctypes and "gnu_get_libc_version" not in exports
    assert {*image.imports, *by_ctypes} - exports == set()


@with_its_files
def test_no_call_of_c_meets_the_differences_of_apples_convention(everything):
    """They concern narrow integers, the ninth argument on, and variadic functions."""
    headers = "".join(each.read_text(errors="replace") for each in Path(FILES, "include").rglob("*.h"))
    headers = re.sub(r"#\s*define (.*\\\n)*.*", "", headers)
    variadic = set(re.findall(r"\b(\w+)\s*\([^();{}]*\.\.\.\s*\)", headers)) | {"__kmpc_fork_call"}
    assert {"PyErr_Format", "syscall"} <= variadic
    for name, text in c_declarations(everything).items():
        assert not re.search(r"\bi(1|8|16)\b", text) and text.count(",") < 8, text
        has_only_its_format = name == "Py_BuildValue" and "," not in text
        assert ("..." in text) == (name in variadic) or has_only_its_format, text


@with_its_files
def test_constants_are_those_of_the_headers(macos):
    from firesteel.llvm.systems.macos import CLOCK_UPTIME_RAW

    def defined(header, name):
        return int(re.search(rf"{name}\b\D*(\w+)", Path(FILES, "include", "system", header).read_text())[1], 0)

    assert defined("sys/mman.h", "define MAP_JIT") == macos.MAP_JIT
    assert defined("_time.h", "_CLOCK_UPTIME_RAW") == CLOCK_UPTIME_RAW
    assert defined("pthread/pthread_impl.h", "_PTHREAD_MUTEX_SIG_init") == macos.MUTEX_SIGNATURE
    (mutex,) = macos.MacOS.unlocked_mutexes
    assert 8 + defined("sys/_pthread/_pthread_types.h", "__PTHREAD_MUTEX_SIZE__") == len(mutex)
