"""What is safe among threads in CPython stays safe. Another thread acts inside the graph, so no luck is needed."""

import collections
import itertools
import sys
import threading
import types

import pytest
import torch
from capture_harness import Graphs

import firesteel

X = torch.ones(2)


class Meanwhile:
    """A back end that runs `action` once, inside the next graph that starts."""

    def __init__(self):
        self.action, self.graphs = None, 0

    def __call__(self, module, inputs):
        self.graphs += 1

        def run(*inputs):
            action, self.action = self.action, None
            if action:
                worker = threading.Thread(target=action)
                worker.start()
                worker.join()
            return module(*inputs)

        return run


@pytest.fixture(autouse=True)
def another_thread():
    done = threading.Event()
    (worker := threading.Thread(target=done.wait)).start()
    yield
    done.set()
    worker.join()


def overlapped(program, action=None):
    """The results of three calls, of a fourth, and of what ran in the middle of that: by default, a fifth."""
    backend, inner = Meanwhile(), []
    fast = firesteel.compile(program, backend=backend, fullgraph=True, verify="never")
    results = [fast(X) for _ in range(3)]
    backend.action = lambda: inner.append((action or (lambda: fast(X)))())
    return [*results, fast(X), *inner]


TAKING = {
    "popleft": (lambda: collections.deque(range(9)), lambda jobs: jobs.popleft()),
    "list.pop": (lambda: list(range(9)), lambda jobs: jobs.pop()),
    "list.pop(1)": (lambda: list(range(9)), lambda jobs: jobs.pop(1)),
    "popitem": (lambda: dict.fromkeys(range(9)), lambda jobs: jobs.popitem()[0]),
    "set.pop": (lambda: set(range(9)), lambda jobs: jobs.pop()),
    "count": (itertools.count, lambda jobs: next(jobs)),
    "iterator": (lambda: iter(range(9)), lambda jobs: next(jobs)),
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(("make", "take"), TAKING.values(), ids=TAKING)
def test_each_job_is_taken_once(make, take, first):
    jobs = make()
    before, after = (lambda x: (take(jobs), x.sin())[0]), (lambda x: (x.sin(), take(jobs))[1])
    assert len(set(overlapped(before if first else after))) == 5


def test_one_thread_wins_a_key():
    owners, keys = {}, iter([0, 1, 2, 3, 3])
    fast = firesteel.compile(lambda x, key, me: (owners.setdefault(key, me), x.sin())[0], backend=(both := Meanwhile()))
    seen = [fast(X, next(keys), "first") for _ in range(3)]
    both.action = lambda: seen.append(fast(X, 3, "second"))
    assert [fast(X, 3, "first"), *seen] == ["first"] * 5 and owners[3] == "first"


class Slotted:
    __slots__ = ("n",)


def counters():
    module, slotted, cls, listed, keyed, n = torch.nn.Module(), Slotted(), type("C", (), {"n": 0}), [0], {"n": 0}, 0
    module.n = slotted.n = 0

    def in_attribute(owner):
        owner.n += 1
        return owner.n

    def in_item(owner, key):
        ticket = owner[key]
        owner[key] = ticket + 1
        return ticket + 1

    def in_cell():
        nonlocal n
        n += 1
        return n

    attributes = [lambda owner=owner: in_attribute(owner) for owner in (module, slotted, cls)]
    return [*attributes, lambda: in_item(listed, 0), lambda: in_item(keyed, "n"), in_cell]


@pytest.mark.parametrize("kind", range(6))
@pytest.mark.parametrize("when", ["before", "between", "after"])
def test_each_ticket_is_taken_once(kind, when):
    take = counters()[kind]
    program = {
        "before": lambda x: (x * take()).sum(),
        "between": lambda x: (x.sin(), take(), x.cos())[1],
        "after": lambda x: (x.sin(), take())[1],
    }[when]
    assert len(set(map(int, overlapped(program)))) == 5 and take() == 6


def test_a_ticket_that_the_rest_of_the_graph_uses():
    take = counters()[0]
    assert sorted(map(int, overlapped(lambda x: (x.abs() * take()).mean()))) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("make", [lambda: [0], lambda: collections.deque([0] * 3, maxlen=3)])
def test_another_threads_append_is_kept(make):
    shared = make()

    def program(x):
        y = x.sin() * sum(0 for _ in shared)
        shared.append("ours")
        return y

    overlapped(program, lambda: shared.append("theirs"))
    assert list(shared)[-2:] == ["theirs", "ours"]


@pytest.mark.parametrize("casts", [False, True])
def test_a_flag_shows_while_the_graph_runs(casts):
    state, seen = types.SimpleNamespace(busy=False), []

    def program(x):
        x = x.double() if casts else x
        state.busy = True
        try:
            return x.sin()
        finally:
            state.busy = False

    def backend(module, inputs):
        return lambda *inputs: (seen.append(state.busy), module(*inputs))[1]

    firesteel.compile(program, backend=backend, fullgraph=True, verify="never")(X)
    assert seen[-1] and not state.busy


def test_writes_are_replayed_in_the_programs_order():
    state, results, seen = types.SimpleNamespace(ready=0), [], set()

    def program(x):
        results.append(x.sin())
        state.ready += 1

    def watch(frame, event, arg):
        seen.add(len(results) - state.ready)
        return watch

    fast, before = firesteel.compile(program, backend="eager", verify="never"), sys.gettrace()
    fast(X)
    sys.settrace(watch)
    try:
        fast(X)
    finally:
        sys.settrace(before)
    assert seen == {0, 1}


def test_caches_and_step_counters_leave_one_graph():
    layers = [types.SimpleNamespace(keys=X, steps=0) for _ in range(4)]
    state, kept = types.SimpleNamespace(calls=0), [X] * 4

    def decode(x):
        state.calls += 1
        for at, layer in enumerate(layers):
            x = x.sin()
            layer.keys = kept[at] = torch.cat([layer.keys, x])[-2:]
            layer.steps += 1
        return x

    graphs = Graphs()
    fast = graphs.compile(decode, fullgraph=True, verify="never")
    for _ in range(3):
        fast(X)
    assert (graphs.calls, state.calls, layers[-1].steps) == (3, 3, 3)
