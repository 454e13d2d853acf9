"""Nothing runs out of order or twice, or is skipped: cached functions, marked functions and custom operators."""

import dataclasses
import functools
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensor_harness import agree

import firesteel

X = torch.arange(3.0)


def test_a_cache_is_read_as_it_would_be_called():
    from firesteel.runtime.polyfills.operations import MISSING
    from firesteel.runtime.polyfills.stdlib import entry_of
    from firesteel.torch_api.unsafe import can_read_lru_caches

    assert can_read_lru_caches()
    calls = [((), {}), ((1,), {}), ((1.0,), {}), (("a",), {}), (((1,),), {}), ((1, 2), {}), ((1,), {"k": 2})]
    for size, typed in [(None, False), (None, True), (3, False), (3, True)]:
        cached = functools.lru_cache(size, typed)(lambda *args, **kwargs: [args, kwargs])
        for args, kwargs in calls * 2:
            named, hits = sum(kwargs.items(), ()), cached.cache_info().hits
            before, result = entry_of(cached, args, named), cached(*args, **kwargs)
            assert before is (result if cached.cache_info().hits > hits else MISSING)
            assert entry_of(cached, args, named) is result


@settings(max_examples=12)
@given(
    st.sampled_from([None, 0, 1, 2, 3]),
    st.booleans(),
    st.lists(st.none() | st.tuples(*[st.integers(0, 3)] * 3), min_size=4, max_size=8),
)
def test_a_cache_counts_and_evicts_as_in_eager(size, has_effects, calls):
    def scenario(compile):
        log, state = [], {"offset": 0}

        @functools.lru_cache(size)
        def table(n):
            if has_effects:
                log.append(n)
            return n * 2 + state["offset"]

        fast, seen = compile(lambda x, a, b, c: (x + 1, table(a), table(b), table(c))), []
        for keys in calls:
            state["offset"] += 100
            seen.append(table.cache_clear() if keys is None else (fast(X, *keys), tuple(table.cache_info())))
        return seen, log

    agree(scenario, fullgraph=True, backend="eager", recompile_limit=64)


class Recipe:
    def __init__(self, pattern):
        self.axes = [int(axis) for axis in pattern.split()]


def test_misses_that_only_compute_data_leave_one_graph():
    """As einops does: one cache's entry is a key of the next, beside sizes that change."""

    def scenario(compile):
        recipe_of = functools.lru_cache(Recipe)

        @functools.lru_cache
        def plan(recipe, shape):
            return list(recipe.axes), [shape[recipe.axes[0]], -1]

        def rearrange(x):
            axes, shape = plan(recipe_of("1 0"), x.shape)
            return x.permute(axes).reshape(shape)

        fast = compile(lambda x: rearrange(rearrange(x.sin()).cos()))
        seen = [fast(torch.ones(rows, 3)) for rows in (4, 4, 4, 5, 6, 7, 5)]
        return seen, tuple(recipe_of.cache_info()), tuple(plan.cache_info())

    counts = agree(scenario, fullgraph=True)
    assert counts["graphs"] == counts["segments"] == 2


@pytest.mark.parametrize("use", [lambda entry: entry, lambda entry: entry.append(1), lambda entry: [entry[0]]])
def test_an_entry_that_is_kept_or_changed_is_the_caches_own(use):
    def scenario(compile):
        table = functools.cache(lambda n: [[n]])
        fast = compile(lambda x, n: (x + 1, use(table(n))))
        results = [(fast(X, n)[1], table(n)) for n in (1, 1, 2, 3, 3)]
        return [(list(entry), got is entry, bool(got) and got[0] is entry[0]) for got, entry in results]

    agree(scenario, fullgraph=True, backend="eager")


def test_a_miss_sees_the_writes_before_it_and_none_after():
    def scenario(compile):
        state, levels = {"level": 0}, []
        before, after = (functools.cache(lambda n: state["level"] + len(levels)) for _ in range(2))

        def step(x, n):
            first = before(n)
            state["level"] += 1
            levels.append(n)
            return x + first, after(n)

        fast = compile(step)
        return [(fast(X, n), before(n), after(n)) for n in (0, 1, 2, 2, 3)]

    agree(scenario, fullgraph=True, backend="eager")


def test_a_cache_is_managed_in_compiled_code_and_keys_are_hashed_in_program_order():
    @dataclasses.dataclass
    class Key:
        size: int

        def __hash__(self):
            return hash(self.size)

    def scenario(compile):
        table, key = functools.cache(lambda key: 1 / key.size), Key(1)

        def step(x, size):
            key.size = size
            try:
                x = x * table(key)
            except ZeroDivisionError:
                table.cache_clear()
            return x, table.cache_info().currsize

        fast = compile(step)
        return [fast(X, size) for size in (1, 1, 2, 0, 2)]

    agree(scenario, fullgraph=True, backend="eager")


@pytest.mark.parametrize("mark", [torch.compiler.allow_in_graph, torch.compiler.assume_constant_result])
@pytest.mark.parametrize("locks", [False, True])
def test_a_marked_function_runs_on_every_call(mark, locks):
    def scenario(compile):
        lock, calls = threading.Lock(), []

        @mark
        def count():
            if locks:
                with lock:
                    pass
            calls.append(1)
            return len(calls)

        fast = compile(lambda x: x.sin() * count())
        return [fast(X) for _ in range(4)], calls

    assert not agree(scenario, fullgraph=True, backend="eager")["graph_breaks"]


SEEN = []


@torch.library.custom_op("order::visit", mutates_args=())
def visit(x: torch.Tensor) -> torch.Tensor:
    SEEN.append(len(SEEN))
    if x[0] < 0:
        raise ValueError("negative")
    return x + len(SEEN)


def test_a_custom_operator_shares_pythons_state_and_raises_into_its_handler():
    def program(x, shift):
        SEEN.append("before")
        x = visit(x.exp())
        try:
            return visit(x + shift) * len(SEEN)
        except ValueError:
            return x - len(SEEN)

    def scenario(compile):
        SEEN.clear()
        fast = compile(program)
        return [fast(X, torch.tensor(shift)) for shift in (0.0, 0.0, -99.0, 0.0)], list(SEEN)

    counts = agree(scenario, fullgraph=True)
    assert counts["graphs"] >= 3 and not counts["reruns"]


def test_a_segment_with_a_cached_call_is_stored():
    table = functools.cache(lambda n: (n, n + 1))
    for _ in range(2):
        firesteel.reset()
        table.cache_clear()
        assert firesteel.compile(lambda x: x * table(2)[1])(X).tolist() == [0, 3, 6]
    assert (firesteel.stats()["cache_hits"], firesteel.stats()["graphs"], table.cache_info().misses) == (1, 0, 1)
