"""The transforms of `torch.func`, inside compiled code and around it. What cannot be traced runs eagerly."""

import pytest
import torch
import torch.nn.functional as F
from tensor_harness import agree, agree_on, one_graph
from torch import nn
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.associative_scan import associative_scan
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from torch.utils._pytree import SUPPORTED_NODES, tree_flatten

import firesteel
from firesteel.support.trees import leaves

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


def pullback_used_twice(x, w):
    y, pull, total = vjp(lambda d, w: ({"y": F.dropout(d["x"] @ w)}, w.sum()), {"x": x}, w, has_aux=True)
    return pull(y), vmap(pull)({"y": torch.stack([x, -x])}), total


def linearized(x, w):
    y, push = linearize(lambda x: (x @ w).sin(), x)
    return y, push(x), push(y)


def tangents_of_views(x, w):
    def function(x):
        y = x.t().clone()
        y[0] += x[:, 1].abs()
        return y[1:], x.detach() * 2, x[0].sign()

    return jvp(function, (w[1:],), (w[:, :3].t(),))


PROGRAMS = {
    "hessians": lambda x, w: vmap(hessian(lambda row: (row @ w).tanh().sum()))(x),
    "chunks": lambda x, w: jacrev(lambda a, b: ((a @ b).sin(), a * 2), (0, 1), chunk_size=5)(x[0], w),
    "pytrees": lambda x, w: jacfwd(lambda pair: ({"y": pair[0] @ pair[1]}, pair[0] * 2), has_aux=True)([x[0], w]),
    "same draws": lambda x, w: vmap(lambda row: row + torch.rand(4), randomness="same", chunk_size=2)(x),
    "pullback": pullback_used_twice,
    "linearize": linearized,
    "views": tangents_of_views,
    "dimensions": lambda x, w: vmap(lambda a, b: (a * b.sum(), a @ x), in_dims=(1, 0), out_dims=(0, 1))(x, w),
    "structure": lambda x, w: vmap(lambda d, k: {"y": d["a"].dot(w[0]) * k}, in_dims=(0, None))({"a": x}, 3),
    "random": lambda x, w: vmap(F.dropout, randomness="different")(x),
    "second derivative": lambda x, w: vmap(grad(grad(lambda t: t.sin() * w[0, 0])))(x[0]),
    "per sample": per_sample_gradients,
    "mask": mask_from_indices,
    "auxiliaries": with_auxiliaries,
}


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")  # from torch's own `linearize`
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_is_one_graph(program):
    one_graph(program, torch.randn(3, 4), torch.randn(4, 4))
    assert firesteel.stats()["kernels"] and not firesteel.stats()["graphs_run_as_captured"]


def test_reverse_mode_is_compiled_in_inference_mode():
    def scenario(compile):
        with torch.inference_mode():
            results = compile(lambda x: (jacrev(torch.cumsum)(x, 0) * 2, grad(torch.dot)(x, x), x + 1))(torch.randn(3))
        return results, [each.is_inference() for each in results]

    counts = agree(scenario, fullgraph=torch.__version__ >= "2.13")  # before that, eager's zeros need a break
    assert counts["kernels"] and not counts["graphs_run_as_captured"]


def test_a_new_kind_of_pytree_node_causes_no_recompile(monkeypatch):
    firesteel.reset()
    fast, x = firesteel.compile(lambda pair: sum(tree_flatten(pair)[0]), fullgraph=True, backend="eager"), torch.ones(2)
    fast((x, x))
    monkeypatch.setitem(SUPPORTED_NODES, Doubled, SUPPORTED_NODES[tuple])
    assert torch.equal(fast((x, x)), x * 2) and firesteel.stats()["segments"] == 1


def test_zero_tangents_and_bases_meet_infinities_as_in_eager():
    def program(x, w):
        return jacfwd(lambda x: x @ w)(x), jvp(lambda x: x * w[0] + x @ w, (x,), (torch.ones(3),))

    x, w = torch.randn(3), torch.randn(3, 3)
    hard_x, hard_w = x.clone(), w.clone()
    hard_x[0] = hard_w[1, 0] = torch.inf
    assert agree_on(program, (x, w), (hard_x, w), (x, hard_w), fullgraph=True)["graphs"] == 1


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda *_: None)
    jvp = staticmethod(lambda ctx, tangent: tangent * 3)
    generate_vmap_rule = True


