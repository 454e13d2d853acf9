"""`quantize=`: every form of layer becomes integer kernels, and stays near the float model."""

import copy
import dataclasses
import gc
import math
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import firesteel
from firesteel.errors import OptionError
from firesteel.llvm import codegen, machine
from firesteel.loops import lowering
from firesteel.report import logs
from firesteel.runtime import prologue
from firesteel.runtime.ops import rounding
from firesteel.runtime.ops.quantized import dequantize, hadamard
from firesteel.targets.cpu import compile as cpu_compile
from firesteel.targets.cpu.description import describe

USUAL = {"int8": 0.025, "int4": 0.2}  # relative errors of a layer or two


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    firesteel.reset()
    with torch.no_grad():
        yield


class Weights(nn.Module):
    def __init__(self, function, **sizes):
        super().__init__()
        self.function = function
        for name, size in sizes.items():
            setattr(self, name, nn.Parameter(torch.randn(size) / 8))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def error(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    return float((got.double() - want.double()).norm() / want.double().norm())


def explained(model, *inputs, quantize="int8", **options):
    """Return each layer's type, once the verified results have proved near the float model's, but not equal."""
    with logs.captured("post_grad_graphs") as graphs:
        found = firesteel.explain(model, quantize=quantize, **options)(*inputs)
    found.text = "\n".join(graphs)
    pairs = zip(*(each if isinstance(each, tuple) else [each] for each in (found.result, model(*inputs))))
    found.errors = [error(*pair) for pair in pairs]
    assert max(found.errors) < USUAL[quantize] and len(found.graphs) == 1
    assert firesteel.stats()["graphs_verified"] and not firesteel.stats()["reruns"]
    found.types = {layer.name: layer.type for layer in found.layers}
    return found


def assert_all_quantized(found, products):
    assert min(found.errors) > 1e-3 and not found.fallbacks
    assert all(kind.startswith("int") for kind in found.types.values())
    assert found.text.count("= quantized_") == products


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_every_form_of_a_linear_layer(quantize):
    def forms(self, x, other):
        query, key = self.packed.chunk(2)
        return (
            F.linear(x, self.plain, self.bias),
            torch.addmm(self.bias, x[0], self.by_depth, alpha=0.5, beta=2),
            self.plain @ x[1].T,
            self.plain @ x[1, 0],
            torch.bmm(x + 1, self.by_depth.expand(2, -1, -1)),
            F.linear(other, query) * F.linear(other + 1, key),
            torch.einsum("btk,kn->btn", x * 2, self.by_depth),
        )

    model = Weights(forms, plain=(24, 70), by_depth=(70, 24), bias=24, packed=(64, 128))
    found = explained(model, torch.randn(2, 3, 70), torch.randn(5, 128), quantize=quantize)
    assert_all_quantized(found, products=8)
    assert set(found.types.values()) == {quantize}


def test_layers_that_read_one_input_share_its_codes_and_one_product():
    def projections(self, x):
        query = F.linear(x, self.query, self.bias)
        return query, F.linear(x, self.key), F.linear(x, self.value, self.bias[:16] + query[0, :16])

    model = Weights(projections, query=(64, 64), key=(16, 64), value=(16, 64), bias=64)
    for quantize, products in (("int8", 1), ("int4", 2)):
        found = explained(model, torch.randn(3, 64), quantize=quantize)
        assert_all_quantized(found, products)
        assert found.types == {"query": quantize, "key": "int8", "value": "int8"}
        assert found.text.count("= quantize_rows") == 1


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_experts(quantize):
    def experts(self, x, choice, offsets):
        return (
            torch.bmm(self.stack[choice], x.unsqueeze(-1)),
            torch.bmm(x.unsqueeze(1), self.stack.index_select(0, choice.abs()).mT),
            torch.bmm(x.view(3, 2, 64), self.stack.mT),
            F.grouped_mm(x, self.stack.mT, offs=offsets),
            torch.einsum("tk,tnk->tn", x + 1, self.stack[choice]),
        )

    model, x = Weights(experts, stack=(3, 32, 64)).bfloat16(), torch.randn(6, 64).bfloat16()
    choice, offsets = torch.tensor([2, 2, 0, -1, 1, 0]), torch.tensor([2, 2, 6], dtype=torch.int32)
    assert_all_quantized(explained(model, x, choice, offsets, quantize=quantize), products=5)


def by_groups(x: torch.Tensor, stack: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    result, start = torch.zeros(x.shape[0], stack.shape[2]), 0
    for expert, end in enumerate(offsets.tolist()):
        result[start:end] = x[start:end] @ stack[expert]
        start = end
    return result


def clipped(x: torch.Tensor, stack: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    result, start = torch.zeros(x.shape[0], stack.shape[2]), 0
    for expert, end in enumerate(offsets.tolist()):
        result[start:end] = (x[start:end] @ stack[expert]).clamp(-7, 7)
        start = end
    return result


def test_a_custom_operator_is_quantized_if_it_acts_as_grouped_mm():
    for function in (by_groups, clipped):
        op = torch.library.custom_op(f"experts::{function.__name__}", function, mutates_args=())
        op.register_fake(lambda x, stack, offsets: x.new_empty(x.shape[0], stack.shape[2]))

    def experts(self, x, offsets):
        x = x * (1 if torch.compiler.is_compiling() else 1.0)  # which keeps such operators in the graph
        ops = torch.ops.experts
        return ops.by_groups(x, self.plain.mT, offsets=offsets), ops.clipped(x, self.other, offsets)

    model = Weights(experts, plain=(3, 32, 64), other=(3, 64, 32))
    found = explained(model, torch.randn(6, 64), torch.tensor([2, 2, 5]))
    assert found.types == {"plain": "int8", "other": "float32"}
    assert found.errors[0] > 1e-3 and not found.result[0][5].any()


def test_an_expert_that_does_not_exist_raises_as_in_eager():
    model = Weights(lambda self, x, choice: self.stack[choice] @ x, stack=(3, 32, 64))
    fast, x = firesteel.compile(model, quantize="int8"), torch.randn(2, 64, 1)
    assert 1e-3 < error(fast(x, torch.tensor([2, -3])), model(x, torch.tensor([2, 0]))) < USUAL["int8"]
    with pytest.raises(IndexError):
        fast(x, torch.tensor([0, 3]))


@pytest.mark.slow
def test_experts_that_are_called_one_by_one_on_the_rows_that_chose_them():
    def experts(self, x, choice, shared):
        result = F.linear(x, self.stack[shared])
        for expert, weight in enumerate(self.stack):
            (rows,) = torch.where(choice == expert)
            result.index_add_(0, rows, F.linear(x[rows], weight))
        return result

    inputs = torch.randn(4, 64), torch.tensor([1, 1, 1, 1]), torch.tensor(-1)
    found = explained(Weights(experts, stack=(2, 32, 64)), *inputs)
    assert found.text.count("= quantized_mm") == 3 and found.errors[0] > 1e-3


def test_convolutions():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1, groups=2, bias=False),
        nn.BatchNorm2d(32),
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.Conv2d(32, 16, 1, stride=2),
        nn.Conv2d(16, 16, 2, dilation=2),
        nn.Flatten(2),
        nn.Conv1d(16, 16, 3, stride=2, padding=2, dilation=2),
    ).eval()
    model[3].running_var.uniform_(0.5, 2)
    found = explained(model, torch.randn(2, 3, 11, 11))
    assert [found.types[name] for name in "024568"] == ["float32", "int8", "float32", "int8", "int8", "int8"]
    assert found.text.count("dtype=torch.uint8") == 1 and not found.fallbacks


class Decoder(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, width, padding_idx=0), nn.RMSNorm(width)
        self.mlp = nn.ModuleDict({"gate": nn.Linear(width, 128), "up": nn.Linear(width, 128)})
        self.down, self.head = nn.Linear(128, width), nn.Linear(width, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.norm(self.embed(ids))
        return self.head(x + self.down(F.silu(self.mlp.gate(x)) * self.mlp.up(x)))


def test_a_tied_head_shares_the_codes_of_the_embedding():
    with logs.captured("quantization") as texts:
        found = explained(Decoder(), torch.tensor([[0, 7, 49]]), quantize="int4")
    assert_all_quantized(found, products=3)
    assert found.types == {"embed, head": "int8", "mlp.gate": "int4", "mlp.up": "int4", "down": "int4"}
    assert found.text.count("int8[50, 96] = constant") == 1
    for text in (str(found), texts[0], found._repr_html_()):
        assert "mlp.gate" in text and "it scores a vocabulary" in text and f"{found.layers[1].error:.2%}" in text


def test_a_token_depends_on_no_other_and_sizes_may_change():
    model, ids = Decoder(), torch.randint(50, (3, 9))
    fast = firesteel.compile(model, quantize="int8", dynamic=True)
    whole = fast(ids)
    assert 1e-3 < error(whole, model(ids)) < USUAL["int8"]
    torch.testing.assert_close(fast(ids[1:, 2:6].clone()), whole[1:, 2:6], rtol=1e-5, atol=1e-4)
    assert firesteel.stats()["graphs"] == 1
    assert fast(ids[:0]).shape == (0, 9, 50)


@pytest.mark.parametrize(("stored", "dtype"), [(torch.float16, None), (torch.float32, torch.bfloat16)])
def test_other_float_types(stored, dtype):
    assert_all_quantized(explained(Decoder(40).to(stored), torch.tensor([3, 4]), dtype=dtype), products=3)


@pytest.mark.parametrize(
    ("layer", "sizes"), [(nn.Linear(40, 16, bias=False), (6, 40)), (nn.Conv2d(8, 16, 3, bias=False), (6, 8, 3, 3))]
)
def test_zeros_extremes_and_what_is_not_finite(layer, sizes):
    fast, x = firesteel.compile(layer, quantize="int8"), torch.randn(sizes)
    fast(x)
    rows = x.view(6, -1)
    rows[0], rows[1], rows[2] = 0, rows[1] * 1e35, rows[2] * 1e-25
    rows[3, 5], rows[4, 0] = math.nan, -math.inf
    got, want = fast(x), layer(x)
    assert not got[0].any() and got[3:5].isnan().all()
    assert all(1e-3 < error(got[row], want[row]) < USUAL["int8"] for row in (1, 2, 5))


def test_layers_that_would_suffer_or_not_gain_stay_wider():
    def layers(self, x):
        names = "usual", "sparse", "outliers", "tiny", "buffer", "infinite"
        results = [F.linear(x + at, getattr(self, name)) for at, name in enumerate(names)]
        return *results[:-1], results[-1].clamp(-9, 9), F.linear(x, self.router).softmax(-1).topk(2).values

    sizes = dict.fromkeys(["usual", "sparse", "infinite", "router"], (32, 256))
    model = Weights(layers, **sizes, outliers=(256, 256), tiny=(4, 256))
    model.register_buffer("buffer", torch.randn(32, 256))
    model.sparse.mul_(torch.rand(32, 256) < 0.1)
    model.outliers.diagonal().fill_(1000)
    model.infinite[31, 7] = math.inf
    found = explained(model, torch.randn(2, 256), quantize="int4")
    assert found.types == {"usual": "int4", "sparse": "int8"} | dict.fromkeys(
        ["outliers", "tiny", "infinite", "router"], "float32"
    )
    assert all(bool(layer.reason) == (layer.type != "int4") for layer in found.layers)


def test_a_huge_input_channel_with_small_weights_does_no_harm():
    layer, x = nn.Linear(64, 32), torch.randn(4, 64)
    layer.weight[:, 3] *= 1e-5
    layer.weight[:, 9] = 0
    x[:, 3] *= 1e5
    x[:, 9] *= 1e8
    assert_all_quantized(explained(layer, x), products=1)


def test_a_channel_that_a_norm_singles_out_is_scaled_back():
    model, x = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256, bias=False)), torch.randn(1, 16, 64)
    model[0].weight[5] = 8
    with mock.patch.object(rounding, "_equalizing", wraps=rounding._equalizing) as equalizing:
        assert_all_quantized(explained(model, x), products=1)
    factors = rounding._equalizing(*equalizing.call_args.args)
    assert factors[5] == pytest.approx(1 / 8) and factors[:5].min() > 0.8


