"""`create_graph=True` is compiled, whether `autograd.grad` is outside the compiled code or inside it."""

import contextlib
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from graph.graph_harness import check, compiling, fast, leaves, lines_with, same
from torch.autograd import grad

import firesteel
from firesteel.report import logs
from firesteel.runtime.autograd.eager_graph import EagerGraph


def network(x, w):
    return F.elu((x @ w).unsqueeze(0), inplace=True).mul(x).tanh() @ w


def penalized(function, x, w):
    score = function(x, w)
    (slope,) = grad(score.sum(), x, create_graph=True)
    (curvature,) = grad(slope.square().sum(), x, create_graph=True)
    return slope, curvature, grad(score.mean() + (slope * curvature).sum(), (x, w))


def without_eager_functions():
    return mock.patch.object(EagerGraph, "gradients", side_effect=AssertionError)


# Outside


def test_third_derivatives_run_compiled_and_verified():
    compiled = firesteel.compile(network, fullgraph=True)
    with compiling():
        for guard in (contextlib.nullcontext, without_eager_functions):
            x, w = leaves((3, 4), (4, 4))()
            with guard():
                found = penalized(compiled, x, w)
            torch.testing.assert_close(found, penalized(network, x, w), rtol=1e-3, atol=1e-4)
    counts = firesteel.stats()
    assert counts["graphs_verified"] == counts["graphs"] and not counts["reruns"]


def test_the_forward_pass_does_not_draw_again():
    def scenario(function):
        (x,) = leaves(8)()
        (slope,) = grad(function(x).sum(), x, create_graph=True)
        return slope, grad(slope.sum(), x), torch.rand(1)

    same(scenario, lambda x: F.dropout(x.sin()).exp())


def test_a_later_pass_goes_through_the_forward_functions_once():
    x, w = leaves((3, 4), (4, 4))()
    score = fast(lambda x, w: (x @ w).sin().sum())(x, w)
    (slope,) = grad(score, x, create_graph=True)
    with mock.patch("firesteel.runtime.autograd.node._run_compiled", autospec=True) as own_graph:
        own_graph.side_effect = lambda ctx, *_: [None] * len(ctx.next_functions)
        (score + slope.sum()).backward()
    assert [call.args[0] for call in own_graph.call_args_list] == [slope.grad_fn]


@pytest.mark.parametrize("program", [lambda x: (x + 1).sin().sum(), lambda x: x.exp().sin().sum()], ids=["add", "exp"])
def test_a_second_derivative_frees_what_it_frees_in_eager(program):
    def scenario(function):
        (x,) = leaves(3)()
        score = function(x)
        grad(score, x, create_graph=True)[0].sum().backward()
        try:
            score.backward()
        except RuntimeError as error:
            return torch.tensor("second time" in str(error))
        return x.grad

    same(scenario, program)


def test_a_derivative_copies_only_the_saved_tensors_that_the_user_can_write():
    def scenario(function):
        x, w = leaves((3, 4), (4, 4))()
        (slope,) = grad(function(x, w), x, torch.ones(3, 4), create_graph=True)
        x.data.add_(1)
        return grad(slope.square().sum(), (x, w))

    with logs.captured("post_grad_graphs") as graphs:
        same(scenario, lambda x, w: F.silu(F.silu(x) @ w))
    assert len(lines_with("\n".join(graphs), "copy")) == 1


@pytest.mark.parametrize(
    "program", [lambda x: x.cumprod(1), lambda x: (x + 1).cumprod_(0), lambda x: x.prod(1), lambda x: x.det()]
)
def test_a_hook_on_a_product_sees_what_a_second_derivative_brings(program):
    def scenario(function):
        (x,) = leaves((3, 3))()
        product = function(x)
        (slope,) = grad(product.sum(), x, create_graph=True)
        product.register_hook(lambda gradient: gradient * 0.5)
        return grad(product.sum() + slope.square().sum(), x)

    same(scenario, program)


def test_a_differentiable_pass_may_run_under_a_transform():
    def scenario(function):
        (x,) = leaves(3)()
        score = function(x)
        slopes = torch.vmap(lambda scale: grad(score, x, create_graph=True)[0] * scale)(torch.arange(2.0))
        return slopes, grad(slopes.sum(), x)

    same(scenario, lambda x: x.exp().sin().sum())


