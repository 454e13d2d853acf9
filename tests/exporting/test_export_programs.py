"""Names, state, regions and weights of exports."""

import collections
import copy
import dataclasses
import json

import pytest
import torch
from export_harness import Exported, dynamic, only_the_last_variant
from torch import nn, randn
from torch.nn import functional as F


@pytest.fixture
def export(tmp_path, monkeypatch):
    only_the_last_variant(monkeypatch)
    return lambda model, *args, **options: Exported(model, tmp_path / "model", *args, **options)


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Batch:
    pixels: torch.Tensor
    label: str


class Record:
    def __init__(self, value):
        self.value, self.count = value, 3


def test_nested_values_get_names(export):
    def model(batch, pair, scale, *, extra):
        y = batch.pixels * scale + pair[0] - pair[1] + extra["a b"]
        return {"range": Pair(*y.aminmax()), "all": [y, None, Record(y.T)], "scale": y.max(0), "batch.pixels": pair[0]}

    x, y = randn(2, 3), randn(2, 3)
    exported = export(
        model, Batch(x, "text"), [y, y], 2.5, kwargs={"extra": {"a b": x.T.contiguous().T}}, verify="first"
    )
    assert exported.report.inputs == ("batch.pixels", "pair.0", "pair.1", "extra.a b")
    names = "range.low range.high all.0 all.2.value scale.values scale.indices batch.pixels_2"
    assert exported.report.outputs == tuple(names.split())

    def flat(pixels, first, second, extra):
        y = pixels * 2.5 + first - second + extra
        return y.min(), y.max(), y, y.T, *y.max(0), first

    exported.check(*randn(4, 2, 3), reference=flat)


TABLE, WINDOW = randn(5, 4), randn(3, 5, 520)


def counted(x):
    return torch.while_loop(lambda n, y: y.abs().max() < 50, lambda n, y: (n + 1, y * 2 + 1), (x.new_zeros(()), x))


def with_items(x):
    scale = x.abs().max().item()
    return x / (scale + 1) ** 0.5 + TABLE[(x[0] > 0).sum().item()]


def rotated(x, turns=torch.polar(torch.ones(2), randn(2))):
    return torch.view_as_real(torch.view_as_complex(x.view(5, 2, 2)) * turns)


PROGRAMS = {
    "views, inputs and constants": lambda x: (x, x.T, x[1:, ::2], TABLE, x[:0], x.sum().expand(2, 2)),
    "one result twice": lambda x: (y := x.sin(), y, y.view(20)),
    "other dtypes": lambda x: (x > 0, x.double(), x.half(), (x * 9).to(torch.int8)),
    "the math library": lambda x: x.atan2(TABLE) + x.abs().log1p() + x.double().sinh(),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, lambda t: F.linear(t, TABLE) @ TABLE, (x,)),
    "while_loop": counted,
    "numbers from data": with_items,
    "complex numbers inside": rotated,
    "what only speed leaves to ATen": lambda x: torch.isin((x * 9).long(), torch.arange(0, 9000, 3)),
    "a window with many taps": lambda x: F.conv1d(x.repeat(1, 300)[None], WINDOW, None, 90, 20, 2),
    "a distribution": lambda x: torch.distributions.Normal(x, x.abs() + 1).log_prob(TABLE),
    "a sort": lambda x: (*x.topk(2), x.argsort(0)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(export, name):
    torch.manual_seed(1)
    exported = export(PROGRAMS[name], randn(5, 4))
    for shift in (-1, 1):
        exported.check(randn(5, 4) + shift)


def test_deques_and_ints_that_outgrow_64_bits(export):
    def model(given):
        return collections.deque([given[0].item() * given[0].item() / 3.0 * TABLE])

    exported = export(model, collections.deque([torch.tensor(3)]))
    exported.check(torch.tensor(-(2**31)), reference=lambda x: model([x]))
    with pytest.raises(IndexError):
        exported.run(torch.tensor(2**33))


# State


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 8)
        self.register_buffer("keys", torch.zeros(8, 12).T)
        self.register_buffer("length", torch.tensor(0))

    def forward(self, ids):
        places = self.length + torch.arange(len(ids))
        self.keys.index_copy_(0, places, places[:, None].expand(-1, 8) / 9)
        self.length.add_(len(ids))
        return self.table(ids + self.keys.sum().long() % 2) @ self.keys.T


def test_state_lives_between_calls_and_a_failed_call_leaves_it(export):
    model = Decoder()
    twin, versions = copy.deepcopy(model), [each._version for each in model.buffers()]
    exported = export(model, dynamic(torch.tensor([1, 2, 3]), 0, max=12), verify="first")
    assert set(exported.report.states) == {"keys", "length"}
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert [each._version for each in model.buffers()] == versions
    for ids in ([4, 5, 6, 7], [8], [9, 99], [1] * 8, [10], [11, 12]):
        if 99 in ids or len(ids) == 8:  # one fails after the cache is written, and one overflows it
            with pytest.raises(IndexError):
                exported.run(torch.tensor(ids))
        else:
            exported.check(torch.tensor(ids), reference=twin)


