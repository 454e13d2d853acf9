"""Embedding bags, sparse gradients, the optimizers that take them, and `multinomial`."""

import copy
import math
import typing

import pytest
import torch
from loop_harness import calls_in, compiled, programs
from torch import nn
from torch.nn import functional as F

import firesteel
from firesteel.loops.ir.analysis import writes


def bags(weight, scales, indices, offsets, padding):
    """Every mode, with offsets and without."""
    square, options = indices.view(4, 3), {"padding_idx": padding}
    results = [F.embedding_bag(square, weight, mode=mode, **options) for mode in ("sum", "mean", "max")]
    results += [F.embedding_bag(indices, weight, offsets[:-1], mode=mode, **options) for mode in ("sum", "mean", "max")]
    options |= {"mode": "sum", "per_sample_weights": scales, "include_last_offset": True}
    return [*results, F.embedding_bag(indices, weight, offsets, **options)]


@pytest.mark.parametrize("padding", [pytest.param(None, marks=pytest.mark.slow), -2])
def test_bags_and_their_gradients(padding):
    weight, scales = torch.randint(3, (6, 19)).float(), torch.randn(12).requires_grad_()  # whose maxima are ties
    indices = torch.tensor([4, 4, 4, 0, 4, 1, 5, 2, 2, 3, 1, 0])
    calls = [
        (weight.requires_grad_(), scales, indices, torch.tensor(each), padding)
        for each in ([0, 0, 3, 12, 12], [0, 2, 7, 7, 12])
    ]
    compiled(bags, *calls)


@pytest.mark.parametrize("evaluated", [False, True])
def test_bags_of_values_that_are_not_finite(evaluated):
    weight = torch.tensor([math.nan, math.inf, -math.inf, 1.0])[torch.randint(4, (6, 64))]
    indices = torch.tensor([4, 4, 4, 0, 4, 1, 4, 2, 2, 3, 1, 0], dtype=torch.int32)
    compiled(
        bags,
        (weight, torch.randn(12), indices, torch.tensor([0, 3, 6, 6, 12], dtype=torch.int32), 4),
        evaluated=evaluated,
    )


def test_a_transposed_table_is_not_copied_for_a_few_rows():
    bag = lambda weight, ids: F.embedding_bag(ids, weight.T, mode="sum")
    left = ["aten._embedding_bag_forward_only.default"]
    compiled(bag, (torch.randn(4, 50), torch.randint(50, (2, 3))), left=left)


def test_bad_bags_raise_as_in_eager():
    fast = firesteel.compile(lambda *arguments: F.embedding_bag(*arguments, mode="sum"), fullgraph=True)
    weight = torch.randn(5, 4)
    fast(torch.tensor([1, 2, 3]), weight, torch.tensor([0, 2]))
    for indices, offsets in [([1, 2, 5], [0, 2]), ([1, -1, 3], [0, 2]), ([1, 2, 3], [1, 2]), ([1, 2, 3], [0, 4])]:
        with pytest.raises(RuntimeError, match=r"(?i)index|offsets"):
            fast(torch.tensor(indices), weight, torch.tensor(offsets))


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.lookup = nn.EmbeddingBag(30, 8, sparse=True), nn.Embedding(30, 8, padding_idx=3, sparse=True)

    def forward(self, ids):
        return (self.bag(ids) * self.lookup(ids).sum(1) + self.bag(ids[:, :2])).sin().sum()


def test_a_sparse_gradient_has_eagers_entries():
    model, ids = Tables(), torch.randint(6, (5, 4))
    with programs() as made:
        got = torch.autograd.grad(firesteel.compile(model, fullgraph=True)(ids), list(model.parameters()))
    for ours, theirs in zip(got, torch.autograd.grad(model(ids), list(model.parameters()))):
        assert ours.is_sparse and ours.is_coalesced() == theirs.is_coalesced()
        torch.testing.assert_close((ours._indices(), ours._values()), (theirs._indices(), theirs._values()))
    assert len(made) == 2 and not any(map(calls_in, made))


def test_a_sparse_bag_with_scales_and_padding():
    def slopes(bag):
        return torch.autograd.grad(bag(ids, weight, offsets, **options).sin().sum(), [weight, scales])

    weight, scales = torch.randn(5, 150, requires_grad=True), torch.randn(6, requires_grad=True)
    ids, offsets = torch.tensor([0, 2, 2, 4, 0, 1]), torch.tensor([0, 0, 4])
    options = {"mode": "sum", "sparse": True, "per_sample_weights": scales, "padding_idx": 2}
    with programs() as made:
        got = slopes(firesteel.compile(lambda *args, **kwargs: F.embedding_bag(*args, **kwargs), fullgraph=True))
    torch.testing.assert_close(got, slopes(F.embedding_bag), rtol=1e-4, atol=1e-4)
    assert len(made) == 2 and not any(map(calls_in, made))


