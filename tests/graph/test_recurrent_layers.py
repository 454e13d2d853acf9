"""`nn.LSTM`, `GRU` and `RNN` are loops, with packed sequences too."""

import subprocess
import sys

import pytest
import torch
from graph_harness import check, final_graphs, lines_with, live_objects, randn
from torch import nn
from torch.nn.utils import rnn

import firesteel
from firesteel.report import logs

LAYERS = {
    "stacked": lambda: nn.LSTM(3, 4, 2, dropout=0.4, batch_first=True),
    "projected": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
    "both ways": lambda: nn.GRU(3, 4, bidirectional=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", batch_first=True).double(),
}


def with_parameters(layer, make):
    """The harness compares the gradients of a program's inputs."""

    def inputs():
        layer.zero_grad()
        return [*make(), list(layer.parameters())]

    return inputs


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [pytest.param(make, id=name, marks=[pytest.mark.slow] * (name != "projected")) for name, make in LAYERS.items()],
)
def test_a_layer_is_a_loop_at_any_length_and_batch(make):
    layer = make()
    dtype = layer.weight_hh_l0.dtype
    calls = [with_parameters(layer, randn((*sizes, 3), requires_grad=True)) for sizes in ((5, 2), (7, 6))]
    with logs.captured("post_grad_graphs") as texts:
        (graph,) = check(lambda x, _: layer(x.to(dtype)), *calls, dynamic=True)
    assert "loop(" in texts[0] and not any("rnn_layer" in text for text in texts)
    assert not live_objects(graph.artifact)


@pytest.mark.slow
def test_one_sequence_with_a_given_state():
    layer = nn.LSTM(3, 4)
    calls = [with_parameters(layer, randn((length, 3), (1, 4), (1, 4), requires_grad=True)) for length in (4, 1)]
    check(lambda x, h, c, _: layer(x, (h, c)), *calls)


def test_the_projection_and_the_weights_gradients_are_outside_the_loops():
    layer = nn.LSTM(3, 4)
    for text in final_graphs(lambda x: layer(x)[0], torch.randn(5, 2, 3, requires_grad=True)):
        assert text.split("\n\n")[1].count("mm(") == 1, text


@pytest.mark.parametrize("padding", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_a_small_embedding_is_projected_before_it_is_looked_up(padding):
    layer = nn.GRU(16, 4)

    def inputs():
        table = torch.randn(4, 16).index_fill(0, torch.tensor(3), torch.nan)  # which no token names
        return torch.randint(3, (6, 3)), table.requires_grad_()

    program = lambda tokens, table, _: layer(nn.functional.embedding(tokens, table, padding))[0]
    with logs.captured("post_grad_graphs") as texts:
        check(program, with_parameters(layer, inputs))
    products = [line for text in texts for line in lines_with(text, "mm(") + lines_with(text, "addmm(")]
    assert any("[4, 12]" in line for line in products) and not any("[18, " in line for line in products), products


@pytest.mark.slow
def test_a_layer_of_static_sizes_needs_no_symbols():
    code = """if True:
        import sys, torch, firesteel
        firesteel.compile(torch.nn.LSTM(3, 4, 2), fullgraph=True)(torch.randn(5, 2, 3))[0].sum().backward()
        assert firesteel.stats()["kernels"] and not {"sympy", "torch._dynamo"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "error"), [({"freeze": True}, 1e-5), ({"quantize": "int8"}, 0.03)], ids=str)
def test_a_frozen_layer_follows_its_weights(options, error):
    layer, x = nn.LSTM(128, 128).eval(), torch.randn(5, 2, 128)
    compiled = firesteel.compile(layer, fullgraph=True, **options)
    with torch.no_grad(), logs.captured("post_grad_graphs") as texts:
        for _ in range(2):
            assert (compiled(x)[0] - layer(x)[0]).norm() < error * layer(x)[0].norm()
            layer.weight_hh_l0.mul_(2)
    assert "loop(" in texts[0]


def packed(layer, **padding):
    def program(x, lengths, _=None):
        output, state = layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(output, batch_first=True, **padding), output.data, state

    return program


@pytest.mark.parametrize(
    ("make", "padding"),
    [
        (lambda: nn.GRU(3, 4, bidirectional=True), {}),
        pytest.param(
            lambda: nn.LSTM(3, 4, 2, dropout=0.4), {"total_length": 7, "padding_value": -1.0}, marks=pytest.mark.slow
        ),
    ],
)
def test_packed_sequences_of_any_lengths_are_one_graph(make, padding):
    layer = make()
    batch = lambda lengths: lambda: [torch.randn(3, 6, 3, requires_grad=True), torch.tensor(lengths)]
    calls = [with_parameters(layer, batch(each)) for each in ([2, 5, 3], [6, 6, 6], [1, 1, 1])]
    assert len(check(packed(layer, **padding), *calls)) == 1


@pytest.mark.slow
def test_a_sequence_that_was_packed_outside():
    layer = nn.GRU(3, 4).requires_grad_(False)
    calls = [
        lambda each=each: [rnn.pack_sequence([torch.randn(n, 3) for n in each])] for each in ([4, 2], [5, 5, 1], [3, 2])
    ]
    check(lambda sequence: layer(sequence), *calls)


def test_wrong_lengths_and_states_raise_eagers_errors():
    layer = nn.GRU(3, 4).requires_grad_(False)
    compiled, x = firesteel.compile(packed(layer)), torch.randn(2, 4, 3)
    compiled(x, torch.tensor([2, 4]))
    with pytest.raises(RuntimeError, match="has to be greater than 0"):
        compiled(x, torch.tensor([2, 0]))
    with pytest.raises(RuntimeError, match=r"Expected hidden size \(1, 4, 4\)"):
        firesteel.compile(layer)(x, torch.zeros(1, 1, 4))
