"""Untested releases take the plain ways, and code is made for the processor and the cores that are really there."""

import functools
import os
import subprocess
import sys
from unittest import mock

import llvmlite
import pytest
import torch
from torch import nn

import firesteel
from firesteel.cache import store
from firesteel.compare import reruns
from firesteel.compare.reruns import WithNoise
from firesteel.guards import checker, snapshot
from firesteel.llvm import codegen, machine
from firesteel.platform import current_platform, linux
from firesteel.runtime.cpu import pools
from firesteel.runtime.polyfills import stdlib
from firesteel.support import tested
from firesteel.support.tested import Shortcut
from firesteel.torch_api import unsafe
from firesteel.torch_api.fakes.mode import FakeMode


def run_python(source, **variables):
    done = subprocess.run([sys.executable, "-c", source], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def small_model():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 256))


@pytest.mark.parametrize(
    "version, series",
    [("2.13.0+cpu", "2.13"), ("2.13.1", "2.13"), ("2.130.0", "2.130"), ("2.13.0a0+git1", None), ("2.13.0.dev1", None)],
)
def test_only_a_release_belongs_to_its_series(version, series, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert tested.series_of("torch") == series


@pytest.fixture
def unknown_releases(monkeypatch):
    probes = (unsafe._metadata, unsafe._indirect, unsafe.handle_offset)
    monkeypatch.setattr(torch, "__version__", "3.99.0")
    monkeypatch.setattr(llvmlite, "__version__", "0.99.0")
    for probe in probes:
        probe.cache_clear()
    firesteel.reset()
    yield
    firesteel.reset()
    for probe in probes:
        probe.cache_clear()


def test_unknown_releases_are_compiled_without_raw_memory(unknown_releases, monkeypatch):
    monkeypatch.setattr(codegen, "_emit_unlocked", None)
    monkeypatch.setattr(codegen, "BATCH_CHARACTERS", 1)
    codegen._compiled.clear()
    model, x = small_model(), torch.randn(512, 4)
    fast = firesteel.compile(model)
    for rows in (512, 512, 512, 512, 300, 400):
        ours, eager = (torch.autograd.grad(each(x[:rows]).sum(), model[0].weight) for each in (fast, model))
        torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3)
    stats = firesteel.stats()
    assert stats["kernels"] and stats["functions_compiled"] and not stats["reruns"] and not stats["guard_snapshots"]
    assert pools.recycled_bytes() == 0 and FakeMode().has_symbols
    assert unsafe.handle_offset() == 0 and unsafe.metadata_fields(x) is None and unsafe.storage_state(x) is None


def test_unknown_releases_keep_torchs_own_reasoning_about_sizes(unknown_releases, monkeypatch):
    monkeypatch.setattr("firesteel.capture.tensors.recording.single_row.OneOrMore", None)
    monkeypatch.setattr("firesteel.torch_api.divisions._like", None)
    fast = firesteel.compile(lambda x: x + (x.shape[1] + 1) // 2 % 3, dynamic=True, fullgraph=True, backend="eager")
    assert [fast(torch.zeros(size))[0, 0] for size in [(1, 3), (2, 5), (3, 7)]] == [2, 0, 1]
    assert firesteel.stats()["graphs"] == 2


def test_an_unusual_python_checks_its_guards_in_python(monkeypatch):
    monkeypatch.setitem(tested.TESTED, Shortcut.GUARD_TABLE, {"python": ()})
    monkeypatch.setattr("firesteel.runtime.segment.Checker", None)
    model, x = small_model().requires_grad_(False), torch.randn(2, 4)
    fast, before = firesteel.compile(model), firesteel.stats()
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x))
    assert (firesteel.stats() - before)["graphs"] == 1


def test_an_unusual_python_has_cached_functions_called(monkeypatch):
    monkeypatch.setitem(tested.TESTED, Shortcut.LRU_CACHES, {"python": ()})
    monkeypatch.setattr("firesteel.capture.cached_calls.can_read_lru_caches", unsafe.can_read_lru_caches.__wrapped__)
    monkeypatch.setattr(stdlib, "lru_cache_fields", None)
    scale = functools.lru_cache(lambda n: n + 1)
    fast, before = firesteel.compile(lambda x: x.abs() * scale(2)), firesteel.stats()
    assert [fast(torch.ones(())).item() for _ in range(3)] == [3] * 3
    assert scale.cache_info()[:2] == (2, 1) and (firesteel.stats() - before)["graphs"] == 2


WITHOUT_PRIVATE_NAMES = """
import sys, types, warnings, torch

class Bare(types.ModuleType):
    def __getattribute__(self, name):
        is_private = name.startswith("_") and not name.startswith("__") and name != "_C"
        if is_private and sys._getframe(1).f_globals["__name__"].startswith("firesteel"):
            raise AttributeError(name)
        return super().__getattribute__(name)

for module in (torch, torch._C, torch._ops, torch.autograd):
    module.__class__ = Bare
sys.modules["torch._ops"] = types.ModuleType("torch._ops")
import firesteel
sys.modules["torch._ops"] = torch._ops

with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    assert firesteel.compile(torch.sin) is torch.sin is firesteel.compile(torch.sin)
print(*[each.message for each in said], len(said))
"""


@pytest.mark.slow
def test_a_torch_without_its_private_names_runs_eagerly():
    said = run_python(WITHOUT_PRIVATE_NAMES)
    assert "torch._C._is_tracing" in said and said.endswith("so everything runs eagerly. 1\n")