def test_a_table_with_other_uses_and_a_second_derivative():
    def tied(weight, ids):
        return (F.embedding(ids, weight, sparse=True) @ weight.T).tanh().sum()

    def slopes(function):
        (first,) = torch.autograd.grad(function(weight, ids), weight)
        (again,) = torch.autograd.grad(function(weight, ids), weight, create_graph=True)
        return first, again, torch.autograd.grad(function(weight * 2, ids), weight)

    weight, ids = torch.randn(7, 5, requires_grad=True), torch.tensor([1, 1, 6])
    torch.testing.assert_close(slopes(firesteel.compile(tied)), slopes(tied))


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.Adagrad, {"lr_decay": 0.1}),
        (torch.optim.SGD, {"maximize": True}),
        pytest.param(torch.optim.SparseAdam, {}, marks=pytest.mark.slow),
    ],
)
def test_a_step_is_one_graph(optimizer, options):
    def train(model, compile):
        stepper = optimizer(model.parameters(), lr=0.1, **options)
        step = compile(lambda: (stepper.step(), stepper.zero_grad()))
        for turn in range(4):
            model(torch.randint(30, (5 + turn, 4), generator=torch.Generator().manual_seed(turn))).backward()
            step() if turn else (stepper.step(), stepper.zero_grad())
        return list(model.parameters()), stepper.state_dict()["state"]

    model = Tables()
    with programs() as made:
        got = train(copy.deepcopy(model), lambda step: firesteel.compile(step, fullgraph=True))
    torch.testing.assert_close(got, train(model, lambda step: step))
    assert made and all(program.written for program in made)
    assert {call for program in made for call in calls_in(program)} <= {
        "aten._local_scalar_dense.default",
        "aten._assert_scalar.default",
    }


def test_a_sparse_tensor_that_is_used_otherwise_is_made_for_real():
    def uses(gradient, dense):
        merged = gradient.coalesce()
        merged._values().mul_(2)
        dense.add_(gradient)
        return merged, (-gradient).to_dense(), torch.sparse_coo_tensor(merged._indices(), merged._values(), (4, 2)) * 3

    make = lambda: (torch.sparse_coo_tensor([[2, 0, 2]], torch.arange(6.0).view(3, 2), (4, 2)), torch.ones(4, 2))
    ours, theirs = make(), make()
    torch.testing.assert_close((firesteel.compile(uses)(*ours), ours), (uses(*theirs), theirs))


def test_multinomial_draws_as_eager_does():
    def draws(weights):
        return weights.multinomial(1), torch.multinomial(weights[0], 5), weights.multinomial(1, True), torch.rand(2)

    fast, weights = firesteel.compile(draws, fullgraph=True), torch.rand(3, 70).relu().round(decimals=1)
    with programs() as made:
        for seed in range(3):
            got, want = ((torch.manual_seed(seed), each(weights))[1] for each in (fast, draws))
            torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert "aten.multinomial.default" not in calls_in(made[0])
    for row in (torch.zeros(70), -weights[1], weights[1] / 0):
        with pytest.raises(RuntimeError, match="probabilit"):
            fast(torch.stack([weights[0], row, weights[2]]))


def test_message_passing_saves_no_row_for_an_edge():
    def layer(x, weight, edges):
        source, target = edges
        messages = (x @ weight)[source] * (x[source] * x[target]).sum(1, keepdim=True).sigmoid()
        return x.index_add(0, target, messages).tanh()

    x, weight = torch.randn(10, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
    forward, _ = compiled(layer, (x, weight, torch.randint(10, (2, 90))), rtol=1e-4, atol=1e-4)
    assert max(math.prod(buffer.sizes) for step in forward.steps for buffer in writes(step)) < 90 * 16


def test_the_sparse_gradient_of_maxima_is_left_to_eager():
    bag = lambda weight: torch.embedding_bag(weight, torch.tensor([5, 2, 4]), torch.tensor([0, 1]), False, 2, True)[0]
    weight = torch.randn(6, 4, requires_grad=True)
    got, want = (torch.autograd.grad(each(weight).sum(), weight) for each in (firesteel.compile(bag), bag))
    torch.testing.assert_close(got, want)


def test_the_first_step_of_a_process_is_like_the_second():
    firesteel.reset()
    for clear in typing._cleanups:  # a step's profiler range evaluates an `Optional[...]`
        clear()
    table = nn.Embedding(9, 4, sparse=True)
    stepper = torch.optim.SGD(table.parameters())
    step = firesteel.compile(stepper.step, fullgraph=True)
    for _ in range(3):
        table.weight.grad = None
        table(torch.tensor([1, 2, 2])).sum().backward()
        step()
    assert firesteel.stats()["graphs"] == 1 and not firesteel.stats()["recompiles"]
