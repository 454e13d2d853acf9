"""Models that torchao has quantized are one graph. `make test-torchao` installs it, in a folder of its own."""

import pytest
import torch
from torch import nn

import firesteel

ao = pytest.importorskip("torchao.quantization")
int4 = pytest.importorskip("torchao.prototype.quantization.int4.inference_workflow")

CONFIGS = {
    "int8 weights": ao.Int8WeightOnlyConfig(),
    "int8 groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "int8": ao.Int8DynamicActivationInt8WeightConfig(),
    "int8 with zero points": ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType.ASYMMETRIC),
    "int4 packed": int4.PrototypeInt4WeightOnlyConfig(group_size=32),
    "int4 unpacked": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
    "int8 by int4": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, weight_granularity=ao.PerGroup(32)),
}


def quantized(name, dtype=torch.float32):
    torch.manual_seed(0)
    firesteel.reset()
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU()).to(dtype).eval()
    ao.quantize_(model, CONFIGS[name])
    return model


def check(model, *rows, tolerance=1e-5, **options):
    """Compare each call with eager, and return the explanation."""
    explain = firesteel.explain(model, **options)
    for count in rows:
        x = torch.randn(2, count, 64, dtype=model[0].bias.dtype)
        explanation = explain(x)
        torch.testing.assert_close(explanation.result, model(x), rtol=tolerance, atol=tolerance)
    assert not explanation.breaks
    assert not explanation.fallbacks
    return explanation


def kinds(explanation):
    return {kernel.kind for kernel in explanation.kernels}


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_frozen(name):
    explanation = check(quantized(name), 5, 5, freeze=True)
    assert len(explanation.graphs) == 1
    assert "quantized matmul" in kinds(explanation)


@pytest.mark.parametrize("name", ["int8", "int4 packed"])
@torch.inference_mode()
def test_symbolic_sizes(name):
    with torch.inference_mode(False):
        model = quantized(name)
    assert len(check(model, 5, 7, 12, dynamic=True).graphs) == 1


@torch.no_grad()
def test_bfloat16():
    assert "quantized matmul" in kinds(check(quantized("int8 weights", torch.bfloat16), 5, tolerance=3e-2))


@torch.no_grad()
def test_the_path_for_vnni_needs_no_sums_of_the_weight(monkeypatch):
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: True)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    assert len(check(quantized("int8"), 5).kernels) == 2


def test_weights_are_read_in_place_and_gradients_reach_the_input():
    model = quantized("int8 weights")
    fast, x = firesteel.compile(model, fullgraph=True), torch.randn(3, 64, requires_grad=True)
    for _ in range(2):
        ours, theirs = (torch.autograd.grad(each(x).sum(), (x, model[0].bias)) for each in (fast, model))
        torch.testing.assert_close(ours, theirs)
        model[0].weight.qdata.bitwise_not_()