REFUSED = {
    "jacfwd` is not compiled, since the rules of the custom function `Doubled`": jacfwd(Doubled.apply),
    "jacrev` is not compiled, since a branch depends on the data": jacrev(lambda x: x if x.sum() > 0 else -x),
    "grad` is not compiled, since its function writes to": grad(lambda x: x.detach().mul_(1).sum() + x.sum()),
    "the function that `torch.func.vjp` gives outlives": lambda x: ((pair := vjp(torch.sin, x)), print(), pair[1](x))[
        2
    ],
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_break_names_the_transform_and_the_cause(words):
    with pytest.raises(firesteel.GraphBreakError, match=words):
        firesteel.compile(REFUSED[words], fullgraph=True)(torch.ones(3))
    assert agree_on(REFUSED[words], (torch.randn(3),))["graph_breaks"]


AROUND = {
    "vmap": lambda f, x: vmap(f, 1)(x.t()),
    "hessian": lambda f, x: hessian(lambda row: f(row)[0])(x[0]),
    "forward twice": lambda f, x: jacfwd(jacfwd(f))(x[0]),
    "reverse twice": lambda f, x: grad(lambda row: grad(lambda row: f(row)[0].sum())(row).square().sum())(x[0]),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("twice" in name)) for name in AROUND])
def test_a_transform_around_compiled_code_is_compiled(name):
    def scenario(compile):
        weight = torch.randn(4, 2, requires_grad=True)
        fast = compile(lambda row: ((row @ weight).tanh(), weight * 2))
        results = [AROUND[name](fast, torch.randn(3, 4)) for _ in range(2)]
        return results, torch.autograd.grad(next(leaves(results[1], torch.Tensor)).sum(), weight)

    counts = agree(scenario, fullgraph=True)
    assert counts["kernels"] and not counts["reruns"] and not counts["graphs_run_as_captured"]


def test_around_compiled_code_a_result_is_batched_and_differentiable_only_as_in_eager():
    def scenario(compile):
        fast = compile(lambda x, scale, unused: (x.sin(), scale * 2, unused + 1))

        def outer(x):
            wave, scale, _ = fast(x, torch.ones(()), x.sqrt())  # a gradient of 0 there would become NaN
            assert not scale.requires_grad
            return (wave * scale.item()).sum()

        return vmap(grad(outer))(torch.zeros(2, 3))

    assert agree(scenario, fullgraph=True)["kernels"]


def test_a_pullback_around_compiled_code_keeps_the_values_of_its_call():
    def scenario(compile):
        x, bias = torch.randn(3), nn.Parameter(torch.randn(3))
        _, pullback = vjp(compile(lambda x: (x + bias).exp()), x)
        x.add_(1)
        bias.detach().add_(1)
        return pullback(torch.ones(3))

    assert agree(scenario, fullgraph=True)["kernels"]


def test_chunks_that_draw_the_same_give_a_result_of_its_own():
    def program(x):
        same, noise = vmap(lambda row: (row, torch.randn(2)), randomness="same", chunk_size=2)(x)
        return same.add_(1), noise.add_(x), x * 2

    one_graph(program, torch.randn(3, 2))


def test_many_calls_under_a_transform_take_no_snapshot_of_its_wrappers():
    scale = torch.randn(3)
    fast, x = firesteel.compile(lambda row: row.mul(scale).sum()), torch.randn(2, 3)
    assert all(torch.equal(vmap(grad(fast))(x), scale.expand(2, 3)) for _ in range(80))


def test_compiled_code_that_draws_runs_eagerly_under_a_transform():
    counts = agree(lambda compile: vmap(compile(lambda x: F.dropout(x) * 2), randomness="different")(torch.ones(4, 8)))
    assert counts["graph_breaks"] == 1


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
