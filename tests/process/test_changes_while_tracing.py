"""Another thread may change a container while the tracer reads it. Here the change comes at a known point."""

import threading

import pytest
import torch

import firesteel
from firesteel.capture import segments
from firesteel.capture.interpreter import hash_tables, storage

X, OPAQUE = torch.ones(3), firesteel.disable(lambda x, *_: len(x))


@pytest.fixture(autouse=True)
def idle_thread():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    yield
    done.set()
    thread.join()


def change_before(monkeypatch, cls, name, change, when=lambda self: True):
    """Have `change` happen once, ahead of a method of the tracer's. Gives a list that is empty once it has."""
    method, waiting = getattr(cls, name), [change]

    def changing(self, *args):
        if waiting and when(self):
            waiting.pop()()
        return method(self, *args)

    monkeypatch.setattr(cls, name, changing)
    return waiting


def test_an_append_is_not_lost_when_the_list_grew_during_the_trace(monkeypatch):
    shared = [X, X]

    def f(x):
        y = (x + sum(shared)).sin()
        shared.append(x)
        return y

    waiting = change_before(monkeypatch, segments.TraceAttempt, "_replay", lambda: shared.append(X))
    fast = firesteel.compile(f, backend="eager")
    fast(X)
    assert not waiting
    for _ in range(3):
        shared[:] = X, X
        torch.testing.assert_close(fast(X), (X * 3).sin())
        assert len(shared) == 3


def test_a_key_may_go_while_its_dict_is_read(monkeypatch):
    shared = {"a": X, "b": X}
    is_shared = lambda table: table.real is shared
    waiting = change_before(monkeypatch, hash_tables.KnownTable, "_original", lambda: shared.pop("b"), is_shared)
    monkeypatch.setattr(segments, "MOST_RACES", 0)
    fast = firesteel.compile(lambda x: x + sum(shared.values()), backend="eager")
    assert fast(X).tolist() == [2, 2, 2] and not waiting


def test_an_item_may_go_between_two_looks(monkeypatch):
    shared = [X, X]
    is_shared = lambda items: items.owner.obj is shared
    waiting = change_before(monkeypatch, storage.KnownItems, "_read", shared.pop, is_shared)
    fast = firesteel.compile(lambda x: x + shared[1] if len(shared) > 1 else x * 5, backend="eager")
    assert fast(X).tolist() == [5, 5, 5] and not waiting


@pytest.mark.parametrize("padding", range(4))
def test_a_planned_stop_is_found_anew_when_a_loop_has_grown(padding, monkeypatch):
    """The padding has the planned step fall on one instruction of the loop after another."""
    shared = [X]
    scope = {"shared": shared, "OPAQUE": OPAQUE}
    exec(f"def f(x):\n    for each in shared:\n        x = x + each\n    return x * OPAQUE(x{', x' * padding})", scope)
    waiting = change_before(monkeypatch, segments.TraceAttempt, "_stop_at", lambda: shared.extend([X] * 3))
    fast = firesteel.compile(scope["f"], backend="eager")
    assert [fast(X).tolist() for _ in range(3)] == [[15, 15, 15]] * 3 and not waiting
