"""Programs on which a small slip of the tracer would silently change the answer, or recompile on every call."""

import collections
import contextlib
import copy
import fractions
import functools
import random
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from capture_harness import Graphs, counting, same
from hypothesis import given
from hypothesis import strategies as st

import firesteel


def agrees(make, *calls, **options):
    """`make()` gives a function with fresh state. Each call must give what it gives in plain Python."""
    plain, fast = make(), Graphs().compile(make(), **options)
    with counting() as events:
        for args in calls or [(), ()]:
            assert repr(fast(*args)) == repr(plain(*args))
    assert events["segments"]
    return events


# Exceptions and generators


def pause(breaks):
    if breaks:
        firesteel.graph_break()


def leaves_its_handler_for_another_consumer(breaks):
    def produce():
        try:
            raise KeyError(1)
        except KeyError:
            pause(breaks)
            yield repr(sys.exception())
        pause(breaks)
        yield repr(sys.exception())

    produced = produce()
    try:
        raise ValueError(2)
    except ValueError:
        first = next(produced)
    return first, next(produced)


def sees_the_exception_of_its_consumer(breaks):
    def produce():
        while True:
            pause(breaks)
            yield repr(sys.exception())

    produced = produce()
    try:
        raise ValueError(2)
    except ValueError:
        first = next(produced)
    return first, next(produced)


def is_thrown_into(breaks, items=2):
    def produce():
        pause(breaks)
        yield from range(items)

    produced = produce()
    try:
        raise ValueError(2)
    except ValueError:
        next(produced, None)
        try:
            produced.throw(KeyError(1))
        except KeyError as error:
            return repr(error.__context__)


def is_thrown_into_once_finished(breaks):
    return is_thrown_into(breaks, items=0)


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        leaves_its_handler_for_another_consumer,
        sees_the_exception_of_its_consumer,
        is_thrown_into,
        is_thrown_into_once_finished,
    ],
)
def test_a_generator_that(program, breaks):
    agrees(lambda: program, (breaks,), (breaks,))


def test_an_error_from_outside_has_a_traceback_once_it_is_thrown():
    def produce():
        try:
            yield
        except KeyError as error:
            yield error.__traceback__ is None

    def throw(error):
        next(produced := produce())
        return produced.throw(error)

    assert Graphs().compile(throw)(KeyError()) is False


def test_an_error_is_chained_to_the_one_that_the_caller_handles():
    @Graphs().compile
    def context():
        try:
            raise KeyError(1)
        except KeyError as error:
            return repr(error.__context__)

    assert context() == "None"
    try:
        raise ValueError(2)
    except ValueError:
        assert context() == "ValueError(2)"


def test_a_recorded_warning_is_there_at_once():
    def count():
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            warnings.warn("now", stacklevel=1)
            return len(seen)

    agrees(lambda: count)


# Containers

STEPS = {
    "append": lambda items: items.append(7),
    "pop": lambda items: items.pop(),
    "pop first": lambda items: items.pop(0) if type(items) is list else items.popleft(),
    "first": lambda items: items[0],
    "second": lambda items: items[1],
    "last": lambda items: items[-1],
    "third last": lambda items: items[-3],
    "length": len,
    "all": list,
    "reverse": lambda items: items.reverse(),
    "insert": lambda items: items.insert(0, 8) if type(items) is list else items.appendleft(8),
}
SEQUENCES = [list, collections.deque, functools.partial(collections.deque, maxlen=2)]


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=6), st.sampled_from(SEQUENCES), st.permutations(range(4)))
def test_a_list_or_deque_from_outside(names, kind, lengths):
    steps = [STEPS[name] for name in names]

    def run(items):
        results = []
        for step in steps:
            with contextlib.suppress(IndexError):
                results.append(step(items))
        return results

    fast = Graphs().compile(run, fullgraph=True)
    for length in lengths:
        ours, theirs = kind(range(length)), kind(range(length))
        assert (fast(ours), ours) == (run(theirs), theirs)


