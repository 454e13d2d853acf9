"""Marked sizes stay symbolic. Each guard on them becomes a further case, a condition at run time, or an error."""

import math

import pytest
import torch
from export_harness import Exported, dynamic, only_the_last_variant
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, randn
from torch.nn import functional as F

import firesteel


@pytest.fixture
def export(tmp_path, monkeypatch):
    only_the_last_variant(monkeypatch)
    return lambda model, *args, **options: Exported(model, tmp_path / "model", *args, **options)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(50, 24), nn.Linear(24, 72), nn.Linear(24, 70)
        self.positions = nn.Parameter(randn(40, 24))

    def forward(self, ids, mask):
        x = self.table(ids) + self.positions[: ids.shape[1]]
        query, key, value = self.mix(x).chunk(3, -1)
        x = x + (query @ key.mT + mask[:, None].log()).softmax(-1) @ value * mask[..., None]
        return self.head(x), x.mean(1) / math.sqrt(ids.shape[1])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    example = dynamic(torch.randint(50, (2, 7)), 0, 1, max=60), dynamic(torch.ones(2, 7), 0, 1, max=60)
    return Exported(Encoder(), tmp_path_factory.mktemp("export") / "encoder", *example, verify="first")


@settings(max_examples=40)
@given(st.integers(1, 9) | st.just(60), st.integers(1, 40), st.integers(0, 2**16))
def test_any_sizes_in_range_match_eager(encoder, batch, length, seed):
    source = torch.Generator().manual_seed(seed)
    mask = (torch.rand(batch, length, generator=source) < 0.7).index_fill(1, torch.tensor(0), True).float()
    encoder.check(torch.randint(50, (batch, length), generator=source), mask)


def test_the_signature_has_what_the_guards_have_found(encoder):
    sizes = ["ids_dim0", "ids_dim1"]
    assert encoder.shapes("inputs") == {"ids": sizes, "mask": sizes}
    assert encoder.shapes("outputs") == {"output.0": [*sizes, 70], "output.1": ["ids_dim0", 24]}
    assert [(each["min"], each["max"]) for each in encoder.manifest["sizes"]] == [(1, 60), (1, 40)]
    assert encoder.manifest["conditions"] == []
    assert len(encoder.report.verified) == len(encoder.variants)
    with pytest.raises(ValueError, match="40"):
        encoder.run(torch.zeros(1, 41, dtype=torch.long), torch.ones(1, 41))


def test_a_bad_index_fails_the_call_and_names_the_line(encoder):
    with pytest.raises(IndexError, match=r"test_export_sizes.py:\d+ in forward"):
        encoder.run(torch.tensor([[3, 50]]), torch.ones(1, 2))


def branches(x):
    return x.sum(0) if len(x) > 8 else x[0] * 2 if len(x) % 2 else x[1] - 1


def stacks(x):
    return torch.cat([x, x]) if len(x) < 4 else x[2:]


def loops(x):
    total = x[0]
    for row in x:
        total = total.tanh() + row
    return total


PROGRAMS = {
    "branches": branches,
    "another shape in each case": stacks,
    "a loop over a size": loops,
    "floats of sizes": lambda x: x * len(x) ** -0.5 + math.log(len(x)) / (len(x) + 0.5),
    "rounded sizes": lambda x: x[: math.ceil(len(x) / 3)].sum(0) + x[int(len(x) * 0.5)],
    "a warning at one size": lambda x: x.var(0),
    "resizing": lambda x: F.interpolate(x[None, None], scale_factor=(3, 2), mode="bicubic"),
    "a float in a branch": lambda x: x + 1 if len(x) / 4 > 2 else x - 1,
    "a size that picks a tensor": lambda x, rows=(randn(3), randn(3)): x + rows[len(x) % 2],
}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_size_in_the_range_is_served(export, name):
    exported = export(PROGRAMS[name], dynamic(randn(6, 3), 0, max=12))
    for rows in range(1, 13):
        exported.check(randn(rows, 3))


def test_an_example_of_size_one_serves_larger_ones(export):
    exported = export(lambda x: x.cumsum(1) - x.mean(1, keepdim=True), dynamic(randn(1, 1), 0, 1))
    for shape in ((1, 1), (3, 1), (1, 700), (50, 9)):
        exported.check(randn(shape))