def test_the_shift_of_a_norm_takes_no_codes():
    def layers(self, x):
        x = F.layer_norm(x, [64], None, self.shift)
        return F.linear(x, self.first, self.bias), x @ self.second

    model, x = Weights(layers, shift=64, first=(32, 64), second=(64, 16), bias=32), torch.randn(4, 64)
    model.shift.mul_(800)
    assert all(1e-6 < each < 3e-4 for each in explained(model, x).errors)


def test_weights_that_cannot_be_frozen_are_reported():
    with torch.inference_mode(), pytest.warns(firesteel.FiresteelWarning, match="leaves some layers in float"):
        layer, x = nn.Linear(32, 16), torch.randn(1, 32)
        torch.testing.assert_close(firesteel.compile(layer, quantize="int8", verify="never")(x), layer(x))


@settings(max_examples=15)
@given(st.integers(1, 5), st.integers(1, 200), st.sampled_from([4, 8]), st.sampled_from([1e-20, 1.0, 1e20]))
def test_codes_and_factors_give_back_the_weight(outputs, depth, bits, size):
    weight = torch.randn(outputs + 20, depth, generator=torch.Generator().manual_seed(depth)) * size
    weight[:outputs] = 0
    factors = rounding.input_factors(weight)
    codes, scales = rounding.quantize_matrices([weight], factors, bits=bits)
    again = (hadamard(dequantize(codes, scales), block=rounding.block_for(depth)) * factors)[:, :depth]
    assert not again[:outputs].any() and error(again, weight) < {4: 0.12, 8: 0.01}[bits]
    assert codes.min() >= (-8 if bits == 4 else -127) and int(codes.max()) < 1 << bits - 1


