"""The equal layers of a stack share one body through the later stages, and compute what they would have inline."""

import copy
import operator

import pytest
import torch
from tensor_harness import agree, assert_alike
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel import pipeline
from firesteel.errors import MismatchError
from firesteel.graph.autodiff import backward
from firesteel.graph.optimize import simplify
from firesteel.runtime.ops.attention import attend
from firesteel.runtime.ops.higher_order import call
from firesteel.support.fx_nodes import nested_nodes
from firesteel.verify import bisection

DEPTH, WIDTH = 7, 8


@pytest.fixture
def lowered(monkeypatch):
    """The ATen graphs that reach the target."""
    graphs, code_generator = [], pipeline.code_generator

    def watched(*args):
        generator = code_generator(*args)
        return generator._replace(compile=lambda module: graphs.append(module.graph) or generator.compile(module))

    monkeypatch.setattr(pipeline, "code_generator", watched)
    return graphs


def calls_in(graph):
    return graph.find_nodes(op="call_function", target=call)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, mask=None, angles=None):
        heads = self.up(self.norm(x)).unflatten(-1, (2, -1)).transpose(1, 2)
        turned = heads * (0.5 if angles is None else angles.cos())
        mixed = functional.scaled_dot_product_attention(turned, heads, heads, attn_mask=mask)
        return self.finish(self.down(mixed.transpose(1, 2).flatten(2)).tanh() * 0.5 + 0.1)

    def finish(self, y):
        return y


class Stack(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(DEPTH))

    def forward(self, x, *args):
        for layer in self.layers:
            x = x + layer(x, *args)
        return x


def finishing(finish):
    return type("Custom", (Layer,), {"finish": finish})


def inferring(model, *lengths):
    def scenario(compile):
        fast = compile(own := copy.deepcopy(model))
        with torch.no_grad():
            return [fast(torch.randn(2, length, WIDTH)) for length in lengths or (5, 5)], own.state_dict()

    return scenario


def training(model):
    def scenario(compile):
        fast = compile(own := copy.deepcopy(model))
        for _ in range(2):
            fast(torch.randn(2, 5, WIDTH, requires_grad=True)).square().mean().backward()
        return [each.grad for each in own.parameters()], own.state_dict(), torch.rand(1)

    return scenario


def test_all_layers_but_the_last_share_a_body_that_has_the_residual(lowered):
    assert agree(inferring(Stack(), 5, 6))["kernels"]
    for graph in lowered:  # the second has symbolic sizes
        calls = calls_in(graph)
        assert len(calls) == DEPTH - 1 and len({each.args[0] for each in calls}) == 1
        assert all(each.args[1][0].target is operator.getitem for each in calls[1:])


def test_a_layer_that_differs_stays_out_of_it(lowered):
    model = Stack()
    model.layers[2].norm.eps = 0.5
    agree(inferring(model))
    assert len(calls_in(lowered[0])) == DEPTH - 2


def test_a_mask_is_still_seen_to_be_causal_and_what_is_shared_is_computed_once(lowered):
    class Model(Stack):
        def forward(self, x):
            positions = torch.arange(x.shape[1])
            return super().forward(x, positions[None, :] <= positions[:, None], x[:, None, :, :4])

    agree(inferring(Model()))
    nodes = list(nested_nodes(lowered[0]))
    attentions = [node for node in nodes if node.target is attend]
    assert calls_in(lowered[0]) and len(attentions) == 2
    assert all(each.kwargs["is_causal"] and each.kwargs["attn_mask"] is None for each in attentions)
    assert [node.graph for node in nodes if node.target is torch.ops.aten.cos.default] == [lowered[0]]


def test_a_mask_is_not_made_again_from_what_has_been_written_since(lowered):
    class Model(Stack):
        def forward(self, x):
            scores = x[0, :, :5] * 1
            mask = (scores > 0) | torch.eye(5, dtype=torch.bool)
            scores.neg_()
            return super().forward(x, mask)

    agree(inferring(Model()))
    assert calls_in(lowered[0])


