"""The table and the generated Python, each on its own. Every other test puts a snapshot in front of them."""

import collections
import functools
import math
import sys

import pytest
import torch
from changing_model import CHANGES, as_captured, new_model

import firesteel
from firesteel.guards import checker
from firesteel.guards.helpers import TensorPattern
from firesteel.guards.native_loop import guard_loop
from firesteel.guards.table import GuardTable, Opcode, TableRow, encode
from firesteel.llvm import machine


@pytest.fixture
def tables(monkeypatch):
    """Count the runs of whole tables, by outcome."""
    runs, load = collections.Counter(), GuardTable.load

    def counted(check, *inputs):
        answer = check(*inputs)
        runs["failed" if answer is None else "passed"] += 1
        return answer

    monkeypatch.setattr(checker, "FIRST_WAIT", math.inf)
    monkeypatch.setattr(GuardTable, "load", lambda *arguments: functools.partial(counted, load(*arguments)))
    return runs


@pytest.mark.parametrize("name", CHANGES)
def test_the_table_fails_just_where_python_does(name, tables):
    model, parts = new_model()
    model.requires_grad_(name != "base requires_grad")
    x, recompiles = torch.randn(2, 3), []
    in_python, in_table = (firesteel.compile(model, backend=each, verify="never") for each in ("eager", as_captured))
    for fast in (in_python, in_table, in_table):
        fast(x)
    assert tables == {"passed": 2}
    CHANGES[name](model, parts, 2)
    for fast in (in_python, in_table):
        before = firesteel.stats()
        torch.testing.assert_close(fast(x), model(x))
        added = firesteel.stats() - before
        recompiles.append(added["graphs"])
        assert not added["guard_snapshots"]
    assert recompiles[0] == recompiles[1] == bool(tables["failed"])


def table(*rows, constants=()):
    return GuardTable(guard_loop(machine.current()), encode([TableRow(*row) for row in rows])).load(constants)


def test_a_row_that_raises_fails_and_an_interrupt_gets_through():
    def fail(error):
        raise error

    check = table((Opcode.CALL, (0, 1)), (Opcode.PACK, (2,)), constants=(fail,))
    assert check(KeyError) is None
    with pytest.raises(KeyboardInterrupt):
        check(KeyboardInterrupt)


@pytest.mark.parametrize("length", [1, 2])
def test_a_table_keeps_no_reference(length):
    item = object()
    items, check = (
        [item],
        table((Opcode.ITEM, (1, 0)), (Opcode.LENGTH, (1,), length), (Opcode.PACK, (2,)), constants=(0,)),
    )
    before = sys.getrefcount(item), sys.getrefcount(items)
    assert check(items) == ((item,) if length == 1 else None)
    assert (sys.getrefcount(item), sys.getrefcount(items)) == before


def test_like_tensors_pass_a_tensor_row_without_a_test():
    tested = []
    pattern = TensorPattern(lambda tensor: tested.append(tensor) or tensor.shape == (2, 3))
    check = table((Opcode.TENSOR, (0, 1)), (Opcode.PACK, (1,)), constants=(pattern,))
    first = torch.ones(2, 3)
    for tensor in (first, torch.zeros(2, 3), torch.ones(4, 3)[2:], torch.nn.Parameter(first)):
        assert check(tensor)[0] is tensor
    assert len(tested) == 1
    assert check(first.t()) is None and check("no tensor") is None and check(first.double()) is not None
    assert len(tested) == 4


def test_each_of_many_tensors_of_one_symbolic_shape_is_guarded(tables):
    def joined(tensors):
        return sum(tensors)

    fast = firesteel.compile(joined, backend=as_captured, dynamic=True, verify="never", recompile_limit=9)
    like = lambda rows: [torch.randn(rows, 3) for _ in range(12)]
    fast(like(5))
    others = torch.randn(1, 3), torch.randn(3, 7).T, torch.randn(7, 3).double(), torch.randn(7, 3)._neg_view()
    for last, graphs in [(torch.randn(7, 3), 0), *((each, 1) for each in others)]:
        tensors, before = [*like(7)[1:], last], firesteel.stats()
        torch.testing.assert_close(fast(tensors), joined(tensors))
        assert (firesteel.stats() - before)["graphs"] == graphs