def test_sizes_that_are_equal_by_accident_are_not_tied(export):
    exported = export(lambda x, y: (x[:, None] - y).abs().sum(-1), dynamic(randn(4, 3), 0), dynamic(randn(4, 3), 0))
    for rows, columns in ((2, 9), (1, 5), (5, 1), (1, 1)):
        exported.check(randn(rows, 3), randn(columns, 3))


def test_sizes_at_which_the_model_raises_are_refused_at_run_time(export):
    exported = export(lambda x: x.view(-1, 4).sum(1), dynamic(randn(8), 0, min=8, max=100))
    exported.check(randn(100))
    with pytest.raises(ValueError, match="% 4"):
        exported.run(randn(10))


def test_sizes_that_divide_sizes(export):
    exported = export(lambda x: (x.view(-1, 2, 4).sum(1), *x.chunk(2)), dynamic(randn(6, 4), 0, min=2))
    for rows in (2, 4, 30, 1000):
        exported.check(randn(rows, 4))


def test_a_mark_that_the_model_rules_out_is_a_warning(export):
    with pytest.warns(firesteel.FiresteelWarning, match="input_dim1 is marked as dynamic, but the model takes only 4"):
        export(nn.Linear(4, 2), dynamic(randn(3, 4), 1))


def test_no_case_reads_what_another_writes_through_an_alias(export):
    alias = (total := torch.zeros(4)).view(1, 4)
    with pytest.raises(firesteel.ExportError, match="shares its memory"):
        export(lambda x: x + (total.add_(1) if len(x) > 3 else alias), dynamic(randn(5, 4), 0))


def test_a_convolution_has_one_case_for_all_sizes(export):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.Conv2d(4, 2, 1))
    exported = export(model, dynamic(dynamic(randn(2, 3, 9, 9), 2, 3, min=5, max=300), 0))
    assert exported.manifest["conditions"] == []
    for shape in ((1, 3, 5, 6), (17, 3, 8, 5), (2, 3, 120, 130)):
        exported.check(randn(shape))


@pytest.mark.slow
def test_an_image_may_shrink_to_one_pixel(export):
    model = nn.Sequential(nn.Conv2d(3, 4, 5, 2), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3, padding=1)).eval()
    exported = export(model, dynamic(randn(1, 3, 33, 33), 2, 3, max=200))
    for sides in ((5, 6), (5, 40), (200, 6), (7, 200)):
        exported.check(randn(1, 3, *sides))


def test_what_follows_a_strided_convolution_is_assumed_not_to_be_empty(export):
    convolve = nn.Conv1d(4, 4, 5, stride=2)

    def model(x):
        y = F.group_norm(convolve(x), 2)
        pooled = F.max_pool1d(F.pad(y, (1, 2), "circular"), 5)
        return pooled.amax(2), pooled.roll(1, 2), y.argmax(2)

    exported = export(model, dynamic(randn(2, 4, 60), 2, max=200))
    assert exported.manifest["sizes"] == [{"name": "x_dim2", "min": 7, "max": 200}]
    if torch.__version__ >= "2.12":  # earlier, the shape of a pooled result has a guard, which makes several cases
        assert exported.manifest["conditions"] == []
    for length in (7, 8, 16, 17, 133, 200):
        exported.check(randn(2, 4, length))


def test_if_the_cases_run_out_they_serve_the_sizes_nearest_to_the_example(export):
    def model(x):
        return x + sum(1 for size in x.shape for limit in (2, 4, 8, 16) if size > limit)

    with pytest.warns(firesteel.FiresteelWarning, match="has its 8 cases"):
        exported = export(model, dynamic(randn(20, 20), 0, 1, max=40))
    for shape in ((9, 9), (40, 9), (16, 17)):
        exported.check(randn(shape))
    with pytest.raises(ValueError, match="range 5 to 40"):
        exported.run(randn(1, 1))


def test_a_size_that_python_needs_is_an_error(export):
    def by_name(x):
        return x * len(str(len(x)))

    with pytest.raises(firesteel.ExportError, match=r"(?s)each value of x_dim0.*len\(str"):
        export(by_name, dynamic(randn(5), 0))


def test_a_case_that_cannot_be_exported_is_an_error(export):
    with pytest.raises(firesteel.ExportError, match=r"(?s)Where x_dim0 = 9, it draws.*rand_like"):
        export(lambda x: x + torch.rand_like(x) if len(x) > 8 else x + 1, dynamic(randn(5), 0))
    with pytest.raises(firesteel.ExportError, match="rank"):
        export(lambda x: x.squeeze(), dynamic(randn(5, 2), 0))
