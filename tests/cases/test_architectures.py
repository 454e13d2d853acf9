"""Architectures from transformers are one graph each. One of each family is quick, and the rest are slow."""

import pytest
from architectures import KINDS, make_case
from case_runner import check

QUICK = ("bert", "gpt2", "llama", "t5", "vit", "convnext")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in KINDS]
)
def test_architecture(kind):
    counts = check(make_case(kind))
    assert counts["graphs"] + counts["cache_hits"] >= 1 and not counts["graph_breaks"] and not counts["reruns"]
