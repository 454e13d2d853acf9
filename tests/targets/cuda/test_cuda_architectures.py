"""Architectures from transformers on a GPU: inference in float32, and training under autocast as CUDA graphs."""

import pytest
import torch
from cases.architectures import KINDS, fresh_inputs, small_model
from triton_harness import DEVICE, ON_GPU

import firesteel

pytestmark = [pytest.mark.skipif(not ON_GPU, reason="needs a GPU"), pytest.mark.parametrize("kind", KINDS)]


def calls(kind, count):
    firesteel.reset()
    torch.manual_seed(0)
    model = small_model(kind).to(DEVICE)
    return model, [{name: x.to(DEVICE) for name, x in fresh_inputs(model).items()} for _ in range(count)]


def distance(got, want):
    return float((got - want).double().norm() / want.double().norm())


@torch.no_grad()
def test_inference(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, inputs = calls(kind, 3)
    fast = firesteel.compile(model, fullgraph=True)
    assert max(distance(fast(**each)[0], model(**each)[0]) for each in inputs) < 1e-4
    assert firesteel.stats()["kernels"] and not firesteel.stats()["reruns"]


def test_training(kind):
    def gradients(function, inputs, autocast):
        with torch.autocast("cuda", torch.bfloat16, autocast):
            result = function(**inputs)[0].float()
        slope = torch.linspace(0, 100, result.numel(), device=DEVICE).sin().view(result.shape)
        found = torch.autograd.grad(result, list(model.parameters()), slope, materialize_grads=True)
        return torch.cat([each.flatten() for each in found])

    model, inputs = calls(kind, 4)
    fast = firesteel.compile(model, fullgraph=True, mode="reduce-overhead")
    for each in inputs:
        precise = gradients(model, each, False)
        ours, eager = (distance(gradients(function, each, True), precise) for function in (fast, model))
        assert ours < 2 * eager + 1e-3
    assert firesteel.stats()["kernels"] and not firesteel.stats()["reruns"]
