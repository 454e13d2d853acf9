"""Which graphs go to the CUDA target, and what is made of them. Fake tensors do, so this needs no Triton or GPU."""

import contextlib
import copy
import gc
import importlib.util
import re
import threading
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import firesteel
from firesteel import pipeline
from firesteel.cache import codec
from firesteel.compare.reruns import Tape, is_random
from firesteel.options import Options
from firesteel.report.logs import captured
from firesteel.runtime.cuda import driver, graphs, launch
from firesteel.runtime.cuda.blocks import KernelForm, StoreOrder, choose_config
from firesteel.runtime.transactions.random_streams import RandomState
from firesteel.targets import cuda
from firesteel.targets.cuda.compile import compile_graph
from firesteel.torch_api.fakes.mode import FakeMode

CPU, GPU, OTHER_GPU = map(torch.device, ("cpu", "cuda:0", "cuda:1"))
aten = torch.ops.aten


@pytest.mark.parametrize(
    "devices, has_triton, capability, hint",
    [
        ({CPU, OTHER_GPU, GPU}, True, (8, 0), None),
        ({GPU}, False, (9, 0), "firesteel[cuda]"),
        ({GPU}, True, (7, 5), "has 7.5"),
        ({CPU, torch.device("mps")}, True, (9, 0), "not for mps"),
    ],
)
def test_a_graph_without_kernels_gets_a_hint(devices, has_triton, capability, hint, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: has_triton or None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with captured("perf_hints") as texts:
        assert cuda.device_for(devices) == (None if hint else GPU)
    assert [hint in text for text in texts] == [True] * bool(hint)


def test_products_and_the_cpus_share_of_a_mixed_graph_stay_in_aten():
    def mixed(x, weight, on_cpu):
        moved = aten._to_copy.default(aten.exp.default(on_cpu), device=GPU)
        return (aten.mul.Tensor(aten.sin.default(aten.mm.default(x, weight)), moved),)

    with FakeTensorMode():
        inputs = torch.empty(4, 8, device=GPU), torch.empty(8, 8, device=GPU), torch.empty(8)
    with captured("cudagraphs") as texts:
        source = compile_graph(
            make_fx(mixed, tracing_mode="fake")(*inputs), Options(mode="reduce-overhead"), GPU
        ).source
    host = source.partition("def run(")[2]
    assert all(name in host for name in ("_aten_exp(", "_mm(", "_aten__to_copy(", "with _on_device("))
    assert (
        host.partition("return")[0].count("launch_kernel") == 1
        and "libdevice.sin" in source
        and "libdevice.exp" not in source
    )
    assert "CudaGraphRunner" not in source and "uses a tensor on cpu" in texts[0]


def source_on_a_gpu(function, *sizes, dtype=torch.float32):
    with FakeTensorMode():
        x = torch.empty(sizes, dtype=dtype, device=GPU)
    graph = make_fx(lambda x: tuple(function(x)), tracing_mode="fake")(x)
    graph.graph.eliminate_dead_code()
    return compile_graph(graph, Options(mode="reduce-overhead"), GPU).source


@pytest.mark.parametrize("kind, more", [("flash", ()), ("cudnn", (None, False)), ("efficient", (None, False))])
def test_each_of_the_gpus_attentions_can_be_recorded(kind, more):
    attend = getattr(aten, f"_scaled_dot_product_{kind}_attention")
    with_seeds = lambda x: [each for each in attend(x * 2, x, x, *more) if torch.is_tensor(each)]  # as in training
    assert "CudaGraphRunner" in source_on_a_gpu(with_seeds, 2, 4, 16, 32, dtype=torch.float16)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_efficient_attentions_backward_has_its_seeds_placed(dropout):
    def gradients(x):
        forward = aten._scaled_dot_product_efficient_attention(x, x, x, None, True, dropout)
        wanted = [True, True, True, False]
        return aten._scaled_dot_product_efficient_attention_backward(x, x, x, x, None, *forward, dropout, wanted)[:3]

    before, _, call = source_on_a_gpu(gradients, 2, 4, 16, 32).rpartition("attention_backward(")
    assert re.findall(r"(\w+) = _placed_seed\(\1\)", before) == (call.split(", ")[7:9] if dropout else [])


@pytest.mark.parametrize("is_capturing", [False, True])
def test_a_seed_from_a_replay_is_on_the_cpu_outside_a_capture(is_capturing, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    seed = mock.Mock(is_cpu=False)
    assert launch.placed_seed(seed) is (seed if is_capturing else seed.cpu())


def test_checks_of_inputs_come_first_and_are_sent_once():
    def lookups(ids):
        rows = torch.ones(9, 9, device=GPU).index_select(0, ids.select(0, 0))
        return [(rows @ rows.T).gather(1, ids.cumsum(1))]

    host = source_on_a_gpu(lookups, 4, 4, dtype=torch.int64).partition("def run(")[2]
    before, after = host.split("flag.send()")
    assert before.count("flag.tensor") == 2 and "flag.tensor" not in after and "_mm(" in after


@pytest.mark.parametrize("rows, launches", [(16, 1), (1 << 20, 2)])
def test_a_small_broadcast_operand_is_recomputed_to_save_a_launch(rows, launches):
    host = source_on_a_gpu(lambda x: [x * x.select(0, 0).exp().rsqrt()], rows, 64).partition("def run(")[2]
    assert host.partition("return")[0].count("launch_kernel") == launches


def test_log_sigmoid_keeps_no_buffer_on_a_gpu():
    source = source_on_a_gpu(aten.log_sigmoid_forward, 3, 5)
    assert "launch_kernel" in source and "empty_strided((0,)" in source
    source = source_on_a_gpu(lambda x: [aten.log_sigmoid_backward(x, x, aten.log_sigmoid_forward(x)[1])], 3, 5)
    assert "launch_kernel0(15, " in source and "_aten_" not in source


@pytest.mark.parametrize("softmax", [aten._softmax, aten._log_softmax])
def test_autocasts_softmax_is_a_kernel_that_never_rounds_to_half(softmax):
    source = source_on_a_gpu(lambda x: [softmax(x, 1, True)], 3, 5, dtype=torch.float16)
    assert "libdevice.exp" in source and "tl.float16" not in source and "_aten_" not in source


@pytest.mark.parametrize(
    "use, is_moved",
    [
        (lambda x, number: x * number, True),
        (lambda x, number: x.masked_fill(x > 0, number), True),
        (lambda x, number: x.half().where(x > 0, number), True),
        (lambda x, number: x.index_put([x.argmax(0)], number), True),
        (lambda x, number: x + number.to(GPU), True),
        (lambda x, number: number * x.half(), False),
        (lambda x, number: x.half().masked_fill(x > 0, number), False),
    ],
)
def test_a_number_on_the_cpu_joins_a_kernel_unless_that_would_round_it(use, is_moved, monkeypatch):
    monkeypatch.setattr(cuda, "device_for", lambda devices: GPU)
    with FakeMode():
        x = torch.empty(3, 3, device=GPU)
    graph = torch.fx.Graph()
    given = graph.placeholder("x")
    given.meta["example_value"] = x
    graph.output((graph.call_function(use, (given, graph.call_function(torch.full, ([], 2.5)))),))
    with captured("output_code") as texts:
        pipeline.compile_graph(torch.fx.GraphModule({}, graph), [x], Options(mode="reduce-overhead"), pipeline.build)
    assert ("CudaGraphRunner" in texts[0]) == ("_aten_" not in texts[0]) == is_moved


def test_triton_is_never_given_a_negative_dividend():
    """Its compiler then gives wrong quotients and addresses, which its interpreter cannot show."""

    def divisions(x):
        run = torch.arange(256, device=GPU) - 64
        return [run.div(4, rounding_mode="trunc"), run // 4, x.index_select(0, run % 16), run.fmod(16)]

    kernels = source_on_a_gpu(divisions, 256).partition("def run(")[0]
    assert "library.divide(" in kernels and "library.remainder(" in kernels and not re.search(r"v\d+ (//|%)", kernels)


def test_a_loop_counts_in_the_type_of_indices():
    """Triton's compiler drops a loop up to a bare number from 2**31 to 2**32."""
    source = source_on_a_gpu(lambda x: [x.cumsum(0, dtype=torch.uint8)], 2**31, dtype=torch.uint8)
    assert f"range(0, tl.cast({2**31}, INDEX), R)" in source


def test_a_scatter_of_one_element_has_a_barrier_between_its_load_and_its_store():
    source = source_on_a_gpu(lambda x: [x.index_add(0, x.argmax().view(1), x.sum().view(1))], 5)
    assert re.search(r"tl.load\((p\d).*\n.*debug_barrier.*\n.*tl.store\(\1", source)


def test_the_disk_cache_stores_a_literal_on_a_gpu_with_its_device(monkeypatch):
    """`torch.tensor([], device="cuda")` is in each of transformers' decoders."""
    literal, moves = torch.arange(12.0).view(3, 4).t()[1:, ::2], []
    with monkeypatch.context() as patches:
        for name, value in {"is_cpu": False, "is_cuda": True, "device": GPU}.items():
            patches.setattr(torch.Tensor, name, value)
        encoded = codec.encode(literal)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: moves.append(device) or tensor.clone())
    back = codec.decode(*encoded)
    assert moves == ["cuda:0"] and torch.equal(back, literal) and back.stride() == literal.stride()


def test_a_taped_operator_leaves_a_gpus_generator_as_it_did(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    tape, start = Tape(is_random), RandomState([generator])
    with tape.playing():
        torch.rand(3, generator=generator)
    led = start.now()
    with start.replayed(), tape.playing():
        torch.rand(3, generator=generator)
        followed = start.now()
    assert followed == led != start


class CudnnNorm(torch.nn.BatchNorm2d):
    """Calls the operator that `F.batch_norm` picks on a GPU."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return aten.cudnn_batch_norm(x, self.weight, self.bias, *statistics, self.training, 0.1, self.eps)[0].sin()


@pytest.mark.parametrize("training", [False, True])
def test_cudnns_batch_norm_becomes_kernels(training):
    """The CPU has no such operator, so only a graph in which it was replaced can run."""
    ours, x = CudnnNorm(4).train(training), torch.randn(3, 4, 5, 5, requires_grad=True)
    plain = copy.deepcopy(ours)
    fast = firesteel.compile(ours, fullgraph=True, verify="never")
    outcomes = [
        (y, torch.autograd.grad((y * x).sum(), [x, *norm.parameters()]), norm.running_mean, norm.running_var)
        for y, norm in ((fast(x), ours), (torch.nn.BatchNorm2d.forward(plain, x).sin(), plain))
    ]
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_a_refused_capture_gives_back_the_users_stream_and_shares_no_workspace(monkeypatch):
    """`torch.cuda.graph` is the real one, over stand-ins for all that needs a GPU."""
    streams = ["the user's"]
    monkeypatch.setattr(graphs, "_refused", threading.Event())

    class Switch(contextlib.AbstractContextManager):
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.before, streams[0] = streams[0], self.stream

        def __exit__(self, *_):
            streams[0] = self.before

    graph = mock.Mock(**{"capture_end.side_effect": [RuntimeError("capture was invalidated"), None]})
    for name, stand_in in {"stream": Switch, "Stream": str, "CUDAGraph": lambda: graph}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name in ("cuda.synchronize", "cuda.empty_cache", "_C._host_emptyCache"):
        monkeypatch.setattr(f"torch.{name}", mock.Mock(), raising=False)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", graph.clear, raising=False)
    with pytest.raises(RuntimeError, match="invalidated"):
        graphs.capture(lambda: None, CPU)
    assert streams == ["the user's"]
    steps = ["clear", "capture_begin", "capture_end"]  # each capture starts with no workspace of another's
    assert [name for name, *_ in graph.method_calls] == [*steps, *steps, "clear"]
    with pytest.raises(RuntimeError, match="an earlier capture"):
        graphs.capture(lambda: None, CPU)


def test_no_other_capture_or_collection_can_start_during_a_capture(monkeypatch):
    monkeypatch.setattr(graphs, "_capture", lambda function, device: function())
    state = lambda: (graphs._one_capture.locked(), gc.isenabled())
    assert [graphs.capture(state, CPU), state()] == [(True, False), (False, True)]


def test_a_call_with_an_input_on_another_device_is_not_recorded(monkeypatch):
    monkeypatch.setattr(driver, "current_stream", lambda device: 0)
    monkeypatch.setattr(graphs, "capture", mock.Mock(side_effect=AssertionError))
    run = graphs.CudaGraphRunner(lambda x, seed: (x + 1,), CPU, (), 1)
    assert [run(torch.tensor(turn), torch.empty((), device="meta"))[0] for turn in range(3)] == [1, 2, 3]


def test_changing_sizes_compile_few_variants():
    sizes = [int(1.3**power) for power in range(70)]
    for is_inner in (False, True):
        chosen = {
            choose_config(KernelForm(False, is_inner, StoreOrder.FREE), x, r, False, True) for x in sizes for r in sizes
        }
        assert len(chosen) <= 8 and all(each.x_block * each.splits <= 4096 for each in chosen)
