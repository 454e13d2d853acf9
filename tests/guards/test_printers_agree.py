"""Each kind of guard means the same in Python, in the table, under a snapshot, and in its message."""

import collections
import math
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import firesteel
from firesteel.capture.emit import segment_source
from firesteel.guards import checker, kinds, sources
from firesteel.guards.guard_map import GuardMap
from firesteel.guards.kinds import Assumption
from firesteel.guards.native_loop import guard_loop
from firesteel.guards.sources import BinarySource, ReferenceSource, RootSource, literal, named, tuple_source
from firesteel.guards.table import GuardTable
from firesteel.llvm import machine
from firesteel.marks import marked_bounds
from firesteel.runtime.segment import PASSED, Segment


class Thing:
    pass


THING = Thing()
BINDINGS = {"Thing_0": Thing, "thing_0": weakref.ref(THING), "marked_bounds_0": marked_bounds}
TARGET = RootSource("target")
X = TARGET.attribute("__dict__").item("x")
CPU = torch.device("cpu")


def marked(tensor):

    firesteel.mark_dynamic(tensor, 0, min=2, max=9)
    return tensor


NUMBERS = [0, 1, 2, 3, 2.0, 0.0, -0.0, math.nan, True, None, "a"]
CONTAINERS = [[], [1], [1, 2], (1,), {"a": 1}, {"b": 1, "c": 2}, collections.OrderedDict(a=1), {"a"}, "a", 3]
OBJECTS = [THING, Thing(), Thing, None, 1]
TENSORS = [
    *[torch.ones(2, 3), torch.ones(3, 3)[1:], torch.nn.Parameter(torch.ones(2, 3)), marked(torch.ones(2, 3))],
    *[torch.ones(3, 2).t(), torch.ones(2, 3).double(), torch.ones(2, 3, 1), torch.ones(2, 4), torch.ones(())],
    *[torch._neg_view(torch.ones(2, 3)), torch.ones(2, 3).to_sparse(), torch.ones(2, 3, device="meta"), None],
    *[torch.ones(2, 3, dtype=torch.cfloat), torch.ones(2, 3, dtype=torch.cfloat).conj(), torch.ones([1] * 6)],
]
MODEL = TARGET.attribute("model")
PEER = named("torch.ones").call(literal(2), literal(3))


def like(*guards):
    pattern = kinds.Pattern("block_0", (MODEL,), tuple(Assumption(guard, ()) for guard in guards))
    return kinds.Like(X, MODEL, pattern, ())


# A guard on `x`, the values to try, and what the guard means, written independently.
KINDS = [
    (kinds.Exists(X.item("a")), CONTAINERS, lambda x: isinstance(x, dict) and "a" in x),
    (kinds.Truth(X), NUMBERS + CONTAINERS, bool),
    (kinds.Truth(X, False), NUMBERS + CONTAINERS, lambda x: not x),
    (kinds.Truth(X.length(), False), CONTAINERS, lambda x: len(x) == 0),
    (kinds.Truth(X.length()), CONTAINERS, lambda x: len(x) != 0),
    (kinds.Truth(BinarySource(sources.UnarySource("-", X), "<", literal(-1))), NUMBERS, lambda x: x > 1),
    (kinds.Truth(sources.FormulaSource("{0} % 2", (X,))), NUMBERS, lambda x: x % 2),
    (kinds.Identical(X, literal(None)), OBJECTS, lambda x: x is None),
    (kinds.Identical(X, literal(None), False), OBJECTS, lambda x: x is not None),
    (kinds.IsObject(X, ReferenceSource("thing", "thing_0", True, False)), OBJECTS, lambda x: x is THING),
    (kinds.HasType(X, ReferenceSource("Thing", "Thing_0", False, True)), OBJECTS, lambda x: type(x) is Thing),
    (kinds.Equals(X, literal(2)), NUMBERS, lambda x: x == 2),
    (kinds.Equals(X, X), NUMBERS, lambda x: x == x),
    (kinds.Equals(named("tuple").call(X), tuple_source([literal("a")])), CONTAINERS, lambda x: [*x] == ["a"]),
    (kinds.Equals(sources.SliceSource(X, 1, None).item(0), literal(2)), CONTAINERS, lambda x: [*x][1] == 2),
    (kinds.SameValue(X, literal(-0.0)), [0.0, -0.0, math.nan], lambda x: str(x) == "-0.0"),
    (kinds.SameValue(X, literal(math.nan)), [0.0, math.nan, math.inf], math.isnan),
    (kinds.Between(X, literal(1), literal(2)), NUMBERS, lambda x: x in (1, 2)),
    (kinds.HasLength(X, 1), CONTAINERS, lambda x: len(x) == 1),
    (kinds.LongerThan(X, 1), CONTAINERS, lambda x: len(x) >= 2),
    (kinds.LongerThan(X, 2**40), [range(2**41), range(9)], lambda x: len(x) > 9),
    (kinds.Contains(X, literal("a")), CONTAINERS, lambda x: "a" in x),
    (kinds.Contains(X, literal("a"), False), CONTAINERS, lambda x: "a" not in x),
    (like(kinds.Truth(MODEL), kinds.Equals(MODEL.item(0), literal(1))), CONTAINERS, lambda x: x in ([1], [1, 2], (1,))),
    (like(kinds.Between(MODEL, literal(1), literal(2))), NUMBERS, lambda x: 1 <= x <= 2),
    (kinds.MarkedAs(X, named("marked_bounds_0"), literal(())), TENSORS[:5], lambda x: x is not TENSORS[3]),
    (kinds.TensorMatch(X, torch.float32, CPU, (2, 3), (3, 1)), TENSORS, lambda x: id(x) in map(id, TENSORS[:4])),
    (kinds.TensorMatch(X, torch.cfloat, CPU, (2, 3), (3, 1)), TENSORS, lambda x: x is TENSORS[-3]),
    (kinds.TensorMatch(X, torch.float32, CPU, (1,) * 6, (1,) * 6), TENSORS, lambda x: x is TENSORS[-1]),
    (
        kinds.TensorMatchesPeer(X, PEER, torch.float32, CPU, literal((2, 3)), literal((3, 1))),
        TENSORS,
        lambda x: id(x) in map(id, TENSORS[:4]),
    ),
]


