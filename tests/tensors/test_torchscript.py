import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from tensor_harness import agree, agree_on, one_graph
from torch import Tensor, nn

import firesteel

if not hasattr(torch.jit, "script"):
    pytest.skip("this torch has no TorchScript", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.norm, self.drop, self.head = nn.LayerNorm(16), nn.Dropout(0.3), nn.Linear(16, 4)
        self.repeats = 2

    def forward(self, x):
        x = F.interpolate(self.features(x), size=[2, 2])
        x = x.view(x.size(0), x.size(1) * 8 // 2)
        for turn in range(self.repeats):
            x = self.drop(self.norm(x)) * (turn + 0.5) + torch.ones(16, dtype=x.dtype)
        left, right = self.head(x).chunk(2, dim=-1)
        return left.softmax(-1), right / math.sqrt(2)


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def images(count=3):
    return torch.randn(count, 2, 6, 6)


FORMS = {
    "scripted": torch.jit.script,
    "traced": lambda module: torch.jit.trace(module, images(), check_trace=False),
    "loaded": lambda module: reloaded(torch.jit.script(module)),
    "frozen": lambda module: torch.jit.freeze(torch.jit.script(module)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_module_is_one_graph(form):
    def scenario(compile):
        fast = compile(FORMS[form](Net().eval()))
        with torch.no_grad():
            return [fast(images()) for _ in range(2)]

    counts = agree(scenario, fullgraph=True)
    assert (counts["graphs"], counts["segments_verified"]) == (1, 1) and counts["kernels"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["scripted", "traced"])
def test_a_module_trains_with_changing_sizes(form):
    def scenario(compile):
        module = FORMS[form](Net())
        fast, seen = compile(lambda x: module(x)[1].square().sum()), []
        for count in (3, 5, 7):
            fast(images(count)).backward()
            seen.append(copy.deepcopy([[each.grad for each in module.parameters()], list(module.buffers())]))
        return seen

    with torch.jit.optimized_execution(False):  # TorchScript's own derivative of this module fails
        assert agree(scenario, 1e-3, fullgraph=True)["graphs"] == 2


def test_changes_to_a_module_are_seen():
    def scenario(compile):
        module = torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.Dropout()))
        fast, seen, linear = compile(module), [], getattr(module, "0")
        for change in (
            module.eval,
            module.train,
            lambda: setattr(linear, "bias", torch.ones(3)),
            lambda: linear.weight.data.neg_(),
        ):
            change()
            seen += [fast(torch.ones(3)), fast(torch.ones(3))]
        return seen

    agree(scenario, fullgraph=True)


def test_segments_are_stored_by_the_graph():
    def counts_of(layer):
        module, x = reloaded(torch.jit.script(nn.Sequential(nn.Linear(3, 3), layer))), torch.randn(3)
        counts = agree(lambda compile: compile(module)(x).detach(), fullgraph=True)
        return counts["graphs"]

    with torch.no_grad():
        assert [counts_of(nn.Tanh()), counts_of(nn.Tanh()), counts_of(nn.ReLU())] == [1, 0, 1]


def uses_python_values(xs: list[Tensor], math: float = 2, names: dict[str, int] | None = None, *, last: int):
    xs.append(xs[0] * math)
    steps, sizes = 0, xs[0].size()
    while steps < 9:
        steps += 2
        if steps > last:
            break
    assert sizes[0] > 1, f"too few: {sizes}"
    count = -1 if names is None else names["a"]
    return {"joined": torch.cat(xs)[1:] + count}, sizes, 2**steps, math, max(sizes + [1]), -7 // steps


def test_python_values_follow_the_rules_of_torchscript():
    function = torch.jit.script(uses_python_values)
    one_graph(
        lambda x: (function(xs := [x, x + 1], last=3), len(xs), function((x,), 3, {"a": 1}, last=99)), torch.ones(2)
    )
    with pytest.raises(torch.jit.Error, match="too few"):
        firesteel.compile(lambda x: function([x], last=1))(torch.ones(1))


def test_a_trace_keeps_the_branch_that_it_took():
    traced = torch.jit.trace(lambda x: x + 1 if x.size(0) == 2 else x - 1, torch.ones(2))
    agree_on(lambda x: traced(x), (torch.ones(2),), (torch.ones(3),), fullgraph=True)


class Branches(nn.Module):
    def forward(self, x):
        x.add_(1)
        return x.cos() if x.sum() > 0 else x


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(("cls", "reason"), [(Branches, "a branch depends"), (Counts, "`prim::SetAttr`")])
def test_the_rest_runs_in_torchscript(cls, reason):
    def program():
        module = torch.jit.script(cls())
        return lambda x: module(x * 2).sin()

    assert agree(lambda compile: list(map(compile(program()), torch.randn(3, 3))))["graphs"] == 2
    (found,) = firesteel.explain(program())(torch.ones(3)).breaks
    assert f"TorchScript code, in which {reason}" in found.reason


class Remembers(nn.Module):
    sizes: list[int]

    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, x):
        self.sizes.append(x.size(0))
        return x * len(self.sizes)


def test_a_list_of_a_module_grows():
    def scenario(compile):
        module = torch.jit.script(Remembers())
        fast = compile(lambda x: module(x + 1))
        return [fast(torch.ones(2)) for _ in range(3)], module.sizes

    agree(scenario)


def is_not_its_python(x):
    x = x * 2 if x.sum() > 0 else x
    return x + 1 if torch.jit.is_scripting() else x - 1


def test_the_python_of_a_function_does_not_stand_in_for_it():
    function = torch.jit.script(is_not_its_python)
    assert firesteel.compile(lambda x: function(x + 1))(torch.ones(1)).item() == 5


@pytest.mark.parametrize(
    ("kind", "expression", "values"),
    [
        ("float", "a // 0.1, a % 1.0", [2.5, 1.0, -1e-20]),
        ("float", "max(a, 1.0), min(1.0, a)", [2.5, math.nan]),
        ("int", "a * 6364136223846793005 % 7", [1, 5]),
        ("str", "len(a)", ["ab", "éb"]),
        ("int", "x.is_contiguous(memory_format=2)", [0]),
    ],
)
def test_where_torchscript_differs_from_python(kind, expression, values):
    function = torch.jit.CompilationUnit(f"def f(x, a: {kind}):\n    return x + 1, {expression}\n").f
    fast, x = firesteel.compile(lambda x, a: function(x, a)), torch.ones(2, 3, 4, 5)
    for value in values:
        assert repr(fast(x, value)[1:]) == repr(function(x, value)[1:])