def call_often(model):
    firesteel.reset()
    fast = firesteel.compile(model.requires_grad_(False))
    for _ in range(40):
        torch.testing.assert_close(fast(torch.ones(2, 4)), model(torch.ones(2, 4)))


@pytest.mark.parametrize("threads", [1, 2])
def test_an_error_in_a_snapshot_is_a_fault(threads, monkeypatch):
    monkeypatch.setattr(checker, "is_only_thread", lambda: threads == 1)
    monkeypatch.setattr(snapshot, "Snapshot", mock.Mock(side_effect=KeyError("planted")))
    with pytest.raises(firesteel.CompilerError, match="snapshot.*planted"):
        call_often(small_model())
    monkeypatch.setenv("FIRESTEEL_STRICT", "0")
    with pytest.warns(firesteel.FiresteelWarning, match="checked on each call") as said:
        call_often(small_model())
    assert len(said) == 1


def test_a_guard_that_fails_during_a_snapshot_is_no_fault(monkeypatch):
    monkeypatch.setattr(snapshot, "Snapshot", mock.Mock(side_effect=snapshot.GuardFails))
    call_often(small_model())
    assert snapshot.Snapshot.call_count > 1


GATHER = """
define <4 x float> @f(<4 x ptr> %p, <4 x i1> %m) {
  %v = call <4 x float> @llvm.masked.gather.v4f32.v4p0(<4 x ptr> %p, i32 4, <4 x i1> %m, <4 x float> zeroinitializer)
  ret <4 x float> %v
}
define <4 x i32> @g(<4 x i32> %a, <4 x i32> %b) {
  %q = sdiv <4 x i32> %a, %b
  ret <4 x i32> %q
}
"""
NARROW = "define <16 x half> @f(<16 x float> %x) {\n%h = fptrunc <16 x float> %x to <16 x half>\nret <16 x half> %h\n}"
AVX512 = dict.fromkeys(machine.AVX512_FEATURES, True)


@pytest.mark.parametrize(
    "triple, cpu, features, text, instruction",
    [
        ("aarch64-unknown-linux-gnu", "neoverse-v2", {"neon": True, "lse": True}, GATHER, "ptrue"),
        ("x86_64-unknown-linux-gnu", "sapphirerapids", AVX512 | {"avx512fp16": False}, NARROW, "vcvtps2phx"),
    ],
    ids=["sve", "avx512fp16"],
)
def test_features_that_the_system_hides_are_not_used(triple, cpu, features, text, instruction, monkeypatch, capfd):
    for name, answer in {"process_triple": triple, "host_cpu_name": cpu, "host_cpu_features": features}.items():
        monkeypatch.setattr(machine.llvm, f"get_{name}", lambda answer=answer: answer)

    def assembly(target):
        with codegen._borrowed_target(target) as emitter:
            return emitter.emit_assembly(codegen._parsed(text, target))

    host = machine.host.__wrapped__()
    assert instruction not in assembly(host)
    assert instruction in assembly(machine.replace(host, cpu=cpu, absent=frozenset()))
    assert capfd.readouterr().err == ""  # LLVM knows each name


@pytest.mark.parametrize(
    "membership, files, quotas",
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [2]),
        ("0::/", {"cpu.max": "50000 100000"}, [0]),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/pod/x",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            [4],
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("0::/", {}, []),
    ],
)
def test_quotas_of_control_groups(membership, files, quotas, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert linux._quotas(tmp_path / "membership", tmp_path) == quotas
    monkeypatch.setattr(linux, "_quotas", lambda *paths: quotas)
    monkeypatch.setattr(linux, "_processors", lambda: 3)
    assert current_platform().cores() == {2: 2, 0: 1}.get(min(quotas, default=3), 3)


@pytest.mark.slow
def test_cores_are_counted_although_openmp_has_bound_the_thread():
    source = "import torch; torch.ones(1 << 20).sum(); from firesteel.platform import linux; print(linux._processors())"
    assert int(run_python(source, OMP_PROC_BIND="true")) == len(os.sched_getaffinity(0))


def test_the_cache_key_has_the_version_of_triton(tmp_path, monkeypatch):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").write_text("__version__ = '3.99.1'\nraise ImportError\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    assert store._fixed_parts.__wrapped__()["Triton"] == "3.99.1"


@pytest.mark.parametrize("sign", [1, -1])
def test_noise_never_pushes_a_probability_out_of_its_range(sign):
    logits, targets = torch.tensor([40.0, -40.0] * 32), torch.tensor([1.0, 0.0] * 32)
    with WithNoise(1, sign):
        loss = nn.functional.binary_cross_entropy(logits.sigmoid(), targets * 1.0)
    assert 0 <= loss < 1e-3


def test_a_disturbed_index_never_reaches_a_device(monkeypatch):
    monkeypatch.setattr(reruns, "_is_on_a_device", lambda tensor: True)
    on_the_device = []

    class Device(torch.utils._python_dispatch.TorchDispatchMode):
        _should_skip_dynamo = classmethod(lambda cls: False)

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            on_the_device.append(op)
            return op(*args, **kwargs or {})

    table, almost_four = torch.ones(4, 2), torch.full((64,), 4 - 2.0**-21)
    with Device(), WithNoise(1, 1):
        nn.functional.embedding(torch.tensor([3]), table)
        with pytest.raises(IndexError):
            nn.functional.embedding((almost_four * 1).long(), table)
    assert on_the_device.count(torch.ops.aten.embedding.default) == 1