@pytest.mark.parametrize(
    ("items", "step"),
    [
        (list(range(30)), lambda items: items.pop()),
        (collections.deque(range(30)), lambda items: items.popleft()),
        (collections.deque(maxlen=15), lambda items: (items.append(1), items[-1], len(items))),
        ([], lambda items: (items.append(1), items.append(2), items.pop())),
    ],
)
def test_stacks_queues_and_windows_compile_once(items, step):
    assert agrees(lambda: functools.partial(step, copy.copy(items)), *[()] * 20, fullgraph=True)["segments"] == 1


class AlwaysEqual:
    def __hash__(self):
        return id(self)

    def __eq__(self, other):
        return True


class Alias:
    def __hash__(self):
        return hash("name")

    def __eq__(self, other):
        return other == "name"


class Sized:
    def __len__(self):
        return np.int64(3)


class Hiding(list):
    def __iter__(self):
        return iter(())


def stores_equal_keys(table):
    table[1], table[True] = "a", "b"
    return table


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda cls: len({cls(): 1, cls(): 2}), AlwaysEqual),
        (lambda key: ({"name": 1}.get(key), "name" in {key}), Alias()),
        (lambda key: {1: 2}.get(key), fractions.Fraction(1)),
        (lambda sized: type(len(sized)), Sized()),
        (lambda items: (1 in items, items.count(1)), Hiding([1])),
        (lambda table: table | {"b": 2}, collections.OrderedDict(a=1)),
        (lambda table: table | {"b": 2}, collections.defaultdict(int)),
        (stores_equal_keys, {}),
    ],
)
def test_protocols_of_the_users_classes(function, argument):
    agrees(lambda: functools.partial(function, copy.copy(argument)), fullgraph=True)


def test_a_read_only_view_shows_writes_to_what_is_behind_it():
    def make():
        table, owner = {}, type("Owner", (), {"count": 0, "__module__": None})
        view, namespace = types.MappingProxyType(table), vars(owner)

        def run():
            table["count"] = table.get("count", 0) + 1
            first = view["count"]
            owner.count += 1
            return first, namespace["count"]

        return run

    agrees(make, fullgraph=True)


# Cached functions


def test_a_cached_call_with_keywords_can_be_made_twice():
    @functools.cache
    def recipe(size, *, scale):
        return size * scale

    agrees(lambda: lambda size: recipe(size, scale=2) + recipe(size + 1, scale=2), (1,), (2,), fullgraph=True)


def test_a_cached_function_runs_in_the_modes_of_its_caller():
    weight = torch.ones(2, 2, requires_grad=True)
    square = functools.cache(lambda: weight @ weight)

    def run(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return square() + x

    graphs = Graphs()
    graphs.compile(run, fullgraph=True)(torch.ones(2))
    assert (square().requires_grad, square().dtype, len(graphs)) == (False, torch.bfloat16, 1)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


class Settings:
    level = 0


def test_a_cached_function_sees_earlier_writes():
    def make():
        settings, count = Settings(), 0
        level, counted = functools.cache(lambda: settings.level), functools.cache(lambda: count)

        def run():
            nonlocal count
            settings.level += 1
            first = level()
            count += 5
            return first, counted()

        return run

    agrees(make, fullgraph=True)


def test_random_draws_keep_their_order():
    def make():
        noise = functools.cache(lambda: torch.rand(2))
        return lambda: (torch.rand(2) * random.random(), noise() + random.randint(0, 9))

    results = []
    for run in (make(), Graphs().compile(make(), fullgraph=True)):
        torch.manual_seed(0)
        random.seed(0)
        results.append([run(), run()])
    same(*results)


# Modules


class Scale(torch.nn.Module):
    def __init__(self, factor=2):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor

    def doubled(self):
        return type(self)(self.factor * 2)


def test_a_compiled_module_makes_and_copies_modules_as_the_original_does():
    module, graphs = Scale(), Graphs()
    fast = graphs.compile(module)
    assert type(fast.doubled()) is Scale
    copy.copy(fast).factor = 5
    assert module.factor == 2
    module.owners = [fast]
    duplicate = copy.deepcopy(fast)
    assert duplicate.owners[0] is duplicate
    same(duplicate(torch.ones(2)), torch.full((2,), 2.0))
    assert graphs.calls == 1
