"""A Python loop whose turns are alike is one `loop` node, and nothing else about the program changes."""

import copy
import functools
import operator
import re
from unittest import mock

import pytest
import random_loops
import torch
from capture_harness import Graphs, counting, same
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrences import RECURRENCES
from rolled_programs import ROLLED, UNROLLED
from torch._higher_order_ops import scan
from torch.utils._pytree import tree_leaves

import firesteel
from firesteel.capture.emit import reconstruct
from firesteel.capture.interpreter import limits
from firesteel.report import events as reported
from firesteel.report import logs

QUICK = {"a_generator", "indexed_and_sliced", "objects_and_closures", "first_and_last_turn", "updates_in_place"}
QUICK |= {"a_list_that_is_returned", "a_carried_float", "nested", "returns_to_go", "writes_the_last_item"}
QUICK |= {"sinkhorn", "every_third_turn", "appends_one_tensor", "asks_for_identity"}
QUICK |= {"branches_on_a_carried_float", "reads_the_whole_list", "a_list_under_two_names", "joins_an_empty_vector"}
QUICK |= {"scales_the_last_item_in_bulk"}


class Captured(Graphs):
    """Keeps the graphs of the eager back end, since a user's own is given no `loop` node."""

    def compile(self, model, verify="never", **options):
        fast = firesteel.compile(model, backend="eager", verify=verify, **options)

        def run(*args):
            with mock.patch.object(reported, "graph_captured", self.graphs.append):
                return fast(*args)

        return run


@pytest.fixture
def symbols_are_cheap(monkeypatch):
    monkeypatch.setattr(limits, "WORTH_SYMBOLS", 0)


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
    graphs = Captured()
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
    graphs = Captured()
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
        graphs = Captured()
        same(graphs.compile(repeat, dynamic=False)(torch.ones(3), count), repeat(torch.ones(3), count))
        assert graphs.operators == operators


def test_counts_of_zero_and_less_get_code_of_their_own():
    def program(x, count):
        for step in range(count):
            y = x = x * 0.5 + step
        return y, step

    fast, x = Captured().compile(program), torch.ones(3)
    for count in (4, 6, 2, 1):
        same(fast(x, count), program(x, count))
    for count in (0, -3):
        with pytest.raises(UnboundLocalError):
            fast(x, count)


def test_an_error_in_a_late_turn_comes_after_the_earlier_turns_effects(symbols_are_cheap):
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

    fast, x = Captured().compile(program), torch.arange(20.0)
    assert [fast(x, count) for count in (10, 12, 20)] == [45, 66, 190]
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        fast(x, 21)


def test_a_list_and_the_index_survive_a_graph_break_after_the_loop(symbols_are_cheap):
    def program(x):
        h, states = x[0] * 1, []
        for t in range(len(x)):
            h = h * 0.5 + x[t]
            states.append(h)
        firesteel.graph_break()
        h += t
        return states

    graphs, x = Captured(), torch.randn(140, 3)
    same(graphs.compile(program)(x), program(x))
    assert "loop" in graphs.operators


def test_a_returned_list_passes_the_first_calls_check(symbols_are_cheap):
    def program(x, w):
        return [(row @ w).tanh() for row in x]

    x, w, fast = torch.randn(130, 2, 4), torch.randn(4, 4), firesteel.compile(program)
    with counting() as events:
        same(first := fast(x, w), program(x, w))
    assert (events["segments_verified"], events["mismatches"]) == (1, 0)
    assert events["kernels"] < 10
    assert all(map(torch.equal, first, fast(x, w)))


def test_the_first_calls_check_sees_a_wrong_item_of_a_returned_list():
    def program(x):
        return [row.sin() for row in x]

    rows = reconstruct._rows
    backwards = lambda *args: f"{rows(*args)}[::-1]"
    with mock.patch.object(reconstruct, "_rows", backwards), pytest.raises(firesteel.MismatchError):
        Captured().compile(program, verify="first")(operands(6)[0])


