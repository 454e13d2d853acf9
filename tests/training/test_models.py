"""Architectures from transformers give eager's gradients in training mode, and save no more than eager does."""

import copy

import numpy as np
import pytest
import torch
from cases.architectures import KINDS, fresh_inputs, small_model
from graph.graph_harness import compiling, fast, live_objects, saved_bytes

QUICK = ("bert", "llama")


def gradients(model, inputs, function=None):
    torch.manual_seed(1)
    np.random.seed(1)  # wav2vec2 masks its input with NumPy
    outputs = []
    saved = saved_bytes(lambda: outputs.append((function or model)(**inputs)[0]))
    (outputs[0] * torch.randn(outputs[0].shape)).sum().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}, saved


def distance(found, expected):
    return torch.cat([(found[name] - expected[name]).flatten() for name in expected]).norm()


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in KINDS]
)
def test_architecture(kind):
    torch.manual_seed(0)
    model = small_model(kind).train()
    inputs, clone = fresh_inputs(model), copy.deepcopy(model)
    precise = copy.deepcopy(model)
    expected, eager_bytes = gradients(model, inputs)
    with compiling() as graphs:
        found, our_bytes = gradients(clone, inputs, fast(clone, fullgraph=False))
    assert found.keys() == expected.keys() and our_bytes <= eager_bytes
    torch.testing.assert_close(dict(clone.named_buffers()), dict(model.named_buffers()), rtol=1e-3, atol=1e-3)
    # Only the user's own backward functions may keep a graph out of the disk cache.
    assert all(
        hasattr(each, "backward") or "transformers" in str(each)
        for graph in graphs
        for each in live_objects(graph.artifact)
    )
    if distance(found, expected) > 1e-4 * distance(dict.fromkeys(expected, 0), expected):
        # Deep stacks of batch norms magnify rounding, eager's as much as ours.
        wide = {name: each.double() if each.is_floating_point() else each for name, each in inputs.items()}
        truth, _ = gradients(precise.double(), wide)
        assert distance(found, truth) <= 4 * distance(expected, truth)


@pytest.mark.parametrize("compiled", ["model", "layers"])
def test_gradient_checkpointing(compiled):
    torch.manual_seed(0)
    model = small_model("gpt2").train()
    _, plain_bytes = gradients(copy.deepcopy(model), inputs := fresh_inputs(model))
    model.gradient_checkpointing_enable()
    clone = copy.deepcopy(model)
    clone.gradient_checkpointing_enable()
    expected, _ = gradients(model, inputs)
    with compiling():
        for layer in clone.h if compiled == "layers" else ():
            layer.forward = fast(layer.forward)
        found, our_bytes = gradients(clone, inputs, fast(clone, fullgraph=False) if compiled == "model" else None)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert our_bytes < plain_bytes / 4
