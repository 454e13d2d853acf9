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
# These make a graph fail on purpose, so that its stretch runs again in eager.
RERUN = {
    "breaks-break_inside_try_finally",
    "breaks-operator_error_is_caught",
    "breaks-operator_fails_at_run_time",
    "process-released_storage",
    "process-zero_gradient_as_an_input",
    "reported-autocast_ends_when_an_operation_raises",
    "reported-binary_cross_entropy_checks_its_targets",
    "reported-index_select_rejects_negative_index",
    "reported-integer_division_signs_and_zero_divisor",
    "special_values-encoder_given_only_padding",
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    counts = check(CASES[name])
    assert counts["graphs_verified"] + counts["cache_hits"], "no graph went through all the stages"
    assert not counts["graphs_run_as_captured"]
    assert bool(counts["reruns"]) == (name in RERUN)


@pytest.mark.parametrize(
    "got",
    [torch.ones(2) * 1.01, torch.ones(2).double(), torch.ones(2, requires_grad=True), torch.ones(3), [1.0, 1.0]],
)
def test_the_comparison_can_fail(got):
    assert list(differences({"a": (torch.ones(2),)}, {"a": (got,)}))
