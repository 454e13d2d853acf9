"""Sizes and numbers that change from call to call share a graph, and stay right."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tensor_harness import agree, agree_on
from torch import nn

import firesteel
from firesteel.errors import SizeRangeError


def over(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1), (False, 4)])
def test_the_option_dynamic(dynamic, graphs):
    calls = over((3, 4), (5, 4), (6, 4), (9, 4))
    assert agree_on(lambda x: x.sin().sum(0) / len(x), *calls, dynamic=dynamic, fullgraph=True)["graphs"] == graphs


@pytest.mark.parametrize("needs_grad", [False, True])
def test_pooling_and_circular_padding_keep_a_length_symbolic(needs_grad):
    def model(x):
        rows, image = x.transpose(1, 2), x[None].contiguous(memory_format=torch.channels_last)
        pools = F.max_pool1d(rows, 2), torch.max_pool1d(rows[0], 3, 2, padding=1, ceil_mode=True)
        return *pools, *F.max_pool1d(rows, 2, return_indices=True), F.pad(image, (1, 0, 2, 3), "circular")

    def scenario(compile):
        fast, results = compile(model), []
        for length in (8, 11, 30):
            x = torch.randn(2, length, 3)
            x[0, length - 4, 1] = math.nan if length > 8 else 0
            firesteel.mark_dynamic(x.requires_grad_(needs_grad), 1)
            results += *(outputs := fast(x)), [each.stride() for each in outputs]
            results += torch.autograd.grad(sum(each.sum() for each in outputs), x) if needs_grad else ()
        return results

    assert agree(scenario, fullgraph=True)["graphs"] == 1


def test_pooling_too_short_a_row_raises_eagers_error():
    with pytest.raises(RuntimeError, match=r"max_pool1d\(\) Invalid computed output size"):
        firesteel.compile(lambda x: F.max_pool1d(x, 5), dynamic=True)(torch.ones(2, 3, 4))


def test_only_the_dimension_that_changed_is_generalised():
    shapes = []

    def backend(module, inputs):
        shapes.append(next(iter(module.graph.nodes)).meta["example_value"].shape)
        return module

    agree_on(lambda x: x.t() * 2, *over((3, 4), (5, 4)), backend=backend)
    assert [[type(size) for size in shape] for shape in shapes] == [[int, int], [torch.SymInt, int]]


@pytest.mark.parametrize("mark", [firesteel.mark_dynamic, torch._dynamo.mark_dynamic, torch._dynamo.maybe_mark_dynamic])
def test_a_marked_dimension_is_compiled_once(mark):
    def scenario(compile):
        fast, first = compile(lambda x: x.softmax(1)), torch.randn(3, 4)
        mark(first, 1)
        return [fast(x) for x in (first, torch.randn(3, 9), torch.randn(3, 2))]

    assert agree(scenario, fullgraph=True)["graphs"] == 1


@pytest.mark.parametrize("mark", [firesteel.mark_dynamic, torch._dynamo.mark_dynamic])
@pytest.mark.parametrize("marked_again", [False, True])
@pytest.mark.parametrize(("size", "words"), [(9, "at most 8"), (2, "at least 3")])
def test_a_size_outside_its_marked_range_is_named(mark, marked_again, size, words):
    firesteel.reset()
    fast, good, bad = firesteel.compile(lambda x: x + 1), torch.ones(2, 4), torch.ones(2, size)
    for x in (good, bad) if marked_again else (good,):
        mark(x, 1, min=3, max=8)
    fast(good)
    with pytest.raises(SizeRangeError, match=f"dimension 1 .* size {size} .*{words}"):
        fast(bad)
    assert fast(torch.ones(2, 8)).shape == (2, 8)


def test_a_marked_range_holds_where_compiled_code_would_serve_any_size():
    fast, x = firesteel.compile(lambda x: x - 1, dynamic=True), torch.ones(9)
    fast(x)
    firesteel.mark_dynamic(x, 0, max=8)
    with pytest.raises(SizeRangeError, match="dimension 0"):
        fast(x)


@pytest.mark.parametrize("arguments", [{"dim": 2}, {"dim": 0, "min": 5, "max": 4}])
def test_a_wrong_mark_is_refused(arguments):
    with pytest.raises(firesteel.FiresteelError, match="mark_dynamic"):
        firesteel.mark_dynamic(torch.ones(2, 2), **arguments)


def test_sizes_in_records_are_untied_once_they_differ():
    calls = [([(torch.randn(m),), (torch.randn(n),)],) for m, n in [(3, 3), (4, 4), (5, 6), (7, 2), (4, 9)]]
    counts = agree_on(lambda records: [x.cumsum(0) * len(x) for (x,) in records], *calls, fullgraph=True)
    assert counts["graphs"] == 3


PROGRAMS = {
    "subscripts": lambda x, n: (x[n], x[..., n, None], x[torch.tensor([0, 1]), n], x[-n, :n], x[len(x) - 1]),
    "assignment": lambda x, n: (x.__setitem__((slice(None), n), 2.0), x.__setitem__(n, x[0] * 2), x)[-1],
    "factories": lambda x, n: (torch.arange(n), torch.full((n, len(x)), n), torch.eye(n), torch.tensor([n, len(x)])),
    "linspace": lambda x, n: torch.linspace(0, 1, len(x)) * n,
    "selections": lambda x, n: (x.topk(n).values, x.narrow(1, n, 1) + 1, x.roll(n, 0), x.tril(n), x.repeat(n, 1)),
    "resampling": lambda x, n: F.interpolate(x[None, None], scale_factor=2.0, mode="bilinear"),
    "pooling": lambda x, n: (F.adaptive_avg_pool1d(x, 1), F.avg_pool1d(x, 2), F.layer_norm(x, x.shape[-1:])),
    "numbers": lambda x, n: (x / math.sqrt(x.size(1)) + max(n, 3) ** 2, divmod(len(x), n), f"{len(x)} rows"),
    "halves": lambda x, n: [each * n for each in x.repeat(1, 2).chunk(2, 1)],
    "einsum": lambda x, n: torch.einsum("ij,kj->ik", x, x).flatten()[n:],
    "clamps": lambda x, n: (x.clamp(-1 / n, 0.5 * n), x.pow(n), x.masked_fill(x > 1 / n, n), x.add(x, alpha=n / 7)),
}


# The fake kernels of torch 2.11 branch on whether a pooled size is odd, and on whether an exponent is 2.
GRAPHS = {"pooling": 2, "clamps": 2} if torch.__version__ < "2.13" else {}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_serves_every_size_and_number(name):
    calls = [(torch.randn(rows, columns), n) for rows, columns, n in [(7, 9, 2), (8, 11, 3), (12, 10, 5), (9, 17, 4)]]
    counts = agree_on(PROGRAMS[name], *calls, dynamic=True, fullgraph=True)
    assert (counts["graphs"], counts["reruns"]) == (GRAPHS.get(name, 1), 0)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, t: F.leaky_relu(x, t),
        lambda x, t: F.dropout(x, t),
        lambda x, t: F.layer_norm(x + 1, (4,), eps=t) * 2,
        lambda x, t: F.cross_entropy(x, torch.tensor([0, 1, 2]), label_smoothing=t),
        lambda x, t: x * torch.tensor(t),
        lambda x, t: (x + 1).unfold(1, 1, int(t * 40)).sum(),
    ],
)
def test_an_operator_that_takes_no_symbol_does_not_use_up_the_limit(program):
    x = torch.randn(3, 4)
    assert agree_on(program, *[(x, step / 20) for step in range(1, 13)], fullgraph=True)["recompiles"] <= 5


def test_a_recurrent_layer_over_many_lengths():
    lstm = nn.LSTM(3, 4).requires_grad_(False)
    counts = agree_on(lambda x: lstm(x.sin())[0] * 2, *over(*[(n, 2, 3) for n in range(2, 14)]), fullgraph=True)
    assert counts["graphs"] == 2


def test_strides_that_change():
    pool = torch.randn(12, 20)
    calls = [(pool[:n, : n + 2],) for n in range(2, 8)] + [(pool[:, ::step],) for step in (2, 3, 4)]

    def scenario(compile):
        fast = compile(lambda x: x.sum(1) + x[:, 0])
        return [fast(*call) for call in calls]

    assert agree(scenario, fullgraph=True)["graphs"] <= 4


def test_ints_beyond_a_register_are_left_to_python():
    assert agree_on(lambda x, n: (x * (n % 7), n * n), *[(torch.ones(2), 5**k) for k in (1, 2, 20, 30, 40)])["graphs"]


@pytest.mark.slow
def test_indexing_past_two_to_the_31():
    fast = firesteel.compile(
        lambda x, at: (x[at] + 1, x[-3:] * 2, x.amax()), dynamic=True, fullgraph=True, verify="never"
    )
    for size in (100, 2**31 + 9):
        x = torch.zeros(size, dtype=torch.int8)
        x[-2] = 5
        assert [each.tolist() for each in fast(x, torch.tensor([size - 2, 0]))] == [[6, 1], [0, 10, 0], 5]


def sliced(x, start, stop):
    part = x[start:stop]
    return part.sum(0), torch.cat([part, x]).shape, x[len(x) // 2 :] * (stop - start)


@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-11, 11), st.integers(-11, 11)), min_size=4, max_size=8))
def test_any_sequence_of_sizes_and_bounds(sequence):
    calls = [(torch.randn(size, 2), start, stop) for size, start, stop in sequence]
    assert agree_on(sliced, *calls, fullgraph=True, backend="eager")["graphs"] >= 1


def test_a_counter_that_changed_in_one_formula_is_an_input_in_all():
    def program(x, step):
        return x * (step + 1) if step < 3 else x / (step - 1)

    assert agree_on(program, *[(torch.ones(2), step) for step in range(8)], fullgraph=True)["graphs"] == 3


@pytest.mark.slow
def test_sizes_that_grow_too_involved_are_fixed():
    def program(x):
        for window in (3, 5, 7, 4, 6):
            x = F.pad(x, (0, -x.shape[1] % window)).unflatten(1, (-1, window)).repeat(1, 1, 2)[..., 1:].flatten(1)
        return x

    assert agree_on(program, *over((2, 10), (3, 10), (4, 10)), dynamic=True, fullgraph=True)["graphs"] == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_operator_left_to_aten_gets_the_layout_of_a_copy(dynamic):
    def program(x):
        return F.pdist(x) * 2, torch.bernoulli(x.contiguous().sigmoid()), torch.rand_like(x.contiguous())

    calls = [(torch.randn(5, 8)[:, ::2],), (torch.randn(4, 6).t(),)]
    assert agree_on(program, *calls, dynamic=dynamic, fullgraph=True)["reruns"] == 0
