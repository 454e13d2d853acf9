"""The whole path from Python to a kernel, on AArch64. `make test-arm` runs these on each of its processors."""

import copy
import mmap
import os
import platform

import pytest
import torch
from native_harness import thread_count
from torch import nn

import firesteel
from firesteel.llvm import machine
from firesteel.platform import Image, Library, current_platform
from firesteel.runtime.cpu import binding
from firesteel.runtime.cpu.timing import time_kernels
from firesteel.torch_api import unsafe

pytestmark = pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="it needs AArch64")
is_emulated_macos = hasattr(current_platform(), "calls")


@pytest.fixture(autouse=True)
def two_threads():
    firesteel.reset()
    with thread_count(2):
        yield


def test_every_fast_path_finds_its_functions_and_layouts():
    system = current_platform()
    names = {*binding.ALLOCATION, *binding.INSPECTION, *system.openmp.value, *system.mutex_functions}
    assert [name for name in names if not system.find_function(name)] == []
    assert unsafe.can_watch_objects() and unsafe.can_read_lru_caches() and unsafe.data_words(torch.ones(1))
    assert is_emulated_macos or unsafe.twister_offset()  # whose mutex is Linux's there


@pytest.mark.skipif("FIRESTEEL_TEST_PAGE" not in os.environ, reason="it needs a known processor")
def test_the_machine_is_the_one_that_is_emulated():
    host, system = machine.host(), current_platform()
    assert mmap.PAGESIZE == int(os.environ["FIRESTEEL_TEST_PAGE"])
    if is_emulated_macos:
        assert (host.system.name, host.features, host.l2) == ("macos", {"neon", "lse", "fullfp16", "dotprod"}, 3 << 20)
        assert (system.cores(), system.processor().model) == (4, "arm64 Apple M1")
    else:
        extensions = machine.ARM_EXTENSIONS.values() if "0xd4f" in system.processor().model else ()
        assert (host.system.name, host.features) == ("linux", {"neon", *extensions})


def test_new_code_is_flushed(monkeypatch):
    flushed, system = [], current_platform()
    flush = system.flush_instruction_cache
    monkeypatch.setattr(system, "flush_instruction_cache", lambda *span: flushed.append(span) or flush(*span))
    library = Library(Image(bytes(70_000), {}, {}))
    assert flushed == [(library.start, 70_000)] and library.start % mmap.PAGESIZE == 0
    assert system.system == "macos" or system.find_function("__clear_cache")


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.1, activation="gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens):
        logits = self.head(self.layers(self.embedding(tokens[:, :-1])))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def test_a_small_transformer_trains_as_in_eager():
    def train(model, call):
        losses = []
        torch.manual_seed(1)
        for _ in range(3):
            losses.append(call(torch.randint(50, (4, 25))))
            for parameter, gradient in zip(model.parameters(), torch.autograd.grad(losses[-1], model.parameters())):
                parameter.data -= 0.1 * gradient
        return losses, list(model.parameters()), torch.get_rng_state()

    eager = LanguageModel()
    model = copy.deepcopy(eager)
    found = train(model, firesteel.compile(model, fullgraph=True))
    torch.testing.assert_close(found, train(eager, eager), rtol=1e-4, atol=1e-5)
    counts = firesteel.stats()
    assert counts["kernels"] and not counts["graphs_run_as_captured"] and not counts["reruns"]
    assert is_emulated_macos or counts["samplers_verified"]


def test_a_team_writes_a_result_of_several_huge_pages_and_is_timed():
    function = lambda x, y: (x * y).cumsum(1)
    x, y = torch.randint(9, (900, 1), dtype=torch.int64), torch.randint(9, (700,), dtype=torch.int64)
    fast = firesteel.compile(function, fullgraph=True)
    fast(x, y)
    with time_kernels() as times:
        assert torch.equal(fast(x + 1, y), function(x + 1, y))
    assert times and all(each.seconds > 0 for each in times)
    assert not is_emulated_macos or all(map(current_platform().calls, ("teams", "sleeps", "flushes")))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_and_subnormals_are_eagers(dtype):
    function = lambda x, a, b: (x.to(dtype), x.double().to(dtype).float(), a @ b)
    x = torch.tensor([0.0, -0.0, 1e-40, 6e-8, 3e-8, 1 + 2**-8, 1 + 2**-11, 65520, 3.4e38, torch.inf, torch.nan] * 3)
    a, b = torch.full((8, 16), torch.finfo(dtype).tiny / 4, dtype=dtype), torch.full((16, 16), 2.0, dtype=dtype)
    fast = firesteel.compile(function, fullgraph=True)
    fast(torch.ones_like(x), torch.ones_like(a), b)
    torch.testing.assert_close(fast(x, a, b), function(x, a, b), rtol=0, atol=0, equal_nan=True)
    assert firesteel.stats()["kernels"]


@pytest.mark.parametrize("rows", [1, 40])
def test_large_bfloat16_products_treat_subnormals_as_eager_does(rows):
    a, b = torch.full((rows, 96), 2.0**-130, dtype=torch.bfloat16), torch.full((64, 96), 2.0**20, dtype=torch.bfloat16)
    fast = firesteel.compile(lambda a, b: a @ b.T, fullgraph=True)
    fast(torch.ones_like(a), b)
    if is_emulated_macos:
        assert fast(a, b).unique().item() == 96 * 2.0**-110  # this eager is Linux's
    else:
        assert torch.equal(fast(a, b), a @ b.T)
