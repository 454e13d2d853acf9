"""A snapshot stands in for most of a guard table. No change may get past it."""

import gc
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import firesteel
from firesteel.guards import checker
from firesteel.guards import snapshot as guard_snapshot
from firesteel.guards.table import decode


def new_model():
    """With classes and functions of its own, which a test may change."""
    offset, library = 1.0, types.ModuleType("library")
    library.gain = 2

    def shift(x, by=1.0, *, times=1):
        return x + offset * by * times * library.gain

    class Base(nn.Module):
        power = 1

    class Block(Base):
        def __init__(self):
            super().__init__()
            self.linear, self.scale, self.terms, self.settings = nn.Linear(3, 3), 0.5, [1, 2], {"sign": 1}
            self.width, self.shift = 6, 0.0
            self.register_buffer("ramp", torch.arange(6.0)[::2])

        def forward(self, x):
            x = self.linear(x) * self.scale + self.ramp if self.training else self.linear(x)
            x = x * 2 if max(self.width - 1, 0) % 4 == 1 and self.shift == 0.0 else x
            for term in self.terms:
                x = x + term
            return shift(x.tanh() ** self.power) * self.settings["sign"] + self.settings.get("more", 0)

    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    cell = shift.__closure__[shift.__code__.co_freevars.index("offset")]
    return model, types.SimpleNamespace(block=model[1], Base=Base, Block=Block, shift=shift, cell=cell, library=library)


def twice(write):
    """The second new object is likely to get the address of the first one, which the first write frees."""
    return lambda m, p, n: (write(m, p, n + 100), write(m, p, n))


CHANGES = {
    "attribute": twice(lambda m, p, n: setattr(p.block, "scale", n / 7)),
    "arithmetic": lambda m, p, n: setattr(p.block, "width", p.block.width + 1),
    "zero": lambda m, p, n: setattr(p.block, "shift", p.block.shift + 1),
    "mode": lambda m, p, n: m.train(not m.training),
    "hook": lambda m, p, n: p.block.register_forward_hook(lambda _, __, y: y * 2),
    "shadow": lambda m, p, n: setattr(p.block, "power", n),
    "base class": lambda m, p, n: setattr(p.Base, "power", n),
    "method": lambda m, p, n: setattr(p.Block, "forward", lambda self, x: x * n),
    "class": lambda m, p, n: setattr(p.block, "__class__", type("Other", (p.Block,), {"power": n})),
    "whole dict": lambda m, p, n: setattr(p.block, "__dict__", {**vars(p.block), "scale": n / 3}),
    "child": twice(lambda m, p, n: setattr(p.block, "linear", nn.Linear(3, 3))),
    "longer": lambda m, p, n: m.append(nn.Tanh()),
    "list item": twice(lambda m, p, n: p.block.terms.__setitem__(0, n * 1000)),
    "list length": lambda m, p, n: p.block.terms.append(n),
    "new key": lambda m, p, n: p.block.settings.update(more=n),
    "defaults": twice(lambda m, p, n: setattr(p.shift, "__defaults__", (n / 3,))),
    "keyword defaults": twice(lambda m, p, n: setattr(p.shift, "__kwdefaults__", {"times": n})),
    "cell": twice(lambda m, p, n: setattr(p.cell, "cell_contents", n / 3)),
    "module attribute": lambda m, p, n: setattr(p.library, "gain", n + 2),
    "parameter": twice(lambda m, p, n: setattr(p.block.linear, "bias", nn.Parameter(torch.full((3,), n / 9)))),
    "values": lambda m, p, n: p.block.linear.weight.detach().mul_(-1.5),
    "data": lambda m, p, n: setattr(p.block.linear.weight, "data", torch.eye(3) * n),
    "through data": lambda m, p, n: p.block.linear.weight.data.add_(1),
    "strides": lambda m, p, n: setattr(p.block.linear.weight, "data", p.block.linear.weight.data.t()),
    "swap": lambda m, p, n: torch.utils.swap_tensors(p.block.ramp, torch.full((1,), n / 5)),
    "requires_grad": lambda m, p, n: m.requires_grad_(not p.block.linear.weight.requires_grad),
    "base requires_grad": lambda m, p, n: p.block.ramp._is_view() and p.block.ramp._base.requires_grad_(),
}


def as_captured(graph, example_inputs):
    """Quick to compile. Unlike `backend="eager"`, it has a guard table."""
    return graph


def snapshots():
    return firesteel.stats()["guard_snapshots"]


def check(changes, *, learns=True, **options):
    """Gives the number of recompiles, since a graph may well be right for tensors that it was not made for."""
    model, parts = new_model()
    model.requires_grad_(learns)
    fast, x = firesteel.compile(model, recompile_limit=50, verify="never", **options), torch.randn(2, 3)
    graphs = firesteel.stats()["graphs"]
    checker.FIRST_WAIT = 2  # by then the weights have passed once, and are left to the snapshot too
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
    left, shortened = [], guard_snapshot.Snapshot.shortened

    def counting(snapshot):
        rows, constants = shortened(snapshot)
        left.append(len(list(decode(rows))))
        return rows, constants

    monkeypatch.setattr(guard_snapshot.Snapshot, "shortened", counting)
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
