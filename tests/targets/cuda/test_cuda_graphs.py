"""`mode="reduce-overhead"`. With no GPU, a recorder of operators and launches stands in for CUDA's own."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from region_harness import Compiled, aten
from torch import nn
from torch._higher_order_ops import scan
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton_harness import DEVICE, ON_GPU, indices, sample, triton_target

import firesteel
from firesteel.options import Options
from firesteel.report.logs import captured
from firesteel.runtime.cuda import graphs
from firesteel.runtime.ops.host_support import KernelError
from firesteel.support.strides import span
from firesteel.targets.cuda.compile import compile_graph


def by_address(tensor):
    """An alias that does not keep its memory alive."""
    size = span(tensor.shape, tensor.stride()) * tensor.itemsize
    with torch._C._DisableTorchDispatch():
        memory = torch.frombuffer((ctypes.c_char * size).from_address(tensor.data_ptr()), dtype=tensor.dtype)
        return memory.as_strided(tensor.shape, tensor.stride())


class Recorder(TorchDispatchMode):
    """As in a CUDA graph, the work is bound to addresses, and capturing it leaves results as they were."""

    def __init__(self):
        super().__init__()
        self.work, self.pool = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait for the device"
        result = op(*args, **kwargs or {})
        self.pool.append(result)
        if not op.is_view and "empty" not in str(op):
            target, args = tree_map_only(torch.Tensor, by_address, (result, args))
            self.work.append(lambda: target.copy_(op(*args, **kwargs or {})))
            result.view(-1).view(torch.uint8).fill_(0xFF)
        return result


def capture(function, device):
    recorder = Recorder()
    with mock.patch("triton_harness.submit", lambda *job: recorder.work.append(functools.partial(*job))), recorder:
        result = function()
    return lambda: [step() for step in recorder.work], result


@pytest.fixture(autouse=True)
def target(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(graphs, "capture", capture)
    with triton_target():
        yield


def compiled(function, **options):
    before = firesteel.stats()
    fast = firesteel.compile(function, mode="reduce-overhead", **options)
    return fast, lambda: (firesteel.stats() - before)["cuda_graphs"]


@torch.no_grad()
def test_inputs_are_copied_in_and_results_outlive_later_calls():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4), nn.Softmax(1)).to(DEVICE)
    fast, recordings = compiled(model)
    inputs = [sample(3, 8) + shift for shift in range(5)]
    torch.testing.assert_close([fast(x) for x in inputs], [model(x) for x in inputs])
    model[0].weight.mul_(2)  # read where it lies
    torch.testing.assert_close(fast(inputs[0]), model(inputs[0]))
    assert recordings() == 1
    model[0].weight.data = model[0].weight.data + 1
    torch.testing.assert_close(fast(inputs[0]), model(inputs[0]))
    assert recordings() == 2


def test_inputs_that_reuse_freed_addresses_cost_one_more_recording_in_all():
    """An allocator often hands a tensor the memory of the one before it, and then one day does not."""
    weight, memories = sample(4), [sample(4) + shift for shift in range(5)]
    function = lambda weight, *others: weight * sum(others)
    fast, recordings = compiled(function)
    for turn in range(7):
        if turn >= 2:
            memories[turn - 2] = memories[turn - 2] + 1
        others = [torch.from_dlpack(each) for each in memories]  # new storages, at the same addresses
        with captured("cudagraphs") as texts:
            torch.testing.assert_close(fast(weight, *others), function(weight, *others))
        assert turn != 2 or len(texts[0].partition("positions")[2].split(",")) == len(others)
    assert recordings() == 2


def test_results_that_only_aten_can_make_are_copied_out():
    function = lambda x: (torch.complex(x.sin(), x), x.abs().long().to(torch.uint64))
    fast, recordings = compiled(function)
    inputs = [sample(9) + shift for shift in range(4)]
    torch.testing.assert_close([fast(x) for x in inputs], [function(x) for x in inputs])
    assert recordings() == 1


def test_strided_and_unaligned_inputs():
    function = lambda x, y: (x * y).sum(1)
    fast, recordings = compiled(function)
    inputs = [((sample(4, 21) + shift)[:, 1::2], (sample(10) + shift).expand(4, 10)) for shift in range(4)]
    torch.testing.assert_close([fast(*each) for each in inputs], [function(*each) for each in inputs])
    assert recordings() == 1


def test_each_size_has_a_graph_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_RECORDINGS", 2)
    fast, recordings = compiled(lambda x: x.sin().sum(0), dynamic=True, verify="never")
    inputs = [sample(size, 5) + turn for turn in range(3) for size in (2, 3, 4)]
    with captured("cudagraphs") as texts:
        torch.testing.assert_close([fast(x) for x in inputs], [x.sin().sum(0) for x in inputs])
    assert recordings() == 2 and "After 2 CUDA graphs" in texts[-1]


def decode(cache, length, table, token):
    cache.index_copy_(0, length, table[token])
    total = cache.sum(0) + table[token + 1]
    length.add_(1)
    return total


def test_a_cache_is_written_in_place_once_a_call():
    fast, recordings = compiled(decode)
    states = [(torch.zeros(6, 4, device=DEVICE), indices(1, 1)) for _ in range(2)]
    table = sample(10, 4)
    for token in indices(9, 5, 1):
        torch.testing.assert_close(fast(*states[0], table, token), decode(*states[1], table, token))
        torch.testing.assert_close(*states)
        assert [each._version for each in states[0]] == [each._version for each in states[1]]
    assert recordings() == 1
    if not ON_GPU:  # where eager's own error would end the process's use of CUDA
        for function, state in zip((fast, decode), states):
            with pytest.raises(IndexError):
                function(*state, table, torch.tensor([9]))
        torch.testing.assert_close(*states)


@pytest.mark.skipif(ON_GPU, reason="eager's own error would end the process's use of CUDA")
@pytest.mark.parametrize("is_undone", [False, True])
def test_a_check_ahead_of_a_loop_holds_back_the_writes_behind_it(is_undone):
    """The host reads the flag around a loop, but in a replay only at the end."""

    def step(state, table, picks):
        last, _ = scan(lambda carry, x: ((carry + x).cos(), x * 2), table[0] * 0, table[picks])
        state[1].add_(last)
        return state @ table.T if is_undone else None

    (fast, recordings), table, picks = compiled(step, fullgraph=True), sample(9, 4), indices(9, 5)
    states = sample(64, 4), sample(64, 4)
    with captured("output_code") as texts:
        for _ in range(4):
            torch.testing.assert_close(fast(states[0], table, picks), step(states[1], table, picks))
    assert recordings() == 1 and ("undo_log" in texts[0]) == is_undone
    with pytest.raises(IndexError):
        fast(states[0], table, picks.fill_(9))
    torch.testing.assert_close(*states)


def test_training_replays_forward_and_backward():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(DEVICE)
    fast, recordings = compiled(model)
    inputs = [sample(3, 8) + shift for shift in range(4)]
    losses = [[function(x).sum() for x in inputs] for function in (fast, model)]  # all forwards before any backward
    torch.testing.assert_close(*([torch.autograd.grad(loss, model[0].weight) for loss in each] for each in losses))
    assert recordings() >= 2


def test_saved_tensors_are_lent_until_their_backward_pass():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 1)).to(DEVICE)
    fast, recordings = compiled(model)
    gradients = lambda loss: torch.autograd.grad(loss.sum(), list(model.parameters()))
    inputs = [sample(3, 8) + shift for shift in range(4)]
    with captured("cudagraphs") as texts:
        torch.testing.assert_close([gradients(fast(x)) for x in inputs], [gradients(model(x)) for x in inputs])
    assert recordings() == 2 and all(text.partition("positions")[2].count(",") <= 1 for text in texts), texts
    waiting = [fast(x) for x in inputs]  # the first has the graph's memory
    torch.testing.assert_close(list(map(gradients, waiting)), [gradients(model(x)) for x in inputs])


def test_nothing_is_lent_to_a_saved_tensor_hook():
    """One that offloads reads its tensor later, on its own stream, and holds only the memory, by `record_stream`."""
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1)).to(DEVICE)
    (fast, recordings), addresses = compiled(model, verify="never"), []

    def pack(tensor):
        addresses.append(tensor.data_ptr())
        return tensor.clone()

    lendable = lambda: {each.data_ptr() for each in graphs._lendable}
    for shift in range(4):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            losses = [function(sample(3, 8) + shift).sum() for function in (fast, model)]
        torch.testing.assert_close(*(torch.autograd.grad(loss, model[0].weight) for loss in losses))
        assert addresses and lendable().isdisjoint(addresses)
        addresses.clear()
    assert recordings() >= 2 and lendable()


def test_a_change_of_precision_reaches_the_products():
    x, function = sample(256, 256), lambda x: (x @ x).sin()
    fast, recordings = compiled(function, verify="never")
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        torch.testing.assert_close([fast(x) for _ in range(3)], [function(x)] * 3, rtol=1e-4, atol=1e-4)
    assert recordings() == 2


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_failed_check_is_seen_by_its_own_call_alone(mode):
    """It runs the bare artifact, since eager's own error would end the process's use of CUDA."""
    function = lambda x, picks: [aten.sin.default(aten.index_select.default(x, 0, picks) @ x)]
    x, good, before = sample(64, 64), indices(64, 7), firesteel.stats()
    graph = Compiled(function, x, good).reference
    run = compile_graph(graph.module, Options(mode=mode), DEVICE).load()
    for turn in range(12):
        picks = good + 64 * (turn % 3 == 2)
        if ON_GPU:
            torch.cuda._sleep(5_000_000)  # the host is ahead, and must not see the last call's flag
        if turn % 3 == 2:
            with pytest.raises(KernelError):
                run(x, picks)
        else:
            torch.testing.assert_close(list(run(x, picks)), function(x, picks), rtol=1e-4, atol=1e-4)
    assert bool((firesteel.stats() - before)["cuda_graphs"]) == (mode == "reduce-overhead")


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_new_threads_and_the_users_own_capture():
    function = lambda table, picks: table[picks].sin() * 2
    fast, table, picks = firesteel.compile(function), sample(10, 30), indices(10, 7)
    fast(table, picks)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, [table + shift for shift in range(40)], [picks] * 40))
    torch.testing.assert_close(results, [function(table + shift, picks) for shift in range(40)])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fast(table, picks)
    table.add_(1)
    graph.replay()
    torch.testing.assert_close(result, function(table, picks))


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda x: x[x > 0] * 2, "depend on data"),
        (lambda x: x.sin() * x.sum().item(), "value to the host"),
        (lambda x: torch.linalg.eigvalsh(x.view(3, 3).sin()), "not known to be capturable"),
    ],
)
def test_what_cannot_be_captured_says_why_and_runs_without(function, reason):
    fast, recordings = compiled(function, fullgraph=True)
    with captured("cudagraphs") as texts:
        for shift in range(3):
            torch.testing.assert_close(fast(sample(9) + shift), function(sample(9) + shift))
    assert recordings() == 0 and reason in texts[0] and "test_cuda_graphs.py" in texts[0]


def test_a_failed_capture_costs_only_the_graph(monkeypatch):
    monkeypatch.setattr(graphs, "capture", mock.Mock(side_effect=RuntimeError("not permitted when capturing")))
    fast, recordings = compiled(lambda x: x.sin() + 1)
    with captured("cudagraphs") as texts:
        for shift in range(4):
            torch.testing.assert_close(fast(sample(9) + shift), (sample(9) + shift).sin() + 1)
    assert graphs.capture.call_count == 1 and "not permitted" in texts[0]


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_work_goes_to_the_current_stream(mode):
    fast, stream = firesteel.compile(lambda x: x.sin() * 2, mode=mode), torch.cuda.Stream()
    for value in range(4):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # a kernel on another stream would overtake the fill
            result = fast(torch.full((1000,), float(value), device=DEVICE))
        stream.synchronize()
        torch.testing.assert_close(result, torch.full_like(result, value).sin() * 2)
