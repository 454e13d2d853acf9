"""`freeze=True` and `dtype=` change what they promise to, and nothing else."""

import pytest
import torch
from graph_harness import compile_and_run, lines_with, same_as_eager
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.report import logs
from firesteel.runtime import prologue
from firesteel.testing import assert_same


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def trained(norm):
    for each in (*norm.parameters(), norm.running_mean, norm.running_var):
        each.uniform_(0.5, 2)
    return norm


def convolutional():
    filtered = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 8, 3, groups=2, bias=False))
    layers = [nn.Conv2d(3, 4, 3), trained(nn.BatchNorm2d(4)), nn.ReLU(), filtered, trained(nn.BatchNorm2d(8))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 5), trained(nn.BatchNorm1d(5, affine=False))).eval()


@pytest.mark.parametrize("dynamic", [False, True])
def test_batch_norms_and_computed_filters_are_folded(dynamic):
    text = same_as_eager(convolutional(), torch.randn(2, 3, 6, 6), freeze=True, dynamic=dynamic)
    assert "batch_norm" not in text and "weight_norm" not in text and len(lines_with(text, "mul")) == 1


def recalibrate(model):
    model.train()(torch.randn(2, 3, 6, 6))
    model.eval()


def fused_step(model):
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "running statistics": recalibrate,  # these three count no version
    "fused optimizer": fused_step,
    "through data": lambda model: model[0].weight.data.mul_(2),
    "in place": lambda model: model[0].weight.mul_(2),
    "replaced": lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight * 2)),
    "new data": lambda model: setattr(model[0].weight, "data", model[0].weight * 2),
    "buffer": lambda model: model[1].running_var.add_(1),
    "loaded": lambda model: model.load_state_dict(convolutional().state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_recompiles(change):
    firesteel.reset()
    model, x = convolutional()[:2] if change != "loaded" else convolutional(), torch.randn(2, 3, 6, 6)
    fast = firesteel.compile(model, freeze=True)
    before = fast(x), fast(x)
    assert firesteel.stats()["graphs"] == 1
    CHANGES[change](model)
    assert_same(fast(x), model(x))
    assert firesteel.stats()["graphs"] == 2 and not torch.allclose(before[0], model(x))


def test_a_weight_that_keeps_changing_unseen_is_no_longer_frozen():
    firesteel.reset()
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = firesteel.compile(model, freeze=True, fullgraph=True, recompile_limit=5)
    for _ in range(8):
        model.weight.data.add_(1)
        assert_same(fast(x), model(x))


def test_two_models_of_one_class_keep_their_own_weights():
    x = torch.randn(2, 4)
    for model in (nn.Linear(4, 4), nn.Linear(4, 4)):
        assert_same(firesteel.compile(model, freeze=True)(x), model(x))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(600, 1))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * (self.weight * self.weight.t()) + self.calls, self.weight.exp(), self.weight + torch.rand(1)


def test_state_draws_broadcasts_and_outputs_are_not_shared_constants():
    model, x = Stateful(), torch.ones(())
    (_, first, drawn), text = compile_and_run(model, x, freeze=True)
    assert len(lines_with(text, "mul")) == 2 and not lines_with(text, "exp.")
    first.zero_()
    total, second, drawn_again = firesteel.compile(model, fullgraph=True, freeze=True)(x)
    assert_same((total, second), (model.weight * model.weight.t() + 2, model.weight.exp()))
    assert firesteel.stats()["graphs"] == 1 and not torch.equal(drawn, drawn_again)


