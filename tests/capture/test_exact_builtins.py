"""Programs in the corners of Python's builtins give CPython's results, errors and effects."""

import collections
import copy
import functools
import heapq
import itertools
import operator
import pickle
import random
import warnings
import weakref

import pytest
import torch
from capture_harness import Graphs, counting

from firesteel import graph_break

PROGRAMS = {}


def program(*makers, whole=False):
    """Each maker gives the arguments of one call. A `whole` program must be one segment."""
    return lambda function: PROGRAMS.setdefault(function.__name__, (function, makers or [tuple], whole)) and function


def caught(action, *args, **kwargs):
    try:
        return action(*args, **kwargs)
    except Exception as error:
        return type(error).__name__, str(error)


class Thing:
    pass


THINGS = [Thing() for _ in range(3)]


# Identity


@program(*[lambda at=at: (THINGS, {id(THINGS[at])}, {id(THINGS[at]): at}) for at in range(3)], whole=True)
def ids_made_outside(things, skipped, table):
    ids = [id(thing) for thing in things]
    return [each in skipped for each in ids], [table.get(each) for each in ids], ids, ids[0] < ids[1], hex(ids[2])


@program(*[lambda at=at: (THINGS, [id(THINGS[at])]) for at in range(3)], whole=True)
def ids_beside_numbers(things, skipped):
    seen = set(skipped)
    seen.add(id(things[0]))
    return [id(thing) in seen for thing in things], [id(thing) in skipped for thing in things], len(seen)


@program(lambda: THINGS[:2], lambda: THINGS[:1] * 2, whole=True)
def ids_of_aliases(first, second):
    new = Thing()
    return len({id(first), id(second), id(new)}), id(new) == id(first), isinstance(id(new), int), hash(first)


@program()
def id_of_a_new_object_as_a_number():
    first, second = Thing(), Thing()
    seen = {id(first), id(second)}
    is_ordered = (id(first) < id(second)) != (id(second) < id(first))
    return is_ordered, any(id(Thing()) in seen for _ in range(3))


@program(lambda: ["a b"] * 2, lambda: ("a b", " ".join("ab")), lambda: (2.5, float("2.5")), lambda: (7, int("7")))
def identity_of_equal_values(first, second):
    table = {first: 1, second: 2}
    return first is second, table, tuple([]) is tuple()


@program(lambda: [float("nan")] * 2, lambda: (float("nan"), float("nan")))
def identity_of_nan(first, second):
    return first in [second], [first] == [second], len({first, second})


@program(lambda: ((1, 2), frozenset({1, 2})), whole=True)
def immutable_containers_are_not_copied(pair, frozen):
    return pair[:] is pair, pair * 1 is pair, pair + () is pair, frozenset(frozen) is frozen, frozen.copy() is frozen


# Arguments


class Odd:
    def __str__(self):
        return 1

    def __index__(self):
        return "a"

    def __hash__(self):
        return 0.5

    def __iter__(self):
        return 1


BAD_CALLS = [
    (str, Odd()), (hash, Odd()), (iter, Odd()), (list.append, (), 1), ([].reverse, 1), ("".join, 5), (dict, [1]),
    (dict, ["abc"]), (sum, [], b""), (functools.reduce, max, 5), (map, abs), (itertools.cycle, 5), (max, 1),
    (itertools.islice, [], -1), (itertools.count, "a"), (itertools.combinations, [], None), (enumerate, [], "a"),
    ([Thing()].index, 1), (collections.deque([Thing()]).remove, 1), (operator.getitem, [1], "a"), (heapq.heappop, []),
    (operator.getitem, collections.deque(), slice(1)), (operator.add, [], ()), (collections.deque, [], -1),
    (operator.attrgetter, 1), (frozenset, [], []), (reversed, {1}), ({}.popitem, True), (abs, Thing(), 1),
]  # fmt: skip


@pytest.mark.parametrize("call", BAD_CALLS, ids=lambda call: call[0].__name__)
def test_a_bad_call_fails_as_in_cpython(call):
    fast = Graphs().compile(caught, verify="never")
    want = caught(*call)
    assert want[0].endswith("Error") and fast(*call) == want


# Change during iteration


def changed_in_a_loop(container, change):
    seen = []
    for item in container:
        seen.append(item)
        change(container, item)
    return seen


