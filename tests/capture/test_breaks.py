"""A graph break costs one split, wherever it is, and says why."""

import contextlib
import sys
import traceback
import warnings

import pytest
import torch
from capture_harness import Graphs, counting, same

import firesteel
from firesteel.report import logs

X = torch.linspace(-1, 1, 6)


def inner(x):
    x = x.sin()
    firesteel.graph_break()
    return x.cos()


@contextlib.contextmanager
def around(log):
    log.append("in")
    try:
        yield
    finally:
        log.append("out")


def nested(x, log):
    return (lambda y: inner(y * 2) + 1)(x).exp()


def in_with(x, log):
    with around(log), torch.no_grad():
        return inner(x * 2).exp()


def in_try(x, log):
    try:
        return inner(x * 2).exp()
    finally:
        log.append("finally")


def in_handler(x, log):
    try:
        return {}[0]
    except KeyError:
        return inner(x * 2).exp()


def in_generator(x, log):
    def parts():
        yield x * 2
        yield inner(x)

    return sum(parts()).exp()


def in_comprehension(x, log):
    return torch.stack([inner(x * 2) if i else x for i, _ in enumerate("ab")]).exp()


def in_property(x, log):
    return Lazy(x * 2).value.exp()


def in_operator(x, log):
    return (Lazy(x * 2) + 1).exp()


def in_sort_key(x, log):
    return sorted([x * 2], key=lambda y: len(inner(y)))[0].cos().exp()


class Lazy:
    def __init__(self, x):
        self.x = x

    @property
    def value(self):
        return inner(self.x)

    def __add__(self, other):
        return inner(self.x) + other


def eager_operators(function, *args):
    """The tensor operations that run outside any graph."""
    with torch.profiler.profile() as profile:
        function(*args)
    events = [event for event in profile.events() if event.name.startswith("aten::")]
    return {event.name for event in events if not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))}


@pytest.mark.parametrize(
    "program", [nested, in_with, in_try, in_handler, in_generator, in_comprehension, in_property, in_operator]
)
def test_one_split_at_any_depth(program):
    graphs, logs_ = Graphs(), ([], [])
    fast = graphs.compile(program)
    with counting() as events:
        for _ in range(3):
            same(fast(X, logs_[0]), program(X, logs_[1]))
    assert logs_[0] == logs_[1]
    assert (len(graphs), graphs.calls, events["graph_breaks"]) == (2, 6, 1)
    assert {"sin", "cos", "exp", "mul"} <= set(graphs.operators)


class Breaks(torch.nn.Module):
    def forward(self, x):
        return inner(x)


def test_a_break_in_one_iteration_leaves_the_other_iterations_in_one_graph():
    layers = [torch.nn.Linear(6 + extra, 7 + extra) for extra in range(12)]
    model, graphs = torch.nn.Sequential(layers[0], Breaks(), *layers[1:]), Graphs()
    same(graphs.compile(model)(X), model(X))
    assert (len(graphs), graphs.calls) == (2, 2)


@pytest.mark.parametrize("change", ["items.append(4)", "items.pop()", "items.clear()", "table[3] = 0", "table[9] = 9"])
@pytest.mark.parametrize("over", ["items", "table.values()", "table.items()"])
def test_a_loop_that_is_resumed_sees_changes_to_its_container(over, change):
    lines = f"for item in {over}:\n  graph_break(); log.append(item)\n  if len(log) == 1: {change}"
    exec(f"def program(items, table, log):\n {lines}", scope := {"graph_break": firesteel.graph_break})

    def outcome(function):
        arguments = [1, 2, 3], {1: 1, 2: 2, 3: 3}, []
        try:
            return function(*arguments), arguments
        except RuntimeError as error:
            return str(error), arguments

    assert outcome(Graphs().compile(scope["program"])) == outcome(scope["program"])


def test_an_iterator_from_outside_is_advanced_for_real():
    graphs, numbers = Graphs(), iter(range(10, 1000))
    fast = graphs.compile(lambda x, numbers: x * next(numbers), fullgraph=True)
    same([fast(X, numbers) for _ in range(5)], [X * number for number in range(10, 15)])
    assert next(numbers) == 15
    assert len(graphs) <= 2


def test_a_break_inside_a_builtin_leaves_the_rest_compiled():
    graphs = Graphs()
    same(graphs.compile(in_sort_key)(X, []), in_sort_key(X, []))
    assert {"mul", "sin", "exp"} <= set(graphs.operators)


def test_a_break_has_a_reason_a_stack_and_a_hint_and_is_reported_once():
    fast = Graphs().compile(nested)
    with logs.captured("graph_breaks") as texts:
        fast(X, [])
        fast(X.double(), [])
    (text,) = texts
    assert text.startswith("Graph break: `graph_break()` asks for one")
    assert text.index("in nested") < text.index("in inner") < text.index("firesteel.graph_break()") < text.index("Hint")


