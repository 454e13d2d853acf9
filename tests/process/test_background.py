"""`background=True`. A pass that waits for an event holds the worker, so that no test depends on timing."""

import collections
import contextvars
import ctypes
import dataclasses
import gc
import subprocess
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from process_harness import exit_code_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.background.saved_heap import SavedHeap
from firesteel.report import logs
from firesteel.runtime import worker


@pytest.fixture(autouse=True)
def _fresh():
    firesteel.reset()
    interval = sys.getswitchinterval()
    yield
    firesteel.reset()
    firesteel.wait()
    assert sys.getswitchinterval() == pytest.approx(interval, abs=2e-6)


class Gate:
    """A pass that holds the compiler until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, module):
        self.reached.set()
        assert self.opened.wait(120)
        return module


@pytest.fixture
def held():
    """The worker, busy with another function until the gate that this gives is opened."""
    gate = Gate()
    firesteel.compile(lambda x: x + 1, background=True, passes=[gate])(torch.ones(2))
    assert gate.reached.wait(120)
    yield gate
    gate.opened.set()


def natively(call, *args):
    """Call, and see that no compile was needed and that ATen computed nothing."""
    with firesteel.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        result = call(*args)
    assert not {event.name for event in profile.events()} & {"aten::sin", "aten::linear", "aten::cat"}
    return result


def wave(x):
    return x.sin() * 2


def sin_to_cos(module):
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.cos.default
    return module


def test_calls_go_on_eagerly_while_their_variant_is_compiled_and_verified():
    gate, x = Gate(), torch.randn(5)
    fast = firesteel.compile(wave, background=True, passes=[gate])
    assert torch.equal(fast(x), wave(x))
    assert gate.reached.wait(120)
    assert torch.equal(fast(x + 1), wave(x + 1))
    gate.opened.set()
    firesteel.wait()
    counts = firesteel.stats()
    assert (counts["graphs"], counts["graphs_verified"], counts["segments_verified"]) == (1, 1, 1)
    torch.testing.assert_close(natively(fast, x - 1), wave(x - 1))


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        torch.enable_grad,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),
    ],
)
def test_the_worker_takes_on_the_callers_modes(mode):
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    fast = firesteel.compile(model, background=True)
    with mode():
        expected = fast(x)
    firesteel.wait()
    with mode():
        actual = natively(fast, x)
    torch.testing.assert_close(actual, expected)
    assert actual.requires_grad == expected.requires_grad


def test_the_worker_sees_the_callers_context_variables(held):
    scale = contextvars.ContextVar("scale", default=None)
    fast = firesteel.compile(lambda x: x.sin() if scale.get() else x.cos(), background=True)
    context, x = contextvars.copy_context(), torch.randn(4)
    context.run(scale.set, True)
    context.run(fast, x)
    held.opened.set()
    firesteel.wait()
    torch.testing.assert_close(context.run(natively, fast, x), x.sin())


def test_a_call_that_depends_on_its_thread_uses_up_no_variants():
    local, x = threading.local(), torch.randn(4)
    local.flip = True
    fast = firesteel.compile(lambda x: -x.sin() if getattr(local, "flip", False) else x.sin(), background=True)
    for _ in range(12):
        torch.testing.assert_close(fast(x), -x.sin())
        firesteel.wait()
    assert firesteel.stats()["segments"] == 1


@dataclasses.dataclass
class Cache:
    keys: torch.Tensor | None = None


def test_arguments_are_traced_as_the_call_found_them(held):
    def step(x, caches):
        caches[0].keys = x.sin() if caches[0].keys is None else torch.cat([caches[0].keys, x])
        return caches[0].keys * 2

    fast, x, caches = firesteel.compile(step, background=True), torch.randn(3), [Cache()]
    fast(x, caches)
    filled = caches[0].keys
    x.resize_(100000).zero_()
    held.opened.set()
    firesteel.wait()
    assert caches[0].keys is filled
    x = torch.randn(3)
    with firesteel.set_stance("fail_on_recompile"):
        fast(x, [Cache()])  # it writes, so this call is checked against real Python
    torch.testing.assert_close(natively(fast, x, [Cache()]), x.sin() * 2)


def test_no_effect_happens_twice():
    calls = []

    @torch.library.custom_op("background_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    counted.register_fake(torch.empty_like)

    def run(compile):
        torch.manual_seed(0)
        norm, total, log = nn.BatchNorm1d(4), torch.zeros(()), []
        noisy = compile(lambda x: (total.add_(1), log.append(len(log)), norm(x + torch.rand_like(x)))[-1])
        results = []
        for _ in range(3):
            results += [noisy(torch.ones(3, 4)), compile(counted_twice)(total)]
            firesteel.wait()
        return results, total, log, norm.state_dict(), torch.rand(3)

    def counted_twice(x):
        return counted(x) * 2

    expected = run(lambda function: function)
    torch.testing.assert_close(run(lambda function: firesteel.compile(function, background=True)), expected)
    assert len(calls) == 6
    assert firesteel.stats()["segments_verified"] == 2


def test_the_code_after_each_break_follows():
    layers = nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)]).requires_grad_(False)

    def broken(x):
        for layer in layers:
            x = layer(x)
            firesteel.graph_break()
        return x.sin()

    fast, x = firesteel.compile(broken, background=True), torch.randn(2, 4)
    for _ in range(6):
        torch.testing.assert_close(fast(x), broken(x))
        firesteel.wait()
    torch.testing.assert_close(natively(fast, x), broken(x))


def test_training_gives_eagers_gradients_and_a_checkpoint_meets_one_variant():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(4, 8)
    gradients = lambda result: torch.autograd.grad(result.sum(), list(model.parameters()))
    fast = firesteel.compile(model, background=True)
    for call in (lambda x: checkpoint(fast, x[:3], use_reentrant=False), fast, fast):
        result = call(x)
        firesteel.wait()
        torch.testing.assert_close(gradients(result), gradients(model(x[: len(result)])))
    assert firesteel.stats()["backward_graphs_verified"]


def test_state_that_ends_with_its_call_is_traced_while_the_call_waits():
    state, gate, x = {}, Gate(), torch.randn(4)

    def step():
        if state["done"]:
            return None
        result, state["done"] = x.sin(), True
        return result

    fast = firesteel.compile(step, background=True, passes=[gate])
    for _ in range(4):
        firesteel.wait()
        state["done"] = False
        assert torch.equal(fast(), x.sin())
    assert gate.reached.wait(120)  # the last call has not waited for its code
    gate.opened.set()
    firesteel.wait()
    for call in (fast, lambda: natively(fast)):
        state["done"] = False
        torch.testing.assert_close(call(), x.sin())


def test_a_call_is_not_found_to_lose_while_its_later_code_is_queued():
    gate = Gate()

    def broken(x):
        firesteel.graph_break()
        return x.sin()

    fast, x = firesteel.compile(broken, background=True), torch.randn(5000)
    fast(x)
    firesteel.wait()
    firesteel.compile(wave, background=True, passes=[gate])(x)
    with logs.captured("perf_hints") as hints:
        for _ in range(400):
            fast(x)
    gate.opened.set()
    assert not any("gains nothing" in each for each in hints)


def test_a_variant_that_has_retired_is_compiled_again():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    firesteel.compile(model)(x)  # stored with a backward graph that nobody has checked
    firesteel.reset()
    fast = firesteel.compile(model, background=True)
    for _ in range(4):
        fast(x).sum().backward()
        firesteel.wait()
    natively(fast, x)
    assert (firesteel.stats()["cache_hits"], firesteel.stats()["segments"]) == (1, 1)


def test_an_array_over_lent_memory_is_not_read_after_its_call():
    memory = (ctypes.c_float * 4)()
    fast = firesteel.compile(lambda array: torch.from_numpy(array).sin(), background=True)
    fast(np.ctypeslib.as_array(memory)[1:])
    firesteel.wait()
    assert (firesteel.stats()["graphs"], firesteel.stats()["graphs_verified"]) == (1, 0)


@pytest.mark.parametrize("strict", ["1", "0"])
def test_a_mismatch_reaches_no_caller_and_wait_raises_it(strict, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_STRICT", strict)
    fast, x = firesteel.compile(wave, background=True, passes=[sin_to_cos]), torch.randn(5)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        assert torch.equal(fast(x), wave(x))
        with pytest.raises(firesteel.MismatchError, match="sin_to_cos"):
            firesteel.wait()
    assert [each.filename for each in shown if each.category is firesteel.FiresteelWarning] == [__file__]
    firesteel.wait()
    assert torch.equal(fast(x), wave(x))


def test_a_result_that_the_record_does_not_confirm_is_checked_by_the_next_call(held):
    model, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(2, 4)
    fast = firesteel.compile(model, background=True)
    fast(x)
    model.weight.mul_(2)
    held.opened.set()
    firesteel.wait()
    verified = firesteel.stats()["segments_verified"]
    torch.testing.assert_close(fast(x), model(x))
    assert firesteel.stats()["segments_verified"] == verified + 1


def test_wait_raises_a_break_under_fullgraph():
    fast = firesteel.compile(lambda x: x if x.sum() > 0 else -x, background=True, fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fast(torch.ones(2)).eq(1).all()
        with pytest.raises(firesteel.GraphBreakError):
            firesteel.wait()


def test_the_queue_is_bounded_and_lets_go_of_its_requests(held, monkeypatch):
    monkeypatch.setattr(worker, "MOST_JOBS", 4)
    fast, references = firesteel.compile(wave, background=True), []
    for size in (2, 2, 2, *range(3, 30)):
        references.append(weakref.ref(x := torch.ones(size)))
        fast(x)
    del x
    assert [at for at, each in enumerate(references) if each() is not None] == [0, 3, 4]
    held.opened.set()
    firesteel.wait()
    gc.collect()
    assert not any(each() is not None for each in references)
    natively(fast, torch.ones(50))


def test_the_disk_cache_serves_both_ways():
    x = torch.randn(5)
    firesteel.compile(wave, background=True)(x)
    firesteel.wait()
    firesteel.reset()
    torch.testing.assert_close(firesteel.compile(wave)(x), wave(x))
    assert firesteel.stats()["cache_hits"] == 1


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_finishes_its_parents_queue(held):
    fast, x = firesteel.compile(wave, background=True), torch.randn(5)
    fast(x)

    def child():
        torch.set_num_threads(1)
        held.opened = threading.Event()
        held.opened.set()
        held.reached = threading.Event()
        firesteel.wait()
        with firesteel.set_stance("fail_on_recompile"):
            torch.testing.assert_close(fast(x), wave(x))
        assert sys.getswitchinterval() > worker.SWITCH_SECONDS
        assert gc.isenabled()

    assert exit_code_of(child) == 0


ENDINGS = """
import signal, sys, threading, torch, firesteel
reached = threading.Event()
def busy(module):
    reached.set()
    while True:
        torch.ones(200, 200).mm(torch.ones(200, 200))
