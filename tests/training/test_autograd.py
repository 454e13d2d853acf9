"""Autograd behaves across a compiled call as it does across eager code."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from graph.graph_harness import check, compiling, fast, final_graphs, leaves, randn, same, saved_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.report import logs


def block(x, w):
    hidden = F.layer_norm(x @ w, (4,)).tanh()
    return hidden, (hidden * x).sum(1)


def built_in_place(x, w):
    total = torch.zeros(4, 4)
    total[1:] += x[1:] * w[:3]
    total.add_(x).relu_()
    return total, total[0]


def pooled_channels_last(x, w):
    pooled = F.adaptive_avg_pool2d((x @ w).view(1, 2, 2, 4).permute(0, 3, 1, 2), 1)
    return pooled, pooled.flatten(1)


def gated_cell(x, w):
    return torch.gru_cell(x, x.sin(), w.repeat(3, 1), w.t().repeat(3, 1))


def passed_through(x, w):
    return x, x + w, x[1:], (x * w).t(), w.detach()


def indexed(x, w):
    rows = torch.tensor([0, 2, 2])
    y = x.clone()
    y[rows[:2]] = w[:2]
    return y[rows], F.embedding(rows, w), x.sort(1), x.cumsum(0).topk(2)


def mixed_precision(x, w):
    return (x.double() @ w.double()).float() + x.bfloat16().float()


def dropped(x, w):
    return F.dropout(x @ w, 0.5), F.scaled_dot_product_attention(x[None], w[None], x[None], dropout_p=0.25)


def with_complex(x, w):
    return torch.fft.rfft(x * w).abs()


PROGRAMS = [
    block,
    built_in_place,
    pooled_channels_last,
    gated_cell,
    passed_through,
    indexed,
    mixed_precision,
    dropped,
    with_complex,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients(program):
    check(program, leaves((4, 4), (4, 4)))


def test_one_backward_graph_serves_all_sizes():
    def program(x, w, b):
        scores = F.linear(x, w, b).softmax(-1)
        return F.cross_entropy(scores.flatten(0, 1), scores.argmax(-1).flatten()), scores.mean(1)

    calls = [leaves((batch, length, 4), (9, 4), (9,)) for batch, length in ((2, 3), (5, 7), (3, 20))]
    assert len(check(program, *calls, dynamic=True)) == 1


def test_an_output_is_a_true_point_of_the_graph():
    def scenario(function):
        x, w = leaves((4, 4), (4, 4))()
        hidden, total = function(x, w)
        hidden.retain_grad()
        seen = list(torch.autograd.grad(total.sum(), hidden, retain_graph=True))
        hidden.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        (total.sum() + hidden[0].sum()).backward(inputs=[hidden, w])
        return seen, hidden.grad, x.grad, w.grad

    same(scenario, block)


def test_heads_on_one_trunk_go_backward_one_at_a_time():
    def program(x, w, a, b):
        trunk = (x @ w).tanh()
        return (trunk * a).sum(), (trunk * b).exp().sum()

    def scenario(function):
        inputs = leaves((4, 4), (4, 4), (4,), (4,))()
        first, second = function(*inputs)
        first.backward(retain_graph=True)
        seen = [each.grad if each.grad is None else each.grad.clone() for each in inputs]
        second.backward()
        return seen, [each.grad for each in inputs]

    same(scenario, program)


@pytest.mark.parametrize("edited", ["input", "output"])
def test_editing_a_saved_tensor_is_an_error(edited):
    with compiling():
        x, w = torch.randn(4), torch.randn(4, requires_grad=True)
        y = fast(lambda x, w: (x * w).exp())(x, w)
    (x if edited == "input" else y).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_editing_what_eager_does_not_save_is_harmless():
    def scenario(function):
        x, w = torch.randn(4), torch.randn(4, requires_grad=True)
        y = function(x, w)
        x.mul_(3), y.mul_(2)
        return torch.autograd.grad(y.sum(), w)

    same(scenario, lambda x, w: (x + 1) * w.sin())


def test_second_derivatives_reuse_the_dropout_mask():
    def scenario(function):
        x, w = leaves((4, 4), (4, 4))()
        outputs = function(x, w)
        (slope,) = torch.autograd.grad(outputs[0].square().sum() + outputs[1].sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum() + outputs[1].sum(), (x, w)), torch.rand(1)

    same(scenario, lambda x, w: block(F.dropout(x, 0.3), w))


def test_gradcheck_to_second_order():
    inputs = [torch.randn(4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    with compiling():
        assert torch.autograd.gradcheck(fast(block), inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(fast(block), inputs, fast_mode=True)


def test_batched_gradients():
    jacobian = torch.autograd.functional.jacobian
    same(lambda function: jacobian(function, tuple(leaves((4, 4), (4, 4))()), vectorize=True), block)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.func.hessian, torch.func.vmap])
def test_func_transforms_inside_and_outside(transform):
    function, x = lambda x: (x.sin() * x.sum()).cumsum(0), torch.randn(3, 2)
    outside, inside = transform(fast(function, fullgraph=False)), fast(transform(function), fullgraph=False)
    torch.testing.assert_close([outside(x), inside(x)], [transform(function)(x)] * 2)


def test_forward_mode():
    from torch.autograd import forward_ad

    x, w, direction = randn((4, 4), (4, 4), (4, 4))()
    compiled = fast(block, fullgraph=False)
    compiled(x, w)
    with forward_ad.dual_level():
        found, expected = (each(forward_ad.make_dual(x, direction), w)[1] for each in (compiled, block))
        torch.testing.assert_close(forward_ad.unpack_dual(found).tangent, forward_ad.unpack_dual(expected).tangent)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around_a_compiled_call(reentrant):
    def scenario(function):
        x, w = leaves((4, 4), (4, 4))()
        for _ in range(2):
            checkpoint(function, x.sin(), w, use_reentrant=reentrant)[1].sum().backward()
        return x.grad, w.grad

    same(scenario, lambda x, w: block(F.dropout(x, 0.3), w))


def test_autocast_inside_and_outside():
    layer = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3))

    def inside(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x)

    def gradients(function, outside):
        with torch.autocast("cpu", torch.bfloat16, enabled=outside):
            y = function(x)
        return y, *torch.autograd.grad(y.float().square().mean(), list(layer.parameters()))

    x = torch.randn(5, 8)
    with compiling():
        for function, outside in ((inside, False), (layer, True)):
            found, expected = gradients(fast(function), outside), gradients(function, outside)
            torch.testing.assert_close(found, expected, rtol=0.03, atol=0.02)


def test_a_sparse_embedding_keeps_its_sparse_gradient():
    table = nn.Embedding(9, 4, sparse=True)
    scenario = lambda function: torch.autograd.grad(function(torch.tensor([1, 5, 1])).sum(), table.weight)
    same(scenario, lambda rows: table(rows).tanh())


def test_no_more_is_saved_than_in_eager():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True), torch.randn(3, 10, 16)
    with compiling():
        assert 0 < saved_bytes(fast(layer), x) < saved_bytes(layer, x)


def test_a_chain_of_cheap_operators_saves_one_tensor():
    (x,) = leaves((256,))()
    with compiling():
        assert saved_bytes(fast(lambda x: (x + 1).sin().cos().exp().sigmoid() * 2), x) == x.nbytes


def test_a_checkpointed_block_saves_only_its_input():
    mlp = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8))
    program, (x,) = lambda x: checkpoint(mlp, x, use_reentrant=False), leaves((32, 8))()
    with compiling():
        assert saved_bytes(fast(program), x) == x.nbytes


def test_a_checkpoint_draws_its_masks_again():
    def program(x):
        for _ in range(3):
            x = checkpoint(lambda x: F.dropout(x.sin(), 0.3).tanh(), x, use_reentrant=False)
        return x, torch.rand(2)

    check(program, leaves((300, 100)))
    (x,) = leaves((300, 100))()
    assert saved_bytes(fast(program), x) == 3 * (x.nbytes + len(torch.get_rng_state()))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("grad", [False, True])
def test_recurrent_layers(kind, grad):
    layer = kind(4, 5, bidirectional=True, batch_first=True)
    with torch.set_grad_enabled(grad):
        check(lambda x, *weights: layer(x.sin())[0] * 2, lambda: (*leaves((2, 2, 4))(), *copies(layer)))


def copies(module):
    module.zero_grad()
    return list(module.parameters())


def test_products_are_not_computed_again():
    forward, backward = final_graphs(lambda x, w: (x @ w).tanh().sum(), *leaves((4, 4), (4, 4))())
    assert forward.count("aten.mm(") == 1 and backward.count("aten.mm(") == 2


def test_a_large_model_hands_over_its_gradients_block_by_block(monkeypatch):
    monkeypatch.setattr("firesteel.graph.autodiff.backward.BYTES_ON_ONE_PROCESS", 100)

    def program(x, *weights):
        for up, down in zip(weights[::2], weights[1::2]):
            x = x + (x @ up).tanh() @ down * x
        return x

    (graph,) = check(program, lambda: [torch.randn(3, 4), *leaves(*[(4, 4)] * 6)()])
    assert sum(name.startswith("backward") for name in graph.artifact.parts) == 3


def test_backward_frees_the_inputs_without_the_collector():
    w = torch.randn(4, 4, requires_grad=True)
    with compiling():
        compiled = fast(block)
        compiled(torch.randn(4, 4), w)
    gc.disable()
    try:
        x = torch.randn(4, 4)
        held, outputs = weakref.ref(x), compiled(x, w)
        del x
        outputs[1].sum().backward()
        assert held() is None
    finally:
        gc.enable()


def test_a_view_of_a_weight_is_updated_without_gradients():
    def update(w):
        with torch.no_grad():
            w[0].mul_(0.5).add_(1)
        return w.sin()

    check(update, leaves((3, 4)))


OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.1),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.1, foreach=True),
]


@pytest.mark.parametrize("make, kernels", [*zip(OPTIMIZERS, (3, 4, 6))])  # one for a weight, and the scalars
def test_an_update_is_fused_and_follows_the_learning_rate(make, kernels):
    def train(wrap):
        torch.manual_seed(0)
        weights = leaves((5, 7), (9,))()
        optimizer = make(weights)
        step = wrap(lambda: optimizer.step())
        for number in range(12):
            optimizer.param_groups[0]["lr"] *= 0.9
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        return weights

    with compiling() as graphs, logs.captured("fusion") as texts:
        torch.testing.assert_close(train(lambda step: fast(step, fullgraph=False)), train(lambda step: step))
    assert len(graphs) <= 3 and not firesteel.stats()["aten_fallbacks"]
    assert texts[-1].count("kernel") <= kernels


@pytest.mark.parametrize("whole_step", [False, True])
def test_two_hundred_steps_follow_eager_and_leave_nothing_behind(whole_step):
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 3))
    first[0].bias = None  # its gradient would be rounding noise, which Adam magnifies

    def train(wrap):
        model = copy.deepcopy(first)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
        forward = model if whole_step else wrap(model)

        def step(x):
            loss = F.cross_entropy(forward(x), x[:, :3].argmax(1))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        step, losses, tensors = wrap(step) if whole_step else step, [], []
        torch.manual_seed(1)
        for number in range(200):
            losses.append(step(torch.randn(32, 6)))
            schedule.step()
            if number in (20, 199):
                tensors.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
        assert tensors[1] <= tensors[0]
        return losses

    expected = train(lambda function: function)
    with compiling() as graphs:
        assert train(lambda function: fast(function, fullgraph=False)) == pytest.approx(expected, rel=2e-3)
    assert expected[-1] < expected[0] / 2 and len(graphs) <= 6


@pytest.mark.parametrize("unpack", [torch.Tensor.contiguous, lambda tensor: tensor.double().t().contiguous().t()])
def test_a_saved_tensor_may_come_back_in_another_layout(unpack):
    def gradients(function, unpack):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            return torch.autograd.grad(function(w, x, row), w)

    (w,), x, row = leaves((5, 3))(), torch.randn(3, 4).t(), torch.randn(3).expand(5, 3)
    program = lambda w, x, row: (x @ w.t()).tanh().sum() + (x * w[0]).sin().sum() + (w * row).sin().sum()
    with compiling():
        torch.testing.assert_close(gradients(fast(program), unpack), gradients(program, torch.Tensor.detach))


def test_a_saved_weight_whose_data_is_replaced():
    x, w = leaves((2, 3), (3, 4))()
    (expected,) = torch.autograd.grad((x @ w).sin().sum(), x)
    with compiling():
        y = fast(lambda x, w: (x @ w).sin().sum())(x, w)
    w.data = w.data.t().contiguous().t()
    torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True), (expected,))
    w.data = torch.empty(0)
    with pytest.raises(RuntimeError, match=r"shape \(3, 4\) was saved"):
        y.backward()


def test_a_graph_that_saves_nothing_goes_backward_twice():
    def scenario(function):
        (x,) = leaves((3,))()
        y = function(x)
        y.backward(), y.backward()
        return x.grad

    same(scenario, lambda x: (x + 1).sum())


def test_a_checkpoint_meets_the_same_code_after_other_sizes_were_compiled():
    def backend(module, inputs):  # each variant saves other tensors
        variants.append(module)
        count = len(variants)
        return lambda *given: [each * torch.ones([1] * count) for each in module(*given)]

    variants, inputs = [], leaves((2, 3), (4, 3), (6, 3))()
    compiled = fast(lambda x: x.sin().tanh(), backend=backend)
    sum(checkpoint(compiled, x, use_reentrant=False).sum() for x in inputs).backward()
    assert len(variants) == 2
    torch.testing.assert_close([x.grad for x in inputs], [x.cos() / x.sin().cosh() ** 2 for x in inputs])