def test_training_with_dropout_buffers_and_a_tied_weight(lowered):
    def finish(self, y):
        self.calls.add_(y.detach().mean())
        return functional.dropout(y, 0.25)

    model = Stack(finishing(finish))
    model.layers[3].up.weight = model.layers[1].up.weight
    assert not agree(training(model))["graphs_run_as_captured"]
    assert [len(calls_in(graph)) for graph in lowered] == [DEPTH - 1] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("dropout", "culprit"), [(0.25, "cut_bodies"), (0.0, "inline_scalars")])
def test_a_fault_of_a_joint_pass_in_a_shared_backward_body_is_caught(dropout, culprit, monkeypatch):
    def faulty(builder):
        for node in builder.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
            node.target = node.target if calls_in(builder.graph) else torch.ops.aten.sin.default

    monkeypatch.setattr(simplify, "inline_scalars", faulty)
    monkeypatch.setattr(bisection, "REDUCTION_SECONDS", 0)
    model = Stack(finishing(lambda self, y: functional.dropout(y.sin(), dropout)))
    with pytest.raises(MismatchError, match=f"(?s)backward pass's gradients.*the pass {culprit}"):
        training(model)(firesteel.compile)


@pytest.mark.slow
def test_training_under_autocast_saves_no_copies_of_the_weights(lowered):
    model, x, saved = Stack(), torch.randn(2, 5, WIDTH), []
    fast = firesteel.compile(model, verify="never")
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        fast(x)
    assert lowered and saved
    assert not any(each.shape == (WIDTH, WIDTH) and each.dtype is torch.float32 for each in saved)


def test_checkpointed_layers_save_only_their_inputs(lowered):
    class Model(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=False)
            return x

    agree(training(Model(finishing(lambda self, y: functional.dropout(y, 0.25)))))
    first, *rest = calls_in(lowered[0])
    assert len(rest) == DEPTH - 2 and [each.is_floating_point() for each in first.meta["val"]] == [True, False]


@pytest.mark.slow
def test_the_backward_pass_is_still_cut_into_buckets(lowered, monkeypatch):
    monkeypatch.setattr(backward, "BYTES_ON_ONE_PROCESS", 1500)
    agree(training(Stack()))
    assert len(lowered) > 2 and sum(len(calls_in(graph)) for graph in lowered[1:]) == DEPTH - 1


@pytest.mark.slow
def test_a_hook_on_a_tensor_inside_a_layer_sees_all_of_its_gradient():
    class Keeping(Layer):
        def finish(self, y):
            self.kept = y
            return y * y

    model, x = Stack(Keeping), torch.randn(2, 5, WIDTH, requires_grad=True)
    gradients = [torch.autograd.grad(each(x).sum(), model.layers[3].kept) for each in (model, firesteel.compile(model))]
    assert_alike(*gradients)


def test_small_layers_go_several_to_a_body(lowered):
    model = nn.Sequential(*[each for _ in range(40) for each in (nn.Linear(WIDTH, WIDTH), nn.Tanh())])
    agree(inferring(model))
    assert len(calls_in(lowered[0])) == 6


def test_a_marked_layer_is_shared_in_a_short_stack_too(lowered):
    model = Stack(type("Marked", (Layer,), {"forward": torch.compiler.nested_compile_region(Layer.forward)}))
    del model.layers[3:]
    agree(inferring(model))
    assert len(calls_in(lowered[0])) == 2


@pytest.mark.slow
def test_layers_side_by_side_and_frozen_ones_stay_flat(lowered):
    class Heads(Stack):
        def forward(self, x):
            return torch.stack([layer(x) for layer in self.layers])

    agree(inferring(Heads()))
    agree(inferring(Stack().eval()), freeze=True)
    assert len(lowered) == 2 and not any(map(calls_in, lowered))


def test_explain_shows_the_body_and_its_lines():
    with torch.no_grad():
        [graph] = firesteel.explain(Stack())(torch.randn(2, 5, WIDTH)).graphs
    assert "def graph_0(" in graph.code and graph.code.count("scaled_dot_product_attention(") == 2
