"""Fakes give eager's sizes, strides and dtypes, and small models need neither sympy nor torch._dynamo."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from firesteel.torch_api.fakes.inference import InputFakes
from firesteel.torch_api.fakes.mode import activated

OPERATIONS = [
    torch.add, torch.copysign, torch.eq, lambda x, y: x.div(y, rounding_mode="floor"), lambda x, y: x.double(),
    lambda x, y: torch.where(x > 0, y, 1), lambda x, y: x.masked_fill(y > 0, 1), lambda x, y: torch.zeros_like(x),
    lambda x, y: x.clone().add_(1), lambda x, y: x.contiguous(), lambda x, y: x.softmax(1), lambda x, y: x.sum(0),
    lambda x, y: x @ x.mT, lambda x, y: torch.cat([x, x], 1), lambda x, y: F.gelu(x), lambda x, y: x.flatten(1),
    lambda x, y: x[torch.zeros(2, dtype=torch.long)], lambda x, y: F.layer_norm(x, x.shape[-1:]),
    lambda x, y: x.topk(1, 0).indices, lambda x, y: x.sort().values, lambda x, y: x.repeat(2, 1, 1, 1),
    lambda x, y: F.pad(x, (1, 2)), lambda x, y: F.interpolate(x.flatten(1)[None], scale_factor=2),
]  # fmt: skip


@st.composite
def tensors(draw, sizes):
    order = draw(st.permutations(range(len(sizes))))
    gap, spread = draw(st.sampled_from([1, 1, 2])), draw(st.lists(st.integers(0, len(sizes) - 1), max_size=1))
    stored = [1 if axis in spread else sizes[axis] for axis in order]
    tensor = torch.ones(*stored, gap)[..., 0].permute([order.index(axis) for axis in range(len(sizes))])
    return tensor.expand(sizes) if draw(st.booleans()) else tensor


def layout(tensor):
    return tensor.dtype, tensor.shape, [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1]


@settings(max_examples=200)
@given(st.data(), st.sampled_from(OPERATIONS), st.lists(st.sampled_from([1, 3, 17, 20]), min_size=2, max_size=4))
def test_results_lie_as_eagers_do(data, operation, sizes):
    reals, shapes = [data.draw(tensors(sizes)) for _ in range(2)], InputFakes()
    fakes = [shapes.tensor(real.shape, real.stride(), real.dtype, real.device) for real in reals]
    with activated(shapes.mode, symbolic=False):
        found = operation(*fakes)
    assert layout(found) == layout(operation(*reals))
    assert not shapes.mode.has_symbols


def test_a_huge_tensor_takes_no_memory():
    shapes = InputFakes()
    with activated(shapes.mode, symbolic=False):
        column = torch.arange(2**21).float()[:, None]
        assert (column * column.T).sum(1).shape == (column @ torch.ones(2**20, 2**20)[:1]).shape[:1]


def test_a_refused_call_raises_and_logs_nothing(caplog, capfd):
    with activated(InputFakes().mode, symbolic=False), pytest.raises(RuntimeError):
        torch.ones(5000, 3) + torch.ones(5000, 4)
    assert not caplog.records and not capfd.readouterr().err


def test_a_static_model_compiles_without_the_slow_imports():
    script = """if True:
        import sys, torch, firesteel
        from torch import nn
        model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 3), nn.Softmax(-1))
        with torch.no_grad():
            firesteel.compile(model, fullgraph=True)(torch.randn(2, 4, 8))
        print(firesteel.stats()["graphs"], *(name for name in ("sympy", "torch._dynamo") if name in sys.modules))
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "1\n"
