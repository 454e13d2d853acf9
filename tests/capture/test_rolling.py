"""A Python loop whose turns are alike is one `loop` node, and nothing else about the program changes."""

import copy
import functools
import re

import pytest
import random_loops
import torch
from capture_harness import Graphs, counting, same
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrences import RECURRENCES
from rolled_programs import ROLLED, UNROLLED
from torch.utils._pytree import tree_leaves

import firesteel
from firesteel.report import logs

QUICK = {"a_generator", "indexed_and_sliced", "objects_and_closures", "first_and_last_turn", "updates_in_place"}
QUICK |= {"a_list_that_is_returned", "a_carried_float", "nested", "returns_to_go", "writes_the_last_item"}
QUICK |= {"sinkhorn", "every_third_turn", "appends_one_tensor", "asks_for_identity"}
QUICK |= {"branches_on_a_carried_float", "reads_the_whole_list"}


def each_of(table):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in table]


def operands(length, *, gradients=False):
    torch.manual_seed(length)
    x, w = torch.randn(length, 2, 4, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64) / 2
    firesteel.mark_dynamic(x, 0)
    return x, w.requires_grad_(gradients)


def gradients_of(result, inputs):
    outputs = [each for each in tree_leaves(result) if torch.is_tensor(each) and each.requires_grad]
    return torch.autograd.grad(sum(each.sin().sum() for each in outputs), inputs) if outputs else ()


@pytest.mark.parametrize("name", each_of(ROLLED))
def test_one_graph_serves_all_lengths(name):
    graphs = Graphs()
    fast = graphs.compile(ROLLED[name], fullgraph=True)
    for length in (9, 12, 7):
        same(fast(*operands(length)), ROLLED[name](*operands(length)))
    assert len(graphs) == 1
    assert "loop" in graphs.operators


@pytest.mark.slow
@pytest.mark.parametrize("name", ROLLED)
def test_native_code_and_its_gradients(name):
    fast = firesteel.compile(ROLLED[name], fullgraph=True)
    with counting() as events:
        for length in (9, 3, 2):
            results = []
            for program in (fast, ROLLED[name]):
                x, w = operands(length, gradients=True)
                results.append([result := program(x, w), gradients_of(result, w)])
            same(*results)
    assert events["kernels"]
    assert not events["graphs_run_as_captured"]


@pytest.mark.parametrize("name", each_of(UNROLLED))
def test_a_loop_whose_turns_differ_is_unrolled_with_a_hint(name):
    program, reason = UNROLLED[name]
    graphs = Graphs()
    with logs.captured("perf_hints") as hints:
        same(graphs.compile(program, fullgraph=True)(*operands(7)), program(*operands(7)))
    assert "loop" not in graphs.operators
    assert re.search(rf"The loop at rolled_programs.py:\d+ in {name} is unrolled, since .*{reason}", hints[0])


@pytest.mark.parametrize("name", each_of(RECURRENCES))
def test_a_recurrence_that_meets_five_lengths_makes_two_graphs(name):
    torch.manual_seed(0)
    program, inputs_for = RECURRENCES[name]()
    weights = list(program.parameters()) if isinstance(program, torch.nn.Module) else []
    fast = firesteel.compile(program, fullgraph=True)
    with counting() as events:
        for length in (3, 9, 12, 5, 40):
            inputs = inputs_for(length)
            got, want = fast(*copy.deepcopy(inputs)), program(*inputs)
            found, wanted = ([each, gradients_of(each, weights)] for each in (got, want))
            torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    assert events["graphs"] == 2
    assert events["kernels"]
    assert not events["graphs_run_as_captured"]


def repeat(x, count):
    for _ in range(count):
        x = x.sin() + 0.5
    return x


def test_a_long_constant_loop_is_rolled_and_a_short_one_is_not():
    for count, operators in ((2000, ["loop", "getitem"]), (3, ["sin", "add"] * 3)):
        graphs = Graphs()
        same(graphs.compile(repeat)(torch.ones(3), count), repeat(torch.ones(3), count))
        assert graphs.operators == operators


