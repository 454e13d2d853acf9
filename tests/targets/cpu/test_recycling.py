"""A large result reuses the memory of an earlier one, but only if the user can no longer reach that."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import firesteel
from firesteel.runtime.cpu import pools

SIZE = pools.SMALLEST_RECYCLED


def doubling(**options):
    return firesteel.compile(lambda x: x * 2, fullgraph=True, verify="never", **options)


def kept():
    gc.collect()
    return pools.recycled_bytes()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_result_that_was_let_go_is_reused(mode):
    fast, x = doubling(), torch.ones(SIZE)
    with mode():
        address, decoys = fast(x).data_ptr(), [torch.empty(SIZE) for _ in range(4)]
        y, want = fast(x), x * 2
    assert y.data_ptr() == address not in [each.data_ptr() for each in decoys]
    assert torch.equal(y, want) and y.is_inference() == want.is_inference() and y._base is None
    assert y.is_inference() or y._version == want._version
    assert y.untyped_storage().resizable()


HOLDERS = {
    "tensor": lambda y: lambda: y,
    "view": lambda y: y[1:3].clone,
    "detached": lambda y: y.detach().clone,
    "numpy": lambda y: (lambda array: lambda: torch.tensor(array))(y.numpy()),
    "dlpack": lambda y: torch.from_dlpack(y).clone,
    "storage": lambda y: (lambda storage: lambda: torch.empty(0).set_(storage))(y.untyped_storage()),
    "lazy clone": lambda y: y._lazy_clone().clone,
    "autograd": lambda y: (lambda z: lambda: z.grad_fn._saved_other)(torch.ones(1, requires_grad=True) * y),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_the_user_can_reach_is_not_overwritten(holder):
    fast = doubling()
    read = HOLDERS[holder](fast(torch.ones(SIZE)))
    for _ in range(4):
        assert fast(torch.zeros(SIZE)).eq(0).all()
    assert read().eq(2).all()


@pytest.mark.parametrize(
    "alter",
    [lambda y: y.untyped_storage().resize_(0), torch.Tensor.share_memory_, torch.Tensor.numpy],
    ids=["emptied", "shared", "fixed in size"],
)
def test_an_altered_storage_is_not_handed_out_again(alter):
    fast, x = doubling(), torch.ones(SIZE)
    for _ in range(3):
        y = fast(x)
        assert y.eq(2).all() and not y.is_shared()
        alter(y.resize_(y.untyped_storage().nbytes() // 4 + 1))
        del y


def test_a_weak_reference_never_comes_to_mean_another_result():
    fast, x = doubling(), torch.ones(SIZE)
    first = StorageWeakRef(fast(x).untyped_storage())
    assert StorageWeakRef(fast(x).untyped_storage()) != first


def test_what_is_kept_is_bounded_and_released(monkeypatch):
    firesteel.reset()
    fast, before = doubling(dynamic=True), kept()
    results = [fast(torch.full((SIZE + n % 7 // 4,), float(n))) for n in range(12)]
    assert [each[0] for each in results] == [2 * n for n in range(12)]
    assert 4 * SIZE <= kept() - before <= pools.SPARES * 4 * (SIZE + 1)
    firesteel.reset()
    assert kept() == before
    monkeypatch.setattr(pools, "MOST_RECYCLED", SIZE)
    assert fast(torch.ones(SIZE)).eq(2).all() and kept() == before


def test_a_result_that_keeps_growing_is_not_kept():
    firesteel.reset()
    fast, before = doubling(dynamic=True), kept()
    for more in range(5):
        fast(torch.ones(SIZE + more))
    assert kept() == before
    fast(torch.ones(SIZE + more))
    assert kept() > before


def test_threads_get_results_of_their_own():
    fast = doubling()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: fast(torch.full((SIZE,), float(n))).eq(2 * n).all(), range(200)))


def test_a_gradient_takes_the_place_of_the_last_step_s():
    layer = torch.nn.Linear(512, 512)
    fast, addresses = firesteel.compile(layer, verify="never"), set()
    for step in range(4):
        layer.zero_grad()
        decoy = torch.empty(512, 512)
        fast(torch.full((2, 512), float(step))).sum().backward()
        assert layer.weight.grad.eq(2 * step).all()
        addresses.add(layer.weight.grad.data_ptr())
        assert decoy.data_ptr() not in addresses
    assert len(addresses) == 1