def test_every_kind_is_tried():
    abstract = {kinds.Guard, kinds.Pin, kinds.Learns}  # only openers have the last, and they have no table
    every = {kind for kind in sources.KINDS.values() if issubclass(kind, kinds.Guard)}
    assert every - abstract == {type(guard) for guard, _, _ in KINDS}


def holds(meaning, value):
    try:
        return bool(meaning(value))
    except (TypeError, IndexError):
        return False


@pytest.mark.parametrize(("guard", "values", "meaning"), KINDS, ids=[type(each[0]).__name__ for each in KINDS])
def test_all_printers_agree(guard, values, meaning, monkeypatch):
    monkeypatch.setattr(segment_source, "FEWEST_ROWS", 0)
    monkeypatch.setattr(checker, "LONGEST_WAIT", 1)
    assumptions = [Assumption(kinds.Exists(X), ()), Assumption(guard, ())]
    made = segment_source.assemble(["target"], assumptions, {}, ["return ()"], {X.text: "x"}, tabulate=True)
    stored = GuardMap.from_bytes(made.guards.to_bytes())
    assert stored.listing(verbose=False) == made.guards.listing(verbose=False)
    assert {holds(meaning, value) for value in values} == {True, False}

    def tier(wait):
        monkeypatch.setattr(checker, "FIRST_WAIT", wait)
        segment = Segment.from_source(made.source, BINDINGS, None, made.guards, made.quick_source)
        segment.use_table(GuardTable(guard_loop(machine.current()), made.rows))
        return segment

    table, snapshot, target = tier(math.inf), tier(1), torch.nn.Module()

    def agree_on(value):
        vars(target)["x"], expected = value, holds(meaning, value)
        line = table.probe((target,))
        assert (line == PASSED) == expected
        for segment in (table, snapshot, snapshot, snapshot):  # which finds it stale, takes another, and uses that
            assert (segment.run(target) == ()) == expected
        if not expected:
            failure = made.guards.failure(line, table.namespace, (target,))
            assert failure == stored.failure(line, table.namespace, (target,))
            assert (
                "x" in failure.guard
                and "target" not in failure.guard
                and (not failure.old or failure.old != failure.new)
            )

    @settings(max_examples=3)
    @given(st.permutations(range(len(values))))
    def in_any_order(order):
        for position in order:
            agree_on(values[position])

    in_any_order()


def test_a_guard_moves_to_another_root():
    def moved(source):
        return RootSource("args").item(0) if source == TARGET else source.map(moved)

    guard = kinds.Equals(X.method("get", literal("a")), named("max").call(X.length(), key=X))
    assert guard.map(moved).text == guard.text.replace("target", "args[0]")


def test_a_long_chain_of_arithmetic_is_stored_and_worded():
    source, assumptions = TARGET, []
    for _ in range(3000):
        source = BinarySource(source, "+", source)
        assumptions.append(Assumption(kinds.Exists(source), ()))
    made = segment_source.assemble(["target"], assumptions, {}, [], {}, tabulate=False)
    note = GuardMap.from_bytes(made.guards.to_bytes()).get(max(made.guards.by_line))
    assert note.subject == source and "..." in note.text and len(note.text) < 1000
