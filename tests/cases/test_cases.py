"""Every case behaves as in eager PyTorch, and was really compiled."""

import importlib
from pathlib import Path

import pytest
import torch
from case_runner import check, differences

MODULES = [importlib.import_module(path.stem) for path in sorted(Path(__file__).parent.glob("cases_*.py"))]
CASES = {
    f"{module.__name__.removeprefix('cases_')}-{name.removeprefix('case_')}": case
    for module in MODULES
    for name, case in vars(module).items()
    if name.startswith("case_")
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    counts = check(CASES[name])
    assert counts["graphs"] + counts["cache_hits"]


@pytest.mark.parametrize(
    "got",
    [torch.ones(2) * 1.01, torch.ones(2).double(), torch.ones(2, requires_grad=True), torch.ones(3), [1.0, 1.0]],
)
def test_the_comparison_can_fail(got):
    assert list(differences({"a": (torch.ones(2),)}, {"a": (got,)}))
