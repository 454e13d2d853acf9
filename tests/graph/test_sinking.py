"""A loop computes for itself the rows of a broadcast result that it reads one at a time."""

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan

import firesteel
from firesteel.graph.optimize import sinking
from firesteel.report.logs import captured


@pytest.fixture(autouse=True)
def small_tensors_count(monkeypatch):
    torch.manual_seed(0)
    firesteel.reset()
    monkeypatch.setattr(sinking, "_LEAST_BYTES", 0)


def discretized(rates, steps, inputs):
    """Each is `[channels, time, states]`."""
    return torch.exp(-rates[:, None] * steps[..., None]), steps[..., None] * inputs * 2


def in_python(rates, steps, inputs):
    decay, drive = discretized(rates, steps, inputs)
    state, outputs = torch.zeros_like(rates), []
    for t in range(steps.shape[1]):
        state = decay[:, t] * state + drive[:, t]
        outputs.append(state.view(-1, 2).sum(1))
    return torch.stack(outputs)


def by_scan(rates, steps, inputs):
    combine = lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1])
    return associative_scan(combine, discretized(rates, steps, inputs), 1, combine_mode="generic")[1].sum(2)


def by_scan_eagerly(rates, steps, inputs):
    return in_python(rates, steps, inputs).unflatten(1, (len(rates), -1)).sum(2).T


def operands(length=500):
    return torch.rand(24, 16), torch.rand(24, length), torch.randn(length, 16)


@pytest.mark.parametrize(("scan", "eager"), [(in_python, in_python), (by_scan, by_scan_eagerly)])
def test_a_selective_scan_discretizes_each_step_in_its_loop(scan, eager):
    fast = firesteel.compile(scan, fullgraph=True)
    with captured("schedule") as schedule:
        fast(*operands())
    later = operands()
    later[2][40, 3] = torch.inf
    torch.testing.assert_close(fast(*later), eager(*later), equal_nan=True, rtol=1e-4, atol=1e-4)
    assert firesteel.stats()["operators_sunk"] == 4 and "f32[24, 500, 16]" not in schedule[0]


def test_gradients_pass_through_such_a_loop():
    inputs = [each.requires_grad_() for each in operands()]
    gradients = lambda scan: torch.autograd.grad(scan(*inputs).square().sum(), inputs)
    got = gradients(firesteel.compile(in_python, fullgraph=True))
    exact = gradients(lambda *given: in_python(*map(torch.Tensor.double, given)))  # eager's error varies by build
    torch.testing.assert_close(got, exact, rtol=1e-3, atol=1e-3)
    assert firesteel.stats()["kernels"]


def test_what_is_no_larger_than_its_operands_stays_ahead_of_the_loop():
    def recur(gates):
        gates, state = gates.sigmoid(), gates[0]
        for t in range(len(gates)):
            state = state * gates[t] + 1
        return state

    gates = torch.randn(1500, 8)
    torch.testing.assert_close(firesteel.compile(recur, fullgraph=True)(gates), recur(gates))
    assert firesteel.stats()["kernels"] and not firesteel.stats()["operators_sunk"]