def test_nothing_is_frozen_when_gradients_are_needed():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    with torch.enable_grad(), logs.captured("perf_hints") as hints:
        firesteel.compile(model, freeze=True)(x).sum().backward()
    assert any("Call it under torch.no_grad()" in hint for hint in hints)
    assert_same(model.weight.grad, x.sum(0).expand(3, 3))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.qkv = nn.Embedding(20, 16), nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, ids):
        q, k, v = self.qkv(self.norm(self.table(ids))).view(2, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mask = torch.zeros(6, dtype=q.dtype).masked_fill(ids[:, None, None] > 15, torch.finfo(q.dtype).min)
        return F.gelu(F.scaled_dot_product_attention(q, k, v, mask)), ids * 1000 + 1


@pytest.mark.parametrize("freeze", [False, True])
def test_bfloat16_inside_a_float32_model(freeze):
    model, ids = Block(), torch.randint(20, (2, 6))
    result, text = compile_and_run(model, ids, dtype=torch.bfloat16, freeze=freeze)
    assert_same(result, model(ids), rtol=0.05, atol=0.02)
    assert all("bfloat16[" in line for word in ("addmm", "gelu") for line in lines_with(text, word))
    assert "float32[" in lines_with(text, "embedding")[0] and not torch.equal(result[0], model(ids)[0])


def test_float32_inside_a_bfloat16_model():
    model, ids = Block().bfloat16(), torch.randint(20, (2, 6))
    (result, _), text = compile_and_run(model, ids, dtype=torch.float32)
    assert ": float32[" in lines_with(text, "addmm")[0]
    assert_same(result, model.float()(ids)[0].bfloat16(), rtol=2**-7, atol=1e-6)


def test_gradients_in_another_type():
    model, ids = Block(), torch.randint(20, (2, 6))
    with torch.enable_grad():
        fast = firesteel.compile(model, dtype=torch.bfloat16)
        found = [torch.autograd.grad(each(ids)[0].sum(), [*model.parameters()]) for each in (fast, model)]
    assert_same(*found, cosine=0.999)


def test_positions_random_streams_and_linear_algebra_keep_their_type():
    def function(x, frequencies):
        angles = torch.arange(1000, 1004)[:, None].float() * frequencies
        return x * angles.cos(), torch.rand_like(x), torch.linalg.inv(x + 4 * torch.eye(4))

    inputs, results = (torch.rand(4, 4), torch.rand(4)), []
    for each in (firesteel.compile(function, dtype=torch.bfloat16), function):
        torch.manual_seed(1)
        results.append(each(*inputs))
    assert_same(*results, rtol=0.02, atol=0.01)
    assert torch.equal(results[0][1], results[1][1])


def test_another_type_with_sizes_that_data_decides_and_a_checkpoint():
    def function(x):
        kept = checkpoint(lambda y: F.dropout(y.exp(), 0.5).tanh(), x, use_reentrant=False)
        return kept[x > 0].sum()

    x, results = torch.randn(4, 5, requires_grad=True), []
    for each in (firesteel.compile(function, dtype=torch.float64, fullgraph=True, passes=[lambda m: m]), function):
        torch.manual_seed(1)
        with torch.enable_grad():
            results.append((total := each(x), torch.autograd.grad(total, x)))
    assert_same(*results)


def test_a_factor_beyond_the_new_type_keeps_its_value():
    x = torch.rand(8) * 100
    assert_same(firesteel.compile(lambda x: x / 1e5 * 0.1 * 1e5, dtype=torch.float16)(x + 100), x / 10 + 10, rtol=0.01)


@pytest.mark.parametrize(
    "attend", [lambda x, mask: (x + mask).softmax(-1), lambda x, mask: (x @ x + mask).softmax(-1) @ x]
)
def test_a_given_mask_stays_finite_in_a_narrower_type(attend):
    fast, x, mask = firesteel.compile(attend, dtype=torch.bfloat16), torch.rand(4, 4), torch.zeros(4, 4)
    fast(x, mask)
    mask[0], mask[1] = torch.finfo().min, -torch.inf
    assert_same(fast(x, mask), attend(x, mask), atol=0.02)


def test_graphs_of_one_model_share_their_packed_weights():
    layer = nn.Linear(64, 64).requires_grad_(False)
    fast = firesteel.compile(layer, freeze=True, dynamic=False)
    known = set(prologue._shared)
    for rows in (40, 50, 60):
        x = torch.randn(rows, 64)
        torch.testing.assert_close(fast(x), layer(x))
    assert len(prologue._shared.keys() - known) == 1
    layer.weight.data.mul_(2)
    torch.testing.assert_close(fast(x), layer(x))
