"""Native code reads only memory that is there, whatever happens to a tensor's storage."""

import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from process_harness import at_event, entering, warmed
from torch import nn

import firesteel
from firesteel.runtime.cpu.binding import have_memory


def lazy_zeros(*sizes):
    x = torch.ones(sizes, requires_grad=True)
    return torch.autograd.grad(x.sgn().sum(), x)[0]


def outcome(function, *args):
    try:
        return function(*args).tolist()
    except RuntimeError:
        return "error"


@pytest.fixture(params=["driver", "python"])
def checked_by(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr("firesteel.runtime.cpu.binding.handle_offset", lambda: 0)


CHANGES = {
    "released": lambda weight: weight.untyped_storage().resize_(0),
    "shrunk": lambda weight: weight.untyped_storage().resize_(16),
    "emptied": lambda weight: weight.set_(),
    "resized": lambda weight: weight.resize_(3, 8),
    "smaller": lambda weight: setattr(weight, "data", torch.ones(2, 8)),
    "transposed": lambda weight: setattr(weight, "data", weight.t().contiguous().t()),
    "widened": lambda weight: setattr(weight, "data", weight.double()),
    "replaced": lambda weight: setattr(weight, "data", weight + 1),
}


def test_a_weight_changes_between_the_guards_and_the_kernels(checked_by):
    weight, x = torch.empty(0), torch.arange(16.0).view(2, 8)

    def project(x):
        return x @ weight.t()

    weight.data = torch.arange(64.0).view(8, 8)
    fast = warmed(project, x)
    for name, change in CHANGES.items():
        weight.data = torch.arange(64.0).view(8, 8)
        with at_event(entering("run", "<firesteel graph>"), lambda frame, change=change: change(weight)) as happened:
            got = outcome(fast, x)
        assert happened
        assert got == outcome(project, x), name


@pytest.mark.parametrize("options", [{}, {"fullgraph": True}, {"verify": "always"}, {"dynamic": True}], ids=str)
@pytest.mark.parametrize("is_first", [True, False])
def test_lazy_zeros_as_an_input(is_first, options):
    def update(x, gradient):
        return x - gradient * float("inf")  # eager knows that this is zero

    firesteel.reset()
    x, fast = torch.ones(3), firesteel.compile(update, **options)
    gradients = [lazy_zeros(3), torch.ones(3), torch.ones(3)][:: 1 if is_first else -1]
    before = firesteel.stats()
    for gradient in gradients * 2:
        assert fast(x, gradient).tolist() == update(x, gradient).tolist()
    assert (firesteel.stats() - before)["kernels"]


@pytest.mark.parametrize("options", [{}, {"freeze": True}], ids=str)
def test_a_weight_is_offloaded_and_comes_back(options):
    layer, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(2, 8)
    fast, storage, values = firesteel.compile(layer, **options), layer.weight.untyped_storage(), layer.weight.clone()
    for _ in range(2):
        storage.resize_(0)
        assert outcome(fast, x) == outcome(layer, x) == "error"
        storage.resize_(values.nbytes)
        layer.weight.copy_(values)
        for _ in range(3):
            torch.testing.assert_close(fast(x), layer(x))


def test_a_saved_tensor_is_released_before_the_backward_pass():
    layer, x = nn.Linear(8, 8), torch.randn(2, 8, requires_grad=True)
    fast = firesteel.compile(lambda x: layer(x).tanh())
    for _ in range(3):
        fast(x).sum().backward()
    loss = fast(x).sum()
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        loss.backward()


def test_the_guard_for_a_gpus_tensors():
    whole, released = torch.ones(8), torch.ones(8)[4:]
    released.untyped_storage().resize_(0)
    assert have_memory([whole, torch.ones(0)])
    assert not have_memory([whole, released])
    assert not have_memory([whole, lazy_zeros(2)])


def test_a_replaced_storage_lives_until_the_kernels_end(checked_by):
    weight, x, seen = torch.eye(512), torch.ones(512, 512), []
    fast, caller = warmed(lambda x: x @ weight, x), threading.get_ident()

    def replace(go, watch):
        go.acquire()
        if sys._current_frames()[caller].f_code.co_filename == "<firesteel graph>":
            weight.data = new
            seen.append(watch() is not None)

    interval, new = sys.getswitchinterval(), torch.eye(512)
    sys.setswitchinterval(60)  # so the other thread runs only while the driver has let go of the GIL
    try:
        for _ in range(1000):
            weight.data = torch.from_numpy(memory := np.eye(512, dtype=np.float32))
            (go := threading.Lock()).acquire()
            (thread := threading.Thread(target=replace, args=(go, watch := weakref.ref(memory)))).start()
            del memory
            go.release()
            assert torch.equal(fast(x), x)
            thread.join()
            if seen:
                break
    finally:
        sys.setswitchinterval(interval)
    assert seen == [True]
    assert watch() is None
