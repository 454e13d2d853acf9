"""A long chain of 16-bit roundings may drift from eager's, by an amount that follows its length."""

import pytest
import torch

import firesteel
from firesteel.compare.comparator import Comparator


@pytest.fixture
def drifted():
    """An error of 2% in the RMS whose size differs from row to row, as between the tokens of a language model."""
    torch.manual_seed(0)
    expected = torch.randn(64, 4096)
    return expected + torch.randn(64, 4096) * torch.linspace(0, 0.035, 64)[:, None], expected


def test_drift_passes_only_in_a_deep_16_bit_graph(drifted):
    assert Comparator(torch.bfloat16, depth=700).agrees(*drifted)
    assert not Comparator(torch.bfloat16, depth=20).agrees(*drifted)
    assert not Comparator(torch.float32, depth=10**6).agrees(*drifted)
    assert not Comparator(torch.bfloat16, rtol=0.05, depth=700).agrees(*drifted)


@pytest.mark.parametrize(
    "spoil", [lambda x: x[3, 5].add_(2), lambda x: x[3, 5].fill_(torch.nan), lambda x: x.mul_(1.08)]
)
def test_drift_hides_no_fault(drifted, spoil):
    spoil(drifted[0])
    assert not Comparator(torch.bfloat16, depth=10**6).agrees(*drifted)


def test_the_depth_is_that_of_the_longest_path(monkeypatch):
    depths, agrees = [], Comparator.agrees
    monkeypatch.setattr(Comparator, "agrees", lambda self, *pair: depths.append(self.depth) or agrees(self, *pair))
    firesteel.compile(lambda x: x.sin().t().cos().exp() + x.t().tanh())(torch.ones(2, 2))
    assert depths == [4]
