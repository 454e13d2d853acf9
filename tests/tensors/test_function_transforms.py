"""`vmap` and `grad` are traced. What cannot be runs eagerly, between compiled code."""

import pytest
import torch
import torch.nn.functional as F
from tensor_harness import agree, agree_on, one_graph
from torch import nn
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.associative_scan import associative_scan
from torch.func import functional_call, grad, grad_and_value, vmap

import firesteel

layer = nn.Linear(4, 2)


def per_sample_gradients(x, w):
    weights = {name: each.detach() for name, each in layer.named_parameters()}
    loss = lambda weights, row: functional_call(layer, weights, (row,)).square().sum()
    return vmap(grad(loss), in_dims=(None, 0))(weights, x)


def mask_from_indices(x, w):
    allowed = lambda row, column: (x[row, column] > 0) & (column >= row) | (w[0, column] > 1)
    with TransformGetItemToIndex():
        return vmap(vmap(allowed, (None, 0)), (0, None))(torch.arange(3), torch.arange(4))


def with_auxiliaries(x, w):
    function = lambda x, w, scale: ((x @ w).sin().sum() * scale, {"mean": x.mean()})
    with torch.no_grad():
        return grad_and_value(function, (1, 0), has_aux=True)(x, w, scale=2), grad(function, has_aux=True)(x, w, 3)


PROGRAMS = {
    "dimensions": lambda x, w: vmap(lambda a, b: (a * b.sum(), a @ x), in_dims=(1, 0), out_dims=(0, 1))(x, w),
    "structure": lambda x, w: vmap(lambda d, k: {"y": d["a"].dot(w[0]) * k}, in_dims=(0, None))({"a": x}, 3),
    "random": lambda x, w: vmap(F.dropout, randomness="different")(x),
    "second derivative": lambda x, w: vmap(grad(grad(lambda t: t.sin() * w[0, 0])))(x[0]),
    "per sample": per_sample_gradients,
    "mask": mask_from_indices,
    "auxiliaries": with_auxiliaries,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_is_one_graph(program):
    one_graph(program, torch.randn(3, 4), torch.randn(4, 4))


def test_autograd_goes_through_transforms_at_any_batch_size():
    def scenario(compile):
        weight = torch.randn(4, requires_grad=True)
        fast = compile(lambda x: vmap(grad(lambda row: (row * weight).sin().sum()))(x).square().sum())
        return [torch.autograd.grad(fast(torch.randn(rows, 4)), weight) for rows in (2, 3, 5)]

    assert agree(scenario, fullgraph=True)["graphs"] == 2


def test_a_function_with_effects_runs_eagerly():
    def program(x, log):
        with TransformGetItemToIndex():
            return vmap(lambda at: log.append(at.dim()) or x[at] * 2)(torch.arange(2)).sin()

    assert agree_on(program, (torch.randn(3), []))["graph_breaks"]


@pytest.mark.parametrize("program", [lambda x: vmap(lambda row: row.sum().item())(x), lambda x: grad(torch.sin)(x)])
def test_what_eager_refuses_is_refused(program):
    with pytest.raises(RuntimeError, match=r"vmap|scalar"):
        firesteel.compile(program)(torch.randn(3, 4))


@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan(reverse):
    def scan(a, b):
        step = lambda left, right: (left[0] * right[0], right[0] * left[1] + right[1])
        return associative_scan(step, (a, b), dim=1, reverse=reverse, combine_mode="generic")

    one_graph(scan, torch.rand(2, 7), torch.randn(2, 7))