def test_what_one_case_writes_is_not_frozen_in_another(export):
    def make():
        total = torch.ones(3)
        return lambda x: x * (total.add_(x[0]) if len(x) == 1 else total)

    exported, twin = export(make(), dynamic(randn(4, 3), 0)), make()
    for rows in (2, 1, 5, 1, 3):
        exported.check(randn(rows, 3), reference=twin)


def test_a_language_model_decodes_with_a_static_cache(export):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model, cache = transformers.LlamaForCausalLM(config).eval(), transformers.StaticCache(config, 16)
    cache.early_initialization(1, 1, 16, torch.float32, "cpu")
    exported = export(model, dynamic(torch.tensor([[1, 2, 3]]), 1, max=16), kwargs={"past_key_values": cache})
    assert (exported.report.inputs, exported.report.outputs) == (("input_ids",), ("logits",))
    for ids in ([5, 9, 2, 7, 7], [4], [60], [8, 3]):
        exported.check(torch.tensor([ids]), reference=lambda ids: model(ids, past_key_values=cache).logits)


def test_weights_from_inference_mode_are_frozen(export):
    with torch.inference_mode():
        model = nn.Linear(4, 3)
        exported = export(model, randn(2, 4), verify="first")
    assert not exported.report.states
    exported.check(randn(2, 4))


# Weights


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(500, 128), nn.Linear(128, 1184), nn.Linear(1184, 128)

    def forward(self, ids):
        return self.down(self.up(self.table(ids)).relu()) @ self.table.weight.T


@pytest.mark.parametrize(
    ("options", "bytes_each", "error"),
    [
        ({}, 4, 1e-5),
        pytest.param({"dtype": torch.bfloat16}, 2, 0.02, marks=pytest.mark.slow),
        pytest.param({"quantize": "int8"}, 1, 0.03, marks=pytest.mark.slow),
        ({"quantize": "int4"}, 0.66, 0.2),
    ],
)
def test_all_cases_and_variants_share_one_copy_of_each_weight(tmp_path, options, bytes_each, error):
    torch.manual_seed(0)
    model = Tied().requires_grad_(False)
    exported = Exported(model, tmp_path / "tied", dynamic(torch.randint(500, (1, 9)), 1), **options)
    count = sum(each.numel() for each in model.parameters())
    assert exported.manifest["weights"]["bytes"] < 1.12 * bytes_each * count
    for length in (1, 2, 7, 30, 250):
        ids = torch.randint(500, (1, length))
        (first,), *others = exported.run(ids)
        assert (first - model(ids)).norm() < error * first.norm()
        assert all((first - other).norm() < error / 4 * first.norm() for (other,) in others)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_convolutions_read_the_shared_layout(tmp_path, quantize):
    layers = (
        nn.Conv2d(3, 40, 5),
        nn.Conv2d(40, 72, 3),
        nn.BatchNorm2d(72),
        nn.Conv2d(72, 100, 3, 2),
        nn.Conv2d(100, 24, 1),
    )
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    exported = Exported(model, tmp_path / "both", randn(2, 3, 30, 30), quantize=quantize)
    exported.check(randn(2, 3, 30, 30), tolerance=0.02 if quantize else 1e-4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("firesteel.exporting.variants.machines_for", first_machine(), raising=True)
        alone = Exported(model, tmp_path / "alone", randn(2, 3, 30, 30), quantize=quantize)
    assert exported.manifest["weights"]["bytes"] == alone.manifest["weights"]["bytes"]


def first_machine():
    from firesteel.exporting.variants import machines_for

    return lambda *args, **kwargs: machines_for(*args, **kwargs)[:1]


def test_nothing_depends_on_the_exporting_host(tmp_path, monkeypatch):
    import firesteel

    model, x, before = nn.Sequential(nn.Linear(70, 90), nn.Softmax(0)), randn(300, 70), torch.get_num_threads()
    firesteel.export(model, tmp_path / "a" / "model", (x,), verify="never")
    monkeypatch.setenv("FIRESTEEL_CPU", "avx2" if firesteel.llvm.machine.host().is_x86 else "neon")
    monkeypatch.setattr("firesteel.llvm.machine.planned_threads", lambda: 48)
    torch.set_num_threads(1)
    try:
        firesteel.export(model, tmp_path / "b" / "model", (x,), verify="never")
    finally:
        torch.set_num_threads(before)
    first, second = (json.loads((tmp_path / each / "model" / "manifest.json").read_text()) for each in "ab")
    assert first == second  # which has a digest of the code, and one of the weights


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_every_width_of_panel_is_shared(tmp_path, dtype):
    torch.manual_seed(0)
    sides = [(9, 1), (33, 5), (70, 8), (1100, 17), (20, 33), (2100, 47), (64, 65), (130, 200)]
    layers = [nn.Linear(*each).to(dtype).requires_grad_(False) for each in sides]
    convolution = nn.Conv2d(20, 44, 2).to(dtype).requires_grad_(False)

    def model(x):
        image = convolution(x[:, :180].to(dtype).view(-1, 20, 3, 3)).float()
        return image, *(each(x[:, : each.in_features].to(dtype)).float() for each in layers)

    exported = Exported(model, tmp_path / "model", dynamic(randn(5, 2100), 0))
    for rows in (1, 3, 8, 9, 50, 400):
        exported.check(randn(rows, 2100), tolerance=max(4 * torch.finfo(dtype).eps, 1e-5))
