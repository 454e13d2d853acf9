"""A snapshot replaces most of a guard table. No change may get past it."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from changing_model import CHANGES, as_captured, new_model
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import firesteel
from firesteel.guards.snapshot import Snapshot
from firesteel.guards.table import decode


def snapshots():
    return firesteel.stats()["guard_snapshots"]


def check(changes, *, learns=True, **options):
    """Return the number of recompiles, since a graph may well be right for tensors that it was not made for."""
    model, parts = new_model()
    model.requires_grad_(learns)
    fast, x = firesteel.compile(model, recompile_limit=50, verify="never", **options), torch.randn(2, 3)
    graphs = firesteel.stats()["graphs"]
    for number, name in enumerate([None, *changes], 1):
        if name:
            CHANGES[name](model, parts, number)
        before, want = snapshots(), model(x)
        for _ in range(2):
            got = fast(x)
            torch.testing.assert_close(got, want)
            assert got.requires_grad == want.requires_grad
        assert name or snapshots() > before
    return firesteel.stats()["graphs"] - graphs - 1


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    recompiles = check([name], learns=name != "base requires_grad", backend=as_captured)
    assert recompiles == 1 or name not in ("strides", "swap", "requires_grad", "base requires_grad")


@pytest.mark.parametrize("name", ["parameter", "values", "data", "through data", "strides"])
def test_a_change_to_a_frozen_weight_is_seen(name):
    with torch.no_grad():
        assert check([name], freeze=True) == 1


@given(st.lists(st.sampled_from(sorted(CHANGES.keys() - {"swap"})), min_size=2, max_size=4))
def test_any_changes_are_seen(changes):
    check(changes, backend=as_captured)


def test_the_rows_that_are_left_do_not_grow_with_the_model(monkeypatch):
    left, shortened = [], Snapshot.shortened

    def counting(snapshot):
        rows, constants = shortened(snapshot)
        left.append(len(list(decode(rows))))
        return rows, constants

    monkeypatch.setattr(Snapshot, "shortened", counting)
    for depth in (2, 12):
        model = nn.Sequential(*[nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)) for _ in range(depth)]).eval()
        with torch.no_grad():
            firesteel.compile(model, freeze=True, verify="never")(torch.ones(1, 2, 2, 2))
    assert len(left) == 2 and left[0] == left[1] < 40


def test_a_dict_that_keeps_changing_is_left_to_the_table():
    model, parts = new_model()
    fast, x, before = firesteel.compile(model, backend=as_captured), torch.randn(2, 3), firesteel.stats()
    for call in range(40):
        parts.block.calls = call
        fast(x)
    added = firesteel.stats() - before
    assert (added["guard_snapshots"], added["guard_snapshots_stale"], added["graphs"]) == (2, 1, 1)
    parts.block.scale = 3.0
    torch.testing.assert_close(fast(x), model(x))


def test_a_snapshot_keeps_nothing_alive():
    model, parts = new_model()
    call, before = firesteel.compile(lambda model, x: model(x), backend=as_captured), snapshots()
    call(model, torch.randn(2, 3))
    assert snapshots() > before
    references = [weakref.ref(each) for each in (model, parts.block, parts.block.linear.weight, parts.Block)]
    del model, parts
    gc.collect()
    assert [each() for each in references] == [None] * 4
    other, _ = new_model()
    torch.testing.assert_close(call(other, torch.ones(2, 3)), other(torch.ones(2, 3)))


@pytest.mark.parametrize("name", ["Block", "block", "b"])
def test_a_table_keeps_no_class_alive_whatever_its_name(name):
    cls = type(name, (nn.Module,), {"forward": lambda self, x: x * 2})
    call, before = firesteel.compile(lambda model, x: model(x), backend=as_captured), snapshots()
    call(cls(), torch.ones(2))
    assert snapshots() > before
    reference = weakref.ref(cls)
    del cls
    gc.collect()
    assert reference() is None


class Local(threading.local):
    scale = 2


class Watched(Local):
    def __getattribute__(self, name):
        return super().__getattribute__(name)


@pytest.mark.parametrize("cls", [Local, Watched])
def test_each_thread_is_held_to_its_own_attributes(cls):
    state, before = cls(), snapshots()
    fast = firesteel.compile(lambda x: x * state.scale, backend=as_captured)

    def scaled(scale):
        state.scale = scale
        return fast(torch.ones(1)).item()

    assert scaled(3) == 3 and snapshots() > before
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(scaled, 4).result() == 4


def test_a_snapshot_outlasts_the_method_that_it_was_taken_in():
    class Generator(torch.nn.Sequential):
        def generate(self, x):
            return [self(x) for _ in range(3)]

    fast = firesteel.compile(Generator(*[torch.nn.Linear(3, 3) for _ in range(3)]), backend=as_captured)
    before = firesteel.stats()
    for _ in range(3):
        fast.generate(torch.randn(2, 3))
    added = firesteel.stats() - before
    assert (added["guard_snapshots"], added["guard_snapshots_stale"]) == (1, 0)