def test_counts_of_zero_and_less_get_code_of_their_own():
    def program(x, count):
        for step in range(count):
            y = x = x * 0.5 + step
        return y, step

    fast, x = Graphs().compile(program), torch.ones(3)
    for count in (4, 6, 2, 1):
        same(fast(x, count), program(x, count))
    for count in (0, -3):
        with pytest.raises(UnboundLocalError):
            fast(x, count)


def test_an_error_in_a_late_turn_comes_after_the_earlier_turns_effects():
    def program(table, places, out):
        for t in range(len(places)):
            out[t] = table[places[t]] + out[t - 1]

    fast, table, places = firesteel.compile(program), torch.arange(4.0), torch.arange(150) % 4
    fast(table, places, torch.zeros(150))
    places[40] = 9
    got, want = torch.zeros(2, 150)
    for function, out in ((fast, got), (program, want)):
        with pytest.raises(IndexError):
            function(table, places, out)
    assert want[39]
    same(got, want)


def test_a_subscript_that_runs_out_raises_in_its_turn():
    def program(x, count):
        total = x[0] * 0
        for t in range(count):
            total = total + x[t]
        return total

    fast, x = Graphs().compile(program), torch.arange(20.0)
    assert [fast(x, count) for count in (10, 12, 20)] == [45, 66, 190]
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        fast(x, 21)


def test_a_list_and_the_index_survive_a_graph_break_after_the_loop():
    def program(x):
        h, states = x[0] * 1, []
        for t in range(len(x)):
            h = h * 0.5 + x[t]
            states.append(h)
        firesteel.graph_break()
        h += t
        return states

    graphs, x = Graphs(), torch.randn(140, 3)
    same(graphs.compile(program)(x), program(x))
    assert "loop" in graphs.operators


def test_a_returned_list_passes_the_first_calls_check():
    def program(x, w):
        return [(row @ w).tanh() for row in x]

    x, w = torch.randn(130, 2, 4), torch.randn(4, 4)
    with counting() as events:
        same(firesteel.compile(program)(x, w), program(x, w))
    assert (events["graphs_verified"], events["mismatches"]) == (1, 0)
    assert events["kernels"] < 10


def test_each_turns_tensor_gets_its_whole_gradient():
    def program(x, w, seen):
        h, states = x[0] * w, []
        for row in x:
            h = (h * w + row).tanh()
            if seen is not None:
                h.register_hook(seen.append)
            states.append(h)
        return torch.stack(states).sum(), states[1], h

    def observe(function, seen):
        w = torch.tensor(0.5, requires_grad=True)
        loss, *states = function(torch.linspace(0, 1, 6), w, seen)
        return torch.autograd.grad(loss, [w, *states]), seen

    fast = Graphs().compile(program, dynamic=True)
    same(observe(fast, None), observe(program, None))
    same(observe(fast, []), observe(program, []))


def test_counters_and_cached_functions_count_every_turn():
    scale = functools.lru_cache(lambda name: len(name) / 10)

    class Counted:
        calls = 0

        def __call__(self, x):
            for _ in range(150):
                self.calls += 1
                x = x * scale("decay") + 1
            return x

    graphs, counted = Graphs(), Counted()
    fast = graphs.compile(counted, verify="never")
    for _ in range(4):
        same(fast(torch.zeros(2)), torch.full((2,), 2.0))
    assert (counted.calls, scale.cache_info().hits) == (600, 599)
    assert graphs.operators.count("loop") == len(graphs) <= 2


def test_each_of_several_equal_modules_adds_to_the_list_that_it_is_given():
    class Layer(torch.nn.Module):
        def forward(self, x, rows):
            for row in x:
                rows.append(row.sin())
            return x * 2

    layers = torch.nn.ModuleList(Layer() for _ in range(5))

    def program(x):
        x, rows = x * 1, []
        for layer in layers:
            x = layer(x, rows)
        return torch.stack(rows)

    graphs, (x, _) = Graphs(), operands(6)
    same(graphs.compile(program)(x), program(x))
    assert graphs.operators.count("loop") == 5


@settings(max_examples=4)
@given(st.integers(0, 10**6))
def test_random_loops(seed):
    random_loops.check(seed, backend="eager")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_loops_in_native_code(seed):
    random_loops.check(seed)