@pytest.mark.parametrize("quantize", [pytest.param("int8", marks=pytest.mark.slow), "int4"])
def test_a_later_graph_rounds_no_weight_again_and_no_second_copy_stays(quantize):
    model, known = nn.Sequential(nn.Linear(64, 40), nn.ReLU(), nn.Linear(40, 24)), set(prologue._shared)
    fast, x = firesteel.compile(model, quantize=quantize, dynamic=False), torch.randn(3, 64)
    whole = fast(x)
    gc.collect()
    assert not [key for key in prologue._shared.keys() - known if prologue.find(key).shape == (40, 64)]
    with mock.patch.object(rounding, "_chunks", wraps=rounding._chunks) as chunks:
        torch.testing.assert_close(fast(x[:1]), whole[:1])
    assert not chunks.called and firesteel.stats()["graphs_verified"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "cpu", "features"),
    [
        ("avx512", "znver4", {"avx512vnni"}),
        ("avx512", "sapphirerapids", {"avx512vnni", "avxvnni", "avx512fp16"}),
        ("avx512", "skylake-avx512", set()),
        ("avx2", "alderlake", {"avxvnni"}),
    ],
)
def test_whole_layers_compile_for_other_processors_and_need_no_other_symbol(width, cpu, features):
    generic, images = machine.GENERIC[width], []
    target = dataclasses.replace(generic, cpu=cpu, features=generic.features | features)
    record = lambda module: images.append(codegen.machine_code(module)) or images[-1]
    with mock.patch.object(cpu_compile, "machine_code", record):
        with mock.patch.object(lowering, "lower", wraps=lowering.lower) as lower:
            firesteel.compile(Decoder(), quantize="int4", dynamic=True, verify="never")(torch.arange(9))
        module, options, _ = lower.call_args.args
        cpu_compile.compile_program(lowering.lower(module, options, describe(target)), options, target)
    host, other = images
    assert other.code != host.code and set(other.imports) <= set(host.imports)