print(torch.compile(torch.nn.Tanh(), options={"passes": [busy]})(torch.zeros(1)).item())
reached.wait()
threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
try:
    firesteel.wait()
except KeyboardInterrupt:
    sys.exit(7)
"""


def test_a_script_can_be_interrupted_and_can_end_in_the_middle_of_a_compile(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import signal; signal.signal(2, signal.default_int_handler)" + ENDINGS
    )
    command = [sys.executable, "-m", "firesteel", "run", "--background", str(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout, done.stderr) == (7, "0.0\n", "")


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Slotted:
    keys: object


def _holders(children):
    lists = st.lists(children, max_size=3)
    numbered = lists.map(lambda items: dict(enumerate(items)))
    ordered, queues = numbered.map(collections.OrderedDict), lists.map(lambda items: collections.deque(items, 5))
    return st.one_of(
        lists, numbered, ordered, queues, st.builds(Pair, children, children), *map(children.map, (Cache, Slotted))
    )


def _scramble(obj):
    if dataclasses.is_dataclass(obj):
        _scramble(obj.keys)
        obj.keys = "changed"
    elif not isinstance(obj, int):
        for child in obj.values() if isinstance(obj, dict) else obj:
            _scramble(child)
        if not isinstance(obj, tuple):
            obj.clear()


@given(st.recursive(st.integers(), _holders, max_leaves=6))
def test_a_saved_heap_gives_back_what_was_changed_and_the_rest_itself(changed):
    untouched, layers, before = Cache([1]), collections.OrderedDict(a=1, b=2, c=3), repr(changed)
    next(items := iter(layers.items())), next(numbers := iter(range(3)))
    saved = SavedHeap(root := [changed, untouched, items, numbers])
    root.append(root)
    _scramble(changed), list(items), list(numbers)
    restored = saved.restored()
    assert (len(restored), repr(restored[0])) == (4, before)
    assert restored[1] is untouched
    assert (type(restored[2]), [*restored[2]], [*restored[3]]) == (type(items), [("b", 2), ("c", 3)], [1, 2])