CHANGES = [
    (lambda: collections.deque([1, 2, 3]), lambda queue, item: queue.rotate()),
    (lambda: collections.deque([1, 2, 3]), lambda queue, item: (queue.__setitem__(0, item), graph_break())),
    (lambda: collections.OrderedDict(a=1, b=2), lambda table, key: table.move_to_end(key)),
    (lambda: {1: 1, 2: 2}, lambda table, key: (table.pop(key), table.setdefault(key + 9, 0))),
    (lambda: {1: 1, 2: 2}, lambda table, key: table.update({key: 5})),
    (lambda: {1, 2}, lambda members, member: members.add(member + 9)),
    (lambda: [1, 2, 3, 4], lambda items, item: items.remove(item)),
]


@program(*[lambda make=make, change=change: (make(), change) for make, change in CHANGES])
def outside_container_changed(container, change):
    return caught(changed_in_a_loop, container, change)


@program(*[lambda pair=pair: pair for pair in CHANGES])
def new_container_changed(make, change):
    return caught(changed_in_a_loop, container := make(), change), container


@program(lambda: ([3, 1, 2],))
def list_seen_and_changed_in_a_sort(items):
    lengths = []
    items.sort(key=lambda item: lengths.append(len(items)) or -item)
    return lengths, caught(items.sort, key=lambda item: items.append(0) or items.pop() or item)


class Clearing:
    def __init__(self, items, answer):
        self.items, self.answer = items, answer

    def __eq__(self, other):
        self.items.clear()
        return self.answer


@program(lambda: (list, True), lambda: (collections.deque, True), lambda: (collections.deque, False))
def cleared_by_a_comparison_of_remove(kind, answer):
    items = kind(["a"])
    items.extend([Clearing(items, answer), "c"])
    return caught(items.remove, "c"), len(items)


# The order of sets


def some_sets(seed):
    draw = random.Random(seed)
    return [set(draw.sample(range(200), draw.randrange(2, 30))) for _ in range(2)]


@program(*[functools.partial(some_sets, seed) for seed in range(3)], whole=True)
def sets_combined(first, second):
    grown = {*first, 1024, 8}
    grown -= second
    grown.discard(8)
    grown ^= {3, 64, 99}
    views = dict.fromkeys(sorted(first)).keys() | second, second - dict.fromkeys(range(50)).keys()
    results = first | second, first & second, first ^ second, frozenset(first).difference([1, 2]), grown, *views
    return [list(each) for each in results], grown.pop(), grown.pop(), str(grown), results


@program(*[functools.partial(some_sets, seed) for seed in range(2)])
def outside_sets_changed(first, second):
    first.add(512)
    union = first | second
    second.update(first)
    return list(first), list(union), second.pop(), list(second)


@program(whole=True)
def equal_members_of_other_types():
    return repr({1, 2} & {1.0, 2.0, 3.0}), repr({1.0, 5, 6} & {True}), list({"a", "b", "c"} - {"b"}), list({9, 1, 17})


# Iterators

LAZY = [
    lambda xs: map(abs, xs), lambda xs: filter(None, xs), lambda xs: zip(xs, xs), enumerate, reversed, iter,
    lambda xs: reversed(tuple(xs)), lambda xs: iter(dict.fromkeys(xs).items()), lambda xs: iter(set(xs)),
    lambda xs: reversed(collections.deque(xs)), itertools.cycle, itertools.accumulate, itertools.pairwise,
    lambda xs: itertools.chain(xs, xs), lambda xs: itertools.islice(xs, 1, None, 2), lambda xs: itertools.count(2),
    lambda xs: itertools.product(xs, repeat=2), lambda xs: itertools.tee(xs)[0], lambda xs: itertools.repeat(1, 3),
    lambda xs: next(itertools.groupby(xs, bool))[1], lambda xs: itertools.zip_longest(xs, "a"),
    lambda xs: iter(lambda: 1, 0),
]  # fmt: skip


@pytest.mark.parametrize("make", LAZY)
def test_an_iterator_outlives_the_call_as_itself(make):
    def start(items):
        iterator = make(items)
        return type(iterator), next(iterator), iterator

    def observe(run):
        kind, first, iterator = run([3, 1, 2, 5, 4])
        with warnings.catch_warnings(action="ignore"):
            copies = [caught(copy.deepcopy, iterator), caught(lambda: pickle.loads(pickle.dumps(iterator)))]
        return kind, first, type(iterator), [list(itertools.islice(each, 9)) for each in (iterator, *copies)]

    assert observe(Graphs().compile(start, verify="never")) == observe(start)