def test_an_operator_with_no_second_derivative_raises_only_when_that_is_taken():
    (x,) = leaves((1, 1, 4, 4))()
    attended = fast(lambda x: F.scaled_dot_product_attention(x, x, x))(x)
    (slope,) = grad(attended.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        slope.sum().backward()


def test_a_function_that_is_first_compiled_in_a_partial_pass_has_all_its_gradients():
    x, w = leaves(3, 3)()
    product, results = fast(lambda w: w.sin()), []
    y = x * 2
    y.register_hook(lambda _: results.append(torch.enable_grad()(product)(w)))
    grad(y.sum(), x)
    torch.testing.assert_close(grad(results[0].sum(), w)[0], w.cos())


def test_a_fault_in_compiling_a_derivative_costs_one_warning(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_STRICT", "0")
    (x,) = leaves(3)()
    compiled = fast(lambda x: x.tan().sum())
    scores = [compiled(x) for _ in range(2)]
    with (
        mock.patch("firesteel.pipeline.prepare", side_effect=KeyError),
        pytest.warns(firesteel.FiresteelWarning) as seen,
    ):
        slopes = [grad(score, x, create_graph=True)[0] for score in scores]
    assert len(seen) == 1
    torch.testing.assert_close(grad(slopes[1].sum(), x)[0], 2 * x.tan() / x.cos() ** 2)


WARM = """
import sys, torch, firesteel
x = torch.ones(3, requires_grad=True)
for _ in range(2):
    score = firesteel.compile(lambda x: x.exp().sin().sum())(x)
    (score + torch.autograd.grad(score, x, create_graph=True)[0].sum()).backward()
print(x.grad.sum().round(decimals=2), "firesteel.pipeline" in sys.modules)
"""


@pytest.mark.slow
def test_a_warm_start_imports_no_stage():
    run = lambda: subprocess.run(
        [sys.executable, "-c", WARM], capture_output=True, text=True, check=True
    ).stdout.split()
    cold, warm = run(), run()
    assert cold[0] == warm[0] and (cold[1], warm[1]) == ("True", "False")


# Inside


def residual(x, w):
    x = x.detach().requires_grad_()
    y = (x @ w).tanh()
    (slope,) = grad(y, x, torch.ones_like(y), create_graph=True)
    return y, grad(slope.sum(), x, create_graph=True)[0]


def adapted(x, w):
    loss = lambda w: (x @ w).tanh().square().mean()
    step, nothing = grad(loss(w), (w, w * 2), create_graph=True, allow_unused=True)
    return loss(w - 0.1 * step), nothing


def functional_api(x, w):
    function = lambda x: (x @ w.detach()).sin()
    return torch.autograd.functional.jvp(function, x, x), torch.autograd.functional.jacobian(function, x[0])


@pytest.mark.parametrize("program", [residual, adapted, functional_api])
def test_autograd_grad_is_part_of_the_graph(program):
    assert len(check(program, *[leaves((3, 4), (4, 4))] * 2, verify="first")) == 1


def test_what_a_pass_inside_the_graph_frees_stays_freed():
    x, w = leaves(3, 3)()
    score, slopes, other = fast(lambda x, w: (y := (x * w).sum(), grad(y, x), w.sin().sum()))(x, w)
    other.backward()
    with pytest.raises(RuntimeError, match="second time"):
        score.backward()
    torch.testing.assert_close((slopes[0], w.grad), (w, w.cos()))


def test_a_pass_that_leaves_the_graph_or_meets_a_hook_is_eagers():
    def scenario(function):
        x, other = leaves(3, 3)()
        plain, through_history = function(x, other), function(x, x.exp())
        x.register_hook(lambda gradient: gradient * 2)
        return plain, through_history, function(x, other)

    same(scenario, lambda x, y: grad((x * y).sin().sum(), x))


def test_a_later_call_may_give_one_tensor_twice():
    def scenario(function):
        x, other = leaves(3, 3)()
        return function(x, other), function(x, x)

    same(scenario, lambda x, y: grad((x * y.sin()).sum(), x))


def test_a_new_leaf_that_the_program_keeps_is_real():
    def scenario(function):
        leaf, loss = function(torch.randn(3))
        loss.backward()
        return leaf.grad

    same(scenario, lambda x: (leaf := (x * 2).requires_grad_(), leaf.sin().sum()))


def test_the_physics_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "physics.py"))
    with compiling():
        model = example["train"](150, lambda step: fast(step), width=16, batch=64)
    assert example["error"](model) < 0.15 < example["error"](example["Temperature"](16))
