"""The first call of a segment is checked against the user's real Python."""

import collections
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import firesteel
from firesteel import FiresteelWarning, MismatchError
from firesteel.capture.emit import epilogue
from firesteel.capture.interpreter import calls, storage
from firesteel.capture.interpreter.values import NONE, Const
from firesteel.loops.lowering import RULES
from firesteel.verify.replay import RepeatableCall

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh():
    firesteel.reset()
    torch.manual_seed(0)


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_STRICT", "0")


@pytest.fixture
def plant(monkeypatch):
    """Gives a builtin a model of the test's own."""

    def plant(builtin, model):
        find = calls.find_model
        monkeypatch.setattr(calls, "find_model", lambda target: model if target is builtin else find(target))

    return plant


def warned_once(function, *calls):
    """The results of some calls, of which the first must warn."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        results = [function(*calls[0])]
        assert [each.category for each in seen] == [FiresteelWarning] and "in capture" in str(seen[0].message)
        results += [function(*args) for args in calls[1:]]
    assert len(seen) == 1
    return results


def scaled(x, sizes):
    return x * len(sizes)


def test_a_fault_in_a_builtins_model_is_caught(plant):
    plant(len, lambda tracer, obj: Const(7))
    with pytest.raises(MismatchError, match=r"(?s)compiled for scaled does not do what its Python does.*in capture"):
        firesteel.compile(scaled)(torch.ones(3), [1, 2])


def test_the_user_gets_the_right_result_and_nothing_is_stored(plant, lenient, monkeypatch):
    plant(len, lambda tracer, obj: Const(7))
    x = torch.ones(3)
    torch.testing.assert_close(warned_once(firesteel.compile(scaled), *[(x, [1, 2])] * 3), [x * 2] * 3)
    monkeypatch.undo()
    firesteel.reset()
    torch.testing.assert_close(firesteel.compile(scaled)(x, [1, 2]), x * 2)
    assert not firesteel.stats()["cache_hits"]


@pytest.mark.parametrize("backend", [None, "eager"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, items: len(items),
        lambda x, items: (x + 1, {"count": [len(items)]}),
        lambda x, items: (x + 1, f"{len(items)} items"),
        lambda x, items: x[: len(items)],
        lambda x, items: x.add_(len(items)).shape,
        lambda x, items: torch.rand(len(items)).ndim,
        lambda x, items: x if len(items) == 2 else x.clone(),
        lambda x, items: items if len(items) == 2 else [*items],
        lambda x, items: x / (1 // (len(items) - 2) + 1),
    ],
)
def test_each_kind_of_difference_shows(plant, function, backend):
    plant(len, lambda tracer, obj: Const(7))
    with pytest.raises(MismatchError, match="in capture"):
        firesteel.compile(function, backend=backend)(torch.ones(9), [1, 2])


def test_a_segment_after_a_break_is_checked(plant, lenient):
    def inner(x, sizes):
        print(end="")
        return x * len(sizes)

    plant(len, lambda tracer, obj: Const(7))
    x = torch.ones(3)
    results = warned_once(firesteel.compile(lambda x, sizes: inner(x + 1, sizes) + 1), *[(x, [1, 2])] * 3)
    torch.testing.assert_close(results, [x * 5] * 3)


class Slotted:
    __slots__ = ("last",)


class Counted:
    calls = 0


def noting(x, log, table, queue, seen, slotted):
    log.append(x + 1)
    table["last"] = x * 2
    queue.append(len(log))
    seen.add(len(log))
    slotted.last = [x - 1]
    Counted.calls += 1
    return x * 3


def notes():
    Counted.calls = 0
    return [], {}, collections.deque(maxlen=2), set(), Slotted()


def observed(function, calls=3):
    x, (log, table, queue, seen, slotted) = torch.arange(3.0), notes()
    results = [function(x, log, table, queue, seen, slotted) for _ in range(calls)]
    return results, log, table, list(queue), sorted(seen), slotted.last, Counted.calls


def test_each_effect_happens_once():
    torch.testing.assert_close(observed(firesteel.compile(noting)), observed(noting))
    assert firesteel.stats()["segments_verified"] and firesteel.stats()["graphs_verified"]


@pytest.mark.parametrize("owner", ["log", "table", "queue", "seen", "slotted", "Counted"])
@pytest.mark.parametrize("fault", ["dropped", "altered"])
def test_a_fault_in_a_replayed_write_is_caught(owner, fault, lenient, monkeypatch):
    write_to = epilogue.EpilogueWriter.write_to
    kinds = dict(zip(["log", "table", "queue", "seen", "slotted", "Counted"], [*map(type, notes()), type]))

    def planted(self, template, name, *operands, **how):
        source = next((source for source, kept in self.reads.items() if kept == name), None)
        value = source and self.env.value_at(source)
        if (type(value.obj) if value else type) is kinds[owner]:
            if fault == "dropped":
                return write_to(self, "{0}", name, **how)
            operands = [*operands]
            operands[-2 if owner == "seen" else -1] = "'planted',"
        return write_to(self, template, name, *operands, **how)

    monkeypatch.setattr(epilogue.EpilogueWriter, "write_to", planted)
    with pytest.warns(FiresteelWarning, match="in capture") as seen:
        results = observed(firesteel.compile(noting))
    torch.testing.assert_close(results, observed(noting))
    assert len(seen) == 1


def test_a_write_that_capture_missed_is_caught(monkeypatch):
    monkeypatch.setattr(storage.KnownItems, "extend", lambda self, items: None)
    with pytest.raises(MismatchError, match="`log`: it has 0 entries, not 1"):
        firesteel.compile(lambda x, log: log.append(x + 1))(torch.ones(3), [])


def test_a_strict_mismatch_leaves_the_effects_of_one_eager_call(monkeypatch):
    monkeypatch.setitem(RULES, aten.sin.default, RULES[aten.cos.default])
    function, state, expected = lambda x: x.add_(x.sin() + torch.rand(5)), torch.ones(5), torch.ones(5)
    with pytest.raises(MismatchError, match=r"(?s)inputs\[0\].*the kernel for aten.sin"):
        firesteel.compile(function)(state)
    after = torch.rand(1)
    torch.manual_seed(0)
    assert torch.equal(state, function(expected)) and state._version == 1 and after == torch.rand(1)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("keeps", [False, True])
def test_the_first_call_gives_the_bits_of_later_ones(trains, keeps):
    model, kept = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, 64)), []

    def function(x):
        y = model(x).softmax(-1)
        kept.append(y if keeps else y.detach().exp())
        return y.view(-1), y

    fast, x, results = firesteel.compile(function), torch.randn(32, 64), []
    with torch.set_grad_enabled(trains):
        for run in (fast, fast, function):
            torch.manual_seed(0)
            results.append(run(x))
    first, later, eager = results
    assert torch.equal(first[0], later[0]) and torch.equal(kept[0], kept[1]) and not torch.equal(first[0], eager[0])
    assert first[0]._base is first[1] and (kept[0] is first[1]) == keeps and first[1]._version == eager[1]._version
    if trains:
        gradients = [torch.autograd.grad(each[0].square().sum(), model[0].weight) for each in results]
        torch.testing.assert_close(gradients[:2], gradients[2:] * 2)
        assert torch.equal(*gradients[0], *gradients[1]) or keeps
        assert firesteel.stats()["backward_graphs_verified"]


def test_a_hook_fires_once_and_a_written_input_keeps_its_history():
    def function(x, w, seen):
        y = x.mul_(w).sin()
        y.register_hook(seen.append)
        return y.sum()

    def observed(run):
        w, seen = torch.arange(3.0, requires_grad=True), []
        x = w * 2
        (run(x, w, seen) + x.sum()).backward()
        return x.detach(), w.grad, seen

    torch.testing.assert_close(observed(firesteel.compile(function)), observed(function))
    assert firesteel.stats()["segments_verified"] == 1


def test_a_difference_that_is_compiling_explains_is_no_fault():
    def function(x, log):
        log.append(len(log))
        return x + 1 if torch.compiler.is_compiling() else (x - 1,)

    fast, x, log = firesteel.compile(function), torch.ones(3), []
    torch.testing.assert_close([fast(x, log) for _ in range(3)], [x + 1] * 3)
    assert log == [0, 1, 2] and firesteel.stats()["graphs_verified"]


def test_an_error_that_is_compiling_explains_is_no_fault():
    def function(x, log):
        log.append(1)
        x.add_(1)
        assert torch.compiler.is_compiling()
        log.append(2)
        return x.mul_(2)

    fast, x, log = firesteel.compile(function), torch.ones(3), []
    assert fast(x, log) is x and fast(x, log) is x
    assert log == [1, 2, 1, 2] and x.eq(10).all()


def test_an_error_of_the_first_call_is_eagers_own_and_the_next_call_is_checked():
    def function(x, at, log):
        log.append(torch.rand(1))
        return x[at]

    fast, log = firesteel.compile(function), []
    with pytest.raises(IndexError) as caught:
        fast(torch.ones(3), torch.tensor([5]), log)
    assert "x[at]" in str(caught.traceback[-1]) and not firesteel.stats()["segments_verified"]
    fast(torch.ones(3), torch.tensor([1]), log)
    torch.manual_seed(0)
    assert log == [torch.rand(1), torch.rand(1)] and firesteel.stats()["segments_verified"] == 1


def test_an_error_after_a_break_meets_each_handler_once():
    def inner(x, at, log):
        try:
            print(end="")
            return x[at]
        finally:
            log.append("inner")

    def function(x, at, log):
        try:
            return inner(x, at, log)
        finally:
            log.append("outer")

    log = []
    with pytest.raises(IndexError):
        firesteel.compile(function)(torch.ones(3), torch.tensor([5]), log)
    assert log == ["inner", "outer"]


def test_the_real_run_compiles_nothing():
    inner = firesteel.compile(lambda x: x.sin())

    @firesteel.compile
    def outer(x, depth):
        return outer(inner(x), depth - 1) if depth else x

    torch.testing.assert_close(outer(torch.ones(3), 2), torch.ones(3).sin().sin())
    assert firesteel.stats()["graphs"] == firesteel.stats()["segments_verified"] == 1


def test_an_object_with_a_finalizer_is_made_once():
    deaths = []

    class Handle:
        def __del__(self):
            deaths.append(1)

    firesteel.compile(lambda x: (x + 1, Handle()))(torch.ones(3))
    assert deaths == [1]


def test_always_checks_later_calls(plant):
    plant(len, lambda tracer, obj: Const(2))
    fast = firesteel.compile(scaled, verify="always")
    fast(torch.ones(3), [1, 2])
    with pytest.raises(MismatchError, match="in capture"):
        fast(torch.ones(3), [1, 2, 3])


def test_never_runs_no_real_python(plant):
    plant(len, lambda tracer, obj: Const(7))
    assert firesteel.compile(scaled, verify="never")(torch.ones(1), [1, 2]) == 7


def meanwhile(plant, action):
    """A call that capture skips. In the real run, it has another thread do something."""
    wake, done = threading.Semaphore(0), threading.Semaphore(0)
    threading.Thread(target=lambda: wake.acquire() and (action(), done.release(), wake.acquire()), daemon=True).start()

    state = []

    def pause():
        if not state:
            state.append(wake.release() or done.acquire())

    plant(pause, lambda tracer: NONE)
    return pause, wake.release


def test_another_threads_write_is_not_taken_for_a_fault(plant):
    log = []
    pause, end = meanwhile(plant, lambda: log.append("theirs"))
    fast = firesteel.compile(lambda x: (x + 1, pause(), log.append("ours"))[0])
    fast(torch.ones(3))
    assert not firesteel.stats()["segments_verified"]
    fast(torch.ones(3))
    end()
    assert log == ["theirs", "ours", "ours"] and firesteel.stats()["segments_verified"] == 1


def test_another_threads_draw_is_not_taken_for_a_fault_nor_drawn_again(plant):
    def draws(compile):
        torch.manual_seed(0)
        drawn = []
        pause, end = meanwhile(plant, lambda: drawn.append(torch.rand(4)))
        fast = compile(lambda x: (F.dropout(x), pause(), torch.rand(4))[::2])
        results = [fast(torch.ones(8)) for _ in range(3)]
        end()
        return results, drawn, torch.rand(4)

    torch.testing.assert_close(draws(firesteel.compile), draws(lambda function: function))
    assert firesteel.stats()["segments_verified"] == 1


@pytest.mark.parametrize("has_break", [False, True])
def test_a_weight_that_another_thread_writes_between_the_runs_is_not_taken_for_a_fault(plant, monkeypatch, has_break):
    weight = torch.ones(3)
    pause, end = meanwhile(plant, lambda: weight.data.mul_(2))
    following = RepeatableCall.replaying
    monkeypatch.setattr(RepeatableCall, "replaying", lambda self: pause() or following(self))
    fast = firesteel.compile(lambda x: (x * weight, has_break and print(end=""))[0])
    results = [fast(torch.ones(3)).tolist() for _ in range(3)]
    end()
    assert results[0] in ([1] * 3, [2] * 3) and results[1:] == [[2] * 3] * 2
    assert firesteel.stats()["graphs_verified"] == 1