@pytest.mark.parametrize("test", [operator.ne, operator.ge])
def test_a_test_of_the_index_that_held_in_all_turns_may_fail_in_a_later_call(test):
    def program(x, place):
        for t in range(len(x)):
            x = x + t if test(t, place) else -x
        return x

    fast, (x, _) = Captured().compile(program, dynamic=True), operands(6)
    for place in (-2, 0, 2):
        same(fast(x, place), program(x, place))


def test_an_item_that_is_a_view_sees_a_write_through_another_input():
    def program(x, alias):
        rows = [row[0] for row in x]
        alias += 1
        return torch.stack(rows)

    (x, _), (y, _) = operands(4), operands(4)
    same(Captured().compile(program)(x, x[:]), program(y, y[:]))


def test_an_empty_tensor_splits_into_one_piece():
    def program(x):
        return sum(piece.sum() + 1 for piece in x[2:].split(1))

    fast = Captured().compile(program)
    for length in (8, 2):
        same(fast(operands(length)[0]), program(operands(length)[0]))


def test_each_step_of_an_optimizer_has_its_own_count():
    def train(wrap):
        weight = torch.nn.Parameter(torch.ones(3))
        weight.grad, optimizer = torch.arange(3.0), torch.optim.Adam([weight], lr=0.1)
        optimizer.step()
        wrap(lambda x: [None for _ in range(len(x)) if optimizer.step()])(operands(6)[0])
        return weight

    graphs = Captured()
    same(train(graphs.compile), train(lambda steps: steps))
    assert "loop" in graphs.operators


def test_ints_that_follow_the_index_do_not_overflow():
    def program(x):
        h = x[0]
        for t in range(len(x)):
            h = h + t * 6364136223846793005 % 1000
        return h

    same(firesteel.compile(program, verify="never")(operands(4)[0]), program(operands(4)[0]))


def test_a_constant_loop_that_needs_a_symbol_is_rolled_only_if_that_saves_loading_sympy(monkeypatch):
    def program(x, count):
        for t in range(count):
            x = x + t
        return x

    monkeypatch.setattr(limits, "WORTH_ROLLING", [(10, 0)])
    monkeypatch.setattr(limits, "LONG_LOOP", 30)
    monkeypatch.setattr(limits, "LONG_LOOP_NODES", 0)
    for count, worth, is_rolled in ((15, 20, False), (25, 20, True), (40, 100, True), (16, 20, True)):
        monkeypatch.setattr(limits, "WORTH_SYMBOLS", worth)
        graphs, x = Captured(), torch.ones(2, requires_grad=count == 16)
        same(graphs.compile(program, dynamic=False)(x, count), program(x, count))
        assert ("loop" in graphs.operators) == is_rolled


def test_a_users_back_end_is_given_no_loop():
    def program(x):
        return scan(lambda h, row: (h + row, h * row), sum(row.sin() for row in x), x)[1]

    graphs, (x, _) = Graphs(), operands(3)
    same(graphs.compile(program, fullgraph=True)(x), (x.sin().sum(0) + x.cumsum(0) - x) * x)
    assert "loop" not in graphs.operators


def test_a_users_pass_is_given_the_operators_of_a_loop_and_of_a_recurrent_layer():
    gru, seen = torch.nn.GRU(4, 4).double(), []

    def program(x):
        return sum(row.sin() for row in gru(x)[0])

    def look(module):
        seen.append({str(node.target) for node in module.graph.nodes if node.op == "call_function"})
        return module

    x, _ = operands(3)
    with torch.no_grad():
        same(firesteel.compile(program, passes=[look], fullgraph=True, verify="never")(x), program(x))
    (targets,) = seen
    assert {"aten.sin.default", "aten.sigmoid.default"} <= targets
    assert all(target.startswith("aten.") for target in targets)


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

    fast = Captured().compile(program, dynamic=True)
    same(observe(fast, None), observe(program, None))
    same(observe(fast, []), observe(program, []))


def test_counters_and_cached_functions_count_every_turn(symbols_are_cheap):
    scale = functools.lru_cache(lambda name: len(name) / 10)

    class Counted:
        calls = 0

        def __call__(self, x):
            for _ in range(150):
                self.calls += 1
                x = x * scale("decay") + 1
            return x

    graphs, counted = Captured(), Counted()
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

    graphs, (x, _) = Captured(), operands(6)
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