def test_a_loop_over_lazy_iterators_stays_compiled_after_a_break():
    def loop(x, scales):
        for at, (scale, shift) in enumerate(zip(map(abs, scales), itertools.count(1))):
            if at == 1:
                graph_break()
            x = x * scale + shift
        return x

    graphs, x = Graphs(), torch.ones(2)
    assert graphs.compile(loop, verify="never")(x, [-2, 3, 4, 5]).equal(loop(x, [-2, 3, 4, 5]))
    assert graphs.calls == 2


@program(lambda: ([1, 2, 0, 3],), whole=True)
def lazy_iterators_go_on_after_an_error(items):
    def stop(item):
        raise StopIteration

    inverses = itertools.starmap(operator.truediv, zip(items[::-1], items))
    return [caught(next, inverses)[0] if at == 2 else next(inverses) for at in range(4)], list(map(stop, items))


@program(lambda: (map(abs, [-1, -2, -3]), zip("ab", (1, 2)), iter({8, 1, 2})), whole=True)
def iterators_made_outside(mapped, zipped, members):
    return next(mapped), list(mapped), list(zipped), list(members)


# Lifetimes


class Noisy:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("freed")


def owned(noisy):
    log, holder = [], Thing()
    holder.items = [Noisy(log) if noisy else Thing(), Thing()]
    holder.current = {"deep": Noisy(log) if noisy else Thing()}
    return holder, log


@program(lambda: owned(False), lambda: owned(True))
def finalizers_run_in_program_order(holder, log):
    first = holder.items.pop(0)
    log.append("popped")
    del first
    log.append(len(log))
    holder.current = None
    log.append(len(log))
    return list(log)


@program(lambda: ([],))
def local_dies_with_its_frame(log):
    def inner():
        noisy = Noisy(log)
        graph_break()
        log.append("inner")

    inner()
    log.append("outer")
    return list(log)


def weakly_held():
    owners = {"a": Thing(), "b": Thing()}
    return owners, weakref.WeakValueDictionary(owners)


@program(weakly_held)
def weak_dictionary_forgets(owners, cache):
    owners.pop("a")
    return len(cache), "a" in cache, "b" in cache, owners.clear(), len(cache)


@program()
def unread_local_keeps_its_object():
    things = [Thing()]
    watch = weakref.ref(things[0])
    graph_break()
    return watch() is None


# Length hints


class Asked:
    def __init__(self, log, length):
        self.log, self.length, self.left = log, length, 2

    def __iter__(self):
        self.log.append("iter")
        return self

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return "a"

    def __length_hint__(self):
        self.log.append("hint")
        return self.length


class Sized(Asked):
    def __len__(self):
        self.log.append("len")
        if self.length is None:
            raise TypeError
        return self.length


def starred(iterable):
    first, *rest = iterable
    rest[:0] = [first]
    return rest


@program(lambda: (Sized, 2), lambda: (Asked, 2), whole=True)
def collecting_asks_for_a_length(cls, length):
    log, items = [], []
    items += cls(log, length)
    items[:0] = cls(log, length)
    takers = list, tuple, sorted, set, starred, "".join, lambda it: [*it], lambda it: max(*it), itertools.product
    return items, [(list(take(cls(log, length))), log.append("|")) for take in takers], log


@program(lambda: (Sized, -1), lambda: (Sized, None), lambda: (Asked, -1), lambda: (Asked, NotImplemented))
def lengths_that_are_wrong(cls, length):
    log = []
    return caught(list, cls(log, length)), log


def plainly(value):
    """Results as something that compares by value, and by order."""
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        return type(value), [plainly(item) for item in value]
    return plainly(list(value.items())) if isinstance(value, dict) else (type(value), value)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    function, makers, whole = PROGRAMS[name]
    fast = Graphs().compile(function, verify="never", recompile_limit=32)
    with counting() as events:
        for make in [*makers, *makers]:
            assert plainly(fast(*make())) == plainly(function(*make()))
    assert 0 < events["segments"] <= (len(makers) if whole else 1000)
