"""A change to a tensor or to a mode of torch's is never missed."""

import contextlib
import gc
import weakref

import pytest
import torch
from tensor_harness import agree
from torch import nn

import firesteel
from firesteel.guards.helpers import are_disjoint


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", dtype=torch.bfloat16),
        lambda: torch.autocast("cpu", dtype=torch.float16),
        lambda: default_dtype(torch.float64),
        lambda: torch.device("meta"),
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_modes(mode, inside):
    def scenario(compile):
        weight = torch.randn(3, 3, requires_grad=True)

        def program(x, within):
            with within():
                y, made = x @ weight, torch.ones(2)
            return y, made.dtype, made.device, y.is_inference()

        fast, seen, x = compile(program), [], torch.randn(3, 3)
        for entered in (contextlib.nullcontext, mode, mode, contextlib.nullcontext):
            with contextlib.nullcontext() if inside else entered():
                seen.append(fast(x, entered if inside else contextlib.nullcontext))
        return seen

    assert agree(scenario, tolerance=2e-2)["graphs"] >= 2


def swap(weight):
    torch.utils.swap_tensors(weight, nn.Parameter(torch.randn(4, 4).T))


def assign(data):
    return lambda weight: setattr(weight, "data", data(weight.data))


CHANGES = {
    "dtype": assign(torch.Tensor.double),
    "strides": assign(torch.Tensor.t),
    "shape": assign(lambda data: data[:1]),
    "rank": assign(lambda data: data.view(1, 1, 1, 1, 4, 4)),
    "negation": assign(torch._neg_view),
    "requires_grad": lambda weight: weight.requires_grad_(False),
    "in place": lambda weight: weight.requires_grad_(False).t_().requires_grad_(),
    "swap": swap,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_one_of_many_weights_is_seen(change):
    def scenario(compile):
        weights = nn.ParameterList(torch.randn(4, 4) for _ in range(5))
        fast = compile(lambda x: [x * weight for weight in weights])
        x = torch.randn(4, 4)
        before = [[each.tolist() for each in fast(x)] for _ in range(3)]
        change(weights[3])
        return before, fast(x), fast(x)

    assert agree(scenario)["recompiles"] >= 1


def test_guards_keep_no_weight_alive():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    fast = firesteel.compile(lambda model, x: model(x), fullgraph=True)
    for _ in range(3):
        fast(model, torch.ones(2))
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_duplicate_and_overlapping_inputs():
    def scenario(compile):
        fast, seen = compile(lambda a, b: a.add_(1) * b.sum()), []
        for first, second in [(0, 4), (0, None), (0, 2), (4, 0), (1, 0), (0, 4)]:
            pool = torch.randn(8)
            a = pool[first : first + 4]
            seen.append((fast(a, a if second is None else pool[second : second + 4]), pool))
        return seen

    assert agree(scenario, fullgraph=True)["graphs"] >= 3


def test_disjointness_is_by_bytes():
    pool = torch.empty(8)
    assert are_disjoint([pool[:4], pool[4:], pool[5:]], [16, 16, 12], written=1)
    assert not are_disjoint([pool[4:], pool[:5]], [16, 20], written=1)
    assert not are_disjoint([pool[2:3], pool, pool[:1]], [4, 32, 4], written=1)


def test_a_view_of_another_offset_needs_no_new_graph():
    def scenario(compile):
        fast, pool = compile(lambda x: (x * 2, x.storage_offset(), x[1:].storage_offset())), torch.randn(9)
        return [fast(pool[start : start + 3]) for start in range(5)]

    assert agree(scenario, fullgraph=True)["graphs"] == 1


def test_frozen_weights_that_change_are_compiled_in_afresh_and_at_last_left_out():
    def scenario(compile):
        layer = nn.Linear(3, 3).requires_grad_(False)
        fast, seen, x = compile(layer), [], torch.randn(2, 3)
        for turn in range(12):
            seen += [fast(x), fast(x)]
            if turn % 2:
                layer.weight.mul_(2)
            else:
                layer.weight = nn.Parameter(torch.randn(3, 3), requires_grad=False)
        return seen

    assert agree(scenario, fullgraph=True, freeze=True)["graphs"] == 4


@pytest.mark.parametrize("backend", ["eager", lambda graph, examples: graph], ids=["eager", "callable"])
def test_other_back_ends_take_parameters_in_inference_mode(backend):
    weight = torch.nn.Parameter(torch.arange(3.0))
    fast = firesteel.compile(lambda x: x.add_(weight) * weight, backend=backend, fullgraph=True)
    with torch.inference_mode():
        for _ in range(2):
            assert fast(x := torch.ones(3)).tolist() == [0, 2, 6] and x.tolist() == [1, 2, 3]