# The options


def test_excluded_layers_stay_float_also_after_a_break():
    class Broken(nn.Linear):
        def forward(self, x):
            print(end="")
            return super().forward(x)

    model = nn.Sequential(nn.Sequential(Broken(32, 32), Broken(32, 32)), nn.Linear(32, 32), nn.Linear(32, 32))
    found = firesteel.explain(model, quantize="int8", exclude=["0.[1]", "2"])(torch.randn(2, 32))
    types = {layer.name: layer.type for layer in found.layers}
    assert found.breaks and types == {"0.0": "int8", "0.1": "float32", "1": "int8", "2": "float32"}


def test_a_function_names_layers_within_the_modules_that_it_calls():
    model = Decoder()
    found = explained(lambda ids: model(ids) * 2, torch.tensor([1, 2]), options={"quantize": "int8"})
    assert "mlp.gate" in found.types


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "Unknown quantize 'int3'. The valid ones are None, 'int8', 'int4'"),
        ({"quantize": True}, "Unknown quantize True"),
        ({"quantize": "int8", "backend": "eager"}, "needs firesteel's own back end"),
        ({"exclude": ["head"]}, "needs that option"),
        ({"quantize": "int8", "exclude": [3]}, "a list of the names of layers"),
        ({"quantize": "int8", "exclude": "haed"}, "'haed', which names no layer of Decoder. Did you mean 'head'"),
        ({"quantize": "int8", "exclude": ["gate"]}, r"Did you mean '\*\.gate'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(OptionError, match=message):
        firesteel.compile(Decoder(), **options)


def test_wrong_uses():
    with pytest.raises(OptionError, match="compile that module"):
        firesteel.compile(lambda x: x, quantize="int8", exclude=["head"])
    with torch.enable_grad(), pytest.raises(OptionError, match=r"(?s)for inference.*no_grad.*in forward"):
        firesteel.compile(Decoder(), quantize="int8")(torch.tensor([1]))


def test_copies_keep_the_options_and_a_changed_weight_is_quantized_again():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 16)), torch.randn(2, 32)
    fast = firesteel.compile(model, quantize="int4", exclude="1")
    first = fast(x)
    assert error(first, model(x)) > 0.01
    assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(fast)))(x), first)
    model[0].weight.neg_()
    assert error(fast(x), model(x)) < USUAL["int4"]


@pytest.mark.parametrize(("channels", "window", "kind"), [(3, 7, "int8"), (10, 3, "int8"), (3, 5, "float32")])
def test_channels_are_padded_to_whole_words(channels, window, kind):
    model = nn.Sequential(nn.Conv2d(channels, 16, window, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3))
    assert explained(model, torch.randn(2, channels, 21, 19)).types["0"] == kind