def test_fullgraph_raises_before_any_effect():
    log = []
    with pytest.raises(firesteel.GraphBreakError, match=r"(?s)test_breaks.py.*in inner"):
        Graphs().compile(in_with, fullgraph=True)(X, log)
    assert log == []


def report(x, history):
    with torch.no_grad():
        loss = x.square().mean().item()
        history.append(loss)
        print(f"{len(history)}: {loss:.3f}")


def long_loop(x, iterations, history):
    for iteration in range(iterations):
        x = (x * 0.9 + 0.01 * iteration).sin()
        report(x, history)
    return x * 2


def test_a_long_loop_with_breaks_is_a_cycle_of_few_graphs(capsys):
    graphs = Graphs()
    fast = graphs.compile(long_loop)
    for iterations in (2000, 7, 1, 0, 301):
        histories, graphs.calls = ([], []), 0
        got, printed = fast(X, iterations, histories[0]), capsys.readouterr().out
        same(got, long_loop(X, iterations, histories[1]))
        assert printed == capsys.readouterr().out
        assert histories[0] == pytest.approx(histories[1])
        assert graphs.calls <= 2 * iterations + 1
    assert len(graphs) <= 8


def test_that_loop_leaves_no_tensor_operation_eager():
    fast = firesteel.compile(long_loop)
    fast(X, 5, [])
    fast(X, 6, [])
    computing = {"aten::mul", "aten::add", "aten::sin", "aten::square", "aten::mean"}
    assert computing <= eager_operators(long_loop, X, 9, [])
    assert not computing & eager_operators(fast, X, 9, [])


def test_what_runs_at_a_break_sees_the_users_line():
    def program(x):
        x = x + 1
        firesteel.disable(warnings.warn)("from here", stacklevel=2)
        return x * 2

    with pytest.warns(UserWarning, match="from here") as caught:
        Graphs().compile(program)(X)
    assert (caught[0].filename, caught[0].lineno) == (__file__, program.__code__.co_firstlineno + 2)


def test_an_error_after_a_break_has_the_users_frames():
    def fail(x):
        firesteel.graph_break()
        return x.view(5)

    def program(x):
        return fail(x + 1)

    def lines(function):
        with pytest.raises(RuntimeError, match="invalid for input of size 6") as caught:
            function(X)
        return [(each.name, each.lineno) for each in traceback.extract_tb(caught.tb) if each.filename == __file__]

    assert lines(Graphs().compile(program)) == lines(program)


def test_locals_leaves_one_frame_to_cpython():
    def peek(x, scale=2):
        y = x * scale
        return y.sin(), sorted(locals())

    def program(x):
        y, names = peek(x.cos())
        return y.exp(), names

    graphs = Graphs()
    got, names = graphs.compile(program)(X)
    same(got, program(X)[0])
    assert names == ["scale", "x", "y"]
    assert graphs.operators == ["cos", "mul", "sin", "exp"]


def test_a_generator_that_outlives_the_call_is_a_real_one():
    def program(x):
        def halves(y):
            while True:
                y = y / 2
                yield y

        generator = halves(x)
        return next(generator), generator

    first, generator = Graphs().compile(program, fullgraph=True)(X)
    assert type(generator).__name__ == "generator"
    same([first, next(generator), next(generator)], [X / 2, X / 4, X / 8])


def test_a_dropped_generator_is_closed_when_cpython_would_close_it():
    def program(x, log):
        def parts():
            with around(log):
                yield x

        y = next(parts())
        log.append("after")
        return y + 1

    log = []
    Graphs().compile(program)(X, log)
    assert log == ["in", "out", "after"]


def test_a_dropped_generator_with_nothing_to_clean_up_is_no_break():
    def program(x):
        def parts():
            try:
                yield x
            except IndexError:
                return

        return next(parts()) + 1

    same(Graphs().compile(program, fullgraph=True)(X), X + 1)


def test_a_local_class_breaks_only_if_it_is_used():
    def program(x, use):
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(context, y):
                return y * 2

        return Twice.apply(x) if use else x + 1

    whole = Graphs().compile(program, fullgraph=True)
    same(whole(X, False), X + 1)
    with pytest.raises(firesteel.GraphBreakError, match="a class is defined"):
        whole(X, True)
    same(Graphs().compile(program)(X, True), X * 2)


def test_the_handled_exception_is_right_at_a_break():
    def program(x):
        try:
            raise KeyError("first")
        except KeyError:
            return x + 1, repr(firesteel.disable(sys.exception)())

    assert Graphs().compile(program)(X)[1] == "KeyError('first')"


def test_a_lock_is_really_held():
    import threading

    lock, state = threading.Lock(), []

    def program(x):
        with lock:
            state.append(firesteel.disable(lock.locked)())
            return x + 1

    same(Graphs().compile(program)(X), X + 1)
    assert state == [True]
    assert not lock.locked()
