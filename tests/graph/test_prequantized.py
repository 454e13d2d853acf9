"""Models that come quantized, in plain operators or by `torch.ao`, keep their numerics on the integer kernels."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import dynamic

import firesteel
from firesteel.cache import codec

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
needs_fbgemm = pytest.mark.skipif(torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="another engine")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    firesteel.reset()
    with torch.no_grad():
        yield


def codes(*sizes):
    return torch.randint(-128, 128, sizes, dtype=torch.int8)


def kinds_of(model, *inputs, tolerance=1e-5, **options):
    """Compare each call with eager, and return the kinds of the products that ran."""
    explain = firesteel.explain(model, **options)
    for each in inputs:
        explanation, want = explain(*each), model(*each)
        scale = want.float().nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(explanation.result, want, rtol=0, atol=tolerance * scale, equal_nan=True)
    assert not explanation.breaks
    assert not explanation.fallbacks
    return {kernel.kind for kernel in explanation.kernels if "matmul" in kernel.kind}


class Layer(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def grouped(w):
    return ((w.codes.view(24, 2, 32).float() - w.zeros) * w.scales).view(24, 64)


FORMS = {
    "scaled afterwards": lambda w, x, q: x @ w.codes.t().float() * w.scales[:, 0, 0],
    "one scale": lambda w, x, q: nn.functional.linear(x, w.codes.float() * w.scales[0, 0, 0], w.scales[:, 1, 0]),
    "groups": lambda w, x, q: x @ grouped(w).t(),
    "both sides": lambda w, x, q: ((q.float() - x[:, :1].round()) * x[:, 1:2]) @ grouped(w).t(),
    "unsigned": lambda w, x, q: (
        torch._int_mm((q.int() + 128).to(torch.uint8), w.codes.t()) - w.codes.t().sum(0, True, dtype=torch.int32) * 128
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_products_of_codes(form):
    if form == "unsigned" and torch.__version__ < "2.13":
        pytest.skip("this torch's `_int_mm` takes no uint8")
    layer = Layer(FORMS[form], codes=codes(24, 64), scales=torch.rand(24, 2, 1), zeros=codes(24, 2, 1) // 16)
    calls = [(torch.randn(5, 64), codes(5, 64)) for _ in range(2)]
    assert kinds_of(layer, *calls, freeze=True) == {"quantized matmul"}


def test_a_frozen_weight_is_packed_by_its_values():
    layer = Layer(
        FORMS["both sides"], codes=codes(24, 64) // 16, scales=torch.rand(24, 2, 1), zeros=codes(24, 2, 1) * 0
    )
    explain, inputs = firesteel.explain(layer, freeze=True), (torch.randn(5, 64) * 9, codes(5, 64))
    for bits in (4, 8):
        explanation = explain(*inputs)
        torch.testing.assert_close(explanation.result, layer(*inputs), rtol=1e-4, atol=0.05)
        assert any(f"bits={bits}" in kernel.code for kernel in explanation.kernels)
        layer.codes[3, 40], layer.zeros[2] = 8, 1


def test_scales_that_change_along_the_sum_are_left_alone():
    layer = Layer(lambda w, x: x @ (w.codes.float() * w.scales).t(), codes=codes(24, 64), scales=torch.rand(64))
    assert kinds_of(layer, [torch.randn(5, 64)]) == {"matmul"}


@pytest.mark.parametrize(("rows", "freeze"), [(80, True), (16, False)])
def test_packed_nibbles(rows, freeze):
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (rows, 64), dtype=torch.int32), 1)
    pairs = torch.randn(2, rows, 2)
    pairs[0, 0, 0] = 0  # a group of equal weights
    layer = Layer(lambda w, x: torch._weight_int4pack_mm_for_cpu(x, w.packed, 32, w.pairs), packed=packed, pairs=pairs)
    assert ("quantized matmul" in kinds_of(layer, [torch.randn(5, 64)], freeze=freeze)) == freeze


@pytest.mark.parametrize("form", ["groups", "both sides", "nibbles"])
def test_infinities_are_eagers(form):
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (32, 64), dtype=torch.int32), 1)
    function = FORMS.get(form, lambda w, x, q: torch._weight_int4pack_mm_for_cpu(x, w.packed, 32, w.pairs))
    weights = {"codes": codes(24, 64), "scales": torch.rand(24, 2, 1), "zeros": codes(24, 2, 1) // 16}
    layer = Layer(function, packed=packed, pairs=torch.randn(2, 32, 2), **weights)
    fast, x, q = firesteel.compile(layer, freeze=True), torch.randn(5, 64), codes(5, 64)
    before = firesteel.stats()
    fast(x, q)
    x[2, 1] = torch.inf
    torch.testing.assert_close(fast(x, q), layer(x, q), equal_nan=True)
    assert (firesteel.stats() - before)["reruns"] == 1


def test_a_code_on_a_tie_raises_no_alarm():
    """The kernels may round the sum of these thirds to the other side of 0.5 than eager does."""
    layer = Layer(lambda w, x: torch._int_mm((x.sum(2) * 3).round().to(torch.int8), w.codes.t()), codes=codes(8, 64))
    x = torch.randn(4, 64, 50)
    x[..., 0] += 1 / 6 - x.sum(2)
    before = firesteel.stats()
    firesteel.compile(layer)(x)
    assert (firesteel.stats() - before)["graphs_verified"] == 1


# torch.ao


def hard_inputs():
    x = torch.randn(2, 3, 40)
    symmetric = x.clamp(-1, 1)  # its zero point lies on a tie
    return [[each] for each in (x, x.abs(), -x.abs(), x * 0, x * 1e-4, x.abs() * 1e-4, x * 1e-40, x * 1e30, symmetric)]


@needs_fbgemm
@pytest.mark.parametrize(
    ("qconfig", "freeze"),
    [(quantization.default_dynamic_qconfig, False), (quantization.per_channel_dynamic_qconfig, True)],
    ids=["per tensor", "per channel"],
)
def test_dynamic_linear(qconfig, freeze):
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(40, 9, bias=freeze)), {nn.Linear: qconfig})
    assert kinds_of(model, *hard_inputs(), freeze=freeze) == {"quantized matmul"}


@needs_fbgemm
def test_fbgemm_decides_what_is_not_finite():
    def outcome(model, x):
        try:
            return model(x).nan_to_num(7).tolist()
        except RuntimeError as error:
            return str(error)

    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(40, 9)))
    fast = firesteel.compile(model)
    fast(torch.randn(3, 40))
    for value in (torch.nan, torch.inf, -torch.inf):
        for place in (0, 57, 119):
            x = torch.randn(120).index_fill(0, torch.tensor(place), value).view(3, 40)
            assert outcome(fast, x) == outcome(model, x)


@needs_fbgemm
def test_new_weights_with_zero_points_are_seen():
    layer = dynamic.Linear(40, 9)
    fast, x = firesteel.compile(layer, fullgraph=True, backend="eager"), torch.randn(3, 40)
    for zero in (0, 0, 5, -7):
        layer.set_weight_bias(torch.quantize_per_tensor(torch.randn(9, 40), 0.03, zero, torch.qint8), torch.randn(9))
        torch.testing.assert_close(fast(x), layer(x))


@needs_fbgemm
def test_a_frozen_layer_follows_its_weights():
    first, second = (quantization.quantize_dynamic(nn.Sequential(nn.Linear(40, 9))) for _ in range(2))
    fast, x = firesteel.compile(first, fullgraph=True, freeze=True), torch.randn(3, 40)
    replace_bias = lambda: setattr(first[0].bias(), "data", torch.randn(9))
    for change in (list, replace_bias, lambda: first.load_state_dict(second.state_dict())):
        change()
        with torch.enable_grad():
            assert not (result := fast(x)).requires_grad
        torch.testing.assert_close(result, first(x))


@needs_fbgemm
def test_no_weight_or_scale_is_stored(monkeypatch):
    stored, encode = [], codec.encode
    monkeypatch.setattr(codec, "encode", lambda value: stored.append(encode(value)) or stored[-1])
    (layer,) = quantization.quantize_dynamic(nn.Sequential(nn.Linear(40, 9)))
    firesteel.compile(layer, freeze=True)(torch.randn(3, 40))
    plain = b"".join(part for text, blobs in stored for part in (text, *blobs))  # the files are encrypted
    assert b"linear_weight" in plain
    for secret in (layer.weight().int_repr()[0, :4], layer.bias()[:1], torch.tensor([layer.weight().q_scale()])):
        assert secret.detach().numpy().tobytes() not in plain


@needs_fbgemm
def test_float16_weights_and_embeddings():
    qconfigs = {
        nn.Embedding: quantization.float_qparams_weight_only_qconfig,
        nn.Linear: quantization.float16_dynamic_qconfig,
    }
    table = nn.Embedding(20, 16)
    table.weight[0] = 0
    model = quantization.quantize_dynamic(nn.Sequential(table, nn.Linear(16, 20)), qconfigs)
    assert kinds_of(model, [torch.arange(20).view(4, 5)]) == {"matmul"}


@needs_fbgemm
def test_what_torch_treats_apart_is_left_to_it():
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    fast = firesteel.compile(model, backend="eager")
    with torch.enable_grad():
        assert fast(torch.randn(2, 4, requires_grad=True)).requires_grad
    assert fast(torch.randn(0, 4)).shape == (0, 4)
    with pytest.raises(RuntimeError, match="dimension of input tensor"):
        fast(torch.randn(4))
