"""Which graphs go to the CUDA target, and what is made of them. Fake tensors do, so this needs no Triton or GPU."""

import importlib.util

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from firesteel.options import Options
from firesteel.report.logs import captured
from firesteel.runtime.cuda.blocks import Form, Order, choose
from firesteel.targets import cuda
from firesteel.targets.cuda.compile import compile_graph

CPU, GPU, OTHER_GPU = map(torch.device, ("cpu", "cuda:0", "cuda:1"))
aten = torch.ops.aten


@pytest.mark.parametrize(
    "devices, has_triton, capability, hint",
    [
        ({CPU, OTHER_GPU, GPU}, True, (8, 0), None),
        ({GPU}, False, (9, 0), "firesteel[cuda]"),
        ({GPU}, True, (7, 5), "has 7.5"),
        ({CPU, torch.device("mps")}, True, (9, 0), "not for mps"),
    ],
)
def test_a_graph_without_kernels_gets_a_hint(devices, has_triton, capability, hint, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: has_triton or None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with captured("perf_hints") as texts:
        assert cuda.device_for(devices) == (None if hint else GPU)
    assert [hint in text for text in texts] == [True] * bool(hint)


def test_products_and_the_cpus_share_of_a_mixed_graph_stay_in_aten():
    def mixed(x, weight, on_cpu):
        moved = aten._to_copy.default(aten.exp.default(on_cpu), device=GPU)
        return (aten.mul.Tensor(aten.sin.default(aten.mm.default(x, weight)), moved),)

    with FakeTensorMode():
        inputs = torch.empty(4, 8, device=GPU), torch.empty(8, 8, device=GPU), torch.empty(8)
    with captured("cudagraphs") as texts:
        source = compile_graph(
            make_fx(mixed, tracing_mode="fake")(*inputs), Options(mode="reduce-overhead"), GPU
        ).source
    host = source.partition("def run(")[2]
    assert all(name in host for name in ("_aten_exp(", "_aten_mm(", "_aten__to_copy(", "with on_device("))
    assert host.count("launch_kernel") == 1 and "libdevice.sin" in source and "libdevice.exp" not in source
    assert "Replayed" not in source and "uses a tensor on cpu" in texts[0]


def test_changing_sizes_compile_few_variants():
    sizes = [int(1.3**power) for power in range(70)]
    for along_rows in (False, True):
        chosen = {choose(Form(False, along_rows, Order.FREE), x, r, False, True) for x in sizes for r in sizes}
        assert len(chosen) <= 8 and all(each.across * each.shares <= 4096 for each in chosen)
